"""Builds `index.html`: the cohort's metrics, and the table that links to each case."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from heedmap.annotations.annotations import Annotations
from heedmap.evaluation.audit import describe_audit, describe_chance_level_findings
from heedmap.evaluation.curves import Curves
from heedmap.evaluation.evaluation import EMPTY_EVALUATION, Evaluation
from heedmap.evaluation.scoring import SITE_HELD_OUT_KEY
from heedmap.io.tables.cells import is_normal_class
from heedmap.layouts import LAYOUTS
from heedmap.report.annotation_editor import build_editor_data, stack_targets
from heedmap.report.color_scales import get_layer_scales
from heedmap.report.methods import describe_methods
from heedmap.report.overlays import Contour, trace_mask_contours
from heedmap.report.pages import CohortView, render_page
from heedmap.report.paper import PAPER_DIRECTORY, write_paper
from heedmap.report.terminal import list_performance_warnings
from heedmap.results.ground_truth import GroundTruth
from heedmap.results.previews import get_script_path
from heedmap.results.store import StoredResults
from heedmap.utils.files import write_file
from heedmap.utils.text import format_count

INDEX_FILENAME = "index.html"

# These encodings must match CALLS and LABELS in cohort.js.
_CALLS = ["negative", "uncertain", "positive", "low", "high", ""]
_UNKNOWN_LABEL = 2


def write_report(
    directory: Path,
    results: StoredResults,
    evaluation: Evaluation = EMPTY_EVALUATION,
    plot_formats: Sequence[str] = ("svg",),
) -> None:
    """Write `index.html` to `directory`, and `paper/` if `evaluation` has metrics."""
    if evaluation.metrics:
        write_paper(
            directory / PAPER_DIRECTORY,
            results,
            evaluation.metrics,
            evaluation.curves[0],
            plot_formats,
        )
    write_file(directory / INDEX_FILENAME, _render_report(results, evaluation, case_scripts=None))


def render_standalone_page(results: StoredResults) -> str:
    """Return a self-contained report with embedded case scripts, for a few unlabeled cases."""
    paths = (results.folder / get_script_path(case_id) for case_id in results.evidence_files)
    case_scripts = [path.read_text(encoding="utf-8") for path in paths if path.exists()]
    return _render_report(results, EMPTY_EVALUATION, case_scripts=case_scripts)


def _render_report(
    results: StoredResults, evaluation: Evaluation, case_scripts: list[str] | None
) -> str:
    ground_truth, metrics, curves = evaluation
    info = results.info
    report_type = "validation" if info.validation else "predictions"
    methods_text = describe_methods(results, metrics) if metrics else info.card.get("methods", "")
    return render_page(
        _build_cohort_view(results, ground_truth, metrics, curves),
        get_layer_scales(info.task),
        title=f"{info.model.get('name', 'heedmap')}: {report_type}",
        summary_items=_list_summary_items(results),
        notes=_list_notes(results, metrics),
        failures=results.failed,
        methods_text=methods_text,
        case_scripts=case_scripts,
    )


def _list_notes(results: StoredResults, metrics: dict[str, Any]) -> list[str]:
    """Return warnings and notes, without duplicates and without lines that the audit shows."""
    info = results.info
    audit = metrics.get("audit", {})
    available_metrics = metrics or info.card.get("figures")
    warnings = list_performance_warnings(info.task, available_metrics) if available_metrics else []
    if info.task.chance_level_findings and not audit:
        warnings.append(
            describe_chance_level_findings(
                info.task.chance_level_findings, has_covariates=results.table.has_covariates
            )
        )
    audit_lines = describe_audit(audit).get("site_confounding", ())
    card_notes = (note for note in info.card.get("notes", ()) if note not in audit_lines)
    return list(dict.fromkeys([*warnings, *info.notes, *card_notes, *metrics.get("notes", ())]))


def _list_summary_items(results: StoredResults) -> list[str]:
    info = results.info
    items = [format_count(len(results.evidence_files), LAYOUTS[info.kind].display_name)]
    if info.exclusive:
        items.append(f"{len(info.findings)} mutually exclusive classes")
    else:
        items.append(format_count(len(info.findings), info.task.output_noun))
    if info.validation and info.is_overlap_checked:
        items.append("each case predicted out of fold")
    items += [f"{key} {info.model[key]}" for key in ("encoder", "pooling") if info.model.get(key)]
    return items


def _build_cohort_view(
    results: StoredResults,
    ground_truth: GroundTruth,
    metrics: dict[str, Any],
    curves_by_split: Sequence[Curves],
) -> CohortView:
    info, table = results.info, results.table
    evidence_files = results.evidence_files
    is_value_task = info.task.estimate_kind == "value"
    targets = stack_targets(results, ground_truth, table.case_ids)
    audit = metrics.get("audit", {})
    return CohortView(
        findings=info.findings,
        case_ids=table.case_ids.tolist(),
        script_paths=[
            get_script_path(case_id) if evidence_files[case_id] else ""
            for case_id in table.case_ids
        ],
        estimates=table.probability,
        is_exclusive=info.exclusive,
        estimate_title=info.task.estimate_title,
        task=info.task.report_view,
        is_normal_class=[*map(is_normal_class, info.findings)],
        target_texts=[*map(info.task.format_targets, targets)] if is_value_task else (),
        low=table.low,
        high=table.high,
        calls=(table.call[..., None] == _CALLS).argmax(2),
        labels=() if is_value_task else np.nan_to_num(targets, nan=_UNKNOWN_LABEL),
        folds=table.folds,
        thresholds=info.thresholds,
        ood_case_ids=info.unusual,
        training_case_ids=info.seen,
        mask_contours=list(_iter_mask_contours(info.findings, ground_truth.annotations)),
        editor_data=build_editor_data(results, ground_truth),
        kind=info.kind,
        validation_metrics=_get_validation_metrics(results),
        is_validation=info.validation,
        is_chance_level=[finding in info.task.chance_level_findings for finding in info.findings],
        audit=audit,
        audit_lines=describe_audit(audit, has_covariates=table.has_covariates),
        splits=_serialize_splits(info.findings, metrics, curves_by_split),
    )


def _iter_mask_contours(
    findings: list[str], annotations: Annotations
) -> Iterator[tuple[str, int, int, Contour]]:
    for case_id, (finding_index, finding) in product(annotations.masks, enumerate(findings)):
        finding_annotations = annotations.get_finding_annotations(case_id, finding)
        for frame_index in finding_annotations.masks or ():
            for contour in trace_mask_contours(finding_annotations.decode_mask(frame_index)):
                yield case_id, finding_index, frame_index, contour


def _get_validation_metrics(results: StoredResults) -> dict[str, Any] | None:
    """Return the model card's validation metrics, unless `results` is that validation."""
    metrics = None if results.info.validation else results.info.card.get("figures")
    return _serialize_splits(results.info.findings, metrics, [[]])[0] if metrics else None


def _serialize_splits(
    findings: list[str], metrics: dict[str, Any], curves_by_split: Sequence[Curves]
) -> list[dict]:
    """Return metrics and curves for the entire cohort, or per split if test sets overlap."""
    splits = (metrics.get("splits") or {"": metrics}).items()
    return [
        {key: value for key, value in split.items() if key not in ("splits", "notes", "audit")}
        | {"name": name, "findings": [*map(split["findings"].get, findings)], "curves": curves}
        | {SITE_HELD_OUT_KEY: metrics.get(SITE_HELD_OUT_KEY)}
        for (name, split), curves in zip(splits, curves_by_split, strict=False)
    ]
