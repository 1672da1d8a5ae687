"""Recalibration of a trained model's outputs and thresholds on new cases."""

import copy
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import betainc, betaincinv

from heedmap.model.fold import Fold
from heedmap.tasks import Task
from heedmap.training.calibration import fit_calibration
from heedmap.utils.errors import HeedmapError
from heedmap.utils.text import format_count, quote_names


class OperatingPoint(NamedTuple):
    """A target value for the "sensitivity" or the "specificity" of the calls."""

    metric: str
    target_value: float

    @classmethod
    def from_options(
        cls, sensitivity: float | None, specificity: float | None
    ) -> "OperatingPoint | None":
        values_by_metric = {"sensitivity": sensitivity, "specificity": specificity}
        points = [
            cls(metric, value) for metric, value in values_by_metric.items() if value is not None
        ]
        if len(points) > 1:
            raise HeedmapError(
                "expected either --sensitivity or --specificity, got both. "
                "A single threshold determines both metrics."
            )
        for metric, value in points:
            if not 0 < value < 1:
                raise HeedmapError(
                    f"--{metric}: expected a fraction between 0 and 1, such as 0.95, got {value:g}."
                )
        return points[0] if points else None

    def __str__(self) -> str:
        return f"{100 * self.target_value:.4g}% {self.metric}"

    @property
    def label(self) -> int:
        """The label of the cases on which the metric is measured."""
        return int(self.metric == "sensitivity")

    def count_allowed_errors(self, case_count: int) -> int:
        """Return how many of the cases may be misclassified for new cases to reach the target."""
        return max(0, math.floor((1 - self.target_value) * (case_count + 1) + 1e-9) - 1)

    def compute_threshold(self, logits: NDArray, labels: NDArray) -> float:
        """Return the logit midway between the last case that must be correct and the next case."""
        sign = 1 if self.label else -1
        sorted_logits = np.sort(sign * logits[labels == self.label])
        boundary_logit = sorted_logits[self.count_allowed_errors(len(sorted_logits))]
        known_logits = sign * logits[~np.isnan(labels)]
        next_logit = known_logits[known_logits < boundary_logit].max(initial=boundary_logit - 1)
        return float(sign * (boundary_logit + next_logit) / 2)

    def describe_expected_performance(
        self, finding: str, case_count: int, patient_count: int
    ) -> str:
        """Describe the metric on new cases, from the beta distribution of an order statistic."""
        expected_error_rank = (
            (self.count_allowed_errors(case_count) + 1) * (patient_count + 1) / (case_count + 1)
        )
        beta_parameters = patient_count + 1 - expected_error_rank, expected_error_rank
        low, high = betaincinv(*beta_parameters, [0.025, 0.975])
        required_count = math.ceil(self.target_value / (1 - self.target_value) - 1e-9)
        success_probability = 1 - betainc(*beta_parameters, self.target_value)
        patient_noun = "positive patient" if self.label else "negative patient"
        description = (
            f"The threshold of {quote_names([finding])} is set for {self}, using "
            f"{format_count(patient_count, patient_noun)}. On new cases from the same population, "
            f"expect {low:.0%} to {high:.0%} (95% interval); the probability of reaching the "
            f"target is {success_probability:.0%}."
        )
        if patient_count < required_count:
            description += f" Too few patients: the target needs at least {required_count:,}."
        return description


class Recalibration(NamedTuple):
    """Maps a logit to `bias` + `offset` + `gain` × (logit − `original_bias`).

    Attributes:
        is_fitted: (findings,), false for findings without labels, which are left unchanged.
    """

    original_bias: torch.Tensor
    bias: torch.Tensor
    gain: torch.Tensor
    offset: torch.Tensor
    threshold: torch.Tensor
    interval_half_width: float
    is_fitted: torch.Tensor

    @classmethod
    def from_logits(
        cls,
        task: Task,
        original_bias: NDArray,
        logits: NDArray,
        targets: NDArray,
        operating_point: OperatingPoint | None,
    ) -> "Recalibration":
        """Fit to (cases, findings) `logits` from a model whose bias is `original_bias`."""
        output_offset, output_scale = task.compute_target_scaling(targets)
        loss_targets = torch.from_numpy(
            task.compute_loss_targets(targets, np.ones(len(targets), bool))
        )
        pooled_scores = torch.from_numpy(logits - original_bias).float()
        bias = task.compute_bias(loss_targets)
        no_covariates = pooled_scores[:, :0].double(), torch.zeros(0, len(bias))
        gain, offset, _ = fit_calibration(
            task, pooled_scores / output_scale, loss_targets, bias, *no_covariates
        )
        bias = output_offset + output_scale * bias
        offset = output_scale * offset
        target_tensor = torch.from_numpy(targets).float()
        outputs = bias + offset + gain * pooled_scores
        threshold = task.compute_thresholds(outputs, target_tensor, target_tensor).double()
        is_fitted = ~target_tensor[:, : len(bias)].isnan().all(0)
        if operating_point:
            for column, labels in enumerate(targets.T):
                if (labels == operating_point.label).any():
                    finding_logits = outputs[:, column].double().numpy()
                    logit = operating_point.compute_threshold(finding_logits, labels)
                    threshold[column] = float(task.compute_estimates(np.array(logit)))
        interval_half_width = task.compute_interval_half_width(outputs.numpy(), targets)
        return cls(
            torch.from_numpy(original_bias).float(),
            bias,
            gain,
            offset,
            threshold.float(),
            interval_half_width,
            is_fitted,
        )

    def apply_to_fold(self, fold: Fold) -> Fold:
        recalibrated = copy.deepcopy(fold)
        gain = self.gain.where(self.is_fitted, 1)
        values_by_name = {
            "bias": self.bias + gain * (fold.bias - self.original_bias),
            "gain": gain * fold.gain,
            "offset": self.offset + gain * fold.offset,
            "threshold": self.threshold,
        }
        for name, values in values_by_name.items():
            setattr(recalibrated, name, values.where(self.is_fitted, getattr(fold, name)))
        recalibrated.interval_half_width = self.interval_half_width
        if fold.covariate_model:
            recalibrated.covariate_model = replace(
                fold.covariate_model, weights=fold.covariate_model.weights * gain.numpy()
            )
        return recalibrated
