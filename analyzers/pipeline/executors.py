"""Where work runs: in this process, on its cores, or on a Dask cluster."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    as_completed,
)
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from llmprof.analyzers.pipeline.scratch import Scratch
from llmprof.errors import LlmprofError
from llmprof.forks import cores, fork_helps, forked_pool

Result = TypeVar("Result")
Progress = Callable[[str, int, int], None]  # the stage, how many are done, and of how many

# Below this much input, starting processes costs more than it saves.
POOL_FROM_BYTES = 1_000_000
MOST_WORKERS = 32
CONNECT_TIMEOUT_S = 10


def _leave(scratch: Scratch, function: Callable[..., Any], *arguments: Any) -> Path:
    return scratch.leave(function(*arguments))


@dataclass
class Mapper:
    scratch: Scratch
    input_bytes: int
    cluster: Executor | None = None
    progress: Progress | None = None

    def map(
        self,
        stage: str,
        function: Callable[..., Result],
        items: Sequence[Any],
        *shared: Any,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> list[Result]:
        """Calls `function(item, scratch, *shared)` for each item."""
        try:
            with self._executor(len(items)) as executor:
                is_forked = isinstance(executor, ProcessPoolExecutor)
                task = partial(_leave, self.scratch, function) if is_forked else function
                futures = [executor.submit(task, item, self.scratch, *shared) for item in items]
                results = self._results(stage, futures, meanwhile)
            return list(map(self.scratch.collect, results)) if is_forked else results
        except (BrokenExecutor, MemoryError) as error:
            raise LlmprofError(
                f"{stage}: a worker died or ran out of memory. Each core holds one rank at a time: "
                "allow fewer cores (taskset), or capture a shorter window."
            ) from error

    def _results(self, stage: str, futures: list[Future[Any]], meanwhile: Callable[[], object]) -> list[Any]:
        try:
            meanwhile()
            if self.progress:
                self.progress(stage, 0, len(futures))
                for done, _ in enumerate(as_completed(futures), 1):
                    self.progress(stage, done, len(futures))
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def _executor(self, tasks: int) -> AbstractContextManager[Executor]:
        """Each stage has its own workers. They inherit what has been loaded, and their memory goes with them."""
        if self.cluster:
            return nullcontext(self.cluster)
        if self.input_bytes < POOL_FROM_BYTES or not tasks:
            return ThreadPoolExecutor(1)
        return forked_pool(min(tasks, MOST_WORKERS)) if fork_helps() else ThreadPoolExecutor(cores())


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
