"""A device that spends its time copying: a lot of data, or a great many small pieces."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from llmprof.analysis import Finding
from llmprof.analyzers.findings.facts import Facts, place_of
from llmprof.analyzers.findings.stretch import Stretch
from llmprof.trace import NONE, PHASE_NAMES
from llmprof.units import duration, percent, rank_list, size

COPY_BOUND_SHARE = 0.15
SMALL_COPIES_SHARE = 0.1
# Below this size a copy takes less time than the call that makes it.
SMALL_BYTES = 256 * 1024
# An engine's inputs take a dozen or two copies a step.
MANY_A_STEP = 32
# Between two copies of a run, a gap this many times the usual one is other work.
OTHER_WORK = 10
# While copies are queued the usual gap is tiny, so a gap is not other work if one profiled call can take as long.
ONE_CALL_NS = 250_000
_AMOUNTS = ["count", "total_ns", "bytes"]


def _copies(facts: Facts, stretches: list[Stretch]) -> pd.DataFrame:
    """`count`, `total_ns` and `bytes` of each kind of copy in these phases, on the mean rank."""
    phases = {stretch.phase for stretch in stretches}
    totals: defaultdict[str, Any] = defaultdict(int)
    for summary in facts.summaries:
        table = summary.copies
        for phase, name, *amounts in zip(
            *(table[key].tolist() for key in ("phase", "name", *_AMOUNTS)), strict=True
        ):
            if None in phases or (phase != NONE and PHASE_NAMES[phase] in phases):
                totals[summary.names[name]] += np.array(amounts)
    means = np.reshape([totals[name] for name in sorted(totals)], (-1, len(_AMOUNTS))) / len(facts.summaries)
    return pd.DataFrame(means, sorted(totals), _AMOUNTS)


def _small_ones(facts: Facts, stretch: Stretch) -> pd.DataFrame:
    steps = len(facts.serving.of_phase(stretch.phase)) if stretch.phase else 1
    copies = _copies(facts, [stretch])
    count, moved = copies["count"].to_numpy(), copies["bytes"].to_numpy()
    return copies[(moved >= 1) & (moved <= SMALL_BYTES * count) & (count >= MANY_A_STEP * steps)]


def gaps_among_small_copies(facts: Facts, stretch: Stretch) -> pd.DataFrame:
    """The idle time between one small copy and the next, which no graph or faster launch would remove."""
    gaps, names = facts.analysis.gaps, _small_ones(facts, stretch).index
    if names.empty:
        return gaps.iloc[:0]
    gaps = stretch.rows_of(gaps[gaps["after"].isin(names) & gaps["before"].isin(names)])
    return gaps[gaps["duration_ns"] <= max(OTHER_WORK * gaps["duration_ns"].median(), ONE_CALL_NS)]


def copies(facts: Facts) -> Iterator[Finding]:
    stretches = facts.stretches(facts.usual)
    small = [finding for stretch in stretches for finding in _small_copies(facts, stretch)]
    if small:
        small.sort(key=lambda finding: -(finding.cost_ns or 0))
        small[0].cost_ns = sum(finding.cost_ns or 0 for finding in small)
        yield small[0]
    yield from _copy_bound(facts, stretches, with_small=not small)


def _small_copies(facts: Facts, stretch: Stretch) -> Iterator[Finding]:
    small = _small_ones(facts, stretch)
    if small.empty:
        return
    gaps = gaps_among_small_copies(facts, stretch)
    idle_ns = gaps["duration_ns"].sum() / len(stretch.ranks)
    all_ns, totals = _copies(facts, [stretch])["total_ns"].sum(), small.sum()
    copy_ns = facts.parts_in([stretch])["copy"].mean() * totals["total_ns"] / max(all_ns, 1)
    if idle_ns + copy_ns < SMALL_COPIES_SHARE * stretch.time_ns:
        return
    steps, each = (len(facts.serving.of_phase(stretch.phase)), " a step") if stretch.phase else (1, "")
    typical = place_of(gaps, typical=True)
    yield Finding(
        "small-copies",
        "warning",
        f"{percent((idle_ns + copy_ns) / stretch.time_ns)} of {stretch.name} goes to "
        f"{totals['count'] / steps:,.0f} small copies{each}",
        f"They are {small['count'].idxmax()}, of {size(totals['bytes'] / totals['count'])} on average. Of "
        f"{duration(stretch.time_ns)}, copying takes {duration(copy_ns)}, and the gaps between one copy and the "
        f"next take {duration(idle_ns)}.{facts.left_out([stretch])}",
        "Gather the pieces in one buffer and copy that, or move them in larger blocks.",
        int(idle_ns + copy_ns),
        stretch.ranks,
        stretch.phase,
        **typical,
    )


def _copy_bound(facts: Facts, stretches: list[Stretch], with_small: bool) -> Iterator[Finding]:
    copies = _copies(facts, stretches) if stretches else pd.DataFrame()
    if copies.empty:
        return
    copy_ns, time_ns = facts.parts_in(stretches)["copy"].mean(), sum(stretch.time_ns for stretch in stretches)
    name = str(copies["total_ns"].idxmax())
    count, ns, moved = (copies[column][name] for column in ("count", "total_ns", "bytes"))
    if copy_ns < max(COPY_BOUND_SHARE * time_ns, 1) or (not with_small and moved <= SMALL_BYTES * count):
        return
    speed = f", moving {size(moved)} a rank at {size(moved / ns * 1e9)}/s" if moved else ""
    pinned = (
        " Pinned memory (pin_memory=True, non_blocking=True) is much faster." if "Pageable" in name else ""
    )
    yield Finding(
        "copy-bound",
        "warning",
        f"{percent(copy_ns / time_ns)} of {facts.time_name} goes to copies, with no kernel running",
        f"Copies alone fill {duration(copy_ns)} of {duration(time_ns)} on {rank_list(facts.measured_ranks)}. "
        f"{name} takes {percent(ns / copies['total_ns'].sum())} of all copy time{speed}.{facts.left_out(stretches)}",
        f"Keep this data on the GPU, or copy it on a second stream while kernels run.{pinned}",
        int(copy_ns),
        facts.measured_ranks,
    )
