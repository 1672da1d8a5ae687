"""The built-in poolings, which differ in how they compute the mean attention logit."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from heedmap.nn.posterior import mask_logits

_EXCLUDED_LOGIT = -1e4


def _compute_max_logits(score: Tensor, mask: Tensor | None) -> Tensor:
    score = mask_logits(score.detach(), mask)
    return _EXCLUDED_LOGIT * (score < score.amax(1, keepdim=True)).to(score.dtype)


@dataclass(frozen=True)
class PoolingSpec:
    """Specifies how an ensemble member weights its instance scores.

    Attributes:
        description: Completes "pooled instances by" in the methods paragraph. `{attention}` is
            replaced with the type of attention.
        attention_mean_function: Computes the mean attention logits from the scores and the padding
            mask. If None, they are learned separately.
        is_gated: Whether they are learned by a gate (Ilse et al. 2018) instead of a linear layer.
        transformer_layer_count: The number of transformer layers between the first and last layer.
        is_probabilistic: Whether the attention is sampled and smoothed by default.
    """

    description: str
    attention_mean_function: Callable[[Tensor, Tensor | None], Tensor] | None = None
    is_gated: bool = False
    transformer_layer_count: int = 0
    is_probabilistic: bool = True


def _get_tied_logits(score: Tensor, mask: Tensor | None) -> Tensor:
    return score


def _create_uniform_logits(score: Tensor, mask: Tensor | None) -> Tensor:
    return torch.zeros_like(score)


POOLINGS = {
    "tied": PoolingSpec("{attention} whose logits are the instance scores", _get_tied_logits),
    "free": PoolingSpec("{attention}"),
    "transformer": PoolingSpec("two transformer layers and {attention}", transformer_layer_count=2),
    "abmil": PoolingSpec(
        "gated attention (Ilse et al. 2018)", is_gated=True, is_probabilistic=False
    ),
    "max": PoolingSpec("their maximum", _compute_max_logits, is_probabilistic=False),
    "mean": PoolingSpec("their mean", _create_uniform_logits, is_probabilistic=False),
}
