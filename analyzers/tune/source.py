"""From a path to a baseline. Only the light record or the log is read, however large the traces beside them are."""

from pathlib import Path

import msgspec

from llmprof.analyzers.expect.catalog import load_model
from llmprof.analyzers.expect.hardware import choose_gpu, find_gpu
from llmprof.analyzers.job.model import resolve_model
from llmprof.analyzers.job.setup import find_manifest
from llmprof.analyzers.readers import find_files
from llmprof.analyzers.readers.request_log import read_log
from llmprof.analyzers.readers.serving import read_serving
from llmprof.analyzers.tune.baseline import Baseline
from llmprof.analyzers.tune.calibrate import Was, calibrate
from llmprof.analyzers.tune.reach import Hardware, bounded
from llmprof.analyzers.tune.recording import CannotTune, Recording
from llmprof.errors import LlmprofError
from llmprof.light import read_processes
from llmprof.manifest import EngineSettings, Manifest, ManifestReader, read_manifest_file

_HOW = "Record the server with `llmprof run --backend light -- COMMAND`, or give a request log."


def load_baseline(
    path: Path,
    was: Was,
    model: str | None = None,
    gpu: str | None = None,
    read_manifest: ManifestReader = read_manifest_file,
) -> Baseline:
    recording, manifest = _read(path, read_manifest)
    hardware = _hardware(manifest, model, gpu, was.tp, recording.settings)
    try:
        baseline = calibrate(recording, was)
    except CannotTune as error:
        raise LlmprofError(f"{path}: {error}") from None
    return bounded(baseline, hardware) if hardware else baseline


def _read(path: Path, read_manifest: ManifestReader) -> tuple[Recording, Manifest | None]:
    try:
        inputs = find_files([path])
    except LlmprofError:
        if path.name in ("analysis.json", "analysis.sqlite") or (path / "analysis.sqlite").is_file():
            raise LlmprofError(
                f"{path}: a stored analysis lacks each step's requests. Name the run's folder, or the log."
            ) from None
        raise
    light = read_processes(inputs.files, with_requests=False)
    serving = read_serving(inputs.files) if light else None
    if serving and len(serving.requests):
        manifest = find_manifest([path], inputs.files, read_manifest)
        return Recording.of_capture(serving, manifest, light), manifest
    if len(inputs.logs) > 1:
        raise LlmprofError(f"{path}: there are {len(inputs.logs)} request logs here: name one")
    if not inputs.logs:
        raise LlmprofError(f"{path}: this has no requests, and `tune` replays requests. {_HOW}")
    log = read_log(inputs.logs[0])
    return Recording(log.serving, log), None


def _hardware(
    manifest: Manifest | None, model: str | None, gpu: str | None, tp: int | None, settings: EngineSettings
) -> Hardware | None:
    given = load_model(model, None) if model else None
    shape = resolve_model(given, None, manifest, "", msgspec.structs.asdict(settings)).shape
    names = {card.name for host in manifest.hosts for card in host.gpus} if manifest else set()
    card = choose_gpu(gpu) if gpu else find_gpu(names.pop()) if len(names) == 1 else None
    if (model or gpu) and not (shape and card):
        raise LlmprofError(f"the hardware's bounds also need {'--gpu' if shape else '--model'}")
    return (
        Hardware(shape, card, tp or settings.tp or 1) if shape and card and (settings.pp or 1) == 1 else None
    )
