import csv

import numpy as np
import pytest
import SimpleITK

from heedmap.data.specs import Preprocessing
from heedmap.dataset.synthetic import write_cohort, write_label_tables
from heedmap.io.discovery import find_cases
from heedmap.io.scans import open_scan
from heedmap.io.windows import choose_windows
from tests.io.builders import stack_frames


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    directory = tmp_path_factory.mktemp("synthetic")
    return directory, write_cohort(directory / "scans", scan_count=10, seed=3)


def test_write_cohort_writes_head_ct_of_distinct_patients(cohort):
    directory, scans = cohort
    cases, failures = find_cases([directory / "scans"])
    assert not failures and [case.id for case in cases] == [scan.id for scan in scans]
    assert len({case.sources[0].patient for case in cases}) == 10
    assert choose_windows(cases, None) == ((40, 80),)
    file_names = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(cases[0].sources[0].path))
    assert SimpleITK.ReadImage(file_names).GetSize() == (128, 128, scans[0].slice_count)


def test_write_cohort_draws_lesions_only_in_ground_truth_slices(cohort):
    directory, scans = cohort
    for case, scan in zip(find_cases([directory / "scans"])[0], scans, strict=True):
        frames = stack_frames(open_scan(case.sources[0], Preprocessing()))
        for lesion in scan.lesions:
            x, y = map(int, lesion.center)
            center_means = frames[:, y - 2 : y + 3, x - 2 : x + 3].mean((1, 2))
            has_lesion = center_means > 200 if lesion.finding == "bleed" else center_means < 30
            assert tuple(np.flatnonzero(has_lesion[:-2])) == lesion.slice_indices
            assert 2 <= len(lesion.slice_indices) <= 4


def test_write_label_tables_matches_ground_truth(cohort):
    directory, scans = cohort
    write_label_tables(scans, directory)
    label_rows, slice_rows = (
        list(csv.DictReader((directory / name).read_text().splitlines()))
        for name in ("labels.csv", "slices.csv")
    )
    for finding in ("bleed", "cyst"):
        assert sum(int(row[finding]) for row in label_rows) == 4
        actual = {(row["scan"], int(row["slice"])) for row in slice_rows if row[finding] == "1"}
        expected = {
            (scan.id, index + 1)
            for scan in scans
            for lesion in scan.lesions
            for index in lesion.slice_indices
            if lesion.finding == finding
        }
        assert actual == expected
    assert all(
        (directory / "scans" / row["scan"] / f"{row['slice']}.dcm").exists() for row in slice_rows
    )


def test_write_cohort_is_deterministic_per_seed(tmp_path):
    def write_and_read_bytes(name, seed):
        write_cohort(tmp_path / name, scan_count=1, seed=seed)
        return [file.read_bytes() for file in sorted((tmp_path / name).rglob("*.dcm"))]

    assert (
        write_and_read_bytes("a", 0) == write_and_read_bytes("b", 0) != write_and_read_bytes("c", 1)
    )
