"""The base class of regression and survival, whose one output is reported untransformed."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from heedmap.io.tables.numbers import format_numbers
from heedmap.tasks.task import Task

if TYPE_CHECKING:
    from torch import Tensor


class ContinuousTask(Task):
    estimate_kind = "value"

    def format_target_cells(self, targets: NDArray) -> dict[str, list[str]]:
        return dict(zip(self.target_columns, map(format_numbers, targets.T), strict=True))

    def get_presence_mask(self, targets: NDArray) -> NDArray:
        return np.asarray(~np.isnan(targets[..., :1]))

    def compute_relative_logits(self, logits: NDArray, bias: NDArray) -> NDArray:
        return np.asarray(logits - bias)

    def drop_findings(
        self, rare_findings: Collection[str], targets: NDArray
    ) -> tuple[Self, NDArray, NDArray] | None:
        return None if rare_findings else (self, targets, np.ones(len(targets), bool))

    def compute_bias(self, loss_targets: "Tensor") -> "Tensor":
        return loss_targets.new_zeros(1)

    def compute_estimates(self, logits: NDArray) -> NDArray:
        return logits


def encode_quantile_bins(values: NDArray, bin_count: int) -> NDArray[np.bool_]:
    """Return the one-hot quantile bin of each value, (cases, bin_count). NaN is in no bin."""
    is_known = ~np.isnan(values)
    edges = np.quantile(
        values[is_known] if is_known.any() else 0, np.arange(1, bin_count) / bin_count
    )
    bin_indices = np.searchsorted(edges, values)
    return np.asarray(is_known[:, None] & (bin_indices[:, None] == np.arange(bin_count)))
