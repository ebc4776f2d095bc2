"""One account of time: charged time, transfer and waiting, and serving apart from start-up."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llmprof
from llmprof.analyzers.columns import Spans
from llmprof.reports.json_document import analysis_json
from llmprof.schema import SCHEMAS
from tests.analysis.support import ALL_REDUCE, DECODE, GEMM, PREFILL, analyze, finding, step, tensor_parallel
from tests.builder import Trace

STARTUP = "llmprof.step phase=startup"


def placed(ops, rank=None, world_size=None):
    """One step of kernels at the given (name, start, end, stream), all launched beforehand."""
    trace = Trace(rank, world_size, now=0)
    with trace.range(DECODE):
        for name, start, end, stream in ops:
            trace.call("cudaLaunchKernel", 5)
            where = {"correlation": trace.correlation, "stream": stream, "device": rank or 0}
            trace.event("kernel", name, 1000 + start, end - start, stream, **where)
    return trace


def account_us(analysis, rank=0):
    (row,) = (row for row in json.loads(analysis_json(analysis))["steps"] if row["rank"] == rank)
    return {part: ns / 1000 for part, ns in row["account_ns"].items() if ns}


def test_a_kernel_that_starts_early_is_charged_from_the_end_of_the_one_ahead(tmp_path):
    analysis = analyze(tmp_path, placed([(GEMM, 0, 100, 7), (ALL_REDUCE, 80, 400, 7), (GEMM, 110, 450, 7)]))
    assert account_us(analysis) == {"compute": 150, "transfer_or_wait": 300}
    kernels = analysis.kernels.set_index("name")[["total_ns", "charged_ns"]] / 1000
    assert kernels.to_dict("index") == {
        GEMM: {"total_ns": 440, "charged_ns": 150},
        ALL_REDUCE: {"total_ns": 320, "charged_ns": 300},
    }
    assert analysis.serving_kernels["name"].tolist() == [ALL_REDUCE, GEMM]


def test_compute_on_another_stream_hides_communication(tmp_path):
    analysis = analyze(tmp_path, placed([(ALL_REDUCE, 0, 400, 7), (GEMM, 100, 450, 9)]))
    assert account_us(analysis) == {"compute": 350, "transfer_or_wait": 100}


def test_a_kernel_that_ends_before_the_one_ahead_did_not_wait_for_it(tmp_path):
    analysis = analyze(tmp_path, placed([(ALL_REDUCE, 0, 400, 7), (GEMM, 100, 200, 7)]))
    assert account_us(analysis) == {"compute": 100, "transfer_or_wait": 300}


def test_only_the_waiting_that_no_compute_hides_is_in_the_account(tmp_path):
    early = placed([(ALL_REDUCE, 0, 500, 7), (GEMM, 100, 300, 9)], 0, 2)
    late = placed([(GEMM, 0, 450, 7), (ALL_REDUCE, 450, 500, 7)], 1, 2)
    analysis = analyze(tmp_path, early, late)
    assert account_us(analysis, 0) == {"compute": 200, "transfer": 50, "wait": 250}
    assert account_us(analysis, 1) == {"compute": 450, "transfer": 50}
    assert analysis.collectives[["wait_ns", "charged_wait_ns"]].values.tolist() == [
        [450_000, 250_000],
        [0, 0],
    ]


def test_with_ranks_missing_the_shortest_time_is_transfer_or_waiting(tmp_path):
    analysis = analyze(tmp_path, *tensor_parallel(4, ranks=[0, 1]))
    assert analysis.steps["transfer_ns"].sum() == 0
    assert (analysis.steps["transfer_or_wait_ns"] == 4 * 20_000).all()


def test_steps_that_overlap_share_no_time(tmp_path):
    trace = Trace()
    for stream in (7, 9):
        with trace.range(DECODE):
            trace.kernel(GEMM, 1000 if stream == 7 else 1500, stream=stream)
    steps = analyze(tmp_path, trace).steps
    assert steps["step_ns"].tolist() == steps["compute_ns"].tolist() == [1_000_000, 505_000]


def test_the_gap_before_a_step_is_its_idle_time_also_under_a_filter(tmp_path):
    trace = Trace()
    for _ in range(6):
        trace.wait(3000)
        step(trace)
    whole, one = analyze(tmp_path, trace), analyze(tmp_path, trace, steps=[3])
    assert one.steps["step_idle_ns"].item() == whole.steps["step_idle_ns"][3] == 3_007_000
    assert one.account.groupby("part")["total_ns"].sum().to_dict() == {"compute": 2e6, "idle": 3_007_000}


def test_a_finding_s_title_evidence_and_cost_have_one_base(tmp_path):
    trace = Trace()
    for index in range(21):
        trace.wait(90_000 if index == 9 else 1993 * (index > 0))
        step(trace, PREFILL if index == 0 else DECODE)
    found = finding(analyze(tmp_path, trace), "host-bound")
    # 19 usual decode steps, each of 2 ms of kernels and 2 ms of host time, 2 µs of which are a sync's.
    assert found.cost_ns == 19 * 1_998_000
    assert found.title.startswith("50% of decode")
    assert "38.0 ms of 76.0 ms" in found.evidence and "leaves out 1 unusually slow step" in found.evidence


def test_start_up_is_in_the_whole_run_s_tables_and_not_in_the_serving_ones(tmp_path, cli):
    trace = Trace()
    with trace.range(STARTUP):
        trace.kernel("distribution_elementwise_grid_stride_kernel<normal_kernel>", 900_000)
        trace.sync()
    for _ in range(8):
        step(trace)
    analysis = analyze(tmp_path, trace)
    assert analysis.kernels["category"].tolist() == ["random", "gemm"]
    assert analysis.serving_kernels[["name", "share"]].values.tolist() == [[GEMM, 1]]
    assert finding(analysis, "healthy").evidence == "Kernel time: gemm 100%."
    assert "random" not in cli("analyze", tmp_path).stdout
    assert llmprof.analyze(tmp_path, phase="startup").serving_kernels["category"].tolist() == ["random"]


def test_every_table_has_its_schema(tmp_path):
    analysis = analyze(tmp_path, *tensor_parallel())
    for name, columns in SCHEMAS.items():
        assert getattr(analysis, name).dtypes.astype(str).to_dict() == columns


SPANS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 8)), max_size=8)


@settings(derandomize=True, deadline=None)
@given(SPANS, SPANS)
def test_spans_intersect_and_subtract_as_sets_do(first, second):
    a, b = (Spans.of_pairs([(start, start + length) for start, length in pairs]) for pairs in (first, second))
    time = np.arange(50)
    in_a, in_b = (spans.time_within(time, time + 1) == 1 for spans in (a, b))
    assert ((a & b).time_within(time, time + 1) == (in_a & in_b)).all()
    assert ((a - b).time_within(time, time + 1) == (in_a & ~in_b)).all()
    assert a.held(time[::-1]).tolist() == time[in_a].tolist()


@pytest.mark.parametrize(
    ("rank", "compute_ms", "communication_ms"),
    [(0, 2.87, 2.00), (1, 2.87, 0.79), (2, 2.85, 2.67), (3, 2.81, 0.88)],
)
def test_sglang_s_decode_under_dependent_launch(real, rank, compute_ms, communication_ms):
    """The trace's README has 1.56 and 2.21 ms for ranks 0 and 2, which is 1.8 ms less over the four steps.

    It charges the first all-reduce only from the end of a 2 µs kernel that runs beside it on another stream.
    That all-reduce waits for its peers all along, and not for that kernel, so all of it counts here.
    """
    steps = real("torch/sglang-tp4").steps
    mean = steps[(steps["phase"] == "decode") & (steps["rank"] == rank)].mean(numeric_only=True) / 1e6
    assert (mean["compute_ns"], mean["communication_ns"]) == pytest.approx(
        (compute_ms, communication_ms), rel=0.02
    )


def test_graphs_traced_as_blocks_lead_the_serving_table(real):
    analysis = real("nsys/mamba-graph-level.sqlite")
    assert analysis.serving_kernels[["category", "count"]].values.tolist()[0] == ["graph", 394]
    assert "FillFunctor" in analysis.kernels["name"][1]
    assert not analysis.serving_kernels["name"].head(5).str.contains("FillFunctor").any()
