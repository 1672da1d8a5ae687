"""Calibration metrics: the expected calibration error (ECE) and the Brier score."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from heedmap.evaluation.bootstrap import BootstrapDistribution, compute_wilson_interval
from heedmap.evaluation.metrics.spec import FindingSample, MetricSpec, apply_per_finding
from heedmap.tasks import MultiLabelTask
from heedmap.tasks.ranking import divide_or_nan

_BIN_COUNT = 10


@apply_per_finding
def _compute_values(sample: FindingSample) -> dict[str, NDArray]:
    weights = sample.weights
    residuals = sample.estimate - sample.labels
    prevalence = divide_or_nan(weights @ sample.labels, weights.sum(1))
    return {
        "calibration_error": _compute_calibration_error(sample.estimate, residuals, weights),
        "brier": divide_or_nan(weights @ residuals**2, weights.sum(1)),
        "prevalence_brier": prevalence * (1 - prevalence),
    }


def _compute_calibration_error(
    probability: NDArray, residuals: NDArray, weights: NDArray
) -> NDArray:
    """Return the cohort's ECE plus the L1 distance of each resample's bin errors from the cohort's.

    Sampling noise biases the ECE upward, so the resamples' ECEs would not cover the true value. By
    the triangle inequality, the L1 distance bounds the error of the estimate.
    """
    bin_indices = (probability * _BIN_COUNT).astype(int).clip(max=_BIN_COUNT - 1)
    residuals_by_bin = (bin_indices[:, None] == np.arange(_BIN_COUNT)) * residuals[:, None]
    cohort_errors = residuals_by_bin.mean(0)
    resampled_errors = divide_or_nan(weights @ residuals_by_bin, weights.sum(1, keepdims=True))
    return np.asarray(np.abs(cohort_errors).sum() + np.abs(resampled_errors - cohort_errors).sum(1))


def _compute_distance_interval(
    distribution: BootstrapDistribution, value_range: tuple[float, float]
) -> tuple[float, float]:
    value = distribution.values[0]
    distance = np.quantile(distribution.resampled_values, 0.95) - value
    radius = (
        distance * distribution.variance_inflation**0.5 + 1 / distribution.effective_sample_size
    )
    return max(value_range[0], value - radius), min(value_range[1], value + radius)


_define_metric = partial(
    MetricSpec,
    task_type=MultiLabelTask,
    compute=_compute_values,
    compute_interval=compute_wilson_interval,
    higher_is_better=False,
)
SPECS = (
    _define_metric(
        name="calibration_error",
        title="ECE",
        description="Expected calibration error (lower is better)",
        compute_interval=_compute_distance_interval,
        is_comparable=False,
    ),
    _define_metric(
        name="brier",
        title="Brier score",
        description="Mean squared error of the predicted probability (lower is better)",
    ),
    _define_metric(
        name="prevalence_brier",
        title="Null Brier score",
        description="Brier score of a null model that always predicts the prevalence",
        higher_is_better=None,
        is_comparable=False,
    ),
)
