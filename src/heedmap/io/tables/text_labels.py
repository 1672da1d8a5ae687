"""Parsing of one text column that holds lists of findings or mutually exclusive classes."""

import re
from collections.abc import Sequence

import numpy as np

from heedmap.io.tables.cells import (
    CellLabel,
    classify_cell,
    is_missing,
    is_no_finding,
    is_number,
    normalize_cell,
)
from heedmap.io.tables.headers import strip_separators
from heedmap.utils.text import to_single_line

_NO_FINDING_NAMES = ("nofinding", "nofindings", "normal", "none", "healthy", "negative")
# Words such as "maybe" and "indeterminate" can be class names; these tokens cannot.
_UNCERTAIN_TOKENS = ("-1", "−1")
# In TNM staging and in grading, X means "cannot be assessed".
_UNASSESSED_STAGE = re.compile(r"(stage |grade |g|y?[cp]?[tnm])x")
_PUNCTUATION_TRANSLATION = str.maketrans("_‘’“”‐–—", " ''\"\"---")


def normalize_label_name(name: str) -> str:
    """Return a key that is equal for different spellings of one finding or class."""
    text = normalize_cell(name).translate(_PUNCTUATION_TRANSLATION)
    return " ".join(text.split()).removesuffix(".")


class TextLabelColumn:
    """The finding or class names in a text column.

    Attributes:
        is_multilabel: Whether a cell lists any number of findings, rather than one class.
        names_by_key: One spelling of each name, by its normalized key. Sorted by key, with
            integers last and in numeric order.
    """

    def __init__(self, cells: Sequence[str]) -> None:
        self._cells = cells
        known_cells = _select_known_cells(set(cells))
        separator_pattern = "[|;,]" if _has_comma_separated_lists(known_cells) else "[|;]"
        names_by_cell = {cell: _split_cell(cell, separator_pattern) for cell in known_cells}
        self.is_multilabel = any(
            names != [cell] or is_no_finding(cell) for cell, names in names_by_cell.items()
        )
        self._keys_by_cell = {
            cell: set(map(normalize_label_name, names)) for cell, names in names_by_cell.items()
        }
        spellings = {name for names in names_by_cell.values() for name in names}
        display_names = {
            normalize_label_name(name): _format_label_name(name)
            for name in sorted(spellings, reverse=True)
        }
        self.names_by_key = {
            key: display_names[key]
            for key in sorted(display_names, key=lambda key: (len(key) * key.isdigit(), key))
            if not (self.is_multilabel and strip_separators(key) in _NO_FINDING_NAMES)
        }

    def has_other_names(self, findings: Sequence[str]) -> bool:
        return bool(set(self.names_by_key) - set(map(normalize_label_name, findings)))

    def list_unknown_cells(self) -> list[str]:
        return [cell for cell in self._cells if cell not in self._keys_by_cell]

    def encode_labels(self, findings: Sequence[str], blank_value: float) -> np.ndarray:
        """Return labels (rows, findings): `blank_value` in empty rows, NaN in unknown rows."""
        keys = [normalize_label_name(name) for name in findings]
        indices_by_cell = {cell: index for index, cell in enumerate(dict.fromkeys(self._cells))}
        unique_labels = np.full((len(indices_by_cell), len(keys)), np.nan, np.float32)
        for cell, index in indices_by_cell.items():
            if cell in self._keys_by_cell:
                unique_labels[index] = [key in self._keys_by_cell[cell] for key in keys]
            elif classify_cell(cell) is CellLabel.BLANK:
                unique_labels[index] = blank_value
        return unique_labels[[indices_by_cell[cell] for cell in self._cells]]


def _format_label_name(name: str) -> str:
    return normalize_cell(name) if is_number(name) else to_single_line(name)


def _select_known_cells(cells: set[str]) -> set[str]:
    """Return the cells that are not missing, uncertain, or a stage such as "NX" beside "N0"."""
    texts_by_cell = {cell: normalize_cell(cell) for cell in cells if not is_missing(cell)}
    texts = set(texts_by_cell.values())
    unknown_texts = set(_UNCERTAIN_TOKENS)
    for match in filter(None, map(_UNASSESSED_STAGE.fullmatch, texts)):
        if any(re.match(rf"{match[1]}(\d|i+[a-c]?$)", text) for text in texts):
            unknown_texts.add(match[0])
    return {cell for cell, text in texts_by_cell.items() if text not in unknown_texts}


def _split_cell(cell: str, separator_pattern: str) -> list[str]:
    if re.fullmatch(r"\[(['\"].*['\"])?\]", cell):  # A Python list literal, as pandas writes it.
        items = [item.strip(" '\"") for item in re.split(r"['\"],", cell[1:-1])]
    else:
        items = [cell] if is_number(cell) else re.split(separator_pattern, cell)
    return [name for name in map(str.strip, items) if not is_missing(name)]


def _has_comma_separated_lists(cells: set[str]) -> bool:
    """Distinguish "Effusion, Mass", whose items also occur alone, from "Adenocarcinoma, NOS"."""
    item_keys = {
        normalize_label_name(item) for cell in cells if "," in cell for item in cell.split(",")
    }
    standalone_keys = item_keys & set(map(normalize_label_name, cells))
    if 2 * len(standalone_keys) > len(item_keys):
        return True
    return bool(standalone_keys) and any(map(is_no_finding, cells))
