"""Site-held-out metrics, the audit, baselines, comparison and calibration, on synthetic cohorts."""

import json
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import heedmap
from tests.cohorts import FAST_ENCODER_OPTIONS, read_directory_contents, write_radiograph_cohort
from tests.report.browser import open_monitored_page

pytestmark = pytest.mark.slow


def create_cohort(case_count=120, effect_size=2.0, seed=0):
    """Return (cases, 6, 16) features and their table. The finding `sick` increases feature 0."""
    generator = np.random.default_rng(seed)
    case_ids = [f"c{seed}-{index:03}" for index in range(case_count)]
    table = pd.DataFrame({"id": case_ids, "sick": np.arange(case_count) % 2})
    features = generator.normal(size=(case_count, 6, 16)).astype(np.float32)
    features[..., 0] += effect_size * table[["sick"]].to_numpy()
    return features, table


def to_bags(features, table):
    return dict(zip(table["id"], map(heedmap.Features, features), strict=True))


def run_cross_validation(features, table, **options):
    model = heedmap.train(to_bags(features, table), labels=table, **options)
    return heedmap.Results(model.validation)


@pytest.fixture(scope="module")
def confounded_results():
    """Each of 20 clinics has a distinct feature offset and one label. There is no other signal."""
    features, table = create_cohort(200, effect_size=0)
    clinic_indices = np.arange(200) % 20
    offsets = np.random.default_rng(1).normal(0, 2, (20, 1, 16)).astype(np.float32)
    features += offsets[clinic_indices]
    table = table.assign(clinic=[f"St {index}" for index in clinic_indices])
    return run_cross_validation(features, table, site="clinic")


@pytest.fixture(scope="module")
def unconfounded_run():
    """The validation results, with baselines, and the table of a cohort from six hospitals."""
    features, table = create_cohort()
    table = table.assign(hospital=np.arange(120) // 20, age=np.arange(120) % 41 + 30)
    return run_cross_validation(features, table, baselines=True), table


def test_site_confounding_lowers_site_held_out_auroc_and_is_reported(confounded_results, browser):
    results = confounded_results
    metrics = results.metrics
    assert metrics["mean"]["auroc"]["value"] > 0.95
    auroc = metrics["unseen_sites"]["mean"]["auroc"]
    assert auroc["value"] < 0.75 and auroc["low"] < 0.5 < auroc["high"]
    assert auroc["high"] - auroc["low"] > 0.35  # The CI reflects 20 sites, not 200 patients.
    assert metrics["audit"]["shortcuts"] == [
        {"trait": 'column "clinic"', "finding": "sick", "auroc": 1}
    ]
    assert metrics["audit"]["site_confounding"] == [{"finding": "sick", "auroc": 1}]
    assert "Labels are confounded with site" in (results.folder / "paper/methods.md").read_text()
    folds = results.checks["unseen_sites"].folds
    assert len(set(folds)) == 5 and (folds.reshape(-1, 20) == folds[:20]).all()
    with open_monitored_page(browser) as (page, _):
        page.goto(results.report.as_uri())
        page_text = page.locator("#cohort").inner_text()
    assert (
        "Site-held-out" in page_text and "Expect the site-held-out value at a new site" in page_text
    )
    assert page_text.count("Labels are confounded with site") == 1
    assert 'Column "clinic" alone predicts "sick"' in page_text
    contents = read_directory_contents(results.folder.parent).values()
    assert not any(b"St 1" in content for content in contents)


def test_unconfounded_cohort_generalizes_across_sites_with_empty_audit(unconfounded_run):
    metrics = unconfounded_run[0].metrics
    assert metrics["audit"] == {}
    assert metrics["unseen_sites"]["findings"]["sick"]["auroc"]["value"] > 0.97
    assert metrics["findings"]["sick"]["beats_chance"] is True


def test_baselines_use_same_folds_and_matching_probe_is_reported(unconfounded_run):
    results, table = unconfounded_run
    assert list(results.metrics["baselines"]) == ["linear_probe", "max", "abmil"]
    for name, baseline_metrics in results.metrics["baselines"].items():
        assert baseline_metrics["mean"]["auroc"]["value"] > 0.95
        assert (results.checks[name].folds == results.table.folds).all()
    assert (
        "A linear probe on mean features is not significantly worse" in results.report.read_text()
    )
    metrics = heedmap.evaluate(results.folder, labels=table)
    assert all(metrics[key] == results.metrics[key] for key in ("baselines", "unseen_sites"))


@pytest.mark.parametrize("task_options", [{"regress": "size"}, {"time": "days", "event": "died"}])
def test_linear_probe_supports_regression_and_survival(task_options):
    features, table = create_cohort()
    signal = features[..., 1].mean(1)
    table = table[["id"]].assign(
        size=50 + 30 * signal, days=100 * np.exp(-signal), died=np.arange(120) % 4 > 0
    )
    results = run_cross_validation(features, table, baselines=True, **task_options)
    probe_metrics = results.metrics["baselines"]["linear_probe"]["mean"]
    assert (probe_metrics.get("r2") or probe_metrics["c_index"])["value"] > 0.88


def test_chance_level_finding_is_uncertain_in_validation_and_prediction(tmp_path, caplog):
    features, table = create_cohort()
    table["noise"] = np.random.default_rng(1).random(120) < 0.3
    heedmap.train(to_bags(features, table), labels=table).save(tmp_path / "run")
    validation = heedmap.Results(tmp_path / "run")
    (tmp_path / "run" / "model").rename(tmp_path / "shared")
    finding_metrics = validation.metrics["findings"].values()
    assert [metrics["beats_chance"] for metrics in finding_metrics] == [False, True]
    caplog.clear()
    new_results = heedmap.predict(tmp_path / "shared", to_bags(*create_cohort(20, seed=1)))
    assert 'Not better than chance in validation: "noise"' in caplog.text
    assert "Not better than chance" in new_results.report.read_text()
    assert (
        "not better than chance" in next(iter(new_results.values())).figure("noise").get_suptitle()
    )
    for results in (validation, new_results):
        calls = results.predictions.groupby("finding")["call"].agg(set)
        assert calls["noise"] == {"uncertain"} and {"positive", "negative"} <= calls["sick"]


def test_positive_call_requires_probability_above_half():
    features, table = create_cohort(400, effect_size=0)
    table["sick"] = np.arange(400) % 10 == 0
    features[table["sick"], :, 0] += 0.8
    results = run_cross_validation(features, table)
    predictions = results.predictions
    metrics = results.metrics["findings"]["sick"]
    positives = predictions[predictions["call"] == "positive"]
    negatives = predictions[predictions["call"] == "negative"]
    assert len(positives) and (positives["probability"] > 0.5).all()
    assert set(predictions.query("low > 0.11 and probability < 0.5")["call"]) == {"uncertain"}
    assert metrics["called_ppv"]["value"] == pytest.approx(positives["label"].mean())
    assert metrics["called_npv"]["value"] == pytest.approx(1 - negatives["label"].mean())
    assert metrics["sensitivity"]["value"] > positives["label"].sum() / 40


def test_audit_lists_mislabeled_cases_and_all_duplicates():
    features, table = create_cohort(200)
    table.loc[[10, 31], "sick"] ^= 1
    original_rows_by_copy = {100 + 2 * index: 2 * index + 40 for index in range(12)} | {199: 0}
    features[list(original_rows_by_copy)] = features[list(original_rows_by_copy.values())]
    results = run_cross_validation(features, table)
    audit = results.metrics["audit"]
    assert {entry["case"] for entry in audit["mislabelled"][:3]} == {"c0-010", "c0-031", "c0-199"}
    first_group, *other_groups = audit["duplicates"]
    assert first_group == {"cases": ["c0-000", "c0-199"], "labels": ["", "sick"], "conflict": True}
    assert [group["conflict"] for group in other_groups] == [False] * 12
    audit_table = pd.read_csv(results.folder / "paper" / "audit.csv")
    assert audit_table["check"].str.endswith("duplicates").sum() == 26


def test_audit_reports_image_size_shortcut(tmp_path):
    table = pd.read_csv(write_radiograph_cohort(tmp_path) / "labels.csv")
    for filename in table.query("spot == 1")["image"]:
        path = tmp_path / "images" / filename
        Image.open(path).resize((200, 150)).save(path)
    model = heedmap.train(tmp_path / "images", labels=table, epochs=1, **FAST_ENCODER_OPTIONS)
    shortcuts = heedmap.Results(model.validation).metrics["audit"]["shortcuts"]
    assert [shortcut["trait"] for shortcut in shortcuts] == ["the image size"]


def test_evaluate_writes_subgroups_and_paper_files_to_copy(unconfounded_run, tmp_path):
    results, table = unconfounded_run
    original_contents = read_directory_contents(results.folder)
    table = table.assign(sex=["F", "f ", "=M", ""] * 30, sick=table["sick"] ^ (np.arange(120) < 8))
    output_directory = tmp_path / "out"
    metrics = heedmap.evaluate(results, labels=table, by="Sex", out=output_directory)
    assert read_directory_contents(results.folder) == original_contents
    case_counts = {name: subgroup["cases"] for name, subgroup in metrics["by"].items()}
    assert case_counts == {"=M": 30, "F": 60, "unknown": 30}
    copied_results = heedmap.Results(output_directory)
    assert copied_results.metrics == json.loads(json.dumps(metrics))
    assert next(iter(copied_results.values())).where
    paper_directory = output_directory / "paper"
    metrics_table = pd.read_csv(paper_directory / "metrics.csv")
    values = metrics_table.set_index(["part", "finding", "metric"])["value"]
    expected_auroc = metrics["by"]["F"]["mean"]["auroc"]["value"]
    assert values["Sex = F", "sick", "auroc"] == pytest.approx(expected_auroc)
    for name in ("roc", "precision_recall", "calibration", "loss"):
        assert ElementTree.parse(paper_directory / f"{name}.svg").getroot().tag.endswith("svg")
        assert (paper_directory / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    methods_text = (paper_directory / "methods.md").read_text()
    for phrase in ("120 ", "6 sites", "5-fold", heedmap.__version__, "seed 0", "arXiv:2507.14932"):
        assert phrase in methods_text
    age_metrics = heedmap.evaluate(
        results, labels=table, by="age", out=output_directory, overwrite=True
    )
    assert list(age_metrics["by"]) == ["30 to 39", "40 to 49", "50 to 59", "60 to 70"]
    with pytest.raises(heedmap.HeedmapError, match=r'"ward" \(--by\)'):
        heedmap.evaluate(results, labels=table, by="ward")
    with pytest.raises(heedmap.HeedmapError, match='got the label column "sick"'):
        heedmap.evaluate(results, labels=table, by="sick")
    with pytest.raises(heedmap.HeedmapError):
        heedmap.evaluate(copied_results, labels=table, out=copied_results.folder, overwrite=True)


def test_compare_pairs_results_with_external_table(unconfounded_run, tmp_path):
    results, table = unconfounded_run
    predictions = results.predictions[["case", "finding", "probability"]]
    noise = predictions.assign(probability=np.random.default_rng(0).random(120), finding="SICK")
    noise = noise.assign(case=noise["case"] + ".png").sample(100, random_state=0)
    noise.to_csv(tmp_path / "external.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    inputs = [results.folder, predictions, tmp_path / "external.csv"]
    comparison = heedmap.compare(inputs, labels=table, out=tmp_path / "out")
    stored_table = pd.read_csv(tmp_path / "out" / "comparison.csv")
    assert " ".join(stored_table) == "results finding metric value difference low high p"
    pd.testing.assert_frame_equal(stored_table, comparison.table, check_dtype=False)
    auroc_rows = stored_table.query("finding == 'sick' and metric == 'auroc'")
    reference, identical, worse = auroc_rows.itertuples()
    assert (identical.difference, identical.p) == (0, 1)
    assert worse.low < worse.difference == pytest.approx(worse.value - reference.value)
    assert worse.high < -0.2 and worse.p < 0.001
    assert "ppv" not in set(stored_table["metric"])
    tables_only = heedmap.compare([predictions, predictions], labels=table).table
    assert tables_only.query("metric == 'auroc'")["value"].min() > 0.97


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"probability": 50}, "expected a probability from 0 to 1, got 50"),
        ({"finding": "other"}, "expected at least 1 finding that is in all"),
        ({"case": "c0-000"}, "expected one probability for case"),
        ({"case": "nobody"}, "none of the 1 ids"),
        ({"case": ""}, 'column "case" is empty'),
    ],
)
def test_compare_rejects_invalid_table(unconfounded_run, columns, message):
    results, table = unconfounded_run
    with pytest.raises(heedmap.HeedmapError, match=message):
        heedmap.compare([results, results.predictions.assign(**columns)], labels=table)


@pytest.fixture(scope="module")
def weak_signal_run():
    """A model, and the features and table that it was trained on."""
    features, table = create_cohort(200, effect_size=0.8)
    return heedmap.train(to_bags(features, table), labels=table), features, table


def create_shifted_cohort(seed, case_count=400):
    """Return the bags and table of a site with 20% prevalence and features biased to `sick`."""
    features, table = create_cohort(case_count, effect_size=0, seed=seed)
    table["sick"] = np.arange(case_count) % 5 == 0
    features[..., 0] += 0.6 + 0.8 * table[["sick"]].to_numpy()
    features[..., 8:] += 2
    return to_bags(features, table), table


def test_calibrate_corrects_probabilities_of_shifted_site(weak_signal_run, tmp_path):
    model = weak_signal_run[0]
    calibration_bags, calibration_labels = create_shifted_cohort(1)
    test_bags, test_labels = create_shifted_cohort(2)
    original_contents = read_directory_contents(model.folder)
    heedmap.calibrate(model, calibration_bags, labels=calibration_labels, out=tmp_path)
    assert read_directory_contents(model.folder) == original_contents
    uncalibrated = model.predict(test_bags)
    calibrated = heedmap.predict(tmp_path / "model", test_bags)
    uncalibrated_error, calibrated_error = (
        heedmap.evaluate(results, labels=test_labels)["mean"]["calibration_error"]["value"]
        for results in (uncalibrated, calibrated)
    )
    assert uncalibrated_error > 0.25 and calibrated_error < 0.07
    assert len(calibrated.info.unusual) < 20 < len(uncalibrated.info.unusual)
    case = next(iter(calibrated.values()))
    assert case.where.evidence.sum(0) + case.where.bias == pytest.approx(case.where.logit)
    assert len(heedmap.predict(tmp_path, calibration_bags).info.seen) == 400


@pytest.mark.parametrize("metric", ["sensitivity", "specificity"])
def test_calibrate_reaches_operating_point(weak_signal_run, metric, caplog):
    bags, labels = create_shifted_cohort(1)
    test_bags, test_labels = create_shifted_cohort(2, 1000)
    model = heedmap.calibrate(weak_signal_run[0], bags, labels=labels, **{metric: 0.95})
    assert (
        f"is set for 95% {metric}" in caplog.text and "the probability of reaching" in caplog.text
    )
    calls = heedmap.load(model.folder).predict(test_bags, evidence="none").predictions["call"]
    is_sensitivity = metric == "sensitivity"
    expected_call = "positive" if is_sensitivity else "negative"
    is_correct = calls[test_labels["sick"] == is_sensitivity] == expected_call
    assert 0.89 < is_correct.mean() < 0.995


def test_calibrate_uses_out_of_fold_predictions_of_training_cases(weak_signal_run, caplog):
    model, features, table = weak_signal_run
    bags = to_bags(features[:30], table[:30])
    calibrated_model = heedmap.calibrate(model, bags, labels=table, sensitivity=0.95)
    assert "Too few patients: the target needs at least 19." in caplog.text
    expected = heedmap.Results(model.validation).table.probability[:30, 0]
    actual = heedmap.Results(calibrated_model.validation).table.probability[:, 0]
    assert np.corrcoef(expected, actual)[0, 1] > 0.97
    for options in ({"sensitivity": 95}, {"sensitivity": 0.9, "specificity": 0.9}):
        with pytest.raises(heedmap.HeedmapError, match="--sensitivity"):
            heedmap.calibrate(model, to_bags(features, table), labels=table, **options)


def test_calibrate_rescales_regression_to_new_units():
    def create_regression_cohort(seed):
        features, table = create_cohort(seed=seed)
        table = table[["id"]].assign(size=50 + 10 * features[..., 0].mean(1), age=range(120))
        return to_bags(features, table), table

    bags, labels = create_regression_cohort(0)
    model = heedmap.train(bags, labels=labels, regress="size", covariates="age")
    new_bags, new_labels = create_regression_cohort(1)
    new_labels = new_labels.assign(size=2 * new_labels["size"] + 7)
    calibrated_model = heedmap.calibrate(model, new_bags, labels=new_labels)
    metrics = heedmap.Results(calibrated_model.validation).metrics["mean"]
    assert metrics["r2"]["value"] > 0.9 and 0.8 < metrics["coverage"]["value"] < 0.98
