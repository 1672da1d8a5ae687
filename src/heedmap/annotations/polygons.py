"""Matching of outline files to slides and findings, and selection of the tiles inside them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath

import numpy as np
import shapely
from numpy.typing import NDArray

from heedmap.annotations.asap import read_asap_outlines
from heedmap.annotations.geojson import Outline, read_geojson_outlines
from heedmap.annotations.plausibility import check_polygons
from heedmap.annotations.sources import GeometriesByCase
from heedmap.annotations.tables import match_findings, split_cases_by_source
from heedmap.data.case import Case
from heedmap.data.geometry import Geometry
from heedmap.io.readers.slides.tiling import SUFFIXES as SLIDE_SUFFIXES
from heedmap.layouts import TileLayout
from heedmap.utils.errors import HeedmapError
from heedmap.utils.files import build_safe_path

PolygonsBySource = dict[int | None, list[shapely.Polygon]]
"""One finding's polygons in one case, by 0-based slide index; None if the file named no slide."""

_SUFFIXES = (".geojson", ".json", ".xml")


def read_polygons(
    path: str | Path,
    case_ids: Iterable[str],
    findings: Sequence[str],
    geometries_by_case: GeometriesByCase | None = None,
) -> dict[str, dict[str, PolygonsBySource]]:
    """Return polygons by case id and then by finding, omitting those without polygons.

    An annotation's class names its finding, in any letter case. An unclassified annotation applies
    to every finding, and so do CAMELYON's tumor groups if no class names a finding.

    Args:
        path: A GeoJSON or ASAP XML file, or a directory of them. Each is named after its case, or
            for a case of several slides after its slide, or `<case>/1.geojson` and so on.
        geometries_by_case: The slides. Without them, polygons are not checked against a slide's
            size, and a slide's bounds are assumed to start at (0, 0).
    """
    root = Path(path)
    geometries_by_case = geometries_by_case or {}
    cases_by_id = {case.id: case for case in geometries_by_case}
    files = _match_files(root, case_ids, list(geometries_by_case))
    outlines_by_source = {
        key: read_asap_outlines(file) if _is_xml_file(file) else read_geojson_outlines(file)
        for key, file in files.items()
    }
    all_outlines = list(chain.from_iterable(outlines_by_source.values()))
    all_class_names = {name for outline in all_outlines for name in outline.class_names}
    all_synonyms = {name for outline in all_outlines for name in outline.synonyms}
    findings_by_class = match_findings(all_class_names | all_synonyms, findings)
    polygons_by_case: dict[str, dict[str, PolygonsBySource]] = {}
    for (case_id, source_index), outlines in outlines_by_source.items():
        file = files[case_id, source_index]
        polygons_by_finding = _group_by_finding(outlines, findings, findings_by_class)
        for finding, polygons in polygons_by_finding.items():
            if case := cases_by_id.get(case_id):
                polygons = _align_polygons(
                    file, polygons, case, source_index, geometries_by_case[case]
                )
            polygons_by_source = polygons_by_case.setdefault(case_id, {}).setdefault(finding, {})
            polygons_by_source[source_index] = polygons
    if not polygons_by_case:
        class_list = ", ".join(sorted(all_class_names)[:5])
        actual = f"the classes {class_list}" if all_class_names else "no polygons"
        raise HeedmapError(
            f"{root}: expected outlines of a finding ({', '.join(findings[:5])}), got {actual}. "
            "Name each class or group after its finding, or leave the outlines unclassified."
        )
    return polygons_by_case


def _group_by_finding(
    outlines: Iterable[Outline], findings: Sequence[str], findings_by_class: Mapping[str, str]
) -> dict[str, list[shapely.Polygon]]:
    polygons_by_finding: dict[str, list[shapely.Polygon]] = defaultdict(list)
    for class_names, polygons, synonyms in outlines:
        names = findings_by_class.keys() & class_names or findings_by_class.keys() & synonyms
        named_findings = {findings_by_class[name] for name in names}
        is_unclassified = not class_names or (synonyms and not findings_by_class)
        for finding in findings:
            if is_unclassified or finding in named_findings:
                polygons_by_finding[finding] += polygons
    return polygons_by_finding


def _align_polygons(
    file: Path,
    polygons: list[shapely.Polygon],
    case: Case,
    source_index: int | None,
    geometries: Sequence[Geometry],
) -> list[shapely.Polygon]:
    """Check `polygons` against their slide, and return them relative to its bounds."""
    if not geometries:
        return polygons
    source_index = resolve_source_index(source_index, len(geometries))
    geometry = geometries[source_index]
    if _is_xml_file(file):  # ASAP's origin is that of level 0, and QuPath's that of the bounds.
        polygons = list(shapely.transform(polygons, lambda points: points - geometry.offset))
    check_polygons(file, polygons, case, geometry)
    return polygons


def resolve_source_index(declared_index: int | None, source_count: int) -> int:
    """Return the slide index for a key of `PolygonsBySource`, or raise `HeedmapError`."""
    if (declared_index or 0) >= source_count or (declared_index is None and source_count > 1):
        raise HeedmapError(
            f"the outline files do not match a case of {source_count} slides. Save one file per "
            "slide, named like the slide, or as <case>/1.geojson, <case>/2.geojson and so on, in "
            "the order of cases.csv."
        )
    return declared_index or 0


def add_box_polygons(
    polygons_by_case: Mapping[str, Mapping[str, PolygonsBySource]],
    boxes_by_case: Mapping[str, Mapping[str, NDArray]],
    geometries_by_case: Mapping[str, Sequence[Geometry]],
) -> dict[str, dict[str, PolygonsBySource]]:
    """Return a copy of `polygons_by_case` with a polygon for each box, given in level-0 pixels."""
    merged = {
        case_id: {finding: dict(polygons) for finding, polygons in polygons_by_finding.items()}
        for case_id, polygons_by_finding in polygons_by_case.items()
    }
    for case_id, boxes_by_finding in boxes_by_case.items():
        for finding, boxes in boxes_by_finding.items():
            polygons_by_source = merged.setdefault(case_id, {}).setdefault(finding, {})
            for *corners, frame_index in boxes.tolist():
                source_index = int(frame_index)
                offset = geometries_by_case[case_id][source_index].offset
                box = shapely.box(*np.subtract(corners, offset * 2))
                polygon = box.buffer(0.5, join_style="mitre")
                existing_polygons = polygons_by_source.get(source_index, ())
                polygons_by_source[source_index] = [*existing_polygons, polygon]
    return merged


def compute_tile_mask(
    polygons_by_source: PolygonsBySource,
    coords: NDArray,
    source_indices: NDArray,
    geometries: Sequence[Geometry],
) -> NDArray[np.bool_]:
    """Return (instances,): whether each tile's center is inside a polygon.

    A polygon too small to contain any center selects the tile that it lies in.

    Args:
        coords: (instances, 2) tile centers as (x, y), in the unit of their slide's geometry.
        source_indices: (instances,) each tile's index into `geometries`.
    """
    tile_mask = np.zeros(len(coords), bool)
    for declared_index, polygons in polygons_by_source.items():
        source_index = resolve_source_index(declared_index, len(geometries))
        geometry = geometries[source_index]
        tile_indices = np.flatnonzero(source_indices == source_index)
        centers = TileLayout().to_bounds_coords(geometry, coords[tile_indices])
        center_tree = shapely.STRtree(shapely.points(centers))
        polygon_indices, center_indices = center_tree.query(polygons, "intersects")
        tile_mask[tile_indices[center_indices]] = True
        for polygon_index in np.setdiff1d(np.arange(len(polygons)), polygon_indices):
            point = shapely.get_coordinates(polygons[polygon_index].point_on_surface())
            contains_point = (2 * np.abs(centers - point) <= geometry.step).all(axis=1)
            tile_mask[tile_indices[contains_point]] = True
    return tile_mask


def _is_xml_file(file: Path) -> bool:
    return file.suffix.lower() == ".xml"


def _match_files(
    root: Path, case_ids: Iterable[str], cases: Sequence[Case]
) -> dict[tuple[str, int | None], Path]:
    """Return the outline files under `root`, by case id and source index. GeoJSON precedes XML."""
    if not root.exists():
        raise HeedmapError(f"{root}: no such file or directory of outlines.")
    paths = sorted(root.rglob("[!.]*")) if root.is_dir() else [root]
    files = [path for path in paths if path.suffix.lower() in _SUFFIXES]
    case_index = _CasePathIndex(case_ids)
    keys_by_slide_name = {
        slide.id: (case.id, index)
        for case in cases
        if case.sources[1:]
        for index, slide in enumerate(split_cases_by_source([case]))
    }
    slide_index = _CasePathIndex(keys_by_slide_name)
    files_by_source: dict[tuple[str, int | None], Path] = {}
    for file in sorted(files, key=_is_xml_file):
        name = file.relative_to(root if root.is_dir() else root.parent).with_suffix("")
        key = case_index.find_source(name.parts, file)
        if not key and (slide_key := slide_index.find_source(name.parts, file)):
            key = keys_by_slide_name[slide_key[0]]
        if not key:
            continue
        first_file = files_by_source.setdefault(key, file)
        if first_file != file and _is_xml_file(first_file) == _is_xml_file(file):
            raise HeedmapError(
                f'expected one outline file for "{key[0]}", got {first_file} and {file}. '
                "Remove one."
            )
    if not files_by_source:
        raise HeedmapError(
            f"{root}: expected a .geojson or .xml file named after a case, got none. "
            "Name each file like its slide."
        )
    return files_by_source


class _CasePathIndex:
    """Matches a file's path to a case id. Either may have additional leading directories."""

    def __init__(self, case_ids: Iterable[str]) -> None:
        self._ids_by_path: dict[tuple[str, ...], str] = {}
        self._ids_by_suffix: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for case_id in case_ids:
            for components in (tuple(case_id.split("/")), build_safe_path(case_id, "").parts):
                self._ids_by_path[components] = case_id
                for start in range(len(components)):
                    self._ids_by_suffix[components[start:]].add(case_id)

    def find_source(self, components: tuple[str, ...], file: Path) -> tuple[str, int | None] | None:
        """Return the case id and source index for `file`, given its relative path's components."""
        name = PurePosixPath(components[-1])
        if name.suffix.lower() in SLIDE_SUFFIXES:  # QuPath's image names include the extension.
            components = (*components[:-1], name.stem)
        if components in self._ids_by_path:
            return self._ids_by_path[components], None
        parent, stem = components[:-1], components[-1]
        if stem.isdecimal() and int(stem) > 0 and parent in self._ids_by_path:
            return self._ids_by_path[parent], int(stem) - 1
        case_ids = sorted(self._ids_by_suffix.get(components, ()))
        if len(case_ids) > 1:
            raise HeedmapError(
                f'{file}: expected a name that matches one case, got matches with "{case_ids[0]}" '
                f'and "{case_ids[1]}". Put the file in directories named like those of its case.'
            )
        if case_ids:
            return case_ids[0], None
        for start in range(len(components)):
            if components[start:] in self._ids_by_path:
                return self._ids_by_path[components[start:]], None
        return None
