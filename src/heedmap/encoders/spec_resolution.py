"""Completes an encoder spec by running the network on a dummy input."""

from dataclasses import replace

import torch

from heedmap.data.specs import EncoderSpec
from heedmap.encoders.backbone import Backbone
from heedmap.encoders.encoder import Encoder
from heedmap.layouts import LAYOUTS
from heedmap.utils import limits
from heedmap.utils.errors import HeedmapError


def resolve_encoder_spec(requested_spec: EncoderSpec, backbone: Backbone) -> EncoderSpec:
    """Validate the user's `layers` and `size`, apply their defaults, and measure the output."""
    layout = LAYOUTS[requested_spec.kind]
    layer_count = len(backbone.strides) or 1
    if not all(1 <= layer <= layer_count for layer in requested_spec.layers):
        raise HeedmapError(
            f"--layer: expected layer indices from 1 to {layer_count}, such as 6 or 4,6,8, "
            f"got {','.join(map(str, requested_spec.layers))}."
        )
    layers = requested_spec.layers or backbone.choose_default_layers(layout.default_layer_fractions)
    spec = replace(requested_spec, layers=sorted(set(layers)))
    if spec.layers != [layer_count]:
        spec = replace(spec, embedding_method="")
    input_size = _resolve_input_size(spec, backbone) if backbone.strides else backbone.input_size
    spec = replace(spec, size=input_size)
    if backbone.has_trailing_tokens(input_size):
        raise HeedmapError(
            f"{spec.name}: expected a network whose last tokens are its patches, got one that "
            "appends other tokens. Pass a torch module that returns its feature map."
        )
    encoder = Encoder(spec, backbone)
    with torch.no_grad():
        feature_maps = encoder.compute_feature_maps(torch.zeros(1, 3, spec.size, spec.size))
    grid_size = feature_maps[-1].patch_features.shape[1]
    feature_dim = encoder.to_instance_features(feature_maps).shape[2]
    if grid_size > 1 and spec.kind == "volume":
        return replace(
            spec, kind="voxels", grid_size=grid_size, feature_dim=feature_dim // 2, cache_bits=8
        )
    if grid_size == 1 and layout.is_gridded:
        raise HeedmapError(
            f"{spec.name}: expected a feature map, got one vector per image, which allows no "
            "heatmap. Make the encoder return its (B, C, h, w) feature map."
        )
    return replace(
        spec,
        grid_size=grid_size * spec.shift_count,
        feature_dim=feature_dim,
        cache_bits=8 if layout.is_gridded else 16,
    )


def _resolve_input_size(spec: EncoderSpec, backbone: Backbone) -> int:
    stride = backbone.strides[max(spec.layers) - 1]
    default_grid_size = LAYOUTS[spec.kind].get_default_grid_size(backbone.input_size // stride)
    max_patch_count = limits.MAX_TOKENS - backbone.prefix_token_count
    size = spec.size or stride * min(default_grid_size, int(max_patch_count**0.5))
    if size % stride:
        raise HeedmapError(
            f"--size: expected a multiple of the patch size of {spec.name}, {stride} px, "
            f"got {size}."
        )
    token_count = (size // stride) ** 2 + backbone.prefix_token_count
    if token_count > limits.MAX_TOKENS:
        raise HeedmapError(
            f"--size {size}: expected a token count within the limit of {limits.MAX_TOKENS:,}, "
            f"got {token_count:,}."
        )
    return size
