"""Plausibility checks for the boxes, masks and polygons of every format.

An annotation in the wrong unit, resolution or polarity is well-formed, but would give wrong
positions to both training and evaluation.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from heedmap.data.case import Case
from heedmap.data.geometry import Geometry
from heedmap.io.mask_values import get_border_values
from heedmap.utils.errors import HeedmapError
from heedmap.utils.text import quote_names

_MIN_AREA_PIXELS = 0.99
_MAX_MASK_FRACTION = 0.95
_MAX_MASK_BORDER_FRACTION = 0.8
_MIN_PERCENT_BOX_COUNT = 5
_MIN_PERCENT_IMAGE_SIDE = 400
_PIXEL_REMEDY = "Specify the coordinates in pixels of the input file."


def has_exact_size(case: Case, geometry: Geometry) -> bool:
    """Return False for tile features without their slide, whose size may be that of the tissue."""
    is_tile_features = case.kind == "features" and geometry.kind == "slide"
    return not is_tile_features or all(source.slide_path for source in case.sources)


def check_boxes(path: Path, boxes: Sequence[tuple[Sequence[float], Case, Geometry]]) -> None:
    """Check each box, and reject a set of boxes that appears to be in percent.

    Args:
        boxes: Each box's xmin, ymin, xmax, ymax in pixels, its case, and its source's geometry.
    """
    for corners, case, geometry in boxes:
        check_box(path, corners, case.id, _get_max_size(case, geometry))
    corners_in_large_images = {
        tuple(corners)
        for corners, _, geometry in boxes
        if geometry.kind == "image" and min(geometry.size) >= _MIN_PERCENT_IMAGE_SIDE
    }
    if len(corners_in_large_images) >= _MIN_PERCENT_BOX_COUNT:
        max_coordinate = max(map(max, corners_in_large_images))
        if max_coordinate <= 100:
            raise HeedmapError(
                f"{path}: expected boxes in pixels, got no coordinate above {max_coordinate:g} in "
                f"images of at least {_MIN_PERCENT_IMAGE_SIDE} pixels per side, which suggests "
                f"percentages. {_PIXEL_REMEDY}"
            )


def check_box(path: Path, corners: Sequence[float], name: str, size: Sequence[float]) -> None:
    """Reject a box that covers less than a pixel, or whose center is outside its image.

    Args:
        corners: xmin, ymin, xmax, ymax in pixels.
        name: The image, for the message.
        size: The image's (width, height) in pixels, or () if it is unknown.
    """
    start, end = np.reshape(corners, (2, 2))
    actual = f"[{', '.join(f'{value:g}' for value in corners)}]"
    if (end - start).clip(0).prod() < _MIN_AREA_PIXELS:
        raise HeedmapError(
            f"{path}: expected a box with an area of at least one pixel in {quote_names([name])}, "
            f"got {actual}. {_PIXEL_REMEDY} Enlarge a point or a line to a box, or remove it."
        )
    center = (start + end) / 2
    if size and not ((center >= 0) & (center <= size)).all():
        raise HeedmapError(
            f"{path}: expected a box within the {size[0]} × {size[1]} pixels of "
            f"{quote_names([name])}, got {actual}. {_PIXEL_REMEDY}"
        )


def check_mask(path: Path, name: str, masks: Sequence[NDArray[np.bool_]], frame_count: int) -> None:
    """Reject a mask that covers nearly everything, or that surrounds its background.

    Args:
        name: The case, for the message.
        masks: The (rows, columns) masks of the frames that are not empty.
        frame_count: The number of frames that the file describes, including empty ones.
    """
    area_fraction = sum(np.count_nonzero(mask) / mask.size for mask in masks) / frame_count
    border_fraction = sum(get_border_values(mask).mean() for mask in masks) / frame_count
    is_inverted = area_fraction > 0.25 and border_fraction > _MAX_MASK_BORDER_FRACTION
    if area_fraction > _MAX_MASK_FRACTION or is_inverted:
        raise HeedmapError(
            f"{path}: expected a mask that localizes a finding in {quote_names([name])}, got one "
            f"that covers {area_fraction:.0%} of the image and {border_fraction:.0%} of its "
            "border. Save it with a background of 0, or remove it if the finding fills the image."
        )


def check_polygons(
    path: Path, polygons: Sequence[shapely.Polygon], case: Case, geometry: Geometry
) -> None:
    """Reject one finding's polygons if they cover less than a pixel, or lie mostly off the slide.

    Args:
        polygons: In level-0 pixels from the slide's bounds.
    """
    area = shapely.area(polygons).sum()
    if area < _MIN_AREA_PIXELS:
        raise HeedmapError(
            f"{path}: expected polygons with an area of at least one pixel, got {area:.2g}. "
            "Specify the coordinates in level-0 pixels."
        )
    if not (size := _get_max_size(case, geometry)):
        return
    slide_box = shapely.box(*np.subtract([0, 0, *size], geometry.offset * 2))
    outside_fraction = shapely.area(shapely.difference(polygons, slide_box)).sum() / area
    if outside_fraction > 0.5:
        raise HeedmapError(
            f"{path}: expected polygons within the {size[0]} × {size[1]} pixels of "
            f"{quote_names([case.id])}, got {outside_fraction:.0%} of their area outside. Specify "
            "the coordinates in level-0 pixels of this slide."
        )


def _get_max_size(case: Case, geometry: Geometry) -> list[int]:
    """Return the (width, height) in pixels that annotations must lie within, or [] if unknown."""
    if geometry.unit != "pixels":
        return []
    return [length * (1 if has_exact_size(case, geometry) else 2) for length in geometry.size]
