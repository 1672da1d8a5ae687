"""Contrast-preserving conversion of stored values of any bit depth to uint8."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heedmap.utils.array_types import ImageArray

MIN_RANGE_FRACTION = 1 / 4
"""The minimum fraction of a nominal range that values must span for the range to apply."""

_MIN_FLOAT_RANGE_FRACTION = 3 / 4
_MAX_BIT_DEPTH = 16
_MAX_OUTLIER_FRACTION = 5e-4
_OUTLIER_GAP_RATIO = 1.25
_BLANK_TOLERANCE = 4  # Gray levels.
_MIN_FOREGROUND_FRACTION = 0.002


class IntensityScaling(NamedTuple):
    """A callable that maps [`min_value`, `max_value`] to [0, 255].

    Attributes:
        is_bit_depth_range: Whether the range is [0, 2**bit_depth), which is scaled by bit shift.
    """

    min_value: float
    max_value: float
    is_bit_depth_range: bool = False

    @classmethod
    def from_frames(cls, frames: Iterable[NDArray], bit_depth_step: int) -> "IntensityScaling":
        """Infer the nominal range, so that 12-bit data stored in 16 bits matches an 8-bit export.

        If `frames` span too little of the nominal range, their inlier range is used instead.

        Args:
            bit_depth_step: The increment between candidate bit depths, as in `Preprocessing`.
        """
        statistics = np.array(
            [
                (*compute_inlier_range(frame), _is_integral(frame), _is_integral(frame, 255))
                for frame in frames
            ]
        )
        low, high = statistics[:, 0].min(), statistics[:, 1].max()
        is_integral = statistics[:, 2].all()
        if high <= 1 and not is_integral:
            nominal = cls(0, 1)
            is_quantized = statistics[:, 3].all()
        else:
            nominal = cls(0, 2 ** infer_bit_depth(high, bit_depth_step), is_bit_depth_range=True)
            is_quantized = is_integral
        min_fraction = (
            MIN_RANGE_FRACTION if is_quantized or bit_depth_step > 1 else _MIN_FLOAT_RANGE_FRACTION
        )
        is_in_range = low >= 0 and high <= nominal.max_value
        if is_in_range and high - low >= min_fraction * nominal.max_value:
            return nominal
        return cls(float(low), float(high))

    def __call__(self, values: NDArray) -> ImageArray:
        if not self.is_bit_depth_range:
            return rescale_to_uint8(values, self.min_value, self.max_value)
        upper_bound = min(int(self.max_value) - 1, _get_dtype_max(values.dtype))
        clipped = values.clip(0, upper_bound).astype(np.uint16)
        return (clipped >> (int(self.max_value).bit_length() - 9)).astype(np.uint8)


def rescale_to_uint8(values: NDArray, low: float, high: float) -> ImageArray:
    """Map `low` to 0 and `high` to 255 linearly, clipping values outside that range."""
    scaled = values.astype(np.float32)
    scaled -= low
    scaled *= 255 / (high - low) if high > low else 0
    return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)


def infer_bit_depth(max_value: float, step: int = 1) -> int:
    """Return the smallest depth from 8 to 16, in increments of `step`, that holds `max_value`."""
    bit_depths = range(8, _MAX_BIT_DEPTH, step)
    return next((depth for depth in bit_depths if max_value < 2**depth), _MAX_BIT_DEPTH)


def compute_inlier_range(values: NDArray) -> tuple[float, float]:
    """Return (minimum, maximum), excluding isolated outliers such as hot pixels."""
    low, high = float(values.min()), float(values.max())
    flat_values = values.ravel()
    max_outliers = max(
        int(_MAX_OUTLIER_FRACTION * flat_values.size), min(16, flat_values.size // 100)
    )
    margin = (high - low) * (1 - 1 / _OUTLIER_GAP_RATIO)
    # Fast path: a subsample usually shows that both tails are dense, which avoids the sort.
    sample = flat_values[:: max(1, max_outliers // 16)]
    lower_tail_count = np.count_nonzero(sample <= low + margin)
    upper_tail_count = np.count_nonzero(sample >= high - margin)
    if min(lower_tail_count, upper_tail_count) > 64:
        return low, high
    sorted_values = np.sort(flat_values, kind="stable" if flat_values.itemsize < 4 else None)
    lower_tail = sorted_values[: max_outliers + 1][::-1].astype(float)
    upper_tail = sorted_values[-max_outliers - 1 :].astype(float)
    if lower_tail[0] == upper_tail[0]:
        return low, high
    return (
        _find_last_inlier(lower_tail, upper_tail[0]),
        _find_last_inlier(upper_tail, lower_tail[0]),
    )


def compute_percentile_range(values: NDArray) -> tuple[float, float]:
    """Return the 0.5th and 99.5th percentiles, or (minimum, maximum) if they are equal."""
    low, high = np.percentile(values, (0.5, 99.5))
    return (float(low), float(high)) if high > low else (float(values.min()), float(values.max()))


def is_blank_image(image: ImageArray) -> bool:
    """Return whether nearly all pixels are within `_BLANK_TOLERANCE` of their channel's median."""
    stride = max(1, len(image) // 64)
    pixels = image[::stride, ::stride].reshape(-1, 1 if image.ndim == 2 else 3).astype(np.int16)
    median = np.partition(pixels, len(pixels) // 2, axis=0)[len(pixels) // 2]
    is_foreground = np.abs(pixels - median) > _BLANK_TOLERANCE
    return bool(is_foreground.mean(0).max() < _MIN_FOREGROUND_FRACTION)


def _find_last_inlier(tail: NDArray, opposite_bound: float) -> float:
    """Return the value before the first gap in `tail`, which is sorted away from the median."""
    distances = np.abs(tail - opposite_bound)
    is_before_gap = np.append(distances[1:] > _OUTLIER_GAP_RATIO * distances[:-1], True)
    return float(tail[is_before_gap.argmax()])


def _is_integral(values: NDArray, factor: int = 1) -> bool:
    """Return whether a sample of `values * factor` is integral. Floats up to 1 need a `factor`."""
    if values.dtype.kind != "f":
        return True
    sample = values.ravel()[:: values.size // 4096 + 1].astype(float) * factor
    return bool(np.abs(sample - np.rint(sample)).max() < 1e-3 and (factor > 1 or values.max() > 1))


def _get_dtype_max(dtype: np.dtype) -> int:
    return int(np.iinfo(dtype).max) if dtype.kind in "iu" else 2**_MAX_BIT_DEPTH
