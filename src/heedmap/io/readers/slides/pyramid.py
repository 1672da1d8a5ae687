"""Reading of tiles and overviews from the levels of a whole-slide image."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import CaseError
from heedmap.utils.imaging import resize_image

Region = tuple[int, int, int, int]
"""(left, top, width, height)."""

EXPORT_REMEDY = "Export it as a pyramidal OME-TIFF, as QuPath does under File > Export images."
MICROSCOPE_MPP_RANGE = (0.05, 10.0)
MAX_OVERVIEW_SIZE = 2048
_MAX_BLOCK_SIZE = 2048
_MIN_BLOCK_SIZE = 256
_MAX_FAILURE_COUNT = 1000
# Scanners' downsample factors deviate slightly from their nominal values, and the next finer level
# costs 4 to 16 times as much to read.
_DOWNSAMPLE_TOLERANCE = 1.05


class SlideFile(ABC):
    """An open, thread-safe slide. Unpickling reopens the file.

    Attributes:
        size: (width, height) of level 0.
        downsamples: The downsample factor of each level.
        bounds: The scanned region, in level-0 pixels.
        mpp: Microns per level-0 pixel, or None if the file specifies no plausible value.
    """

    path: Path
    size: tuple[int, int]
    downsamples: Sequence[float]
    bounds: Region
    mpp: float | None

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return type(self), (self.path,)

    def read_tile(
        self, center: NDArray[np.floating], level0_size: float, output_size: int
    ) -> ImageArray | None:
        """Return an RGB tile, (output_size, output_size, 3), or None if the region is corrupt.

        Args:
            center: (x, y) in level-0 pixels.
            level0_size: The side length of the square region, in level-0 pixels.
        """
        level = self._get_best_level(level0_size / output_size)
        level_size = max(1, round(level0_size / self.downsamples[level]))
        x, y = (round(float(coordinate) - level0_size / 2) for coordinate in center)
        tile = self._read_region((x, y), level, (level_size, level_size))
        if tile is None or level_size == output_size:
            return tile
        return resize_image(tile, output_size, output_size)

    def read_overview(
        self, max_size: int = MAX_OVERVIEW_SIZE
    ) -> tuple[ImageArray, NDArray[np.bool_]]:
        """Return an RGB thumbnail of at most `max_size` per side, and its unreadable-pixel mask.

        Reading in blocks bounds memory use, even without a pyramid. A block that fails is split,
        and then retried at finer levels, so a corrupt tile affects only its own region.
        """
        downsample = max(1.0, max(self.size) / max_size)
        width, height = (max(1, round(length / downsample)) for length in self.size)
        overview = np.full((height, width, 3), 255, np.uint8)
        unreadable_mask = np.zeros((height, width), bool)
        pending = [((0, 0, width, height), self._get_best_level(downsample))]
        failure_count = 0
        while pending:
            region, level = pending.pop()
            x, y, block_width, block_height = region
            location = (round(x * self.size[0] / width), round(y * self.size[1] / height))
            level0_size = (block_width * self.size[0] / width, block_height * self.size[1] / height)
            level_width, level_height = (
                max(1, round(length / self.downsamples[level])) for length in level0_size
            )
            can_split = block_width * block_height > 1
            if max(level_width, level_height) > _MAX_BLOCK_SIZE and can_split:
                pending += [(quadrant, level) for quadrant in _split_into_quadrants(region)]
                continue
            block = self._read_region(location, level, (level_width, level_height))
            destination = np.s_[y : y + block_height, x : x + block_width]
            if block is not None:
                overview[destination] = resize_image(block, block_width, block_height)
            elif (failure_count := failure_count + 1) > _MAX_FAILURE_COUNT:
                raise CaseError(self.path, "too many regions are corrupt. Copy the slide again.")
            elif max(level_width, level_height) > _MIN_BLOCK_SIZE and can_split:
                pending += [(quadrant, level) for quadrant in _split_into_quadrants(region)]
            elif level > 0:
                pending.append((region, level - 1))
            else:
                unreadable_mask[destination] = True
        return overview, unreadable_mask

    def _get_best_level(self, downsample: float) -> int:
        max_downsample = downsample * _DOWNSAMPLE_TOLERANCE
        levels = (
            level for level, factor in enumerate(self.downsamples) if factor <= max_downsample
        )
        return max(levels, default=0)

    @abstractmethod
    def _read_region(
        self, location: tuple[int, int], level: int, size: tuple[int, int]
    ) -> ImageArray | None:
        """Return RGB pixels, (height, width, 3), or None if the region is corrupt.

        Args:
            location: The top-left (x, y) in the level-0 reference frame.
            level: The level to read.
            size: (width, height) in pixels of `level`.
        """


def sanitize_mpp(mpp_x: float, mpp_y: float) -> float | None:
    """Return `mpp_x` if it is within `MICROSCOPE_MPP_RANGE` and 10% of `mpp_y`, else None."""
    is_in_range = MICROSCOPE_MPP_RANGE[0] <= mpp_x <= MICROSCOPE_MPP_RANGE[1]
    return mpp_x if is_in_range and math.isclose(mpp_x, mpp_y, rel_tol=0.1) else None


def _split_into_quadrants(region: Region) -> list[Region]:
    x, y, width, height = region
    columns = ((x, width // 2), (x + width // 2, width - width // 2))
    rows = ((y, height // 2), (y + height // 2, height - height // 2))
    return [
        (left, top, column_width, row_height)
        for (left, column_width), (top, row_height) in product(columns, rows)
        if column_width and row_height
    ]
