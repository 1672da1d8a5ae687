"""Wrappers for cases that are passed as in-memory arrays instead of files."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash
from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class InMemoryArray:
    """An array that substitutes for a file. This base class represents a 2-D image.

    Attributes:
        values: (rows, columns) grayscale or (rows, columns, 3) RGB pixel values.
    """

    values: ArrayLike

    @cached_property
    def digest(self) -> str:
        """A content hash, which identifies the array as a path and timestamps identify a file."""
        digest = xxhash.xxh3_128(type(self).__name__.encode())
        for value in vars(self).values():
            if value is not None:
                array = np.ascontiguousarray(value)
                digest.update(f"{array.dtype}{array.shape}".encode())
                digest.update(array.data)
        return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class Volume(InMemoryArray):
    """Declares that an array is a 3-D scan.

    Args:
        values: (slices, rows, columns) voxel values, in display orientation. 8-bit values are read
            like a directory of images. Other values are read like NIfTI: as Hounsfield units if
            they reach the value of air, unless the `modality` option specifies otherwise.
        spacing: (3,) distances between slices, rows and columns, in millimeters, or None if
            unknown.

    Example:
        cases = {"p1": heedmap.Volume(hounsfield_units, spacing=(5, 0.5, 0.5)), ...}
        heedmap.train(cases, labels=labels)
    """

    spacing: ArrayLike | None = None


@dataclass(frozen=True, eq=False)
class Features(InMemoryArray):
    """Declares that an array is a bag of precomputed instance features.

    Args:
        values: (instances, feature_dim) features.
        coords: (instances, 2) x, y of each tile, as its corner in level-0 pixels or as grid
            indices. If None, the instances have no neighbors, and smoothing is disabled.

    Example:
        cases = {"s1": heedmap.Features(tile_features, coords=tile_corners), ...}
        heedmap.train(cases, labels=labels)
    """

    coords: ArrayLike | None = None
