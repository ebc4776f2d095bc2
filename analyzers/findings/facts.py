"""What the rules of the findings share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from llmprof.account import PARTS, parts_of
from llmprof.analysis import Tables
from llmprof.analyzers.columns import weighted_middle
from llmprof.analyzers.findings.advice import Adviser
from llmprof.analyzers.findings.late_rank import LEAST_SAMPLES, find_late_ranks
from llmprof.analyzers.findings.lateness import Lateness, Reason, explain_lateness
from llmprof.analyzers.findings.one_time import OneTime, find_one_time
from llmprof.analyzers.findings.stretch import Stretch
from llmprof.analyzers.job.cpu_pressure import CpuPressure, oversubscribed_hosts
from llmprof.analyzers.job.model import JobModel
from llmprof.analyzers.job.setup import Capture
from llmprof.analyzers.merge.alignment import Alignment
from llmprof.analyzers.rank.summary import RankSummary
from llmprof.layout import Replica
from llmprof.steps import Steps
from llmprof.units import count, listed


@dataclass
class Facts:
    """Of the whole job, or of one replica."""

    analysis: Tables
    all_outliers: pd.DataFrame  # as `find_outliers` gives them
    capture: Capture
    summaries: list[RankSummary]
    unfiltered: list[RankSummary]
    alignment: Alignment
    model: JobModel

    def of_replica(self, replica: Replica) -> "Facts":
        if len(self.analysis.layout.replicas) == 1:
            return self
        ranks = set(replica.ranks)
        return replace(
            self,
            analysis=self.analysis._of_ranks(ranks),
            all_outliers=self.all_outliers[
                self.all_outliers.index.get_level_values("replica") == replica.index
            ],
            summaries=[summary for summary in self.summaries if summary.rank in ranks],
            unfiltered=[summary for summary in self.unfiltered if summary.rank in ranks],
        )

    @property
    def engine(self) -> str | None:
        return self.analysis.setup["engine"]

    @property
    def under_nsys(self) -> bool:
        return "nsys" in self.analysis.setup["formats"]

    @property
    def is_light(self) -> bool:
        """Whether no profiler ran, and the light record is all there is."""
        return self.analysis.setup["formats"] == ["light"]

    @property
    def on_cpu(self) -> bool:
        return self.analysis._on_cpu

    @cached_property
    def measured_ranks(self) -> list[int]:
        """Those whose busy and idle time can be trusted."""
        return self.analysis.ranks.dropna(subset=["idle_ns"])["rank"].tolist()

    @cached_property
    def serving(self) -> Steps:
        """The serving steps of the measured ranks that have ops."""
        return self.analysis._steps.serving.with_ops.of_ranks(self.measured_ranks)

    @cached_property
    def adviser(self) -> Adviser:
        return Adviser(self.analysis.setup, self.on_cpu)

    @cached_property
    def one_time(self) -> OneTime:
        """The time that this replica loses only once."""
        return find_one_time(self.serving, self.analysis.gaps, self.all_outliers.droplevel("replica"))

    @property
    def outliers(self) -> pd.DataFrame:
        """This replica's slow steps, by index. A cold start is not among them."""
        return self.one_time.outliers

    @cached_property
    def warm(self) -> Steps:
        """The serving steps of one replica, without its cold start."""
        return self.serving.where(~self.serving.rows["index"].isin(self.one_time.cold.index))

    @cached_property
    def usual(self) -> Steps:
        """The warm steps without the outliers. Steady faults are measured on these."""
        return self.warm.where(~self.warm.rows["index"].isin(self.outliers.index))

    @cached_property
    def parts(self) -> pd.DataFrame:
        """The account of the time to judge: a row for each measured rank, and a column for each part."""
        account = self.analysis.account
        totals = account[account["phase"] != "startup"].groupby(["rank", "part"])["total_ns"].sum()
        return totals.unstack().reindex(index=self.measured_ranks, columns=list(PARTS)).fillna(0)

    @cached_property
    def time_ns(self) -> float:
        """The time to judge, as a mean over ranks: that of the serving steps or, with no steps, of the trace."""
        return float(self.parts.sum(axis=1).mean()) if self.measured_ranks else 0

    @property
    def time_name(self) -> str:
        return "step time" if self.analysis._steps else "the trace"

    @cached_property
    def pressures(self) -> list[CpuPressure]:
        return oversubscribed_hosts(self.capture.manifest)

    def stretches(self, steps: Steps | None = None, ranks: list[int] | None = None) -> list[Stretch]:
        """A stretch for each phase of `steps`, by default of all serving steps."""
        ranks = self.measured_ranks if ranks is None else ranks
        if not ranks:
            return []
        if not self.analysis._steps:
            return [Stretch(None, self.serving, ranks, float(self.parts.loc[ranks].sum(axis=1).mean()))]
        steps = (self.serving if steps is None else steps).of_ranks(ranks)
        return [
            Stretch(phase, own := steps.of_phase(phase), ranks, own.rows["step_ns"].sum() / len(ranks))
            for phase in sorted(steps.rows["phase"].unique())
        ]

    def parts_in(self, stretches: list[Stretch]) -> pd.DataFrame:
        """As `parts`, for some stretches."""
        if not self.analysis._steps or not stretches:
            return self.parts
        steps = Steps(pd.concat([stretch.steps.rows for stretch in stretches]))
        return parts_of(steps).groupby(steps.rows["rank"]).sum()

    def left_out(self, stretches: list[Stretch]) -> str:
        """A sentence on the outliers, for a finding that is about the usual steps of these phases."""
        phases = [stretch.phase for stretch in stretches]
        slow = sum(int(steps["phase"].isin(phases).sum()) for steps in self.one_time)
        lossy = [s for s in stretches if s.phase and not set(s.ranks) <= set(self.measured_ranks)]
        damaged = sum(len(self.usual.of_phase(str(s.phase))) - len(s.steps) for s in lossy)
        parts = [count(slow, "unusually slow step")] * (slow > 0)
        parts += [f"{count(damaged, 'step')} in which kernels were lost"] * (damaged > 0)
        return f" This leaves out {listed(parts)}." if parts else ""

    @cached_property
    def serving_collectives(self) -> pd.DataFrame:
        """The matched collectives of the serving steps, with their charged waiting as `wait_ns`."""
        return self._matched_in(self.serving)

    def _matched_in(self, steps: Steps) -> pd.DataFrame:
        rows = self.analysis.collectives.dropna(subset=["id"])
        rows = rows[steps.holds(rows)] if self.analysis._steps else rows
        return rows.assign(wait_ns=rows["charged_wait_ns"])

    @cached_property
    def first_collectives(self) -> pd.Series:
        """The id of each group's first collective, whose wait tells only when the ranks started."""
        return (
            self.analysis.collectives.dropna(subset=["id"])
            .sort_values("end_ns")
            .drop_duplicates("group")["id"]
        )

    @cached_property
    def lockstep_collectives(self) -> pd.DataFrame:
        """The collectives that all ranks should reach together. A pipeline stage waits for its input by design."""
        return self._in_lockstep(self.serving_collectives)

    def _in_lockstep(self, rows: pd.DataFrame) -> pd.DataFrame:
        replica_of, groups = self.analysis.layout.replica_of_rank(), enumerate(self.alignment.matches.groups)
        own = [i for i, ranks in groups if len({replica_of[rank] for rank in ranks}) == 1]
        # NCCL also runs the experts' all-to-all as sends and receives.
        by_design = self.between_stages(rows) | (
            (rows["kind"] == "send_recv") & ((self.replica.ep or 1) == 1)
        )
        return rows[rows["group"].isin(own) & ~by_design & ~rows["id"].isin(self.first_collectives)]

    @property
    def replica(self) -> Replica:
        """The replica that these facts describe."""
        return self.analysis.layout.replicas[self.analysis.ranks["replica"].iloc[0]]

    def between_stages(self, collectives: pd.DataFrame) -> pd.Series:
        pipelines = [replica for replica in self.analysis.layout.replicas if replica.stages]
        groups = enumerate(self.alignment.matches.groups)
        return collectives["group"].isin(
            [i for i, ranks in groups if any(p.spans_stages(ranks) for p in pipelines)]
        )

    @cached_property
    def late_ranks(self) -> list[Lateness]:
        """The ranks that others wait for, whatever the reason: at most one for each phase, the costliest first."""
        if self.pressures or not self.measured_ranks:
            return []  # whichever rank the scheduler starves is late
        workers = {member.rank: member.worker for member in self.capture.roster.ranks if member.worker}
        return [
            explain_lateness(late, self.analysis, self.summaries, workers, self.on_cpu)
            for late in find_late_ranks(*self._comparable())
        ]

    def _comparable(self) -> tuple[pd.DataFrame, list[Stretch]]:
        """The usual steps, with their collectives. Ranks that lost kernels take part if enough steps are whole."""
        steps = self.analysis._steps.serving.with_ops
        ranks, index = sorted(set(steps.rows["rank"].tolist())), steps.rows["index"]
        if self.usual and ranks != self.measured_ranks:
            whole = steps.where(index.isin(self.usual.rows["index"]) & ~index.isin(index[steps.lost_ops]))
            if len(whole) >= LEAST_SAMPLES:
                return self._in_lockstep(self._matched_in(whole)), self.stretches(whole, ranks)
        return self.lockstep_collectives, self.stretches(self.usual)

    def late_because(self, *reasons: Reason) -> list[Lateness]:
        return [lateness for lateness in self.late_ranks if lateness.reason in reasons]


def longest_of(gaps: pd.DataFrame) -> pd.Series:
    return gaps.iloc[int(gaps["duration_ns"].to_numpy().argmax())]


def place_of(gaps: pd.DataFrame, typical: bool = False) -> dict[str, Any]:
    """Where a finding points: the longest of these gaps, or a typical one."""
    if gaps.empty:
        return {}
    gap = gaps.iloc[weighted_middle(gaps["duration_ns"].to_numpy())] if typical else longest_of(gaps)
    return {
        "step": None if pd.isna(gap["step"]) else int(gap["step"]),
        "start_ns": int(gap["start_ns"]),
        "end_ns": int(gap["start_ns"] + gap["duration_ns"]),
    }
