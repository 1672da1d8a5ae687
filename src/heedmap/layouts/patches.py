"""An image as a bag of the encoder's patches, with coordinates x, y in source pixels."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from heedmap.data.geometry import Geometry
from heedmap.layouts.layout import LayerOutputs, Layout, SubsamplingMethod
from heedmap.utils.imaging import apply_gaussian_blur

if TYPE_CHECKING:
    from torch import Tensor

# The patch grid limits a heatmap's resolution, and encoders tolerate slightly upscaled input.
_TARGET_GRID_SIZE = 20
_MAX_UPSCALE_FACTOR = 1.25


class PatchLayout(Layout):
    """A layout whose instances lie on a grid, over which their heatmap is blurred.

    Attributes:
        blur_temperature: Heatmaps are blurred as exp(score / blur_temperature). A low value
            preserves the peak of one high-scoring patch against a broad region of moderate scores.
            A high value preserves a finding's extent.
    """

    blur_temperature = 3.0
    unblurred_fraction = 0.15
    display_name = "image"
    # A general-purpose encoder's late-layer tokens describe the entire image, not their patch.
    default_layer_fractions: tuple[float, ...] = (5 / 12, 6 / 12, 7 / 12)
    max_preview_side = 640
    is_planar = True
    annotation_option_names = ("boxes", "masks")
    can_finetune = True
    is_gridded = True
    sources_per_task = 128

    def get_default_grid_size(self, native_grid_size: int) -> int:
        max_grid_size = round(native_grid_size * _MAX_UPSCALE_FACTOR)
        return max(native_grid_size, min(_TARGET_GRID_SIZE, max_grid_size))

    def extract_instances(self, layer_outputs: LayerOutputs) -> "Tensor":
        import torch

        return torch.cat([patches for patches, _ in layer_outputs], dim=2)

    def count_instances_per_frame(self, grid_size: int) -> int:
        return grid_size**2

    def locate_instances(
        self, geometry: Geometry, frame_coords: NDArray, grid_size: int
    ) -> tuple[NDArray, Geometry]:
        cell_centers = np.indices((grid_size, grid_size)).reshape(2, -1).T[:, ::-1] + 0.5
        step = [side / grid_size for side in geometry.size]
        return cell_centers * geometry.size / grid_size, replace(geometry, step=step)

    def find_neighbor_pairs(self, geometry: Geometry, coords: NDArray) -> NDArray[np.intp]:
        """Connect patches only within the same shifted view."""
        if geometry.shift_count == 1:
            return super().find_neighbor_pairs(geometry, coords)
        cells = compute_cell_indices(geometry, coords)
        patch_indices, view_indices = np.divmod(cells, geometry.shift_count)
        return super().find_neighbor_pairs(
            replace(geometry, step=[1.0] * 4), np.hstack([patch_indices, 2 * view_indices])
        )

    def get_subsampling_method(self, geometry: Geometry) -> SubsamplingMethod | None:
        return "merge" if geometry.shift_count == 1 else "pick"

    def get_block_shape(self, geometry: Geometry) -> list[int]:
        return [geometry.shift_count] * 2

    def compute_smoothing_radius(self, geometry: Geometry) -> NDArray:
        """Return the (axes,) sigmas of the heatmap blur, in units of `geometry.step`."""
        return np.full(2, float(geometry.shift_count))

    def smooth_values(
        self, geometry: Geometry, coords: NDArray, values: NDArray, unblurred_fraction: NDArray
    ) -> NDArray:
        """Blend `values` with their Gaussian blur, whose sigma is one patch.

        The blur is a normalized convolution, so grid cells without an instance have zero weight.

        Args:
            geometry: The geometry of the instances.
            coords: (instances, axes) coordinates.
            values: (instances, channels) values.
            unblurred_fraction: (channels,): the weight of the unblurred values, in [0, 1].

        Returns:
            (instances, channels) smoothed values.
        """
        cells = compute_cell_indices(geometry, coords)
        grid = np.zeros((*cells.max(0) + 1, values.shape[1] + 1), np.float32)
        grid[*cells.T] = np.column_stack([values, np.ones(len(values))])

        def blur_values(sigmas: NDArray) -> NDArray:
            sums = apply_gaussian_blur(grid, sigmas.tolist())[*cells.T]
            return sums[:, :-1] / sums[:, -1:]

        # Even the unblurred component is averaged over the interleaved shifted views.
        view_sigmas = np.full(cells.shape[1], 0.7 * (geometry.shift_count - 1))
        unblurred = blur_values(view_sigmas) if view_sigmas.any() else values
        blurred = blur_values(self.compute_smoothing_radius(geometry))
        return unblurred_fraction * unblurred + (1 - unblurred_fraction) * blurred

    def normalize_coords(self, geometry: Geometry, coords: NDArray) -> NDArray:
        patches_per_side = geometry.size[0] / geometry.step[0] / geometry.shift_count
        radius = self.compute_smoothing_radius(geometry).clip(0.5)
        return coords / geometry.step / radius / patches_per_side


def compute_cell_indices(geometry: Geometry, coords: NDArray) -> NDArray[np.intp]:
    """Return (instances, axes) grid indices: the column, the row and, in a volume, the slab."""
    return (coords // geometry.step).astype(np.intp)
