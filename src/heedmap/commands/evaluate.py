"""`heedmap evaluate`: scores predictions against labels, and heatmaps against annotations."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from heedmap.annotations.loading import read_annotations
from heedmap.data.case import Case
from heedmap.data.case_set import CaseSet
from heedmap.data.geometry import Geometry
from heedmap.dataset.loading import load_ground_truth
from heedmap.dataset.subgroups import assign_subgroups
from heedmap.evaluation.evaluation import Evaluation, evaluate_results
from heedmap.evaluation.metrics import list_metric_names
from heedmap.evaluation.patient_leakage import check_patient_leakage
from heedmap.io.tables.table import get_table_name
from heedmap.options import AnnotationOptions, TableLike, TableOptions, flatten_options
from heedmap.report.case_files import update_outdated_scripts
from heedmap.report.index import INDEX_FILENAME, write_report
from heedmap.report.paper import PAPER_DIRECTORY
from heedmap.report.terminal import describe_metrics
from heedmap.results.copying import copy_results
from heedmap.results.evidence import read_geometry
from heedmap.results.ground_truth import GroundTruth, read_ground_truth, write_ground_truth
from heedmap.results.store import ResultsLike, StoredResults, write_metrics
from heedmap.storage.migrations import copy_localization_metrics
from heedmap.storage.output_directories import open_output_directory, update_directory
from heedmap.utils.errors import HeedmapError
from heedmap.utils.progress import log
from heedmap.utils.text import format_count, quote_names


@flatten_options
def evaluate(
    results: ResultsLike,
    *,
    labels: TableLike,
    annotation_options: AnnotationOptions,
    by: str | None = None,
    out: str | Path | None = None,
    table_options: TableOptions,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Compute the metrics of stored results, and update their `metrics.json`, report and plots.

    Tables are parsed as in training, unless an option overrides that. Annotations, and the labels
    of findings that `labels` omits, are kept from the previous evaluation.

    Args:
        results: A `Results`, an output directory of `predict`, or a `Model` or its directory,
            which selects its validation results.
        labels: Label table: a CSV, TSV or XLSX file, a DataFrame, or a manifest.
        annotation_options: See `AnnotationOptions`.
        by: Column of `labels` that defines subgroups to evaluate as well. Default: no subgroups.
        out: Directory for an evaluated copy of the results, which leaves the original unchanged.
            Default: update in place.
        table_options: See `TableOptions`.
        overwrite: Replace an earlier evaluation in `out`. Default: False.

    Returns:
        The content of `metrics.json`. `metrics["mean"]` and `metrics["findings"][name]` map each
        metric's name to a dict with its `value` and its 95% CI (`low`, `high`).

    Raises:
        HeedmapError: If an input or option is invalid, `labels` shows that a fold was trained on
            a patient that it tested, or annotations are given for results without all heatmaps.

    Example:
        metrics = heedmap.evaluate("results", labels="labels.csv", boxes="boxes.csv")
        print(metrics["mean"]["auroc"]["value"])
    """
    directory = StoredResults(results).folder
    annotation_paths = annotation_options.values_by_option.values()
    input_paths = [directory, labels, table_options.patients, *annotation_paths]
    with ExitStack() as stack:
        if out:
            output = stack.enter_context(
                open_output_directory(
                    out, "evaluation", overwrite=overwrite, input_paths=input_paths
                )
            )
            staging_directory = output.staging_directory
        else:
            staging_directory = stack.enter_context(
                update_directory(directory, subdirectory=PAPER_DIRECTORY)
            )
        stored_results = StoredResults(directory)
        ground_truth, notes, subgroups = _load_ground_truth(
            stored_results, labels, annotation_options, by, table_options
        )
        evaluation = _compute_evaluation(stored_results, ground_truth, notes, subgroups, by)
        metrics = evaluation.metrics
        if out:
            copy_results(stored_results, staging_directory, output.final_directory)
            shutil.rmtree(staging_directory / PAPER_DIRECTORY, ignore_errors=True)
        write_ground_truth(staging_directory, ground_truth, stored_results.info.findings)
        write_metrics(staging_directory, metrics)
        update_outdated_scripts(stored_results, staging_directory)
        write_report(staging_directory, stored_results, evaluation, plot_formats=("svg", "pdf"))
    title = "In-sample metrics" if metrics.get("in_sample") else "Metrics"
    log.info(f"{title} on {format_count(metrics['cases'], 'case')} (95% CI):")
    log.info("\n".join(describe_metrics(stored_results.info.task, metrics)))
    log.info(f"Report: {Path(out or stored_results.folder) / INDEX_FILENAME}")
    return metrics


def _load_ground_truth(
    results: StoredResults,
    labels: TableLike,
    annotation_options: AnnotationOptions,
    subgroup_column: str | None,
    table_options: TableOptions,
) -> tuple[GroundTruth, list[str], dict[str, str] | None]:
    """Return the ground truth, notes on its gaps, and each case's subgroup if requested."""
    info = results.info
    cases = results.load_cases()
    previous_truth = read_ground_truth(results)
    manifest = load_ground_truth(labels, CaseSet(cases), table_options, info.task, info.labelling)
    check_patient_leakage(results, labels, table_options, info.task)
    unknown_targets = np.full(info.task.target_dim, np.nan)
    is_missing_column = np.isnan(manifest.targets).all(0)
    targets_by_case = {}
    for case_id, targets in zip(manifest.ids, manifest.targets, strict=True):
        previous_targets = previous_truth.targets.get(case_id, unknown_targets)
        targets_by_case[case_id] = np.where(is_missing_column, previous_targets, targets)
    annotations = previous_truth.annotations
    if annotation_options.values_by_option:
        geometries = _read_geometries(results, cases)
        annotations = read_annotations(
            annotation_options, geometries, info.task, targets_by_case, table_options.encoding
        )
    patients_by_case = dict(zip(manifest.ids, manifest.patient_indices, strict=True))
    ground_truth = GroundTruth(targets_by_case, patients_by_case, annotations)
    notes = []
    if info.validation and not table_options.group:
        ground_truth = replace(ground_truth, patients=previous_truth.patients)
    elif not manifest.patient_id_origin:
        notes.append(
            "No patient ids were found, so the confidence intervals treat each case as a patient."
        )
    if unlabeled_ids := manifest.cases_without_row:
        notes.append(
            f"Excluded: {format_count(len(unlabeled_ids), 'case')} with no row in the label table: "
            f"{quote_names(unlabeled_ids)}."
        )
    if results.failed:
        notes.append(f"Excluded: {format_count(len(results.failed), 'case')} that failed.")
    subgroups = None
    if subgroup_column:
        subgroups = assign_subgroups(manifest, subgroup_column, get_table_name(labels))
    return ground_truth, notes, subgroups


def _compute_evaluation(
    results: StoredResults,
    ground_truth: GroundTruth,
    notes: list[str],
    subgroups: dict[str, str] | None,
    subgroup_column: str | None,
) -> Evaluation:
    evaluation = evaluate_results(results, ground_truth, notes, subgroups)
    if subgroup_column:
        for metrics in (evaluation.metrics, *evaluation.metrics.get("splits", {}).values()):
            metrics["by_column"] = subgroup_column
    if not ground_truth.annotations:
        copy_localization_metrics(
            results.metrics or {}, evaluation.metrics, list_metric_names("annotations")
        )
    return evaluation


def _read_geometries(results: StoredResults, cases: list[Case]) -> dict[Case, tuple[Geometry, ...]]:
    evidence_files = results.evidence_files
    if not all(evidence_files.values()):
        raise HeedmapError(
            f"{results.folder}: expected heatmaps for all {len(evidence_files):,} cases, got "
            f"{sum(map(bool, evidence_files.values())):,}. Predict again with --evidence all."
        )
    return {case: read_geometry(results.folder / evidence_files[case.id]) for case in cases}
