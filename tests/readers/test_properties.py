"""What must hold for any trace: seeded, so that a failure repeats."""

import gzip
import random
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from llmprof.analyzers.readers import join, read_file
from llmprof.analyzers.readers.tables import Rows
from llmprof.errors import UnreadableTrace
from llmprof.trace import NONE
from tests.builder import BASE_NS, Trace
from tests.readers.nsys_builder import write_nsys
from tests.readers.support import content, decoding, read_one

pytestmark = pytest.mark.parametrize("seed", range(8))


def random_trace(seed, now=1000.0):
    """Times are whole eighths of a µs and often equal, and streams overlap."""
    choose, trace = random.Random(seed), Trace(now=now)
    for _ in range(30):
        with ExitStack() as nested:
            for _ in range(choose.randrange(3)):
                nested.enter_context(trace.range(f"range {choose.randrange(4)}"))
            nested.enter_context(trace.operator(choose.choice(["aten::mm", "aten::add"])))
            for _ in range(choose.randrange(4)):
                us, stream = choose.randrange(80) / 8, choose.choice([7, 8, 9])
                trace.kernel(f"kernel {choose.randrange(5)}", us, choose.randrange(3), stream=stream)
            if choose.random() < 0.2:
                trace.copy("HtoD (Pageable -> Device)", 2, bytes=choose.randrange(999))
    return trace


def launches(trace):
    """Calls that agree in every column are interchangeable, so compare what each op links to."""
    found = content(trace)
    rows = found.pop(("ops", "launch"))
    ops = zip(
        *(values for key, values in found.items() if key[0] == "ops"),
        trace.calls.start[rows].tolist(),
        strict=True,
    )
    return sorted(ops), {key: values for key, values in found.items() if key[0] != "ops"}


def test_order_clock_and_format_change_nothing(tmp_path, seed):
    built = random_trace(seed)
    expected = content(read_one(built.write(tmp_path / "a.json")))
    random.Random(seed).shuffle(built.events)
    assert content(read_one(built.write(tmp_path / "b.json.gz"))) == expected
    assert content(read_one(write_nsys(tmp_path / "c.sqlite", built, start_ns=BASE_NS + 77)), 77) == expected
    later = random_trace(seed, now=1000.0 + 7e12)
    assert content(read_one(later.write(tmp_path / "d.json")), 7 * 10**15) == expected


def test_tables_are_ordered_and_names_all_used(tmp_path, seed):
    trace = read_one(random_trace(seed).write(tmp_path / "a.json"))
    tables = (trace.ops, trace.calls, trace.ranges)
    for table in tables:
        keys = list(zip(table.start.tolist(), (-table.end).tolist(), strict=True))
        assert keys == sorted(keys)
    assert np.unique(np.concatenate([table.name for table in tables])).tolist() == list(
        range(len(trace.names))
    )
    assert (trace.ops.launch != NONE).all()


def test_files_that_overlap_join_to_the_whole(tmp_path, seed):
    built = random_trace(seed)
    whole = read_one(built.write(tmp_path / "whole.json"))
    parts = [Trace() for _ in range(3)]
    for event in built.events:
        parts[event["args"].get("correlation", 0) % 3].events.append(event)
    traces = [read_one(part.write(tmp_path / f"{index}.json")) for index, part in enumerate(parts)]
    joined = join(traces)
    assert (launches(joined), joined.pauses) == (launches(whole), [])
    assert content(join(traces[::-1])) == content(joined)


def test_the_time_between_files_is_a_pause(tmp_path, seed):
    early, late = (
        read_one(random_trace(seed, now).write(tmp_path / f"{now}.json")) for now in (1000.0, 90_000.0)
    )
    joined = join([late, early])
    last = max(int(table.end.max()) for table in (early.ops, early.calls, early.ranges))
    assert joined.pauses == [(last, BASE_NS + 90_000_000)]
    assert joined.launch_time.tolist() == [*early.launch_time, *late.launch_time]


def test_damage_is_read_or_refused(tmp_path, seed):
    choose = random.Random(seed)
    text = decoding(rank=0, world_size=2).write(tmp_path / "a.json").read_bytes()
    originals = text, gzip.compress(text), write_nsys(tmp_path / "a.sqlite", decoding()).read_bytes()
    for original in originals * 10:
        data = bytearray(original)
        for place in choose.sample(np.flatnonzero(np.frombuffer(original, np.uint8)).tolist(), 3):
            data[place] = choose.choice(b'"{}[],:\\9-e\0\xff')
        (tmp_path / "damaged").write_bytes(data)
        with suppress(UnreadableTrace):
            for trace in read_file(tmp_path / "damaged"):
                assert (trace.ops.duration >= 0).all()
                assert (trace.ops.launch < len(trace.calls)).all()


def test_a_growing_table_fills_in_the_columns_that_a_batch_lacks(seed):
    draw, rows, expected = random.Random(seed), Rows(), {"start": [], "bytes": []}
    for batch in range(30):
        start = [draw.randrange(10**12) for _ in range(draw.choice([0, 1, 5, 400]))]
        size = {"bytes": batch} if batch > 3 and draw.random() < 0.5 else {}
        rows.add(start=start, end=start, name=0, **size)
        expected["start"] += start
        expected["bytes"] += [size.get("bytes", NONE)] * len(start)
    table = rows.finish()
    assert {column: table[column].tolist() for column in expected} == expected
    assert len(rows) == 0
