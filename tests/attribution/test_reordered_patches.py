"""A model that reorders its tokens gives the same heatmap as one that does not, or an error."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import heedmap
from heedmap.attribution.methods import ATTRIBUTION_METHODS
from heedmap.attribution.tracing import TraceRecorder
from tests.attribution.vit_models import (
    IMAGE_SIZE,
    PATCH_SIZE,
    build_vit,
    create_random_pixels,
    create_transformers_config,
    perturb_weights,
)

PATCH_COUNT = (IMAGE_SIZE // PATCH_SIZE) ** 2
FEATURE_DIM = 16
PIXELS = create_random_pixels()


class ReorderingViT(nn.Module):
    """A ViT whose blocks receive the tokens at `choose_indices()`. Token 0 is the class token."""

    def __init__(self, choose_indices=None, *, embedding="convolution", block_index=0):
        super().__init__()
        torch.manual_seed(0)
        self.choose_indices = choose_indices or (lambda: torch.arange(PATCH_COUNT + 1))
        self.block_index = block_index
        self.is_linear = embedding == "linear"
        self.embedding = (
            nn.Linear(3 * PATCH_SIZE**2, FEATURE_DIM)
            if self.is_linear
            else nn.Conv2d(3, FEATURE_DIM, PATCH_SIZE, PATCH_SIZE)
        )
        self.norm = nn.LayerNorm(FEATURE_DIM) if embedding == "normalized" else nn.Identity()
        self.positions = nn.Parameter(torch.randn(PATCH_COUNT + 1, FEATURE_DIM))
        options = {"dropout": 0.0, "norm_first": True, "batch_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(FEATURE_DIM, 2, 8, **options) for _ in range(2)
        )
        self.head = nn.Linear(FEATURE_DIM, 3)

    def embed_patches(self, pixels):
        if self.is_linear:
            return self.embedding(nn.functional.unfold(pixels, PATCH_SIZE, stride=PATCH_SIZE).mT)
        return self.embedding(pixels).flatten(2).mT

    def forward(self, pixels):
        patches = self.embed_patches(pixels)
        tokens = self.norm(nn.functional.pad(patches, (0, 0, 1, 0)) + self.positions)
        indices = self.choose_indices()
        for block_index, block in enumerate(self.blocks):
            tokens = block(tokens[:, indices] if block_index == self.block_index else tokens)
        return self.head(tokens[:, indices.argmin()])


class MaeClassifier(nn.Module):
    def __init__(self, mask_ratio):
        super().__init__()
        config = create_transformers_config(transformers.ViTMAEConfig, mask_ratio=mask_ratio)
        self.encoder = perturb_weights(transformers.ViTMAEModel(config))
        self.head = nn.Linear(config.hidden_size, 3)
        self.noise = None

    def forward(self, pixels):
        with torch.no_grad():
            tokens = self.encoder(pixels, noise=self.noise).last_hidden_state
        return self.head(tokens[:, 0] + tokens[:, 1:].mean(1))


def shuffle_patches():
    return torch.cat([torch.zeros(1, dtype=torch.long), torch.randperm(PATCH_COUNT) + 1])


@pytest.mark.parametrize("method", ATTRIBUTION_METHODS)
def test_attribute_restores_patch_order_of_masked_autoencoder(method):
    model = MaeClassifier(mask_ratio=0.0)
    actual = heedmap.attribute(model, PIXELS, method, target=[0, 2])
    model.noise = torch.linspace(0, 1, PATCH_COUNT).expand(len(PIXELS), -1)  # The identity order.
    expected = heedmap.attribute(model, PIXELS, method, target=[0, 2])
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("method", ATTRIBUTION_METHODS)
@pytest.mark.parametrize("embedding", ["convolution", "normalized", "linear"])
def test_attribute_is_invariant_to_token_order(method, embedding):
    expected = heedmap.attribute(ReorderingViT(embedding=embedding), PIXELS, method)
    generator = torch.Generator().manual_seed(0)
    class_token_last = torch.arange(PATCH_COUNT + 1).roll(-1)
    orders = [torch.randperm(PATCH_COUNT + 1, generator=generator) for _ in range(3)]
    for choose_indices in (shuffle_patches, class_token_last.clone, *(row.clone for row in orders)):
        model = ReorderingViT(choose_indices, embedding=embedding)
        np.testing.assert_allclose(heedmap.attribute(model, PIXELS, method), expected, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("embedding", ["convolution", "normalized", "linear"])
def test_attribute_restores_patch_order_in_reduced_precision(dtype, embedding):
    expected, actual = (
        heedmap.attribute(
            ReorderingViT(choose_indices, embedding=embedding).to(dtype), PIXELS, discard_ratio=0
        )
        for choose_indices in (None, shuffle_patches)
    )
    np.testing.assert_allclose(actual, expected, atol=0.05)


@pytest.mark.parametrize("model_key", ["vit", "dinov2-registers", "timm", "torchvision"])
def test_token_order_of_plain_vit_takes_one_backward_pass(model_key):
    with patch.object(torch.autograd, "grad", wraps=torch.autograd.grad) as compute_gradient:
        trace = TraceRecorder(build_vit(model_key), PIXELS, None).record_trace()
    assert (trace.patch_token_indices, compute_gradient.call_count) == (None, 1)


@pytest.mark.parametrize("mask_ratio", [0.05, 0.75])
def test_attribute_rejects_masking(mask_ratio):
    with pytest.raises(heedmap.HeedmapError, match=r"MaeClassifier: .* mask_ratio=0"):
        heedmap.attribute(MaeClassifier(mask_ratio), PIXELS)


@pytest.mark.parametrize("embedding", ["convolution", "linear"])
@pytest.mark.parametrize("token_count", [10, 16])
def test_attribute_rejects_dropped_patches(embedding, token_count):
    model = ReorderingViT(lambda: torch.arange(token_count), embedding=embedding)
    with pytest.raises(heedmap.HeedmapError, match="expected one token for each patch"):
        heedmap.attribute(model, PIXELS)


@pytest.mark.parametrize("method", ["rollout", "libragrad"])
def test_attribute_rejects_shuffling_between_blocks(method):
    with pytest.raises(heedmap.HeedmapError, match="another order in block 2"):
        heedmap.attribute(ReorderingViT(shuffle_patches, block_index=1), PIXELS, method)


def test_attribute_rejects_head_that_depends_on_random_order():
    model = ReorderingViT(lambda: torch.randperm(PATCH_COUNT + 1))
    with pytest.raises(heedmap.HeedmapError, match="same token order in every forward pass"):
        heedmap.attribute(model, PIXELS)
    expected = heedmap.attribute(ReorderingViT(), PIXELS, "libragrad")
    np.testing.assert_allclose(heedmap.attribute(model, PIXELS, "libragrad"), expected, atol=1e-3)


@pytest.mark.parametrize("embedding", ["convolution", "linear"])
@pytest.mark.parametrize(
    "transform_patches",
    [
        lambda patches: patches * (torch.arange(PATCH_COUNT) % 3 > 0)[:, None],
        lambda patches: nn.functional.group_norm(patches.mT, 2).mT,
        lambda patches: patches.add_(1),
        torch.Tensor.detach,
    ],
    ids=["zeroed", "mixed", "in-place", "detached"],
)
def test_attribute_accepts_patches_that_are_modified_but_not_moved(embedding, transform_patches):
    model = ReorderingViT(embedding=embedding, block_index=1)
    embed_patches = model.embed_patches
    model.embed_patches = lambda pixels: transform_patches(embed_patches(pixels))
    model.blocks[1].register_forward_pre_hook(lambda _, inputs: inputs[0] + model.positions)
    actual = heedmap.attribute(model, PIXELS)
    patches = model.embed_patches(PIXELS).detach()
    model.embed_patches = lambda pixels: (
        embed_patches(pixels) - embed_patches(pixels).detach() + patches
    )
    np.testing.assert_allclose(actual, heedmap.attribute(model, PIXELS), atol=1e-3)
