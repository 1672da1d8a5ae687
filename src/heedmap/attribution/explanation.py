"""The heatmaps and class scores of one image, and their rendering."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from heedmap.attribution.overlay import rollout_to_heatmap
from heedmap.attribution.rollout import HeatmapArray
from heedmap.utils.array_types import ImageArray
from heedmap.utils.imaging import resize_to_fit, to_rgb

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# With more than `_MAX_BAR_COUNT` classes, the chart shows only the top `_TRUNCATED_BAR_COUNT`.
_MAX_BAR_COUNT = 20
_TRUNCATED_BAR_COUNT = 5
_MAX_IMAGE_SIDE = 600


@dataclass(frozen=True)
class Explanation:
    """A classifier's prediction and heatmaps for one image.

    Attributes:
        crop_box: (left, top, right, bottom) of the model's input, in pixels of `image`.
        target_indices: the indices of the explained classes.
        heatmaps: (targets, rows, columns), covering `crop_box`, each scaled to [0, 1].
        logits: (classes,).
        probabilities: (classes,), or None if the model's activation is unknown.
    """

    image: ImageArray
    crop_box: tuple[float, float, float, float]
    method: str
    labels: tuple[str, ...]
    target_indices: tuple[int, ...]
    heatmaps: HeatmapArray
    logits: np.ndarray
    probabilities: np.ndarray | None

    def render_overlay(self, index: int = 0) -> ImageArray:
        """Blend `heatmaps[index]` into the full-size image, dimming the area outside `crop_box`."""
        return self._blend_heatmap(self.image, index)

    def draw_figure(self, index: int = 0, *, image_name: str = "") -> "Figure":
        """Draw the image, `heatmaps[index]`, their overlay, and the top classes."""
        from heedmap.attribution import figures

        image = to_rgb(resize_to_fit(self.image, _MAX_IMAGE_SIDE))
        target_index = self.target_indices[index]
        target_label = "all classes" if self.method == "rollout" else self.labels[target_index]
        title_prefix = f"{image_name}: " if image_name else ""
        figure = figures.draw_heatmap_figure(
            self.heatmaps[index],
            image,
            self._blend_heatmap(image, index),
            f"{title_prefix}{figures.truncate_label(target_label)} ({self.method})",
            has_bar_chart=True,
            crop_box=self._scale_crop_box(image),
        )
        class_count = len(self.labels)
        bar_count = class_count if class_count <= _MAX_BAR_COUNT else _TRUNCATED_BAR_COUNT
        class_indices = np.union1d(np.argsort(-self.logits)[:bar_count], [target_index])
        labels = [self.labels[class_index] for class_index in class_indices]
        if self.probabilities is None:
            figures.draw_logits(figure.axes[3], self.logits[class_indices], labels)
        else:
            figures.draw_probabilities(figure.axes[3], self.probabilities[class_indices], labels)
        return figure

    def _scale_crop_box(self, resized_image: ImageArray) -> tuple[int, int, int, int]:
        """Return `crop_box` in integer pixels of `resized_image`, rounded outward (never empty)."""
        scale = np.divide(resized_image.shape[1::-1], self.image.shape[1::-1])
        left, top = np.floor(scale * self.crop_box[:2] + 1e-6).astype(int)
        right, bottom = np.ceil(scale * self.crop_box[2:] - 1e-6).astype(int)
        return left, top, right, bottom

    def _blend_heatmap(self, image: ImageArray, index: int) -> ImageArray:
        left, top, right, bottom = self._scale_crop_box(image)
        region = np.s_[top:bottom, left:right]
        overlay = to_rgb(image) // 3
        overlay[region] = rollout_to_heatmap(self.heatmaps[index], image[region], image_size=None)
        return overlay
