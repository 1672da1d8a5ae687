"""`train` logs its main metrics early, and keeps its model when an optional stage fails."""

import errno

import pytest

import heedmap
from heedmap.commands.stages import checks, finalization
from heedmap.model.inference import Predictor
from tests.cohorts import FAST_TRAINING_OPTIONS, create_patient_bags, read_directory_contents

pytestmark = pytest.mark.slow


@pytest.fixture
def train_options():
    bags, labels = create_patient_bags(30)
    return {"cases": bags, "labels": labels, **FAST_TRAINING_OPTIONS}


def create_failing_function(error):
    def raise_error(*args, **kwargs):
        raise error

    return raise_error


def test_train_logs_main_metrics_before_checks(train_options, monkeypatch, caplog):
    monkeypatch.setattr(checks, "fit_probes", create_failing_function(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        heedmap.train(**train_options, baselines=True)
    assert "AUROC" in caplog.text


@pytest.mark.parametrize("function_name", ["fit_probes", "find_shortcuts"])
def test_train_notes_failed_check_and_keeps_other_checks(train_options, monkeypatch, function_name):
    monkeypatch.setattr(checks, function_name, create_failing_function(MemoryError))
    results = heedmap.Results(heedmap.train(**train_options, baselines=True).validation)
    assert "A check failed with MemoryError" in results.report.read_text()
    assert ("linear_probe" in results.metrics["baselines"]) == (function_name != "fit_probes")
    assert "abmil" in results.metrics["baselines"]


@pytest.mark.parametrize(
    "error", [RuntimeError("no fonts"), OSError(errno.ENOSPC, "full")], ids=repr
)
def test_train_saves_model_if_report_fails(train_options, tmp_path, monkeypatch, error):
    monkeypatch.setattr(finalization, "write_report", create_failing_function(error))
    with pytest.raises(heedmap.HeedmapError, match="The model and its metrics are saved"):
        heedmap.train(**train_options, out=tmp_path)
    assert len(heedmap.load(tmp_path).predict(train_options["cases"], evidence="none")) == 30
    expected = heedmap.Results(tmp_path).metrics["mean"]
    assert heedmap.evaluate(tmp_path, labels=train_options["labels"])["mean"] == expected
    assert heedmap.Results(tmp_path).report.exists()


def test_train_preserves_previous_run_if_disk_is_full(train_options, tmp_path, monkeypatch):
    heedmap.train(**train_options, out=tmp_path)
    expected = read_directory_contents(tmp_path)
    error = OSError(errno.ENOSPC, "full")
    monkeypatch.setattr(finalization, "write_report", create_failing_function(error))
    with pytest.raises(OSError):
        heedmap.train(**train_options, out=tmp_path, seed=1, overwrite=True)
    assert read_directory_contents(tmp_path) == expected


def test_predict_top_evidence_recomputes_only_top_cases(train_options, monkeypatch):
    model = heedmap.train(**train_options)
    original_call = Predictor.__call__
    case_counts = []

    def count_and_predict(self, cases):
        case_counts.append(len(cases))
        return original_call(self, cases)

    monkeypatch.setattr(Predictor, "__call__", count_and_predict)
    results = model.predict(train_options["cases"], evidence="top")
    expected = set(results.predictions.nlargest(20, "probability")["case"])
    assert {case_id for case_id, case in results.items() if case.where} == expected
    assert case_counts == [30, 20]
