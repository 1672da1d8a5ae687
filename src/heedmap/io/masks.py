"""Reading of 2-D and 3-D segmentation masks, aligned to the frames of their scan."""

from collections.abc import Container, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heedmap.data.case import Source
from heedmap.data.geometry import Geometry, VoxelGrid
from heedmap.io.decoder_errors import translate_decoder_errors
from heedmap.io.mask_values import binarize_mask, decode_image_mask
from heedmap.io.registry import get_reader
from heedmap.io.slicer_segmentation import is_slicer_segmentation, read_slicer_mask
from heedmap.io.volume_files import VOLUME_READERS
from heedmap.utils.errors import CaseError

_ASPECT_RATIO_TOLERANCE = 0.02


def read_image_mask(path: Path, geometry: Geometry) -> NDArray[np.bool_]:
    """Return a (rows, columns) mask with the aspect ratio of `geometry`, at its stored size."""
    mask = decode_image_mask(path)
    check_aspect_ratio(path, mask.shape[::-1], geometry)
    return mask


def check_aspect_ratio(path: Path, size: Sequence[int], geometry: Geometry) -> None:
    """Raise `CaseError` unless an annotation's (width, height) is proportional to its scan's."""
    width, height = size
    scan_width, scan_height = geometry.size
    if abs(width / height * scan_height / scan_width - 1) > _ASPECT_RATIO_TOLERANCE:
        raise CaseError(
            path,
            "expected an annotation with the aspect ratio of its scan, "
            f"{scan_width} × {scan_height}, got {width} × {height}. Save it at the scan's size.",
        )


def read_volume_mask(
    path: Path, source: Source, geometry: Geometry, segment_names: Container[str] | None = None
) -> Iterator[NDArray[np.bool_]]:
    """Return an iterator over the (rows, columns) slices of a mask, in display orientation.

    Args:
        segment_names: The segments to merge, if the file is a 3D Slicer segmentation. Default: all.
    """
    with translate_decoder_errors(path):
        if is_slicer_segmentation(path):
            mask, affine = read_slicer_mask(path, segment_names)
        else:
            reader = next(reader for reader in VOLUME_READERS if reader.can_read(path))
            values, affine = reader.read_volume(path)
            mask = binarize_mask(path, values)
    return align_volume_mask(path, mask, affine, source, geometry)


def align_volume_mask(
    path: Path, mask: NDArray[np.bool_], affine: NDArray, source: Source, geometry: Geometry
) -> Iterator[NDArray[np.bool_]]:
    """Return an iterator over the displayed slices of an (i, j, k) `mask`, on the scan's grid.

    The mask is aligned by `affine` (to RAS millimeters) if `source` has world coordinates, and
    otherwise by index.
    """
    grid = geometry.grid
    assert grid
    has_same_shape = list(mask.shape) == grid.shape
    is_aligned = has_same_shape and np.allclose(affine, grid.affine, atol=0.01)
    if get_reader(source).has_world_coordinates and not is_aligned:
        mask = _resample_mask(path, mask, affine, grid)
    elif not has_same_shape:
        raise CaseError(
            path,
            f"expected a mask with the shape of its scan, {grid.shape}, got {[*mask.shape]}. "
            "Save it on the scan's voxel grid.",
        )
    return iter(grid.to_display_orientation(mask))


def resample_slice(mask: NDArray, transform: NDArray, grid: VoxelGrid) -> NDArray[np.bool_]:
    """Sample a 3-D `mask` at a slice's (i, j) voxels, which (3, 4) `transform` maps into it."""
    from scipy.ndimage import affine_transform

    shape = (*grid.shape[:2], 1)
    values = affine_transform(
        mask, transform[:, :3], transform[:, 3], shape, order=0, mode="grid-constant"
    )
    return np.asarray(values[..., 0])


def _resample_mask(
    path: Path, mask: NDArray, affine: NDArray, grid: VoxelGrid
) -> NDArray[np.bool_]:
    # (slices, 3, 4): the transform from each scan slice's voxel indices to the mask's.
    transforms = np.linalg.inv(affine)[:3] @ grid.slice_affines
    slices = [resample_slice(mask, transform, grid) for transform in transforms]
    resampled_mask = np.stack(slices, axis=2)
    # A mask that was saved on the scan's grid without its affine has an equal shape but is offset.
    in_plane_steps = transforms[len(transforms) // 2, :, :2]
    scan_center = transforms[..., 3].mean(0) + in_plane_steps @ (np.array(grid.shape[:2]) - 1) / 2
    mask_center = (np.array(mask.shape) - 1) / 2
    is_offset = np.abs(scan_center - mask_center).max() > 1 and not grid.positions
    is_outside_scan = mask.any() > resampled_mask.any()
    if (is_offset and sorted(mask.shape) == sorted(grid.shape)) or is_outside_scan:
        raise CaseError(
            path, "the mask is not aligned with its scan. Save it with the scan's affine."
        )
    return resampled_mask
