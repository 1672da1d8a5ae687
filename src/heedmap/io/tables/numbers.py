"""Parsing and formatting of numeric columns, with a decimal point or a decimal comma."""

import re

import numpy as np
from numpy.typing import NDArray

from heedmap.io.tables.cells import is_missing, normalize_cell
from heedmap.io.tables.table import Table
from heedmap.utils.text import quote_names

_THOUSANDS_GROUPING = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_AMBIGUOUS_COMMA = re.compile(r"[^,.]*,\d{3}")
_MAX_MAGNITUDE = 1e15


def read_numbers(table: Table, column: str) -> NDArray[np.float64]:
    """Return the values (rows,) of `column`, NaN where missing."""
    cells = table.columns[column]
    texts_by_cell = {
        cell: "".join(cell.replace("−", "-").split()) for cell in set(cells) if not is_missing(cell)
    }
    comma_texts = [text for text in texts_by_cell.values() if "," in text]
    has_thousands_commas = all(map(_THOUSANDS_GROUPING.fullmatch, comma_texts))
    if (
        comma_texts
        and has_thousands_commas
        and all(map(_AMBIGUOUS_COMMA.fullmatch, texts_by_cell.values()))
    ):
        raise table.make_error(
            f"expected unambiguous numbers in column {quote_names([column])}, got "
            f"{quote_names(comma_texts[:1])}, whose comma could separate decimals or thousands. "
            "Save the numbers with a decimal point."
        )
    values_by_cell = {}
    for cell, text in texts_by_cell.items():
        if has_thousands_commas:
            text = text.replace(",", "")
        elif "," in text:
            text = text.replace(".", "").replace(",", ".")
        try:
            values_by_cell[cell] = float(normalize_cell(text))
        except ValueError:
            values_by_cell[cell] = np.inf
    values = np.array([values_by_cell.get(cell, np.nan) for cell in cells])
    if invalid_rows := np.flatnonzero(np.abs(values) > _MAX_MAGNITUDE).tolist():
        row = invalid_rows[0]
        raise table.make_error(
            f"line {table.line_numbers[row]}: expected a number in column {quote_names([column])}, "
            f"got {quote_names([cells[row]])}. Enter a plain number, or leave the cell empty if "
            "the value is unknown."
        )
    return values


def format_number(value: float) -> str:
    """Return the shortest string that parses back to `value`, or "" for NaN."""
    return "" if np.isnan(value) else str(float(value)).removesuffix(".0")


def format_numbers(values: NDArray) -> list[str]:
    return [*map(format_number, values.tolist())]
