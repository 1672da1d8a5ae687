"""Conversion of instance scores into one heatmap per finding, with its peak and confidence."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heedmap.data.bag import Bag, FusedVolume
from heedmap.data.prediction import Evidence, Peak
from heedmap.layouts import LAYOUTS, PatchLayout, VoxelLayout

_ADDITIVE_FIELDS = ("evidence", "attention", "attention_sd")
_PEAK_RADIUS = 0.2
_REGION_ATTENTION_FRACTION = 0.5
"""The fraction of the attention that a region contains."""

# Logistic model of whether the peak lies on the finding, fitted jointly to radiographs, ultrasound
# and MR: the intercept, and the weights of the attention near the peak, of the peak's prominence,
# and of the relative logit.
_CONFIDENCE_COEFFICIENTS = (-0.55, 0.7, 0.24, 0.26)
_MAX_PEAK_PROMINENCE = 5


@dataclass(frozen=True)
class HeatmapConfig:
    """How a fold converts scores to heatmaps. Annotations calibrate the blur, prior and confidence.

    Attributes:
        is_anchored: Whether a heatmap is shifted so that its peak equals the case's relative logit.
        unblurred_fraction: (findings,), the weight of the unblurred heatmap in the result.
        slice_prior: (positions, findings), added to the scores from a volume's first slice to its
            last.
        confidence_gain, confidence_offset: (findings,), applied to the peak's confidence logit.
        output_scale: (findings,), the size in output units of a step of 1 in the heatmap.
    """

    is_anchored: bool
    unblurred_fraction: NDArray
    slice_prior: NDArray
    confidence_gain: NDArray
    confidence_offset: NDArray
    output_scale: NDArray

    @classmethod
    def create_default(
        cls, finding_count: int, *, is_anchored: bool = False, unblurred_fraction: float = 1
    ) -> "HeatmapConfig":
        ones = np.ones(finding_count)
        return cls(
            is_anchored,
            unblurred_fraction * ones,
            np.zeros((1, finding_count)),
            ones,
            0 * ones,
            ones,
        )

    @classmethod
    def average_configs(cls, configs: Sequence["HeatmapConfig"]) -> "HeatmapConfig":
        arrays: dict[str, Any] = {}
        for field in fields(cls)[1:]:
            values = [getattr(config, field.name) for config in configs]
            arrays[field.name] = np.mean(np.broadcast_arrays(*values), axis=0)
        return cls(configs[0].is_anchored, **arrays)


class BagHeatmaps(NamedTuple):
    """The heatmaps of one bag.

    Attributes:
        score, region: (instances, findings).
        peak_indices: (findings,), the instance with the highest score.
        confidence_logits: (findings,), the log-odds that the peak lies on the finding.
    """

    score: NDArray
    region: NDArray[np.bool_]
    peak_indices: NDArray[np.intp]
    confidence_logits: NDArray

    def locate_peaks(self, bag: Bag) -> tuple[Peak, ...]:
        confidences = np.exp(-np.logaddexp(0, -self.confidence_logits))
        peaks = []
        for row, confidence in zip(self.peak_indices, confidences.tolist(), strict=True):
            source_index = int(bag.source_index[row])
            geometry = bag.geometries[source_index]
            position = LAYOUTS[geometry.kind].get_instance_position(geometry, bag.coords[row])
            coordinates = (round(coordinate, 2) for coordinate in position)
            peaks.append(Peak(source_index, *coordinates, round(confidence, 4)))  # type: ignore[call-arg]
        return tuple(peaks)


def compute_heatmaps(
    bag: Bag, score: NDArray, attention: NDArray, relative_logits: NDArray, config: HeatmapConfig
) -> BagHeatmaps:
    """Compute the heatmaps of a bag.

    Args:
        score, attention: The scores and the mean attention, (instances, findings).
        relative_logits: (findings,), from `Task.compute_relative_logits`.
    """
    score = score / config.output_scale.astype(score.dtype)
    relative_logits = relative_logits / config.output_scale
    positions = np.zeros((len(score), 4), np.float32)
    region_weights = attention
    for source_index, geometry in enumerate(bag.geometries):
        rows = np.flatnonzero(bag.source_index == source_index)
        layout = LAYOUTS[geometry.kind]
        positions[rows, : bag.coords.shape[1]] = layout.normalize_coords(geometry, bag.coords[rows])
        positions[rows, -1] = source_index
    is_gridded = all(LAYOUTS[geometry.kind].is_gridded for geometry in bag.geometries)
    if (config.unblurred_fraction < 1).any() and is_gridded:
        score, region_weights = _smooth_heatmaps(bag, score, attention, config.unblurred_fraction)
    score = score + interpolate_slice_prior(bag, config.slice_prior).astype(score.dtype)
    peak_indices = score.argmax(0)
    max_score = score.max(0)
    squared_distances = sum(np.square(axis[:, None] - axis[peak_indices]) for axis in positions.T)
    is_near = squared_distances < _PEAK_RADIUS**2
    peak_attention = (attention * is_near).sum(0).clip(1e-3, 1 - 1e-3)
    prominence = (max_score - np.median(score, axis=0)) / score.std(0).clip(1e-6)
    predictors = (
        1,
        np.log(peak_attention / (1 - peak_attention)),
        prominence.clip(max=_MAX_PEAK_PROMINENCE),
        np.arcsinh(relative_logits),
    )
    confidence_logits = sum(
        weight * predictor
        for weight, predictor in zip(_CONFIDENCE_COEFFICIENTS, predictors, strict=True)
    )
    region = _select_top_attention(region_weights)
    region[peak_indices, np.arange(len(peak_indices))] = True
    if config.is_anchored:
        score = score + (relative_logits - max_score).astype(score.dtype)
    return BagHeatmaps(
        score,
        region,
        peak_indices,
        config.confidence_gain * confidence_logits + config.confidence_offset,
    )


def _smooth_heatmaps(
    bag: Bag, score: NDArray, attention: NDArray, unblurred_fraction: NDArray
) -> tuple[NDArray, NDArray]:
    layout = LAYOUTS[bag.geometries[0].kind]
    max_score = score.max(0)
    assert isinstance(layout, PatchLayout)
    stacked = np.hstack(
        [np.exp(((score - max_score) / layout.blur_temperature).clip(-60)), attention]
    )
    for source_index, geometry in enumerate(bag.geometries):
        rows = bag.source_index == source_index
        stacked[rows] = layout.smooth_values(
            geometry, bag.coords[rows], stacked[rows], np.tile(unblurred_fraction, 2)
        )
    odds, region_weights = np.hsplit(stacked, 2)
    return max_score + layout.blur_temperature * np.log(odds), region_weights


def interpolate_slice_prior(bag: Bag, slice_prior: NDArray) -> NDArray:
    """Interpolate values at evenly spaced positions through each volume to (instances, columns)."""
    if len(slice_prior) == 1:
        return slice_prior
    slice_counts = np.array([len(geometry.slice_names) for geometry in bag.geometries])
    positions = (bag.coords[:, -1] + 0.5) / slice_counts[bag.source_index] * len(slice_prior) - 0.5
    return np.column_stack(
        [np.interp(positions, np.arange(len(column)), column) for column in slice_prior.T]
    )


def _select_top_attention(attention: NDArray) -> NDArray[np.bool_]:
    """Return a mask of the fewest instances that hold the region's fraction of each column."""
    sorted_attention = np.sort(attention, axis=0)[::-1]
    cutoff_ranks = (
        sorted_attention.cumsum(0) >= _REGION_ATTENTION_FRACTION * sorted_attention.sum(0)
    ).argmax(0)
    return np.asarray(attention >= sorted_attention[cutoff_ranks, np.arange(len(cutoff_ranks))])


def aggregate_evidence_by_slice(
    evidence: Evidence, fused_volumes: Sequence[FusedVolume]
) -> Evidence:
    """Convert the evidence of a volume's patches to per-slice evidence with a score `map`."""
    fill_value = np.minimum(
        np.median(evidence.score, axis=0), np.minimum(evidence.score.max(0) - 1, 0)
    )
    evidence = reduce(_add_fused_volume, fused_volumes, evidence)
    assert evidence.region is not None
    layout = VoxelLayout()
    arrays_by_source = []
    for source_index, geometry in enumerate(evidence.geometry):
        rows = evidence.part == source_index
        slab_indices = layout.map_slices_to_slabs(geometry)

        def to_grid(values: NDArray, fill_value: Any = 0) -> NDArray:
            return layout.to_dense_grid(geometry, evidence.coords[rows], values[rows], fill_value)  # noqa: B023

        score_maps = layout.interpolate_slabs(geometry, to_grid(evidence.score, fill_value))
        additive_arrays = {}
        for name in _ADDITIVE_FIELDS:
            values = getattr(evidence, name)
            slab_sums = to_grid(values).sum((1, 2))
            additive_arrays[name] = (
                (slab_sums.T / np.bincount(slab_indices)).T[slab_indices].astype(values.dtype)
            )
        arrays_by_source.append(
            {
                "coords": np.arange(len(slab_indices), dtype=float)[:, None],
                "part": np.full(len(slab_indices), source_index, np.int32),
                "map": score_maps,
                "score": score_maps.max((1, 2)),
                "region": to_grid(evidence.region)[slab_indices],
                **additive_arrays,
            }
        )
    arrays: dict[str, Any] = {
        name: np.concatenate([source_arrays[name] for source_arrays in arrays_by_source])
        for name in arrays_by_source[0]
    }
    return replace(
        evidence, geometry=tuple(map(layout.to_slice_geometry, evidence.geometry)), **arrays
    )


def _add_fused_volume(evidence: Evidence, fused_volume: FusedVolume) -> Evidence:
    """Copy the scores to a fused volume. Evidence and attention stay with the first volume."""
    assert evidence.region is not None
    is_matched = fused_volume.bag_rows >= 0
    rows = fused_volume.bag_rows[is_matched]
    new_arrays = {
        "coords": fused_volume.coords[is_matched],
        "part": np.full(len(rows), len(evidence.geometry), np.int32),
        "score": evidence.score[rows],
        "region": evidence.region[rows],
        **{name: 0 * getattr(evidence, name)[rows] for name in _ADDITIVE_FIELDS},
    }
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(evidence, name), values])
        for name, values in new_arrays.items()
    }
    return replace(evidence, geometry=(*evidence.geometry, fused_volume.geometry), **arrays)
