"""Waits of a host for its device that no blocking call shows: polls of an event, and spins on shared memory."""

import re

import numpy as np

from llmprof.analyzers.columns import Spans, Table, concat, extremes_at, group_by, take
from llmprof.analyzers.rank.gaps.causes import BLOCKING_CALL
from llmprof.analyzers.rank.gaps.launching import DISPATCH_NS
from llmprof.analyzers.rank.launches import calls_matching
from llmprof.analyzers.rank.steps.bounds import FOREVER
from llmprof.trace import NONE, CallKind, RankTrace

_QUERY = re.compile(r"(cuda|cu|hip)(Event|Stream)Query")
# DeepEP's host reads the counts of tokens that this kernel writes to pinned memory.
_AWAITED_KERNEL = re.compile(r"\bnotify_dispatch\b")
# PyTorch's allocators ask about a few events in a burst, and go on whatever the answer.
LEAST_POLLS = 3
SHORTEST_POLLING_NS = 100_000
# A host that spins makes its next launch this soon after the kernel has ended. DeepEP takes 17 to 57 µs.
SPIN_WAKE_NS = 100_000
# Work may end with a kernel by chance, but not this often and at lengths this far apart.
LEAST_SPINS = 3
SPINS_DIFFER_BY_NS = 5 * SPIN_WAKE_NS


def unblocked_waits(trace: RankTrace) -> Table:
    """The start, end and thread of each wait, and the op that it is known to wait for, or NONE."""
    polls, spins = _polls(trace), _spins(trace)
    spinning = Spans.union(spins["start"], spins["end"]).touches(polls["start"], polls["end"])
    return concat([take(polls, np.flatnonzero(~spinning)), spins])


def _polls(trace: RankTrace) -> Table:
    """Queries with no other call between them, up to the one that found the device's work done."""
    calls, is_query = trace.calls, calls_matching(trace, _QUERY)
    found = [dict.fromkeys(("start", "end", "thread", "op"), np.zeros(0, np.int64))]
    # Other threads watch without waiting, as NCCL's watchdog does.
    for thread in np.unique(calls.thread[is_query]).tolist():
        if thread not in trace.launch_thread:
            continue
        rows = np.flatnonzero((calls.thread == thread) & (calls.kind != CallKind.OS))
        start, end = calls.start[rows], calls.end[rows]
        edges = np.flatnonzero(np.diff(np.r_[False, is_query[rows], False]))
        first, last = edges[::2], edges[1::2] - 1
        first, last = (column[last - first + 1 >= LEAST_POLLS] for column in (first, last))
        if not len(first):
            continue
        op_ends = np.r_[-FOREVER, np.sort(trace.ops.end), FOREVER]
        ended = np.searchsorted(op_ends, end[last], "right")
        done, pending = op_ends[ended - 1], op_ends[ended]
        answer = np.minimum(np.searchsorted(np.maximum.accumulate(end), done), last)
        until = np.where(answer - first + 1 >= LEAST_POLLS, end[answer], NONE)
        # The query that succeeded may be missing: then the work ends before the next one was due.
        due = end[last] + (start[last] - start[first]) // (last - first)
        unanswered = (done < start[last - 1]) & (pending < np.minimum(due, np.r_[start, FOREVER][last + 1]))
        until = np.where(unanswered, pending + 1, until)
        kept = (until != NONE) & (until - start[first] >= SHORTEST_POLLING_NS)
        columns = {"start": start[first], "end": until, "thread": thread, "op": NONE}
        found.append({key: np.broadcast_to(column, len(kept))[kept] for key, column in columns.items()})
    return concat(found)


def _spins(trace: RankTrace) -> Table:
    """Pauses between two launches that last as long as the first one's kernel takes to end."""
    ops, calls = trace.ops, trace.calls
    last_op = np.full(len(calls) + 1, NONE)
    last_op[ops.launch] = np.arange(len(ops))
    launches = np.flatnonzero(last_op[:-1] != NONE)
    op, start, resumed = last_op[launches[:-1]], calls.end[launches[:-1]], calls.start[launches[1:]]
    rows = np.flatnonzero(resumed - start > DISPATCH_NS)
    rows = rows[ops.end[op[rows]] - start[rows] > DISPATCH_NS]
    # A pause in which the host made a blocking call is explained by that call.
    blocking = calls.start[calls_matching(trace, BLOCKING_CALL)]
    rows = rows[np.searchsorted(blocking, start[rows]) == np.searchsorted(blocking, resumed[rows])]
    op, start, resumed = op[rows], start[rows], resumed[rows]

    wake = resumed - ops.end[op]
    kernel, member = group_by({"name": ops.name[op]})
    pause = resumed - start
    shortest, longest = extremes_at(kernel, member, pause, pause)
    spins = (np.bincount(kernel) >= LEAST_SPINS) & (longest - shortest > SPINS_DIFFER_BY_NS)
    spins[kernel[(wake < 0) | (wake >= SPIN_WAKE_NS)]] = False
    known = trace.by_name(ops.name[op], lambda name: _AWAITED_KERNEL.search(name) is not None)
    rows = np.flatnonzero(spins[kernel] | (known & (ops.start[op] < resumed)))
    op = op[rows]
    end = np.minimum(resumed[rows], ops.end[op] + SPIN_WAKE_NS)
    return {"start": start[rows], "end": end, "thread": trace.launch_thread[op], "op": op}
