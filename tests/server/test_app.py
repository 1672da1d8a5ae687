"""The app on a plain classifier, with a real server and a real browser."""

import json
import socket

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from transformers import ViTConfig, ViTForImageClassification

from heedmap.attribution.classifiers import load_classifier
from heedmap.attribution.explanation import Explanation
from heedmap.commands.app import app
from heedmap.report.explanations import render_explanation_page
from heedmap.utils.errors import HeedmapError
from tests.io.builders import create_phantom, write_series
from tests.report.browser import click_case_button, locate_heatmap_peak, wait_for_render
from tests.server.serving import open_app_page, upload_files

LABELS = ['</iframe><b>cat</b> "${1}" {{2}}', *(f"class {index}" for index in range(1, 30))]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    torch.manual_seed(0)
    config = ViTConfig(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        image_size=32,
        patch_size=8,
        id2label=dict(enumerate(LABELS)),
        problem_type="single_label_classification",
    )
    model = ViTForImageClassification(config)
    model.classifier.bias.data[0] = 3
    model.save_pretrained(directory)
    preprocessor_config = {"size": 32, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor_config))
    return directory


@pytest.fixture(scope="module")
def app_page(browser, classifier):
    with open_app_page(browser, classifier) as page:
        yield page


def write_noise(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 255, (40, 60, 3), np.uint8)
    Image.fromarray(pixels).save(path)
    return pixels


def test_upload_image_shows_case_view(app_page, classifier, tmp_path):
    pixels = write_noise(tmp_path / "noise.png")
    result = upload_files(app_page, [tmp_path / "noise.png"])
    wait_for_render(result)
    expected = load_classifier(str(classifier)).explain_image(pixels).probabilities[0]
    assert result.locator("#case-id").inner_text() == "noise"
    assert result.locator(".finding .name").first.text_content() == LABELS[0]
    assert result.locator(".finding b").first.inner_text() == f"{expected:.2f}"
    assert result.locator(".finding").count() == 5


def test_upload_dicom_directory_lists_slices(app_page, tmp_path):
    write_series(tmp_path / "series", create_phantom(slice_count=4))
    result = upload_files(app_page, tmp_path / "series")
    expect(result.locator("#case-table a")).to_have_count(4)


def test_upload_images_shows_top_classes_per_image(app_page, classifier, tmp_path):
    expected_classes = {}
    for name, color in {"red": (255, 0, 0), "blue": (0, 0, 255)}.items():
        noise = write_noise(tmp_path / f"{name}.png")
        pixels = (noise // 4 + np.multiply(color, 0.7)).astype("u1")
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
        logits = load_classifier(str(classifier)).explain_image(pixels).logits
        expected_classes[name] = [LABELS[index] for index in np.argsort(-logits)[:5]]
    assert set(expected_classes["red"]) != set(expected_classes["blue"])
    result = upload_files(app_page, [tmp_path / f"{name}.png" for name in expected_classes])
    for name, expected in expected_classes.items():
        result.get_by_role("link", name=name).click()
        wait_for_render(result)
        assert result.locator(".finding .name").all_text_contents() == expected
        result.get_by_role("button", name="All cases").click()


def test_app_applies_activation_option(browser, classifier, tmp_path):
    pixels = write_noise(tmp_path / "a.png")
    logit = load_classifier(str(classifier)).explain_image(pixels).logits[0]
    with open_app_page(browser, classifier, activation="sigmoid") as page:
        result = upload_files(page, [tmp_path / "a.png"])
        wait_for_render(result)
        assert result.locator(".finding b").first.inner_text() == f"{1 / (1 + np.exp(-logit)):.2f}"


def test_app_rejects_port_in_use(classifier):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(HeedmapError, match="--port"),
    ):
        app(classifier, port=listener.getsockname()[1], device="cpu", block=False)


def test_explanation_page_draws_heatmap_on_model_crop(page):
    heatmaps = np.zeros((2, 4, 4), np.float32)
    heatmaps[0, 0, 3] = heatmaps[1, 3, 1] = 1
    image = np.full((200, 600), 90, np.uint8)
    logits = np.array([-2, 0, 7.5])
    explanation = Explanation(
        image, (200, 0, 400, 200), "legrad", tuple("abc"), (2, 0), heatmaps, logits, None
    )
    page.set_content(render_explanation_page({"wide": explanation}, [], model_name="vit"))
    wait_for_render(page)
    assert page.locator(".finding").all_inner_texts() == ["c\n7.50", "a\n-2.00"]
    assert "logits" in page.locator("#case-notes").inner_text()
    assert locate_heatmap_peak(page, (600, 200)) == pytest.approx((375, 25), abs=8)
    click_case_button(page, "a -2.00")
    assert locate_heatmap_peak(page, (600, 200)) == pytest.approx((275, 175), abs=8)
