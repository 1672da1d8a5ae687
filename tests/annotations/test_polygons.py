import json
from dataclasses import replace

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from heedmap.annotations.polygons import compute_tile_mask, read_polygons
from heedmap.data.geometry import Geometry
from heedmap.data.prediction import Evidence
from heedmap.data.specs import Preprocessing
from heedmap.io.readers.slides.tiling import create_slide_source, open_slide
from heedmap.utils.errors import HeedmapError
from tests.io import pyramids

SLIDE_GEOMETRY = Geometry("slide", [50, 10], [10, 10])
TILE_CENTERS = np.array([[x, 5.0] for x in range(5, 50, 10)])


def compute_evidence_mask(polygons, evidence):
    return compute_tile_mask(polygons, evidence.coords, evidence.part, evidence.geometry)


def create_evidence(coords=TILE_CENTERS, geometry=(SLIDE_GEOMETRY,), source_index=0):
    source_indices = np.broadcast_to(np.int32(source_index), len(coords))
    return Evidence(coords, source_indices, geometry, *[np.zeros((len(coords), 1))] * 6)


def create_feature(shape, **properties):
    return {"type": "Feature", "geometry": shape.__geo_interface__, "properties": properties}


def create_box(left, right):
    return shapely.box(left, 0, right, 10)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding="utf-8-sig")
    return path


def list_tile_indices(polygons, evidence=None):
    return np.flatnonzero(compute_evidence_mask(polygons, evidence or create_evidence())).tolist()


BOX_FEATURE = create_feature(create_box(10, 30))


@pytest.mark.parametrize(
    "content",
    [
        BOX_FEATURE,
        [BOX_FEATURE],
        {"type": "FeatureCollection", "features": [BOX_FEATURE]},
        BOX_FEATURE["geometry"],
    ],
)
def test_read_polygons_accepts_each_qupath_export_format(tmp_path, content):
    path = write_json(tmp_path / "a.geojson", content)
    polygons_by_case = read_polygons(path, ["a", "b"], ["x", "y"])
    assert list(polygons_by_case) == ["a"]
    for finding in ("x", "y"):
        assert list_tile_indices(polygons_by_case["a"][finding]) == [1, 2]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (create_box(0, 30) - shapely.box(12, 2, 18, 8), [0, 2]),
        (create_box(0, 10) | create_box(40, 50), [0, 4]),
        (shapely.Polygon([(0, 0), (20, 10), (20, 0), (0, 10)]), [0, 1]),
        (shapely.box(31, 1, 33, 3), [3]),
        (create_box(100, 120), []),
    ],
    ids=["hole", "multipolygon", "self-intersecting", "smaller than a tile", "out of bounds"],
)
def test_compute_tile_mask_selects_tiles_for_each_shape(tmp_path, shape, expected):
    write_json(tmp_path / "a.geojson", create_feature(shape))
    assert list_tile_indices(read_polygons(tmp_path, ["a"], ["x"])["a"]["x"]) == expected


def test_read_polygons_matches_classes_and_skips_other_objects(tmp_path):
    content = [
        create_feature(create_box(0, 10), classification={"name": "Tumor"}),
        create_feature(create_box(10, 20), classification={"names": ["Tumor", "Positive"]}),
        create_feature(create_box(20, 30), classification={"name": "Stroma"}),
        create_feature(create_box(30, 40), objectType="detection"),
        create_feature(shapely.Point(45, 5)),
    ]
    path = write_json(tmp_path / "a.json", content)
    polygons_by_finding = read_polygons(path, ["a"], ["tumor", "necrosis"])["a"]
    actual = {name: list_tile_indices(polygons) for name, polygons in polygons_by_finding.items()}
    assert actual == {"tumor": [0, 1]}
    with pytest.raises(HeedmapError, match="got the classes Stroma, Tumor"):
        read_polygons(tmp_path, ["a"], ["label"])


def test_compute_tile_mask_applies_slide_bounds_offset(tmp_path):
    path = write_json(tmp_path / "a.geojson", BOX_FEATURE)
    polygons = read_polygons(path, ["a"], ["x"])["a"]["x"]
    evidence = create_evidence(
        TILE_CENTERS + np.array([700, 90]), (replace(SLIDE_GEOMETRY, offset=[700, 90]),)
    )
    assert list_tile_indices(polygons, evidence) == [1, 2]
    with pytest.raises(HeedmapError, match="--slides"):
        compute_evidence_mask(
            polygons, create_evidence(geometry=(replace(SLIDE_GEOMETRY, unit="microns"),))
        )


def test_compute_tile_mask_requires_one_file_per_slide(tmp_path):
    write_json(tmp_path / "a/2.geojson", BOX_FEATURE)
    write_json(tmp_path / "b.geojson", BOX_FEATURE)
    polygons_by_case = read_polygons(tmp_path, ["a", "b", "2"], ["x"])
    evidence = create_evidence(
        np.concatenate([TILE_CENTERS, TILE_CENTERS]),
        (SLIDE_GEOMETRY, SLIDE_GEOMETRY),
        [0] * 5 + [1] * 5,
    )
    assert list_tile_indices(polygons_by_case["a"]["x"], evidence) == [6, 7]
    with pytest.raises(HeedmapError, match="2 slides"):
        compute_evidence_mask(polygons_by_case["b"]["x"], evidence)


@pytest.mark.parametrize(
    ("name", "case"),
    [("T.01.geojson", "h5_files/T.01"), ("T.01.svs.geojson", "T.01"), ("x/T.geojson", "T")],
)
def test_read_polygons_matches_files_by_path_suffix(tmp_path, name, case):
    write_json(tmp_path / name, BOX_FEATURE)
    (tmp_path / f"._{case[-1]}.geojson").write_bytes(b"\0")
    assert list(read_polygons(tmp_path, [case, "other"], ["x"])) == [case]


@pytest.mark.parametrize(
    ("names", "cases", "message"),
    [
        ([], ["a"], "no such file"),
        (["b.geojson"], ["a"], "named after a case"),
        (["a.geojson"], ["x/a", "y/a"], 'matches with "x/a" and "y/a"'),
        (["a.geojson", "a.json"], ["a"], "expected one outline file"),
    ],
)
def test_read_polygons_rejects_unmatched_or_ambiguous_files(tmp_path, names, cases, message):
    for name in names:
        write_json(tmp_path / "outlines" / name, BOX_FEATURE)
    with pytest.raises(HeedmapError, match=message):
        read_polygons(tmp_path / "outlines", cases, ["x"])


GEOJSON_KEYS = st.sampled_from(
    ["type", "features", "geometry", "coordinates", "properties", "name"]
)
ANY_JSON = st.recursive(
    st.none() | st.floats() | st.sampled_from(["Polygon", "MultiPolygon", "Feature"]),
    lambda children: (
        st.lists(children, max_size=4) | st.dictionaries(GEOJSON_KEYS, children, max_size=4)
    ),
)


@given(value=ANY_JSON, content_index=st.integers(0, 2))
def test_read_polygons_rejects_malformed_geojson(tmp_path_factory, value, content_index):
    polygon = {"type": "Polygon", "coordinates": value}
    contents = [
        value,
        {"geometry": polygon},
        {**BOX_FEATURE, "properties": {"classification": [value]}},
    ]
    path = write_json(tmp_path_factory.getbasetemp() / "malformed.geojson", contents[content_index])
    with pytest.raises(HeedmapError, match=r"malformed\.geojson"):
        read_polygons(path, ["malformed"], ["x"])


def test_read_polygons_covers_lesions_of_synthetic_slides(tmp_path):
    pyramids.write_slide_cohort(tmp_path, pyramids.create_synthetic_tissue(), 2, seed=1)
    polygons_by_case = read_polygons(tmp_path / "outlines", ["slide-000", "slide-001"], ["lesion"])
    scan = open_slide(create_slide_source(tmp_path / "slides/slide-001.tiff"), Preprocessing())
    tile_mask = compute_evidence_mask(
        polygons_by_case["slide-001"]["lesion"], create_evidence(scan.coords, (scan.geometry,))
    )
    brightness = np.array([scan.read_frame(index).mean() for index in range(len(scan.coords))])
    assert list(polygons_by_case) == ["slide-001"]
    assert tile_mask[brightness.argmin()]
    assert not tile_mask[brightness.argmax()]
