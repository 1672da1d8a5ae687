"""The Python API: arrays and DataFrames as inputs, and custom encoders and poolings."""

from dataclasses import replace

import cv2
import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import heedmap
from heedmap.dataset.synthetic import compute_lesion_hits, write_cohort, write_label_tables
from heedmap.utils import limits
from tests.cohorts import FAST_ENCODER_OPTIONS, read_directory_contents, write_bags
from tests.io.builders import create_phantom, write_nifti_scan

pytestmark = pytest.mark.slow

ENCODER_ARGUMENTS = {"size": 96, "mean": 0.5, "std": 0.5}


class LogSumExpPooling(nn.Module):
    def __init__(self, feature_dim, output_count):
        super().__init__()
        self.norm = nn.BatchNorm1d(feature_dim)
        self.score = nn.Linear(feature_dim, output_count)

    def forward(self, features, mask):
        scores = features.new_full((*mask.shape, self.score.out_features), -torch.inf)
        scores[mask] = self.score(self.norm(features[mask]))
        return scores.logsumexp(1), scores


class MeanPooling(LogSumExpPooling):
    def forward(self, features, mask):
        scores = super().forward(features, mask)[1]
        return scores.where(mask[..., None], 0).mean(1), scores


def build_small_encoder(seed=0, *extra_layers):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), nn.ReLU(), *extra_layers)


def read_images(cohort_directory):
    paths = sorted((cohort_directory / "images").iterdir())
    return {path.stem: cv2.imread(path, cv2.IMREAD_GRAYSCALE) for path in paths}


def create_feature_bags(case_count=40, seed=0):
    """Return bags and their labels. In positive bags, instance 4 has a high feature 0."""
    generator = np.random.default_rng(seed)
    labels = np.arange(case_count) % 2
    bags = {}
    for index, label in enumerate(labels):
        features = generator.normal(size=(generator.integers(6, 12), 10))
        features[4, 0] += 8 * label
        bags[index] = heedmap.Features(features)
    return bags, pd.Series(labels, name="tumor")


def test_train_gives_same_model_from_arrays_as_from_files(radiographs, radiograph_model, tmp_path):
    images = read_images(radiographs)
    labels = pd.read_csv(radiographs / "labels.csv")
    model = heedmap.train(images, labels=labels.set_index("image"), **FAST_ENCODER_OPTIONS)
    assert model.get_identity()["id"] == radiograph_model.get_identity()["id"]
    case_id, image = next(iter(images.items()))
    equivalent_images = {
        "rgb": np.dstack([image] * 3),
        "uint16": image * np.uint16(16),
        "float": torch.tensor(image / 255),
    }
    invalid_cases = {"cube": np.zeros((4, 9, 9)), "text": "a.png"}
    results = model.predict({case_id: image, **equivalent_images, **invalid_cases})
    expected = results[case_id]
    for name in equivalent_images:
        assert results[name].where.logit == pytest.approx(expected.where.logit, abs=0.02)
    assert "heedmap.Volume" in dict(results.failed)["cube"]
    assert "expected a numeric array" in dict(results.failed)["text"]
    model.save(tmp_path / "saved")
    loaded_model = heedmap.load(tmp_path / "saved")
    actual = loaded_model.predict({case_id: image})[case_id]
    assert actual.probability == pytest.approx(expected.probability)
    assert loaded_model.history.equals(model.history)
    assert heedmap.evaluate(tmp_path / "saved", labels=labels)["cases"] == 48


def test_predict_detects_in_place_array_modification(radiographs, radiograph_model):
    image = next(iter(read_images(radiographs).values()))
    assert radiograph_model.predict({"a": image})["a"].call == ("negative",)
    cv2.circle(image, (50, 50), 8, 250, -1)
    assert radiograph_model.predict({"a": image})["a"].call == ("positive",)


def test_embed_gives_same_features_for_volume_array_and_nifti(tmp_path):
    volume = create_phantom(row_count=64, column_count=64)
    write_nifti_scan(tmp_path / "a.nii.gz", volume)
    inputs = {"file": tmp_path / "a.nii.gz", "array": {"a": heedmap.Volume(volume, (5, 1, 1))}}
    features = {}
    for name, cases in inputs.items():
        heedmap.embed(cases, out=tmp_path / name, layer=1, size=56)
        with h5py.File(tmp_path / name / "a.h5") as file:
            features[name] = file["features"][()]
    assert features["file"] == pytest.approx(features["array"], abs=0.02)


def test_model_save_keeps_source_paths_valid(radiographs, radiograph_model, tmp_path):
    radiograph_model.save(tmp_path / "nested" / "copy")
    results = heedmap.Results(tmp_path / "nested" / "copy" / "model")
    actual = results.folder / results.cases["source"].iloc[0]
    assert actual.samefile(radiographs / "images" / "xray-0-000.png")
    with pytest.raises(heedmap.HeedmapError, match="would remove this input"):
        radiograph_model.save(radiograph_model.folder, overwrite=True)


def test_history_reflects_training_and_hyperparameters():
    bags, labels = create_feature_bags()
    model = heedmap.train(bags, labels=labels, folds=2, width=8, learning_rate=0.02, smoothing=0)
    history = model.history
    assert list(history) == ["fold", "step", "loss", "inner_score"]
    first_rows, last_rows = history.groupby("fold").first(), history.groupby("fold").last()
    assert len(last_rows) == 2 and (last_rows["loss"] < first_rows["loss"] / 2).all()
    assert (last_rows["inner_score"] > 0.8).all()
    assert model.folds[0].head.first.weight.shape == (6, 8, 10)
    untrained_history = heedmap.train(bags, labels=labels, folds=2, learning_rate=1e-8).history
    assert untrained_history["loss"].to_numpy() == pytest.approx(np.log(2), abs=0.03)


def test_smoothing_reduces_score_roughness(tmp_path):
    table = write_bags(tmp_path, 20)

    def measure_roughness(smoothing):
        model = heedmap.train(tmp_path / "bags", labels=table, folds=2, smoothing=smoothing)
        scores = [case.where.score[:6, 0] for case in heedmap.Results(model.validation).values()]
        return np.abs(np.diff(scores)).mean() / np.std(scores)

    assert measure_roughness(3) < 0.8 * measure_roughness(0)


def test_custom_pooling_trains_localizes_and_is_verified_on_load(tmp_path):
    bags, labels = create_feature_bags()
    model = heedmap.train(
        bags, labels=labels, pooling=LogSumExpPooling, folds=2, out=tmp_path, learning_rate=0.03
    )
    assert heedmap.Results(model.validation).metrics["mean"]["auroc"]["value"] > 0.95
    new_bags, _ = create_feature_bags(4, seed=1)
    evidence = heedmap.load(tmp_path, pooling=LogSumExpPooling).predict(new_bags)["1"].where
    assert evidence.score.argmax() == evidence.evidence.argmax() == 4
    assert evidence.evidence.sum(0) + evidence.bias == pytest.approx(evidence.logit)
    assert evidence.logit == model.predict(new_bags)["1"].where.logit
    for pooling, message in {None: "pooling=", MeanPooling: "outputs do not match"}.items():
        with pytest.raises(heedmap.HeedmapError, match=message):
            heedmap.load(tmp_path, pooling=pooling)


def test_custom_pooling_batch_norm_is_independent_of_test_fold():
    bags, labels = create_feature_bags()
    table = labels.rename_axis("id").to_frame().assign(fold=np.arange(40) // 20)
    options = {"labels": table, "splits": "fold", "pooling": LogSumExpPooling, "epochs": 2}
    shifted_bags = {
        index: heedmap.Features(bag.values + 2 * (index < 20)) for index, bag in bags.items()
    }
    expected = heedmap.train(bags, **options).folds[0].state_dict()
    actual = heedmap.train(shifted_bags, **options).folds[0].state_dict()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pooling": nn.Bilinear(1, 1, 1)}, "the class"),
        ({"pooling": lambda *_: nn.CosineSimilarity(), "width": 4}, "sets its own"),
        ({"pooling": "transformer", "width": 12}, "a multiple of 8"),
        ({"pooling": "max", "smoothing": 1}, "no attention to smooth"),
        ({"learning_rate": float("nan")}, "--learning-rate"),
        ({"encoder": build_small_encoder()}, "encoder_arguments"),
        ({"encoder": nn.Flatten(), "encoder_arguments": ENCODER_ARGUMENTS}, "no heatmap"),
        (
            {"encoder": nn.Flatten(2), "encoder_arguments": ENCODER_ARGUMENTS},
            "expected an output of shape",
        ),
    ],
)
def test_train_rejects_invalid_pooling_or_encoder(radiographs, options, message):
    with pytest.raises(heedmap.HeedmapError, match=message):
        heedmap.train(radiographs / "images", labels=radiographs / "labels.csv", **options)


def test_custom_encoder_is_unmodified_not_stored_and_verified_on_load(radiographs, tmp_path):
    images, labels = radiographs / "images", radiographs / "labels.csv"
    encoder = build_small_encoder()
    model = heedmap.train(
        images, labels=labels, encoder=encoder, encoder_arguments=ENCODER_ARGUMENTS, out=tmp_path
    )
    metrics = heedmap.evaluate(tmp_path, labels=labels, boxes=radiographs / "boxes.csv")
    assert metrics["mean"]["pointing"]["value"] > 0.9
    assert encoder.training and all(weight.requires_grad for weight in encoder.parameters())
    expected_files = {"model.json", "heads.safetensors", ".heedmap-files.json"}
    assert set(read_directory_contents(tmp_path / "model")) == expected_files
    loaded_model = heedmap.load(tmp_path, encoder=build_small_encoder())
    assert loaded_model.predict(images).predictions.equals(model.predict(images).predictions)
    invalid_encoders_by_message = {
        "pass it again": None,
        "weights": build_small_encoder(1),
        "outputs": build_small_encoder(0, nn.Tanh()),
    }
    for message, invalid_encoder in invalid_encoders_by_message.items():
        with pytest.raises(heedmap.HeedmapError, match=message):
            heedmap.load(tmp_path, encoder=invalid_encoder)


def test_convolutional_encoder_localizes_in_images(radiographs):
    model = heedmap.train(
        radiographs / "images", labels=radiographs / "labels.csv", encoder="resnet18.a1_in1k"
    )
    spec = model.intake.encoder
    assert (spec.layers, spec.size, spec.grid_size) == ([4], 288, 18)
    metrics = heedmap.evaluate(
        model.validation, labels=radiographs / "labels.csv", boxes=radiographs / "boxes.csv"
    )
    assert metrics["mean"]["pointing"]["value"] > 0.9


def test_convolutional_encoder_localizes_in_slices_and_pooled_encoder_scores_slices(tmp_path):
    scans = write_cohort(tmp_path / "scans", scan_count=30, seed=0)
    write_label_tables(scans, tmp_path)
    options = {"labels": tmp_path / "labels.csv", "folds": 2}
    model = heedmap.train(tmp_path / "scans", encoder="resnet18.a1_in1k", size=128, **options)
    results = model.predict(tmp_path / "scans")
    hits = []
    for scan in scans:
        # Its patches are twice as wide as the default encoder's, so the tolerance is 4 px larger.
        lesions = [replace(lesion, radius=lesion.radius + 4) for lesion in scan.lesions]
        hits.extend(compute_lesion_hits(replace(scan, lesions=lesions), results[scan.id]))
    assert np.mean(hits) > 0.7
    pooled_encoder = build_small_encoder(0, nn.AdaptiveMaxPool2d(1), nn.Flatten())
    model = heedmap.train(
        tmp_path / "scans", encoder=pooled_encoder, encoder_arguments=ENCODER_ARGUMENTS, **options
    )
    evidence = model.predict(tmp_path / "scans" / scans[0].id)[scans[0].id].where
    assert (len(evidence.score), evidence.closeups) == (scans[0].slice_count, ())


def test_inspect_rejects_arrays_over_case_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CASES", 3)
    with pytest.raises(heedmap.HeedmapError, match="at most 3 cases in one run, got 4"):
        heedmap.inspect(dict.fromkeys("abcd", heedmap.Features(np.ones((1, 2)))))
