"""The canonical display orientation of volumes, independent of their voxel storage order."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from heedmap.data.bag import Scan
from heedmap.data.geometry import Geometry, VoxelGrid
from heedmap.io.decoder_errors import check_image_size
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import CaseError

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])

# The RAS directions of (slices, rows, columns) for each plane, in radiological convention.
_RIGHT, _ANTERIOR, _SUPERIOR = np.eye(3)
_SAGITTAL = np.array([-_RIGHT, -_SUPERIOR, -_ANTERIOR])
_CORONAL = np.array([-_ANTERIOR, -_SUPERIOR, -_RIGHT])
_AXIAL = np.array([_SUPERIOR, -_ANTERIOR, -_RIGHT])
# No common protocol has this spacing ratio, so header rounding cannot change the selected plane.
_ANISOTROPY_THRESHOLD = 1.73
_SAMPLE_SLICE_COUNT = 32
_SAMPLES_PER_SLICE = 2**16


@dataclass(frozen=True)
class VoxelVolume:
    """Voxel values in display orientation, before scaling to uint8.

    Attributes:
        geometry: The voxel grid, slice names and notes.
        read_slice: Returns the (rows, columns) slice at an index, in Hounsfield units for CT.
        modality: The canonical modality name, if known.
        window: The (center, width) that the header suggests, if any.
        read_suv_factor: For PET in a format that records units, returns the factor from its values
            to SUV, or raises `uptake.SuvUnavailableError`.
    """

    geometry: Geometry
    read_slice: Callable[[int], NDArray[np.float32]]
    modality: str | None
    window: tuple[float, float] | None = None
    read_suv_factor: Callable[[], float] | None = None

    def sample_slices(self, max_count: int) -> Iterator[NDArray[np.float32]]:
        indices = select_evenly_spaced_indices(len(self.geometry.slice_names), max_count)
        return map(self.read_slice, indices)

    def sample_voxels(self) -> NDArray[np.float32]:
        """Return a strided (slices, rows, columns) sample for intensity statistics."""
        stride = int((math.prod(self.geometry.size) / _SAMPLES_PER_SLICE) ** 0.5) or 1
        slices = self.sample_slices(_SAMPLE_SLICE_COUNT)
        return np.stack([values[::stride, ::stride].copy() for values in slices])


def select_evenly_spaced_indices(length: int, max_count: int) -> list[int]:
    """Return the unique center indices of `max_count` equal intervals of `range(length)`."""
    return np.unique(((np.arange(max_count) + 0.5) * length / max_count).astype(int)).tolist()


def build_anatomical_grid(shape: Sequence[int], affine: NDArray) -> VoxelGrid:
    """Return a grid that is displayed axially, unless thick slices were acquired in another plane.

    The display orientation depends only on patient coordinates, never on the storage order.

    Args:
        shape: The stored shape, (i, j, k).
        affine: (4, 4), from voxel indices to RAS millimeters.
    """
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    directions = affine[:3, :3] / spacing
    # The stored axes that are closest to the right, anterior and superior directions.
    ras_axes = max(
        permutations(range(3)), key=lambda order: np.abs(directions[range(3), order]).sum()
    )
    plane = _AXIAL
    if min(shape) == 1 or spacing.max() > _ANISOTROPY_THRESHOLD * np.median(spacing):
        slice_axis = np.argmin(shape) if min(shape) == 1 else np.argmax(spacing)
        plane = (_SAGITTAL, _CORONAL, _AXIAL)[ras_axes.index(int(slice_axis))]
    axes = [ras_axes[np.abs(direction).argmax()] for direction in plane]
    flips = [bool(plane[index] @ directions[:, axis] < 0) for index, axis in enumerate(axes)]
    return VoxelGrid(list(map(int, shape)), affine.tolist(), axes, flips)


def build_default_grid(
    width: int, height: int, slice_count: int, spacing: ArrayLike = 1
) -> VoxelGrid:
    """Return the grid of slices without world coordinates, which are displayed as stored.

    Args:
        spacing: Millimeters between (slices, rows, columns).
    """
    affine = LPS_TO_RAS * [*np.broadcast_to(spacing, 3)[::-1], 1]
    grid = build_anatomical_grid((2, 2, 2), LPS_TO_RAS)
    return replace(grid, shape=[width, height, slice_count], affine=affine.tolist())


def build_volume_scan(geometry: Geometry, read_frame: Callable[[int], ImageArray]) -> Scan:
    slice_indices = np.arange(len(geometry.slice_names), dtype=np.float64)
    return Scan(geometry, slice_indices[:, None], read_frame)


def check_volume_header(
    path: Path, shape: Sequence[int], affine: NDArray, *, has_real_scalar_voxels: bool
) -> None:
    """Validate a volume's header before its voxels are read.

    Args:
        path: The file to name in errors.
        shape: The stored shape, (i, j, k, ...).
        affine: (4, 4), from voxel indices to world coordinates.
        has_real_scalar_voxels: False for color or complex voxels.

    Raises:
        CaseError: Unless the header describes one real scalar volume within the size limits, with
            a finite, invertible affine.
    """
    if (volume_count := math.prod(shape[3:])) > 1:
        raise CaseError(
            path,
            f"expected a 3-D file, got a 4-D file of {volume_count} volumes. "
            "Save the required volume as a 3-D file.",
        )
    check_image_size(path, width=shape[0], height=shape[1], slice_count=min(*shape))
    if not has_real_scalar_voxels:
        raise CaseError(
            path, "expected real scalar voxels, got color or complex ones. Save scalar intensities."
        )
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise CaseError(path, "the affine is singular or not finite. Convert the scan again.")
