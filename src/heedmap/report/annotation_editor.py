"""Input of the report's annotation editor: existing annotations, a queue and a label table."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np

from heedmap.annotations.tables import split_cases_by_source
from heedmap.data.case import Case
from heedmap.dataset.manifest_file import MANIFEST_COLUMNS
from heedmap.results.ground_truth import GroundTruth
from heedmap.results.store import StoredResults
from heedmap.storage.csv_files import read_csv_rows
from heedmap.utils.errors import translate_corruption_errors

MANIFEST_FILENAME = "manifest.csv"
_MAX_QUEUE_LENGTH = 100


def build_editor_data(results: StoredResults, ground_truth: GroundTruth) -> dict[str, Any]:
    """Return the argument of `AnnotationStore` in `annotation_store.js`."""
    cases = results.load_cases()
    annotations = ground_truth.annotations
    finding_indices = {finding: index for index, finding in enumerate(results.info.findings)}
    return {
        "reportKey": f"{results.info.model.get('id')} {len(cases)} {cases[0].id}",
        "sourceIds": {
            case.id: [source_case.id for source_case in split_cases_by_source([case])]
            for case in cases
            if case.sources[1:]
        },
        "boxes": [
            [case_id, finding_indices[finding], boxes.tolist()]
            for case_id, boxes_by_finding in annotations.boxes.items()
            for finding, boxes in boxes_by_finding.items()
            if finding in finding_indices
        ],
        "slices": [
            [case_id, finding_indices[finding], _encode_slice_labels(labels)]
            for case_id, labels_by_finding in annotations.slices.items()
            for finding, labels in labels_by_finding.items()
            if not np.isnan(labels).all()
        ],
        "queue": build_annotation_queue(results, ground_truth),
        "labelTable": _build_label_table(results, ground_truth, cases),
    }


def build_annotation_queue(
    results: StoredResults, ground_truth: GroundTruth
) -> list[tuple[int, int]]:
    """Return (row, finding index) pairs to annotate: round-robin over findings, one per patient.

    An annotation is informative only if the finding is present, and is less so where the peak's
    confidence is already high. Each finding's rows are therefore sorted by ascending confidence.
    """
    table, task = results.table, results.info.task
    targets = stack_targets(results, ground_truth, table.case_ids)
    is_unlabeled_positive = np.isnan(targets[:, : len(task.findings)]) & (table.call == "positive")
    has_peak_location = ~np.isnan(table.peaks[..., 1:4]).all(2)
    is_candidate = has_peak_location & (
        task.get_presence_mask(targets)
        | (is_unlabeled_positive & task.get_presence_mask(np.ones(task.target_dim)))
    )
    finding_queues = []
    for finding_index, finding in enumerate(task.findings):
        rows = np.flatnonzero(is_candidate[:, finding_index])
        confidences = table.peaks[rows, finding_index, -1]
        unannotated_rows = (
            row
            for row in rows[np.argsort(confidences, kind="stable")].tolist()
            if not ground_truth.annotations.get_finding_annotations(table.case_ids[row], finding)
        )
        finding_queues.append(
            [(row, finding_index) for row in islice(unannotated_rows, _MAX_QUEUE_LENGTH)]
        )
    entries_by_patient: dict[object, tuple[int, int]] = {}
    for row, finding_index in filter(None, chain(*zip_longest(*finding_queues))):
        case_id = table.case_ids[row]
        patient = ground_truth.patients.get(case_id, case_id)
        entries_by_patient.setdefault(patient, (row, finding_index))
    return list(entries_by_patient.values())[:_MAX_QUEUE_LENGTH]


def stack_targets(
    results: StoredResults, ground_truth: GroundTruth, case_ids: Iterable[str]
) -> np.ndarray:
    """Return targets of shape (cases, target_dim), with NaN for unlabeled cases."""
    missing_target = np.full(results.info.task.target_dim, np.nan)
    return np.array(
        [ground_truth.targets.get(case_id, missing_target) for case_id in case_ids], float
    )


def _encode_slice_labels(labels: np.ndarray) -> str:
    return "".join(np.select([labels == 1, labels == 0], ["1", "0"], "?"))


def _build_label_table(
    results: StoredResults, ground_truth: GroundTruth, cases: Sequence[Case]
) -> dict[str, Any]:
    """Return a label table that `train` accepts, and the index of its first target column.

    The training manifest is used if it exists, to preserve patients, sites, splits and covariates.
    """
    case_ids = [case.id for case in cases]
    targets = stack_targets(results, ground_truth, case_ids)
    cells_by_column = results.info.task.format_target_cells(targets)
    target_rows = map(list, zip(*cells_by_column.values(), strict=True))
    cells_by_case = dict(zip(case_ids, target_rows, strict=True))

    manifest_path = results.folder / MANIFEST_FILENAME
    if manifest_path.exists():
        with translate_corruption_errors(manifest_path):
            header, *rows = read_csv_rows(manifest_path)
            if missing_ids := set(case_ids) - {row[0] for row in rows}:
                raise ValueError(f"expected a row for every case, got {len(missing_ids):,} missing")
        target_start = len(MANIFEST_COLUMNS)
        for row in rows:
            if row[0] in ground_truth.targets:
                row[target_start : target_start + len(cells_by_column)] = cells_by_case[row[0]]
        return {"header": header, "rows": rows, "targetStart": target_start, "isManifest": True}

    has_path_column = any(case.sources[1:] for case in cases)
    has_patient_column = results.info.validation
    header = ["id"]
    if has_path_column:
        header.append("path")
    if has_patient_column:
        header.append("patient")
    rows = []
    for case in cases:
        for source in case.sources:
            row = [case.id]
            if has_path_column:
                row.append(source.name)
            if has_patient_column:
                row.append(str(ground_truth.patients.get(case.id)))
            rows.append([*row, *cells_by_case[case.id]])
    return {
        "header": [*header, *cells_by_column],
        "rows": rows,
        "targetStart": len(header),
        "isManifest": False,
    }
