"""Softmax-weighted means under sampled attention logits, without materializing all samples."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from heedmap.nn.noise import MAX_ABS_NOISE, iter_noise_blocks, sample_noise
from heedmap.nn.posterior import sample_logits

_MAX_SAFE_EXPONENT = 30.0
_CHUNK_ELEMENTS = 2**19  # Small enough to fit in the CPU cache.


def sample_weighted_means(
    mean: Tensor, std: Tensor, values: Tensor, sample_count: int, *, should_shuffle_noise: bool
) -> Tensor:
    """Return valuesᵀ softmax(f) for f = μ + σε, as (bags, columns, sample_count).

    Since exp(f) = exp(μ) exp(σε), the softmax's numerator and denominator are one matrix product
    with exp(σε), accumulated block by block.

    Args:
        mean: μ, (bags, instances), −inf for padding.
        std: σ, (bags, instances).
        values: (bags, instances, columns).
        should_shuffle_noise: Whether ε differs between calls.
    """
    if std.max() * MAX_ABS_NOISE > _MAX_SAFE_EXPONENT:
        epsilon = sample_noise(
            mean.shape[1], sample_count, reference_tensor=mean, should_shuffle=should_shuffle_noise
        )
        return values.mT @ sample_logits(mean[..., None], std[..., None], epsilon).softmax(1)
    weight = mean.softmax(1)[:, None]
    weighted = torch.cat([weight, weight * values.mT], dim=1)
    blocks = list(
        iter_noise_blocks(
            mean.shape[1], sample_count, reference_tensor=mean, should_shuffle=should_shuffle_noise
        )
    )
    sums = _ExponentialSums.apply(weighted, std, blocks)
    return sums[:, 1:] / sums[:, :1]


def _iter_exponentials(
    std: Tensor, blocks: list[Tensor]
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Yield (bag slice, instance slice, ε, exp(σε)) per chunk. The exp(σε) buffer is reused."""
    bags_per_chunk = max(1, _CHUNK_ELEMENTS // blocks[0].numel())
    buffer = std.new_empty(min(len(std), bags_per_chunk) * blocks[0].numel())
    std = std / math.log(2)  # exp2 is three times as fast as exp.
    start = 0
    for block in blocks:
        rows = slice(start, start + len(block))
        start = rows.stop
        for first_bag in range(0, len(std), bags_per_chunk):
            bags = slice(first_bag, first_bag + bags_per_chunk)
            scale = std[bags, rows, None]
            out = buffer[: len(scale) * block.numel()].view(len(scale), *block.shape)
            yield bags, rows, block, torch.mul(scale, block, out=out).exp2_()


class _ExponentialSums(torch.autograd.Function):
    """Computes weighted @ exp(σε). The backward pass recomputes the exponentials to save memory."""

    @staticmethod
    def forward(ctx: Any, weighted: Tensor, std: Tensor, blocks: list[Tensor]) -> Tensor:
        ctx.save_for_backward(weighted, std)
        ctx.blocks = blocks
        sums = weighted.new_zeros(*weighted.shape[:2], blocks[0].shape[1])
        for bags, rows, _, exponential in _iter_exponentials(std, blocks):
            sums[bags].baddbmm_(weighted[bags, :, rows], exponential)
        return sums

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        weighted, std = ctx.saved_tensors
        weighted_gradient, std_derivatives = torch.empty_like(weighted), torch.empty_like(weighted)
        for bags, rows, block, exponential in _iter_exponentials(std, ctx.blocks):
            weighted_gradient[bags, :, rows] = output_gradient[bags] @ exponential.mT
            std_derivatives[bags, :, rows] = output_gradient[bags] @ exponential.mul_(block).mT
        return weighted_gradient, (std_derivatives * weighted).sum(1), None
