"""The idle intervals of a device, and when the op that ends each one was launched."""

from dataclasses import dataclass, fields, replace

import numpy as np

from llmprof.analyzers.columns import (
    Spans,
    Table,
    concat,
    count_up_to,
    dense_codes,
    lookup,
    most_common,
    take,
)
from llmprof.analyzers.rank.gaps.causes import BLOCKING_CALL, Cause
from llmprof.analyzers.rank.gaps.launching import model_ops, reached_by_launching
from llmprof.analyzers.rank.gaps.polling import unblocked_waits
from llmprof.analyzers.rank.launches import GRAPH_LAUNCH, calls_matching
from llmprof.analyzers.rank.steps.bounds import FOREVER, StepBounds
from llmprof.trace import NONE, CallKind, Ints, Mask, Phase, RankTrace

# An idle device starts an op this soon after its launch returns. Later, the op was waiting for something.
LAUNCH_LATENCY_NS = 30_000
# A call that had blocked for this long when the device ran dry was waiting for it.
DRAINED_AFTER_NS = 20_000
# After a sync in mid-step, this much host time would have been hidden behind the queue. More is host work.
REFILL_NS = 1_000_000
# An engine may launch a step's inputs this long before its marker.
STEP_LEAD_NS = 20_000_000
NEVER = -FOREVER


@dataclass
class Gaps:
    start: Ints
    end: Ints
    before: Ints  # rows of `ops`
    after: Ints
    thread: Ints  # that launched the op after
    launched: Ints  # until here the op was not launched yet; from here it was launched and waiting
    late_cause: Ints  # of the first part, unless the host's frames say more
    queued_cause: Ints  # of the second part
    drained_until: Ints  # the end of the sync that emptied the queue; else the gap's start
    drain_cause: Ints  # of the time in that sync
    request_at: Ints  # where the gap leads into a step that may serve a new request, its start; else NEVER

    def __len__(self) -> int:
        return len(self.start)

    def take(self, rows: Ints | slice) -> "Gaps":
        return replace(self, **{column.name: getattr(self, column.name)[rows] for column in fields(self)})


def find_gaps(trace: RankTrace, bounds: StepBounds, op_step: Ints) -> Gaps:
    ops = trace.ops
    reach = np.maximum.accumulate(ops.end)
    after = np.flatnonzero(ops.start[1:] > reach[:-1]).astype(np.int32) + 1
    before = np.maximum.accumulate(np.where(ops.end == reach, np.arange(len(ops), dtype=np.int32), 0))[
        after - 1
    ]
    start, end = reach[after - 1], ops.start[after]
    same_step = op_step[before] == op_step[after]
    runs, waits = np.flatnonzero(_runs_or_downloads(trace)), device_waits(trace)
    request = _request_at(trace, bounds, runs, start, end, after)
    launching = launching_ops(trace, op_step, waits)[after]
    if trace.process.device_kind == "cpu":
        thread = np.full(len(after), most_common(ops.stream) if len(ops) else NONE)
        late = np.where(launching, Cause.LAUNCH, Cause.HOST).astype(np.int8)
        return Gaps(start, end, before, after, thread, end, late, late, start, late, request)

    launch, thread = ops.launch[after], trace.launch_thread[after]
    returned = lookup(trace.calls.end, launch, -FOREVER)
    launched = np.clip(returned, start, end)
    late = np.where(launching | (launched - start < LAUNCH_LATENCY_NS), Cause.LAUNCH, Cause.HOST).astype(
        np.int8
    )
    drained_until = _drained_until(waits, start, thread)
    # A process that drives several devices may be waiting for another one.
    several = (trace.calls.kind == CallKind.ELSEWHERE).any()
    drain = np.broadcast_to(np.int8(Cause.DEPENDENCY if several else Cause.SYNC), len(start))
    after_sync = (drained_until > start) & same_step & (launched - drained_until < REFILL_NS) & ~several
    late[_in_mid_step(runs, op_step, after, np.flatnonzero(after_sync))] = Cause.SYNC
    late[_refilling(late, waits, start, end, op_step[after])] = Cause.SYNC

    queued = np.where(end - returned < LAUNCH_LATENCY_NS, Cause.LAUNCH, Cause.DEPENDENCY).astype(np.int8)
    queued[(queued == Cause.LAUNCH) & (late == Cause.SYNC)] = Cause.SYNC
    opens_graph = lookup(calls_matching(trace, GRAPH_LAUNCH), launch, False) & (ops.launch[before] != launch)
    queued[opens_graph & (returned > start - LAUNCH_LATENCY_NS)] = Cause.GRAPH_LAUNCH
    queued[(launch < 0) & ~trace.queued_before_recording[after]] = Cause.UNKNOWN
    return Gaps(start, end, before, after, thread, launched, late, queued, drained_until, drain, request)


def device_waits(trace: RankTrace) -> Table:
    """The start, end and thread of each wait of the host for its device, in order."""
    calls = trace.calls
    rows = np.flatnonzero(calls_matching(trace, BLOCKING_CALL))
    blocked = {"start": calls.start[rows], "end": calls.end[rows], "thread": calls.thread[rows]}
    unblocked = unblocked_waits(trace)
    waits = concat([blocked, {key: unblocked[key] for key in blocked}])
    rows = np.flatnonzero(waits["end"] - waits["start"] > DRAINED_AFTER_NS)
    return take(waits, rows[np.argsort(waits["start"][rows], kind="stable")])


def launching_ops(trace: RankTrace, op_step: Ints, waits: Table) -> Mask:
    """The ops that the host reached with no other work since its last launch. `waits` are `device_waits`."""
    own = np.isin(waits["thread"], dense_codes(trace.launch_thread)[0])
    return reached_by_launching(trace, op_step, Spans.union(waits["start"][own], waits["end"][own]))


def _runs_or_downloads(trace: RankTrace) -> Mask:
    return model_ops(trace) | trace.by_name(trace.ops.name, lambda name: name.startswith("Memcpy DtoH"))


def _in_mid_step(runs: Ints, op_step: Ints, after: Ints, gaps: Ints) -> Ints:
    """Those of `gaps` after which the step goes on. The next step's inputs may be launched before its marker."""
    if not len(runs):
        return gaps
    following = op_step[runs.take(np.searchsorted(runs, after[gaps]), mode="clip")]
    return gaps[following == op_step[after[gaps]]]


def _drained_until(waits: Table, start: Ints, thread: Ints) -> Ints:
    until = start.copy()
    for waiter in np.unique(waits["thread"]):
        own, gaps = np.flatnonzero(waits["thread"] == waiter), np.flatnonzero(thread == waiter)
        latest = count_up_to(waits["start"][own] + DRAINED_AFTER_NS + 1, start[gaps]) - 1
        ends = np.maximum.accumulate(waits["end"][own])
        until[gaps] = np.maximum(start[gaps], lookup(ends, latest, -FOREVER))
    return until


def _refilling(late: Ints, waits: Table, start: Ints, end: Ints, step: Ints) -> Mask:
    """The launch gaps after a sync in mid-step that the host's lead would have hidden, had it not blocked."""
    drained = late == Cause.SYNC
    if not drained.any():
        return drained
    source = np.maximum.accumulate(np.where(drained, np.arange(len(late)), 0))
    lead_ns = start - lookup(waits["start"], count_up_to(waits["start"] + 1, start) - 1, 0)
    idle_until = np.cumsum(end - start) - (end - start)
    spent_ns = idle_until + (end - start) // 2 - idle_until[source]
    return (late == Cause.LAUNCH) & drained[source] & (step == step[source]) & (spent_ns < lead_ns[source])


def may_follow_idleness(bounds: StepBounds) -> Mask:
    """The steps before which the engine may have had no request.

    A step that decodes goes on with earlier requests. So does a prefill between decodes: after
    `decode batch=8, prefill batch=1`, a `decode batch=9` shows that the 8 were there all along.
    """
    opens = np.isin(bounds.phase, [Phase.PREFILL] + [Phase.UNKNOWN] * bool(bounds.engine))
    # Inference takes a new batch as large as the last for a mixed step.
    if bounds.source != "marker" or bounds.phases_inferred:
        opens |= bounds.phase == Phase.MIXED
    decodes = np.flatnonzero(bounds.phase == Phase.DECODE)
    if bounds.source != "marker" or not len(decodes):
        return opens
    steps = np.flatnonzero(opens[: decodes[-1]])
    following = decodes[np.searchsorted(decodes, steps)]
    admitted, unknown = (np.r_[0, np.cumsum(column)] for column in (bounds.batch, bounds.batch == NONE))
    carried = bounds.batch[following] - (admitted[following] - admitted[steps])
    # More than were decoding before are forks of the new requests, as in beam search.
    earlier = lookup(bounds.batch[decodes], np.searchsorted(decodes, steps) - 1, 0)
    opens[steps[(carried > 0) & (carried <= earlier) & (unknown[following] == unknown[steps])]] = False
    return opens


def _request_at(
    trace: RankTrace, bounds: StepBounds, runs: Ints, start: Ints, end: Ints, after: Ints
) -> Ints:
    begins = np.r_[np.where(may_follow_idleness(bounds), bounds.start, FOREVER), FOREVER]
    following = begins[count_up_to(bounds.start + 1, start)]
    leads = following < end + STEP_LEAD_NS
    # A gap after which the model runs on or tokens go to the host, before that step begins, is inside the step before.
    if len(early := np.flatnonzero(leads & (following > trace.launch_time[after]))):
        launches = np.sort(trace.launch_time[runs])
        resumed = trace.launch_time[after[early]]
        leads[early] = np.searchsorted(launches, resumed) == np.searchsorted(launches, following[early])
    return np.where(leads, following, NEVER)
