"""What speculative decoding costs and gains in a typical step."""

from pathlib import Path

import numpy as np
import pandas as pd

from llmprof.analysis import Tables
from llmprof.analyzers.merge.alignment import Alignment
from llmprof.analyzers.rank.summary import RankSummary
from llmprof.documents import Speculation
from llmprof.trace import NONE

# A prefill tells what a token costs if it has this many times the tokens of a verify pass.
MORE_TOKENS = 2


def describe_speculation(
    tables: Tables, summaries: list[RankSummary], alignment: Alignment, files: list[Path]
) -> Speculation | None:
    drafts = [
        pd.DataFrame({**s.drafts, "rank": s.rank, "index": alignment.step_index(s.rank, s.drafts["step"])})
        for s in summaries
        if s.drafts is not None
    ]
    if not drafts:
        return None
    steps = tables.steps.merge(pd.concat(drafts), on=["rank", "index"])
    if (rows := steps[(steps["phase"] == "decode") & (steps["draft_ns"] > 0)]).empty:
        return None
    step_ns = int(rows["step_ns"].median())
    draft_ns = int((rows["draft_ns"] / rows["step_ns"].clip(lower=1)).median() * step_ns)
    if draft_ns >= step_ns:
        return None
    told = rows[(rows["accepted"] != NONE) & (rows["batch"] > 0).fillna(False)]
    tokens = 1 + told["accepted"].sum() / told["batch"].sum() if len(told) else _recorded(tables, files)
    power = 1 if tables._on_cpu else 2
    plain_ns = max(step_ns - draft_ns - _for_checking_drafts_ns(rows, steps, power), 1)
    return Speculation(
        draft_ns=draft_ns,
        verify_ns=step_ns - draft_ns,
        tokens_per_step=None if tokens is None else round(float(tokens), 3),
        break_even=round(step_ns / plain_ns, 3),
        plain_ns=plain_ns,
    )


def _for_checking_drafts_ns(verifying: pd.DataFrame, steps: pd.DataFrame, power: int) -> int:
    """What a verify pass spends on having more tokens than one for each request. It is 0 where nothing tells.

    Compute outside attention is taken to follow a rounded roofline, time² = weights² + (tokens × each)²,
    through the verify pass and the cheapest prefill. With 5 ms for 32 tokens and 17 ms for 128, 8 take 2.9 ms.
    A CPU hides little of its arithmetic behind reading the weights, so there the two add up, with `power` 1.
    """
    batch, tokens, ns = verifying[["batch", "tokens", "by_token_ns"]].astype(float).median()
    longer = steps.loc[steps["phase"].isin(["prefill", "mixed"]), ["tokens", "by_token_ns"]].astype(float)
    longer = longer[(longer["tokens"] >= MORE_TOKENS * tokens) & (longer["by_token_ns"] > 0)]
    if longer.empty or not batch < tokens:
        return 0
    each = ((longer["by_token_ns"] ** power - ns**power) / (longer["tokens"] ** power - tokens**power)).min()
    each = np.clip(each, 0, (ns / tokens) ** power)
    return int(ns - (ns**power - each * (tokens**power - batch**power)) ** (1 / power))


def _recorded(tables: Tables, files: list[Path]) -> float | None:
    """The tokens that a request gained in a step, by the scheduler's record of the traced time."""
    from llmprof.analyzers.readers.serving import read_serving

    if tables.origin_unix_ns is None or (serving := read_serving(files)) is None:
        return None
    serving = serving.since(tables.origin_unix_ns)
    batches, shares = serving.batches, serving.shares
    traced = (batches.done >= tables.steps["start_ns"].min()) & (
        batches.scheduled <= tables.steps["end_ns"].max()
    )
    rows = np.flatnonzero((traced & (batches.drafted > 0))[shares.batch] & ~shares.is_prefill)
    return float(shares.produced[rows].mean()) if len(rows) else None
