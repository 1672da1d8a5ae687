"""Similar names and close values remain distinct."""

import numpy as np
import pandas as pd
import pytest

import heedmap
from heedmap.io.tables.headers import match_names
from heedmap.utils.files import sanitize_component
from tests.annotations.test_tables import read_boxes
from tests.cohorts import FAST_ENCODER_OPTIONS, FAST_TRAINING_OPTIONS, create_patient_bags
from tests.dataset.builders import assert_labels, build_cohort_from_text

pytestmark = pytest.mark.slow

SIMILAR_NAMES = [("T1-2", "T12"), ("ER-", "ER"), ("a/b", "a\\b"), ("a-b", "ab")]


@pytest.mark.parametrize("names", SIMILAR_NAMES)
def test_compare_keeps_similar_classes_distinct_in_any_order(names):
    bags, labels = create_patient_bags(40, effect_size=3)
    labels["kind"] = labels.pop("mass").map(dict(enumerate(names)))
    results = heedmap.Results(
        heedmap.train(bags, labels=labels, findings="kind", epochs=4).validation
    )
    expected = results.metrics["mean"]["auroc"]["value"]
    for inputs in ([results, results.predictions], [results.predictions, results]):
        table = heedmap.compare(inputs, labels=labels).table.query("metric == 'auroc'")
        assert set(table["finding"]) == {*names, "mean"}
        assert table.query("finding == 'mean'")["value"].tolist() == pytest.approx([expected] * 2)
    assert expected > 0.9


def test_compare_is_symmetric_in_its_arguments():
    bags, labels = create_patient_bags(40, scans_per_patient=2)
    first = heedmap.train(bags, labels=labels, **FAST_TRAINING_OPTIONS)
    uncalibrated = heedmap.train(bags, labels=labels, seed=1, epochs=3)
    second = heedmap.calibrate(uncalibrated, bags, labels=labels, sensitivity=0.9)

    def compare_models(*models):
        table = heedmap.compare([str(model.folder) for model in models], labels=labels).table
        return table.set_index(["results", "finding", "metric"]).sort_index()

    forward, backward = compare_models(first, second), compare_models(second, first)
    pd.testing.assert_series_equal(forward["value"], backward["value"])
    forward, backward = forward.loc[str(second.folder)], backward.loc[str(first.folder)]
    np.testing.assert_allclose(forward[["difference", "low"]], -backward[["difference", "high"]])
    np.testing.assert_allclose(forward["p"], backward["p"])


@pytest.mark.parametrize("names", SIMILAR_NAMES)
def test_missing_column_is_not_read_from_a_similar_finding(tmp_path, names):
    text = f"id,{names[1]}\na,1\nb,0"
    cohort = build_cohort_from_text(
        tmp_path, text, "a b", has_model_findings=True, findings=list(names)
    )
    assert_labels(cohort, **{names[0]: [np.nan] * 2, names[1]: [1, 0]})


@pytest.mark.parametrize("names", SIMILAR_NAMES)
def test_read_boxes_keeps_similar_findings_distinct(tmp_path, names):
    path = tmp_path / "boxes.csv"
    path.write_text(f"id,finding,x,y,w,h\na,{names[0]},1,1,2,2\na,{names[1]},5,5,2,2\n")
    boxes = read_boxes(path, ["a"], list(names))["a"]
    assert [boxes[name][0][0] for name in names] == [1, 5]


def test_long_table_keeps_stages_distinct(tmp_path):
    text = "id,finding,value\na,T1-2,1\na,T12,0\nb,T1-2,0\nb,T12,1"
    assert_labels(build_cohort_from_text(tmp_path, text, "a b"), **{"T1-2": [1, 0], "T12": [0, 1]})


def test_match_names_accepts_spelling_variants_only_if_unambiguous():
    actual = match_names(["Pleural_Thickening", "ab"], ["pleural thickening", "a-b", "a b"])
    assert actual == {"Pleural_Thickening": "pleural thickening"}


def test_export_writes_a_file_for_each_of_two_similar_findings(radiographs, tmp_path):
    labels = pd.read_csv(radiographs / "labels.csv")[:16]
    labels = labels.rename(columns={"spot": "a/b"}).assign(**{"a\\b": 1 - labels["spot"]})
    model = heedmap.train(
        radiographs / "images", labels=labels, **FAST_ENCODER_OPTIONS, **FAST_TRAINING_OPTIONS
    )
    files = heedmap.export(model.folder, to="png", out=tmp_path).files
    assert len(set(files)) == len(list(tmp_path.rglob("*.png"))) == 16 * 2 * 2
    assert "/" not in sanitize_component("a/b")


def test_findings_named_like_aggregate_rows_stay_distinct():
    bags, labels = create_patient_bags(20)
    labels = labels.assign(mean=labels["mass"], all=1 - labels.pop("mass"))
    model = heedmap.train(bags, labels=labels, findings="mean,all", **FAST_TRAINING_OPTIONS)
    metrics_table = pd.read_csv(model.validation / "paper/metrics.csv")
    comparison_table = heedmap.compare([model, model], labels=labels).table
    for table in (metrics_table, comparison_table):
        assert set(table["finding"]) == {"mean", "all", "(mean)", "(all)"}


def test_large_and_close_numbers_keep_their_precision():
    bags, labels = create_patient_bags(40)
    times = 1_700_000_001 + np.arange(40)
    dates = 20_200_101 + np.arange(40)
    labels = labels.assign(time=times, event=1, date=dates, dose=1 + 1e-6 * np.arange(40))
    model = heedmap.train(bags, labels=labels, time="time", event="event", **FAST_TRAINING_OPTIONS)
    for name in ("predictions.csv", "manifest.csv"):
        assert pd.read_csv(model.validation / name)["time"].tolist() == times.tolist()
    for column, expected_first_group in (
        ("date", "20200101 to 20200110"),
        ("dose", "1 to 1.000009"),
    ):
        groups = heedmap.evaluate(model.validation, labels=labels, by=column)["by"]
        assert [group["cases"] for group in groups.values()] == [10] * 4
        assert next(iter(groups)) == expected_first_group
