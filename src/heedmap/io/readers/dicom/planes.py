"""Parsing of a DICOM header into one record per frame."""

import re
import sys
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset, uid

from heedmap.data.specs import SERIES_RULES
from heedmap.io.decoder_errors import CorruptFileError, check_image_size, translate_decoder_errors
from heedmap.io.modalities import CROSS_SECTIONAL_MODALITIES, normalize_modality
from heedmap.io.readers.dicom.b_values import read_b_value
from heedmap.io.readers.dicom.sequence_rules_v1 import infer_mr_sequence_v1
from heedmap.io.readers.dicom.sequences import infer_mr_sequence
from heedmap.io.readers.dicom.suv import is_uncorrected_pet
from heedmap.io.readers.dicom.tags import (
    get_frame_header,
    get_tag_text,
    is_color,
    parse_tag_numbers,
    read_dataset,
)
from heedmap.utils.errors import CaseError

_NON_IMAGE_MODALITIES = {"SR", "PR", "KO", "SEG", "REG", "DOC", "RTDOSE", "RTSTRUCT", "RTPLAN"}
_IDENTIFYING_KEYWORDS = ("PatientName", "PatientID", "PatientBirthDate", "AccessionNumber")
_SCANNER_KEYWORDS = ("Manufacturer", "ManufacturerModelName")
_SINGLE_FRAME_PHASE_KEYWORDS = (
    "AcquisitionNumber",
    "TemporalPositionIdentifier",
    "EchoNumbers",
    "DiffusionBValue",
)
_MULTI_FRAME_PHASE_KEYWORDS = (
    "StackID",
    "TemporalPositionIndex",
    "EffectiveEchoTime",
    "DiffusionBValue",
)


@dataclass(frozen=True, slots=True)
class Plane:
    """The attributes of one frame of a DICOM instance.

    Attributes:
        frame_index: The zero-based index among the file's `frame_count` frames.
        site: Institution Name.
        scanner: Manufacturer and Manufacturer's Model Name, concatenated.
        view_position: A radiograph's View Position, such as "CC".
        series_description: Series Description, or "" if it contains patient identifiers.
        is_auxiliary: Whether it is a localizer, a color image or a capture without a position.
        is_screen_capture: Whether it is a Secondary Capture, or a screen, dose or protocol image.
        is_for_processing: Whether Presentation Intent Type is FOR PROCESSING.
        sequence: The MR weighting, or "" if it is unknown.
        b_value: The nominal diffusion b-value in s/mm², if it is recorded.
        is_uncorrected: Whether it is PET without attenuation correction.
        size: (columns, rows).
        orientation: Image Orientation (Patient): the row and column direction cosines, or ().
        position: Image Position (Patient): the first pixel's center in LPS millimeters, or ().
        spacing: (column spacing, row spacing, Slice Thickness) in millimeters.
        rescale_parameters: (Rescale Slope, Rescale Intercept).
        phase_key: The attribute values that distinguish repeated acquisitions of the same anatomy.
    """

    path: Path
    frame_index: int
    frame_count: int
    study_uid: str
    series_uid: str
    instance_uid: str
    patient_id: str
    site: str
    scanner: str
    frame_of_reference_uid: str
    view_position: str
    modality: str | None
    series_number: str
    series_description: str
    image_type: str
    is_auxiliary: bool
    is_screen_capture: bool
    is_for_processing: bool
    sequence: str
    b_value: int | None
    is_uncorrected: bool
    instance_number: float
    size: tuple[int, int]
    orientation: tuple[float, ...]
    position: tuple[float, ...]
    spacing: tuple[float, ...]
    rescale_parameters: tuple[float, float]
    phase_key: str


class CorruptHeaderError(CaseError):
    """An invalid header. `series_uid` is its Series Instance UID, or "" if that is unreadable."""

    series_uid = ""


def read_planes(path: Path, series_rules: int = SERIES_RULES) -> list[Plane]:
    """Return one plane per frame, or [] for a structured report, DICOMDIR or segmentation.

    With `series_rules` 1, `b_value` and `is_uncorrected` are unset, and so affect no selection.
    """
    series_uid = ""
    try:
        with translate_decoder_errors(path, should_redact=True):
            dataset = read_dataset(path)
            series_uid = get_tag_text(dataset, "SeriesInstanceUID")
            return _parse_planes(path, dataset, series_rules) if _is_image(dataset) else []
    except CaseError as error:
        header_error = CorruptHeaderError(error.path, error.reason)
        header_error.series_uid = series_uid
        raise header_error from None


def _is_image(dataset: Dataset) -> bool:
    """Include images that are truncated before Rows, so that they fail and are not skipped."""
    if get_tag_text(dataset, "Modality") in _NON_IMAGE_MODALITIES:
        return False
    if "Rows" in dataset and "BitsAllocated" in dataset:
        return True
    if "Storage" in (class_names := _get_sop_class_names(dataset)):
        return "Image" in class_names
    is_private_class = re.fullmatch("[0-9. ]+", class_names) and "SeriesInstanceUID" in dataset
    return not is_private_class


def _get_sop_class_names(dataset: Dataset) -> str:
    """Join the Media Storage SOP Class and SOP Class names. An unknown class's name is its UID."""
    class_uids = (
        get_tag_text(dataset.file_meta, "MediaStorageSOPClassUID"),
        get_tag_text(dataset, "SOPClassUID"),
    )
    return " ".join(uid.UID(class_uid, pydicom.config.IGNORE).name for class_uid in class_uids)


def _parse_modality(dataset: Dataset) -> str | None:
    if modality := normalize_modality(_get_printable_text(dataset, "Modality")):
        return modality
    class_names = _get_sop_class_names(dataset)
    return next((code for code in ("CT", "MR") if f"{code} Image" in class_names), None)


def _parse_planes(path: Path, dataset: Dataset, series_rules: int) -> list[Plane]:
    frame_count = int(_parse_first_value(dataset, "NumberOfFrames", 1)) or 1
    size = (dataset.Columns, dataset.Rows)
    if not all(isinstance(length, int) for length in size):
        raise CorruptFileError("invalid Rows or Columns")
    modality = _parse_modality(dataset)
    if modality == "SM":  # Slide Microscopy frames are tiles, which OpenSlide reads.
        frame_count = 1
    check_image_size(path, width=size[0], height=size[1], slice_count=frame_count)
    image_type = _get_printable_text(dataset, "ImageType")
    is_capture = get_tag_text(dataset, "SOPClassUID").startswith(uid.SecondaryCaptureImageStorage)
    is_capture |= bool(re.search("SCREEN|DOSE|PROT", image_type))
    is_localizer_or_color = "LOCALIZER" in image_type or is_color(dataset)
    presentation_intent = (
        get_tag_text(dataset, "PresentationIntentType") or _get_sop_class_names(dataset).upper()
    )
    description = _get_redacted_description(dataset)
    sequence = ""
    b_value: int | None = None
    if modality == "MR" and series_rules == 1:  # These rules classify the file, not each frame.
        sequence = infer_mr_sequence_v1(dataset, description)
    is_uncorrected = modality == "PT" and series_rules > 1 and is_uncorrected_pet(dataset)
    scanner = "".join(get_tag_text(dataset, keyword) for keyword in _SCANNER_KEYWORDS)
    phase_keywords = (
        _SINGLE_FRAME_PHASE_KEYWORDS if frame_count == 1 else _MULTI_FRAME_PHASE_KEYWORDS
    )
    planes = []
    for frame_index in range(frame_count):
        header = dataset if modality == "SM" else get_frame_header(dataset, frame_index)
        if modality in (*CROSS_SECTIONAL_MODALITIES, None):
            orientation, position = _parse_image_plane(header, path)
        else:  # Other modalities record the detector's position, which rotates with the gantry.
            orientation = position = ()
        if frame_count > 1 and header is dataset:  # One shared position cannot locate the frames.
            orientation = position = ()
        row_spacing, column_spacing = (*parse_tag_numbers(header, "PixelSpacing"), 1.0, 1.0)[:2]
        spacing = (column_spacing, row_spacing, _parse_first_value(header, "SliceThickness", 1))
        phase_values = (get_tag_text(header, keyword) for keyword in phase_keywords)
        if modality == "MR" and series_rules > 1:
            b_value = read_b_value(header)
            sequence = infer_mr_sequence(header, description, b_value)
        planes.append(
            Plane(
                path=path,
                frame_index=frame_index,
                frame_count=frame_count,
                study_uid=_get_printable_text(dataset, "StudyInstanceUID"),
                series_uid=_get_printable_text(dataset, "SeriesInstanceUID"),
                instance_uid=_get_printable_text(dataset, "SOPInstanceUID"),
                patient_id=sys.intern(get_tag_text(dataset, "PatientID")),
                site=sys.intern(get_tag_text(dataset, "InstitutionName")),
                scanner=sys.intern(scanner),
                frame_of_reference_uid=_get_printable_text(dataset, "FrameOfReferenceUID"),
                view_position=_get_printable_text(dataset, "ViewPosition"),
                modality=modality,
                series_number=_get_printable_text(dataset, "SeriesNumber"),
                series_description=description,
                image_type=image_type,
                is_auxiliary=is_localizer_or_color or (is_capture and not position),
                is_screen_capture=is_capture,
                is_for_processing="FOR PROCESSING" in presentation_intent,
                sequence=sequence,
                b_value=b_value,
                is_uncorrected=is_uncorrected,
                instance_number=_parse_first_value(dataset, "InstanceNumber", 0),
                size=size,
                orientation=orientation,
                position=position,
                spacing=tuple(abs(distance) or 1.0 for distance in spacing),
                rescale_parameters=(
                    _parse_first_value(header, "RescaleSlope", 1),
                    _parse_first_value(header, "RescaleIntercept", 0),
                ),
                phase_key=sys.intern("|".join((*phase_values, image_type))),
            )
        )
    return planes


def _parse_first_value(dataset: Dataset, keyword: str, default: float) -> float:
    return (*parse_tag_numbers(dataset, keyword), default)[0]


def _get_printable_text(dataset: Dataset, keyword: str) -> str:
    """Return a value that is safe to display. A corrupt Value Length includes later elements."""
    value = get_tag_text(dataset, keyword)
    if not value.isprintable():
        raise CorruptFileError(keyword)
    return sys.intern(value)


def _get_redacted_description(dataset: Dataset) -> str:
    """Return the Series Description, or "" if it is corrupt or contains a patient identifier."""
    description = get_tag_text(dataset, "SeriesDescription").lower()
    if not description:
        return ""
    identifiers = " ".join(get_tag_text(dataset, keyword) for keyword in _IDENTIFYING_KEYWORDS)
    tokens = re.findall(r"[^\s^=,]{3,}", identifiers.lower())
    if "\0" in description or any(token in description for token in tokens):
        return ""
    return sys.intern(str(dataset.SeriesDescription))


def _parse_image_plane(header: Dataset, path: Path) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return (orientation, position), both empty if either is absent."""
    orientation = _orthonormalize_cosines(parse_tag_numbers(header, "ImageOrientationPatient"))
    position = parse_tag_numbers(header, "ImagePositionPatient")
    if orientation is None or len(position) not in (0, 3):
        raise CaseError(
            path, "invalid ImagePositionPatient or ImageOrientationPatient. Export the file again."
        )
    return (orientation, position) if orientation and position else ((), ())


@lru_cache(maxsize=256)
def _orthonormalize_cosines(cosines: tuple[float, ...]) -> tuple[float, ...] | None:
    """Correct rounding errors. Return () if unset, or None unless they are nearly orthonormal."""
    if not any(cosines):
        return ()
    if len(cosines) != 6:
        return None
    u, singular_values, vh = np.linalg.svd(np.reshape(cosines, (2, 3)), full_matrices=False)
    return tuple((u @ vh).ravel().tolist()) if np.abs(singular_values - 1).max() < 0.02 else None
