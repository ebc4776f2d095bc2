"""The steps of a job, and the one meaning of "step time", "serving" and "typical"."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from llmprof.trace import NONE, PERCENTILES, PHASE_NAMES, Ints, Mask, Phase

KEY = ["replica", "index"]
# A step counts as whole with up to this share of it unrecorded.
WHOLE_BUT_FOR = 0.02


class StepKey(NamedTuple):
    """Each replica numbers its own steps from 0."""

    replica: int
    step: int


@dataclass(frozen=True)
class Steps:
    """Some rows of `Analysis.steps`, which has one for each step on each rank."""

    rows: pd.DataFrame

    def __len__(self) -> int:
        return len(self._step_of_row[1])

    def __bool__(self) -> bool:
        return len(self.rows) > 0

    def where(self, kept: "pd.Series | Mask") -> "Steps":
        return self if kept.all() else Steps(self.rows[kept])

    def of_phase(self, phase: str) -> "Steps":
        if phase not in self._by_phase:
            self._by_phase[phase] = self.where(self.rows["phase"].to_numpy() == phase)
        return self._by_phase[phase]

    @cached_property
    def _by_phase(self) -> dict[str, "Steps"]:
        return {}

    def of_replica(self, replica: int) -> "Steps":
        return self.where(self.rows["replica"].to_numpy() == replica)

    def of_ranks(self, ranks: Collection[int]) -> "Steps":
        return self.where(np.isin(self.rows["rank"].to_numpy(), list(ranks)))

    def of_step(self, key: StepKey) -> "Steps":
        return self.where((self.rows["replica"] == key.replica) & (self.rows["index"] == key.step))

    @cached_property
    def serving(self) -> "Steps":
        """Without start-up."""
        return self.where(self._phase_of_row != Phase.STARTUP)

    @property
    def main(self) -> "Steps":
        """What tables and charts cover: the serving steps, or start-up where there is nothing else."""
        return self.serving or self

    @cached_property
    def with_ops(self) -> "Steps":
        return self.where(self.rows["launch_count"] > 0)

    @cached_property
    def usual(self) -> "Steps":
        return self.where(~self.rows["outlier"])

    @cached_property
    def times(self) -> pd.DataFrame:
        """A row for each step, indexed by KEY. Its `step_ns` is the median over its `ranks`.

        Where the ranks of a step differ in phase, the lowest rank's phase is the step's.
        """
        step, first = self._step_of_row
        own = np.flatnonzero(self._phase_of_row == self._phase_of_row[first][step])
        _, ranks, step_ns = _medians(step[own], self.rows["step_ns"].to_numpy()[own])
        times = self.rows[[*KEY, "phase", "tokens", "batch", "context", "outlier"]].take(first).set_index(KEY)
        return times.assign(step_ns=step_ns, ranks=ranks)

    @cached_property
    def _step_of_row(self) -> tuple[Ints, Ints]:
        """Each row's place among the steps in the order of KEY, and each step's first row."""
        replica, index = (self.rows[column].to_numpy(np.int64) for column in KEY)
        _, first, step = np.unique(
            replica * (index.max(initial=0) + 1) + index, return_index=True, return_inverse=True
        )
        return step, first

    @cached_property
    def _phase_of_row(self) -> Ints:
        return pd.Index(PHASE_NAMES, dtype=object).get_indexer(pd.Index(self.rows["phase"], dtype=object))

    @cached_property
    def phases(self) -> pd.DataFrame:
        """The table `Analysis.phases`."""
        return self._phase_table(by_replica=False).drop(columns="replica")

    @property
    def phases_by_replica(self) -> pd.DataFrame:
        return self._phase_table(by_replica=True)

    def _phase_table(self, by_replica: bool) -> pd.DataFrame:
        """A step whose ranks differ in phase counts in each of them."""
        step, first = self._step_of_row
        keys, _, step_ns = _medians(
            step * len(PHASE_NAMES) + self._phase_of_row, self.rows["step_ns"].to_numpy()
        )
        step, phase = np.divmod(keys, len(PHASE_NAMES))
        kind = self.rows["replica"].to_numpy(np.int64)[first][step] * by_replica * len(PHASE_NAMES) + phase
        rows = []
        for each in np.unique(kind).tolist():
            taken, (replica, code) = step_ns[kind == each], divmod(each, len(PHASE_NAMES))
            percentiles = np.quantile(taken, list(PERCENTILES.values())).round().astype(np.int64)
            rows.append((replica, PHASE_NAMES[code], len(taken), *percentiles, taken.sum()))
        return pd.DataFrame(rows, columns=["replica", "phase", "count", *PERCENTILES, "total_ns"])

    @cached_property
    def phases_by_weight(self) -> list[str]:
        """Those that fill most of a usual run come first. Totals would let one compilation decide."""
        weights = {
            phase: (phase != "startup", (count - 1) * p50_ns, p50_ns)
            for phase, count, p50_ns in self.phases[["phase", "count", "p50_ns"]].itertuples(index=False)
        }
        return sorted(weights, key=weights.__getitem__, reverse=True)

    def keys(self) -> list[StepKey]:
        return list(
            map(StepKey, *(self.rows[column].to_numpy()[self._step_of_row[1]].tolist() for column in KEY))
        )

    def typical(self) -> StepKey:
        """The step nearest to the median time, among those that every rank of their replica recorded.

        Where only some steps were profiled, it is one of those.
        """
        times = (self.with_ops or self).times
        whole = times.loc[times["ranks"] == times.groupby("replica")["ranks"].transform("max"), "step_ns"]
        # The first step has no step before it to be measured from.
        later = whole[whole.groupby("replica").cumcount() > 0]
        whole = later if len(later) > 1 else whole
        return _key_of_least((whole - times["step_ns"].median()).abs())

    def slowest(self) -> StepKey:
        return _key_of_least(-self.times["step_ns"])

    def of_commonest_size(self) -> "Steps":
        sizes = self.times.groupby(self.times["tokens"].fillna(0))["step_ns"].agg(["size", "sum"])
        tokens = self.rows.groupby(KEY)["tokens"].transform("first").fillna(0)
        return self.where((tokens == sizes.sort_values(["size", "sum"]).index[-1]).to_numpy(bool))

    @property
    def counted_from_ns(self) -> pd.Series:
        """Where each row's `step_ns` begins: at the gap that leads to it, less any wait for requests."""
        return self.rows["start_ns"].clip(upper=self.rows["end_ns"] - self.rows["step_ns"])

    @property
    def off_duty_ns(self) -> pd.Series:
        """What each row's `step_ns` leaves out: a wait for requests, or a pause of the recording."""
        rows = self.rows
        return rows["gap_before_ns"].fillna(0) + rows["end_ns"] - rows["start_ns"] - rows["step_ns"]

    @property
    def lost_ops(self) -> Mask:
        """Which rows have too much unrecorded time to count as whole."""
        unknown_ns = self.rows["step_unknown_ns"].to_numpy(np.int64, na_value=0)
        return unknown_ns > WHOLE_BUT_FOR * self.rows["step_ns"].to_numpy()

    def holds(self, table: pd.DataFrame) -> Mask:
        """Which rows of a table with `rank` and `step` belong to these steps."""
        own_rank, own_step = (self.rows[column].to_numpy(np.int64) for column in ("rank", "index"))
        rank, step = table["rank"].to_numpy(), table["step"].to_numpy(np.int64, na_value=NONE)
        ranks, places = np.unique(own_rank, return_inverse=True)
        # The last row and column of the grid stand for any other rank and step.
        grid = np.zeros((len(ranks) + 1, own_step.max(initial=0) + 2), bool)
        grid[places, own_step] = True
        row_at = np.full(max(own_rank.max(initial=0), rank.max(initial=0)) + 1, grid[:-1].size)
        row_at[ranks] = np.arange(len(ranks)) * grid.shape[1]
        cell = np.minimum(step, grid.shape[1] - 1)
        cell += row_at.take(rank)  # step NONE falls in the last column of the row before
        return grid.take(cell)


def _medians(keys: Ints, values: Ints) -> tuple[Ints, Ints, Ints]:
    """The distinct keys in order, with the count and the median of each one's values."""
    order = np.lexsort([values, keys])
    distinct, first, count = np.unique(keys[order], return_index=True, return_counts=True)
    return distinct, count, (values[order[first + (count - 1) // 2]] + values[order[first + count // 2]]) // 2


def _key_of_least(values: pd.Series) -> StepKey:
    return StepKey(*map(int, values.index[int(values.to_numpy().argmin())]))
