"""Conversion of a mask's stored values, such as labels, colors or probabilities, to booleans."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from heedmap.io.decoder_errors import translate_decoder_errors
from heedmap.io.readers.images import read_image
from heedmap.utils.errors import CaseError

_LOSSY_FORMATS = ("JPEG", "MPO")
_MAX_JPEG_NOISE = 16
_MAX_ROUNDING_ERROR = 0.01
_MIN_FLOAT_LEVEL = 1e-3
_MIN_BACKGROUND_BORDER_FRACTION = 0.75
_MAX_GRADIENT_FRACTION = 0.15
_MAX_LEVEL_COUNT = 32


def decode_image_mask(path: Path) -> NDArray[np.bool_]:
    """Return the foreground (rows, columns) of a grayscale, palette, color or transparent image."""
    values = read_image(path)
    with translate_decoder_errors(path), path.open("rb") as file, Image.open(file) as image:
        is_lossy = image.format in _LOSSY_FORMATS or image.info.get("compression") == "jpeg"
        if image.mode == "P":
            indices = np.asarray(ImageOps.exif_transpose(image))
            # An optimizer reorders the palette. The colors then identify the background.
            if np.median(get_border_values(indices)) == 0:
                values = indices
        if image.has_transparency_data and not values.any():  # Black on a transparent background.
            alpha = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., 3]
            values = values if alpha.all() else alpha
    if values.ndim == 3:
        values = _compute_background_distance(path, values, _MAX_JPEG_NOISE if is_lossy else 0)
    if (
        not is_lossy
        and values.dtype.kind == "u"
        and ((values == 0) | (values == values.max())).all()
    ):
        return values > 0
    if is_lossy and 0 < values.max() <= _MAX_JPEG_NOISE / 2:
        raise CaseError(
            path,
            f"expected a JPEG mask with values near 0 and 255, got a maximum of {values.max()}, "
            "which is within the compression error. Save the original mask as PNG.",
        )
    return binarize_mask(path, values, is_lossy=is_lossy or _has_compression_noise(values))


def binarize_mask(path: Path, values: NDArray, *, is_lossy: bool = False) -> NDArray[np.bool_]:
    """Return the foreground of a 2-D or 3-D scalar mask.

    Every positive label is foreground. Interpolated, compressed and probabilistic masks are
    thresholded at half of their lowest label.

    Raises:
        CaseError: If `values` are intensities, like those of the scan itself.
    """
    _reject_intensities(path, values[..., values.shape[2] // 2] if values.ndim == 3 else values)
    if is_lossy:
        default_level = max(float(values.max()), _MAX_JPEG_NOISE)
        return values > (_find_lowest_level(values, 2 * _MAX_JPEG_NOISE) or default_level) / 2
    if values.dtype.kind != "f":
        return values > 0
    values = np.nan_to_num(values, posinf=0, neginf=0)
    max_value = float(values.max())
    nonzero_values = values[values != 0]
    rounding_errors = np.abs(nonzero_values - np.rint(nonzero_values))
    if max_value > 0.5 and rounding_errors.max() < _MAX_ROUNDING_ERROR:
        return values > 0.5
    default_level = max_value if max_value > _MAX_LEVEL_COUNT else 1.0
    min_level = max(min(max_value, default_level) / 10, _MIN_FLOAT_LEVEL)
    return values > (_find_lowest_level(values, min_level) or default_level) / 2


def get_border_values(image: NDArray) -> NDArray:
    """Return the first and last rows and columns of (rows, columns, ...), as (pixels, ...)."""
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])


def _compute_background_distance(path: Path, colors: NDArray, tolerance: int) -> NDArray:
    """Return each pixel's largest channel difference from the background color.

    The background is black if the image is gray or contains black. Otherwise it is the color that
    fills most of the image and of its border, as the lowest color of a color map does.
    """
    brightness = colors.max(2)
    if brightness.min() <= tolerance or (brightness - colors.min(2)).max() <= tolerance:
        return np.asarray(brightness)
    background = np.median(get_border_values(colors), axis=0).astype(np.int32)
    distance = np.abs(colors - background).max(2).astype(colors.dtype)
    is_background = distance <= tolerance
    border_fraction = get_border_values(is_background).mean()
    if border_fraction < _MIN_BACKGROUND_BORDER_FRACTION or is_background.mean() < 0.5:
        raise CaseError(
            path,
            "expected a color mask with a black or uniform background, got a border color on "
            f"{border_fraction:.0%} of the border and {is_background.mean():.0%} of the image. "
            "Save it as a grayscale PNG with a background of 0.",
        )
    return np.asarray(distance)


def _find_uniform_pixels(values: NDArray, tolerance: float = 0) -> NDArray[np.bool_]:
    """Return whether each element's 3 × 3 (× 3) neighborhood is constant within `tolerance`."""
    from scipy.ndimage import maximum_filter, minimum_filter

    return np.asarray(maximum_filter(values, 3) - minimum_filter(values, 3) <= tolerance)


def _find_lowest_level(values: NDArray, min_level: float) -> float | None:
    """Return the lowest value above `min_level` that fills a region, and so is a label."""
    from scipy.ndimage import find_objects

    for region in find_objects((values > min_level).astype(np.uint8)):
        cropped_values = np.pad(values[region], 1)
        is_uniform = _find_uniform_pixels(cropped_values, min_level * 1e-4)
        if len(levels := cropped_values[is_uniform & (cropped_values > min_level)]):
            return float(levels.min())
    return None


def _has_compression_noise(values: NDArray) -> bool:
    """Return whether a losslessly stored mask of 0 and 255 was converted from a JPEG."""
    if values.dtype != np.uint8 or values.max() < 255 - _MAX_JPEG_NOISE:
        return False
    is_low = (values > 0) & (values <= 2 * _MAX_JPEG_NOISE)
    if len(np.unique(values[is_low])) < 2:
        return False
    is_high = values >= 255 - 2 * _MAX_JPEG_NOISE
    intermediate_count = np.count_nonzero(values) - is_low.sum() - is_high.sum()
    return bool(
        is_low.sum() > intermediate_count
        and np.ptp(values[is_high]) > 0  # Low labels beside an exact 255 are not noise.
        and _find_uniform_pixels(values)[is_low].mean() < 0.5
    )


def _reject_intensities(path: Path, image: NDArray) -> None:
    """Reject an image with many values that vary gradually over much of its area."""
    if image.dtype.kind != "f" and image.max() < _MAX_LEVEL_COUNT:
        return
    values = np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0)
    max_value = values.max()
    is_intermediate = (values > 0.2 * max_value) & (values < 0.8 * max_value)
    if max_value < _MIN_FLOAT_LEVEL or is_intermediate.mean() <= _MAX_GRADIENT_FRACTION:
        return
    level_count = len(np.unique(np.rint(values[is_intermediate] / max_value * 255)))
    gradient_fraction = (is_intermediate & ~_find_uniform_pixels(values)).mean()
    if level_count > _MAX_LEVEL_COUNT and gradient_fraction > _MAX_GRADIENT_FRACTION:
        raise CaseError(
            path,
            f"expected a mask of labels, got continuous intensities in {gradient_fraction:.0%} of "
            "the image, as in a scan or an overlay. Save the mask alone, with a background of 0.",
        )
