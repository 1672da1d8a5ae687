"""Parametric Maps in the subset of the standard that both Cornerstone3D and dcmqi load.

Both read 32-bit floats, and assume that the frames ascend along the slice normal, whatever their
positions state. dcmqi also requires the Frame Anatomy macro. `highdicom.pm.ParametricMap` is not
used, because it sorts the frames in descending order and rejects several multi-frame sources.
"""

from collections.abc import Sequence

import highdicom
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.tag import Tag

from heedmap.data.geometry import VoxelGrid
from heedmap.exports.dicom.series import SCORE_WINDOW, DerivedSeries
from heedmap.exports.dicom.source_frames import SourceFrame, build_dataset, copy_lossy_compression
from heedmap.exports.resampling import resample_to_uniform_grid
from heedmap.io.readers.dicom.tags import parse_tag_numbers
from heedmap.io.volumes import LPS_TO_RAS

_IMAGE_TYPE = ["DERIVED", "PRIMARY", "VOLUME", "QUANTITY"]


def build_slice_map(
    series: DerivedSeries, frames: Sequence[SourceFrame], scores: NDArray
) -> Dataset:
    """Return a map with one frame on each of `frames`, which Cornerstone3D overlays by index.

    Args:
        frames: Parallel frames, in ascending order along their normal.
        scores: (frames, rows, columns).
    """
    column_spacing, row_spacing, thickness = frames[0].plane.spacing
    extent = frames[-1].location - frames[0].location
    slice_spacing = extent / (len(frames) - 1) if extent else thickness
    # Cornerstone3D requires exactly the source's cosines, and `Plane` has orthonormalized ones.
    orientation = parse_tag_numbers(
        frames[0].get_macro("PlaneOrientationSequence"), "ImageOrientationPatient"
    )
    dataset = _build_map(
        series,
        frames,
        scores,
        orientation=orientation,
        positions=[frame.plane.position for frame in frames],
        measures=highdicom.PixelMeasuresSequence(
            (row_spacing, column_spacing), thickness, slice_spacing
        ),
    )
    _add_source_references(dataset, frames)
    return dataset


def build_resampled_map(
    series: DerivedSeries, frames: Sequence[SourceFrame], scores: NDArray, grid: VoxelGrid
) -> Dataset:
    """Return a map on a uniform orthogonal grid, which dcmqi assumes for every map.

    It references no series, because OHIF would overlay it on that series' slices by index.

    Args:
        scores: (frames, rows, columns), on the tilted, uneven or nonparallel slices of `grid`.
    """
    voxels, ras_affine = resample_to_uniform_grid(scores.T, grid)
    *steps, origin = (LPS_TO_RAS @ ras_affine)[:3].T  # The matrix is its own inverse.
    column_spacing, row_spacing, slice_spacing = np.linalg.norm(steps, axis=1).tolist()
    return _build_map(
        series,
        frames,
        voxels.T,
        orientation=[*steps[0] / column_spacing, *steps[1] / row_spacing],
        positions=[origin + index * steps[2] for index in range(voxels.shape[2])],
        measures=highdicom.PixelMeasuresSequence(
            (row_spacing, column_spacing), slice_spacing, slice_spacing
        ),
    )


def _build_map(
    series: DerivedSeries,
    frames: Sequence[SourceFrame],
    scores: NDArray,
    *,
    orientation: Sequence[float],
    positions: Sequence[Sequence[float]],
    measures: highdicom.PixelMeasuresSequence,
) -> Dataset:
    dataset = series.create_instance(uid.ParametricMapStorage)
    dataset.FrameOfReferenceUID = frames[0].plane.frame_of_reference_uid
    dataset.PositionReferenceIndicator = ""
    dataset.ImageType = _IMAGE_TYPE
    dataset.ContentLabel = "HEEDMAP"
    dataset.ContentDescription = dataset.ContentCreatorName = ""
    dataset.AcquisitionContextSequence = []
    dataset.BurnedInAnnotation = dataset.RecognizableVisualFeatures = "NO"
    copy_lossy_compression(frames, dataset)
    _add_position_dimension(dataset)
    shared_groups = _build_value_groups(scores, series.score_meaning)
    shared_groups.PixelMeasuresSequence = measures
    shared_groups.PlaneOrientationSequence = highdicom.PlaneOrientationSequence(
        "PATIENT", orientation
    )
    shared_groups.FrameAnatomySequence = [_build_frame_anatomy(frames[0])]
    dataset.SharedFunctionalGroupsSequence = [shared_groups]
    dataset.PerFrameFunctionalGroupsSequence = [
        build_dataset(
            FrameContentSequence=[build_dataset(DimensionIndexValues=frame_number)],
            PlanePositionSequence=highdicom.PlanePositionSequence("PATIENT", position),
        )
        for frame_number, position in enumerate(positions, 1)
    ]
    dataset.NumberOfFrames, dataset.Rows, dataset.Columns = scores.shape
    dataset.SamplesPerPixel = 1
    dataset.PhotometricInterpretation = "MONOCHROME2"
    dataset.PresentationLUTShape = "IDENTITY"
    dataset.BitsAllocated = 32
    dataset.FloatPixelData = scores.astype("<f4", copy=False).tobytes()
    return dataset


def _add_position_dimension(dataset: Dataset) -> None:
    organization_uid = uid.generate_uid(None)
    dataset.DimensionOrganizationSequence = [
        build_dataset(DimensionOrganizationUID=organization_uid)
    ]
    dataset.DimensionIndexSequence = [
        build_dataset(
            DimensionOrganizationUID=organization_uid,
            DimensionIndexPointer=Tag("ImagePositionPatient"),
            FunctionalGroupPointer=Tag("PlanePositionSequence"),
        )
    ]


def _build_value_groups(scores: NDArray, score_meaning: str) -> Dataset:
    """Return the functional groups that declare the stored values to be the scores."""
    value_range = (float(scores.min()), float(scores.max()))
    value_mapping = highdicom.pm.RealWorldValueMapping(
        "score", score_meaning, codes.UCUM.NoUnits, value_range, slope=1, intercept=0
    )
    return build_dataset(
        RealWorldValueMappingSequence=[value_mapping],
        PixelValueTransformationSequence=[
            build_dataset(RescaleIntercept=0, RescaleSlope=1, RescaleType="US")
        ],
        FrameVOILUTSequence=[build_dataset(**SCORE_WINDOW, VOILUTFunction="LINEAR_EXACT")],
        ParametricMapFrameTypeSequence=[build_dataset(FrameType=_IMAGE_TYPE)],
    )


def _build_frame_anatomy(frame: SourceFrame) -> Dataset:
    """Use the source's coded region, else its Body Part Examined, else the generic "Tissue"."""
    body_part = str(frame.header.get("BodyPartExamined")).title()
    region = codes.cid4031.concepts.get(body_part, codes.SCT.Tissue)
    for item in frame.get_macro("FrameAnatomySequence").get("AnatomicRegionSequence") or ():
        fields = [*map(item.get, ("CodeValue", "CodingSchemeDesignator", "CodeMeaning"))]
        if all(fields):
            region = Code(*fields)
    return build_dataset(
        AnatomicRegionSequence=[highdicom.sr.CodedConcept.from_code(region)],
        FrameLaterality=frame.get_image_laterality() or frame.get_series_laterality() or "U",
    )


def _add_source_references(dataset: Dataset, frames: Sequence[SourceFrame]) -> None:
    purpose = highdicom.sr.CodedConcept.from_code(codes.DCM.SourceImageForImageProcessingOperation)
    method = highdicom.sr.CodedConcept.from_code(codes.DCM.UnspecifiedMethodOfCalculation)
    for frame, groups in zip(frames, dataset.PerFrameFunctionalGroupsSequence, strict=True):
        reference = frame.build_frame_reference()
        reference.PurposeOfReferenceCodeSequence = [purpose]
        reference.SpatialLocationsPreserved = "YES"
        groups.DerivationImageSequence = [
            build_dataset(DerivationCodeSequence=[method], SourceImageSequence=[reference])
        ]
    frames_by_instance = {frame.plane.instance_uid: frame for frame in frames}
    dataset.ReferencedSeriesSequence = [
        build_dataset(
            SeriesInstanceUID=frames[0].plane.series_uid,
            ReferencedInstanceSequence=[
                frame.build_instance_reference() for frame in frames_by_instance.values()
            ],
        )
    ]
