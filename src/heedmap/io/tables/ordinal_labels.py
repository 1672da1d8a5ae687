"""Detection of ordinal classes, and of their order, from the class names and the column's name."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from heedmap.io.tables.headers import split_words
from heedmap.io.tables.text_labels import normalize_label_name

_ROMAN_SCALE = "0 i ii iii iv v vi vii viii ix x"
# Spaces separate the ranks of a scale, and `|` separates synonyms.
_WORD_SCALES = (
    "no|none|normal|absent minimal mild moderate severe proliferative",
    "no|none|normal|benign low intermediate|medium high",
    "well moderate|moderately poor|poorly undifferentiated",
)
_ORDINAL_WORD = re.compile(
    r".*(?:grad(?:e|es|ing)?|stag(?:e|es|ing)|scores?|level|severity|rads)|ordinal|rank|rating|degree"
    r"|scale|tier|risk|count|gleason|isup|kl|kellgren|ecog|nyha|figo|mrs|fazekas|metavir|ishak"
)
# Grades, TNM and fibrosis stages, immunohistochemistry scores, and bare Roman numerals.
_ORDINAL_NOTATION = re.compile(r"(?:gg?|y?[cp]?[tn]|f)\d[a-d]?|0|\d\+|[iv]+")
_NOMINAL_WORD = re.compile(r".*types?|cluster|group|arm|sequence")


def infer_ordinal_ranks(classes: Sequence[str], column: str | None = None) -> NDArray | None:
    """Return each class's rank from 0, or None unless there are three or more ordinal classes.

    Classes are ordinal if each contains a word of one scale. Numbered classes, such as CMS1 to
    CMS4, are ordinal only if their names or `column` denote a grade, a stage or the like.
    """
    names = [normalize_label_name(name) for name in classes]
    candidate_ranks = [_parse_scale_ranks(names, scale) for scale in _WORD_SCALES]
    if _has_ordinal_numbering(names, column or ""):
        candidate_ranks[:0] = _parse_numeric_ranks(names), _parse_scale_ranks(names, _ROMAN_SCALE)
    for ranks in candidate_ranks:
        if ranks and len(set(ranks)) == len(names) > 2:
            return np.argsort(np.argsort(ranks))
    return None


def _has_ordinal_numbering(names: Sequence[str], column: str) -> bool:
    def has_word(pattern: re.Pattern[str], text: str) -> bool:
        return any(map(pattern.fullmatch, split_words(re.sub(r"\d", " ", text))))

    if has_word(_ORDINAL_WORD, column) or all(has_word(_ORDINAL_WORD, name) for name in names):
        return True
    return all(map(_ORDINAL_NOTATION.fullmatch, names)) and not has_word(_NOMINAL_WORD, column)


def _parse_numeric_ranks(names: Sequence[str]) -> list[float] | None:
    """Return the number in each name, if each has exactly one and all have the same prefix."""
    pattern = re.compile(r"(\D*)(\d+(?:\.\d+)?)(\D*)")
    matches = list(filter(None, map(pattern.fullmatch, names)))
    has_common_prefix = len(matches) == len(names) and len({match[1] for match in matches}) == 1
    return [float(match[2]) for match in matches] if has_common_prefix else None


def _parse_scale_ranks(names: Sequence[str], scale: str) -> list[float] | None:
    """Return each name's rank on `scale`, if each contains exactly one of its words."""
    ranks_by_word = {
        word: rank for rank, synonyms in enumerate(scale.split()) for word in synonyms.split("|")
    }
    ranks = []
    for name in names:
        scale_words = [word for word in re.findall(r"\w+", name) if word in ranks_by_word]
        if len(scale_words) != 1:
            return None
        ranks.append(float(ranks_by_word[scale_words[0]]))
    return ranks
