"""Parsing of ASAP's XML annotations, with the group names of CAMELYON16 and CAMELYON17."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import shapely
from shapely.errors import ShapelyError

from heedmap.annotations.geojson import Outline, extract_polygons
from heedmap.utils.errors import HeedmapError

_AREA_TYPES = ("polygon", "spline", "rectangle")
_TUMOR_NAMES = ("tumor", "tumour", "metastases", "metastasis")
_TUMOR_GROUPS = {"_0", "_1", *_TUMOR_NAMES}
_EXCLUSION_GROUPS = {"_2", "exclusion", "exclusions", "normal"}


def read_asap_outlines(file: Path) -> list[Outline]:
    """Return the outlines in level-0 pixels, without the areas of the exclusion groups."""
    try:
        return _parse_outlines(_parse_xml(file))
    except (expat.ExpatError, ValueError, LookupError, ShapelyError, OSError) as error:
        raise HeedmapError(
            f"{file}: not valid ASAP XML ({error}). Save the annotations from ASAP again."
        ) from error


def _parse_xml(file: Path) -> Element:
    """Parse a document without a DTD, so that it cannot declare entities."""

    def reject_doctype(*_: object) -> NoReturn:
        raise ValueError("expected no DOCTYPE declaration")

    builder = TreeBuilder()
    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler = reject_doctype
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    with file.open("rb") as stream:
        parser.ParseFile(stream)
    return builder.close()


def _parse_outlines(root: Element) -> list[Outline]:
    if root.tag != "ASAP_Annotations":
        raise ValueError(f"expected the root element ASAP_Annotations, got {root.tag[:40]}")
    parents_by_group = {
        group.get("Name", ""): group.get("PartOfGroup", "") for group in root.iter("Group")
    }
    outlines, exclusions = [], []
    for annotation in root.iter("Annotation"):
        polygons = _parse_polygons(annotation)
        names = _list_group_names(annotation.get("PartOfGroup", ""), parents_by_group)
        keys = {name.strip().casefold() for name in names}
        if keys & _EXCLUSION_GROUPS:
            exclusions += polygons
        elif keys & _TUMOR_GROUPS:
            outlines.append(Outline(names, polygons, _TUMOR_NAMES))
        else:
            outlines.append(Outline(names, polygons))
    return _subtract_exclusions(outlines, exclusions)


def _list_group_names(name: str, parents_by_group: Mapping[str, str]) -> list[str]:
    """Return a group and its ancestors. ASAP writes "None" for no group."""
    names: list[str] = []
    while name not in ("", "None", *names):
        names.append(name)
        name = parents_by_group.get(name, "")
    return names


def _parse_polygons(annotation: Element) -> list[shapely.Polygon]:
    """Return [] for dots, point sets and measurements. A spline's control points are vertices."""
    vertices = sorted(annotation.iter("Coordinate"), key=lambda vertex: int(vertex.get("Order", 0)))
    if annotation.get("Type", "polygon").lower() not in _AREA_TYPES or len(vertices) < 3:
        return []
    # ASAP writes the locale's decimal separator.
    points = [
        [float(vertex.attrib[axis].replace(",", ".")) for axis in "XY"] for vertex in vertices
    ]
    return extract_polygons(shapely.Polygon(points))


def _subtract_exclusions(
    outlines: Sequence[Outline], exclusions: Sequence[shapely.Polygon]
) -> list[Outline]:
    """Subtract `exclusions`, but keep a polygon that is nested in a hole of another polygon."""
    polygon_tree = shapely.STRtree(
        [polygon for outline in outlines for polygon in outline.polygons]
    )
    exclusion_tree = shapely.STRtree(exclusions)
    is_hole = [len(polygon_tree.query(exclusion, "within")) > 0 for exclusion in exclusions]
    remaining_outlines = []
    for outline in outlines:
        polygons = []
        for polygon in outline.polygons:
            overlapping_exclusions = [
                exclusions[index]
                for index in exclusion_tree.query(polygon, "intersects")
                if not (is_hole[index] and exclusions[index].contains_properly(polygon))
            ]
            polygons += extract_polygons(polygon - shapely.union_all(overlapping_exclusions))
        if polygons:
            remaining_outlines.append(outline._replace(polygons=polygons))
    return remaining_outlines
