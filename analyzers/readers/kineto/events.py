"""Sort batches of torch.profiler events into columns, by process and by device."""

import json
import math
import re
import zlib
from collections import Counter, defaultdict
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from llmprof.analyzers.readers import limits
from llmprof.analyzers.readers.assemble import Events
from llmprof.analyzers.readers.kineto.edges import pair_edges
from llmprof.analyzers.readers.kineto.merged import split_label
from llmprof.analyzers.readers.kineto.schema import EXACT_BELOW_US, Args, Event, Lane
from llmprof.analyzers.readers.operators import (
    api_name,
    element_bytes,
    is_operator,
    is_shaped_collective,
    message_bytes,
    shapes_name,
)
from llmprof.analyzers.readers.tables import Memo, Names, Rows
from llmprof.block import Block, pack_block
from llmprof.errors import Refusal
from llmprof.trace import NONE, CallKind, Ints, OpKind, RangeKind

# Categories in lower case. The second name on a line is from 2021.
DEVICE_CATEGORIES = {
    "kernel": OpKind.KERNEL,
    **dict.fromkeys(("gpu_memcpy", "memcpy"), OpKind.COPY),
    **dict.fromkeys(("gpu_memset", "memset"), OpKind.MEMSET),
}
# Each kind of device has its own: cuda_runtime, xpu_driver, privateuse1_runtime.
_CALL_CATEGORY = re.compile(r"(\w+_)?runtime|\w+_driver")
RANGE_CATEGORIES = {
    **dict.fromkeys(("cpu_op", "operator"), RangeKind.OPERATOR),
    "user_annotation": RangeKind.ANNOTATION,
    "python_function": RangeKind.PYTHON,
}
_READ_CATEGORIES = frozenset({*DEVICE_CATEGORIES, *RANGE_CATEGORIES, "overhead"})
# Kineto's own spans that are not work.
_IGNORED_CATEGORIES = frozenset({"trace", "gpu_user_annotation", "cuda_sync", "cuda_profiler_range"})
_NUMBERED_LANE = re.compile(r"(?:stream |thread |GPU )?(-?[0-9]{1,20})")
_OBJECT_ADDRESS = re.compile(r" at 0x[0-9a-f]+(?=>$)")


@lru_cache(maxsize=4096)
def lane_number(lane: Lane) -> int:
    """A pid, thread or stream as 31 bits, whether it was written as 7, "7" or "stream 7"."""
    if isinstance(lane, str):
        numbered = _NUMBERED_LANE.fullmatch(lane.strip())
        lane = int(numbered[1]) if numbered else zlib.crc32(lane.encode())
    return abs(lane or 0) & 0x7FFFFFFF  # Kineto drops the sign of a thread id in some events only


Place = tuple[str, int]  # a pid, after the label of its source in a merged file


def _place(pid: Lane) -> Place:
    label, own = split_label(pid)
    return label, lane_number(own)


_LENIENT = json.JSONDecoder(strict=False)


class Collector:
    """What the events of one file come to."""

    def __init__(self) -> None:
        self.names = Names()
        self.hosts: defaultdict[Place, Events] = defaultdict(Events)
        self.devices: defaultdict[Place, Rows] = defaultdict(Rows)  # by the pid of the device's lane
        self.overhead: defaultdict[str, Rows] = defaultdict(Rows)
        self.unread: Counter[tuple[Place, str]] = Counter()  # spans of unknown categories
        self.operators = 0
        self.process_names: dict[Place, str] = {}
        self.group_ranks: dict[str, bytes] = {}
        self.repairs: Counter[str] = Counter()
        self._count = 0
        self._edges: defaultdict[tuple[Place, int], list[Event]] = defaultdict(list)
        self._call_codes = self.names.through(api_name)
        # An address differs between ranks and runs, and would make one function many.
        self._frame_codes = self.names.through(lambda name: _OBJECT_ADDRESS.sub("", name))
        self._shapes = Memo(lambda inputs: shapes_name(*map(_parse, inputs)))
        self._shape_codes = Memo(lambda inputs: self.names[self._shapes[inputs]] if inputs[0] else NONE)
        self._launches = Memo(lambda launch: _launch_shape(*launch))
        self._issues_collective = Memo(
            lambda name: name == "record_param_comms" or is_shaped_collective(name)
        )

    def add(self, batch: list[Event]) -> None:
        self._count += len(batch)
        if self._count > limits.MAX_EVENTS:
            raise Refusal(f"it holds more than the limit of {limits.MAX_EVENTS:,} events")
        for (phase, category, pid), events in _by_kind(batch).items():
            category = category.lower()
            if phase == "X" and (category in _READ_CATEGORIES or _CALL_CATEGORY.fullmatch(category)):
                self._add_spans(category, _place(pid), events)
            elif phase == "X" and category not in _IGNORED_CATEGORIES:
                self.unread[_place(pid), category] += len(events)
            elif phase in ("B", "E"):
                for event in events:
                    self._edges[_place(pid), lane_number(event.tid)].append(event)
            elif phase == "M":
                for event in events:
                    if event.name == "process_name" and isinstance(event.args.name, str):
                        self.process_names[_place(pid)] = event.args.name

    def finish(self) -> None:
        """Begin and end events wait for the last batch, since they may come in any order."""
        while self._edges:
            spans = pair_edges(self._edges.popitem()[1], self.repairs)
            self._count -= len(spans)
            self.add(spans)

    def _add_spans(self, category: str, place: Place, events: list[Event]) -> None:
        ts = np.fromiter([event.ts for event in events], float, len(events))
        dur = np.fromiter([event.dur for event in events], float, len(events))
        with np.errstate(invalid="ignore", over="ignore"):
            sound = np.abs(ts) + np.abs(dur) < limits.MAX_TIME_NS / 1000
        if not sound.all():
            self.repairs["Left out events with a missing or impossible time"] += int((~sound).sum())
            events, ts, dur = [events[row] for row in np.flatnonzero(sound)], ts[sound], dur[sound]
            if not events:
                return
        start = _nanoseconds(ts)
        if ts.max() >= EXACT_BELOW_US:
            start += np.array([event.extra_ns % 1001 for event in events])
        times = {"start": start, "end": start + _nanoseconds(dur)}
        if category in DEVICE_CATEGORIES:
            self._add_ops(DEVICE_CATEGORIES[category], place, events, times)
        elif category in RANGE_CATEGORIES:
            self._add_ranges(category, self.hosts[place], events, times)
        elif category != "overhead":
            self.hosts[place].calls.add(
                **times,
                name=self._call_codes.of([event.name for event in events]),
                kind=CallKind.API,
                thread=_lanes([event.tid for event in events]),
                correlation=[event.args.correlation or NONE for event in events],
            )
        else:
            names = self.names.of([event.name for event in events])
            self.overhead[place[0]].add(**times, name=names, kind=CallKind.OVERHEAD, thread=NONE)

    def _add_ops(self, kind: OpKind, place: Place, events: list[Event], times: dict[str, Ints]) -> None:
        args = [event.args for event in events]
        columns: dict[str, Any] = {}
        if kind != OpKind.KERNEL:
            columns["bytes"] = [NONE if arg.bytes is None else arg.bytes for arg in args]
        else:
            shapes = [(bytes(a.grid), bytes(a.block), a.registers, a.shared_bytes) for a in args]
            distinct = Names()
            rows = distinct.of(shapes)
            sizes = np.array([self._launches[shape] for shape in distinct])[rows]
            columns |= zip(("grid", "grid_x", "grid_y", "block"), sizes.T, strict=True)
            if any(map(attrgetter("dtype"), args)):
                messages = [self._message(arg) if arg.dtype else (NONE, NONE) for arg in args]
                columns["bytes"], columns["group"] = np.array(messages).T
            if any(map(attrgetter("collective"), args)):
                columns["collective"] = [self._collective(arg) for arg in args]
        self.devices[place].add(
            **times,
            **columns,
            name=self.names.of([event.name for event in events]),
            kind=kind,
            stream=_lanes([e.tid if e.args.stream is None else e.args.stream for e in events]),
            device=_lanes([place[1] if arg.device is None else arg.device for arg in args]) & 0x7FFF,
            correlation=[arg.correlation or NONE for arg in args],
        )

    def _add_ranges(self, category: str, host: Events, events: list[Event], times: dict[str, Ints]) -> None:
        kind = RANGE_CATEGORIES[category]
        names = [event.name for event in events]
        thread = _lanes([event.tid for event in events])
        if kind == RangeKind.PYTHON:
            host.ranges.add(**times, name=self._frame_codes.of(names), kind=kind, thread=thread)
            return
        self.operators += len(events)
        columns: dict[str, Any] = {"name": self.names.of(names), "kind": kind, "thread": thread}
        distinct = set(names)
        annotations = {name for name in distinct if _is_annotation(name, category)}
        if annotations:
            columns["kind"] = [RangeKind.ANNOTATION if name in annotations else kind for name in names]
        if any(event.args.dims for event in events):
            columns["shapes"] = self._shape_codes.of([_inputs(event.args) for event in events])
        host.ranges.add(**times, **columns)
        if issuing := {name for name in distinct if self._issues_collective[name]}:
            rows = np.array([row for row, name in enumerate(names) if name in issuing])
            size, group = np.array([self._issued_message(events[row]) for row in rows]).T
            known = (size != NONE) | (group != NONE)
            spans = {column: values[rows[known]] for column, values in times.items()}
            host.messages.add(
                **spans,
                name=group[known],
                bytes=size[known],
                thread=thread[rows[known]],
                collective=[self._collective(events[row].args) for row in rows[known]],
            )

    def _collective(self, args: Args) -> int:
        return self.names[args.collective] if args.collective and isinstance(args.collective, str) else NONE

    def _issued_message(self, event: Event) -> tuple[int, int]:
        if event.args.dtype:
            return self._message(event.args)
        if event.args.dims and is_shaped_collective(event.name):
            return message_bytes(event.name, self._shapes[_inputs(event.args)], None), NONE
        return NONE, NONE

    def _message(self, args: Args) -> tuple[int, int]:
        """Sizes are in elements. The larger side of a gather or a scatter is the whole message."""
        size = max(args.elements_in or 0, args.elements_out or 0) * (element_bytes(str(args.dtype)) or 0)
        size = size if 0 < size < 2**63 else NONE
        if args.group in (None, ""):
            return size, NONE
        self.group_ranks.setdefault(str(args.group), bytes(args.group_ranks))
        return size, self.names[str(args.group)]


def _by_kind(batch: list[Event]) -> dict[tuple[str, str, Lane], list[Event]]:
    """By phase, category and pid. Kineto writes frames and operators in long runs, which need no sorting."""
    if batch and batch[0].cat == batch[-1].cat:
        phase, category, pid = batch[0].ph, batch[0].cat, batch[0].pid
        if not [e for e in batch if e.cat != category or e.ph != phase or e.pid != pid]:
            return {(phase, category, pid): batch}
    groups = defaultdict(list)
    for event in batch:
        groups[event.ph, event.cat, event.pid].append(event)
    return groups


def _is_annotation(name: str, category: str) -> bool:
    """Before there was a category for them, record_function ranges were filed with the operators."""
    if category == "operator":
        return not is_operator(name)
    return name.startswith(("ProfilerStep#", "Optimizer.", "gloo:", "nccl:", "enumerate(DataLoader)"))


def _nanoseconds(microseconds: np.ndarray) -> Ints:
    """The whole µs are scaled as integers, since a double cannot hold epoch ns."""
    whole = np.floor(microseconds)
    return whole.astype(np.int64) * 1000 + np.rint((microseconds - whole) * 1000).astype(np.int64)


def _lanes(lanes: list[Lane]) -> Ints:
    if lanes.count(lanes[0]) == len(lanes):
        return np.full(len(lanes), lane_number(lanes[0]), np.int32)
    return np.fromiter(map(lane_number, lanes), np.int32, len(lanes))


def _inputs(args: Args) -> tuple[bytes, bytes]:
    return bytes(args.dims), bytes(args.types)


def _parse(raw: bytes) -> Any:
    try:
        return _LENIENT.decode(raw.decode(errors="replace")) if raw else []
    except ValueError:  # a number of thousands of digits
        return []


def _launch_shape(grid: bytes, block: bytes, registers: int | None, shared: int | None) -> tuple[int, ...]:
    """The columns grid, grid_x, grid_y and block."""
    x, y, z = _sizes(grid)
    packed = pack_block(Block(*_sizes(block), registers or 0, shared or 0))
    return min(x * y * z, 2**31 - 1), min(x, 2**31 - 1), min(y, 2**16 - 1), packed


def _sizes(raw: bytes) -> tuple[int, int, int]:
    try:
        sizes = msgspec.json.decode(raw, type=list[int], strict=False)
    except (msgspec.DecodeError, ValueError):
        return 0, 0, 0
    return (sizes[0], math.prod(sizes[1:2]), math.prod(sizes[2:])) if min(sizes, default=0) > 0 else (0, 0, 0)
