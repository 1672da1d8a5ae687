"""LibraGrad's gradients satisfy completeness, and its heatmap equals FullGrad+."""

import numpy as np
import pytest
import torch
from torch import nn

from heedmap.attribution.libragrad import LibraGradRecorder
from heedmap.attribution.methods import attribute, attribute_with_logits
from heedmap.encoders.blocks import find_block_stacks
from heedmap.encoders.model_calls import use_eval_mode
from tests.attribution.vit_models import (
    MODEL_SPECS,
    build_vit,
    create_random_pixels,
    enable_eager_attention,
    normalize_patch_scores,
    run_eager_attention,
)


def remove_biases(model):
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("bias"):
                weight.zero_()
    return model


@pytest.mark.parametrize("model_key", MODEL_SPECS)
@pytest.mark.parametrize("is_eager", [False, True])
def test_libragrad_relevance_per_block_sums_to_logit_without_biases(model_key, is_eager):
    model = remove_biases(build_vit(model_key))
    pixels = create_random_pixels()
    expected = run_eager_attention(model, pixels)[0][:, 3]
    if is_eager:
        enable_eager_attention(model)
    with use_eval_mode(model):
        recorder = LibraGradRecorder(model, pixels)
        trace = recorder.record_trace()
        relevance = recorder.compute_relevance(trace, torch.tensor([[3], [3]]))[:, 0]
    unscaled_relevance = torch.where(relevance > 0, relevance, relevance * 100)
    actual = unscaled_relevance.sum(1) / len(trace.blocks)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def test_libragrad_heatmap_equals_reference_fullgrad_plus():
    model = build_vit("timm")
    pixels = create_random_pixels()
    activations, terms = [], []

    def record_term(activation, term):
        activations.append(activation)
        terms.append(term)
        return activation

    def apply_norm(layer, tokens):
        centered = tokens - tokens.mean(-1, keepdim=True)
        variance = centered.detach().square().mean(-1, keepdim=True)
        return centered / (variance + layer.eps).sqrt() * layer.weight + layer.bias

    def apply_layer(layer, tokens):
        output = apply_norm(layer, tokens) if isinstance(layer, nn.LayerNorm) else layer(tokens)
        return record_term(output, layer.bias)

    tokens = model._pos_embed(model.patch_embed(pixels))
    for block in find_block_stacks(model)[0].values():
        qkv = apply_layer(block.attn.qkv, apply_layer(block.norm1, record_term(tokens, tokens)))
        query, key, value = qkv.unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        head_outputs = (query @ key.mT * block.attn.scale).softmax(-1).detach() @ value
        tokens = tokens + apply_layer(block.attn.proj, head_outputs.transpose(1, 2).flatten(2))
        hidden = apply_layer(block.mlp.fc1, apply_layer(block.norm2, tokens))
        tokens = tokens + apply_layer(block.mlp.fc2, hidden * torch.special.ndtr(hidden).detach())
    logits = model.head(apply_norm(model.norm, tokens)[:, 0])
    gradients = torch.autograd.grad(logits[:, 1].sum(), activations)
    relevance = sum(
        (gradient * term).sum(2) for gradient, term in zip(gradients, terms, strict=True)
    ).detach()
    actual = attribute_with_logits(model, pixels, "libragrad", 1)
    torch.testing.assert_close(actual.logits, logits.detach(), atol=1e-4, rtol=0)
    expected = normalize_patch_scores(
        torch.where(relevance > 0, relevance, relevance / 100), (4, 4)
    )
    np.testing.assert_allclose(actual.heatmaps[:, 0], expected, atol=1e-3)
    assert np.abs(attribute(model, pixels, "libragrad", 2) - expected).max() > 0.2
