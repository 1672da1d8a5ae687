"""The resize and crop with which a pretrained model's input is preprocessed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from heedmap.utils.array_types import ImageArray

CropBox = tuple[float, float, float, float]
"""(left, top, right, bottom), in pixels of the original image."""


@dataclass(frozen=True)
class ResizeCrop:
    """A resize followed by a center crop.

    Attributes:
        crop_size: the (height, width) of the model's input, in pixels.
        resize_size: the (height, width) after the resize, or the length of the shorter side.
    """

    crop_size: tuple[int, int]
    resize_size: tuple[int, int] | int
    interpolation: Image.Resampling = Image.Resampling.BILINEAR

    @classmethod
    def from_square_size(cls, size: int) -> "ResizeCrop":
        """Return the transform that resizes the full image to `size` × `size` pixels."""
        return cls((size, size), (size, size))

    def transform_image(self, image: ImageArray) -> tuple[ImageArray, CropBox]:
        """Return the resized and cropped image, and the region of `image` that it covers."""
        height, width = image.shape[:2]
        if isinstance(self.resize_size, int):
            shorter_side = min(height, width)
            resized_height = height * self.resize_size // shorter_side
            resized_width = width * self.resize_size // shorter_side
        else:
            resized_height, resized_width = self.resize_size
        crop_height = min(resized_height, self.crop_size[0])
        crop_width = min(resized_width, self.crop_size[1])
        top = (resized_height - crop_height) // 2
        left = (resized_width - crop_width) // 2
        crop_box = (
            left * width / resized_width,
            top * height / resized_height,
            (left + crop_width) * width / resized_width,
            (top + crop_height) * height / resized_height,
        )
        cropped = Image.fromarray(image).resize(self.crop_size[::-1], self.interpolation, crop_box)
        return np.array(cropped), crop_box


def parse_transformers_resize_crop(config: dict[str, Any], default_size: int) -> ResizeCrop:
    """Parse the contents of a transformers `preprocessor_config.json`."""
    size = config.get("size") or default_size
    crop_size = config.get("crop_size") if config.get("do_center_crop", True) else None
    class_name = config.get("image_processor_type") or config.get("feature_extractor_type", "")
    resize_size: tuple[int, int] | int
    if isinstance(size, dict) and size.get("shortest_edge"):
        resize_size = size["shortest_edge"]
    elif isinstance(size, int) and class_name.startswith(("CLIP", "Bit")):
        resize_size = size
    else:
        resize_size = _to_height_width(size)
    interpolation = Image.Resampling(config.get("resample", Image.Resampling.BILINEAR))
    if crop_size:
        return ResizeCrop(_to_height_width(crop_size), resize_size, interpolation)
    # Without a crop, the full image is resized to a fixed size.
    input_size = _to_height_width(resize_size)
    return ResizeCrop(input_size, input_size, interpolation)


def parse_timm_resize_crop(config: dict[str, Any]) -> ResizeCrop:
    """Parse a timm model's `pretrained_cfg`."""
    height, width = config["input_size"][1:]
    crop_fraction = config.get("crop_pct") or 0.875
    resize_size = int(height / crop_fraction), int(width / crop_fraction)
    is_squashed = config.get("crop_mode") == "squash" or height != width
    interpolation = Image.Resampling[config.get("interpolation", "bicubic").upper()]
    return ResizeCrop(
        (height, width), resize_size if is_squashed else resize_size[0], interpolation
    )


def _to_height_width(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])
