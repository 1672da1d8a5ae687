"""Proportions from the confusion matrix at the decision threshold, and by type of call."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from heedmap.evaluation.bootstrap import compute_wilson_interval
from heedmap.evaluation.metrics.spec import MetricKey, MetricSpec, MetricValues
from heedmap.tasks import MultiLabelTask
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.tasks.ranking import divide_or_nan

_CALL_CONDITIONED_METRICS = ("called_ppv", "called_npv", "present_if_uncertain")


def _build_proportion_masks(
    task: MultiLabelTask, predictions: LabeledPredictions
) -> dict[MetricKey, tuple[NDArray, NDArray]]:
    """Return the `(numerator, denominator)` masks of each proportion.

    The masks have shape (cases,) for one finding, and (cases, findings) for a pooled value.
    """
    is_predicted_positive = task.binarize_predictions(predictions)
    is_labeled = ~np.isnan(predictions.labels)
    is_positive, is_negative = predictions.labels == 1, predictions.labels == 0
    is_confident = predictions.call != "uncertain"
    events_and_conditions = {
        "sensitivity": (is_predicted_positive, is_positive),
        "specificity": (~is_predicted_positive, is_negative),
        "ppv": (is_positive, is_labeled & is_predicted_positive),
        "npv": (is_negative, is_labeled & ~is_predicted_positive),
        "call_rate": (is_confident, is_labeled),
        "called_ppv": (is_positive, is_labeled & (predictions.call == "positive")),
        "called_npv": (is_negative, is_labeled & (predictions.call == "negative")),
        "present_if_uncertain": (is_positive, is_labeled & ~is_confident),
    }
    masks: dict[MetricKey, tuple[NDArray, NDArray]] = {}
    for name, (event, condition) in events_and_conditions.items():
        numerator = event & condition
        masks[None, name] = numerator, condition
        for column in np.flatnonzero(is_labeled.any(0)).tolist():
            masks[task.findings[column], name] = numerator[:, column], condition[:, column]
    is_evaluable = task.select_evaluable_calls(predictions)
    masks[None, "call_rate"] = is_confident & is_evaluable, is_evaluable
    return masks


def _compute_values(
    task: MultiLabelTask, predictions: LabeledPredictions, weights: NDArray
) -> MetricValues:
    values: MetricValues = {}
    for key, masks in _build_proportion_masks(task, predictions).items():
        numerator, denominator = (weights @ mask.reshape(len(mask), -1).sum(1) for mask in masks)
        values[key] = divide_or_nan(numerator, denominator)
    is_positive = predictions.labels == 1
    is_labeled = ~np.isnan(predictions.labels)
    is_predicted_positive = task.binarize_predictions(predictions) & is_labeled
    f1 = divide_or_nan(
        2 * weights @ (is_predicted_positive & is_positive),
        weights @ is_positive + weights @ is_predicted_positive,
    )
    for column in np.flatnonzero(is_labeled.any(0)).tolist():
        values[task.findings[column], "f1"] = f1[:, column]
    return values


def _count_patients(
    task: MultiLabelTask, predictions: LabeledPredictions
) -> dict[MetricKey, float]:
    counts: dict[MetricKey, float] = {
        key: predictions.count_patients(denominator.reshape(len(denominator), -1).any(1))
        for key, (_, denominator) in _build_proportion_masks(task, predictions).items()
    }
    for finding in task.findings:
        counts[finding, "f1"] = counts.get((finding, "sensitivity"), 0)
    return counts


def _select_subsets(
    task: MultiLabelTask, predictions: LabeledPredictions
) -> dict[MetricKey, NDArray]:
    return {
        (finding, name): denominator
        for (finding, name), (_, denominator) in _build_proportion_masks(task, predictions).items()
        if name in _CALL_CONDITIONED_METRICS
    }


_define_metric = partial(
    MetricSpec,
    task_type=MultiLabelTask,
    compute=_compute_values,
    compute_interval=compute_wilson_interval,
    count_patients=_count_patients,
    select_subsets=_select_subsets,
)
_define_threshold_metric = partial(
    _define_metric, required_input="thresholds", is_shown_by_default=True
)
_define_call_metric = partial(_define_metric, required_input="calls")
_OPERATING_POINT = "at the decision threshold, or for the predicted class"
SPECS = (
    _define_threshold_metric(
        name="sensitivity",
        title="Sensitivity",
        description=f"True positive rate {_OPERATING_POINT}",
    ),
    _define_threshold_metric(
        name="specificity",
        title="Specificity",
        description=f"True negative rate {_OPERATING_POINT}",
    ),
    _define_threshold_metric(
        name="ppv", title="PPV", description=f"Positive predictive value {_OPERATING_POINT}"
    ),
    _define_threshold_metric(
        name="npv", title="NPV", description=f"Negative predictive value {_OPERATING_POINT}"
    ),
    _define_threshold_metric(
        name="f1",
        title="F1",
        description="Harmonic mean of sensitivity and PPV",
        is_shown_by_default=False,
    ),
    _define_call_metric(
        name="call_rate",
        title="Confident calls",
        description="Fraction of cases with a confident (non-abstained) call",
        is_shown_by_default=True,
    ),
    _define_call_metric(
        name="called_ppv",
        title="PPV of confident calls",
        description="Positive predictive value, excluding uncertain calls",
    ),
    _define_call_metric(
        name="called_npv",
        title="NPV of confident calls",
        description="Negative predictive value, excluding uncertain calls",
    ),
    _define_call_metric(
        name="present_if_uncertain",
        title="Prevalence if uncertain",
        description="Prevalence of the finding among cases with an uncertain call",
        higher_is_better=None,
        is_comparable=False,
    ),
)
