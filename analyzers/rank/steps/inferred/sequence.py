"""A rank's ops in the order in which the host launched them. A position is an index into that order."""

from functools import cached_property

import numpy as np

from llmprof.analyzers.rank.steps.inferred.roles import Role, role_of
from llmprof.trace import NONE, Floats, Ints, Mask, OpKind, RankTrace

# A graph that replays one piece of a model lies next to that layer's few attention kernels.
MOST_MIXERS_BESIDE_A_PIECE = 6
# A graph much shorter than those around it is a draft model or a sampler, not a forward pass.
MINOR_GRAPH_SHARE = 0.25
GRAPH_NEIGHBOURS = 8
# Training has a backward kernel in each layer. Inference can have a few: a transposed convolution is one.
LEAST_BACKWARD_KERNELS = 2
MOST_MIXERS_A_BACKWARD_KERNEL = 8
# Softmax is taken for unfused attention unless it is rarer than convolutions, as a classifier's is. Beside
# fused attention it may be the routers', so it must be this many times as frequent.
SOFTMAXES_OVER_FUSED = 4


def count_between(positions: Ints, begin: Ints, end: Ints) -> Ints:
    return np.searchsorted(positions, end) - np.searchsorted(positions, begin)


def first_between(positions: Ints, begin: Ints, end: Ints, otherwise: Ints | int = NONE) -> Ints:
    if not len(positions):
        return np.broadcast_to(otherwise, len(begin)).astype(np.int64)
    found = positions[np.minimum(np.searchsorted(positions, begin), len(positions) - 1)]
    return np.where((found >= begin) & (found < end), found, otherwise)


def last_between(positions: Ints, begin: Ints, end: Ints, otherwise: Ints | int = NONE) -> Ints:
    if not len(positions):
        return np.broadcast_to(otherwise, len(begin)).astype(np.int64)
    found = positions[np.maximum(np.searchsorted(positions, end) - 1, 0)]
    return np.where((found >= begin) & (found < end), found, otherwise)


def mean_between(positions: Ints, values: Ints, begin: Ints, end: Ints) -> Floats:
    """The mean of the values at those positions; NaN for a span that holds none."""
    total = np.r_[0.0, np.cumsum(values, dtype=np.float64)]
    first, last = np.searchsorted(positions, begin), np.searchsorted(positions, end)
    return np.where(last > first, (total[last] - total[first]) / np.maximum(last - first, 1), np.nan)


class LaunchSequence:
    def __init__(self, trace: RankTrace) -> None:
        self.trace = trace
        ops, time = trace.ops, trace.launch_time
        # Ops queued before the capture began have no launch, and would fall among a later step's.
        launched = ops.launch >= 0
        rows = np.flatnonzero(launched) if 2 * launched.sum() > len(ops) else np.arange(len(ops))
        self.rows: Ints = rows[np.argsort(time[rows], kind="stable")]
        self.time: Ints = time[self.rows]
        self.name: Ints = ops.name[self.rows]
        self.role: Ints = trace.by_name(self.name, role_of, np.int32)
        kind = ops.kind[self.rows]
        self.role[kind == OpKind.GRAPH] = Role.GRAPH
        self.role[kind == OpKind.MEMSET] = 0
        by_hand = (self.role[:-1] & int(Role.EXPONENTIAL) != 0) & (self.role[1:] & int(Role.SUM) != 0)
        self.role[:-1][by_hand] |= int(Role.SOFTMAX)
        self._positions: dict[Role, Ints] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def at(self, roles: Role) -> Ints:
        """The positions of the ops that have any of these roles."""
        if roles not in self._positions:
            self._positions[roles] = np.flatnonzero(self.role & int(roles) != 0)
        return self._positions[roles]

    def call_times(self, *words: str) -> Ints:
        """When the API calls with one of these words in their name began."""
        calls = self.trace.calls
        return calls.start[self.trace.by_name(calls.name, lambda name: any(word in name for word in words))]

    def after_calls(self, *words: str) -> Ints:
        """The position of the first launch after each such call."""
        return np.unique(np.searchsorted(self.time, self.call_times(*words), "right"))

    @cached_property
    def pause(self) -> Ints:
        """The host's time between each launch and the one before it."""
        pause = np.diff(self.time, prepend=self.time[0])
        if self.trace.process.device_kind == "cpu":
            pause[1:] -= self.trace.ops.duration[self.rows[:-1]]
        return pause

    @cached_property
    def is_training(self) -> bool:
        least = max(LEAST_BACKWARD_KERNELS, len(self.at(Role.MIXER)) // MOST_MIXERS_A_BACKWARD_KERNEL)
        return len(self.at(Role.BACKWARD | Role.OPTIMIZER)) >= least

    @cached_property
    def layers(self) -> Ints:
        """One position for each attention, however many kernels it takes."""
        fused = self._last_of_runs(Role.MIXER)
        unfused = self._last_of_runs(Role.SOFTMAX)
        is_attention = len(unfused) >= len(self.at(Role.CONVOLUTION))
        return unfused if is_attention and len(unfused) > SOFTMAXES_OVER_FUSED * len(fused) else fused

    @cached_property
    def has_layers(self) -> bool:
        return len(self.layers) > 0

    @cached_property
    def units(self) -> Ints:
        """Positions that measure model work: each forward pass has about as many, whatever its batch."""
        if not self.has_layers:
            return self.at(Role.MATMUL | Role.MIXER | Role.UNNAMED)
        # The number of matrix multiplications is no measure: it varies with the experts that are hit.
        return self._last_of_runs(Role.MIXER | Role.SOFTMAX | Role.UNNAMED)

    @cached_property
    def body(self) -> Ints:
        """The ops that are surely inside a forward pass."""
        known = Role.MATMUL | Role.MIXER | Role.GRAPH | (Role.BACKWARD if self.is_training else 0)
        return self.at(known if self.has_layers else known | Role.UNNAMED)

    def _last_of_runs(self, roles: Role) -> Ints:
        """The last of each run of such ops that feeds a matrix multiplication: a sampler's do not."""
        feeds = Role.MATMUL | Role.GRAPH
        relevant = self.at(roles | feeds | Role.PICK | Role.EMBEDDING | Role.DOWNLOAD | Role.BACKWARD)
        role = self.role[relevant]
        following = np.r_[role[1:], 0]
        if len(self.at(feeds)) < len(self.at(Role.MIXER)) // 8:  # the multiplications have unknown names
            return relevant[role & int(roles & Role.MIXER) != 0]
        last = (role & int(roles) != 0) & (following & int(feeds) != 0)
        if Role.MIXER in roles:  # attention that a multiplication fed counts, whatever follows it
            fed = np.r_[0, role[:-1]] & int(feeds) != 0
            last |= fed & (role & int(Role.MIXER) != 0) & (following & int(roles) == 0)
        return relevant[last]

    @cached_property
    def in_graph(self) -> Mask:
        """Whether each op shares its launch with another, as the nodes of a graph do."""
        launch = self.trace.ops.launch[self.rows]
        shared = (launch[1:] == launch[:-1]) & (launch[1:] >= 0)
        return np.r_[shared, False] | np.r_[False, shared]

    @cached_property
    def whole_graphs(self) -> Ints:
        """The graph-level launches that each replay a whole forward pass."""
        graphs = self.at(Role.GRAPH)
        if not len(graphs):
            return graphs
        begin, end = graphs[:-1], graphs[1:]

        def between(roles: Role) -> Ints:
            return count_between(self.at(roles), begin, end)

        mixers = between(Role.MIXER | Role.SOFTMAX | Role.UNNAMED)
        joined = (
            (mixers > 0) & (mixers <= MOST_MIXERS_BESIDE_A_PIECE) & (between(Role.PICK | Role.EMBEDDING) == 0)
        )
        joined &= (between(Role.MIXER) > 0) | (between(Role.UPLOAD | Role.DOWNLOAD) == 0)
        graphs = graphs[~(np.r_[joined, False] | np.r_[False, joined])]
        if not len(graphs):
            return graphs
        ops, rows = self.trace.ops, self.rows[graphs]
        duration = ops.end[rows] - ops.start[rows]
        padded = np.pad(duration, GRAPH_NEIGHBOURS, mode="reflect" if len(graphs) > 1 else "edge")
        around = np.lib.stride_tricks.sliding_window_view(padded, GRAPH_NEIGHBOURS + 1).max(axis=1)
        # Longer ones on both sides: a run of small batches after large ones is not minor.
        longest = np.minimum(around[: len(graphs)], around[GRAPH_NEIGHBOURS:])
        return graphs[duration >= MINOR_GRAPH_SHARE * longest]

    @cached_property
    def graph_nodes(self) -> tuple[Ints, Ints]:
        """The span of positions of each graph launch that was traced node by node."""
        new_launch = np.r_[True, self.time[1:] != self.time[:-1], True]
        first, last = self.in_graph & new_launch[:-1], self.in_graph & new_launch[1:]
        return np.flatnonzero(first), np.flatnonzero(last) + 1
