"""The MR classification of models with `series_rules` 1. Changing it would change their inputs."""

import re
from contextlib import suppress
from functools import lru_cache

from pydicom import Dataset

from heedmap.io.decoder_errors import CorruptFileError
from heedmap.io.readers.dicom.tags import get_tag_text, parse_tag_numbers

_PATTERNS_BY_SEQUENCE = {
    "ADC": r"adc",
    "DWI": r"dwi|dti|diff\w*|trace\w*",
    "SWI": r"swi|swan|t2 ?(?:\*|star)|hemo",
    "TOF": r"tof|mra",
    "T1": r"t1\w*|mp ?rage|f?spgr|bravo",
    "FLAIR": r"(?:t2)?flair|dark fluid",
    "STIR": r"stir|tirm",
    "PD": r"pdw?",
    "T2": r"t2\w*",
}
"""In order of precedence: "T1 FLAIR" is T1, and "T2 FLAIR" is FLAIR."""

_CONTRAST_PATTERN = re.compile(r"\+ ?c\b|\b(?:c\+|(?:t1)?(?:post\w*|gad\w*|gd|ce|km)\b|t1c\b)")


def infer_mr_sequence_v1(dataset: Dataset, description: str) -> str:
    """Return the weighting from the Series Description, else from the timing, else ""."""
    sequence = _classify_by_description(description) or _classify_by_timing(dataset)
    normalized_description = _normalize_description(description)
    has_agent = get_tag_text(dataset, "ContrastBolusAgent").lower() not in ("", "none", "no")
    has_contrast = _CONTRAST_PATTERN.search(normalized_description) or (
        has_agent and not re.search(r"\bpre", normalized_description)
    )
    return "T1 with contrast" if sequence == "T1" and has_contrast else sequence


def _normalize_description(description: str) -> str:
    return re.sub(r"[\s_\-./]+", " ", description.casefold())


@lru_cache(maxsize=1024)
def _classify_by_description(description: str) -> str:
    normalized_description = _normalize_description(description)
    for sequence, pattern in _PATTERNS_BY_SEQUENCE.items():
        if re.search(rf"\b(?:[a-z]|[23]d)?(?:{pattern})(?!\w)", normalized_description):
            return sequence
    return ""


def _classify_by_timing(dataset: Dataset) -> str:
    """Classify only spin echo sequences whose TE, TR and TI are unambiguous."""
    with suppress(CorruptFileError):
        echo_ms, repetition_ms, inversion_ms = (
            (*parse_tag_numbers(dataset, keyword), 0)[0]
            for keyword in ("EchoTime", "RepetitionTime", "InversionTime")
        )
        if echo_ms and repetition_ms and "EP" not in get_tag_text(dataset, "ScanningSequence"):
            if inversion_ms > 1500:
                return "FLAIR"
            if not inversion_ms and echo_ms > 60 and repetition_ms > 1500:
                return "T2"
            if not inversion_ms and echo_ms < 30 and 250 < repetition_ms < 900:
                return "T1"
    return ""
