"""The kernels of a graph share one launch, so only their own times give their order. These rules stand in."""

import numpy as np

from llmprof.analyzers.readers.clock.bounds import TOLERANCE_NS
from llmprof.trace import Ints, Mask, Ops

# A replay is piled up when its kernels all start within this share of the time that they take. Parallel
# branches come nowhere near it, unless the graph has only a few kernels.
PILED_SHARE = 0.1
PILED_AT_LEAST = 5
# Replays of the same kernels differ with their contexts and with the wait for other ranks, but not this much.
COLLAPSED_FACTOR = 2


def piled_up(start: Ints, end: Ints, firsts: Ints) -> Mask:
    """The ops of the replays that are stamped all at once. `firsts` are the positions where launches begin."""
    count = np.diff(firsts, append=len(start))
    if count.max() < PILED_AT_LEAST:
        return np.zeros(len(start), bool)
    duration = end - start
    needed = np.add.reduceat(duration, firsts) - np.maximum.reduceat(duration, firsts)
    spread = start[firsts + count - 1] - start[firsts]
    piled = (count >= PILED_AT_LEAST) & (spread + TOLERANCE_NS < needed) & (spread < PILED_SHARE * needed)
    return np.repeat(piled, count)


def collapsed(name: Ints, start: Ints, end: Ints, firsts: Ints, ready: Ints) -> Mask:
    """The ops of the replays that idle for as long as their like take, and then run in next to no time."""
    count = np.diff(firsts, append=len(start))
    if count.max() < PILED_AT_LEAST:
        return np.zeros(len(start), bool)
    work = np.add.reduceat(end - start, firsts)
    waited = start[firsts] - np.maximum(ready, np.r_[start[0], end[firsts[1:] - 1]])
    found = np.zeros(len(firsts), bool)
    suspects = np.flatnonzero((count >= PILED_AT_LEAST) & (work < PILED_SHARE * waited))
    kernels = _fingerprints(name, firsts) if len(suspects) else suspects
    for graph in set(kernels[suspects].tolist()):
        usual, own = np.median(work[kernels == graph]), suspects[kernels[suspects] == graph]
        found[own] = (work[own] < PILED_SHARE * usual) & (waited[own] * COLLAPSED_FACTOR > usual)
    return np.repeat(found, count)


def _fingerprints(name: Ints, firsts: Ints) -> Ints:
    """A number for each launch that is equal where launches run the same kernels, in any order."""
    return np.add.reduceat((name.astype(np.int64) + 1) ** 3, firsts)


def mostly(marked: Mask, firsts: Ints) -> Mask:
    """For each launch, whether most of its ops are marked."""
    return 2 * np.add.reduceat(marked.astype(np.int64), firsts) > np.diff(firsts, append=len(marked))


def borrow_durations(ops: Ops, rows: Ints, firsts: Ints, misplaced: Mask) -> Mask:
    """Give each misplaced replay that took next to no time the timing of a sound replay of the same kernels.

    Returns the ops, after the first of each such replay, whose gap to the one before is part of that timing.
    """
    spaced = np.zeros(len(rows), bool)
    count, wrong = np.diff(firsts, append=len(rows)), mostly(misplaced, firsts)
    sound = ~np.logical_or.reduceat(misplaced, firsts)
    work = np.add.reduceat(ops.end[rows] - ops.start[rows], firsts)
    kernels = _fingerprints(ops.name[rows], firsts)
    for launch in np.flatnonzero(wrong & (count > 1)):
        twins = np.flatnonzero(sound & (count == count[launch]) & (kernels == kernels[launch]))
        if not len(twins):
            continue
        twin = twins[np.argsort(work[twins])[(len(twins) - 1) // 2]]
        own, usual = (rows[firsts[each] : firsts[each] + count[each]] for each in (launch, twin))
        if work[launch] * COLLAPSED_FACTOR < work[twin]:
            # Pair by name, since the stamps may have lost the order.
            same = own[np.argsort(ops.name[own], kind="stable")][
                ops.name[usual].argsort(kind="stable").argsort()
            ]
            shift = ops.start[own[0]] - ops.start[usual[0]]
            ops.start[same], ops.end[same] = ops.start[usual] + shift, ops.end[usual] + shift
            own[:] = same
            spaced[firsts[launch] + 1 : firsts[launch] + count[launch]] = True
    return spaced


def into_holes(start: Ints, end: Ints, firsts: Ints, misplaced: Mask) -> Ints:
    """An order of the ops in which each stray of a replay comes at the gap that fits it best."""
    place, count = np.arange(len(start), dtype=float), np.diff(firsts, append=len(start))
    for launch in np.flatnonzero(np.logical_or.reduceat(misplaced, firsts) & ~mostly(misplaced, firsts)):
        own = np.arange(firsts[launch], firsts[launch] + count[launch])
        sound = own[~misplaced[own]]
        gaps = start[sound[1:]] - end[sound[:-1]]
        for stray in own[misplaced[own]] if len(gaps) else ():
            duration = end[stray] - start[stray]
            holes = np.flatnonzero(2 * gaps > duration)
            if len(holes):
                hole = holes[np.abs(gaps[holes] - duration).argmin()]
                place[stray] = sound[hole] + 0.5
                gaps[hole] -= duration
    return np.argsort(place, kind="stable")
