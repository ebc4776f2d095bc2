"""Tables as dicts of integer columns, and sums by key over them."""

import numpy as np

from llmprof.trace import Floats, Ints

Table = dict[str, Ints]

_SLOT_BITS = 18
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def sum_at(index: Ints, values: Ints, length: int) -> Ints:
    """Sums by index. Exact: a double holds sums of ns up to 104 days."""
    if not values.any():
        return np.zeros(length, np.int64)
    return np.bincount(index, values, length).astype(np.int64)


def extremes_at(group: Ints, member: Ints, lows: Ints, highs: Ints) -> tuple[Ints, Ints]:
    """The least of `lows` and the most of `highs` in each group that `group_by` gave."""
    least, most = lows[member], highs[member]
    np.minimum.at(least, group, lows)
    np.maximum.at(most, group, highs)
    return least, most


def dense_codes(values: Ints) -> tuple[Ints, Ints]:
    """The distinct values in order, and each value's place among them."""
    if len(values) and _is_narrow(int(values.max()) - (low := int(values.min())), len(values)):
        shifted = np.subtract(values, low, dtype=np.int64)
        present = np.bincount(shifted) > 0
        return np.flatnonzero(present) + low, shifted if present.all() else (np.cumsum(present) - 1)[shifted]
    if len(values) >= 2**_SLOT_BITS // 16:
        # Sorting every row is slow. Few distinct values are found by hashing, unless two share a slot.
        slot = (values.astype(np.uint64) * _ODD_MULTIPLIER >> np.uint64(64 - _SLOT_BITS)).view(np.int64)
        holder, used = np.empty(2**_SLOT_BITS, values.dtype), np.zeros(2**_SLOT_BITS, bool)
        holder[slot], used[slot] = values, True
        slots, displaced = np.flatnonzero(used), np.flatnonzero(holder[slot] != values)
        distinct, places = np.unique(np.r_[holder[slots], values[displaced]], return_inverse=True)
        place_of_slot = np.empty(2**_SLOT_BITS, np.int64)
        place_of_slot[slots] = places[: len(slots)]
        codes = place_of_slot[slot]
        codes[displaced] = places[len(slots) :]
        return distinct, codes
    return np.unique(values, return_inverse=True)


def _is_narrow(span: int, rows: int) -> bool:
    """Whether a table with a place for every value in the span costs no more than a few passes over the rows."""
    return span <= 4 * rows + 4096


def group_by(keys: Table) -> tuple[Ints, Ints]:
    """Each row's group, numbered in the keys' order, and a row of each group."""
    group, size = np.zeros(len(next(iter(keys.values()))), np.int64), 1
    for column in keys.values() if len(group) else ():
        codes, low = column, int(column.min())
        if not _is_narrow(width := int(column.max()) - low + 1, len(group)):
            distinct, codes = dense_codes(column)
            low, width = 0, len(distinct)
        if size > 1 and not _is_narrow(size * width, len(group)):
            groups, group = dense_codes(group)
            size = len(groups)
        group *= width
        group += codes
        group -= low
        size *= width
    groups, group = dense_codes(group)
    member = np.zeros(len(groups), np.int64)
    member[group] = np.arange(len(group))
    return group, member


def sum_by(keys: Table, **values: Ints) -> Table:
    """A row for each distinct key, in order, with its `count` and the sum of each value."""
    group, member = group_by(keys)
    return {
        **take(keys, member),
        "count": np.bincount(group, minlength=len(member)),
        **{name: sum_at(group, column, len(member)) for name, column in values.items()},
    }


def median_at(group: Ints, values: Ints) -> Floats:
    """The median of each group's values. The groups are numbered densely."""
    order, count = np.argsort(values), np.bincount(group)
    small = group.astype(np.min_scalar_type(len(count)))  # small types sort by radix
    ordered = values[order[np.argsort(small[order], kind="stable")]]
    first = np.cumsum(count) - count
    return (ordered[first + (count - 1) // 2] + ordered[first + count // 2]) / 2


def concat(tables: list[Table]) -> Table:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def take(table: Table, rows: Ints | slice) -> Table:
    return {name: column[rows] for name, column in table.items()}


def lookup(values: Ints, index: Ints, missing: int) -> Ints:
    """`values[index]`, where an index of -1 gives `missing`."""
    if len(values) <= len(index):
        return np.append(values, np.array(missing, values.dtype)).take(index)
    return np.where(np.equal(index, -1), np.array(missing, values.dtype), values.take(index))


def count_up_to(edges: Ints, time: Ints) -> Ints:
    """`np.searchsorted(edges, time, "right")`, which is several times faster where many moments are in order."""
    if len(time) < 1000 or not len(edges) or (time[1:] < time[:-1]).any():
        return np.searchsorted(edges, time, "right")
    first, last = np.searchsorted(edges, time[[0, -1]], "right")
    if last - first > len(time) // 2:
        return np.searchsorted(edges[first:last], time, "right") + first
    reached = np.searchsorted(time, edges[first:last])
    return np.repeat(np.arange(first, last + 1), np.diff(np.r_[0, reached, len(time)]))


def most_common(values: Ints) -> int:
    distinct, codes = dense_codes(values)
    return int(distinct[np.bincount(codes).argmax()])


def weighted_middle(durations: Ints) -> int:
    """The row that the middle ns of all this time falls in: typical of where the time goes."""
    ordered = np.sort(durations)
    place = ordered.cumsum().searchsorted(durations.sum() / 2)
    return int(np.flatnonzero(durations == ordered[place])[place - ordered.searchsorted(ordered[place])])
