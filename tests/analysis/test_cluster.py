"""The per-rank maps on a real local Dask cluster."""

import os
import signal

import psutil
import pytest

import llmprof
from llmprof.analyzers.pipeline.options import Options
from llmprof.analyzers.pipeline.run import run_analysis
from llmprof.reports.json_document import analysis_json
from tests.analysis.support import analyze, tensor_parallel

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(**options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.slow
def test_results_equal_the_local_ones_even_if_a_worker_is_killed(tmp_path, cluster, monkeypatch):
    traces = tensor_parallel(8, before_step=lambda trace, _: trace.wait(900 * (trace.rank == 5)))
    local = analysis_json(analyze(tmp_path / "job", *traces))
    address = cluster.scheduler.address
    assert analysis_json(llmprof.analyze(tmp_path / "job", scheduler=address)) == local

    victim = next(iter(cluster.run(os.getpid).values()))
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))

    def sabotage(stage, done, total):
        if (stage, done) == ("Analyzing ranks", 1):
            os.kill(victim, signal.SIGKILL)
        if (stage, done) == ("Collecting detail", 0):
            # What a worker kept on its own disk goes with it.
            for kept in sorted((tmp_path / "scratch").glob("llmprof-*/*"))[-1:]:
                kept.unlink()

    assert analysis_json(run_analysis([tmp_path / "job"], Options(), address, sabotage)) == local
    assert not psutil.pid_exists(victim) or psutil.Process(victim).status() == psutil.STATUS_ZOMBIE
    assert not list((tmp_path / "scratch").glob("llmprof-*"))
