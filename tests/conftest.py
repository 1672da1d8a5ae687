import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import heedmap
from heedmap.utils.progress import log
from tests.cohorts import FAST_ENCODER_OPTIONS, write_radiograph_cohort
from tests.report.browser import CHROMIUM_PATH, launch_chromium

settings.register_profile("fast", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("fast")

DATA_DIRECTORY = Path(os.environ.get("HEEDMAP_DATA", Path(__file__).parents[2] / "shared" / "data"))


def pytest_itemcollected(item):
    for fixture_name, marker in (("browser", "browser"), ("radiograph_model", "slow")):
        if fixture_name in item.fixturenames:
            item.add_marker(marker)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def data_directory():
    """The directory of public scans that docs/benchmarks.md describes."""
    if not DATA_DIRECTORY.is_dir():
        pytest.skip("no real scans: set HEEDMAP_DATA to the directory in docs/benchmarks.md")
    return DATA_DIRECTORY


@pytest.fixture(autouse=True)
def log_propagation(monkeypatch):
    monkeypatch.setattr(log, "propagate", True)


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEEDMAP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM_PATH is None:
        pytest.skip("no chromium on PATH")
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture(scope="session")
def radiographs(tmp_path_factory):
    return write_radiograph_cohort(tmp_path_factory.mktemp("radiographs"))


@pytest.fixture(scope="session")
def radiograph_model(radiographs):
    return heedmap.train(
        radiographs / "images",
        labels=radiographs / "labels.csv",
        out=radiographs / "model",
        **FAST_ENCODER_OPTIONS,
    )


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HEEDMAP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
