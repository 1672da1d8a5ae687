"""Canonical modality names."""

CROSS_SECTIONAL_MODALITIES = ("CT", "MR", "PT")
"""The modalities whose instances are the slices of a volume."""

SERIES_WILDCARD = "*"
"""A series or sequence selector: each study's primary series, independently of other studies."""

_CANONICAL_NAMES = {"CR": "X-ray", "DX": "X-ray", "XRAY": "X-ray", "MRI": "MR", "PET": "PT"}
_UNSPECIFIC_CODES = ("", "OT", "SC")


def normalize_modality(modality: str | None) -> str | None:
    """Return "CT", "MR", "X-ray" or another DICOM Modality code, or None if it is unspecific."""
    code = "".join(filter(str.isalnum, (modality or "").upper()))
    return None if code in _UNSPECIFIC_CODES else _CANONICAL_NAMES.get(code, code)
