"""Files to an Analysis: survey each file, summarize each rank, and hand over to `explain`."""

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from llmprof.analyzers.expect.job import ExpectOptions
from llmprof.analyzers.job.duplicates import without_duplicates
from llmprof.analyzers.job.roster import build_roster
from llmprof.analyzers.job.setup import Capture, ManifestReader, find_manifest
from llmprof.analyzers.job.survey import restore_lost_bases, survey_file
from llmprof.analyzers.pipeline.executors import Mapper, Progress, cluster_executor, local_executor
from llmprof.analyzers.pipeline.options import Options
from llmprof.analyzers.pipeline.ranks import summarize_ranks
from llmprof.analyzers.pipeline.scratch import Scratch
from llmprof.analyzers.readers import Inputs, find_files
from llmprof.errors import LlmprofError
from llmprof.manifest import read_manifest_file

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
        with cluster_executor(scheduler, scratch.folder) if scheduler else local_executor(size) as executor:
            mapper = Mapper(executor, scratch, progress)
            capture = _survey(paths, inputs, options, read_manifest, mapper)
            ranks = summarize_ranks(capture, options, mapper)
            # This brings pandas, which is loaded only once the workers have started.
            from llmprof.analyzers.pipeline.explain import explain

            return explain(capture, ranks, given, mapper)
    finally:
        shutil.rmtree(scratch.folder, ignore_errors=True)


def _checked(options: Options) -> ExpectOptions:
    """A typing mistake fails before any trace is read."""
    if options.what_if:
        from llmprof.analyzers.replay.requests import parse_requests

        parse_requests(options.what_if)
    return ExpectOptions.of(options)


def _survey(
    paths: list[Path],
    inputs: Inputs,
    options: Options,
    read_manifest: ManifestReader,
    mapper: Mapper,
) -> Capture:
    files = mapper.map("Reading files", survey_file, inputs.files)
    errors = [file.error for file in files if file.error]
    if len(errors) == len(files):
        raise LlmprofError("\n".join(errors[:5]))
    restore_lost_bases([survey for file in files for survey in file.processes])
    surveys, repeats = without_duplicates(files)
    inputs = inputs.without(repeats)
    manifest = find_manifest(paths, inputs.files, read_manifest)
    return Capture(
        inputs.files,
        inputs.skipped,
        errors,
        manifest,
        build_roster(surveys, manifest, options.world_size),
        paths,
        inputs.logs,
        inputs.counters,
    )
