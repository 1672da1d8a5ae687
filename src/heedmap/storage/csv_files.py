"""CSV files that are safe from formula injection in spreadsheets, and that round-trip exactly."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from heedmap.storage.keys import FAILURE_COLUMNS
from heedmap.utils.errors import Failure, translate_corruption_errors
from heedmap.utils.files import write_atomically

if TYPE_CHECKING:
    import pandas as pd

# A leading apostrophe prevents a spreadsheet from evaluating a cell as a formula. Text that starts
# with an apostrophe is escaped too, so that a reader can always remove the first one.
_ESCAPED_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n", "'")
_TEXT_COLUMNS = ("case", "finding", "call", "source", "evidence", "reason", "predicted")
_INTEGER_COLUMNS = ("label", "fold", "group", "step", "event", "peak_source", "peak_slice")


@contextmanager
def open_csv_writer(
    path: Path, header: Sequence[str]
) -> Iterator[Callable[[Iterable[object]], None]]:
    """Yield a function that writes one row. The file is created atomically when the block ends."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_escape_cell, header))
        yield lambda row: writer.writerow(map(_escape_cell, row))


def read_csv_table(path: Path) -> "pd.DataFrame":
    import pandas as pd  # Slow to import, and `embed` only writes.

    dataframe = pd.read_csv(io.BytesIO(_read_complete_file(path)), dtype=str, keep_default_na=False)
    for column in dataframe:
        if column in _TEXT_COLUMNS:
            dataframe[column] = dataframe[column].str.removeprefix("'")
        else:  # The default float parser of pandas does not round-trip exactly.
            values = dataframe[column].replace("", "nan").to_numpy(object).astype(float)
            is_integer = column in _INTEGER_COLUMNS and (values % 1 == 0).all()
            dataframe[column] = values.astype(int) if is_integer else values
    return dataframe


def read_csv_rows(path: Path) -> list[list[str]]:
    lines = io.StringIO(_read_complete_file(path).decode(), newline="")
    return [[*map(unescape_cell, row)] for row in csv.reader(lines)]


def write_failures(directory: Path, failures: Sequence[Failure]) -> None:
    """Write `failed.csv`, if any case failed."""
    if failures:
        with open_csv_writer(directory / "failed.csv", FAILURE_COLUMNS) as write_row:
            for failure in failures:
                write_row(failure)


def read_failures(directory: Path) -> list[Failure]:
    path = directory / "failed.csv"
    with translate_corruption_errors(path):
        return [Failure(*row) for row in read_csv_table(path).to_numpy()] if path.exists() else []


def unescape_cell(cell: str) -> str:
    """Remove the escaping apostrophe, if any, from a cell that a user may have edited."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_ESCAPED_PREFIXES) else cell


def _read_complete_file(path: Path) -> bytes:
    content = path.read_bytes()
    if not content.endswith(b"\n"):
        raise ValueError("expected a final newline, got a truncated last row")
    return content


def _escape_cell(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_ESCAPED_PREFIXES) else cell
