"""The first pass: one rank's trace becomes a summary that is small enough to travel."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from llmprof.analyzers.columns import Spans, Table, lookup, sum_by, take
from llmprof.analyzers.pipeline.options import Options
from llmprof.analyzers.pipeline.scratch import Part, Scratch
from llmprof.analyzers.rank.activity import WORK_COLUMNS, Activity
from llmprof.analyzers.rank.collective_kinds import collective_kinds
from llmprof.analyzers.rank.drafts import draft_table
from llmprof.analyzers.rank.exchanges import exchange_columns, layers_held
from llmprof.analyzers.rank.gaps.report import GapReport, report_gaps
from llmprof.analyzers.rank.gpu_metrics import metric_rows
from llmprof.analyzers.rank.host_habits import HostHabits, host_habits
from llmprof.analyzers.rank.kernels import KernelSummary, summarize_kernels
from llmprof.analyzers.rank.labels import LateStart, label_ops
from llmprof.analyzers.rank.launches import GRAPH_LAUNCH, Losses, calls_matching, find_losses
from llmprof.analyzers.rank.parts.tables import PartSummary, summarize_parts
from llmprof.analyzers.rank.steps.bounds import FOREVER, StepBounds
from llmprof.analyzers.rank.steps.find import find_steps
from llmprof.analyzers.rank.steps.table import step_table
from llmprof.analyzers.rank.steps.windows import StepWindows, step_windows
from llmprof.analyzers.rank.weight_shapes import Shapes, weight_shapes
from llmprof.detail import OpLabels, WorkKind
from llmprof.trace import NONE, Ints, Mask, OpKind, Ops, RankTrace


@dataclass(frozen=True)
class Selection:
    """The part of a rank to report, on its own clock and in its own step numbers."""

    steps: Ints | None = None
    start_ns: int = -FOREVER
    end_ns: int = FOREVER

    def choose(self, ops: Ops, op_step: Ints, windows: StepWindows) -> tuple[Mask, Mask]:
        """The ops that it keeps, and the steps that it keeps whole."""
        steps = np.ones(len(windows.start), bool)
        if self.steps is not None:
            steps = np.isin(np.arange(len(steps)), self.steps)
        chosen = lookup(steps, op_step, self.steps is None)
        chosen &= (ops.start >= self.start_ns) & (ops.start < self.end_ns)
        return chosen, steps & (windows.start >= self.start_ns) & (windows.end <= self.end_ns)


@dataclass(frozen=True)
class RankJob:
    rank: int
    parts: list[Part]
    origin_ns: int
    starved_share: float = 0.0
    is_engine: bool = False
    stage_waits: Spans | None = None  # when its next input was still in another pipeline stage
    selection: Selection | None = None
    bounds: StepBounds | None = None  # where an earlier pass has found them
    late_start: LateStart | None = None
    threads: int = 1

    def labels(self, trace: RankTrace, bounds: StepBounds, scratch: Scratch) -> OpLabels:
        key = f"labels-{self.rank}" + "-trimmed" * (self.late_start is not None)
        return scratch.once(key, lambda: label_ops(trace, bounds, self.late_start))


@dataclass
class RankSummary:
    rank: int
    names: dict[int, str]  # those that its tables use
    totals: dict[str, int | None]
    bounds: StepBounds
    steps: Table
    kernels: KernelSummary
    parts: PartSummary
    gaps: GapReport
    collectives: Table  # all of them, whatever the selection, in launch order
    exposed: Spans  # its communication that no compute hides
    layers: int | None  # of a rank that sends or receives, as a pipeline stage does
    drafts: Table | None
    op_kinds: dict[int, int]  # the OpKind of each op's name
    copies: Table  # by phase and name
    losses: Losses
    graph_blocks: int
    graph_launches: int
    habits: HostHabits
    weight_shapes: Shapes
    last_kernel_ns: int | None
    late_start: LateStart | None
    gpu_metrics: list[dict[str, Any]]


def summarize_rank(job: RankJob, scratch: Scratch, options: Options) -> RankSummary:
    trace = scratch.load(job.parts, job.origin_ns)
    ops, losses = trace.ops, find_losses(trace)
    bounds = find_steps(trace, options) if job.bounds is None else job.bounds
    labels = job.labels(trace, bounds, scratch)
    windows = step_windows(trace, bounds, labels.step, job.late_start)
    chosen, kept_steps = (job.selection or Selection()).choose(ops, labels.step, windows)

    # The gap before the first chosen op lies outside what was asked for, unless it is a chosen step's time.
    ends_a_gap = chosen & (np.cumsum(chosen) > 1) if job.selection else chosen
    find_causes = partial(
        report_gaps,
        trace,
        bounds,
        windows,
        labels.step,
        losses,
        ends_a_gap,
        kept_steps,
        job.starved_share,
        job.is_engine,
        job.stage_waits,
        job.threads,
    )
    with ThreadPoolExecutor(min(job.threads, 2)) as pool:
        found = pool.submit(find_causes)
        kernels = pool.submit(summarize_kernels, trace, labels, chosen, bounds.phase).result()
        parts = pool.submit(summarize_parts, trace, labels, chosen, bounds.phase, options.launches).result()
        activity = pool.submit(Activity.of, ops, labels).result()
        habits = pool.submit(host_habits, trace, bounds, windows, labels.step).result()
        gaps = found.result()
    steps = step_table(trace, bounds, windows, labels.step, activity, gaps)
    collectives = _collectives(trace, labels, chosen)
    collectives |= exchange_columns(trace, labels, activity, windows, collectives["op"])
    chosen_activity = activity if chosen.all() else Activity.of(ops.take(chosen), labels.take(chosen))
    kind_of_name = np.full(len(trace.names), NONE)
    kind_of_name[ops.name] = ops.kind
    op_names = np.flatnonzero(kind_of_name != NONE)
    named = np.unique(np.concatenate([op_names, np.unique(collectives["group"]), kernels.firsts["operator"]]))
    runs = np.isin(ops.kind, (OpKind.KERNEL, OpKind.GRAPH))
    return RankSummary(
        rank=job.rank,
        names={code: trace.names[code] for code in named[named >= 0].tolist()},
        totals=_totals(ops, chosen, chosen_activity, gaps, losses),
        bounds=bounds,
        steps=take(steps, np.flatnonzero(kept_steps)),
        kernels=kernels,
        parts=parts,
        gaps=gaps,
        collectives=collectives,
        exposed=activity.exposed_communication,
        layers=layers_held(trace, labels) if collectives["direction"].any() else None,
        drafts=draft_table(trace, bounds, windows, labels),
        op_kinds=dict(zip(op_names.tolist(), kind_of_name[op_names].tolist(), strict=True)),
        copies=_copies(ops, labels, chosen, bounds),
        losses=losses,
        graph_blocks=int(kernels.graphs["count"].sum()),
        graph_launches=int(calls_matching(trace, GRAPH_LAUNCH).sum()),
        habits=habits,
        weight_shapes=weight_shapes(trace),
        last_kernel_ns=int(ops.end[runs].max()) if runs.any() else None,
        late_start=job.late_start,
        gpu_metrics=list(metric_rows(trace, labels, windows, bounds.phase, kept_steps, not job.selection)),
    )


def _collectives(trace: RankTrace, labels: OpLabels, chosen: Mask) -> Table:
    rows = np.flatnonzero(labels.work == WorkKind.COMMUNICATION)
    rows = rows[np.argsort(trace.launch_time[rows], kind="stable")]
    return {
        "op": rows,
        "step": labels.step[rows],
        "layer": labels.layer[rows],
        "held_ns": labels.held_ns[rows],
        "chosen": chosen[rows],
        "kind": collective_kinds(trace, rows),
        **{column: getattr(trace.ops, column)[rows] for column in ("start", "end", "name", "group", "bytes")},
    }


def _copies(ops: Ops, labels: OpLabels, chosen: Mask, bounds: StepBounds) -> Table:
    rows = np.flatnonzero(chosen & (ops.kind == OpKind.COPY))
    keys = {"phase": lookup(bounds.phase, labels.step[rows], NONE), "name": ops.name[rows]}
    return sum_by(
        keys,
        count=np.ones(len(rows), np.int64),
        total_ns=ops.end[rows] - ops.start[rows],
        bytes=ops.bytes[rows].clip(0),
    )


def _totals(
    all_ops: Ops, chosen: Mask, activity: Activity, gaps: GapReport, losses: Losses
) -> dict[str, int | None]:
    ops = all_ops if chosen.all() else all_ops.take(chosen)
    kernels = ops.kind == OpKind.KERNEL
    counts = {"kernel_count": int(kernels.sum()), "kernel_ns": int(ops.duration[kernels].sum())}
    if not len(ops):
        unknown = ["busy_ns", "idle_ns", *WORK_COLUMNS, "start_ns", "end_ns"]
        return dict.fromkeys(unknown) | counts | ({} if len(all_ops) else {"kernel_ns": None})
    through = [0, *(spans.total for spans in activity.through)]
    return {
        **counts,
        "busy_ns": activity.busy.total,
        "idle_ns": None if losses.hides_idle_time else int(gaps.gaps["duration_ns"].sum()),
        **dict(zip(WORK_COLUMNS, np.diff(through).tolist(), strict=True)),
        "hidden_communication_ns": activity.hidden_communication_ns,
        "start_ns": int(ops.start[0]),
        "end_ns": int(ops.end.max()),
    }
