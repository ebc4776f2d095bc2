"""The trace model: one process on one device, as columns. Readers fill it; analyses read it.

Times are int64 ns. A reader gives them since the epoch where the file allows; the pipeline then
moves them to the analysis's origin. Names are int32 codes into `RankTrace.names`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

Ints = NDArray[Any]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
ColumnsT = TypeVar("ColumnsT", bound="Columns")

NONE = -1  # no name, no row, no thread


class OpKind(IntEnum):
    KERNEL = 0  # on a CPU rank, an outermost operator or a collective
    COPY = 1  # named as Kineto does: "Memcpy HtoD (Pageable -> Device)"
    MEMSET = 2
    GRAPH = 3  # a CUDA graph traced as one block


class CallKind(IntEnum):
    API = 0  # CUDA or HIP, runtime or driver, without a version suffix
    OS = 1  # a blocking OS runtime call
    OVERHEAD = 2  # what the profiler reports as overhead; on thread NONE when it names no thread
    ELSEWHERE = 3  # an API call whose work went to another device of the same process


class RangeKind(IntEnum):
    ANNOTATION = 0  # NVTX and record_function
    OPERATOR = 1  # a framework operator, also when it arrives as NVTX (without its "op_id = ..." tail)
    PYTHON = 2  # a Python frame, named as Kineto does: "sampler.py(88): build_penalty_tensors"


class Phase(IntEnum):
    STARTUP = 0
    PREFILL = 1
    DECODE = 2
    MIXED = 3
    UNKNOWN = 4


PHASE_NAMES = [phase.name.lower() for phase in Phase]
PERCENTILES = {"p50_ns": 0.5, "p90_ns": 0.9, "p99_ns": 0.99}


def _column(dtype: DTypeLike, missing: int | None = None) -> Any:
    return field(metadata={"dtype": dtype, "missing": missing})


@dataclass
class Columns:
    """Arrays of one length, ordered by `start` and then longest first."""

    start: Ints = _column(np.int64)
    end: Ints = _column(np.int64)
    name: Ints = _column(np.int32)

    @classmethod
    def of(cls: type[ColumnsT], **columns: Any) -> ColumnsT:
        """Cast the given columns. One that is left out takes its missing value, and no memory."""
        length = len(columns.get("start", ()))
        built = {}
        for column in fields(cls):
            dtype, missing = column.metadata["dtype"], column.metadata["missing"]
            if column.name in columns or (missing is None and length):
                built[column.name] = np.asarray(columns[column.name], dtype)
            else:
                built[column.name] = np.broadcast_to(np.array(missing or 0, dtype), length)
        return cls(**built)

    def __len__(self) -> int:
        return len(self.start)

    def take(self: ColumnsT, rows: Ints | slice) -> ColumnsT:
        return replace(self, **{column.name: getattr(self, column.name)[rows] for column in fields(self)})

    @property
    def duration(self) -> Ints:
        return self.end - self.start


@dataclass
class Ops(Columns):
    """Work on the device."""

    kind: Ints = _column(np.int8, OpKind.KERNEL)
    stream: Ints = _column(np.int32, 0)  # on a CPU rank, the thread
    launch: Ints = _column(np.int32, NONE)  # the row of `calls` that launched it
    grid: Ints = _column(np.int32, 0)  # blocks in all; 0 when unknown
    grid_x: Ints = _column(np.int32, 0)
    grid_y: Ints = _column(np.uint16, 0)
    block: Ints = _column(np.int64, 0)  # its threads, registers and shared memory: see llmprof/block.py
    bytes: Ints = _column(np.int64, NONE)  # of a copy, a memset or a collective's whole message
    group: Ints = _column(np.int32, NONE)  # a collective's group, as a name that is equal on its ranks
    collective: Ints = _column(np.int32, NONE)  # the name that its args give a collective: "allreduce"
    untimed: Mask = _column(np.bool_, 0)  # its times cannot be true, and could not be mended


@dataclass
class Calls(Columns):
    """Calls of the host into the driver or the OS. They may nest."""

    kind: Ints = _column(np.int8, CallKind.API)
    thread: Ints = _column(np.int32, 0)


@dataclass
class Ranges(Columns):
    """Named spans of a host thread. They nest, mostly."""

    kind: Ints = _column(np.int8, RangeKind.ANNOTATION)
    thread: Ints = _column(np.int32, 0)
    shapes: Ints = _column(np.int32, NONE)  # a name holding JSON: {"dims": [[...], ...], "types": [...]}


@dataclass
class Samples(Columns):
    """Stack samples; `end` equals `start`. A name holds the frames, outermost first, one a line."""

    kind: Ints = _column(np.int8, RangeKind.PYTHON)  # ANNOTATION stands for a native stack
    thread: Ints = _column(np.int32, 0)


@dataclass
class GpuMetrics(Columns):
    """Samples of the whole GPU's activity, in percent of its peak. NONE was not sampled."""

    name: Ints = _column(np.int32, NONE)
    sm_active: Ints = _column(np.int8, NONE)
    tensor_active: Ints = _column(np.int8, NONE)
    dram_read: Ints = _column(np.int8, NONE)
    dram_write: Ints = _column(np.int8, NONE)
    pcie_rx: Ints = _column(np.int8, NONE)
    pcie_tx: Ints = _column(np.int8, NONE)
    nvlink_rx: Ints = _column(np.int8, NONE)
    nvlink_tx: Ints = _column(np.int8, NONE)


GPU_METRICS = {
    "sm_active": "SMs active",
    "tensor_active": "Tensor cores active",
    "dram_read": "DRAM read",
    "dram_write": "DRAM write",
    "pcie_rx": "PCIe in",
    "pcie_tx": "PCIe out",
    "nvlink_rx": "NVLink in",
    "nvlink_tx": "NVLink out",
}


@dataclass(frozen=True)
class ClockFault:
    """Device times that cannot be true. All are mended, but for the "impossible" ones."""

    kind: str  # "early" or "late" for the whole clock; "overlong", "misplaced" or "impossible" for some ops
    ops: int
    error_ns: int  # the largest
    example: str | None = None  # the name of the op with that error


@dataclass(frozen=True)
class DeviceProperties:
    """What the driver says of a GPU. None is "the file does not say"."""

    sms: int | None = None
    capability: str | None = None  # "8.6"
    memory_bytes: int | None = None
    clock_hz: int | None = None
    memory_bytes_per_s: int | None = None
    warp_size: int | None = None
    threads_per_sm: int | None = None
    registers_per_sm: int | None = None
    shared_bytes_per_sm: int | None = None
    blocks_per_sm: int | None = None

    @classmethod
    def of(cls, major: int | None, minor: int | None, **sizes: int | None) -> "DeviceProperties":
        """Drivers write 0 for what they do not know."""
        known = {name: size for name, size in sizes.items() if size and 0 < size < 2**53}
        return replace(cls(capability=f"{major}.{minor or 0}" if major else None), **known)  # type: ignore[arg-type]


@dataclass
class Process:
    """What one file says about a process on one device. None is "the file does not say"."""

    file: str
    format: str  # "nsys" or "kineto"
    pid: int | None = None
    host: str | None = None
    name: str | None = None
    command: str | None = None  # may hold secrets: for rules only, never for an output
    rank: int | None = None  # from the file's own metadata only
    world_size: int | None = None
    groups: dict[str, list[int]] = field(default_factory=dict)  # group name to its ranks
    groups_by_purpose: dict[str, list[int]] = field(default_factory=dict)  # by torch's group_desc: "pp"
    is_merged: bool = False  # with other processes, from files that may be of several hosts
    device: int | None = None
    device_name: str | None = None
    properties: DeviceProperties | None = None
    device_kind: str = "gpu"  # "cpu" when it shows no use of a GPU
    viewer_zero_ns: int | None = None  # time 0 in the Nsight window
    versions: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)  # allow-listed variables only
    capture_settings: dict[str, str] = field(default_factory=dict)  # such as "with_stack"
    dropped_events: int = 0
    diagnostics: list[str] = field(default_factory=list)  # the profiler's own warnings that matter
    truncation: str | None = None  # how the file was cut off
    repairs: list[str] = field(default_factory=list)  # what the reader mended or left out, with counts
    clock_faults: list[ClockFault] = field(default_factory=list)


@dataclass
class RankTrace:
    process: Process
    names: list[str]
    ops: Ops = field(default_factory=Ops.of)
    calls: Calls = field(default_factory=Calls.of)
    ranges: Ranges = field(default_factory=Ranges.of)
    samples: Samples = field(default_factory=Samples.of)
    # Spans between the files of one rank, when nothing was recorded.
    pauses: list[tuple[int, int]] = field(default_factory=list)
    metrics: GpuMetrics = field(default_factory=GpuMetrics.of)

    def by_name(self, codes: Ints, rule: Callable[[str], Any], dtype: DTypeLike = bool) -> NDArray[Any]:
        """`rule` of each code's name, run once a distinct name."""
        used = self.distinct(codes)
        values = np.zeros(len(self.names), dtype)
        values[used] = [rule(self.names[code]) for code in used.tolist()]
        return values.take(codes) if values.any() else np.zeros(np.shape(codes), dtype)

    def distinct(self, codes: Ints) -> Ints:
        """The distinct codes. Those of a whole table are kept, since dozens of rules look through them."""
        if id(codes) in self._used_by_table:
            return self._used_by_table[id(codes)][1]
        is_used = np.zeros(len(self.names), bool)
        is_used[codes] = True
        used = np.flatnonzero(is_used)
        if any(codes is table.name for table in (self.ops, self.calls, self.ranges)):
            self._used_by_table[id(codes)] = codes, used
        return used

    @cached_property
    def _used_by_table(self) -> dict[int, tuple[Ints, Ints]]:
        return {}

    @cached_property
    def launch_time(self) -> Ints:
        """When the host began to launch each op. Where no launch was recorded, the latest that it can have."""
        ops, linked = self.ops, self.ops.launch >= 0
        if not linked.any():
            return ops.start
        time = np.where(linked, self.calls.start[ops.launch], ops.start)
        for stream in np.unique(ops.stream[~linked]):
            # A stream runs its ops in the order of their launches.
            rows = np.flatnonzero(ops.stream == stream)
            latest = np.minimum.accumulate(time[rows][::-1])[::-1]
            time[rows] = np.where(linked[rows], time[rows], latest)
        early = np.flatnonzero(self.queued_before_recording)
        first = min(self.calls.start[0], ops.start[0], *self.ranges.start[:1])
        time[early] = first - len(early) + np.arange(len(early))
        return time

    @cached_property
    def queued_before_recording(self) -> Mask:
        """The ops that head a stream with no launch, where every later op of that stream has one."""
        ops, linked = self.ops, self.ops.launch >= 0
        early = np.zeros(len(ops), bool)
        for stream in np.unique(ops.stream[~linked]) if linked.any() else ():
            rows = np.flatnonzero(ops.stream == stream)
            head = len(rows) - int(linked[rows].sum())
            early[rows[:head]] = head < len(rows) and not linked[rows[:head]].any()
        return early

    @cached_property
    def launch_thread(self) -> Ints:
        if self.process.device_kind == "cpu":
            return self.ops.stream
        if not len(self.calls):
            return np.full(len(self.ops), NONE, np.int32)
        return np.where(self.ops.launch >= 0, self.calls.thread[self.ops.launch], NONE)
