"""Work on several cores, in forked processes or in threads."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from llmprof.errors import LlmprofError
from llmprof.heap import release_freed_memory

Result = TypeVar("Result")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def in_threads(tasks: Iterable[Callable[[], Result]], threads: int) -> Iterator[Result]:
    """The results in order. numpy and SQLite work without the GIL. Tasks are drawn only as threads come free."""
    if threads <= 1:
        yield from (task() for task in tasks)
        return
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[Result]] = deque()
        for task in tasks:
            running.append(pool.submit(task))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def fork_helps() -> bool:
    """A forked worker starts at once and needs no `__main__` guard, but fork is safe only with one thread."""
    return (
        sys.platform == "linux"
        and cores() > 1
        and threading.active_count() == 1
        and not multiprocessing.current_process().daemon
    )


def _become_worker() -> None:
    """The parent decides about Ctrl-C. If it is killed, a worker would otherwise wait for work forever."""

    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=end_with_parent, daemon=True).start()


@contextmanager
def forked_pool(most_workers: int) -> Iterator[Executor]:
    release_freed_memory()
    others = set(multiprocessing.active_children())
    workers, context = min(cores(), most_workers), multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, context, _become_worker) as pool:
        try:
            yield pool
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.terminate()
            raise


_inherited_tasks: list[Callable[[], object]] = []


def _run_inherited(index: int) -> None:
    _inherited_tasks[index]()


def side_by_side(tasks: Sequence[Callable[[], object]]) -> None:
    """Run tasks whose results are files. Workers inherit them and their data, so nothing is pickled.

    The slowest come first, and get a worker each. This process does the rest, and always the last.
    """
    forked = min(len(tasks), cores()) - 1 if fork_helps() else 0
    _inherited_tasks[:] = tasks
    try:
        with forked_pool(forked) if forked else nullcontext() as pool:
            others = pool.map(_run_inherited, range(forked)) if pool else []
            for task in tasks[forked:]:
                task()
            list(others)
    except BrokenExecutor as error:
        raise LlmprofError("Writing outputs: a worker was killed, perhaps for lack of memory.") from error
    finally:
        _inherited_tasks.clear()
