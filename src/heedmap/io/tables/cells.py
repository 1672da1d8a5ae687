"""Normalization and classification of cell values."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum

from heedmap.io.tables.headers import strip_separators
from heedmap.io.tables.placeholders import is_placeholder


class CellLabel(IntEnum):
    NEGATIVE = 0
    POSITIVE = 1
    UNCERTAIN = 2
    BLANK = 3
    PLACEHOLDER = 4  # Unlike a blank cell, "Not Reported" never means negative.
    OTHER = 5


_TOKENS_BY_LABEL = {
    CellLabel.NEGATIVE: (
        "0 -0 no n false f negative neg absent unchecked nein falsch non faux falso ✗ ☐"
    ),
    CellLabel.POSITIVE: (
        "1 yes y true t positive pos present checked x ja wahr oui vrai verdadero ✓ ✔ ☑"
    ),
    CellLabel.UNCERTAIN: "-1 −1 ? uncertain unknown unsure equivocal indeterminate maybe",
    CellLabel.BLANK: "na n/a n.a. #n/a <na> nan null missing - – — .",
}
_LABELS_BY_TOKEN = {
    token: label for label, tokens in _TOKENS_BY_LABEL.items() for token in tokens.split()
}
_LABELS_BY_TOKEN[""] = CellLabel.BLANK
_NORMAL_CLASS = re.compile(r"normal(tissue)?|healthy|control|negative|none|notumou?r")
_INTEGER = re.compile(r"\+?(-?\d+)(?:[.,]0+)?")
_SCIENTIFIC_NOTATION = re.compile(r"-?\d(?:\.\d+)?e[+-]\d\d?")
_NUMBER = re.compile(r"[+-]?[\d.,]*\d(?:e[+-]?\d+)?%?")


def normalize_cell(cell: str) -> str:
    """Return `cell` in lower case, with an integer such as `1.0` or `1,0` written as `1`."""
    text = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
    if _SCIENTIFIC_NOTATION.fullmatch(text) and float(text).is_integer():
        text = f"{float(text):f}"
    integer_match = _INTEGER.fullmatch(text)
    return integer_match[1] if integer_match else text


def classify_cell(cell: str) -> CellLabel:
    text = normalize_cell(cell)
    if text in _LABELS_BY_TOKEN:
        return _LABELS_BY_TOKEN[text]
    return CellLabel.PLACEHOLDER if is_placeholder(text) else CellLabel.OTHER


def is_missing(cell: str) -> bool:
    """Return whether a numeric or categorical cell denotes a missing value."""
    text = normalize_cell(cell)
    return _LABELS_BY_TOKEN.get(text) is CellLabel.BLANK or is_placeholder(text)


def count_cell_labels(cells: Sequence[str]) -> Counter[CellLabel]:
    counts: Counter[CellLabel] = Counter()
    for cell, count in Counter(cells).items():
        counts[classify_cell(cell)] += count
    return counts


def is_binary_column(cells: Sequence[str]) -> bool:
    """Return whether `cells` are all binary labels, uncertain or missing, and not all missing."""
    unique_cells = set(cells)
    if any(classify_cell(cell) is CellLabel.OTHER for cell in unique_cells):
        return False
    return not all(map(is_missing, unique_cells))


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(normalize_cell(cell)) is not None


def is_no_finding(name: str) -> bool:
    return strip_separators(name) in ("nofinding", "nofindings")


def is_normal_class(name: str) -> bool:
    """Return whether the class `name` denotes the absence of disease, as "healthy" does."""
    return is_no_finding(name) or bool(_NORMAL_CLASS.fullmatch(strip_separators(name)))
