"""Multiclass, survival and regression tasks and covariates, from the label table to the report."""

import numpy as np
import pandas as pd
import pytest
from lifelines.utils import concordance_index
from sklearn import metrics as sk

import heedmap
from tests.cohorts import run_cli, save_table
from tests.report.browser import open_case, open_monitored_page

pytestmark = pytest.mark.slow

SURVIVAL_OPTIONS = {"time": "months", "event": "died"}


@pytest.fixture(scope="module")
def cohort():
    """Two bags per patient. Instances 3 to 5 encode severity. Age and sex add to the targets."""
    generator = np.random.default_rng(0)
    patient_count = 150
    severity = generator.normal(size=patient_count)
    age = generator.normal(60, 10, patient_count)
    sex = generator.choice(["F", "M"], patient_count)
    times = generator.exponential(30 * np.exp(-1.2 * severity - 0.1 * (age - 60)))
    censoring_times = generator.uniform(5, 90, patient_count)
    table = pd.DataFrame(
        {
            "patient": [f"p{index}" for index in range(patient_count)],
            "months": np.minimum(times, censoring_times).round(1),
            "died": (times < censoring_times).astype(int),
            "size": (
                5000 + 400 * severity + 600 * (sex == "M") + generator.normal(0, 100, patient_count)
            ).round(1),
            "grade": pd.cut(severity, [-9, -0.5, 0.5, 9], labels=["normal", "mild", "severe"]),
            "age": np.where(np.arange(patient_count) % 15, age.round(), np.nan),
            "sex": sex,
        }
    ).loc[np.arange(2 * patient_count) // 2]
    table = table.reset_index(drop=True).assign(
        slide_id=[f"s{index:03}" for index in range(2 * patient_count)]
    )
    features = generator.normal(size=(len(table), 12, 8)).astype(np.float32)
    features[:, 3:6, 0] += 4 + 1.5 * severity.repeat(2)[:, None]
    coords = 256 * np.indices((4, 3)).reshape(2, -1).T
    bags = {
        slide_id: heedmap.Features(bag_features, coords)
        for slide_id, bag_features in zip(table["slide_id"], features, strict=True)
    }
    return bags, table


def train_model(cohort, **options):
    model = heedmap.train(cohort[0], labels=cohort[1], **options)
    return model, heedmap.Results(model.validation)


@pytest.fixture(scope="module")
def multiclass(cohort):
    return train_model(cohort, findings="grade")


@pytest.fixture(scope="module")
def survival(cohort):
    return train_model(cohort, **SURVIVAL_OPTIONS, covariates="age")


@pytest.fixture(scope="module")
def regression(cohort):
    return train_model(cohort, regress="size", covariates=["sex"])


def test_multiclass_predicts_one_class_and_matches_sklearn_metrics(cohort, multiclass):
    results = multiclass[1]
    class_order = ["normal", "mild", "severe"]
    rows = results.predictions
    predicted = results.cases["predicted"]
    top_rows = rows.loc[rows.groupby("case")["probability"].idxmax()].set_index("case")
    assert top_rows["finding"].equals(predicted.rename("finding"))
    assert set(top_rows["call"]) == {"positive", "uncertain"}
    assert (rows["call"] == "positive").sum() == (top_rows["call"] == "positive").sum()
    labels = cohort[1].set_index("slide_id")["grade"][predicted.index].astype(str)
    metrics = results.metrics
    assert metrics["confusion"] == sk.confusion_matrix(labels, predicted).tolist()
    for name, expected in {
        "accuracy": sk.accuracy_score(labels, predicted),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, predicted),
        "f1": sk.f1_score(labels, predicted, average="macro"),
        "kappa": sk.cohen_kappa_score(labels, predicted, labels=class_order, weights="quadratic"),
    }.items():
        assert metrics[name]["value"] == pytest.approx(expected)
        assert 0.5 < metrics[name]["low"] < expected < metrics[name]["high"]


def test_survival_evaluates_per_patient_and_localizes_risk(survival):
    results = survival[1]
    rows = results.predictions
    metrics = results.metrics["findings"]["died"]
    assert len(rows) == 300 and "probability" not in rows
    patients = rows.groupby("group")[["value", "time", "event", "covariates_alone"]].mean()
    expected_c_index, expected_baseline_c_index = (
        concordance_index(patients["time"], -patients[name], patients["event"])
        for name in ("value", "covariates_alone")
    )
    # Approximate, since heedmap compares only pairs within a fold.
    assert metrics["c_index"]["value"] == pytest.approx(expected_c_index, abs=0.02)
    baseline = results.metrics["baselines"]["covariates"]["mean"]["c_index"]
    assert baseline["value"] == pytest.approx(expected_baseline_c_index, abs=0.02)
    assert metrics["scan_gain"]["low"] > 0 and metrics["beats_chance"]
    assert expected_c_index > expected_baseline_c_index + 0.05 > 0.7
    assert np.ptp(rows.groupby("fold")["event"].sum()) <= 4
    high, low = metrics["risk_groups"].values()
    assert high["patients"] + low["patients"] == 150 and metrics["log_rank_p"] < 1e-4
    assert high["survival"][-1] < low["survival"][-1]
    highest_risk_cases = rows.nlargest(40, "value")["case"]
    assert (
        np.mean([3 <= results[case].where.score.argmax() < 6 for case in highest_risk_cases]) > 0.9
    )


def test_regression_predicts_in_target_units_with_calibrated_interval(regression):
    rows = regression[1].predictions
    metrics = regression[1].metrics["findings"]["size"]
    assert metrics["mae"]["value"] == pytest.approx(
        sk.mean_absolute_error(rows["label"], rows["value"])
    )
    assert metrics["r2"]["value"] == pytest.approx(sk.r2_score(rows["label"], rows["value"]))
    assert metrics["r2"]["value"] > 0.75
    assert 0.86 < rows["label"].between(rows["low"], rows["high"]).mean() < 0.96
    assert max(np.abs(case.where.score.max()) for case in regression[1].values()) < 10


def test_predict_reads_covariates_from_table_and_reports_their_terms(cohort, regression, tmp_path):
    regression[0].save(tmp_path / "run")
    model, bag = heedmap.load(tmp_path / "run"), cohort[0]["s000"]
    cases = dict.fromkeys(["a", "b", "c", "d"], bag)
    table = pd.DataFrame({"id": ["a", "b", "c"], "Sex": ["m", "F", None]})
    results = model.predict(cases, table=table)
    assert [case for case, _ in results.failed] == ["d"]
    male, female, unknown = results.values()
    assert male.value - female.value == pytest.approx(600, abs=100)
    assert female.value < unknown.value < male.value
    assert male.where.terms["sex"] - female.where.terms["sex"] == pytest.approx(
        male.value - female.value
    )
    assert male.where.evidence.sum(0) + male.where.bias == pytest.approx(male.value)
    np.testing.assert_allclose(male.where.score, female.where.score, atol=1e-4)
    for covariate_table, message in [
        (None, 'requires the covariates "sex"'),
        (table[["id"]].assign(age=1), 'expected a column named "sex"'),
        (table.assign(Sex=["male", "female", "male"]), "as in training"),
    ]:
        with pytest.raises(heedmap.HeedmapError, match=message):
            model.predict(cases, table=covariate_table)


@pytest.mark.parametrize("options", [SURVIVAL_OPTIONS, {"regress": "months"}])
def test_train_does_not_leak_test_targets_or_covariates(cohort, options):
    table = cohort[1].assign(split=["train"] * 240 + ["test"] * 60)
    modified_table = table.copy()
    modified_table.loc[242:, ["months", "died", "age"]] = 500, 1, 5
    expected, actual = (
        train_model(
            (cohort[0], label_table), splits="split", covariates="age", epochs=2, **options
        )[1]
        for label_table in (table, modified_table)
    )
    pd.testing.assert_frame_equal(
        expected.predictions[:2], actual.predictions[:2], check_dtype=False
    )
    assert expected.info.thresholds == actual.info.thresholds


def test_survival_results_are_reproduced_by_evaluate_and_from_manifest(cohort, survival, tmp_path):
    expected_metrics = survival[1].metrics
    survival[0].save(tmp_path / "run")
    text_labels = cohort[1].assign(died=cohort[1]["died"].map({0: "Alive", 1: "1:DECEASED"}))
    stdout = run_cli(
        "evaluate", tmp_path / "run", "--labels", save_table(text_labels, tmp_path / "labels.csv")
    ).stdout
    assert "C-index" in stdout and "covariates alone" in stdout
    assert heedmap.Results(tmp_path / "run").metrics["findings"] == expected_metrics["findings"]
    manifest = heedmap.inspect(
        cohort[0], labels=cohort[1], **SURVIVAL_OPTIONS, covariates="age"
    ).manifest
    assert list(manifest)[-3:] == ["months", "died", "age"]
    retrained_results = train_model((cohort[0], manifest), **SURVIVAL_OPTIONS, covariates="age")[1]
    pd.testing.assert_frame_equal(retrained_results.predictions, survival[1].predictions)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (["months", "died"], {}, '--time "months" --event "died"'),
        (["months", "died", "grade"], {"findings": "died"}, "--time"),
        (["age"], {"findings": "age"}, '--regress "age"'),
        (["size"], {}, "--regress"),
        (["months"], {"time": "months"}, "both --time and --event"),
        (["months", "grade"], {"time": "months", "event": "grade"}, "expected an event indicator"),
        (["size"], {"regress": "size", "covariates": "size"}, "is the prediction target"),
        (
            ["size"],
            {"regress": "size", "covariates": "patient"},
            "expected numbers, or 1 to 100 categories",
        ),
    ],
)
def test_inspect_rejects_ambiguous_or_invalid_task_options(cohort, columns, options, message):
    with pytest.raises(heedmap.HeedmapError, match=message):
        heedmap.inspect(cohort[0], labels=cohort[1][["slide_id", "patient", *columns]], **options)


def test_report_lists_predicted_and_true_classes_and_does_not_highlight_normal(multiclass, browser):
    results = multiclass[1]
    with open_monitored_page(browser) as (page, _):
        page.goto(results.report.as_uri())
        assert {"Predicted", "True class"} < set(page.locator("#case-table th").all_inner_texts())
        correct_count = np.trace(results.metrics["confusion"])
        for outcome, count in [("Correct", correct_count), ("All errors", 300 - correct_count)]:
            page.get_by_label("Outcome").select_option(outcome)
            assert page.locator("#count").inner_text().endswith(f"of {count}")
        assert (
            sum(map(int, page.locator("#confusion .diagonal").all_inner_texts())) == correct_count
        )
        assert "Quadratic kappa" in page.locator("#overall").inner_text()
        rows = results.predictions.query("finding == 'normal' and call == 'positive'")
        open_case(page, results, rows["case"].iloc[0])
        assert page.locator("#findings .neutral").count() == 2
        assert not page.locator("#findings .positive").count()


def test_continuous_tasks_have_plots_covariate_terms_figure_and_export(
    survival, regression, browser, tmp_path
):
    for (_, results), title, element_count, score_meaning in [
        (survival, "Kaplan–Meier", 2, "baseline hazard"),
        (regression, "Predicted vs. observed", 300, "mean value"),
    ]:
        with open_monitored_page(browser) as (page, _):
            page.goto(results.report.as_uri())
            assert page.get_by_label(title).locator(".primary, .dot").count() == element_count
            assert "Baseline: covariates alone" in page.locator("#metrics-table").inner_text()
            open_case(page, results, "s002")
            (name,) = results["s002"].where.terms
            assert f"Covariate contributions: {name}" in page.locator("#terms").inner_text()
            assert score_meaning in page.locator("#meaning").text_content()
        assert name in [
            label.get_text() for label in results["s002"].figure().axes[0].get_yticklabels()
        ]
    assert len(heedmap.export(survival[1], to="qupath", out=tmp_path).files) == 300
