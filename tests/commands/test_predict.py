import json
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
import torch

import heedmap
from heedmap.commands import predict as predict_module
from heedmap.encoders.hub import locate_model
from heedmap.encoders.selection import DEFAULT_ENCODER
from tests.cohorts import (
    create_radiograph,
    read_directory_contents,
    save_table,
    write_bags,
    write_radiograph_cohort,
)
from tests.io.builders import create_phantom, write_series

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def new_cohort(tmp_path_factory):
    return write_radiograph_cohort(tmp_path_factory.mktemp("new"), 16, seed=1)


def test_predict_calls_new_cases_correctly_without_warnings(radiograph_model, new_cohort, tmp_path):
    results = heedmap.predict(radiograph_model.folder, new_cohort / "images", out=tmp_path)
    peak_columns = "peak_x peak_y peak_slice peak_confidence"
    assert " ".join(results.predictions) == f"case finding probability low high call {peak_columns}"
    metrics = heedmap.evaluate(
        results, labels=new_cohort / "labels.csv", boxes=new_cohort / "boxes.csv"
    )
    assert metrics["mean"]["auroc"]["value"] > 0.95
    assert metrics["doubt"]["called"] > 0.8
    assert metrics["doubt"]["error_rate_called"] == 0
    assert metrics["notes"] == results.info.unusual == []


def test_prediction_is_independent_of_other_cases(
    radiograph_model, new_cohort, tmp_path, monkeypatch
):
    images, case_id = new_cohort / "images", "xray-1-002"
    expected = heedmap.predict(radiograph_model, images, out=tmp_path / "batch")
    monkeypatch.setenv("HEEDMAP_CACHE", str(tmp_path / "cache"))
    actual = heedmap.predict(radiograph_model, images / f"{case_id}.png", out=tmp_path / "single")
    assert actual[case_id].where.logit == pytest.approx(expected[case_id].where.logit, abs=0.02)


def test_evaluate_flags_training_cases_as_in_sample(radiographs, radiograph_model, tmp_path):
    results = heedmap.predict(
        radiograph_model, radiographs / "images", out=tmp_path, evidence="none"
    )
    metrics = heedmap.evaluate(results, labels=radiographs / "labels.csv")
    assert metrics["in_sample"] and metrics["cases"] == 48
    assert "all these patients were in the training set" in metrics["notes"][0]


def test_predict_accepts_moved_model_without_validation(radiograph_model, new_cohort, tmp_path):
    shutil.copytree(radiograph_model.folder / "model", tmp_path / "moved")
    expected = heedmap.predict(radiograph_model, new_cohort / "images", out=tmp_path / "expected")
    actual = heedmap.predict(tmp_path / "moved", new_cohort / "images", out=tmp_path / "actual")
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions)


def test_predict_locates_and_verifies_local_encoder(radiographs, new_cohort, tmp_path):
    moved_run = tmp_path / "nested" / "moved"
    encoder_directory = tmp_path / "encoder"

    def predict_cohort(name, **options):
        return heedmap.predict(moved_run, new_cohort / "images", out=tmp_path / name, **options)

    shutil.copytree(locate_model(DEFAULT_ENCODER).directory, encoder_directory)
    options = {"encoder": encoder_directory, "layer": 1, "size": 56, "epochs": 1}
    heedmap.train(
        radiographs / "images", labels=radiographs / "labels.csv", out=tmp_path / "run", **options
    )
    assert str(tmp_path) not in (tmp_path / "run" / "model" / "model.json").read_text()
    shutil.move(tmp_path / "run", moved_run)
    expected = predict_cohort("expected").predictions
    heedmap.cache(clear=True)
    with pytest.raises(heedmap.HeedmapError, match="--encoder DIRECTORY"):
        predict_cohort("missing")
    assert predict_cohort("explicit", encoder=encoder_directory).predictions.equals(expected)
    heedmap.cache(clear=True)
    (encoder_directory / "preprocessor_config.json").write_text('{"image_mean": 0}')
    with pytest.raises(heedmap.HeedmapError, match="have changed"):
        predict_cohort("changed", encoder=encoder_directory)


def test_predict_abstains_on_out_of_distribution_images(radiograph_model, tmp_path):
    generator = np.random.default_rng(5)
    cv2.imwrite(tmp_path / "upside-down.png", create_radiograph(generator)[::-1])
    cv2.imwrite(tmp_path / "noise.png", generator.integers(0, 255, (90, 90, 3), np.uint8))
    cv2.imwrite(tmp_path / "ordinary.png", create_radiograph(generator))
    results = heedmap.predict(radiograph_model, tmp_path, out=tmp_path / "results")
    assert results.info.unusual == ["noise", "upside-down"]
    assert [case.call[0] for case in results.values()] == ["uncertain", "negative", "uncertain"]


def test_predict_lists_mismatched_and_corrupt_cases(radiograph_model, new_cohort, tmp_path):
    shutil.copytree(new_cohort / "images", tmp_path / "cases")
    write_series(tmp_path / "cases" / "ct", create_phantom())
    (tmp_path / "cases" / "=broken.png").write_bytes(b"not an image")
    results = heedmap.predict(radiograph_model, tmp_path / "cases", out=tmp_path / "results")
    assert dict(results.failed)["ct"] == "expected an image to match the model, got a volume."
    assert "=broken" in dict(results.failed)
    assert "\n'=broken," in (results.folder / "failed.csv").read_text()
    assert len(results) == 16


def test_predict_rejects_mismatched_feature_dimension(tmp_path):
    labels = save_table(write_bags(tmp_path / "training", 20), tmp_path / "labels.csv")
    model = heedmap.train(
        tmp_path / "training" / "bags", labels=labels, out=tmp_path / "model", epochs=1
    )
    write_bags(tmp_path / "new", 2, feature_dim=9)
    with pytest.raises(heedmap.HeedmapError, match="dimension 12 to match the model, got 9"):
        heedmap.predict(model, tmp_path / "new" / "bags", out=tmp_path / "results")
    assert len(pd.read_csv(tmp_path / "results" / "failed.csv")) == 2


@pytest.mark.parametrize(("evidence", "expected_count"), [("top", 3), ("none", 0)])
def test_predict_stores_only_requested_evidence(
    radiograph_model, new_cohort, tmp_path, monkeypatch, evidence, expected_count
):
    monkeypatch.setattr(predict_module, "TOP_CASE_COUNT", 3)
    results = heedmap.predict(
        radiograph_model, new_cohort / "images", out=tmp_path, evidence=evidence
    )
    expected = set(results.predictions.nlargest(expected_count, "probability")["case"])
    assert {case_id for case_id, case in results.items() if case.where} == expected
    assert len(list(tmp_path.rglob("*.h5"))) == expected_count


def test_predict_groups_files_by_table(radiograph_model, new_cohort, tmp_path):
    columns = {"id": ["../study", "../study"], "path": ["xray-1-000.png", "xray-1-002.png"]}
    table = save_table(pd.DataFrame(columns), tmp_path / "table.csv")
    results = heedmap.predict(
        radiograph_model, new_cohort / "images", out=tmp_path / "results", table=table
    )
    evidence = results["../study"].where
    assert np.bincount(evidence.part).tolist() == [64, 64]
    assert evidence.part[evidence.score.argmax()] == 1
    assert len(list((results.folder / "evidence").rglob("*.h5"))) == 15


def test_predict_requires_overwrite_and_keeps_user_files(radiograph_model, new_cohort, tmp_path):
    images = new_cohort / "images"
    results = heedmap.predict(radiograph_model, images, out=tmp_path)
    heedmap.evaluate(results, labels=new_cohort / "labels.csv")
    (tmp_path / "evidence" / "user.txt").write_text("notes")
    expected_contents = read_directory_contents(tmp_path)
    with pytest.raises(heedmap.HeedmapError, match="--overwrite"):
        heedmap.predict(radiograph_model, images, out=tmp_path)
    write_series(new_cohort / "ct", create_phantom())
    with pytest.raises(heedmap.HeedmapError, match="no case could be used"):
        heedmap.predict(radiograph_model, new_cohort / "ct", out=tmp_path, overwrite=True)
    assert read_directory_contents(tmp_path) == expected_contents
    heedmap.predict(radiograph_model, images / "xray-1-000.png", out=tmp_path, overwrite=True)
    actual_names = sorted(path.name for path in (tmp_path / "evidence").iterdir())
    assert actual_names == ["user.txt", "xray-1-000.h5"]
    assert not (tmp_path / "metrics.json").exists()


def test_model_module_supports_attribution_functions(radiograph_model, new_cohort, tmp_path):
    path = new_cohort / "images" / "xray-1-002.png"
    case = heedmap.predict(radiograph_model, path, out=tmp_path / "results")["xray-1-002"]
    module = radiograph_model.module()
    image = cv2.imread(path, cv2.IMREAD_GRAYSCALE)
    pixels = module.pixels(image)
    assert module(pixels)[0].tolist() == pytest.approx(case.where.logit.tolist(), rel=0.1)
    probabilities, rollout, overlay = heedmap.explain_prediction(module, pixels, image, "cpu")
    assert probabilities == pytest.approx(case.probability, abs=0.02)
    assert (rollout.shape, overlay.shape) == ((8, 8), (224, 224, 3))
    assert heedmap.attribute(module, torch.cat([pixels] * 2), "legrad", 0).shape == (2, 8, 8)
    result = heedmap.explain(path, model=radiograph_model.folder, out=tmp_path / "explained")
    attribution = np.load(next(result.folder.rglob("*.npy")))
    actual_peak = case.where.coords[attribution.argmax()]
    expected_peak = case.where.coords[case.where.score.argmax()]
    assert np.abs(actual_peak - expected_peak).max() <= 20


@pytest.mark.parametrize(
    ("corrupt_model", "message"),
    [
        (lambda path: (path / "model.json").unlink(), "no model.json"),
        (lambda path: (path / "model.json").write_text("{"), "corrupt"),
        (lambda path: (path / "heads.safetensors").write_bytes(b"short"), "corrupt"),
        (
            lambda path: (path / "model.json").write_text(json.dumps({"format_version": 99})),
            "Upgrade heedmap",
        ),
    ],
)
def test_load_rejects_corrupt_or_newer_model(radiograph_model, tmp_path, corrupt_model, message):
    shutil.copytree(radiograph_model.folder / "model", tmp_path / "model")
    corrupt_model(tmp_path / "model")
    with pytest.raises(heedmap.HeedmapError, match=message):
        heedmap.load(tmp_path / "model")
