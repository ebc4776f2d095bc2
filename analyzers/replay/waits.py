"""Where a host waits, for its device or its scheduler, and the ops that each waits for."""

import re
from dataclasses import dataclass

import numpy as np

from llmprof.analyzers.columns import Spans, Table, concat, lookup, most_common, take
from llmprof.analyzers.rank.gaps.causes import BLOCKING_CALL, names_the_scheduler
from llmprof.analyzers.rank.gaps.evidence import gather_evidence
from llmprof.analyzers.rank.gaps.idle import DRAINED_AFTER_NS
from llmprof.analyzers.rank.gaps.polling import unblocked_waits
from llmprof.analyzers.rank.launches import calls_matching
from llmprof.analyzers.rank.steps.bounds import FOREVER
from llmprof.analyzers.replay.graph import Edge
from llmprof.analyzers.replay.streams import Streams
from llmprof.trace import NONE, Ints, Mask, OpKind, RankTrace

_EVENT_RECORD = re.compile(r"(cuda|cu|hip)EventRecord")
_QUEUE_FULL = re.compile("Command Buffer Full")
# A launch or a copy that takes this long was not just queueing its op.
STALLED_CALL_NS = 100_000
# Where the profiler does not report a full queue: CUDA's holds about 1,024 launches.
FULL_QUEUE = 512
# Profilers put the host's and the device's clocks together to within this.
CLOCK_SLACK_NS = 5_000
# A sync returns this soon after its work has ended. Any more is a wait for something that the trace lacks.
LONGEST_WAKE_NS = 50_000


@dataclass
class HostWaits:
    calls: Table  # start, end, own_ns (what the call takes with nothing to wait for), thread, blocked, kind
    wait: Ints  # a row of `calls` for each dependency
    on: Ints  # and the moment that it depends on

    def only(self, kept: Mask) -> "HostWaits":
        rows = kept[self.wait]
        renumbered = np.cumsum(kept) - 1
        return HostWaits(take(self.calls, np.flatnonzero(kept)), renumbered[self.wait[rows]], self.on[rows])

    def __add__(self, other: "HostWaits") -> "HostWaits":
        wait = np.r_[self.wait, other.wait + len(self.calls["start"])]
        return HostWaits(concat([self.calls, other.calls]), wait, np.r_[self.on, other.on])


def blocking_copies(trace: RankTrace) -> Mask:
    """The ops that are copies, and that their call waited for."""
    ops, calls = trace.ops, trace.calls
    blocks = (ops.kind == OpKind.COPY) & (ops.launch != NONE)
    rows = np.flatnonzero(blocks)
    call = ops.launch[rows]
    blocks[rows] = (ops.end[rows] <= calls.end[call] + CLOCK_SLACK_NS) & (
        trace.by_name(calls.name[call], lambda name: "Async" not in name and "Graph" not in name)
        | trace.by_name(ops.name[rows], lambda name: "-> Pageable" in name)
        | (calls.duration[call] > STALLED_CALL_NS) & calls_matching(trace, BLOCKING_CALL)[call]
    )
    return blocks


def find_waits(trace: RankTrace, streams: Streams) -> HostWaits:
    calls, launched = trace.calls, trace.launch_time
    copies = np.flatnonzero(blocking_copies(trace))
    copying = trace.ops.launch[copies]
    is_sync = calls_matching(trace, BLOCKING_CALL) & trace.by_name(
        calls.name, lambda name: "Memcpy" not in name
    )
    is_sync &= (calls.start >= launched.min()) & (calls.start < launched.max()) & (calls.duration > 0)
    rows = np.r_[copying, np.flatnonzero(is_sync), np.setdiff1d(_stalled_launches(trace), copying)]
    uncalled = _waits_outside_calls(trace, rows)
    start, end, thread = (
        np.r_[getattr(calls, key)[rows], uncalled[key]] for key in ("start", "end", "thread")
    )
    awaited = np.r_[copies, np.full(len(rows) - len(copies), NONE), uncalled["op"]]
    blocked, is_call = end - start > DRAINED_AFTER_NS, np.arange(len(start)) < len(rows)
    no_call = np.zeros(len(start) - len(rows), bool)
    for_event = np.r_[trace.by_name(calls.name[rows], lambda name: "Event" in name), no_call]
    drains = np.r_[is_sync[rows], no_call]
    before_event = _last_before_events(trace)

    waits, ops = [np.flatnonzero(awaited != NONE)], [awaited[awaited != NONE]]
    for own in streams.rows:
        queued = np.searchsorted(np.maximum.accumulate(launched[own]), start) - 1
        done = np.minimum(np.searchsorted(streams.end[own], end + CLOCK_SLACK_NS, "right") - 1, queued)
        ended_meanwhile = blocked & (lookup(streams.end[own], done, -FOREVER) > start)
        # Traces name neither the stream nor the event. It may be any whose work was done when the call returned.
        recorded = np.maximum.accumulate(np.where(before_event[own], np.arange(len(own)), NONE))
        drained = np.where(drains & (done == queued), done, NONE)
        place = np.where(ended_meanwhile, done, np.where(for_event, lookup(recorded, done, NONE), drained))
        waits.append(np.flatnonzero((place != NONE) & (awaited == NONE)))
        ops.append(own[place[waits[-1]]])
    wait, op = np.concatenate(waits), np.concatenate(ops)
    released = start.copy()
    np.maximum.at(released, wait, streams.end[op])
    own_ns = np.minimum(end - released, np.where(is_call & (awaited == NONE), LONGEST_WAKE_NS, FOREVER))
    kind = np.r_[np.full(len(rows), Edge.LATENCY), uncalled["kind"]]
    table = {"start": start, "end": end, "own_ns": own_ns, "thread": thread, "blocked": blocked, "kind": kind}
    return HostWaits(table, wait, streams.end_moment[op])


def scheduler_waits(trace: RankTrace) -> Spans:
    """When the thread that launches most was waiting for its scheduler."""
    if not any(map(names_the_scheduler, trace.names)):
        return Spans.of_pairs([])
    return gather_evidence(trace, Spans.of_pairs([])).waits_for_scheduler(most_common(trace.launch_thread))


def _waits_outside_calls(trace: RankTrace, blocking: Ints) -> Table:
    """Polls, spins and waits for the scheduler, between the first launch and the last.

    A scheduler hands out a step when it has the results of an earlier one, so that wait follows the device too.
    `blocking` are the rows of the calls that wait.
    """
    calls, thread = trace.calls, most_common(trace.launch_thread)
    polls, sample = unblocked_waits(trace), Spans.union([trace.launch_time.min()], [trace.launch_time.max()])
    polls = take(polls, np.flatnonzero(sample.holds(polls["start"])))
    rows = np.r_[trace.ops.launch[trace.ops.launch != NONE], blocking[calls.thread[blocking] == thread]]
    busy = Spans.union(np.r_[calls.start[rows], polls["start"]], np.r_[calls.end[rows], polls["end"]])
    idle = (scheduler_waits(trace) & sample) - busy
    columns = {"start": idle.start, "end": idle.end, "thread": thread, "op": NONE, "kind": Edge.SCHEDULER}
    return concat(
        [
            polls | {"kind": np.full(len(polls["start"]), Edge.LATENCY)},
            {key: np.full(len(idle), column, np.int64) for key, column in columns.items()},
        ]
    )


def _stalled_launches(trace: RankTrace) -> Ints:
    """Launch calls that waited for room in the queue."""
    calls, ops = trace.calls, trace.ops
    rows, first_op = np.unique(ops.launch, return_index=True)
    rows, started = rows[rows != NONE], np.sort(ops.start[first_op[rows != NONE]])
    waiting = np.arange(len(rows)) - np.searchsorted(started, calls.start[rows])
    reports = calls_matching(trace, _QUEUE_FULL)
    reported = Spans.union(calls.start[reports], calls.end[reports]).touches(
        calls.start[rows], calls.end[rows]
    )
    return rows[(calls.duration[rows] > STALLED_CALL_NS) & (reported | (waiting >= FULL_QUEUE))]


def _last_before_events(trace: RankTrace) -> Mask:
    """The ops after whose launch an event was recorded."""
    order = np.argsort(trace.launch_time, kind="stable")
    records = trace.calls.start[calls_matching(trace, _EVENT_RECORD)]
    places = np.searchsorted(trace.launch_time[order], records) - 1
    marked = np.zeros(len(order), bool)
    marked[order[places[places >= 0]]] = True
    return marked
