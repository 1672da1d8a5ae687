"""No metric is computed on a model's training cases or patients, unless labeled in-sample."""

import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import heedmap
from tests.cohorts import FAST_TRAINING_OPTIONS, create_patient_bags

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained_run():
    bags, table = create_patient_bags(60, scans_per_patient=2)
    new_bags, new_table = create_patient_bags(20, seed=1)
    return SimpleNamespace(
        model=heedmap.train(bags, labels=table, epochs=10),
        bags=bags,
        table=table,
        new_bags=new_bags,
        all_labels=pd.concat([table, new_table], ignore_index=True),
    )


def read_methods(directory):
    return (directory / "paper/methods.md").read_text()


def get_auroc(directory):
    return heedmap.Results(directory).metrics["mean"]["auroc"]["value"]


@pytest.mark.parametrize("has_training_set_file", [True, False], ids=["current", "version 0.2"])
def test_calibrate_recognizes_renamed_training_cases(trained_run, tmp_path, has_training_set_file):
    trained_run.model.save(tmp_path / "run")
    if not has_training_set_file:
        (tmp_path / "run/validation/training.json").unlink()
    shuffled_ids = np.random.default_rng(0).permutation(list(trained_run.bags))
    new_ids = dict(zip(trained_run.bags, shuffled_ids, strict=True))
    bags = {new_ids[case_id]: bag for case_id, bag in trained_run.bags.items()}
    labels = trained_run.table.assign(id=trained_run.table["id"].map(new_ids))
    calibrated = heedmap.calibrate(tmp_path / "run", bags, labels=labels, sensitivity=0.9)
    assert get_auroc(calibrated.validation) == pytest.approx(
        get_auroc(trained_run.model.validation)
    )


def test_calibrate_predicts_new_scan_of_training_patient_out_of_fold(trained_run, caplog):
    case_id = trained_run.table["id"][0]
    bags = trained_run.new_bags | {
        case_id: trained_run.bags[case_id],
        "rescan": heedmap.Features(np.eye(16)),
    }
    labels = pd.concat(
        [trained_run.all_labels, trained_run.table[:1].assign(id="rescan")], ignore_index=True
    )
    heedmap.calibrate(trained_run.model, bags, labels=labels)
    assert "Predicted out of fold: 2 cases of training patients" in caplog.text


def test_calibrate_excludes_cases_that_every_fold_trained_on(trained_run):
    model = heedmap.train(trained_run.bags, labels=trained_run.table, folds=1, epochs=2)
    calibrated = heedmap.calibrate(model, trained_run.bags, labels=trained_run.table)
    assert set(heedmap.Results(calibrated.validation)) == set(heedmap.Results(model.validation))


def test_model_without_validation_reports_unchecked_overlap(trained_run, tmp_path):
    shutil.copytree(trained_run.model.folder / "model", tmp_path / "shared")
    calibrated = heedmap.calibrate(tmp_path / "shared", trained_run.bags, labels=trained_run.table)
    assert "out of fold" not in read_methods(calibrated.validation)
    assert "predicted out of fold" not in (calibrated.validation / "index.html").read_text()
    for model in (tmp_path / "shared", calibrated):
        results = heedmap.predict(model, trained_run.new_bags)
        heedmap.evaluate(results, labels=trained_run.all_labels)
        assert "Overlap with the training set could not be checked" in read_methods(results.folder)


def test_evaluate_and_compare_exclude_training_patients(trained_run, caplog):
    case_id = trained_run.table["id"][0]
    bags = trained_run.new_bags | {
        "copy": trained_run.bags[case_id],
        "rescan": heedmap.Features(np.eye(16)),
    }
    extra_rows = trained_run.table.iloc[[0, 0]].assign(id=["copy", "rescan"])
    labels = pd.concat([trained_run.all_labels, extra_rows], ignore_index=True)
    results = trained_run.model.predict(bags)
    actual = heedmap.evaluate(results, labels=labels)
    expected = heedmap.evaluate(trained_run.model.predict(trained_run.new_bags), labels=labels)
    assert (actual["cases"], "in_sample" in actual) == (20, False)
    assert actual["mean"]["auroc"]["value"] == pytest.approx(expected["mean"]["auroc"]["value"])
    assert "training set were excluded" in read_methods(results.folder)
    caplog.clear()
    heedmap.compare([results.predictions, results], labels=labels)
    assert "20 cases of 20 patients" in caplog.text and "Excluded: 2 cases" in caplog.text


def test_metrics_of_training_cases_are_labeled_in_sample_in_every_output(trained_run, caplog):
    results = trained_run.model.predict(trained_run.bags)
    assert heedmap.evaluate(results, labels=trained_run.table)["in_sample"] is True
    assert "In-sample metrics on 120 cases" in caplog.text
    assert set(pd.read_csv(results.folder / "paper/metrics.csv")["part"]) == {"in-sample"}
    for name in ("index.html", "paper/methods.md", "paper/roc.svg"):
        assert "In-sample" in (results.folder / name).read_text()
    with pytest.raises(heedmap.HeedmapError, match="training set"):
        heedmap.compare([trained_run.model, results], labels=trained_run.table)


@pytest.mark.parametrize("fold_count", [1, 3])
@pytest.mark.parametrize("options", [{}, {"group": "patient"}], ids=["detected", "named"])
def test_evaluate_and_compare_reject_patients_split_across_folds(trained_run, fold_count, options):
    labels_without_patients = trained_run.table[["id", "mass"]]
    model = heedmap.train(
        trained_run.bags, labels=labels_without_patients, folds=fold_count, epochs=1
    )
    with pytest.raises(heedmap.HeedmapError, match="not out of fold"):
        heedmap.evaluate(model.validation, labels=trained_run.table, **options)
    with pytest.raises(heedmap.HeedmapError, match="not out of fold"):
        heedmap.compare([trained_run.model, model], labels=trained_run.table, **options)
    (model.validation / "training.json").unlink()  # Version 0.2 did not write it.
    if fold_count > 1:
        with pytest.raises(heedmap.HeedmapError, match="not out of fold"):
            heedmap.evaluate(model.validation, labels=trained_run.table, **options)
    assert (
        heedmap.evaluate(trained_run.model.validation, labels=trained_run.table, **options)[
            "patients"
        ]
        == 60
    )


def test_fixed_split_drops_the_training_cases_of_test_patients(trained_run):
    is_test = trained_run.table["id"].str.endswith("-1") & (trained_run.table.index < 40)
    labels = trained_run.table.assign(split=np.where(is_test, "test", "train"))
    options = {"splits": "split", "epochs": 2}
    model = heedmap.train(trained_run.bags, labels=labels, **options)
    disjoint_labels = labels[is_test | (labels.index >= 40)]
    expected = heedmap.train(trained_run.bags, labels=disjoint_labels, **options)
    assert model.get_identity()["id"] == expected.get_identity()["id"]
    assert "20 cases of test patients were removed from training" in read_methods(model.validation)
    labels["split"] = ["train", "test"] * 60
    with pytest.raises(heedmap.HeedmapError, match="every training patient"):
        heedmap.train(trained_run.bags, labels=labels, **options)


def test_fixed_split_drops_a_patient_who_shares_a_scan_with_a_test_patient(trained_run):
    case_ids = trained_run.table["id"]
    bags = trained_run.bags | {case_ids[119]: trained_run.bags[case_ids[2]]}
    labels = trained_run.table.assign(split=np.where(trained_run.table.index < 40, "test", "train"))
    model = heedmap.train(bags, labels=labels, splits="split", **FAST_TRAINING_OPTIONS)
    assert case_ids[118] not in model.predict(bags, evidence="none").info.seen
