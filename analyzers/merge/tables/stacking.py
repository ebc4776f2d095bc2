"""Stack the ranks' tables into one, on the common clock, step numbers and names."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from llmprof.analyzers.columns import Table, dense_codes, lookup
from llmprof.analyzers.merge.alignment import Alignment
from llmprof.analyzers.merge.communication import divide_communication
from llmprof.analyzers.rank.summary import RankSummary
from llmprof.trace import NONE, Ints


class Merger:
    """A rank that is not among `only_ranks` still tells the others' waiting from their transfer."""

    def __init__(
        self, summaries: list[RankSummary], alignment: Alignment, only_ranks: Collection[int] | None
    ) -> None:
        self.all_summaries, self.alignment, self._only_ranks = summaries, alignment, only_ranks
        self.communication = divide_communication(summaries, alignment)
        self.summaries = [summary for summary in summaries if self.reports(summary.rank)]
        self.names = sorted({name for summary in summaries for name in summary.names.values()})
        code_of = {name: code for code, name in enumerate(self.names)}
        self._recodings = {summary.rank: _recoding(summary.names, code_of) for summary in summaries}

    def reports(self, rank: int) -> bool:
        return self._only_ranks is None or rank in self._only_ranks

    def stack(
        self,
        table_of: Callable[[RankSummary], Table],
        columns: str,
        names: Sequence[str] = (),
        every_rank: bool = False,
    ) -> Table:
        """`columns` (separated by spaces) of every reported rank, after a `rank` column."""
        summaries = self.all_summaries if every_rank else self.summaries
        tables = [table_of(summary) for summary in summaries]
        lengths = [len(next(iter(table.values()))) for table in tables]
        stacked = {"rank": np.repeat(np.array([summary.rank for summary in summaries], np.int32), lengths)}
        for column in columns.split():
            parts = [
                self._common(s.rank, column, t[column], column in names)
                for s, t in zip(summaries, tables, strict=True)
            ]
            stacked[column] = np.concatenate(parts) if parts else np.zeros(0, np.int64)
        return stacked

    def _common(self, rank: int, column: str, values: Ints, is_name: bool) -> Ints:
        if is_name:
            return lookup(self._recodings[rank], values, NONE)
        if column in ("start", "end", "start_ns", "end_ns"):
            return values + self.alignment.time_shift_ns[rank]
        return self.alignment.step_index(rank, values) if column in ("step", "index") else values


def _recoding(names: dict[int, str], code_of: dict[str, int]) -> Ints:
    table = np.full(max(names, default=NONE) + 1, NONE, np.int32)
    table[list(names)] = [code_of[name] for name in names.values()]
    return table


def labels(codes: Ints, texts: Sequence[str | None]) -> Any:
    """A categorical column. Code NONE, or a text of None, is missing."""
    used, which = dense_codes(codes)
    chosen = [texts[code] if code >= 0 else None for code in used.tolist()]
    categories = {
        text: code for code, text in enumerate(sorted({text for text in chosen if text is not None}))
    }
    recoded = np.array([NONE if text is None else categories[text] for text in chosen], np.int32)
    return pd.Categorical.from_codes(recoded[which], pd.Index(list(categories), dtype=object))


def optional(values: Ints) -> Any:
    """An integer column in which NONE is missing."""
    return pd.arrays.IntegerArray(values.astype(np.int64), values == NONE)


def frame(table: dict[str, Any], **replaced: Any) -> pd.DataFrame:
    return pd.DataFrame({**table, **replaced}, copy=False)
