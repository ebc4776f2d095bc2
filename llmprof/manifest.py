"""manifest.json: what a capture knows beyond its traces."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from llmprof.errors import LlmprofError, check_version

FORMAT_VERSION = 1


class Gpu(msgspec.Struct):
    index: int
    name: str
    memory_bytes: int | None = None
    memory_used_bytes: int | None = None  # before the job started
    sm_clock_mhz: int | None = None
    max_sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    max_memory_clock_mhz: int | None = None
    pcie_generation: int | None = None
    pcie_width: int | None = None
    peers: list[int] | None = None  # the GPUs whose memory it can read directly


class ClockAnchor(msgspec.Struct):
    """Both clocks of a host, read together."""

    realtime_ns: int
    monotonic_ns: int


class ThreadTime(msgspec.Struct):
    tid: int
    name: str
    cpu_ns: int
    run_queue_ns: int


class Host(msgspec.Struct):
    host: str
    cpus: int | None = None  # of the machine
    affinity_cpus: int | None = None
    quota_cpus: float | None = None
    throttled_ns_before: int | None = None
    throttled_ns_after: int | None = None
    gpus: list[Gpu] = []
    topology: str | None = None  # as `nvidia-smi topo -m` prints it
    clock_anchors: list[ClockAnchor] = []  # before and after


class DeclaredGroup(msgspec.Struct):
    """A process group of a rank, as its engine declares it."""

    kind: str  # "tp", "pp", "dp", "ep" or "cp"
    ranks: list[int]  # as the engine numbers them: independent replicas each count from 0
    names: list[str] = []  # torch's names for it, as in a trace's "Process Group Name"


class EngineSettings(msgspec.Struct):
    """What the engine says that it runs with. None is unknown."""

    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    ep: int | None = None
    cp: int | None = None
    graphs: bool | None = None  # CUDA graphs for decode
    largest_graph: int | None = None
    overlap: bool | None = None  # asynchronous or overlapped scheduling
    token_budget: int | None = None  # of one step
    sequence_limit: int | None = None
    kv_tokens: int | None = None  # of one replica
    prefix_cache: bool | None = None
    speculation: str | None = None  # the engine's name for the method
    draft_tokens: int | None = None  # for each request and step; 0 with no speculation
    memory_fraction: float | None = None
    custom_all_reduce: bool | None = None
    kv_block_tokens: int | None = None
    quantization: str | None = None  # the engine's name for the method
    kv_dtype: str | None = None  # "auto" is the model's own


class Worker(msgspec.Struct):
    """One process of the job that is a rank."""

    host: str
    pid: int
    rank: int | None = None
    device: int | None = None
    traces: list[str] = []  # relative to the run's folder
    weights_bytes: int | None = None
    kv_bytes: int | None = None
    ending: str = "unknown"  # "exited", "killed", "crashed" or "unknown"
    steps_started: int | None = None
    steps_finished: int | None = None
    threads: int | None = None
    compute_threads: int | None = None  # torch's intra-op pool
    # Over all its threads, while steps were being captured.
    wall_ns: int | None = None
    cpu_ns: int | None = None
    run_queue_ns: int | None = None
    thread_times: list[ThreadTime] = []  # the busiest first
    affinity: list[int] = []
    omp_num_threads: str | None = None
    gc_pauses: int | None = None
    gc_ns: int | None = None
    groups: list[DeclaredGroup] = []  # those of more than one rank
    replica: int | None = None
    pool: str | None = None  # "prefill" or "decode", where they are split
    light: list[str] = []  # its light record, relative to the run's folder

    @property
    def was_recorded(self) -> bool:
        return bool(self.traces or (self.light and self.steps_finished))


class Manifest(msgspec.Struct):
    format_version: int = FORMAT_VERSION
    command: list[str] = []  # with secrets hidden
    backend: str | None = None
    exit_status: int | None = None
    engine: str | None = None
    versions: dict[str, str] = {}
    environment: dict[str, str] = {}
    world_size: int | None = None
    model_config: dict[str, Any] | None = None  # a Hugging Face config.json
    dtype: str | None = None
    hosts: list[Host] = []
    workers: list[Worker] = []
    notes: list[str] = []  # what the user should know of this capture, a sentence each
    engine_settings: EngineSettings | None = None


class _Versioned(msgspec.Struct):
    """The one key that every format has."""

    format_version: int = FORMAT_VERSION


ManifestReader = Callable[[Path], Manifest | None]  # of a folder


def read_manifest_file(folder: Path) -> Manifest | None:
    """The manifest.json in a folder, or None where there is none."""
    path = folder / "manifest.json"
    if not path.is_file():
        return None
    try:
        text = path.read_bytes()
        check_version(path, msgspec.json.decode(text, type=_Versioned).format_version, FORMAT_VERSION)
        return msgspec.json.decode(text, type=Manifest)
    except msgspec.DecodeError as error:
        raise LlmprofError(f"{path}: not a manifest of llmprof: {error}") from error


def write_manifest(folder: Path, manifest: Manifest) -> None:
    draft = folder / ".manifest.draft"
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    draft.replace(folder / "manifest.json")
