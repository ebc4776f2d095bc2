import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def _shared(name):
    folder = ROOT.parent / "shared" / name
    if not folder.is_dir():
        if os.environ.get("CI"):
            pytest.fail(f"CI must have ../shared/{name}")
        pytest.skip(f"there is no ../shared/{name}")
    return folder


@pytest.fixture(scope="session")
def shared_traces():
    """Other people's real traces, kept beside the checkout."""
    return _shared("traces")


@pytest.fixture(scope="session")
def shared_cases():
    """Small traces with a planted answer, kept beside the checkout."""
    return _shared("cases")


@pytest.fixture(scope="session")
def shared_requests():
    """Real servers' request logs, kept beside the checkout."""
    return _shared("requests")


@pytest.fixture(scope="session")
def nsys():
    """A real nsys: the one that scripts/test installs, or the one on PATH."""
    installed = sorted(ROOT.glob(".tools/nsys/nsight-compute-*/host/target-linux-*/nsys"))
    found = installed[-1] if installed else shutil.which("nsys")
    if found is None:
        if os.environ.get("CI"):
            pytest.fail("CI must have nsys")
        pytest.skip("no nsys")
    return Path(found)


@pytest.fixture(scope="session")
def cli():
    """Run llmprof as a real process."""

    def run(*args, **options):
        command = [sys.executable, "-m", "llmprof", *map(str, args)]
        return subprocess.run(command, capture_output=True, text=True, **options)

    return run


_QUICK_FOLDERS = {"analysis", "counters", "diff", "expect", "glossary", "parts", "readers", "replay", "steps"}
_SLOW_FIXTURES = {"cli", "nsys", "shared_traces", "shared_cases"}


def pytest_ignore_collect(collection_path, config):
    """The other folders import torch, Ray and a browser, which would take longer than many quick tests."""
    if config.option.markexpr == "quick" and collection_path.parent == ROOT / "tests":
        return collection_path.name not in _QUICK_FOLDERS or None
    return None


def pytest_collection_modifyitems(items):
    """A test is quick unless it is marked slow, starts other programs or reads other people's traces."""
    for item in items:
        is_slow = item.get_closest_marker("slow") or _SLOW_FIXTURES & set(item.fixturenames)
        if item.path.parent.name in _QUICK_FOLDERS and not is_slow:
            item.add_marker("quick")
