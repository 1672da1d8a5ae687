"""Regression in the units of the user's column. Targets are (cases, 1)."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from heedmap.io.tables.numbers import format_number, read_numbers
from heedmap.io.tables.sentinels import reject_sentinel_measurements
from heedmap.io.tables.table import Table
from heedmap.options import DatasetOptions, TableOptions
from heedmap.tasks.continuous import ContinuousTask, encode_quantile_bins
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.tasks.ranking import divide_or_nan
from heedmap.tasks.task import Decision, TaskDescription
from heedmap.utils.text import quote_names

if TYPE_CHECKING:
    from torch import Tensor

_COVERAGE = 0.9


class RegressionTask(ContinuousTask):
    name = "regression"
    output_noun = "target"
    report_view = "regression"
    estimate_title = "Estimate"
    inverse_temperature = 0.3
    summary_metrics = "mae", "r2", "coverage"
    skill_metric = "r2"
    description = TaskDescription(
        "estimate {}",
        "the smooth L1 loss on the standardized target",
        "correlation",
        "Estimates were rescaled on the validation patients by least squares, and 90% "
        "prediction intervals were obtained by conformal prediction.",
    )
    score_meaning = "0 is the mean value; +2 is one standard deviation above it."

    @classmethod
    def from_options(cls, table: Table, options: DatasetOptions) -> Self | None:
        if not options.regress:
            return None
        return cls((table.require_column(options.regress, "--regress"),))

    def describe_target_columns(self) -> str:
        return f"regression targets in column {quote_names(self.findings)}"

    def format_targets(self, targets: NDArray) -> str:
        return "" if np.isnan(targets[0]) else format_number(targets[0])

    def parse_targets(self, table: Table, options: TableOptions) -> tuple[NDArray, list[str]]:
        column = table.require_column(self.findings[0], "--regress")
        values = read_numbers(table, column)
        reject_sentinel_measurements(table, column, values)
        return values[:, None], []

    def summarize_targets(self, targets: NDArray) -> list[tuple[str, ...]]:
        known_targets = targets[~np.isnan(targets)]
        quantiles = np.quantile(known_targets, [0, 0.5, 1]) if len(known_targets) else [np.nan] * 3
        row = (
            *self.findings,
            *(f"{value:.4g}" for value in quantiles),
            f"{len(targets) - len(known_targets):,}",
        )
        return [(self.output_noun, "minimum", "median", "maximum", "unknown"), row]

    def describe_rare_findings(
        self, targets: NDArray, count_patients: Callable, min_patient_count: int
    ) -> dict[str, str]:
        is_known = ~np.isnan(targets)
        (patient_count,) = count_patients(is_known)
        distinct_count = len(np.unique(targets[is_known]))
        description = (
            f"{quote_names(self.findings)} has {patient_count:,} patients with "
            f"{distinct_count:,} distinct values"
        )
        return (
            {self.findings[0]: description}
            if patient_count < min_patient_count or distinct_count < 2
            else {}
        )

    def compute_strata(self, targets: NDArray) -> NDArray:
        return encode_quantile_bins(targets[:, 0], 8)

    def binarize_targets(self, targets: NDArray) -> NDArray:
        return np.where(np.isnan(targets), np.nan, targets > np.nanmedian(targets))

    def compute_loss_targets(self, targets: NDArray, development_mask: NDArray) -> NDArray:
        center, scale = self.compute_target_scaling(targets[development_mask])
        return ((targets - center) / scale).astype(np.float32)

    def compute_target_scaling(self, development_targets: NDArray) -> tuple[float, float]:
        """Scale by half a standard deviation, so that heatmaps span about the range of log-odds."""
        mean = float(np.nanmean(development_targets, dtype=float))
        std = float(np.nanstd(development_targets, dtype=float))
        return mean, std / 2 or 1.0

    def compute_loss(
        self,
        pooled_scores: "Tensor",
        loss_targets: "Tensor",
        bias: "Tensor",
        class_balance_exponent: float,
    ) -> "Tensor":
        from torch.nn import functional

        return functional.smooth_l1_loss(pooled_scores, loss_targets.nan_to_num(), reduction="none")

    def compute_validation_score(self, pooled_scores: NDArray, targets: NDArray) -> float:
        """Return the Pearson correlation, since calibration determines the scale."""
        score_target_pairs = np.hstack([pooled_scores, targets])[~np.isnan(targets[:, 0])].astype(
            float
        )
        if not (len(score_target_pairs) and score_target_pairs.std(0).all()):
            return 0.0
        return float(np.corrcoef(score_target_pairs.T)[0, 1])

    def compute_calibration_loss(self, logits: "Tensor", loss_targets: "Tensor") -> "Tensor":
        """Return the Gaussian negative log-likelihood at the maximum-likelihood variance."""
        is_known = ~loss_targets.isnan()
        squared_error_sum = ((logits - loss_targets.nan_to_num()) * is_known).square().sum()
        return is_known.sum() / 2 * (squared_error_sum + 1e-3).log()

    def compute_thresholds(
        self, outputs: "Tensor", validation_targets: "Tensor", development_targets: "Tensor"
    ) -> "Tensor":
        return development_targets.nanmean(0)

    def compute_interval_half_width(self, outputs: NDArray, validation_targets: NDArray) -> float:
        """Return the conformal quantile of the absolute validation errors."""
        errors = np.sort(np.abs(outputs - validation_targets)[~np.isnan(validation_targets)])
        rank = int(np.ceil(_COVERAGE * (len(errors) + 1)))
        return float(errors[min(rank, len(errors)) - 1]) if len(errors) else 0.0

    def make_decision(
        self, estimate: NDArray, samples: NDArray, threshold: NDArray, interval_half_width: float
    ) -> Decision:
        return Decision(
            estimate - interval_half_width, estimate + interval_half_width, np.array([""])
        )

    def score_label_errors(self, predictions: LabeledPredictions) -> NDArray:
        """Return the error in interval widths. One width exceeds three standard deviations."""
        errors = np.abs(predictions.estimate - predictions.labels)
        return np.nan_to_num(divide_or_nan(errors, predictions.high - predictions.low))

    def compute_descriptive_statistics(self, predictions: LabeledPredictions) -> dict[str, Any]:
        return {
            "findings": {self.findings[0]: {"known": int(np.sum(~np.isnan(predictions.labels)))}}
        }
