"""Sampling and the KL term for Gaussian attention logits that are smooth over a graph.

Means and variances are (bags, instances, ...), and masks are (bags, instances).
"""

from typing import Protocol

import torch
from torch import Tensor


class Graph(Protocol):
    def apply_laplacian(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return Lv, and the diagonal of L = D − A as (bags, instances)."""


def reshape_for_broadcast(tensor: Tensor, reference_tensor: Tensor) -> Tensor:
    """Append singleton axes to a (bags, instances) tensor to match `reference_tensor`."""
    return tensor.view(*tensor.shape, *[1] * (reference_tensor.ndim - 2))


def sample_logits(mean: Tensor, std: Tensor, noise: Tensor) -> Tensor:
    """Return f = μ + σε, for standard normal noise that broadcasts."""
    return torch.addcmul(mean, std, noise)


def mask_logits(logits: Tensor, mask: Tensor | None) -> Tensor:
    """Set the logits of padding to −inf, so that its softmax weight is 0."""
    if mask is None:
        return logits
    return logits.masked_fill(~reshape_for_broadcast(mask, logits), -torch.inf)


def sample_attention(
    mean: Tensor, log_variance: Tensor | None, mask: Tensor | None, noise: Tensor | None
) -> Tensor:
    """Return softmax(f) over the unmasked instances. Without a variance or noise, f = μ."""
    logits = mask_logits(mean, mask)
    if noise is not None and log_variance is not None:
        logits = sample_logits(logits, (log_variance / 2).exp(), noise)
    return logits.softmax(1 - mean.ndim)


def compute_smoothness_kl(
    mean: Tensor,
    log_variance: Tensor | None,
    mask: Tensor | None,
    graph: Graph,
    *,
    min_degree: float,
) -> Tensor:
    """Return μᵀLμ + Tr(LΣ) − ½ log det Σ, summed over instances, or μᵀLμ without a variance.

    Args:
        min_degree: Lower bound on the degree in the trace. The optimal variance is 1/(2·degree), so
            an isolated instance needs a positive bound for it to be finite.
    """
    differences, degree = graph.apply_laplacian(mean)
    terms = mean * differences
    if log_variance is not None:
        degree = reshape_for_broadcast(degree.clamp(min=min_degree), mean)
        penalty = torch.addcmul(-0.5 * log_variance, degree, log_variance.exp())
        terms = terms + (penalty if mask is None else penalty * reshape_for_broadcast(mask, mean))
    return terms.sum(1)
