"""Cohort means of the per-case metrics from `evaluation.localization`."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from heedmap.evaluation.bootstrap import compute_wilson_interval
from heedmap.evaluation.metrics.spec import MetricKey, MetricSpec, MetricValues
from heedmap.tasks import Task
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.tasks.ranking import divide_or_nan


def _select_subsets(task: Task, predictions: LabeledPredictions) -> dict[MetricKey, NDArray]:
    return {
        (finding, name): is_defined
        for name, (heatmap_values, _) in predictions.localization_by_metric.items()
        for finding, is_defined in zip(task.findings, ~np.isnan(heatmap_values.T), strict=True)
        if is_defined.any()
    }


def _compute_values(task: Task, predictions: LabeledPredictions, weights: NDArray) -> MetricValues:
    values: MetricValues = {}
    for (finding, name), is_defined in _select_subsets(task, predictions).items():
        column = task.findings.index(finding)
        case_values = predictions.localization_by_metric[name][0, is_defined, column]
        values[finding, name] = divide_or_nan(
            weights[:, is_defined] @ case_values, weights @ is_defined
        )
    return values


_define_metric = partial(
    MetricSpec,
    task_type=Task,
    compute=_compute_values,
    compute_interval=compute_wilson_interval,
    required_input="annotations",
    is_shown_by_default=True,
    select_subsets=_select_subsets,
)
SPECS = (
    _define_metric(
        name="pointing",
        title="Pointing",
        description="Pointing game accuracy: fraction of cases in which the heatmap's peak lies "
        "within an annotated box, mask or polygon",
    ),
    _define_metric(
        name="dice",
        title="Dice",
        description="Dice coefficient between the mask and the heatmap in the peak's slice, "
        "thresholded midway between its median and maximum",
    ),
    _define_metric(
        name="slice_auroc",
        title="Slice AUROC",
        description="Slice-level AUROC, averaged over positive scans",
    ),
    _define_metric(
        name="tile_auroc",
        title="Tile AUROC",
        description="Tile-level AUROC, averaged over positive slides",
    ),
)
