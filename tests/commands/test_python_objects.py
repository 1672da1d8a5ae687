"""Python objects are accepted wherever the command line takes a directory."""

from urllib.request import urlopen

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import heedmap
from tests.attribution import vit_models
from tests.cohorts import create_patient_bags

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def feature_run():
    bags, labels = create_patient_bags(20)
    return heedmap.train(bags, labels=labels, folds=2, epochs=1), bags, labels


def test_model_and_results_select_the_same_validation(feature_run):
    model, _, labels = feature_run
    results = heedmap.Results(model)
    assert results.folder == heedmap.Results(results).folder == model.validation
    assert heedmap.evaluate(model, labels=labels)["mean"] == results.metrics["mean"]
    table = heedmap.compare([model, results], labels=labels).table
    assert (table["difference"].dropna() == 0).all()
    assert heedmap.load(model) is model


def test_compare_takes_any_collection_but_not_one_input(feature_run):
    model, _, labels = feature_run
    runs = {"first": model, "second": model}
    expected = heedmap.compare([model, model], labels=labels).table
    pd.testing.assert_frame_equal(heedmap.compare(runs.values(), labels=labels).table, expected)
    for argument in (model, heedmap.Results(model), str(model.folder), model.folder):
        with pytest.raises(heedmap.HeedmapError, match=r"two or more.*got 1"):
            heedmap.compare(argument, labels=labels)


def test_single_array_is_one_case(feature_run):
    model, bags, _ = feature_run
    case_id, bag = next(iter(bags.items()))
    expected = model.predict({case_id: bag})[case_id].probability
    assert model.predict(bag)["case"].probability == pytest.approx(expected)
    with pytest.raises(heedmap.HeedmapError, match=r"heedmap\.Features"):
        model.predict(bag.values)


@pytest.mark.parametrize("argument", [None, 3, pd.DataFrame({"a": [1]})], ids=type)
def test_argument_of_wrong_type_is_named(feature_run, tmp_path, argument):
    model, bags, labels = feature_run
    calls = [
        lambda: heedmap.Results(argument),
        lambda: heedmap.load(argument),
        lambda: heedmap.evaluate(argument, labels=labels),
        lambda: heedmap.export(argument, to="png", out=tmp_path / "out"),
        lambda: heedmap.predict(argument, bags),
        lambda: heedmap.explain(np.eye(64, dtype=np.uint8), model=argument, out=tmp_path / "out"),
        lambda: heedmap.app(argument, block=False),
    ]
    for call in calls:
        with pytest.raises(heedmap.HeedmapError, match=f"got {type(argument).__name__}"):
            call()
    with pytest.raises(heedmap.HeedmapError):
        model.predict(argument)


def test_app_serves_model_and_results_objects(feature_run):
    model = feature_run[0]
    for served, expected in (
        (model, "The model predicts"),
        (heedmap.Results(model), "out of fold"),
    ):
        server = heedmap.app(served, block=False)
        try:
            with urlopen(server.local_url) as response:
                assert expected in response.read().decode()
        finally:
            server.close()


def test_explain_gives_same_heatmap_for_model_module_and_directory(
    radiographs, radiograph_model, tmp_path
):
    image = Image.open(next((radiographs / "images").iterdir()))
    heatmaps = []
    for model in (radiograph_model.folder, radiograph_model, radiograph_model.module()):
        result = heedmap.explain(image, model=model, out=tmp_path / "out", overwrite=True)
        heatmaps.append(np.load(next(result.folder.rglob("*.map.npy"))))
    np.testing.assert_allclose(heatmaps[1:], [heatmaps[0]] * 2, atol=1e-5)
    assert heedmap.export(radiograph_model, to="png", out=tmp_path / "png").files


def test_explain_matches_attribute_and_leaves_module_unchanged(tmp_path):
    module = vit_models.build_vit("vit").train()
    size = vit_models.IMAGE_SIZE
    image = np.random.default_rng(0).integers(0, 256, (size, size, 3), dtype=np.uint8)
    with pytest.raises(heedmap.HeedmapError, match="add --mean, --std"):
        heedmap.explain(image, model=module, out=tmp_path / "out", size=size)
    result = heedmap.explain(image, model=module, out=tmp_path / "out", size=size, mean=0, std=1)
    pixels = torch.tensor(image).permute(2, 0, 1)[None] / 255
    expected = heedmap.attribute(module, pixels, "libragrad")[0]
    actual = np.load(next(result.folder.rglob("*.map.npy")))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert module.training
