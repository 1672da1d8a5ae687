import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from heedmap.attribution import attention
from heedmap.attribution.methods import ATTRIBUTION_METHODS, attribute, attribute_with_logits
from heedmap.encoders.blocks import find_block_stacks
from heedmap.utils.errors import HeedmapError
from tests.attribution.vit_models import (
    MODEL_SPECS,
    build_vit,
    compute_attention_gradient,
    compute_full_matrix_rollout,
    compute_start_weights,
    create_random_pixels,
    create_swin_models,
    create_timm_model,
    create_transformers_config,
    enable_eager_attention,
    normalize_patch_scores,
    perturb_weights,
    run_eager_attention,
)

parametrize_models = pytest.mark.parametrize("model_key", MODEL_SPECS)
parametrize_methods = pytest.mark.parametrize("method", ATTRIBUTION_METHODS)


def create_input(model_key):
    """Return a batch, non-square if the model supports that, and its patch grid."""
    if MODEL_SPECS[model_key].supports_any_size:
        return create_random_pixels(2, 24, 48), (3, 6)
    return create_random_pixels(), (4, 4)


@parametrize_models
@pytest.mark.parametrize("is_eager", [False, True])
@pytest.mark.parametrize(
    ("head_fusion", "discard_ratio"), [("mean", 0.9), ("max", 0.5), ("min", 0)]
)
def test_rollout_matches_eager_attention_reference(model_key, is_eager, head_fusion, discard_ratio):
    model = build_vit(model_key)
    pixels, grid = create_input(model_key)
    logits, attentions = run_eager_attention(model, pixels)
    token_count = attentions[0].shape[-1]
    start_weights = compute_start_weights(MODEL_SPECS[model_key].pooling_weights, token_count)
    product = compute_full_matrix_rollout(attentions, head_fusion, discard_ratio)
    expected = normalize_patch_scores(start_weights @ product, grid)
    if is_eager:
        enable_eager_attention(model)
    actual = attribute_with_logits(
        model, pixels, head_fusion=head_fusion, discard_ratio=discard_ratio
    )
    np.testing.assert_allclose(actual.heatmaps[:, 0], expected, atol=1e-4)
    torch.testing.assert_close(actual.logits, logits, atol=1e-4, rtol=0)


@parametrize_models
@pytest.mark.parametrize("is_eager", [False, True])
def test_gradient_rollout_matches_full_matrix_reference(model_key, is_eager):
    model = build_vit(model_key)
    pixels, grid = create_input(model_key)
    logits, attentions = run_eager_attention(model, pixels)
    token_count = attentions[0].shape[-1]
    relevance = torch.eye(token_count).double()
    for layer in attentions:
        gradient = compute_attention_gradient(logits[:, 3], layer)
        fused = (layer * gradient).relu().mean(1).detach()
        relevance = relevance + fused.double() @ relevance
    start_weights = compute_start_weights(MODEL_SPECS[model_key].pooling_weights, token_count)
    expected = normalize_patch_scores(start_weights @ relevance.numpy(), grid)
    if is_eager:
        enable_eager_attention(model)
    actual = attribute(model, pixels, "gradient-rollout", 3)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@parametrize_models
def test_legrad_matches_gradients_of_truncated_models(model_key):
    model = build_vit(model_key)
    pixels, grid = create_input(model_key)
    truncated_model = copy.deepcopy(model)
    relevance = 0
    for block_name in reversed(find_block_stacks(truncated_model)[0]):
        logits, attentions = run_eager_attention(truncated_model, pixels)
        relevance += compute_attention_gradient(logits[:, 3], attentions[-1]).relu().mean((1, 2))
        del truncated_model.get_submodule(block_name.rpartition(".")[0])[-1]
    actual = attribute(model, pixels, "legrad", 3)
    np.testing.assert_allclose(actual, normalize_patch_scores(relevance, grid), atol=1e-4)


@parametrize_models
@parametrize_methods
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_attribute_in_half_precision_correlates_with_float32(model_key, method, dtype):
    model = build_vit(model_key)
    pixels = create_random_pixels(1)
    expected = attribute(model, pixels, method, 1, discard_ratio=0)
    actual = attribute(model.to(dtype), pixels, method, 1, discard_ratio=0)
    assert actual.dtype == np.float32
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.97


@pytest.mark.parametrize(
    ("method", "head_fusion"),
    [*((name, "mean") for name in ATTRIBUTION_METHODS), ("rollout", "max"), ("rollout", "min")],
)
def test_attribute_is_independent_of_batch_and_chunk_size(method, head_fusion, monkeypatch):
    model = build_vit("dinov2")
    pixels = create_random_pixels(3, 72, 80)
    expected = [attribute(model, image[None], method, None, head_fusion, 0)[0] for image in pixels]
    for chunk_size in (attention._CPU_CHUNK_SIZE, 1):
        monkeypatch.setattr(attention, "_CPU_CHUNK_SIZE", chunk_size)
        actual = attribute(model, pixels, method, None, head_fusion, 0)
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("method", ATTRIBUTION_METHODS[1:])
def test_attribute_computes_distinct_heatmaps_for_several_targets_in_one_pass(method):
    model = build_vit("timm")
    pixels = create_random_pixels()
    expected = np.stack([attribute(model, pixels, method, target) for target in (4, 0, 2)], axis=1)
    top_classes = model(pixels).argmax(1, keepdim=True)
    np.testing.assert_allclose(
        attribute(model, pixels, method), attribute(model, pixels, method, top_classes)[:, 0]
    )
    calls = []
    model.blocks[0].attn.register_forward_hook(lambda *_: calls.append(1))
    np.testing.assert_allclose(attribute(model, pixels, method, [4, 0, 2]), expected, atol=1e-5)
    assert len(calls) == 1
    assert np.abs(expected[:, 0] - expected[:, 1]).max() > 0.2
    per_image_heatmaps = attribute(model, pixels, method, [[4], [2]])
    np.testing.assert_allclose(per_image_heatmaps[:, 0], expected[[0, 1], [0, 2]], atol=1e-5)


def capture_state(model):
    module_states = [
        (
            module.training,
            list(module._forward_hooks),
            list(module._forward_pre_hooks),
            sorted(vars(module)),
        )
        for module in model.modules()
    ]
    weight_states = [
        (weight.requires_grad, weight.grad, weight.sum().item()) for weight in model.parameters()
    ]
    backend = getattr(getattr(model, "config", None), "_attn_implementation", None)
    global_state = torch.is_grad_enabled(), torch._C._len_torch_function_stack()
    return module_states, weight_states, backend, global_state


@parametrize_models
@parametrize_methods
@pytest.mark.parametrize("failing_call", [None, 1, 2])
def test_attribute_restores_model_state_also_after_exception(model_key, method, failing_call):
    if (method, failing_call) == ("libragrad", 2):
        failing_call = None  # LibraGrad calls the model only once.
    model = build_vit(model_key).train()
    block = list(find_block_stacks(model)[0].values())[1].eval().requires_grad_(False)
    calls = []

    def raise_on_failing_call(*_):
        calls.append(1)
        if len(calls) == failing_call:
            raise ZeroDivisionError

    block.register_forward_hook(raise_on_failing_call)
    expected = capture_state(model)
    if failing_call:
        with pytest.raises(ZeroDivisionError):
            attribute(model, create_random_pixels(), method, 0)
    else:
        attribute(model, create_random_pixels(), method, 0)
    assert capture_state(model) == expected


def test_rollout_starts_from_attention_pooling_weights():
    options = {"global_pool": "map", "class_token": False}
    model = perturb_weights(create_timm_model("vit_tiny_patch16_224", **options))
    pixels = create_random_pixels()
    eager_model = enable_eager_attention(copy.deepcopy(model))
    pooling = eager_model.attn_pool
    query = pooling.q(pooling.latent).view(2, 16)
    keys = pooling.kv(eager_model.forward_features(pixels)).view(2, 16, 2, 2, 16)[:, :, 0]
    pooling_logits = torch.einsum("hd,bnhd->bhn", query * pooling.scale, keys)
    start_weights = pooling_logits.softmax(2).mean(1).detach().numpy()
    product = compute_full_matrix_rollout(run_eager_attention(model, pixels)[1][:3])
    expected = normalize_patch_scores(np.einsum("bn,bnm->bm", start_weights, product), (4, 4))
    np.testing.assert_allclose(attribute(model, pixels), expected, atol=1e-4)


def test_rollout_includes_position_bias_of_fused_attention():
    config = create_transformers_config(transformers.BeitConfig, use_relative_position_bias=True)
    model = perturb_weights(transformers.BeitForImageClassification(config))
    pixels = create_random_pixels()
    expected = attribute(enable_eager_attention(copy.deepcopy(model)), pixels)
    np.testing.assert_allclose(attribute(model, pixels), expected, atol=1e-4)


@pytest.mark.parametrize("class_name", ["ViTModel", "Dinov2Model", "CLIPVisionModel"])
def test_attribute_on_headless_encoder_rolls_out_class_token_and_rejects_legrad(class_name):
    model_class = getattr(transformers, class_name)
    model = perturb_weights(model_class(create_transformers_config(model_class.config_class)))
    pixels = create_random_pixels()
    product = compute_full_matrix_rollout(run_eager_attention(model, pixels)[1])
    expected = normalize_patch_scores(product[:, 0], (4, 4))
    np.testing.assert_allclose(attribute(model, pixels), expected, atol=1e-4)
    with pytest.raises(HeedmapError, match="no classes"):
        attribute(model, pixels, "legrad")


@parametrize_methods
def test_attribute_rejects_windowed_attention_and_convolutional_networks(method):
    pixels = create_random_pixels()
    for swin in create_swin_models():
        with pytest.raises(HeedmapError, match="Windowed attention"):
            attribute(swin, pixels, method)
    with pytest.raises(HeedmapError, match="no usable attention"):
        attribute(nn.Sequential(nn.Conv2d(3, 2, 32), nn.Flatten()), pixels, method)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gradcam"}, "legrad"),
        ({"target": 5}, "from 0 to 4"),
        ({"target": -1}, "from 0 to 4"),
        ({"target": 1.5}, "class index"),
        ({"target": "cat"}, "class index"),
        ({"target": []}, "class index"),
        ({"target": [[1], [1], [1]]}, "for each image"),
        ({"discard_ratio": 1}, r"\[0, 1\)"),
        ({"pixels": torch.zeros(3, 32, 32)}, "images, channels"),
        ({"pixels": torch.full((1, 3, 32, 32), torch.nan), "method": "legrad"}, "NaN"),
        ({"pixels": torch.full((1, 3, 32, 32), torch.nan)}, "NaN"),
        ({"pixels": torch.zeros(1, 3, 512, 520)}, "4,161 tokens"),
    ],
)
def test_attribute_rejects_invalid_arguments(options, message):
    arguments = {"pixels": create_random_pixels()} | options
    with pytest.raises(HeedmapError, match=message):
        attribute(build_vit("timm"), **arguments)


@parametrize_methods
@pytest.mark.gpu
def test_attribute_on_gpu_matches_cpu(method):
    model = build_vit("dinov2")
    pixels = create_random_pixels()
    expected = attribute(model, pixels, method, 1, discard_ratio=0)
    actual = attribute(model.cuda(), pixels, method, 1, discard_ratio=0)
    np.testing.assert_allclose(actual, expected, atol=2e-2)
