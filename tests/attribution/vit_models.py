"""Tiny library ViTs with random weights, and reference attention from their eager code."""

import copy
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

import numpy as np
import timm
import torch
import torchvision
import transformers
from torch import nn

CLASS_COUNT = 5
PATCH_SIZE = 8
IMAGE_SIZE = 32
FEATURE_DIM = 32


@dataclass(frozen=True)
class ModelSpec:
    """`pooling_weights` has one weight per prefix token, then the total weight of the patches."""

    library: str
    name: str
    options: dict
    pooling_weights: tuple
    supports_any_size: bool = True


MODEL_SPECS = {
    "vit": ModelSpec("transformers", "ViTForImageClassification", {}, (1, 0)),
    "deit": ModelSpec("transformers", "DeiTForImageClassificationWithTeacher", {}, (1, 1, 0)),
    "dinov2": ModelSpec("transformers", "Dinov2ForImageClassification", {}, (1, 1)),
    "dinov2-registers": ModelSpec(
        "transformers",
        "Dinov2WithRegistersForImageClassification",
        {"num_register_tokens": 2},
        (1, 0, 0, 1),
    ),
    "clip": ModelSpec("transformers", "CLIPVisionModelWithProjection", {}, (1, 0)),
    "timm": ModelSpec("timm", "vit_tiny_patch16_224", {}, (1, 0)),
    "timm-distilled": ModelSpec("timm", "deit_tiny_distilled_patch16_224", {}, (1, 1, 0)),
    "timm-registers": ModelSpec("timm", "vit_tiny_patch16_224", {"reg_tokens": 2}, (1, 0, 0, 0)),
    "timm-mean": ModelSpec(
        "timm", "vit_tiny_patch16_224", {"global_pool": "avg", "class_token": False}, (1,)
    ),
    "timm-eva": ModelSpec("timm", "eva02_tiny_patch14_224", {}, (0, 1)),
    "torchvision": ModelSpec(
        "torchvision", "VisionTransformer", {}, (1, 0), supports_any_size=False
    ),
}


def create_transformers_config(config_class, **options):
    return config_class(
        hidden_size=FEATURE_DIM,
        num_hidden_layers=3,
        num_attention_heads=2,
        image_size=IMAGE_SIZE,
        patch_size=PATCH_SIZE,
        intermediate_size=48,
        num_labels=CLASS_COUNT,
        **options,
    )


def create_timm_model(name, **options):
    defaults = {
        "img_size": IMAGE_SIZE,
        "patch_size": PATCH_SIZE,
        "embed_dim": FEATURE_DIM,
        "depth": 3,
        "num_heads": 2,
        "num_classes": CLASS_COUNT,
    }
    return timm.create_model(name, **defaults | options)


def create_clip_model():
    """Return a CLIP model with a vision tower and a text tower."""
    vision_config = create_transformers_config(transformers.CLIPVisionConfig).to_dict()
    text_config = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 9,
    }
    config = transformers.CLIPConfig(vision_config=vision_config, text_config=text_config)
    return transformers.CLIPModel(config)


def create_swin_models():
    """Return a transformers Swin and a timm Swin."""
    config = transformers.SwinConfig(
        image_size=32, embed_dim=8, depths=[2, 1], num_heads=[1, 2], window_size=4
    )
    timm_options = {"embed_dim": 8, "depths": (2, 1), "num_heads": (1, 2), "window_size": 4}
    return [
        transformers.SwinForImageClassification(config),
        timm.create_model("swin_tiny_patch4_window7_224", img_size=32, **timm_options),
    ]


def perturb_weights(model):
    """Add enough noise to the weights that the attention is far from uniform."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            scale = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
            weight += scale * torch.randn(weight.shape, generator=generator)
    return model.eval()


@cache
def _build_prototype(model_key):
    spec = MODEL_SPECS[model_key]
    torch.manual_seed(0)
    if spec.library == "timm":
        model = create_timm_model(spec.name, dynamic_img_size=True, **spec.options)
    elif spec.library == "torchvision":
        model = torchvision.models.VisionTransformer(
            IMAGE_SIZE, PATCH_SIZE, 3, 2, FEATURE_DIM, 48, num_classes=CLASS_COUNT
        )
    else:
        model_class = getattr(transformers, spec.name)
        model = model_class(create_transformers_config(model_class.config_class, **spec.options))
    return perturb_weights(model)


def build_vit(model_key):
    return copy.deepcopy(_build_prototype(model_key))


def create_random_pixels(image_count=2, height=IMAGE_SIZE, width=IMAGE_SIZE):
    return torch.randn(image_count, 3, height, width, generator=torch.Generator().manual_seed(1))


def enable_eager_attention(model):
    if isinstance(model, transformers.PreTrainedModel):
        model.set_attn_implementation("eager")
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = False
    return model


def run_eager_attention(model, pixels):
    """Return the logits, and each layer's (images, heads, tokens, tokens) node in their graph."""
    model = enable_eager_attention(copy.deepcopy(model))
    if isinstance(model, transformers.PreTrainedModel):
        is_dinov2 = "dinov2" in model.config.model_type
        options = {} if is_dinov2 else {"interpolate_pos_encoding": True}
        output = model(pixels, output_attentions=True, **options)
        return output[0], list(output.attentions)
    attentions = []

    def record_dropout_input(_module, inputs, _output):
        attentions.append(inputs[0])

    def request_weights(_module, args, _kwargs):
        return args, {"need_weights": True, "average_attn_weights": False}

    def record_returned_weights(_module, _inputs, output):
        attentions.append(output[1])

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith("attn_drop"):
                hooks.enter_context(module.register_forward_hook(record_dropout_input))
            if isinstance(module, nn.MultiheadAttention):
                module.register_forward_pre_hook(request_weights, with_kwargs=True)
                module.register_forward_hook(record_returned_weights)
        return model(pixels), attentions


def compute_attention_gradient(scores, attention):
    # nn.MultiheadAttention returns a view of the weights that are in the graph.
    graph_node = attention if attention._base is None else attention._base
    return torch.autograd.grad(scores.sum(), graph_node, retain_graph=True)[0].view_as(attention)


def compute_start_weights(pooling_weights, token_count):
    """Expand `ModelSpec.pooling_weights` to one normalized weight per token."""
    *prefix_weights, patch_total = pooling_weights
    patch_count = token_count - len(prefix_weights)
    patch_weights = [patch_total / patch_count] * patch_count
    return np.array(prefix_weights + patch_weights) / sum(pooling_weights)


def compute_full_matrix_rollout(attentions, head_fusion="mean", discard_ratio=0.9):
    """Return A_L ⋯ A₁ for each image, in float64, directly from the method's definition."""
    products = []
    for layers in zip(*attentions, strict=True):
        product = identity = np.eye(layers[0].shape[-1])
        for layer in layers:
            fused = getattr(np, head_fusion)(layer.detach().double().numpy(), axis=0)
            if discard_ratio > 0:
                fused *= fused > np.sort(fused, axis=None)[int(fused.size * discard_ratio)]
            fused += identity
            product = fused / fused.sum(1, keepdims=True) @ product
        products.append(product)
    return np.array(products)


def normalize_patch_scores(token_scores, grid):
    """Convert (images, tokens) scores to min-max scaled (images, rows, columns) heatmaps."""
    patch_scores = np.asarray(token_scores)[:, -grid[0] * grid[1] :]
    score_range = np.ptp(patch_scores, axis=1, keepdims=True)
    shifted = patch_scores - patch_scores.min(1, keepdims=True)
    return (shifted / np.where(score_range, score_range, 1)).reshape(-1, *grid)
