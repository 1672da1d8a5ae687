"""The interface of all encoder families: pixels to feature maps and pooled vectors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from heedmap.utils.errors import HeedmapError

_PREFERRED_STRIDE = 16


class FeatureMap(NamedTuple):
    """The output of one layer.

    Attributes:
        patch_features: (images, rows, columns, feature_dim).
        pooled_features: (images, feature_dim).
    """

    patch_features: Tensor
    pooled_features: Tensor


class Backbone(nn.Module, ABC):
    """A network in float32 and eval mode. Each encoder family implements this interface.

    Args:
        module: the network, as built by its library or by the user.
        size: the side length of its native input, in pixels.
        mean: the normalization mean for pixel values in [0, 1]: a scalar, or one per RGB channel.
        std: the normalization standard deviation, in the same form.

    Attributes:
        module: the wrapped network. Fine-tuned weights are its state dict.
        input_size: the `size` argument.
        mean: one value per RGB channel.
        std: one value per RGB channel.
        strides: each layer's distance between adjacent patches, in input pixels. Empty if the
            network accepts only `input_size`.
        prefix_token_count: the number of class, distillation and register tokens that precede the
            patch tokens.
        has_attention: whether attention rollout supports the network.
        supports_reduced_precision: whether it is known to be accurate in a 16-bit dtype.
        embedding_pooling: `EncoderSpec.embedding_method`. If it is not empty, the last layer's
            `pooled_features` are the network's published embedding.
        projection: the layer that follows the pooling of a "projected" embedding, once
            `select_layers` has loaded it. It is not part of `module`.

    Raises:
        HeedmapError: if `mean` or `std` is invalid.
    """

    strides: Sequence[int] = ()
    prefix_token_count = 0
    has_attention = False
    supports_reduced_precision = True
    embedding_pooling = ""

    def __init__(self, module: nn.Module, size: int, mean: Any, std: Any) -> None:
        super().__init__()
        self.module = module.eval()
        self.input_size = size
        self.mean = broadcast_to_channels(mean, "mean")
        self.std = broadcast_to_channels(std, "std")
        self.projection: nn.Linear | None = None
        self._tap = nn.Identity()  # Exposes the last feature map to forward hooks.

    @abstractmethod
    def forward(self, pixels: Tensor) -> list[FeatureMap]:
        """Compute the feature maps of the selected layers.

        Args:
            pixels: normalized (images, 3, height, width) values.

        Returns:
            One feature map per selected layer, from shallowest to deepest.
        """

    @abstractmethod
    def select_layers(self, layers: Sequence[int]) -> None:
        """Select the layers that `forward` returns. Deeper layers may be removed.

        Args:
            layers: 1-based layer indices, in ascending order.
        """

    def choose_default_layers(self, depth_fractions: Sequence[float]) -> list[int]:
        """Convert fractions of the network's depth to layer indices.

        Unless every fraction is 1, the candidates are the layers whose stride is closest to
        16 pixels, which suits a heatmap.

        Args:
            depth_fractions: values in (0, 1].

        Returns:
            One 1-based layer index per fraction.
        """
        stride_distances = np.abs(np.log2(np.divide(self.strides or [1], _PREFERRED_STRIDE)))
        is_candidate = (stride_distances == stride_distances.min()) | (min(depth_fractions) == 1)
        candidates = np.flatnonzero(is_candidate) + 1
        return [
            int(candidates[max(1, round(len(candidates) * fraction)) - 1])
            for fraction in depth_fractions
        ]

    def get_trainable_module(self) -> nn.Module:
        """Return the submodule whose parameters fine-tuning updates."""
        return self.module

    def has_trailing_tokens(self, input_size: int) -> bool:
        """Return whether other tokens follow the patches, which would misalign the feature map."""
        return False

    def get_saliency_layer(self) -> nn.Module:
        """Return a submodule whose channels-last output retains spatial information."""
        return self._tap

    def _to_feature_maps(self, layer_outputs: Sequence[Tensor]) -> list[FeatureMap]:
        """Convert (images, channels, rows, columns) outputs, with global average pooling."""
        channels_last = [output.permute(0, 2, 3, 1) for output in layer_outputs]
        channels_last[-1] = self._tap(channels_last[-1])
        return [FeatureMap(patches, patches.mean((1, 2))) for patches in channels_last]


def broadcast_to_channels(values: Any, parameter_name: str) -> tuple[float, ...]:
    """Validate a scalar or per-channel statistic, and return one value per RGB channel.

    Args:
        parameter_name: "mean" or "std".
    """
    try:
        channel_values = np.broadcast_to(np.asarray(values, float), 3)
    except (TypeError, ValueError):
        raise HeedmapError(f"{parameter_name}: expected 1 or 3 numbers, got {values}.") from None
    is_std = parameter_name == "std"
    if not np.isfinite(channel_values).all() or (is_std and channel_values.min() <= 0):
        constraint = "finite, positive" if is_std else "finite"
        raise HeedmapError(
            f"{parameter_name}: expected {constraint} values, got {values}. "
            "Specify it for pixel values in [0, 1]."
        )
    return tuple(channel_values.tolist())


def match_input_channels(module: nn.Module, pixels: Tensor) -> Tensor:
    """Average (images, 3, height, width) `pixels` to grayscale if `module` expects 1 channel."""
    first_conv = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    return pixels.mean(1, keepdim=True) if first_conv and first_conv.in_channels == 1 else pixels
