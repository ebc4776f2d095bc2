"""From the surveys of all files to the capture that they make up."""

from pathlib import Path

from llmprof.analyzers.job.duplicates import without_duplicates
from llmprof.analyzers.job.roster import build_roster
from llmprof.analyzers.job.setup import Capture, find_manifest
from llmprof.analyzers.job.survey import FileSurvey, restore_lost_bases
from llmprof.analyzers.readers import Inputs
from llmprof.errors import LlmprofError
from llmprof.manifest import ManifestReader


def take_inventory(
    paths: list[Path],
    inputs: Inputs,
    files: list[FileSurvey],
    world_size: int | None,
    read_manifest: ManifestReader,
) -> Capture:
    errors = [file.error for file in files if file.error]
    if len(errors) == len(files):
        raise LlmprofError("\n".join(errors[:5]))
    restore_lost_bases([survey for file in files for survey in file.processes])
    surveys, repeats = without_duplicates(files)
    inputs = inputs.without(repeats)
    manifest = find_manifest(paths, inputs.files, read_manifest)
    roster = build_roster(surveys, manifest, world_size)
    return Capture(
        inputs.files, inputs.skipped, errors, manifest, roster, paths, inputs.logs, inputs.counters
    )
