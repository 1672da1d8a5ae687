"""Resampling of tilted, unevenly spaced or nonparallel slices onto a uniform orthogonal grid."""

import cv2
import numpy as np
from numpy.typing import NDArray

from heedmap.data.geometry import VoxelGrid
from heedmap.utils.imaging import create_temporary_memmap

_MAX_SAMPLES_PER_SLICE = 8


def resample_to_uniform_grid(voxels: NDArray, grid: VoxelGrid) -> tuple[NDArray, NDArray]:
    """Return (columns, rows, slices) `voxels` and their affine to RAS millimeters.

    `voxels` is returned unchanged if `grid.affine` already locates every slice.
    """
    affine = np.array(grid.affine)
    if grid.directions:
        return _resample_nonparallel_slices(voxels, affine, grid.slice_affines)
    if grid.positions:
        return _resample_parallel_slices(voxels, affine, np.array(grid.positions))
    return voxels, affine


def _resample_parallel_slices(
    voxels: NDArray, affine: NDArray, positions: NDArray
) -> tuple[NDArray, NDArray]:
    """Resample tilted or unevenly spaced slices onto a uniform orthogonal grid parallel to them.

    NIfTI has a single slice spacing, and ITK rejects shear. Each output slice copies the nearest
    input slice, translated in-plane to its position in patient coordinates.

    Args:
        voxels: (columns, rows, slices).
        positions: (slices, 3), the first voxel of each slice, in RAS millimeters.

    Returns:
        The resampled voxels and their affine.
    """
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    basis = np.column_stack([affine[:3, :2], normal / np.linalg.norm(normal)])
    local_positions = np.linalg.solve(basis, (positions - positions[0]).T).T
    input_z = local_positions[:, 2]
    shifts = np.rint(local_positions[:, :2]).astype(int)
    min_shift = shifts.min(0)
    output_z = _compute_uniform_positions(input_z)
    nearest_indices = np.searchsorted((input_z[:-1] + input_z[1:]) / 2, output_z)
    width, height = voxels.shape[:2] + shifts.max(0) - min_shift
    resampled = create_temporary_memmap((len(output_z), height, width), np.float32).T
    resampled[:] = voxels.min()  # Pad with the minimum, because 0 is a mid-range score.
    for k, input_index in enumerate(nearest_indices):
        i, j = shifts[input_index] - min_shift
        resampled[i : i + voxels.shape[0], j : j + voxels.shape[1], k] = voxels[..., input_index]
    output_affine = np.eye(4)
    output_affine[:3, :3] = basis * (1, 1, output_z[1] - output_z[0])
    output_affine[:3, 3] = positions[0] + basis @ (*min_shift, 0)
    return resampled, output_affine


def _resample_nonparallel_slices(
    voxels: NDArray, affine: NDArray, slice_affines: NDArray
) -> tuple[NDArray, NDArray]:
    """Resample slices with several orientations onto an orthogonal grid, by nearest neighbor.

    Args:
        voxels: (columns, rows, slices).
        slice_affines: (slices, 4, 4), from (i, j, 0) in each slice to RAS millimeters.

    Returns:
        The resampled voxels and their affine.
    """
    width, height, _ = voxels.shape
    normals = np.cross(slice_affines[:, :3, 0], slice_affines[:, :3, 1])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    origins = slice_affines[:, :3, 3]
    slice_distances = np.abs(np.einsum("kc,klc->kl", normals, origins[None] - origins[:, None]))
    is_parallel_pair = (normals @ normals.T > 0.9998) & ~np.eye(len(slice_affines), dtype=bool)
    nominal_spacing = float(np.linalg.norm(affine[:3, 2]))
    spacings = np.where(is_parallel_pair, slice_distances, np.inf).min(1)
    half_spacings = np.nan_to_num(spacings, posinf=nominal_spacing).clip(0.2) / 2
    output_spacing = np.median(half_spacings)
    output_affine = affine * [1, 1, output_spacing / nominal_spacing, 1]
    corners = np.array([[0, width, 0, width], [0, 0, height, height], [0] * 4, [1] * 4])
    output_corners = (np.linalg.inv(output_affine) @ slice_affines @ corners)[:, :3]
    padding = np.array([0, 0, 3])
    lower_bounds = np.floor(output_corners.min((0, 2))) - padding
    upper_bounds = np.ceil(output_corners.max((0, 2))) + padding
    output_affine[:3, 3] += output_affine[:3, :3] @ lower_bounds
    shape = (upper_bounds - lower_bounds).astype(int)
    resampled = create_temporary_memmap(shape[::-1], np.float32)
    nearest_distances = create_temporary_memmap(shape[::-1], np.float32)
    resampled[:] = voxels.min()
    nearest_distances[:] = np.inf
    columns, rows = np.meshgrid(*(np.arange(count, dtype=np.float32) for count in shape[:2]))
    for slice_index, slice_affine in enumerate(slice_affines.copy()):
        slice_affine[:3, 2] = normals[slice_index]
        output_to_slice = np.linalg.inv(slice_affine) @ output_affine
        corner_k = output_corners[slice_index, 2] - lower_bounds[2]
        heatmap = np.ascontiguousarray(voxels[..., slice_index].T)
        margin = int(half_spacings[slice_index] / output_spacing) + 2
        start, stop = int(corner_k.min()) - margin, int(corner_k.max()) + margin
        for k in range(max(0, start), min(shape[2], stop)):
            i, j, normal_offsets = (
                a * columns + b * rows + (c * k + d) for a, b, c, d in output_to_slice[:3].tolist()
            )
            values = cv2.remap(heatmap, i, j, cv2.INTER_NEAREST, borderValue=(np.nan,))
            distances = np.abs(normal_offsets)
            max_distances = np.minimum(nearest_distances[k], 1.01 * half_spacings[slice_index])
            is_nearest = (distances <= max_distances) & ~np.isnan(values)
            resampled[k][is_nearest] = values[is_nearest]
            nearest_distances[k][is_nearest] = distances[is_nearest]
    return resampled.T, output_affine


def _compute_uniform_positions(positions: NDArray) -> NDArray:
    """Return uniformly spaced positions over the range of `positions`, which starts at 0.

    The count is unchanged if the input is nearly uniform. Otherwise the spacing is fine enough to
    sample every slice, up to `_MAX_SAMPLES_PER_SLICE`.
    """
    extent = positions[-1]
    uniform_positions = np.linspace(0, extent, len(positions))
    if np.abs(uniform_positions - positions).max() < 0.05 * uniform_positions[1]:
        return uniform_positions
    min_spacing = np.gradient(positions).min()
    step_count = min(
        int(np.ceil(2 * extent / min_spacing)), _MAX_SAMPLES_PER_SLICE * len(positions)
    )
    return np.linspace(0, extent, step_count + 1)
