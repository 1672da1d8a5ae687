"""The contract of every registered task."""

from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import heedmap
from heedmap.evaluation.metrics import select_metrics
from heedmap.io.tables.table import Table
from heedmap.options import TableOptions
from heedmap.tasks import TASK_TYPES_BY_NAME, Task
from tests.cohorts import create_patient_bags

TRAINING_OPTIONS = {
    "multilabel": {"findings": "mass"},
    "multiclass": {"findings": "kind"},
    "regression": {"regress": "size"},
    "survival": {"time": "days", "event": "died"},
}

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", TASK_TYPES_BY_NAME, scope="module")]


@pytest.fixture(scope="module")
def training_run(name):
    bags, labels = create_patient_bags(80, effect_size=3)
    signal = np.array([bag.values[:, 0].mean() for bag in bags.values()])
    labels = labels.assign(
        kind=np.where(labels["mass"], "solid", "cystic"), size=signal, days=np.exp(-signal), died=1
    )
    return heedmap.train(bags, labels=labels, folds=2, epochs=15, **TRAINING_OPTIONS[name]), bags


def test_task_trains_and_reports_its_metrics(name, training_run):
    model, _ = training_run
    task = model.task
    results = heedmap.Results(model.validation)
    assert type(task) is TASK_TYPES_BY_NAME[name] and task.chance_level_findings == []
    registered_names = {spec.name for spec in select_metrics(task)}
    assert (
        {*task.summary_metrics, task.skill_metric}
        <= results.metrics["mean"].keys()
        <= registered_names
    )
    assert task.description.loss in (results.folder / "paper/methods.md").read_text()


def test_task_round_trips_through_storage(training_run):
    model, bags = training_run
    loaded = heedmap.load(model.folder)
    added_names = {field.name for field in fields(model.task)} - {
        field.name for field in fields(Task)
    }
    assert loaded.task == model.task and added_names == set(model.task.setting_keys)
    expected, actual = (
        candidate.predict(bags, evidence="none").predictions for candidate in (model, loaded)
    )
    pd.testing.assert_frame_equal(actual, expected)


def test_targets_round_trip_through_cells(training_run):
    model, _ = training_run
    task = model.task
    expected = heedmap.Results(model.validation).table.labels
    table = Table(Path("manifest.csv"), task.format_target_cells(expected), range(len(expected)))
    np.testing.assert_array_equal(task.parse_targets(table, TableOptions())[0], expected)
