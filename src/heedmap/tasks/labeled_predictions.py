"""Predictions paired with their ground truth, as the input of the metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class LabeledPredictions:
    """Predictions and labels. Arrays are (cases, findings) unless stated otherwise.

    Attributes:
        estimate: The predicted probability or value.
        low, high: The bounds of its interval.
        labels: The task's targets, (cases, target_dim), with NaN for unknown values.
        patients: Patient indices, (cases,).
        localization_by_metric: (2, cases, findings) values by metric name: those of the model's
            heatmaps, and those of the prior baseline.
        folds: (cases,), the index of the model that predicted each case. None for a single model.
        covariate_estimate: The estimate from the covariates alone, if the model has any.
        is_cross_validated: Whether each fold's model was trained on the other folds' cases.
        sites: Site indices, (cases,), if the metrics are to generalize to other sites.
    """

    estimate: NDArray
    low: NDArray
    high: NDArray
    threshold: NDArray
    call: NDArray
    labels: NDArray
    patients: NDArray
    localization_by_metric: Mapping[str, NDArray] = field(default_factory=dict)
    folds: NDArray | None = None
    covariate_estimate: NDArray | None = None
    is_cross_validated: bool = False
    sites: NDArray | None = None

    def select_rows(self, rows: NDArray) -> "LabeledPredictions":
        arrays = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(
            self,
            **arrays,
            localization_by_metric={
                name: values[:, rows] for name, values in self.localization_by_metric.items()
            },
        )

    def to_covariate_baseline(self) -> "LabeledPredictions | None":
        """Return the covariate-only predictions, or None if the model has no covariates."""
        if self.covariate_estimate is None:
            return None
        return replace(
            self,
            estimate=self.covariate_estimate,
            covariate_estimate=None,
            localization_by_metric={},
        )

    def count_patients(self, case_mask: NDArray) -> int:
        """Return the number of distinct patients among the cases in `case_mask`."""
        return len(np.unique(self.patients[case_mask]))
