"""Detection of cases that lie outside the training distribution."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

_MAX_COMPONENT_COUNT = 32
_MIN_CASES_PER_COMPONENT = 8
_FOLD_COUNT = 4
_THRESHOLD_MARGIN = 1.15


class OutOfDistributionDetector(nn.Module):
    """A Gaussian over bag summaries, with a few principal components and isotropic noise.

    It stores far fewer components than there are cases, so no case can be reconstructed from it.
    """

    center: Tensor
    scale: Tensor
    principal_components: Tensor
    distance_threshold: Tensor

    def __init__(self, summary_dim: int) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(summary_dim))
        self.register_buffer("scale", torch.ones(summary_dim))
        self.register_buffer("principal_components", torch.zeros(_MAX_COMPONENT_COUNT, summary_dim))
        self.register_buffer("distance_threshold", torch.ones(()))

    def forward(self, summaries: Tensor) -> Tensor:
        """Return each row's Mahalanobis distance divided by the threshold. Outliers exceed 1."""
        standardized = (summaries - self.center) / self.scale
        explained_squares = (standardized @ self.principal_components.T).square().sum(1)
        return (standardized.square().sum(1) - explained_squares).clamp(
            min=0
        ).sqrt() / self.distance_threshold

    def fit_distribution(self, summaries: Tensor, patient_indices: NDArray[np.integer]) -> None:
        """Fit the Gaussian, and set the threshold from distances cross-validated by patient."""
        fold_indices = torch.from_numpy(
            np.unique(patient_indices, return_inverse=True)[1] % _FOLD_COUNT
        )
        rank = min(
            _MAX_COMPONENT_COUNT, len(summaries) // _MIN_CASES_PER_COMPONENT, len(self.center) - 1
        )
        distances = []
        for fold_index in fold_indices.unique():
            is_held_out = fold_indices == fold_index
            self._fit_gaussian(
                summaries[~is_held_out] if not is_held_out.all() else summaries, rank
            )
            distances.append(self(summaries[is_held_out]))
        self._fit_gaussian(summaries, rank)
        self.distance_threshold = (_THRESHOLD_MARGIN * torch.cat(distances).quantile(0.98)).clamp(
            min=1e-6
        )

    def expand_threshold(self, summaries: Tensor) -> None:
        """Raise the threshold to cover a new site's cases, except for that site's outliers."""
        factor = (_THRESHOLD_MARGIN * self(summaries).quantile(0.9)).clamp(min=1)
        self.distance_threshold = self.distance_threshold * factor

    def _fit_gaussian(self, summaries: Tensor, rank: int) -> None:
        self.center = summaries.mean(0)
        std = summaries.std(0, correction=0)
        self.scale = std + 0.1 * std.mean() + 1e-12
        self.principal_components = torch.zeros_like(self.principal_components)
        standardized = (summaries - self.center) / self.scale
        if rank := min(rank, len(summaries) // 2):
            _, singular_values, components = torch.svd_lowrank(standardized, q=rank)
            noise_variance = (standardized.square().sum() - singular_values.square().sum()) / (
                len(self.center) - rank
            )
            shrinkage = 1 - noise_variance / singular_values.square().clamp(min=1e-12)
            self.principal_components[:rank] = (components * shrinkage.clamp(0, 0.999).sqrt()).T
