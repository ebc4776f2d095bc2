"""Single steps that took far too long, and the run's longest stall."""

import shlex
from collections.abc import Iterator

import pandas as pd

from llmprof.analysis import Finding
from llmprof.analyzers.findings.facts import Facts, longest_of, place_of
from llmprof.analyzers.findings.growth import what_grew
from llmprof.analyzers.findings.one_time import LOADING_CAUSES, NO_STALL_CAUSES
from llmprof.analyzers.merge.outliers import RECURRING
from llmprof.units import a_step, as_argument, count, duration

# Outliers are reported when they cost this share of the time, or one takes this many times the median.
WORTH_A_FINDING = 0.05
STRIKING = 3
# Beside the worst, those with less than this share of its excess are noise.
MINOR = 0.34
# A gap is a stall from this length, and this share of a usual step, if it is STRIKING beside other steps' longest.
LEAST_STALL_NS = 2_000_000
LEAST_STALL_SHARE = 0.25
# These have findings of their own.
_EXPLAINED = ("gc", "allocator", "profiler", *LOADING_CAUSES)


def outlier_steps(facts: Facts) -> Iterator[Finding]:
    outliers = _unexplained(facts)
    if outliers.empty or facts.pressures or facts.is_light:
        return
    index, worst = int(outliers.index[0]), outliers.iloc[0]
    outliers = outliers[outliers["excess_ns"] >= MINOR * worst["excess_ns"]]
    cost_ns = int(outliers["excess_ns"].sum())
    usual_ns = worst["step_ns"] - worst["excess_ns"] if pd.isna(worst["median_ns"]) else worst["median_ns"]
    if cost_ns < WORTH_A_FINDING * _warm_ns(facts) and worst["step_ns"] < STRIKING * usual_ns:
        return

    growth = what_grew(facts, index, worst["excess_ns"])
    evidence = growth.evidence
    if len(outliers) > 1:
        others = ", ".join(map(str, outliers.index[1:6]))
        evidence += f" Like it: {count(len(outliers) - 1, 'more step')} ({others}{', …' if len(outliers) > 6 else ''})."
        evidence += f" Together they take {duration(cost_ns)} longer than usual."
    against = (
        f", of which {duration(worst['excess_ns'])} is a stall that other steps do not have"
        if pd.isna(worst["median_ns"])
        else f"; {a_step(worst['phase']).replace('a ', 'a usual ', 1)} takes {duration(usual_ns)}"
    )
    yield Finding(
        "outlier-step",
        "warning",
        f"Step {index} took {duration(worst['step_ns'])}{against}",
        evidence,
        _look_at(facts, growth.start_ns, growth.end_ns),
        cost_ns,
        growth.ranks,
        worst["phase"],
        index,
        growth.start_ns,
        growth.end_ns,
        growth.function,
    )


def _warm_ns(facts: Facts) -> float:
    return facts.analysis._steps.serving.times["step_ns"].sum() - facts.one_time.cold["excess_ns"].sum()


def _unexplained(facts: Facts) -> pd.DataFrame:
    outliers, causes = facts.outliers, facts.analysis.gap_causes_by_step
    if outliers.empty:
        return outliers
    # Steps that are inferred around lost kernels may be several that ran together.
    steps = facts.analysis._steps
    merged = steps.rows[(steps.rows["source"] == "inferred") & steps.lost_ops]
    outliers = outliers[~outliers.index.isin(merged["index"])]
    explained = causes[causes["cause"].isin(_EXPLAINED)].groupby(["step", "rank"])["total_ns"].sum()
    explained = explained.groupby("step").max()
    if explained.sum() < WORTH_A_FINDING * _warm_ns(facts):
        return outliers
    return outliers[
        explained.reindex(outliers.index, fill_value=0).to_numpy() <= outliers["excess_ns"].to_numpy() / 2
    ]


def longest_stall(facts: Facts, findings: list[Finding]) -> Iterator[Finding]:
    """The longest gap while the job serves, unless one of `findings` points at it already."""
    steps, gaps = facts.serving, facts.analysis.gaps
    if not steps:
        return
    if _while_serving(facts, gaps[gaps["duration_ns"] >= LEAST_STALL_NS]).empty:
        return
    gaps = _while_serving(facts, gaps)
    gap, place = longest_of(gaps), place_of(gaps)
    own = gaps[gaps["rank"] == gap["rank"]].groupby("step")["duration_ns"].max()
    longest = own.reindex(steps.of_ranks([gap["rank"]]).rows["index"], fill_value=0).astype(float)
    usual_ns = longest.median()
    if (longest > gap["duration_ns"] / 2).sum() > max(RECURRING * len(longest), 2):
        return  # what recurs is how this job runs
    if gap["duration_ns"] < max(STRIKING * usual_ns, LEAST_STALL_SHARE * steps.times["step_ns"].median()):
        return
    middle_ns = (place["start_ns"] + place["end_ns"]) // 2
    if any((finding.start_ns or 0) <= middle_ns < (finding.end_ns or 0) for finding in findings):
        return
    function = facts.analysis.function_of(gap["stack"])
    where = "between steps" if place["step"] is None else f"in step {place['step']}"
    yield Finding(
        "longest-stall",
        "info",
        f"The longest stall is {duration(gap['duration_ns'])}, {where}",
        f"It is on rank {gap['rank']} (cause: {gap['cause']}){f', in {function}' if function else ''}. "
        f"A usual step's longest gap is {duration(usual_ns)}.",
        _look_at(facts, place["start_ns"], place["end_ns"]),
        ranks=[int(gap["rank"])],
        function=function,
        replica=facts.analysis.layout.replica_of_rank()[gap["rank"]]
        if len(facts.analysis.layout.replicas) > 1
        else None,
        **place,
    )


def _while_serving(facts: Facts, gaps: pd.DataFrame) -> pd.DataFrame:
    steps = facts.serving
    during = gaps["start_ns"].between(steps.rows["start_ns"].min(), steps.rows["end_ns"].max())
    during &= gaps["rank"].isin(facts.measured_ranks) & (gaps["step"].isna() | steps.holds(gaps))
    return gaps[during & ~gaps["cause"].isin(NO_STALL_CAUSES)]


def _look_at(facts: Facts, start_ns: int, end_ns: int) -> str:
    paths = map(as_argument, facts.capture.paths)
    command = shlex.join(["llmprof", "analyze", *paths, f"--at={(start_ns + end_ns) / 2e9:.6f}s"])
    return f"See every rank at that moment with `{command}`."
