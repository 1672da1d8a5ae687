"""Nearest neighbors and connected components of points, in near-linear time and linear memory.

If there are at most `_MAX_EXACT_COUNT` queries or points, all distances are computed. Otherwise
only those within the leaves of several random projection trees are, which finds nearly all close
pairs.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from heedmap.utils.connected_components import find_connected_components

_MAX_EXACT_COUNT = 4096
_MAX_BLOCK_SIZE = 2**21
_MAX_LEAF_SIZE = 512
_TREES_PER_LEVEL = 2


class DistanceBlock(NamedTuple):
    """Squared Euclidean distances between some queries and points, valid until the next block.

    Attributes:
        squared_distances: (queries, points). They are float64, since cancellation error in a
            float32 matrix product would exceed the distance between duplicates.
    """

    query_rows: NDArray[np.intp]
    point_rows: NDArray[np.intp]
    squared_distances: NDArray[np.float64]


class NearestNeighbors:
    """Each query's nearest points among the blocks merged so far.

    Attributes:
        point_rows, distances: (queries, neighbor_count), nearest first. Unfilled entries are -1 and
            infinity, respectively.
    """

    def __init__(self, query_count: int, neighbor_count: int) -> None:
        self.point_rows = np.full((query_count, neighbor_count), -1)
        self.distances = np.full((query_count, neighbor_count), np.inf)

    def merge_block(self, block: DistanceBlock) -> None:
        neighbor_count = self.point_rows.shape[1]
        squared_distances = torch.from_numpy(block.squared_distances)
        nearest = squared_distances.topk(min(neighbor_count, len(block.point_rows)), largest=False)
        old_rows = self.point_rows[block.query_rows]
        new_rows = block.point_rows[nearest.indices.numpy()]
        is_repeat = (new_rows[:, :, None] == old_rows[:, None]).any(2)
        new_distances = np.where(is_repeat, np.inf, np.sqrt(nearest.values.numpy().clip(0)))
        distances = np.hstack([self.distances[block.query_rows], new_distances])
        order = distances.argsort(1, kind="stable")[:, :neighbor_count]
        candidate_rows = np.hstack([old_rows, new_rows])
        self.point_rows[block.query_rows] = np.take_along_axis(candidate_rows, order, 1)
        self.distances[block.query_rows] = np.take_along_axis(distances, order, 1)


def iterate_distances(queries: NDArray, points: NDArray) -> Iterator[DistanceBlock]:
    """Yield blocks that cover the close pairs of (queries, dim) and (points, dim) arrays."""
    # One matrix product gives |q|² − 2 q·p + |p|², into one buffer.
    center = points.mean(0, dtype=np.float64)
    query_factors, point_factors = (
        _append_norm_columns(queries - center),
        _append_norm_columns(points - center),
    )
    point_factors[:, :-2] *= -2
    point_factors[:, -2:] = point_factors[:, [-1, -2]]
    buffer = np.empty(max(_MAX_BLOCK_SIZE, len(points)))
    for query_rows, point_rows in _plan_blocks(queries, points):
        shape = len(query_rows), len(point_rows)
        product = buffer[: math.prod(shape)].reshape(shape)
        right = point_factors if len(point_rows) == len(points) else point_factors[point_rows]
        left = torch.from_numpy(query_factors[query_rows])
        torch.mm(left, torch.from_numpy(right).T, out=torch.from_numpy(product))
        yield DistanceBlock(query_rows, point_rows, product)


def connect_within_radius(block: DistanceBlock, radius: float) -> NDArray[np.intp]:
    """Return a sparse set of (pairs, 2) edges that connects a block's points within `radius`.

    The block's queries must be among its points.
    """
    is_close = block.squared_distances <= radius**2
    is_close[np.arange(len(is_close)), block.point_rows.searchsorted(block.query_rows)] = False
    active_rows, active_columns = is_close.any(1), is_close.any(0)
    query_rows, point_rows = block.query_rows[active_rows], block.point_rows[active_columns]
    is_close = is_close[active_rows][:, active_columns]
    pairs = [np.empty((0, 2), np.intp)]
    if not len(query_rows):
        return pairs[0]
    labels = np.unique(np.append(query_rows, point_rows), return_inverse=True)[1]
    while True:  # Each iteration at least halves the number of components left to merge.
        query_labels, point_labels = np.split(labels, [len(query_rows)])
        is_close &= query_labels[:, None] != point_labels
        rows = np.flatnonzero(is_close.any(1))
        if not len(rows):
            return np.concatenate(pairs)
        columns = is_close[rows].argmax(1)
        pairs.append(np.column_stack([query_rows[rows], point_rows[columns]]))
        label_pairs = np.column_stack([query_labels[rows], point_labels[columns]])
        labels = find_connected_components(label_pairs, int(labels.max()) + 1)[labels]


def _append_norm_columns(rows: NDArray) -> NDArray:
    """Append to each row its squared norm and a 1."""
    return np.column_stack([rows, np.einsum("ij,ij->i", rows, rows), np.ones(len(rows))])


def _plan_blocks(queries: NDArray, points: NDArray) -> Iterator[tuple[NDArray, NDArray]]:
    """Yield the rows of `queries` and the sorted rows of `points` that are to be compared."""
    if min(len(queries), len(points)) <= _MAX_EXACT_COUNT:
        step = max(1, _MAX_BLOCK_SIZE // len(points))
        point_rows = np.arange(len(points))
        for query_rows in np.split(np.arange(len(queries)), range(step, len(queries), step)):
            yield query_rows, point_rows
        return
    union = points if queries is points else np.concatenate([points, queries])
    query_offset = len(union) - len(queries)
    generator = np.random.default_rng(0)
    # Each level may separate a close pair, so deeper trees need more repeats.
    depth = math.ceil(math.log2(len(union) / _MAX_LEAF_SIZE))
    for _ in range(_TREES_PER_LEVEL * depth):
        for leaf in map(np.sort, _split_into_leaves(union, np.arange(len(union)), generator)):
            query_rows, point_rows = leaf[leaf >= query_offset], leaf[leaf < len(points)]
            if len(query_rows) and len(point_rows):
                yield query_rows - query_offset, point_rows


def _split_into_leaves(
    points: NDArray, rows: NDArray[np.intp], generator: np.random.Generator
) -> Iterator[NDArray[np.intp]]:
    """Bisect `rows` recursively, along the direction between two random points among them."""
    if len(rows) <= _MAX_LEAF_SIZE:
        yield rows
        return
    first, second = points[generator.choice(rows, 2, replace=False)]
    # Unlike `@`, this starts no BLAS threads, which would compete with torch's.
    projections = np.einsum("ij,j->i", points.take(rows, 0), first - second)
    order = np.argpartition(projections, len(rows) // 2)
    for half in np.split(rows[order], [len(rows) // 2]):
        yield from _split_into_leaves(points, half, generator)
