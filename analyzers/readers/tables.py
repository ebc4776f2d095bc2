"""Tables while they are being read: growing columns, a dictionary of names, and the one row order."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

import numpy as np

from llmprof.analyzers.columns import Table, dense_codes
from llmprof.trace import NONE, Calls, Columns, Ints, Mask, Ops, Ranges, Samples

_REQUIRED = ("start", "end", "name")
_GROWTH = 4
NAME_COLUMNS = ("name", "group", "collective", "shapes")
# Beside the model's columns, readers carry two that `assemble` resolves.
_COLUMNS: dict[str, tuple[Any, int | None]] = {
    **{
        column.name: (column.metadata["dtype"], column.metadata["missing"])
        for table in (Samples, Ops, Calls, Ranges)
        for column in fields(table)
    },
    "correlation": (np.int64, NONE),
    "device": (np.int16, NONE),
}


class Memo(dict[Any, Any]):
    """A function's results, so that it runs once a distinct value and the rest is a lookup in C."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __missing__(self, key: Any) -> Any:
        value = self[key] = self._function(key)
        return value

    def of(self, keys: list[Any]) -> Ints:
        return np.fromiter(map(self.__getitem__, keys), np.int32, len(keys))


class Names(Memo):
    """Gives each new name the next code. `list(names)` is in the order of the codes."""

    def __init__(self) -> None:
        super().__init__(lambda _: len(self))

    def through(self, name_of: Callable[[Any], str]) -> Memo:
        """Codes by what a file holds in place of a name."""
        return Memo(lambda key: self[name_of(key)])


class Rows:
    """A table that grows a column at a time, so that reading never holds two copies of it."""

    def __init__(self) -> None:
        self._columns = {column: np.empty(0, _COLUMNS[column][0]) for column in _REQUIRED}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, **columns: Any) -> None:
        """Append rows. A column may be one value for all of them, or be left out."""
        first, length = self._length, self._length + len(columns["start"])
        if length == first:
            return
        for column in dict.fromkeys([*self._columns, *columns]):
            dtype, missing = _COLUMNS[column]
            held = self._columns.get(column)
            if held is None or len(held) < length:
                # Room that is never written takes no memory.
                grown = self._columns[column] = np.empty(_GROWTH * length, dtype)
                grown[:first] = (missing or 0) if held is None else held[:first]
            self._columns[column][first:length] = np.asarray(columns.get(column, missing))
        self._length = length

    def finish(self) -> Table:
        """Hand the columns over. The table is empty afterwards."""
        table = self._columns
        for values in table.values():
            values.resize(self._length, refcheck=False)
        self._columns = {column: np.empty(0, _COLUMNS[column][0]) for column in _REQUIRED}
        self._length = 0
        return table


def table_of(columns: Columns) -> Table:
    """The columns that hold something: those left at their missing value take no memory, and stay out."""
    values = {column.name: getattr(columns, column.name) for column in fields(columns)}
    return {name: array for name, array in values.items() if array.strides != (0,) or name in _REQUIRED}


def groups_of(keys: Ints) -> Iterator[tuple[int, Ints | slice]]:
    """Each distinct key with its rows, which keep their order."""
    if not len(keys):
        return
    if keys.min() == keys.max():
        yield int(keys[0]), slice(None)
        return
    distinct, codes = dense_codes(keys)
    order = np.argsort(
        codes.astype(np.min_scalar_type(len(distinct))), kind="stable"
    )  # small types sort by radix
    yield from zip(distinct.tolist(), np.split(order, np.cumsum(np.bincount(codes))[:-1]), strict=True)


def keep(table: Table, rows: Ints | Mask) -> None:
    """Select rows in place, a column at a time, so that only one column is ever held twice."""
    for column in table:
        table[column] = table[column][rows]


def sort(table: Table) -> Ints | None:
    """Order by start, longest first, then by the other columns. Returns the order, if it changed."""
    start = table["start"]
    if (start[1:] > start[:-1]).all():
        return None
    order = np.argsort(start, kind="stable")
    start = table["start"] = start[order]
    same = np.flatnonzero(start[1:] == start[:-1])
    if len(same):
        tied = np.zeros(len(start), bool)
        tied[same] = tied[same + 1] = True
        rows = order[tied]
        others = sorted(table.keys() - {"start", "end"}, key=lambda column: (column == "kind", column))
        keys = [*(table[column][rows] for column in others), -table["end"][rows], start[tied]]
        order[tied] = rows[np.lexsort(keys)]
    for column in table.keys() - {"start"}:
        table[column] = table[column][order]
    return order


def recode(tables: list[Table], codes: Ints) -> None:
    """Replace each name code by `codes[code]`."""
    codes = np.append(codes, NONE).astype(np.int32)  # so that NONE, the last row, stays NONE
    for table in tables:
        for column in table.keys() & NAME_COLUMNS:
            table[column] = codes[table[column]]


def compact_names(tables: list[Table], names: list[str]) -> list[str]:
    """Keep the names that `tables` use, sorted, so that codes do not depend on the order of events."""
    used = np.zeros(len(names) + 1, bool)
    for table in tables:
        for column in table.keys() & NAME_COLUMNS:
            used[table[column]] = True
    kept = sorted(np.flatnonzero(used[:-1]).tolist(), key=names.__getitem__)
    codes = np.full(len(names), NONE, np.int32)
    codes[kept] = np.arange(len(kept))
    recode(tables, codes)
    return [names[code] for code in kept]


def lookup(keys: Ints, wanted: Ints) -> Ints:
    """The first row of `keys` that equals each of `wanted`, or NONE."""
    if not len(keys):
        return np.full(len(wanted), NONE)
    low, high = int(keys.min()), int(keys.max())
    if high - low < 4 * len(keys):  # ids that count up, as most do, index a table
        row_of = np.full(high - low + 1, NONE, np.int32)
        row_of[keys[::-1] - low] = np.arange(len(keys), dtype=np.int32)[::-1]
        return np.where((wanted >= low) & (wanted <= high), row_of.take(wanted - low, mode="clip"), NONE)
    order = np.argsort(keys, kind="stable")
    rows = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
    return np.where(keys[rows] == wanted, rows, NONE)
