"""Detection of whole-slide images, and division of their tissue into a grid of tiles."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from heedmap.data.bag import Scan
from heedmap.data.case import Source
from heedmap.data.geometry import Geometry
from heedmap.data.specs import Preprocessing
from heedmap.io.decoder_errors import translate_decoder_errors
from heedmap.utils import limits
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import CaseError, HeedmapError

if TYPE_CHECKING:
    from heedmap.io.readers.slides.pyramid import SlideFile

_TIFF_SUFFIXES = (".tif", ".tiff")
SUFFIXES = (".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".czi", ".svslide", *_TIFF_SUFFIXES)
_MIN_TISSUE_FRACTION = 0.25
_TILES_PER_BLOCK_SIDE = 24
_MAX_THUMBNAIL_SIZE = 4096
_MAX_SLIDE_LENGTH_MICRONS = 250_000


def is_slide(path: Path) -> bool:
    """Return whether `path` is a whole-slide image, by its suffix or, for TIFF, by its content.

    A tiled TIFF is a slide if it has several levels, a scanner vendor's format, a microscope
    resolution or more than `limits.MAX_PIXELS` pixels.
    """
    if path.suffix.lower() not in _TIFF_SUFFIXES:
        return path.suffix.lower() in SUFFIXES
    from openslide import OpenSlide

    from heedmap.io.readers.slides.ome import is_ome_slide

    vendor = "generic-tiff" if is_ome_slide(path) else OpenSlide.detect_format(path)
    if vendor != "generic-tiff":
        return vendor is not None
    try:
        with translate_decoder_errors(path):
            slide = open_slide_file(path)
    except CaseError:
        return True
    is_oversized = math.prod(slide.size) > limits.MAX_PIXELS
    return len(slide.downsamples) > 1 or slide.mpp is not None or is_oversized


def open_slide_file(path: Path) -> "SlideFile":
    from heedmap.io.readers.slides.ome import OmeFile, is_ome_slide
    from heedmap.io.readers.slides.openslide_file import OpenSlideFile

    is_ome = path.suffix.lower() in _TIFF_SUFFIXES and is_ome_slide(path)
    return OmeFile(path) if is_ome else OpenSlideFile(path)


def create_slide_source(path: Path, mpp: float | None = None) -> Source:
    """Create a slide's source. `mpp` applies only if the file specifies no resolution."""
    is_mirax = path.suffix.lower() == ".mrxs"
    data_files = sorted(path.with_suffix("").glob("*")) if is_mirax else []
    return Source("slide", "slide", path, (path, *data_files), mpp=validate_mpp(mpp))


def validate_mpp(mpp: float | None) -> float | None:
    """Return `mpp` (`--mpp`). Raise `HeedmapError` if it is implausible, as a magnification is."""
    if mpp is None:
        return None
    from heedmap.io.readers.slides.pyramid import MICROSCOPE_MPP_RANGE

    min_mpp, max_mpp = MICROSCOPE_MPP_RANGE
    if not min_mpp <= mpp <= max_mpp:
        raise HeedmapError(
            f"--mpp: expected a value between {min_mpp:g} and {max_mpp:g}, got {mpp:g}. "
            "Specify microns per pixel: about 0.5 at 20× and 0.25 at 40×."
        )
    return mpp


@dataclass(frozen=True)
class TileReader:
    """A picklable callable that reads a slide's tiles by index.

    Attributes:
        centers: (tiles, 2), as (x, y) in level-0 pixels.
        step: The side length of a tile in level-0 pixels.
        tile_pixels: The side length of the returned images.
    """

    slide: "SlideFile"
    centers: NDArray[np.float64]
    step: int
    tile_pixels: int

    def __call__(self, index: int) -> ImageArray | None:
        return self.slide.read_tile(self.centers[index], self.step, self.tile_pixels)

    def partition_into_blocks(self) -> list[NDArray[np.intp]]:
        """Return the tile indices grouped into square blocks, which share few TIFF tiles."""
        block_coords = (self.centers - self.centers.min(0)) // (self.step * _TILES_PER_BLOCK_SIDE)
        block_indices = np.unique(block_coords[:, ::-1], axis=0, return_inverse=True)[1]
        block_ends = np.bincount(block_indices).cumsum()
        return np.split(np.argsort(block_indices, kind="stable"), block_ends[:-1])


def open_slide(source: Source, preprocessing: Preprocessing) -> Scan:
    """Detect the tissue tiles, in row-major order. `Scan.read_frame` reads their pixels lazily."""
    from heedmap.io.readers.slides.pyramid import MAX_OVERVIEW_SIZE
    from heedmap.io.readers.slides.tissue import TISSUE_MASK_MPP, find_tissue
    from heedmap.utils.imaging import resize_image, resize_to_fit

    slide = open_slide_file(source.path)
    mpp = _resolve_mpp(slide, source.mpp)
    step = max(1, round(preprocessing.tile_microns / mpp))
    length_microns = max(slide.size) * mpp
    thumbnail_size = round(
        np.clip(length_microns / TISSUE_MASK_MPP, MAX_OVERVIEW_SIZE, _MAX_THUMBNAIL_SIZE)
    )
    thumbnail, unreadable_mask = slide.read_overview(thumbnail_size)
    masks = find_tissue(thumbnail, length_microns / max(thumbnail.shape[:2]))
    tissue_mask, ink_mask = (
        resize_image(mask * np.uint8(255), *unreadable_mask.shape[::-1]) for mask in masks
    )
    # Unreadable regions may contain tissue, so their tiles are attempted and counted if they fail.
    tissue_mask[unreadable_mask] = 255
    centers = _find_tile_centers(tissue_mask, ink_mask, slide, step)
    notes = []
    if source.mpp and not math.isclose(source.mpp, mpp, rel_tol=0.02):
        notes.append(f"Used the slide's resolution, {mpp:.3g} microns per pixel, instead of --mpp.")
    geometry = Geometry(
        "slide", list(slide.size), [step, step], list(slide.bounds[:2]), mpp, notes=notes
    )
    return Scan(
        geometry,
        centers,
        read_frame=TileReader(slide, centers, step, preprocessing.tile_pixels),
        overview=resize_to_fit(thumbnail, MAX_OVERVIEW_SIZE),
        tissue_mask=(resize_to_fit(tissue_mask, MAX_OVERVIEW_SIZE) > 127) * np.uint8(255),
    )


def _resolve_mpp(slide: "SlideFile", fallback_mpp: float | None) -> float:
    mpp = slide.mpp or fallback_mpp
    if mpp is None:
        raise CaseError(
            slide.path,
            "the slide's resolution is missing or implausible for a microscope. "
            "Set its microns per pixel with --mpp (about 0.5 at 20×, 0.25 at 40×).",
        )
    length_microns = max(slide.size) * mpp
    if length_microns > _MAX_SLIDE_LENGTH_MICRONS:
        raise CaseError(
            slide.path,
            f"expected a slide at most {_MAX_SLIDE_LENGTH_MICRONS / 1e4:.0f} cm long, got "
            f"{length_microns / 1e4:.0f} cm at {mpp:g} microns per pixel. "
            "Correct its header or --mpp.",
        )
    return mpp


def _find_tile_centers(
    tissue_mask: ImageArray, ink_mask: ImageArray, slide: "SlideFile", step: int
) -> NDArray[np.float64]:
    """Return (tiles, 2) level-0 (x, y) centers, on a grid anchored at the origin of the bounds."""
    tissue_coverage = _compute_tile_coverage(tissue_mask, slide, step)
    ink_coverage = _compute_tile_coverage(ink_mask, slide, step)
    is_tissue = (tissue_coverage >= 255 * _MIN_TISSUE_FRACTION) & (tissue_coverage > ink_coverage)
    tile_count = np.count_nonzero(is_tissue)
    if tile_count == 0:
        raise CaseError(slide.path, "no stained tissue was detected on the slide.")
    if tile_count > limits.MAX_INSTANCES:
        raise CaseError(
            slide.path,
            f"expected at most {limits.MAX_INSTANCES:,} tissue tiles, got {tile_count:,}. "
            "Increase --tile-microns.",
        )
    return slide.bounds[:2] + (np.argwhere(is_tissue)[:, ::-1] + 0.5) * step


def _compute_tile_coverage(mask: ImageArray, slide: "SlideFile", step: int) -> ImageArray:
    """Average a whole-slide `mask` over each tile. Return (rows, columns), from 0 to 255."""
    import cv2

    grid_size = np.maximum(1, np.round(np.divide(slide.bounds[2:], step))).astype(int)
    scale = np.divide(mask.shape[::-1], slide.size)
    width, height = np.maximum(1, np.round(grid_size * step * scale)).astype(int)
    translation = np.column_stack([np.eye(2), -np.round(slide.bounds[:2] * scale)])
    cropped_mask = cv2.warpAffine(mask, translation, (width, height))
    return np.asarray(cv2.resize(cropped_mask, tuple(grid_size), interpolation=cv2.INTER_AREA))
