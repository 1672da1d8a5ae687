"""The contract of `MetricSpec`, checked on every registered metric."""

import numpy as np
import pytest
from scipy.special import softmax

from heedmap.evaluation.bootstrap import is_interval
from heedmap.evaluation.measurement import compute_metrics
from heedmap.evaluation.metrics import METRICS
from heedmap.storage.schemas.metrics import MetricsFile
from heedmap.tasks import MultiClassTask, MultiLabelTask, RegressionTask, SurvivalTask
from heedmap.tasks.labeled_predictions import LabeledPredictions

TASKS = [
    MultiLabelTask(("a", "b", "c")),
    MultiClassTask(("a", "b", "c")),
    RegressionTask(("a",)),
    SurvivalTask(("a",)),
]
CASE_COUNT = 300

pytestmark = pytest.mark.parametrize("spec", METRICS.values(), ids=METRICS)


def simulate_metric(spec, skill):
    """Return every interval of a metric. `skill` is 0 for random predictions, 1 for accurate."""
    task = next(task for task in TASKS if isinstance(task, spec.task_type))
    generator = np.random.default_rng(0)
    signal, noise = generator.standard_normal((2, CASE_COUNT, len(task.findings)))
    estimate = skill * signal + 0.3 * noise
    labels = signal if isinstance(task, RegressionTask) else np.hstack([np.exp(-signal), noise < 1])
    if isinstance(task, MultiLabelTask):
        estimate, labels = softmax(3 * estimate, axis=1), np.eye(3)[signal.argmax(1)]
    call = np.select([estimate > 0.5, estimate < 0.2], ["positive", "negative"], "uncertain")
    hits = (generator.random((2, *estimate.shape)) < 0.2 + 0.6 * skill).astype(float)
    predictions = LabeledPredictions(
        estimate=estimate,
        low=estimate - 0.5,
        high=estimate + 0.5,
        threshold=np.full(estimate.shape, 1 / 3),
        call=call,
        labels=labels,
        patients=np.arange(CASE_COUNT),
        localization_by_metric={spec.name: hits} if spec.required_input == "annotations" else {},
    )
    metrics = compute_metrics(task, predictions)
    MetricsFile.model_validate(metrics)
    sections = [metrics, metrics["mean"], *metrics["findings"].values()]
    return [section[spec.name] for section in sections if is_interval(section.get(spec.name))]


def test_metric_lies_in_its_interval_and_its_range(spec):
    intervals = simulate_metric(spec, skill=1)
    minimum, maximum = spec.value_range
    assert intervals
    for interval in intervals:
        assert minimum <= interval["low"] < interval["value"] < interval["high"] <= maximum


def test_metric_matches_its_declared_direction_and_null_value(spec):
    unskilled, skilled = (simulate_metric(spec, skill)[0] for skill in (0, 1))
    if spec.higher_is_better is not None:
        assert (skilled["value"] > unskilled["value"]) == spec.higher_is_better
    if spec.null_value is not None:
        assert unskilled["low"] <= spec.null_value < skilled["low"]
