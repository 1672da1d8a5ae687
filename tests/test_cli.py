import inspect
import shutil
import subprocess
import sys

import pytest

import heedmap
from heedmap.cli import cli
from heedmap.utils.errors import import_extra
from tests.cohorts import run_cli


@pytest.mark.parametrize(
    "callback",
    [command.callback for command in cli.registered_commands],
    ids=lambda callback: callback.__name__,
)
def test_command_has_options_and_defaults_of_its_function(callback):
    actual = inspect.signature(callback).parameters
    expected = inspect.signature(getattr(heedmap, callback.__name__)).parameters
    python_only_names = {"block", "predict_options"} if callback.__name__ == "app" else set()
    assert actual.keys() == expected.keys() - python_only_names
    for name in actual.keys() - {"out"}:  # `out` is optional only in Python.
        assert str(actual[name].default) == str(expected[name].default)


def test_function_rejects_option_group_as_keyword():
    with pytest.raises(TypeError, match="source_options"):
        heedmap.embed("scans", source_options=None)


@pytest.mark.parametrize(
    ("statement", "forbidden_modules"),
    [
        ("import heedmap.cli", {"numpy", "torch"}),
        ("from heedmap import embed", {"torch", "pandas", "transformers"}),
        (
            "import heedmap; heedmap.nn.ProbSmoothABMIL; heedmap.attribute",
            {"pandas", "transformers", "h5py"},
        ),
    ],
)
def test_import_loads_no_unneeded_dependency(statement, forbidden_modules):
    script = f"{statement}; import sys; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not forbidden_modules & set(loaded_modules)


@pytest.mark.slow
def test_exit_status_distinguishes_partial_from_total_failure(
    radiographs, radiograph_model, tmp_path
):
    cases = tmp_path / "cases"
    cases.mkdir()
    (cases / "broken.png").write_bytes(b"not an image")
    arguments = ("predict", radiograph_model.folder, cases, "--out", tmp_path / "results")
    total_failure = run_cli(*arguments)
    assert (total_failure.returncode, total_failure.stderr.count("\n")) == (2, 1)
    assert total_failure.stderr.startswith("error: no case could be used. broken:")
    assert "broken" in (tmp_path / "results" / "failed.csv").read_text()
    shutil.copy(radiographs / "images" / "xray-0-000.png", cases)
    partial_failure = run_cli(*arguments)
    assert partial_failure.returncode == 1
    assert "1 case failed" in partial_failure.stdout


@pytest.mark.slow
def test_train_logs_inferred_settings(radiographs, tmp_path):
    arguments = ("train", radiographs / "images", "--labels", radiographs / "labels.csv")
    process = run_cli(*arguments, "--out", tmp_path, "--layer", 3, "--size", 112, "--epochs", 1)
    assert process.returncode == 0
    for expected in (
        "Input type: image",
        '24 patients, from column "patient"',
        "layer 3, at 112 px",
    ):
        assert expected in process.stdout


def test_import_extra_error_gives_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(heedmap.HeedmapError, match="pip install ray"):
        import_extra("ray", extra="ray")
