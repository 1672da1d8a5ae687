"""A volume as a bag of slices, whose coordinates are 0-based indices in anatomical order."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from heedmap.data.prediction import Evidence
from heedmap.layouts.layout import LayerOutputs, Layout
from heedmap.utils.imaging import create_temporary_memmap, upsample_heatmap

if TYPE_CHECKING:
    from torch import Tensor


class SliceLayout(Layout):
    display_name = "volume"
    default_layer_fractions = (1 / 2, 2 / 3)
    max_preview_side = 384
    top_instance_label = "Slice"
    annotation_option_names = ("slices", "masks")
    can_finetune = True

    def extract_instances(self, layer_outputs: LayerOutputs) -> "Tensor":
        """Concatenate each layer's pooled vector and its maximum over patches.

        The maximum retains a lesion that covers only a small fraction of the slice.
        """
        import torch

        vectors = []
        for patches, pooled in layer_outputs:
            vectors += [pooled, patches.amax(1)]
        return torch.cat(vectors, dim=1)[:, None]

    def get_slice_heatmaps(self, evidence: Evidence, finding_index: int) -> Sequence[NDArray]:
        """Return each slice's (rows, columns) heatmap, whose maximum is the slice's score.

        A model of entire slices has no `evidence.map`. Its heatmaps are (1, 1), except for the top
        instances that have an attribution heatmap.
        """
        if evidence.map is not None:
            return list(evidence.map[..., finding_index])
        scores = evidence.score[:, finding_index].astype(np.float32)
        heatmaps = list(scores[:, None, None])
        for top_instance in evidence.closeups:
            attribution = top_instance.map
            is_selected = top_instance.finding == finding_index
            if is_selected and attribution is not None and attribution.any():
                min_score = min(scores.min(), 0)
                heatmap = min_score + (scores[top_instance.instance] - min_score) * attribution
                heatmaps[top_instance.instance] = heatmap.astype(np.float32)
        return heatmaps

    def render_heatmap_volume(
        self, evidence: Evidence, finding_index: int, source_index: int
    ) -> NDArray:
        """Return one source's heatmap at voxel resolution, in its stored (i, j, k) orientation."""
        grid = evidence.geometry[source_index].grid
        heatmaps = self.get_slice_heatmaps(evidence, finding_index)
        assert grid
        voxels = create_temporary_memmap(grid.shape[::-1], np.float32).T
        slices = grid.to_display_orientation(voxels)
        for row in np.flatnonzero(evidence.part == source_index).tolist():
            slice_index = round(evidence.coords[row, 0])
            slices[slice_index] = upsample_heatmap(heatmaps[row], slices.shape[1:])
        return voxels
