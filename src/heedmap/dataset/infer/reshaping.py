"""Reshaping of long tables, box tables and pairs of tables to one row per id."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from heedmap.dataset.infer.lookup import normalize_id, normalize_id_path
from heedmap.io.tables import headers
from heedmap.io.tables.boxes import find_box_columns
from heedmap.io.tables.cells import (
    CellLabel,
    classify_cell,
    is_binary_column,
    is_missing,
    is_no_finding,
    is_number,
)
from heedmap.io.tables.table import Table
from heedmap.utils import limits
from heedmap.utils.text import format_count, quote_names, to_single_line

_VALUE_COLUMN_NAMES = ("value", "present", "presence")
_EMPTY_LABELS = (CellLabel.BLANK, CellLabel.PLACEHOLDER)


def pivot_long_table(table: Table, case_ids: Iterable[str], id_column: str | None = None) -> Table:
    """Pivot a long table to one column per finding. Return any other table unchanged.

    Args:
        case_ids: The known ids, which distinguish a case such as `eye_left` from an id with a
            finding suffix, such as `ID_1_epidural`.
        id_column: A column to treat as a key, in addition to those with id-like names.
    """
    id_column = table.find_column(id_column) if id_column else None
    key_columns = [name for name in table.columns if headers.is_id(name) or name == id_column]
    data_columns = [
        name
        for name in table.columns
        if name not in key_columns and not (headers.is_metadata(name) or headers.is_unnamed(name))
    ]
    value_columns = list(filter(_is_value_column_name, data_columns))
    if not value_columns:
        value_columns = [name for name in data_columns if is_binary_column(table.columns[name])]
    if len(value_columns) != 1:
        return table
    value_column = value_columns[0]
    text_columns = [name for name in data_columns if name != value_column]
    finding_columns = list(filter(headers.is_diagnosis, text_columns)) or text_columns[-1:]
    if not finding_columns:
        if len(key_columns) == 1:
            return _pivot_by_id_suffix(table, key_columns[0], value_column, case_ids)
        return table
    finding_column = finding_columns[0]
    key_columns = key_columns or [name for name in text_columns if name != finding_column]
    if (
        len(finding_columns) == 1
        and key_columns
        and _is_long_table(table, key_columns, finding_column, value_column)
    ):
        return _pivot_table(table, key_columns, finding_column, value_column)
    return table


def aggregate_box_rows(table: Table) -> Table:
    """Convert a table with a row per box to one with a row per image and a column per finding.

    An image has the findings of all its boxes, from any annotator. Any other table is unchanged.
    """
    box_columns, _ = find_box_columns(table)
    diagnosis_columns = list(filter(headers.is_diagnosis, table.columns))
    text_columns = [
        name
        for name in diagnosis_columns
        if not all(map(is_number, set(table.columns[name]) - {""}))
    ]
    key_columns = [
        name
        for name in table.columns
        if headers.is_id(name) and not headers.is_annotator(name) and name not in diagnosis_columns
    ]
    if not (box_columns and key_columns and len(text_columns) == 1):
        return table
    canonical_names = _map_finding_spellings(table, text_columns[0])
    findings_by_key: dict[tuple[str, ...], set[str]] = {}
    first_rows: dict[tuple[str, ...], int] = {}
    keyed_names = zip(
        _build_row_keys(table, key_columns), table.columns[text_columns[0]], strict=True
    )
    for row, (key, name) in enumerate(keyed_names):
        first_rows.setdefault(key, row)
        findings_by_key.setdefault(key, set()).update(
            [canonical_names[name]] if name in canonical_names else []
        )
    if len(findings_by_key) == len(table) and not any(map(is_no_finding, canonical_names)):
        return table
    annotator_columns = filter(headers.is_annotator, table.columns)
    dropped_columns = [*box_columns, *diagnosis_columns, *annotator_columns]
    other_columns = {
        name: cells for name, cells in table.columns.items() if name not in dropped_columns
    }
    wide_table = replace(table, columns=other_columns).select_rows(list(first_rows.values()))
    label_columns: dict[str, Sequence[str]] = {
        finding: [str(int(finding in findings)) for findings in findings_by_key.values()]
        for finding in sorted(set(canonical_names.values()))
    }
    note = (
        "The table has one row per box: a case is positive for every finding that its rows list "
        f"in column {quote_names(text_columns)}."
    )
    return replace(
        wide_table,
        columns=label_columns | wide_table.columns,
        notes=(*table.notes, note),
        finding_columns=tuple(label_columns),
    )


def join_tables(left: Table, right: Table) -> Table:
    """Return the inner join of two tables. `right` is the table of `--patients`.

    The keys are their shared id columns, else their patient columns, else all shared columns.
    """
    # Both dictionaries map a column of `left` to its counterpart in `right`.
    shared_columns = {name: match for name in left.columns if (match := right.find_column(name))}
    key_columns = {name: match for name, match in shared_columns.items() if headers.is_id(name)}
    if not key_columns:
        left_patient = next(filter(headers.is_patient, left.columns), None)
        right_patient = next(filter(headers.is_patient, right.columns), None)
        key_columns = (
            {left_patient: right_patient} if left_patient and right_patient else shared_columns
        )
    if not key_columns:
        raise left.make_error(
            f"expected a column in common with {right.path} (--patients), got none. "
            "Give the patient column the same name in both tables."
        )
    right_rows_by_key: dict[tuple[str, ...], list[int]] = {}
    for row, key in enumerate(_build_row_keys(right, key_columns.values())):
        if not any(map(is_missing, key)):
            right_rows_by_key.setdefault(key, []).append(row)
    matches_per_row = [right_rows_by_key.get(key, []) for key in _build_row_keys(left, key_columns)]
    if sum(map(len, matches_per_row)) > 2 * (len(left) + len(right)):
        raise left.make_error(
            f"expected unique values of {quote_names(key_columns)} in this table or in "
            f"{right.path}, got duplicates in both."
        )
    left_rows = [row for row, matches in enumerate(matches_per_row) for _ in matches]
    right_rows = [row for matches in matches_per_row for row in matches]
    if not left_rows:
        raise left.make_error(
            f"no value of {quote_names(key_columns)} is also in {right.path} (--patients)."
        )
    note = (
        f"{left.path.name} and {right.path.name} were joined on {quote_names(key_columns)}. "
        f"Unmatched: {format_count(len(left) - len(set(left_rows)), 'row')} of the first, "
        f"{len(right) - len(set(right_rows)):,} of the second."
    )
    duplicate_columns = {*shared_columns.values(), *key_columns.values()}
    added_columns = {
        name: cells
        for name, cells in right.select_rows(right_rows).columns.items()
        if name not in duplicate_columns
    }
    joined = left.select_rows(left_rows)
    return replace(
        joined, columns=joined.columns | added_columns, notes=(*left.notes, *right.notes, note)
    )


def _is_value_column_name(name: str) -> bool:
    return headers.strip_separators(name) in _VALUE_COLUMN_NAMES


def _build_row_keys(table: Table, columns: Iterable[str]) -> Iterable[tuple[str, ...]]:
    normalized_columns = (
        [normalize_id(normalize_id_path(cell)) for cell in table.columns[name]] for name in columns
    )
    return zip(*normalized_columns, strict=True)


def _is_long_table(
    table: Table, key_columns: list[str], finding_column: str, value_column: str
) -> bool:
    """Return whether the headers imply a long table, or the keys repeat with different findings."""
    findings = table.columns[finding_column]
    if all(map(is_number, set(findings))):
        return False
    if _is_value_column_name(value_column) and headers.is_diagnosis(finding_column):
        return True
    keys = list(zip(*(table.columns[name] for name in key_columns), strict=True))
    return len(set(zip(keys, findings, strict=True))) >= 1.5 * len(set(keys))


def _pivot_by_id_suffix(
    table: Table, key_column: str, value_column: str, case_ids: Iterable[str]
) -> Table:
    """Pivot ids such as `ID_63eb1e259_epidural`, if most prefixes occur with each suffix."""
    cells = table.columns[key_column]
    suffixes = [cell.rpartition("_")[2] for cell in cells]
    suffix_counts = Counter(suffixes)
    if not 2 <= len(suffix_counts) <= limits.MAX_FINDINGS:
        return table
    if not all(suffix[:1].isalpha() for suffix in suffix_counts):
        return table
    prefixes = [cell.rpartition("_")[0] for cell in cells]
    folded_suffixes = tuple(f"_{suffix.casefold()}" for suffix in suffix_counts)
    if (
        not all(prefixes)
        or len(set(prefixes)) == 1
        or 2 * min(suffix_counts.values()) <= len(set(prefixes))
        or any(normalize_id_path(suffix) != suffix for suffix in suffix_counts)
        or any(case_id.casefold().endswith(folded_suffixes) for case_id in case_ids)
    ):
        return table
    finding_column = f"suffix of {key_column}"
    columns = {**table.columns, key_column: prefixes, finding_column: suffixes}
    return _pivot_table(replace(table, columns=columns), [key_column], finding_column, value_column)


def _pivot_table(
    table: Table, key_columns: list[str], finding_column: str, value_column: str
) -> Table:
    keys = list(zip(*(table.columns[name] for name in key_columns), strict=True))
    first_rows: dict[tuple[str, ...], int] = {}
    for row, key in enumerate(keys):
        first_rows.setdefault(key, row)
    indices_by_key = {key: index for index, key in enumerate(first_rows)}
    canonical_names = _map_finding_spellings(table, finding_column)
    label_columns = {name: [""] * len(first_rows) for name in sorted(set(canonical_names.values()))}
    findings = table.columns[finding_column]
    values = table.columns[value_column]
    for line, key, finding, value in zip(table.line_numbers, keys, findings, values, strict=True):
        if not (finding in canonical_names and value):
            continue
        cells = label_columns[canonical_names[finding]]
        index = indices_by_key[key]
        if classify_cell(cells[index]) in _EMPTY_LABELS:
            cells[index] = value
        elif classify_cell(value) not in (classify_cell(cells[index]), *_EMPTY_LABELS):
            raise table.make_error(
                f"line {line}: {quote_names([finding])} is {quote_names([value])} here and "
                f"{quote_names([cells[index]])} on an earlier line with the same id. Keep one row."
            )
    other_columns = {
        name: column_cells
        for name, column_cells in table.columns.items()
        if name not in (finding_column, value_column)
    }
    wide_table = replace(table, columns=other_columns).select_rows(list(first_rows.values()))
    note = (
        f"The table is in long format: {quote_names([finding_column])} holds the finding, and "
        f"{quote_names([value_column])} holds its label."
    )
    columns: dict[str, Sequence[str]] = {**label_columns, **wide_table.columns}
    return replace(
        wide_table,
        columns=columns,
        notes=(*table.notes, note),
        finding_columns=tuple(label_columns),
    )


def _map_finding_spellings(table: Table, finding_column: str) -> dict[str, str]:
    """Map each spelling in `finding_column` to the canonical spelling of its finding."""
    spellings = sorted(name for name in set(table.columns[finding_column]) if not is_missing(name))
    names_by_key = {headers.normalize_name(name): name for name in reversed(spellings)}
    if len(names_by_key) > limits.MAX_FINDINGS:
        raise table.make_error(
            f"expected at most {limits.MAX_FINDINGS} findings in column "
            f"{quote_names([finding_column])}, got {len(names_by_key):,}. "
            "Keep only the rows of the findings that you need."
        )
    return {name: to_single_line(names_by_key[headers.normalize_name(name)]) for name in spellings}
