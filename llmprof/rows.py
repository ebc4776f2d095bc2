"""A table's rows and columns as plain Python values."""

from typing import Any

import numpy as np
import pandas as pd


def values(column: pd.Series) -> list[Any]:
    """Python values, with None for what is missing."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iub":
        return column.tolist()
    cells = np.array(column.array, object)
    cells[pd.isna(cells)] = None
    return cells.tolist()


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    if table.empty:
        return []
    columns = [values(column) for _, column in table.items()]
    names = table.columns.tolist()
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
