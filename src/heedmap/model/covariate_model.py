"""The additive covariate terms of a model's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from heedmap.data.case import Case
from heedmap.data.specs import Covariate
from heedmap.utils.limits import MIN_GROUP_SIZE

_MAX_Z_SCORE = 5
_DISABLED_COLUMN_SCALE = 1e30
_MIN_ROUNDING_DEVIATIONS = 4
"""Rounding a mean leaves the sum over patients uncertain by at least this many deviations (SD)."""


def build_design_matrix(covariates: Sequence[Covariate], cases: Sequence[Case]) -> NDArray:
    """Return (cases, columns): each covariate's value or one-hot level, and a missing flag."""
    columns: list[list] = []
    for index, covariate in enumerate(covariates):
        values = [case.covariates[index] for case in cases]
        if covariate.levels is None:
            columns.append(values)
        else:
            columns += [[value == level for value in values] for level in covariate.levels]
        columns.append([value is None for value in values])
    return np.array(columns, float).reshape(len(columns), len(cases)).T


def build_column_membership(covariates: Sequence[Covariate]) -> NDArray:
    """Return (covariates, columns), 1 where a design matrix column belongs to a covariate."""
    column_counts = [len(covariate.levels or [None]) + 1 for covariate in covariates]
    return np.eye(len(column_counts)).repeat(column_counts, axis=1)


@dataclass(frozen=True)
class CovariateModel:
    """One fold's covariate terms, which are 0 for its average case.

    Attributes:
        center, scale: (columns,), which standardize the design matrix.
        weights: (columns, findings), for use together with the scan.
        covariate_only_weights: (1 + columns, findings), the intercept and the weights of a model
            without the scan.
    """

    center: NDArray
    scale: NDArray
    weights: NDArray
    covariate_only_weights: NDArray

    @classmethod
    def from_design_matrix(
        cls, design_matrix: NDArray, patient_indices: NDArray, finding_count: int
    ) -> "CovariateModel":
        """Create a zero-weight model that standardizes a fold's (cases, columns) design matrix.

        Indicator columns get a fixed scale. The statistics are computed from per-patient means, and
        are rounded more coarsely the fewer patients there are. With exact statistics, the
        differences between folds would reveal the values of a test fold's patients.
        """
        center = np.zeros(design_matrix.shape[1])
        scale = np.full(design_matrix.shape[1], _DISABLED_COLUMN_SCALE)
        for index, column in enumerate(design_matrix.T):
            is_known = ~np.isnan(column)
            patient_positions = np.unique(patient_indices[is_known], return_inverse=True)[1]
            patient_means = np.bincount(patient_positions, column[is_known]) / np.bincount(
                patient_positions
            )
            if len(patient_means) < MIN_GROUP_SIZE:
                continue
            std = 0.5 if np.isin(column, (0, 1)).all() else patient_means.std() or 1.0
            resolution = 2 ** np.ceil(np.log2(_MIN_ROUNDING_DEVIATIONS * std / len(patient_means)))
            center[index] = np.round(patient_means.mean() / resolution) * resolution
            scale[index] = max(1, np.round(std / resolution)) * resolution
        zeros = np.zeros((1 + len(scale), finding_count))
        return cls(center, scale, zeros[1:], zeros)

    def standardize_design(self, design_matrix: NDArray) -> NDArray:
        """Return z-scores, with missing values imputed as the mean and outliers clipped."""
        z_scores = np.nan_to_num((design_matrix - self.center) / self.scale)
        return z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)

    def compute_terms(self, design_matrix: NDArray) -> NDArray:
        """Return each column's contribution to the outputs, (cases, columns, findings)."""
        return np.asarray(self.standardize_design(design_matrix)[..., None] * self.weights)

    def predict_from_covariates(self, design_matrix: NDArray) -> NDArray:
        """Return the outputs of the covariate-only model, (cases, findings)."""
        return np.asarray(
            self.covariate_only_weights[0]
            + self.standardize_design(design_matrix) @ self.covariate_only_weights[1:]
        )
