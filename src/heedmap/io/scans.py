"""Conversion of a source into the uint8 frames that an encoder receives."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from heedmap.data.bag import Scan
from heedmap.data.case import Source
from heedmap.data.specs import Preprocessing
from heedmap.io.decoder_errors import translate_decoder_errors
from heedmap.io.hounsfield import (
    Window,
    apply_windows,
    check_air_calibration,
    infer_default_window,
    is_in_hounsfield_units,
)
from heedmap.io.intensity import compute_percentile_range, rescale_to_uint8
from heedmap.io.readers.slides.tiling import TileReader
from heedmap.io.registry import get_reader
from heedmap.io.uptake import (
    SuvUnavailableError,
    apply_uptake_scale,
    compute_midpoint_value,
    compute_suv_factor,
)
from heedmap.io.volumes import VoxelVolume, build_volume_scan
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import CaseError
from heedmap.utils.imaging import apply_clahe


def open_scan(source: Source, preprocessing: Preprocessing) -> Scan:
    """Open an image, volume or slide. This call and `Scan.read_frame` may raise `CaseError`."""
    scan = _read_scan(source, preprocessing)
    return replace(scan, read_frame=FrameReader(source, preprocessing, scan.read_frame))


@dataclass
class FrameReader:
    """A picklable callable that reads a source's frames by index.

    A slide's `TileReader` is pickled with it, because tissue detection is slow. Other sources are
    reopened on the first call after unpickling.
    """

    source: Source
    preprocessing: Preprocessing
    read_frame: Callable[[int], ImageArray | None] | None = None

    def __call__(self, index: int) -> ImageArray | None:
        self.read_frame = self.read_frame or _read_scan(self.source, self.preprocessing).read_frame
        with _translate_source_errors(self.source):
            frame = self.read_frame(index)
        if frame is None:
            return None
        frame = np.ascontiguousarray(frame)
        return apply_clahe(frame) if self.preprocessing.clahe else frame

    def split_into_blocks(self) -> "list[tuple[NDArray[np.intp], FrameReader]]":
        """Return (frame indices, reader) for each block of a slide, or [] for other sources."""
        if not isinstance(tile_reader := self.read_frame, TileReader):
            return []
        blocks = []
        for indices in tile_reader.partition_into_blocks():
            block_reader = replace(tile_reader, centers=tile_reader.centers[indices])
            blocks.append((indices, replace(self, read_frame=block_reader)))
        return blocks

    def __reduce__(self) -> tuple[type, tuple]:
        tile_reader = self.read_frame if isinstance(self.read_frame, TileReader) else None
        return FrameReader, (self.source, self.preprocessing, tile_reader)


def _translate_source_errors(source: Source) -> AbstractContextManager[None]:
    return translate_decoder_errors(source.path, should_redact=get_reader(source).redacts_errors)


def _read_scan(source: Source, preprocessing: Preprocessing) -> Scan:
    reader = get_reader(source)
    with _translate_source_errors(source):
        content = reader.read(source, preprocessing)
        is_ct = isinstance(content, VoxelVolume) and content.modality == "CT"
        if preprocessing.windows and not is_ct:
            remedy = " If it is CT, add --modality CT." if reader.infers_modality else ""
            raise CaseError(
                source.path,
                f"cannot apply CT windows: the source is not a CT in Hounsfield units.{remedy}",
            )
        if isinstance(content, VoxelVolume):
            return _rescale_volume(content, source, preprocessing)
        return content


def get_modality(source: Source) -> str | None:
    """Return the modality. Raises `CaseError` if it must be inferred from unreadable voxels."""
    if source.modality or not (reader := get_reader(source)).infers_modality:
        return source.modality
    with _translate_source_errors(source):
        return reader.read_modality(source)


def infer_source_window(source: Source) -> Window | None:
    """Return the default window of a CT in Hounsfield units, or None for any other source."""
    if get_modality(source) != "CT":
        return None
    with _translate_source_errors(source):
        content = get_reader(source).read(source, Preprocessing())
        if isinstance(content, VoxelVolume) and is_in_hounsfield_units(content):
            return infer_default_window(content)
        return None


def check_suv_available(source: Source) -> None:
    """Raise `SuvUnavailableError` unless the values of a PET volume convert to SUV."""
    with _translate_source_errors(source):
        content = get_reader(source).read(source, Preprocessing())
        if not isinstance(content, VoxelVolume):
            raise SuvUnavailableError("storage as display images")
        compute_suv_factor(content)


def _rescale_volume(volume: VoxelVolume, source: Source, preprocessing: Preprocessing) -> Scan:
    """Apply the CT windows or the PET scale, or else volume-wide percentile scaling."""
    geometry, windows = volume.geometry, preprocessing.windows
    if volume.modality == "PT" and preprocessing.pet_scale:
        midpoint = compute_midpoint_value(volume, preprocessing.pet_scale, source.path)
        return build_volume_scan(
            geometry, lambda index: apply_uptake_scale(volume.read_slice(index), midpoint)
        )
    if volume.modality == "CT":
        notes = check_air_calibration(volume, source.path)
        if is_in_hounsfield_units(volume):
            ct_windows = windows or [infer_default_window(volume)]
            return build_volume_scan(
                geometry.add_notes(*notes),
                lambda index: apply_windows(volume.read_slice(index), ct_windows),
            )
        if windows:
            raise CaseError(
                source.path,
                "cannot apply CT windows: expected Hounsfield units, got normalized values. Use "
                "the scan from before normalization, or train only on normalized scans, without "
                "--window.",
            )
    low, high = compute_percentile_range(volume.sample_voxels())
    return build_volume_scan(
        geometry, lambda index: rescale_to_uint8(volume.read_slice(index), low, high)
    )
