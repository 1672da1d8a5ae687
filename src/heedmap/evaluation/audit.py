"""The audit: problems in the dataset or the model that may invalidate the metrics."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heedmap.results.store import ResultsInfo
from heedmap.storage.csv_files import open_csv_writer
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.utils.text import format_count, quote_names

_MAX_LABEL_ERRORS = 50
_CSV_COLUMNS = ("check", "subject", "case", "finding", "label", "value")


def build_audit(
    info: ResultsInfo,
    case_ids: NDArray,
    predictions: LabeledPredictions,
    metrics: Mapping[str, Any],
) -> dict[str, list]:
    """Extend the training audit with suspected label errors and chance-level findings.

    Args:
        case_ids: (cases,), in the row order of `predictions`.
        metrics: The result of `compute_metrics` for `predictions`.

    Returns:
        The entries of each check, by its name. Checks without entries are omitted.
    """
    task = info.task
    has_skill = [
        finding_metrics["beats_chance"] and finding not in task.chance_level_findings
        for finding, finding_metrics in metrics["findings"].items()
    ]
    error_scores = task.score_label_errors(predictions) * has_skill
    rows = np.argsort(-error_scores.max(1), kind="stable")[:_MAX_LABEL_ERRORS]
    label_errors = [
        {
            "case": case_ids[row],
            "finding": task.findings[column],
            "label": float(predictions.labels[row, column]),
            "estimate": float(predictions.estimate[row, column]),
        }
        for row, column in zip(rows, error_scores[rows].argmax(1), strict=True)
        if error_scores[row, column] > 1
    ]
    audit: dict[str, list] = {
        **info.audit,
        "mislabelled": label_errors,
        "at_chance": task.chance_level_findings,
    }
    return {check: entries for check, entries in audit.items() if entries}


def describe_audit(
    audit: Mapping[str, list], *, has_covariates: bool = False
) -> dict[str, list[str]]:
    """Return the messages of each check that has entries in `audit`, by the check's name."""
    lines: dict[str, list[str]] = {}
    if findings := audit.get("at_chance"):
        lines["at_chance"] = [
            describe_chance_level_findings(findings, has_covariates=has_covariates)
        ]
    if confounded_findings := audit.get("site_confounding"):
        lines["site_confounding"] = [describe_site_confounding(confounded_findings)]
    if shortcuts := audit.get("shortcuts"):
        lines["shortcuts"] = _describe_shortcuts(shortcuts)
    if duplicate_groups := audit.get("duplicates"):
        lines["duplicates"] = [_describe_duplicates(duplicate_groups)]
    if label_errors := audit.get("mislabelled"):
        case_ids = [entry["case"] for entry in label_errors]
        lines["mislabelled"] = [
            f"Possible label errors: {format_count(len(case_ids), 'case')}, such as "
            f"{quote_names(case_ids)}. Review these labels, which disagree most with the "
            "predictions."
        ]
    return lines


def _describe_shortcuts(shortcuts: Sequence[Mapping[str, Any]]) -> list[str]:
    findings_by_variable: dict[str, list[str]] = {}
    for shortcut in shortcuts:
        description = f"{quote_names([shortcut['finding']])} (AUROC {shortcut['auroc']:.2f})"
        findings_by_variable.setdefault(shortcut["trait"], []).append(description)
    lines = []
    for variable, findings in findings_by_variable.items():
        remainder = f" and {len(findings) - 3} more" if len(findings) > 3 else ""
        lines.append(
            f"{variable[0].upper()}{variable[1:]} alone predicts "
            f"{', '.join(findings[:3])}{remainder}. "
            "If it is visible in the scans, the model may use it as a shortcut."
        )
    return lines


def _describe_duplicates(groups: Sequence[Mapping[str, Any]]) -> str:
    case_count = sum(len(group["cases"]) for group in groups)
    conflict_count = sum(group["conflict"] for group in groups)
    conflicts = f", {conflict_count:,} with conflicting labels" if conflict_count else ""
    return (
        f"{format_count(case_count, 'case')} are near-duplicates, in "
        f"{format_count(len(groups), 'group')}{conflicts}, such as "
        f"{quote_names(groups[0]['cases'])}. No group is split between training and test sets."
    )


def describe_chance_level_findings(findings: list[str], *, has_covariates: bool) -> str:
    reference = " (for this model, not better than the covariates alone)" if has_covariates else ""
    return (
        f"Not better than chance in validation{reference}: {quote_names(findings, 20)}. "
        "No confident calls are made, and the heatmaps and probabilities are unreliable."
    )


def describe_site_confounding(entries: Sequence[Mapping[str, Any]]) -> str:
    findings = quote_names(entry["finding"] for entry in entries)
    return (
        f"Labels are confounded with site for {findings}: site alone has an AUROC of "
        f"{entries[0]['auroc']:.2f}. The two effects cannot be separated in this cohort, so "
        "patient-level cross-validation may overestimate performance, and site-held-out "
        "cross-validation may underestimate it."
    )


def write_audit(path: Path, audit: Mapping[str, list]) -> None:
    """Write `audit.csv` from the result of `build_audit`."""
    with open_csv_writer(path, _CSV_COLUMNS) as write_row:
        for finding in audit.get("at_chance", ()):
            write_row(["at chance", "", "", finding, "", ""])
        for entry in audit.get("site_confounding", ()):
            write_row(["site confounding", "site", "", entry["finding"], "", entry["auroc"]])
        for entry in audit.get("shortcuts", ()):
            write_row(["shortcut", entry["trait"], "", entry["finding"], "", entry["auroc"]])
        for group_id, group in enumerate(audit.get("duplicates", ()), 1):
            check = "conflicting duplicates" if group["conflict"] else "duplicates"
            for case_id, label in zip(group["cases"], group["labels"], strict=True):
                write_row([check, f"group {group_id}", case_id, "", label, ""])
        for entry in audit.get("mislabelled", ()):
            write_row(["mislabelled", "", *entry.values()])
