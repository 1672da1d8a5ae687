"""Export of a bag as an HDF5 feature file that CLAM, torchmil and heedmap can read."""

import json
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from heedmap.data.bag import Bag
from heedmap.layouts import VoxelLayout
from heedmap.storage.hdf5 import create_hdf5
from heedmap.storage.schemas.geometry import serialize_geometry

_ROWS_PER_CHUNK = 4096


def write_features(bag: Bag, path: Path, *, encoder_signature: str) -> None:
    """Write `features` (instances, feature_dim) and `coords`, which for slides are level-0 corners.

    Features are cast to float32, because other tools pass them to float32 layers without a cast.
    The other datasets and attributes let `read_features` restore the bag.

    Args:
        encoder_signature: Identifies the encoder, and is stored as the attribute "extractor".
    """
    with create_hdf5(path) as file:
        if bag.slab_features is not None:
            file["patches/features"] = bag.features
            _write_positions(file.require_group("patches"), bag)
            bag = _build_slice_bag(bag)
        features = file.create_dataset("features", bag.features.shape, np.float32)
        for start in range(0, len(features), _ROWS_PER_CHUNK):
            rows = slice(start, start + _ROWS_PER_CHUNK)
            features[rows] = bag.features[rows].astype(np.float32)
        if all(geometry.kind == "slide" for geometry in bag.geometries):
            _write_tile_corners(file, bag)
        else:
            file["coords"] = bag.coords
        _write_positions(file, bag)
        file.attrs["extractor"] = np.bytes_(encoder_signature.encode())
        if bag.precision:
            file.attrs["precision"] = np.bytes_(bag.precision.encode())
        file.attrs["heedmap_float16"] = bag.features.dtype == np.float16


def _build_slice_bag(bag: Bag) -> Bag:
    """Return a bag with one instance per slice. The slices of a slab repeat its features."""
    assert bag.slab_features is not None
    layout = VoxelLayout()
    slab_indices_per_source = [layout.map_slices_to_slabs(geometry) for geometry in bag.geometries]
    slab_counts = [slab_indices[-1] + 1 for slab_indices in slab_indices_per_source]
    features_per_source = np.split(bag.slab_features, np.cumsum(slab_counts)[:-1])
    sources = zip(features_per_source, slab_indices_per_source, bag.geometries, strict=True)
    source_bags = [
        Bag.from_source(
            slab_features[slab_indices],
            np.arange(len(slab_indices), dtype=float)[:, None],
            layout.to_slice_geometry(geometry),
        )
        for slab_features, slab_indices, geometry in sources
    ]
    return replace(Bag.from_bags(source_bags), precision=bag.precision)


def _write_positions(group: h5py.Group, bag: Bag) -> None:
    group["centres"] = bag.coords
    group["part"] = bag.source_index
    geometries = [serialize_geometry(geometry) for geometry in bag.geometries]
    # Use a fixed-length string: HDF5 can hang when it reads a corrupt variable-length string.
    group["heedmap_geometry"] = np.bytes_(json.dumps(geometries))


def _write_tile_corners(file: h5py.File, bag: Bag) -> None:
    steps = np.array([geometry.step for geometry in bag.geometries])
    file["coords"] = np.round(bag.coords - steps[bag.source_index] / 2).astype(np.int64)
    if np.ptp(steps) == 0 and all(geometry.unit == "pixels" for geometry in bag.geometries):
        tile_size = round(steps[0, 0])
        file["coords"].attrs.update(
            patch_size=tile_size, patch_level=0, patch_size_level0=tile_size
        )
