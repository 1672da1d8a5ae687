"""Assembly of `metrics.json` from a results directory and its ground truth."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heedmap.evaluation.audit import build_audit
from heedmap.evaluation.bootstrap import compute_paired_difference, is_interval
from heedmap.evaluation.localization import compute_localization_metrics
from heedmap.evaluation.measurement import bootstrap_metrics, compute_metrics
from heedmap.evaluation.metrics import list_metric_names
from heedmap.results.ground_truth import GroundTruth
from heedmap.results.prediction_table import PredictionTable
from heedmap.results.store import StoredResults
from heedmap.tasks import Task
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.utils.text import format_count, quote_names

SITE_HELD_OUT_KEY = "unseen_sites"
LINEAR_PROBE_KEY = "linear_probe"
UNCHECKED_OVERLAP_NOTE = (
    "The model's validation directory is missing, so overlap with its training set could not "
    "be checked. The metrics are in-sample for any case that it was trained on."
)


def score_results(
    results: StoredResults,
    ground_truth: GroundTruth,
    notes: list[str],
    subgroups_by_case: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Return the content of `metrics.json`, for the cases that have targets.

    Args:
        notes: Messages to store under "notes", before those that scoring adds.
        subgroups_by_case: The subgroup name of each case id, to add metrics per subgroup.
    """
    table, info = results.table, results.info
    notes = [*notes]
    row_masks = build_evaluation_masks(results, ground_truth)
    split_metrics = [
        _score_split(results, ground_truth, mask, subgroups_by_case) for mask in row_masks
    ]
    metrics = split_metrics[0].copy()
    if table.has_overlapping_splits:
        notes.append("The splits' test sets overlap, so each split is evaluated separately.")
        split_names = (info.folds[table.folds[mask][0]] for mask in row_masks)
        metrics["splits"] = dict(zip(split_names, split_metrics, strict=True))
    if site_metrics := _score_held_out_sites(results, ground_truth):
        metrics[SITE_HELD_OUT_KEY] = site_metrics
    is_training_patient = _find_training_patients(results, ground_truth)
    if is_training_patient[row_masks[0]].any():
        metrics["in_sample"] = True
        notes.append(
            "In-sample metrics: all these patients were in the training set, so the values are "
            "optimistically biased. Report the metrics in the model's validation directory."
        )
    elif is_training_patient.any():
        notes.append(
            f"Excluded: {format_count(is_training_patient.sum(), 'case')} of patients who were in "
            f"the training set, such as {quote_names(table.case_ids[is_training_patient])}."
        )
    if not info.is_overlap_checked:
        notes.append(UNCHECKED_OVERLAP_NOTE)
    predictions = select_labeled_predictions(table, info.thresholds, ground_truth, row_masks[0])
    audit = build_audit(info, table.case_ids[row_masks[0]], predictions, metrics)
    return metrics | {"audit": audit, "notes": notes}


def _score_held_out_sites(results: StoredResults, ground_truth: GroundTruth) -> dict[str, Any]:
    """Return the metrics of site-held-out cross-validation, or {} if it has no labeled cases."""
    table, info = results.checks.get(SITE_HELD_OUT_KEY), results.info
    if not table or not (row_mask := _find_labeled_rows(table, ground_truth)).any():
        return {}
    thresholds = info.checks[SITE_HELD_OUT_KEY]
    predictions = select_labeled_predictions(table, thresholds, ground_truth, row_mask)
    sites = np.array([info.sites[case_id] for case_id in table.case_ids[row_mask]])
    # Resampling both sites and patients counts the patient variance twice, which already is the
    # correction for cross-validation.
    return compute_metrics(info.task, replace(predictions, sites=sites, is_cross_validated=False))


def build_evaluation_masks(results: StoredResults, ground_truth: GroundTruth) -> list[NDArray]:
    """Return a mask of the table rows to evaluate, or one per split if the test sets overlap.

    Rows without targets are excluded. So are those of the model's training patients, unless that
    would leave no row.
    """
    table = results.table
    row_mask = _find_labeled_rows(table, ground_truth)
    test_mask = row_mask & ~_find_training_patients(results, ground_truth)
    if test_mask.any():
        row_mask = test_mask
    folds = np.unique(table.folds[row_mask]) if table.has_overlapping_splits else ()
    return [row_mask & (table.folds == fold) for fold in folds] or [row_mask]


def _find_training_patients(results: StoredResults, ground_truth: GroundTruth) -> NDArray:
    """Return a mask of the labeled rows whose patient has a case in the model's training set."""
    targets, patients = ground_truth.targets, ground_truth.patients
    training_patients = {patients[case_id] for case_id in results.info.seen if case_id in targets}
    case_ids = results.table.case_ids
    return np.array(
        [case_id in targets and patients[case_id] in training_patients for case_id in case_ids]
    )


def select_labeled_predictions(
    table: PredictionTable, thresholds: list[list[float]], ground_truth: GroundTruth, rows: NDArray
) -> LabeledPredictions:
    """Join rows of `table` with their targets and patients.

    Args:
        thresholds: (folds, findings), the decision thresholds.
        rows: A boolean mask or indices. Every selected case must have targets.
    """
    case_ids, folds = table.case_ids[rows], table.folds[rows]
    return LabeledPredictions(
        table.probability[rows],
        table.low[rows],
        table.high[rows],
        threshold=np.array(thresholds)[folds],
        call=table.call[rows],
        labels=np.array([ground_truth.targets[case_id] for case_id in case_ids], float),
        patients=np.array([ground_truth.patients[case_id] for case_id in case_ids]),
        folds=folds,
        covariate_estimate=table.covariate_estimate[rows] if table.has_covariates else None,
        is_cross_validated=len(np.unique(folds)) > 1,
    )


def find_chance_level_findings(
    task: Task, table: PredictionTable, thresholds: list[list[float]]
) -> list[str]:
    """Return the findings that are not better than chance, using the first row of each case.

    Args:
        thresholds: (folds, findings), the decision thresholds.
    """
    rows = np.sort(np.unique(table.case_ids, return_index=True)[1])
    predictions = select_labeled_predictions(table, thresholds, GroundTruth.from_table(table), rows)
    metrics_by_finding = compute_metrics(task, predictions)["findings"]
    return [name for name, metrics in metrics_by_finding.items() if not metrics["beats_chance"]]


def summarize_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics to store with a model: counts and intervals, but no patient-level data."""
    summary = {
        name: entry
        for name, entry in metrics.items()
        if isinstance(entry, int) or is_interval(entry)
    }
    for name in ("mean", SITE_HELD_OUT_KEY):
        if name in metrics:
            summary[name] = summarize_metrics(metrics[name])
    if "findings" in metrics:
        summary["findings"] = {
            finding: summarize_metrics(finding_metrics)
            for finding, finding_metrics in metrics["findings"].items()
        }
    return summary


def _find_labeled_rows(table: PredictionTable, ground_truth: GroundTruth) -> NDArray:
    return np.array([case_id in ground_truth.targets for case_id in table.case_ids])


def _score_split(
    results: StoredResults,
    ground_truth: GroundTruth,
    row_mask: NDArray,
    subgroups_by_case: Mapping[str, str] | None,
) -> dict[str, Any]:
    table, info, task = results.table, results.info, results.info.task
    predictions = select_labeled_predictions(table, info.thresholds, ground_truth, row_mask)
    case_ids = table.case_ids[row_mask]
    # A case's evidence is stored only for the first split that tests it.
    if not (table.has_overlapping_splits and table.folds[row_mask].any()):
        localization = compute_localization_metrics(
            results, case_ids, predictions.patients, ground_truth.annotations
        )
        predictions = replace(predictions, localization_by_metric=localization)
    distributions = bootstrap_metrics(task, predictions)
    metrics = compute_metrics(task, predictions, distributions)
    baselines = {
        name: select_labeled_predictions(baseline_table, info.checks[name], ground_truth, row_mask)
        for name, baseline_table in results.checks.items()
        if name != SITE_HELD_OUT_KEY
    }
    if covariate_predictions := predictions.to_covariate_baseline():
        baselines["covariates"] = covariate_predictions
    primary_metric = task.summary_metrics[0]
    primary_key = "mean", primary_metric
    for name, baseline in baselines.items():
        baseline_distributions = bootstrap_metrics(task, baseline)
        baseline_metrics = compute_metrics(task, baseline, baseline_distributions)
        if primary_key in distributions:
            difference = compute_paired_difference(
                baseline_distributions[primary_key], distributions[primary_key]
            )
            baseline_metrics["paired"] = {"metric": primary_metric} | difference
        metrics.setdefault("baselines", {})[name] = baseline_metrics
    if "covariates" in baselines:
        _remove_call_metrics(metrics["baselines"]["covariates"])
    if subgroups_by_case:
        subgroups = np.array(
            [subgroups_by_case.get(case_id, "unknown") for case_id in case_ids], object
        )
        metrics["by"] = {
            name: compute_metrics(task, predictions.select_rows(subgroups == name))
            for name in dict.fromkeys([*subgroups_by_case.values(), "unknown"])
            if name in subgroups
        }
    return metrics


def _remove_call_metrics(metrics: dict[str, Any]) -> None:
    """Remove the metrics of intervals, calls and risk groups from the covariate baseline's.

    That baseline has only estimates, so these entries would describe the full model.
    """
    for section in (metrics, metrics["mean"], *metrics["findings"].values()):
        for name in ("doubt", *list_metric_names("calls"), "risk_groups", "log_rank_p"):
            section.pop(name, None)
