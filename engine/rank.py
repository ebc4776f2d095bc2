"""The life of one rank: take a device, join the others, start the engine and run the job."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from llmprof.engine.core import Engine
from llmprof.engine.housekeeping import Hooks
from llmprof.engine.parallel import join_groups
from llmprof.engine.runner import Placement
from llmprof.engine.settings import Settings
from llmprof.errors import LlmprofError
from llmprof.heap import keep_freed_memory
from llmprof.profiler import markers

Result = TypeVar("Result")


@dataclass(frozen=True)
class Seat:
    """A rank's place in the job."""

    rank: int
    local_rank: int
    local_ranks: int  # on this host
    store: dist.Store | None  # None: the only rank
    connect: Callable[[], dist.Store]  # opens another connection to the store


def place(device: str, seat: Seat) -> Placement:
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    if device == "cuda" and not gpus:
        raise LlmprofError(f"--device cuda: torch {torch.__version__} sees no GPU")
    if gpus >= seat.local_ranks:
        return Placement(torch.device("cuda", seat.local_rank), backend="nccl")
    if device == "cuda":  # NCCL refuses two ranks on one card
        gpu = seat.local_rank % gpus
        return Placement(torch.device("cuda", gpu), sharers=len(range(gpu, seat.local_ranks, gpus)))
    return Placement(torch.device("cpu"), sharers=seat.local_ranks)


def run_rank(job: Callable[[Engine], Result], settings: Settings, hooks: Hooks, seat: Seat) -> Result:
    torch.set_num_threads(hooks.threads or settings.threads)
    placement = place(settings.device, seat)
    placement = Placement(placement.device, placement.sharers, hooks.backend or placement.backend)
    if placement.device.type == "cuda":
        torch.cuda.set_device(placement.device)
    with _patient_threads():
        if settings.ranks > 1:
            dist.init_process_group(
                placement.backend, store=seat.store, rank=seat.rank, world_size=settings.ranks
            )
        groups = join_groups(settings, hooks, seat.rank, placement.backend)
    markers.set_rank(seat.rank, settings.ranks)

    with torch.inference_mode():
        try:
            engine = Engine(settings, groups, placement, hooks, seat.rank, seat.connect)
        except torch.cuda.OutOfMemoryError as error:
            raise LlmprofError(
                f"the model does not fit: raise --tp, or lower --max-step-tokens. {error}"
            ) from error
        if placement.device.type == "cpu":
            keep_freed_memory()  # or a step's time depends on the sizes of the steps before it
        try:
            result = job(engine)
        finally:
            engine.profiler.close()
    if settings.ranks > 1:
        for runner in filter(None, (engine.runner, engine.draft)):
            runner.graphs.clear()  # NCCL will not shut down while a graph holds its kernels
        dist.destroy_process_group()
    return result


@contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads started within do not take the CPU from a running thread when they wake.

    With no CPU to spare, gloo's socket thread preempts a thread whose lock it needs, and spins until
    the next scheduler tick. That makes an all-reduce of 0.3 ms take 4 ms, in about one call of three.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):  # some sandboxes refuse
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
