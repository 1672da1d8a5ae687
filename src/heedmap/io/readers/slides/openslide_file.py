"""Slides in any format that OpenSlide supports."""

import math
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from openslide import OpenSlide, OpenSlideError

from heedmap.io.readers.slides.pyramid import EXPORT_REMEDY, SlideFile, sanitize_mpp
from heedmap.io.readers.slides.tiff_tiles import SUPPORTED_VENDORS, TiffTileDecoder
from heedmap.utils import limits
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import CaseError


class OpenSlideFile(SlideFile):
    """Decodes TIFF tiles directly where possible, and remains usable after a corrupt tile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._handle = self._open_handle()
        self.size = self._handle.dimensions
        self.downsamples = self._handle.level_downsamples
        # OpenSlide aborts the process if it cannot allocate a tile.
        if min(self.size) < 1 or self._compute_max_tile_area() > limits.MAX_PIXELS:
            raise CaseError(
                path, "invalid image or tile dimensions in the slide header. Copy the slide again."
            )
        properties = self._handle.properties
        default_bounds = zip(("x", "y", "width", "height"), (0, 0, *self.size), strict=True)
        x, y, width, height = (
            int(properties.get(f"openslide.bounds-{name}", default))
            for name, default in default_bounds
        )
        self.bounds = (x, y, width, height)
        mpp_x, mpp_y = (float(properties.get(f"openslide.mpp-{axis}", 0)) for axis in "xy")
        self.mpp = sanitize_mpp(mpp_x, mpp_y)

    @cached_property
    def _tile_decoder(self) -> TiffTileDecoder | None:
        if self._handle.properties.get("openslide.vendor") in SUPPORTED_VENDORS:
            with suppress(ValueError, RuntimeError, LookupError):  # Fall back to OpenSlide.
                return TiffTileDecoder.from_level_sizes(self.path, self._handle.level_dimensions)
        return None

    def _compute_max_tile_area(self) -> float:
        properties = self._handle.properties
        prefixes = (f"openslide.level[{level}].tile-" for level in range(len(self.downsamples)))
        return max(
            math.prod(float(properties.get(prefix + name, 0)) for name in ("width", "height"))
            for prefix in prefixes
        )

    def _open_handle(self) -> OpenSlide:
        try:
            return OpenSlide(self.path)
        except OpenSlideError as error:
            cause = str(error).replace(f"{self.path.parent}{os.sep}", "")
            raise CaseError(
                self.path,
                f"OpenSlide cannot open the file ({cause}). Check that it was copied completely. "
                f"If it was, its format or compression is not supported. {EXPORT_REMEDY}",
            ) from error

    def _read_region(
        self, location: tuple[int, int], level: int, size: tuple[int, int]
    ) -> ImageArray | None:
        if self._tile_decoder:
            downsample = self.downsamples[level]
            level_location = (location[0] / downsample, location[1] / downsample)
            if (image := self._tile_decoder.read_region(level, level_location, size)) is not None:
                return image
        try:
            region = self._handle.read_region(location, level, size)
        except OpenSlideError:
            # OpenSlide errors latch on the handle, so another thread may have caused this one.
            # Retry on a private handle. The old handle closes when its last reference is dropped.
            self._handle = self._open_handle()
            with self._open_handle() as private_handle:
                try:
                    region = private_handle.read_region(location, level, size)
                except OpenSlideError:
                    return None
        return _blend_with_white(np.asarray(region))


def _blend_with_white(rgba: ImageArray) -> ImageArray:
    """Render unscanned regions as white background. Dropping alpha would render them black."""
    rgb = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
    alpha = cv2.extractChannel(rgba, 3)
    if alpha.min() < 255:
        rgb = 255 - cv2.multiply(255 - rgb, cv2.merge([alpha] * 3), scale=1 / 255)
    return np.asarray(rgb)
