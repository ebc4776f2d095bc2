"""The expectation of an analysis: speed, roofline and bus bandwidth."""

from dataclasses import dataclass, replace
from typing import Any

from llmprof.analysis import Tables
from llmprof.analyzers.expect.bandwidth import bus_bandwidth
from llmprof.analyzers.expect.job import ExpectOptions, TracedSetup, describe_job
from llmprof.analyzers.expect.measured import PHASES, judge_phase, sized_steps
from llmprof.analyzers.expect.parts import contradiction, part_points, with_bounds
from llmprof.analyzers.expect.roofline import operator_points
from llmprof.analyzers.job.model import JobModel
from llmprof.detail import Detail
from llmprof.documents import Expectation


@dataclass(frozen=True)
class Expected:
    document: Expectation | None  # None where there is no GPU
    setup: TracedSetup
    no_verdict: list[str] | None  # why, where the user has reason to look for one
    tables: Tables  # with the bounds of its parts
    mismatch: str | None = None  # how the user's model differs from the layers that ran


def _why_no_verdict(rows: list[dict[str, Any]], job: TracedSetup) -> list[str]:
    reasons = []
    if job.model and job.tp and not rows:
        reasons.append("No step is known to be prefill or decode. If the steps are decodes, give --batch.")
    for row in rows:
        if row["tokens"] is None:
            how = "give --batch" if row["phase"] == "decode" else "the engine's step markers would tell"
            reasons.append(f"The size of a {row['phase']} step is unknown: {how}.")
        elif row["lower_bound_ns"] and not row["verdict"]:
            reasons.append(f"A long context may explain the time of a {row['phase']} step: give --context.")
    return reasons


def expect_of_trace(analysis: Tables, detail: Detail, given: ExpectOptions, model: JobModel) -> Expected:
    """Operators' shapes are read from `detail`."""
    options = given.options
    if analysis._on_cpu:
        why = ["The trace has no GPU work to hold against peaks."] if given.model else None
        return Expected(None, TracedSetup(), why, analysis)
    job, steps = describe_job(analysis, given, model), sized_steps(analysis, options)
    # The engine's own word on its model outranks a count of kernels.
    mismatch = contradiction(analysis, job) if given.model else None
    phases = [phase for phase in PHASES if job.model and job.tp and steps.of_phase(phase)]
    rows = [judge_phase(analysis, steps.of_phase(phase), phase, job, options) for phase in phases]
    reasons = [f"The model has {mismatch}: check --model."] if mismatch else _why_no_verdict(rows, job)
    unknown, believed = job.unknown + reasons, job
    if mismatch or any(row["verdict"] == "beyond-bound" for row in rows):
        # This is not the model that ran, so nothing that follows from it holds.
        rows = [row if row["verdict"] == "beyond-bound" else row | {"verdict": None} for row in rows]
        believed = replace(job, model=None)
    analysis = with_bounds(analysis, steps, believed, options)
    sizes = bus_bandwidth(analysis, steps, believed)
    document: Expectation = {
        "model": job.model.name if job.model else None,
        "gpu": job.gpu.name if job.gpu else None,
        "tp": job.tp,
        "link": job.link.name if job.link else None,
        "unknown": unknown,
        "phases": rows,
        "roofline": {
            "peak_flops_per_s": job.gpu and job.gpu.flops_per_s(),
            "peak_bytes_per_s": job.gpu and job.gpu.bytes_per_s,
            "points": part_points(analysis.parts) + operator_points(rank.trace for rank in detail.ranks),
        },
        "bus_bandwidth": {"link_bytes_per_s": job.link and job.link.bytes_per_s, "sizes": sizes},
    }
    asked = model.is_named or options.gpu or options.batch
    lacks_verdict = asked and believed is job and not (rows and rows[0]["verdict"])
    return Expected(document, job, unknown if lacks_verdict else None, analysis, mismatch)
