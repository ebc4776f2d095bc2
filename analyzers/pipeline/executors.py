"""Where work runs: in this process, on its cores, or on a Dask cluster."""

import importlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from llmprof.analyzers.pipeline.scratch import Scratch
from llmprof.errors import LlmprofError
from llmprof.forks import cores, fork_helps, forked_pool
from llmprof.heap import release_freed_memory

Result = TypeVar("Result")
Progress = Callable[[str, int, int], None]  # the stage, how many are done, and of how many

# Below this much input, starting processes costs more than it saves.
POOL_FROM_BYTES = 1_000_000
MOST_WORKERS = 32
CONNECT_TIMEOUT_S = 10


def _run(handover: Scratch | None, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return handover.leave(function(*arguments)) if handover else function(*arguments)
    finally:
        release_freed_memory()


@dataclass
class Mapper:
    executor: Executor
    scratch: Scratch
    progress: Progress | None

    def map(
        self, stage: str, function: Callable[..., Result], items: Sequence[Any], *shared: Any
    ) -> list[Result]:
        """Calls `function(item, scratch, *shared)` for each item."""
        handover = self.scratch if isinstance(self.executor, ProcessPoolExecutor) else None
        futures = [
            self.executor.submit(_run, handover, function, item, self.scratch, *shared) for item in items
        ]
        try:
            # The later stages bring pandas. Loaded now, they cost no waiting, and the workers do not carry them.
            importlib.import_module("llmprof.analyzers.pipeline.explain")
            if self.progress:
                self.progress(stage, 0, len(futures))
                for done, _ in enumerate(as_completed(futures), 1):
                    self.progress(stage, done, len(futures))
            results = (future.result() for future in futures)
            return list(map(handover.collect, results) if handover else results)
        except (BrokenExecutor, MemoryError) as error:
            raise LlmprofError(
                f"{stage}: a worker died or ran out of memory. Each core holds one rank at a time: "
                "allow fewer cores (taskset), or capture a shorter window."
            ) from error
        finally:
            for future in futures:
                future.cancel()


def local_executor(input_bytes: int) -> AbstractContextManager[Executor]:
    if input_bytes < POOL_FROM_BYTES:
        return ThreadPoolExecutor(1)
    return forked_pool(MOST_WORKERS) if fork_helps() else ThreadPoolExecutor(cores())


@contextmanager
def cluster_executor(address: str, scratch: Path) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError as error:
        raise LlmprofError("--scheduler needs Dask: install llmprof with its `cluster` extra") from error
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise LlmprofError(f"--scheduler {address}: {error}") from error
    with client:
        try:
            yield client.get_executor(pure=False)
        finally:
            client.run(shutil.rmtree, scratch, ignore_errors=True, on_error="ignore")
