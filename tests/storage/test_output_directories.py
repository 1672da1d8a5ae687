"""Writing an output never destroys an input, another output, or completed training."""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from itertools import permutations

import pytest

import heedmap
from heedmap.commands import evaluate as evaluate_module
from heedmap.commands import train as train_module
from heedmap.storage.output_directories import open_output_directory, recover_pending_commit
from heedmap.training.trainer import Trainer
from heedmap.utils.files import RECORD_FILENAME
from tests.cohorts import FAST_ENCODER_OPTIONS, read_directory_contents, write_bags

pytestmark = pytest.mark.slow

# Arguments: the output directory, the number of file system calls before the kill, and the content.
KILLED_WRITER_SCRIPT = """
import os, sys
from heedmap.storage.output_directories import open_output_directory
remaining_calls = int(sys.argv[2])
def wrap_with_countdown(function):
    def call_or_exit(*args, **kwargs):
        global remaining_calls
        if (remaining_calls := remaining_calls - 1) < 0:
            os._exit(9)
        return function(*args, **kwargs)
    return call_or_exit
with open_output_directory(sys.argv[1], "run", overwrite=True) as output:
    for name in ("model/model.json", "validation/common", f"validation/nested/{sys.argv[3]}"):
        (output.staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (output.staging_directory / name).write_text(sys.argv[3])
    for name in ("rename", "replace", "unlink", "rmdir"):
        setattr(os, name, wrap_with_countdown(getattr(os, name)))
"""


def raise_keyboard_interrupt(*args, **kwargs):
    raise KeyboardInterrupt


@pytest.fixture
def labels(tmp_path):
    """Write bags and outputs of four commands to `tmp_path`, and return the label table."""
    table = write_bags(tmp_path, 20)
    heedmap.train(tmp_path / "bags", labels=table, out=tmp_path / "run", epochs=1)
    heedmap.embed(tmp_path / "bags", out=tmp_path / "features")
    heedmap.inspect(tmp_path / "bags", labels=table, out=tmp_path / "inspection")
    heedmap.export(tmp_path / "run", to="qupath", out=tmp_path / "maps")
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "a.h5").symlink_to(tmp_path / "features" / "bag000.h5")
    return table


def test_overwrite_never_removes_inputs_or_other_output_kinds(labels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = read_directory_contents(tmp_path)
    for command, arguments, options in [
        (heedmap.export, ["run"], {"to": "qupath", "out": "run"}),
        (heedmap.export, ["run"], {"to": "nifti", "out": "maps"}),
        (heedmap.train, ["features"], {"labels": labels, "out": "features"}),
        (heedmap.train, ["bags"], {"labels": "inspection/manifest.csv", "out": "inspection"}),
        (heedmap.inspect, ["bags"], {"labels": "inspection/manifest.csv", "out": "inspection"}),
        (heedmap.embed, ["features"], {"out": "features"}),
        (heedmap.embed, ["links"], {"out": "features"}),
        *(
            (heedmap.predict, ["run", "bags"], {"out": out})
            for out in ("run", "run/model", "run/validation", "maps")
        ),
    ]:
        with pytest.raises(heedmap.HeedmapError, match="Choose another --out"):
            command(*arguments, **options, overwrite=True)
    assert read_directory_contents(tmp_path) == expected
    for _ in range(2):  # Case discovery skips an output directory inside the input directory.
        assert len(heedmap.predict("run", "bags", out="bags/results", overwrite=True)) == 20


def test_commit_killed_at_any_step_leaves_old_or_new_output(tmp_path):
    def run_writer(call_limit, version):
        command = [sys.executable, "-c", KILLED_WRITER_SCRIPT, tmp_path, str(call_limit), version]
        return subprocess.run(command).returncode

    versions = []
    (tmp_path / "validation").mkdir()
    (tmp_path / "validation" / "untracked").write_text("user content")
    while True:
        assert run_writer(999, "old") == 0
        exit_code = run_writer(len(versions), "new")
        recover_pending_commit(tmp_path)
        actual = {
            name: content
            for name, content in read_directory_contents(tmp_path).items()
            if ".heedmap" not in name
        }
        version = actual["model/model.json"].decode()
        versions.append(version)
        output_names = ("model/model.json", "validation/common", f"validation/nested/{version}")
        expected = dict.fromkeys(output_names, version.encode())
        assert actual == expected | {"validation/untracked": b"user content"}
        if exit_code == 0:
            break
    assert versions[0] == "old"
    assert versions[-1] == "new"
    assert versions == sorted(versions, reverse=True)


def test_load_completes_interrupted_commit(labels, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", raise_keyboard_interrupt)
        heedmap.train(
            tmp_path / "bags", labels=labels, out=tmp_path / "run", seed=7, overwrite=True
        )
    assert heedmap.load(tmp_path / "run" / "model").seed == 7
    assert len(heedmap.Results(tmp_path / "run")) == 20


def test_overwrite_does_not_modify_parent_directory(labels, tmp_path):
    """An existing output directory may be a mount point, or have a read-only parent."""
    os.utime(tmp_path, (0, 0))
    heedmap.train(tmp_path / "bags", labels=labels, out=tmp_path / "run", seed=7, overwrite=True)
    assert (tmp_path.stat().st_mtime, heedmap.load(tmp_path / "run").seed) == (0, 7)


@pytest.mark.parametrize(
    "options", [{}, {"finetune": True, "folds": 2}], ids=["frozen", "finetuned"]
)
def test_train_resumes_without_retraining_after_interrupted_validation(
    radiographs, tmp_path, monkeypatch, options
):
    def train_model():
        return heedmap.train(
            radiographs / "images",
            labels=radiographs / "labels.csv",
            epochs=1,
            **FAST_ENCODER_OPTIONS | options,
        )

    monkeypatch.setenv("HEEDMAP_CACHE", str(tmp_path))
    expected = train_model()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(train_module, "predict_out_of_fold", raise_keyboard_interrupt)
        train_model()
    monkeypatch.setattr(Trainer, "_update_weights", raise_keyboard_interrupt)
    actual = train_model()
    assert actual.get_identity()["id"] == expected.get_identity()["id"]
    assert actual.history.equals(expected.history)
    # No checkpoint remains.
    assert len(list(tmp_path.rglob("*.pt"))) == len(actual.finetuned_encoder_paths)


def test_load_ignores_sibling_validation_of_another_model(labels, tmp_path):
    other_model = heedmap.train(tmp_path / "bags", labels=labels, seed=1, epochs=1)
    shutil.copytree(other_model.folder / "model", tmp_path / "run" / "shared")
    assert not heedmap.load(tmp_path / "run" / "shared").validation.exists()
    assert heedmap.load(tmp_path / "run" / "model").validation == tmp_path / "run" / "validation"


def test_overwrite_replaces_only_same_output_kind(labels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = {
        "run": partial(heedmap.train, "bags", labels=labels, epochs=1),
        "calibrated": partial(heedmap.calibrate, "base", "bags", labels=labels),
        "predicted": partial(heedmap.predict, "base", "bags"),
        "evaluated": partial(heedmap.evaluate, "base", labels=labels),
    }
    shutil.copytree("run", "base")
    for _ in range(2):
        for name, command in commands.items():
            command(out=name, overwrite=True)
    for name, other_name in permutations(commands, 2):
        with pytest.raises(heedmap.HeedmapError, match="another kind of output"):
            commands[name](out=other_name, overwrite=True)
    for name, recorded_kind in (("calibrated", "run"), ("evaluated", "results")):
        record_path = tmp_path / name / RECORD_FILENAME
        legacy_record = json.loads(record_path.read_text()) | {"kind": recorded_kind}  # As in 0.2.
        record_path.write_text(json.dumps(legacy_record))
        commands[name](out=name, overwrite=True)


@pytest.mark.parametrize("has_digests", [True, False], ids=["current", "version 0.2"])
def test_evaluate_and_overwrite_back_up_edited_files(labels, tmp_path, has_digests):
    validation = tmp_path / "run/validation"
    if not has_digests:
        record = json.loads((validation / RECORD_FILENAME).read_text())
        (validation / RECORD_FILENAME).write_text(json.dumps(record | {"digests": {}}))
    manifest = (validation / "manifest.csv").read_bytes().replace(b"bag000.h5", b"first.h5")
    edits = {"paper/methods.md": b"Ethics approval.", "manifest.csv": manifest}
    for name, content in edits.items():
        (validation / name).write_bytes(content)
        os.utime(validation / name, (time.time() + 1,) * 2)
    for _ in range(2):
        heedmap.evaluate(tmp_path / "run", labels=labels)
    assert "We trained" in (validation / "paper/methods.md").read_text()
    (validation / "paper/methods.md").write_text("Second draft.")
    heedmap.train(tmp_path / "bags", labels=labels, out=tmp_path / "run", epochs=1, overwrite=True)
    contents = read_directory_contents(validation)
    actual = {name: content for name, content in contents.items() if "edited" in name}
    assert actual == {
        "paper/methods.edited.md": b"Ethics approval.",
        "paper/methods.edited-2.md": b"Second draft.",
        "manifest.edited.csv": manifest,
    }


@pytest.mark.parametrize("failing_step", ["write_ground_truth", "move"])
def test_evaluate_leaves_old_or_new_files_if_interrupted(
    labels, tmp_path, monkeypatch, failing_step
):
    actual_directory = tmp_path / "run"
    expected_directory = shutil.copytree(actual_directory, tmp_path / "copy/run")
    inverted_labels = labels.assign(label=1 - labels["label"])
    if failing_step == "move":
        heedmap.evaluate(expected_directory, labels=inverted_labels)
    module = shutil if failing_step == "move" else evaluate_module
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, failing_step, raise_keyboard_interrupt)
        heedmap.evaluate(actual_directory, labels=inverted_labels)
    assert heedmap.Results(actual_directory).metrics == heedmap.Results(expected_directory).metrics
    assert read_directory_contents(actual_directory) == read_directory_contents(expected_directory)


def test_lock_holds_if_output_directory_is_created_during_run(tmp_path):
    with open_output_directory(tmp_path / "out", "maps", overwrite=False) as first_output:
        (first_output.staging_directory / "file").write_text("first")
        (tmp_path / "out").mkdir()
        with (
            pytest.raises(heedmap.HeedmapError, match="another run"),
            open_output_directory(tmp_path / "out", "results", overwrite=False),
        ):
            pass
    assert (tmp_path / "out/file").read_text() == "first"


def test_commit_preserves_output_created_during_run(labels, tmp_path):
    expected = read_directory_contents(tmp_path / "maps")
    with (
        pytest.raises(heedmap.HeedmapError, match="during the run"),
        open_output_directory(tmp_path / "out", "results", overwrite=True),
    ):
        (tmp_path / "maps").rename(tmp_path / "out")
    assert read_directory_contents(tmp_path / "out") == expected


def test_evaluate_fails_while_run_directory_is_locked(labels, tmp_path):
    with (
        pytest.raises(heedmap.HeedmapError, match="another run"),
        open_output_directory(tmp_path / "run", "run", overwrite=True),
    ):
        heedmap.evaluate(tmp_path / "run", labels=labels)
