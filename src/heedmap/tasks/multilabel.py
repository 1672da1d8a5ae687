"""Multi-label classification. Targets are (cases, findings) of 0 and 1."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from heedmap.io.tables.binary_labels import describe_placeholders, read_binary_labels
from heedmap.io.tables.cells import CellLabel, classify_cell
from heedmap.io.tables.table import Table
from heedmap.io.tables.text_labels import TextLabelColumn
from heedmap.options import LABEL_VALUES_BY_NAME, TableOptions
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.tasks.ranking import compute_auroc
from heedmap.tasks.task import Decision, Task, TaskDescription, compute_sample_interval
from heedmap.utils.text import format_count, quote_names

if TYPE_CHECKING:
    from torch import Tensor

_LABEL_ERROR_LIKELIHOOD_RATIO = 4
"""A label is suspect if the scan is this many times as likely under the opposite label."""


def estimate_prevalence(targets: "Tensor") -> "Tensor":
    """Return each finding's fraction of positives among known labels, smoothed to lie in (0, 1)."""
    return ((targets == 1).sum(0) + 0.5) / ((~targets.isnan()).sum(0) + 1)


class MultiLabelTask(Task):
    name = "multilabel"
    output_noun = "finding"
    report_view = "multilabel"
    skill_metric = "auroc"
    summary_metrics = "auroc", "sensitivity", "specificity"
    description = TaskDescription(
        "detect {}",
        "binary cross-entropy",
        "AUROC",
        "Probabilities were calibrated on the validation patients by Platt scaling with weak "
        "priors, and each threshold was the finding's prevalence in those patients.",
    )

    def describe_target_columns(self) -> str:
        if self.label_column is None:
            return f"one column per finding, {quote_names(self.findings, max_count=20)}"
        label_type = "exclusive classes" if self.is_exclusive else "names of findings"
        return f"{label_type} in column {quote_names(self.target_columns)}"

    def format_targets(self, targets: NDArray) -> str:
        return ", ".join(np.array(self.findings, object)[targets == 1])

    def compute_any_finding_targets(self, targets: NDArray) -> NDArray | None:
        is_present = self.get_presence_mask(targets)
        is_known = is_present.any(1) | ~np.isnan(targets).any(1)
        is_informative = is_present.any(0).sum() > 1 and not is_present[is_known].any(1).all()
        return (
            np.where(is_known, is_present.any(1), np.nan).astype(np.float32)
            if is_informative
            else None
        )

    def compute_relative_logits(self, logits: NDArray, bias: NDArray) -> NDArray:
        """Return the log odds ratio relative to the base rate."""
        return np.asarray(logits - bias)

    def parse_targets(self, table: Table, options: TableOptions) -> tuple[NDArray, list[str]]:
        if self.label_column is None:
            return read_binary_labels(table, table.find_columns(self.findings), options)
        column = TextLabelColumn(table.columns[self.label_column])
        blank_label = options.blank or "unknown"
        notes = []
        if column.has_other_names(self.findings) and not column.is_multilabel:
            notes.append("Cases of the column's other classes are treated as negative.")
        unknown_cells = column.list_unknown_cells()
        placeholders = [
            cell for cell in unknown_cells if classify_cell(cell) is not CellLabel.BLANK
        ]
        if placeholders:
            notes.append(describe_placeholders(placeholders))
        if empty_count := len(unknown_cells) - len(placeholders):
            hint = "" if self.is_exclusive else "; use --blank to change this"
            notes.append(f"{format_count(empty_count, 'empty cell')} read as {blank_label}{hint}.")
        return column.encode_labels(self.findings, LABEL_VALUES_BY_NAME[blank_label]), notes

    def format_target_cells(self, targets: NDArray) -> dict[str, list[str]]:
        cells = np.select([targets == 1, targets == 0], ["1", "0"], "")
        return dict(zip(self.findings, cells.T.tolist(), strict=True))

    def summarize_targets(self, targets: NDArray) -> list[tuple[str, ...]]:
        counts = np.array([targets == 1, targets == 0, np.isnan(targets)]).sum(1).T
        rows = (
            (finding, *(f"{count:,}" for count in finding_counts))
            for finding, finding_counts in zip(self.findings, counts, strict=True)
        )
        return [(self.output_noun, "positive", "negative", "unknown"), *rows]

    def describe_rare_findings(
        self, targets: NDArray, count_patients: Callable, min_patient_count: int
    ) -> dict[str, str]:
        counts = zip(
            self.findings, count_patients(targets == 1), count_patients(targets == 0), strict=True
        )
        return {
            name: (
                f"{quote_names([name])} has {positive_count:,} positive and "
                f"{negative_count:,} negative patients"
            )
            for name, positive_count, negative_count in counts
            if positive_count < min_patient_count
            or (negative_count < min_patient_count and not self.is_exclusive)
        }

    def drop_findings(
        self, rare_findings: Collection[str], targets: NDArray
    ) -> tuple[Self, NDArray, NDArray] | None:
        retained_indices = [
            index for index, name in enumerate(self.findings) if name not in rare_findings
        ]
        task = replace(self, findings=tuple(self.findings[index] for index in retained_indices))
        return (
            (task, targets[:, retained_indices], np.ones(len(targets), bool))
            if retained_indices
            else None
        )

    def compute_strata(self, targets: NDArray) -> NDArray:
        return np.column_stack([targets == 1, ~(targets == 1).any(1)])

    def binarize_targets(self, targets: NDArray) -> NDArray:
        return targets

    def compute_bias(self, loss_targets: "Tensor") -> "Tensor":
        return estimate_prevalence(loss_targets).logit()

    def compute_loss(
        self,
        pooled_scores: "Tensor",
        loss_targets: "Tensor",
        bias: "Tensor",
        class_balance_exponent: float,
    ) -> "Tensor":
        """Compute the binary cross-entropy, with positives weighted to reduce class imbalance."""
        from torch.nn import functional

        return functional.binary_cross_entropy_with_logits(
            pooled_scores + (1 - class_balance_exponent) * bias,
            loss_targets.nan_to_num().expand_as(pooled_scores),
            pos_weight=(-class_balance_exponent * bias).exp(),
            reduction="none",
        )

    def compute_validation_score(self, pooled_scores: NDArray, targets: NDArray) -> float:
        """Return the mean AUROC, with each finding weighted by the size of its minority class."""
        weights, aurocs = [], []
        for scores, labels in zip(pooled_scores.T, targets.T, strict=True):
            if minority_count := min(np.sum(labels == 1), np.sum(labels == 0)):
                is_known = ~np.isnan(labels)
                weights.append(minority_count)
                aurocs.append(compute_auroc(scores[is_known], labels[is_known]))
        return float(np.average(aurocs, weights=weights)) if aurocs else 0.5

    def compute_calibration_loss(self, logits: "Tensor", loss_targets: "Tensor") -> "Tensor":
        losses = self.compute_loss(logits, loss_targets, logits.new_zeros(()), 0)
        return (losses * ~loss_targets.isnan()).sum()

    def compute_thresholds(
        self, outputs: "Tensor", validation_targets: "Tensor", development_targets: "Tensor"
    ) -> "Tensor":
        """Return the prevalence, which maximizes Youden's J for calibrated probabilities.

        This has far lower variance than the optimum of an ROC curve with few positives.
        """
        return estimate_prevalence(validation_targets).where(
            ~validation_targets.isnan().all(0), estimate_prevalence(development_targets)
        )

    def compute_estimates(self, logits: NDArray) -> NDArray:
        return np.exp(-np.logaddexp(0, -logits))

    def make_decision(
        self, estimate: NDArray, samples: NDArray, threshold: NDArray, interval_half_width: float
    ) -> Decision:
        low, high = compute_sample_interval(estimate, samples)
        conditions = [(low >= threshold) & (estimate > 0.5), high < threshold]
        calls = np.select(conditions, ["positive", "negative"], "uncertain")
        operating_point_calls = np.where(estimate >= threshold, "positive", "negative")
        return Decision(
            low, high, np.where(self._has_operating_point, operating_point_calls, calls)
        )

    def apply_ood_abstention(self, decision: Decision) -> Decision:
        """Also widen the interval to [0, 1]: agreement between members is unreliable here."""
        return super().apply_ood_abstention(
            decision._replace(low=0 * decision.low, high=0 * decision.high + 1)
        )

    def binarize_predictions(self, predictions: LabeledPredictions) -> NDArray:
        """Return (cases, findings) predicted labels, thresholding uncertain calls too."""
        return np.asarray(predictions.estimate >= predictions.threshold)

    def score_label_errors(self, predictions: LabeledPredictions) -> NDArray:
        """Return the likelihood ratio against each label, divided by the ratio that is suspect."""
        base_rate = np.where(self._has_operating_point, 0.5, predictions.threshold)
        positive_likelihood = (predictions.estimate * (1 - base_rate)).clip(1e-12)
        negative_likelihood = ((1 - predictions.estimate) * base_rate).clip(1e-12)
        is_positive = predictions.labels == 1
        likelihood_ratio = np.where(
            is_positive,
            negative_likelihood / positive_likelihood,
            positive_likelihood / negative_likelihood,
        )
        is_unlikely = ~np.isnan(predictions.labels) & ((predictions.estimate < 0.5) == is_positive)
        return np.where(is_unlikely, likelihood_ratio / _LABEL_ERROR_LIKELIHOOD_RATIO, 0)

    def compute_descriptive_statistics(self, predictions: LabeledPredictions) -> dict[str, Any]:
        counts = {
            finding: {"positives": int(np.sum(labels == 1)), "negatives": int(np.sum(labels == 0))}
            for finding, labels in zip(self.findings, predictions.labels.T, strict=True)
        }
        is_evaluable = self.select_evaluable_calls(predictions)
        is_error = (self.binarize_predictions(predictions) != (predictions.labels == 1))[
            is_evaluable
        ]
        is_confident = (predictions.call != "uncertain")[is_evaluable]
        flags_by_name = {
            "called": is_confident,
            "error_rate_called": is_error[is_confident],
            "error_rate_uncertain": is_error[~is_confident],
        }
        uncertainty = {
            name: float(flags.mean()) if len(flags) else None
            for name, flags in flags_by_name.items()
        }
        return {"findings": counts, "doubt": uncertainty}

    @property
    def _has_operating_point(self) -> list[bool]:
        return [name in self.operating_points for name in self.findings]

    def select_evaluable_calls(self, predictions: LabeledPredictions) -> NDArray:
        """Return a (cases, findings) mask of the calls that can be compared with a label."""
        return np.asarray(~np.isnan(predictions.labels))
