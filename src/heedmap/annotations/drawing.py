"""Drawing of annotations on thumbnails, to verify that they lie on their findings."""

from collections.abc import Sequence

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from heedmap.annotations.annotations import FindingAnnotations, count_frames_per_source
from heedmap.data.geometry import Geometry
from heedmap.utils.array_types import ImageArray
from heedmap.utils.imaging import to_rgb

_ANNOTATION_COLOR = (74, 222, 128)
_LINE_WIDTH = 2


def select_annotated_frame(
    annotations: FindingAnnotations, geometries: Sequence[Geometry]
) -> tuple[int, int]:
    """Return the source index, and the index within it, of a frame that shows the finding.

    It is the frame with the largest mask, or else the middle one of those that are annotated.
    """
    if annotations.polygons:
        return next(iter(annotations.polygons)) or 0, 0
    areas = annotations.compute_coverage(geometries, grid_size=1)[:, 0, 0]
    largest_indices = np.flatnonzero(areas == areas.max())
    frame_index = int(largest_indices[len(largest_indices) // 2])
    first_indices = np.cumsum([0, *count_frames_per_source(geometries)])
    source_index = int(np.searchsorted(first_indices, frame_index, side="right")) - 1
    return source_index, frame_index - int(first_indices[source_index])


def draw_annotations(
    thumbnail: ImageArray, annotations: FindingAnnotations, geometry: Geometry, frame_index: int
) -> ImageArray:
    """Return an RGB copy of `thumbnail` with the contours of a frame's annotations.

    A positive slice without a mask gets a border.

    Args:
        thumbnail: A whole image, slice or slide, at any size.
        frame_index: The frame's index within the case. For a slide, that is its source index.
    """
    image = to_rgb(thumbnail).copy()
    size = image.shape[1::-1]
    contours: list[NDArray] = []  # Each is (points, 2), in pixels of the source.
    for source_index, polygons in (annotations.polygons or {}).items():
        if (source_index or 0) == frame_index:
            rings = shapely.get_rings(polygons)
            contours += [shapely.get_coordinates(ring) + geometry.offset for ring in rings]
    if annotations.boxes is not None and not annotations.polygons:
        boxes = annotations.boxes[annotations.boxes[:, 4] == frame_index]
        contours += [shapely.get_coordinates(shapely.box(*box[:4])) for box in boxes]
    if annotations.masks:
        mask = annotations.decode_mask(frame_index).astype(np.uint8)
        scale = np.divide(geometry.size, mask.shape[::-1])
        mask_contours = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
        contours += [(contour[:, 0] + 0.5) * scale for contour in mask_contours]
    elif annotations.slices is not None and annotations.slices[frame_index] == 1:
        cv2.rectangle(image, (0, 0), (size[0] - 1, size[1] - 1), _ANNOTATION_COLOR, 3 * _LINE_WIDTH)
    polylines = [(contour / geometry.size * size).astype(np.int32) for contour in contours]
    cv2.polylines(image, polylines, True, _ANNOTATION_COLOR, _LINE_WIDTH)
    return image
