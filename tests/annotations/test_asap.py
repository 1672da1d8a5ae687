from pathlib import Path

import pytest
import shapely

from heedmap.annotations.polygons import read_polygons
from heedmap.data.case import Case, Source
from heedmap.data.geometry import Geometry
from heedmap.utils.errors import HeedmapError
from tests.annotations.test_polygons import create_feature, write_json

OUTER, HOLE, ISLAND = (shapely.box(gap, gap, 100 - gap, 100 - gap) for gap in (0, 20, 40))
DISTANT = shapely.box(200, 0, 210, 10)


def format_annotation(polygon, group, annotation_type="Polygon"):
    vertices = [
        f'<Coordinate Order="{index}" X="{x}" Y="{y}"/>'.replace(".", ",")
        for index, (x, y) in enumerate(polygon.exterior.coords[:-1])
    ]
    return (
        f'<Annotation Name="Annotation 0" Type="{annotation_type}" PartOfGroup="{group}">'
        f"<Coordinates>{''.join(vertices[1::2] + vertices[::2])}</Coordinates></Annotation>"
    )


def write_asap(path, *annotations, groups="", prolog=""):
    content = "".join(format_annotation(*annotation) for annotation in annotations)
    path.write_text(
        f'<?xml version="1.0"?>{prolog}<ASAP_Annotations><Annotations>{content}</Annotations>'
        f"<AnnotationGroups>{groups}</AnnotationGroups></ASAP_Annotations>"
    )
    return path


def read_regions(path, findings, geometry=None):
    case = Case("a", (Source("slide", "slide", Path("a.tif"), ()),))
    polygons = read_polygons(path, ["a"], findings, geometry and {case: [geometry]})["a"]
    return {name: shapely.union_all(by_source[None]) for name, by_source in polygons.items()}


@pytest.mark.parametrize("finding", ["label", "tumor", "Metastasis"])
@pytest.mark.parametrize(
    ("tumor_group", "exclusion_group"),
    [("_0", "_2"), ("_1", "_2"), ("Tumor", "Exclusion"), ("metastases", "normal"), ("None", "_2")],
)
def test_read_polygons_subtracts_camelyon_exclusions(
    tmp_path, finding, tumor_group, exclusion_group
):
    path = write_asap(
        tmp_path / "a.xml",
        (HOLE, exclusion_group, "Spline"),
        (OUTER, tumor_group),
        (ISLAND, tumor_group, "Rectangle"),
        (DISTANT, tumor_group, "PointSet"),
    )
    assert read_regions(path, [finding])[finding].equals((OUTER - HOLE) | ISLAND)


def test_read_polygons_matches_asap_groups_to_findings(tmp_path):
    groups = '<Group Name="central" PartOfGroup="Necrosis"/><Group Name="Necrosis"/>'
    path = write_asap(tmp_path / "a.xml", (OUTER, "_0"), (DISTANT, "central"), groups=groups)
    actual = read_regions(path, ["tumor", "necrosis"])
    assert actual["tumor"].equals(OUTER) and actual["necrosis"].equals(DISTANT)
    assert read_regions(path, ["necrosis"])["necrosis"].equals(DISTANT)
    with pytest.raises(HeedmapError, match="got the classes Stroma"):
        read_regions(write_asap(path, (OUTER, "Stroma")), ["tumor"])


def test_read_polygons_subtracts_bounds_offset_from_asap_only(tmp_path):
    geometry = Geometry("slide", [500, 500], [10, 10], offset=[20, 20])
    write_asap(tmp_path / "a.xml", (HOLE, "_0"))
    assert read_regions(tmp_path, ["x"], geometry)["x"].bounds == (0, 0, 60, 60)
    write_json(tmp_path / "a.geojson", create_feature(HOLE))
    assert read_regions(tmp_path, ["x"], geometry)["x"].equals(HOLE)


def test_read_polygons_matches_file_named_after_slide_of_case(tmp_path):
    sources = tuple(Source("slide", "slide", Path(), (), name=f"p_node_{index}") for index in "01")
    geometries = {Case("p", sources): [Geometry("slide", [500, 500], [10, 10])] * 2}
    write_asap(tmp_path / "p_node_1.xml", (OUTER, "metastases"))
    assert list(read_polygons(tmp_path, ["p"], ["x"], geometries)["p"]["x"]) == [1]


@pytest.mark.parametrize(
    ("polygon", "message"),
    [(DISTANT, "100% of their area outside"), (shapely.box(0.1, 0.1, 0.5, 0.5), "one pixel")],
)
def test_read_polygons_rejects_implausible_polygons(tmp_path, polygon, message):
    for path in (
        write_asap(tmp_path / "a.xml", (polygon, "_0")),
        write_json(tmp_path / "a.geojson", create_feature(polygon)),
    ):
        with pytest.raises(HeedmapError, match=message):
            read_regions(path, ["x"], Geometry("slide", [150, 150], [10, 10]))


def test_read_polygons_does_not_expand_entities(tmp_path):
    prolog = '<!DOCTYPE ASAP_Annotations [<!ENTITY group "Tumor">]>'
    with pytest.raises(HeedmapError, match="expected no DOCTYPE"):
        read_regions(write_asap(tmp_path / "a.xml", (OUTER, "&group;"), prolog=prolog), ["tumor"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("ASAP_Annotations", "Annotations"),
        ("</ASAP_Annotations>", ""),
        ('X="0,0"', 'X="left"'),
        ('X="0,0"', 'X="nan"'),
        ('X="0,0"', ""),
    ],
)
def test_read_polygons_rejects_malformed_asap(tmp_path, old, new):
    path = write_asap(tmp_path / "a.xml", (OUTER, "_0"))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(HeedmapError, match=r"a\.xml: not valid ASAP XML"):
        read_regions(path, ["x"])
