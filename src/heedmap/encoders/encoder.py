"""Combines a backbone and a layout to compute instance features from images."""

from collections.abc import Iterator
from itertools import cycle, product
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from heedmap.data.specs import EncoderSpec
from heedmap.encoders.backbone import Backbone, FeatureMap
from heedmap.encoders.families import load_backbone
from heedmap.encoders.hub import locate_stored_encoder
from heedmap.encoders.model_cards import PROJECTED_POOLING
from heedmap.encoders.weights import PROJECTION_WEIGHT_NAME
from heedmap.layouts import LAYOUTS
from heedmap.utils.array_types import ImageArray
from heedmap.utils.devices import select_fast_dtype
from heedmap.utils.errors import HeedmapError, translate_corruption_errors
from heedmap.utils.imaging import resize_image, to_rgb

_VIEW_INTENSITY_TRANSFORMS = ((1.15, 0.0), (1.0, 0.2), (1.0, -0.2), (0.87, 0.0))
"""Each shifted view's contrast factor, and its brightness offset in standard deviations."""


class Encoder(nn.Module):
    """A frozen backbone, truncated after the deepest layer in `spec.layers`."""

    def __init__(self, spec: EncoderSpec, backbone: Backbone) -> None:
        super().__init__()
        backbone.embedding_pooling = spec.embedding_method
        backbone.select_layers(spec.layers)
        if spec.embedding_method == PROJECTED_POOLING and backbone.projection is None:
            raise HeedmapError(
                f'{spec.name}: expected a CLIP-style transformers model for "pooling": '
                f'"{PROJECTED_POOLING}", got one without {PROJECTION_WEIGHT_NAME}. '
                'Remove "pooling" from --encoder-arguments.'
            )
        self.spec = spec
        self.backbone = backbone.requires_grad_(False)
        # Not a buffer, because a buffer would be cast to the weights' reduced precision.
        self._normalization_by_device: dict[torch.device, Tensor] = {}
        self.eval()

    @classmethod
    def from_spec(cls, spec: EncoderSpec, finetuned_weights_path: Path | None = None) -> "Encoder":
        """Load the encoder that `spec` describes, optionally with fine-tuned weights."""
        source = (
            spec.module if spec.probe_outputs else locate_stored_encoder(spec.name, spec.revision)
        )
        backbone = load_backbone(source, spec.arguments, trust_remote_code=spec.trust_remote_code)
        encoder = cls(spec, backbone)
        if finetuned_weights_path:
            with translate_corruption_errors(finetuned_weights_path):
                backbone.module.load_state_dict(load_file(finetuned_weights_path))
        return encoder

    def choose_precision(self, device: torch.device) -> torch.dtype:
        """Return the dtype for encoding. Float16 autocast has a tenth of bfloat16's error."""
        if device.type == "cuda":
            return torch.float16
        if self.backbone.supports_reduced_precision:
            return select_fast_dtype(device)
        return torch.float32

    def prepare_image(self, image: ImageArray) -> ImageArray:
        """Resize `image` to (3, size, size) without cropping or preserving its aspect ratio."""
        return to_rgb(resize_image(image, self.spec.size, self.spec.size)).transpose(2, 0, 1)

    def normalize_images(self, images: Tensor) -> Tensor:
        """Convert (images, 1 or 3, size, size) values in [0, 255] to the network's input."""
        device = images.device
        if device not in self._normalization_by_device:
            mean, std = torch.tensor([self.backbone.mean, self.backbone.std])[..., None, None] * 255
            self._normalization_by_device[device] = torch.stack([-mean / std, 1 / std]).to(device)
        offset, scale = self._normalization_by_device[device]
        return torch.addcmul(offset, images, scale)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return (images, rows, feature_dim), as `Layout.extract_instances` defines it.

        The patches of shifted views are interleaved into one finer grid.
        """
        shift_count = self.spec.shift_count
        if shift_count == 1:
            return self.to_instance_features(self.compute_feature_maps(pixels))
        view_grid_size = self.spec.grid_size // shift_count
        views = iter_shifted_views(pixels, shift_count, self.spec.size / view_grid_size)
        patches = torch.stack(
            [self.to_instance_features(self.compute_feature_maps(view)) for view in views], dim=2
        )
        return (
            patches.unflatten(2, (shift_count, shift_count))
            .unflatten(1, (view_grid_size, view_grid_size))
            .transpose(2, 3)
            .flatten(1, 4)
        )

    def compute_feature_maps(self, pixels: Tensor) -> list[FeatureMap]:
        """Return each selected layer's feature map, average-pooled to the last layer's grid."""
        feature_maps = self.backbone(pixels.to(next(self.parameters(), pixels)))
        grid = feature_maps[-1].patch_features.shape[1:3]
        return [
            FeatureMap(_pool_to_grid(patches, grid), pooled) for patches, pooled in feature_maps
        ]

    def to_instance_features(self, feature_maps: list[FeatureMap]) -> Tensor:
        layer_outputs = [(patches.flatten(1, 2), pooled) for patches, pooled in feature_maps]
        return LAYOUTS[self.spec.kind].extract_instances(layer_outputs)


def iter_shifted_views(pixels: Tensor, shift_count: int, patch_size: float) -> Iterator[Tensor]:
    """Yield `shift_count`² views of normalized `pixels`, in row-major order.

    The offsets are evenly spaced fractions of `patch_size`, which is in pixels. Contrast and
    brightness also vary between views.
    """
    offsets = [
        round(((index + 0.5) / shift_count - 0.5) * patch_size) for index in range(shift_count)
    ]
    margin = max(map(abs, offsets))
    height, width = pixels.shape[2:]
    padded = functional.pad(pixels, [margin] * 4, mode="replicate")
    transforms = zip(product(offsets, repeat=2), cycle(_VIEW_INTENSITY_TRANSFORMS))
    for (row_offset, column_offset), (contrast, brightness) in transforms:
        top, left = margin + row_offset, margin + column_offset
        yield padded[..., top : top + height, left : left + width] * contrast + brightness


def _pool_to_grid(patches: Tensor, grid: torch.Size) -> Tensor:
    if patches.shape[1:3] == grid:
        return patches
    pooled = functional.adaptive_avg_pool2d(patches.permute(0, 3, 1, 2), (grid[0], grid[1]))
    return pooled.permute(0, 2, 3, 1)
