"""A replica whose steps take longer than the same steps on the others."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from llmprof.account import parts_of
from llmprof.analysis import Finding
from llmprof.analyzers.findings.facts import Facts
from llmprof.analyzers.job.cpu_pressure import extra_queueing_ns
from llmprof.layout import Replica
from llmprof.units import a_step, count, duration, percent, rank_list

# A replica is slow when three quarters of its steps take this much longer than three quarters of its peers'.
SLOWER_BY = 0.15
# One peer does not show how far healthy replicas differ, and cores that share caches and clocks differ widely.
# There the medians must also be this far apart, or less where the thread blocks show that the work is the same.
SURELY_SLOWER_BY, WITH_SAME_WORK = 0.5, 0.3
# Fewer steps of one size than this have no usual time.
LIKE_STEPS = 5
# Sizes within this factor are alike: a server's batches seldom repeat. The second is for a replica with no such peer.
LIKE_SIZES, NEAR_SIZES = 2**0.5, 4
# A slower device stretches every kernel. Only longer contexts put this share of the loss into attention.
ATTENTION_EXPLAINS = 0.75
# Less of the cost than this goes without a sentence.
NAMED_REST = 0.01

_DEVICE = "Check its GPUs' clocks, power and temperature (nvidia-smi -q -d PERFORMANCE), and what else runs on them."
_STARVED = "It spent most of that time queued for a CPU. Give it CPUs of its own."
# For the part of the account that grew most: what to call it, and what to try.
_LONGER = {
    "compute": ("in its kernels", _DEVICE),
    "graph": ("in its graphs", _DEVICE),
    "copy": ("in copies", "Check its GPUs' PCIe width and NUMA node (nvidia-smi topo -m)."),
    "transfer": ("in transfers between its ranks", "Check the links between its GPUs (nvidia-smi topo -m)."),
    "wait": ("waiting between its ranks", "See which of its ranks arrives last at the collectives."),
    "idle": ("idle time", "Compare its host with the others: CPUs, other load, and the requests' settings."),
    "unknown": ("", "Compare its host and its devices with the others', and the lengths of its requests."),
}


def slow_replica(facts: Facts) -> Iterator[Finding]:
    """Only like is compared with like: the same pool, split, device, phase and size of step."""
    layout = facts.analysis.layout
    if len(layout.replicas) < 2 or facts.pressures or not facts.analysis._steps.serving:
        return
    sized = _against_peers(facts)
    same_work = sized["blocks"].between(1, (1 + SLOWER_BY) * sized["peers_blocks"])
    on_gpus = np.select([sized["replicas"] > 2, same_work], [SLOWER_BY, WITH_SAME_WORK], SURELY_SLOWER_BY)
    slower_by = SURELY_SLOWER_BY if facts.on_cpu else on_gpus
    is_apart = sized["low"] > (1 + SLOWER_BY) * sized["peers_high"]
    sized["is_slow"] = is_apart & (sized["median"] > (1 + slower_by) * sized["peers"] * sized["larger"])
    # A replica that is slow is slow at most sizes. One odd size among many is chance.
    votes = sized["steps"].where(sized["is_slow"], -sized["steps"])
    sized = sized[votes.groupby(sized["replica"]).transform("sum") > 0]
    slow = sized[sized["is_slow"]].assign(cost=lambda rows: (rows["median"] - rows["peers"]) * rows["steps"])
    found = [
        _finding(facts, layout.replicas[rows["replica"].iloc[0]], rows) for _, rows in slow.groupby("replica")
    ]
    found = [
        replace(finding, advice=_STARVED) if _was_starved(facts, finding) else finding
        for finding in found
        if not _has_longer_contexts(facts, finding)
    ]
    if found:
        worst = max(found, key=lambda finding: finding.cost_ns or 0)
        others = [finding.replica or 0 for finding in found if finding is not worst]
        also = f" Also slow: {rank_list(others, noun='replica')}." if others else ""
        yield replace(worst, evidence=worst.evidence + also, ranks=sorted(r for f in found for r in f.ranks))


def _against_peers(facts: Facts) -> pd.DataFrame:
    """A row for each replica and kind of step, with its quartiles, and those of the faster half of its like."""
    tables = facts.analysis
    device = tables.ranks.groupby("replica")["device_name"].first().fillna("")
    kind = {
        r.index: f"{r.pool} {len(r.ranks)} {r.describe()} {device.get(r.index)}"
        for r in tables.layout.replicas
    }
    times = tables._steps.serving.times.reset_index()
    # A step of unknown size is like one with as many thread blocks: more of them is more work.
    blocks = tables._steps.serving.rows.groupby(["replica", "index"])["block_count"].first().to_numpy()
    times = times.assign(
        kind=times["replica"].map(kind),
        blocks=pd.Series(blocks).fillna(0).astype(float),
        size=times["tokens"].fillna(times["batch"]).fillna(pd.Series(-blocks)),
    )
    alike = times.groupby(["kind", "phase", times["size"] > 0])
    times["middle"] = alike["size"].transform("median").astype(float)
    times["context"] = _band(times["context"], alike["context"].transform("median").astype(float), 2)
    rows = _in_bands(times, LIKE_SIZES)
    # A slow replica holds its requests longer, so its batches grow away from its peers'.
    decode = times[(times["phase"] == "decode") & (times["size"] > 0)]
    alone = set(decode["replica"]) - set(rows.loc[rows["phase"] == "decode", "replica"])
    if not alone:
        return rows
    near = _in_bands(decode, NEAR_SIZES)
    return pd.concat([rows, near[near["replica"].isin(alone)]], ignore_index=True)


def _in_bands(times: pd.DataFrame, factor: float) -> pd.DataFrame:
    times = times.assign(band=_band(times["size"], times["middle"], factor))
    like = ["kind", "phase", "middle", "band", "context"]
    own = times.groupby([*like, "replica"])
    grouped = own["step_ns"]
    quartiles = {"low": grouped.quantile(0.25), "median": grouped.median(), "high": grouped.quantile(0.75)}
    rows = own[["size", "blocks"]].median().assign(steps=grouped.size(), **quartiles).reset_index()
    rows = rows[rows["steps"] >= LIKE_STEPS]
    rows = rows.assign(replicas=rows.groupby(like)["replica"].transform("size"))
    rows = rows[rows["replicas"] > 1]
    faster = rows["median"] <= rows.groupby(like)["median"].transform("median")
    peers = rows[faster].groupby(like)[["median", "high", "size", "blocks"]].median().add_prefix("peers_")
    rows = rows.join(peers.rename(columns={"peers_median": "peers"}), on=like)
    # A larger step may take longer by as much.
    larger = (rows["size"] / rows["peers_size"]).astype(float).fillna(1).clip(lower=1)
    return rows.assign(peers_high=rows["peers_high"] * larger, larger=larger, factor=factor)


def _band(sizes: pd.Series, middle: pd.Series | float, factor: float) -> pd.Series:
    """Each band is this factor wide. No edge falls near the usual size."""
    ratio: pd.Series = sizes.astype(float).abs().clip(lower=1) / np.maximum(np.abs(middle), 1)
    return (np.log(ratio) / np.log(factor)).round().fillna(0)


def _finding(facts: Facts, replica: Replica, rows: pd.DataFrame) -> Finding:
    worst = rows.iloc[int(rows["cost"].to_numpy(float).argmax())]
    steps = facts.analysis._steps.of_phase(worst["phase"])
    if worst["size"] > 0:
        sizes = steps.rows["tokens"].fillna(steps.rows["batch"])
        steps = steps.where(sizes.notna() & (_band(sizes, worst["middle"], worst["factor"]) == worst["band"]))
    own, others = steps.of_replica(replica.index), steps.where(steps.rows["replica"] != replica.index)
    extra = parts_of(own).median() - parts_of(others).median()
    part = str(extra.idxmax()) if extra.max() > 0 else "unknown"
    size = (
        f" of {count(int(worst['size']), 'token')}"
        if worst["size"] > 0
        else ", of a size that the trace does not give,"
    )
    theirs = f" at {count(int(worst['peers_size']), 'token')}" if worst["factor"] == NEAR_SIZES else ""
    evidence = (
        f"{a_step(worst['phase']).capitalize()}{size} takes {duration(worst['median'])} on {rank_list(replica.ranks)}, "
        f"and {duration(worst['peers'])} on like replicas{theirs}: {duration(worst['cost'])} more over its "
        f"{count(int(worst['steps']), 'such step')}."
    )
    what, remedy = _LONGER.get(part, _LONGER["unknown"])
    cost_ns = rows["cost"].sum()
    # Prefills seldom repeat a size. A slow device stretches them as it does the steps that could be compared.
    if part in ("compute", "graph") or facts.on_cpu:
        whole_ns = facts.analysis._steps.serving.of_replica(replica.index).usual.times["step_ns"].sum()
        cost_ns *= max(whole_ns / (rows["median"] * rows["steps"]).sum(), 1)
    rest_ns = cost_ns - worst["cost"]
    if part in ("compute", "graph") and facts.on_cpu:
        remedy = "Check what else uses its CPUs."
    return Finding(
        "slow-replica",
        "warning",
        f"Replica {replica.index} is slow: {a_step(worst['phase'])} takes "
        f"{percent(worst['median'] / worst['peers'] - 1)} longer than on the others",
        evidence
        + (f" Most of the difference is {what}." if what else "")
        + f" Its other steps add about {duration(rest_ns)}." * bool(rest_ns >= NAMED_REST * cost_ns),
        remedy,
        int(cost_ns),
        replica.ranks,
        worst["phase"],
        own.typical().step,
        replica=replica.index,
    )


def _was_starved(facts: Facts, finding: Finding) -> bool:
    """Whether other processes took the replica's CPUs for most of what it lost."""
    members = [member for member in facts.capture.roster.ranks if member.worker]
    peers = [m.worker for m in members if m.worker and m.rank not in finding.ranks]
    queued = [extra_queueing_ns(m.worker, peers) for m in members if m.worker and m.rank in finding.ranks]
    return max(queued, default=0) > (finding.cost_ns or 0) / 2


def _has_longer_contexts(facts: Facts, finding: Finding) -> bool:
    """Where the markers give no context, more time in attention is more work, and not slower work."""
    steps, kernels = facts.analysis._steps.of_phase(finding.phase or ""), facts.analysis.kernels_by_step
    if steps.rows["context"].notna().any():
        return False
    kernels, is_own = kernels[kernels["category"] == "attention"], steps.rows["replica"] == finding.replica
    own, peers = (
        kernels.loc[side.holds(kernels), "charged_ns"].sum() / len(side.rows)
        for side in (steps.where(is_own), steps.where(~is_own))
    )
    own_ns, peers_ns = (side.rows["step_ns"].median() for side in (steps.where(is_own), steps.where(~is_own)))
    return bool(own - peers > ATTENTION_EXPLAINS * (own_ns - peers_ns) > 0)
