"""The metric registry, in the order of the report's columns."""

from heedmap.evaluation.metrics import (
    calibration,
    confusion,
    localization,
    multiclass,
    ranking,
    regression,
    survival,
)
from heedmap.evaluation.metrics.spec import MetricSpec
from heedmap.tasks import Task

METRICS = {
    spec.name: spec
    for spec in (
        ranking.AUROC,
        survival.C_INDEX,
        *regression.SPECS,
        *localization.SPECS,
        ranking.AVERAGE_PRECISION,
        *confusion.SPECS,
        *multiclass.SPECS,
        *calibration.SPECS,
    )
}


def select_metrics(task: Task) -> list[MetricSpec]:
    return [spec for spec in METRICS.values() if isinstance(task, spec.task_type)]


def list_metric_names(*required_inputs: str) -> list[str]:
    """Return the names of the metrics whose `required_input` is in `required_inputs`."""
    return [name for name, spec in METRICS.items() if spec.required_input in required_inputs]
