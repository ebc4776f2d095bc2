"""Sets of spans of time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from llmprof.analyzers.columns.tables import count_up_to
from llmprof.trace import Ints, Mask


@dataclass
class Spans:
    """Disjoint half-open spans, in order."""

    start: Ints
    end: Ints

    @classmethod
    def union(cls, start: Any, end: Any) -> "Spans":
        start, end = np.asarray(start, np.int64), np.asarray(end, np.int64)
        if not len(start):
            return cls(start, end)
        if (start[1:] < start[:-1]).any():
            order = np.argsort(start, kind="stable")
            start, end = start[order], end[order]
        reach = np.maximum.accumulate(end)
        breaks = np.flatnonzero(start[1:] > reach[:-1])
        if len(breaks) == len(start) - 1:
            return cls(start, reach)
        return cls(start[np.r_[0, breaks + 1]], reach[np.r_[breaks, -1]])

    @classmethod
    def of_pairs(cls, pairs: list[tuple[int, int]]) -> "Spans":
        return cls.union([start for start, _ in pairs], [end for _, end in pairs])

    def __len__(self) -> int:
        return len(self.start)

    def __or__(self, other: "Spans") -> "Spans":
        return Spans.union(np.r_[self.start, other.start], np.r_[self.end, other.end])

    def __and__(self, other: "Spans") -> "Spans":
        first = np.searchsorted(other.end, self.start, "right")
        count = np.maximum(np.searchsorted(other.start, self.end) - first, 0)
        ours = np.repeat(np.arange(len(self)), count)
        theirs = np.arange(len(ours)) + np.repeat(first - np.cumsum(count) + count, count)
        return Spans(
            np.maximum(self.start[ours], other.start[theirs]), np.minimum(self.end[ours], other.end[theirs])
        )

    def __sub__(self, other: "Spans") -> "Spans":
        limits = np.iinfo(np.int64)
        return self & Spans(np.r_[limits.min, other.end], np.r_[other.start, limits.max])

    @property
    def total(self) -> int:
        return int((self.end - self.start).sum())

    def between(self, start: int, end: int) -> "Spans":
        rows = slice(np.searchsorted(self.end, start), np.searchsorted(self.start, end))
        return Spans(self.start[rows], self.end[rows])

    def holds(self, time: Ints) -> Mask:
        return self.touches(time, time + 1)

    def held(self, time: Ints) -> Ints:
        """The moments that these spans hold, in order. They are found fastest that way."""
        time = np.sort(time, kind="stable")
        return time[self.holds(time)]

    def touches(self, start: Ints, end: Ints) -> Mask:
        if not len(self):
            return np.zeros(len(start), bool)
        following = count_up_to(self.end, start)
        return (self.start.take(following, mode="clip") < end) & (following < len(self))

    def time_within(self, start: Ints, end: Ints) -> Ints:
        """How much of each [start, end) these spans cover."""
        if not len(self) or not len(start):
            return np.zeros(len(start), np.int64)
        through = np.r_[0, np.cumsum(self.end - self.start)]

        def before(time: Ints) -> Ints:
            begun = np.searchsorted(self.start, time, "right")
            return through[begun] - np.where(begun > 0, np.maximum(self.end[begun - 1] - time, 0), 0)

        return before(end) - before(start)
