"""Fixed-size summaries of a bag's features."""

import numpy as np
import torch
from numpy.typing import NDArray

from heedmap.data.bag import Bag

_TREND_AXIS_COUNT = 2
SUMMARY_ROW_COUNT = 1 + _TREND_AXIS_COUNT
_CHUNK_SIZE = 8192


def summarize_bag(bag: Bag) -> NDArray[np.float32]:
    """Return (sources, 3, feature_dim): the mean feature and its linear trend along two axes.

    The trends distinguish an image from its upside-down copy, whose mean is nearly the same.
    """
    weights = np.zeros((len(bag.geometries), SUMMARY_ROW_COUNT, len(bag.source_index)), np.float32)
    for source_index, geometry in enumerate(bag.geometries):
        rows = np.flatnonzero(bag.source_index == source_index)
        weights[source_index, 0, rows] = 1 / len(rows)
        for axis, coordinates in enumerate(
            bag.coords[rows].T[: min(_TREND_AXIS_COUNT, len(geometry.step))]
        ):
            centered = coordinates - coordinates.mean()
            weights[source_index, 1 + axis, rows] = centered / (len(rows) * (centered.std() or 1))
    return compute_weighted_sums(weights, bag.features)


def compute_weighted_sums(
    weights: NDArray, features: NDArray, *, deviation_center: NDArray | None = None
) -> NDArray[np.float32]:
    """Return weights @ features in chunks, so that a large bag is not copied.

    Args:
        weights: (..., instances).
        features: (instances, feature_dim).
        deviation_center: (feature_dim,). If given, the squared deviations from it are summed.
    """
    chunks = zip(
        torch.from_numpy(weights).split(_CHUNK_SIZE, -1),
        torch.from_numpy(features).split(_CHUNK_SIZE),
        strict=True,
    )
    center = None if deviation_center is None else torch.from_numpy(deviation_center)
    chunk_sums = [
        chunk_weights @ (chunk.float() if center is None else (chunk - center) ** 2)
        for chunk_weights, chunk in chunks
    ]
    return torch.stack(chunk_sums).sum(0).numpy()
