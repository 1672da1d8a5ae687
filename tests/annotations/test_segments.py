"""Masks with named segments: 3D Slicer's NRRD files and DICOM SEG."""

import highdicom
import numpy as np
import pandas as pd
import pydicom
import pytest
from pydicom import uid
from pydicom.sr.codedict import codes

import heedmap
from heedmap.utils.errors import HeedmapError
from tests.annotations.builders import create_mask, decode_image, decode_volume, load_annotations
from tests.io.builders import (
    PATIENT_IDENTIFIERS,
    SAGITTAL,
    create_phantom,
    find_sample_dicom,
    open_single_scan,
    stack_frames,
    write_nifti_scan,
    write_radiograph,
    write_series,
)

SHAPE = (6, 32, 40)
MASS, LIVER = np.zeros((2, *SHAPE), bool)
MASS[1, 4:9, 20:30] = MASS[4, 6:9, 22:26] = LIVER[1:3, 2:20, 10:25] = True
STUDY_ATTRIBUTES = dict.fromkeys(["PatientSex", "StudyID", "StudyDate", "StudyTime"], "")


def write_slicer_file(path, layers, segments, origin="0,0,0"):
    """Write (layers, slices, rows, columns). Each segment is a dict of its header fields."""
    voxels = np.array(layers, np.uint8).transpose(1, 2, 3, 0)
    is_layered = len(layers) > 1
    sizes = voxels.shape[::-1] if is_layered else voxels.shape[2::-1]
    lines = [
        "NRRD0004",
        "type: unsigned char",
        f"dimension: {len(sizes)}",
        "space: left-posterior-superior",
        f"sizes: {' '.join(map(str, sizes))}",
        f"space directions: {'none ' * is_layered}(1,0,0) (0,1,0) (0,0,5)",
        f"kinds: {'list ' * is_layered}domain domain domain",
        "encoding: raw",
        f"space origin: ({origin})",
    ]
    for index, fields in enumerate(segments):
        lines += [f"Segment{index}_{key}:={value}" for key, value in fields.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join([*lines, "", ""]).encode() + voxels.tobytes())
    return path


def describe_segments(*names):
    """Return the header fields of segments that each have a separate layer."""
    return [{"Name": name, "Layer": index, "LabelValue": 1} for index, name in enumerate(names)]


@pytest.fixture
def scans(tmp_path):
    return write_nifti_scan(tmp_path / "scans/a.nii.gz", create_phantom(), axes="RAS").parent


@pytest.mark.parametrize(
    ("layers", "segments"),
    [
        ([LIVER, MASS], describe_segments("Liver", "Mass")),
        ([LIVER, MASS], [{"Name": "Liver"}, {"Name": "Mass"}]),
        ([LIVER, MASS], describe_segments("Segment_1", "Mass")),
        (
            [np.where(MASS, 7, LIVER)],
            [{"Name": "Liver", "LabelValue": 1}, {"Name": "mass", "LabelValue": 7}],
        ),
        ([MASS & LIVER, MASS & ~LIVER], describe_segments("Segment_1", "Segment_2")),
        ([MASS & LIVER, MASS & ~LIVER], []),
        ([MASS], describe_segments("lesion")),
    ],
    ids=["layers", "4.10", "one default name", "shared layer", "default names", "none", "one name"],
)
def test_slicer_segments_select_finding(tmp_path, scans, layers, segments):
    path = write_slicer_file(tmp_path / "a.seg.nrrd", layers, segments)
    np.testing.assert_array_equal(decode_volume(load_annotations(scans, masks=path), SHAPE), MASS)


def test_slicer_segments_are_aligned_when_cropped(tmp_path, scans):
    layers = np.array([LIVER, MASS])[:, 1:5, 2:, 10:]
    path = write_slicer_file(
        tmp_path / "a.seg.nrrd", layers, describe_segments("liver", "mass"), origin="10,2,5"
    )
    annotations = load_annotations(scans, ("mass", "liver"), masks=path)
    np.testing.assert_array_equal(decode_volume(annotations, SHAPE), MASS)
    np.testing.assert_array_equal(decode_volume(annotations, SHAPE, finding="liver"), LIVER)


def test_unmatched_segments_need_finding_directory(tmp_path, scans):
    segments = describe_segments("core", "edema")
    path = write_slicer_file(tmp_path / "masks/mass/a.seg.nrrd", [LIVER, MASS], segments)
    with pytest.raises(HeedmapError, match='got "core", "edema"'):
        load_annotations(scans, masks=path)
    actual = decode_volume(load_annotations(scans, masks=tmp_path / "masks"), SHAPE)
    np.testing.assert_array_equal(actual, LIVER | MASS)


def test_slicer_segment_in_missing_layer_is_rejected(tmp_path, scans):
    path = write_slicer_file(tmp_path / "a.seg.nrrd", [MASS], describe_segments("liver", "mass"))
    with pytest.raises(HeedmapError, match="truncated or corrupt"):
        load_annotations(scans, masks=path)


def write_source_series(directory, **options):
    attributes = STUDY_ATTRIBUTES | {"FrameOfReferenceUID": uid.generate_uid()}
    return write_series(directory, create_phantom(), **attributes | options)


def write_segmentation(path, source_paths, masks_by_name, segmentation_type="BINARY"):
    descriptions = [
        highdicom.seg.SegmentDescription(
            segment_number, name, codes.SCT.Tissue, codes.SCT.Neoplasm, "MANUAL"
        )
        for segment_number, name in enumerate(masks_by_name, 1)
    ]
    pixels = np.stack(list(masks_by_name.values()), -1)
    path.parent.mkdir(parents=True, exist_ok=True)
    highdicom.seg.Segmentation(
        [pydicom.dcmread(source_path) for source_path in source_paths],
        0.1 + 0.8 * pixels if segmentation_type == "FRACTIONAL" else pixels,
        segmentation_type,
        descriptions,
        series_instance_uid=uid.generate_uid(),
        series_number=9,
        sop_instance_uid=uid.generate_uid(),
        instance_number=1,
        manufacturer="test",
        manufacturer_model_name="test",
        software_versions="1",
        device_serial_number="1",
    ).save_as(path)
    return path


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_dicom_segmentation_is_matched_by_uid(tmp_path, segmentation_type):
    source_paths = write_source_series(tmp_path / "scans/a")
    write_source_series(tmp_path / "scans/b")
    masks = {"Liver": LIVER & ~MASS, "Mass": MASS}
    write_segmentation(tmp_path / "masks/b", source_paths, masks, segmentation_type)
    annotations = load_annotations(tmp_path / "scans", ("mass", "liver"), masks=tmp_path / "masks")
    assert list(annotations.masks) == ["a"]
    for name, expected in masks.items():
        actual = decode_volume(annotations, SHAPE, finding=name.lower())
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"orientation": SAGITTAL},
        {"orientation": (-1, 0, 0, 0, 1, 0), "spacing": (0.5, 0.8, 3)},
        {"orientation": (0, 1, 0, 0, 0, -1), "spacing": (1, 1, 1)},
        {
            "orientation": (1, 0, 0, 0, 0.96, -0.28),
            "positions": [(0, 0, z) for z in (0, 2, 4, 11, 18, 25)],
        },
    ],
    ids=["sagittal", "flipped", "resliced", "tilted and uneven"],
)
def test_dicom_segmentation_lies_on_same_pixels_as_scan(tmp_path, options):
    attributes = STUDY_ATTRIBUTES | {"FrameOfReferenceUID": uid.generate_uid(), "Modality": "MR"}
    paths = write_series(tmp_path / "scans/a", LIVER * np.int16(900), **attributes | options)
    path = write_segmentation(tmp_path / "seg.dcm", paths, {"Segment 1": LIVER})
    expected = stack_frames(open_single_scan(tmp_path / "scans")) > 127
    annotations = load_annotations(tmp_path / "scans", masks=path)
    (case_id,) = annotations.masks
    np.testing.assert_array_equal(decode_volume(annotations, expected.shape, case_id), expected)


@pytest.mark.parametrize("axes", ["RAS", "IAL"])
def test_dicom_segmentation_annotates_converted_nifti(tmp_path, axes):
    write_nifti_scan(tmp_path / "scans/a.nii.gz", create_phantom(), axes=axes)
    source_paths = write_source_series(tmp_path / "dicom")
    path = write_segmentation(tmp_path / "a.dcm", source_paths, {"Liver": LIVER, "Mass": MASS})
    actual = decode_volume(load_annotations(tmp_path / "scans", masks=path), SHAPE)
    np.testing.assert_array_equal(actual, MASS)


def test_dicom_segmentation_of_other_series_is_resampled(tmp_path):
    frame_uid = uid.generate_uid()
    write_source_series(tmp_path / "scans/a", FrameOfReferenceUID=frame_uid, origin=(0, 0, 1))
    write_source_series(tmp_path / "scans/b")
    source_paths = write_source_series(tmp_path / "other", FrameOfReferenceUID=frame_uid)
    path = write_segmentation(tmp_path / "seg.dcm", source_paths, {"Mass": MASS})
    actual = decode_volume(load_annotations(tmp_path / "scans", masks=path), SHAPE)
    np.testing.assert_array_equal(actual, MASS)


def test_dicom_segmentation_of_thick_slices_fills_thin_slices(tmp_path):
    write_nifti_scan(tmp_path / "scans/a.nii.gz", create_phantom(26), spacing=(1, 1, 1))
    source_paths = write_source_series(tmp_path / "dicom")
    path = write_segmentation(tmp_path / "a.dcm", source_paths, {"Mass": MASS})
    actual = decode_volume(load_annotations(tmp_path / "scans", masks=path), (26, 32, 40))
    np.testing.assert_array_equal(actual, MASS.repeat(5, axis=0)[2:28])


def test_dicom_segmentation_annotates_radiograph(tmp_path):
    paths = [
        write_radiograph(
            tmp_path / f"scans/{name}.dcm", create_mask() * np.uint16(900), **STUDY_ATTRIBUTES
        )
        for name in "ab"
    ]
    path = write_segmentation(tmp_path / "seg.dcm", paths[1:], {"Mass": create_mask()[None]})
    annotations = load_annotations(tmp_path / "scans", masks=path)
    assert list(annotations.masks) == ["b"]
    np.testing.assert_array_equal(decode_image(annotations, "b"), create_mask())


def test_dicom_segmentation_from_dcmqi_matches_its_frames(tmp_path):
    dataset = pydicom.dcmread(find_sample_dicom("liver.dcm"))
    positions = [
        groups.PlanePositionSequence[0].ImagePositionPatient
        for groups in dataset.PerFrameFunctionalGroupsSequence
    ]
    spacing = dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing
    for name, frame_uid in {"a": dataset.FrameOfReferenceUID, "b": uid.generate_uid()}.items():
        write_series(
            tmp_path / name,
            create_phantom(3, 512, 512),
            positions=positions,
            spacing=(*spacing, 1),
            FrameOfReferenceUID=frame_uid,
        )
    annotations = load_annotations(tmp_path, ["liver"], masks=dataset.filename)
    actual = decode_volume(annotations, (3, 512, 512), finding="liver")
    np.testing.assert_array_equal(actual, dataset.pixel_array > 0)


def test_dicom_segmentation_errors_name_cause_without_patient_data(tmp_path):
    source_paths = write_source_series(tmp_path / "scans/a")
    write_source_series(tmp_path / "scans/b")
    other_paths = write_source_series(tmp_path / "other")
    truncated_path = write_segmentation(tmp_path / "cut.dcm", source_paths, {"Mass": MASS})
    truncated_path.write_bytes(truncated_path.read_bytes()[:-200])
    for path, message in [
        (write_segmentation(tmp_path / "a.dcm", other_paths, {"Mass": MASS}), "Frame of Reference"),
        (write_segmentation(tmp_path / "c.dcm", other_paths, {"Mass": MASS}), "--series"),
        (truncated_path, "truncated or corrupt"),
    ]:
        with pytest.raises(HeedmapError, match=message) as error:
            load_annotations(tmp_path / "scans", masks=path)
        assert not any(identifier in str(error.value) for identifier in PATIENT_IDENTIFIERS)


@pytest.mark.slow
def test_train_and_evaluate_match_dicom_segmentations_alike(tmp_path):
    for index in range(8):
        frame_uid = uid.generate_uid()
        attributes = {"FrameOfReferenceUID": frame_uid, "PatientID": str(index)} | STUDY_ATTRIBUTES
        paths = write_series(tmp_path / f"scans/s{index}", create_phantom(seed=index), **attributes)
        if index == 1:
            paths = write_source_series(tmp_path / "other", FrameOfReferenceUID=frame_uid)
        if index % 2:
            write_segmentation(tmp_path / f"masks/{uid.generate_uid()}.dcm", paths, {"Mass": MASS})
    labels = pd.DataFrame({"id": [f"s{index}" for index in range(8)], "mass": np.arange(8) % 2})
    options = {"labels": labels, "masks": tmp_path / "masks"}
    model = heedmap.train(tmp_path / "scans", layer=1, size=56, folds=2, epochs=1, **options)
    results = heedmap.Results(model.validation)
    assert "annotations of 4 cases" in " ".join(results.info.notes)
    expected = results.metrics["mean"]["dice"]
    assert heedmap.evaluate(model.validation, **options)["mean"]["dice"] == expected
