"""Discrimination metrics, AUROC and average precision, computed within folds."""

from functools import partial

from numpy.typing import NDArray

from heedmap.evaluation.bootstrap import compute_wilson_interval
from heedmap.evaluation.metrics.spec import FindingSample, MetricKey, MetricSpec, apply_per_finding
from heedmap.tasks import MultiLabelTask
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.tasks.ranking import compute_effective_sample_size, compute_ranking_metrics


@apply_per_finding
def _compute_values(sample: FindingSample) -> dict[str, NDArray]:
    areas = compute_ranking_metrics(sample.estimate, sample.labels, sample.folds, sample.weights)
    return dict(zip(("auroc", "average_precision"), areas, strict=True))


def _count_patients(
    task: MultiLabelTask, predictions: LabeledPredictions
) -> dict[MetricKey, float]:
    counts: dict[MetricKey, float] = {}
    for finding, labels in zip(task.findings, predictions.labels.T, strict=True):
        positive_count = predictions.count_patients(labels == 1)
        negative_count = predictions.count_patients(labels == 0)
        counts[finding, "average_precision"] = positive_count
        counts[finding, "auroc"] = compute_effective_sample_size(positive_count, negative_count)
    return counts


_define_metric = partial(
    MetricSpec,
    task_type=MultiLabelTask,
    compute=_compute_values,
    compute_interval=compute_wilson_interval,
    count_patients=_count_patients,
)
AUROC = _define_metric(
    name="auroc",
    title="AUROC",
    description="Area under the ROC curve",
    null_value=0.5,
    is_shown_by_default=True,
)
AVERAGE_PRECISION = _define_metric(
    name="average_precision",
    title="Average precision",
    description="Area under the precision–recall curve",
)
