"""Findings that are no fault: start-up, a trace with no steps, and a healthy run."""

from collections.abc import Iterator

from llmprof.account import BUSY_PARTS, account_table, shares
from llmprof.analysis import Finding, Tables
from llmprof.analyzers.findings.facts import Facts, longest_of, place_of
from llmprof.analyzers.findings.typical_step import where_time_goes
from llmprof.steps import Steps
from llmprof.units import duration, percent

PUZZLING_SHARE = 0.25
# Waiting for another rank is not work, though the device is busy.
CALM_FROM_WORKING = 0.75
NOTABLE_WAIT_SHARE = 0.05
MOSTLY = 0.5


def start_up(facts: Facts) -> Iterator[Finding]:
    account = facts.analysis.account
    startup = account[account["phase"] == "startup"]
    if startup.empty:
        return
    ranks = startup["rank"].nunique()
    idle = startup.dropna(subset=["cause"]).groupby("cause")["total_ns"].sum()
    parts = [f"{cause} {duration(ns / ranks)}" for cause, ns in idle.nlargest(3).items()]
    taken_ns = facts.analysis._steps.of_phase("startup").times["step_ns"].groupby("replica").sum().max()
    yield Finding(
        "startup",
        "info",
        f"Start-up takes {duration(taken_ns)}"
        + (", and is left out of the figures" if facts.serving else ""),
        f"Idle time in it: {', '.join(parts)}." if parts else "It is marked as start-up.",
        "To see it, analyze with --phase startup." if facts.serving else "",
        phase="startup",
    )


def time_between_steps(facts: Facts) -> Iterator[Finding]:
    """Idle time that no step is charged with, where it is so much that its absence would puzzle."""
    analysis = facts.analysis
    if len(facts.measured_ranks) < len(analysis.ranks):
        analysis = analysis._of_ranks(facts.measured_ranks)
    ranks, causes, gaps = analysis.ranks, analysis.gap_causes_by_step, analysis.gaps
    if analysis.steps.empty or ranks.empty:
        return
    span_ns = (ranks["busy_ns"] + ranks["idle_ns"]).sum()
    waiting_ns = causes.loc[causes["cause"] == "no-requests", "total_ns"].sum()
    if waiting_ns > PUZZLING_SHARE * span_ns:
        yield Finding(
            "waiting-for-requests",
            "info",
            f"The engine had no request for {percent(waiting_ns / span_ns)} of the trace",
            f"That is {duration(waiting_ns / len(ranks))} of idle time. It is no fault, and is in no step's time.",
            "To see the engine under load, send more requests during the capture.",
            **place_of(gaps[gaps["cause"] == "no-requests"]),
        )
    outside = gaps[gaps["step"].isna() & ~gaps["cause"].isin(["no-requests", "profiler"])]
    if (outside_ns := outside["duration_ns"].sum()) > PUZZLING_SHARE * span_ns:
        longest = longest_of(outside)
        yield Finding(
            "outside-steps",
            "info",
            f"{percent(outside_ns / span_ns)} of the trace is idle time outside any step",
            f"The longest such gap is {duration(longest['duration_ns'])} (cause: {longest['cause']}). "
            "It counts as the rank's idle time, and in no finding.",
            "",
            **place_of(outside),
        )


def no_steps(facts: Facts) -> Iterator[Finding]:
    if facts.measured_ranks and not any(len(summary.bounds) for summary in facts.unfiltered):
        yield Finding(
            "no-steps",
            "info",
            "No steps were found",
            "No range marks them, and the launches do not repeat as iterations do. Findings are about the whole trace.",
            "Capture a longer window, or name a range with --step-marker REGEX.",
        )


def mostly_waiting(facts: Facts, findings: list[Finding]) -> Iterator[Finding]:
    """A rank that waits in collectives for most of its time, where no other finding says why."""
    if not facts.time_ns or any(
        finding.severity != "info" or finding.id == "cpu-contended" for finding in findings
    ):
        return
    parts = facts.parts
    waits = facts.lockstep_collectives.groupby("rank")["wait_ns"].sum().astype(float)
    waits = waits.reindex(parts.index, fill_value=0).clip(upper=parts["wait"])
    share = waits / (parts.sum(axis=1) - parts["wait"] + waits).clip(lower=1)
    if (ranks := share.index[share > MOSTLY]).empty:
        return
    rank, least = (int(share.index[int(place)]) for place in (share.argmax(), share.argmin()))
    yield Finding(
        "uneven-ranks",
        "warning",
        f"Rank {rank} spends {percent(share[rank])} of {facts.time_name} waiting for other ranks",
        f"That is {duration(waits[rank])} in collectives, beyond their transfer. Rank {least} waits least: "
        f"{percent(share[least])}. A GPU that waits there looks busy, and does no work.",
        "Compare what the ranks run (kernels_by_rank), and divide the work more evenly.",
        int(waits.mean()),
        ranks.tolist(),
    )


def healthy(tables: Tables, findings: list[Finding], model_is_known: bool) -> Iterator[Finding]:
    """The verdict where `findings` has only notes."""
    steps, account = tables._steps, tables._main_account
    if tables.ranks["idle_ns"].isna().all() or (steps and not steps.serving):
        return
    time = "step time" if steps else "the time"
    if (warm := _after_cold_start(steps.serving, findings)) is not None:
        account, time = account_table(warm, tables.gap_causes_by_step), "step time after the cold start"
    parts = shares(account)
    working = sum(parts[part] for part in BUSY_PARTS) - parts["wait"]
    if working < CALM_FROM_WORKING:
        lost = account.assign(
            cause=account["cause"].mask(account["part"] == "wait", "waiting for other ranks")
        )
        causes = lost.groupby("cause")["total_ns"].sum().nlargest(4) / max(account["total_ns"].sum(), 1)
        waits = bool(parts["wait"] >= NOTABLE_WAIT_SHARE)
        yield Finding(
            "scattered-idle",
            "info",
            f"{percent(parts['idle'] + parts['wait'] * waits)} of {time} is idle{' or waiting' * waits}, "
            "and no single cause dominates",
            f"Of {time}: {', '.join(f'{cause} {percent(share)}' for cause, share in causes.items())}.",
            "",
        )
        return
    on_cpu = tables._on_cpu
    categories = tables.serving_kernels.groupby("category")["share"].sum().nlargest(3)
    largest = ", ".join(f"{category} {percent(share)}" for category, share in categories.items())
    waiting = (
        f", and waits for other ranks for {percent(parts['wait'])}"
        if parts["wait"] >= NOTABLE_WAIT_SHARE
        else ""
    )
    by_category = f"{'Operator' if on_cpu else 'Kernel'} time: {largest}."
    evidence, advice = where_time_goes(tables) or (
        by_category if largest else "There are no kernels to rank.",
        "",
    )
    share = working if waiting else working + parts["wait"]
    has_lead = any(finding.id == "slow-part" for finding in findings)
    yield Finding(
        "healthy",
        "info",
        f"{'No fault, but a part could be faster' if has_lead else 'Nothing stands out'}: "
        f"{'a rank works' if waiting else 'operators run' if on_cpu else 'the GPU is busy'} "
        f"{percent(share)} of {time}{waiting}",
        evidence,
        advice
        if on_cpu or model_is_known
        else "Pass --model to learn whether this speed is what the hardware allows.",
    )


def _after_cold_start(serving: Steps, findings: list[Finding]) -> Steps | None:
    cold = [finding.step for finding in findings if finding.id == "cold-start"]
    return serving.where(~serving.rows["index"].isin(cold)) if cold else None
