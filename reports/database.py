"""analysis.sqlite: every table of an analysis, whole."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sqlite_utils import Database

from llmprof.analysis import Analysis, Finding
from llmprof.layout import Group, Replica
from llmprof.reports.json_document import SCHEMA_VERSION, documents, encode
from llmprof.rows import values
from llmprof.schema import SCHEMAS

_ROWS_A_BATCH = 50_000
_NULL = -(2**63) + 1
# Binding many rows to one statement is several times faster than one row each. Old SQLite allows 999 values.
_VALUES_A_STATEMENT = 999

_GAP_REPORT = """
with recursive path(id, host_stack, api_call, operator, range, function) as (
    select -1, null, null, null, null, null
    union all
    select s.id, coalesce(p.host_stack || ' > ', '') || s.name,
        case when s.kind in ('api', 'os') then s.name else p.api_call end,
        case when s.kind = 'operator' then s.name else p.operator end,
        case when s.kind in ('range', 'step') then s.name else p.range end,
        s.function
    from path p join stacks s on s.parent = p.id
)
select g.rank, g.step, g.start_ns, g.duration_ns, g.cause, g.before, g.after,
    p.api_call, p.operator, p.range, p.function, p.host_stack
from gaps g join path p on p.id = g.stack
"""


def write_database(analysis: Analysis, path: Path) -> None:
    tables: dict[str, pd.DataFrame] = {name: getattr(analysis, name) for name in SCHEMAS}
    # Large pages are written faster, but every table takes at least one.
    page_bytes = 2**15 if max(map(len, tables.values())) > _ROWS_A_BATCH else 2**12
    with closing(sqlite3.connect(path)) as connection:
        # The file is renamed into place only when it is complete, so it needs no journal.
        connection.executescript(
            f"pragma page_size={page_bytes}; pragma journal_mode=off; pragma synchronous=off; "
            f"pragma user_version={SCHEMA_VERSION}"
        )
        database = Database(connection, execute_plugins=False)
        texts: dict[str, int] = {}
        for name, table in tables.items():
            _write_table(database, name, table, texts)
        database.create_table("texts", {"id": int, "text": str}, pk="id")
        connection.executemany("insert into texts values (?, ?)", enumerate(texts))
        database.table("stacks_rows").create_index(["parent"])
        database.create_view("gap_report", _GAP_REPORT)

        others = documents(analysis)
        findings = others["findings"]
        columns = {field.name: int if field.type == int | None else str for field in fields(Finding)}
        database.create_table("findings", columns).insert_all(findings)
        _write_structs(database, "replicas", Replica, analysis.layout.replicas)
        _write_structs(database, "groups", Group, analysis.layout.groups)
        others["dtypes"] = {
            name: dict(zip(table, map(str, table.dtypes), strict=True)) for name, table in tables.items()
        }
        rows = [{"key": key, "json": encode(document).decode()} for key, document in others.items()]
        database.create_table("documents", {"key": str, "json": str}, pk="key").insert_all(rows)
        connection.commit()


def _write_structs(
    database: Database, name: str, kind: type[msgspec.Struct], rows: Sequence[msgspec.Struct]
) -> None:
    """Lists are stored as JSON."""
    columns = {f.name: int if f.type in (int, int | None) else str for f in msgspec.structs.fields(kind)}
    database.create_table(name, columns).insert_all(msgspec.to_builtins(rows))


def _write_table(database: Database, name: str, table: pd.DataFrame, texts: dict[str, int]) -> None:
    """Repeated text is stored once, in `texts`, and a view puts it back."""
    dtypes = dict(zip(table.columns, table.dtypes, strict=True))
    coded = {
        column: np.array([*(texts.setdefault(text, len(texts)) for text in dtype.categories.tolist()), -1])
        for column, dtype in dtypes.items()
        if isinstance(dtype, pd.CategoricalDtype)
    }
    stored = f"{name}_rows" if coded else name
    types = {
        c: {"f": float, "O": int if c in coded else str}.get(dtype.kind, int) for c, dtype in dtypes.items()
    }
    database.create_table(stored, types)
    for first in range(0, len(table), _ROWS_A_BATCH):
        batch = table.iloc[first : first + _ROWS_A_BATCH]
        columns = [
            coded[str(column)].take(cells.cat.codes) if column in coded else _cells(cells)
            for column, cells in batch.items()
        ]
        _insert(database.conn, stored, columns)
    if coded:
        shown = [
            f'(select text from texts where id = r."{c}") as "{c}"' if c in coded else f'r."{c}"'
            for c in types
        ]
        database.create_view(name, f"select {', '.join(shown)} from {stored} r")


def _cells(column: pd.Series) -> NDArray[Any]:
    """Integers stay an array, with _NULL for what is missing, since Python objects are slow to make in bulk."""
    if column.dtype.kind in "iub":
        is_plain = isinstance(column.dtype, np.dtype)
        return column.to_numpy(np.int64) if is_plain else column.to_numpy(np.int64, na_value=_NULL)
    return np.fromiter(values(column), object, len(column))


def _insert(connection: sqlite3.Connection, table: str, columns: list[NDArray[Any]]) -> None:
    words, terms = _packed(columns)
    matrix, rows = np.stack(words, axis=1), _VALUES_A_STATEMENT // len(words)
    whole, row = len(matrix) - len(matrix) % rows, f"({', '.join('?' * len(words))})"
    for count, part in ((rows, matrix[:whole]), (1, matrix[whole:])):
        if len(part):
            statement = (
                f"insert into {table} select {', '.join(terms)} from (values {', '.join([row] * count)})"
            )
            connection.executemany(statement, map(np.ndarray.tolist, part.reshape(-1, count * len(words))))


def _packed(columns: list[NDArray[Any]]) -> tuple[list[NDArray[Any]], list[str]]:
    """Values to bind, and SQL for each column. Binding costs most, so small integers share a value's bits."""
    words: list[NDArray[Any]] = []
    terms, used_bits = [], []
    for cells in columns:
        is_text = cells.dtype == object
        low, high = (0, 2**63) if is_text else (int(cells.min()), int(cells.max()))
        bits = (high - low).bit_length()
        if bits > 63 or low == _NULL:
            words.append(cells)
            used_bits.append(64)
            terms.append(f"column{len(words)}" if is_text else f"nullif(column{len(words)}, {_NULL})")
            continue
        word = next((word for word, used in enumerate(used_bits) if used + bits <= 63), len(words))
        if word == len(words):
            words.append(np.zeros(len(cells), np.int64))
            used_bits.append(0)
        shift, used_bits[word] = used_bits[word], used_bits[word] + bits
        words[word] |= (cells - low) << shift
        term = f"column{word + 1}" + f" >> {shift}" * (shift > 0)
        terms.append(f"({term} & {2**bits - 1})" + f" + {low}" * (low != 0) if bits else str(low))
    return words, terms
