"""Reading of fixed splits from a column, a list of test ids, or files with a column per subset."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from heedmap.dataset.infer.bag_assembly import CaseEntry
from heedmap.dataset.infer.lookup import CaseIndex
from heedmap.dataset.infer.matching import match_ids, match_table, reject_ambiguous_ids
from heedmap.dataset.manifest import Manifest, Split, collect_split_indices
from heedmap.io.tables import headers
from heedmap.io.tables.cells import (
    CellLabel,
    classify_cell,
    is_binary_column,
    is_missing,
    normalize_cell,
)
from heedmap.io.tables.sheets import read_sheets
from heedmap.io.tables.table import Table, read_table
from heedmap.options import TableLike
from heedmap.utils.errors import HeedmapError
from heedmap.utils.text import format_count, quote_names

_PATTERNS_BY_SUBSET = {
    "train": re.compile(r"(is)?train(ing|val)?(set)?"),
    "val": re.compile(r"(is)?(val|valid|validate|validation|dev|tune|tuning)(set)?"),
    "test": re.compile(r"(is)?(test|testing|holdout|heldout)(set)?"),
}
_MAX_FOLD_COUNT = 100

SplitAssignments = list[tuple[int, str]]
"""Pairs of an entry index and the name of a subset or a fold, as a table spells it."""


class SplitReader:
    """Reads splits as indices into `entries`, and collects warnings in `notes`."""

    def __init__(self, entries: list[CaseEntry], encoding: str | None) -> None:
        self.notes: list[str] = []
        self._entries = entries
        self._encoding = encoding

    def read_splits(self, table: Table, split_spec: TableLike) -> list[Split]:
        """Read a value of `--splits`: a column of `table`, a file, a directory or a DataFrame."""
        path = Path(split_spec) if isinstance(split_spec, str | Path) else None
        if column := path and table.find_column(str(split_spec)):
            entry_rows = (
                (index, row) for index, entry in enumerate(self._entries) for row in entry.rows
            )
            return self._read_split_column(table, column, entry_rows)
        if path and not path.exists():
            raise table.make_error(
                f"--splits: expected a file, a directory or a column, got {split_spec}.\n"
                f"The columns are {quote_names(table.columns, max_count=20)}."
            )
        # An id in a split may refer to a bag or to one of its files.
        cases_by_id = {
            entry.case.id: (entry.case, index) for index, entry in enumerate(self._entries)
        }
        for index, entry in enumerate(self._entries):
            cases_by_id |= {
                case.id: (case, index) for case in entry.member_cases if case.id not in cases_by_id
            }
        self._case_index = CaseIndex([case for case, _ in cases_by_id.values()])
        self._entry_indices = [index for _, index in cases_by_id.values()]
        if path is None:
            return self._read_split_table(read_table(split_spec))
        files = _find_split_files(path) if path.is_dir() else [path]
        return [split for file in files for split in self._read_split_file(file)]

    def _read_split_file(self, path: Path) -> list[Split]:
        sheet = read_sheets(path, self._encoding)[0]
        if all(not any(row[1:]) for row in sheet.rows):
            test_ids = [row[0] for row in sheet.rows]
            return [self._read_test_list(Table(path, {"test": test_ids}, sheet.line_numbers))]
        return self._read_split_table(read_table(path, self._encoding))

    def _read_split_table(self, table: Table) -> list[Split]:
        subset_columns = [name for name in table.columns if _parse_subset(name)]
        has_flags = any(is_binary_column(table.columns[name]) for name in subset_columns)
        if subset_columns and not has_flags:
            assignments = [
                (entry_index, name)
                for name in subset_columns
                for entry_index in self._match_id_column(table, name)
            ]
            return [self._build_split(table, table.path.stem, assignments)]
        split_columns = [name for name in table.columns if headers.is_split(name)]
        if not subset_columns and not split_columns:
            raise table.make_error(
                "--splits: expected a list of test ids, id columns named train, val and test, "
                'or ids and a column named "split" or "fold", '
                f"got {format_count(len(table.columns), 'column')} with other names."
            )
        matching = match_table(table, self._case_index.cases)
        matches = map(matching.matches_by_id.get, table.columns[matching.column])
        entry_rows = [
            (self._entry_indices[case_index], row)
            for row, match in enumerate(matches)
            if match
            for case_index in match.case_indices
        ]
        if len(subset_columns) > 1:
            assignments = [
                (entry_index, name)
                for name in subset_columns
                for entry_index, row in entry_rows
                if classify_cell(table.columns[name][row]) is CellLabel.POSITIVE
            ]
            return [self._build_split(table, table.path.stem, assignments)]
        return [
            split
            for name in split_columns or subset_columns
            for split in self._read_split_column(table, name, entry_rows)
        ]

    def _read_test_list(self, table: Table) -> Split:
        if "train" in table.path.stem.lower() and "test" not in table.path.stem.lower():
            raise table.make_error(
                "expected a list of test ids, got a file whose name suggests training cases. "
                "Pass the test ids to --splits."
            )
        test_indices = set(self._match_id_column(table, "test"))
        assignments = [
            (index, "test" if index in test_indices else "train")
            for index in range(len(self._entries))
        ]
        return self._build_split(table, table.path.stem, assignments)

    def _match_id_column(self, table: Table, column: str) -> list[int]:
        """Return the indices of the entries whose ids `column` lists."""
        matching = match_ids(table, column, self._case_index)
        reject_ambiguous_ids(table, matching)
        listed_ids = dict.fromkeys(filter(None, table.columns[column]))
        unmatched_ids = [row_id for row_id in listed_ids if row_id not in matching.matches_by_id]
        if unmatched_ids and not matching.matches_by_id and _parse_subset(column) != "val":
            case_ids = (entry.case.id for entry in self._entries)
            raise table.make_error(
                f"none of its {column} ids matches a labeled case.\nThe file lists "
                f"{quote_names(listed_ids, 2)}; the cases are {quote_names(case_ids, 2)}."
            )
        if unmatched_ids:
            self.notes.append(
                f"{table.path.name}: {format_count(len(unmatched_ids), f'{column} id')} with no "
                f"matching case: {quote_names(unmatched_ids)}."
            )
        return [
            self._entry_indices[case_index]
            for match in matching.matches_by_id.values()
            for case_index in match.case_indices
        ]

    def _read_split_column(
        self, table: Table, column: str, entry_rows: Iterable[tuple[int, int]]
    ) -> list[Split]:
        """Read subset names, fold names or binary flags, for pairs of entry and row indices."""
        cells = table.columns[column]
        subset = _parse_subset(column)
        if subset and is_binary_column(cells):
            subsets_by_label = {
                CellLabel.POSITIVE: subset,
                CellLabel.NEGATIVE: "test" if subset == "train" else "train",
            }
            cells = [subsets_by_label.get(classify_cell(cell), "") for cell in cells]
        values_by_cell = {cell: normalize_cell(cell) for cell in set(cells) if not is_missing(cell)}
        assignments = [
            (entry_index, values_by_cell[cells[row]])
            for entry_index, row in entry_rows
            if cells[row] in values_by_cell
        ]
        unique_values = {value for _, value in assignments} - {"-1"}
        values = sorted(unique_values, key=lambda value: (len(value), value))
        if any(map(_parse_subset, values)):
            if invalid_values := [value for value in values if not _parse_subset(value)]:
                raise table.make_error(
                    f"expected train, val or test in column {quote_names([column])} (--splits), "
                    f"got {quote_names(invalid_values)}. Leave a cell empty to exclude its case."
                )
            return [self._build_split(table, column, assignments)]
        if not 2 <= len(values) <= _MAX_FOLD_COUNT:
            raise table.make_error(
                f"expected train, val and test, or 2 to {_MAX_FOLD_COUNT} fold names, in column "
                f"{quote_names([column])} (--splits), got {format_count(len(values), 'value')}."
            )
        splits = []
        for fold in values:
            fold_assignments = [
                (index, "test" if value == fold else "train") for index, value in assignments
            ]
            splits.append(self._build_split(table, f"{column} {fold}", fold_assignments))
        return splits

    def _build_split(self, table: Table, name: str, assignments: SplitAssignments) -> Split:
        unique_values = {value for _, value in assignments}
        subsets_by_value = {value: _parse_subset(value) for value in unique_values}

        def collect_indices(subset: str) -> np.ndarray:
            indices = [index for index, value in assignments if subsets_by_value[value] == subset]
            return np.unique(np.array(indices, np.intp))

        train, val, test = map(collect_indices, _PATTERNS_BY_SUBSET)
        indices, counts = np.unique(np.concatenate([train, val, test]), return_counts=True)
        if duplicate_ids := [self._entries[index].case.id for index in indices[counts > 1]]:
            raise table.make_error(
                f"split {quote_names([name])} has {format_count(len(duplicate_ids), 'case')} in "
                f"two of train, val and test: {quote_names(duplicate_ids)}. Assign each to one set."
            )
        if len(val) and "test" not in subsets_by_value.values():
            self.notes.append(
                f"Split {quote_names([name])} has no test set, so its val set is used for testing."
            )
            val, test = test, val
        return Split(name, train, val, test)


def apply_fixed_splits(
    manifest: Manifest,
    table: Table,
    entries: list[CaseEntry],
    split_specs: Iterable[TableLike | None],
    encoding: str | None,
) -> Manifest:
    """Add fixed splits to `manifest`, and exclude the cases that are in none of them.

    Args:
        entries: One per case of `manifest`, with its row indices in `table`.
        split_specs: Columns of `table`, files, directories or DataFrames. None is skipped.
    """
    reader = SplitReader(entries, encoding)
    splits: list[Split] = []
    for split_spec in split_specs:
        if split_spec is not None:
            splits += reader.read_splits(table, split_spec)
    if not splits:
        return manifest
    assigned_indices = collect_split_indices(splits)
    notes = [*reader.notes, *_describe_overlaps(splits, manifest.patient_indices)]
    if unassigned_ids := np.delete(manifest.ids, assigned_indices).tolist():
        notes.append(
            f"Excluded: {format_count(len(unassigned_ids), 'case')} in no split: "
            f"{quote_names(unassigned_ids)}."
        )
    manifest = replace(manifest, splits=splits).add_notes(*notes)
    return manifest.select_cases(assigned_indices).remove_split_overlap()


def _describe_overlaps(splits: Sequence[Split], patient_indices: np.ndarray) -> list[str]:
    """Count the patients in both train and val, and the cases that are in several test sets."""
    notes = []
    for split in splits:
        shared_patients = np.intersect1d(patient_indices[split.train], patient_indices[split.val])
        if shared_count := len(np.setdiff1d(shared_patients, patient_indices[split.test])):
            notes.append(
                f"Split {quote_names([split.name])} has {format_count(shared_count, 'patient')} in "
                "both train and val, which can make its probabilities overconfident."
            )
    test_counts = np.bincount(np.concatenate([split.test for split in splits]))
    if repeated_count := int((test_counts > 1).sum()):
        notes.append(f"The test sets overlap in {format_count(repeated_count, 'case')}.")
    return notes


def _parse_subset(text: str) -> str | None:
    """Return "train", "val" or "test" if `text` is a spelling of it, and otherwise None."""
    name = headers.strip_separators(text)
    subsets = (subset for subset, pattern in _PATTERNS_BY_SUBSET.items() if pattern.fullmatch(name))
    return next(subsets, None)


def _find_split_files(directory: Path) -> list[Path]:
    """List files such as `splits_0.csv`, without CLAM's `_bool` and `_descriptor` variants."""
    for pattern in (r"(splits?|folds?)[-_]?\d+\.(csv|tsv|xlsx)", r"test[-_\w]*\.txt"):
        files = [
            file for file in directory.iterdir() if re.fullmatch(pattern, file.name, re.IGNORECASE)
        ]
        if files:
            return sorted(files, key=lambda file: (len(file.name), file.name))
    raise HeedmapError(
        f"{directory}: expected a file such as splits_0.csv or test_list.txt (--splits), got none."
    )
