"""The gap tables, and the tree of host stacks that they point into."""

import numpy as np
import pandas as pd

from llmprof.analyzers.columns import sum_by, take
from llmprof.analyzers.merge.tables.stacking import Merger, frame, labels, optional
from llmprof.analyzers.rank.functions import functions
from llmprof.analyzers.rank.gaps.causes import CAUSE_NAMES
from llmprof.analyzers.rank.stacks import FRAME_KINDS, NO_STACK, StackTable
from llmprof.trace import NONE, PHASE_NAMES, Ints


def gap_tables(merger: Merger) -> dict[str, pd.DataFrame]:
    tree: StackTable = {}
    for summary in merger.summaries:
        tree.update(summary.gaps.stacks)
    hashes = np.sort(np.fromiter(tree, np.int64, len(tree)))

    def stack_ids(stacks: Ints) -> Ints:
        return np.where(stacks == NO_STACK, NONE, np.searchsorted(hashes, stacks)).astype(np.int32)

    gaps = merger.stack(
        lambda s: s.gaps.gaps, "step start_ns duration_ns cause before after stack", ["before", "after"]
    )
    by_step = merger.stack(lambda s: s.gaps.by_step, "step cause total_ns")
    by_step = take(by_step, np.flatnonzero(by_step["total_ns"]))
    by_stack = merger.stack(lambda s: s.gaps.by_stack, "phase cause stack total_ns")

    # A cause counts a gap where it has the largest share, and time wherever it has any.
    counted = sum_by({"rank": gaps["rank"], "cause": gaps["cause"]})
    causes = sum_by(
        {key: np.r_[counted[key], by_step[key]] for key in ("rank", "cause")},
        count=np.r_[counted["count"], 0 * by_step["total_ns"]],
        total_ns=np.r_[0 * counted["count"], by_step["total_ns"]],
    )
    causes = take(causes, np.lexsort([-causes["total_ns"], causes["rank"]]))

    nodes = [tree[stack] for stack in hashes.tolist()]
    return {
        "gaps": frame(
            gaps,
            step=optional(gaps["step"]),
            cause=labels(gaps["cause"], CAUSE_NAMES),
            before=labels(gaps["before"], merger.names),
            after=labels(gaps["after"], merger.names),
            stack=stack_ids(gaps["stack"]),
        ),
        "gap_causes": frame(causes, cause=np.array(CAUSE_NAMES, object)[causes["cause"]]),
        "gap_causes_by_step": frame(
            by_step, step=optional(by_step["step"]), cause=labels(by_step["cause"], CAUSE_NAMES)
        ),
        "host_functions": _host_functions(merger),
        "host_time": frame(
            by_stack,
            phase=labels(by_stack["phase"], PHASE_NAMES),
            cause=labels(by_stack["cause"], CAUSE_NAMES),
            stack=stack_ids(by_stack["stack"]),
        ),
        "stacks": frame(
            {"id": np.arange(len(nodes))},
            parent=stack_ids(np.array([node.parent for node in nodes], np.int64)),
            name=labels(np.arange(len(nodes)), [node.name for node in nodes]),
            kind=labels(np.array([node.kind for node in nodes], np.int64), FRAME_KINDS),
            function=labels(np.arange(len(nodes)), functions(tree, hashes.tolist())),
        ),
    }


def _host_functions(merger: Merger) -> pd.DataFrame:
    table = merger.stack(lambda s: s.gaps.by_function, "step function total_ns")
    lists = [summary.gaps.functions for summary in merger.summaries]
    first = np.cumsum([0, *map(len, lists)])[
        np.searchsorted([s.rank for s in merger.summaries], table["rank"])
    ]
    function = labels(first + table["function"], [name for names in lists for name in names])
    return frame(table, step=optional(table["step"]), function=function)
