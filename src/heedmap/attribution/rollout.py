"""Attention rollout (Abnar and Zuidema 2020), as vector-matrix products from the last layer."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from heedmap.utils.errors import HeedmapError

PatchGrid = tuple[int, int]
"""The numbers of patch rows and columns."""

HeatmapArray = NDArray[np.float32]
HEAD_FUSIONS = ("mean", "max", "min")
# A smaller range, relative to the maximum, is rounding error and must not be scaled to [0, 1].
_MIN_RELATIVE_RANGE = 1e-6


def compute_attention_rollout(
    attentions: Sequence[Any],
    head_fusion: str = "mean",
    discard_ratio: float = 0.9,
    *,
    grid: PatchGrid | None = None,
    prefix_tokens: int = 1,
) -> HeatmapArray:
    """Compute each patch's contribution to the class token from precomputed attention weights.

    Args:
        attentions: one (images, heads, tokens, tokens) tensor or array per layer, first to last.
        head_fusion: the reduction over attention heads: "mean", "max" or "min".
        discard_ratio: the fraction of each layer's lowest attention weights to zero, in [0, 1).
        grid: the (rows, columns) of patches. By default, the grid is square.
        prefix_tokens: the number of class, distillation and register tokens, of which the class
            token is first. With 0, the rollout starts from the mean of the patches.

    Returns:
        Float32 heatmaps of shape (images, rows, columns). Each is min-max scaled to [0, 1]; a
        constant heatmap is all zeros.

    Raises:
        HeedmapError: if `attentions` is empty, inconsistently shaped or not finite, its token
            count does not match `grid` and `prefix_tokens`, or another argument is invalid.
    """
    check_rollout_options(head_fusion, discard_ratio)
    layers = _to_attention_tensors(attentions)
    image_count, _, token_count, _ = layers[0].shape
    grid = _resolve_grid(token_count, grid, prefix_tokens)
    weights = torch.zeros(image_count, 1, token_count, device=layers[0].device)
    weights[..., : 1 if prefix_tokens else token_count] = 1
    with disable_grad_and_autocast(weights.device):
        for attention in reversed(layers):
            weights = apply_rollout_step(
                weights, discard_low_attention(fuse_heads(attention, head_fusion), discard_ratio)
            )
    return to_heatmaps(weights, grid)[:, 0]


@contextmanager
def disable_grad_and_autocast(device: torch.device) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def check_rollout_options(head_fusion: str, discard_ratio: float) -> None:
    if head_fusion not in HEAD_FUSIONS:
        raise HeedmapError(f'head_fusion: expected "mean", "max" or "min", got {head_fusion!r}.')
    if not 0 <= discard_ratio < 1:
        raise HeedmapError(f"discard_ratio: expected a value in [0, 1), got {discard_ratio}.")


def fuse_heads(attention: Tensor, head_fusion: str) -> Tensor:
    """Reduce (images, heads, queries, keys) to a new float32 (images, queries, keys) tensor."""
    if head_fusion != "mean":
        return (attention.amax(1) if head_fusion == "max" else attention.amin(1)).float()
    image_count, head_count, query_count, key_count = attention.shape
    # On a CPU, this product is about 3 times faster than `mean` over an outer axis.
    ones = torch.ones(image_count, 1, head_count, device=attention.device)
    total = torch.bmm(ones, attention.float().flatten(2))
    return total.view(image_count, query_count, key_count).div_(head_count)


def discard_low_attention(fused: Tensor, discard_ratio: float) -> Tensor:
    """Zero, in place, the values up to the `discard_ratio` quantile of each image's matrix.

    Args:
        fused: float32 (images, tokens, tokens), from `fuse_heads`.
    """
    if discard_ratio == 0:
        return fused
    value_count = fused.shape[1] * fused.shape[2]
    rank = min(int(value_count * discard_ratio), value_count - 1)
    if fused.device.type != "cpu":
        return discard_low_attention_on_device(fused, rank)
    for matrix in fused:
        # Non-negative floats sort like their bit patterns, and integers partition faster.
        bits = np.partition(matrix.numpy().view(np.int32), rank, axis=None)
        torch.threshold_(matrix, float(bits.view(np.float32)[rank]), 0.0)
    return fused


def discard_low_attention_on_device(fused: Tensor, rank: int) -> Tensor:
    """Zero each matrix's values up to that of 0-based `rank`, without a transfer to the host."""
    values = fused.flatten(1)
    thresholds = values.topk(values.shape[1] - rank, sorted=False).values.amin(1)
    return fused.masked_fill_(fused <= thresholds[:, None, None], 0)


def apply_rollout_step(weights: Tensor, fused: Tensor) -> Tensor:
    """Multiply (images, targets, tokens) `weights` by the row-normalized `fused` + I."""
    scaled = weights / fused.sum(2).add_(1).unsqueeze(1)
    return torch.baddbmm(scaled, scaled, fused)


def to_heatmaps(token_scores: Tensor, grid: PatchGrid) -> HeatmapArray:
    """Reshape the patches of (..., tokens) to (..., rows, columns), each scaled to [0, 1]."""
    patch_scores = token_scores[..., -grid[0] * grid[1] :].cpu().numpy()
    if not np.isfinite(patch_scores).all():
        raise HeedmapError(
            "expected finite attention weights, got NaN or infinity. "
            "Check the input, or use float32."
        )
    minimum = patch_scores.min(-1, keepdims=True)
    maximum = patch_scores.max(-1, keepdims=True)
    score_range = maximum - minimum
    has_range = score_range > _MIN_RELATIVE_RANGE * np.abs(maximum)
    scaled = np.divide(
        patch_scores - minimum, score_range, out=np.zeros_like(patch_scores), where=has_range
    )
    return scaled.reshape(*patch_scores.shape[:-1], *grid)


def _to_attention_tensors(attentions: Sequence[Any] | None) -> list[Tensor]:
    if attentions is None or len(attentions) == 0 or any(layer is None for layer in attentions):
        raise HeedmapError(
            "attentions: expected one tensor per layer, got no attentions. A model with fused "
            "attention does not return them: use heedmap.attribute(model, pixels) instead."
        )
    layers = [torch.as_tensor(layer) for layer in attentions]
    first_shape = layers[0].shape
    for layer in layers:
        if (
            layer.ndim != 4
            or len(layer) != first_shape[0]
            or layer.shape[2:] != (first_shape[-1], first_shape[-1])
        ):
            raise HeedmapError(
                "attentions: expected (images, heads, tokens, tokens) with the same images and "
                f"tokens in every layer, got {tuple(layer.shape)}. "
                "Rollout does not support windowed attention."
            )
    return layers


def _resolve_grid(token_count: int, grid: PatchGrid | None, prefix_token_count: int) -> PatchGrid:
    patch_count = token_count - prefix_token_count
    square_side = math.isqrt(max(patch_count, 0))
    row_count, column_count = grid or (square_side, square_side)
    is_positive = prefix_token_count >= 0 and min(row_count, column_count) >= 1
    if not is_positive or row_count * column_count != patch_count:
        description = f"a grid of {row_count} × {column_count}" if grid else "a square grid"
        raise HeedmapError(
            f"attentions: expected {prefix_token_count} class or prefix token(s) plus "
            f"{description}, got {token_count} tokens. "
            "Pass grid=(rows, columns) and prefix_tokens, which includes register tokens."
        )
    return row_count, column_count
