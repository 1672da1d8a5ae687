"""Detection of near-duplicates: the same image under another id, even re-encoded or resized."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from heedmap.model.neighbors import NearestNeighbors, connect_within_radius, iterate_distances
from heedmap.utils.connected_components import find_connected_components

FINGERPRINTS_FILENAME = "sketches.npy"
"""Stored in the validation directory, since fingerprints are patient data."""

_FINGERPRINT_DIM = 64
_NEIGHBOR_COUNT = 4
# Among chest radiographs, a copy re-encoded as a JPEG of quality 75 is at about 0.35 of the
# distance to the fourth nearest image, and no distinct image is below 0.55. Copies of precomputed
# features differ only by rounding.
_IMAGE_DISTANCE_RATIO = 0.45
_FEATURE_DISTANCE_RATIO = 0.02
_ROUNDING_TOLERANCE = 1e-4
_MAX_SPACING_SAMPLE_SIZE = 256
_MAX_GAP_RATIO = 0.7
_REFERENCE_PERCENTILE = 20


def compute_fingerprints(summaries: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return (sources, 64): a fixed random projection of each source's summary."""
    flat_summaries = summaries.reshape(len(summaries), -1)
    return np.einsum("sw,kw->sk", flat_summaries, _get_projection_matrix(flat_summaries.shape[1]))


@cache
def _get_projection_matrix(summary_dim: int) -> NDArray[np.float32]:
    # Stored fingerprints must stay comparable, and only the legacy generator has a stable stream.
    generator = np.random.RandomState(0)
    return generator.standard_normal((_FINGERPRINT_DIM, summary_dim)).astype(np.float32)


class DuplicateFinder:
    """Searches a set of fingerprints for near-duplicates.

    Two fingerprints are duplicates if their distance is far below the spacing of distinct images,
    either locally or across the cohort. Many copies of one image shrink its local spacing, but not
    that of the cohort.

    Attributes:
        unique_fingerprints: The fingerprints without exact repeats.
        inverse_indices: For each input fingerprint, its row in `unique_fingerprints`.
    """

    def __init__(self, fingerprints: NDArray[np.float32], *, is_image_input: bool) -> None:
        self._max_distance_ratio = (
            _IMAGE_DISTANCE_RATIO if is_image_input else _FEATURE_DISTANCE_RATIO
        )
        self.unique_fingerprints, self.inverse_indices = np.unique(
            fingerprints, axis=0, return_inverse=True
        )
        if len(self.unique_fingerprints) >= _NEIGHBOR_COUNT:
            self._spacing = self._estimate_typical_spacing()
        else:  # Too few to estimate the spacing, so duplicates may differ only by rounding.
            self._spacing = _ROUNDING_TOLERANCE * float(np.abs(fingerprints).max())

    def find_matches(self, queries: NDArray[np.float32]) -> NDArray[np.intp]:
        """Return (pairs, 2): a row of `queries`, and its duplicate in `unique_fingerprints`."""
        neighbors = NearestNeighbors(len(queries), _NEIGHBOR_COUNT)
        for block in iterate_distances(queries, self.unique_fingerprints):
            neighbors.merge_block(block)
        return self._select_duplicates(neighbors)

    def link_duplicates(self) -> NDArray[np.intp]:
        """Return (pairs, 2) rows of `unique_fingerprints` that connect each group of duplicates."""
        fingerprint_count = len(self.unique_fingerprints)
        neighbors = NearestNeighbors(fingerprint_count, _NEIGHBOR_COUNT)
        pairs = []
        pair_count = 0
        for block in iterate_distances(self.unique_fingerprints, self.unique_fingerprints):
            neighbors.merge_block(block)
            # Only within this radius can a fingerprint have more duplicates than tracked neighbors.
            pairs.append(connect_within_radius(block, self._max_distance_ratio * self._spacing))
            pair_count += len(pairs[-1])
            if pair_count > 4 * fingerprint_count:
                groups = find_connected_components(np.concatenate(pairs), fingerprint_count)
                first_rows = np.unique(groups, return_index=True)[1]
                pairs = [np.column_stack([np.arange(fingerprint_count), first_rows[groups]])]
                pair_count = fingerprint_count
        return np.concatenate([*pairs, self._select_duplicates(neighbors)])

    def _select_duplicates(self, neighbors: NearestNeighbors) -> NDArray[np.intp]:
        local_spacing = np.nan_to_num(neighbors.distances[:, -1:], posinf=0)
        radius = self._max_distance_ratio * np.maximum(local_spacing, self._spacing)
        rows, columns = np.nonzero(neighbors.distances <= radius)
        return np.column_stack([rows, neighbors.point_rows[rows, columns]])

    def _estimate_typical_spacing(self) -> float:
        """Return the median distance from an image to its third nearest non-duplicate.

        An image's duplicates end at the last gap in its sorted distances, among the distances that
        are small relative to the cohort.
        """
        spacings = []
        stride = -(-len(self.unique_fingerprints) // _MAX_SPACING_SAMPLE_SIZE)
        sample = self.unique_fingerprints[::stride]
        for block in iterate_distances(sample, self.unique_fingerprints):
            sorted_distances = np.sqrt(np.sort(block.squared_distances.clip(0), axis=1))
            max_copy_distance = self._max_distance_ratio * np.percentile(
                sorted_distances[:, 1:], _REFERENCE_PERCENTILE
            )
            is_gap = (sorted_distances[:, :-1] <= max_copy_distance) & (
                sorted_distances[:, :-1] <= _MAX_GAP_RATIO * sorted_distances[:, 1:]
            )
            last_copy_ranks = (is_gap * np.arange(is_gap.shape[1])).max(axis=1)
            third_neighbor_ranks = np.minimum(
                last_copy_ranks + _NEIGHBOR_COUNT - 1, sorted_distances.shape[1] - 1
            )
            spacings.append(
                sorted_distances[np.arange(len(sorted_distances)), third_neighbor_ranks]
            )
        return float(np.median(np.concatenate(spacings)))
