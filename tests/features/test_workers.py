"""Reader processes, started from a script, a notebook or the command line."""

import signal
import subprocess
import sys

import h5py
import psutil
import pytest

import heedmap
from heedmap.features import dispatch
from heedmap.utils.concurrency.threads import count_cpus
from tests.cohorts import (
    FAST_ENCODER_FLAGS,
    FAST_ENCODER_OPTIONS,
    build_cli_command,
    read_cache_entries,
    run_cli,
    wait_for_cache_entry,
    write_radiograph_cohort,
)

SCRIPT_TEMPLATE = """
import multiprocessing, heedmap
multiprocessing.set_start_method("spawn")
print("started")
print(len(heedmap.embed({images!r}, **{options!r}).cases))
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(count_cpus() < 2, reason="with one CPU, readers are threads"),
]


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")


@pytest.mark.parametrize("has_file", [True, False], ids=["script", "notebook"])
def test_script_without_main_guard_runs_once(radiographs, cache_directory, tmp_path, has_file):
    code = SCRIPT_TEMPLATE.format(images=str(radiographs / "images"), options=FAST_ENCODER_OPTIONS)
    script_path = tmp_path / "script.py"
    script_path.write_text(code)
    command = [sys.executable, script_path if has_file else "-"]
    process = subprocess.run(command, input=code, capture_output=True, text=True)
    assert (process.stdout.count("started"), process.stdout[-3:]) == (1, "48\n"), process.stderr


def test_threads_and_processes_write_identical_entries(radiographs, cache_directory, monkeypatch):
    assert run_cli("embed", radiographs / "images", *FAST_ENCODER_FLAGS).returncode == 0
    expected = read_cache_entries(cache_directory)
    heedmap.cache(clear=True)
    monkeypatch.setattr(dispatch, "_MIN_JOBS_FOR_PROCESSES", 10**9)
    heedmap.embed(radiographs / "images", **FAST_ENCODER_OPTIONS)
    assert read_cache_entries(cache_directory) == expected


def test_embed_recovers_from_killed_reader(cache_directory, tmp_path):
    image_directory = write_radiograph_cohort(tmp_path / "cohort", 400) / "images"
    command = build_cli_command("embed", image_directory, *FAST_ENCODER_FLAGS)
    with subprocess.Popen(command) as process:
        wait_for_cache_entry(cache_directory)
        psutil.Process(process.pid).children()[-1].kill()
        assert len(read_cache_entries(cache_directory)) < 400
        assert process.wait(300) == 0
    assert len(read_cache_entries(cache_directory)) == 400


def test_readers_exit_when_parent_is_killed(cache_directory, tmp_path):
    image_directory = write_radiograph_cohort(tmp_path / "cohort", 400) / "images"
    command = build_cli_command("embed", image_directory, *FAST_ENCODER_FLAGS)
    with subprocess.Popen(command) as process:
        wait_for_cache_entry(cache_directory)
        readers = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGKILL)
    _, remaining_readers = psutil.wait_procs(readers, timeout=10)
    assert readers
    assert all(reader.status() == psutil.STATUS_ZOMBIE for reader in remaining_readers)


def test_embed_caches_radiograph_under_500_kb_and_records_precision(
    radiographs, cache_directory, tmp_path
):
    heedmap.embed(next((radiographs / "images").iterdir()), out=tmp_path / "out")
    assert heedmap.cache().bytes < 500_000
    with h5py.File(next((tmp_path / "out").glob("*.h5"))) as file:
        assert file["features"].shape == (400, 1152)
        assert file.attrs["precision"] in (b"float16", b"bfloat16", b"float32")
