import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from heedmap.attribution.methods import ATTRIBUTION_METHODS, attribute
from heedmap.utils.errors import HeedmapError
from tests.attribution.vit_models import (
    FEATURE_DIM,
    build_vit,
    compute_full_matrix_rollout,
    create_clip_model,
    create_random_pixels,
    normalize_patch_scores,
    perturb_weights,
    run_eager_attention,
)

parametrize_methods = pytest.mark.parametrize("method", ATTRIBUTION_METHODS)


class Wrapper(nn.Module):
    def __init__(self, wrapped_model, forward):
        super().__init__()
        self.wrapped_model = wrapped_model
        self._forward = forward

    def forward(self, pixels):
        return self._forward(self.wrapped_model, pixels)


class TwoBlockClassifier(nn.Module):
    """Reads the patches of two blocks through hooks, with attention pooling per finding."""

    def __init__(self):
        super().__init__()
        self.encoder = build_vit("dinov2-registers").dinov2_with_registers
        self.blocks = self.encoder.encoder.layer
        del self.blocks[2:]
        torch.manual_seed(0)
        self.head = nn.Sequential(nn.Linear(2 * FEATURE_DIM, 8), nn.GELU(), nn.Linear(8, 3))
        self.requires_grad_(False)

    def forward(self, pixels):
        outputs = []
        hooks = [
            block.register_forward_hook(lambda _, __, output: outputs.append(output))
            for block in self.blocks
        ]
        self.encoder(functional.interpolate(pixels, (24, 48)))
        for hook in hooks:
            hook.remove()
        patches = [functional.layer_norm(output[:, 3:], (FEATURE_DIM,)) for output in outputs]
        scores = self.head(torch.cat(patches, dim=2).float())
        self.attention = (4 * scores).softmax(1)
        return (self.attention * scores).sum(1)


def test_rollout_starts_at_each_pooled_block_with_per_finding_weights():
    model = TwoBlockClassifier().eval()
    pixels = create_random_pixels()
    actual = attribute(model, pixels, target=[0, 2])
    model(pixels)
    _, attentions = run_eager_attention(model.encoder, functional.interpolate(pixels, (24, 48)))
    total = compute_full_matrix_rollout(attentions[:1]) + compute_full_matrix_rollout(attentions)
    for column, finding in enumerate([0, 2]):
        scores = np.einsum("bn,bnm->bm", model.attention[..., finding].numpy(), total[:, 3:])
        expected = normalize_patch_scores(scores, (3, 6))
        np.testing.assert_allclose(actual[:, column], expected, atol=1e-4)


@parametrize_methods
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_attribute_supports_frozen_model_built_and_called_without_gradients(method, context):
    expected = attribute(TwoBlockClassifier(), create_random_pixels(), method, [0, 2])
    assert np.abs(expected[:, 0] - expected[:, 1]).max() > 0.2
    with context():
        targets = torch.tensor([0, 2])
        actual = attribute(TwoBlockClassifier(), create_random_pixels(), method, targets)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@parametrize_methods
@pytest.mark.parametrize("cast_mode", ["weights", "autocast"])
def test_attribute_supports_bfloat16_encoder_with_float32_head(method, cast_mode):
    model = TwoBlockClassifier()
    pixels = create_random_pixels()
    expected = attribute(model, pixels, method, 1, discard_ratio=0)
    if cast_mode == "weights":
        model.encoder.bfloat16()
    with torch.autocast("cpu", enabled=cast_mode == "autocast"):
        actual = attribute(model, pixels, method, 1, discard_ratio=0)
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.97


def run_with_frozen_encoder(vit, pixels):
    with torch.no_grad():
        tokens = vit.forward_features(pixels)
    return vit.forward_head(tokens)


@parametrize_methods
@pytest.mark.parametrize(
    "forward",
    [
        run_with_frozen_encoder,
        lambda vit, pixels: (vit(pixels), None),
        lambda vit, pixels: {"logits": vit(pixels)},
    ],
)
def test_attribute_on_wrapper_matches_wrapped_model(method, forward):
    vit = build_vit("timm")
    pixels = create_random_pixels()
    actual = attribute(Wrapper(vit, forward), pixels, method)
    np.testing.assert_allclose(actual, attribute(vit, pixels, method), atol=1e-5)


def test_attribute_on_detached_encoder_supports_only_rollout():
    def run_with_detached_encoder(vit, pixels):
        return vit.forward_head(vit.forward_features(pixels).detach()).softmax(1)

    vit = build_vit("timm-mean")
    pixels = create_random_pixels()
    model = Wrapper(vit, run_with_detached_encoder)
    np.testing.assert_allclose(attribute(model, pixels), attribute(vit, pixels), atol=1e-5)
    for method in ATTRIBUTION_METHODS[1:]:
        with pytest.raises(HeedmapError, match="detach"):
            attribute(model, pixels, method)


def test_attribute_rejects_model_that_runs_its_vit_twice():
    model = Wrapper(build_vit("timm"), lambda vit, pixels: vit(pixels) + vit(pixels.flip(3)))
    with pytest.raises(HeedmapError, match="several times"):
        attribute(model, create_random_pixels())


def test_attribute_ignores_text_tower_of_zero_shot_classifier():
    clip = perturb_weights(create_clip_model())
    pixels = create_random_pixels()
    model = Wrapper(clip, lambda clip, pixels: clip(torch.tensor([[1, 2], [3, 4], [5, 6]]), pixels))
    expected = attribute(clip.vision_model, pixels)
    np.testing.assert_allclose(attribute(model, pixels), expected, atol=1e-5)
    assert attribute(model, pixels, "legrad", [0, 2]).shape == (2, 2, 4, 4)


def test_attribute_infers_grid_from_aspect_ratio_without_convolutional_embedding():
    class LinearEmbeddingViT(nn.Module):
        def __init__(self):
            super().__init__()
            self.patch_embedding = nn.Linear(3 * 64, 16)
            self.head = nn.Linear(16, 2)
            layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 2)

        def forward(self, pixels):
            patches = functional.unfold(pixels, 8, stride=8).mT
            return self.head(self.encoder(self.patch_embedding(patches)).mean(1))

    heatmaps = attribute(LinearEmbeddingViT(), create_random_pixels(1, 16, 64), "legrad")
    assert heatmaps.shape == (1, 2, 8)
