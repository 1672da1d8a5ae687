"""A user-supplied torch module as the encoder."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from heedmap.encoders.backbone import Backbone, FeatureMap
from heedmap.utils.errors import HeedmapError

_PROJECTION_COUNT = 8


class UserModuleBackbone(Backbone):
    """A single-layer backbone: a copy of a module from (B, 3, H, W) to (B, C, h, w) or (B, C)."""

    supports_reduced_precision = False

    def __init__(self, module: nn.Module, arguments: dict[str, Any]) -> None:
        if set(arguments) != {"size", "mean", "std"}:
            raise HeedmapError(
                "encoder_arguments: expected exactly the keys size, mean and std for a module, "
                f"got {list(arguments)}. Pass the preprocessing that it was trained on, as in "
                'encoder_arguments={"size": 224, "mean": 0.5, "std": 0.5}.'
            )
        super().__init__(copy.deepcopy(module).to("cpu", torch.float32), **arguments)

    def select_layers(self, layers: Sequence[int]) -> None:
        """Do nothing, since there is only one layer."""

    def forward(self, pixels: Tensor) -> list[FeatureMap]:
        output = self.module(pixels.contiguous())
        shape = tuple(output.shape) if isinstance(output, Tensor) else ()
        if len(shape) not in (2, 4) or shape[0] != len(pixels) or len(set(shape[2:])) > 1:
            raise HeedmapError(
                "encoder: expected an output of shape (B, C, h, h) or (B, C) for an input of shape "
                f"{tuple(pixels.shape)}, got {shape or type(output).__name__}."
            )
        return self._to_feature_maps([output if output.ndim == 4 else output[..., None, None]])

    def compute_weights_digest(self) -> str:
        digest = xxhash.xxh3_128()
        for tensor in self.module.state_dict().values():
            digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()

    @torch.no_grad()
    def compute_probe_outputs(self) -> list[float]:
        """Return the mean magnitude and fixed projections of the output for a fixed input.

        These detect a change in the module's code, which the weights digest cannot.
        """
        size = self.input_size
        pixels = _generate_fixed_noise(2 * 3 * size**2).view(2, 3, size, size)
        output = self(pixels)[0].patch_features.flatten()
        weights = _generate_fixed_noise(_PROJECTION_COUNT * len(output)).view(_PROJECTION_COUNT, -1)
        projections = weights @ output / len(output) ** 0.5
        return [output.abs().mean().item(), *projections.tolist()]


def _generate_fixed_noise(value_count: int) -> Tensor:
    """Return pseudorandom values that do not depend on the torch version."""
    return torch.arange(value_count, dtype=torch.float64).square().sin().float()
