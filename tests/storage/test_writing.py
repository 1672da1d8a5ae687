from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from heedmap.storage.csv_files import read_failures, write_failures
from heedmap.storage.output_directories import open_output_directory
from heedmap.utils.errors import Failure, HeedmapError
from heedmap.utils.files import build_safe_path

CASE_IDS = st.text("ab./\\:=+-@'\", é\n", min_size=1, max_size=8)


@given(CASE_IDS, CASE_IDS)
def test_build_safe_path_stays_inside_directory_without_collisions(case_id, other_id):
    path = build_safe_path(case_id, ".h5")
    assert Path("/out", path).resolve().is_relative_to("/out")
    assert (path == build_safe_path(other_id, ".h5")) == (case_id == other_id)


@given(st.lists(CASE_IDS | st.sampled_from(["007", "NA", "1e3"]), min_size=1))
def test_write_failures_escapes_formulas_and_round_trips(tmp_path_factory, case_ids):
    directory = tmp_path_factory.mktemp("failures")
    expected = [Failure(case_id, "=1+1") for case_id in case_ids]
    write_failures(directory, expected)
    assert read_failures(directory) == expected
    assert (directory / "failed.csv").read_text().count(",'=1+1") == len(case_ids)


def test_open_output_directory_never_replaces_untracked_file(tmp_path):
    (tmp_path / "index.html").write_text("user content")
    with (
        pytest.raises(HeedmapError, match="did not write"),
        open_output_directory(tmp_path, "maps", overwrite=True) as output,
    ):
        (output.staging_directory / "index.html").write_text("generated content")
    assert (tmp_path / "index.html").read_text() == "user content"


def test_open_output_directory_rejects_concurrent_run(tmp_path):
    with open_output_directory(tmp_path / "out", "maps", overwrite=False) as first_output:
        with (
            pytest.raises(HeedmapError, match="another run"),
            open_output_directory(tmp_path / "out", "maps", overwrite=True),
        ):
            pass
        (first_output.staging_directory / "file").write_text("first")
    assert (tmp_path / "out" / "file").read_text() == "first"
