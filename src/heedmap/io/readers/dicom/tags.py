"""Fast access to DICOM attributes, bypassing pydicom's value conversion and its warnings."""

import math
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

import pydicom
from pydicom import Dataset, uid
from pydicom.datadict import dictionary_VR, keyword_dict
from pydicom.dataelem import DataElement, RawDataElement
from pydicom.multival import MultiValue

from heedmap.io.decoder_errors import CorruptFileError

_FUNCTIONAL_GROUP_KEYWORDS = (
    *("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence"),
    *("PixelValueTransformationSequence", "FrameVOILUTSequence", "FrameContentSequence"),
    *("MREchoSequence", "MRDiffusionSequence", "MRImageFrameTypeSequence", "MRModifierSequence"),
    *("MRTimingAndRelatedParametersSequence", "ContrastBolusUsageSequence"),
)
_STRUCT_CODES_BY_VR = {"FD": "d", "FL": "f"}


def read_dataset(path: Path, *, should_read_pixels: bool = False) -> Dataset:
    """Read a file, even without the preamble and File Meta Information, as in legacy archives."""
    dataset = pydicom.dcmread(path, stop_before_pixels=not should_read_pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit_vr, is_little_endian = dataset.original_encoding
        if is_implicit_vr:
            dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        elif is_little_endian:
            dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        else:
            dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    return dataset


def get_tag_text(dataset: Dataset, keyword: str) -> str:
    """Return the raw value as text, or "" if absent. Several times faster than converting it."""
    element = dataset.get_item(keyword_dict[keyword])
    value = b"" if element is None or element.value is None else element.value
    return value.decode("latin-1").strip("\0 ") if isinstance(value, bytes) else str(value)


def parse_tag_numbers(dataset: Dataset, keyword: str) -> tuple[float, ...]:
    """Parse a DS or IS attribute. Return () if it is absent or empty.

    Raises:
        CorruptFileError: If a value is not a finite number.
    """
    text = get_tag_text(dataset, keyword)
    with suppress(ValueError):
        values = tuple(map(float, text.replace(",", ".").split("\\"))) if text else ()
        if all(map(math.isfinite, values)):
            return values
    raise CorruptFileError(keyword)


def parse_optional_number(dataset: Dataset, keyword: str) -> float | None:
    """Return the first value of a DS, IS, FD or FL attribute, or None if absent or invalid."""
    tag = keyword_dict[keyword]
    element = dataset.get_item(tag)
    return None if element is None else _parse_element_number(element, dictionary_VR(tag))


def parse_private_number(
    dataset: Dataset, creator: str, group: int, offset: int, vr: str
) -> float | None:
    """Return the first value of a private element, or None. `vr` applies if the file has none."""
    element = get_private_element(dataset, creator, group, offset)
    return None if element is None else _parse_element_number(element, vr)


def get_private_element(
    dataset: Dataset, creator: str, group: int, offset: int
) -> DataElement | RawDataElement | None:
    """Return the element at `offset` in the block of `creator`, without converting its value.

    Anonymizers may remove the creator. The first block is then assumed to be the manufacturer's.
    """
    for block in range(0x10, 0x18):
        if (creator_element := dataset.get_item(group << 16 | block)) is None:
            manufacturer = get_tag_text(dataset, "Manufacturer").upper()
            if block > 0x10 or not manufacturer.startswith(creator[:2].upper()):
                return None
        elif creator.upper() not in str(creator_element.value).upper():
            continue
        return dataset.get_item(group << 16 | block << 8 | offset)
    return None


def _parse_element_number(element: DataElement | RawDataElement, default_vr: str) -> float | None:
    value: Any = element.value
    with suppress(ValueError, TypeError, IndexError, struct.error):
        if isinstance(value, bytes):
            vr = default_vr if element.VR in (None, "UN") else str(element.VR)
            if code := _STRUCT_CODES_BY_VR.get(vr):
                byte_order = "<" if getattr(element, "is_little_endian", True) else ">"
                value = struct.unpack_from(byte_order + code, value)[0]
            else:
                value = value.split(b"\\")[0].strip(b"\0 ").replace(b",", b".")
        parsed_value = float(value[0] if isinstance(value, MultiValue | list) else value)
        return parsed_value if math.isfinite(parsed_value) else None
    return None


def get_frame_header(dataset: Dataset, frame_index: int) -> Dataset:
    """Return the top-level attributes, merged with the shared and per-frame functional groups."""
    functional_groups = list(dataset.get("SharedFunctionalGroupsSequence") or ())
    if per_frame_groups := dataset.get("PerFrameFunctionalGroupsSequence"):
        functional_groups.append(per_frame_groups[frame_index])
    if not functional_groups:
        return dataset
    elements = dict(dataset.items())
    for group in functional_groups:
        for keyword in _FUNCTIONAL_GROUP_KEYWORDS:
            for item in group.get(keyword) or ():
                elements.update(item.items())
    return Dataset(elements)


def is_color(dataset: Dataset) -> bool:
    return get_tag_text(dataset, "PhotometricInterpretation").startswith(("RGB", "YBR", "PALETTE"))
