"""Heatmap panels of a case figure. They use the same color scales and rasters as the report."""

import io
from collections.abc import Sequence
from math import ceil
from typing import Any

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from PIL import Image

from heedmap.data.bag import Preview
from heedmap.data.prediction import Evidence, FloatArray, TopInstance
from heedmap.layouts import LAYOUTS
from heedmap.layouts.raster import build_raster, compute_source_extent
from heedmap.report.color_scales import MAX_COLOR_CODE, OVERLAY_OPACITY, SCORE_SCALE, ColorScale
from heedmap.report.overlays import Contour

_MIN_UPSAMPLED_SIZE = 512
_MAX_BARS = 300
_Y_PADDING_CODES = 12


def draw_planar_heatmap(
    axes: Axes,
    evidence: Evidence,
    source_index: int,
    finding_index: int,
    preview: Preview,
    top_tiles: Sequence[TopInstance],
    scale: ColorScale,
) -> None:
    """Draw an image or slide with its heatmap, in source pixels, and label `top_tiles` by rank."""
    geometry = evidence.geometry[source_index]
    is_in_source = evidence.part == source_index
    width, height = compute_source_extent(evidence, source_index)
    raster = build_raster(evidence.coords[is_in_source], geometry.step)
    scores = evidence.score[is_in_source, finding_index]
    codes = raster.rasterize_codes(SCORE_SCALE.to_codes(scores))
    if preview.frames:
        _draw_image(axes, _decode_image(preview.frames[0]), (0, 0, width, height))
    else:
        _draw_image(axes, np.where(codes[..., None] < 0, 1, (0.85, 0.85, 0.85)), raster.box)
    if not LAYOUTS[geometry.kind].top_instance_label:  # Patches are interpolated; tiles are not.
        codes = _upsample_codes(codes)
    _draw_image(axes, _apply_color_scale(codes, scale), raster.box)
    for rank, tile in enumerate(top_tiles, 1):
        top_left = evidence.coords[tile.instance] - np.divide(geometry.step, 2)
        axes.add_patch(Rectangle(top_left, *geometry.step, fill=False, lw=0.8))
        axes.annotate(str(rank), top_left, (-1, 1), textcoords="offset points", ha="right")
    axes.set(xlim=(0, width), ylim=(height, 0), xticks=(), yticks=())


def draw_top_instance(
    axes: Axes, encoded_image: bytes, heatmap: FloatArray | None, scale: ColorScale, title: str
) -> None:
    """Draw a slice or tile, with its (rows, columns) heatmap if it has one."""
    image = _decode_image(encoded_image)
    box = (0, 0, image.shape[1], image.shape[0])
    _draw_image(axes, image, box)
    if heatmap is not None:
        _draw_image(axes, _apply_color_scale(_upsample_codes(scale.to_codes(heatmap)), scale), box)
    axes.set(title=title, xticks=(), yticks=())


def draw_peak_marker(
    axes: Axes, position: Sequence[float] | None, contours: Sequence[Contour]
) -> None:
    """Draw a peak and its region. Coordinates are (x, y) fractions from the frame's top left."""
    style: dict[str, Any] = {"color": "white", "path_effects": [withStroke(linewidth=2.2)]}
    style |= {"transform": axes.transAxes, "scalex": False, "scaley": False}
    for contour in contours:
        x, y = np.transpose([*contour, contour[0]])
        axes.plot(x, 1 - y, "--", lw=0.9, **style)
    if position:
        axes.plot(position[0], 1 - position[1], "+", markersize=9, **style)


def draw_score_profile(
    axes: Axes, evidence: Evidence, source_index: int, finding_index: int, scale: ColorScale
) -> None:
    """Plot the score by slice or row. Beyond `_MAX_BARS`, each bar is the maximum of a bin."""
    is_in_source = evidence.part == source_index
    is_volume = bool(evidence.geometry[source_index].slice_names)
    positions = evidence.coords[is_in_source, 0] if is_volume else np.arange(is_in_source.sum())
    codes = SCORE_SCALE.to_codes(evidence.score[is_in_source, finding_index])
    zero_code = int(SCORE_SCALE.to_codes(0))
    bin_size = ceil(len(codes) / _MAX_BARS)
    bin_starts = np.arange(0, len(codes), bin_size)
    bin_centers = positions[bin_starts] + (bin_size - 1) / 2
    bin_codes = np.maximum.reduceat(codes, bin_starts)
    bar_heights = (bin_codes.astype(int) - zero_code).clip(0)
    colors = scale.colors[bin_codes, :3] / 255
    axes.bar(bin_centers, bar_heights, 0.9 * bin_size, zero_code, color=colors, zorder=2)
    axes.plot(bin_centers, bin_codes, color="#1e293b", lw=1.2, zorder=3)
    axes.set_yticks(*_get_ticks(SCORE_SCALE))
    y_min = max(0, min(int(bin_codes.min()), zero_code) - _Y_PADDING_CODES)
    y_max = min(MAX_COLOR_CODE, max(int(bin_codes.max()), zero_code) + _Y_PADDING_CODES)
    axes.set(xlabel="Slice" if is_volume else "Row", ylabel="Score", ylim=(y_min, y_max))
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.grid(axis="y", color="#e2e8f0")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def draw_colorbar(parent_axes: list[Axes], scale: ColorScale, label: str, *, shrink: float) -> None:
    """Draw a colorbar beside `parent_axes`, with the colors composited over white."""
    alpha = scale.colors[:, 3:] / 255
    opaque_colors = 1 - alpha * (1 - scale.colors[:, :3] / 255)
    mappable = ScalarMappable(Normalize(0, MAX_COLOR_CODE), ListedColormap(opaque_colors))
    colorbar = parent_axes[0].figure.colorbar(mappable, ax=parent_axes, label=label, shrink=shrink)
    tick_positions, tick_labels = _get_ticks(scale)
    colorbar.set_ticks(tick_positions, labels=tick_labels)


def _get_ticks(scale: ColorScale) -> tuple[list[float], list[str]]:
    return scale.to_positions(scale.ticks).tolist(), scale.tick_labels


def _upsample_codes(codes: np.ndarray) -> np.ndarray:
    factor = ceil(_MIN_UPSAMPLED_SIZE / max(codes.shape))
    return cv2.resize(codes, None, fx=factor, fy=factor, interpolation=cv2.INTER_LINEAR)


def _apply_color_scale(codes: np.ndarray, scale: ColorScale) -> np.ndarray:
    colors = (scale.colors * (1, 1, 1, OVERLAY_OPACITY)).astype(np.uint8)
    return np.pad(colors, ((0, 1), (0, 0)))[codes]  # Code -1 indexes the transparent padding row.


def _decode_image(encoded_image: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(encoded_image)).convert("RGB"))


def _draw_image(axes: Axes, image: np.ndarray, box: Sequence[float]) -> None:
    left, top, right, bottom = box
    axes.imshow(image, extent=(left, right, bottom, top), origin="upper", aspect="equal")
