"""Direct decoding of a slide's TIFF tiles, which is several times as fast as OpenSlide."""

import math
import threading
import weakref
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

import cv2
import numpy as np
import tifffile

from heedmap.utils.array_types import ImageArray

SUPPORTED_VENDORS = ("aperio", "generic-tiff")
"""The OpenSlide vendors whose levels are regular tile grids that start at the slide's origin."""

_LOSSLESS_COMPRESSIONS = ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "ZSTD")
_CACHE_PIXEL_COUNT = 2**24


class TiffTileDecoder:
    """Reads regions of a slide's levels, caching decoded tiles for adjacent regions.

    Args:
        tiff: The open file, which is closed when the decoder is garbage-collected.
        levels: For each level, one page, one page per channel, or none if it is unsupported.
        should_fill_missing_tiles: Whether an unwritten tile is white. If False, `read_region`
            returns None for it.
    """

    def __init__(
        self,
        tiff: tifffile.TiffFile,
        levels: Sequence[Sequence[tifffile.TiffPage]],
        *,
        should_fill_missing_tiles: bool = True,
    ) -> None:
        weakref.finalize(self, tiff.close)
        self._levels = [tuple(pages) for pages in levels]
        max_tile_area = max(
            (page.tilewidth * page.tilelength for pages in levels for page in pages), default=1
        )
        cache_size = max(4, _CACHE_PIXEL_COUNT // max(1, max_tile_area))
        read_tile = partial(
            _read_rgb_tile, tiff, threading.Lock(), should_fill_missing=should_fill_missing_tiles
        )
        self._read_cached_tile = lru_cache(cache_size)(read_tile)

    @classmethod
    def from_level_sizes(
        cls, path: Path, level_sizes: Sequence[tuple[int, int]]
    ) -> "TiffTileDecoder":
        """Match TIFF pages to OpenSlide's levels by their (width, height)."""
        tiff = tifffile.TiffFile(path)
        pages = [page.aspage() for page in tiff.pages]
        pages_by_size = {
            (page.imagewidth, page.imagelength): page for page in reversed(pages) if page.is_tiled
        }
        level_pages = map(pages_by_size.get, level_sizes)
        levels = [[page] if page and _is_supported_page(page) else [] for page in level_pages]
        return cls(tiff, levels, should_fill_missing_tiles=False)

    def read_region(
        self, level: int, location: tuple[float, float], size: tuple[int, int]
    ) -> ImageArray | None:
        """Read a region as OpenSlide would.

        Args:
            location: The top-left (x, y) in pixels of `level`. Fractions are interpolated.
            size: (width, height) in pixels of `level`.

        Returns:
            RGB pixels, (height, width, 3), or None for an unsupported level or a missing or
            corrupt tile, so that the caller can fall back to OpenSlide.
        """
        pages = self._levels[level]
        if not pages:
            return None
        page = pages[0]
        left, top = map(math.floor, location)
        subpixel_offset = np.mod(location, 1)
        width, height = (length + bool(subpixel_offset.any()) for length in size)
        right, bottom = min(left + width, page.imagewidth), min(top + height, page.imagelength)
        is_in_bounds = min(left, top) >= 0 and (right - left, bottom - top) == (width, height)
        region = np.empty((height, width, 3), np.uint8)
        if not is_in_bounds:
            region[:] = 255
        tile_height, tile_width = _get_tile_shape(page)
        tiles_per_row = -(-page.imagewidth // tile_width)
        for y in range(max(top, 0) // tile_height * tile_height, bottom, tile_height):
            for x in range(max(left, 0) // tile_width * tile_width, right, tile_width):
                tile_index = y // tile_height * tiles_per_row + x // tile_width
                if (tile := self._read_cached_tile(pages, tile_index)) is None:
                    return None
                x0, x1 = max(x, left), min(x + tile_width, right)
                y0, y1 = max(y, top), min(y + tile_height, bottom)
                intersection = tile[y0 - y : y1 - y, x0 - x : x1 - x]
                region[y0 - top : y1 - top, x0 - left : x1 - left] = intersection
        if not subpixel_offset.any():
            return region
        center = np.subtract(size, 1) / 2 + subpixel_offset
        return np.asarray(cv2.getRectSubPix(region, size, center.tolist()))


def _get_tile_shape(page: tifffile.TiffPage) -> tuple[int, int]:
    """Return (height, width). A level that is stored in strips has one column of tiles."""
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    return min(page.rowsperstrip, page.imagelength), page.imagewidth


def _is_supported_page(page: tifffile.TiffPage) -> bool:
    """Return whether `page` is 8-bit RGB with a compression that all decoders decode equally."""
    compression = getattr(page.compression, "name", "")
    photometric = getattr(page.photometric, "name", "")
    is_jpeg = compression == "JPEG" and photometric in ("RGB", "YCBCR")
    is_lossless = compression in _LOSSLESS_COMPRESSIONS and photometric == "RGB"
    return (
        (is_jpeg or is_lossless)
        and page.dtype == np.uint8
        and page.axes == "YXS"
        and page.shape[2] == 3
    )


def _read_rgb_tile(
    tiff: tifffile.TiffFile,
    lock: threading.Lock,
    pages: Sequence[tifffile.TiffPage],
    tile_index: int,
    *,
    should_fill_missing: bool,
) -> ImageArray | None:
    """Assemble one tile from interleaved samples, separate sample planes or separate pages."""
    first_page = pages[0]
    if should_fill_missing and not any(first_page.databytecounts[tile_index : tile_index + 1]):
        return np.full((*_get_tile_shape(first_page), 3), 255, np.uint8)
    planes = []
    for page in pages:
        tiles_per_plane = len(page.dataoffsets) // page.shaped[0]
        for plane_start in range(0, len(page.dataoffsets), tiles_per_plane):
            if (plane := _decode_tile(tiff, lock, page, plane_start + tile_index)) is None:
                return None
            planes.append(plane)
    return (planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2))[..., :3]


def _decode_tile(
    tiff: tifffile.TiffFile, lock: threading.Lock, page: tifffile.TiffPage, index: int
) -> ImageArray | None:
    try:
        with lock:
            tiff.filehandle.seek(page.dataoffsets[index])
            encoded = tiff.filehandle.read(min(page.databytecounts[index], tiff.filehandle.size))
        # Require the end-of-image marker, because decoders silently pad a truncated JPEG.
        is_jpeg = page.compression == tifffile.COMPRESSION.JPEG
        if is_jpeg and not encoded.rstrip(b"\0").endswith(b"\xff\xd9"):
            return None
        tile = page.decode(encoded or None, index, jpegtables=page.jpegtables)[0]
    except (ValueError, RuntimeError, IndexError, OverflowError):
        return None
    height, width = _get_tile_shape(page)
    if not page.is_tiled:  # The last strip of each sample plane may be shorter.
        strip_count = -(-page.imagelength // height)
        height = min(height, page.imagelength - index % strip_count * height)
    if tile is not None and tile.shape[:3] == (1, height, width):
        return tile[0]
    return None
