"""What the timeline and the Perfetto export both need to know of the events that an analysis kept."""

import numpy as np
import pandas as pd

from llmprof.analysis import Analysis
from llmprof.detail import RankDetail
from llmprof.trace import NONE, Ints


def collective_times(analysis: Analysis, detail: RankDetail, column: str) -> Ints:
    """For each op, a column of its row in `collectives`. NONE unless it is a matched collective."""
    table, ids = analysis.collectives, detail.labels.collective
    own_ids = table["id"].to_numpy(np.int64, na_value=NONE)
    own = (table["rank"].to_numpy() == detail.rank) & (own_ids != NONE)
    by_id = np.full(max(own_ids.max(initial=NONE), ids.max(initial=NONE)) + 2, NONE)  # the last is for NONE
    by_id[own_ids[own]] = table[column].to_numpy(np.int64, na_value=NONE)[own]
    return by_id[ids]


def gaps_of(analysis: Analysis, detail: RankDetail, also: pd.Index | None = None) -> pd.DataFrame:
    """The rank's gaps that touch its windows or are among the rows `also`, in order of time."""
    gaps = analysis.gaps
    keep = gaps["rank"].to_numpy() == detail.rank
    if not analysis._detail.complete:
        start = gaps["start_ns"].to_numpy(np.int64)
        end = start + gaps["duration_ns"].to_numpy(np.int64)
        wanted = gaps.index.isin([] if also is None else also)
        for window_start, window_end in detail.windows:
            wanted |= (start < window_end) & (end > window_start)
        keep &= wanted
    return gaps[keep].sort_values("start_ns", kind="stable")
