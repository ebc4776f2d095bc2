"""Wall time, CPU time and peak memory of a whole process and its children."""

import contextlib
import resource
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from llmprof.nsys_tool import find_nsys
from llmprof.units import size

ROOT = Path(__file__).resolve().parent.parent
Command = list[str | Path]
LLMPROF: Command = [Path(sys.executable).with_name("llmprof")]
SAMPLE_EVERY_S = 0.01
_FIRST_RELEASE = "0f1c7a7"


@dataclass
class Cost:
    wall_s: float
    cpu_s: float
    peak_bytes: int

    def cells(self) -> list[str]:
        return [f"{self.wall_s:.2f} s", f"{self.cpu_s:.2f} s", size(self.peak_bytes)]


def measure(command: Command, runs: int = 3) -> Cost:
    return in_turn([command], runs)[0]


def in_turn(commands: list[Command], runs: int) -> list[Cost]:
    """Times are medians. The commands take turns, so that a drift of the machine touches all alike.

    Memory is sampled in a run of its own, which also warms the caches.
    """
    peaks = [_peak_memory(command) for command in commands]
    rounds = [[_times(command) for command in commands] for _ in range(runs)]
    return [
        Cost(statistics.median(wall for wall, _ in times), statistics.median(cpu for _, cpu in times), peak)
        for times, peak in zip(zip(*rounds, strict=True), peaks, strict=True)
    ]


def _times(command: Command) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), _children_cpu_s()
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    return time.perf_counter() - wall, _children_cpu_s() - cpu


def analyze(path: Path, work: Path) -> Command:
    return [*LLMPROF, "analyze", path, "-o", work / "output"]


def python(code: str, *arguments: str | Path) -> Command:
    return [sys.executable, "-c", code, *arguments]


def first_release(work: Path) -> Command:
    """llmprof 0.1.0, from this repository's history, on the same libraries."""
    source = work / "released"
    source.mkdir()
    archive = subprocess.run(["git", "archive", _FIRST_RELEASE], cwd=ROOT, check=True, capture_output=True)
    subprocess.run(["tar", "-x"], cwd=source, input=archive.stdout, check=True)
    return python(f"import sys; sys.path.insert(0, {str(source)!r}); from llmprof.cli import main; main()")


def installed_nsys() -> Path | None:
    """The newest that the scripts installed, or else the machine's."""
    return find_nsys(max(ROOT.glob(".tools/nsys/*/host/target-linux-*/nsys"), default=None))


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _peak_memory(command: Command) -> int:
    """The sum over the process tree of PSS, which counts a shared page once."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(
                    peak, sum(process.memory_full_info().pss for process in (job, *job.children(True)))
                )
            time.sleep(SAMPLE_EVERY_S)
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, command)
    return peak
