"""A model contains no patient data, and only its owner can read the cache."""

import json
import os
import stat
import subprocess
import sys

import numpy as np
import pytest

import heedmap
from heedmap.storage.cache import open_cache
from tests.cohorts import FAST_TRAINING_OPTIONS, create_patient_bags

pytestmark = pytest.mark.slow


def read_model_json(model):
    return json.loads((model.folder / "model/model.json").read_text())


def test_covariate_level_requires_three_patients():
    bags, table = create_patient_bags(12, scans_per_patient=3)
    table["ward"] = np.repeat(["rare"] * 2 + ["east"] * 3 + ["west"] * 7, 3)
    model = heedmap.train(bags, labels=table, covariates="ward", **FAST_TRAINING_OPTIONS)
    assert read_model_json(model)["covariates"] == [{"name": "ward", "levels": ["east", "west"]}]
    with pytest.raises(heedmap.HeedmapError, match="at least 3 patients"):
        heedmap.train(bags, labels=table.assign(ward="w" + table["patient"]), covariates="ward")


def test_fold_statistics_do_not_reveal_a_patients_covariates():
    """Each fold tests one patient, whose age is the difference between exact sums."""
    bags, table = create_patient_bags(5, scans_per_patient=3)
    ages = np.array([43.7, 58.2, 61.9, 70.3, 84.6])
    table = table.assign(size=range(15), age=ages.repeat(3), weight=[91.37] * 3 + [np.nan] * 12)
    model = heedmap.train(bags, labels=table, regress="size", covariates="age,weight", epochs=1)
    fold_settings = read_model_json(model)["fold_settings"]
    sums = 4 * np.array([fold["covariates"]["centre"][0] for fold in fold_settings])
    assert np.abs(np.sort(sums.sum() / 4 - sums) - ages).mean() > 5
    assert {fold["covariates"]["centre"][2] for fold in fold_settings} == {0}


@pytest.mark.skipif(sys.platform != "linux", reason="uses POSIX modes and XDG_CACHE_HOME")
def test_cache_is_private_unless_the_user_created_it(tmp_path, monkeypatch):
    def get_cache_mode():
        return stat.S_IMODE(open_cache().stat().st_mode)

    for name in ("shared", "heedmap"):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o775)
    for name, expected in (("new/cache", 0o700), ("shared", 0o775)):
        monkeypatch.setenv("HEEDMAP_CACHE", str(tmp_path / name))
        assert get_cache_mode() == expected
    monkeypatch.delenv("HEEDMAP_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert (open_cache(), get_cache_mode()) == (tmp_path / "heedmap", 0o700)


def test_in_memory_cases_leave_no_files(tmp_path):
    script = """
import numpy as np, heedmap
generator = np.random.default_rng(0)
images = {f"c{index}": generator.integers(256, size=(32, 32), dtype="u1") for index in range(8)}
labels = {case_id: index % 2 for index, case_id in enumerate(images)}
encoder = {"layer": 1, "size": 28}
heedmap.embed(images, **encoder)
heedmap.train(images, labels=labels, epochs=1, folds=2, finetune=True, **encoder).predict(images)
"""
    (tmp_path / "temporary").mkdir()
    paths = {"HEEDMAP_CACHE": str(tmp_path / "cache"), "TMPDIR": str(tmp_path / "temporary")}
    subprocess.run([sys.executable, "-c", script], env=os.environ | paths, check=True)
    # The only cache entry is the resolved encoder specification.
    assert [path.suffix for path in tmp_path.rglob("*") if path.is_file()] == [".json"]
