"""Rejection of numbers such as -999 that probably encode a missing value."""

import re
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from heedmap.io.tables.cells import normalize_cell
from heedmap.io.tables.numbers import format_number
from heedmap.io.tables.table import Table
from heedmap.utils.errors import HeedmapError
from heedmap.utils.text import quote_names

_CLASS_SENTINEL = re.compile(r"-9+|9{2,}")
_MEASUREMENT_SENTINELS = [
    -99,
    *(sign * (10**power - 1) for power in range(3, 9) for sign in (1, -1)),
]
_MIN_VALUE_COUNT = 10  # Fewer values do not establish a range.


def reject_sentinel_measurements(table: Table, column: str, values: NDArray) -> None:
    """Raise HeedmapError if `values` (rows,) of `column` contain an outlier such as 999 or -99."""
    is_candidate = np.isin(values, _MEASUREMENT_SENTINELS)
    other_values = values[~is_candidate & ~np.isnan(values)]
    if len(other_values) < _MIN_VALUE_COUNT:
        return
    low, high = other_values.min(), other_values.max()
    is_outlier = (values > 2 * high - low) | (values < (0 if low >= 0 else 2 * low - high))
    if rows := np.flatnonzero(is_candidate & is_outlier).tolist():
        expected = f"a number near the range {format_number(low)} to {format_number(high)}"
        raise _make_sentinel_error(table, column, rows[0], expected, "change its last digit")


def reject_sentinel_classes(table: Table, column: str, classes: Collection[str]) -> None:
    """Raise HeedmapError if a class such as 99 or -9 is not adjacent to another class's number."""
    for name in filter(_CLASS_SENTINEL.fullmatch, classes):
        if str(int(name) - 1) not in classes and str(int(name) + 1) not in classes:
            row = [*map(normalize_cell, table.columns[column])].index(name)
            raise _make_sentinel_error(table, column, row, "a class", "replace it with a name")


def _make_sentinel_error(
    table: Table, column: str, row: int, expected: str, remedy: str
) -> HeedmapError:
    return table.make_error(
        f"line {table.line_numbers[row]}: expected {expected} in column {quote_names([column])}, "
        f"got {quote_names([table.columns[column][row]])}, a common code for a missing value.\n"
        f"Leave those cells empty. If the value is real, {remedy}."
    )
