"""An analysis that is stopped from outside, while its workers read or write."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.analysis.support import decoder
from tests.capture.support import default_signals, eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core needs no workers"),
]

HELD_UP = """
import importlib, os, sys, time
from llmprof.cli import main

def held_up(*_):
    os.write(1, b"held up\\n")
    time.sleep(600)

module, function = sys.argv.pop(1).split(":")
setattr(importlib.import_module(module), function, held_up)
main()
"""
STAGES = ["llmprof.analyzers.rank.summary:find_steps", "llmprof.reports.html:write_report"]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_and_no_half_output_is_left(tmp_path, stage, signum):
    trace, scratch, output = decoder(1000).write(tmp_path / "t.json"), tmp_path / "scratch", tmp_path / "out"
    scratch.mkdir()
    with psutil.Popen(
        [sys.executable, "-c", HELD_UP, stage, "analyze", trace, "-o", output],
        env=os.environ | {"TMPDIR": str(scratch), "OPENBLAS_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=default_signals,
    ) as analysis:
        assert analysis.stdout.readline() == b"held up\n"
        workers = analysis.children()
        analysis.send_signal(signum)
        assert b"Traceback" not in analysis.communicate(timeout=60)[1]
    assert workers and analysis.returncode != 0
    eventually(lambda: not any(map(is_running, workers)))
    assert not list(output.glob("[!.]*"))
    if signum != signal.SIGKILL:
        assert not [*scratch.iterdir(), *output.glob("*")]
