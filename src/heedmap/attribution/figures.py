"""Matplotlib figures of heatmaps and class scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from heedmap.attribution.overlay import rollout_to_heatmap, to_heatmap_array, to_rgb_array
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import HeedmapError
from heedmap.utils.imaging import resize_to_fit

_MAX_IMAGE_SIDE = 1024
_MAX_LABEL_LENGTH = 32
_COLOR_THRESHOLDS = (0.3, 0.5)
_BAR_COLORS = np.array(["#0072b2", "#e69f00", "#d55e00"])


def visualize_rollout(
    rollout_map: Any,
    original_image: Any,
    title: str = "Attention Rollout",
    disease_scores: Any = None,
    disease_names: Sequence[str] | None = None,
    save_path: str | Path | None = None,
) -> Figure:
    """Draw an image, its heatmap with a color bar, their overlay, and optionally sorted scores.

    Args:
        rollout_map: the heatmap, (rows, columns) or (1, rows, columns), in [0, 1].
        original_image: a Pillow image, or a uint8 array of shape (height, width) or
            (height, width, 3). It is downscaled to at most 1,024 pixels per side.
        title: the figure's title, as plain text.
        disease_scores: (findings,) probabilities to draw as a bar chart, or None for no chart.
        disease_names: one name per score. By default, the scores' indices.
        save_path: the file to which the figure is saved at 150 dpi, or None not to save it.

    Returns:
        The figure. It is not registered with pyplot, and needs no display.

    Raises:
        HeedmapError: if the heatmap or the image is invalid, or the numbers of names and scores
            differ.
    """
    image = resize_to_fit(to_rgb_array(original_image), _MAX_IMAGE_SIDE)
    overlay = rollout_to_heatmap(rollout_map, image, image_size=None)
    heatmap = to_heatmap_array(rollout_map)
    has_scores = disease_scores is not None
    figure = draw_heatmap_figure(heatmap, image, overlay, title, has_bar_chart=has_scores)
    if has_scores:
        draw_probabilities(figure.axes[3], disease_scores, disease_names)
    if save_path is not None:
        figure.savefig(save_path, dpi=150)
    return figure


def draw_heatmap_figure(
    heatmap: np.ndarray,
    image: ImageArray,
    overlay: ImageArray,
    title: str,
    *,
    has_bar_chart: bool,
    crop_box: tuple[int, int, int, int] | None = None,
) -> Figure:
    """Return a figure with three panels, plus an empty fourth if `has_bar_chart` is set.

    Args:
        crop_box: (left, top, right, bottom) of the region that `heatmap` covers, in pixels of
            `image`. By default, the full image.
    """
    height, width = image.shape[:2]
    left, top, right, bottom = crop_box or (0, 0, width, height)
    figure = Figure(figsize=(17 if has_bar_chart else 12.5, 4.4), layout="constrained")
    FigureCanvasAgg(figure)
    figure.suptitle(title, parse_math=False)
    axes = figure.subplots(1, 4 if has_bar_chart else 3)
    axes[0].imshow(image, extent=(0, width, height, 0))
    mappable = axes[1].imshow(heatmap, "jet", vmin=0, vmax=1, extent=(left, right, bottom, top))
    axes[2].imshow(overlay, extent=(0, width, height, 0))
    for panel, panel_title in zip(axes, ("Image", "Heatmap", "Overlay"), strict=False):
        panel.set(title=panel_title, xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
    crop_size = right - left, bottom - top
    if crop_size != (width, height):
        rectangle = Rectangle((left, top), *crop_size, fill=False, color="white", linestyle="--")
        axes[0].add_patch(rectangle)
        axes[0].set_xlabel("Dashed box: the model's input crop")
    figure.colorbar(mappable, ax=axes[1], shrink=0.8)
    return figure


def draw_probabilities(axes: Axes, scores: Any, labels: Sequence[str] | None) -> None:
    scores = np.ravel(scores.tolist() if hasattr(scores, "tolist") else scores)
    _draw_bars(axes, scores, labels, _BAR_COLORS[np.searchsorted(_COLOR_THRESHOLDS, scores)])
    axes.axvline(0.5, color="0.3", linestyle="--", linewidth=1)
    axes.set(xlim=(0, 1), xlabel="Probability")


def draw_logits(axes: Axes, logits: np.ndarray, labels: Sequence[str]) -> None:
    _draw_bars(axes, logits, labels, _BAR_COLORS[0])
    axes.set_xlabel("Logit")


def _draw_bars(axes: Axes, scores: np.ndarray, labels: Sequence[str] | None, colors: Any) -> None:
    """Draw one horizontal bar per score, with the highest at the top."""
    labels = [str(label) for label in (range(len(scores)) if labels is None else labels)]
    if len(labels) != len(scores):
        raise HeedmapError(
            f"disease_names: expected {len(scores)} names, one per score, got {len(labels)}."
        )
    order = np.argsort(scores, kind="stable")
    positions = np.arange(len(scores))
    axes.barh(positions, scores[order], color=np.broadcast_to(colors, len(scores))[order].tolist())
    axes.set_yticks(positions, [truncate_label(labels[index]) for index in order], parse_math=False)


def truncate_label(label: str) -> str:
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"
