import json
import shutil
from itertools import product

import cv2
import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax

import heedmap
from heedmap.training import batch_loader
from heedmap.utils.devices import DeviceBudget
from heedmap.utils.files import RECORD_FILENAME
from tests.cohorts import FAST_ENCODER_OPTIONS, read_directory_contents, save_table, write_bags
from tests.dataset import layouts

pytestmark = pytest.mark.slow


def train_on_bags(root, table, run_name="model", **options):
    labels = save_table(table, root / "labels.csv")
    return heedmap.train(root / "bags", labels=labels, out=root / run_name, **options)


def get_auroc(model):
    return heedmap.Results(model.validation).metrics["mean"]["auroc"]["value"]


def test_train_detects_and_localizes_finding(radiographs, radiograph_model, tmp_path):
    radiograph_model.save(tmp_path)
    metrics = heedmap.evaluate(
        tmp_path, labels=radiographs / "labels.csv", boxes=radiographs / "boxes.csv"
    )
    assert metrics["findings"]["spot"]["auroc"]["value"] > 0.95
    assert metrics["findings"]["spot"]["pointing"]["value"] > 0.85
    assert (metrics["cases"], metrics["patients"]) == (48, 24)


def test_validation_files_have_documented_format(radiographs, radiograph_model):
    directory = radiograph_model.validation
    table = pd.read_csv(directory / "predictions.csv")
    assert " ".join(table) == (
        "case finding probability low high call label fold group "
        "peak_x peak_y peak_slice peak_confidence"
    )
    assert (table.groupby("group")["fold"].nunique() == 1).all()
    assert (table.groupby("group").size() == 2).all()
    assert table["probability"].between(table["low"], table["high"]).all()
    case_id, source_path, evidence_path = pd.read_csv(directory / "cases.csv").iloc[0]
    assert (directory / source_path).samefile(radiographs / "images" / f"{case_id}.png")
    with h5py.File(directory / evidence_path) as file:
        assert {file[name].shape for name in ("score", "attention", "attention_sd")} == {(64, 1)}
        assert file["coords"][[0, 1, -1]].tolist() == [[10, 7.5], [30, 7.5], [150, 112.5]]
        assert file.attrs["bias"] == pytest.approx(0, abs=0.15)
        assert expit(file.attrs["logit"]) == pytest.approx(table["probability"][0], abs=1e-6)


def test_run_contains_no_absolute_path_or_patient_id(radiographs, radiograph_model):
    contents = read_directory_contents(radiograph_model.folder)
    for path, content in contents.items():
        assert b"secret-" not in content
        assert str(radiographs).encode() not in content
        assert path.startswith("validation/") or b"xray-0" not in content
    assert {path.partition("/")[0] for path in contents} == {"model", "validation", RECORD_FILENAME}
    assert len(json.loads(contents["model/model.json"])["encoder"]["revision"]) == 40


def test_train_reuses_cache_and_is_deterministic(radiographs, radiograph_model, tmp_path, caplog):
    rng_state = torch.get_rng_state()
    model = heedmap.train(
        radiographs / "images",
        labels=radiographs / "labels.csv",
        out=tmp_path,
        **FAST_ENCODER_OPTIONS,
    )
    assert "48 of 48 cases are in the cache" in caplog.text
    assert torch.equal(rng_state, torch.get_rng_state())
    for name in ("model/heads.safetensors", "validation/predictions.csv"):
        assert (model.folder / name).read_bytes() == (radiograph_model.folder / name).read_bytes()


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    ("pooling", "covariance"),
    [
        *product(("tied", "free", "transformer"), ("diag", "zero")),
        *product(("mean", "max", "abmil"), ("diag",)),
    ],
)
def test_pooling_trains_and_evidence_sums_to_logit(tmp_path, pooling, covariance, class_count):
    table = write_bags(tmp_path, 45, class_count)
    if class_count == 3:
        table["label"] = table["label"].map(dict(enumerate(["normal", "LUAD", "LUSC"])))
    model = train_on_bags(
        tmp_path, table, pooling=pooling, covariance=covariance, folds=3, epochs=20
    )
    assert get_auroc(model) > 0.85
    results = heedmap.predict(model, tmp_path / "bags", out=tmp_path / "results")
    activation = softmax if class_count == 3 else expit
    for case in results.values():
        evidence = case.where
        assert evidence.evidence.sum(0) + evidence.bias == pytest.approx(evidence.logit, abs=1e-6)
        assert evidence.attention.sum(0) == pytest.approx(1, abs=1e-5)
        assert case.probability == pytest.approx(activation(evidence.logit), abs=1e-6)
    if pooling == "tied":
        assert results["bag001"].where.score[:, 0].argmax() in (3, 4, 5)


def test_train_on_shuffled_labels_gives_chance_auroc(tmp_path):
    table = write_bags(tmp_path, 300)
    aurocs = []
    for seed in range(4):
        shuffled_table = table.assign(label=np.random.default_rng(seed).permutation(table["label"]))
        aurocs.append(get_auroc(train_on_bags(tmp_path, shuffled_table, epochs=5, overwrite=True)))
    assert np.mean(aurocs) == pytest.approx(0.5, abs=0.05)


def test_train_excludes_unknown_labels_from_loss_and_metrics(tmp_path):
    table = write_bags(tmp_path).astype({"label": object})
    table.loc[:19, "label"] = -1
    results = heedmap.Results(train_on_bags(tmp_path, table).validation)
    assert results.predictions["label"].isna().sum() == 20
    assert results.metrics["findings"]["label"]["positives"] == 20
    assert results["bag019"].probability > 0.8


def test_model_is_independent_of_test_split(tmp_path):
    table = write_bags(tmp_path).assign(split=["train"] * 44 + ["test"] * 16)
    expected = train_on_bags(tmp_path, table, "expected", splits="split")
    for case_id in table["slide_id"][44:]:
        with h5py.File(tmp_path / "bags" / f"{case_id}.h5", "r+") as file:
            file["features"][...] = 7 * file["features"][()] + 3
    table.loc[44:, "label"] = 1 - table["label"][44:]
    actual = train_on_bags(tmp_path, table, "actual", splits="split")
    assert actual.get_identity()["id"] == expected.get_identity()["id"]
    assert len(heedmap.Results(expected.validation)) == 16


def test_train_keeps_reencoded_copies_in_one_fold(radiographs, tmp_path):
    images = tmp_path / "images"
    shutil.copytree(radiographs / "images", images)
    table = pd.read_csv(radiographs / "labels.csv")
    for index in range(6):
        is_jpeg = index % 2
        filename, _, label = table.iloc[4 * index + 2 * is_jpeg]
        copy_filename = f"copy-{filename[:-4]}.{'jpg' if is_jpeg else 'bmp'}"
        write_options = [cv2.IMWRITE_JPEG_QUALITY, 100] if is_jpeg else []
        cv2.imwrite(images / copy_filename, cv2.imread(images / filename), write_options)
        table.loc[len(table)] = copy_filename, f"other-{index}", label
    labels = save_table(table, tmp_path / "labels.csv")
    model = heedmap.train(
        images, labels=labels, out=tmp_path / "model", epochs=1, **FAST_ENCODER_OPTIONS
    )
    predictions = heedmap.Results(model.validation).predictions.set_index("case")
    assert predictions["group"].nunique() == 24
    for case_id in predictions.index[predictions.index.str.startswith("copy-")]:
        assert predictions["fold"][case_id] == predictions["fold"][case_id.removeprefix("copy-")]


def test_train_excludes_duplicate_of_test_case(tmp_path):
    table = write_bags(tmp_path).assign(split=["train"] * 44 + ["test"] * 16)
    shutil.copy(tmp_path / "bags" / "bag050.h5", tmp_path / "bags" / "bag000.h5")
    model = train_on_bags(tmp_path, table, splits="split", epochs=1)
    results = heedmap.predict(model, tmp_path / "bags", out=tmp_path / "results")
    assert results.info.seen == table["slide_id"][1:44].tolist()


def test_train_lists_invalid_bags_and_uses_the_others(tmp_path):
    table = write_bags(tmp_path)
    features_by_case = {
        "bag000": np.ones((4, 5)),
        "bag001": np.full((4, 12), np.nan),
        "bag002": np.zeros((1, 12)),
    }
    for case_id, features in features_by_case.items():
        with h5py.File(tmp_path / "bags" / f"{case_id}.h5", "w") as file:
            file["features"] = features
    model = train_on_bags(tmp_path, table, epochs=2)
    assert "got 5." in dict(model.failed)["bag000"]
    assert sorted(dict(model.failed)) == ["bag000", "bag001"]
    results = heedmap.Results(model.validation)
    assert len(results) == 58
    assert "Smoothing is off for 1 case without coordinates." in results.info.notes
    assert any("No patients" in note for note in results.info.notes)


def test_chunked_training_matches_unchunked_training(tmp_path, monkeypatch):
    table = write_bags(tmp_path, 20)
    unchunked_model = train_on_bags(tmp_path, table, "unchunked", covariance="zero", epochs=3)
    monkeypatch.setattr("heedmap.nn.head._CHUNK_SIZE", 5)
    monkeypatch.setattr(
        batch_loader, "compute_device_budget", lambda device: DeviceBudget(10, 200, 200, 0, 1)
    )
    chunked_model = train_on_bags(tmp_path, table, "chunked", covariance="zero", epochs=3)
    expected = heedmap.Results(unchunked_model.validation).predictions["probability"]
    actual = heedmap.Results(chunked_model.validation).predictions["probability"]
    assert actual.to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-3)


@layouts.parametrize_public_layouts
def test_train_and_evaluate_accept_unedited_public_layout(tmp_path, layout, options):
    cases, table = layout(tmp_path)
    options = {name: tmp_path / value for name, value in options.items()}
    has_features = layout in (layouts.write_clam_dataset, layouts.write_stamp_dataset)
    encoder_options = {} if has_features else FAST_ENCODER_OPTIONS
    model = heedmap.train(cases, labels=table, out=tmp_path / "model", **options, **encoder_options)
    assert not model.failed
    metrics = heedmap.Results(model.validation).metrics
    assert metrics["mean"]["auroc"]["value"] > 0.75
    assert len(metrics.get("splits", [])) == (3 if layout is layouts.write_clam_dataset else 0)
    assert heedmap.evaluate(model.folder, labels=table)["mean"] == metrics["mean"]


def test_train_gives_same_model_from_embedded_features(radiographs, radiograph_model, tmp_path):
    heedmap.embed(radiographs / "images", out=tmp_path / "features", **FAST_ENCODER_OPTIONS)
    model = heedmap.train(
        tmp_path / "features", labels=radiographs / "labels.csv", out=tmp_path / "model"
    )
    assert model.get_identity()["id"] == radiograph_model.get_identity()["id"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pooling": "most"}, "tied, free"),
        ({"folds": 0}, "--folds: expected a number from 1 to 10000, got 0"),
        ({"folds": 40}, "too few patients"),
        ({"seed": -1}, "--seed"),
        ({"layer": 13}, "from 1 to 12"),
        ({"size": 100}, "a multiple of the patch size"),
        ({"size": 14 * 65}, "limit of 4,097"),
        ({"device": "tpu"}, "expected an available device"),
        ({"window": "brain"}, "needs CT"),
    ],
)
def test_train_rejects_invalid_option_and_writes_nothing(radiographs, tmp_path, options, message):
    labels = radiographs / "labels.csv"
    with pytest.raises(heedmap.HeedmapError, match=message):
        heedmap.train(radiographs / "images", labels=labels, out=tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())
