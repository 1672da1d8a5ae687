"""Grouping of DICOM files into cases."""

import shutil

import numpy as np
import pydicom
import pytest
from pydicom import uid

from heedmap.io.discovery import find_cases
from heedmap.utils import limits
from heedmap.utils.errors import CaseError
from tests.io.builders import (
    CORONAL,
    PATIENT_ATTRIBUTES,
    PATIENT_IDENTIFIERS,
    create_phantom,
    find_sample_dicom,
    open_single_scan,
    read_frames,
    write_dicom,
    write_radiograph,
    write_series,
)

STUDY_ATTRIBUTES = {"StudyInstanceUID": "1.2.3"}


def find_source_files(path, **options):
    (case,), failures = find_cases([path], **options)
    assert not failures
    return list(case.sources[0].files)


def test_find_cases_detects_dicom_by_content_and_skips_non_images(tmp_path):
    expected = write_series(tmp_path / "p", create_phantom(), name_template="1.2.840.{}")
    for filename in ("DICOMDIR", "test-SR.dcm", "rtdose.dcm", "liver.dcm", "waveform_ecg.dcm"):
        shutil.copy(find_sample_dicom(filename), tmp_path / "p")
    (tmp_path / "p" / "VIEWER").write_bytes(b"MZ" * 100)
    assert find_source_files(tmp_path) == expected
    assert open_single_scan(tmp_path).geometry.slice_names == [path.name for path in expected]


def test_dicom_reader_reads_files_without_a_preamble(tmp_path):
    paths = write_series(tmp_path, create_phantom(), name_template="IM{}")
    expected = read_frames(tmp_path)
    for path in paths:
        dataset = pydicom.dcmread(path)
        dataset.preamble = None
        del dataset.file_meta
        dataset.save_as(path, implicit_vr=True)
    assert np.array_equal(read_frames(tmp_path), expected)


def test_find_cases_groups_a_flat_directory_by_study(tmp_path):
    for study in "ab":
        write_series(
            tmp_path,
            create_phantom(3),
            name_template=f"ID_{{}}{study}.dcm",
            StudyInstanceUID=f"1.{ord(study)}",
            SeriesInstanceUID=f"2.{ord(study)}",
            get_slice_attributes=lambda index, study=study: {
                "SOPInstanceUID": f"3.{ord(study)}.{index}"
            },
        )
    cases, _ = find_cases([tmp_path])
    assert [case.id for case in cases] == ["1.97", "1.98"]
    assert cases[0].sources[0].aliases == ("1.97", "2.97", "3.97.0", "3.97.1", "3.97.2")
    assert cases[0].sources[0].patient == PATIENT_ATTRIBUTES["PatientID"]


def test_find_cases_derives_ids_from_single_study_directories(tmp_path):
    study_directory = tmp_path / "p1" / "st1"
    write_series(study_directory / "se1", create_phantom(2), SeriesNumber=1, **STUDY_ATTRIBUTES)
    write_series(study_directory / "se2", create_phantom(), **STUDY_ATTRIBUTES)
    write_series(tmp_path / "p1" / "st2", create_phantom())
    write_series(tmp_path / "p2" / "DICOM", create_phantom(), name_template="part{0}/{0}.dcm")
    cases, _ = find_cases([tmp_path])
    assert [case.id for case in cases] == ["p1/st1", "p1/st2", "p2/DICOM"]
    assert [len(case.sources[0].files) for case in cases] == [6, 6, 6]
    assert "p2" in cases[2].sources[0].aliases and "p1" not in cases[0].sources[0].aliases


def test_find_cases_separates_study_copies_and_ignores_duplicate_slices(tmp_path):
    paths = write_series(tmp_path / "a", create_phantom())
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    shutil.copy(paths[2], tmp_path / "a" / "3 copy.dcm")
    cases, _ = find_cases([tmp_path])
    assert [(case.id, len(case.sources[0].files)) for case in cases] == [("a", 6), ("b", 6)]


def test_find_cases_separates_patients_with_the_same_study_uid(tmp_path):
    for patient in "ab":
        write_series(tmp_path / patient, create_phantom(2), PatientID=patient, **STUDY_ATTRIBUTES)
    assert [case.id for case in find_cases([tmp_path])[0]] == ["a", "b"]


def test_find_cases_creates_a_case_per_radiograph_and_skips_scanned_forms(tmp_path):
    pixels = np.zeros((4, 4), np.uint8)
    for filename in ("pa.dcm", "lateral"):
        write_radiograph(tmp_path / "p" / filename, pixels, **STUDY_ATTRIBUTES)
    write_dicom(tmp_path / "p" / "form.dcm", pixels, Modality="OT", **STUDY_ATTRIBUTES)
    write_dicom(tmp_path / "converted.dcm", pixels, Modality="OT")
    cases, _ = find_cases([tmp_path])
    assert [case.id for case in cases] == ["converted", "p/lateral", "p/pa"]
    assert {case.kind for case in cases} == {"image"}


@pytest.fixture
def files_by_series(tmp_path):
    def add_series(series_number, description, slice_count, **attributes):
        return write_series(
            tmp_path,
            create_phantom(slice_count),
            name_template=f"{series_number}-{{}}.dcm",
            SeriesNumber=series_number,
            SeriesDescription=description,
            **STUDY_ATTRIBUTES | attributes,
        )

    dose_screen = np.ones((32, 40), np.uint8)
    write_dicom(tmp_path / "dose.dcm", dose_screen, Modality="CT", **STUDY_ATTRIBUTES)
    localizer_type = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    return {
        1: add_series(1, "", 2, ImageType=localizer_type, orientation=CORONAL),
        2: add_series(2, "Head Bone", 8),
        3: add_series(3, "Head Soft", 6),
        4: add_series(4, "Coronal", 9, ImageType=["DERIVED", "SECONDARY"], orientation=CORONAL),
        5: add_series(5, "Tracking", 10, positions=np.zeros((10, 3))),
    }


def test_find_cases_selects_and_reports_the_primary_series(tmp_path, files_by_series, caplog):
    with caplog.at_level("INFO", "heedmap"):
        assert find_source_files(tmp_path) == files_by_series[3]
    assert "--series" in caplog.text
    assert open_single_scan(tmp_path).geometry.notes == ['Read series 3 "Head Soft": 6 slices.']


def test_series_option_selects_by_number_description_or_uid(tmp_path, files_by_series):
    series_uid = pydicom.dcmread(files_by_series[2][0]).SeriesInstanceUID
    assert find_source_files(tmp_path, series="4") == files_by_series[4]
    assert find_source_files(tmp_path, series="bone") == files_by_series[2]
    assert find_source_files(tmp_path, series=series_uid) == files_by_series[2]
    cases, (failure,) = find_cases([tmp_path], series="venous")
    assert not cases and '--series "venous"' in failure.reason and "Head Soft" in failure.reason


def test_find_cases_rejects_a_study_with_only_localizers(tmp_path):
    write_series(tmp_path / "p", create_phantom(2), ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    cases, (failure,) = find_cases([tmp_path])
    assert not cases and failure.case == "p" and "localizers" in failure.reason


@pytest.mark.parametrize(("is_numbered", "offset_mm"), [(True, 0), (True, 1.5), (False, 0)])
def test_find_cases_separates_the_phases_of_a_series(tmp_path, is_numbered, offset_mm):
    positions = [(0, 0, 5 * (index % 4) + offset_mm * (index // 4)) for index in range(8)]

    def get_slice_attributes(index):
        return {"AcquisitionNumber": index // 4 if is_numbered else None}

    paths = write_series(
        tmp_path, create_phantom(8), positions=positions, get_slice_attributes=get_slice_attributes
    )
    assert find_source_files(tmp_path) == paths[:4]
    assert find_source_files(tmp_path, series="2:2") == paths[4:]


@pytest.mark.parametrize(
    "get_slice_attributes",
    [
        lambda index: {"AcquisitionNumber": index // 2},
        lambda index: {"AcquisitionNumber": index % 2, "Modality": "MR"},
        lambda index: {"SeriesInstanceUID": uid.generate_uid()},
        lambda index: {"StudyInstanceUID": "9.9"} if index == 5 else {},
        lambda index: {"Modality": None} if index == 5 else {},
        lambda index: {"StudyInstanceUID": None, "SeriesInstanceUID": None},
    ],
    ids=["step and shoot", "interleaved", "UID per file", "corrupt UID", "no modality", "no UIDs"],
)
def test_find_cases_does_not_split_a_single_volume(tmp_path, get_slice_attributes):
    expected = write_series(tmp_path, create_phantom(), get_slice_attributes=get_slice_attributes)
    assert find_source_files(tmp_path) == expected


def test_open_dicom_excludes_and_notes_an_image_in_another_plane(tmp_path):
    overrides = {"ImageOrientationPatient": list(CORONAL)}
    write_series(
        tmp_path,
        create_phantom(),
        get_slice_attributes=lambda index: overrides if index == 0 else {},
    )
    geometry = open_single_scan(tmp_path).geometry
    assert geometry.slice_names == list("23456") and "different orientation" in geometry.notes[1]


def test_open_dicom_notes_a_missing_slice(tmp_path):
    write_series(tmp_path, create_phantom())[2].unlink()
    assert "missing" in open_single_scan(tmp_path).geometry.notes[1]


def test_open_dicom_rejects_one_slice_without_a_position(tmp_path):
    overrides = {"ImagePositionPatient": None}
    write_series(
        tmp_path,
        create_phantom(),
        get_slice_attributes=lambda index: overrides if index == 5 else {},
    )
    with pytest.raises(CaseError, match=r"6\.dcm"):
        open_single_scan(tmp_path)


@pytest.mark.parametrize("name_template", ["{}.dcm", "IM{}"])
@pytest.mark.parametrize("byte_count", [0, 100, 200, 700])
def test_find_cases_fails_only_the_study_with_a_truncated_header(
    tmp_path, name_template, byte_count
):
    path = write_series(tmp_path / "bad", create_phantom(), name_template=name_template)[-1]
    write_series(tmp_path / "good", create_phantom(), name_template=name_template)
    path.write_bytes(path.read_bytes()[:byte_count])
    (case,), (failure,) = find_cases([tmp_path])
    assert (case.id, failure.case) == ("good", "bad") and path.name in failure.reason


def test_find_cases_reports_a_corrupt_file_in_a_multi_study_directory(tmp_path):
    for study in "ab":
        write_series(tmp_path, create_phantom(), name_template=f"{study}{{}}.dcm")
    (tmp_path / "corrupt.dcm").write_text("<html>Not found</html>" * 20)
    cases, (failure,) = find_cases([tmp_path])
    assert len(cases) == 2 and failure.case == "corrupt"


def test_find_cases_enforces_the_slice_limit(tmp_path, monkeypatch):
    write_series(tmp_path, create_phantom())
    monkeypatch.setattr(limits, "MAX_SLICES", 5)
    assert "at most 5 slices" in find_cases([tmp_path])[1][0].reason


def test_dicom_reader_outputs_contain_no_patient_identifiers(tmp_path):
    write_series(tmp_path / "p", create_phantom(), SeriesDescription="Head of Mr QUIXOTE")
    (case,), _ = find_cases([tmp_path])
    failures = find_cases([tmp_path], series="other")[1]
    geometry = open_single_scan(tmp_path).geometry
    actual = repr((case.id, case.sources[0].aliases, geometry, failures)).lower()
    assert not any(identifier.lower() in actual for identifier in PATIENT_IDENTIFIERS)
