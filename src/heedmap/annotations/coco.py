"""Reading of COCO JSON files, as boxes or as masks."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeGuard

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, FiniteFloat, NonNegativeInt, PositiveInt, ValidationError

from heedmap.annotations.coco_segmentation import decode_rle, rasterize_polygon
from heedmap.annotations.plausibility import check_box, has_exact_size
from heedmap.annotations.sources import GeometriesByCase, SourceIndex
from heedmap.annotations.tables import (
    BoxesByCase,
    finalize_boxes,
    match_findings,
    warn_unmatched_items,
)
from heedmap.data.geometry import Geometry
from heedmap.io.decoder_errors import check_image_size
from heedmap.io.masks import check_aspect_ratio
from heedmap.io.tables.cells import is_no_finding
from heedmap.utils.errors import CaseError, HeedmapError
from heedmap.utils.text import quote_names


class _RunLengthEncoding(BaseModel):
    counts: str | list[int]
    size: tuple[PositiveInt, PositiveInt]


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int | str
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat] | tuple[()] | None = None
    segmentation: list[list[FiniteFloat]] | list[FiniteFloat] | _RunLengthEncoding | None = None


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: NonNegativeInt | None = None
    height: NonNegativeInt | None = None


class _Category(BaseModel):
    id: int | str
    name: str


class _Document(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


@dataclass(frozen=True)
class CocoImage:
    """The annotations of one image.

    Attributes:
        path: The JSON file.
        size: The (width, height) in pixels that the coordinates refer to, or None if undeclared.
        annotations: Each annotation with its category name.
    """

    path: Path
    file_name: str
    size: tuple[int, int] | None
    annotations: list[tuple[str, _Annotation]] = field(default_factory=list)

    @property
    def has_segmentation(self) -> bool:
        return any(annotation.segmentation for _, annotation in self.annotations)

    def compute_boxes(
        self, category_names: Container[str], geometry: Geometry | None
    ) -> list[tuple[str, NDArray]]:
        """Return each category name and xmin, ymin, xmax, ymax, scaled to `geometry` if given."""
        with self._translate_errors():
            scale = np.divide(geometry.size, self._resolve_size(geometry)) if geometry else (1, 1)
            return [
                (name, self._compute_corners(annotation) * np.tile(scale, 2))
                for name, annotation in self.annotations
                if name in category_names
            ]

    def rasterize_mask(self, category_names: Container[str], geometry: Geometry) -> NDArray:
        """Return the union (rows, columns) of the categories. Boxes replace missing polygons."""
        with self._translate_errors():
            width, height = size = self._resolve_size(geometry)
            check_image_size(self.path, width=width, height=height)
            mask = np.zeros((height, width), bool)
            for name, annotation in self.annotations:
                if name not in category_names:
                    continue
                if isinstance(encoding := annotation.segmentation, _RunLengthEncoding):
                    if encoding.size != mask.shape:
                        raise ValueError(f"expected the RLE size {mask.shape}, got {encoding.size}")
                    mask |= decode_rle(encoding.counts, height, width)
                    continue
                polygons = _list_polygons(annotation)
                check_box(self.path, _compute_bounds(polygons).tolist(), self.file_name, size)
                for vertices in polygons:
                    mask |= rasterize_polygon(vertices, height, width)
            return mask

    def _resolve_size(self, geometry: Geometry) -> Sequence[int]:
        if self.size:
            check_aspect_ratio(self.path, self.size, geometry)
        return self.size or geometry.size

    def _compute_corners(self, annotation: _Annotation) -> NDArray:
        if annotation.bbox:
            x, y, width, height = annotation.bbox
            return np.array([x, y, x + width, y + height])
        if isinstance(encoding := annotation.segmentation, _RunLengthEncoding):
            check_image_size(self.path, width=encoding.size[1], height=encoding.size[0])
            mask = decode_rle(encoding.counts, *encoding.size)
            x, y, width, height = cv2.boundingRect(np.ascontiguousarray(mask, np.uint8))
            return np.array([x, y, x + width, y + height], float)
        return _compute_bounds(_list_polygons(annotation))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        prefix = f"{self.path}: image {quote_names([self.file_name])}"
        try:
            yield
        except CaseError as error:
            raise HeedmapError(f"{prefix}: {error.reason}") from error
        except HeedmapError:
            raise
        except ValueError as error:
            raise HeedmapError(f"{prefix}: {error}. Export the annotations again.") from error


def is_json_file(value: object) -> TypeGuard[str | Path]:
    return isinstance(value, str | Path) and Path(value).suffix.lower() == ".json"


def read_coco_file(path: Path) -> list[CocoImage]:
    """Return the images that have annotations."""
    try:
        document = _Document.model_validate_json(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        details = error.errors()[0]
        location = ".".join(map(str, details["loc"][:3])) or "the document"
        raise HeedmapError(
            f'{path}: expected COCO JSON with "images", "annotations" and "categories", got an '
            f"error in {location} ({details['msg']}). Export the annotations in the COCO format."
        ) from error
    images_by_id = {
        str(image.id): CocoImage(
            path,
            image.file_name,
            (image.width, image.height) if image.width and image.height else None,
        )
        for image in document.images
    }
    names_by_id = {str(category.id): category.name for category in document.categories}
    if len(images_by_id) < len(document.images) or len(names_by_id) < len(document.categories):
        raise HeedmapError(
            f"{path}: expected unique image ids and category ids, got duplicates. Renumber the "
            "ids when merging COCO files."
        )
    for index, annotation in enumerate(document.annotations):
        image_id, category_id = str(annotation.image_id), str(annotation.category_id)
        if image_id not in images_by_id or category_id not in names_by_id:
            raise HeedmapError(
                f"{path}: expected a declared image_id and category_id in annotations.{index}, "
                f"got {quote_names([image_id, category_id])}. Export the annotations again."
            )
        if not is_no_finding(names_by_id[category_id]):
            images_by_id[image_id].annotations.append((names_by_id[category_id], annotation))
    return [image for image in images_by_id.values() if image.annotations]


def read_coco_boxes(
    path: Path, geometries_by_case: GeometriesByCase, findings: Sequence[str]
) -> BoxesByCase:
    """Return boxes as `tables.read_boxes` does, scaled from each image's declared size."""
    images = read_coco_file(path)
    source_index = SourceIndex(geometries_by_case)
    sources = [source_index.find_source(path, [image.file_name]) for image in images]
    unmatched_names = [
        image.file_name for image, source in zip(images, sources, strict=True) if not source
    ]
    if not any(sources):
        raise HeedmapError(
            f"{path}: expected annotated images whose file_name is a case "
            f"({quote_names(case.id for case in geometries_by_case)}), "
            f"got {quote_names(unmatched_names) or 'none'}."
        )
    warn_unmatched_items(path, "image", "no matching case", unmatched_names)
    category_names = {name for image in images for name, _ in image.annotations}
    findings_by_name = match_findings(category_names, findings)
    boxes_by_case: dict[str, dict[str, list[list[float]]]] = {}
    for image, source in zip(images, sources, strict=True):
        if not source or not geometries_by_case[source.case]:
            continue
        geometry = geometries_by_case[source.case][source.source_index]
        target_geometry = geometry if has_exact_size(source.case, geometry) else None
        for name, corners in image.compute_boxes(findings_by_name, target_geometry):
            boxes = boxes_by_case.setdefault(source.case.id, {})
            boxes.setdefault(findings_by_name[name], []).append([*corners, source.source_index])
    unknown_names = sorted(category_names - findings_by_name.keys())
    return finalize_boxes(path, boxes_by_case, findings, unknown_names)


def _list_polygons(annotation: _Annotation) -> list[NDArray]:
    """Return the (vertices, 2) polygons of the segmentation, or else the box as a polygon."""
    segmentation = annotation.segmentation
    if isinstance(segmentation, list) and any(segmentation):
        rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
        coordinate_arrays = [np.array(ring, float) for ring in rings if ring]
        if any(len(coordinates) % 2 for coordinates in coordinate_arrays):
            raise ValueError("expected a polygon as x, y pairs, got an odd number of values")
        return [coordinates.reshape(-1, 2) for coordinates in coordinate_arrays]
    if not annotation.bbox:
        raise ValueError("expected a bbox or a segmentation in each annotation, got neither")
    x, y, width, height = annotation.bbox
    return [np.array([[x, y], [x + width, y], [x + width, y + height], [x, y + height]])]


def _compute_bounds(polygons: Sequence[NDArray]) -> NDArray:
    vertices = np.concatenate(polygons)
    return np.concatenate([vertices.min(0), vertices.max(0)])
