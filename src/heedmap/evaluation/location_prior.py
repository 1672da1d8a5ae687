"""The location prior of a finding: annotations pooled on a coarse grid over the image or volume."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from heedmap.annotations.annotations import FindingAnnotations, count_frames_per_source
from heedmap.data.geometry import Geometry
from heedmap.utils.imaging import apply_gaussian_blur

PRIOR_GRID_SIZE = 20


def rasterize_annotations(
    annotations: FindingAnnotations, geometries: Sequence[Geometry]
) -> NDArray[np.float32]:
    """Return one case's annotations, summed over its sources and blurred.

    Returns:
        (slices, PRIOR_GRID_SIZE, PRIOR_GRID_SIZE), with `PRIOR_GRID_SIZE` slices for volumes and 1
        for images.
    """
    source_masks = np.split(
        annotations.compute_coverage(geometries, PRIOR_GRID_SIZE),
        np.cumsum(count_frames_per_source(geometries))[:-1],
    )
    slice_count = PRIOR_GRID_SIZE if geometries[0].slice_names else 1
    total = np.sum([resample_slices(mask, slice_count) for mask in source_masks], axis=0)
    return apply_gaussian_blur(total, (1, 1, 1))


def resample_slices(volume: NDArray, slice_count: int) -> NDArray[np.float32]:
    """Resample (slices, ...) to (slice_count, ...) over the same extent, skipping no slice."""
    distances = np.abs(_compute_centers(slice_count)[:, None] - _compute_centers(len(volume)))
    weights = (1 - distances * min(slice_count, len(volume))).clip(0)
    return np.tensordot(weights / weights.sum(1, keepdims=True), volume, 1).astype(np.float32)


def _compute_centers(slice_count: int) -> NDArray:
    return (np.arange(slice_count) + 0.5) / slice_count
