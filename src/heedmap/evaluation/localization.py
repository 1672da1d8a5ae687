"""Per-case localization metrics of heatmaps, and of a prior baseline that ignores the image."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heedmap.annotations.annotations import Annotations, FindingAnnotations, count_frames_per_source
from heedmap.annotations.polygons import compute_tile_mask
from heedmap.data.geometry import Geometry
from heedmap.data.prediction import Evidence
from heedmap.evaluation.location_prior import (
    PRIOR_GRID_SIZE,
    rasterize_annotations,
    resample_slices,
)
from heedmap.results.store import StoredResults
from heedmap.tasks.ranking import compute_auroc
from heedmap.utils.imaging import upsample_heatmap

LocalizationMetrics = dict[str, float]


class _AnnotatedCase(NamedTuple):
    """One case's annotations and metrics for one finding. Only slides have `baseline_metrics`."""

    row: int
    annotations: FindingAnnotations
    geometries: Sequence[Geometry]
    heatmap_metrics: LocalizationMetrics
    baseline_metrics: LocalizationMetrics


def compute_localization_metrics(
    results: StoredResults, case_ids: NDArray, patients: NDArray, annotations: Annotations
) -> dict[str, NDArray]:
    """Score the stored heatmaps against `annotations`.

    Args:
        case_ids: (cases,).
        patients: (cases,), the patient id of each case.

    Returns:
        Arrays of shape (2, cases, findings) by metric name, with NaN where a metric is undefined.
        Index 0 of the first axis is the heatmap's value, and index 1 is the prior baseline's.
    """
    findings = results.info.findings
    cases_per_finding: list[list[_AnnotatedCase]] = [[] for _ in findings]
    for row, case_id in enumerate(case_ids):
        if case_id not in annotations or not (evidence := results.load_evidence(case_id)):
            continue
        for column, finding in enumerate(findings):
            finding_annotations = annotations.get_finding_annotations(case_id, finding)
            metrics, baseline = _score_evidence(finding_annotations, evidence, column)
            if metrics:
                case = _AnnotatedCase(
                    row, finding_annotations, evidence.geometry, metrics, baseline
                )
                cases_per_finding[column].append(case)
    shape = (2, len(case_ids), len(findings))
    values_by_metric: dict[str, NDArray] = defaultdict(lambda: np.full(shape, np.nan))
    for column, cases in enumerate(cases_per_finding):
        for case, baseline in zip(cases, _iter_baseline_metrics(cases, patients), strict=True):
            for name, value in case.heatmap_metrics.items():
                values_by_metric[name][:, case.row, column] = value, baseline[name]
    return values_by_metric


def _score_evidence(
    annotations: FindingAnnotations, evidence: Evidence, column: int
) -> tuple[LocalizationMetrics, LocalizationMetrics]:
    """Return the heatmap's metrics and, for a slide, the expected metrics of random scores."""
    scores = evidence.score[:, column]
    if annotations.polygons:
        is_inside = compute_tile_mask(
            annotations.polygons, evidence.coords, evidence.part, evidence.geometry
        )
        metrics = {
            "pointing": float(is_inside[scores.argmax()]),
            "tile_auroc": compute_auroc(scores, is_inside),
        }
        return metrics, {"pointing": float(is_inside.mean()), "tile_auroc": 0.5}
    if evidence.map is not None:
        heatmaps = evidence.map[..., column]
    elif evidence.geometry[0].kind == "image":
        grid_size = round((len(scores) / len(evidence.geometry)) ** 0.5)
        heatmaps = scores.reshape(-1, grid_size, grid_size)
    else:
        heatmaps = scores[:, None, None]
    return _score_heatmaps(annotations, evidence.geometry, heatmaps), {}


def _score_heatmaps(
    annotations: FindingAnnotations, geometries: Sequence[Geometry], heatmaps: NDArray
) -> LocalizationMetrics:
    """Score `heatmaps` of shape (frames, rows, columns)."""
    metrics = {}
    labels = annotations.get_slice_labels(len(heatmaps)) if geometries[0].slice_names else None
    if labels is not None:
        is_labeled = ~np.isnan(labels)
        if is_labeled.any():
            slice_scores = heatmaps.max((1, 2))
            metrics["slice_auroc"] = compute_auroc(slice_scores[is_labeled], labels[is_labeled])
    if annotations.has_area and heatmaps.shape[1] > 1:
        frame_index, *peak_cell = map(int, np.unravel_index(heatmaps.argmax(), heatmaps.shape))
        peak = (np.add(peak_cell, 0.5) / heatmaps.shape[1:])[::-1]
        metrics["pointing"] = float(annotations.contains_point(geometries, frame_index, peak))
        if annotations.masks:
            mask = annotations.decode_mask(frame_index)
            metrics["dice"] = _compute_dice(heatmaps[frame_index], mask)
    return metrics


def _compute_dice(heatmap: NDArray, mask: NDArray) -> float:
    """Return the Dice coefficient, thresholding `heatmap` midway between its median and maximum."""
    threshold = (np.median(heatmap) + heatmap.max()) / 2
    predicted_mask = upsample_heatmap(heatmap, mask.shape) >= threshold
    return float(2 * (predicted_mask & mask).sum() / max(1, predicted_mask.sum() + mask.sum()))


def _iter_baseline_metrics(
    cases: Sequence[_AnnotatedCase], patients: NDArray
) -> Iterator[LocalizationMetrics]:
    """Score a leave-one-patient-out location prior on each case. Ties favor the center."""
    if not cases or cases[0].baseline_metrics:
        yield from (case.baseline_metrics for case in cases)
        return

    def sum_rasters(subset: Sequence[_AnnotatedCase]) -> NDArray | int:
        return sum(
            rasterize_annotations(case.annotations, case.geometries).astype(float)
            for case in subset
        )

    cases_by_patient = defaultdict(list)
    for case in cases:
        cases_by_patient[patients[case.row]].append(case)
    total = sum_rasters(cases)
    offsets = np.indices(np.shape(total)) + 0.5 - np.reshape(np.shape(total), (3, 1, 1, 1)) / 2
    center_bias = -1e-4 * np.square(offsets / PRIOR_GRID_SIZE).sum(0)
    for case in cases:
        prior = total - sum_rasters(cases_by_patient[patients[case.row]]) + center_bias
        frame_counts = count_frames_per_source(case.geometries)
        heatmaps = np.concatenate([resample_slices(prior, count) for count in frame_counts])
        yield _score_heatmaps(case.annotations, case.geometries, heatmaps)
