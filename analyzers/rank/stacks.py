"""Host stacks: what a thread was in at each moment.

A stack is known by a hash of its path, so that ranks agree on it without talking to each other.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b

import msgspec
import numpy as np

from llmprof.analyzers.columns import count_up_to, group_by
from llmprof.trace import NONE, Ints, RankTrace

FRAME_KINDS = ["range", "operator", "python", "api", "os", "native", "step"]
CALL_FRAME_KINDS = np.array([FRAME_KINDS.index(kind) for kind in ("api", "os", "range", "api")], np.int8)
NO_STACK = 0
_MULTIPLIER = 0x9E3779B97F4A7C15
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Node(msgspec.Struct, frozen=True, gc=False):
    parent: int
    name: str
    kind: int


StackTable = dict[int, Node]


@dataclass
class Frames:
    """The ranges and calls of one thread, as a tree."""

    start: Ints
    end: Ints
    name: Ints
    kind: Ints
    parent: Ints

    @classmethod
    def of(cls, trace: RankTrace, range_rows: Ints, call_rows: Ints) -> "Frames":
        ranges, calls = trace.ranges, trace.calls
        start = np.r_[ranges.start[range_rows], calls.start[call_rows]]
        order = np.argsort(start, kind="stable")
        end = np.r_[ranges.end[range_rows], calls.end[call_rows]][order]
        name = np.r_[ranges.name[range_rows], calls.name[call_rows]][order]
        kind = np.r_[ranges.kind[range_rows], CALL_FRAME_KINDS[calls.kind[call_rows]]][order]
        return cls(start[order], end, name, kind, _parents(end))

    def innermost(self, time: Ints) -> Ints:
        frame = count_up_to(self.start, time) - 1
        climbing = np.flatnonzero(frame >= 0)
        while len(climbing := climbing[self.end[frame[climbing]] <= time[climbing]]):
            frame[climbing] = self.parent[frame[climbing]]
            climbing = climbing[frame[climbing] >= 0]
        return frame

    def lasting(self, start: Ints, end: Ints) -> Ints:
        """The deepest frame that covers half of each span. Such a frame holds the span's middle."""
        frame = self.innermost(start + (end - start) // 2)
        climbing = np.flatnonzero(frame >= 0)
        while len(climbing):
            at, first, last = frame[climbing], start[climbing], end[climbing]
            climbing = climbing[
                2 * (np.minimum(self.end[at], last) - np.maximum(self.start[at], first)) < last - first
            ]
            frame[climbing] = self.parent[frame[climbing]]
            climbing = climbing[frame[climbing] >= 0]
        return frame

    def stacks(self, trace: RankTrace, renamed: dict[str, str], table: StackTable) -> Ints:
        """Each frame's stack, entered in `table`. The extra last entry, for frame NONE, is NO_STACK."""

        @cache
        def shown(name: str) -> str:
            return renamed.get(name) or _ADDRESS.sub("", name)

        stack = np.r_[trace.by_name(self.name, lambda name: _name_hash(shown(name)), np.uint64), np.uint64(0)]
        # Each round doubles how much of the path a hash covers.
        above, weight = np.r_[self.parent, NONE], _MULTIPLIER
        while len(rows := np.flatnonzero(above >= 0)):
            stack[rows] += stack[above[rows]] * np.uint64(weight)
            above[rows] = above[above[rows]]
            weight = weight * weight % 2**64
        stack = stack.view(np.int64)
        group, rows = group_by({"stack": stack[:-1]})
        rows[group[::-1]] = np.arange(len(group))[::-1]
        is_marker = trace.by_name(self.name[rows], renamed.__contains__)
        kinds = np.where(is_marker, FRAME_KINDS.index("step"), self.kind[rows]).tolist()
        names = map(shown, map(trace.names.__getitem__, self.name[rows].tolist()))
        nodes = map(Node, stack[self.parent[rows]].tolist(), names, kinds)
        table.update(dict(zip(stack[rows].tolist(), nodes, strict=True)) | table)
        return stack


def graft(stack: int, frames: Iterable[str], kind: int, table: StackTable) -> int:
    """The stack of `frames` on top of `stack`."""
    for name in frames:
        parent, stack = stack, (_name_hash(name) + stack * _MULTIPLIER + 2**63) % 2**64 - 2**63
        table.setdefault(stack, Node(parent, name, kind))
    return stack


def pruned(table: StackTable, used: Iterable[int]) -> StackTable:
    kept: StackTable = {}
    for stack in used:
        while stack != NO_STACK and stack not in kept:
            node = kept[stack] = table[stack]
            stack = node.parent
    return kept


@cache
def _name_hash(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(errors="replace"), digest_size=8).digest(), "little")


def _parents(end: Ints) -> Ints:
    """For frames in order of start: the latest earlier one that ends no sooner. Overlaps do no harm."""
    # A frame that the next one outlasts is nobody's parent.
    parent = np.arange(len(end)) - 1
    parent[1:][end[1:] > end[:-1]] = NONE
    np.maximum.accumulate(parent, out=parent)
    parent[1:][end[1:] > np.maximum.accumulate(end)[:-1]] = NONE
    looking = np.flatnonzero(parent >= 0)
    while len(looking := looking[end[parent[looking]] < end[looking]]):
        parent[looking] = parent[parent[looking]]
    return parent
