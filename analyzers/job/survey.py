"""A first look at a file: which processes it holds, and what they did."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from llmprof.analyzers.pipeline.scratch import Part, Scratch
from llmprof.analyzers.rank.launches import kernel_launches
from llmprof.analyzers.rank.steps.marked import annotation_rows
from llmprof.analyzers.rank.steps.patterns import ENGINE_MARKERS
from llmprof.analyzers.readers import read_file
from llmprof.errors import UnreadableTrace
from llmprof.trace import Columns, Ints, OpKind, Process, RankTrace

_RANK = re.compile(r"(?<![\w.-])rank=(\d{1,6})\b")
_WORLD = re.compile(r"^llmprof\..*\bworld=(\d{1,6})\b")
# Kineto counts from the start of a period of this length, and writes that base last.
KINETO_PERIOD_NS = 7_889_238_000_000_000
# Enough that a copy which was trimmed to a few steps still holds some.
LANDMARKS = 256


@dataclass
class ProcessSurvey:
    """What one file holds of one process."""

    part: Part
    process: Process
    first_ns: int | None
    last_ns: int | None
    events: int
    ops: int
    kernels: int  # and graph-level launches
    launches: int
    annotations: int
    has_engine_steps: bool
    marker_rank: int | None
    marker_world: int | None
    landmarks: Ints  # when its longest ops began, the longest first: they tell a copy from another process


@dataclass
class FileSurvey:
    file: Path
    processes: list[ProcessSurvey] = field(default_factory=list)
    error: str | None = None


def survey_file(file: Path, scratch: Scratch) -> FileSurvey:
    """Read a file once: each of its processes goes to the scratch folder, and is described here."""
    surveys: list[ProcessSurvey] = []
    try:
        for trace in read_file(file, scratch.nsys):
            part = Part(file, len(surveys))
            scratch.keep(part, trace)
            surveys.append(_survey_process(part, trace))
            del trace  # before the reader builds the next
    except UnreadableTrace as error:
        return FileSurvey(file, error=str(error))
    return FileSurvey(file, surveys)


def restore_lost_bases(surveys: list[ProcessSurvey]) -> None:
    """A file that was cut off before its base takes the base of the files beside it."""
    latest = max((survey.first_ns or 0 for survey in surveys), default=0)
    for survey in surveys:
        if survey.process.truncation and survey.first_ns is not None and survey.last_ns is not None:
            base_ns = round((latest - survey.first_ns) / KINETO_PERIOD_NS) * KINETO_PERIOD_NS
            survey.part = replace(survey.part, base_ns=base_ns)
            survey.first_ns += base_ns
            survey.last_ns += base_ns


def _survey_process(part: Part, trace: RankTrace) -> ProcessSurvey:
    tables = [table for table in (trace.ops, trace.calls, trace.ranges) if len(table)]
    annotations = annotation_rows(trace)
    names = [trace.names[code] for code in trace.distinct(trace.ranges.name[annotations])]
    own = [name for name in names if name.startswith("llmprof.")]
    return ProcessSurvey(
        part=part,
        process=trace.process,
        first_ns=min((int(table.start[0]) for table in tables), default=None),
        last_ns=max((int(table.end.max()) for table in tables), default=None),
        events=sum(map(len, tables)),
        ops=len(trace.ops),
        kernels=int(np.isin(trace.ops.kind, (OpKind.KERNEL, OpKind.GRAPH)).sum()),
        launches=int(kernel_launches(trace).sum()),
        annotations=len(annotations),
        has_engine_steps=any(marker.pattern.match(name) for marker in ENGINE_MARKERS for name in names),
        marker_rank=_only(_RANK, own if any(map(_RANK.search, own)) else names),
        marker_world=_only(_WORLD, own),
        landmarks=_landmarks(tables[0] if tables else trace.ops),
    )


def _landmarks(table: Columns) -> Ints:
    duration = table.duration
    shortest = np.partition(duration, -LANDMARKS)[-LANDMARKS] if len(table) > LANDMARKS else 0
    rows = np.flatnonzero(duration >= shortest)
    return table.start[rows[np.argsort(-duration[rows], kind="stable")[:LANDMARKS]]]


def _only(pattern: re.Pattern[str], names: list[str]) -> int | None:
    found = {int(match[1]) for name in names if (match := pattern.search(name))}
    return found.pop() if len(found) == 1 else None
