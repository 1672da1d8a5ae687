"""DICOM and PNG exports align with the source's pixels, and the DICOM files pass dciodvfy."""

import json
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

import heedmap
from heedmap.tasks import TASK_TYPES_BY_NAME, MultiLabelTask, RegressionTask
from tests.cohorts import (
    FAST_ENCODER_OPTIONS,
    IMAGE_HEIGHT,
    IMAGE_WIDTH,
    create_radiograph,
    read_directory_contents,
)
from tests.exports.dicom_tools import list_validation_errors
from tests.io.builders import (
    PATIENT_ATTRIBUTES,
    PATIENT_IDENTIFIERS,
    create_phantom,
    write_radiograph,
    write_series,
)

pytestmark = pytest.mark.slow

SPOT_POSITION = (110, 35)
"""(x, y) in a radiograph."""
LESION_POSITION = (4, 22, 44)
"""(slice, row, column) in a head CT volume."""


def find_overlay_peak(image):
    """Return the centroid of the pixels whose red channel most exceeds their blue channel."""
    redness = image[..., 0].astype(int) - image[..., 2]
    return np.argwhere(redness >= redness.max() - 10).mean(0)


@pytest.fixture(scope="module")
def dicom_radiograph_results(radiograph_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("radiographs")
    generator = np.random.default_rng(7)
    latin1_attributes = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Quixote^Álvaro"}
    write_radiograph(
        directory / "positive.dcm", create_radiograph(generator, SPOT_POSITION), **latin1_attributes
    )
    write_radiograph(directory / "negative.dcm", create_radiograph(generator))
    return directory, radiograph_model.predict(directory)


def test_dicom_export_joins_the_study_and_aligns_with_the_radiograph(
    dicom_radiograph_results, tmp_path
):
    source_directory, results = dicom_radiograph_results
    files = heedmap.export(results, to="dicom", out=tmp_path).files
    assert not any(
        identifier.encode() in content
        for content in read_directory_contents(results.folder).values()
        for identifier in PATIENT_IDENTIFIERS
    )
    assert len(files) == 4
    assert results["negative"].call == ("negative",)
    source = pydicom.dcmread(source_directory / "positive.dcm")
    score_map = pydicom.dcmread(tmp_path / "positive/spot.map.dcm")
    capture = pydicom.dcmread(tmp_path / "positive/spot/0000.dcm")
    for dataset in (score_map, capture):
        assert dataset.StudyInstanceUID == source.StudyInstanceUID
        assert dataset.PatientName == "Quixote^Álvaro"
        assert dataset.ContentQualification == "RESEARCH"
        assert dataset.SeriesDescription.startswith("RESEARCH")
    assert len({dataset.SeriesInstanceUID for dataset in (source, score_map, capture)}) == 3
    values = score_map.pixel_array
    expected_peak = pytest.approx(SPOT_POSITION[::-1], abs=15)
    assert np.argwhere(values == values.max()).mean(0) == expected_peak
    assert find_overlay_peak(capture.pixel_array) == expected_peak
    assert list_validation_errors(*files) == []


def test_png_export_preserves_the_source_size_and_the_scores(dicom_radiograph_results, tmp_path):
    _, results = dicom_radiograph_results
    heedmap.export(results, to="png", out=tmp_path)
    overlay = np.array(Image.open(tmp_path / "positive/spot.overlay.png"))
    score_map = np.array(Image.open(tmp_path / "positive/spot.map.png"))
    assert overlay.shape[:2] == score_map.shape == (IMAGE_HEIGHT, IMAGE_WIDTH)
    actual_max_score = (int(score_map.max()) - 2**15) / 1024
    assert actual_max_score == pytest.approx(results["positive"].where.score.max(), abs=0.3)
    assert find_overlay_peak(overlay) == pytest.approx(SPOT_POSITION[::-1], abs=15)


def test_dicom_export_reports_non_dicom_and_replaced_sources(
    radiograph_model, radiographs, tmp_path
):
    scan_directory = tmp_path / "scans"
    for name in ("a", "b"):
        write_radiograph(
            scan_directory / f"{name}.dcm", create_radiograph(np.random.default_rng(3))
        )
    shutil.copy(next((radiographs / "images").iterdir()), scan_directory / "c.png")
    results = radiograph_model.predict(scan_directory)
    write_radiograph(
        scan_directory / "b.dcm", create_radiograph(np.random.default_rng(3)), PatientID="another"
    )
    failures = dict(heedmap.export(results, to="dicom", out=tmp_path / "out").failed)
    assert "changed since prediction" in failures["b"]
    # Without a stored digest, the DICOM UIDs detect the replacement.
    sources_path = results.folder / "sources.json"
    sources = json.loads(sources_path.read_bytes())
    sources["b"][0]["digest"] = None
    sources_path.write_text(json.dumps(sources))
    failures = dict(heedmap.export(results, to="dicom", out=tmp_path / "without-digest").failed)
    assert "UIDs differ from those of the predicted study" in failures.pop("b")
    assert "--to" in failures.pop("c")
    assert not failures


def create_head_ct(seed, lesion_position=None):
    volume = create_phantom(8, 64, 72, seed=seed)
    if lesion_position:
        slice_index, row, column = lesion_position
        volume[slice_index, row - 4 : row + 5, column - 4 : column + 5] = 2000
    return volume


@pytest.fixture(scope="module")
def ct_model():
    generator = np.random.default_rng(0)
    scans = {}
    for index in range(30):
        lesion_position = [*generator.integers([1, 20, 22], [7, 44, 50])] if index % 2 else None
        scans[f"s{index}"] = heedmap.Volume(
            create_head_ct(index, lesion_position), spacing=(5, 1, 1)
        )
    labels = pd.DataFrame({"id": list(scans), "bleed": np.arange(30) % 2})
    return heedmap.train(scans, labels=labels, window="bone", folds=3)


def find_parametric_map_peak(dataset):
    """Return the maximum score, and its position in LPS millimeters for a pixel spacing of 1."""
    pixels = dataset.pixel_array
    frame_index, row, column = np.unravel_index(pixels.argmax(), pixels.shape)
    shared_groups = dataset.SharedFunctionalGroupsSequence[0]
    frame_groups = dataset.PerFrameFunctionalGroupsSequence[frame_index]
    axes = np.reshape(shared_groups.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    mapping = shared_groups.RealWorldValueMappingSequence[0]
    score = pixels.max() * mapping.RealWorldValueSlope + mapping.RealWorldValueIntercept
    return score, frame_groups.PlanePositionSequence[0].ImagePositionPatient + (column, row) @ axes


@pytest.mark.parametrize(
    "tilt_degrees", [[18] * 8, [0] * 3 + [20] * 5], ids=["tilted", "two angles"]
)
def test_volume_exports_locate_the_lesion_in_patient_coordinates(ct_model, tmp_path, tilt_degrees):
    """The files are mirrored and ordered from the top down, unlike the display orientation."""
    column_directions = [
        (0, round(np.cos(angle), 6), round(-np.sin(angle), 6)) for angle in np.radians(tilt_degrees)
    ]
    origins = [
        (40, -30, 60 + 6 * index + 15 * bool(tilt)) for index, tilt in enumerate(tilt_degrees)
    ]
    write_series(
        tmp_path / "in" / "a",
        create_head_ct(99, LESION_POSITION)[::-1, :, ::-1],
        positions=origins[::-1],
        get_slice_attributes=lambda index: {
            "ImageOrientationPatient": [-1, 0, 0, *column_directions[7 - index]]
        },
        FrameOfReferenceUID="1.2.3",
    )
    stored_row, stored_column = LESION_POSITION[1], 71 - LESION_POSITION[2]
    offset = np.multiply(column_directions[4], stored_row) - (stored_column, 0, 0)
    expected_position = np.add(origins[4], offset)
    results = ct_model.predict(tmp_path / "in")

    files = heedmap.export(results, to="dicom", out=tmp_path / "dicom").files
    score_maps = [
        pydicom.dcmread(file)
        for file in files
        if ".map" in file.name and "resampled" not in file.name
    ]
    for dataset in score_maps:
        assert dataset.FrameOfReferenceUID == "1.2.3"
        assert dataset.PatientID == PATIENT_ATTRIBUTES["PatientID"]
    score, dicom_position = max(map(find_parametric_map_peak, score_maps), key=lambda peak: peak[0])
    assert score == pytest.approx(results["a"].where.score.max(), abs=0.3)
    assert np.linalg.norm(dicom_position - expected_position) < 7

    image = nib.load(heedmap.export(results, to="nifti", out=tmp_path / "nifti").files[0])
    peak_voxel = np.argwhere(image.get_fdata() > image.get_fdata().max() - 1e-3).mean(0)
    nifti_position = nib.affines.apply_affine(image.affine, peak_voxel) * (-1, -1, 1)
    assert np.linalg.norm(nifti_position - dicom_position) < 2.5

    captures = [pydicom.dcmread(file).pixel_array for file in files if ".map" not in file.name]
    assert find_overlay_peak(np.stack(captures))[1:] == pytest.approx(
        (stored_row, stored_column), abs=7
    )
    assert len(heedmap.export(results, to="png", out=tmp_path / "png").files) == 16
    assert list_validation_errors(*files[:3]) == []


def test_dicom_export_of_a_real_tilted_ct_is_valid_and_omits_the_name_from_warnings(
    ct_model, data_directory, tmp_path, recwarn
):
    results = ct_model.predict(data_directory / "dicom-ct")
    files = heedmap.export(results, to="dicom", out=tmp_path).files
    assert not [warning for warning in recwarn if "REMOVED" in str(warning.message)]
    assert list_validation_errors(*files[:2]) == []


def test_parametric_map_stores_the_score_meaning_of_its_task(tmp_path):
    scans = {
        f"s{index}": heedmap.Volume(create_head_ct(index), spacing=(5, 1, 1)) for index in range(12)
    }
    labels = pd.DataFrame({"id": list(scans), "age": np.arange(12.0)})
    model = heedmap.train(
        scans, labels=labels, regress="age", window="bone", folds=2, **FAST_ENCODER_OPTIONS
    )
    write_series(tmp_path / "in" / "a", create_head_ct(99))
    heedmap.export(model.predict(tmp_path / "in"), to="dicom", out=tmp_path / "out")
    (shared_groups,) = pydicom.dcmread(
        tmp_path / "out/a/age.map.dcm"
    ).SharedFunctionalGroupsSequence
    actual = shared_groups.RealWorldValueMappingSequence[0].LUTExplanation
    assert actual == RegressionTask.score_meaning != MultiLabelTask.score_meaning
    assert max(len(task.score_meaning) for task in TASK_TYPES_BY_NAME.values()) <= 64


def test_dicom_export_writes_or_reports_each_anonymized_series(ct_model, tmp_path):
    write_series(tmp_path / "in" / "no frame", create_head_ct(1, LESION_POSITION))
    write_series(tmp_path / "in" / "no series", create_head_ct(2), SeriesInstanceUID="")
    inconsistent_tags = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    for seed, tag in enumerate(inconsistent_tags, 3):
        slice_attributes = [{tag: f"1.2.{seed}.{int(index == 5)}"} for index in range(8)]
        write_series(
            tmp_path / "in" / tag,
            create_head_ct(seed),
            get_slice_attributes=slice_attributes.__getitem__,
        )
    exported = heedmap.export(ct_model.predict(tmp_path / "in"), to="dicom", out=tmp_path / "out")
    failures = dict(exported.failed)
    assert "missing UID" in failures.pop("no series")
    assert set(failures) == set(inconsistent_tags)
    assert all("would not stack" in message for message in failures.values())
    (score_map_path,) = (file for file in exported.files if ".map" in file.name)
    assert pydicom.dcmread(score_map_path).NumberOfFrames == 8
    assert list_validation_errors(score_map_path) == []
