"""Reading of 3D Slicer's `.seg.nrrd` files, which store overlapping segments as layers."""

import re
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heedmap.io.decoder_errors import CorruptFileError, translate_decoder_errors
from heedmap.io.mask_values import binarize_mask
from heedmap.io.readers.itk import read_components, read_metadata

_SEGMENT_KEY = re.compile(r"Segment(\d+)_(?:ID|Name)")
_NRRD_SUFFIXES = (".nrrd", ".nhdr")


class SlicerSegment(NamedTuple):
    """A segment's name, and its voxels: those of a layer that equal `label_value`.

    Before Slicer 4.11, each segment has a separate layer, and `label_value` is None.
    """

    name: str
    layer_index: int
    label_value: int | None


def is_slicer_segmentation(path: Path) -> bool:
    return path.name.lower().endswith(".seg.nrrd") or bool(read_slicer_segments(path))


def read_slicer_segments(path: Path) -> list[SlicerSegment]:
    """Return the segments that a volume file's header declares, which is none for most files."""
    if path.suffix.lower() not in _NRRD_SUFFIXES:
        return []
    with translate_decoder_errors(path):
        metadata = read_metadata(path)
        indices = {int(match[1]) for match in map(_SEGMENT_KEY.fullmatch, metadata) if match}
        return [_parse_segment(metadata, index) for index in sorted(indices)]


def read_slicer_mask(
    path: Path, segment_names: Container[str] | None
) -> tuple[NDArray[np.bool_], NDArray]:
    """Return the union (i, j, k) of the named segments, or of all, and its affine to RAS."""
    layers, affine = read_components(path, can_have_components=True)
    if segment_names is None:
        return np.logical_or.reduce([binarize_mask(path, layer) for layer in layers]), affine
    mask = np.zeros(layers.shape[1:], bool)
    for name, layer_index, label_value in read_slicer_segments(path):
        if name not in segment_names:
            continue
        if not 0 <= layer_index < len(layers):
            raise CorruptFileError(f"a segment is in layer {layer_index} of {len(layers)}")
        layer = layers[layer_index]
        if label_value is None:
            mask |= binarize_mask(path, layer)
        else:
            mask |= (np.rint(layer) if layer.dtype.kind == "f" else layer) == label_value
    return mask, affine


def _parse_segment(metadata: dict[str, str], index: int) -> SlicerSegment:
    prefix = f"Segment{index}_"
    label_text = metadata.get(f"{prefix}LabelValue")
    try:
        label_value = int(label_text) if label_text else None
        layer_index = int(metadata.get(f"{prefix}Layer", 0 if label_text else index))
    except ValueError as error:
        raise CorruptFileError(f"invalid {prefix}Layer or {prefix}LabelValue") from error
    return SlicerSegment(metadata.get(f"{prefix}Name", ""), layer_index, label_value)
