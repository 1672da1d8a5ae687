"""The spatial metadata of a source's instances: extent, spacing, orientation and units."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from heedmap.data.case import LayoutName

CoordinateUnit = Literal["pixels", "microns", "tiles"]
"""Pixels are those of the source, and for a slide those of level 0."""


@dataclass(frozen=True)
class VoxelGrid:
    """The mapping from a volume's displayed slices to its stored voxels and to world space.

    Attributes:
        shape: The stored array's (i, j, k) size. For DICOM and images: columns, rows, slices.
        affine: 4 × 4, from a stored index to RAS millimeters.
        axes: The stored axis along which the displayed slices, rows and columns each run.
        flips: Whether each of these three is reversed relative to its stored axis.
        positions: (k, 3), the RAS position of each stored slice's first pixel. It is set only for
            tilted or unevenly spaced DICOM slices, which no orthogonal affine describes.
        header: For NIfTI only, the header fields that define the spatial transform.
        directions: (k, 2, 3), each stored slice's RAS steps along i and j. It is set only if the
            slices are not parallel.
    """

    shape: list[int]
    affine: list[list[float]]
    axes: list[int]
    flips: list[bool]
    positions: list[list[float]] | None = None
    header: dict[str, Any] | None = None
    directions: list[list[list[float]]] | None = None

    @property
    def display_shape(self) -> list[int]:
        """The numbers of displayed slices, rows and columns."""
        return [self.shape[axis] for axis in self.axes]

    @property
    def spacing(self) -> NDArray[np.float64]:
        """Millimeters between slices, rows and columns, or 1 where the source specifies none."""
        return np.linalg.norm(np.array(self.affine)[:3, self.axes], axis=0)

    @property
    def display_to_world_affine(self) -> NDArray[np.float64]:
        """4 × 4, from (x, y, slice index) in display orientation to RAS millimeters."""
        display_to_stored = np.diag([0.0, 0.0, 0.0, 1.0])
        for column, axis, is_flipped in zip((2, 1, 0), self.axes, self.flips, strict=True):
            offset = 0 if column == 2 else -0.5  # A pixel's center is half a pixel from its corner.
            display_to_stored[axis, [column, 3]] = (
                (-1, self.shape[axis] - 1 - offset) if is_flipped else (1, offset)
            )
        return np.array(self.affine) @ display_to_stored

    @property
    def slice_affines(self) -> NDArray[np.float64]:
        """(k, 4, 4), from (i, j, 0) in each stored slice to its exact RAS position."""
        affines = np.tile(np.array(self.affine), (self.shape[2], 1, 1))
        uniform_positions = affines[:, :3, 3] + np.arange(len(affines))[:, None] * affines[:, :3, 2]
        affines[:, :3, 3] = self.positions or uniform_positions
        if self.directions:
            affines[:, :3, :2] = np.transpose(self.directions, (0, 2, 1))
        return affines

    def to_display_orientation(self, stored_array: NDArray) -> NDArray:
        """Return a view of a stored (i, j, k) array as (slices, rows, columns)."""
        return np.flip(stored_array.transpose(self.axes), tuple(np.flatnonzero(self.flips)))


@dataclass(frozen=True)
class Geometry:
    """The spatial metadata of one source's instances.

    Attributes:
        kind: The layout: "image", "volume", "voxels", "slide" or "features". Features with tile
            coordinates have the layout "slide".
        size: (width, height) of the image, a slice or the slide, in `unit`. Empty if unknown.
        step: One instance's extent along each coordinate column, which is also the distance
            between neighbors. Empty if the instances have no positions, and so no neighbor graph.
        offset: The (x, y) of a slide's bounds in level-0 pixels, which QuPath uses as its origin.
        mpp: Microns per `unit`, or None if unknown.
        slice_names: For a volume, each slice's file name without its extension, or else its
            0-based index, in display order.
        grid: For a volume, the mapping of its slices to stored voxels and to world space.
        notes: Warnings for the user about this source, such as unreadable tiles.
        unit: The unit of the coordinates: "pixels", "microns" or "tiles". Pixels are those of the
            source, and for a slide those of level 0.
        shift_count: The number of shifted views whose patches interleave along each axis.
        role: The source's function within its case, such as "FLAIR". Empty if cases have no roles.
    """

    kind: LayoutName
    size: list[int] = field(default_factory=list)
    step: list[float] = field(default_factory=list)
    offset: list[int] = field(default_factory=lambda: [0, 0])
    mpp: float | None = None
    slice_names: list[str] = field(default_factory=list)
    grid: VoxelGrid | None = None
    notes: list[str] = field(default_factory=list)
    unit: CoordinateUnit = "pixels"
    shift_count: int = 1
    role: str = ""

    def add_notes(self, *notes: str) -> "Geometry":
        """Return a copy with `notes` appended."""
        return replace(self, notes=[*self.notes, *notes])


def generate_slice_names(slice_count: int) -> list[str]:
    """Return 0-based indices as the names of slices that are not separate files."""
    return [str(index) for index in range(slice_count)]


def build_slice_geometry(
    grid: VoxelGrid, slice_names: list[str] | None, notes: Sequence[str] = ()
) -> Geometry:
    """Return the geometry of a volume as a bag of slices, which by default are named by index."""
    slice_count, height, width = grid.display_shape
    slice_names = slice_names or generate_slice_names(slice_count)
    return Geometry(
        "volume", [width, height], [1.0], slice_names=slice_names, grid=grid, notes=list(notes)
    )
