"""A volume as a bag of all its slices' patches, with coordinates x, y in pixels and slice index."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from heedmap.data.geometry import Geometry
from heedmap.layouts.layout import LayerOutputs, SubsamplingMethod
from heedmap.layouts.patches import PatchLayout, compute_cell_indices
from heedmap.layouts.slices import SliceLayout
from heedmap.utils.array_types import ImageArray

if TYPE_CHECKING:
    from torch import Tensor

_MAX_SLAB_COUNT = 128
_MAX_SLABS_PER_STEP = 48
_MAX_UNIFORM_RANGE = 8
"""A patch is uniform if the range of its 8-bit pixel values is at most this."""

_MAX_SMOOTHING_FRACTION = 1 / 10
"""The limit of the smoothing radius between slices, as a fraction of the slice count.

It prevents a heatmap from being blurred over all slices if their spacing is unknown or wrong.
"""


class VoxelLayout(PatchLayout):
    """A 3-D patch grid without the background. Each patch also has its slice's pooled vector."""

    display_name = SliceLayout.display_name
    default_layer_fractions = SliceLayout.default_layer_fractions
    max_preview_side = SliceLayout.max_preview_side
    annotation_option_names = SliceLayout.annotation_option_names
    sources_per_task = SliceLayout.sources_per_task
    blur_temperature = 30.0
    unblurred_fraction = 0.3
    pooled_row_count = 3

    def get_default_grid_size(self, native_grid_size: int) -> int:
        return native_grid_size

    def split_into_slabs(self, frame_count: int) -> list[range]:
        slab_depth = _compute_slab_depth(frame_count)
        return [
            range(start, min(start + slab_depth, frame_count))
            for start in range(0, frame_count, slab_depth)
        ]

    def compute_foreground_mask(self, image: ImageArray, grid_size: int) -> NDArray[np.bool_]:
        """Exclude uniform patches, unless non-uniform patches enclose them."""
        patch_size = len(image) // grid_size
        cropped_image = image[: patch_size * grid_size, : patch_size * grid_size]
        patches = cropped_image.reshape(grid_size, patch_size, grid_size, patch_size, -1)
        value_ranges = (patches.max(1).max(2) - patches.min(1).min(2)).max(2)
        # The labels are 0 for uniform, 1 for non-uniform, and 2 for uniform and border-connected.
        labels = np.pad(value_ranges > _MAX_UNIFORM_RANGE, 1).astype(np.uint8)
        cv2.floodFill(labels, None, (0, 0), (2,))
        return labels[1:-1, 1:-1].ravel() != 2

    def extract_instances(self, layer_outputs: LayerOutputs) -> "Tensor":
        """Return the patch rows, the pooled vector, and `SliceLayout`'s features as two rows."""
        import torch

        pooled_row = torch.cat([pooled for _, pooled in layer_outputs], dim=1)[:, None]
        slice_rows = SliceLayout().extract_instances(layer_outputs).reshape(len(pooled_row), 2, -1)
        return torch.cat([super().extract_instances(layer_outputs), pooled_row, slice_rows], dim=1)

    def build_head_features(self, instances: "Tensor") -> "Tensor":
        import torch

        patches = instances[:, : -self.pooled_row_count]
        pooled_rows = instances[:, -self.pooled_row_count :]
        return torch.cat([patches, pooled_rows[:, :1].expand_as(patches)], dim=2)

    def locate_instances(
        self, geometry: Geometry, frame_coords: NDArray, grid_size: int
    ) -> tuple[NDArray, Geometry]:
        patch_coords, geometry = super().locate_instances(geometry, frame_coords, grid_size)
        in_plane_coords = np.tile(patch_coords, (len(frame_coords), 1))
        coords = np.hstack([in_plane_coords, frame_coords.repeat(len(patch_coords), 0)])
        slab_depth = _compute_slab_depth(len(geometry.slice_names))
        return coords, replace(geometry, step=[*geometry.step, float(slab_depth)])

    def find_neighbor_pairs(self, geometry: Geometry, coords: NDArray) -> NDArray[np.intp]:
        """Connect 4 in-plane neighbors, and 1 slab in each direction, or 2 if slabs are thin."""
        cells = compute_cell_indices(geometry, coords)
        row_by_cell = np.full(cells.max(0) + 3, -1)
        row_by_cell[*cells.T] = np.arange(len(cells))
        offsets = [(1, 0, 0), (0, 1, 0), (0, 0, 1)]
        if self.compute_smoothing_radius(geometry)[2] > 1.5:
            offsets.append((0, 0, 2))
        rows = np.tile(np.arange(len(cells)), len(offsets))
        neighbor_rows = np.concatenate([row_by_cell[*(cells + offset).T] for offset in offsets])
        return np.column_stack([rows, neighbor_rows])[neighbor_rows >= 0]

    def get_subsampling_method(self, geometry: Geometry) -> SubsamplingMethod | None:
        return "pick"

    def get_block_shape(self, geometry: Geometry) -> list[int]:
        slab_count = len(self.split_into_slabs(len(geometry.slice_names)))
        return [2, 2, math.ceil(slab_count / _MAX_SLABS_PER_STEP)]

    def compute_smoothing_radius(self, geometry: Geometry) -> NDArray:
        """Return one patch in-plane, and the same distance in millimeters between slabs."""
        assert geometry.grid
        slice_spacing, row_spacing, column_spacing = geometry.grid.spacing
        patch_side_mm = np.sqrt(geometry.step[0] * column_spacing * geometry.step[1] * row_spacing)
        max_radius = _MAX_SMOOTHING_FRACTION * len(geometry.slice_names)
        radius_in_slices = min(patch_side_mm / slice_spacing, max_radius)
        return np.array([1, 1, radius_in_slices / geometry.step[2]])

    def to_slice_geometry(self, geometry: Geometry) -> Geometry:
        """Return the geometry of the same volume as a bag of slices."""
        return replace(geometry, kind="volume", step=[1.0])

    def to_dense_grid(
        self, geometry: Geometry, coords: NDArray, values: NDArray, fill_value: NDArray
    ) -> NDArray:
        """Scatter (instances, channels) `values` into a (slabs, rows, columns, channels) array.

        Cells without an instance get `fill_value`, which broadcasts over the channels.
        """
        grid_size = round(geometry.size[0] / geometry.step[0])
        slab_count = len(self.split_into_slabs(len(geometry.slice_names)))
        shape = (slab_count, grid_size, grid_size, values.shape[1])
        grid = np.full(shape, fill_value, values.dtype)
        grid[*compute_cell_indices(geometry, coords).T[::-1]] = values
        return grid

    def interpolate_slabs(self, geometry: Geometry, slab_values: NDArray) -> NDArray:
        """Interpolate (slabs, ...) to (slices, ...), linearly between the slabs' middle slices."""
        slice_count = len(geometry.slice_names)
        middle_slices = [get_middle_slice(slab) for slab in self.split_into_slabs(slice_count)]
        positions = np.interp(np.arange(slice_count), middle_slices, np.arange(len(slab_values)))
        lower_values = slab_values[np.floor(positions).astype(int)]
        upper_values = slab_values[np.ceil(positions).astype(int)]
        weights = (positions % 1).astype(slab_values.dtype)
        return (lower_values.T + (upper_values - lower_values).T * weights).T

    def map_slices_to_slabs(self, geometry: Geometry) -> NDArray[np.intp]:
        """Return the (slices,) index of the slab that contains each slice."""
        return np.arange(len(geometry.slice_names)) // round(geometry.step[2])


def get_middle_slice(slab: range) -> int:
    return slab[(len(slab) - 1) // 2]


def _compute_slab_depth(slice_count: int) -> int:
    return math.ceil(slice_count / _MAX_SLAB_COUNT)
