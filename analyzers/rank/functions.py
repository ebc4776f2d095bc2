"""The function to blame for time in a stack: the job's own code, not the library call that it made."""

import re
from functools import cache

from llmprof.analyzers.rank.stacks import FRAME_KINDS, NO_STACK, StackTable
from llmprof.units import clip

_FRAME = re.compile(r"(?P<file>.*)\((?P<line>\d+)\): (?P<function>.+)")
_LIBRARY = re.compile(
    r"(^|/)(torch|numpy|triton|asyncio|multiprocessing|concurrent|importlib|logging|json|collections|nvtx|llmprof_hook)/"
    r"|^<|(^|/)lib/python3\.\d+/[^/]+$|(^|/)profiler/(markers\.py|hook)"
    r"|^(threading|queue|contextlib|functools|selectors|socket|runpy|typing|enum|copy|random|os|abc|inspect)\.py$"
)
_PLUMBING = {
    "<lambda>",
    "<listcomp>",
    "<genexpr>",
    "<dictcomp>",
    "<setcomp>",
    "wrapper",
    "__enter__",
    "__exit__",
}
LONGEST_LABEL = 80
OWN_CODE, OTHER, NOTHING = 2, 1, 0


@cache
def label(name: str, kind: int) -> tuple[int, str]:
    """How well a frame names the culprit, and what to call it."""
    if FRAME_KINDS[kind] in ("range", "operator", "native"):
        return (NOTHING if name.startswith(("llmprof.", "[unknown]")) else OTHER), clip(name, LONGEST_LABEL)
    frame = _FRAME.fullmatch(name) if FRAME_KINDS[kind] == "python" else None
    if frame is None or _LIBRARY.search(frame["file"]) or frame["function"] in _PLUMBING:
        return NOTHING, name
    return OWN_CODE, f"{frame['function']} ({frame['file'].rpartition('/')[2]}:{frame['line']})"


def functions(table: StackTable, stacks: list[int]) -> list[str | None]:
    """For each of the stacks, its innermost frame of the best kind that it has."""
    best: dict[int, tuple[int, str | None]] = {NO_STACK: (NOTHING, None)}
    for stack in stacks:
        path = []
        while stack not in best:
            path.append((stack, node := table[stack]))
            stack = node.parent
        found = best[stack]
        for stack, node in reversed(path):
            own = label(node.name, node.kind)
            best[stack] = found = own if own[0] != NOTHING and own[0] >= found[0] else found
    return [best[stack][1] for stack in stacks]
