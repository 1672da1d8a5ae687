"""Regression metrics: mean absolute error, R² and prediction interval coverage."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from heedmap.evaluation.bootstrap import compute_log_interval, compute_wilson_interval
from heedmap.evaluation.metrics.spec import MetricSpec, MetricValues
from heedmap.tasks import RegressionTask
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.tasks.ranking import divide_or_nan


def _compute_values(
    task: RegressionTask, predictions: LabeledPredictions, weights: NDArray
) -> MetricValues:
    is_labeled = ~np.isnan(predictions.labels[:, 0])
    targets = predictions.labels[is_labeled, 0]
    errors = predictions.estimate[is_labeled, 0] - targets
    low, high = predictions.low[is_labeled, 0], predictions.high[is_labeled, 0]

    def average_cases(values: NDArray) -> NDArray:
        return divide_or_nan(weights[:, is_labeled] @ values, weights @ is_labeled)

    centered_targets = targets - targets.sum() / max(1, len(targets))
    variance = average_cases(centered_targets**2) - average_cases(centered_targets) ** 2
    return {
        (task.findings[0], "mae"): average_cases(np.abs(errors)),
        (task.findings[0], "r2"): 1 - divide_or_nan(average_cases(errors**2), variance),
        (task.findings[0], "coverage"): average_cases((low <= targets) & (targets <= high)),
    }


_define_metric = partial(
    MetricSpec,
    task_type=RegressionTask,
    compute=_compute_values,
    compute_interval=compute_log_interval,
    is_shown_by_default=True,
)
SPECS = (
    _define_metric(
        name="mae",
        title="Mean absolute error",
        description="Mean absolute error, in the units of the target column",
        value_range=(0, np.inf),
        higher_is_better=False,
    ),
    _define_metric(
        name="r2",
        title="R²",
        description="Coefficient of determination: fraction of the variance explained",
        value_range=(-np.inf, 1),
        null_value=0,
    ),
    _define_metric(
        name="coverage",
        title="90% interval coverage",
        description="Fraction of cases whose 90% prediction interval contains the true value",
        compute_interval=compute_wilson_interval,
        higher_is_better=None,
        required_input="calls",
    ),
)
