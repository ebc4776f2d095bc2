"""The HTML report of a million events: its size, the time until it is usable, and the time of a redraw."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import LLMPROF, first_release
from llmprof.reports.plain import table
from llmprof.units import size
from tests.report import jobs
from tests.report.browser import CHROMIUM, call, chromium

# 4 ranks of 455 steps, each of 549 events. Every time is jittered, or the file would compress too well.
JOB = {"ranks": 4, "steps": 456, "layers": 32, "jitter": 0.3, "stalls": [(1, 200)]}
LOADS = 9

# Reading a pixel back makes the browser finish the drawing inside the timed span.
REDRAWS = """async ({draw}, zooms) => {
    const {state, canvas, resize, setView} = await import("report/timeline/state.js");
    const {extent, timeline} = await import("report/timeline/events.js");
    state.unfolded = new Set(timeline.ranks.map(({rank}) => String(rank)));
    resize();
    return zooms.flatMap((zoom) => [0.1, 0.3, 0.5, 0.7, 0.9].map((place) => {
        const length = extent.to - extent.from;
        const from = extent.from + place * length * (1 - zoom);
        setView({from, to: from + length * zoom});
        const started = performance.now();
        draw();
        canvas.getContext("2d").getImageData(0, 0, 1, 1);
        return performance.now() - started;
    }));
}"""


def _load(browser: Any, report: Path) -> tuple[float, list[float]]:
    """The seconds until the timeline is usable, and the ms of each redraw."""
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.goto(report.as_uri())
    page.wait_for_selector("body[data-loaded=all]", timeout=120_000)
    usable_s = page.evaluate("performance.getEntriesByName('timeline')[0].startTime") / 1000
    redraws = call(page, "timeline/draw", REDRAWS, [10**-power for power in range(6)])
    page.close()
    return usable_s, redraws


def main() -> None:
    if CHROMIUM is None:
        print("report: skipped, no chromium on PATH")
        return
    with tempfile.TemporaryDirectory() as name, chromium() as browser:
        work = Path(name)
        traces, tools = work / "traces", {"llmprof": LLMPROF, "llmprof 0.1.0": first_release(work)}
        traces.mkdir()
        jobs.write(jobs.decoder(**JOB), traces)
        for tool, command in tools.items():
            subprocess.run([*command, "analyze", traces, "-o", work / tool], check=True, capture_output=True)
        reports = [work / tool / "report.html" for tool in tools]
        rounds = [[_load(browser, report) for report in reports] for _ in range(LOADS)]
        rows = []
        for tool, report, loads in zip(tools, reports, zip(*rounds, strict=True), strict=True):
            usable_s, redraws = np.median([s for s, _ in loads]), np.median([ms for _, ms in loads], axis=0)
            times = [f"{usable_s:.2f} s", f"{np.median(redraws):.0f} ms", f"{redraws.max():.0f} ms"]
            rows.append([tool, size(report.stat().st_size), *times])
    print(table(["tool", "file", "timeline usable", "median redraw", "slowest redraw"], rows, 1))


if __name__ == "__main__":
    main()
