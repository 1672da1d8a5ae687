"""Secondary Capture images, which need no patient coordinates and open in any viewer."""

import cv2
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.valuerep import format_number_as_ds

from heedmap.exports.case import (
    QUANTIZATION_STEP,
    QUANTIZATION_ZERO_POINT,
    quantize_scores,
    render_overlay,
)
from heedmap.exports.dicom.series import RESEARCH_WARNING, SCORE_WINDOW, DerivedSeries
from heedmap.exports.dicom.source_frames import (
    SourceFrame,
    build_dataset,
    copy_attributes,
    copy_lossy_compression,
)
from heedmap.io.readers.dicom.planes import Plane
from heedmap.utils.array_types import ImageArray

_MIN_WIDTH_FOR_WARNING = 200
_FONT = cv2.FONT_HERSHEY_SIMPLEX


def build_overlay_capture(
    series: DerivedSeries, index: int, frame: SourceFrame, image: ImageArray, scores: NDArray
) -> Dataset:
    """Return `image`, of shape (rows, columns, 3), with `scores` blended onto it."""
    dataset = _create_capture(series, index, frame)
    overlay = _draw_research_warning(render_overlay(image, scores, series.color_scale))
    dataset.set_pixel_data(overlay, "RGB", 8, generate_instance_uid=False)
    return dataset


def build_score_capture(series: DerivedSeries, frame: SourceFrame, scores: NDArray) -> Dataset:
    """Return a 16-bit image of (rows, columns) `scores`, whose Modality LUT restores them.

    This is the map of an image without patient coordinates. A Parametric Map requires them, and
    neither Cornerstone3D nor dcmqi loads a fractional Segmentation.
    """
    dataset = _create_capture(series, 0, frame)
    dataset.set_pixel_data(quantize_scores(scores), "MONOCHROME2", 16, generate_instance_uid=False)
    dataset.RescaleSlope = QUANTIZATION_STEP
    dataset.RescaleIntercept = -QUANTIZATION_ZERO_POINT * QUANTIZATION_STEP
    dataset.RescaleType = "US"  # Unspecified.
    dataset.DerivationDescription = series.score_meaning
    dataset.update(build_dataset(**SCORE_WINDOW))
    return dataset


def _create_capture(series: DerivedSeries, index: int, frame: SourceFrame) -> Dataset:
    dataset = series.create_instance(uid.SecondaryCaptureImageStorage, index)
    dataset.ConversionType = "WSD"  # Workstation.
    dataset.ImageType = ["DERIVED", "SECONDARY"]
    dataset.SourceImageSequence = [frame.build_frame_reference()]
    orientation = _compute_patient_orientation(frame.plane)
    dataset.PatientOrientation = orientation or frame.header.get("PatientOrientation") or ""
    if image_laterality := frame.get_image_laterality():  # The two attributes are exclusive.
        dataset.ImageLaterality = image_laterality
    else:
        dataset.Laterality = frame.get_series_laterality()
    copy_attributes(frame.header, dataset, ("BurnedInAnnotation", "RecognizableVisualFeatures"))
    copy_lossy_compression([frame], dataset)
    _copy_calibration(frame, dataset)
    return dataset


def _copy_calibration(frame: SourceFrame, dataset: Dataset) -> None:
    """Copy the pixel size, so that distances measure the same on the capture as on its source."""
    spacings = {
        keyword: spacing
        for sequence_keyword, keyword in (
            ("PixelMeasuresSequence", "PixelSpacing"),
            ("FramePixelDataPropertiesSequence", "ImagerPixelSpacing"),
            ("PixelMeasuresSequence", "NominalScannedPixelSpacing"),
        )
        if (spacing := [*map(format_number_as_ds, frame.get_spacing(sequence_keyword, keyword))])
    }
    if spacings:
        # A Pixel Spacing that equals one of the other two denotes an uncalibrated image.
        spacings.setdefault("PixelSpacing", next(iter(spacings.values())))
        dataset.update(build_dataset(**spacings))
        keywords = ["PixelSpacingCalibrationType", "PixelSpacingCalibrationDescription"]
    else:
        aspect_ratio = frame.get_spacing("PixelMeasuresSequence", "PixelAspectRatio")
        if len(set(aspect_ratio)) == 2:  # DICOM forbids the attribute for square pixels.
            dataset.PixelAspectRatio = [*map(round, aspect_ratio)]
        keywords = []
    copy_attributes(frame.header, dataset, [*keywords, "SequenceOfUltrasoundRegions"])


def _compute_patient_orientation(plane: Plane) -> list[str]:
    """Return the anatomical directions of the rows and the columns, or [] if they are unknown."""
    letters = []
    for direction in np.reshape(plane.orientation, (-1, 3)):
        axis = np.abs(direction).argmax()
        letters.append(("LPH" if direction[axis] > 0 else "RAF")[axis])
    return letters


def _draw_research_warning(image: ImageArray) -> ImageArray:
    """Burn the warning into `image` in place, because a viewer may not display any attribute."""
    height, width = image.shape[:2]
    if width >= _MIN_WIDTH_FOR_WARNING:
        font_scale = width / 1100
        margin = width // 80
        origin = (margin, height - margin)
        for color, weight in (((0, 0, 0), 3), ((255, 255, 255), 1)):
            thickness = max(weight, round(weight * font_scale * 1.5))
            cv2.putText(
                image, RESEARCH_WARNING, origin, _FONT, font_scale, color, thickness, cv2.LINE_AA
            )
    return image
