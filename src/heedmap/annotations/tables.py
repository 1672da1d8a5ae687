"""Reading of annotation tables: bounding boxes and per-slice labels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from heedmap.data.case import Case
from heedmap.data.geometry import generate_slice_names
from heedmap.dataset.infer.labels import read_task_labels
from heedmap.dataset.infer.lookup import CaseIndex, normalize_id, normalize_id_path
from heedmap.dataset.infer.matching import match_table
from heedmap.dataset.infer.reshaping import pivot_long_table
from heedmap.io.tables import headers
from heedmap.io.tables.boxes import find_box_columns
from heedmap.io.tables.cells import CellLabel, classify_cell, is_binary_column, is_no_finding
from heedmap.io.tables.table import Table, read_table
from heedmap.options import TableLike, TableOptions
from heedmap.tasks import MultiLabelTask
from heedmap.utils.errors import HeedmapError
from heedmap.utils.progress import log
from heedmap.utils.text import format_count, quote_names

BoxesByCase = dict[str, dict[str, np.ndarray]]

# NIH's box table and label table name this finding differently.
_FINDING_SYNONYMS = {"infiltrate": "infiltration"}
_MAX_FRACTION = 1.5  # A box may extend beyond the image.
ANY_FINDING = "(annotation)"
"""The only finding of a dataset without labels. Every name matches it."""

_SLICE_COLUMNS = (
    *("slice", "slicenumber", "sliceno", "sliceindex", "sliceidx", "sliceid", "slicename"),
    *("frame", "z", "file", "filename", "image"),
)


def read_boxes(
    table: TableLike, cases: Sequence[Case], findings: Sequence[str], *, encoding: str | None = None
) -> BoxesByCase:
    """Return boxes by case id and then by finding. Other ids and findings are logged and skipped.

    Each array is (boxes, 5): xmin, ymin, xmax, ymax in the table's unit, and the source index.
    """
    full_table = read_table(table, encoding)
    box_columns, has_sizes = find_box_columns(full_table)
    if not box_columns:
        raise full_table.make_error(
            "expected the columns xmin, ymin, xmax, ymax, or x, y, width, height (--boxes), "
            f"got {quote_names(full_table.columns, max_count=20)}."
        )
    other_columns = {
        name: cells for name, cells in full_table.columns.items() if name not in box_columns
    }
    if not other_columns:
        raise full_table.make_error(
            "expected a column with each box's case id (--boxes), got only coordinates."
        )
    source_keys = [(case.id, index) for case in cases for index in range(len(case.sources))]
    id_table = Table(full_table.path, other_columns, full_table.line_numbers)
    matching = match_table(id_table, split_cases_by_source(cases))
    unmatched_ids = matching.list_unmatched_ids(full_table)
    warn_unmatched_items(full_table.path, "id", "no matching case", unmatched_ids)
    matched_table = matching.select_matched_rows(full_table)
    finding_cells = _get_finding_cells(matched_table, findings)
    findings_by_cell = match_findings(finding_cells, findings)
    boxes_by_case: dict[str, dict[str, list[list[float]]]] = {}
    unknown_findings: dict[str, None] = {}
    for row, name in enumerate(finding_cells):
        cells = [matched_table.columns[column][row] for column in box_columns]
        if is_no_finding(name) or all(classify_cell(cell) is CellLabel.BLANK for cell in cells):
            continue
        finding = findings_by_cell.get(name)
        if finding is None:
            unknown_findings[name] = None
            continue
        box = _parse_box(matched_table, row, cells, has_sizes=has_sizes)
        match = matching.matches_by_id[matched_table.columns[matching.column][row]]
        if len(match.case_indices) > 1:
            raise matched_table.make_error(
                f"line {matched_table.line_numbers[row]}: expected the id of one image, got a "
                f"directory of {len(match.case_indices):,} images. Specify the image of each box."
            )
        case_id, source_index = source_keys[match.case_indices[0]]
        boxes_by_case.setdefault(case_id, {}).setdefault(finding, []).append([*box, source_index])
    box_arrays = finalize_boxes(full_table.path, boxes_by_case, findings, list(unknown_findings))
    if (
        has_sizes
        and "x" in map(headers.normalize_name, box_columns)
        and has_fractional_corners(box_arrays)
    ):
        raise full_table.make_error(
            f"expected {quote_names(box_columns, 4)} in pixels, got fractions of the image, for "
            "which x and y may be the center (YOLO) or the top left corner. Convert the boxes to "
            "xmin, ymin, xmax, ymax."
        )
    return box_arrays


def finalize_boxes(
    path: Path,
    boxes_by_case: Mapping[str, Mapping[str, list[list[float]]]],
    findings: Sequence[str],
    unknown_findings: list[str],
) -> BoxesByCase:
    """Log `unknown_findings`, and return the boxes as arrays. Raise `HeedmapError` if none."""
    if not boxes_by_case:
        raise HeedmapError(
            f"{path}: expected boxes for a finding of the model ({quote_names(findings, 8)}), "
            f"got {quote_names(unknown_findings, 8) or 'none'}."
        )
    warn_unmatched_items(path, "finding", "no counterpart in the model", unknown_findings)
    return {
        case_id: {finding: np.array(boxes) for finding, boxes in boxes_by_finding.items()}
        for case_id, boxes_by_finding in boxes_by_case.items()
    }


def has_fractional_corners(boxes_by_case: BoxesByCase) -> bool:
    """Return whether the corners are fractions of the image: not all integers, and at most 1."""
    corners = np.concatenate(
        [boxes[:, :4] for by_finding in boxes_by_case.values() for boxes in by_finding.values()]
    )
    return bool(corners.max() <= _MAX_FRACTION and (corners % 1).any())


def split_cases_by_source(cases: Sequence[Case]) -> list[Case]:
    """Return one case per source, with the id by which an annotation can refer to that source."""
    return [
        case
        if len(case.sources) == 1
        else Case(source.name or f"{case.id}/{source.path.stem}", (source,))
        for case in cases
        for source in case.sources
    ]


def read_slice_labels(
    table: TableLike,
    slice_names_by_case: Mapping[Case, Sequence[str]],
    findings: Sequence[str],
    *,
    encoding: str | None = None,
) -> dict[str, np.ndarray]:
    """Return labels (slices, findings), NaN where unknown, by the id of each case in the table.

    Args:
        slice_names_by_case: Each case's file stems in anatomical order, or "0", "1", ... for a
            single-file volume.
    """
    full_table = read_table(table, encoding)
    slice_names_by_id = {case.id: names for case, names in slice_names_by_case.items()}
    slice_column = next(filter(None, map(full_table.find_column, _SLICE_COLUMNS)), None)
    if not slice_column and (slice_column := full_table.find_column("position")):
        # Positions are 0-based, regardless of the file names.
        slice_names_by_id = {
            case_id: generate_slice_names(len(names))
            for case_id, names in slice_names_by_id.items()
        }
    all_slice_names = (name for names in slice_names_by_id.values() for name in names)
    full_table = pivot_long_table(full_table, all_slice_names, slice_column)
    has_case_column = any(
        headers.is_id(name) and name != slice_column for name in full_table.columns
    )
    if slice_column and (has_case_column or not headers.is_id(slice_column)):
        matched_table, slice_keys = _match_rows_by_case_and_slice(
            full_table, slice_column, list(slice_names_by_case), slice_names_by_id
        )
    else:
        matched_table, slice_keys = _match_rows_by_slice_id(full_table, slice_names_by_id)
    task = MultiLabelTask(tuple(findings))
    labels = read_task_labels(matched_table, [slice_column or ""], TableOptions(), task)
    for note in labels.notes:
        log.warning("%s: %s", full_table.path, note)
    labels_by_id: dict[str, np.ndarray] = {}
    for line, (case_id, slice_index), values in zip(
        matched_table.line_numbers, slice_keys, labels.values, strict=True
    ):
        if case_id not in labels_by_id:
            shape = (len(slice_names_by_id[case_id]), len(findings))
            labels_by_id[case_id] = np.full(shape, np.nan, np.float32)
        case_labels = labels_by_id[case_id]
        if (np.abs(case_labels[slice_index] - values) > 0).any():
            raise matched_table.make_error(
                f"line {line}: the labels conflict with an earlier row for the same slice."
            )
        case_labels[slice_index] = np.fmax(case_labels[slice_index], values)
    return labels_by_id


def _match_rows_by_case_and_slice(
    table: Table,
    slice_column: str,
    cases: list[Case],
    slice_names_by_id: Mapping[str, Sequence[str]],
) -> tuple[Table, list[tuple[str, int]]]:
    """Return the rows that match a slice, and the case id and slice index of each."""
    case_ids = list(slice_names_by_id)
    other_columns = {name: cells for name, cells in table.columns.items() if name != slice_column}
    if not other_columns:
        raise table.make_error(
            "expected columns for the case and for each finding (--slices), "
            f"got only {quote_names([slice_column])}."
        )
    matching = match_table(Table(table.path, other_columns, table.line_numbers), cases)
    warn_unmatched_items(table.path, "id", "no matching case", matching.list_unmatched_ids(table))
    matched_table = matching.select_matched_rows(table)
    matches = [matching.matches_by_id[cell] for cell in matched_table.columns[matching.column]]
    for match in matches:
        if len(match.case_indices) > 1:
            raise table.make_error(
                f"expected the id of one scan, got {quote_names([match.directory or ''])}, which "
                "contains several scans. Specify the scan in each row."
            )
    row_case_ids = [case_ids[match.case_indices[0]] for match in matches]
    indices_by_case = {
        case_id: _index_slice_names(slice_names_by_id[case_id]) for case_id in set(row_case_ids)
    }
    slice_cells = matched_table.columns[slice_column]
    row_keys = list(zip(row_case_ids, map(normalize_slice_name, slice_cells), strict=True))
    matched_rows, slice_keys, unmatched_keys = [], [], []
    for row, (case_id, name) in enumerate(row_keys):
        if name in indices_by_case[case_id]:
            matched_rows.append(row)
            slice_keys.append((case_id, indices_by_case[case_id][name]))
        else:
            unmatched_keys.append((case_id, name))
    _reject_off_by_one_numbering(table, row_keys, unmatched_keys, indices_by_case)
    if not matched_rows:
        raise table.make_error(
            f"expected slice names in column {quote_names([slice_column])}, "
            f"got {quote_names(slice_cells)}.\nThe slices of {quote_names(row_case_ids[:1])} are "
            f"{quote_names(slice_names_by_id[row_case_ids[0]])}."
        )
    unmatched_names = [f"{case_id}/{name}" for case_id, name in unmatched_keys]
    warn_unmatched_items(table.path, "slice", "no matching file", unmatched_names)
    return matched_table.select_rows(matched_rows), slice_keys


def _index_slice_names(names: Sequence[str]) -> dict[str, int]:
    """Map each normalized slice name to the index of its first occurrence."""
    return {normalize_slice_name(name): index for index, name in reversed([*enumerate(names)])}


def _reject_off_by_one_numbering(
    table: Table,
    row_keys: list[tuple[str, str]],
    unmatched_keys: list[tuple[str, str]],
    indices_by_case: dict[str, dict[str, int]],
) -> None:
    """Reject 1-based numbers for 0-based slices, or the reverse, which would shift every label."""
    has_slice_zero = any(name == "0" for _, name in row_keys)
    for case_id, name in unmatched_keys:
        slice_indices = indices_by_case[case_id]
        is_one_based = (
            not has_slice_zero and "0" in slice_indices and name == str(len(slice_indices))
        )
        if is_one_based or (name == "0" and "1" in slice_indices):
            raise table.make_error(
                f"the table counts slices from {int(is_one_based)}, but the slices of "
                f"{quote_names([case_id])} are numbered from {int(not is_one_based)}. "
                "Renumber the table."
            )


def _match_rows_by_slice_id(
    table: Table, slice_names_by_id: Mapping[str, Sequence[str]]
) -> tuple[Table, list[tuple[str, int]]]:
    """Return the rows that match a slice, and the case id and slice index of each.

    One column identifies the slice among those of all cases, as in RSNA's tables.
    """
    slice_keys = [
        (case_id, index)
        for case_id, names in slice_names_by_id.items()
        for index in range(len(names))
    ]
    slice_cases = [
        Case(f"{case_id}/{slice_names_by_id[case_id][index]}", ()) for case_id, index in slice_keys
    ]
    matching = match_table(table, slice_cases)
    scan_index = CaseIndex([Case(case_id, ()) for case_id in slice_names_by_id])
    if any(map(scan_index.find_match, list(matching.matches_by_id)[:100])):
        raise table.make_error(
            'expected one row per slice (--slices), got ids of scans. Add a column named "slice".'
        )
    unmatched_ids = matching.list_unmatched_ids(table)
    warn_unmatched_items(table.path, "slice", "no matching file", unmatched_ids)
    matched_table = matching.select_matched_rows(table)
    matches = (matching.matches_by_id[cell] for cell in matched_table.columns[matching.column])
    return matched_table, [slice_keys[match.case_indices[0]] for match in matches]


def normalize_slice_name(name: str) -> str:
    return normalize_id(normalize_id_path(name).rpartition("/")[2])


def _get_finding_cells(table: Table, findings: Sequence[str]) -> Sequence[str]:
    """Return each box's finding name, from the column that contains the most `findings`."""
    finding_keys = set(map(normalize_finding_name, findings))
    match_counts = {
        name: len(finding_keys & set(map(normalize_finding_name, set(cells))))
        for name, cells in table.columns.items()
        if headers.is_diagnosis(name) and not is_binary_column(cells)
    }
    if match_counts:
        return table.columns[max(match_counts, key=match_counts.__getitem__)]
    if len(findings) == 1:
        return [findings[0]] * len(table)
    raise table.make_error(
        'expected a column named "finding" with the finding of each box (--boxes), got none.'
    )


def _parse_box(table: Table, row: int, cells: list[str], *, has_sizes: bool) -> list[float]:
    """Return xmin, ymin, xmax, ymax. With `has_sizes`, the last two cells are width and height."""
    try:
        left, top, right, bottom = (float(cell.replace(",", ".")) for cell in cells)
    except ValueError:
        left = top = right = bottom = math.nan
    if has_sizes:
        right, bottom = left + right, top + bottom
    if not (left <= right and top <= bottom and math.isfinite(left + top + right + bottom)):
        raise table.make_error(
            f"line {table.line_numbers[row]}: expected a box as four numbers in pixels, with the "
            f"top left corner first, got {quote_names(cells, 4)}."
        )
    return [left, top, right, bottom]


def normalize_finding_name(name: str) -> str:
    key = headers.normalize_name(name)
    return _FINDING_SYNONYMS.get(key, key)


def match_findings(names: Iterable[str], findings: Sequence[str]) -> dict[str, str]:
    """Map each of `names` that matches exactly one of `findings` to that finding."""
    if ANY_FINDING in findings:
        return dict.fromkeys(names, ANY_FINDING)
    findings_by_name: dict[str, str] = {}
    for name in set(names):
        findings_by_name |= headers.match_names([name], findings, normalize_finding_name)
    return findings_by_name


def warn_unmatched_items(path: object, noun: str, reason: str, names: list[str]) -> None:
    """Log `<path>: excluded <count> <noun> with <reason>: <names>.`, unless `names` is empty."""
    if names:
        count = format_count(len(names), noun)
        log.warning("%s: excluded %s with %s: %s.", path, count, reason, quote_names(names, 5))
