"""The causes of idle time, and the names of host frames that give each away."""

import re
from enum import IntEnum, auto
from functools import cache

from llmprof.trace import NONE


class Cause(IntEnum):
    """Where several hold at one moment, the later takes the time."""

    UNKNOWN = 0
    LAUNCH = auto()
    HOST = auto()
    CPU_STARVED = auto()
    SCHEDULER = auto()
    DEPENDENCY = auto()
    SYNC = auto()
    GRAPH_LAUNCH = auto()
    PIPELINE = auto()
    NO_REQUESTS = auto()
    ALLOCATOR = auto()
    GRAPH_CAPTURE = auto()
    MODULE_LOAD = auto()
    COMPILE = auto()
    GC = auto()
    PROFILER = auto()
    LOST_DATA = auto()


CAUSE_NAMES = [cause.name.lower().replace("_", "-") for cause in Cause]

_SIGNS = {
    Cause.PROFILER: r"^llmprof\.profiler|^(cuda|cu|hip)Profiler(Start|Stop)|profiler\.py\(\d+\): (start|stop)_trace$"
    r"|built-in (method|function) _(en|dis)able_profiler",
    Cause.GC: r"^llmprof\.gc\b|^Python GC$|<built-in function collect>|^gc_collect_main$|^_?PyGC_Collect",
    Cause.COMPILE: r"\(dynamo_timed\)|^(dynamo|entire_frame_compile|backend_compile|inductor_compile)(_data)?\b"
    r"|_dynamo/convert_frame\.py\(\d+\): _compile$|_inductor/compile_fx\.py\(\d+\): compile_fx"
    r"|triton/compiler/compiler\.py\(\d+\): compile$|triton/runtime/autotuner\.py\(\d+\): _bench$"
    r"|cpp_extension\.py\(\d+\): _jit_compile$|flashinfer/jit/.*: build(_and_load)?$"
    r"|^nvrtcCompileProgram|^cuLink(Complete|AddData)|^JIT |(?i:driver.compiler)",
    Cause.MODULE_LOAD: r"^(cu|cuda|hip)(Module|Library)(Load|GetFunction|GetModule|GetKernel)|^cuKernelGetFunction"
    r"|^cuInit$|^cu(DevicePrimary)?Ctx(Create|Retain)|(?i:(module|function) loading)|^dlopen$"
    r"|importlib\._bootstrap>\(\d+\): _find_and_load$",
    Cause.GRAPH_CAPTURE: r"^(cuda|cu|hip)Graph(Instantiate|Upload|ExecUpdate)",
    Cause.ALLOCATOR: r"^(cuda|hip)(Malloc|Free|HostAlloc|HostMalloc|HostFree|HostRegister|HostUnregister)"
    r"|^(cu|hip)Mem(Alloc|Free|HostAlloc|HostRegister|Create|Map|Unmap|Release|SetAccess|AddressReserve)"
    r"|built-in function _cuda_emptyCache",
    Cause.NO_REQUESTS: r"^llmprof\.wait-for-requests",
    Cause.PIPELINE: r"^(send|recv) bytes=\d+ peer=|^share_tokens$|^recv_res_dict_from_prev_stage$"
    r"|parallel_state\.py\(\d+\): i?recv_tensor_dict\w*$",
    Cause.GRAPH_LAUNCH: r"^(cuda|cu|hip)GraphLaunch",
    Cause.SCHEDULER: r"\bsched_yield>?$|shm_broadcast\.py\(\d+\): (dequeue|acquire_read)$",
}
_PATTERNS = [(cause, re.compile(sign, re.MULTILINE)) for cause, sign in _SIGNS.items()]

# These stop every thread of the process.
PROCESS_WIDE = (Cause.GC, Cause.PROFILER)
# CUPTI files this with its own overhead, but it is CUDA that holds a launch until its queue has room.
QUEUE_FULL = re.compile(r"command.buffer.full", re.IGNORECASE)
# Calls that wait for the device.
BLOCKING_CALL = re.compile(r"(cuda|cu|hip)((Device|Stream|Event|Ctx|Thread)Synchronize|Memcpy)")
# How a CPU rank waits for a collective that runs on another thread.
AWAITS_COLLECTIVE = re.compile(
    r"^c10d::|^record_param_comms|distributed_c10d\.py\(\d+\): |^<built-in method wait of (PyCapsule|pybind11)"
)
# How else an engine waits for work. Sleeping is not among them: nothing wakes a sleeper.
AWAITS_INPUT = re.compile(
    r"^(p?poll|epoll_p?wait|p?select|recv(from|msg)?|sem_(timed|clock)?wait|pthread_cond_(timed|clock)?wait|futex)$"
    r"|queue\.py\(\d+\): get$|selectors\.py\(\d+\): select$|connection\.py\(\d+\): _?(recv|poll|wait)"
    r"|zmq/.*: (poll|recv\w*)$|\): (recv_requests|maybe_sleep\w*)$"
    r"|\): (self_check_during_idle|on_idle)$",
    re.MULTILINE,
)


@cache
def cause_named_by(name: str) -> int:
    return next((cause for cause, pattern in _PATTERNS if pattern.search(name)), NONE)


@cache
def names_the_scheduler(name: str) -> bool:
    return re.search(_SIGNS[Cause.SCHEDULER], name, re.MULTILINE) is not None
