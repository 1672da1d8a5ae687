"""Reading of CSV, TSV and XLSX files and DataFrames into rows of strings."""

import csv
import io
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from heedmap.io.tables import headers
from heedmap.utils.errors import HeedmapError

_DELIMITERS = "\t;,|"
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".json", ".gz", ".zip")
_PADDING_CHARACTERS = " \t\r\n\xa0\u3000\u200b\ufeff\0"
_SAMPLE_CHARACTER_COUNT = 200_000


class Sheet(NamedTuple):
    """Non-empty rows and their 1-based line numbers. `name` is empty for a text file."""

    name: str
    rows: list[tuple[str, ...]]
    line_numbers: list[int]


def read_sheets(path: Path, encoding: str | None = None) -> list[Sheet]:
    """Return the non-empty sheets of a file. Raise HeedmapError if there are none."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise HeedmapError(f"{path}: no such file. Specify a CSV, TSV or XLSX table.")
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise HeedmapError(
            f"{path}: expected a CSV, TSV or XLSX table, got a {suffix} file. "
            "Save it as CSV or XLSX."
        )
    if suffix in (".xlsx", ".xlsm"):
        sheets = _read_workbook(path)
    else:
        sheets = [_build_sheet("", _parse_delimited_text(path, _read_text(path, encoding)))]
    if nonempty_sheets := [sheet for sheet in sheets if sheet.rows]:
        return nonempty_sheets
    raise HeedmapError(f"{path}: the file is empty.")


def convert_dataframe_to_sheet(frame: Any) -> Sheet:
    """Return the rows of a DataFrame, Series or mapping as strings. The index may hold the ids."""
    import pandas as pd

    if isinstance(frame, pd.Series | Mapping):
        frame = pd.Series(frame).rename_axis("id").to_frame(getattr(frame, "name", None) or "label")
    if not isinstance(frame, pd.DataFrame):
        raise HeedmapError(
            f"expected a table as a file path or a DataFrame, got {type(frame).__name__}."
        )
    index = frame.index
    has_id_column = any(headers.is_id(str(name)) for name in frame.columns)
    if any(index.names) or not (has_id_column or pd.api.types.is_integer_dtype(index)):
        frame = frame.rename_axis(index.names if any(index.names) else "id")
        frame = frame.reset_index(drop=set(index.names) <= set(frame.columns))
    cells = frame.astype(object).where(frame.notna(), None)
    rows = [frame.columns, *cells.itertuples(index=False, name=None)]
    return _build_sheet("frame", enumerate((map(_format_cell, row) for row in rows), 1))


def _build_sheet(name: str, numbered_rows: Iterable[tuple[int, Iterable[str]]]) -> Sheet:
    sheet = Sheet(name, [], [])
    for line, cells in numbered_rows:
        row = tuple([cell.strip(_PADDING_CHARACTERS) for cell in cells])
        if any(row):
            sheet.rows.append(row)
            sheet.line_numbers.append(line)
    return sheet


def _read_text(path: Path, encoding: str | None) -> str:
    try:
        return path.read_text(encoding or "utf-8").removeprefix("\ufeff")
    except UnicodeError as error:
        raise HeedmapError(
            f"{path}: cannot be decoded as {encoding or 'UTF-8'} text. Save it as UTF-8, "
            "or specify its encoding with --encoding, such as cp1252 or utf-16."
        ) from error
    except LookupError as error:
        raise HeedmapError(
            f'--encoding: expected a text encoding such as cp1252 or utf-16, got "{encoding}".'
        ) from error
    except OSError as error:
        raise HeedmapError(f"{path}: cannot be read: {error.strerror}.") from error


def _parse_delimited_text(path: Path, text: str) -> Iterator[tuple[int, list[str]]]:
    """Detect the delimiter, and yield each row's first line number and its cells."""
    sample = text[:_SAMPLE_CHARACTER_COUNT]
    line = 1
    try:
        delimiter = max(_DELIMITERS, key=lambda candidate: _score_delimiter(sample, candidate))
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise HeedmapError(
            f"{path}: line {line} is not valid CSV ({error}). Check for unbalanced quotes."
        ) from error


def _score_delimiter(sample: str, delimiter: str) -> tuple[int, int]:
    """Count the rows that `delimiter` splits, and those with the most common cell count.

    `csv.Sniffer` fails on title rows and on lists inside cells.
    """
    reader = csv.reader(io.StringIO(sample[: csv.field_size_limit()]), delimiter=delimiter)
    row_counts_by_length = Counter(len(row) for row in islice(reader, 200) if len(row) > 1)
    return row_counts_by_length.total(), max(row_counts_by_length.values(), default=0)


def _read_workbook(path: Path) -> list[Sheet]:
    import openpyxl  # Slow to import, and most tables are text files.

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = []
            for worksheet in workbook.worksheets:
                if worksheet.sheet_state == "visible":
                    worksheet.reset_dimensions()  # Some writers declare too few rows or columns.
                    rows = (map(_format_cell, row) for row in worksheet.values)
                    sheets.append(_build_sheet(worksheet.title, enumerate(rows, 1)))
            return sheets
    except Exception as error:  # openpyxl propagates any exception of its zip and XML parsers.
        raise HeedmapError(
            f"{path}: cannot be read as a workbook ({type(error).__name__}). "
            "It may be empty, corrupt or password-protected: save it again as XLSX or CSV."
        ) from error


def _format_cell(value: object) -> str:
    if isinstance(value, list | tuple | set):
        return "|".join(map(_format_cell, value)) or "No Finding"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value)
