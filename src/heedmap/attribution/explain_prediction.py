"""A multi-label prediction and its attention rollout, in one call."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from heedmap.attribution.methods import attribute_with_logits
from heedmap.attribution.overlay import rollout_to_heatmap, to_rgb_array
from heedmap.attribution.rollout import HeatmapArray, compute_attention_rollout
from heedmap.attribution.tracing import AttentionUnavailableError, infer_patch_grid
from heedmap.encoders.model_calls import extract_logits, to_model_input, use_eval_mode
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import HeedmapError


def explain_prediction(
    model: nn.Module,
    image_tensor: Tensor,
    original_image: Any,
    device: str | torch.device,
    disease_names: Sequence[str] | None = None,
    head_fusion: str = "mean",
    discard_ratio: float = 0.9,
) -> tuple[np.ndarray, HeatmapArray, ImageArray]:
    """Run a multi-label classifier on one image, and compute its attention rollout.

    Args:
        model: any model that `attribute` accepts, or one for which
            `model(x, output_attentions=True)` returns `(logits, attentions)`.
        image_tensor: the preprocessed image, (channels, height, width) or
            (1, channels, height, width).
        original_image: the image to draw on: a Pillow image, or a uint8 array of shape
            (height, width) or (height, width, 3).
        device: the device to which `image_tensor` is moved. The model is not moved, and runs on
            the device of its parameters.
        disease_names: one name per finding, or None. Only its length is checked.
        head_fusion: the reduction over attention heads: "mean", "max" or "min".
        discard_ratio: the fraction of each layer's lowest attention weights to zero, in [0, 1).

    Returns:
        The (findings,) sigmoid probabilities, the (rows, columns) rollout in [0, 1], and the
        (224, 224, 3) RGB uint8 overlay.

    Raises:
        HeedmapError: if an argument is invalid, `image_tensor` contains several images, or the
            model has no usable attention.
    """
    image = to_rgb_array(original_image)
    pixels = (image_tensor[None] if image_tensor.ndim == 3 else image_tensor).to(device)
    if len(pixels) != 1:
        raise HeedmapError(
            f"image_tensor: expected one image, got {len(pixels)}. "
            "Use heedmap.attribute for a batch."
        )
    try:
        # Tracing is preferred, because it also infers the patch grid and the pooling.
        _check_forward_signature(model, pixels)
        heatmaps, logits = attribute_with_logits(
            model, pixels, "rollout", None, head_fusion, discard_ratio
        )
        rollout = heatmaps[0, 0]
    except AttentionUnavailableError:
        logits, attentions = _call_with_output_attentions(model, pixels)
        token_count = attentions[0].shape[-1]
        grid = infer_patch_grid(token_count, pixels)
        prefix_token_count = token_count - grid[0] * grid[1]
        rollout = compute_attention_rollout(
            attentions, head_fusion, discard_ratio, grid=grid, prefix_tokens=prefix_token_count
        )[0]
    probabilities = logits[0].float().sigmoid().cpu().numpy()
    if disease_names is not None and len(disease_names) != len(probabilities):
        raise HeedmapError(
            f"disease_names: expected one name for each of the model's {len(probabilities)} "
            f"findings, got {len(disease_names)}."
        )
    return probabilities, rollout, rollout_to_heatmap(rollout, image)


def _check_forward_signature(model: nn.Module, *args: Any, **kwargs: Any) -> None:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        raise AttentionUnavailableError(model) from None


def _call_with_output_attentions(
    model: nn.Module, pixels: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    _check_forward_signature(model, pixels, output_attentions=True)
    with use_eval_mode(model):
        output = model(to_model_input(model, pixels), output_attentions=True)
    is_pair = isinstance(output, tuple | list) and len(output) > 1
    attentions = output[1] if is_pair else getattr(output, "attentions", None)
    if attentions is None or len(attentions) == 0 or attentions[0] is None:
        raise AttentionUnavailableError(model)
    return extract_logits(output), attentions
