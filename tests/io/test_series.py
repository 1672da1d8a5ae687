"""Series completeness, consistent MR sequences across studies, and format variants."""

import numpy as np
import pandas as pd
import pydicom
import pytest
import SimpleITK
from pydicom import uid

import heedmap
from heedmap.io.discovery import find_cases
from tests.cohorts import FAST_ENCODER_OPTIONS
from tests.io.builders import (
    MR_ATTRIBUTES,
    create_phantom,
    open_single_scan,
    read_frames,
    stack_frames,
    write_dicom,
    write_nifti_scan,
    write_radiograph,
    write_series,
)

BRAIN_WINDOW = ((40, 80),)


def create_tilt_attributes(degrees):
    angle = np.radians(degrees)
    return {
        "ImageOrientationPatient": [1, 0, 0, 0, round(np.cos(angle), 6), round(np.sin(angle), 6)]
    }


@pytest.mark.parametrize(
    "get_slice_attributes",
    [
        lambda index: create_tilt_attributes(0 if index < 7 else 4),
        lambda index: create_tilt_attributes([-8, 0, 15, 28][index // 3]),
        lambda index: {"AcquisitionNumber": index % 2},
        lambda index: {"ImageType": ["ORIGINAL", "PRIMARY", "AXIAL", "AB"[index % 3 == 0]]},
    ],
)
def test_open_dicom_keeps_all_slices_in_order_despite_a_duplicate(tmp_path, get_slice_attributes):
    volume = create_phantom(12)
    write_series(tmp_path / "reference", volume)
    paths = write_series(tmp_path / "irregular", volume, get_slice_attributes=get_slice_attributes)
    (tmp_path / "irregular" / "copy.dcm").write_bytes(paths[4].read_bytes())
    actual = read_frames(tmp_path / "irregular", BRAIN_WINDOW)
    expected = read_frames(tmp_path / "reference", BRAIN_WINDOW)
    assert (actual == expected).all()


def write_study(directory, *series):
    study_uid = uid.generate_uid()
    for series_number, (description, slice_count) in enumerate(series, 1):
        volume = create_phantom(slice_count, seed=sum(directory.name.encode())).clip(0)
        attributes = {
            "StudyInstanceUID": study_uid,
            "SeriesNumber": series_number,
            "SeriesDescription": description,
        }
        write_series(directory / str(series_number), volume, **MR_ATTRIBUTES | attributes)


def test_train_and_predict_read_the_same_sequence_from_every_study(tmp_path):
    for index in range(10):
        flair = ["AX T2 FLAIR", "t2_tirm_tra_dark-fluid"][index % 2]
        write_study(tmp_path / "old" / f"s{index}", ("t1_se", 4 + index % 3 // 2 * 2), (flair, 5))
    write_study(tmp_path / "old" / "other", ("Ax T2", 5), ("t1_se +C", 5))
    cases, (failure,) = find_cases([tmp_path / "old"])
    assert {case.sources[0].sequence for case in cases} == {"FLAIR"}
    assert failure.case == "other" and 'sequence "FLAIR"' in failure.reason
    assert len(find_cases([tmp_path / "old"], series="*")[0]) == 11
    labels = pd.DataFrame({"id": [case.id for case in cases], "x": [0, 1] * 5})
    model = heedmap.train(tmp_path / "old", labels=labels, epochs=1, **FAST_ENCODER_OPTIONS)
    write_study(tmp_path / "new" / "a", ("T1", 8), ("flair", 5))
    write_study(tmp_path / "new" / "b", ("T1", 8))
    results = heedmap.predict(model.folder, tmp_path / "new")
    assert [len(prediction.where.score) for prediction in results.values()] == [5]
    assert len(results.failed) == 1


def test_find_cases_suggests_dcm2niix_for_a_mosaic(tmp_path):
    write_series(
        tmp_path / "epi",
        create_phantom(2),
        **MR_ATTRIBUTES,
        ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"],
    )
    assert "dcm2niix" in find_cases([tmp_path])[1][0].reason


def test_find_cases_separates_for_processing_images_and_captures(tmp_path):
    for_processing = {"PresentationIntentType": "FOR PROCESSING"}
    pixels = create_phantom()[0].clip(0).astype(np.uint16)
    study = {"Modality": "MG", "StudyInstanceUID": "1.2"}
    write_radiograph(tmp_path / "a" / "presentation.dcm", pixels, **study)
    write_radiograph(tmp_path / "a" / "raw.dcm", pixels, **study, **for_processing)
    write_dicom(tmp_path / "a" / "screen.dcm", pixels, **study)
    write_radiograph(tmp_path / "b" / "raw.dcm", pixels, Modality="MG", **for_processing)
    (case,), (failure,) = find_cases([tmp_path])
    assert (case.id, failure.case) == ("a/presentation", "b/raw")
    assert "FOR PROCESSING" in failure.reason
    assert find_cases([tmp_path / "b"])[0][0].sources[0].modality == "MG for processing"


def test_open_dicom_ignores_the_tomosynthesis_gantry_angle(tmp_path):
    frames = create_phantom(4).clip(0).astype(np.uint16)
    actual = []
    for name, orientation in {"cc": [0, 1, 0, 1, 0, 0], "mlo": [0, 1, 0, 0.5, 0, -0.866]}.items():
        groups = [pydicom.Dataset() for _ in frames]
        for frame_index, group in enumerate(groups):
            item = pydicom.Dataset()
            item.ImagePositionPatient = [0, 0, frame_index]
            item.ImageOrientationPatient = orientation
            group.PlanePositionSequence = [item]
            group.PlaneOrientationSequence = [item]
        path = write_dicom(
            tmp_path / f"{name}.dcm", frames, Modality="MG", PerFrameFunctionalGroupsSequence=groups
        )
        actual.append(read_frames(path))
    assert actual[0].shape == frames.shape and (actual[0] == actual[1]).all()


@pytest.mark.parametrize("frame_count", [1, 3])
def test_decode_frames_reads_deflated_and_padded_files(tmp_path, frame_count):
    pixels = create_phantom(frame_count).clip(0).astype(np.uint16).squeeze()
    path = write_radiograph(tmp_path / "a.dcm", pixels)
    expected = read_frames(path)
    dataset = pydicom.dcmread(path)
    dataset.PixelData += bytes(1000)
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dataset.save_as(path)
    assert (read_frames(path) == expected).all()


def test_decode_frames_suggests_setting_a_missing_number_of_frames(tmp_path):
    path = write_radiograph(tmp_path / "a.dcm", create_phantom(3))
    dataset = pydicom.dcmread(path)
    del dataset.NumberOfFrames
    dataset.save_as(path)
    with pytest.raises(heedmap.HeedmapError, match=r"\(0028,0008\)=3"):
        read_frames(path)


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_itk_reader_matches_the_equivalent_nifti(tmp_path, suffix):
    nifti_path = write_nifti_scan(
        tmp_path / "a.nii", create_phantom(), axes="RSA", origin=(3, 4, 5)
    )
    expected = open_single_scan(nifti_path)
    (tmp_path / "in").mkdir()
    path = tmp_path / "in" / f"a{suffix}"
    SimpleITK.WriteImage(SimpleITK.ReadImage(nifti_path), path)
    actual = open_single_scan(path.parent)
    assert (stack_frames(actual) == stack_frames(expected)).all()
    assert actual.geometry.grid.display_to_world_affine == pytest.approx(
        expected.geometry.grid.display_to_world_affine
    )
    data_file = find_cases([path])[0][0].sources[0].files[-1]
    data_file.write_bytes(data_file.read_bytes()[:-500])
    with pytest.raises(heedmap.HeedmapError, match="truncated or corrupt"):
        read_frames(path)


def test_itk_reader_reads_a_real_nrrd(data_directory):
    assert read_frames(data_directory / "formats" / "breast-mr.nrrd").shape == (21, 120, 45)
