"""`attribute`: four methods that compute a heatmap over the patches of an unmodified ViT."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from heedmap.attribution.attention import Attention, iter_chunks
from heedmap.attribution.function_modes import FunctionInterceptor
from heedmap.attribution.libragrad import LibraGradRecorder
from heedmap.attribution.pooling import compute_gradients, compute_pooling_weights
from heedmap.attribution.rollout import (
    HeatmapArray,
    apply_rollout_step,
    check_rollout_options,
    disable_grad_and_autocast,
    fuse_heads,
    to_heatmaps,
)
from heedmap.attribution.traces import ForwardTrace
from heedmap.attribution.tracing import RolloutOptions, TraceRecorder
from heedmap.encoders.model_calls import (
    get_first_tensor,
    has_class_logits,
    to_model_input,
    use_eval_mode,
)
from heedmap.utils.errors import HeedmapError

ATTRIBUTION_METHODS = ("rollout", "gradient-rollout", "legrad", "libragrad")
TargetIndices = int | Sequence[int] | Sequence[Sequence[int]] | np.ndarray | Tensor | None


class Attribution(NamedTuple):
    """The (images, targets, rows, columns) heatmaps and (images, classes) logits of one pass."""

    heatmaps: HeatmapArray
    logits: Tensor


def attribute(
    model: nn.Module,
    pixels: Tensor,
    method: str = "rollout",
    target: TargetIndices = None,
    head_fusion: str = "mean",
    discard_ratio: float = 0.9,
) -> HeatmapArray:
    """Compute attribution heatmaps over the patches of a Vision Transformer.

    Args:
        model: a transformers, timm or torchvision ViT, or a module that wraps one. It runs in
            eval mode, and its state is restored afterwards.
        pixels: (images, channels, height, width), preprocessed as the model expects.
        method: "libragrad", "gradient-rollout" and "legrad" explain `target`. "rollout" gives the
            same heatmap for all classes, unless the model's token pooling is class-specific.
        target: a class index, (targets,) indices shared by all images, or (images, targets)
            indices per image. By default, each image's top class.
        head_fusion: for "rollout", the reduction over attention heads: "mean", "max" or "min".
        discard_ratio: for "rollout", the fraction of each layer's lowest attention weights to
            zero, in [0, 1).

    Returns:
        Float32 heatmaps of shape (images, rows, columns), or (images, targets, rows, columns) if
        `target` is a sequence. Each is min-max scaled to [0, 1]; a constant heatmap is all zeros.

    Raises:
        HeedmapError: if an argument is invalid, the model is not a plain ViT with usable
            attention, it drops patches, the input has too many tokens, or the result is not
            finite.
    """
    heatmaps, _ = attribute_with_logits(model, pixels, method, target, head_fusion, discard_ratio)
    has_target_axis = target is not None and torch.as_tensor(target).ndim
    return heatmaps if has_target_axis else heatmaps[:, 0]


def attribute_with_logits(
    model: nn.Module,
    pixels: Tensor,
    method: str = "rollout",
    target: TargetIndices = None,
    head_fusion: str = "mean",
    discard_ratio: float = 0.9,
) -> Attribution:
    """Like `attribute`, but always keep the target axis, and also return the logits."""
    check_method(method)
    check_rollout_options(head_fusion, discard_ratio)
    model = getattr(model, "_orig_mod", model)  # Attention in a compiled graph cannot be traced.
    is_rollout = method == "rollout"
    with use_eval_mode(model):
        pixels = to_model_input(model, pixels)
        if method == "libragrad":
            recorder = LibraGradRecorder(model, pixels)
            trace = recorder.record_trace()
            compute_relevance = recorder.compute_relevance
        else:
            rollout_options = RolloutOptions(head_fusion, discard_ratio) if is_rollout else None
            trace = TraceRecorder(model, pixels, rollout_options).record_trace()
            trace.check_replay()
            compute_relevance = _compute_legrad if method == "legrad" else _compute_gradient_rollout
        with torch.enable_grad():
            logits = trace.extract_logits(trace.model_output)
        if is_rollout:
            targets = None if target is None else resolve_target_indices(target, logits)
            relevance = _compute_rollout(trace, targets)
        elif target is None and not has_class_logits(trace.model_output):
            raise HeedmapError(
                f'model: expected class logits for method "{method}", got {type(model).__name__}, '
                "which has no classes. "
                'Wrap it in a module that returns logits, or use method="rollout".'
            )
        else:
            relevance = compute_relevance(trace, resolve_target_indices(target, logits))
        heatmaps = to_heatmaps(trace.select_patch_scores(relevance), trace.grid)
        return Attribution(heatmaps, logits.detach().float())


def check_method(method: str) -> None:
    if method not in ATTRIBUTION_METHODS:
        raise HeedmapError(
            f"method: expected one of {', '.join(ATTRIBUTION_METHODS)}, got {method!r}."
        )


def resolve_target_indices(target: Any, logits: Tensor) -> Tensor:
    """Convert the `target` of `attribute` to (images, targets) column indices of `logits`."""
    if target is None:
        return logits.argmax(1, keepdim=True)
    image_count, class_count = logits.shape
    indices = np.atleast_2d(target.cpu() if isinstance(target, Tensor) else target)
    is_integer = indices.dtype.kind in "iu"
    has_valid_shape = indices.ndim == 2 and len(indices) in (1, image_count) and indices.size
    if not (is_integer and has_valid_shape) or indices.min() < 0 or indices.max() >= class_count:
        raise HeedmapError(
            f"target: expected a class index from 0 to {class_count - 1}, a list of indices, "
            f"or one list for each image, got {target!r}."
        )
    return torch.tensor(indices.tolist(), device=logits.device).expand(image_count, -1)


def _compute_rollout(trace: ForwardTrace, targets: Tensor | None) -> Tensor:
    pooling_weights = compute_pooling_weights(trace, targets)
    relevance = torch.zeros_like(pooling_weights[0])
    with disable_grad_and_autocast(relevance.device):
        for block_index in reversed(range(len(trace.blocks))):
            relevance = apply_rollout_step(
                relevance + pooling_weights[block_index], trace.attentions[block_index]
            )
    return relevance


def _compute_gradient_rollout(trace: ForwardTrace, targets: Tensor) -> Tensor:
    """Roll out I + mean over heads of (A ⊙ ∇A)⁺ (Chefer et al. 2021)."""
    pooling_weights = compute_pooling_weights(trace, targets)
    with torch.enable_grad():
        target_logits = trace.extract_logits(trace.model_output).gather(1, targets).unbind(1)
    gradient_inputs = [attention.gradient_input for attention in trace.attentions]
    # The two terms are accumulated separately: the attention term can be small enough to be lost
    # to rounding when it is added to the identity term.
    identity_terms = pooling_weights.flip(0).cumsum(0).flip(0)
    attention_term = torch.zeros_like(pooling_weights[0])
    for column, logits in enumerate(target_logits):
        for block_index, gradient in reversed(
            list(enumerate(compute_gradients(logits, gradient_inputs)))
        ):
            if gradient is not None:
                relevance = identity_terms[block_index, :, column] + attention_term[:, column]
                attention = trace.attentions[block_index]
                attention_term[:, column] += _propagate_relevance(relevance, attention, gradient)
    patch_minimum = trace.select_patch_scores(identity_terms[0]).amin(2, keepdim=True)
    return attention_term + (identity_terms[0] - patch_minimum)


def _propagate_relevance(relevance: Tensor, attention: Attention, gradient: Tensor) -> Tensor:
    """Multiply (images, tokens) `relevance` by the mean over heads of (A ⊙ ∇A)⁺."""
    total = torch.zeros_like(relevance)
    with disable_grad_and_autocast(total.device):
        for chunk in iter_chunks(attention.shape, total.device):
            image_slice, _ = chunk
            product = attention.compute_weights(chunk) * attention.compute_gradient(gradient, chunk)
            fused = fuse_heads(product.relu_(), "mean")
            total[image_slice] += (relevance[chunk].unsqueeze(1) @ fused)[:, 0]
    return total


def _compute_legrad(trace: ForwardTrace, targets: Tensor) -> Tensor:
    """Average (∇A)⁺, applying the head to each block's output (Bousselham et al. 2024)."""
    outputs = [get_first_tensor(output) for output in trace.block_outputs]
    total = torch.zeros(*targets.shape, trace.token_count, device=outputs[0].device)
    for block_index, attention in enumerate(trace.attentions):
        truncated_outputs = [outputs[min(index, block_index)] for index in range(len(outputs))]
        with torch.enable_grad():
            logits = trace.replay_head(truncated_outputs, FunctionInterceptor(requires_grad=True))
            target_logits = logits.gather(1, targets).unbind(1)
        for column, scores in enumerate(target_logits):
            (gradient,) = compute_gradients(scores, [attention.gradient_input])
            if gradient is not None:
                total[:, column] += _average_positive_gradient(attention, gradient)
    return total


def _average_positive_gradient(attention: Attention, gradient: Tensor) -> Tensor:
    """Return the (images, keys) mean of (∇A)⁺ over heads and queries."""
    image_count, head_count, query_count, key_count = attention.shape
    total = torch.zeros(image_count, key_count, device=gradient.device)
    with disable_grad_and_autocast(total.device):
        for chunk in iter_chunks(attention.shape, total.device):
            image_slice, _ = chunk
            total[image_slice] += attention.compute_gradient(gradient, chunk).relu().sum((1, 2))
    return total / (head_count * query_count)
