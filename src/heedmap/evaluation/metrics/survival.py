"""The patient-level concordance index of the risk scores."""

from numpy.typing import NDArray

from heedmap.evaluation.bootstrap import compute_wilson_interval
from heedmap.evaluation.metrics.spec import MetricKey, MetricSpec, MetricValues
from heedmap.tasks import SurvivalTask
from heedmap.tasks.hazards import compute_concordance_index
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.tasks.survival import aggregate_by_patient


def _compute_values(
    task: SurvivalTask, predictions: LabeledPredictions, weights: NDArray
) -> MetricValues:
    rows, risk, _ = aggregate_by_patient(predictions)
    times, events = predictions.labels[rows].T
    folds = predictions.select_rows(rows).folds
    c_index = compute_concordance_index(risk, times, events, weights[:, rows], folds)
    return {(task.findings[0], "c_index"): c_index}


def _count_patients(task: SurvivalTask, predictions: LabeledPredictions) -> dict[MetricKey, float]:
    has_event = predictions.labels[:, 1] == 1
    return {(task.findings[0], "c_index"): 2 * predictions.count_patients(has_event)}


C_INDEX = MetricSpec(
    name="c_index",
    title="C-index",
    description="Concordance index: fraction of comparable patient pairs in which the patient "
    "with the higher predicted risk has the event first",
    task_type=SurvivalTask,
    compute=_compute_values,
    compute_interval=compute_wilson_interval,
    null_value=0.5,
    is_shown_by_default=True,
    count_patients=_count_patients,
)
