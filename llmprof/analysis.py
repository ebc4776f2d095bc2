"""The result of an analysis. docs/reference/outputs.md describes every column."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import msgspec
import pandas as pd

from llmprof.detail import Detail
from llmprof.documents import (
    CollectiveSummary,
    Expectation,
    Latency,
    Moment,
    SeenModel,
    Setup,
    Speculation,
    StepCostSummary,
    WhatIf,
    no_latency,
    no_model,
    no_what_if,
)
from llmprof.layout import Group, Layout, Replica
from llmprof.schema import SCHEMAS, empty_table
from llmprof.steps import Steps


@dataclass
class Finding:
    id: str
    severity: str  # "error" (the capture is incomplete), "warning" or "info"
    title: str
    evidence: str
    advice: str
    cost_ns: int | None = None
    ranks: list[int] = field(default_factory=list)
    # Where to look, as far as it applies.
    phase: str | None = None
    step: int | None = None
    start_ns: int | None = None
    end_ns: int | None = None
    function: str | None = None
    replica: int | None = None  # whose figures and step these are, where there are several
    requests: list[str] = field(default_factory=list)  # the ids of those that were hurt, the worst first
    caused_by: list[str] = field(default_factory=list)  # and of those that hurt them


def _added_table(name: str) -> Any:
    """A table that came after the first release. It is empty unless it is given."""
    return field(default_factory=lambda: empty_table(name), kw_only=True)


def _frame(rows: Sequence[msgspec.Struct], kind: type[msgspec.Struct]) -> pd.DataFrame:
    return pd.DataFrame(map(msgspec.structs.astuple, rows), columns=kind.__struct_fields__)


@dataclass(frozen=True, repr=False)
class Tables:
    """What was measured. Findings and predictions are worked out from this, and never change it."""

    ranks: pd.DataFrame
    steps: pd.DataFrame
    phases: pd.DataFrame
    kernels: pd.DataFrame
    kernels_by_phase: pd.DataFrame
    kernels_by_rank: pd.DataFrame
    kernels_by_step: pd.DataFrame
    gaps: pd.DataFrame
    gap_causes: pd.DataFrame
    gap_causes_by_step: pd.DataFrame
    host_functions: pd.DataFrame
    host_time: pd.DataFrame
    stacks: pd.DataFrame
    collectives: pd.DataFrame
    collective_summary: CollectiveSummary
    setup: Setup
    account: pd.DataFrame = _added_table("account")
    phases_by_replica: pd.DataFrame = _added_table("phases_by_replica")
    serving_kernels: pd.DataFrame = _added_table("serving_kernels")
    gpu_metrics: pd.DataFrame = _added_table("gpu_metrics")
    counters: pd.DataFrame = _added_table("counters")
    op_names: pd.DataFrame = _added_table("op_names")
    requests: pd.DataFrame = _added_table("requests")
    token_gaps: pd.DataFrame = _added_table("token_gaps")
    worker_waits: pd.DataFrame = _added_table("worker_waits")
    parts: pd.DataFrame = _added_table("parts")
    layers: pd.DataFrame = _added_table("layers")
    layer_kernels: pd.DataFrame = _added_table("layer_kernels")
    parts_by_step: pd.DataFrame = _added_table("parts_by_step")
    kernel_shapes: pd.DataFrame = _added_table("kernel_shapes")
    launches: pd.DataFrame = _added_table("launches")
    model: SeenModel = field(default_factory=no_model, kw_only=True)
    latency: Latency = field(default_factory=no_latency, kw_only=True)
    layout: Layout = field(default_factory=Layout, kw_only=True)
    origin_unix_ns: int | None = field(default=None, kw_only=True)
    speculation: Speculation | None = field(default=None, kw_only=True)
    step_cost: StepCostSummary | None = field(default=None, kw_only=True)

    @property
    def replicas(self) -> pd.DataFrame:
        return _frame(self.layout.replicas, Replica)

    @property
    def groups(self) -> pd.DataFrame:
        return _frame(self.layout.groups, Group)

    def host_stack(self, stack: int) -> list[str]:
        """The names of a `stack` of `gaps` or `host_time`, outermost first."""
        (parents, names), frames = self._stack_tree, []
        while stack >= 0:
            frames.append(names[stack])
            stack = parents[stack]
        return frames[::-1]

    def function_of(self, stack: int) -> str | None:
        """The function that a `stack` is blamed on."""
        function = self.stacks["function"].array[stack] if stack >= 0 else None
        return function if isinstance(function, str) else None

    @cached_property
    def _stack_tree(self) -> tuple[list[int], list[str]]:
        return self.stacks["parent"].tolist(), self.stacks["name"].tolist()

    @cached_property
    def _on_cpu(self) -> bool:
        return bool((self.ranks["device_kind"] == "cpu").all())

    @cached_property
    def _steps(self) -> Steps:
        return Steps(self.steps)

    @cached_property
    def _main_account(self) -> pd.DataFrame:
        """The account without start-up, unless there is nothing else."""
        return self.account[self.account["phase"] != "startup"] if self._steps.serving else self.account

    @cached_property
    def _short_names(self) -> dict[str, str]:
        return dict(zip(self.op_names["name"], self.op_names["short_name"], strict=True))

    def _short_name(self, name: str) -> str:
        return self._short_names.get(name, name)

    def _of_ranks(self, ranks: Collection[int]) -> "Tables":
        """The rows of some ranks. Tables with no `rank` column, other than `phases`, stay those of the job."""
        tables = {name: getattr(self, name) for name, columns in SCHEMAS.items() if "rank" in columns}
        own: dict[str, Any] = {name: table[table["rank"].isin(ranks)] for name, table in tables.items()}
        return replace(self, phases=Steps(own["steps"]).phases, **own)


@dataclass(frozen=True, repr=False)
class Analysis(Tables):
    """Tables are DataFrames. Times are integer ns on one clock; what a trace cannot give is missing."""

    findings: list[Finding] = field(default_factory=list)
    what_if: WhatIf = field(default_factory=no_what_if)
    expectation: Expectation | None = None
    moment: Moment | None = None
    _detail: Detail = field(default_factory=Detail)
    _is_stored: bool = field(default=False, kw_only=True)  # it was opened, and has no events

    def __repr__(self) -> str:
        return f"<Analysis of {len(self.ranks)} ranks: {', '.join(f.id for f in self.findings)}>"

    def _repr_html_(self) -> str:
        from llmprof.reports.html import notebook_view

        return notebook_view(self)
