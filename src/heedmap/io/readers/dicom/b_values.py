"""Reading of a diffusion b-value from the standard attribute or from a vendor's private one."""

import re

from pydicom import Dataset

from heedmap.io.readers.dicom.tags import get_tag_text, parse_optional_number, parse_private_number

_MAX_B_VALUE = 100_000
_GE_B_VALUE_BIAS = 10**9
"""GE adds this to the private b-values of a series that has several."""


def read_b_value(header: Dataset) -> int | None:
    """Return a frame's nominal b-value in s/mm², or None if it records none."""
    b_value = parse_optional_number(header, "DiffusionBValue")
    if b_value is None:
        b_value = _read_vendor_b_value(header)
    if b_value is None or not 0 <= b_value < _MAX_B_VALUE:
        return None
    # Some scanners record the effective value, such as 5 or 995, which varies with the direction.
    step = 10 if b_value < 500 else 50
    return round(b_value / step) * step


def _read_vendor_b_value(header: Dataset) -> float | None:
    for creator, group, offset, vr in (
        ("SIEMENS MR HEADER", 0x0019, 0x0C, "IS"),
        ("Philips Imaging DD 001", 0x2001, 0x03, "FL"),
        ("Image Private Header", 0x0065, 0x09, "FD"),  # United Imaging.
    ):
        if (b_value := parse_private_number(header, creator, group, offset, vr)) is not None:
            return b_value
    scanning_sequence = get_tag_text(header, "ScanningSequence")
    # GE sequences other than spin echo EPI reuse the element.
    if not scanning_sequence or ("EP" in scanning_sequence and "GR" not in scanning_sequence):
        b_value = parse_private_number(header, "GEMS_PARM_01", 0x0043, 0x39, "IS")
        if b_value is not None:
            return b_value % _GE_B_VALUE_BIAS
    # Siemens' Sequence Name and Canon's Image Comments remain when private elements are removed.
    match = re.match(r"\*?(?:ep|re)_b(\d+)", get_tag_text(header, "SequenceName"))
    match = match or re.match(r"b=(\d+)", get_tag_text(header, "ImageComments"))
    return float(match[1]) if match else None
