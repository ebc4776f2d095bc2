"""Each file is parsed once. Its processes wait on disk, so that memory holds only the rank in hand."""

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import numpy as np

from llmprof.analyzers.readers import join, read_file
from llmprof.errors import LlmprofError
from llmprof.trace import RankTrace

Value = TypeVar("Value")


@dataclass(frozen=True)
class Part:
    """One process in one file."""

    file: Path
    index: int
    base_ns: int = 0  # to add to its times, where the file lost its own base


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.strides == (0,) and len(value):
            return np.broadcast_to, (value[0], value.shape)  # a column of one value stays free
        return NotImplemented


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


@dataclass(frozen=True)
class Scratch:
    folder: Path  # private to one analysis
    nsys: Path | None

    def keep(self, part: Part, trace: RankTrace) -> None:
        self._write(self._path(part), trace)

    def once(self, name: str, compute: Callable[[], Value]) -> Value:
        """What `compute` gave when this machine was first asked for `name`."""
        path = self.folder / name
        if path.exists():
            return _read(path)
        self._write(path, value := compute())
        return value

    def leave(self, value: object) -> Path:
        """For another process to `collect`. A pipe would copy a large value several times over."""
        self._write(path := self.folder / uuid4().hex, value)
        return path

    def collect(self, path: Path) -> Any:
        value = _read(path)
        path.unlink()
        return value

    def _write(self, path: Path, value: object) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            unfinished = path.with_suffix(f".{os.getpid()}-{id(value)}")
            with unfinished.open("wb") as file:
                _Pickler(file, protocol=5).dump(value)
            unfinished.replace(path)
        except OSError as error:
            raise LlmprofError(f"{self.folder}: {error.strerror}. Set TMPDIR to a disk with room.") from error

    def load(self, parts: list[Part], origin_ns: int) -> RankTrace:
        """The parts as one trace, on a clock that starts at `origin_ns`."""
        traces = [self._load(part, part.base_ns - origin_ns) for part in parts]
        return join(traces) if len(traces) > 1 else traces[0]

    def _load(self, part: Part, shift_ns: int) -> RankTrace:
        if not self._path(part).exists():  # another machine of the cluster read the file
            for index, trace in enumerate(read_file(part.file, self.nsys)):
                self.keep(Part(part.file, index), trace)
        trace = _read(self._path(part))
        tables = (trace.ops, trace.calls, trace.ranges, trace.samples)
        for table in (*tables, trace.metrics):
            table.start, table.end = (
                np.add(times, shift_ns, out=times if times.flags.writeable else None)
                for times in (table.start, table.end)
            )
        return RankTrace(trace.process, trace.names, *tables, metrics=trace.metrics)

    def _path(self, part: Part) -> Path:
        return self.folder / f"{blake2b(bytes(part.file), digest_size=12).hexdigest()}-{part.index}"
