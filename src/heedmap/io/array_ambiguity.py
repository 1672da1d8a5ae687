"""Rejects 2-D float arrays that may be (instances, feature_dim) features instead of images."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from heedmap.data.case import Source
from heedmap.utils.errors import HeedmapError

_SAMPLE_COUNT = 16
_MAX_ROUGHNESS = 0.7
_MIN_SMOOTH_SIDE = 16
_MIN_NOISY_SIDE = 48
_MAX_NOISY_ASPECT_RATIO = 1.5


def check_float_images(sources: Sequence[Source]) -> None:
    """Raise `HeedmapError` unless the 2-D float arrays among the image `sources` are images.

    They are judged together, so that a noisy minority is not excluded from a cohort. They are
    images if most are spatially smooth, or if all are nonnegative with one nearly square shape.
    Features fail both tests: their adjacent columns are unrelated, and their row counts vary.
    """
    images = (np.asarray(s.array.values) for s in sources if s.kind == "image" and s.array)
    arrays = [image for image in images if image.ndim == 2 and image.dtype.kind == "f"]
    if not arrays:
        return
    sample = arrays[:: -(-len(arrays) // _SAMPLE_COUNT)]
    if 2 * sum(map(_is_smooth, sample)) > len(sample):
        return
    short_side, long_side = sorted(shape := arrays[0].shape)
    if (
        _MIN_NOISY_SIDE <= short_side >= long_side / _MAX_NOISY_ASPECT_RATIO
        and all(array.shape == shape for array in arrays)
        and not any((array < 0).any() for array in sample)
    ):
        return
    raise HeedmapError(
        f"cases: expected images, got float arrays of shape {shape} whose adjacent values are "
        "unrelated, as in features. Wrap features in heedmap.Features(array). If they are images, "
        "add a channel axis: array[..., None]."
    )


def _is_smooth(array: NDArray) -> bool:
    """Return whether adjacent values differ much less than distant ones, along both axes."""
    if min(array.shape) < _MIN_SMOOTH_SIDE:
        return False
    finite_values = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    for values in (finite_values, finite_values.T):
        offset = len(values) // 3
        adjacent_difference = np.abs(values[1:] - values[:-1]).mean()
        distant_difference = np.abs(values[offset:] - values[:-offset]).mean()
        if adjacent_difference > _MAX_ROUGHNESS * distant_difference:
            return False
    return True
