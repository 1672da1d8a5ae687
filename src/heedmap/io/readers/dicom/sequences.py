"""Classification of MR frames into sequences: by Image Type, then timing, then description."""

import re
from functools import lru_cache
from typing import NamedTuple

from pydicom import Dataset

from heedmap.io.readers.dicom.sequence_descriptions import (
    classify_description,
    infer_contrast_from_description,
)
from heedmap.io.readers.dicom.tags import get_tag_text, parse_optional_number

DIFFUSION_SEQUENCE = "DWI"

_MAP_PATTERNS = {
    "exponential ADC": r"EADC|EXP",
    "ADC": r"ADC(?:[_ ]\w+)?",
    "FA": r"FA|COLFA|DIFFUSION_ANISO",
    "T1 map": r"T1[_ ]MAP",
    "T2 map": r"T2[_ ]MAP",
    "Subtraction": r"SUB|SUBTRACTION",
}
"""The Image Type values of computed maps, which inherit the timing of their source images."""

DERIVED_MAP_SEQUENCES = frozenset(_MAP_PATTERNS)
_SEQUENCES_BY_ACQUISITION_CONTRAST = {
    "FLUID_ATTENUATED": "FLAIR",
    "STIR": "STIR",
    "TOF": "TOF",
    "SWI": "SWI",
    "T2_STAR": "SWI",
    "PROTON_DENSITY": "PD",
    "T1": "T1",
    "T2": "T2",
}
_TRACE_TYPES = {"TRACEW", "ISOTROPIC", "DIFFUSION_ISO"}
_NO_AGENT_PATTERN = re.compile(r"|no|none|n/?a|0|-+|no contrast|without\b.*|nativ\w*")


class _Acquisition(NamedTuple):
    """Acquisition parameters. A number is 0 if it is absent.

    Attributes:
        techniques: The Scanning Sequence values, such as "SE", "GR", "EP" and "IR".
    """

    techniques: frozenset[str]
    echo_ms: float
    repetition_ms: float
    inversion_ms: float
    flip_degrees: float


def infer_mr_sequence(header: Dataset, description: str, b_value: int | None) -> str:
    """Return a frame's sequence, such as "FLAIR" or "T1 with contrast", or "" if it is unknown."""
    image_type = get_tag_text(header, "FrameType") or get_tag_text(header, "ImageType")
    sequence = _classify_frame(
        f"{image_type}\\{get_tag_text(header, 'AcquisitionContrast')}",
        _read_acquisition(header),
        classify_description(description),
        has_diffusion_weighting=bool(b_value),
    )
    if sequence != "T1":
        return sequence
    # Some scanners record the agent in every series of a study, so the description has priority.
    has_contrast = infer_contrast_from_description(description)
    if has_contrast is None:
        has_contrast = _has_contrast_agent(header)
    return "T1 with contrast" if has_contrast else "T1"


def _has_contrast_agent(header: Dataset) -> bool:
    if administered := get_tag_text(header, "ContrastBolusAgentAdministered"):
        return administered == "YES"
    return not _NO_AGENT_PATTERN.fullmatch(get_tag_text(header, "ContrastBolusAgent").lower())


def _read_acquisition(header: Dataset) -> _Acquisition:
    """Read the attributes of the MR Image module, or else their enhanced MR equivalents."""
    techniques = set(re.findall("SE|GR|EP|IR", get_tag_text(header, "ScanningSequence")))
    for keyword, value, technique in (
        ("EchoPulseSequence", "SPIN", "SE"),
        ("EchoPulseSequence", "GRADIENT", "GR"),
        ("EchoPlanarPulseSequence", "YES", "EP"),
        ("InversionRecovery", "YES", "IR"),
    ):
        if get_tag_text(header, keyword) == value:
            techniques.add(technique)

    def read_number(*keywords: str) -> float:
        return next(filter(None, (parse_optional_number(header, key) for key in keywords)), 0.0)

    return _Acquisition(
        frozenset(techniques),
        read_number("EchoTime", "EffectiveEchoTime"),
        read_number("RepetitionTime"),
        read_number("InversionTime", "InversionTimes"),
        read_number("FlipAngle"),
    )


@lru_cache(maxsize=1024)
def _classify_frame(
    image_type: str,
    acquisition: _Acquisition,
    described_sequence: str,
    *,
    has_diffusion_weighting: bool,
) -> str:
    types = {value.strip() for value in image_type.upper().split("\\")}
    for sequence, pattern in _MAP_PATTERNS.items():
        if any(re.fullmatch(pattern, value) for value in types):
            return sequence
    if types & _TRACE_TYPES or {"ORIGINAL", "DIFFUSION"} <= types:
        return DIFFUSION_SEQUENCE
    if described_sequence in DERIVED_MAP_SEQUENCES:
        return described_sequence
    if has_diffusion_weighting or "DIFFUSION" in types:
        return DIFFUSION_SEQUENCE
    declared_sequence = next(
        (name for value, name in _SEQUENCES_BY_ACQUISITION_CONTRAST.items() if value in types), ""
    )
    if declared_sequence not in ("", "T2"):  # FLAIR and STIR may be declared as T2.
        return declared_sequence
    compatible_sequences = _list_compatible_sequences(acquisition)
    if declared_sequence and not {"FLAIR", "STIR"}.intersection(compatible_sequences):
        compatible_sequences = ("T2", "FLAIR", "STIR", "SWI")
    if not compatible_sequences or described_sequence in compatible_sequences:
        return described_sequence
    return compatible_sequences[0]


def _list_compatible_sequences(acquisition: _Acquisition) -> tuple[str, ...]:
    """Return the sequences that the timing allows, most likely first, or () if it allows any."""
    techniques, echo_ms, repetition_ms, inversion_ms, flip_degrees = acquisition
    if echo_ms <= 0 or repetition_ms <= 0 or "EP" in techniques:
        return ()
    if 400 <= inversion_ms <= 1300 and echo_ms < 30:
        return ("T1",)
    if "SE" not in techniques and ("GR" in techniques or 0 < flip_degrees < 60):
        if echo_ms >= 15 and 0 < flip_degrees <= 35:
            return ("SWI",)
        # A shorter TR may be balanced steady-state, which is not T1-weighted.
        is_t1_weighted = echo_ms < 8 and 80 < repetition_ms < 900 and flip_degrees >= 50
        return ("T1", "TOF") if is_t1_weighted else ()
    if inversion_ms > 1500:
        return ("FLAIR",) if echo_ms > 60 else ()
    if 100 <= inversion_ms <= 300 and repetition_ms > 1500:
        # Spectral fat suppression records an Inversion Time too, but no "IR".
        return ("STIR",) if "IR" in techniques or not techniques else ("STIR", "T2", "PD")
    if inversion_ms > 0 or "IR" in techniques:
        return ()
    # The alternatives are the sequences whose distinguishing attribute may have been removed.
    if echo_ms > 60 and repetition_ms > 1500:
        return ("T2", "FLAIR", "STIR", DIFFUSION_SEQUENCE)
    if echo_ms < 30 and 250 < repetition_ms < 900:
        return ("T1",) if techniques or flip_degrees else ("T1", "SWI")
    if echo_ms < 35 and repetition_ms > 1800:
        return ("PD", "STIR") if techniques else ("PD", "STIR", "T1")
    return ()
