"""Calibration of a fold's heatmaps from annotations: the blur, slice prior and peak confidence.

Each is fitted to heatmaps from members that did not train on that case's annotations.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from heedmap.data.bag import Bag
from heedmap.evaluation.location_prior import PRIOR_GRID_SIZE
from heedmap.layouts import find_bag_neighbor_pairs
from heedmap.model.fold import Fold
from heedmap.model.heatmaps import (
    BagHeatmaps,
    HeatmapConfig,
    compute_heatmaps,
    interpolate_slice_prior,
)
from heedmap.nn.bag_layout import BagLayout
from heedmap.tasks import Task
from heedmap.training.annotation_loss import InstanceAnnotations
from heedmap.training.calibration import calibrate_peak_confidence, fit_slice_prior_weight
from heedmap.utils.imaging import apply_gaussian_blur

# In patches. A finding with small annotations is not blurred, and a large one gets the default.
_SMALL_AREA = 4
_LARGE_AREA = 16

_MIN_SLICE_PRIOR_PATIENTS = 3
_ENSEMBLE_LOGIT_OFFSET = 0.35
"""In log-odds. A complete fold has a higher hit rate than the two members that are evaluated."""

_SLICE_PRIOR_WEIGHT_CORRECTION = 3
"""Members that hold out a case's annotations may train on its label, which inflates their scores'
accuracy relative to the slice prior."""


class CalibrationCase(NamedTuple):
    """An annotated case with the outputs of its held-out members. Its bag has no features."""

    bag: Bag
    annotations: InstanceAnnotations
    patient_index: int
    score: NDArray
    attention: NDArray
    relative_logits: NDArray

    @classmethod
    @torch.no_grad()
    def from_bag(
        cls,
        fold: Fold,
        task: Task,
        bag: Bag,
        annotations: InstanceAnnotations,
        patient_index: int,
        held_out_members: slice,
    ) -> "CalibrationCase":
        layout = BagLayout.of([len(bag.source_index)], [find_bag_neighbor_pairs(bag)])
        output = fold(torch.from_numpy(bag.features)[None], layout, member_slice=held_out_members)
        relative_logits = task.compute_relative_logits(
            output.logits.mean(0)[0].numpy(), fold.bias.numpy()
        )
        featureless_bag = replace(bag, features=bag.features[:, :0].copy(), slab_features=None)
        return cls(
            featureless_bag,
            annotations,
            patient_index,
            output.score[0].numpy(),
            output.attention[0].numpy(),
            relative_logits,
        )

    def build_heatmaps(self, config: HeatmapConfig) -> BagHeatmaps:
        return compute_heatmaps(self.bag, self.score, self.attention, self.relative_logits, config)

    @property
    def annotated_finding_indices(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.annotations.coverage.any(0))


def calibrate_heatmaps(config: HeatmapConfig, cases: list[CalibrationCase]) -> HeatmapConfig:
    finding_count = len(config.unblurred_fraction)
    estimated_fraction = _estimate_unblurred_fraction(cases, finding_count)
    unblurred_fraction = np.maximum(config.unblurred_fraction, estimated_fraction)
    config = replace(config, unblurred_fraction=unblurred_fraction)
    slice_priors = [config.slice_prior] * len(cases)
    patient_count = len({case.patient_index for case in cases})
    if cases[0].bag.geometries[0].slice_names and patient_count >= _MIN_SLICE_PRIOR_PATIENTS:
        leave_one_out_priors = []
        for case in cases:
            other_cases = [other for other in cases if other.patient_index != case.patient_index]
            leave_one_out_priors.append(_estimate_slice_prior(other_cases))
        weight = _estimate_slice_prior_weight(config, cases, leave_one_out_priors)
        config = replace(config, slice_prior=weight * _estimate_slice_prior(cases))
        slice_priors = [weight * prior for prior in leave_one_out_priors]
    confidence_logits, hits = np.zeros((2, len(cases), finding_count))
    for row, (case, slice_prior) in enumerate(zip(cases, slice_priors, strict=True)):
        heatmaps = case.build_heatmaps(replace(config, slice_prior=slice_prior))
        coverage = case.annotations.coverage
        peak_coverage = coverage[heatmaps.peak_indices, np.arange(len(heatmaps.peak_indices))]
        # Approximates the probability that the patch's center lies inside the annotation.
        hit_probability = (2 * peak_coverage - 0.5).clip(0, 1)
        confidence_logits[row] = heatmaps.confidence_logits
        hits[row] = np.where(coverage.any(0), hit_probability, np.nan)
    gain, offset = calibrate_peak_confidence(
        torch.from_numpy(confidence_logits), torch.from_numpy(hits)
    )
    return replace(
        config,
        confidence_gain=gain.numpy(),
        confidence_offset=offset.numpy() + _ENSEMBLE_LOGIT_OFFSET,
    )


def _estimate_unblurred_fraction(cases: list[CalibrationCase], finding_count: int) -> NDArray:
    areas_by_finding: list[list[float]] = [[] for _ in range(finding_count)]
    for case in cases:
        annotations = case.annotations
        finding_indices = case.annotated_finding_indices
        for index in finding_indices[annotations.has_area[finding_indices]]:
            frame_areas = np.bincount(annotations.frame_indices, annotations.coverage[:, index])
            areas_by_finding[index].append(
                frame_areas.max() / case.bag.geometries[0].shift_count ** 2
            )
    median_areas = [np.median(areas) if areas else _LARGE_AREA for areas in areas_by_finding]
    return np.interp(median_areas, [_SMALL_AREA, _LARGE_AREA], [1, 0])


def _estimate_slice_prior(cases: list[CalibrationCase]) -> NDArray:
    """Return the log frequency of annotations, (positions, findings), shrunk across findings."""
    frequency = np.zeros((PRIOR_GRID_SIZE, cases[0].annotations.coverage.shape[1]))
    for case in cases:
        _, first_rows, is_annotated = _group_by_frame(case)
        interpolation_weights = interpolate_slice_prior(case.bag, np.eye(PRIOR_GRID_SIZE))[
            first_rows
        ]
        frequency += interpolation_weights.T @ is_annotated * PRIOR_GRID_SIZE / len(first_rows)
    frequency = apply_gaussian_blur(frequency + 0.25 * frequency.sum(1, keepdims=True), [1.5])
    return np.asarray(np.log(frequency / frequency.max(0) + 0.1))


def _estimate_slice_prior_weight(
    config: HeatmapConfig, cases: list[CalibrationCase], slice_priors: list[NDArray]
) -> float:
    """Return the weight, relative to the heatmap, of the leave-one-patient-out slice priors."""
    scans = []
    for case, slice_prior in zip(cases, slice_priors, strict=True):
        frame_indices, first_rows, is_annotated = _group_by_frame(case)
        max_scores = np.full(is_annotated.shape, -np.inf)
        np.maximum.at(max_scores, frame_indices, case.build_heatmaps(config).score)
        arrays = (
            max_scores,
            interpolate_slice_prior(case.bag, slice_prior)[first_rows],
            is_annotated,
        )
        scans.append(torch.from_numpy(np.stack(arrays)[..., case.annotated_finding_indices]))
    return _SLICE_PRIOR_WEIGHT_CORRECTION * fit_slice_prior_weight(scans)


def _group_by_frame(case: CalibrationCase) -> tuple[NDArray, NDArray, NDArray]:
    """Return each instance's frame, each frame's first instance, and the annotated frames."""
    _, first_rows, frame_indices = np.unique(
        case.annotations.frame_indices, return_index=True, return_inverse=True
    )
    is_annotated = np.zeros((len(first_rows), case.annotations.coverage.shape[1]))
    np.maximum.at(is_annotated, frame_indices, case.annotations.coverage > 0)
    return frame_indices, first_rows, is_annotated
