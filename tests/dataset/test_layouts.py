"""Discovery and loading of public dataset layouts, with their tables unmodified."""

import numpy as np

from heedmap.annotations.tables import read_boxes, read_slice_labels
from heedmap.io.discovery import find_cases
from heedmap.options import DatasetOptions
from tests.dataset import layouts
from tests.dataset.builders import build_cohort, get_case_ids, join_messages


def load_cohort(directory, table, **options):
    cases, failures = find_cases([directory])
    cohort = build_cohort(table, cases, DatasetOptions(**options))
    assert not failures
    assert not cohort.cases_without_row
    return cohort


def get_split_sizes(cohort):
    return [(len(split.train), len(split.val), len(split.test)) for split in cohort.splits]


def assert_slice_maxima_equal_targets(cohort, slice_table):
    slice_names = {case: [file.stem for file in case.sources[0].files] for case in cohort.cases}
    slice_labels = read_slice_labels(slice_table, slice_names, cohort.task.findings)
    actual = [slice_labels[case.id].max(0) for case in cohort.cases]
    np.testing.assert_array_equal(actual, cohort.targets)


def test_load_manifest_reads_chestxray14_layout(tmp_path):
    paths = layouts.write_chestxray14(tmp_path)
    cohort = load_cohort(*paths, splits=tmp_path / "test_list.txt").drop_rare_findings(5)
    assert cohort.task.findings == ("Effusion", "Mass")
    assert cohort.targets.sum(0).tolist() == [24, 16]
    assert cohort.patient_id_origin == 'column "Patient ID"'
    assert len(set(cohort.patient_indices)) == 24
    assert get_split_sizes(cohort) == [(36, 0, 12)]
    boxes = read_boxes(tmp_path / "BBox_List_2017.csv", cohort.cases, cohort.task.findings)
    assert len(boxes) == 24


def test_load_manifest_reads_chexpert_layout(tmp_path):
    cohort = load_cohort(*layouts.write_chexpert(tmp_path)).drop_rare_findings(5)
    assert list(cohort.task.findings) == layouts.CHEXPERT_FINDINGS[1:]
    assert (len(cohort.cases), len(set(cohort.patient_indices))) == (36, 24)
    assert np.nanmean(cohort.targets) < 0.35


def test_load_manifest_reads_mimic_cxr_layout(tmp_path):
    splits = tmp_path / "mimic-cxr-2.0.0-split.csv"
    cohort = load_cohort(*layouts.write_mimic_cxr(tmp_path), splits=splits).drop_rare_findings(5)
    assert list(cohort.task.findings) == layouts.CHEXPERT_FINDINGS[1:]
    assert (cohort.id_column, cohort.patient_id_origin) == ("study_id", 'column "subject_id"')
    assert cohort.cases[0].id == "p10/p10000032/s50414267"
    assert (len(cohort.cases), sum(len(case.sources) for case in cohort.cases)) == (30, 42)
    assert get_split_sizes(cohort) == [(20, 5, 5)]
    assert np.nanmean(cohort.targets) < 0.35


def test_load_manifest_reads_rsna_hemorrhage_layout(tmp_path):
    directory, table = layouts.write_rsna_hemorrhage(tmp_path, patient_count=10)
    cohort = load_cohort(directory, table).drop_rare_findings(5)
    assert (cohort.task.findings, cohort.targets.sum(0).tolist()) == (("any", "subdural"), [5, 5])
    assert (len(cohort.cases), cohort.patient_id_origin) == (10, "DICOM PatientID")
    assert_slice_maxima_equal_targets(cohort, table)


def test_load_manifest_reads_clam_layout(tmp_path):
    paths = layouts.write_clam_dataset(tmp_path)
    cohort = load_cohort(*paths, splits=tmp_path / "splits").drop_rare_findings(5)
    assert cohort.task.findings == ("normal_tissue", "tumor_tissue")
    assert cohort.task.is_exclusive
    assert (cohort.id_column, cohort.patient_id_origin) == ("slide_id", 'column "case_id"')
    assert get_split_sizes(cohort) == [(32, 8, 8)] * 3
    assert "overlap" in join_messages(cohort)


def test_load_manifest_reads_stamp_layout(tmp_path):
    paths = layouts.write_stamp_dataset(tmp_path)
    cohort = load_cohort(*paths, patients=tmp_path / "slide_table.csv").drop_rare_findings(5)
    assert (cohort.task.findings, cohort.task.is_exclusive) == (("MSIH", "MSS"), True)
    assert (len(cohort.cases), sum(len(case.sources) for case in cohort.cases)) == (24, 32)


def test_load_manifest_reads_real_chest_radiographs(data_directory):
    directory = data_directory / "chest-xray"
    cohort = load_cohort(directory / "images", directory / "labels.csv")
    assert (len(cohort.cases), len(cohort.task.findings)) == (1408, 14)
    assert cohort.patient_id_origin == 'column "Patient ID"'
    assert 'Ignored column "View Position": metadata, not a label.' in join_messages(cohort)
    boxes_by_case = read_boxes(directory / "boxes.csv", cohort.cases, cohort.task.findings)
    box_count = sum(
        len(boxes)
        for boxes_by_finding in boxes_by_case.values()
        for boxes in boxes_by_finding.values()
    )
    assert box_count == 730


def test_load_manifest_reads_real_head_ct(data_directory):
    directory = data_directory / "head-ct"
    cohort = load_cohort(directory / "scans", directory / "labels.csv")
    assert (len(cohort.cases), len(cohort.task.findings), get_case_ids(cohort)[0]) == (62, 7, "049")
    assert_slice_maxima_equal_targets(cohort, directory / "slices.csv")
