"""Findings about a device that waits for its host."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd

from llmprof.analysis import Finding
from llmprof.analyzers.columns import weighted_middle
from llmprof.analyzers.findings.copies import gaps_among_small_copies
from llmprof.analyzers.findings.facts import Facts, place_of
from llmprof.analyzers.findings.lateness import Reason
from llmprof.analyzers.findings.one_time import LOADING_CAUSES
from llmprof.analyzers.findings.stretch import Stretch
from llmprof.analyzers.rank.summary import RankSummary
from llmprof.trace import PHASE_NAMES
from llmprof.units import a_step, duration, listed, percent, rank_list

# Whatever its share of one phase, a cause below this share of all serving time is not worth a finding.
WORTH_A_FINDING = 0.02
# A function is named in the title when it has this share of the host's time.
CULPRIT_SHARE = 0.4
NAMED_SHARE = 0.05


@dataclass(frozen=True)
class IdleRule:
    id: str
    causes: tuple[str, ...]
    share: float  # of a phase's time, from which it is reported
    title: str
    advice: str = ""
    steady: bool = True  # it happens in every step, so outliers are left out


_RULES = (
    IdleRule(
        "launch-bound", ("launch",), 0.2, "{share} of {name} is idle while {work} are launched one by one"
    ),
    IdleRule("host-bound", ("host",), 0.12, "{share} of {name} is idle while the host runs other code"),
    IdleRule(
        "scheduler-bound",
        ("scheduler",),
        0.12,
        "{share} of {name} is idle while the worker waits for its scheduler",
        "The time goes in the scheduler's process, and not in this one. Profile that process, and give it a CPU of "
        "its own.",
    ),
    IdleRule(
        "hidden-sync",
        ("sync",),
        0.05,
        "{share} of {name} is idle after syncs that emptied the queue",
        "Keep values on the GPU: avoid .item(), .cpu(), .tolist() and masks that index, and copy from pinned "
        'memory with non_blocking=True. torch.cuda.set_sync_debug_mode("warn") names each sync.',
    ),
    IdleRule(
        "graph-launch-bound",
        ("graph-launch",),
        0.1,
        "{share} of {name} is idle while CUDA graphs are launched",
        "Profilers slow graph launches a great deal, so compare with the step time outside the profiler first.",
    ),
    IdleRule(
        "gc-pause",
        ("gc",),
        0.04,
        "Python's garbage collector stops the work for {share} of {name}",
        "Call gc.collect() and then gc.freeze() after start-up, so that collections skip the long-lived heap.",
        steady=False,
    ),
    IdleRule(
        "compile",
        tuple(LOADING_CAUSES),
        0.05,
        "{share} of {name} goes to compiling, loading or capturing code",
        "This happens once for each new shape. Warm up with these shapes before serving, and keep the compile cache.",
        steady=False,
    ),
    IdleRule(
        "allocator-stall",
        ("allocator",),
        0.05,
        "{share} of {name} is idle while memory is allocated or freed",
        "Reuse buffers, leave the allocator more free memory, avoid empty_cache(), or set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        steady=False,
    ),
    IdleRule(
        "stream-wait",
        ("dependency",),
        0.3,
        "{share} of {name} is idle though the next op is already queued",
        "Look for waits on events of other streams or ranks, and for other processes on this device. "
        "Where the gaps are a few µs each, fuse kernels.",
    ),
    IdleRule(
        "unexplained-idle",
        ("unknown",),
        0.2,
        "{share} of {name} is idle, and the trace cannot tell why",
    ),
    IdleRule(
        "profiler-overhead",
        ("profiler",),
        0.05,
        "The profiler itself stops the work for {share} of {name}",
        "This time is not there without the profiler. Capture fewer steps, or trace less.",
        steady=False,
    ),
)


def idle_causes(facts: Facts) -> Iterator[Finding]:
    @cache
    def idle_in(steady: bool, without_late: bool) -> list[tuple[Stretch, pd.Series]]:
        stretches = facts.stretches(facts.usual if steady else facts.warm)
        if steady:
            stretches = [told for s in stretches for told in _on_telling_ranks(facts, s, without_late)]
        return [(stretch, _idle_by_cause(facts, stretch)) for stretch in stretches]

    for rule in _RULES:
        view = idle_in(rule.steady, rule.id == "host-bound")
        if rule.id == "compile" and _compiles_when_cold(facts):
            view = [(stretch, _idle_by_cause(facts, stretch)) for stretch in facts.stretches()]
        costs = [(stretch, sum(idle.get(cause, 0) for cause in rule.causes)) for stretch, idle in view]
        costs = [
            (stretch, ns)
            for stretch, ns in costs
            if ns >= max(_least_share(facts, rule, stretch) * stretch.time_ns, 1)
        ]
        # One long compilation must not hide what happens in every step.
        whole_ns = sum(stretch.time_ns - rule.steady * idle.get("compile", 0) for stretch, idle in view)
        if costs and sum(ns for _, ns in costs) >= WORTH_A_FINDING * whole_ns:
            yield _finding(facts, rule, sorted(costs, key=lambda pair: -pair[1]))


def _least_share(facts: Facts, rule: IdleRule, stretch: Stretch) -> float:
    """Slow launches also expose the host's other work and make ranks wait, so they cost more than their own gaps."""
    if rule.id != "launch-bound" or facts.on_cpu or stretch.phase != "decode":
        return rule.share
    idle_ns, wait_ns = facts.parts_in([stretch])[["idle", "wait"]].mean()
    if idle_ns + wait_ns < rule.share * stretch.time_ns:
        return rule.share
    # Ranks that take turns at being late wait for each other's gaps, so each gap costs that much more.
    return rule.share / 3 * (1 if facts.late_ranks else idle_ns / (idle_ns + wait_ns))


def _on_telling_ranks(facts: Facts, stretch: Stretch, without_late: bool) -> list[Stretch]:
    """A straggler's host work is in its own finding. A rank that merely trails shows the idle time of all."""
    for lateness in facts.late_ranks:
        late = lateness.late
        if all(own.phase != stretch.phase for own in late.stretches):
            continue
        if lateness.reason == Reason.BEHIND:
            return facts.stretches(stretch.steps, [late.rank]) or [stretch]
        others = [rank for rank in stretch.ranks if rank != late.rank]
        if lateness.reason == Reason.OWN_FAULT and without_late:
            return facts.stretches(stretch.steps, others)
    return [stretch]


def _idle_by_cause(facts: Facts, stretch: Stretch) -> pd.Series:
    idle = stretch.total_by(facts.analysis.gap_causes_by_step, "cause").rename(index=str)
    if (gaps := gaps_among_small_copies(facts, stretch)).empty:
        return idle
    # Those gaps have a finding of their own.
    return idle.sub(stretch.total_by(gaps, "cause", "duration_ns").rename(index=str), fill_value=0).clip(
        lower=0
    )


def _compiles_when_cold(facts: Facts) -> bool:
    """A compiler's run can take minutes, so it is named even in a cold start. Loading a kernel is not."""
    cold, causes = facts.one_time.cold, facts.analysis.gap_causes_by_step
    compiling = causes[causes["step"].isin(cold.index) & (causes["cause"] == "compile")]
    return bool(compiling["total_ns"].sum() / len(facts.summaries) > cold["excess_ns"].sum() / 2)


def _finding(facts: Facts, rule: IdleRule, costs: list[tuple[Stretch, float]]) -> Finding:
    """`costs` has the idle time of each phase that suffers, the worst first. Together they are the base."""
    analysis, stretches = facts.analysis, [stretch for stretch, _ in costs]
    stretch, idle_ns, time_ns = stretches[0], sum(ns for _, ns in costs), sum(s.time_ns for s in stretches)
    rows = np.flatnonzero(stretch.holds(analysis.gaps) & analysis.gaps["cause"].isin(rule.causes))
    lengths = analysis.gaps["duration_ns"].to_numpy()[rows]
    # Of what may be millions, only the typical one and the longest are told.
    gaps = analysis.gaps.iloc[rows[[weighted_middle(lengths), int(lengths.argmax())]] if len(rows) else rows]
    title = rule.title.format(
        share=percent(idle_ns / max(time_ns, 1)),
        name=listed(s.name for s in stretches),
        work="operators" if facts.on_cpu else "kernels",
    )
    evidence = f"That is {duration(idle_ns)} of {duration(time_ns)}"
    evidence += " on the mean rank" if len(stretch.ranks) > 1 else ""
    if rule.steady and stretch.phase is not None and (len(costs) > 1 or stretch.count > 1):
        evidence += f": {listed(s.each_step(ns) for s, ns in costs)}"
    evidence += "." + (facts.left_out(stretches) if rule.steady else "")
    if any([lateness.late.rank] == stretch.ranks for lateness in facts.late_because(Reason.BEHIND)):
        evidence += (
            f" This is rank {stretch.ranks[0]}: the others are no faster, and spend that time waiting for it."
        )
    elif len(stretch.ranks) < len(facts.measured_ranks):
        evidence += f" The late {rank_list(set(facts.measured_ranks) - set(stretch.ranks))} is left out."
    place = place_of(gaps.iloc[:1] if rule.steady else gaps.iloc[1:])
    finding = Finding(
        rule.id, "warning", title, evidence, rule.advice, int(idle_ns), stretch.ranks, stretch.phase, **place
    )
    if rule.id == "graph-launch-bound":
        finding.advice = f"{rule.advice} {facts.adviser.overlap()}".rstrip()
    elif rule.id == "unexplained-idle":
        finding.advice = facts.adviser.record_launches()
    if rule.id == "launch-bound":
        _add_launches(finding, facts, stretch)
    elif rule.id == "host-bound":
        _add_functions(finding, facts, stretches, idle_ns)
    elif len(gaps):
        longest = gaps.iloc[-1]
        # Where a worker waits for its scheduler, its own stack holds only the waiting.
        finding.function = None if rule.id == "scheduler-bound" else analysis.function_of(longest["stack"])
        where = [
            f"on rank {longest['rank']}",
            *([] if pd.isna(longest["step"]) else [f"in step {longest['step']}"]),
        ]
        where += [f"in {finding.function}"] if finding.function else []
        finding.evidence += f" The longest gap is {duration(longest['duration_ns'])}, {', '.join(where)}."
    return finding


def _add_launches(finding: Finding, facts: Facts, stretch: Stretch) -> None:
    if stretch.phase is not None:
        launches = stretch.steps.rows["launch_count"].median()
        each = duration(stretch.time_ns / stretch.count / max(launches, 1))
        finding.evidence += (
            f" {a_step(stretch.phase).capitalize()} makes {launches:,.0f} launches, one every {each}."
        )
    if facts.analysis.setup["capture_settings"].get("with_stack") == "true":
        finding.evidence += (
            " Python stacks were recorded, which slows the host: without them this is smaller."
        )
    finding.advice = facts.adviser.launches(stretch.phase, _graph_launches(facts.summaries[0], stretch.phase))


def _graph_launches(summary: RankSummary, phase: str | None) -> float:
    """The graph launches in a usual step of this phase. With no steps, 1 if there are any."""
    if phase is None:
        return min(summary.graph_launches, 1)
    launches = summary.habits.graph_launches[summary.bounds.phase == PHASE_NAMES.index(phase)]
    return float(np.median(launches)) if len(launches) else 0


def _add_functions(finding: Finding, facts: Facts, stretches: list[Stretch], idle_ns: float) -> None:
    totals = pd.concat(
        [s.total_by(facts.analysis.host_functions, "function").rename(index=str) for s in stretches]
    )
    leaders = totals.groupby(level=0).sum().nlargest(3)
    leaders = leaders[leaders >= NAMED_SHARE * idle_ns]
    if len(leaders):
        parts = (f"{name} {percent(ns / idle_ns)}" for name, ns in leaders.items())
        finding.evidence += f" Of that idle time: {', '.join(parts)}."
    if len(leaders) and leaders.iloc[0] >= CULPRIT_SHARE * idle_ns:
        finding.function = str(leaders.index[0])
        finding.title = finding.title.replace("other code", f"other code, above all {finding.function}")
    has_frames = (facts.analysis.stacks["kind"] == "python").any()
    finding.advice = facts.adviser.host_code(bool(has_frames))
