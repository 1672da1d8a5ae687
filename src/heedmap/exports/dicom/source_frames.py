"""The frames of a DICOM source, and the attributes that derived instances inherit from them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydicom import Dataset, uid

from heedmap.data.case import Source
from heedmap.io.decoder_errors import CorruptFileError
from heedmap.io.readers.dicom.images import read_source_planes
from heedmap.io.readers.dicom.planes import Plane
from heedmap.io.readers.dicom.series import compute_normal, split_phases
from heedmap.io.readers.dicom.tags import is_color, parse_tag_numbers, read_dataset
from heedmap.utils.errors import CaseError

_LOSSY_TRANSFER_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless)


@dataclass(frozen=True)
class SourceFrame:
    """One frame that the model read, and the header of its file."""

    plane: Plane
    header: Dataset

    @property
    def location(self) -> float:
        """Millimeters along the frame's normal."""
        return float(np.dot(self.plane.position, compute_normal(self.plane)))

    @property
    def sop_class_uid(self) -> str:
        file_meta = self.header.file_meta
        return str(self.header.get("SOPClassUID") or file_meta.get("MediaStorageSOPClassUID") or "")

    @property
    def is_lossy(self) -> bool:
        has_lossy_syntax = self.header.file_meta.TransferSyntaxUID in _LOSSY_TRANSFER_SYNTAXES
        return has_lossy_syntax or self.header.get("LossyImageCompression") == "01"

    def get_macro(self, sequence_keyword: str) -> Dataset:
        """Return the frame's item of a functional group macro, or else the top-level attributes."""
        index = self.plane.frame_index
        per_frame_groups = self.header.get("PerFrameFunctionalGroupsSequence") or ()
        shared_groups = self.header.get("SharedFunctionalGroupsSequence") or ()
        groups = (*per_frame_groups[index : index + 1], *shared_groups)
        items = (item for group in groups for item in group.get(sequence_keyword) or ())
        return next(items, self.header)

    def get_spacing(self, sequence_keyword: str, keyword: str) -> tuple[float, ...]:
        """Return (row spacing, column spacing) in millimeters, or () if absent or invalid."""
        with suppress(CorruptFileError):
            spacing = parse_tag_numbers(self.get_macro(sequence_keyword), keyword)
            if len(spacing) == 2 and min(spacing) > 0:
                return spacing
        return ()

    def get_image_laterality(self) -> str:
        """Return Frame Laterality or Image Laterality: "R", "L", "U", "B", or "" if unknown."""
        frame_laterality = self.get_macro("FrameAnatomySequence").get("FrameLaterality")
        laterality = frame_laterality or self.header.get("ImageLaterality")
        return laterality if laterality in ("R", "L", "U", "B") else ""

    def get_series_laterality(self) -> str:
        """Return Laterality: "R", "L", or "" if unknown."""
        laterality = self.header.get("Laterality")
        return laterality if laterality in ("R", "L") else ""

    def build_instance_reference(self) -> Dataset:
        return build_dataset(
            ReferencedSOPClassUID=self.sop_class_uid,
            ReferencedSOPInstanceUID=self.plane.instance_uid,
        )

    def build_frame_reference(self) -> Dataset:
        reference = self.build_instance_reference()
        if self.plane.frame_count > 1:
            reference.ReferencedFrameNumber = self.plane.frame_index + 1
        return reference


def build_dataset(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def copy_attributes(source: Dataset, destination: Dataset, keywords: Sequence[str]) -> None:
    """Copy the attributes that have a value."""
    for keyword in keywords:
        if keyword in source and not source[keyword].is_empty:
            destination.add(source[keyword])


def copy_lossy_compression(frames: Sequence[SourceFrame], dataset: Dataset) -> None:
    """Flag `dataset` if any of `frames` was lossy compressed. DICOM forbids resetting the flag."""
    if lossy_frame := next((frame for frame in frames if frame.is_lossy), None):
        dataset.LossyImageCompression = "01"
        keywords = ("LossyImageCompressionRatio", "LossyImageCompressionMethod")
        copy_attributes(lossy_frame.header, dataset, keywords)
    else:
        dataset.LossyImageCompression = "00"


def read_source_frames(source: Source) -> list[SourceFrame]:
    """Return the frames in the order of the stored volume's last axis.

    Raises:
        CaseError: If `source` is not DICOM, or its UIDs do not identify the predicted series.
    """
    if source.format != "dicom":
        raise CaseError(
            source.path,
            f'expected a DICOM source, whose study the export joins, got "{source.format}". '
            "Use --to nifti or png.",
        )
    planes = read_source_planes(source)
    if planes[0].frame_count > 1 and is_color(read_dataset(planes[0].path)):
        # The reader takes color frames in file order, and ignores their positions.
        planes = [replace(plane, position=()) for plane in planes[: planes[0].frame_count]]
    else:
        planes = split_phases(planes)[0][0]
    headers = {path: read_dataset(path) for path in dict.fromkeys(plane.path for plane in planes)}
    if planes[0].position and not any(plane.frame_of_reference_uid for plane in planes):
        generated_uid = uid.generate_uid(None)
        planes = [replace(plane, frame_of_reference_uid=generated_uid) for plane in planes]
    frames = [SourceFrame(plane, headers[plane.path]) for plane in planes]
    _check_uids(frames, source)
    return frames


def _check_uids(frames: list[SourceFrame], source: Source) -> None:
    planes = [frame.plane for frame in frames]
    has_uids = all(plane.study_uid and plane.series_uid and plane.instance_uid for plane in planes)
    if not (has_uids and all(frame.sop_class_uid for frame in frames)):
        raise CaseError(
            source.path,
            "expected study, series, class and instance UIDs to reference, got a missing UID. "
            "Use --to nifti or png.",
        )
    uid_combinations = {
        (plane.study_uid, plane.series_uid, plane.frame_of_reference_uid if plane.position else "")
        for plane in planes
    }
    if len(uid_combinations) > 1:
        raise CaseError(
            source.path,
            "expected slices with the same study, series and frame of reference UIDs, got "
            f"{len(uid_combinations)} combinations, which a PACS would not stack. "
            "Use --to nifti or png.",
        )
    if not {planes[0].study_uid, planes[0].instance_uid} <= set(source.aliases):
        raise CaseError(
            source.path, "its UIDs differ from those of the predicted study. Predict again."
        )
