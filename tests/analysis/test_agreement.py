"""On every real trace and planted case, each output shows the figures of the one account."""

import io
import json
import re

import pytest
from rich.console import Console

import llmprof
from llmprof.account import BUSY_PARTS, PARTS
from llmprof.reports.html import budget, overview, tables
from llmprof.reports.html.packing import TextTable
from llmprof.reports.html.rank_groups import group_ranks
from llmprof.reports.html.timeline import timeline
from llmprof.reports.html.vocabulary import PART_TERMS
from llmprof.reports.json_document import analysis_json
from llmprof.reports.terminal import print_summary, summary_lines
from llmprof.units import duration, percent
from tests.analysis.support import assert_parts_sum
from tests.conftest import ROOT

SHARED = ROOT.parent / "shared"
REFUSED = {"cases/ascend"}


def inputs():
    cases = {file.parent for file in SHARED.glob("cases/**/*.json.gz")}
    names = {str(path.relative_to(SHARED)) for path in (*SHARED.glob("traces/*/*"), *cases)}
    return sorted(names - REFUSED) or ["none"]  # the fixtures say that they are missing


@pytest.mark.parametrize("name", inputs())
def test_the_outputs_agree(shared_cases, real, name):
    analysis = (
        real(name.removeprefix("traces/")) if name.startswith("traces") else llmprof.analyze(SHARED / name)
    )
    assert_parts_sum(analysis)
    # What the others are held against is summed here, from the steps of the JSON.
    steps = json.loads(analysis_json(analysis))["steps"]
    for step in steps:
        assert (step["wait_ns"] or 0) <= step["breakdown_ns"]["communication"]
        assert sum(step["account_ns"].values()) == step["step_ns"]
    serving = [step for step in steps if step["phase"] != "startup"]
    if serving:
        for check in (check_verdict, check_terminal, check_bars, check_charts, check_timeline, check_what_if):
            check(analysis, serving)


def total(steps, *parts, **where):
    kept = (step for step in steps if all(step[key] == value for key, value in where.items()))
    return sum(step["account_ns"][part] for step in kept for part in parts or PARTS)


def groups_of(analysis):
    return group_ranks(analysis, budget.rank_parts(analysis))


def check_verdict(analysis, steps):
    stated = {"healthy": BUSY_PARTS, "ranks-take-turns": ["wait"], "scattered-idle": ["idle"]}
    for finding in analysis.findings:
        if finding.id in stated:
            where = {} if finding.replica is None else {"replica": finding.replica}
            cold = [f.step for f in analysis.findings if f.id == "cold-start"]
            assert ("after the cold start" in finding.title) == bool(cold)
            warm = [step for step in steps if step["index"] not in cold]
            assert percent(total(warm, *stated[finding.id], **where) / total(warm, **where)) in finding.title
        if finding.id == "outlier-step":
            own = [
                s["step_ns"]
                for s in steps
                if (s["replica"], s["index"]) == (finding.replica or 0, finding.step)
            ]
            own.sort()
            assert f"took {duration((own[len(own) // 2] + own[(len(own) - 1) // 2]) // 2)};" in finding.title


def check_terminal(analysis, steps):
    print_summary(summary_lines(analysis), Console(file=(text := io.StringIO()), width=200))
    for phase in {step["phase"] for step in steps}:
        (line,) = re.findall(rf"^{phase} +[\d,]+ .*%$", text.getvalue(), re.MULTILINE)
        parts = [part for part in PARTS if (analysis.account["part"] == part).any()]
        shares = [percent(total(steps, part, phase=phase) / total(steps, phase=phase)) for part in parts]
        assert re.findall(r"[\d.]+%", line) == shares


def check_bars(analysis, steps):
    for shown in budget.budgets(analysis, groups_of(analysis)):
        for group, pieces in shown.bars:
            own = [step for step in steps if step["phase"] == shown.phase and step["rank"] in group.ranks]
            assert sum(ns for _, ns in pieces) == pytest.approx(total(own) / len(own), abs=len(PARTS))
            assert dict(pieces).get(PART_TERMS["wait"], 0) == pytest.approx(
                total(own, "wait") / len(own), abs=1
            )
    columns = tables.tables(analysis, tables.listed_gaps(analysis), budget.rank_parts(analysis))[-1][
        "columns"
    ]
    for part in PARTS:
        expected = [total(steps, part, rank=rank) for rank in columns["rank"]]
        assert columns.get(f"{part}_ns", [0] * len(expected)) == expected


def check_charts(analysis, steps):
    for charts in overview.step_charts(analysis, groups_of(analysis)):
        own = [
            step
            for step in steps
            if step["replica"] == charts["replica"] and step["index"] in charts["index"]
        ]
        heat = charts["waiting"]["ns"] if charts["waiting"] else []
        assert sum(ns for row in heat for ns in row if ns == ns) == total(own, "wait")
    shown = sum(row["ns"] for row in overview.totals(analysis)["causes"])
    assert shown == pytest.approx(total(steps, "idle") / len(analysis.ranks))


def check_timeline(analysis, steps):
    drawn = timeline(analysis, analysis.gaps.index[:0], groups_of(analysis), TextTable())
    for rank in drawn["ranks"]:
        lengths = dict(zip(rank["steps"]["step"], rank["steps"]["duration"], strict=True))
        for step in steps:
            if step["rank"] == rank["rank"]:
                # Only a wait for requests, or a pause of the recording, is drawn and not counted.
                assert lengths[step["index"]] == max(step["step_ns"], step["end_ns"] - step["start_ns"])


def check_what_if(analysis, steps):
    """Transfers twice as fast gain at most half of the time that they take."""
    rows = {(row["name"], row["phase"]): row for row in analysis.what_if["scenarios"]}
    for (name, phase), row in rows.items():
        if name == "faster-link":
            most = max(step["account_ns"]["transfer"] for step in steps if step["phase"] == phase)
            assert rows["baseline", phase]["step_ns"] - row["step_ns"] <= 1.05 * most / 2
