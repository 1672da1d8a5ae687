"""The interface of a prediction task: target parsing, losses, calibration and calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from heedmap.io.tables.table import Table
from heedmap.options import DatasetOptions, TableOptions
from heedmap.tasks.labeled_predictions import LabeledPredictions

if TYPE_CHECKING:  # Loading results must not import torch.
    from torch import Tensor


class Decision(NamedTuple):
    """A case's interval bounds and calls, each of shape (findings,)."""

    low: NDArray
    high: NDArray
    call: NDArray


class TaskDescription(NamedTuple):
    """Phrases for the methods paragraph.

    Attributes:
        goal_template: Completes "We trained heedmap to". `{}` is replaced with the findings.
        loss: Completes "The loss was".
        stopping_metric: The name of the validation metric for early stopping.
        calibration: A full sentence on calibration and thresholds.
    """

    goal_template: str
    loss: str
    stopping_metric: str
    calibration: str


@dataclass(frozen=True)
class Task(ABC):
    """A prediction task. Its targets are (cases, target_dim) floats, with NaN for unknown values.

    The development cases of a fold are its training and validation cases.

    Attributes:
        name: The stored name, and the key in `TASK_TYPES_BY_NAME`.
        output_noun: The noun for one output in messages.
        estimate_kind: What is reported for each output: "probability" or "value".
        ground_truth_columns: The columns of `predictions.csv` that hold a finding's targets.
        summary_metrics: The names of the metrics that the terminal shows, the primary one first.
        skill_metric: The name of the metric on which a finding must be better than chance.
        report_view: The task whose plots and text the report uses. Subclasses inherit it.
        estimate_title: The report's label for an estimate.
        description: Phrases for the methods paragraph.
        score_meaning: The meaning of heatmap values, within DICOM's limit of 64 characters.
        is_exclusive: Whether each case has exactly one of the findings.
        inverse_temperature: `sharpness` of `EvidenceHead`. Values below 1 suit targets that
            describe the entire case.
        learning_rate_scale: Multiplies the default learning rate.
        setting_keys: The stored key of each field that a subclass adds.
        findings: The names of the model's outputs, each of which has a heatmap.
        label_column: The column that names all the findings, or None for one column per finding.
        chance_level_findings: The findings that were not better than chance in validation. Their
            calls are always "uncertain".
        operating_points: By finding, a description of the target that its threshold was set for.
    """

    name: ClassVar[str]
    output_noun: ClassVar[str]
    estimate_kind: ClassVar[str] = "probability"
    ground_truth_columns: ClassVar[tuple[str, ...]] = ("label",)
    summary_metrics: ClassVar[tuple[str, ...]]
    skill_metric: ClassVar[str]
    report_view: ClassVar[str]
    estimate_title: ClassVar[str] = "Probability"
    description: ClassVar[TaskDescription]
    score_meaning: ClassVar[str] = "0 is the base rate; +1 is 3 times the odds, +3 is 20 times."
    is_exclusive: ClassVar[bool] = False
    inverse_temperature: ClassVar[float] = 1.0
    learning_rate_scale: ClassVar[float] = 1.0
    setting_keys: ClassVar[Mapping[str, str]] = {}
    findings: tuple[str, ...]
    label_column: str | None = None
    chance_level_findings: list[str] = field(default_factory=list, kw_only=True)
    operating_points: dict[str, str] = field(default_factory=dict, kw_only=True)

    @property
    def target_dim(self) -> int:
        """The number of target values per case."""
        return len(self.findings) * len(self.ground_truth_columns)

    @property
    def target_columns(self) -> list[str]:
        """The names of the table's columns that hold the targets."""
        return [self.label_column] if self.label_column else list(self.findings)

    @classmethod
    def from_options(cls, table: Table, options: DatasetOptions) -> Self | None:
        """Create the task if the options request it.

        Args:
            table: The label table.
            options: The user's dataset options.

        Returns:
            The task, or None. Tasks without an option return None, and are inferred from the table.

        Raises:
            HeedmapError: If `table` lacks a column that the options name.
        """
        return None

    @abstractmethod
    def describe_target_columns(self) -> str:
        """Return a phrase that gives the type of the targets and their columns."""

    @abstractmethod
    def format_targets(self, targets: NDArray) -> str:
        """Format one case's targets as a short phrase.

        Args:
            targets: (target_dim,).
        """

    def get_presence_mask(self, targets: NDArray) -> NDArray:
        """Find the findings that are present in a case and can be localized.

        Args:
            targets: (..., target_dim).

        Returns:
            Booleans, (..., findings).
        """
        return np.asarray(targets == 1)

    def compute_any_finding_targets(self, targets: NDArray) -> NDArray | None:
        """Compute the targets of the auxiliary "any finding" output.

        Args:
            targets: (cases, target_dim).

        Returns:
            (cases,), or None if that output would be redundant or does not apply.
        """
        return None

    @abstractmethod
    def compute_relative_logits(self, logits: NDArray, bias: NDArray) -> NDArray:
        """Express one case's outputs relative to the base rate, on the scale of the heatmap.

        Args:
            logits: The calibrated outputs, (findings,).
            bias: The outputs without image evidence, (findings,).

        Returns:
            (findings,).
        """

    @abstractmethod
    def parse_targets(self, table: Table, options: TableOptions) -> tuple[NDArray, list[str]]:
        """Read the targets from a table.

        Args:
            table: The label table.
            options: How to interpret blank and uncertain cells.

        Returns:
            The (rows, target_dim) targets, and notes on how missing values were interpreted.

        Raises:
            HeedmapError: If a column is missing or a cell is invalid.
        """

    @abstractmethod
    def format_target_cells(self, targets: NDArray) -> dict[str, list[str]]:
        """Format the targets for a manifest, as the inverse of `parse_targets`.

        Args:
            targets: (cases, target_dim).

        Returns:
            The cells by column name.
        """

    @abstractmethod
    def summarize_targets(self, targets: NDArray) -> list[tuple[str, ...]]:
        """Build the table that summarizes the targets in the terminal.

        Args:
            targets: (cases, target_dim).

        Returns:
            A header row, followed by one row per finding.
        """

    @abstractmethod
    def describe_rare_findings(
        self, targets: NDArray, count_patients: Callable, min_patient_count: int
    ) -> dict[str, str]:
        """Describe each finding that has too few patients to train on.

        Args:
            targets: (cases, target_dim).
            count_patients: Maps a (cases, findings) mask to the number of patients per finding.
            min_patient_count: The minimum number of patients.

        Returns:
            A description by finding name.
        """

    @abstractmethod
    def drop_findings(
        self, rare_findings: Collection[str], targets: NDArray
    ) -> tuple[Self, NDArray, NDArray] | None:
        """Remove findings from the task and from the targets.

        Args:
            rare_findings: The names of the findings to remove.
            targets: (cases, target_dim).

        Returns:
            The reduced task, its targets for all cases, and a (cases,) mask of the cases to keep.
            None if too few findings remain.
        """

    @abstractmethod
    def compute_strata(self, targets: NDArray) -> NDArray:
        """Assign the cases to the strata that are balanced across folds.

        Args:
            targets: (cases, target_dim).

        Returns:
            Booleans, (cases, strata). A case may be in several strata.
        """

    @abstractmethod
    def binarize_targets(self, targets: NDArray) -> NDArray:
        """Convert the targets to binary labels, for which an AUROC can be computed.

        Args:
            targets: (cases, target_dim).

        Returns:
            (cases, findings) of 1, 0 or NaN.
        """

    def compute_loss_targets(self, targets: NDArray, development_mask: NDArray) -> NDArray:
        """Transform the targets into the form that the loss functions expect.

        Args:
            targets: (cases, target_dim).
            development_mask: (cases,), the cases to which the transform may be fitted.

        Returns:
            (cases, target_dim).
        """
        return targets

    def compute_target_scaling(self, development_targets: NDArray) -> tuple[float, float]:
        """Compute the affine map from the head's outputs to the units of the targets.

        Args:
            development_targets: The targets of one fold's development cases, (cases, target_dim).

        Returns:
            The target value of an output of 0, and the change in it per unit of output.
        """
        return 0.0, 1.0

    def count_informative_cases(self, targets: NDArray) -> int:
        """Return the effective sample size, such as the number of events for survival.

        Args:
            targets: (cases, target_dim).
        """
        return len(targets)

    def compute_case_weights(self, patient_indices: NDArray) -> NDArray:
        """Compute the weight of each case in the training loss.

        Args:
            patient_indices: The patient of each case, (cases,).

        Returns:
            (cases,), in float32.
        """
        return np.ones(len(patient_indices), np.float32)

    @abstractmethod
    def compute_bias(self, loss_targets: "Tensor") -> "Tensor":
        """Compute the output for a case without any evidence.

        Args:
            loss_targets: The development cases' rows of `compute_loss_targets`.

        Returns:
            (findings,).
        """

    @abstractmethod
    def compute_loss(
        self,
        pooled_scores: "Tensor",
        loss_targets: "Tensor",
        bias: "Tensor",
        class_balance_exponent: float,
    ) -> "Tensor":
        """Compute the unreduced training loss. The caller masks unknown targets.

        Args:
            pooled_scores: The outputs without the bias, (bags, members, findings).
            loss_targets: Each member's targets, (bags, members, target_dim).
            bias: Each member's bias, (members, findings).
            class_balance_exponent: Positives are weighted by (negatives / positives) to this power.

        Returns:
            (bags, members, findings).
        """

    @abstractmethod
    def compute_validation_score(self, pooled_scores: NDArray, targets: NDArray) -> float:
        """Compute the metric that early stopping maximizes.

        Args:
            pooled_scores: Uncalibrated outputs without the bias, (cases, findings).
            targets: (cases, target_dim).
        """

    @abstractmethod
    def compute_calibration_loss(self, logits: "Tensor", loss_targets: "Tensor") -> "Tensor":
        """Compute the negative log-likelihood that calibration minimizes.

        Args:
            logits: Outputs including the bias, (cases, findings).
            loss_targets: (cases, target_dim), from `compute_loss_targets`.

        Returns:
            A scalar, summed over the cases with known targets.
        """

    @abstractmethod
    def compute_thresholds(
        self, outputs: "Tensor", validation_targets: "Tensor", development_targets: "Tensor"
    ) -> "Tensor":
        """Compute the decision thresholds of a fold.

        Args:
            outputs: The calibrated outputs of the validation cases, (cases, findings).
            validation_targets: Their targets, (cases, target_dim).
            development_targets: The targets of all the fold's development cases.

        Returns:
            (findings,), on the scale of the estimates.
        """

    def compute_interval_half_width(self, outputs: NDArray, validation_targets: NDArray) -> float:
        """Return the half-width of a calibrated prediction interval, or 0 if the task has none.

        Args:
            outputs: The calibrated outputs of the validation cases, (cases, findings).
            validation_targets: Their targets, (cases, target_dim).
        """
        return 0.0

    @abstractmethod
    def compute_estimates(self, logits: NDArray) -> NDArray:
        """Convert outputs to the probabilities or values that are reported.

        Args:
            logits: Calibrated outputs, (..., findings).

        Returns:
            Estimates of the same shape.
        """

    @abstractmethod
    def make_decision(
        self, estimate: NDArray, samples: NDArray, threshold: NDArray, interval_half_width: float
    ) -> Decision:
        """Compute the interval and the calls of one case.

        Args:
            estimate: (findings,).
            samples: The estimates of all members and attention samples, (samples, findings).
            threshold: (findings,), from `compute_thresholds`.
            interval_half_width: From `compute_interval_half_width`.
        """

    def apply_ood_abstention(self, decision: Decision) -> Decision:
        """Return the decision for an out-of-distribution case, whose calls are all "uncertain".

        Args:
            decision: The result of `make_decision`.
        """
        return decision._replace(call=np.full(len(self.findings), "uncertain"))

    def apply_chance_level_abstention(self, calls: NDArray) -> NDArray:
        """Return the calls with "uncertain" for each finding in `chance_level_findings`.

        Args:
            calls: (..., findings).
        """
        is_chance_level = [name in self.chance_level_findings for name in self.findings]
        return np.where(is_chance_level, "uncertain", calls)

    def score_label_errors(self, predictions: LabeledPredictions) -> NDArray:
        """Score how strongly the predictions contradict each label.

        Args:
            predictions: The predictions and their labels.

        Returns:
            (cases, findings). A score above 1 indicates a suspected label error.
        """
        return np.zeros(predictions.estimate.shape)

    @abstractmethod
    def compute_descriptive_statistics(self, predictions: LabeledPredictions) -> dict[str, Any]:
        """Compute the entries of `metrics.json` that have no confidence interval.

        Args:
            predictions: The predictions and their labels.

        Returns:
            JSON-serializable entries, with per-finding statistics under "findings".
        """


def compute_sample_interval(estimate: NDArray, samples: NDArray) -> tuple[NDArray, NDArray]:
    """Return the 5th and 95th percentiles of `samples`, widened to contain `estimate`."""
    sorted_samples, tail_count = np.sort(samples, axis=0), len(samples) // 20
    return np.minimum(sorted_samples[tail_count], estimate), np.maximum(
        sorted_samples[-1 - tail_count], estimate
    )
