"""Layouts convert each kind of case to instances with coordinates, and map values back onto it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from heedmap.data.bag import Bag
from heedmap.data.case import LayoutName
from heedmap.layouts.layout import Layout
from heedmap.layouts.patches import PatchLayout, compute_cell_indices
from heedmap.layouts.slices import SliceLayout
from heedmap.layouts.tiles import TileLayout
from heedmap.layouts.voxels import VoxelLayout

LAYOUTS: dict[LayoutName, Layout] = {
    "image": PatchLayout(),
    "volume": SliceLayout(),
    "voxels": VoxelLayout(),
    "slide": TileLayout(),
    "features": Layout(),
}


def find_bag_neighbor_pairs(bag: Bag) -> NDArray[np.intp]:
    """Return the (pairs, 2) row indices of neighboring instances. No pair spans two sources."""
    pairs = []
    for source_index, geometry in enumerate(bag.geometries):
        rows = np.flatnonzero(bag.source_index == source_index)
        if len(rows):
            source_pairs = LAYOUTS[geometry.kind].find_neighbor_pairs(geometry, bag.coords[rows])
            pairs.append(rows[source_pairs])
    return np.concatenate(pairs)


def group_bag_into_blocks(
    bag: Bag, axis: int, shift: int
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Group instances into blocks of two along one axis.

    Args:
        bag: A bag whose instances lie on a grid.
        axis: The column of `bag.coords` along which instances are paired.
        shift: The offset of the block boundaries, in grid cells.

    Returns:
        The (instances,) block indices, and the (pairs, 2) indices of neighboring blocks.
    """
    steps = np.array([geometry.step for geometry in bag.geometries])
    cells = bag.coords // steps[bag.source_index]
    cells[:, axis] = (cells[:, axis] + shift) // 2
    blocks, block_indices = np.unique(
        np.column_stack([bag.source_index, cells]), axis=0, return_inverse=True
    )
    source_index = blocks[:, 0].astype(np.int32)
    block_bag = replace(bag, coords=blocks[:, 1:] * steps[source_index], source_index=source_index)
    return block_indices.ravel(), find_bag_neighbor_pairs(block_bag)


def iter_bag_subsamples(bag: Bag) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Yield one strided subsample for each offset within a block of `Layout.get_block_shape`.

    Yields:
        The selected rows of `bag`, and their (pairs, 2) neighbors as indices into that selection.
    """
    block_shapes = np.array(
        [LAYOUTS[geometry.kind].get_block_shape(geometry) for geometry in bag.geometries]
    )
    cells = np.concatenate(
        [
            compute_cell_indices(geometry, bag.coords[bag.source_index == source_index])
            for source_index, geometry in enumerate(bag.geometries)
        ]
    )
    coarse_geometries = tuple(
        replace(geometry, step=(geometry.step * block_shape).tolist(), shift_count=1)
        for geometry, block_shape in zip(bag.geometries, block_shapes, strict=True)
    )
    for offset in np.ndindex(*block_shapes.max(0)):
        rows = np.flatnonzero(((cells - offset) % block_shapes[bag.source_index] == 0).all(1))
        if len(rows):
            subsample = replace(
                bag,
                coords=bag.coords[rows],
                source_index=bag.source_index[rows],
                geometries=coarse_geometries,
            )
            yield rows, find_bag_neighbor_pairs(subsample)
