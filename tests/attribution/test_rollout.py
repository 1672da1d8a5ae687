import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from heedmap.attribution import rollout
from heedmap.attribution.explain_prediction import explain_prediction
from heedmap.attribution.figures import visualize_rollout
from heedmap.attribution.methods import attribute
from heedmap.attribution.overlay import rollout_to_heatmap
from heedmap.attribution.rollout import compute_attention_rollout
from tests.attribution.vit_models import (
    build_vit,
    compute_full_matrix_rollout,
    create_random_pixels,
    normalize_patch_scores,
)

GRAY_IMAGE = np.random.default_rng(0).integers(0, 256, (30, 50), dtype=np.uint8)


def create_attentions(token_count, layer_count=3, image_count=2, head_count=3, seed=0):
    shape = (layer_count, image_count, head_count, token_count, token_count)
    logits = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return list(logits.softmax(-1))


@given(
    grid=st.tuples(st.integers(1, 6), st.integers(2, 6)),
    prefix_token_count=st.integers(1, 5),
    layer_count=st.integers(1, 4),
    head_fusion=st.sampled_from(rollout.HEAD_FUSIONS),
    discard_ratio=st.sampled_from([0, 0.3, 0.9, 0.999]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    seed=st.integers(0, 99),
)
def test_rollout_equals_full_matrix_product_and_preserves_its_input(
    grid, prefix_token_count, layer_count, head_fusion, discard_ratio, dtype, seed
):
    token_count = grid[0] * grid[1] + prefix_token_count
    layers = [layer.to(dtype) for layer in create_attentions(token_count, layer_count, seed=seed)]
    original_layers = torch.stack(layers)
    actual = compute_attention_rollout(
        layers, head_fusion, discard_ratio, grid=grid, prefix_tokens=prefix_token_count
    )
    product = compute_full_matrix_rollout(layers, head_fusion, discard_ratio)
    expected = normalize_patch_scores(product[:, 0], grid)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert torch.equal(torch.stack(layers), original_layers)


def test_rollout_accepts_arrays_and_tensors_that_require_grad():
    layers = create_attentions(17)
    expected = compute_attention_rollout(layers)
    assert expected.shape == (2, 4, 4)
    np.testing.assert_array_equal(compute_attention_rollout(np.stack(layers)), expected)
    differentiable_layers = tuple(layer.requires_grad_() for layer in layers)
    np.testing.assert_array_equal(compute_attention_rollout(differentiable_layers), expected)


def test_rollout_starts_from_patch_mean_without_class_token():
    layers = create_attentions(16)
    expected = normalize_patch_scores(compute_full_matrix_rollout(layers).mean(1), (4, 4))
    actual = compute_attention_rollout(layers, prefix_tokens=0)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("discard_ratio", [0, 0.9])
def test_rollout_returns_zeros_for_uniform_attention(discard_ratio):
    layers = [torch.full((1, 3, 197, 197), 1 / 197)] * 12
    assert not compute_attention_rollout(layers, discard_ratio=discard_ratio).any()


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        (create_attentions(17), {"discard_ratio": 1}, r"\[0, 1\)"),
        (create_attentions(17), {"discard_ratio": -0.1}, r"\[0, 1\)"),
        (create_attentions(17), {"head_fusion": "sum"}, "mean"),
        (create_attentions(21), {}, "square grid"),
        (create_attentions(17), {"grid": (3, 5)}, "3 × 5"),
        (create_attentions(17) + create_attentions(10), {}, "same images and tokens"),
        ([torch.ones(3, 17, 17)], {}, "images, heads"),
        ((), {}, "no attentions"),
        ([None, None], {}, "no attentions"),
        (None, {}, "no attentions"),
    ],
)
def test_rollout_rejects_invalid_arguments(layers, options, message):
    with pytest.raises(ValueError, match=message):
        compute_attention_rollout(layers, **options)


def test_discard_on_device_matches_cpu_without_host_transfer():
    fused = rollout.fuse_heads(create_attentions(17)[0].bfloat16(), "max")
    expected = rollout.discard_low_attention(fused.clone(), 0.9)
    actual = rollout.discard_low_attention_on_device(fused, int(17**2 * 0.9))
    assert torch.equal(actual, expected)
    # A tensor on the meta device has no data, so any transfer would raise.
    layer = rollout.fuse_heads(torch.empty(2, 3, 17, 17, device="meta"), "mean")
    weights = rollout.apply_rollout_step(layer[:, :1], rollout.discard_low_attention(layer, 0.9))
    assert weights.shape == (2, 1, 17)


def test_overlay_clips_interpolation_overshoot_and_undershoot():
    heatmap = np.pad(np.ones((2, 2)), 2)
    overlay = rollout_to_heatmap(heatmap[None], GRAY_IMAGE, alpha=1)
    min_color, max_color = cv2.applyColorMap(np.uint8([[0, 255]]), cv2.COLORMAP_JET)[0, :, ::-1]
    assert overlay.shape == (224, 224, 3)
    assert (overlay[100:124, 100:124] == max_color).all()
    assert (overlay[:50, 100:124] == min_color).all()


def test_overlay_preserves_image_size_and_colors_and_rejects_invalid_inputs():
    expected = np.dstack([GRAY_IMAGE, GRAY_IMAGE // 2, GRAY_IMAGE // 4])
    for image in (expected, Image.fromarray(expected)):
        actual = rollout_to_heatmap(np.eye(3), image, alpha=0, image_size=None)
        assert (actual == expected).all()
    with pytest.raises(ValueError, match="uint8"):
        rollout_to_heatmap(np.eye(3), GRAY_IMAGE / 255)
    with pytest.raises(ValueError, match="rows, columns"):
        rollout_to_heatmap(np.ones((2, 3, 3)), GRAY_IMAGE)


def test_visualize_rollout_sorts_and_colors_bars_and_does_not_parse_math(tmp_path):
    scores = torch.tensor([0.4, 0.9, 0.1, 0.2])
    names = ["b", r"$\bad$", "d", "c"]
    path = tmp_path / "figure.png"
    figure = visualize_rollout(np.eye(4), GRAY_IMAGE, r"$\x$", scores, names, path)
    bar_axes = figure.axes[3]
    assert [label.get_text() for label in bar_axes.get_yticklabels()] == ["d", "c", "b", r"$\bad$"]
    colors = [bar.get_facecolor() for bar in bar_axes.patches]
    assert colors[0] == colors[1] and len(set(colors)) == 3
    assert bar_axes.lines[0].get_xdata()[0] == 0.5
    assert Image.open(path).width > 1000
    assert len(visualize_rollout(np.eye(4), GRAY_IMAGE).axes) == 4  # 3 panels and the color bar.


class AttentionStub(nn.Module):
    """Returns fixed logits and `attentions`."""

    def __init__(self, attentions):
        super().__init__()
        self.attentions = attentions
        self.dropout = nn.Dropout(0.9)

    def forward(self, pixels, output_attentions=False):
        assert output_attentions and not torch.is_grad_enabled()
        return self.dropout(torch.tensor([[0.0, 2.0]])), self.attentions


def test_explain_prediction_infers_grid_of_returned_attentions_from_input():
    model = AttentionStub(create_attentions(145, image_count=1))
    pixels = torch.zeros(3, 128, 288)
    probabilities, actual, overlay = explain_prediction(model, pixels, GRAY_IMAGE, "cpu")
    expected = compute_attention_rollout(model.attentions, grid=(8, 18))[0]
    np.testing.assert_allclose(probabilities, [0.5, 0.8808], atol=1e-4)
    np.testing.assert_allclose(actual, expected)
    assert overlay.shape == (224, 224, 3) and model.training


@pytest.mark.parametrize("attentions", [(), None, [None]])
def test_explain_prediction_rejects_empty_attentions(attentions):
    with pytest.raises(ValueError, match="no usable attention"):
        explain_prediction(AttentionStub(attentions), torch.zeros(1, 3, 32, 32), GRAY_IMAGE, "cpu")


def test_explain_prediction_captures_fused_attention():
    model = build_vit("dinov2-registers")
    pixels = create_random_pixels(1)
    probabilities, heatmap, _ = explain_prediction(model, pixels, GRAY_IMAGE, "cpu", list("abcde"))
    np.testing.assert_allclose(probabilities, model(pixels).logits[0].sigmoid().detach(), atol=1e-5)
    np.testing.assert_allclose(heatmap, attribute(model, pixels)[0])
    with pytest.raises(ValueError, match="5 findings"):
        explain_prediction(model, pixels, GRAY_IMAGE, "cpu", ["a"])


def test_explain_prediction_imports_no_plotting_or_model_library():
    code = "import sys, heedmap.attribution.explain_prediction; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"matplotlib", "transformers", "timm", "pandas"} & set(module_names)
