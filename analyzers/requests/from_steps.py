"""The time between tokens where steps are all that was recorded."""

import numpy as np
import pandas as pd

from llmprof.analysis import Tables
from llmprof.analyzers.rank.gaps.requests import REQUEST_WAIT_NS
from llmprof.steps import KEY, Steps


def gaps_from_steps(tables: Tables) -> pd.DataFrame:
    """A row for each step that gave running streams a token, and for the prefill steps that they sat out before it.

    Columns: `replica`, `copy` (which tells a replica's data-parallel copies apart),
    `gap_ns`, `streams`, and of the prompts in that time `prompt_ns` (work beyond a usual
    decode step), `prompt_tokens` and `step` (the longest). Decode steps of 4 ms at batch 8, a prefill of one prompt
    in 60 ms, and a decode at batch 9: 8 streams waited 64 ms, and the new one 4 ms.
    """
    steps = tables._steps.serving
    # A stream's token takes a turn through all the stages, and steps do not say which batch it is in.
    replicas = [replica for replica in tables.layout.replicas if (replica.pp or 1) == 1]
    if not steps.rows["phase"].isin(["decode", "mixed"]).any():
        return pd.DataFrame()
    # Copies that share experts step together, but each has its own streams.
    copies = [[rank for replica in replicas if (replica.dp or 1) == 1 for rank in replica.ranks]]
    copies += [[rank] for r in replicas if (r.dp or 1) > 1 for rank in r.ranks[:: r.tp or 1]]
    found = [
        _of_copy(own).assign(copy=ranks[0])
        for ranks in copies
        if (of_ranks := steps.of_ranks(ranks))
        for _, own in _times(of_ranks).groupby("replica")
    ]
    return pd.concat(found, ignore_index=True) if found else pd.DataFrame()


def _times(steps: Steps) -> pd.DataFrame:
    by_step = steps.rows.assign(off_duty_ns=steps.off_duty_ns).groupby(KEY)
    times = steps.times.assign(
        idle_ns=by_step["step_idle_ns"].median(), after_pause=by_step["off_duty_ns"].min() >= REQUEST_WAIT_NS
    ).reset_index()
    return times[times["batch"].fillna(1) > 0]


def _of_copy(times: pd.DataFrame) -> pd.DataFrame:
    index, step_ns, idle_ns, batch, tokens = (
        times[name].to_numpy(float, na_value=0).astype(np.int64)
        for name in ("index", "step_ns", "idle_ns", "batch", "tokens")
    )
    decodes, mixed, prefills = (
        (times["phase"] == phase).to_numpy() for phase in ("decode", "mixed", "prefill")
    )
    yields = np.flatnonzero(decodes | mixed)
    last, now = yields[:-1], yields[1:]

    def between(values: np.ndarray) -> np.ndarray:
        through = np.cumsum(values * prefills)
        return through[now] - through[last]

    unbroken = index[now] - index[last] == between(np.ones_like(index)) + 1
    unbroken &= np.diff(np.cumsum(times["after_pause"].to_numpy(bool))[yields]) == 0
    streams = np.where(mixed[now], np.minimum(batch[now] - 1, batch[last]), batch[now]).clip(1) * unbroken
    # Those that were not begun by the prefill steps in between sat them out. With no batch sizes, none is known to.
    waited = np.minimum(batch[now] - mixed[now] - between(batch), batch[last]).clip(0, streams)
    waited = np.where(now - last > 1, waited, streams)
    work_ns = step_ns - idle_ns
    usual_ns = int(np.median(work_ns[decodes])) if decodes.any() else int(work_ns[yields].min(initial=0))
    own_ns = (work_ns[now] - usual_ns).clip(0) * mixed[now]
    own_tokens = (tokens[now] - streams).clip(0) * mixed[now]
    # The longest of the steps from each `last`, exclusive, to its `now`.
    by_length = np.argsort(step_ns)
    ranked = np.argsort(by_length)[: yields[-1] + 1 if len(now) else 0]
    longest = by_length[np.maximum.reduceat(ranked, last + 1)] if len(now) else now
    columns = {
        "gap_ns": np.r_[step_ns[now] + between(step_ns), step_ns[now]],
        "streams": np.r_[waited, streams - waited],
        "prompt_ns": np.r_[own_ns + between(work_ns), own_ns],
        "prompt_tokens": np.r_[own_tokens + between(tokens), own_tokens],
        "step": np.r_[index[longest], index[now]],
    }
    gaps = pd.DataFrame(columns).assign(replica=times["replica"].iloc[0])
    return gaps[gaps["streams"] > 0]
