"""Write outputs so that a failure leaves the earlier ones whole."""

import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from llmprof.errors import LlmprofError
from llmprof.forks import side_by_side


def write_together(
    writers: Mapping[Path, Callable[[Path], object]], meanwhile: Callable[[], object] | None = None
) -> None:
    """Each writer writes to a temporary name. The files take their names only when all are complete.

    `meanwhile` runs in this process, while the slowest writers are still at work.
    """
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}.partial") for path in writers}

    def write_draft(path: Path) -> None:
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            drafts[path].unlink(missing_ok=True)
            writers[path](drafts[path])

    try:
        side_by_side([*(partial(write_draft, path) for path in writers), *filter(None, [meanwhile])])
        for path, draft in drafts.items():
            with _writing(path):
                draft.replace(path)
    finally:
        for draft in filter(os.path.lexists, drafts.values()):
            draft.unlink()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        raise LlmprofError(
            f"{path}: cannot be written: {getattr(error, 'strerror', None) or error}"
        ) from error
