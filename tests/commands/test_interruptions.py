"""Recovery from signals, full disks and corrupt cache entries, and concurrent runs."""

import errno
import os
import shutil
import signal
import subprocess

import cv2
import numpy as np
import pytest

import heedmap
from heedmap.training import checkpoints, trainer
from tests.cohorts import (
    FAST_ENCODER_FLAGS,
    FAST_ENCODER_OPTIONS,
    build_cli_command,
    create_radiograph,
    read_cache_entries,
    run_cli,
    wait_for_cache_entry,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("termination_signal", [signal.SIGKILL, signal.SIGINT])
def test_train_resumes_to_identical_model_after_signal(
    radiographs, radiograph_model, cache_directory, tmp_path, termination_signal
):
    images, labels = radiographs / "images", radiographs / "labels.csv"
    run_directory = tmp_path / "run"
    command = build_cli_command(
        "train", images, "--labels", labels, "--out", run_directory, *FAST_ENCODER_FLAGS
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_for_cache_entry(cache_directory)
        process.send_signal(termination_signal)
        assert "Traceback" not in process.communicate()[1]
    assert not run_directory.exists()
    model = heedmap.train(images, labels=labels, out=run_directory, **FAST_ENCODER_OPTIONS)
    assert model.get_identity()["id"] == radiograph_model.get_identity()["id"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "run"]


@pytest.mark.parametrize("finetune", [False, True])
def test_train_resumes_from_checkpoint(radiographs, tmp_path, monkeypatch, caplog, finetune):
    def train_model(name):
        options = FAST_ENCODER_OPTIONS | {"epochs": 2, "finetune": finetune}
        labels = radiographs / "labels.csv"
        return heedmap.train(radiographs / "images", labels=labels, out=tmp_path / name, **options)

    expected = train_model("uninterrupted")
    update_weights = trainer.Trainer._update_weights

    def update_or_interrupt(self, *args, **kwargs):
        if self.step == 3 and bool(list(self.loader.parameters())) == finetune:
            raise KeyboardInterrupt
        update_weights(self, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(trainer.Trainer, "_update_weights", update_or_interrupt)
        train_model("resumed")
    assert train_model("resumed").get_identity()["id"] == expected.get_identity()["id"]
    assert "Resuming from step 3" in caplog.text


def test_embed_leaves_no_partial_file_after_write_failure(radiographs, cache_directory, tmp_path):
    command = build_cli_command(
        "embed", radiographs / "images", "--out", tmp_path / "out", *FAST_ENCODER_FLAGS
    )
    size_limited_command = ["bash", "-c", 'trap "" XFSZ; ulimit -f 20; exec "$@"', "bash", *command]
    process = subprocess.run(size_limited_command, capture_output=True, text=True)
    assert (process.returncode, process.stderr.count("\n")) == (2, 2)
    assert os.strerror(errno.EFBIG) in process.stderr
    assert not list(cache_directory.rglob("*.bag"))
    result = heedmap.embed(radiographs / "images", out=tmp_path / "out", **FAST_ENCODER_OPTIONS)
    assert len(result.cases) == 48


def test_embed_checks_disk_space_before_encoding(radiographs, cache_directory, monkeypatch):
    usage = shutil.disk_usage(radiographs)._replace(free=2_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(heedmap.HeedmapError, match="the features need about"):
        heedmap.embed(radiographs / "images", **FAST_ENCODER_OPTIONS)
    assert not read_cache_entries(cache_directory)


def test_embed_recomputes_corrupt_cache_entries(radiographs, cache_directory):
    heedmap.embed(radiographs / "images", **FAST_ENCODER_OPTIONS)
    expected = read_cache_entries(cache_directory)
    altered_path, truncated_path, empty_path = list(cache_directory.rglob("*.bag"))[:3]
    content = expected[altered_path.name]
    altered_path.write_bytes(content[:9000] + b"\xff\x7f" + content[9002:])
    truncated_path.write_bytes(expected[truncated_path.name][:-1])
    empty_path.write_bytes(b"")
    heedmap.embed(radiographs / "images", **FAST_ENCODER_OPTIONS)
    assert read_cache_entries(cache_directory) == expected


def test_cache_key_depends_on_file_and_options(cache_directory, tmp_path):
    path = tmp_path / "image.bmp"
    generator = np.random.default_rng(0)
    cv2.imwrite(path, create_radiograph(generator))
    heedmap.embed(path, **FAST_ENCODER_OPTIONS)
    stat = path.stat()
    cv2.imwrite(path, create_radiograph(generator))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    for options in ({}, {"clahe": True}, {"layer": 2}, {"size": 56}):
        heedmap.embed(path, **FAST_ENCODER_OPTIONS | options)
    assert len(set(read_cache_entries(cache_directory).values())) == 5


def test_cache_supports_concurrent_runs_and_clear_keeps_user_files(radiographs, cache_directory):
    command = build_cli_command("embed", radiographs / "images", *FAST_ENCODER_FLAGS)
    processes = [subprocess.Popen(command) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(read_cache_entries(cache_directory)) == 48
    user_file = next(cache_directory.iterdir()) / "user.json"
    user_file.write_text("{}")
    assert heedmap.cache().bytes > sum(map(len, read_cache_entries(cache_directory).values()))
    assert run_cli("cache", "--clear").returncode == 0
    assert [path for path in cache_directory.rglob("*") if path.is_file()] == [user_file]
