"""Rasterization of COCO's polygons and run-length encodings (RLE)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_CHARACTER_OFFSET = 48
_CHUNK_BITS = 5
_CONTINUATION_BIT = 0b100000
_SIGN_BIT = 0b10000
_MAX_COUNT_BITS = 40


def decode_rle(counts: str | Sequence[int], height: int, width: int) -> NDArray[np.bool_]:
    """Return a (height, width) mask from alternating runs of 0 and 1, in column-major order.

    Raises:
        ValueError: If the runs do not cover the mask exactly.
    """
    run_lengths = _decompress_counts(counts) if isinstance(counts, str) else counts
    if min(run_lengths, default=0) < 0 or sum(run_lengths) != height * width:
        raise ValueError(
            f"expected non-negative RLE counts with a sum of {height * width}, "
            f"got a sum of {sum(run_lengths)}"
        )
    return np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(width, height).T


def _decompress_counts(text: str) -> list[int]:
    """Decode signed little-endian 5-bit chunks. From the fourth on, counts are deltas at lag 2."""
    counts: list[int] = []
    value = bit_count = 0
    for character in text:
        chunk = ord(character) - _CHARACTER_OFFSET
        if not 0 <= chunk < 2 * _CONTINUATION_BIT or bit_count > _MAX_COUNT_BITS:
            raise ValueError(f"unexpected character {character!r} in the RLE counts")
        value += chunk % _CONTINUATION_BIT << bit_count
        bit_count += _CHUNK_BITS
        if not chunk & _CONTINUATION_BIT:
            if chunk & _SIGN_BIT:
                value -= 1 << bit_count
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = bit_count = 0
    return counts


def rasterize_polygon(vertices: NDArray, height: int, width: int) -> NDArray[np.bool_]:
    """Return a (height, width) mask of the pixels whose centers are inside, by the even-odd rule.

    OpenCV and Pillow also fill every pixel that the boundary touches, which enlarges the mask.

    Args:
        vertices: (vertices, 2) as (x, y), in pixels from the image's top left corner.
    """
    start, end = vertices, np.roll(vertices, -1, axis=0)
    row_centers = np.arange(height)[:, None] + 0.5
    rows, edges = np.nonzero((start[:, 1] <= row_centers) != (end[:, 1] <= row_centers))
    delta_x, delta_y = (end - start)[edges].T
    crossing_x = start[edges, 0] + (rows + 0.5 - start[edges, 1]) / delta_y * delta_x
    toggles = np.zeros((height, width + 1), bool)
    np.logical_xor.at(toggles, (rows, np.ceil(crossing_x - 0.5).clip(0, width).astype(int)), True)
    return np.asarray(np.logical_xor.accumulate(toggles, axis=1)[:, :width])
