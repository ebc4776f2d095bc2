"""What was run and how it was recorded, as far as it may reach an output."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec

from llmprof.analyzers.job.engine_settings import engine_settings, gpu_vendor
from llmprof.analyzers.job.roster import Roster
from llmprof.analyzers.job.slowdown import profiler_slowdown
from llmprof.analyzers.pipeline.options import Options
from llmprof.analyzers.rank.summary import RankSummary
from llmprof.documents import Row, Setup
from llmprof.environment import allowed
from llmprof.light import LightRecord, read_processes
from llmprof.manifest import Manifest, ManifestReader
from llmprof.trace import DeviceProperties
from llmprof.version import __version__

# A run keeps its traces at most this far below its manifest.
_MANIFEST_DEPTH = 3


@dataclass
class Capture:
    """The files of one job, and who is in them."""

    files: list[Path]
    skipped: list[tuple[Path, str]]
    unreadable: list[str]
    manifest: Manifest | None
    roster: Roster
    paths: list[Path]  # as the user named them
    logs: list[Path] = field(default_factory=list)  # of requests
    counters: list[Path] = field(default_factory=list)  # of Nsight Compute

    @cached_property
    def light(self) -> list[LightRecord]:
        """The light record of each process that has one, on the epoch's clock."""
        return read_processes(self.files, with_requests=False)

    @property
    def command(self) -> str:
        """The job's command line. It may hold secrets, so it is for rules only, never for an output."""
        if self.manifest:
            return " ".join(self.manifest.command)
        surveys = (survey for member in self.roster.ranks or self.roster.others for survey in member.surveys)
        return next((survey.process.command for survey in surveys if survey.process.command), "")


def find_manifest(paths: list[Path], files: list[Path], read: ManifestReader) -> Manifest | None:
    """The manifest of a folder that was named, or of the run that lists the files."""
    for path in paths:
        if path.is_dir() and (manifest := read(path)):
            return manifest
    # It does not list a scheduler's or a front end's record, which may come first.
    given = {file.absolute() for file in files}
    for folder in list(files[0].absolute().parents)[:_MANIFEST_DEPTH]:
        manifest = read(folder)
        if manifest and any(
            folder / trace in given for worker in manifest.workers for trace in worker.traces + worker.light
        ):
            return manifest
    return None


def _devices(roster: Roster) -> list[Row]:
    """Each kind of GPU, with its ranks."""
    ranks_of = defaultdict(list)
    for member in roster.ranks:
        processes = (survey.process for survey in member.surveys)
        if process := next((process for process in processes if process.properties), None):
            ranks_of[process.device_name, process.properties or DeviceProperties()].append(member.rank)
    return [{"name": name, "ranks": ranks, **asdict(given)} for (name, given), ranks in ranks_of.items()]


def describe_setup(capture: Capture, summaries: list[RankSummary], options: Options) -> Setup:
    roster, manifest = capture.roster, capture.manifest
    processes = [s.process for member in roster.ranks or roster.others for s in member.surveys]

    def merged(field: str) -> dict[str, str]:
        found = {
            key: value for process in reversed(processes) for key, value in getattr(process, field).items()
        }
        return found | getattr(manifest, field, {})

    filters = {
        "ranks": None
        if options.only_ranks is None
        else [s.rank for s in summaries if s.rank in options.only_ranks],
        "steps": None if options.only_steps is None else [min(options.only_steps), max(options.only_steps)],
        "phase": options.only_phase,
        "start_ns": options.start_ns,
        "end_ns": options.end_ns,
    }
    formats = {process.format for process in processes}
    stored = msgspec.to_builtins(manifest) if manifest else None
    engine = next((s.bounds.engine for s in summaries if s.bounds.engine), roster.engine)
    vendor = gpu_vendor(processes, summaries)
    settings, evidence = engine_settings(
        manifest, capture.command, summaries, engine, on_gpu=vendor is not None
    )
    return {
        "llmprof": __version__,
        "files": [str(file) for file in (*capture.files, *capture.logs, *capture.counters)],
        "skipped_files": [{"file": str(file), "reason": reason} for file, reason in capture.skipped],
        "other_processes": [
            {"pid": member.process.pid, "name": member.process.name, "file": member.process.file}
            for member in roster.others
        ],
        "formats": sorted(formats - {"light"} or formats),
        "profiler_slowdown": profiler_slowdown(capture.light),
        "engine": engine,
        "engine_settings": settings,
        "engine_evidence": evidence,
        "gpu_vendor": vendor,
        "devices": _devices(roster),
        "step_marker": next((s.bounds.marker for s in summaries if s.bounds.marker), None),
        "world_size": roster.world_size,
        "versions": merged("versions"),
        "environment": allowed(merged("environment")),
        "capture_settings": merged("capture_settings"),
        "repairs": sorted({f"{Path(p.file).name}: {repair}" for p in processes for repair in p.repairs}),
        "diagnostics": sorted({said for process in processes for said in process.diagnostics}),
        "filters": {name: value for name, value in filters.items() if value is not None},
        "manifest": stored and stored | {"environment": allowed(stored["environment"])},
    }
