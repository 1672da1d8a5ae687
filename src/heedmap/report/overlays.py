"""Heatmap overlays: the peak marker, the contours of its probable region, and mask contours."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from heedmap.data.prediction import Evidence, Prediction
from heedmap.io.tables.cells import is_normal_class
from heedmap.layouts.raster import build_raster
from heedmap.utils.imaging import upsample_heatmap

Contour = list[list[float]]
"""A closed polygon of (x, y) points, as fractions of the frame's width and height."""

_UPSAMPLED_MASK_SIZE = 160
_MAX_CONTOURS = 200


def should_draw_peak(prediction: Prediction, finding_index: int, source_index: int) -> bool:
    """Return whether the source has a peak to draw. Negative calls and normal classes have none."""
    peak = prediction.peaks[finding_index]
    is_negative = prediction.call[finding_index] in ("negative", "low")
    if is_negative or is_normal_class(prediction.findings[finding_index]):
        return False
    return peak.source == source_index and not np.isnan(peak.x)


def trace_region_contours(
    evidence: Evidence, source_index: int, finding_index: int, extent: Sequence[float]
) -> dict[int, list[Contour]]:
    """Return the contours of the peak's probable region, by frame index within the source.

    `extent` is the source's (width, height), in the units of `evidence.coords`.
    """
    if evidence.region is None:
        return {}
    is_in_source = evidence.part == source_index
    region = evidence.region[is_in_source][..., finding_index]
    if evidence.map is not None:
        return {index: trace_mask_contours(mask) for index, mask in enumerate(region) if mask.any()}
    raster = build_raster(evidence.coords[is_in_source], evidence.geometry[source_index].step)
    top_left, bottom_right = np.reshape(raster.box, (2, 2)) / extent
    contours = trace_mask_contours(_merge_components(raster.rasterize_codes(region) > 0))
    return {
        0: [
            (top_left + np.array(contour) * (bottom_right - top_left)).round(5).tolist()
            for contour in contours
        ]
    }


def _merge_components(region: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Dilate a fragmented region until it has at most `_MAX_CONTOURS` contours, for legibility."""
    mask = region.astype(np.uint8)
    while len(cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]) > _MAX_CONTOURS:
        cv2.dilate(mask, np.ones((3, 3), np.uint8), mask)
    return mask > 0


def trace_mask_contours(mask: NDArray[np.bool_]) -> list[Contour]:
    """Return the contours of a (rows, columns) mask. Upsampling smooths a low-resolution mask."""
    shape = np.multiply(mask.shape, max(2, _UPSAMPLED_MASK_SIZE // max(mask.shape)))
    upsampled_mask = (upsample_heatmap(mask, shape.tolist()) > 0.45).astype(np.uint8)
    contours = cv2.findContours(upsampled_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    polygons = (cv2.approxPolyDP(contour, 0.8, closed=True)[:, 0] for contour in contours)
    return [((polygon + 0.5) / shape[::-1]).round(5).tolist() for polygon in polygons]
