"""Split prefill and decode: how busy each pool is, and what moving the KV cache costs."""

from collections.abc import Iterator

import pandas as pd

from llmprof.analysis import Finding
from llmprof.analyzers.findings.facts import Facts
from llmprof.analyzers.glossary import layer_role
from llmprof.units import count, duration, listed, percent

# A pool that is in steps for this share of its window has no room for more requests.
FULL = 0.9
KV_SHARE = 0.1
_LIMITS = {
    "prefill": "Prefill limits: while it is full, decode has time to spare. Move GPUs from decode to prefill.",
    "decode": "Decode is always at work and prefill has time to spare. If decode's batches or KV cache are "
    "full too, move GPUs from prefill to decode.",
}


def pools(facts: Facts) -> Iterator[Finding]:
    layout, steps = facts.analysis.layout, facts.analysis._steps.serving
    if not steps or not (layout.has_pools or len(_staging(facts))):
        return
    pool_of = {rank: replica.pool for replica in layout.replicas for rank in replica.ranks}
    by_rank = steps.rows.assign(since_ns=steps.counted_from_ns).groupby("rank")
    ranks = by_rank.agg(step_ns=("step_ns", "sum"), first=("since_ns", "min"), last=("end_ns", "max"))
    ranks["pool"] = ranks.index.map(pool_of)
    ranks["kv_ns"] = _kv_transfer_ns(facts).reindex(ranks.index, fill_value=0).astype(float)
    ranks["window_ns"] = (ranks["last"] - ranks["first"]).clip(lower=1)
    by_pool = ranks.groupby("pool")[["step_ns", "kv_ns", "window_ns"]].mean().sort_index(ascending=False)
    if len(by_pool) > 1:
        yield _busy(facts, ((by_pool["step_ns"] - by_pool["kv_ns"]) / by_pool["window_ns"]).clip(0, 1))
    if by_pool["kv_ns"].any():
        yield _kv_transfer(by_pool, ranks)


def _busy(facts: Facts, busy: pd.Series) -> Finding:
    full = busy.index[busy >= FULL]
    replicas = [replica.pool for replica in facts.analysis.layout.replicas]
    sizes = listed(f"{count(replicas.count(pool), 'replica')} for {pool}" for pool in busy.index)
    return Finding(
        "split-pools",
        "info",
        "The pools are at work for "
        + listed(f"{percent(share)} ({pool})" for pool, share in busy.items())
        + " of the time",
        f"There are {sizes}. Each share is of the time from a rank's first step to its last, without waits for "
        "requests and KV transfer.",
        _LIMITS.get(full[0], "") if len(full) == 1 else "",
    )


def _kv_transfer_ns(facts: Facts) -> pd.Series:
    """For each rank: sends and receives that are no pipeline's, where no compute hides them, and staging kernels."""
    tables = facts.analysis
    rows = tables.collectives[tables._steps.serving.holds(tables.collectives)]
    plain = [
        rank for r in tables.layout.replicas if (r.ep or 1) == 1 and r.pool != "both" for rank in r.ranks
    ]
    rows = rows[(rows["kind"] == "send_recv") & ~facts.between_stages(rows) & rows["rank"].isin(plain)]
    # Waiting for the other pool is not the transfer's doing.
    moved = rows.assign(charged_ns=rows["charged_ns"] - rows["charged_wait_ns"].fillna(0))
    both = pd.concat([table[["rank", "charged_ns"]] for table in (moved, _staging(facts))])
    return both.groupby("rank")["charged_ns"].sum()


def _staging(facts: Facts) -> pd.DataFrame:
    """The kernels that stage KV cache. They show a transfer even in a trace of one pool."""
    kernels = facts.analysis.kernels_by_rank
    staging = [name for name in kernels["name"].unique() if layer_role(name) == "kv-transfer"]
    return kernels[kernels["name"].isin(staging)]


def _kv_transfer(by_pool: pd.DataFrame, ranks: pd.DataFrame) -> Finding:
    shares = by_pool["kv_ns"] / by_pool["step_ns"].clip(lower=1)
    pool, is_costly = str(shares.idxmax()), shares.max() >= KV_SHARE
    each = listed(
        duration(ns) + f" in {name}" * (name != "both") for name, ns in by_pool["kv_ns"].items() if ns
    )
    whose = "" if pool == "both" else f"the {pool} pool's "
    return Finding(
        "kv-transfer",
        "warning" if is_costly else "info",
        f"Moving the KV cache takes {percent(shares.max())} of {whose}step time",
        f"On the mean rank, that is {each}: staging kernels, and sends and receives that no compute hides. "
        "Transfers by RDMA run no kernel, and do not show.",
        "Send each layer's KV cache while the next is computed, use a faster link, or keep the cache in FP8."
        * bool(is_costly),
        int(by_pool["kv_ns"][pool]),
        ranks.index[ranks["pool"] == pool].tolist(),
    )
