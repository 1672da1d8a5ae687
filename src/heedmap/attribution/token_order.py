"""Finds the token that holds each patch, for models that do not keep them in row-major order.

A masked autoencoder shuffles its patches, and some ViTs append their class or register tokens. The
order is read from the gradient of the first block's input with respect to the patches, so it does
not depend on the functions with which the model reorders them.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from heedmap.attribution.rollout import PatchGrid
from heedmap.utils.errors import HeedmapError


class DroppedPatchesError(HeedmapError):
    """The first block does not receive one token per patch."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(
            f"{type(model).__name__}: expected one token for each patch, got a model that drops or "
            "merges patches before its first block. Disable its masking or patch dropout, for a "
            "masked autoencoder (MAE) with mask_ratio=0.0 in its config."
        )


def find_patch_token_indices(
    model: nn.Module, patches: Tensor, tokens: Tensor, grid: PatchGrid
) -> Tensor | None:
    """Return the (images, patches) index of each patch's token, with patches in row-major order.

    Args:
        patches: the (images, channels, height, width) patch embedding or pixels, which cover
            `grid`.
        tokens: the first block's (images, tokens, feature_dim) input, computed from `patches`.

    Returns:
        None if the patches are the last tokens, in row-major order, or if no gradient reaches them.

    Raises:
        DroppedPatchesError: if the patches are out of order and some have no token of their own.
    """
    if not tokens.requires_grad or len(patches) != len(tokens):
        return None
    token_count, patch_count = tokens.shape[1], grid[0] * grid[1]
    generator = torch.Generator(tokens.device).manual_seed(0)
    cotangent = torch.empty_like(tokens[0]).uniform_(-1, 1, generator=generator)

    def compute_gradient(values: Tensor) -> Tensor:
        (gradient,) = torch.autograd.grad(
            tokens, patches, values.expand_as(tokens), retain_graph=True, materialize_grads=True
        )
        return gradient

    def compute_magnitudes(gradient: Tensor) -> Tensor:
        magnitudes = gradient.abs().sum(1, dtype=torch.float32)
        return functional.adaptive_avg_pool2d(magnitudes, grid).flatten(1)

    total = compute_gradient(cotangent)
    if torch.equal(total.flatten(2).mT, cotangent.to(total).expand_as(tokens)[:, -patch_count:]):
        return None  # Most ViTs only add positions and prepend tokens, so one pass suffices.
    # Each pass finds one bit of the index of the token that depends most on each patch.
    all_indices = torch.arange(token_count, device=tokens.device)
    indices = all_indices.new_zeros(len(tokens), patch_count)
    for bit in range((token_count - 1).bit_length()):
        gradient = compute_gradient(cotangent * (all_indices[:, None] >> bit & 1))
        indices += (compute_magnitudes(gradient) > compute_magnitudes(total - gradient)) * 2**bit
    is_unused = compute_magnitudes(total) == 0
    if ((indices == all_indices[-patch_count:]) | is_unused).all():
        return None
    if is_unused.any() or (indices.sort().values.diff() == 0).any():
        raise DroppedPatchesError(model)
    return indices


def has_moved_tokens(previous: Tensor, current: Tensor) -> bool:
    """Return whether a token of `previous` is at another index of `current`.

    Args:
        previous: a block's (images, tokens, feature_dim) output.
        current: the next block's input.
    """
    if previous.shape != current.shape:
        return False
    if (previous.data_ptr(), previous.stride()) == (current.data_ptr(), current.stride()):
        return False
    for before, after in zip(previous.detach().float(), current.detach().float(), strict=True):
        # Equal tokens get the same ID.
        _, token_ids = torch.unique(torch.cat([before, after]), dim=0, return_inverse=True)
        before_ids, after_ids = token_ids.chunk(2)
        if (torch.isin(after_ids, before_ids) & (after_ids != before_ids)).any():
            return True
    return False
