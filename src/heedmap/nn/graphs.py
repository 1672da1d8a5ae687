"""Neighbor graphs over the instances of a bag."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


def neighbour_pairs(coords: ArrayLike, step: float | Sequence[float] = 1.0) -> NDArray[np.intp]:
    """Find the pairs of neighboring instances.

    Neighbors are at most one step apart along every axis, with a tolerance of half a step: the
    adjacent slices of a volume, or the 8 adjacent tiles of a slide.

    Args:
        coords: Instance coordinates, (instances, axes), or (instances,) for one axis.
        step: The distance between neighbors in the units of `coords`, as a scalar or per axis.

    Returns:
        Instance indices, (pairs, 2), with each pair listed once.
    """
    from scipy.spatial import KDTree

    points = np.asarray(coords, dtype=np.float64)
    tree = KDTree(points.reshape(len(points), -1) / np.asarray(step))
    return tree.query_pairs(1.49, p=np.inf, output_type="ndarray")


def neighbour_graph(coords: ArrayLike, step: float | Sequence[float] = 1.0) -> Tensor:
    """Build the adjacency matrix of the pairs that `neighbour_pairs` finds.

    Args:
        coords: Instance coordinates, (instances, axes), or (instances,) for one axis.
        step: The distance between neighbors in the units of `coords`, as a scalar or per axis.

    Returns:
        A symmetric sparse COO tensor of zeros and ones, (instances, instances).
    """
    pairs = torch.from_numpy(neighbour_pairs(coords, step)).T
    directed_edges = torch.cat([pairs, pairs.flip(0)], dim=1)
    shape = (len(np.asarray(coords)),) * 2
    ones = torch.ones(directed_edges.shape[1])
    return torch.sparse_coo_tensor(directed_edges, ones, shape, check_invariants=False).coalesce()


class Adjacency(NamedTuple):
    """A user-supplied dense or sparse (bags, instances, instances) matrix, and its padding mask."""

    matrix: Tensor
    mask: Tensor

    def apply_laplacian(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return Lv and the diagonal of L. Degrees count only unmasked neighbors."""
        mask = self.mask.to(values.dtype)
        sums, self_loops = _sum_neighbors(self.matrix, torch.stack([mask, values * mask], dim=1))
        degree, neighbor_sums = sums.unbind(1)
        return (degree * values - neighbor_sums) * mask, degree - self_loops


class _DenseNeighborSums(torch.autograd.Function):
    """Computes values @ Aᵀ. With autograd's default, one of the two products is 10 times slower."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, adj: Tensor) -> Tensor:
        ctx.save_for_backward(adj)
        return (adj @ values.mT).mT

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        return output_gradient.contiguous() @ ctx.saved_tensors[0], None


def _sum_neighbors(adj: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return Σⱼ Aᵢⱼvⱼ for values of shape (bags, columns, instances), and the diagonal of A."""
    if adj.layout == torch.strided:
        adj = adj.to(values.dtype)
        sums = values @ adj.mT if adj.requires_grad else _DenseNeighborSums.apply(values, adj)
        return sums, adj.diagonal(dim1=1, dim2=2)
    bag_count, column_count, instance_count = values.shape
    edges = adj.to_sparse_coo().coalesce()
    bag_index, row, column = edges.indices()
    row = bag_index * instance_count + row
    column = bag_index * instance_count + column
    weight = edges.values().to(values.dtype)
    flat_values = values.transpose(0, 1).flatten(1)
    sums = torch.zeros_like(flat_values).index_add(
        1, row, weight * flat_values.index_select(1, column)
    )
    self_loops = flat_values.new_zeros(bag_count * instance_count).index_add(
        0, row, weight * (row == column)
    )
    return sums.view(column_count, bag_count, instance_count).transpose(0, 1), self_loops.view(
        bag_count, instance_count
    )
