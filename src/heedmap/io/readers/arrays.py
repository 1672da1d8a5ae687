"""Cases from in-memory arrays, which are processed like the equivalent files."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from heedmap.data.arrays import Features, InMemoryArray, Volume
from heedmap.data.bag import Scan
from heedmap.data.case import Case, Source, SourceKind
from heedmap.data.geometry import build_slice_geometry
from heedmap.data.specs import Preprocessing
from heedmap.io.array_ambiguity import check_float_images
from heedmap.io.decoder_errors import check_image_size
from heedmap.io.hounsfield import infer_modality, replace_non_finite
from heedmap.io.readers.base import ImageReader
from heedmap.io.readers.images import convert_to_uint8, create_image_scan
from heedmap.io.volumes import VoxelVolume, build_default_grid, build_volume_scan
from heedmap.utils import limits
from heedmap.utils.errors import CaseError, Failure, HeedmapError

_NUMERIC_KINDS = "biuf"
_KINDS_BY_TYPE: dict[type, SourceKind] = {
    InMemoryArray: "image",
    Volume: "volume",
    Features: "features",
}


def is_array(value: object) -> bool:
    """Return whether `value` is the data of one case, and not a collection of paths."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in _NUMERIC_KINDS
    return isinstance(value, InMemoryArray | Image) or hasattr(value, "detach")


def create_array_cases(
    arrays: Mapping[Any, Any], modality: str | None
) -> tuple[list[Case], list[Failure]]:
    """Return one case per valid entry of `arrays`, and one failure per invalid entry.

    Args:
        arrays: By case ID, an array, or a list, tuple or mapping with one array per source.
    """
    if len(arrays) > limits.MAX_CASES:
        raise HeedmapError(
            f"cases: expected at most {limits.MAX_CASES:,} cases in one run, got {len(arrays):,}. "
            "Split the dict."
        )
    entries_by_id = {str(case_id): entry for case_id, entry in arrays.items()}
    if not entries_by_id or len(entries_by_id) < len(arrays):
        raise HeedmapError(
            "cases: expected one or more arrays with IDs that are unique as strings, got "
            f"{len(arrays):,} arrays with {len(entries_by_id):,} unique IDs."
        )
    cases, failures = [], []
    for case_id, entry in sorted(entries_by_id.items()):
        arrays_by_key = dict(enumerate(entry, 1)) if isinstance(entry, list | tuple) else entry
        if isinstance(arrays_by_key, Mapping) and len(arrays_by_key) > 0:
            arrays_by_name = {f"{case_id}/{key}": array for key, array in arrays_by_key.items()}
        else:
            arrays_by_name = {case_id: entry}
        try:
            sources = tuple(
                _create_source(name, array, modality) for name, array in arrays_by_name.items()
            )
            cases.append(Case(case_id, sources))
        except CaseError as error:
            failures.append(error.to_failure(case_id))
    check_float_images([source for case in cases for source in case.sources])
    return cases, failures


class ArrayReader(ImageReader):
    format = "array"
    supports_hounsfield_units = True

    def read(self, source: Source, preprocessing: Preprocessing) -> Scan | VoxelVolume:
        assert source.array
        values = np.asarray(source.array.values)
        values = values * np.uint8(255) if values.dtype == bool else values
        if not isinstance(source.array, Volume):
            image = values[..., 0] if values.shape[2:] == (1,) else values
            image = replace_non_finite(image.copy(), None)
            return create_image_scan(convert_to_uint8(image, preprocessing.bit_depth_step))
        slice_count, height, width = values.shape
        spacing = 1 if source.array.spacing is None else source.array.spacing
        grid = build_default_grid(width, height, slice_count, spacing)
        geometry = build_slice_geometry(grid, None)
        if values.dtype == np.uint8:
            return build_volume_scan(geometry, values.__getitem__)
        modality = source.modality
        return VoxelVolume(
            geometry,
            lambda index: replace_non_finite(values[index].astype(np.float32), modality),
            modality,
        )


def _create_source(name: str, array_like: Any, modality: str | None) -> Source:
    array = array_like if isinstance(array_like, InMemoryArray) else InMemoryArray(array_like)
    numeric_fields = {
        field.name: _to_numeric_array(value)
        for field in fields(array)
        if (value := getattr(array, field.name)) is not None
    }
    array = replace(array, **numeric_fields)
    kind = _KINDS_BY_TYPE[type(array)]
    values = np.asarray(array.values)
    if kind == "image":
        if values.ndim == 3 and values.shape[2] not in (1, 3):
            if len(values) == 1:
                values = values[0]
            elif len(values) == 3 and hasattr(array_like, "detach"):  # Tensors are channels-first.
                values = values.transpose(1, 2, 0)
            array = InMemoryArray(values)
        if values.ndim < 2 or values.shape[2:] not in ((), (1,), (3,)):
            raise CaseError(
                None,
                "expected an image of shape (rows, columns) or (rows, columns, 3), got "
                f"{values.shape}. Wrap a volume in heedmap.Volume, and features in "
                "heedmap.Features.",
            )
        check_image_size(None, width=values.shape[1], height=values.shape[0])
    elif isinstance(array, Volume):
        spacing = np.ones(3) if array.spacing is None else np.asarray(array.spacing)
        if values.ndim != 3 or spacing.shape != (3,) or not (spacing > 0).all():
            raise CaseError(
                None,
                "expected a volume of shape (slices, rows, columns) with three positive spacings, "
                f"got shape {values.shape} with spacing {spacing.tolist()}.",
            )
        check_image_size(
            None, width=values.shape[2], height=values.shape[1], slice_count=len(values)
        )
        if not modality and values.dtype != np.uint8:
            modality = infer_modality(values, values.size)
    return Source("array", kind, Path(name), (), modality, name=name, array=array)


def _to_numeric_array(value: Any) -> NDArray:
    if hasattr(value, "detach"):  # A tensor, possibly on a GPU or with a dtype that NumPy lacks.
        value = value.detach().cpu()
        value = value.float() if "bfloat" in str(value.dtype) else value
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.empty(0, object)
    if array.dtype.kind not in _NUMERIC_KINDS:
        raise CaseError(None, f"expected a numeric array, got {type(value).__name__}.")
    return array
