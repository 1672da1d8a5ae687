"""A failing case does not affect other cases, and errors name any corrupt output file."""

import errno
import os
import pickle
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from PIL import Image

import heedmap
from heedmap.data.specs import Preprocessing
from heedmap.io.discovery import find_cases
from heedmap.io.readers import images as image_reader
from heedmap.io.scans import open_scan
from heedmap.training.trainer import Trainer
from tests.cohorts import FAST_ENCODER_OPTIONS, build_cli_command, run_cli, save_table, write_bags
from tests.io import pyramids
from tests.io.builders import create_phantom, write_nifti_scan, write_series

pytestmark = pytest.mark.slow


def scale_features(path, factor):
    with h5py.File(path, "r+") as file:
        file["features"][...] = factor * file["features"][()]


def get_auroc(model):
    return heedmap.Results(model.validation).metrics["mean"]["auroc"]["value"]


@pytest.mark.parametrize("factor", [1e-3, 8, 30, 1e3, 1e11, 1e30])
def test_train_isolates_bag_with_outlying_scale(tmp_path, factor):
    table = write_bags(tmp_path, 40)
    scale_features(tmp_path / "bags" / "bag006.h5", factor)
    model = heedmap.train(tmp_path / "bags", labels=table)
    assert list(dict(model.failed)) == (["bag006"] if factor > 10 else [])
    assert get_auroc(model) > 0.95
    results = model.predict(tmp_path / "bags")
    assert np.isfinite(results.predictions["probability"]).all()
    assert factor < 10 or "bag006" in [*dict(results.failed), *results.info.unusual]


@pytest.mark.parametrize("modify_file", [lambda path: scale_features(path, -1), os.unlink])
def test_train_excludes_file_modified_during_training(tmp_path, monkeypatch, modify_file):
    table = write_bags(tmp_path, 30)
    run_training = Trainer.run_training
    pending_paths = [tmp_path / "bags" / "bag003.h5"]

    def modify_and_train(self, checkpoint):
        for path in pending_paths:
            modify_file(path)
        pending_paths.clear()
        return run_training(self, checkpoint)

    monkeypatch.setattr(Trainer, "run_training", modify_and_train)
    model = heedmap.train(tmp_path / "bags", labels=table)
    assert list(dict(model.failed)) == ["bag003"]
    assert len(heedmap.Results(model.validation)) == 29


def test_train_refills_cache_cleared_during_training(
    radiographs, radiograph_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("HEEDMAP_CACHE", str(tmp_path))
    run_training = Trainer.run_training

    def clear_cache_and_train(self, checkpoint):
        heedmap.cache(clear=True)
        return run_training(self, checkpoint)

    monkeypatch.setattr(Trainer, "run_training", clear_cache_and_train)
    model = heedmap.train(
        radiographs / "images", labels=radiographs / "labels.csv", **FAST_ENCODER_OPTIONS
    )
    assert model.failed == []
    assert get_auroc(model) == pytest.approx(get_auroc(radiograph_model), abs=0.02)
    figure = heedmap.Results(model.validation)["xray-0-000"].figure()
    assert any(axes.images for axes in figure.axes)


FAULTY_H5PY = """
import os, h5py
open_file = h5py.File.__init__
def open_file_or_fail(self, name, *args, **kwargs):
    if str(name).endswith("bag000.h5"):
        {fault}
    open_file(self, name, *args, **kwargs)
h5py.File.__init__ = open_file_or_fail
"""


@pytest.mark.parametrize("fault", ["while True: pass", "os.abort()"], ids=["hang", "crash"])
def test_train_excludes_file_on_which_hdf5_hangs_or_crashes(tmp_path, fault):
    """Which files trigger this depends on the HDF5 version, so the test injects the fault."""
    labels = save_table(write_bags(tmp_path, 20), tmp_path / "labels.csv")
    (tmp_path / "sitecustomize.py").write_text(FAULTY_H5PY.format(fault=fault))
    command = build_cli_command(
        "train", tmp_path / "bags", "--labels", labels, "--out", tmp_path / "run"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    assert subprocess.run(command, timeout=120, env=environment).returncode == 1
    ((case_id, reason),) = heedmap.load(tmp_path / "run").failed
    assert case_id == "bag000" and "corrupt" in reason


@pytest.mark.parametrize(
    ("error", "expected"),
    [(MemoryError, "not enough memory"), (TypeError, "internal error in heedmap")],
)
def test_predict_does_not_report_internal_error_as_corrupt_file(
    radiographs, radiograph_model, tmp_path, monkeypatch, error, expected
):
    decode_page = image_reader._decode_current_page

    def decode_or_raise(image, path):
        if path.name == "xray-0-001.png":
            raise error
        return decode_page(image, path)

    monkeypatch.setenv("HEEDMAP_CACHE", str(tmp_path))
    monkeypatch.setattr(image_reader, "_decode_current_page", decode_or_raise)
    ((_, reason),) = radiograph_model.predict(sorted((radiographs / "images").iterdir())[:3]).failed
    assert expected in reason and "corrupt" not in reason


def test_commands_accept_non_utf8_paths_and_ascii_terminal(tmp_path):
    root = tmp_path / os.fsdecode(b"\xe9tude")
    table = write_bags(root, 20).rename(columns={"label": "腫瘍"})
    shutil.copy(root / "bags" / "bag000.h5", root / "bags" / os.fsdecode(b"caf\xe9.h5"))
    (root / "bags" / os.fsdecode(b"empty\xff.h5")).write_bytes(b"")
    labels = save_table(table, root / "labels.csv")
    run_directory = root / os.fsdecode(b"r\xfcn")
    process = run_cli(
        "train", root / "bags", "--labels", labels, "--out", run_directory, PYTHONIOENCODING="ascii"
    )
    assert (process.returncode, process.stderr) == (0, "")
    results = heedmap.predict(run_directory, root / "bags", out=root / "results")
    assert "caf\\xe9" in results
    assert list(dict(results.failed)) == ["empty\\xff"]
    assert heedmap.evaluate(results, labels=labels)["cases"] == 20
    assert len(heedmap.export(results, to="qupath", out=root / "qupath").files) == 21


def test_readers_accept_non_utf8_path_and_scans_are_picklable(tmp_path):
    directory = tmp_path / "cases"
    write_series(directory / "dicom", create_phantom())
    write_nifti_scan(directory / "nifti.nii.gz", create_phantom())
    pyramids.write_pyramid(directory / "slide.tif", pyramids.create_synthetic_tissue())
    Image.fromarray(pyramids.create_synthetic_tissue(64, 64)).save(directory / "image.png")
    cases, failures = find_cases([directory.rename(tmp_path / os.fsdecode(b"\xff"))])
    scans = [open_scan(case.sources[0], Preprocessing(clahe=True)) for case in cases]
    script = (
        "import pickle, sys; scans = pickle.load(sys.stdin.buffer); "
        "pickle.dump([scan.read_frame(0) for scan in scans], sys.stdout.buffer)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(scans))
    frames = pickle.loads(output)
    assert (len(frames), failures) == (4, [])
    for scan, frame in zip(scans, frames, strict=True):
        assert np.array_equal(scan.read_frame(0), frame)


@pytest.mark.parametrize("command_name", ["embed", "predict"])
def test_command_reports_hdf5_write_failure_without_traceback(tmp_path, command_name):
    table = write_bags(tmp_path, 20)
    model = heedmap.train(tmp_path / "bags", labels=table, epochs=1)
    model_arguments = [model.folder] if command_name == "predict" else []
    command = build_cli_command(
        command_name, *model_arguments, tmp_path / "bags", "--out", tmp_path / "out"
    )
    size_limited_command = ["bash", "-c", 'trap "" XFSZ; ulimit -f 3; exec "$@"', "bash", *command]
    process = subprocess.run(size_limited_command, capture_output=True, text=True)
    assert (process.returncode, process.stderr.count("\n")) == (2, 2)
    assert os.strerror(errno.EFBIG) in process.stderr


@pytest.mark.parametrize("fraction", [0, 0.5, 0.97])
def test_error_names_truncated_output_file(radiographs, radiograph_model, tmp_path, fraction):
    run_directory = tmp_path / "run"
    radiograph_model.save(run_directory)
    heedmap.evaluate(run_directory, labels=radiographs / "labels.csv")
    (run_directory / "validation" / "failed.csv").write_text("case,reason\na,lost\n")
    for path in [
        *run_directory.glob("*/*.*"),
        run_directory / "validation/evidence/xray-0-000.h5",
        run_directory / ".heedmap-files.json",
    ]:
        if path.name == "index.html":
            continue
        content = path.read_bytes()
        path.write_bytes(content[: int(fraction * len(content))])
        with pytest.raises(heedmap.HeedmapError, match=path.name):
            heedmap.load(run_directory).predict(radiographs / "images" / "xray-0-000.png")
            heedmap.Results(run_directory)["xray-0-000"]
            heedmap.evaluate(run_directory, labels=radiographs / "labels.csv")
            radiograph_model.save(run_directory, overwrite=True)
        path.write_bytes(content)


def test_import_and_inspect_preserve_global_library_settings(radiographs, tmp_path):
    write_series(tmp_path, create_phantom())
    script = """
import os, sys, warnings, pydicom, PIL.Image, pandas, scipy.spatial, cv2, matplotlib.figure
def get_settings():
    pydicom_filters = [entry for entry in warnings.filters if "pydicom" in str(entry)]
    return PIL.Image.MAX_IMAGE_PIXELS, pydicom_filters, dict(os.environ)
expected = get_settings()
import heedmap
heedmap.inspect(sys.argv[1]), heedmap.inspect(sys.argv[2])
assert get_settings() == expected
"""
    subprocess.run([sys.executable, "-c", script, tmp_path, radiographs / "images"], check=True)
