"""Cut gaps wherever the launching thread's activity changes, and give each piece a cause and a stack.

    device   |kernel|..................... gap .....................|kernel|
    host          | schedule()  |  llmprof.gc  | cudaLaunchKernel |
    pieces          |   host    |      gc      |       host       |launch|

Up to the next op's launch, the host is late, and its frames give the cause. After it, the op is queued.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from llmprof.analyzers.columns import Spans, Table, count_up_to, dense_codes, lookup
from llmprof.analyzers.rank.gaps.causes import Cause
from llmprof.analyzers.rank.gaps.evidence import Evidence
from llmprof.analyzers.rank.gaps.idle import Gaps
from llmprof.analyzers.rank.gaps.requests import waits_for_requests
from llmprof.analyzers.rank.stacks import FRAME_KINDS, NO_STACK, Frames, StackTable, graft
from llmprof.trace import Calls, Ints, RangeKind, Ranges, RankTrace, Samples

# Gaps are divided this many at a time, which bounds the memory that pieces take.
BATCH = 50_000


class Divided(NamedTuple):
    """A batch of gaps."""

    rows: Ints
    stack: Ints  # of each gap
    pieces: Table
    stacks: StackTable


@dataclass
class Divider:
    trace: RankTrace
    evidence: Evidence
    lost: Spans
    step_edges: Ints  # where a step ends inside a gap, as one with no ops does
    renamed: dict[str, str]  # step markers, whose numbers would make every stack differ
    is_engine: bool

    def batches(self, gaps: Gaps) -> Iterator[Callable[[], Divided]]:
        """A task for each batch. They share nothing that changes, so they may run side by side."""
        for thread in dense_codes(gaps.thread)[0].tolist():
            own = np.flatnonzero(gaps.thread == thread)
            host = _HostThread(self.trace, self.evidence, thread)
            for first in range(0, len(own), BATCH):
                rows = own[first : first + BATCH]
                until = int(gaps.end[rows[-1]])
                near = [sweep.advance(until) for sweep in (host.ranges, host.calls, host.samples)]
                yield partial(self._divide, gaps, rows, host, near)

    def _divide(self, all_gaps: Gaps, batch: Ints, host: "_HostThread", near: list[Ints]) -> Divided:
        trace, gaps, table = self.trace, all_gaps.take(batch), StackTable()
        idle, late = Spans(gaps.start, gaps.end), Spans(gaps.start, gaps.launched)
        range_rows, call_rows, sample_rows = (
            rows[idle.touches(events.start[rows], events.end[rows])]
            for events, rows in zip((trace.ranges, trace.calls, self.evidence.samples), near, strict=True)
        )
        frames = Frames.of(trace, range_rows, call_rows)
        frame_stack = frames.stacks(trace, self.renamed, table)
        signs = {cause: spans.between(gaps.start[0], gaps.end[-1]) for cause, spans in host.signs.items()}
        if len(waiting := waits_for_requests(gaps, host.waits, frames, self.is_engine)):
            signs[Cause.NO_REQUESTS] = waiting | signs.get(Cause.NO_REQUESTS, waiting)
        samples = self.evidence.samples.take(sample_rows)

        edges = [gaps.drained_until, frames.start, frames.end, samples.start, samples.end]
        edges += [edge for spans in signs.values() for edge in (spans.start, spans.end)]
        cuts = [gaps.start, gaps.launched[gaps.launched < gaps.end]]
        cuts += [self.step_edges[idle.holds(self.step_edges)], late.held(np.concatenate(edges))]
        start = np.sort(np.concatenate(cuts), kind="stable")
        start = start[np.r_[True, start[1:] > start[:-1]]]
        gap = count_up_to(gaps.start, start) - 1
        end = np.minimum(np.r_[start[1:], gaps.end[-1]], gaps.end[gap])
        is_late = start < gaps.launched[gap]

        stack = np.full(len(start), NO_STACK, np.int64)
        stack[is_late] = frame_stack[frames.innermost(start[is_late])]
        cause = np.where(is_late, gaps.late_cause[gap], gaps.queued_cause[gap])
        cause = np.where(is_late & (start < gaps.drained_until[gap]), gaps.drain_cause[gap], cause)
        for sign, spans in signs.items():
            cause[is_late & (cause < sign) & spans.holds(start)] = sign
        cause[self.lost.holds(start)] = Cause.LOST_DATA

        until = np.where(gaps.launched > gaps.start, gaps.launched, gaps.end)
        gap_stack = frame_stack[frames.lasting(gaps.start, until)]
        if len(samples):
            for stacks, time in (
                (stack, np.where(is_late, start, -1)),
                (gap_stack, (gaps.start + until) // 2),
            ):
                sample = np.searchsorted(samples.start, time, "right") - 1
                rows = np.flatnonzero(time < lookup(samples.end, sample, -1))
                stacks[rows] = self._sampled(
                    stacks[rows], samples.name[sample[rows]], int(samples.kind[0]), table
                )
        pieces = {"gap": gap, "start": start, "end": end, "cause": cause, "stack": stack, "late": is_late}
        return Divided(batch, gap_stack, pieces, table)

    def _sampled(self, stack: Ints, sample: Ints, kind: int, table: StackTable) -> Ints:
        frame_kind = FRAME_KINDS.index("python" if kind == RangeKind.PYTHON else "native")
        pairs, which = np.unique(np.c_[stack, sample], axis=0, return_inverse=True)
        names = self.trace.names
        grafted = [graft(base, names[name].split("\n"), frame_kind, table) for base, name in pairs.tolist()]
        return np.array(grafted, np.int64)[which.ravel()]


class _Sweep:
    """One thread's rows of a table, visited in order of time, so that each batch looks only at its own."""

    def __init__(self, table: Ranges | Calls | Samples, thread: int) -> None:
        self.table, self.thread = table, thread
        self.begun, self.open = 0, np.zeros(0, np.int64)

    def advance(self, until: int) -> Ints:
        """The rows that begin before `until`, and had not ended by the last call's."""
        table, begun = self.table, int(np.searchsorted(self.table.start, until))
        rows = np.r_[self.open, self.begun + np.flatnonzero(table.thread[self.begun : begun] == self.thread)]
        self.begun, self.open = begun, rows[table.end[rows] > until]
        return rows


class _HostThread:
    def __init__(self, trace: RankTrace, evidence: Evidence, thread: int) -> None:
        self.ranges, self.calls = _Sweep(trace.ranges, thread), _Sweep(trace.calls, thread)
        self.samples = _Sweep(evidence.samples, thread)
        self.signs, self.waits = evidence.by_cause(thread), evidence.waits_for_input(thread)
