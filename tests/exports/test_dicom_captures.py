"""Every kind of DICOM source gets valid captures, which keep the attributes needed to read them."""

import numpy as np
import pydicom
import pytest
from pydicom import uid

from heedmap.exports.dicom.source_frames import build_dataset
from tests.exports.dicom_sources import create_frames, write_color_dicom, write_enhanced_dicom
from tests.exports.dicom_tools import export_impulse, list_validation_errors
from tests.io.builders import find_sample_dicom, write_dicom, write_radiograph, write_series

MULTI_FRAME_CLASSES = {
    "US": uid.UltrasoundMultiFrameImageStorage,
    "XA": uid.XRayAngiographicImageStorage,
    "NM": uid.NuclearMedicineImageStorage,
    "OPT": uid.OphthalmicTomographyImageStorage,
    "MG": uid.BreastTomosynthesisImageStorage,
    "RF": "1.2.840.113619.4.999",
}
LOSSY_ATTRIBUTES = {
    "LossyImageCompression": "01",
    "LossyImageCompressionRatio": 8,
    "LossyImageCompressionMethod": "ISO_10918_1",
}


def create_color_frames():
    return (create_frames() // 8).astype(np.uint8)[..., None].repeat(3, -1)


def read_captures(files):
    return [pydicom.dcmread(path) for name, path in files.items() if name.startswith("Mass/")]


def find_peak(captures):
    """Return the (frame, row, column) whose red channel most exceeds its blue channel."""
    pixels = np.stack([capture.pixel_array for capture in captures]).astype(int)
    redness = pixels[..., 0] - pixels[..., 2]
    return np.unravel_index(redness.argmax(), redness.shape)


def export_radiograph(directory, **attributes):
    """Return the map and the capture, after validating them."""
    path = write_radiograph(directory / "in/a.dcm", create_frames()[0], **attributes)
    files = export_impulse(path, directory)
    paths = [files["Mass.map.dcm"], files["Mass/0000.dcm"]]
    assert list_validation_errors(*paths) == []
    return [*map(pydicom.dcmread, paths)]


@pytest.mark.parametrize("modality", MULTI_FRAME_CLASSES)
def test_frames_without_patient_coordinates_get_only_captures(modality, tmp_path):
    attributes = {"Modality": modality, "SOPClassUID": MULTI_FRAME_CLASSES[modality]}
    path = write_dicom(tmp_path / "in/a.dcm", create_frames(), **attributes)
    files = export_impulse(path, tmp_path, stored_voxel=(1, 7, 29))
    assert not any(".map" in name for name in files)
    captures = read_captures(files)
    assert find_peak(captures) == (1, 7, 29)
    references = [capture.SourceImageSequence[0] for capture in captures]
    assert [reference.ReferencedFrameNumber for reference in references] == [1, 2, 3, 4]
    # dciodvfy rejects a frame number for a class that it does not know to be multi-frame.
    assert modality == "RF" or list_validation_errors(files["Mass/0000.dcm"]) == []


def test_color_cine_captures_keep_the_ultrasound_calibration(tmp_path):
    region = build_dataset(PhysicalUnitsXDirection=3, PhysicalDeltaX=0.03, PhysicalDeltaY=0.03)
    path = write_color_dicom(
        tmp_path / "in/a.dcm",
        create_color_frames(),
        Modality="US",
        SOPClassUID=MULTI_FRAME_CLASSES["US"],
        SequenceOfUltrasoundRegions=[region],
    )
    files = export_impulse(path, tmp_path, stored_voxel=(2, 7, 29))
    captures = read_captures(files)
    assert find_peak(captures) == (2, 7, 29)
    assert captures[3].SequenceOfUltrasoundRegions[0].PhysicalDeltaX == 0.03
    assert "PixelSpacing" not in captures[3]
    assert list_validation_errors(files["Mass/0000.dcm"]) == []


def test_fundus_capture_keeps_the_eye(tmp_path):
    path = write_color_dicom(
        tmp_path / "in/a.dcm",
        create_color_frames()[0, :31, :31].copy(),
        Modality="OP",
        SOPClassUID=uid.OphthalmicPhotography8BitImageStorage,
        ImageLaterality="L",
    )
    files = export_impulse(path, tmp_path, stored_voxel=(0, 7, 29))
    (capture,) = read_captures(files)
    assert (capture.ImageLaterality, find_peak([capture])) == ("L", (0, 7, 29))
    assert list_validation_errors(*files.values()) == []


def test_mr_without_positions_gets_captures_in_instance_order(tmp_path):
    attributes = {"Modality": "MR", "SOPClassUID": uid.MRImageStorage, "ImagePositionPatient": None}
    paths = write_series(tmp_path / "in", create_frames(), **attributes)
    files = export_impulse(tmp_path / "in", tmp_path, stored_voxel=(1, 7, 29))
    captures = read_captures(files)
    assert find_peak(captures) == (1, 7, 29)
    actual = [capture.SourceImageSequence[0].ReferencedSOPInstanceUID for capture in captures]
    assert actual == [pydicom.dcmread(path).SOPInstanceUID for path in paths]
    assert list_validation_errors(files["Mass/0000.dcm"]) == []


def test_multi_file_enhanced_mr_captures_reference_their_frames(tmp_path):
    upper = pydicom.dcmread(write_enhanced_dicom(tmp_path / "in/1.dcm", (9, 6))).SOPInstanceUID
    lower = pydicom.dcmread(write_enhanced_dicom(tmp_path / "in/2.dcm", (0, 3))).SOPInstanceUID
    captures = read_captures(export_impulse(tmp_path / "in", tmp_path))
    references = [capture.SourceImageSequence[0] for capture in captures]
    actual = [(item.ReferencedSOPInstanceUID, item.ReferencedFrameNumber) for item in references]
    assert actual == [(lower, 1), (lower, 2), (upper, 2), (upper, 1)]


def test_tomosynthesis_captures_keep_the_functional_groups(tmp_path):
    path = write_enhanced_dicom(
        tmp_path / "in/a.dcm",
        (0, 1, 2),
        shared_groups={"FrameAnatomySequence": [build_dataset(FrameLaterality="R")]},
        Modality="MG",
        SOPClassUID=MULTI_FRAME_CLASSES["MG"],
    )
    files = export_impulse(path, tmp_path)
    for capture in read_captures(files):
        assert (capture.ImageLaterality, capture.PixelSpacing) == ("R", [0.5, 0.8])
    assert list_validation_errors(files["Mass/0000.dcm"]) == []


@pytest.mark.parametrize(
    "attributes",
    [
        {"Laterality": "L"},
        {"ImageLaterality": "R"},
        {"ImageLaterality": "B"},
        {"PixelSpacing": [0.1, 0.2]},
        {"ImagerPixelSpacing": [0.1, 0.2]},
        {"PixelSpacing": [0.1, 0.1], "ImagerPixelSpacing": [0.12, 0.12]},
        {"PixelAspectRatio": [4, 3]},
        {"BurnedInAnnotation": "YES", "RecognizableVisualFeatures": "YES"},
        {"BurnedInAnnotation": "NO"},
        LOSSY_ATTRIBUTES,
        {"LossyImageCompression": "01"},
        {"IssuerOfPatientID": "General", "PatientOrientation": ["A", "FR"]},
    ],
    ids="+".join,
)
def test_captures_keep_the_source_attributes(attributes, tmp_path):
    for dataset in export_radiograph(tmp_path, **attributes):
        assert {keyword: dataset.get(keyword) for keyword in attributes} == attributes


def test_captures_keep_only_one_of_two_exclusive_lateralities(tmp_path):
    for dataset in export_radiograph(tmp_path, Laterality="R", ImageLaterality="R"):
        assert (dataset.get("Laterality"), dataset.ImageLaterality) == (None, "R")


def test_captures_omit_what_the_source_does_not_state(tmp_path):
    for dataset in export_radiograph(tmp_path, PixelSpacing=[0, 0], PixelAspectRatio=[1, 1]):
        assert not {"PixelSpacing", "PixelAspectRatio", "BurnedInAnnotation"} & set(dataset.dir())
        assert not dataset.Laterality


def test_captures_tolerate_invalid_enumerated_values(tmp_path):
    attributes = {"PatientSex": "U", "Laterality": "RIGHT LEFT", "ImageLaterality": ["R", "L"]}
    for dataset in export_radiograph(tmp_path, **attributes):
        assert not any(map(dataset.get, attributes))


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_captures_convert_retired_date_and_time_formats(tmp_path):
    for dataset in export_radiograph(tmp_path, StudyDate="1994.11.05", StudyTime="11:20:00.5"):
        assert (dataset.StudyDate, dataset.StudyTime) == ("19941105", "112000.5")


def test_capture_of_a_lossy_transfer_syntax_is_flagged_without_the_source_flag(tmp_path):
    dataset = pydicom.dcmread(find_sample_dicom("SC_rgb_jpeg_dcmtk.dcm"))
    del dataset.LossyImageCompression
    dataset.save_as(tmp_path / "a.dcm")
    (capture,) = read_captures(export_impulse(tmp_path / "a.dcm", tmp_path))
    assert capture.LossyImageCompression == "01"


@pytest.mark.parametrize("lossy_attributes", [LOSSY_ATTRIBUTES, {"LossyImageCompression": "01"}])
def test_parametric_map_keeps_anatomy_and_the_lossy_flag_of_any_slice(lossy_attributes, tmp_path):
    write_series(
        tmp_path / "in",
        create_frames().astype(np.int16) - 1000,
        get_slice_attributes=lambda index: lossy_attributes if index == 2 else {},
        BodyPartExamined="KNEE",
        Laterality="L",
    )
    path = export_impulse(tmp_path / "in", tmp_path)["Mass.map.dcm"]
    dataset = pydicom.dcmread(path)
    (anatomy,) = dataset.SharedFunctionalGroupsSequence[0].FrameAnatomySequence
    assert (anatomy.AnatomicRegionSequence[0].CodeMeaning, anatomy.FrameLaterality) == ("Knee", "L")
    assert dataset.LossyImageCompression == "01"
    assert list_validation_errors(path) == []
