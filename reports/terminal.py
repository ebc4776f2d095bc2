"""The summary for a terminal: the verdict, then one screen of numbers.

Everything is printed as `Text`, never as markup, so that a name in brackets stays a name.
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from rich.console import Console
from rich.text import Text

from llmprof.account import PARTS, accounted, shares
from llmprof.analysis import Analysis, Finding
from llmprof.documents import Moment
from llmprof.reports import plain
from llmprof.reports.hardware import counter_lines, gpu_metric_lines
from llmprof.reports.latency import latency_lines
from llmprof.reports.plain import Line, table_lines
from llmprof.reports.step_cost import step_cost_sentence
from llmprof.reports.what_if import what_if_lines
from llmprof.rows import records
from llmprof.units import clip_apart, count, duration, percent, rank_list

FINDINGS_IN_FULL = 3
ROWS_SHOWN = 8
KERNELS_SHOWN = 5
PARTS_SHOWN = 5
MOSTLY_KNOWN = 0.25  # at most this share of the time has no part
STACK_SHOWN = 8
KERNEL_NAME_WIDTH = 36
_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold"}
_STEP_TIMES = ["steps", "p50", "p90", "p99"]
_PART_LABELS = {"wait": "waiting", "transfer_or_wait": "transfer or waiting"}
_MARKS = {"error": "x", "warning": "!", "info": "-"}


def summary_lines(analysis: Analysis) -> list[Line]:
    return list(_moment(analysis.moment) if analysis.moment else _summary(analysis))


def print_summary(lines: list[Line], console: Console) -> None:
    for text, style in lines:
        console.print(Text(text, style), soft_wrap=True)


def _summary(analysis: Analysis) -> Iterator[Line]:
    yield plain.paragraph(heading(analysis)) + "\n", "dim"
    for place, finding in enumerate(analysis.findings):
        yield from _finding(finding, in_full=place < FINDINGS_IN_FULL or finding.severity == "error")
    for place, line in enumerate(what_if_lines(analysis)):
        yield "\n" * (place == 0) + plain.paragraph(line), ""
    for table in tables(analysis):
        yield from table
    if analysis._steps.serving and analysis.ranks["busy_ns"].notna().any():
        yield f"Ranks{'' if _has_parts(analysis) else ' and kernels'}: totals over the serving steps.", "dim"


def tables(analysis: Analysis) -> Iterator[Iterator[Line]]:
    """Each table with its notes, the widest view first."""
    yield latency_lines(analysis.latency)
    if analysis.step_cost:
        yield iter([("\n" + plain.paragraph(step_cost_sentence(analysis.step_cost)), "")])
    if len(analysis.phases):
        yield _phases(analysis)
    if len(analysis.layout.replicas) > 1 and len(analysis.phases):
        yield _replicas(analysis)
    if analysis.ranks["busy_ns"].notna().any():
        yield _ranks(analysis)
    if _has_parts(analysis):
        yield _model_parts(analysis)
    elif len(analysis.serving_kernels):
        yield _kernels(analysis)
    if len(analysis.gpu_metrics):
        yield gpu_metric_lines(analysis.gpu_metrics)
    if len(analysis.counters):
        yield counter_lines(analysis.counters)


def _has_parts(analysis: Analysis) -> bool:
    """Whether the parts tell more than the kernels' names do."""
    main = _main_parts(analysis)
    return bool(analysis.model["layers"]) and main.loc[main["part"] == "other", "share"].sum() < MOSTLY_KNOWN


def _main_parts(analysis: Analysis) -> pd.DataFrame:
    return analysis.parts[analysis.parts["phase"].isin(analysis.parts["phase"].head(1))]


def _model_parts(analysis: Analysis) -> Iterator[Line]:
    """The main phase's largest parts. With bounds, those with most time to gain."""
    parts = _main_parts(analysis)
    bounds = ["bound_ns", "above_ns"] if parts["bound_ns"].notna().any() else []
    order = parts["above_ns"].fillna(parts["step_ns"]).sort_values(ascending=False).index
    rows = records(parts.loc[order[:PARTS_SHOWN]])
    kernels = clip_apart([row["kernel"] for row in rows], KERNEL_NAME_WIDTH - 2 * len(bounds))
    step = "a step" if rows[0]["phase"] == "unknown" else rows[0]["phase"]
    kernel = "operator" if analysis._on_cpu else "kernel"
    return table_lines(
        [
            f"part of {step}",
            f"longest {kernel}",
            "a step",
            "share",
            *(column.removesuffix("_ns") for column in bounds),
        ],
        (
            (
                row["part"],
                kernel,
                duration(row["step_ns"]),
                percent(row["share"]),
                *("-" if row[column] is None else duration(row[column]) for column in bounds),
            )
            for row, kernel in zip(rows, kernels, strict=True)
        ),
        left=2,
    )


def _kernels(analysis: Analysis) -> Iterator[Line]:
    on_cpu = analysis._on_cpu
    rows = records(analysis.serving_kernels.head(KERNELS_SHOWN))
    names = clip_apart([row["short_name"] for row in rows], KERNEL_NAME_WIDTH)
    return table_lines(
        ["operator" if on_cpu else "kernel", "category", "count", "total", "share"],
        (
            (
                name,
                row["category"],
                f"{row['count']:,}",
                duration(row["total_ns"] if row["charged_ns"] is None else row["charged_ns"]),
                percent(row["share"]),
            )
            for row, name in zip(rows, names, strict=True)
        ),
        left=2,
    )


def heading(analysis: Analysis) -> str:
    ranks, setup = analysis.ranks, analysis.setup
    if ranks.empty and analysis.latency["requests"]:
        return f"{count(analysis.latency['requests'], 'request')} | no trace" + " | filtered" * bool(
            setup["filters"]
        )
    if ranks.empty and len(analysis.counters):
        on = ", ".join(sorted(set(analysis.counters["device"].dropna())))
        kernels = count(analysis.counters["name"].nunique(), "kernel") + (f" on {on}" if on else "")
        return f"{kernels} | Nsight Compute | no trace"
    devices = {
        "CPU" if row["device_kind"] == "cpu" else row["device_name"] or "GPU" for row in records(ranks)
    }
    parts = [
        count(len(ranks), "rank") + (f" on {', '.join(sorted(devices))}" if devices else ""),
        analysis.layout.describe(),
        count(analysis.model["layers"], "layer") if analysis.model["layers"] else None,
        setup["engine"],
    ]
    parts.append(" and ".join({"kineto": "torch.profiler"}.get(name, name) for name in setup["formats"]))
    if len(analysis.steps):
        parts.append(
            f"steps from {setup['step_marker']}" if setup["step_marker"] else "steps inferred from launches"
        )
    parts.append("filtered" if setup["filters"] else None)
    parts.append(
        f"{count(len(setup['skipped_files']), 'other file')} skipped" if setup["skipped_files"] else None
    )
    parts.append(
        f"{count(len(setup['repairs']), 'repair')} (setup.repairs in the JSON)" if setup["repairs"] else None
    )
    return " | ".join(filter(None, parts))


def _finding(finding: Finding, in_full: bool) -> Iterator[Line]:
    cost = f", costs {duration(finding.cost_ns)}" if finding.cost_ns else ""
    title = f"{finding.title} [{finding.id}{cost}]"
    yield plain.paragraph(title, f"{_MARKS[finding.severity]} "), _STYLES[finding.severity]
    if in_full:
        yield plain.paragraph(finding.evidence, "  "), ""
        if finding.advice:
            yield plain.paragraph(finding.advice, "  "), "cyan"


def _parts_in(account: pd.DataFrame) -> list[str]:
    return [part for part in PARTS if (account["part"] == part).any()]


def _phases(analysis: Analysis) -> Iterator[Line]:
    """Start-up comes last."""
    account, parts = analysis.account, _parts_in(analysis.account)

    def cells(row: dict[str, Any]) -> list[str]:
        own = shares(account[account["phase"] == row["phase"]])
        return [
            row["phase"],
            *_step_times(row),
            *(percent(own[part]) if any(own.values()) else "-" for part in parts),
        ]

    rows = sorted(records(analysis.phases), key=lambda row: row["phase"] == "startup")
    yield from table_lines(
        ["phase", *_STEP_TIMES, *(_PART_LABELS.get(part, part) for part in parts)], map(cells, rows)
    )
    if 0 < (profiled := len(accounted(analysis._steps, analysis.ranks))) < len(analysis._steps):
        yield f"The shares are those of the {count(profiled, 'step')} whose ops were recorded.", "dim"


def _step_times(row: dict[str, Any]) -> list[str]:
    return [f"{row['count']:,}", *(duration(row[column]) for column in ("p50_ns", "p90_ns", "p99_ns"))]


def _replicas(analysis: Analysis) -> Iterator[Line]:
    table, phases = analysis.phases_by_replica, analysis._steps.main.phases_by_weight
    # Each replica's main phase.
    table = table[table["phase"].isin(phases)].sort_values("phase", key=lambda own: own.map(phases.index))
    table = table.drop_duplicates("replica").sort_values("replica")
    shown = _extremes(table, table["p50_ns"])
    yield from table_lines(
        ["replica", "ranks", "phase", *_STEP_TIMES],
        (
            (
                row["replica"],
                rank_list(analysis.layout.replicas[row["replica"]].ranks, 2),
                row["phase"],
                *_step_times(row),
            )
            for row in records(shown)
        ),
        left=3,
    )
    if len(shown) < len(table):
        yield f"These are the fastest and the slowest of {len(table):,} replicas.", "dim"


def _extremes(table: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    """The rows with the least and the greatest values, in the table's order."""
    order, half = values.sort_values(kind="stable").index, ROWS_SHOWN // 2
    return table[table.index.isin([*order[:half], *order[-half:]])]


def _ranks(analysis: Analysis) -> Iterator[Line]:
    account = analysis._main_account
    parts, ranks = _parts_in(account), analysis.ranks["rank"]
    totals = (
        account.groupby(["rank", "part"])["total_ns"]
        .sum()
        .unstack()
        .reindex(index=ranks, columns=list(PARTS))
        .fillna(0)
    )
    shown = _extremes(totals, totals["idle"])

    def cells(rank: int) -> list[object]:
        causes = account[account["rank"] == rank].groupby("cause")["total_ns"].sum().nlargest(2)
        why = ", ".join(f"{cause} {percent(ns / totals['idle'][rank])}" for cause, ns in causes.items())
        return [rank, *(duration(totals[part][rank]) for part in parts), why]

    yield from table_lines(
        ["rank", *(_PART_LABELS.get(part, part) for part in parts), "why idle"], map(cells, shown.index)
    )
    if len(shown) < len(totals):
        yield f"These are the least and the most idle of {len(totals):,} ranks.", "dim"
    exposed_ns, hidden_ns = (
        analysis.ranks[f"{kind}communication_ns"].fillna(0).mean() for kind in ("", "hidden_")
    )
    if hidden_ns > exposed_ns:
        yield (
            f"Over the whole trace, compute hides {duration(hidden_ns)} of the mean rank's communication.",
            "dim",
        )


def _moment(moment: Moment) -> Iterator[Line]:
    yield f"At {moment['time_ns'] / 1e9:.6f} s", "dim"
    for rank in moment["ranks"]:
        step = "outside any step" if rank["step"] is None else f"in step {rank['step']} ({rank['phase']})"
        yield f"Rank {rank['rank']} is {step}.", "bold"
        lines = [
            f"It runs {op['short_name']} for {duration(op['duration_ns'])}. {op['description']}"
            for op in rank["ops"]
        ]
        if gap := rank["gap"]:
            lines.append(
                f"It is in a gap of {duration(gap['duration_ns'])} between {gap['before']} and {gap['after']}. "
                f"Cause: {gap['cause']}" + (f", in {gap['function']}." if gap["function"] else ".")
            )
        if stack := rank["host_stack"] or (gap and gap["host_stack"]):
            lines += ["The host is in (innermost last):", *(f"  {frame}" for frame in stack[-STACK_SHOWN:])]
        for line in lines:
            yield plain.paragraph(line, "  "), ""
