"""Pair the collectives of two ranks whose windows and clocks may both differ.

A collective ends at almost the same moment on all its ranks. So under the right pairing the
differences of the ends are steady, whatever the clocks say:

    our ends      10    30    45    80
    their ends        1030  1045  1080  1100
    first with first   differences 1020, 1015, 1035, 1020: unsteady
    shifted by one     differences 1000, 1000, 1000: the pairing, and their clock is 1000 ahead
"""

from dataclasses import dataclass

import numpy as np

from llmprof.trace import Ints, Mask

# Another pairing must be this much steadier than the obvious one: periodic work fits several.
STEADIER = 0.5
# With fewer pairs than this, steadiness can be luck.
ENOUGH_PAIRS = 5
# A search that may also leave out some of each rank's has more ways to be lucky.
ENOUGH_IN_A_SEARCH = 10
CANDIDATES = 8
# Pairings are scored on at most this many collectives.
SCORED = 20_000
# Partners run at the same time, give or take this error of the clocks.
OVERLAP_SLACK_NS = 20_000
# Ranks whose collectives overlap less often than this are in different groups.
TOGETHER = 0.7
# A replica that runs at the same speed looks like a partner with an offset, so an offset must fit better.
TOGETHER_WITH_OFFSET = 0.9
# An offset counts when it stands this far clear of the ends' own scatter.
CLEAR_OF_SCATTER = 4
LEAST_OFFSET_NS = 10_000
# Drift shows only over a long window.
DRIFT_WINDOW_NS = 100_000_000

Side = tuple[Ints, Ints]  # starts and ends, in launch order


@dataclass
class Pairing:
    ours: Ints
    theirs: Ints
    offset_ns: int  # how far their clock is ahead of ours
    drift_ppm: float | None

    def unsteadiness(self, ours: Side, theirs: Side) -> float:
        return float(np.abs(np.diff(theirs[1][self.theirs] - ours[1][self.ours])).sum() / len(self.ours))


def pair_up(ours: Side, theirs: Side, offset_ns: int | None) -> Pairing | None:
    """`offset_ns` is given where it is already known."""
    shorter = min(len(ours[1]), len(theirs[1]))
    best = _by_order(ours, theirs, offset_ns)
    if best is not None and len(best.ours) == shorter:
        return best

    # A collective missing in the middle breaks the order, but not the times.
    for offset in dict.fromkeys([offset_ns or 0, *([best.offset_ns] if best else [])]):
        other = _by_time(ours, theirs, offset)
        if best is None:
            best = other if len(other.ours) >= TOGETHER * shorter else None
        elif (
            len(other.ours) > len(best.ours)
            and other.unsteadiness(ours, theirs) <= best.unsteadiness(ours, theirs) / STEADIER
        ):
            best = other
    return best


def _by_order(ours: Side, theirs: Side, offset_ns: int | None) -> Pairing | None:
    our_end, their_end = ours[1], theirs[1]
    by_time = _shift_by_time(our_end, their_end - (offset_ns or 0))
    obvious = [0, by_time] if len(our_end) == len(their_end) and offset_ns is None else [by_time, 0]
    shift = _steadiest(our_end, their_end, obvious, search=offset_ns is None)
    a = np.arange(max(0, -shift), min(len(our_end), len(their_end) - shift))
    b = a + shift
    if not len(a):
        return None
    measured, drift_ppm, trend = _clock(our_end[a], their_end[b] - our_end[a])
    offset = measured if offset_ns is None else offset_ns
    together = _overlap(ours, theirs, a, b, offset)
    if offset_ns is None or (drift_ppm and abs(measured - offset) <= np.ptp(trend)):
        together |= _overlap(ours, theirs, a, b, trend)
    enough = TOGETHER_WITH_OFFSET if offset_ns is None and offset else TOGETHER
    return Pairing(a[together], b[together], offset, drift_ppm) if together.mean() >= enough else None


def _by_time(ours: Side, theirs: Side, offset_ns: int) -> Pairing:
    our_end, their_end = ours[1], theirs[1] - offset_ns
    a, b = np.arange(len(our_end)), _nearest(their_end, our_end)
    together = _overlap(ours, theirs, a, b, offset_ns) & (_nearest(our_end, their_end)[b] == a)
    return Pairing(a[together], b[together], offset_ns, None)


def _overlap(ours: Side, theirs: Side, a: Ints, b: Ints, ahead_ns: Ints | int) -> Mask:
    latest_start = np.maximum(ours[0][a], theirs[0][b] - ahead_ns)
    return latest_start <= np.minimum(ours[1][a], theirs[1][b] - ahead_ns) + OVERLAP_SLACK_NS


def _nearest(times: Ints, to: Ints) -> Ints:
    order = np.argsort(times, kind="stable")
    ordered = times[order]
    return order[np.searchsorted(ordered[:-1] + np.diff(ordered) // 2, to)]


def _shift_by_time(ours: Ints, theirs: Ints) -> int:
    shared = np.flatnonzero((ours >= theirs.min()) & (ours <= theirs.max()))
    rows = shared if len(shared) else np.array([np.abs(ours - theirs[0]).argmin()])
    return int(np.median(_nearest(theirs, ours[rows]) - rows))


def _steadiest(ours: Ints, theirs: Ints, obvious: list[int], search: bool) -> int:
    enough = max(ENOUGH_PAIRS, min(len(ours), len(theirs)) // 2)

    def unsteadiness(shift: int) -> float:
        first, last = max(0, -shift), min(len(ours), len(theirs) - shift)
        if last - first < enough:
            return np.inf
        last = min(last, first + SCORED)
        return float(np.abs(np.diff(theirs[first + shift : last + shift] - ours[first:last])).mean())

    best, least = obvious[0], unsteadiness(obvious[0])
    for shift in [*obvious[1:], len(theirs) - len(ours), *(_alike_rhythms(ours, theirs) if search else [])]:
        if (score := unsteadiness(shift)) < STEADIER * least and (search or least < np.inf):
            best, least = shift, score
    return best


def _alike_rhythms(ours: Ints, theirs: Ints) -> list[int]:
    """The shifts at which the intervals between ends differ least."""
    if min(len(ours), len(theirs)) < ENOUGH_PAIRS:
        return []
    a, b = (np.sqrt(np.abs(np.diff(ends[:SCORED]))) for ends in (ours, theirs))
    size = 1 << (len(a) + len(b)).bit_length()
    products = np.fft.irfft(np.fft.rfft(b, size) * np.conj(np.fft.rfft(a, size)), size)
    shorter = min(len(a), len(b))
    least = max(shorter // 2, min(shorter, ENOUGH_IN_A_SEARCH - 1))  # of intervals in common
    shift = np.arange(least - len(a), len(b) - least + 1)
    first, last = np.maximum(0, -shift), np.minimum(len(a), len(b) - shift)
    squares_a, squares_b = np.r_[0, np.cumsum(a * a)], np.r_[0, np.cumsum(b * b)]
    squares = squares_a[last] - squares_a[first] + squares_b[last + shift] - squares_b[first + shift]
    return shift[
        np.argsort((squares - 2 * products[shift]) / (last - first), kind="stable")[:CANDIDATES]
    ].tolist()


def _clock(time: Ints, ahead: Ints) -> tuple[int, float | None, Ints]:
    """The offset (0 where it is within the scatter), the drift, and the trend of `ahead` by both."""
    middle = int(np.sort(ahead)[len(ahead) // 2])
    rest, trend, drift_ppm = ahead - middle, np.zeros(len(ahead), np.int64), None
    third = len(time) // 3
    if (
        third >= ENOUGH_PAIRS
        and (span := np.median(time[-third:]) - np.median(time[:third])) >= DRIFT_WINDOW_NS
    ):
        slope = (np.median(rest[-third:]) - np.median(rest[:third])) / span
        trend, drift_ppm = (slope * (time - np.median(time))).astype(np.int64), round(float(slope) * 1e6, 2)
    scatter = np.median(np.abs(rest - trend))
    clear = len(ahead) > 1 and abs(middle) > CLEAR_OF_SCATTER * scatter + LEAST_OFFSET_NS
    return middle if clear else 0, drift_ppm, middle + trend
