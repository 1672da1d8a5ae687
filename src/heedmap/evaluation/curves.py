"""Plot data: ROC, precision-recall and calibration curves, and the regression scatter plot."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from heedmap.data.prediction import FloatArray
from heedmap.evaluation.scoring import build_evaluation_masks, select_labeled_predictions
from heedmap.results.ground_truth import GroundTruth
from heedmap.results.store import StoredResults
from heedmap.tasks import Task
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.tasks.ranking import count_by_score, split_by_fold

Curves = list[dict[str, Any] | None]
"""The plot data of each finding, or None for a finding without plots."""

_MAX_CURVE_POINTS = 300
_MAX_SCATTER_POINTS = 2000
_CALIBRATION_BIN_COUNT = 10


def compute_curves_by_split(results: StoredResults, ground_truth: GroundTruth) -> list[Curves]:
    """Return one entry for the cohort, or one per split if the splits' test sets overlap."""
    table, info = results.table, results.info
    split_predictions = (
        select_labeled_predictions(table, info.thresholds, ground_truth, row_mask)
        for row_mask in build_evaluation_masks(results, ground_truth)
    )
    return [_compute_task_curves(info.task, predictions) for predictions in split_predictions]


def _compute_task_curves(task: Task, predictions: LabeledPredictions) -> Curves:
    """Return `[None]` for a survival task, whose Kaplan-Meier curves are in its metrics."""
    if task.estimate_kind == "probability":
        columns = zip(predictions.estimate.T, predictions.labels.T, strict=True)
        return [compute_curves(*column, predictions.folds) for column in columns]
    is_labeled = ~np.isnan(predictions.labels[:, 0])
    points = np.hstack([predictions.labels, predictions.estimate])[is_labeled]
    if task.report_view == "regression" and len(points):
        stride = len(points) // _MAX_SCATTER_POINTS + 1
        return [{"scatter": points[::stride].tolist()}]
    return [None]


def compute_curves(
    probability: FloatArray, labels: FloatArray, folds: NDArray | None = None
) -> dict[str, Any] | None:
    """Return one finding's curves, or None if no fold has both positives and negatives.

    The folds' curves are averaged vertically with the weights of `compute_ranking_metrics`, so
    the areas under them equal the reported AUROC and average precision.

    Args:
        probability: (cases,).
        labels: (cases,), with NaN for an unknown label.
        folds: (cases,), the index of the model that predicted each case, or None for one model.
    """
    is_labeled = ~np.isnan(labels)
    probability, labels = probability[is_labeled], labels[is_labeled]
    roc_curves, precision_curves, class_counts = [], [], []
    for rows in split_by_fold(None if folds is None else folds[is_labeled]):
        if len(np.unique(labels[rows])) < 2:
            continue
        true_positives, false_positives = (
            np.append(0, counts.cumsum())
            for counts in count_by_score(probability[rows], labels[rows])
        )
        recall = true_positives / true_positives[-1]
        precision = true_positives[1:] / (true_positives + false_positives)[1:]
        roc_curves.append((false_positives / false_positives[-1], recall))
        # Average precision integrates a step function. Linear interpolation would overestimate it.
        precision_curves.append((np.repeat(recall, 2)[1:-1], np.repeat(precision, 2)))
        class_counts.append((true_positives[-1], false_positives[-1]))
    if not class_counts:
        return None
    positive_counts, negative_counts = np.transpose(class_counts)
    prevalences = positive_counts / (positive_counts + negative_counts)
    return {
        "roc": _subsample_curve(*_average_curves(roc_curves, positive_counts * negative_counts)),
        "precision": _subsample_curve(*_average_curves(precision_curves, positive_counts)),
        "prevalence": float(np.average(prevalences, weights=positive_counts)),
        "calibration": _compute_calibration_curve(probability, labels),
    }


def _average_curves(
    curves: list[tuple[FloatArray, FloatArray]], weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the weighted mean of (x, y) polylines, preserving both ends of each vertical step."""
    if len(curves) == 1:
        return curves[0]
    grid = np.repeat(np.unique(np.concatenate([x for x, _ in curves])), 2)
    one_sided_grid = grid + np.resize([-1e-12, 1e-12], len(grid))
    return grid, np.average([np.interp(one_sided_grid, *curve) for curve in curves], 0, weights)


def _subsample_curve(x: FloatArray, y: FloatArray) -> list[list[float]]:
    """Subsample uniformly in arc length, so that steep segments keep their resolution."""
    points = np.stack([x, y], axis=1)
    if len(points) > _MAX_CURVE_POINTS:
        arc_lengths = np.abs(np.diff(points, axis=0, prepend=points[:1])).sum(axis=1).cumsum()
        sample_lengths = np.linspace(0, arc_lengths[-1], _MAX_CURVE_POINTS // 2)
        indices = np.searchsorted(arc_lengths, sample_lengths)
        points = points[np.union1d(indices, np.maximum(indices - 1, 0))]
    return points.round(3).tolist()


def _compute_calibration_curve(probability: FloatArray, labels: FloatArray) -> list[list[float]]:
    """Return `[mean probability, fraction of positives, case count]` for each non-empty bin."""
    counts, probability_sums, positive_counts = (
        np.histogram(probability, _CALIBRATION_BIN_COUNT, (0, 1), weights=weights)[0]
        for weights in (None, probability, labels)
    )
    bins = np.stack([probability_sums, positive_counts, counts], axis=1)[counts > 0]
    bins[:, :2] /= bins[:, 2:]
    return bins.round(3).tolist()
