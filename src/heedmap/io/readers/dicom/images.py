"""Opening of a DICOM series as a volume, or of a single-frame instance as an image."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from heedmap.data.bag import Scan
from heedmap.data.case import Source
from heedmap.data.geometry import VoxelGrid, build_slice_geometry
from heedmap.io.decoder_errors import check_image_size, translate_decoder_errors
from heedmap.io.hounsfield import get_body_part_window
from heedmap.io.readers.base import match_suffix
from heedmap.io.readers.dicom import SUFFIXES, pixels
from heedmap.io.readers.dicom.planes import Plane, read_planes
from heedmap.io.readers.dicom.series import (
    compute_normal,
    compute_orientation_indices,
    compute_plane_centers,
    compute_slice_locations,
    describe_series,
    is_same_anatomical_plane,
    split_phases,
)
from heedmap.io.readers.dicom.suv import read_suv_factor
from heedmap.io.readers.dicom.tags import get_frame_header, get_tag_text, is_color, read_dataset
from heedmap.io.readers.images import create_image_scan
from heedmap.io.volumes import (
    LPS_TO_RAS,
    VoxelVolume,
    build_anatomical_grid,
    build_default_grid,
    build_volume_scan,
)
from heedmap.utils.errors import CaseError
from heedmap.utils.imaging import create_temporary_memmap

_SLICE_AXIS = 2
_CACHE_PIXEL_COUNT = 32 * 512 * 512
_UNIFORM_SPACING_TOLERANCE_MM = 0.05


def read_source_planes(source: Source) -> list[Plane]:
    """Return the planes of the files of `source`, restricted to its `frame_indices` if any."""
    planes = [plane for path in source.files for plane in read_planes(path)]
    if not source.frame_indices:
        return planes
    if max(source.frame_indices) >= len(planes):
        raise CaseError(source.path, "the file has lost frames since it was listed. Run again.")
    return [planes[index] for index in source.frame_indices]


def open_dicom(source: Source, bit_depth_step: int) -> Scan | VoxelVolume:
    """Return a `VoxelVolume` for monochrome volumes, or a `Scan` for 2-D images and color."""
    planes = read_source_planes(source)
    if not planes:
        raise CaseError(source.path, "the DICOM file contains no image.")
    first_plane = planes[0]
    if source.kind == "image":
        dataset, (stored_values,) = pixels.decode_frames(first_plane.path, 1)
        image = pixels.apply_display_transforms(
            stored_values, dataset, get_frame_header(dataset, 0), first_plane, bit_depth_step
        )
        return create_image_scan(image)
    if first_plane.frame_count > 1 and is_color(read_dataset(first_plane.path)):
        dataset, frames = pixels.decode_frames(first_plane.path, first_plane.frame_count)
        grid = build_default_grid(*first_plane.size, first_plane.frame_count)
        return build_volume_scan(
            build_slice_geometry(grid, None),
            lambda index: pixels.convert_to_rgb(frames[index], dataset),
        )
    return _open_volume(planes, source)


def _open_volume(series: list[Plane], source: Source) -> VoxelVolume:
    (planes, *other_phases), mismatched_planes = split_phases(series)
    _check_mismatched_planes(mismatched_planes, planes[0])
    grid = _build_grid(planes)
    slice_count, height, width = grid.display_shape
    check_image_size(
        source.path, width=width, height=height, slice_count=max(slice_count, len(planes))
    )
    read_slice, slice_names = _create_slice_reader(planes, grid)
    middle_plane = planes[len(planes) // 2]
    header = get_frame_header(read_dataset(middle_plane.path), middle_plane.frame_index)
    body_part = get_tag_text(header, "BodyPartExamined")
    window = get_body_part_window(body_part) or pixels.read_header_window(header)
    notes = _build_notes(planes, len(other_phases), len(mismatched_planes))
    geometry = build_slice_geometry(grid, slice_names, notes)
    modality = source.modality or middle_plane.modality
    end_paths = (planes[0].path, planes[-1].path)
    return VoxelVolume(geometry, read_slice, modality, window, partial(read_suv_factor, end_paths))


def _create_slice_reader(
    planes: list[Plane], grid: VoxelGrid
) -> tuple[Callable[[int], NDArray], list[str] | None]:
    """Return a reader of display-oriented slices, and their names if each is a separate file."""
    read_plane = _create_plane_reader(planes)
    if grid.axes[0] != _SLICE_AXIS:
        voxels = create_temporary_memmap(grid.shape[::-1], np.float32)
        for index, plane in enumerate(planes):
            voxels[index] = read_plane(plane)
        return grid.to_display_orientation(voxels.T).__getitem__, None
    display_planes = planes[::-1] if grid.flips[0] else planes

    def read_slice(index: int) -> NDArray:
        return grid.to_display_orientation(read_plane(display_planes[index]).T[..., None])[0]

    if planes[0].frame_count > 1:
        return read_slice, None
    return read_slice, [_get_file_stem(plane) for plane in display_planes]


def _get_file_stem(plane: Plane) -> str:
    filename = plane.path.name
    return filename[: len(filename) - len(match_suffix(filename, SUFFIXES))]


def _check_mismatched_planes(mismatched_planes: list[Plane], reference: Plane) -> None:
    """Allow embedded reference images, which differ in anatomical plane or in Image Type."""
    for plane in mismatched_planes:
        is_other_plane = plane.orientation and not is_same_anatomical_plane(
            plane.orientation, reference.orientation
        )
        if not is_other_plane and plane.image_type == reference.image_type:
            raise CaseError(
                plane.path,
                "the slice's size or position is inconsistent with the rest of its series. "
                "Export the series again.",
            )


def _create_plane_reader(planes: list[Plane]) -> Callable[[Plane], NDArray[np.float32]]:
    frame_counts = {plane.path: plane.frame_count for plane in planes if plane.frame_count > 1}
    decoded_files = {
        path: pixels.decode_frames(path, frame_count) for path, frame_count in frame_counts.items()
    }

    # The slices that are sampled for intensity scaling are read again for encoding.
    @lru_cache(maxsize=_CACHE_PIXEL_COUNT // math.prod(planes[0].size))
    def read_plane(plane: Plane) -> NDArray[np.float32]:
        with translate_decoder_errors(plane.path, should_redact=True):
            dataset, frames = decoded_files.get(plane.path) or pixels.decode_frames(plane.path, 1)
            return pixels.convert_to_modality_units(frames[plane.frame_index], dataset, plane)

    return read_plane


def _build_grid(planes: list[Plane]) -> VoxelGrid:
    first_plane = planes[0]
    if not first_plane.position:
        return build_default_grid(*first_plane.size, len(planes))
    positions = np.array([plane.position for plane in planes])
    if compute_orientation_indices(planes).any():
        return _build_multi_angle_grid(planes, positions)
    slice_spacing = _compute_mean_spacing(planes) if len(planes) > 1 else first_plane.spacing[2]
    affine = np.eye(4)
    affine[:3, 0] = np.multiply(first_plane.orientation[:3], first_plane.spacing[0])
    affine[:3, 1] = np.multiply(first_plane.orientation[3:], first_plane.spacing[1])
    affine[:3, 2] = compute_normal(first_plane) * slice_spacing
    affine[:3, 3] = positions[0]
    uniform_positions = positions[0] + np.arange(len(planes))[:, None] * affine[:3, 2]
    is_uniform = np.abs(positions - uniform_positions).max() < _UNIFORM_SPACING_TOLERANCE_MM
    if not is_uniform:
        affine[:3, 2] = (positions[-1] - positions[0]) / (len(planes) - 1)
    grid = build_anatomical_grid((*first_plane.size, len(planes)), LPS_TO_RAS @ affine)
    if is_uniform:
        return grid
    return replace(grid, positions=(positions @ LPS_TO_RAS[:3, :3]).tolist())


def _compute_mean_spacing(planes: list[Plane]) -> float:
    return float(np.ptp(compute_slice_locations(planes)) / (len(planes) - 1))


def _build_multi_angle_grid(planes: list[Plane], positions: NDArray) -> VoxelGrid:
    """Orient the grid like the middle plane, and record each plane's position and directions."""
    pixel_vectors = np.array(
        [np.reshape(plane.orientation, (2, 3)).T * plane.spacing[:2] for plane in planes]
    )
    middle_plane = planes[len(planes) // 2]
    slice_spacing = max(middle_plane.spacing[2], _compute_mean_spacing(planes))
    affine = np.eye(4)
    affine[:3, :2] = pixel_vectors[len(planes) // 2]
    affine[:3, 2] = compute_normal(middle_plane) * slice_spacing
    center_offset = affine[:3, :2] @ np.subtract(middle_plane.size, 1) / 2
    affine[:3, 3] = compute_plane_centers(planes)[0] - center_offset
    # Such a volume cannot be resliced. An inflated slice spacing selects the acquisition plane.
    thick_slice_affine = LPS_TO_RAS @ affine * [1, 1, 1e3, 1]
    return replace(
        build_anatomical_grid((*middle_plane.size, len(planes)), thick_slice_affine),
        affine=(LPS_TO_RAS @ affine).tolist(),
        positions=(positions @ LPS_TO_RAS[:3, :3]).tolist(),
        directions=(pixel_vectors.transpose(0, 2, 1) @ LPS_TO_RAS[:3, :3]).tolist(),
    )


def _build_notes(planes: list[Plane], other_phase_count: int, mismatch_count: int) -> list[str]:
    b_value_label = f" at b = {planes[0].b_value} s/mm²" if planes[0].b_value else ""
    notes = [f"Read {describe_series(planes[0])}{b_value_label}: {len(planes)} slices."]
    if other_phase_count:
        notes.append(f"The file contains {other_phase_count + 1} phases; only the first was read.")
    if mismatch_count:
        notes.append(
            f"Excluded {mismatch_count} of the series' images: different orientation or size."
        )
    if not planes[0].position:
        notes.append("The slices have no positions, so they are sorted by Instance Number.")
    elif max_index := compute_orientation_indices(planes).max():
        notes.append(f"The slices have {max_index + 1} orientations and are displayed as acquired.")
    elif gap_count := _count_gaps(planes):
        notes.append(f"Slices appear to be missing. Gaps in the series: {gap_count}.")
    return notes


def _count_gaps(planes: list[Plane]) -> int:
    """Count intervals much longer than both neighbors, which excludes changes of slice spacing."""
    intervals = np.diff(compute_slice_locations(planes))
    if len(intervals) < 2:
        return 0
    padded_intervals = np.pad(intervals, 1)
    return int((intervals > 1.9 * np.maximum(padded_intervals[:-2], padded_intervals[2:])).sum())
