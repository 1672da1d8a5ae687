"""Every reported metric, recomputed from `predictions.csv` with scikit-learn, SciPy or lifelines.

The references apply the documented conventions: ranking metrics are computed within folds, and
survival metrics per patient. The folds' thresholds come from `results.json`.
"""

import json
import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter
from lifelines.statistics import logrank_test
from lifelines.utils import concordance_index
from scipy.stats import binned_statistic
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

import heedmap
from heedmap.evaluation.bootstrap import is_interval
from tests.cohorts import create_patient_bags

pytestmark = pytest.mark.slow

TASK_OPTIONS = {
    "multilabel": {"findings": "mass,edema", "covariates": "sex"},
    "multiclass": {"findings": "grade"},
    "regression": {"regress": "size", "covariates": "sex"},
    "survival": {"time": "days", "event": "died", "covariates": "sex"},
}
GRADES = ["mild", "moderate", "severe"]


class Cohort(NamedTuple):
    bags: dict
    table: pd.DataFrame


@pytest.fixture(scope="module")
def cohort():
    """150 patients with two scans each, from five hospitals. Some labels are unknown."""
    bags, table = create_patient_bags(150, scans_per_patient=2)
    generator = np.random.default_rng(1)
    scan_means = np.array([bag.values.mean(0) for bag in bags.values()])
    patient_means = scan_means.reshape(150, 2, -1).mean(1)
    is_male = generator.random(150) < 0.5
    severity = patient_means[:, 1] + is_male + generator.normal(0, 0.4, 150)
    patient_columns = {
        "sex": np.where(is_male, "M", "F"),
        "hospital": generator.integers(5, size=150),
        "edema": np.where(generator.random(150) < 0.1, np.nan, severity > 1),
        "grade": pd.qcut(severity, 3, GRADES).astype(str),
        "size": 50 + 10 * severity,
        "days": np.ceil(100 * generator.exponential(np.exp(-2 * severity))),
        "died": generator.random(150) < 0.7,
    }
    case_columns = {name: np.repeat(values, 2) for name, values in patient_columns.items()}
    return Cohort(bags, table.assign(**case_columns))


@pytest.fixture(scope="module", params=TASK_OPTIONS)
def results(request, cohort):
    model = heedmap.train(cohort.bags, labels=cohort.table, epochs=6, **TASK_OPTIONS[request.param])
    heedmap.evaluate(model.validation, labels=cohort.table, by="sex")
    return heedmap.Results(model.validation)


def read_predictions(results, filename="predictions.csv", thresholds=None):
    rows = pd.read_csv(results.folder / filename, float_precision="round_trip")
    columns = rows["finding"].map(results.info.findings.index)
    thresholds = np.array(thresholds or results.info.thresholds)
    return rows.assign(threshold=thresholds[rows["fold"], columns])


def average_over_folds(rows, compute_value, compute_weight):
    folds = [fold for _, fold in rows.groupby("fold") if compute_weight(fold)]
    return np.average([*map(compute_value, folds)], weights=[*map(compute_weight, folds)])


def count_label_pairs(rows):
    return rows["label"].sum() * (1 - rows["label"]).sum()


def count_comparable_pairs(rows):
    time, event = rows["time"].to_numpy(), rows["event"].to_numpy() == 1
    is_later = (time > time[:, None]) | ((time == time[:, None]) & ~event)
    return np.sum(event[:, None] & is_later)


def compute_confusion_metrics(rows):
    label, predicted, call = rows["label"], rows["predicted"], rows["call"]
    return {
        "sensitivity": reference.recall_score(label, predicted),
        "specificity": reference.recall_score(label, predicted, pos_label=0),
        "ppv": reference.precision_score(label, predicted, zero_division=np.nan),
        "npv": reference.precision_score(label, predicted, pos_label=0, zero_division=np.nan),
        "call_rate": (call != "uncertain").mean(),
        "called_ppv": label[call == "positive"].mean(),
        "called_npv": 1 - label[call == "negative"].mean(),
        "present_if_uncertain": label[call == "uncertain"].mean(),
    }


def compute_binary_metrics(rows):
    label, probability = rows["label"], rows["probability"]
    bin_errors = binned_statistic(probability, probability - label, "sum", 10, (0, 1)).statistic
    return compute_confusion_metrics(rows) | {
        "auroc": average_over_folds(
            rows,
            lambda fold: reference.roc_auc_score(fold["label"], fold["probability"]),
            count_label_pairs,
        ),
        "average_precision": average_over_folds(
            rows,
            lambda fold: reference.average_precision_score(fold["label"], fold["probability"]),
            lambda fold: fold["label"].sum() * bool(count_label_pairs(fold)),
        ),
        "f1": reference.f1_score(label, rows["predicted"]),
        "brier": reference.brier_score_loss(label, probability),
        "prevalence_brier": reference.brier_score_loss(label, np.full(len(label), label.mean())),
        "calibration_error": np.abs(bin_errors).sum() / len(label),
    }


def compute_class_metrics(rows):
    true_classes, predicted_classes = (
        rows[rows[name] == 1]["finding"].map(GRADES.index) for name in ("label", "predicted")
    )
    return {
        "accuracy": reference.accuracy_score(true_classes, predicted_classes),
        "balanced_accuracy": reference.balanced_accuracy_score(true_classes, predicted_classes),
        "f1": reference.f1_score(true_classes, predicted_classes, average="macro"),
        "kappa": reference.cohen_kappa_score(true_classes, predicted_classes, weights="quadratic"),
        "call_rate": (rows[rows["predicted"]]["call"] != "uncertain").mean(),
    }


def group_by_patient(rows):
    return rows.groupby("group")[["fold", "time", "event", "value", "threshold"]].mean()


def compute_expected_metrics(task_name, rows):
    """Return each metric by (finding, name), where the finding may be "mean" or "all"."""
    pooled_metrics = {}
    if task_name == "survival":
        c_index = average_over_folds(
            group_by_patient(rows),
            lambda fold: concordance_index(fold["time"], -fold["value"], fold["event"]),
            count_comparable_pairs,
        )
        metrics_by_finding = {"died": {"c_index": c_index}}
    elif task_name == "regression":
        metrics_by_finding = {
            "size": {
                "mae": reference.mean_absolute_error(rows["label"], rows["value"]),
                "r2": reference.r2_score(rows["label"], rows["value"]),
                "coverage": rows["label"].between(rows["low"], rows["high"]).mean(),
            }
        }
    else:
        max_probability = rows.groupby("case")["probability"].transform("max")
        threshold = max_probability if task_name == "multiclass" else rows["threshold"]
        rows = rows.assign(predicted=rows["probability"] >= threshold).dropna(subset="label")
        metrics_by_finding = {
            name: compute_binary_metrics(finding_rows)
            for name, finding_rows in rows.groupby("finding")
        }
        pooled_metrics = compute_confusion_metrics(rows)
        pooled_metrics |= compute_class_metrics(rows) if task_name == "multiclass" else {}
    metrics_by_finding |= {
        "mean": pd.DataFrame(metrics_by_finding).mean(axis=1).to_dict(),
        "all": pooled_metrics,
    }
    return {
        (finding, name): value
        for finding, values in metrics_by_finding.items()
        for name, value in values.items()
    }


def compute_expected_covariate_metrics(task, rows):
    covariate_rows = rows.assign(**{task.estimate_kind: rows["covariates_alone"]})
    return compute_expected_metrics(task.name, covariate_rows)


def compute_expected_metrics_with_gain(task, rows):
    expected = compute_expected_metrics(task.name, rows)
    if "covariates_alone" in rows:
        baseline = compute_expected_covariate_metrics(task, rows)
        for finding in (*task.findings, "mean"):
            key = finding, task.skill_metric
            expected[finding, "scan_gain"] = expected[key] - baseline[key]
    return {key: value for key, value in expected.items() if not np.isnan(value)}


def collect_values(metrics):
    sections = metrics["findings"] | {"mean": metrics["mean"], "all": metrics}
    return {
        (finding, name): metric["value"]
        for finding, section in sections.items()
        for name, metric in section.items()
        if is_interval(metric) and metric["value"] is not None
    }


def read_page_data(results):
    match = re.search(r'<script id="data"[^>]*>(.*?)</script>', results.report.read_text())
    return json.loads(match[1])


def test_metrics_json_and_csv_match_the_references(results, cohort):
    metrics, task = results.metrics, results.info.task
    rows = read_predictions(results)
    sex = rows["case"].map(cohort.table.set_index("id")["sex"])
    site_rows = read_predictions(
        results, "checks/unseen_sites.csv", results.info.checks["unseen_sites"]
    )
    csv_rows = pd.read_csv(results.folder / "paper/metrics.csv").dropna(subset="value")
    csv_values = csv_rows.set_index(["part", "finding", "metric"])["value"]
    for subset_name, subset_metrics, subset_rows in [
        ("all", metrics, rows),
        ("unseen_sites", metrics["unseen_sites"], site_rows),
        ("sex = F", metrics["by"]["F"], rows[sex == "F"]),
    ]:
        expected = compute_expected_metrics_with_gain(task, subset_rows)
        assert collect_values(subset_metrics) == pytest.approx(expected)
        assert csv_values[subset_name].to_dict() == pytest.approx(expected)
        expected_counts = tuple(subset_rows[["case", "group"]].nunique())
        assert (subset_metrics["cases"], subset_metrics["patients"]) == expected_counts
    assert csv_rows["value"].between(csv_rows["low"], csv_rows["high"]).all()
    if "covariates_alone" in rows:
        expected = compute_expected_covariate_metrics(task, rows)
        actual = collect_values(metrics["baselines"]["covariates"])
        assert actual and actual == pytest.approx({key: expected[key] for key in actual})


def test_report_and_compare_show_the_values_of_metrics_json(results, cohort):
    expected = collect_values(results.metrics)
    (page,) = read_page_data(results)["splits"]
    page["findings"] = dict(zip(results.info.findings, page["findings"], strict=True))
    assert collect_values(page) == expected
    table = results.predictions[["case", "finding", results.info.task.estimate_kind]]
    comparison = heedmap.compare([table, results], labels=cohort.table).table
    assert comparison["results"].nunique() == 2 and (comparison["difference"] == 0).all()
    for row in comparison.itertuples():
        assert row.value == pytest.approx(expected[row.finding, row.metric])


@pytest.mark.parametrize("results", ["multilabel", "multiclass"], indirect=True)
def test_curves_and_denominators_match_the_references(results):
    rows = read_predictions(results).dropna(subset="label")
    csv_rows = pd.read_csv(results.folder / "paper/metrics.csv").query("part == 'all'")
    counts = csv_rows.set_index(["finding", "metric"])["cases"]
    curves_by_finding = read_page_data(results)["splits"][0]["curves"]
    for finding, curves in zip(results.info.findings, curves_by_finding, strict=True):
        metrics = results.metrics["findings"][finding]
        finding_rows = rows[rows["finding"] == finding]
        for curve, name in (("roc", "auroc"), ("precision", "average_precision")):
            area = reference.auc(*np.transpose(curves[curve]))
            assert area == pytest.approx(metrics[name]["value"], abs=0.005)
        expected = calibration_curve(finding_rows["label"], finding_rows["probability"], n_bins=10)
        actual = np.transpose(curves["calibration"])[1::-1]
        np.testing.assert_allclose(actual, expected, atol=1e-3)
        assert counts[finding, "ppv"] == len(finding_rows)
        assert counts[finding, "called_npv"] == (finding_rows["call"] == "negative").sum()
        assert metrics["positives"] == finding_rows["label"].sum()
    assert results.metrics["doubt"]["called"] == pytest.approx(
        results.metrics["call_rate"]["value"]
    )


@pytest.mark.parametrize("results", ["multiclass"], indirect=True)
def test_confusion_matrix_matches_scikit_learn(results, cohort):
    true_classes = cohort.table.set_index("id")["grade"][results.cases.index]
    expected = reference.confusion_matrix(true_classes, results.cases["predicted"], labels=GRADES)
    assert results.metrics["confusion"] == expected.tolist()


@pytest.mark.parametrize("results", ["survival"], indirect=True)
def test_survival_curves_and_covariate_baseline_match_lifelines(results, cohort):
    patients = group_by_patient(read_predictions(results))
    actual = results.metrics["findings"]["died"]
    is_high_risk = patients["value"] >= patients["threshold"]
    high_risk, low_risk = patients[is_high_risk], patients[~is_high_risk]
    expected_p = logrank_test(
        high_risk["time"], low_risk["time"], high_risk["event"], low_risk["event"]
    ).p_value
    assert actual["log_rank_p"] == pytest.approx(expected_p)
    for name, group in (("high", high_risk), ("low", low_risk)):
        curve = actual["risk_groups"][name]
        expected = KaplanMeierFitter().fit(group["time"], group["event"]).predict(curve["time"])
        np.testing.assert_allclose(curve["survival"], expected, atol=1e-6)
    # Differences between the folds' coefficients must not break the ties of a binary covariate.
    table = cohort.table.drop_duplicates("patient")
    expected_c_index = concordance_index(table["days"], table["sex"] == "F", table["died"])
    actual_c_index = results.metrics["baselines"]["covariates"]["mean"]["c_index"]["value"]
    assert actual_c_index == pytest.approx(expected_c_index, abs=0.015)


def test_finding_is_chance_level_without_gain_over_a_strong_covariate(caplog):
    bags, table = create_patient_bags(120, effect_size=0)
    table["age"] = 60 + 15 * table["mass"] + np.random.default_rng(0).normal(0, 8, 120)
    model = heedmap.train(bags, labels=table, covariates="age", epochs=4)
    metrics = heedmap.Results(model.validation).metrics["findings"]["mass"]
    assert metrics["auroc"]["low"] > 0.6 and metrics["scan_gain"]["p"] > 0.05
    assert (metrics["beats_chance"], model.task.chance_level_findings) == (False, ["mass"])
    for expected_text in (
        "Gain of the scan",
        "covariates alone",
        "sensitivity",
        "100% of calls are uncertain",
    ):
        assert expected_text in caplog.text
