"""Operations on 8-bit images, shared by readers, encoders and reports."""

import math
import tempfile
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import DTypeLike, NDArray

from heedmap.utils.array_types import ImageArray


def resize_image(image: ImageArray, width: int, height: int) -> ImageArray:
    """Resize `image` bicubically, or when downsampling by area averaging, to avoid aliasing."""
    is_downsampling = width * height < image.shape[0] * image.shape[1]
    interpolation = cv2.INTER_AREA if is_downsampling else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(image, (width, height), interpolation=interpolation))


def average_images(images: Sequence[ImageArray]) -> ImageArray:
    """Return the pixelwise mean of equally sized images, which simulates a thicker slice."""
    if len(images) == 1:
        return images[0]
    if any(image.ndim == 3 for image in images):
        images = [to_rgb(image) for image in images]
    return np.rint(np.mean(images, axis=0, dtype=np.float32)).astype(np.uint8)


def upsample_heatmap(heatmap: NDArray, shape: Sequence[int]) -> NDArray[np.float32]:
    """Resize a (rows, columns) `heatmap` to `shape`, bilinearly between its cell centers."""
    return np.asarray(cv2.resize(np.ascontiguousarray(heatmap, np.float32), (shape[1], shape[0])))


def apply_gaussian_blur(values: NDArray, sigmas: Sequence[float]) -> NDArray:
    """Blur the leading axes of a small array, replicating its edge values.

    Args:
        values: An array with at least `len(sigmas)` axes.
        sigmas: The standard deviation along each leading axis, in elements.
    """
    for axis, sigma in enumerate(sigmas):
        weights = _build_gaussian_matrix(values.shape[axis], float(sigma))
        values = (weights @ values.reshape(*values.shape[: axis + 1], -1)).reshape(values.shape)
    return values


@lru_cache(maxsize=64)
def _build_gaussian_matrix(length: int, sigma: float) -> NDArray[np.float32]:
    radius = int(3 * sigma + 0.5)
    offsets = np.arange(-radius, radius + 1)
    kernel = np.exp(-0.5 * np.square(offsets / max(sigma, 1e-3)))
    rows = np.arange(length)[:, None]
    weights = np.zeros((length, length), np.float32)
    np.add.at(weights, (rows, (rows + offsets).clip(0, length - 1)), kernel / kernel.sum())
    return weights


def resize_to_fit(image: ImageArray, max_side: int) -> ImageArray:
    """Downsample `image` to at most `max_side` pixels per side, preserving its aspect ratio."""
    height, width = image.shape[:2]
    scale = max_side / max(height, width)
    if scale >= 1:
        return image
    return resize_image(image, max(1, round(width * scale)), max(1, round(height * scale)))


def to_rgb(image: ImageArray) -> ImageArray:
    return image if image.ndim == 3 else np.asarray(cv2.cvtColor(image, cv2.COLOR_GRAY2RGB))


def apply_clahe(image: ImageArray) -> ImageArray:
    """Apply CLAHE (clip limit 2, 8 × 8 tiles). For RGB, only the CIELAB lightness changes."""
    clahe = cv2.createCLAHE(clipLimit=2.0, tileGridSize=(8, 8))
    if image.ndim == 2:
        return np.asarray(clahe.apply(image))
    lab_image = cv2.cvtColor(image, cv2.COLOR_RGB2LAB)
    lab_image[..., 0] = clahe.apply(np.ascontiguousarray(lab_image[..., 0]))
    return np.asarray(cv2.cvtColor(lab_image, cv2.COLOR_LAB2RGB))


def compress_image(image: ImageArray, suffix: str = ".jpg", quality: int = 85) -> bytes:
    """Encode `image` in the format of `suffix`, ".jpg" or ".png". `quality` applies to JPEG."""
    pixels = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    options = [cv2.IMWRITE_JPEG_QUALITY, quality] if suffix == ".jpg" else []
    return cv2.imencode(suffix, pixels, options)[1].tobytes()


def encode_preview(image: ImageArray, max_side: int) -> bytes:
    """Return a JPEG of at most `max_side` pixels per side: up to about 30 kB for a radiograph."""
    scale = max_side / max(image.shape[:2])
    # Downsampling by up to 2 does not alias, and interpolation is faster than area averaging.
    if 0.5 <= scale < 1 and min(image.shape[:2]) > 1:
        image = np.asarray(cv2.resize(image, None, fx=scale, fy=scale))
    image = resize_to_fit(image, max_side)
    return compress_image(image, quality=85 if math.prod(image.shape[:2]) < 500**2 else 70)


def create_temporary_memmap(shape: Sequence[int], dtype: DTypeLike) -> NDArray:
    """Return zeros backed by an unnamed temporary file, for volumes that may not fit in RAM."""
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=tuple(shape)))
