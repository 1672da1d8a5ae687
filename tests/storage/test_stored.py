"""Compatibility with models and results of every released format version, from synthetic scans.

The fixtures omit `index.html`: nothing reads it, and `evaluate` regenerates it.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import heedmap
from heedmap.results.ground_truth import read_ground_truth
from heedmap.storage.migrations import FORMAT_VERSION
from tests.report.browser import click_case_button, open_case, open_monitored_page

STORED_DIRECTORY = Path(__file__).parent / "stored"
FIXTURE_DIRECTORIES = [STORED_DIRECTORY / f"v{version}" for version in range(1, FORMAT_VERSION + 1)]
pytestmark = pytest.mark.parametrize(
    "fixture_directory", FIXTURE_DIRECTORIES, ids=lambda path: path.name
)


def test_stored_model_reproduces_stored_results(fixture_directory, cache_directory, monkeypatch):
    """The results were computed in bfloat16. Any CPU can emulate it, but rounding varies by CPU."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    expected = heedmap.Results(fixture_directory / "results")["scan"]
    scan_path = fixture_directory / "scan.nii.gz"
    actual = heedmap.predict(fixture_directory / "model", scan_path, device="cpu")["scan"]
    assert (actual.findings, actual.where.geometry) == (expected.findings, expected.where.geometry)
    assert actual.threshold == pytest.approx(expected.threshold)
    assert actual.probability == pytest.approx(expected.probability, abs=0.03)
    assert actual.where.score == pytest.approx(expected.where.score, abs=0.15)
    assert np.ptp(expected.where.score) > 1


def test_stored_results_load_render_and_export(fixture_directory, tmp_path):
    validation = heedmap.Results(fixture_directory / "model")
    assert validation.metrics["cases"] == len(validation) == 3
    for case in [*validation.values(), heedmap.Results(fixture_directory / "results")["scan"]]:
        assert case.where.evidence.sum(0) + case.where.bias == pytest.approx(case.where.logit)
        assert any(axes.images for axes in case.figure().axes)
    assert len(heedmap.export(fixture_directory / "results", to="nifti", out=tmp_path).files) == 2


def test_stored_outputs_support_evaluate_save_and_overwrite(fixture_directory, tmp_path):
    run_directory = shutil.copytree(fixture_directory / "model", tmp_path / "model")
    results_directory = shutil.copytree(fixture_directory / "results", tmp_path / "results")
    scores = heedmap.Results(results_directory)["scan"].where.score[:, 0]
    slice_labels = pd.DataFrame(
        {"id": "scan", "slice": range(len(scores)), "bleed": scores == scores.max()}
    )
    labels = pd.DataFrame({"id": ["scan"], "bleed": 1})
    metrics = heedmap.evaluate(results_directory, labels=labels, slices=slice_labels)
    assert metrics["mean"]["slice_auroc"]["value"] == 1

    model = heedmap.load(run_directory)
    model.save(tmp_path / "saved")
    assert heedmap.load(tmp_path / "saved").get_identity()["id"] == model.get_identity()["id"]
    expected_predictions = heedmap.Results(run_directory).predictions
    assert heedmap.Results(tmp_path / "saved").predictions.equals(expected_predictions)

    with pytest.raises(heedmap.HeedmapError, match="another kind"):
        heedmap.export(results_directory, to="nifti", out=run_directory, overwrite=True)
    heedmap.load(tmp_path / "saved").save(run_directory, overwrite=True)
    actual_names = sorted(path.name for path in run_directory.iterdir())
    assert actual_names == [".heedmap-files.json", "model", "validation"]


def test_migration_preserves_legacy_localization_metrics_and_boxes(fixture_directory, tmp_path):
    run_directory = shutil.copytree(fixture_directory / "model", tmp_path / "run")
    results = heedmap.Results(run_directory)
    expected_metric = {"value": 0.7, "low": 0.6, "high": 0.8}
    legacy_metrics = results.metrics
    legacy_metrics["mean"]["slice_auroc"] = expected_metric
    (results.folder / "metrics.json").write_text(json.dumps(legacy_metrics))
    labels = results.predictions.pivot(index="case", columns="finding", values="label")
    for _ in range(2):
        actual_metrics = heedmap.evaluate(run_directory, labels=labels)
        assert actual_metrics["mean"]["slice_auroc"] == expected_metric

    (results.folder / "truth.json").unlink()
    case_id = next(iter(results))
    payload = json.dumps({"boxes": [[case_id, 1, [[1, 2, 3, 4]]]]})
    results.report.write_text(f'<script id="data" type="application/json">{payload}</script>')
    actual_boxes = read_ground_truth(results).annotations.boxes[case_id]["cyst"]
    assert actual_boxes.tolist() == [[1, 2, 3, 4, 0]]


def test_evaluate_regenerates_outdated_case_scripts(fixture_directory, tmp_path, browser):
    results = heedmap.Results(shutil.copytree(fixture_directory / "results", tmp_path / "results"))
    heedmap.evaluate(results, labels=pd.DataFrame({"id": ["scan"], "bleed": 1}))
    scores = results["scan"].where.score[:, 0]
    with open_monitored_page(browser) as (page, _):
        open_case(page, results, "scan")
        click_case_button(page, "bleed")
        caption = page.locator("#main-pane .caption").inner_text()
    assert caption.startswith(f"Slice {scores.argmax()} · Score")
    actual_score = float(caption.split()[-1].replace("−", "-"))
    assert actual_score == pytest.approx(scores.max(), abs=0.15)


def test_results_reject_newer_format_version(fixture_directory, tmp_path):
    path = shutil.copytree(fixture_directory / "results", tmp_path / "results") / "results.json"
    newer_version = FORMAT_VERSION + 1
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": newer_version}))
    expected_message = f"expected format version {FORMAT_VERSION} or older, got {newer_version}"
    with pytest.raises(heedmap.HeedmapError, match=expected_message):
        heedmap.Results(path.parent)


def test_migration_renames_legacy_predictive_values_in_model_card(fixture_directory, tmp_path):
    run_directory = shutil.copytree(fixture_directory / "model", tmp_path / "run")
    (path,) = run_directory.rglob("model.json")
    metric = {"value": 0.7, "low": 0.6, "high": 0.8}
    legacy = {"ppv": metric, "npv": metric}
    card = {"figures": legacy | {"mean": legacy, "findings": {"bleed": legacy}}}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"card": card}))
    expected = {"called_ppv": metric, "called_npv": metric}
    actual = heedmap.load(run_directory).card["figures"]
    assert actual == expected | {"mean": expected, "findings": {"bleed": expected}}


def test_migration_corrects_methods_text_if_notes_report_overlap(fixture_directory, tmp_path):
    path = shutil.copytree(fixture_directory / "results", tmp_path / "results") / "results.json"
    overrides = {
        "notes": ['"split" has 3 patients in more than one set (2 of them in test).'],
        "card": {
            "methods": "Stopping, calibration and thresholds never used a fold's test patients."
        },
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    assert "also had cases in training" in heedmap.Results(path.parent).info.card["methods"]
