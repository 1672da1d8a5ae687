"""Containers for ground-truth localization annotations.

A case's frames are its images, or the slices of its volumes, indexed across all its sources.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.typing import NDArray

from heedmap.annotations.polygons import PolygonsBySource
from heedmap.data.geometry import Geometry

EncodedMask = Mapping[int, bytes]
"""The PNG-encoded mask of each frame with a non-empty mask, by frame index."""


@dataclass(frozen=True)
class Annotations:
    """The annotations of a cohort. Each attribute is keyed by case id and then by finding.

    Attributes:
        boxes: (boxes, 5) as xmin, ymin, xmax, ymax in the file's pixels, and the frame index.
        slices: (frames,) binary labels, NaN where unknown.
        masks: PNG-encoded masks, by frame index.
        polygons: Polygons on slides, by source index.
    """

    boxes: Mapping[str, Mapping[str, NDArray]] = field(default_factory=dict)
    slices: Mapping[str, Mapping[str, NDArray]] = field(default_factory=dict)
    masks: Mapping[str, Mapping[str, EncodedMask]] = field(default_factory=dict)
    polygons: Mapping[str, Mapping[str, PolygonsBySource]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __contains__(self, case_id: str) -> bool:
        return any(case_id in values_by_case for values_by_case in vars(self).values())

    def get_finding_annotations(self, case_id: str, finding: str) -> "FindingAnnotations":
        return FindingAnnotations(
            boxes=self.boxes.get(case_id, {}).get(finding),
            slices=self.slices.get(case_id, {}).get(finding),
            masks=self.masks.get(case_id, {}).get(finding),
            polygons=self.polygons.get(case_id, {}).get(finding),
        )


@dataclass(frozen=True)
class FindingAnnotations:
    """The annotations of one finding in one case.

    Masks take precedence over boxes, and boxes over slice labels.
    """

    boxes: NDArray | None
    slices: NDArray | None
    masks: EncodedMask | None
    polygons: PolygonsBySource | None

    def __bool__(self) -> bool:
        return (
            self.has_area or bool(self.polygons) or (self.slices is not None and 1 in self.slices)
        )

    @property
    def has_area(self) -> bool:
        """Whether a mask or a box localizes the finding within a frame."""
        return bool(self.masks) or self.boxes is not None

    def get_slice_labels(self, frame_count: int) -> NDArray | None:
        """Return the slice labels (frames,), derived from the masks if there are none."""
        if self.slices is None and self.masks:
            return np.isin(np.arange(frame_count), list(self.masks)).astype(float)
        return self.slices

    def decode_mask(self, frame_index: int) -> NDArray[np.bool_]:
        """Return a frame's mask (height, width) at its stored size, or (1, 1) if it is empty."""
        if not self.masks or frame_index not in self.masks:
            return np.zeros((1, 1), bool)
        return np.asarray(cv2.imdecode(np.frombuffer(self.masks[frame_index], np.uint8), 0)) > 0

    def contains_point(
        self, geometries: Sequence[Geometry], frame_index: int, point: NDArray
    ) -> bool:
        """Return whether the mask or a box contains `point`: (x, y) as fractions of the frame."""
        if self.masks:
            mask = self.decode_mask(frame_index)
            return bool(mask[*(point[::-1] * mask.shape).astype(int)])
        assert self.boxes is not None
        boxes = self.boxes[self.boxes[:, 4] == frame_index]
        pixel = point * geometries[frame_index].size
        return bool(((boxes[:, :2] <= pixel) & (pixel <= boxes[:, 2:4])).all(1).any())

    def compute_coverage(
        self, geometries: Sequence[Geometry], grid_size: int
    ) -> NDArray[np.float32]:
        """Return the annotated fraction of each grid cell, as (frames, grid_size, grid_size)."""
        frame_count = sum(count_frames_per_source(geometries))
        grid_shape = (grid_size, grid_size)
        coverage = np.zeros((frame_count, *grid_shape), np.float32)
        if self.masks:
            for frame_index in self.masks:
                mask = self.decode_mask(frame_index).astype(np.float32)
                coverage[frame_index] = cv2.resize(mask, grid_shape, interpolation=cv2.INTER_AREA)
        elif self.boxes is not None:
            edges = np.arange(grid_size)[:, None]
            for *corners, frame in self.boxes:
                start, end = np.reshape(corners, (2, 2)) / geometries[int(frame)].size * grid_size
                # Older results may store a zero-area box. The epsilon gives it coverage.
                overlaps = (end + 1e-3).clip(edges, edges + 1) - start.clip(edges, edges + 1)
                x_overlaps, y_overlaps = overlaps.T
                frame_coverage = coverage[int(frame)]
                np.maximum(frame_coverage, np.outer(y_overlaps, x_overlaps), out=frame_coverage)
        elif self.slices is not None:
            coverage[self.slices == 1] = 1
        return coverage


def count_frames_per_source(geometries: Sequence[Geometry]) -> list[int]:
    return [len(geometry.slice_names) or 1 for geometry in geometries]
