"""The `Table` type, with detection of the header row and of the workbook sheet to read."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from heedmap.io.tables import headers
from heedmap.io.tables.cells import is_number
from heedmap.io.tables.clinical_exports import (
    REDCAP_STATUS_COLUMN,
    drop_secondary_headers,
    normalize_checkboxes,
)
from heedmap.io.tables.sheets import Sheet, convert_dataframe_to_sheet, read_sheets
from heedmap.options import TableLike
from heedmap.utils.errors import HeedmapError
from heedmap.utils.text import quote_names, to_single_line

_SAMPLE_ROW_COUNT = 100
# The apostrophe that prevents a spreadsheet from evaluating a cell as a formula.
_FORMULA_ESCAPE = re.compile(r"^'(?=[=+@-])")


@dataclass(frozen=True)
class Table:
    """Named columns of equal length, whose cells are stripped strings.

    Attributes:
        path: The file, or a placeholder for a DataFrame. It prefixes error messages.
        columns: The cells, by column name.
        line_numbers: Each row's 1-based line number in the file.
        notes: Messages for the user on how the table was read.
        finding_columns: The columns that were created by pivoting a long table or a box table.
        unfiltered_table: The table from which these rows were selected, if any.
    """

    path: Path
    columns: dict[str, Sequence[str]]
    line_numbers: Sequence[int]
    notes: tuple[str, ...] = ()
    finding_columns: tuple[str, ...] = ()
    unfiltered_table: "Table | None" = None

    def __len__(self) -> int:
        return len(self.line_numbers)

    def find_column(self, name: str) -> str | None:
        """Return the column called `name`, ignoring letter case and separators, or None."""
        if name in self.columns:
            return name
        key = headers.normalize_name(name)
        return next(
            (column for column in self.columns if headers.normalize_name(column) == key), None
        )

    def find_columns(self, names: Sequence[str]) -> list[str | None]:
        """Return each name's column, or None. A column that equals one name matches no other."""
        columns_by_name = headers.match_names(names, self.columns)
        return [columns_by_name.get(name) for name in names]

    def require_column(self, name: str, option: str) -> str:
        """Return the column called `name`, or raise an error that cites `option` as its origin."""
        if column := self.find_column(name):
            return column
        raise self.make_error(
            f"expected a column named {quote_names([name])} ({option}), got the columns "
            f"{quote_names(self.columns, max_count=20)}."
        )

    def select_rows(self, rows: Sequence[int]) -> "Table":
        columns: dict[str, Sequence[str]] = {
            name: [cells[row] for row in rows] for name, cells in self.columns.items()
        }
        return replace(self, columns=columns, line_numbers=[self.line_numbers[row] for row in rows])

    def make_error(self, message: str) -> HeedmapError:
        return HeedmapError(f"{self.path}: {message}")


def read_table(table: TableLike, encoding: str | None = None) -> Table:
    """Read a file or a DataFrame.

    Of several sheets, the first with an id column is read, or else the one with the most cells.
    """
    if not isinstance(table, str | os.PathLike):
        sheet = drop_secondary_headers(convert_dataframe_to_sheet(table))
        return build_table(get_table_name(table), sheet, header_index=0)
    path = Path(table)
    sheets = [*map(drop_secondary_headers, read_sheets(path, encoding))]
    sheet = next(filter(_has_id_column, sheets), None) or max(sheets, key=_count_cells)
    parsed_table = build_table(path, sheet, header_index=_find_header_index(sheet))
    if len(sheets) > 1:
        note = f"Only the sheet {quote_names([sheet.name])} was read."
        return replace(parsed_table, notes=(note,))
    return parsed_table


def get_table_name(table: TableLike) -> Path:
    """Return the name of `table` for messages: its path, or "the DataFrame"."""
    return Path(table if isinstance(table, str | os.PathLike) else "the DataFrame")


def build_table(path: Path, sheet: Sheet, *, header_index: int) -> Table:
    """Build a table with row `header_index` of `sheet` as its header, dropping the rows above."""
    if len(sheet.rows) <= header_index + 1:
        raise HeedmapError(f"{path}: expected data below the header, got no rows.")
    header = sheet.rows[header_index]
    rows = sheet.rows[header_index + 1 :]
    line_numbers = sheet.line_numbers[header_index + 1 :]
    for line, row in zip(line_numbers, rows, strict=True):
        if not sheet.name and any(row[len(header) :]):
            raise HeedmapError(
                f"{path}: line {line}: expected at most {len(header)} cells, as in the header, "
                f"got {len(row)}. Put quotes around a cell that contains the delimiter."
            )
    columns: dict[str, Sequence[str]] = {}
    for position, (title, *cells) in enumerate(zip_longest(header, *rows, fillvalue=""), 1):
        if "'" in "".join([title, *cells]):
            title, *cells = (_FORMULA_ESCAPE.sub("", cell) for cell in (title, *cells))
        name = to_single_line(title) or f"{headers.UNNAMED_COLUMN_PREFIX} {position}"
        if name == REDCAP_STATUS_COLUMN and name in columns:
            name = f"{name} {position}"
        values = normalize_checkboxes(name, cells)
        if (title or any(cells)) and columns.setdefault(name, values) != values:
            raise HeedmapError(
                f"{path}: expected unique column names, got {quote_names([name])} twice. "
                "Rename one of the columns."
            )
    return Table(path, columns, line_numbers)


def _has_id_column(sheet: Sheet) -> bool:
    return any(map(headers.is_id, sheet.rows[_find_header_index(sheet)]))


def _count_cells(sheet: Sheet) -> int:
    return sum(map(len, sheet.rows))


def _find_header_index(sheet: Sheet) -> int:
    """Return the index of the header row, skipping comments, titles and column group names."""
    rows = sheet.rows[:_SAMPLE_ROW_COUNT]
    body_rows = rows[len(rows) // 2 :]
    cell_counts = Counter(column for row in body_rows for column, cell in enumerate(row) if cell)
    used_columns = sorted(
        column for column, count in cell_counts.items() if 2 * count > len(body_rows)
    )
    required_columns = used_columns[1:] or used_columns  # A saved DataFrame index has no name.
    complete_indices = [
        index
        for index, row in enumerate(rows[:20])
        if all(column < len(row) and row[column] for column in required_columns)
    ]
    # A row that starts with "#" is the header only if the row below the comments is not.
    comment_count = next((index for index, row in enumerate(rows) if row[0][:1] != "#"), 0)
    # Rows of export metadata can be as wide as the table, but they name no id column.
    for index in dict.fromkeys([comment_count, *range(len(rows[:20]))]):
        row = rows[index]
        is_wide = index in complete_indices or 2 * sum(map(bool, row)) > max(len(used_columns), 2)
        if (
            is_wide
            and any(map(headers.is_id, row))
            and not _is_false_header(index, complete_indices, rows)
        ):
            return index
    return complete_indices[0] if complete_indices else 0


def _is_false_header(index: int, complete_indices: list[int], rows: list[tuple[str, ...]]) -> bool:
    """Return whether an id-like cell of `rows[index]`, such as "case", is a value or a group name.

    `complete_indices` are the rows that have a cell in every required column.
    """
    if any(map(is_number, rows[index])):
        return True
    if index not in complete_indices:
        return any(any(map(headers.is_id, row)) for row in rows[index + 1 : index + 2])
    id_names = [cell for cell in rows[index] if headers.is_id(cell)]
    other_rows = [
        row for row in rows[complete_indices[0] :] if row != rows[index] and row[0][:1] != "#"
    ]
    return all(any(name in row for row in other_rows) for name in id_names)
