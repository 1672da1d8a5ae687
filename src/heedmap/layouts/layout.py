"""The `Layout` interface. Its defaults suit instances that are entire frames or feature rows."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from heedmap.data.geometry import Geometry
from heedmap.utils import limits
from heedmap.utils.array_types import ImageArray

if TYPE_CHECKING:
    from torch import Tensor

LayerOutputs = Sequence[tuple["Tensor", "Tensor"]]
"""Per layer: patch tokens (frames, patches, dim) and the pooled vector (frames, dim)."""

SubsamplingMethod = Literal["merge", "pick"]
"""How a training step reduces each block of neighbors: to their mean, or to one of them."""

_STEPS_PER_SIDE = 20


class Layout:
    """How one kind of case is split into instances, connected into a graph, and rendered.

    To add a layout, subclass this class and register an instance in `LAYOUTS`.

    Attributes:
        display_name: The noun for a case of this kind in messages.
        default_layer_fractions: The default encoder layers, as fractions of the encoder's depth.
        max_preview_side: The maximum side of a frame in the report, in pixels. If None, the report
            displays no frames.
        is_planar: Whether instances have x and y, and are rendered as a heatmap instead of a curve.
        top_instance_label: The report's label for an individually displayed instance, or None if
            instances are not displayed individually.
        annotation_option_names: The options that can supply annotations for this kind of case.
        can_finetune: Whether all frames of a case fit through the encoder in one training step.
        is_gridded: Whether instances are the encoder's patches, which lie on a grid.
        unblurred_fraction: The default weight of the unblurred scores in the heatmap, in [0, 1].
        pooled_row_count: The number of trailing rows from `extract_instances` that describe the
            entire frame.
        sources_per_task: The maximum number of sources in one worker task.
    """

    display_name = "feature bag"
    default_layer_fractions: tuple[float, ...] = (1.0,)
    max_preview_side: int | None = None
    is_planar = False
    top_instance_label: str | None = None
    annotation_option_names: tuple[str, ...] = ()
    can_finetune = False
    is_gridded = False
    unblurred_fraction = 1.0
    pooled_row_count = 0
    sources_per_task = 1

    def get_default_grid_size(self, native_grid_size: int) -> int:
        """Return the default number of patches along a side of the encoder's input.

        Args:
            native_grid_size: The number of patches per side with which the encoder was trained.
        """
        return native_grid_size

    def split_into_slabs(self, frame_count: int) -> list[range]:
        """Group a source's frames into slabs. The encoder receives the mean image of each slab.

        Args:
            frame_count: The number of frames in the source.

        Returns:
            Consecutive ranges of frame indices that cover all frames.
        """
        return [range(index, index + 1) for index in range(frame_count)]

    def compute_foreground_mask(
        self, image: ImageArray, grid_size: int
    ) -> NDArray[np.bool_] | None:
        """Select the patches of a frame that become instances.

        Args:
            image: The frame, resized to the encoder's square input.
            grid_size: The number of patches per side.

        Returns:
            A (grid_size**2,) mask in row-major order, or None to select all patches.
        """
        return None

    def extract_instances(self, layer_outputs: LayerOutputs) -> "Tensor":
        """Convert the encoder's outputs to the features that are cached.

        Args:
            layer_outputs: The patch tokens and the pooled vector of each selected layer.

        Returns:
            (frames, instances + `pooled_row_count`, feature_dim), with the layers concatenated
            along the last axis.
        """
        import torch

        return torch.cat([pooled for _, pooled in layer_outputs], dim=1)[:, None]

    def build_head_features(self, instances: "Tensor") -> "Tensor":
        """Convert cached features to the head's input.

        Args:
            instances: The result of `extract_instances`.

        Returns:
            (frames, instances, the head's feature_dim), without the pooled rows.
        """
        return instances

    def count_instances_per_frame(self, grid_size: int) -> int:
        """Return the number of instances per frame, before foreground masking.

        Args:
            grid_size: The number of patches per side.
        """
        return 1

    def locate_instances(
        self, geometry: Geometry, frame_coords: NDArray, grid_size: int
    ) -> tuple[NDArray, Geometry]:
        """Compute the coordinates of a source's instances from those of its frames.

        Args:
            geometry: The geometry of the frames.
            frame_coords: (frames, k): the coordinates of the encoded frames.
            grid_size: The number of patches per side.

        Returns:
            The (instances, axes) coordinates, frame by frame, and the geometry of the instances.
        """
        return frame_coords, geometry

    def find_neighbor_pairs(self, geometry: Geometry, coords: NDArray) -> NDArray[np.intp]:
        """Find the edges of a source's neighbor graph.

        Args:
            geometry: The geometry of the instances.
            coords: (instances, axes) coordinates.

        Returns:
            (pairs, 2) row indices into `coords`, with each undirected pair once.
        """
        if not geometry.step:
            return np.empty((0, 2), np.intp)
        grid_coords = np.round(coords / geometry.step, 3)
        should_cache = len(coords) <= limits.MAX_TOKENS
        find_pairs = _find_grid_pairs if should_cache else _find_grid_pairs.__wrapped__
        return find_pairs(grid_coords.tobytes(), grid_coords.shape[1])

    def get_subsampling_method(self, geometry: Geometry) -> SubsamplingMethod | None:
        """Return how a training step may subsample a source's instances, or None if it may not.

        Args:
            geometry: The geometry of the instances.
        """
        return None

    def get_block_shape(self, geometry: Geometry) -> list[int]:
        """Return the instance count along each axis of a block from which "pick" selects one.

        Args:
            geometry: The geometry of the instances.
        """
        return [1] * len(geometry.step)

    def normalize_coords(self, geometry: Geometry, coords: NDArray) -> NDArray:
        """Rescale coordinates so that distances are comparable between layouts.

        Args:
            geometry: The geometry of the instances.
            coords: (instances, axes) coordinates.

        Returns:
            (instances, axes) coordinates in which an image's side is about 1. Instances less than
            0.2 apart count as near each other.
        """
        return coords / geometry.step / _STEPS_PER_SIDE if geometry.step else coords

    def get_instance_position(
        self, geometry: Geometry, coords: NDArray
    ) -> tuple[float, float, float]:
        """Convert one instance's coordinates to the position of a `Peak`.

        Args:
            geometry: The geometry of the instances.
            coords: (axes,) coordinates of the instance.

        Returns:
            x, y and the slice index, with NaN for an axis that the layout lacks.
        """
        position = coords.tolist()[: len(geometry.step)]
        x, y = position[:2] if len(position) > 1 else (np.nan, np.nan)
        return x, y, position[-1] if len(position) % 2 else np.nan


@lru_cache(maxsize=64)
def _find_grid_pairs(grid_coords: bytes, axis_count: int) -> NDArray[np.intp]:
    """Cached, because all images share one patch grid, and many volumes share a slice count."""
    from heedmap.nn.graphs import neighbour_pairs

    return neighbour_pairs(np.frombuffer(grid_coords).reshape(-1, axis_count))
