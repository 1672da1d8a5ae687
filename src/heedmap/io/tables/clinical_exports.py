"""Normalization of the header rows and checkboxes that TCGA and REDCap export."""

from collections.abc import Sequence

from heedmap.io.tables import headers
from heedmap.io.tables.sheets import Sheet

_MAX_HEADER_ROW_COUNT = 20

REDCAP_STATUS_COLUMN = "Complete?"
"""The name that a REDCap export with labels gives to the status of each of its forms."""


def drop_secondary_headers(sheet: Sheet) -> Sheet:
    """Return `sheet` without the rows of aliases and of `CDE_ID`s under a TCGA biotab header."""
    rows = sheet.rows
    dropped_indices = {1} if _has_alias_row(rows) else set()
    for index, row in enumerate(rows[1:_MAX_HEADER_ROW_COUNT], 1):
        cells = list(filter(None, row))
        if 2 * sum(cell.startswith("CDE_ID:") for cell in cells) > len(cells):
            has_aliases = index > 1 and 2 * sum(map(bool, rows[index - 2])) > len(cells)
            dropped_indices = {index - 1, index} if has_aliases else {index}
            break
    if not dropped_indices:
        return sheet
    indices = [index for index in range(len(rows)) if index not in dropped_indices]
    line_numbers = [sheet.line_numbers[index] for index in indices]
    return Sheet(sheet.name, [rows[index] for index in indices], line_numbers)


def normalize_checkboxes(column: str, cells: Sequence[str]) -> Sequence[str]:
    """Return 1 and 0 for a REDCap checkbox that was exported as its choice or an empty cell."""
    _, choice = headers.split_checkbox_name(column)
    if choice and set(cells) == {choice, ""}:
        return ["1" if cell else "0" for cell in cells]
    return cells


def _has_alias_row(rows: Sequence[tuple[str, ...]]) -> bool:
    """Return whether the second row, and no later one, repeats an id column's name in the first."""
    if len(rows) < 3 or len(set(rows[0]) - {""}) < len(rows[1]):  # It may hold group names.
        return False
    return any(
        name == alias and headers.is_id(name) and not any(name in row for row in rows[2:])
        for name, alias in zip(rows[0], rows[1], strict=False)
    )
