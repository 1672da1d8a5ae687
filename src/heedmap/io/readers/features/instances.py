"""Loading of bags from the feature files of CLAM, TRIDENT, STAMP, torchmil and `heedmap embed`."""

import json
from collections import ChainMap
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from heedmap.data.arrays import Features
from heedmap.data.bag import Bag
from heedmap.data.case import Source
from heedmap.data.geometry import Geometry
from heedmap.io.decoder_errors import CorruptFileError, translate_decoder_errors
from heedmap.io.readers.features.containers import (
    FeatureContainer,
    open_feature_container,
    read_feature_matrix,
)
from heedmap.io.readers.features.coordinates import (
    CoordinateArray,
    convert_microns_to_pixels,
    infer_centers_and_geometry,
)
from heedmap.io.readers.slides.tiling import open_slide_file
from heedmap.storage.schemas.geometry import deserialize_geometry
from heedmap.utils.errors import CaseError
from heedmap.utils.files import FileSignature, get_file_signature

if TYPE_CHECKING:
    from heedmap.io.readers.slides.pyramid import SlideFile

_HDF5_SUFFIXES = (".h5", ".hdf5")
_PATCHES_GROUP = "patches"


def read_features(
    source: Source, *, is_validated: bool = False, should_read_patches: bool = False
) -> Bag:
    """Read one feature file. A file from `heedmap embed` may contain several sources' instances.

    Args:
        is_validated: Whether the feature values were validated on a previous read.
        should_read_patches: Whether to read a volume's patch features instead of slice features.
    """
    with (
        nullcontext(_create_in_memory_container(source))
        if source.array
        else open_feature_container(source.path) as container
    ):
        if should_read_patches and _PATCHES_GROUP not in container.arrays:
            raise CaseError(
                source.path,
                "the model requires a volume's patch features, which the file does not contain. "
                "Run `heedmap embed` on the volume again.",
            )
        if should_read_patches:
            container = container._replace(arrays=container.arrays[_PATCHES_GROUP])
        features = read_feature_matrix(container, should_validate=not is_validated)
        if "heedmap_geometry" in container.arrays:
            bag = _read_native_bag(container, features)
        else:
            bag = _read_third_party_bag(container, features, source)
    if len(bag.geometries) > 1 or bag.geometries[0].kind != "slide":
        return bag
    notes = list(bag.geometries[0].notes)
    if source.slide_path is not None:
        try:
            return _align_to_slide(bag, source.slide_path, source.mpp)
        except CaseError as error:  # The slide is needed only for display, not for prediction.
            notes.append(f"The heatmap is drawn without its slide. {error.redacted_message}")
    coords, geometry = convert_microns_to_pixels(bag.coords, bag.geometries[0], source.mpp)
    return replace(bag, coords=coords, geometries=(replace(geometry, notes=notes),))


def has_patch_features(sources: Iterable[Source]) -> bool:
    """Return whether all `sources` have patch features from `embed`, ignoring unreadable files."""
    has_patches = False
    for source in sources:
        if source.array or source.path.suffix.lower() not in _HDF5_SUFFIXES:
            return False
        with suppress(CaseError), open_feature_container(source.path) as container:
            has_patches = f"{_PATCHES_GROUP}/heedmap_geometry" in container.arrays
            if not has_patches:
                return False
    return has_patches


def read_extractor_name(source: Source) -> str | None:
    """Return the name of the encoder that produced the features, if the file records it."""
    if source.array or source.path.suffix.lower() not in _HDF5_SUFFIXES:
        return None
    try:
        with open_feature_container(source.path) as container:
            name = container.attributes.get("extractor", container.attributes.get("encoder"))
    except CaseError:  # `read_features` reports the error.
        return None
    name = name.decode(errors="replace") if isinstance(name, bytes) else name
    return name if isinstance(name, str) and name else None


def open_source_slide(source: Source, geometry: Geometry) -> "SlideFile | None":
    """Open the slide of `source`. Return None if it is unavailable or does not match `geometry`."""
    path = source.path if source.format == "slide" else source.slide_path
    if path is None or geometry.kind != "slide" or geometry.unit != "pixels":
        return None
    try:
        slide = _open_slide_or_raise(path)
    except CaseError:  # `geometry.notes` reports the error.
        return None
    return slide if list(slide.size) == geometry.size else None


def _open_slide_or_raise(path: Path) -> "SlideFile":
    with translate_decoder_errors(path):
        return open_slide_file(path)


@lru_cache(maxsize=2**14)
def _read_slide_properties(
    signature: FileSignature,
) -> tuple[tuple[int, int], tuple[int, int], float | None]:
    """Return (level-0 size, bounds offset, mpp). Cached, because training reads it every epoch."""
    slide = _open_slide_or_raise(Path(signature.path))
    return slide.size, slide.bounds[:2], slide.mpp


def _create_in_memory_container(source: Source) -> FeatureContainer:
    array = source.array
    assert isinstance(array, Features)
    optional_arrays = {} if array.coords is None else {"coords": array.coords}
    return FeatureContainer(source.path, {"features": array.values, **optional_arrays}, {})


def _read_native_bag(container: FeatureContainer, features: np.ndarray) -> Bag:
    try:
        records = json.loads(container.arrays["heedmap_geometry"][()])
        geometries = tuple(map(deserialize_geometry, records))
    except (ValueError, TypeError, KeyError) as error:
        raise CorruptFileError("invalid heedmap_geometry") from error
    source_indices = np.asarray(container.arrays["part"], np.int32)
    if (
        source_indices.shape != (len(features),)
        or source_indices.min() < 0
        or source_indices.max() >= len(geometries)
    ):
        raise CaseError(
            container.path, "the HDF5 datasets are inconsistent. Run `heedmap embed` again."
        )
    coords = _read_coordinates(container, "centres", len(features))
    return Bag(features, coords, source_indices, geometries)


def _read_third_party_bag(container: FeatureContainer, features: np.ndarray, source: Source) -> Bag:
    instance_count = len(features)
    sidecars = [path for path in source.files[1:] if path != source.slide_path]
    has_external_coords = sidecars and "coords" not in container.arrays
    with (
        open_feature_container(sidecars[0], default_array_name="coords")
        if has_external_coords
        else nullcontext(container) as coords_container
    ):
        # A slide-level embedding is stored with the coordinates of all the tiles it aggregates.
        has_coords = "coords" in coords_container.arrays and (
            instance_count > 1 or coords_container.arrays["coords"].size <= 3
        )
        coords = (
            _read_coordinates(coords_container, "coords", instance_count) if has_coords else None
        )
        patch_attributes = {}
        if sidecars and not has_external_coords:
            patch_attributes = _read_patch_attributes(get_file_signature(sidecars[0]))
        attributes = ChainMap(coords_container.attributes, patch_attributes)  # type: ignore[arg-type]
        centers, geometry = infer_centers_and_geometry(
            coords,
            attributes,
            instance_count=instance_count,
            is_stamp_format="feats" in container.arrays,
        )
    return Bag.from_source(features, centers, geometry)


@lru_cache(maxsize=2**14)
def _read_patch_attributes(signature: FileSignature) -> dict[str, Any]:
    """Return the tiling attributes of a CLAM patch file, which its feature files omit."""
    with open_feature_container(Path(signature.path), default_array_name="coords") as container:
        keys = ("patch_size", "patch_level", "downsample")
        return {key: container.attributes[key] for key in keys if key in container.attributes}


def _read_coordinates(
    container: FeatureContainer, array_name: str, row_count: int
) -> CoordinateArray:
    array = container.arrays[array_name]
    shape = array.shape[1:] if array.ndim == 3 and len(array) == 1 else array.shape
    if shape not in ((row_count,), (row_count, 1), (row_count, 2), (row_count, 3)):
        raise CaseError(
            container.path,
            f"expected 1 to 3 coordinates for each of the {row_count:,} feature rows, got shape "
            f"{array.shape}. Coordinates and features may come from different runs.",
        )
    coords = np.asarray(array[()], np.float64).reshape(row_count, -1)
    if not (np.abs(coords) < 2**31).all():
        raise CaseError(
            container.path, "some coordinates are NaN or out of range. Extract the features again."
        )
    return coords


def _align_to_slide(bag: Bag, slide_path: Path, fallback_mpp: float | None) -> Bag:
    """Return `bag` in the level-0 reference frame of its slide."""
    with translate_decoder_errors(slide_path):
        size, offset, slide_mpp = _read_slide_properties(get_file_signature(slide_path))
    coords, geometry = convert_microns_to_pixels(
        bag.coords, bag.geometries[0], slide_mpp or fallback_mpp
    )
    if geometry.unit == "microns":
        raise CaseError(slide_path, "the slide specifies no resolution. Set it with --mpp.")
    if geometry.unit != "pixels":
        raise CaseError(None, "The feature coordinates are not level-0 pixels of the slide.")
    if (coords - geometry.step > size).any():
        raise CaseError(slide_path, "the feature coordinates are outside the slide.")
    mpp = slide_mpp or geometry.mpp or fallback_mpp
    geometry = replace(geometry, size=[*size], offset=[*offset], mpp=mpp)
    return replace(bag, coords=coords, geometries=(geometry,))
