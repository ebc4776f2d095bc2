"""`llmprof analyze`, whole process and all outputs written, beside its peers."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import inputs
from benchmarks.measure import (
    LLMPROF,
    ROOT,
    Command,
    Cost,
    analyze,
    first_release,
    in_turn,
    installed_nsys,
    measure,
    python,
)
from llmprof.reports.plain import table

_EVENT_TABLES = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1])
tables = [f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "MEMSET", "RUNTIME")] + ["NVTX_EVENTS"]
"""
_BARE_SCAN = """
for table in tables:
    used = "start end globalTid globalPid correlationId nameId demangledName streamId text textId".split()
    columns = [row[1] for row in db.execute(f"pragma table_info({table})") if row[1] in used]
    db.execute("select " + ", ".join(f'count("{column}")' for column in columns) + f" from {table}").fetchall()
"""
_READ_SQL = """
import pandas
frames = [pandas.read_sql(f"select * from {table}", db) for table in tables]
"""
_HTA = """
import logging, sys, warnings
logging.disable()
warnings.simplefilter("ignore")
from hta.trace_analysis import TraceAnalysis
job = TraceAnalysis(trace_dir=sys.argv[1])
job.get_temporal_breakdown(visualize=False)
job.get_gpu_kernel_breakdown(visualize=False)
job.get_idle_time_breakdown(ranks=[0, 1, 2, 3], visualize=False)
"""
_HTA_PACKAGES = ("HolisticTraceAnalysis==0.5.0", "pandas<3")  # it fails on pandas 3
_NSYS_REPORTS = "cuda_gpu_kern_sum,cuda_kern_exec_sum,nvtx_gpu_proj_sum"


def _hta() -> Command:
    """HolisticTraceAnalysis, in an environment of its own."""
    interpreter = ROOT / ".venv-peers" / "bin" / "python"
    if not interpreter.exists():
        subprocess.run([sys.executable, "-m", "venv", ROOT / ".venv-peers"], check=True)
    subprocess.run(
        [interpreter, "-m", "pip", "install", "-q", *_HTA_PACKAGES], check=True, capture_output=True
    )
    return [interpreter, "-c", _HTA]


def main() -> None:
    rows: list[list[str]] = []

    def compare(work: str, ours: Cost, peers: dict[str, Cost]) -> None:
        rows.append([work, "llmprof", *ours.cells(), "", ""])
        for name, peer in peers.items():
            rows.append(
                [
                    "",
                    name,
                    *peer.cells(),
                    f"{ours.wall_s / peer.wall_s:.2f}",
                    f"{ours.cpu_s / peer.cpu_s:.2f}",
                ]
            )

    ours, pandas = in_turn([[*LLMPROF, "--help"], python("import pandas")], 9)
    compare("--help", ours, {"import pandas": pandas})
    if inputs.available():
        with tempfile.TemporaryDirectory() as name:
            work = Path(name)
            released = first_release(work)

            def both(path: Path) -> list[Command]:
                command = analyze(path, work)
                return [command, [*released, *command[len(LLMPROF) :]]]

            tiled = inputs.tiled_export("torch-2gpu", 100, work)
            ours, first, scan = in_turn([*both(tiled), python(_EVENT_TABLES + _BARE_SCAN, tiled)], 9)
            peers = {
                "llmprof 0.1.0": first,
                "bare scan in SQLite": scan,
                "pandas.read_sql": measure(python(_EVENT_TABLES + _READ_SQL, tiled), 1),
            }
            if nsys := installed_nsys():
                copy = shutil.copyfile(tiled, work / "for-nsys.sqlite")
                peers["nsys stats"] = measure([nsys, "stats", "-q", "--report", _NSYS_REPORTS, copy], 1)
            compare("torch-2gpu × 100", ours, peers)

            job = shutil.copytree(
                inputs.TRACES / "torch" / "sglang-tp4", work / "job", copy_function=shutil.copyfile
            )
            ours, first, hta = in_turn([*both(job), [*_hta(), job]], 9)
            compare("sglang-tp4", ours, {"llmprof 0.1.0": first, "HolisticTraceAnalysis": hta})

            tilings = [inputs.tiled_export("decode-50-steps", copies, work) for copies in (30, 300)]
            short, long, first = in_turn([analyze(tilings[0], work), *both(tilings[1])], 3)
            compare("decode-50-steps × 300", long, {"llmprof 0.1.0": first, "llmprof, × 30": short})
    print(table(["work", "tool", "wall", "CPU", "memory", "ours/its wall", "CPU"], rows, 2))
