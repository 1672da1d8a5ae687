"""Reading of DICOM Segmentation (SEG) instances, aligned to the frames of their scan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from heedmap.data.case import Source
from heedmap.data.geometry import Geometry, VoxelGrid
from heedmap.io.decoder_errors import CorruptFileError, check_image_size, translate_decoder_errors
from heedmap.io.masks import align_volume_mask, check_aspect_ratio, resample_slice
from heedmap.io.modalities import CROSS_SECTIONAL_MODALITIES
from heedmap.io.readers.dicom.tags import (
    get_frame_header,
    get_tag_text,
    read_dataset,
)
from heedmap.io.registry import get_reader
from heedmap.io.volumes import LPS_TO_RAS
from heedmap.utils.errors import CaseError, HeedmapError

_COPLANAR_TOLERANCE_MM = 0.1


@dataclass(frozen=True)
class SegmentationHeader:
    """The segments of a DICOM SEG file, and the images that it refers to.

    Attributes:
        names_by_segment: By Segment Number: its label, description and property type, if present.
        instance_uids, series_uids: The SOP Instance and Series Instance UIDs of the source images.
    """

    path: Path
    names_by_segment: dict[int, list[str]]
    instance_uids: list[str]
    series_uids: list[str]
    frame_of_reference_uid: str


def read_segmentation_header(path: Path) -> SegmentationHeader | None:
    """Return None for a DICOM file that is not a segmentation."""
    with _translate_errors(path):
        dataset = read_dataset(path)
        if get_tag_text(dataset, "Modality") != "SEG":
            return None
        series = dataset.get("ReferencedSeriesSequence") or ()
        instances = [
            *(item for entry in series for item in entry.get("ReferencedInstanceSequence") or ()),
            *(dataset.get("SourceImageSequence") or ()),
        ]
        return SegmentationHeader(
            path,
            {
                int(segment.SegmentNumber): _list_segment_names(segment)
                for segment in dataset.SegmentSequence
                if segment.SegmentNumber != dataset.get("PixelPaddingValue", 0)
            },
            [get_tag_text(item, "ReferencedSOPInstanceUID") for item in instances],
            [get_tag_text(entry, "SeriesInstanceUID") for entry in series],
            get_tag_text(dataset, "FrameOfReferenceUID"),
        )


def read_frame_of_reference_uid(source: Source) -> str:
    """Return a source's Frame of Reference UID, which results do not store, or "" if unknown."""
    if source.format == "dicom" and not source.frame_of_reference_uid:
        with suppress(CaseError), _translate_errors(source.path):  # The files may have moved.
            return get_tag_text(read_dataset(source.files[0]), "FrameOfReferenceUID")
    return source.frame_of_reference_uid or ""


def read_segmentation_frames(
    header: SegmentationHeader, segment_numbers: Sequence[int], source: Source, geometry: Geometry
) -> list[NDArray[np.bool_]]:
    """Return the union of the segments as a (rows, columns) mask for each frame of `source`.

    A volume is aligned by patient coordinates. An image, or a multi-frame file without positions,
    is aligned by the frames' references to their source images.
    """
    import highdicom

    path, grid = header.path, geometry.grid
    frame_uids = {header.frame_of_reference_uid, read_frame_of_reference_uid(source)} - {""}
    if len(frame_uids) > 1:
        raise CaseError(
            path,
            "expected the Frame of Reference UID of its scan, got a different one. Select the "
            "segmented series with --series, or remove the file.",
        )
    with _translate_errors(path):
        segmentation = highdicom.seg.segread(path, lazy_frame_retrieval=True)
        frame_count = segmentation.number_of_frames
        check_image_size(path, width=segmentation.Columns, height=segmentation.Rows)
        affines = [_parse_frame_affine(segmentation, index) for index in range(frame_count)]
        positioned_affines = [affine for affine in affines if affine is not None]
        frames = _iter_frame_masks(segmentation, segment_numbers)
        is_projection = source.format == "dicom" and source.modality not in (
            *CROSS_SECTIONAL_MODALITIES,
            None,
        )
        if not grid or is_projection or len(positioned_affines) < frame_count:
            return _align_by_reference(header, segmentation, frames, source, geometry)
        if not get_reader(source).has_world_coordinates:
            raise CaseError(
                path,
                "expected a scan with patient coordinates for a DICOM SEG, got images or an array. "
                "Pass the scan as DICOM or NIfTI.",
            )
        slice_indices = [_find_coplanar_slices(affine, grid) for affine in positioned_affines]
        if all(map(len, slice_indices)) and not _has_thicker_frames(segmentation, grid):
            return _align_coplanar_frames(path, frames, positioned_affines, slice_indices, grid)
        mask, affine = _stack_frames(path, segmentation, segment_numbers)
        return list(align_volume_mask(path, mask, affine, source, geometry))


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Report highdicom's and pydicom's exceptions as corruption, without quoting patient data."""
    with translate_decoder_errors(path, should_redact=True):
        try:
            yield
        except HeedmapError:
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise CorruptFileError("invalid segmentation") from error


def _list_segment_names(segment: Dataset) -> list[str]:
    codes = segment.get("SegmentedPropertyTypeCodeSequence") or ()
    names = [segment.get("SegmentLabel"), segment.get("SegmentDescription")]
    return [str(name) for name in (*names, *(code.get("CodeMeaning") for code in codes)) if name]


def _get_group_items(segmentation: Dataset, frame_index: int, keyword: str) -> Sequence[Dataset]:
    """Return the items of a frame's functional group, which may be shared by all frames."""
    frame_groups = segmentation.PerFrameFunctionalGroupsSequence[frame_index]
    shared_groups = segmentation.SharedFunctionalGroupsSequence[0]
    return frame_groups.get(keyword) or shared_groups.get(keyword) or ()


def _iter_frame_masks(
    segmentation: Any, segment_numbers: Sequence[int]
) -> Iterator[tuple[int, NDArray[np.bool_]]]:
    """Yield the index and the (rows, columns) mask of each stored frame that is not empty."""
    is_label_map = segmentation.SegmentationType == "LABELMAP"
    max_value = segmentation.get("MaximumFractionalValue") or 1
    for index in range(segmentation.number_of_frames):
        if not is_label_map:
            (item,) = _get_group_items(segmentation, index, "SegmentIdentificationSequence")
            if item.ReferencedSegmentNumber not in segment_numbers:
                continue
        values = segmentation.get_stored_frame(index, as_index=True)
        mask = np.isin(values, segment_numbers) if is_label_map else values >= max_value / 2
        if mask.any():
            yield index, mask


def _parse_frame_affine(segmentation: Dataset, frame_index: int) -> NDArray | None:
    """Return (4, 4) from (column, row, millimeters off the plane) to RAS, or None if undefined."""
    header = get_frame_header(segmentation, frame_index)
    orientation, position, spacing = (
        [float(value) for value in header.get(keyword) or ()]
        for keyword in ("ImageOrientationPatient", "ImagePositionPatient", "PixelSpacing")
    )
    if not (orientation and position and spacing):
        return None
    directions = np.reshape(orientation, (2, 3))
    affine = np.eye(4)
    normal = np.cross(directions[0], directions[1])
    affine[:3] = np.column_stack([directions.T * spacing[::-1], normal, position])
    return LPS_TO_RAS @ affine


def _find_coplanar_slices(frame_affine: NDArray, grid: VoxelGrid) -> NDArray[np.intp]:
    """Return the indices of the stored slices whose corners lie in a frame's plane."""
    width, height = grid.shape[:2]
    corners = np.transpose([[0, 0, 0, 1], [width, 0, 0, 1], [0, height, 0, 1]])
    distances_mm = np.linalg.inv(frame_affine)[2] @ grid.slice_affines @ corners
    return np.flatnonzero(np.abs(distances_mm).max(1) < _COPLANAR_TOLERANCE_MM)


def _has_thicker_frames(segmentation: Dataset, grid: VoxelGrid) -> bool:
    """Return whether each frame spans several slices of an evenly spaced scan."""
    frame_spacing = get_frame_header(segmentation, 0).get("SpacingBetweenSlices") or 0
    slice_spacing = grid.spacing[grid.axes.index(2)]
    return bool(not grid.positions and frame_spacing > 1.5 * slice_spacing)


def _align_coplanar_frames(
    path: Path,
    frames: Iterator[tuple[int, NDArray]],
    affines: Sequence[NDArray],
    slice_indices: Sequence[NDArray],
    grid: VoxelGrid,
) -> list[NDArray[np.bool_]]:
    """Resample each frame within its own slice, which also suits tilted and uneven slices."""
    mask = np.zeros(grid.shape, bool, order="F")
    slice_affines = grid.slice_affines
    has_frames = False
    for frame_index, frame in frames:
        has_frames = True
        for index in slice_indices[frame_index]:
            transform = np.linalg.inv(affines[frame_index])[:3] @ slice_affines[index]
            mask[..., index] |= resample_slice(frame.T[..., None], transform, grid)
    if has_frames and not mask.any():
        raise CaseError(path, "the segmentation lies outside its scan. Export it again.")
    return list(grid.to_display_orientation(mask))


def _stack_frames(
    path: Path, segmentation: Any, segment_numbers: Sequence[int]
) -> tuple[NDArray[np.bool_], NDArray]:
    """Return the union (i, j, k) of the segments on the file's own grid, and its affine to RAS."""
    if segmentation.get_volume_geometry() is None:
        raise CaseError(
            path,
            "expected frames that lie on the scan's slices or form a regular volume, got neither. "
            "Export the segmentation again, on the grid of this scan.",
        )
    mask = np.array(False)
    for segment_number in segment_numbers:
        volume = segmentation.get_volume(segment_numbers=[segment_number])
        mask = mask | (volume.array[..., 0] >= 0.5)
    return mask.T, LPS_TO_RAS @ volume.affine[:, [2, 1, 0, 3]]


def _align_by_reference(
    header: SegmentationHeader,
    segmentation: Dataset,
    frames: Iterator[tuple[int, NDArray]],
    source: Source,
    geometry: Geometry,
) -> list[NDArray[np.bool_]]:
    size = (segmentation.Columns, segmentation.Rows)
    check_aspect_ratio(header.path, size, geometry)
    masks = [np.zeros(size[::-1], bool)] * (len(geometry.slice_names) or 1)
    is_matched_by_uid = not set(header.instance_uids).isdisjoint(source.aliases)
    for frame_index, mask in frames:
        references = [
            reference
            for item in _get_group_items(segmentation, frame_index, "DerivationImageSequence")
            for reference in item.get("SourceImageSequence") or ()
        ]
        uids = {reference.ReferencedSOPInstanceUID for reference in references}
        if is_matched_by_uid and uids and uids.isdisjoint(source.aliases):
            continue  # The frame belongs to another image.
        frame_numbers = [reference.get("ReferencedFrameNumber") for reference in references]
        frame_number = 1 if len(masks) == 1 else next(iter(frame_numbers), None)
        if (
            len(source.files) > 1
            or not isinstance(frame_number, int)
            or not 0 < frame_number <= len(masks)
        ):
            raise CaseError(
                header.path,
                "expected a position or a source frame number for each frame, got neither. "
                "Convert the segmentation to PNG or NIfTI masks.",
            )
        masks[frame_number - 1] = masks[frame_number - 1] | mask
    return masks
