"""The gaps of one rank, summed by cause, by step and by host stack."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from llmprof.analyzers.columns import Spans, Table, concat, dense_codes, lookup, sum_at, sum_by, take
from llmprof.analyzers.rank.functions import functions
from llmprof.analyzers.rank.gaps.causes import Cause
from llmprof.analyzers.rank.gaps.divide import Divided, Divider
from llmprof.analyzers.rank.gaps.evidence import gather_evidence, not_recording, ranges_named
from llmprof.analyzers.rank.gaps.idle import Gaps, find_gaps, may_follow_idleness
from llmprof.analyzers.rank.launches import Losses
from llmprof.analyzers.rank.stacks import StackTable, pruned
from llmprof.analyzers.rank.steps.bounds import FOREVER, StepBounds
from llmprof.analyzers.rank.steps.marked import after_empty_markers
from llmprof.analyzers.rank.steps.own_markers import family_name
from llmprof.analyzers.rank.steps.windows import StepWindows
from llmprof.forks import in_threads
from llmprof.trace import NONE, Ints, Mask, Phase, RankTrace

_PIECE_COLUMNS = ("step", "start", "end", "cause", "stack", "late")


@dataclass
class GapReport:
    gaps: Table
    by_step: Table  # step, cause, total_ns
    by_stack: Table  # phase, cause, stack, total_ns
    by_function: Table  # step, function (an index into `functions`), total_ns
    functions: list[str | None]
    stacks: StackTable
    off_duty: Spans  # waits for requests, and pauses of the recording
    lost: Spans


def report_gaps(
    trace: RankTrace,
    bounds: StepBounds,
    windows: StepWindows,
    op_step: Ints,
    losses: Losses,
    chosen: Mask,
    chosen_steps: Mask,
    starved_share: float = 0,
    is_engine: bool = False,
    stage_waits: Spans | None = None,
    threads: int = 1,
) -> GapReport:
    """Tables cover the gaps that the `chosen` ops end, and those in the time of the `chosen_steps`.

    `starved_share` of the host's time went waiting for a CPU.
    """
    gaps = find_gaps(trace, bounds, op_step)
    # A lost kernel ran, or may have run, in any gap from its launch to the next op launched after it.
    hidden = np.searchsorted(losses.lost_at, gaps.end) > np.searchsorted(
        losses.lost_at, trace.launch_time[gaps.before]
    )
    hidden |= losses.hides_idle_time and len(losses.lost_at) == losses.launches
    if trace.process.device_kind == "cpu":  # steps that no profiler saw ran operators too
        hidden |= ranges_named(trace, "llmprof.untraced").touches(gaps.start, gaps.end)
    hidden |= losses.doubtful.touches(gaps.start, gaps.end)
    lost = Spans(gaps.start[hidden], gaps.end[hidden])
    empty = after_empty_markers(bounds)
    unhurried = (may_follow_idleness(bounds) | (bounds.phase == Phase.STARTUP))[bounds.owner(empty.end)]
    engine_idle = Spans(empty.start[unhurried], empty.end[unhurried])
    markers = {trace.names[code] for code in np.unique(trace.ranges.name[bounds.marker_rows])}
    renamed = {
        name: name.split()[0] if name.startswith("llmprof.") else family_name(name) for name in markers
    }
    evidence, is_engine = (
        gather_evidence(trace, engine_idle, stage_waits),
        is_engine or bounds.engine is not None,
    )
    divider = Divider(trace, evidence, lost, windows.end[~windows.has_ops], renamed, is_engine)

    step, reported = _gap_steps(gaps, bounds, op_step), chosen[gaps.after]
    if not reported.all():
        reported |= lookup(chosen_steps, windows.owner(gaps.end - 1), False)
    cause, stack = np.zeros(len(gaps), np.int8), np.zeros(len(gaps), np.int64)
    nothing = np.zeros(0, np.int64)
    sums = [_sum_pieces(dict.fromkeys(_PIECE_COLUMNS, nothing), 0)]
    paused, off_duty = not_recording(trace), Spans.of_pairs([])

    def sum_batch(divide: Callable[[], Divided]) -> tuple[Table, Spans, StackTable]:
        rows, gap_stacks, pieces, stacks = divide()
        stack[rows], cause[rows] = gap_stacks, _main_causes(pieces, len(rows))
        unrecorded = paused.holds(pieces["start"])
        pieces["step"] = np.where(unrecorded, NONE, windows.owner(pieces["start"]))
        off = unrecorded | (pieces["cause"] == Cause.NO_REQUESTS)
        off_duty = Spans.union(pieces["start"][off], pieces["end"][off])
        if not reported[rows].all():
            pieces = take(pieces, np.flatnonzero(reported[rows][pieces["gap"]]))
        return _sum_pieces(pieces, starved_share), off_duty, stacks

    seen: StackTable = {}
    for summed, off, stacks in in_threads(
        (partial(sum_batch, batch) for batch in divider.batches(gaps)), threads
    ):
        sums.append(summed)
        off_duty |= off
        seen = stacks | seen
    # Where there are no ops there are no gaps, and the markers alone say what was no step's time.
    marked = paused | engine_idle | ranges_named(trace, "llmprof.wait-for-requests")
    later = marked.start >= trace.ops.end.max(initial=-FOREVER)
    off_duty |= Spans(marked.start[later], marked.end[later])
    if starved_share > 0.5:
        cause[np.isin(cause, (Cause.LAUNCH, Cause.HOST))] = Cause.CPU_STARVED

    total = concat(sums)
    late = take(total, np.flatnonzero(total["late"]))
    stacks = pruned(seen, dense_codes(np.r_[late["stack"], stack[reported]])[0].tolist())
    by_function, names = _by_function(take(late, np.flatnonzero(late["cause"] == Cause.HOST)), stacks)
    table = {
        "step": step,
        "start_ns": gaps.start,
        "duration_ns": gaps.end - gaps.start,
        "cause": cause,
        "before": trace.ops.name[gaps.before],
        "after": trace.ops.name[gaps.after],
        "stack": stack,
    }
    phase = lookup(bounds.phase, late["step"], NONE)
    return GapReport(
        gaps=table if reported.all() else take(table, np.flatnonzero(reported)),
        by_step=sum_by({"step": total["step"], "cause": total["cause"]}, total_ns=total["total_ns"]),
        by_stack=sum_by(
            {"phase": phase, "cause": late["cause"], "stack": late["stack"]}, total_ns=late["total_ns"]
        ),
        by_function=by_function,
        functions=names,
        stacks=stacks,
        off_duty=off_duty,
        lost=lost,
    )


def _main_causes(pieces: Table, gaps: int) -> Ints:
    """The cause with the largest share of each gap."""
    causes, which = dense_codes(pieces["cause"])
    shares = sum_at(pieces["gap"] * len(causes) + which, pieces["end"] - pieces["start"], gaps * len(causes))
    return causes[shares.reshape(gaps, -1).argmax(1)]


def _gap_steps(gaps: Gaps, bounds: StepBounds, op_step: Ints) -> Ints:
    """The step of the op that ends each gap. What comes before the first step that serves is not its time."""
    step = op_step[gaps.after]
    serves = bounds.phase != Phase.STARTUP
    opens = np.r_[True, serves[1:] & ~serves[:-1]][: len(bounds)]
    begun = np.maximum.accumulate(op_step)[gaps.after - 1] >= step
    return np.where(lookup(opens, step, False) & ~begun, NONE, step)


def _sum_pieces(pieces: Table, starved_share: float) -> Table:
    keys = {name: pieces[name] for name in ("step", "cause", "late", "stack")}
    sums = sum_by(keys, total_ns=pieces["end"] - pieces["start"])
    if not starved_share:
        return sums
    # The scheduler's account has no timestamps, so it takes its share of all the time that the host was running.
    rows = np.flatnonzero(np.isin(sums["cause"], (Cause.LAUNCH, Cause.HOST)))
    starved = take(sums, rows)
    starved["cause"][:] = Cause.CPU_STARVED
    starved["total_ns"] = (starved["total_ns"] * starved_share).astype(np.int64)
    sums["total_ns"][rows] -= starved["total_ns"]
    return concat([sums, starved])


def _by_function(host: Table, stacks: StackTable) -> tuple[Table, list[str | None]]:
    codes: dict[str | None, int] = {None: 0}
    distinct, which = np.unique(host["stack"], return_inverse=True)
    code = np.array(
        [codes.setdefault(name, len(codes)) for name in functions(stacks, distinct.tolist())], np.int64
    )
    return sum_by({"step": host["step"], "function": code[which]}, total_ns=host["total_ns"]), list(codes)
