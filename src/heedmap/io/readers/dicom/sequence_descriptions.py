"""Interpretation of an MR Series Description, for what the other attributes leave undecided."""

import re
from functools import lru_cache

_PATTERNS_BY_SEQUENCE = {
    "exponential ADC": r"eadc|exp(?:onential)? (?:adc|apparent)",
    "ADC": r"adc\w*|apparent diff\w*",
    "FA": r"fractional aniso\w*|colfa|(?:dti|dwi|diff\w*) (?:.* )?fa",
    "T1 map": r"t1 ?map\w*",
    "T2 map": r"t2 ?map\w*",
    "Subtraction": r"subtract\w*|sub$",
    "DWI": r"dwi\w*|dw|dti\w*|diff\w*|trace\w*",
    "SWI": r"swi\w?|swan|t2 ?(?:\*|star)|hemo",
    "TOF": r"tof\w*|mra",
    "T1": r"t1(?:[23]d)?(?!\d)\w*|mp ?rage|f?spgr|bravo",
    "FLAIR": r"(?:t2)?flair|dark fluid",
    "STIR": r"stir|tirm",
    "PD": r"pdw?",
    "T2": r"t2\w*",
}
"""In order of precedence: "T1 FLAIR" is T1, and "T2 FLAIR" is FLAIR."""

_VERTEBRAL_RANGE_PATTERN = re.compile(
    r"(?<![a-z0-9])(?:[ctl]\d\d?(?: ?[-/] ?| to | thru )[ctls]?\d\d?|c[1-7][ _]t\d\d?)(?![a-z0-9])"
)
_AGENT = r"(?:contrast\w*|con|gad\w*|gd|ce|km|c(?! spine))"
_NO_CONTRAST_PATTERN = re.compile(
    rf"\b(?:t1)?pre(?:{_AGENT}|\b(?! (?:op|sat|surg)))\b"
    rf"|\b(?:no|non|without|w o|wo|sans|sin|ohne) ?{_AGENT}\b"
    r"|\b(?:without|w o|wo)$|\b(?:nativ\w*|unenhanced|non ?enhanced)\b"
)
_POST_CONTRAST_PATTERN = re.compile(rf"\b(?:t1)?post(?:{_AGENT}|\d+|\b(?! (?:op|foss|surg)))\b")
_CONTRAST_PATTERN = re.compile(
    rf"\+ ?{_AGENT}\b|\bc\+|\b(?:t1w?)?(?:contrast\w*|gad\w*|gd|ce|km)\b|\bt1c\b|\bw(?:ith)? con\b"
)
_MINUS_CONTRAST_PATTERN = re.compile(r"(?:[ _]-(?:c|gd)|[ _]c-)(?![a-z0-9]|[ _-]spine)")


@lru_cache(maxsize=1024)
def classify_description(description: str) -> str:
    """Return the sequence that `description` names, or "". "C7-T1" is a range of vertebrae."""
    for text in (_VERTEBRAL_RANGE_PATTERN.sub(" ", description.casefold()), description):
        words = _normalize_description(text)
        for sequence, pattern in _PATTERNS_BY_SEQUENCE.items():
            if re.search(rf"\b(?:[a-z]|[23]d)?(?:{pattern})(?!\w)", words):
                return sequence
    return ""


@lru_cache(maxsize=1024)
def infer_contrast_from_description(description: str) -> bool | None:
    """Return whether contrast was given, or None if `description` says neither, or both."""
    words = _normalize_description(description)
    is_post_contrast = bool(_POST_CONTRAST_PATTERN.search(words))
    if _NO_CONTRAST_PATTERN.search(words) or _MINUS_CONTRAST_PATTERN.search(description.casefold()):
        return None if is_post_contrast else False
    return True if is_post_contrast or _CONTRAST_PATTERN.search(words) else None


def parse_described_b_value(description: str) -> int | None:
    """Return the b-value in a description such as "DWI b1000", unless it lists several."""
    words = _normalize_description(description)
    matches = re.findall(r"\bb ?=? ?(\d{1,4}(?: \d{2,4}\b)*)\b", words)
    return int(matches[0]) if len(matches) == 1 and matches[0].isdigit() else None


def _normalize_description(description: str) -> str:
    return re.sub(r"[\s_\-./]+", " ", description.casefold()).strip()
