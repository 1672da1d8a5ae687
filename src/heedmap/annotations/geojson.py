"""Parsing of QuPath's GeoJSON annotations."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from shapely.errors import ShapelyError
from shapely.geometry import shape

from heedmap.utils.errors import HeedmapError

_PARSE_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    RecursionError,
    ShapelyError,
    OSError,
    OverflowError,
)


class Outline(NamedTuple):
    """One annotation of a slide.

    Attributes:
        class_names: The names that may identify its finding. Empty if it is unclassified.
        synonyms: Names to try if `class_names` match no finding. An outline with synonyms counts
            as unclassified if no name in any file matches a finding.
    """

    class_names: list[str]
    polygons: list[shapely.Polygon]
    synonyms: tuple[str, ...] = ()


def read_geojson_outlines(file: Path) -> list[Outline]:
    try:
        return list(_parse_annotations(json.loads(file.read_text(encoding="utf-8-sig"))))
    except _PARSE_ERRORS as error:
        raise HeedmapError(
            f"{file}: not valid GeoJSON ({error}). Export the annotations from QuPath again."
        ) from error


def _parse_annotations(content: Any) -> Iterator[Outline]:
    """Yield each annotation's class names and polygons, skipping cells, tiles, points and lines."""
    features = content if isinstance(content, list) else content.get("features", [content])
    for feature in features:
        properties = feature.get("properties") or {}
        object_type = properties.get("objectType", properties.get("object_type", "annotation"))
        geometry = feature.get("geometry", feature)
        if object_type != "annotation" or not geometry:
            continue
        if polygons := extract_polygons(shape(geometry)):
            yield Outline(_parse_class_names(properties.get("classification") or {}), polygons)


def _parse_class_names(classification: Any) -> list[str]:
    """Return the class name and, for a derived class such as "Tumor: Positive", its base class."""
    if not isinstance(classification, str):
        classification = classification.get("name") or ": ".join(classification.get("names", []))
    return [classification, classification.split(":")[0]] if classification else []


def extract_polygons(geometry: shapely.Geometry) -> list[shapely.Polygon]:
    """Return the valid polygons that make up `geometry`, without its points and lines."""
    if not np.isfinite(shapely.get_coordinates(geometry)).all():
        raise ValueError("a coordinate is not a finite number")
    if hasattr(geometry, "geoms"):
        return [polygon for member in geometry.geoms for polygon in extract_polygons(member)]
    if not geometry.is_valid:  # A freehand polygon may self-intersect.
        return extract_polygons(shapely.make_valid(geometry))
    return [geometry] if geometry.area > 0 else []
