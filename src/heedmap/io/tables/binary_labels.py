"""Parsing of one binary column per finding, including the interpretation of empty cells."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from heedmap.io.tables import headers
from heedmap.io.tables.cells import (
    CellLabel,
    classify_cell,
    count_cell_labels,
    is_binary_column,
    is_no_finding,
    normalize_cell,
)
from heedmap.io.tables.table import Table
from heedmap.options import LABEL_VALUES_BY_NAME, TableOptions
from heedmap.utils.errors import HeedmapError
from heedmap.utils.text import format_count, quote_names


def read_binary_labels(
    table: Table, columns: Sequence[str | None], options: TableOptions
) -> tuple[np.ndarray, list[str]]:
    """Return float32 labels (rows, columns), and notes on empty and uncertain cells.

    A label is NaN where it is unknown, and in every row of a column that is None.
    """
    present_columns = list(filter(None, columns))
    counts: Counter[CellLabel] = Counter()
    for name in present_columns:
        counts += count_cell_labels(table.columns[name])
        if counts[CellLabel.OTHER]:
            raise make_invalid_label_error(table, name)
    blank_policy = options.blank or "unknown"
    blank_reason = ""
    if counts[CellLabel.BLANK] and not options.blank:
        blank_policy, blank_reason = _infer_blank_policy(table, present_columns)
    uncertain_policy = options.uncertain or "unknown"
    values_by_label = {
        CellLabel.NEGATIVE: 0.0,
        CellLabel.POSITIVE: 1.0,
        CellLabel.UNCERTAIN: LABEL_VALUES_BY_NAME[uncertain_policy],
        CellLabel.BLANK: LABEL_VALUES_BY_NAME[blank_policy],
        CellLabel.PLACEHOLDER: np.nan,
    }
    labels = np.full((len(table), len(columns)), np.nan, np.float32)
    for column_index, column in enumerate(columns):
        if column:
            cells = table.columns[column]
            values_by_cell = {cell: values_by_label[classify_cell(cell)] for cell in set(cells)}
            labels[:, column_index] = [values_by_cell[cell] for cell in cells]
    notes = []
    if blank_count := counts[CellLabel.BLANK]:
        notes.append(
            f"{format_count(blank_count, 'empty cell')} read as {blank_policy}{blank_reason}. "
            "Override with --blank."
        )
    if uncertain_count := counts[CellLabel.UNCERTAIN]:
        notes.append(
            f"{format_count(uncertain_count, 'uncertain cell')} (-1) read as {uncertain_policy}. "
            "Override with --uncertain."
        )
    if counts[CellLabel.PLACEHOLDER]:
        notes.append(
            describe_placeholders(
                [
                    cell
                    for name in present_columns
                    for cell in table.columns[name]
                    if classify_cell(cell) is CellLabel.PLACEHOLDER
                ]
            )
        )
    return labels, notes


def describe_placeholders(cells: Sequence[str]) -> str:
    """Return the note on `cells`, which were read as missing values."""
    names = quote_names(dict.fromkeys(cells))
    return f"{format_count(len(cells), 'placeholder')} read as unknown: {names}."


def make_invalid_label_error(table: Table, column: str) -> HeedmapError:
    """Return the error for the first cell of `column` that is not a binary label."""
    numbered_cells = zip(table.line_numbers, table.columns[column], strict=True)
    line, cell = next(
        (line, cell) for line, cell in numbered_cells if classify_cell(cell) is CellLabel.OTHER
    )
    return table.make_error(
        f"line {line}: expected a label (1, 0, -1 for uncertain, or an empty cell) in column "
        f"{quote_names([column])}, got {quote_names([cell])}.\n"
        "Correct the cell, or choose other columns with --findings."
    )


def _infer_blank_policy(table: Table, columns: list[str]) -> tuple[str, str]:
    """Return the default for `--blank`, and the reason as a suffix for the note.

    All rows and all label columns count, so that selecting a subset does not change the result.
    """
    cells_by_column = {
        name: (table.unfiltered_table or table).columns[name]
        for name, cells in table.columns.items()
        if name in columns
        or (not (headers.is_id(name) or headers.is_metadata(name)) and is_binary_column(cells))
    }
    counts_by_column = {name: count_cell_labels(cells) for name, cells in cells_by_column.items()}
    totals: Counter[CellLabel] = sum(counts_by_column.values(), Counter())
    if (
        not totals[CellLabel.NEGATIVE]
        and not totals[CellLabel.UNCERTAIN]
        and totals[CellLabel.POSITIVE]
    ):
        return "negative", ", since the table has only positive labels"
    is_sparse = 2 * totals[CellLabel.BLANK] > totals.total()
    # A report labeler sets "No Finding" to 1 or leaves it empty.
    has_no_finding_column = any(
        is_no_finding(name) and (is_sparse or not counts[CellLabel.NEGATIVE])
        for name, counts in counts_by_column.items()
    )
    # A word such as "Unknown" or "Equivocal" indicates a clinical database instead.
    values = {normalize_cell(cell) for cells in cells_by_column.values() for cell in set(cells)}
    if has_no_finding_column or (is_sparse and values & {"-1", "−1"}):
        return "negative", ' ("not mentioned", as in CheXpert and MIMIC)'
    if is_sparse and totals[CellLabel.POSITIVE] > 2 * totals[CellLabel.NEGATIVE]:
        raise table.make_error(
            "most label cells are empty and most others are positive, so an empty cell may mean "
            '"absent" or "not assessed".\nSpecify which with --blank negative or --blank unknown.'
        )
    return "unknown", ""
