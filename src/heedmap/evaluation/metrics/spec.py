"""The interface that every metric implements."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heedmap.evaluation.bootstrap import BootstrapDistribution
from heedmap.tasks import Task
from heedmap.tasks.labeled_predictions import LabeledPredictions

type MetricKey = tuple[str | None, str]
"""`(finding, metric_name)`. The finding is None for a value that pools all findings."""

type MetricValues = dict[MetricKey, NDArray]
"""Arrays of shape (resamples,), with NaN where the metric is undefined."""

type MetricFunction = Callable[[Any, LabeledPredictions, NDArray], MetricValues]
"""`(task, predictions, weights) -> values`.

`task` is an instance of the spec's `task_type`. `weights` has shape (resamples, cases) and holds
the multiplicity of each case in each bootstrap resample.
"""


def _return_empty_dict(task: Task, predictions: LabeledPredictions) -> dict[MetricKey, Any]:
    return {}


@dataclass(frozen=True, kw_only=True)
class MetricSpec:
    """The definition of a metric. Add an instance to `METRICS` to register it.

    Several specs may share a `compute`, `count_patients` or `select_subsets` function that returns
    the entries of all of them. A shared function is called once, not once per spec.

    Args:
        name: The metric's key in `metrics.json`.
        title: Its column header in the report.
        description: Its tooltip in the report.
        task_type: The `Task` class that it applies to, including subclasses.
        compute: Returns its value on each bootstrap resample. See `MetricFunction`, and
            `apply_per_finding` for a metric that is defined on a single finding.
        compute_interval: `(distribution, value_range) -> (low, high)`, the limits of the 95%
            confidence interval.
        value_range: `(minimum, maximum)` of its possible values. A bound may be infinite.
        higher_is_better: Its direction, or None for a descriptive statistic that has none.
        null_value: Its value for a model without skill, or None if that is not constant.
        required_input: What it needs in addition to the labels. An external prediction table
            provides only "estimates".
        is_comparable: Whether `compare` tests its difference between prediction sets.
        is_shown_by_default: Whether the report shows its column by default.
        count_patients: `(task, predictions)` to the effective sample size, in patients, by
            `MetricKey`. An omitted key defaults to the patient count of the metric's cases.
        select_subsets: `(task, predictions)` to a boolean mask of the cases on which it is defined,
            by `MetricKey`. A mask has shape (cases,), or (cases, findings) for a value that pools
            the findings. An omitted key defaults to all labeled cases.
    """

    name: str
    title: str
    description: str
    task_type: type[Any]
    compute: MetricFunction
    compute_interval: Callable[[BootstrapDistribution, tuple[float, float]], tuple[float, float]]
    value_range: tuple[float, float] = (0, 1)
    higher_is_better: bool | None = True
    null_value: float | None = None
    required_input: Literal["estimates", "thresholds", "calls", "annotations"] = "estimates"
    is_comparable: bool = True
    is_shown_by_default: bool = False
    count_patients: Callable[[Any, LabeledPredictions], dict[MetricKey, float]] = _return_empty_dict
    select_subsets: Callable[[Any, LabeledPredictions], dict[MetricKey, NDArray]] = (
        _return_empty_dict
    )


class FindingSample(NamedTuple):
    """The cases that have a label for one finding.

    Attributes:
        weights: (resamples, cases), the multiplicity of each case in each bootstrap resample.
        estimate: (cases,), the predicted probability or value.
        labels: (cases,), without NaN.
        folds: (cases,), the index of the model that predicted each case, or None for one model.
    """

    weights: NDArray
    estimate: NDArray
    labels: NDArray
    folds: NDArray | None


def apply_per_finding(compute: Callable[[FindingSample], dict[str, NDArray]]) -> MetricFunction:
    """Decorate a single-finding metric function for use as `MetricSpec.compute`.

    Args:
        compute: Maps a `FindingSample` to arrays of shape (resamples,), by metric name.

    Returns:
        A function that calls `compute` for each finding that has at least one label.
    """

    def compute_all_findings(
        task: Task, predictions: LabeledPredictions, weights: NDArray
    ) -> MetricValues:
        values: MetricValues = {}
        for column, finding in enumerate(task.findings):
            is_labeled = ~np.isnan(predictions.labels[:, column])
            if is_labeled.any():
                sample = FindingSample(
                    weights if is_labeled.all() else weights[:, is_labeled],
                    predictions.estimate[is_labeled, column],
                    predictions.labels[is_labeled, column],
                    None if predictions.folds is None else predictions.folds[is_labeled],
                )
                values |= {(finding, name): array for name, array in compute(sample).items()}
        return values

    return compute_all_findings
