"""Grouping and sorting of DICOM frames into volumes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from heedmap.io.readers.dicom.planes import Plane

_POSITION_TOLERANCE_MM = 0.01
_OVERLAP_SPACING_FRACTION = 0.4
"""Relative to an acquisition's slice spacing. Interleaved acquisitions are offset by 0.5."""

_MIN_REGULAR_FRACTION = 0.8
_UNEVEN_INTERVAL_RATIO = 1.15


def group_planes[Key: Hashable](
    planes: Iterable[Plane], key: Callable[[Plane], Key]
) -> dict[Key, list[Plane]]:
    groups = defaultdict(list)
    for plane in planes:
        groups[key(plane)].append(plane)
    return dict(groups)


def compute_normal(plane: Plane) -> NDArray:
    return np.cross(plane.orientation[:3], plane.orientation[3:])


def compute_plane_centers(planes: Sequence[Plane]) -> NDArray:
    """Return the (planes, 3) centers in LPS millimeters."""
    half_extents = np.array(
        [np.subtract(plane.size, 1) / 2 * plane.spacing[:2] for plane in planes]
    )
    directions = np.reshape([plane.orientation for plane in planes], (-1, 2, 3))
    positions = np.array([plane.position for plane in planes])
    return positions + (half_extents[..., None] * directions).sum(1)


def compute_slice_locations(planes: Sequence[Plane]) -> NDArray:
    """Return millimeters along the mean normal, or indices if the planes have no positions."""
    if not planes[0].position:
        return np.arange(len(planes), dtype=float)
    directions = np.reshape([plane.orientation for plane in planes], (-1, 2, 3))
    normal = np.cross(directions[:, 0], directions[:, 1]).sum(0)
    return np.asarray(compute_plane_centers(planes) @ normal / np.linalg.norm(normal))


def compute_orientation_indices(planes: Sequence[Plane]) -> NDArray[np.intp]:
    """Return each plane's index into the distinct orientations, ignoring rounding differences."""
    distinct_orientations: list[tuple[float, ...]] = []
    indices_by_orientation = {}
    for orientation in dict.fromkeys(plane.orientation for plane in planes):
        for index, candidate in enumerate(distinct_orientations):
            if np.allclose(orientation, candidate, rtol=0, atol=0.02):
                indices_by_orientation[orientation] = index
                break
        else:
            indices_by_orientation[orientation] = len(distinct_orientations)
            distinct_orientations.append(orientation)
    return np.array([indices_by_orientation[plane.orientation] for plane in planes], np.intp)


@lru_cache(maxsize=1024)
def is_same_anatomical_plane(
    orientation: tuple[float, ...], other_orientation: tuple[float, ...]
) -> bool:
    """Return whether the row and the column directions each differ by less than 60°."""
    if not (orientation and other_orientation):
        return orientation == other_orientation
    return bool(np.multiply(orientation, other_orientation).reshape(2, 3).sum(1).min() > 0.5)


def split_series(planes: Sequence[Plane]) -> list[list[Plane]]:
    """Group a study's planes by series.

    A plane with a unique Series Instance UID joins the largest series with the same Series Number,
    or with the same image size if it has no Series Number.
    """
    plane_counts = Counter(plane.series_uid for plane in planes)
    sorted_planes = sorted(planes, key=lambda plane: plane_counts[plane.series_uid])
    largest_series = {
        plane.series_number or plane.size: plane.series_uid for plane in sorted_planes
    }

    def get_series_key(plane: Plane) -> tuple[str, str]:
        if plane_counts[plane.series_uid] == 1:
            return largest_series[plane.series_number or plane.size], ""
        return plane.series_uid, "" if plane.series_uid else plane.series_number

    return list(group_planes(planes, get_series_key).values())


def split_phases(planes: Sequence[Plane]) -> tuple[list[list[Plane]], list[Plane]]:
    """Split a series into phases (repeated acquisitions), each sorted along the slice normal.

    Returns:
        The phases, by descending slice count and then in acquisition order, and the mismatched
        planes, whose size or anatomical plane differs from the majority's.
    """
    sorted_planes = sorted(
        planes, key=lambda plane: (plane.instance_number, plane.frame_index, plane.path)
    )
    layout_counts = Counter((plane.size, plane.orientation) for plane in sorted_planes)

    def count_compatible_planes(layout: tuple) -> int:
        size, orientation = layout
        return sum(
            count
            for (other_size, other_orientation), count in layout_counts.items()
            if other_size == size and is_same_anatomical_plane(other_orientation, orientation)
        )

    # Ties are broken by geometry, never by Instance Number: larger, then axial, planes are first.
    layouts = sorted(layout_counts, key=lambda layout: (layout_counts[layout], layout))
    size, orientation = max(layouts[::-1][:32], key=count_compatible_planes)

    def is_compatible(plane: Plane) -> bool:
        return plane.size == size and is_same_anatomical_plane(plane.orientation, orientation)

    planes_by_compatibility = group_planes(sorted_planes, is_compatible)
    compatible_planes = planes_by_compatibility[True]
    if orientation:
        phases = _assign_phases(compatible_planes)
    else:
        phases = [_deduplicate_planes(compatible_planes)]
    return sorted(phases, key=len, reverse=True), planes_by_compatibility.get(False, [])


def describe_series(plane: Plane) -> str:
    label = f"series {plane.series_number or 'without a number'}"
    return f'{label} "{plane.series_description}"' if plane.series_description else label


def _deduplicate_planes(planes: list[Plane]) -> list[Plane]:
    planes_by_identity = group_planes(
        planes,
        lambda plane: (plane.instance_uid or plane.path, plane.instance_number, plane.frame_index),
    )
    return [duplicates[0] for duplicates in planes_by_identity.values()]


def _assign_phases(planes: list[Plane]) -> list[list[Plane]]:
    """Assign each acquisition to the first phase in which most of its positions are unoccupied.

    Only repeated positions create phases. Acquisition Number alone does not: step-and-shoot CT
    increments it every few slices, and some scanners alternate it.
    """
    position_indices = _compute_position_indices(planes)
    plane_indices_by_acquisition = defaultdict(list)
    for plane_index, plane in enumerate(planes):
        plane_indices_by_acquisition[plane.phase_key].append(plane_index)
    phases: list[dict[int, Plane]] = []  # Each maps a position index to a plane.
    locations_mm = np.zeros(position_indices.max() + 1)
    locations_mm[position_indices] = compute_slice_locations(planes)
    positions_by_acquisition = {
        key: np.unique(position_indices[plane_indices])
        for key, plane_indices in plane_indices_by_acquisition.items()
    }
    tolerances_mm: dict[str, float] = {}
    if planes[0].modality == "CT" and len(positions_by_acquisition) > 1:
        tolerances_mm = _compute_repeat_tolerances(positions_by_acquisition, locations_mm)
    keys = list(positions_by_acquisition)
    if tolerances_mm:  # All positions may differ, so Instance Number must not order the phases.
        keys.sort(key=lambda key: [value.zfill(12) for value in key.split("|")])

    def can_merge(phase: dict[int, Plane], positions: NDArray, tolerance_mm: float) -> bool:
        distances_mm = np.abs(locations_mm[positions, None] - locations_mm[[*phase]]).min(1)
        is_occupied = np.isin(positions, [*phase]) | (distances_mm <= tolerance_mm)
        return bool(np.mean(is_occupied) < 0.5)

    for key in keys:
        plane_indices, positions = plane_indices_by_acquisition[key], positions_by_acquisition[key]
        tolerance_mm = tolerances_mm.get(key, -1.0)
        start_index = 0
        for phase in phases:
            if can_merge(phase, positions, tolerance_mm):
                break
            start_index += 1
        for plane_index in plane_indices:
            position_index = position_indices[plane_index]
            for phase in islice(phases, start_index, None):
                if position_index not in phase:
                    phase[position_index] = planes[plane_index]
                    break
            else:
                phases.append({position_index: planes[plane_index]})
    return [[phase[position_index] for position_index in sorted(phase)] for phase in phases]


def _compute_repeat_tolerances(
    positions_by_acquisition: dict[str, NDArray], locations_mm: NDArray
) -> dict[str, float]:
    """Return the distance within which an acquisition's slices repeat those of another.

    A CT table that returns for another phase does not repeat its positions exactly. The series is
    then a union of evenly spaced acquisitions, and is itself unevenly spaced where they overlap.
    No other series has tolerances, however its slices are numbered.

    Args:
        positions_by_acquisition: Ascending indices into `locations_mm`.
        locations_mm: The series' distinct slice locations, ascending.
    """
    intervals_mm = np.diff(locations_mm)
    tolerances_mm = {}
    regular_count = 0
    for key, positions in positions_by_acquisition.items():
        if len(positions) < 3:
            continue
        spacings_mm = np.diff(locations_mm[positions])
        spacing_mm = float(np.median(spacings_mm))
        if np.isclose(spacings_mm, spacing_mm, rtol=0.02, atol=0.02).mean() < _MIN_REGULAR_FRACTION:
            continue
        regular_count += len(positions)
        # The series' intervals between each two consecutive slices of this acquisition.
        max_intervals_mm = np.maximum.reduceat(intervals_mm[: positions[-1]], positions[:-1])
        mean_intervals_mm = spacings_mm / np.diff(positions)
        if np.mean(max_intervals_mm > _UNEVEN_INTERVAL_RATIO * mean_intervals_mm) >= 0.5:
            tolerances_mm[key] = _OVERLAP_SPACING_FRACTION * spacing_mm
    position_count = sum(map(len, positions_by_acquisition.values()))
    return tolerances_mm if regular_count >= _MIN_REGULAR_FRACTION * position_count else {}


def _compute_position_indices(planes: list[Plane]) -> NDArray:
    """Return each plane's index into the sorted distinct (location, orientation) pairs."""
    locations_mm = compute_slice_locations(planes)
    order = np.argsort(locations_mm, kind="stable")
    location_indices = np.zeros(len(order), int)
    location_indices[order[1:]] = np.cumsum(np.diff(locations_mm[order]) > _POSITION_TOLERANCE_MM)
    keys = np.column_stack([location_indices, compute_orientation_indices(planes)])
    return np.unique(keys, axis=0, return_inverse=True)[1]
