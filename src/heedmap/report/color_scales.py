"""Heatmap layers and their color scales, shared by the report and the figures.

No scale is normalized per case, so cases are visually comparable and a negative case has no color.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from heedmap.data.prediction import Evidence, FloatArray
from heedmap.io.tables.cells import is_normal_class
from heedmap.tasks import Task

MAX_COLOR_CODE = 254  # Even, so that zero maps exactly to a code on a symmetric scale.
OVERLAY_OPACITY = 0.7


@dataclass(frozen=True)
class ColorScale:
    """A fixed asinh colormap, quantized to the codes 0 to `MAX_COLOR_CODE`.

    Attributes:
        end_labels: Legend labels for the minimum and the maximum.
        linear_width: The scale is linear within this distance of zero, and logarithmic beyond.
        ticks: Values to label in the legend.
        stops: (value, "#rrggbb", opacity) in ascending order. The first and last are the limits.
        description: One sentence that defines a value.
    """

    title: str
    end_labels: tuple[str, str]
    linear_width: float
    ticks: tuple[float, ...]
    stops: tuple[tuple[float, str, float], ...]
    description: str

    def to_positions(self, values: ArrayLike) -> FloatArray:
        """Return the continuous position of each value, from 0 to `MAX_COLOR_CODE`."""
        low, high = self._bounds
        transformed = np.arcsinh(np.asarray(values, np.float32) / self.linear_width)
        return np.clip((transformed - low) * (MAX_COLOR_CODE / (high - low)), 0, MAX_COLOR_CODE)

    def to_codes(self, values: ArrayLike) -> NDArray[np.uint8]:
        """Return each value's color code, which indexes `self.values` and `self.colors`."""
        return np.rint(self.to_positions(values)).astype(np.uint8)

    @property
    def tick_labels(self) -> list[str]:
        return [f"{tick:g}".replace("-", "−") for tick in self.ticks]

    @cached_property
    def values(self) -> FloatArray:
        """The value that each code represents."""
        return self.linear_width * np.sinh(np.linspace(*self._bounds, MAX_COLOR_CODE + 1))

    @cached_property
    def colors(self) -> NDArray[np.uint8]:
        """The RGBA lookup table, of shape (codes, 4)."""
        stop_positions = self.to_positions([value for value, _, _ in self.stops])
        rgba = np.array([[*bytes.fromhex(rgb[1:]), 255 * alpha] for _, rgb, alpha in self.stops])
        codes = np.arange(MAX_COLOR_CODE + 1)
        channels = [np.interp(codes, stop_positions, channel) for channel in rgba.T]
        return np.rint(np.stack(channels, axis=1)).astype(np.uint8)

    @cached_property
    def _bounds(self) -> tuple[float, float]:
        low, high = np.arcsinh(np.array([self.stops[0][0], self.stops[-1][0]]) / self.linear_width)
        return float(low), float(high)


SCORE_SCALE = ColorScale(
    title="Score",
    end_labels=("negative", "positive"),
    linear_width=3,
    ticks=(-10, -3, -1, 0, 1, 3, 10),
    stops=(
        (-20, "#c3ccd9", 0),
        (-1.5, "#c3ccd9", 0),
        (0, "#ffe680", 0.2),
        (1, "#ffd22e", 0.55),
        (2.5, "#ff9a00", 0.78),
        (5, "#f24e00", 0.9),
        (20, "#a30d00", 1),
    ),
    description=Task.score_meaning,
)
"""The log odds ratio relative to the base rate. Negative scores are transparent."""

NORMAL_CLASS_SCALE = replace(
    SCORE_SCALE,
    stops=((-20, "#c3ccd9", 0), (0, "#c3ccd9", 0), (3, "#6cbcfa", 0.25), (20, "#2f95f0", 0.45)),
)
"""The score of a normal (no-finding) class, in blue because it indicates no pathology."""

# Blue-orange is safe for common color vision deficiencies; lightness is monotonic on each side.
EVIDENCE_SCALE = ColorScale(
    title="Evidence",
    end_labels=("negative", "positive"),
    linear_width=2,
    ticks=(-100, -10, 0, 10, 100),
    stops=(
        (-300, "#14288c", 1),
        (-40, "#1f5fd6", 0.9),
        (-10, "#2f95f0", 0.6),
        (-3, "#6cbcfa", 0.16),
        (0, "#f4f4f4", 0),
        (1, "#ffe680", 0.06),
        (3, "#ffd22e", 0.42),
        (10, "#ff9a00", 0.78),
        (40, "#f24e00", 0.92),
        (300, "#a30d00", 1),
    ),
    description="Each location's contribution to the prediction: its score times its attention.",
)
_ATTENTION_STOPS = (
    (0, "#f4f4f4", 0),
    (1, "#d9f76a", 0.08),
    (3, "#8fe03c", 0.5),
    (10, "#1fbf6b", 0.8),
    (40, "#008a7a", 0.92),
    (300, "#004d57", 1),
)
ATTENTION_SCALE = ColorScale(
    title="Attention",
    end_labels=("low", "high"),
    linear_width=2,
    ticks=(0, 1, 10, 100),
    stops=_ATTENTION_STOPS,
    description="Each location's attention weight: 1 is uniform attention.",
)
RELEVANCE_SCALE = ColorScale(
    title="Relevance within the image",
    end_labels=("min", "max"),
    linear_width=100,
    ticks=(0, 0.5, 1),
    stops=((0, "#ffe680", 0), (0.35, "#ffe680", 0.05), (0.7, "#ffb000", 0.6), (1, "#e63600", 0.9)),
    description="Each heatmap is normalized separately, so it always has a peak.",
)

LAYER_SCALES = (SCORE_SCALE, EVIDENCE_SCALE, ATTENTION_SCALE)
"""A case's layers. `attention_sd` is omitted: on radiographs it does not predict wrong peaks."""


def get_layer_scales(task: Task) -> list[ColorScale]:
    return [
        replace(scale, description=task.score_meaning) if scale is SCORE_SCALE else scale
        for scale in LAYER_SCALES
    ]


def get_score_scale(finding: str) -> ColorScale:
    return NORMAL_CLASS_SCALE if is_normal_class(finding) else SCORE_SCALE


def get_layer_values(evidence: Evidence, scale: ColorScale) -> FloatArray:
    """Return the values of the layer that `scale` displays, of shape (instances, findings).

    Evidence and attention are multiplied by the instance count, to be independent of bag size.
    """
    if scale is SCORE_SCALE:
        return evidence.score
    values = evidence.evidence if scale is EVIDENCE_SCALE else evidence.attention
    return len(evidence.coords) * np.asarray(values, np.float32)
