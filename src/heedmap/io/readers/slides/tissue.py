"""Segmentation of a slide thumbnail into tissue, ink and background.

Tissue is detected by its chroma relative to the slide's background color. The threshold does not
depend on the tissue, as Otsu's would, so faint tissue is retained next to dark tissue.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from heedmap.utils.array_types import ImageArray
from heedmap.utils.imaging import resize_to_fit

Mask = NDArray[np.bool_]

TISSUE_MASK_MPP = 8.0
_MIN_STAIN_CHROMA = 5  # Gray levels between the maximum and minimum channel absorption.
_ADIPOCYTE_DIAMETER_MICRONS = 120.0
_MIN_COMPONENT_SQUARE_MICRONS = 2000.0
_INK_MARGIN_MICRONS = 24.0
# Morphological gradients, in gray levels within `_GRADIENT_KERNEL`.
_MAX_BACKGROUND_GRADIENT = 3
_MAX_INK_GRADIENT = 30
_GRADIENT_KERNEL = np.ones((3, 3), np.uint8)


def find_tissue(thumbnail: ImageArray, mpp: float) -> tuple[Mask, Mask]:
    """Return (tissue mask, ink mask), at a resolution no finer than `TISSUE_MASK_MPP`.

    Args:
        thumbnail: RGB, (rows, columns, 3).
        mpp: Microns per pixel of `thumbnail`.
    """
    thumbnail_size = max(thumbnail.shape[:2])
    image = resize_to_fit(thumbnail, max(1, round(thumbnail_size * mpp / TISSUE_MASK_MPP)))
    mpp *= thumbnail_size / max(image.shape[:2])
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    gradient = np.asarray(cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, _GRADIENT_KERNEL), np.uint8)
    min_area = _MIN_COMPONENT_SQUARE_MICRONS / mpp**2
    ink_mask = _remove_small_components(_detect_ink(image, gradient), min_area)
    ink_mask = _apply_morphology(ink_mask, cv2.MORPH_DILATE, 2 * _INK_MARGIN_MICRONS / mpp)
    background_color = _estimate_background_color(image, gradient)
    absorption = background_color - np.minimum(image, background_color)
    stain_mask = (_compute_chroma(absorption) >= _MIN_STAIN_CHROMA) & ~ink_mask
    stain_mask = _remove_small_components(stain_mask, min_area)
    # Adipose tissue consists of thin membranes around unstained cells, which closing fills.
    tissue_mask = _apply_morphology(stain_mask, cv2.MORPH_CLOSE, _ADIPOCYTE_DIAMETER_MICRONS / mpp)
    return tissue_mask & ~ink_mask, ink_mask


def _estimate_background_color(image: ImageArray, gradient: ImageArray) -> ImageArray:
    """Return the (3,) RGB color of empty glass, which scanners tint and often pad with white."""
    image, gradient = image[::2, ::2], gradient[::2, ::2]
    min_channel = image.min(axis=2)
    is_scanned = (min_channel > 40) & (min_channel < 253)
    is_light_gray = (min_channel >= 180) & (_compute_chroma(image) <= 20)
    is_background = is_scanned & is_light_gray & (gradient <= _MAX_BACKGROUND_GRADIENT)
    if is_background.sum() <= 0.15 * is_scanned.sum():
        return np.full(3, 255, np.uint8)
    return np.median(image[is_background], axis=0).astype(np.uint8)


def _detect_ink(image: ImageArray, gradient: ImageArray) -> Mask:
    """Return the smooth connected components in marker pen colors, including black background.

    Trichrome stain, blood and melanin can have the same colors, but are textured.
    """
    # OpenCV's 8-bit hue is in units of two degrees.
    hue, saturation, value = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2HSV))
    is_green = (hue >= 35) & (hue < 98) & (saturation > 30)
    is_blue = (hue >= 98) & (hue < 124) & (saturation > 90)
    is_red = ((hue >= 175) | (hue < 5)) & (saturation > 150)
    is_brown = (hue < 25) & (saturation > 70)  # Strong immunostaining is nearly black.
    is_black = (value < 100) & (_compute_chroma(image) < 30) & ~(is_brown & (value > 30))
    has_ink_color = is_green | is_blue | is_red | is_black
    component_count, labels = cv2.connectedComponents(has_ink_color.view(np.uint8))
    areas = np.bincount(labels[has_ink_color].astype(np.intp), minlength=component_count)
    is_smooth = has_ink_color & (gradient <= _MAX_INK_GRADIENT)
    smooth_areas = np.bincount(labels[is_smooth], minlength=component_count)
    return (smooth_areas > 0.4 * areas)[np.asarray(labels, np.int32)]


def _compute_chroma(image: ImageArray) -> ImageArray:
    red, green, blue = np.moveaxis(image, 2, 0)
    return np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)


def _remove_small_components(mask: Mask, min_area: float) -> Mask:
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return mask & (statistics[:, cv2.CC_STAT_AREA] >= min_area)[np.asarray(labels, np.int32)]


def _apply_morphology(mask: Mask, operation: int, diameter: float) -> Mask:
    size = 2 * max(1, round(diameter / 2)) + 1
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size))
    # Without padding, closing would connect tissue to the image border.
    padded_mask = np.pad(mask.view(np.uint8), size)
    return cv2.morphologyEx(padded_mask, operation, kernel)[size:-size, size:-size] > 0
