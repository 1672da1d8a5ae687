"""Heatmaps within a single slice or tile."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from heedmap.attribution.methods import attribute
from heedmap.attribution.rollout import HeatmapArray, to_heatmaps
from heedmap.encoders.model_calls import get_first_tensor
from heedmap.model.pixel_model import PixelModel
from heedmap.utils.array_types import ImageArray

_CLIP_PERCENTILE = 85
"""A ViT has high-norm outliers in a few patches, mostly corners, regardless of their content."""


def compute_instance_heatmaps(
    module: PixelModel, image: ImageArray, finding_indices: Sequence[int]
) -> HeatmapArray:
    """Return (findings, rows, columns) in [0, 1]: how much each patch raises a finding's score.

    For a ViT, these contributions weight the gradient rollout. The rollout alone highlights every
    patch that the score depends on, such as bright bone, for any finding.
    """
    pixels = module.pixels(image)
    grid = (module.encoder.spec.grid_size,) * 2
    contributions = (
        _compute_patch_contributions(module, pixels, finding_indices).reshape(-1, *grid).clip(0)
    )
    heatmaps = _clip_and_blur(contributions) + 1e-12
    if module.encoder.backbone.has_attention:
        rollout = attribute(module, pixels, "gradient-rollout", list(finding_indices))[0]
        heatmaps = heatmaps * _clip_and_blur(rollout)
    return to_heatmaps(torch.from_numpy(heatmaps).flatten(1), (grid[0], grid[1]))


def _clip_and_blur(heatmaps: np.ndarray) -> np.ndarray:
    """Clip the outliers of (heatmaps, rows, columns) and blur, to favor extended areas."""
    from scipy.ndimage import gaussian_filter  # Slow to import, and only tiles need it.

    upper_bounds = np.percentile(heatmaps, _CLIP_PERCENTILE, axis=(1, 2), keepdims=True)
    return np.asarray(
        gaussian_filter(heatmaps.clip(max=upper_bounds), 1, axes=(1, 2), mode="constant")
    )


@torch.inference_mode(False)
@torch.enable_grad()
def _compute_patch_contributions(
    module: PixelModel, pixels: Tensor, finding_indices: Sequence[int]
) -> np.ndarray:
    """Return (findings, patches): gradient × mean-centered activation in a late layer."""
    backbone = module.encoder.backbone
    activations: list[Tensor] = []

    def record_activation(_: nn.Module, __: Any, output: Any) -> None:
        activations.append(get_first_tensor(output).requires_grad_())

    with backbone.get_saliency_layer().register_forward_hook(record_activation, prepend=True):
        scores = module(pixels)[0, list(finding_indices)]
    gradients = torch.cat(
        [torch.autograd.grad(score, activations, retain_graph=True)[0] for score in scores]
    )
    gradients, tokens = (
        tensor.detach().flatten(1, -2)[:, backbone.prefix_token_count :].float()
        for tensor in (gradients, activations[0])
    )
    return (gradients * (tokens - tokens.mean(1))).sum(2).cpu().numpy()
