"""A case before and after encoding: frames with coordinates, then features with coordinates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from heedmap.data.geometry import Geometry
from heedmap.utils import limits
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import CaseError


@dataclass(frozen=True)
class Scan:
    """An opened source, as frames for the encoder: one image, the slices, or the tissue tiles.

    Attributes:
        geometry: The spatial metadata of the frames.
        coords: (frames, k): the center x, y of an image or tile, or a slice's index.
        read_frame: Returns the frame at an index, or None for a corrupt tile. It must be
            thread-safe, and in a scan from `open_scan` also picklable.
        overview: A slide's thumbnail, which covers all of `geometry.size`.
        tissue_mask: The tissue in `overview`, as 0 or 255.
    """

    geometry: Geometry
    coords: NDArray[np.float64]
    read_frame: Callable[[int], ImageArray | None]
    overview: ImageArray | None = None
    tissue_mask: ImageArray | None = None


@dataclass(frozen=True)
class Preview:
    """The compressed images that a report displays for one source.

    Attributes:
        frames: JPEG data at the true aspect ratio: the image, each slice, or a slide's overview.
        tissue_mask: PNG data of a slide's tissue mask.
        regions: A slide's high-resolution crops, as (center x, center y, side, JPEG data), in
            level-0 pixels.
    """

    frames: tuple[bytes, ...] = ()
    tissue_mask: bytes | None = None
    regions: tuple[tuple[float, float, float, bytes], ...] = ()


@dataclass(frozen=True)
class FusedVolume:
    """An additional volume of a case, whose features are concatenated to those of a bag.

    Attributes:
        geometry: The volume's geometry.
        coords: (patches, 3): the x, y and slice index of its patches.
        bag_rows: (patches,): the bag's row at each patch, or -1 if there is none.
    """

    geometry: Geometry
    coords: NDArray[np.float64]
    bag_rows: NDArray[np.intp]


@dataclass(frozen=True)
class Bag:
    """The instances of one case.

    Attributes:
        features: (instances, feature_dim).
        coords: (instances, k): the center x, y in source pixels, a slice index, or all three.
            Instances without positions have their row index.
        source_index: (instances,): the index of each instance's source within the case.
        geometries: One per source.
        precision: The dtype in which heedmap's encoder ran, or None for precomputed features.
        slab_features: For a volume's patches, (slabs, feature_dim): each slab's pooled features.
        fused_volumes: The volumes whose features are concatenated to those of the single source.
        is_partial: Whether the case lacks a volume that was almost always present in training.
    """

    features: NDArray[np.floating]
    coords: NDArray[np.float64]
    source_index: NDArray[np.int32]
    geometries: tuple[Geometry, ...]
    precision: str | None = None
    slab_features: NDArray[np.floating] | None = None
    fused_volumes: tuple[FusedVolume, ...] = ()
    is_partial: bool = False

    @classmethod
    def from_source(cls, features: NDArray, coords: NDArray, geometry: Geometry) -> "Bag":
        """Return the bag of one source."""
        return cls(features, coords, np.zeros(len(features), np.int32), (geometry,))

    @classmethod
    def from_bags(cls, bags: Sequence["Bag"]) -> "Bag":
        """Concatenate the bags of a case's sources, and offset their source indices."""
        if len(bags) == 1:
            return bags[0]
        dimensions = {(bag.features.shape[1], bag.coords.shape[1]) for bag in bags}
        if len(dimensions) > 1:
            raise CaseError(
                None,
                "expected the same (feature dimension, coordinate dimension) in all files of the "
                f"case, got {', '.join(map(str, sorted(dimensions)))}.",
            )
        check_instance_count(
            sum(len(bag.geometries[0].slice_names) or len(bag.source_index) for bag in bags)
        )
        slab_features = [bag.slab_features for bag in bags if bag.slab_features is not None]
        offsets = np.cumsum([0] + [len(bag.geometries) for bag in bags[:-1]], dtype=np.int32)
        return cls(
            np.concatenate([bag.features for bag in bags]),
            np.concatenate([bag.coords for bag in bags]),
            np.concatenate(
                [bag.source_index + offset for bag, offset in zip(bags, offsets, strict=True)]
            ),
            tuple(geometry for bag in bags for geometry in bag.geometries),
            bags[0].precision,
            np.concatenate(slab_features) if slab_features else None,
        )


def check_instance_count(instance_count: int) -> None:
    if instance_count > limits.MAX_INSTANCES:
        raise CaseError(
            None,
            f"expected an instance count within the limit of {limits.MAX_INSTANCES:,}, "
            f"got {instance_count:,}.",
        )
