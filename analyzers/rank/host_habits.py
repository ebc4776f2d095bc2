"""How a rank's host drives its device: whether it replays graphs, runs ahead, and has time to spare."""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np

from llmprof.analyzers.columns import Spans
from llmprof.analyzers.rank.gaps.causes import AWAITS_COLLECTIVE, AWAITS_INPUT, BLOCKING_CALL
from llmprof.analyzers.rank.launches import GRAPH_LAUNCH, calls_matching, kernel_launches
from llmprof.analyzers.rank.steps.bounds import FOREVER, StepBounds
from llmprof.analyzers.rank.steps.windows import StepWindows
from llmprof.trace import Ints, Mask, RankTrace

# Python frames that give a setting away. The first row that matches a name decides its setting.
_FRAMES = (
    ("overlap", True, r"\): (step_with_batch_queue|event_loop_overlap\w*|_executor_loop_overlap)$"),
    ("overlap", True, r"async_scheduler\.py\(\d+\): "),
    ("overlap", False, r"\): (event_loop_normal\w*|_executor_loop)$|(^|/)core\.py\(\d+\): step$"),
    ("compiled", True, r"piecewise_backend\.py\(\d+\): __call__$"),
)
_FRAME_PATTERNS = [(setting, value, re.compile(pattern)) for setting, value, pattern in _FRAMES]
_ANY_FRAME = re.compile("|".join(pattern for _, _, pattern in _FRAMES))
_POLL = re.compile(r"(cuda|cu|hip)(Event|Stream)Query")


@dataclass
class HostHabits:
    """The arrays have an entry for each of the rank's steps."""

    api: str | None  # cuda or hip
    frames: dict[str, tuple[bool, str]]  # a setting's value, and the frame that shows it
    graph_launches: Ints
    runs_ahead: Mask  # the next step was launched before this one's device work ended
    awaits_end: Mask  # the host was blocked when that work ended, and launched the next step only afterwards
    usual_work_ns: float  # from a step's first launch to the next one's, without the time blocked


def host_habits(trace: RankTrace, bounds: StepBounds, windows: StepWindows, op_step: Ints) -> HostHabits:
    steps, owned = len(bounds), op_step >= 0
    first_launch = np.full(steps + 1, FOREVER)
    np.minimum.at(first_launch, op_step[owned], trace.launch_time[owned])
    first_launch, next_launch = first_launch[:-1], first_launch[1:]
    graph_steps = bounds.owner(trace.calls.start[calls_matching(trace, GRAPH_LAUNCH)])
    blocked, runs_ahead = _blocked(trace), next_launch < windows.end
    whole = (first_launch < next_launch) & (next_launch < FOREVER)
    start, end = first_launch[whole], next_launch[whole]
    work_ns = end - start - blocked.time_within(start, end)
    return HostHabits(
        _api(trace),
        _telling_frames(trace),
        np.bincount(graph_steps[graph_steps >= 0], minlength=steps),
        runs_ahead,
        ~runs_ahead & blocked.holds(windows.end),
        float(np.median(work_ns)) if len(work_ns) else 0,
    )


def _api(trace: RankTrace) -> str | None:
    launches = trace.calls.name[kernel_launches(trace)]
    if not len(launches):
        return None
    return "hip" if trace.names[launches[0]].startswith("hip") else "cuda"


def _telling_frames(trace: RankTrace) -> dict[str, tuple[bool, str]]:
    codes = np.union1d(trace.distinct(trace.ranges.name), trace.samples.name)
    # A sample's name is its whole stack, a frame on each line.
    frames = {frame for code in codes.tolist() for frame in trace.names[code].splitlines()}
    names = sorted(filter(_ANY_FRAME.search, frames))
    found: dict[str, tuple[bool, str]] = {}
    for setting, value, pattern in _FRAME_PATTERNS:
        if name := next(filter(pattern.search, names), None):
            found.setdefault(setting, (value, name))
    return found


@cache
def _waits(name: str) -> bool:
    return bool(BLOCKING_CALL.match(name) or AWAITS_INPUT.search(name) or AWAITS_COLLECTIVE.search(name))


def _blocked(trace: RankTrace) -> Spans:
    """When the thread that launches was waiting: for the device, for other ranks or for its input."""
    calls, launches = trace.calls, trace.ops.launch[trace.ops.launch >= 0]
    if not len(launches):
        return Spans.of_pairs([])
    thread = calls.thread[launches[len(launches) // 2]]
    own = np.flatnonzero(calls.thread == thread)
    polls = calls_matching(trace, _POLL)[own]
    again = polls[:-1] & polls[1:]
    blocked = Spans.union(calls.start[own[:-1][again]], calls.end[own[1:][again]])

    for table in (calls, trace.ranges):
        rows = (table.thread == thread) & trace.by_name(table.name, _waits)
        blocked |= Spans.union(table.start[rows], table.end[rows])
    return blocked
