"""Multiclass classification. Targets are one-hot, or all NaN for a case of unknown class."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from heedmap.io.tables.cells import is_normal_class
from heedmap.io.tables.ordinal_labels import infer_ordinal_ranks
from heedmap.io.tables.table import Table
from heedmap.options import TableOptions
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.tasks.multilabel import MultiLabelTask, estimate_prevalence
from heedmap.tasks.task import Decision, TaskDescription, compute_sample_interval
from heedmap.utils.text import quote_names

if TYPE_CHECKING:
    from torch import Tensor

_MIN_AGREEMENT = 0.95


class MultiClassTask(MultiLabelTask):
    name = "multiclass"
    output_noun = "class"
    is_exclusive = True
    report_view = "multiclass"
    description = TaskDescription(
        "classify cases as {}",
        "one-versus-rest binary cross-entropy",
        "AUROC",
        "Softmax probabilities were calibrated on the validation patients by vector scaling with "
        "weak priors, and the predicted class was the most probable one.",
    )

    @property
    def is_normal(self) -> NDArray:
        """(findings,), whether a class's name denotes the absence of any finding."""
        return np.array([is_normal_class(name) for name in self.findings])

    @property
    def ordinal_ranks(self) -> NDArray | None:
        """(findings,), each class's rank from 0, or None if the classes are nominal."""
        return infer_ordinal_ranks(self.findings, self.label_column)

    def describe_target_columns(self) -> str:
        description = super().describe_target_columns()
        if (ranks := self.ordinal_ranks) is None:
            return description
        ordered_classes = [self.findings[index] for index in np.argsort(ranks)]
        return f"{description}, in the order {quote_names(ordered_classes, max_count=20)}"

    def get_presence_mask(self, targets: NDArray) -> NDArray:
        return np.asarray((targets == 1) & ~self.is_normal)

    def compute_relative_logits(self, logits: NDArray, bias: NDArray) -> NDArray:
        is_other_class = ~np.eye(len(logits), dtype=bool)
        log_odds, prior_log_odds = (
            values - np.logaddexp.reduce(np.where(is_other_class, values, -np.inf), 1)
            for values in (logits, bias)
        )
        return np.asarray(log_odds - prior_log_odds)

    def parse_targets(self, table: Table, options: TableOptions) -> tuple[NDArray, list[str]]:
        if self.label_column and options.blank not in (None, "unknown"):
            raise table.make_error(
                f"--blank: expected unknown for the exclusive classes in "
                f"{quote_names([self.label_column])}, got {options.blank}. "
                "Enter the class in each empty cell."
            )
        return super().parse_targets(table, options)

    def format_target_cells(self, targets: NDArray) -> dict[str, list[str]]:
        classes = np.array(self.findings)[targets.argmax(1)]
        return {self.label_column or "label": np.where((targets == 1).any(1), classes, "").tolist()}

    def drop_findings(
        self, rare_findings: Collection[str], targets: NDArray
    ) -> tuple[Self, NDArray, NDArray] | None:
        """Remove the rare classes together with their cases."""
        reduced = super().drop_findings(rare_findings, targets)
        if reduced is None:
            return None
        task, remaining_targets, _ = reduced
        if len(task.findings) < 2:
            return None
        return task, remaining_targets, ~(remaining_targets == 0).all(1)

    def compute_bias(self, loss_targets: "Tensor") -> "Tensor":
        return estimate_prevalence(loss_targets).log()

    def compute_loss(
        self,
        pooled_scores: "Tensor",
        loss_targets: "Tensor",
        bias: "Tensor",
        class_balance_exponent: float,
    ) -> "Tensor":
        """Compute a one-versus-rest loss.

        A class's heatmap then shows evidence for that class, not evidence against another.
        """
        return super().compute_loss(
            pooled_scores, loss_targets, bias.exp().logit(), class_balance_exponent
        )

    def compute_calibration_loss(self, logits: "Tensor", loss_targets: "Tensor") -> "Tensor":
        return -(loss_targets.nan_to_num() * logits.log_softmax(1)).sum()

    def compute_estimates(self, logits: NDArray) -> NDArray:
        return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))

    def make_decision(
        self, estimate: NDArray, samples: NDArray, threshold: NDArray, interval_half_width: float
    ) -> Decision:
        """Call the most probable class positive if at least 95% of the samples agree."""
        vote_fractions = np.bincount(samples.argmax(1), minlength=len(estimate)) / len(samples)
        is_top = np.arange(len(estimate)) == estimate.argmax()
        if vote_fractions[is_top] >= _MIN_AGREEMENT:
            call = np.where(is_top, "positive", "negative")
        else:
            call = np.where(is_top | (vote_fractions > 0), "uncertain", "negative")
        return Decision(*compute_sample_interval(estimate, samples), call)

    def binarize_predictions(self, predictions: LabeledPredictions) -> NDArray:
        return np.asarray(predictions.estimate.argmax(1)[:, None] == np.arange(len(self.findings)))

    def compute_descriptive_statistics(self, predictions: LabeledPredictions) -> dict[str, Any]:
        confusion = self.compute_confusion_matrices(
            predictions, np.ones((1, len(predictions.labels)))
        )[0]
        return super().compute_descriptive_statistics(predictions) | {
            "confusion": confusion.astype(int).tolist(),
            "graded": self.ordinal_ranks is not None,
        }

    def select_evaluable_calls(self, predictions: LabeledPredictions) -> NDArray:
        return np.asarray(
            self.binarize_predictions(predictions) & (predictions.labels == 1).any(1, keepdims=True)
        )

    def compute_confusion_matrices(
        self, predictions: LabeledPredictions, weights: NDArray
    ) -> NDArray:
        """Return (resamples, true class, predicted class)."""
        is_predicted = self.binarize_predictions(predictions)
        class_masks = (predictions.labels == 1).T
        return np.stack([weights[:, mask] @ is_predicted[mask] for mask in class_masks], axis=1)
