"""Inference of instance centers and geometry from third-party coordinates and attributes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heedmap.data.geometry import CoordinateUnit, Geometry

CoordinateArray = NDArray[np.float64]

_CLAM_DEFAULT_TILE_SIZE = 256.0
_MAX_SAMPLE_SIZE = 2000
_LEGACY_STAMP_STEP = 224


def infer_centers_and_geometry(
    coords: CoordinateArray | None,
    attributes: Mapping[str, Any],
    *,
    instance_count: int,
    is_stamp_format: bool,
) -> tuple[CoordinateArray, Geometry]:
    """Return the (instances, axes) centers and their geometry.

    Args:
        coords: (instances, axes) stored coordinates. Two axes are tiles' top-left (x, y) corners.
        attributes: The HDF5 attributes that describe the tiling.
    """
    if coords is None or (instance_count > 1 and (coords == coords[0]).all()):
        return np.arange(instance_count, dtype=np.float64)[:, None], Geometry("features")
    if coords.shape[1] != 2:
        return coords, Geometry("features", step=[infer_step(coords) or 1.0] * coords.shape[1])
    is_microns = "tile_size_um" in attributes or attributes.get("unit") in ("um", b"um")
    recorded_tiling = _get_recorded_tiling(attributes, is_microns=is_microns)
    tile_size, step = recorded_tiling or _infer_clam_tiling(attributes, coords)
    unit: CoordinateUnit = "pixels"
    notes = []
    if tile_size is None or step is None:
        tile_size = step = _CLAM_DEFAULT_TILE_SIZE
        notes.append(
            "The tile size cannot be inferred from a single tile, so it is drawn "
            f"{_CLAM_DEFAULT_TILE_SIZE:g} pixels wide."
        )
    if is_microns:
        unit = "microns"
    elif step <= 1 or (is_stamp_format and step == _LEGACY_STAMP_STEP):
        # Grid indices and legacy STAMP's rescaled pixels cannot be converted to level-0 pixels.
        unit = "tiles"
        coords = coords / step
        coords = coords - np.minimum(coords.min(axis=0), 0)
        tile_size = step = 1.0
    size = np.ceil(np.maximum(coords.max(axis=0), 0) + tile_size)
    geometry = Geometry(
        "slide",
        size=[int(length) for length in size],
        step=[step, step],
        mpp=1.0 if unit == "microns" else None,
        unit=unit,
        notes=notes,
    )
    return coords + tile_size / 2, geometry


def convert_microns_to_pixels(
    centers: CoordinateArray, geometry: Geometry, mpp: float | None
) -> tuple[CoordinateArray, Geometry]:
    """Convert to level-0 pixels. A no-op if `mpp` is None or `geometry.unit` is not microns."""
    if mpp is None or geometry.unit != "microns":
        return centers, geometry
    size = [int(np.ceil(length / mpp)) for length in geometry.size]
    step = [length / mpp for length in geometry.step]
    return centers / mpp, replace(geometry, size=size, step=step, mpp=mpp, unit="pixels")


def infer_step(coords: CoordinateArray) -> float | None:
    """Return the distance between adjacent instances, or None for a single instance.

    It is the smallest frequent nearest-neighbor distance. The minimum difference between columns
    would be wrong, because CLAM starts a new grid for each tissue contour.
    """
    from scipy.spatial import KDTree

    sample = coords[:: -(-len(coords) // _MAX_SAMPLE_SIZE)]
    tree = KDTree(coords, balanced_tree=False, compact_nodes=False)
    neighbor_distances = tree.query(sample, k=9, p=np.inf)[0]
    distances = np.where(neighbor_distances > 0, neighbor_distances, np.inf).min(axis=1)
    distances = np.sort(distances[np.isfinite(distances)])
    if not len(distances):
        return None
    # Each distance starts a bin that contains the distances up to 1% larger.
    bin_ends = np.searchsorted(distances, distances * 1.01, side="right")
    bin_counts = bin_ends - np.arange(len(distances))
    bin_start = int(np.argmax(bin_counts >= bin_counts.max() / 4))
    return float(np.median(distances[bin_start : bin_ends[bin_start]]))


def _infer_clam_tiling(
    attributes: Mapping[str, Any], coords: CoordinateArray
) -> tuple[float | None, float | None]:
    """Return (tile size, step). CLAM records the size at `patch_level`, but not the overlap."""
    step = infer_step(coords)
    downsample = attributes.get("downsample", 1 if attributes.get("patch_level") == 0 else 0)
    tile_size = float(attributes.get("patch_size", 0)) * float(np.ravel(downsample)[0])
    if 0 < tile_size < np.inf and step != 1:
        return tile_size, min(step or tile_size, tile_size)
    return step, step


def _get_recorded_tiling(
    attributes: Mapping[str, Any], *, is_microns: bool
) -> tuple[float, float] | None:
    """Return (tile size, step) in the unit of the coordinates, or None if they are not recorded."""
    size_keys = ("tile_size_um", "tile_size") if is_microns else ("patch_size_level0",)
    tile_size = next((float(attributes[key]) for key in size_keys if key in attributes), 0.0)
    # TRIDENT records the overlap in pixels at the patches' magnification.
    patch_size = float(attributes.get("patch_size", 0))
    overlap_fraction = float(attributes.get("overlap", 0)) / patch_size if patch_size else 0.0
    if 0 < tile_size < np.inf and 0 <= overlap_fraction < 1:
        return tile_size, tile_size * (1 - overlap_fraction)
    return None
