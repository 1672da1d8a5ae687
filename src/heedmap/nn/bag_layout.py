"""The padding mask and neighbor graph of a batch of variable-length bags."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from heedmap.nn.posterior import reshape_for_broadcast

_TENSOR_FIELDS = ("mask", "degree", "neighbor_indices", "neighbor_offsets")


@dataclass(frozen=True)
class BagLayout:
    """The padding mask and neighbor graph of a (bags, instances, ...) tensor.

    Create one with `BagLayout.of`.

    Attributes:
        mask: (bags, instances), false for padding.
        degree: (bags, instances), the number of neighbors of each instance.
        neighbor_indices: The concatenated neighbor lists of all instances, as indices into the
            flattened batch.
        neighbor_offsets: (bags × instances,), the start of each list in `neighbor_indices`.
        is_padded: Whether any instance is masked. Reading it needs no device synchronization.
    """

    mask: Tensor
    degree: Tensor
    neighbor_indices: Tensor
    neighbor_offsets: Tensor
    is_padded: bool

    @classmethod
    def of(cls, lengths: Sequence[int], pairs: Sequence[NDArray[np.integer]]) -> "BagLayout":
        """Build the layout of a batch.

        Args:
            lengths: The number of instances in each bag.
            pairs: Each bag's (pairs, 2) instance indices, as returned by `neighbour_pairs`.

        Returns:
            A layout on the CPU, padded to the longest bag.
        """
        max_length = max(lengths)
        edges = np.concatenate(
            [bag_pairs + bag_index * max_length for bag_index, bag_pairs in enumerate(pairs)]
        )
        rows, columns = edges.ravel(), edges[:, ::-1].ravel()
        degree = np.bincount(rows, minlength=len(lengths) * max_length)
        return cls(
            mask=torch.arange(max_length) < torch.tensor(lengths)[:, None],
            degree=torch.tensor(degree, dtype=torch.float32).view(-1, max_length),
            neighbor_indices=torch.tensor(
                columns[np.argsort(rows, kind="stable")], dtype=torch.int32
            ),
            neighbor_offsets=torch.tensor(degree.cumsum() - degree, dtype=torch.int32),
            is_padded=min(lengths) < max_length,
        )

    @classmethod
    def from_layouts(cls, singles: Sequence["BagLayout"]) -> "BagLayout":
        """Combine single-bag layouts into the layout of a batch.

        Args:
            singles: Layouts of one bag each, all on the same device.

        Returns:
            A layout on that device, padded to the longest bag.
        """
        if len(singles) == 1:
            return singles[0]
        lengths = [layout.mask.shape[1] for layout in singles]
        degree = pad_sequence([layout.degree[0] for layout in singles], batch_first=True)
        neighbor_counts = degree.flatten().int()
        max_length = max(lengths)
        neighbor_indices = [
            layout.neighbor_indices + bag_index * max_length
            for bag_index, layout in enumerate(singles)
        ]
        return cls(
            mask=pad_sequence([layout.mask[0] for layout in singles], batch_first=True),
            degree=degree,
            neighbor_indices=torch.cat(neighbor_indices),
            neighbor_offsets=neighbor_counts.cumsum(0, dtype=torch.int32) - neighbor_counts,
            is_padded=min(lengths) < max_length,
        )

    @property
    def nbytes(self) -> int:
        """The total size of the tensors, in bytes."""
        return sum(getattr(self, name).nbytes for name in _TENSOR_FIELDS)

    @property
    def padding_mask(self) -> Tensor | None:
        """`mask`, or None if there is no padding."""
        return self.mask if self.is_padded else None

    def to(self, device: torch.device) -> "BagLayout":
        """Move the layout to a device.

        Args:
            device: The destination device.

        Returns:
            A new layout whose tensors are on `device`.
        """
        return replace(self, **{name: getattr(self, name).to(device) for name in _TENSOR_FIELDS})

    def apply_laplacian(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Multiply by the graph Laplacian L = D − A.

        Args:
            values: v, of shape (bags, instances, ...).

        Returns:
            Lv, in the shape of `values`, and the diagonal of L, (bags, instances).
        """
        return _Laplacian.apply(values, self), self.degree

    def blur_values(self, values: Tensor, share: Tensor) -> Tensor:
        """Interpolate each instance's values toward the mean of its neighbors' values.

        Args:
            values: (bags, instances, ...).
            share: Interpolation weight in [0, 1], broadcastable to `values`. 0 changes nothing.

        Returns:
            The blurred values, in the shape of `values`.
        """
        differences, degree = self.apply_laplacian(values)
        return torch.addcmul(
            values, differences, -share / reshape_for_broadcast(degree, values).clamp(min=1)
        )


class _Laplacian(torch.autograd.Function):
    """Computes Lv. L is symmetric, so the backward pass is the same deterministic product."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, layout: BagLayout) -> Tensor:
        ctx.layout = layout
        flat_values = values.detach().reshape(layout.mask.numel(), -1)
        neighbor_sums = functional.embedding_bag(
            layout.neighbor_indices, flat_values, layout.neighbor_offsets, mode="sum"
        )
        return (
            neighbor_sums.addcmul_(layout.degree.view(-1, 1), flat_values, value=-1)
            .neg_()
            .view(values.shape)
        )

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        return _Laplacian.apply(output_gradient.contiguous(), ctx.layout), None


def batch_by_length(lengths: NDArray[np.integer], max_rows: int) -> list[NDArray[np.intp]]:
    """Group bag indices into batches of similar length.

    A batch has at most `max_rows` instances including padding, unless one bag alone exceeds that.
    """
    remaining_indices = np.argsort(-lengths, kind="stable")
    batches = []
    while len(remaining_indices):
        batch_size = max(1, max_rows // lengths[remaining_indices[0]])
        batches.append(remaining_indices[:batch_size])
        remaining_indices = remaining_indices[batch_size:]
    return batches


def pad_bags(bags: Sequence[Tensor]) -> Tensor:
    """Return a zero-padded (bags, instances, feature_dim) tensor. A single bag is not copied."""
    if len({(bag.shape, bag.dtype) for bag in bags}) == 1:
        return torch.stack(list(bags)) if len(bags) > 1 else bags[0][None]
    dtype = reduce(torch.promote_types, (bag.dtype for bag in bags))
    return pad_sequence([bag.to(dtype) for bag in bags], batch_first=True)
