"""Paired differences between prediction sets, on the cases and findings that they share."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heedmap.annotations.tables import normalize_finding_name
from heedmap.data.case import Case
from heedmap.data.case_set import CaseSet
from heedmap.data.specs import LabelingSpec
from heedmap.dataset.loading import load_ground_truth
from heedmap.evaluation.bootstrap import compute_paired_difference
from heedmap.evaluation.external_predictions import read_external_predictions
from heedmap.evaluation.measurement import bootstrap_metrics
from heedmap.evaluation.metrics import METRICS, list_metric_names
from heedmap.evaluation.scoring import UNCHECKED_OVERLAP_NOTE
from heedmap.io.tables.headers import match_names
from heedmap.io.tables.table import get_table_name
from heedmap.options import TableLike, TableOptions
from heedmap.results.store import StoredResults
from heedmap.tasks import MultiLabelTask, Task
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.utils.connected_components import merge_groupings, normalize_group_ids
from heedmap.utils.errors import HeedmapError
from heedmap.utils.text import format_aggregate_name, format_count, quote_names


class PredictionSet(NamedTuple):
    """One input of `compare`.

    Attributes:
        predictions: Its `labels` are placeholders, which `align_prediction_sets` replaces.
        results: None for an external prediction table, which has no calls.
    """

    name: str
    case_ids: list[str]
    findings: list[str]
    predictions: LabeledPredictions
    results: StoredResults | None


class AlignedPredictions(NamedTuple):
    """The predictions of each set, restricted to the shared findings and labeled test cases."""

    task: Task
    predictions: list[LabeledPredictions]
    notes: list[str]


def read_prediction_set(
    results_or_table: Any,
    cases: list[Case] | None,
    findings: Sequence[str],
    estimate_kind: str,
    encoding: str | None,
) -> tuple[PredictionSet, list[Case] | None]:
    """Read a `StoredResults` or an external prediction table.

    The other arguments apply only to a table: see `read_external_predictions`.

    Returns:
        The prediction set, and the cases to match subsequent tables against.
    """
    if isinstance(results_or_table, StoredResults):
        return _convert_results(results_or_table), cases
    cases, table_findings, estimates, folds = read_external_predictions(
        results_or_table, cases, findings, estimate_kind, encoding
    )
    predictions = LabeledPredictions(
        estimate=estimates,
        low=estimates,
        high=estimates,
        threshold=np.full(estimates.shape, 0.5),
        call=np.full(estimates.shape, ""),
        labels=estimates,
        patients=np.arange(len(cases)),
        folds=folds,
    )
    name = str(get_table_name(results_or_table))
    case_ids = [case.id for case in cases]
    return PredictionSet(name, case_ids, table_findings, predictions, None), cases


def _convert_results(results: StoredResults) -> PredictionSet:
    table, info = results.table, results.info
    thresholds = np.array(info.thresholds)[table.folds]
    if info.exclusive:
        # Only the predicted class reaches this threshold, whichever classes are compared.
        thresholds[:] = table.probability.max(1, keepdims=True)
    predictions = LabeledPredictions(
        estimate=table.probability,
        low=table.low,
        high=table.high,
        threshold=thresholds,
        call=table.call,
        labels=table.labels,
        patients=table.patients if info.validation else np.arange(len(table.case_ids)),
        folds=table.folds,
    )
    case_ids = table.case_ids.tolist()
    return PredictionSet(results.folder.name, case_ids, info.findings, predictions, results)


def align_prediction_sets(
    prediction_sets: list[PredictionSet],
    cases: list[Case],
    task: Task,
    labels: TableLike,
    options: TableOptions,
) -> AlignedPredictions:
    """Select the shared cases and findings, in the same order in every set, and attach `labels`.

    Cases of patients in the training set of any model are excluded.

    Raises:
        HeedmapError: If no finding or no labeled test case is in all the sets.
    """
    task, columns_per_set = _match_columns(prediction_sets, task)
    # A case that is in several test splits uses its first row.
    row_lookups = [
        {case_id: row for row, case_id in reversed([*enumerate(prediction_set.case_ids)])}
        for prediction_set in prediction_sets
    ]
    shared_cases = [case for case in cases if all(case.id in lookup for lookup in row_lookups)]
    shared_cases.sort(key=attrgetter("id"))
    if not shared_cases:
        raise HeedmapError(
            "compare: expected at least 1 case that is in all the results, got 0. "
            "Predict the same cases with each model."
        )
    labeling = _merge_labeling_specs(prediction_sets, options)
    manifest = load_ground_truth(labels, CaseSet(shared_cases), options, task, labeling)
    shared_predictions = []
    for prediction_set, rows_by_id in zip(prediction_sets, row_lookups, strict=True):
        rows = np.array([rows_by_id[case_id] for case_id in manifest.ids])
        shared_predictions.append(prediction_set.predictions.select_rows(rows))
    patients = merge_groupings(
        manifest.patient_indices, *(predictions.patients for predictions in shared_predictions)
    )
    missing_masks = [
        np.isnan(predictions.estimate[:, columns])
        for predictions, columns in zip(shared_predictions, columns_per_set, strict=True)
    ]
    is_missing = np.any(missing_masks, axis=0)
    is_missing |= is_missing.any(1, keepdims=True) & task.is_exclusive
    if is_missing.all():
        raise HeedmapError(
            "compare: expected at least 1 labeled case with a prediction in all the results, got 0."
        )
    is_training_patient, notes = _find_training_patients(prediction_sets, manifest.ids, patients)
    is_included = ~is_missing.all(1) & ~is_training_patient
    if not is_included.any():
        raise HeedmapError(
            "compare: expected at least 1 shared case outside the training set of every model, "
            f"got 0. {notes[0]}\nCompare that model's validation directory, or predict other cases."
        )
    targets = np.where(is_missing, np.nan, manifest.targets)
    folds_per_set = _fill_missing_folds(
        [predictions.select_rows(is_included).folds for predictions in shared_predictions]
    )
    aligned_predictions = []
    for predictions, columns, folds in zip(
        shared_predictions, columns_per_set, folds_per_set, strict=True
    ):
        aligned = LabeledPredictions(
            estimate=np.nan_to_num(predictions.estimate[:, columns]),
            low=np.nan_to_num(predictions.low[:, columns]),
            high=np.nan_to_num(predictions.high[:, columns]),
            threshold=np.nan_to_num(predictions.threshold[:, columns]),
            call=predictions.call[:, columns],
            labels=targets,
            patients=patients,
            is_cross_validated=folds is not None and bool(np.ptp(folds)),
        )
        aligned_predictions.append(replace(aligned.select_rows(is_included), folds=folds))
    return AlignedPredictions(task, aligned_predictions, notes)


def _match_columns(
    prediction_sets: list[PredictionSet], task: Task
) -> tuple[Task, list[list[int]]]:
    """Return the task for the shared findings, and their column indices in each set."""
    candidates = task.findings or prediction_sets[0].findings
    matches = [
        match_names(candidates, prediction_set.findings, normalize_finding_name)
        for prediction_set in prediction_sets
    ]
    findings = tuple(name for name in candidates if all(name in match for match in matches))
    if not findings:
        listing = "; ".join(
            f"{prediction_set.name} has {quote_names(prediction_set.findings)}"
            for prediction_set in prediction_sets
        )
        raise HeedmapError(
            f"compare: expected at least 1 finding that is in all the results, got 0: {listing}.\n"
            "Use the same finding names in all of them."
        )
    stored_tasks = [results.info.task for results in _list_stored_results(prediction_sets)]
    if not stored_tasks or any(
        (stored_task.name, len(stored_task.findings)) != (task.name, len(findings))
        for stored_task in stored_tasks
    ):
        task = MultiLabelTask(findings, task.label_column)
    columns_per_set = [
        [prediction_set.findings.index(match[finding]) for finding in findings]
        for prediction_set, match in zip(prediction_sets, matches, strict=True)
    ]
    return task, columns_per_set


def _list_stored_results(prediction_sets: list[PredictionSet]) -> list[StoredResults]:
    return [prediction_set.results for prediction_set in prediction_sets if prediction_set.results]


def _merge_labeling_specs(
    prediction_sets: list[PredictionSet], options: TableOptions
) -> LabelingSpec:
    """Merge the models' label parsing options, independently of the order of the models."""
    specs = [results.info.labelling for results in _list_stored_results(prediction_sets)]
    merged_options = {}
    for name in ("id", "group", "blank", "uncertain"):
        values = sorted({getattr(spec, name) for spec in specs} - {None})
        if len(values) > 1 and name in ("blank", "uncertain") and not getattr(options, name):
            raise HeedmapError(
                f"--{name}: expected the models to be trained with the same value, got "
                f"{quote_names(values)}. Pass --{name} to parse the labels identically for all."
            )
        merged_options[name] = next(iter(values), None)
    return LabelingSpec(**merged_options)


def _find_training_patients(
    prediction_sets: list[PredictionSet], case_ids: list[str], patients: NDArray
) -> tuple[NDArray, list[str]]:
    """Return a mask of the cases whose patient is in any model's training set, and notes."""
    is_training_patient = np.zeros(len(case_ids), bool)
    exclusion_notes, unchecked_notes = [], []
    for prediction_set in prediction_sets:
        if not prediction_set.results:
            continue
        name, info = prediction_set.name, prediction_set.results.info
        training_ids = set(info.seen)
        training_patients = patients[[case_id in training_ids for case_id in case_ids]]
        is_excluded = np.isin(patients, training_patients)
        if is_excluded.any():
            excluded = format_count(int(is_excluded.sum()), "case")
            exclusion_notes.append(
                f"Excluded: {excluded} of patients in the training set of {name}."
            )
        if not info.is_overlap_checked:
            unchecked_notes.append(f"{name}: {UNCHECKED_OVERLAP_NOTE}")
        is_training_patient |= is_excluded
    return is_training_patient, exclusion_notes + unchecked_notes


def _fill_missing_folds(folds_per_set: list[NDArray | None]) -> list[NDArray | None]:
    """Assign the other sets' folds to a table without a fold column, if those sets all agree."""
    partitions = [
        normalize_group_ids(folds) for folds in folds_per_set if folds is not None and np.ptp(folds)
    ]
    if not partitions or any((folds != partitions[0]).any() for folds in partitions):
        return folds_per_set
    return [partitions[0] if folds is None else folds for folds in folds_per_set]


def compute_differences(
    task: Task, prediction_sets: list[PredictionSet], aligned_predictions: list[LabeledPredictions]
) -> list[list]:
    """Compare each prediction set with the first, which is the reference.

    Returns:
        The rows of `comparison.csv`: set name, finding, metric, value, difference, the difference's
        95% confidence limits, and p-value.
    """
    skipped_metrics = {name for name, spec in METRICS.items() if not spec.is_comparable}
    if not all(prediction_set.results for prediction_set in prediction_sets):
        missing_inputs = ("calls",) if task.is_exclusive else ("calls", "thresholds")
        skipped_metrics.update(list_metric_names(*missing_inputs))
    distributions_per_set = [
        bootstrap_metrics(task, predictions) for predictions in aligned_predictions
    ]
    reference = distributions_per_set[0]
    rows = []
    for prediction_set, distributions in zip(prediction_sets, distributions_per_set, strict=True):
        for key, distribution in distributions.items():
            metric_name, value = key[-1], float(distribution.values[0])
            if metric_name in skipped_metrics or key not in reference or np.isnan(value):
                continue
            if len(key) == 3:
                finding = key[1]
            else:
                finding = format_aggregate_name(key[0] if len(key) == 2 else "all", task.findings)
            difference = compute_paired_difference(distribution, reference[key])
            rows.append([prediction_set.name, finding, metric_name, value, *difference.values()])
    return rows
