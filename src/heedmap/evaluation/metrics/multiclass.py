"""Multiclass metrics of the predicted class, aggregated over all classes."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from heedmap.evaluation.bootstrap import compute_wilson_interval
from heedmap.evaluation.metrics.spec import MetricKey, MetricSpec, MetricValues
from heedmap.tasks import MultiClassTask
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.tasks.ranking import divide_or_nan


def _compute_values(
    task: MultiClassTask, predictions: LabeledPredictions, weights: NDArray
) -> MetricValues:
    confusion = task.compute_confusion_matrices(predictions, weights)
    true_counts, predicted_counts = confusion.sum(2), confusion.sum(1)
    correct_counts = confusion.diagonal(0, 1, 2)
    case_counts = true_counts.sum(1)
    ranks = task.ordinal_ranks
    cost = 1 - np.eye(len(task.findings)) if ranks is None else np.subtract.outer(ranks, ranks) ** 2
    chance_cost = divide_or_nan(((true_counts @ cost) * predicted_counts).sum(1), case_counts)

    def average_classes(values: NDArray) -> NDArray:
        return divide_or_nan(np.nansum(values, axis=1), (~np.isnan(values)).sum(1))

    class_f1 = divide_or_nan(2 * correct_counts, true_counts + predicted_counts)
    return {
        (None, "accuracy"): divide_or_nan(correct_counts.sum(1), case_counts),
        (None, "balanced_accuracy"): average_classes(divide_or_nan(correct_counts, true_counts)),
        (None, "f1"): average_classes(class_f1),
        (None, "kappa"): 1 - divide_or_nan((confusion * cost).sum((1, 2)), chance_cost),
    }


def _count_patients(
    task: MultiClassTask, predictions: LabeledPredictions
) -> dict[MetricKey, float]:
    class_masks = (predictions.labels == 1).T
    counts = [predictions.count_patients(mask) for mask in class_masks if mask.any()]
    effective_count = len(counts) ** 2 / sum(1 / count for count in counts) if counts else 0
    return {(None, "balanced_accuracy"): effective_count, (None, "f1"): effective_count}


_define_metric = partial(
    MetricSpec,
    task_type=MultiClassTask,
    compute=_compute_values,
    compute_interval=compute_wilson_interval,
    count_patients=_count_patients,
)
SPECS = (
    _define_metric(
        name="accuracy",
        title="Accuracy",
        description="Fraction of cases that are classified correctly",
    ),
    _define_metric(
        name="balanced_accuracy",
        title="Balanced accuracy",
        description="Mean per-class sensitivity",
    ),
    _define_metric(
        name="kappa",
        title="Kappa",
        description="Cohen's kappa, with quadratic weights for ordinal labels",
        value_range=(-1, 1),
        null_value=0,
    ),
)
