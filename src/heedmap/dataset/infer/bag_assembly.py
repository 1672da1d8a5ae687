"""Grouping of table rows into cases: several files into one bag, several rows into one label."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from heedmap.data.case import Case
from heedmap.dataset.infer.labels import ParsedLabels
from heedmap.dataset.infer.lookup import MatchKind
from heedmap.dataset.infer.matching import ColumnMatching
from heedmap.io.tables import headers
from heedmap.io.tables.cells import is_missing
from heedmap.io.tables.table import Table
from heedmap.tasks import MultiLabelTask
from heedmap.utils.text import format_count, quote_names


class CaseEntry(NamedTuple):
    """A case as the table defines it, the discovered cases that it merges, and its row indices."""

    case: Case
    member_cases: list[Case]
    rows: list[int]


def find_bag_column(
    table: Table, matching: ColumnMatching, id_column: str | None, *, can_group_by_patient: bool
) -> str | None:
    """Return the column whose ids group the matched files into bags, or None.

    Args:
        id_column: The value of `--id`, which is then the only candidate.
        can_group_by_patient: Whether to fall back on a patient column.
    """
    if not headers.is_file(matching.column):
        return None
    if id_column:
        candidates = [table.require_column(id_column, "--id")]
    else:
        candidates = list(filter(headers.is_bag, table.columns))
        if can_group_by_patient and not candidates:
            candidates = list(filter(headers.is_patient, table.columns))
    file_count = len(set(table.columns[matching.column]))
    id_counts = {name: _count_ids(table.columns[name]) for name in candidates}
    finest_column = max(id_counts, key=id_counts.__getitem__, default=None)
    return finest_column if finest_column and id_counts[finest_column] < file_count else None


def build_entries(
    table: Table,
    matching: ColumnMatching,
    bag_column: str | None = None,
    *,
    should_keep_separate: bool = False,
) -> list[CaseEntry]:
    """Return one entry per case, in the order of `matching.cases`. Every row must have a match.

    Args:
        bag_column: Files that share an id in this column are merged into one case with that id.
        should_keep_separate: Merge no cases, even if one row matches a directory of them.
    """
    # An entry's key is whether it is a bag, and its id.
    keys_by_case_index: dict[int, tuple[bool, str]] = {}
    rows_by_key: dict[tuple[bool, str], list[int]] = {}
    roles_by_case_index = {}
    role_column = next(filter(headers.is_role, table.columns), None)
    for row, row_id in enumerate(table.columns[matching.column]):
        match = matching.matches_by_id[row_id]
        bag_id = None
        if not should_keep_separate:
            bag_id = (
                bag_column and get_first_value(table.columns[bag_column], [row])
            ) or match.directory
        role = table.columns[role_column][row] if bag_column and role_column else ""
        if role and len(match.case_indices) == 1:
            roles_by_case_index[match.case_indices[0]] = role
        for case_index in match.case_indices:
            key = (True, bag_id) if bag_id else (False, matching.cases[case_index].id)
            if keys_by_case_index.setdefault(case_index, key) != key:
                raise table.make_error(
                    f"line {table.line_numbers[row]}: {quote_names([row_id])} is also listed "
                    "under another id. A file can belong to one case only."
                )
            rows_by_key.setdefault(key, []).append(row)
    members_by_key: dict[tuple[bool, str], list[Case]] = {}
    for case_index in sorted(keys_by_case_index):
        case = matching.cases[case_index]
        if case_index in roles_by_case_index and len(case.sources) == 1:
            source = replace(case.sources[0], role=roles_by_case_index[case_index])
            case = replace(case, sources=(source,))
        members_by_key.setdefault(keys_by_case_index[case_index], []).append(case)
    if len({case_id for _, case_id in members_by_key}) < len(members_by_key):
        raise table.make_error(
            f"a row has no value in column {quote_names([bag_column or ''])}, and its file name "
            "is the id of another case."
        )
    entries = []
    for (is_bag, case_id), members in members_by_key.items():
        case = merge_cases(table, case_id, members) if is_bag else members[0]
        entries.append(CaseEntry(case, members, rows_by_key[is_bag, case_id]))
    return entries


def merge_labels(
    table: Table, matching: ColumnMatching, entries: list[CaseEntry], labels: ParsedLabels
) -> np.ndarray:
    """Return targets (entries, findings).

    The rows of one case must agree, except that rows for different slices give their maximum.
    """
    targets, has_conflict = merge_row_groups([entry.rows for entry in entries], labels.values)
    row_ids = table.columns[matching.column]
    for entry_index, entry in enumerate(entries):
        if len(entry.rows) == 1:
            continue
        has_slice_rows = (
            len(entry.member_cases) == 1
            and matching.matches_by_id[row_ids[entry.rows[0]]].kind is MatchKind.ALIAS
        )
        if has_slice_rows and type(labels.task) is MultiLabelTask:
            rows_by_slice: dict[str, list[int]] = {}
            for row in entry.rows:
                rows_by_slice.setdefault(row_ids[row], []).append(row)
            slice_labels, has_slice_conflict = merge_row_groups(
                list(rows_by_slice.values()), labels.values
            )
            has_conflict[entry_index] = has_slice_conflict.any()
            # An unlabeled slice may be positive, so the case is not known to be negative.
            is_unknown = (targets[entry_index] == 0) & np.isnan(slice_labels).any(axis=0)
            targets[entry_index, is_unknown] = np.nan
    reject_label_conflicts(table, entries, has_conflict)
    return targets


def reject_label_conflicts(
    table: Table, entries: list[CaseEntry], has_conflict: np.ndarray
) -> None:
    """Raise HeedmapError if any element of `has_conflict` (entries,) is true."""
    if conflicts := [entries[index] for index in np.flatnonzero(has_conflict)]:
        examples = "; ".join(_describe_entry_lines(table, entry) for entry in conflicts[:3])
        raise table.make_error(
            f"rows with different labels share an id, for {format_count(len(conflicts), 'case')}: "
            f"{examples}.\nKeep one row per case, or specify the correct id column with --id."
        )


def extract_metadata_columns(
    table: Table, entries: list[CaseEntry], used_columns: Collection[str]
) -> dict[str, list[str]]:
    """Return the cells of each entry's first row, except in `used_columns` and finding columns."""
    first_rows = [entry.rows[0] for entry in entries]
    return {
        name: [cells[row] for row in first_rows]
        for name, cells in table.columns.items()
        if name not in used_columns and name not in table.finding_columns
    }


def get_first_value(cells: Sequence[str], rows: Sequence[int]) -> str:
    """Return the first of the cells at `rows` that is not missing, or ""."""
    return next((cells[row] for row in rows if not is_missing(cells[row])), "")


def has_consistent_labels(entries: list[CaseEntry], labels: ParsedLabels) -> bool:
    _, has_conflict = merge_row_groups([entry.rows for entry in entries], labels.values)
    return not has_conflict.any()


def merge_row_groups(groups: list[list[int]], values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reduce `values` (rows, findings) over each group of row indices, ignoring NaN.

    Returns:
        The maxima (groups, findings), and (groups,) whether a group's known values differ.
    """
    grouped_values = values[[row for rows in groups for row in rows]]
    starts = np.cumsum([0, *map(len, groups[:-1])])
    maxima = np.fmax.reduceat(grouped_values, starts)
    minima = np.fmin.reduceat(grouped_values, starts)
    return maxima, np.count_nonzero(maxima > minima, axis=1) > 0


def _describe_entry_lines(table: Table, entry: CaseEntry) -> str:
    lines = [str(line) for line in sorted({table.line_numbers[row] for row in entry.rows})]
    ellipsis = ", …" if len(lines) > 4 else ""
    return f"{quote_names([entry.case.id])} on lines {', '.join(lines[:4])}{ellipsis}"


def _count_ids(cells: Sequence[str]) -> int:
    """Count the distinct ids, with each missing value as a separate id."""
    return sum(count if is_missing(cell) else 1 for cell, count in Counter(cells).items())


def merge_cases(table: Table, case_id: str, cases: list[Case]) -> Case:
    """Return one case with the sources of all `cases`. `table` is cited in the error message."""
    sources = tuple(source for case in cases for source in case.sources)
    kinds = sorted({source.kind for source in sources})
    if len(kinds) > 1:
        raise table.make_error(
            f"expected files of one kind for {quote_names([case_id])}, got different kinds "
            f"({', '.join(kinds)}). Keep one kind in the input directory."
        )
    return Case(case_id, sources)
