"""The ranks' summaries, merged into the tables of an analysis."""

from collections.abc import Collection
from typing import Any

import pandas as pd

from llmprof.account import account_table, accounted, stepless_account_table
from llmprof.analysis import Tables
from llmprof.analyzers.job.members import Member
from llmprof.analyzers.merge.alignment import Alignment
from llmprof.analyzers.merge.outliers import find_outliers, without_bubbles
from llmprof.analyzers.merge.tables.collectives import collective_summary, collective_table
from llmprof.analyzers.merge.tables.gaps import gap_tables
from llmprof.analyzers.merge.tables.kernels import kernel_tables
from llmprof.analyzers.merge.tables.parts import part_tables
from llmprof.analyzers.merge.tables.stacking import Merger
from llmprof.analyzers.merge.tables.steps import rank_table, step_table
from llmprof.analyzers.rank.summary import RankSummary
from llmprof.documents import Setup
from llmprof.schema import in_schema
from llmprof.steps import KEY, Steps


def merge(
    summaries: list[RankSummary],
    members: list[Member],
    alignment: Alignment,
    setup: Setup,
    only_ranks: Collection[int] | None = None,
) -> tuple[Tables, pd.DataFrame]:
    """The tables, and their outlying steps as `find_outliers` gives them."""
    merger = Merger(summaries, alignment, only_ranks)
    ranks, rows = rank_table(merger, members), in_schema("steps", step_table(merger))
    gaps, comparable = gap_tables(merger), _comparable(Steps(rows), ranks)
    outliers = without_bubbles(
        find_outliers(comparable), comparable, gaps["gap_causes_by_step"], alignment.layout
    )
    # The copy joins columns of one type, which makes each of the many selections of steps faster.
    steps = Steps(rows.assign(outlier=pd.MultiIndex.from_frame(rows[KEY]).isin(outliers.index)).copy())
    tables = {
        "ranks": ranks,
        "steps": steps.rows,
        "phases": steps.phases,
        "phases_by_replica": steps.phases_by_replica,
        "collectives": collective_table(merger),
        **kernel_tables(merger, steps),
        **gaps,
        "gpu_metrics": pd.DataFrame(
            [{"rank": s.rank, **row} for s in merger.summaries for row in s.gpu_metrics]
        ),
    }
    tables |= part_tables(merger, members, tables["op_names"])
    if steps:
        tables["account"] = account_table(accounted(steps, ranks), tables["gap_causes_by_step"])
    else:
        tables["account"] = stepless_account_table(ranks, tables["gap_causes"])
    checked: dict[str, Any] = {name: in_schema(name, table) for name, table in tables.items()}
    merged = Tables(
        **checked,
        collective_summary=collective_summary(tables["collectives"], merger),
        setup=setup,
        layout=alignment.layout,
        origin_unix_ns=alignment.origin_unix_ns,
    )
    return merged, outliers


def _comparable(steps: Steps, ranks: pd.DataFrame) -> Steps:
    """Serving steps whose time can be trusted. With no ops at all, the markers' times are all there is."""
    measured = ranks.dropna(subset=["idle_ns"])["rank"]
    return steps.serving.with_ops.of_ranks(measured) if len(measured) else steps.serving
