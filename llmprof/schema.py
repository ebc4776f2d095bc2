"""The columns of each table of an Analysis, with their dtypes. docs/reference/outputs.md says what they mean."""

from functools import cache
from typing import Any

import pandas as pd

from llmprof.trace import GPU_METRICS

# TEXT is repeated so often that it is stored as codes.
INT, OPTIONAL_INT, FLOAT, BOOL, WORDS, TEXT = "int64", "Int64", "float64", "bool", "object", "category"


def _columns(*runs: tuple[str, str]) -> dict[str, str]:
    return {name: dtype for names, dtype in runs for name in names.split()}


_STATISTICS = ("count total_ns mean_ns min_ns p50_ns p90_ns p99_ns max_ns", INT), ("share", FLOAT)
_CHARGED = "charged_ns", OPTIONAL_INT
_RANK, _STEP = ("rank", "int32"), ("step", OPTIONAL_INT)
# What a request's wait for its first token divides into, and a wait for a later one.
TTFT_PARTS = ("front_end", "queue", "prefill", "others", "preemption", "kv_transfer", "stall", "unknown")
GAP_PARTS = tuple("decode" if part == "prefill" else part for part in TTFT_PARTS)
# Beside a request's longest gap between tokens, one is told if it is this many times the job's median.
LONG_GAP = 3

# Programs may read columns by position, so a new one goes last.
SCHEMAS: dict[str, dict[str, Any]] = {
    "ranks": _columns(
        ("rank", INT),
        ("host", WORDS),
        ("pid device", OPTIONAL_INT),
        ("device_name device_kind rank_source", WORDS),
        ("kernel_count kernel_ns busy_ns idle_ns compute_ns communication_ns copy_ns graph_ns", OPTIONAL_INT),
        ("start_ns end_ns clock_offset_ns", OPTIONAL_INT),
        ("clock_drift_ppm", FLOAT),
        ("weights_bytes kv_bytes", OPTIONAL_INT),
        ("replica", INT),
        ("stage transfer_ns wait_ns transfer_or_wait_ns hidden_communication_ns", OPTIONAL_INT),
    ),
    "steps": _columns(
        ("index", INT),
        _RANK,
        ("phase source", WORDS),
        ("start_ns end_ns step_ns", INT),
        ("gap_before_ns tokens batch context", OPTIONAL_INT),
        ("kernel_count launch_count block_count", INT),
        ("compute_ns communication_ns copy_ns graph_ns idle_ns unknown_ns", INT),
        ("wait_ns", OPTIONAL_INT),
        ("replica transfer_ns transfer_or_wait_ns step_idle_ns step_unknown_ns", INT),
        ("outlier", BOOL),
    ),
    "phases": _columns(("phase", WORDS), ("count p50_ns p90_ns p99_ns total_ns", INT)),
    "kernels": _columns(
        ("name short_name category description operator", WORDS),
        *_STATISTICS,
        ("first_ns", INT),
        ("first_launch_ns launch_p50_ns launch_max_ns", OPTIONAL_INT),
        _CHARGED,
    ),
    "kernels_by_phase": _columns(("phase name category", TEXT), *_STATISTICS, _CHARGED),
    "kernels_by_rank": _columns(_RANK, ("name category", TEXT), *_STATISTICS, _CHARGED),
    "kernels_by_step": _columns(
        _RANK, ("step", INT), ("name category", TEXT), ("count total_ns", INT), _CHARGED
    ),
    "gaps": _columns(
        _RANK, _STEP, ("start_ns duration_ns", INT), ("cause before after", TEXT), ("stack", "int32")
    ),
    "gap_causes": _columns(_RANK, ("cause", WORDS), ("count total_ns", INT)),
    "gap_causes_by_step": _columns(_RANK, _STEP, ("cause", TEXT), ("total_ns", INT)),
    "host_functions": _columns(_RANK, _STEP, ("function", TEXT), ("total_ns", INT)),
    "host_time": _columns(_RANK, ("phase cause", TEXT), ("stack", "int32"), ("total_ns", INT)),
    "stacks": _columns(("id", INT), ("parent", "int32"), ("name kind function", TEXT)),
    "collectives": _columns(
        ("id", OPTIONAL_INT),
        _RANK,
        _STEP,
        ("name kind", TEXT),
        ("group bytes", OPTIONAL_INT),
        ("start_ns end_ns", INT),
        ("transfer_ns wait_ns", OPTIONAL_INT),
        ("last", BOOL),
        ("charged_ns charged_wait_ns", OPTIONAL_INT),
    ),
    "account": _columns(_RANK, ("phase", WORDS), ("steps", INT), ("part cause", WORDS), ("total_ns", INT)),
    "phases_by_replica": _columns(
        ("replica", INT), ("phase", WORDS), ("count p50_ns p90_ns p99_ns total_ns", INT)
    ),
    "serving_kernels": _columns(("name short_name category", WORDS), *_STATISTICS, _CHARGED),
    "gpu_metrics": _columns(
        _RANK, ("phase part", WORDS), ("samples", INT), (" ".join(["focus", *GPU_METRICS]), FLOAT)
    ),
    "counters": _columns(
        ("name short_name device grid block", WORDS),
        ("blocks threads registers launches duration_ns", OPTIONAL_INT),
        ("sm_throughput memory_throughput dram_throughput tensor_active l2_hit_rate", FLOAT),
        ("occupancy theoretical_occupancy waves", FLOAT),
        ("limit sentence kernel phase part", WORDS),
        ("trace_ns", OPTIONAL_INT),
    ),
    "op_names": _columns(("name short_name category description", WORDS)),
    "requests": _columns(
        ("id", WORDS),
        ("replica arrival_ns first_token_ns end_ns prompt_tokens output_tokens cached_tokens", OPTIONAL_INT),
        ("ttft_ns max_itl_ns tpot_ns e2e_ns preemptions", OPTIONAL_INT),
        ("outcome", TEXT),
        ("cut", BOOL),
        ("queue_limit", TEXT),
        ("delayed_by", WORDS),
        (" ".join(f"ttft_{part}_ns" for part in TTFT_PARTS), OPTIONAL_INT),
    ),
    "token_gaps": _columns(
        ("request", INT),
        ("id", WORDS),
        ("start_ns", OPTIONAL_INT),
        ("duration_ns", INT),
        ("delayed_by", WORDS),
        (" ".join(f"{part}_ns" for part in GAP_PARTS), INT),
    ),
    "parts": _columns(
        ("phase part", WORDS),
        ("step_ns", INT),
        ("bound_ns", OPTIONAL_INT),
        ("source", WORDS),
        ("share launches", FLOAT),
        ("flops bytes above_ns expected_ns", OPTIONAL_INT),
        ("limit kernel", WORDS),
        ("layers in_layers_ns replica step steps", INT),
        ("several_passes", BOOL),
    ),
    "layers": _columns(
        ("phase", WORDS),
        _RANK,
        ("stage", INT),
        ("layer", OPTIONAL_INT),
        ("kind part", WORDS),
        ("launches", FLOAT),
        ("step_ns", INT),
        ("bound_ns", OPTIONAL_INT),
    ),
    "layer_kernels": _columns(
        ("phase", TEXT),
        ("stage", INT),
        ("layer", OPTIONAL_INT),
        ("part name short_name", TEXT),
        ("launches", FLOAT),
        ("step_ns", INT),
    ),
    "parts_by_step": _columns(_RANK, ("step", INT), ("part layer_kind", TEXT), ("count charged_ns", INT)),
    "kernel_shapes": _columns(
        ("phase part name short_name grid block", TEXT),
        ("blocks threads registers shared_bytes", OPTIONAL_INT),
        ("occupancy waves", FLOAT),
        ("count total_ns charged_ns mean_ns min_ns max_ns", INT),
        ("share", FLOAT),
    ),
    "launches": _columns(
        _RANK,
        ("step layer", OPTIONAL_INT),
        ("part name short_name", TEXT),
        ("stream start_ns duration_ns charged_ns", INT),
        ("queued_ns", OPTIONAL_INT),
        ("grid block", TEXT),
        ("registers shared_bytes", OPTIONAL_INT),
    ),
    "worker_waits": _columns(("replica", INT), ("role activity", WORDS), ("total_ns", INT), ("share", FLOAT)),
}


def in_schema(name: str, table: pd.DataFrame) -> pd.DataFrame:
    """The table with its schema's columns in order. One that it lacks is missing throughout."""
    schema = SCHEMAS[name]
    if list(table.columns) == list(schema) and table.dtypes.tolist() == list(schema.values()):
        return table
    if table.shape == (0, 0):
        return empty_table(name)
    given = dict(table.items())
    columns = {}
    for column, dtype in schema.items():
        cells = given[column] if column in given else pd.Series([None] * len(table), table.index, dtype)
        columns[column] = cells if cells.dtype == dtype else cells.astype(dtype)
    return pd.DataFrame(columns, copy=False)


def empty_table(name: str) -> pd.DataFrame:
    return _empty_table(name).copy()


@cache
def _empty_table(name: str) -> pd.DataFrame:
    return pd.DataFrame({column: _no_cells(dtype) for column, dtype in SCHEMAS[name].items()})


@cache
def _no_cells(dtype: str) -> pd.Series:
    return pd.Series([], dtype=dtype)
