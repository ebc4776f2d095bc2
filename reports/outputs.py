"""The files of an analysis. Each writer imports its own libraries, in its own process."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from llmprof.analysis import Analysis
from llmprof.errors import LlmprofError
from llmprof.reports.files import write_together
from llmprof.reports.json_document import analysis_json

# With this many rows, the database takes longer than the report.
SLOW_FROM_ROWS = 300_000


def _write_report(analysis: Analysis, path: Path) -> None:
    from llmprof.reports.html import write_report

    write_report(analysis, path)


def _write_database(analysis: Analysis, path: Path) -> None:
    from llmprof.reports.database import write_database

    write_database(analysis, path)


def write_outputs(
    analysis: Analysis,
    folder: Path | None,
    perfetto: Path | None = None,
    meanwhile: Callable[[], object] | None = None,
) -> None:
    writers: dict[Path, Callable[[Path], object]] = {}  # the slowest first
    if perfetto is not None:
        from llmprof.reports.perfetto import write_perfetto

        writers[perfetto] = partial(write_perfetto, analysis)
    if folder is not None:
        both = [("report.html", _write_report), ("analysis.sqlite", _write_database)]
        for name, write in both[:: -1 if len(analysis.gaps) + len(analysis.launches) > SLOW_FROM_ROWS else 1]:
            writers[folder / name] = partial(write, analysis)
        writers[folder / "analysis.json"] = lambda path: path.write_bytes(analysis_json(analysis))
    inputs = {Path(file).resolve() for file in analysis.setup["files"]}
    for path in writers:
        if path.resolve() in inputs:
            raise LlmprofError(f"{path}: this is one of the inputs. Write the output elsewhere.")
    write_together(writers, meanwhile)
