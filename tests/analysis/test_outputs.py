import gzip
import json
import os
import resource
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import llmprof
from llmprof.cli.values import numbers, time_ns
from llmprof.reports import outputs
from llmprof.reports.database import write_database
from llmprof.schema import SCHEMAS
from tests.analysis.support import DECODE, GEMM, analyze, decoder, tensor_parallel
from tests.builder import Trace
from tests.readers.nsys_builder import write_nsys

FILES = ["analysis.json", "analysis.sqlite", "report.html"]
CONTRACT = {
    "ranks": "rank host pid device_name device_kind kernel_count kernel_ns busy_ns idle_ns clock_offset_ns",
    "steps": "index rank phase source start_ns end_ns gap_before_ns tokens kernel_count breakdown_ns",
    "phases": "phase count p50_ns p90_ns p99_ns",
    "kernels": "name short_name category description count total_ns",
    "gaps": "rank step start_ns duration_ns cause host_stack",
    "gap_causes": "rank cause count total_ns",
    "findings": "id severity title evidence advice cost_ns ranks",
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_json_alone_goes_to_stdout_and_keeps_the_contract(tmp_path, cli):
    for trace in tensor_parallel():
        trace.write(tmp_path / "in" / f"{trace.rank}.json")
    result = cli("analyze", tmp_path / "in", "--json", "-o", tmp_path / "out")
    document = json.loads(result.stdout)
    assert sorted(os.listdir(tmp_path / "out")) == FILES
    assert document == json.loads((tmp_path / "out" / "analysis.json").read_text())
    assert document["schema_version"] == 1
    for key, names in CONTRACT.items():
        assert set(names.split()) <= set(document[key][0])
    assert set(document["steps"][0]["breakdown_ns"]) == {
        "compute",
        "communication",
        "copy",
        "graph",
        "idle",
        "unknown",
    }
    assert set(document["collectives"]["ranks"][0]) >= {"rank", "total_ns", "wait_ns", "last_count"}
    assert set(document["what_if"]) >= {"baseline_error", "scenarios"}
    assert document["steps"][0]["gap_before_ns"] is None
    for key in CONTRACT:
        times = [value for row in document[key] for name, value in row.items() if name.endswith("_ns")]
        assert {type(time) for time in times} <= {int, dict, type(None)}


def test_a_stored_analysis_opens_whole(tmp_path):
    analysis = analyze(tmp_path, *tensor_parallel(before_step=lambda trace, _: trace.wait(900 * trace.rank)))
    outputs.write_outputs(analysis, tmp_path / "out ?#%")
    for name in ("", "analysis.json", "analysis.sqlite"):
        stored = llmprof.load(tmp_path / "out ?#%" / name)
        for table in SCHEMAS:
            pd.testing.assert_frame_equal(getattr(stored, table), getattr(analysis, table))
        assert (stored.findings, stored.collective_summary) == (
            analysis.findings,
            analysis.collective_summary,
        )


@pytest.mark.parametrize("rows", [1, 999, 60_001])
def test_integers_of_any_size_are_stored_exactly(tmp_path, rows):
    """Small ones share the bits of one bound value on their way into SQLite."""
    draw, analysis = np.random.default_rng(rows), analyze(tmp_path, *tensor_parallel())
    gaps = analysis.gaps.sample(rows, replace=True, random_state=0, ignore_index=True)
    changed = {
        "rank": np.full(rows, 7),
        "start_ns": draw.integers(-(2**63) + 2, 2**63 - 1, rows),
        "duration_ns": draw.integers(-5, 2**40, rows),
        "step": pd.Series(draw.integers(2**20, 2**30, rows), dtype="Int64").mask(draw.random(rows) < 0.3),
    }
    gaps = gaps.assign(**changed).astype(gaps.dtypes.to_dict())
    write_database(replace(analysis, gaps=gaps), tmp_path / "analysis.sqlite")
    pd.testing.assert_frame_equal(llmprof.load(tmp_path / "analysis.sqlite").gaps, gaps)


def test_the_gap_report_is_plain_sql(tmp_path):
    trace = Trace()
    trace.kernel(GEMM, 1)
    with trace.range("prepare"), trace.frame("a.py(3): f"), trace.operator("aten::empty"):
        trace.call("cudaMalloc", 900)
    trace.kernel("x'); drop table gaps; --", 1)
    outputs.write_outputs(analyze(tmp_path, trace), tmp_path / "out")
    with closing(sqlite3.connect(tmp_path / "out" / "analysis.sqlite")) as database:
        rows = database.execute(
            "select cause, after, api_call, operator, range, function from gap_report"
        ).fetchall()
    assert rows == [
        ("allocator", "x'); drop table gaps; --", "cudaMalloc", "aten::empty", "prepare", "f (a.py:3)")
    ]


def test_secrets_reach_no_output_and_inputs_are_untouched(tmp_path, cli):
    command, environment = (
        ["serve", "--api-key", "s3cret-a"],
        {"HF_TOKEN": "s3cret-b", "OMP_NUM_THREADS": "3"},
    )
    write_nsys(tmp_path / "in" / "t.sqlite", decoder(), command=command, environment=environment)
    before = contents(tmp_path / "in")
    result = cli("analyze", tmp_path / "in", "-o", tmp_path / "out")
    assert contents(tmp_path / "in") == before
    assert b"s3cret" not in b"".join(contents(tmp_path / "out").values()) + result.stdout.encode()
    assert llmprof.load(tmp_path / "out").setup["environment"] == {"OMP_NUM_THREADS": "3"}


def test_names_stay_text_in_the_terminal(tmp_path, cli):
    trace = Trace()
    for _ in range(3):
        with trace.range(DECODE), trace.range("[bold]\x1b[2J[/x] :smile:"):
            trace.wait(900)
            trace.kernel(GEMM, 5)
    result = cli("analyze", trace.write(tmp_path / "t.json"), cwd=tmp_path)
    assert "[bold]\\x1b[2J[/x] :smile:" in result.stdout
    assert "\x1b" not in result.stdout
    assert os.listdir(tmp_path) == ["t.json"]


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "no such file"), (b"", "empty"), (b"a,b\n1,2\n", "not a")]
)
def test_bad_input_exits_2_with_the_name_and_the_cause(tmp_path, cli, content, cause):
    if content is not None:
        (tmp_path / "bad.json").write_bytes(content)
    result = cli("analyze", tmp_path / "bad.json", "--json")
    assert (result.returncode, result.stdout) == (2, "")
    assert "bad.json" in result.stderr and cause in result.stderr.lower() and "Traceback" not in result.stderr


def test_a_full_disk_leaves_the_earlier_output(tmp_path, cli):
    cli("analyze", decoder(2).write(tmp_path / "a.json"), "-o", tmp_path / "out", check=True)
    before = contents(tmp_path / "out")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    result = cli("analyze", decoder(5).write(tmp_path / "b.json"), "-o", tmp_path / "out", preexec_fn=limit)
    assert result.returncode == 2 and "cannot be written" in result.stderr
    assert contents(tmp_path / "out") == before


def test_an_interrupt_leaves_the_earlier_output(tmp_path, monkeypatch):
    outputs.write_outputs(analyze(tmp_path, decoder(2)), tmp_path / "out")
    before = contents(tmp_path / "out")

    def interrupted(analysis, path):
        path.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr("llmprof.reports.html.write_report", interrupted)
    with pytest.raises(KeyboardInterrupt):
        outputs.write_outputs(analyze(tmp_path, decoder(5)), tmp_path / "out")
    assert contents(tmp_path / "out") == before


def test_an_output_never_replaces_an_input(tmp_path, cli):
    trace = decoder().write(tmp_path / "t.json")
    before = trace.read_bytes()
    assert cli("analyze", trace, "--perfetto", trace).returncode == 2
    assert trace.read_bytes() == before


@pytest.mark.parametrize(
    ("text", "ns"), [("12.5", 12.5e9), ("850ms", 850e6), ("3s +20.5ms", 3.0205e9), ("7 µs", 7000)]
)
def test_times_as_they_are_typed(text, ns):
    assert time_ns(text, "--at") == ns


@pytest.mark.parametrize("text", ["soon", "5 days", "1.2.3", "-4s", ""])
def test_a_bad_time_or_list_is_refused(text):
    with pytest.raises(llmprof.LlmprofError, match="--at takes"):
        time_ns(text, "--at")
    with pytest.raises(llmprof.LlmprofError, match="--steps takes"):
        numbers([text], "--steps")


def test_looking_for_a_stored_analysis_writes_nothing(tmp_path):
    with pytest.raises(llmprof.LlmprofError, match="no analysis is stored"):
        llmprof.load(tmp_path)
    assert not os.listdir(tmp_path)


def test_filters_and_a_moment_on_the_command_line(tmp_path, cli):
    for trace in tensor_parallel():
        trace.write(tmp_path / f"{trace.rank}.json")
    filters = [
        "--rank",
        1,
        "--steps",
        "2-5",
        "--phase",
        "decode",
        "--start",
        "5ms",
        "--end",
        "1s",
        "--ranks",
        3,
    ]
    document = json.loads(cli("analyze", tmp_path, *filters, "--step-marker", "llmprof", "--json").stdout)
    assert [(step["rank"], step["index"]) for step in document["steps"]] == [(1, 3), (1, 4), (1, 5)]
    assert (document["findings"][0]["ranks"], document["setup"]["step_marker"]) == ([2], "llmprof")
    assert (
        "Rank 1 is in step 1 (decode).\n  It runs sm90_xmma"
        in cli("analyze", tmp_path, "--at", "2.4ms").stdout
    )


def test_the_summary_of_many_ranks_fits_one_screen(tmp_path, cli):
    for trace in tensor_parallel(16, before_step=lambda trace, _: trace.wait(900 + 900 * (trace.rank == 3))):
        trace.write(tmp_path / f"{trace.rank}.json")
    lines = cli("analyze", tmp_path).stdout.splitlines()
    assert 20 < len(lines) <= 50 and max(map(len, lines)) <= 100


def test_a_gzip_bomb_is_refused_under_a_memory_cap(tmp_path, cli):
    (tmp_path / "t.gz").write_bytes(gzip.compress(b'{"traceEvents": [') + gzip.compress(b" " * 2**22) * 2000)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))

    result = cli("analyze", tmp_path / "t.gz", preexec_fn=cap, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    assert result.returncode == 2 and "times its size" in result.stderr


def test_one_run_in_two_formats_is_the_same(tmp_path, cli):
    sides = decoder().write(tmp_path / "a.json"), write_nsys(tmp_path / "b.sqlite", decoder())
    assert json.loads(cli("diff", *sides, "--json").stdout)["verdict"] == "same"
