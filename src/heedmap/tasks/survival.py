"""Survival analysis. Targets are (cases, 2): the time, and 1 for an event or 0 for censoring."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from heedmap.io.tables import headers
from heedmap.io.tables.numbers import format_number
from heedmap.io.tables.survival_labels import read_survival_labels
from heedmap.io.tables.table import Table
from heedmap.options import DatasetOptions, TableOptions
from heedmap.tasks.continuous import ContinuousTask, encode_quantile_bins
from heedmap.tasks.hazards import (
    compute_concordance_index,
    compute_kaplan_meier,
    compute_log_rank_p_value,
    estimate_cumulative_hazard,
)
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.tasks.task import Decision, TaskDescription, compute_sample_interval
from heedmap.utils.text import format_count, quote_names

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SurvivalTask(ContinuousTask):
    """Predicts one output, the log relative hazard, which is named after the event column."""

    name = "survival"
    output_noun = "event"
    ground_truth_columns = "time", "event"
    report_view = "survival"
    estimate_title = "Log relative hazard"
    summary_metrics = ("c_index",)
    skill_metric = "c_index"
    description = TaskDescription(
        "rank cases by the hazard of {}",
        "the negative log-likelihood of a proportional hazards model with a Nelson–Aalen baseline, "
        "with equal weight per patient",
        "C-index",
        "Risk scores were rescaled on the validation patients by maximizing the Cox partial "
        "likelihood, and risk groups were split at their median score.",
    )
    score_meaning = "0 is the baseline hazard; +1 is 3 times that, +3 is 20 times."
    learning_rate_scale = 0.2  # Event times are noisy targets, which the head overfits quickly.
    setting_keys: ClassVar[Mapping[str, str]] = {"time_column": "time"}
    time_column: str = ""

    @classmethod
    def from_options(cls, table: Table, options: DatasetOptions) -> Self | None:
        if not (options.time and options.event):
            return None
        time_column = table.require_column(options.time, "--time")
        return cls((table.require_column(options.event, "--event"),), time_column=time_column)

    @property
    def target_columns(self) -> list[str]:
        return [self.time_column, *self.findings]

    def describe_target_columns(self) -> str:
        return (
            f"times in column {quote_names([self.time_column])}, "
            f"and events in {quote_names(self.findings)}"
        )

    def format_targets(self, targets: NDArray) -> str:
        time, event = targets.tolist()
        if np.isnan(time):
            return ""
        return f"{'event' if event else 'censored'} at {format_number(time)}"

    def parse_targets(self, table: Table, options: TableOptions) -> tuple[NDArray, list[str]]:
        time_column = table.require_column(self.time_column, "--time")
        event_column = table.require_column(self.findings[0], "--event")
        targets = read_survival_labels(table, time_column, event_column)
        is_incomplete = np.isnan(targets).any(1)
        targets[is_incomplete] = np.nan
        notes = []
        if incomplete_count := int(is_incomplete.sum()):
            rows = format_count(incomplete_count, "row")
            notes.append(f"Unknown outcome: {rows} without a time or an event indicator.")
        return targets, notes

    def format_target_cells(self, targets: NDArray) -> dict[str, list[str]]:
        columns = super().format_target_cells(targets)
        if headers.is_censoring(name := self.findings[0]):  # 1 and 0 would be ambiguous.
            words_by_cell = {"1": "event", "0": "censored", "": ""}
            columns[name] = [words_by_cell[cell] for cell in columns[name]]
        return columns

    def summarize_targets(self, targets: NDArray) -> list[tuple[str, ...]]:
        events = targets[:, 1]
        counts = (f"{flags.sum():,}" for flags in (events == 1, events == 0, np.isnan(events)))
        return [(self.output_noun, "observed", "censored", "unknown"), (*self.findings, *counts)]

    def describe_rare_findings(
        self, targets: NDArray, count_patients: Callable, min_patient_count: int
    ) -> dict[str, str]:
        (patient_count,) = count_patients(targets[:, 1:] == 1)
        description = (
            f"{quote_names(self.findings)} is observed in {format_count(patient_count, 'patient')}"
        )
        return {self.findings[0]: description} if patient_count < min_patient_count else {}

    def compute_strata(self, targets: NDArray) -> NDArray:
        times, events = targets.T
        times_by_status = [np.where(events == status, times, np.nan) for status in (1, 0)]
        return np.hstack([encode_quantile_bins(values, 2) for values in times_by_status])

    def binarize_targets(self, targets: NDArray) -> NDArray:
        """Return whether the event occurred by the median event time, NaN if censored by then."""
        times, events = targets.T
        median_event_time = np.median(times[events == 1])
        return np.select([times > median_event_time, events == 1], [0, 1], np.nan)[:, None]

    def compute_loss_targets(self, targets: NDArray, development_mask: NDArray) -> NDArray:
        """Replace each time with the development cases' cumulative hazard at that time."""
        is_known = ~np.isnan(targets[:, 0])
        times, events = targets[development_mask & is_known].T
        hazard = np.where(
            is_known, estimate_cumulative_hazard(times, events, targets[:, 0]), np.nan
        )
        return np.column_stack([hazard, targets[:, 1]]).astype(np.float32)

    def count_informative_cases(self, targets: NDArray) -> int:
        return int(np.nansum(targets[:, 1]))

    def compute_case_weights(self, patient_indices: NDArray) -> NDArray:
        return (1 / np.bincount(patient_indices)[patient_indices]).astype(np.float32)

    def compute_loss(
        self,
        pooled_scores: "Tensor",
        loss_targets: "Tensor",
        bias: "Tensor",
        class_balance_exponent: float,
    ) -> "Tensor":
        """Compute the proportional hazards loss with a fixed baseline, which needs no risk sets."""
        hazard, event = loss_targets.nan_to_num().split(1, dim=-1)
        return hazard * pooled_scores.clamp(max=10).exp() - event * pooled_scores

    def compute_validation_score(self, pooled_scores: NDArray, targets: NDArray) -> float:
        is_known = ~np.isnan(targets[:, 0])
        c_index = compute_concordance_index(pooled_scores[is_known, 0], *targets[is_known].T)[0]
        return float(np.nan_to_num(c_index, nan=0.5))

    def compute_calibration_loss(self, logits: "Tensor", loss_targets: "Tensor") -> "Tensor":
        """Return the negative log Cox partial likelihood, with Breslow's method for ties."""
        import torch

        is_known = ~loss_targets[:, 0].isnan()
        negated_times, order = (-loss_targets[is_known, 0]).sort()
        risk, event = logits[is_known, 0][order], loss_targets[is_known, 1][order]
        risk_set_ends = torch.searchsorted(negated_times, negated_times, right=True) - 1
        return (event * (risk.logcumsumexp(0)[risk_set_ends] - risk)).sum()

    def compute_thresholds(
        self, outputs: "Tensor", validation_targets: "Tensor", development_targets: "Tensor"
    ) -> "Tensor":
        return outputs.median(0).values

    def make_decision(
        self, estimate: NDArray, samples: NDArray, threshold: NDArray, interval_half_width: float
    ) -> Decision:
        low, high = compute_sample_interval(estimate, samples)
        conditions = [low >= threshold, high < threshold]
        return Decision(low, high, np.select(conditions, ["high", "low"], "uncertain"))

    def compute_descriptive_statistics(self, predictions: LabeledPredictions) -> dict[str, Any]:
        rows, risk, threshold = aggregate_by_patient(predictions)
        times, events = predictions.labels[rows].T
        is_high_risk = risk >= threshold
        risk_groups = {}
        for name, mask in (("high", is_high_risk), ("low", ~is_high_risk)):
            curve_times, survival = _compute_survival_curve(times[mask], events[mask])
            risk_groups[name] = {
                "patients": int(mask.sum()),
                "events": int(events[mask].sum()),
                "time": curve_times,
                "survival": survival,
            }
        statistics = {
            "events": int(events.sum()),
            "known": len(rows),
            "risk_groups": risk_groups,
            "log_rank_p": compute_log_rank_p_value(times, events, is_high_risk),
        }
        return {"findings": {self.findings[0]: statistics}}


def aggregate_by_patient(predictions: LabeledPredictions) -> tuple[NDArray, NDArray, NDArray]:
    """Return one row index per patient with a known outcome, and their mean risk and threshold."""
    known_rows = np.flatnonzero(~np.isnan(predictions.labels[:, 0]))
    keys = np.column_stack([predictions.patients, predictions.labels])[known_rows]
    _, first_positions, patient_indices = np.unique(
        keys, axis=0, return_index=True, return_inverse=True
    )
    risk, threshold = (
        np.bincount(patient_indices, values[known_rows, 0]) / np.bincount(patient_indices)
        for values in (predictions.estimate, predictions.threshold)
    )
    return known_rows[first_positions], risk, threshold


def _compute_survival_curve(times: NDArray, events: NDArray) -> tuple[list[float], list[float]]:
    """Return the times and values of a Kaplan–Meier curve at each drop and at its end."""
    unique_times, survival = compute_kaplan_meier(times, events)
    is_retained = (np.diff(survival, prepend=1) < 0) | (unique_times == unique_times.max(initial=0))
    return unique_times[is_retained].tolist(), survival[is_retained].round(6).tolist()
