"""Files to an Analysis: survey each file, summarize each rank, and hand over to `explain`."""

import importlib
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from llmprof.analyzers.expect.job import ExpectOptions
from llmprof.analyzers.glossary import describe
from llmprof.analyzers.job.survey import survey_file
from llmprof.analyzers.pipeline.executors import Mapper, Progress, cluster_executor
from llmprof.analyzers.pipeline.options import Options
from llmprof.analyzers.pipeline.scratch import Scratch
from llmprof.analyzers.readers import find_files
from llmprof.errors import LlmprofError
from llmprof.manifest import ManifestReader, read_manifest_file

if TYPE_CHECKING:
    from llmprof.analysis import Analysis


class NoTraces(LlmprofError):
    """A path is not a trace, or a folder has none."""


def run_analysis(
    paths: list[Path],
    options: Options,
    scheduler: str | None = None,
    progress: Progress | None = None,
    read_manifest: ManifestReader = read_manifest_file,
) -> "Analysis":
    given = _checked(options)
    try:
        # A cluster's workers do not share our working folder.
        inputs = find_files([path.absolute() for path in paths] if scheduler else paths)
    except LlmprofError as error:
        raise NoTraces(str(error)) from None
    if not inputs.files:
        from llmprof.analyzers.pipeline.logs_alone import explain_log

        return explain_log(inputs, options)
    scratch = Scratch(Path(tempfile.mkdtemp(prefix="llmprof-")), options.nsys)
    size = sum(file.stat().st_size for file in inputs.files)
    try:
        with cluster_executor(scheduler, scratch.folder) if scheduler else nullcontext() as cluster:
            mapper = Mapper(scratch, size, cluster, progress)
            files = mapper.map("Reading files", survey_file, inputs.files, meanwhile=_load_later_stages)
            from llmprof.analyzers.job.inventory import take_inventory
            from llmprof.analyzers.pipeline.explain import explain
            from llmprof.analyzers.pipeline.ranks import summarize_ranks

            capture = take_inventory(paths, inputs, files, options.world_size, read_manifest)
            return explain(capture, summarize_ranks(capture, options, mapper), given, mapper)
    finally:
        shutil.rmtree(scratch.folder, ignore_errors=True)


def _checked(options: Options) -> ExpectOptions:
    """A typing mistake fails before any trace is read."""
    if options.what_if:
        from llmprof.analyzers.replay.requests import parse_requests

        parse_requests(options.what_if)
    return ExpectOptions.of(options)


def _load_later_stages() -> None:
    """With pandas, they take as long to load as a small trace to read, so both happen at once."""
    importlib.import_module("llmprof.analyzers.pipeline.explain")
    describe("")  # reads the glossary, for every later worker
