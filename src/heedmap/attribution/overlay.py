"""Blends a heatmap with an image."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import HeedmapError
from heedmap.utils.imaging import resize_image, to_rgb


def rollout_to_heatmap(
    rollout_map: Any,
    original_image: Any,
    colormap: int = cv2.COLORMAP_JET,
    alpha: float = 0.5,
    image_size: int | None = 224,
) -> ImageArray:
    """Upsample and colorize a heatmap, and alpha-blend it with an image.

    Args:
        rollout_map: the heatmap, (rows, columns) or (1, rows, columns), in [0, 1].
        original_image: a Pillow image, or a uint8 array of shape (height, width) or
            (height, width, 3).
        colormap: an OpenCV colormap constant.
        alpha: the heatmap's opacity, in [0, 1].
        image_size: the side length of the square result in pixels, or None to keep the size of
            `original_image`.

    Returns:
        The RGB uint8 overlay, (image_size, image_size, 3) or (height, width, 3).

    Raises:
        HeedmapError: if `alpha` is out of range, the heatmap is not finite, or the heatmap or the
            image has an unsupported shape or dtype.
    """
    if not 0 <= alpha <= 1:
        raise HeedmapError(f"alpha: expected a value in [0, 1], got {alpha}.")
    image = to_rgb_array(original_image)
    if image_size is not None:
        image = resize_image(image, image_size, image_size)
    height, width = image.shape[:2]
    heatmap = to_heatmap_array(rollout_map)
    # Cubic interpolation overshoots, and a value outside [0, 1] would map to the wrong color.
    upsampled = cv2.resize(heatmap, (width, height), interpolation=cv2.INTER_CUBIC).clip(0, 1)
    colors = cv2.applyColorMap(cv2.convertScaleAbs(upsampled, alpha=255), colormap)
    colors = cv2.cvtColor(colors, cv2.COLOR_BGR2RGB)
    return np.asarray(cv2.addWeighted(colors, alpha, image, 1 - alpha, 0))


def to_heatmap_array(rollout_map: Any) -> NDArray[np.float32]:
    """Validate a (rows, columns) or (1, rows, columns) heatmap, and return it in 2-D."""
    heatmap = np.asarray(rollout_map).astype(np.float32)
    if heatmap.ndim == 3 and len(heatmap) == 1:
        heatmap = heatmap[0]
    if heatmap.ndim != 2 or not heatmap.size:
        raise HeedmapError(
            "rollout_map: expected a non-empty array of shape (rows, columns) or "
            f"(1, rows, columns), got {heatmap.shape}."
        )
    if not np.isfinite(heatmap).all():
        raise HeedmapError("rollout_map: expected finite values, got NaN or infinity.")
    return heatmap


def to_rgb_array(image: Any) -> ImageArray:
    """Convert a grayscale or RGB uint8 array, or a Pillow image, to (height, width, 3)."""
    array = np.asarray(image.convert("RGB") if getattr(image, "mode", "") == "P" else image)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,)):
        raise HeedmapError(
            "original_image: expected uint8 grayscale (height, width) or RGB (height, width, 3), "
            f"got {array.dtype} {array.shape}."
        )
    return to_rgb(np.ascontiguousarray(array))
