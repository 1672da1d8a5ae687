import json
from dataclasses import replace

import numpy as np
import pytest
import shapely
from shapely.geometry import shape

from heedmap.data.geometry import Geometry
from heedmap.data.prediction import Evidence
from heedmap.data.specs import Preprocessing
from heedmap.exports.case import ExportedCase
from heedmap.exports.qupath import write_qupath
from heedmap.io.readers.slides.tiling import create_slide_source, open_slide
from heedmap.utils.errors import CaseError
from tests.io import pyramids

SLIDE = Geometry("slide", [9000, 9000], [10, 10])


def create_exported_case(
    coords, geometries, scores=None, *, source_indices=None, case_id="a", findings=("tumor",)
):
    array_shape = (len(coords), len(findings))
    if scores is None:
        scores = np.arange(np.prod(array_shape), dtype=np.float32)
    if source_indices is None:
        source_indices = np.zeros(len(coords))
    attention = np.full(array_shape, 1 / len(coords))
    ones = np.ones(len(findings))
    evidence = Evidence(
        coords=coords,
        part=np.int32(source_indices),
        geometry=geometries,
        score=np.reshape(scores, array_shape),
        evidence=-2 * attention,
        attention=attention,
        attention_sd=attention / 4,
        bias=ones,
        logit=ones,
    )
    calls = ("positive",) * len(findings)
    return ExportedCase(
        case_id, findings, *[ones] * 4, calls, False, evidence, results=None, sources=()
    )


def read_tiles(path):
    """Return `(polygon, measurements)` for each tile of a GeoJSON file."""
    collection = json.loads(path.read_text(encoding="utf-8"))
    assert collection["type"] == "FeatureCollection"
    tiles = collection["features"]
    assert {tile["properties"]["objectType"] for tile in tiles} == {"tile"}
    return [(shape(tile["geometry"]), tile["properties"]["measurements"]) for tile in tiles]


@pytest.mark.parametrize("offset", [None, (1000, 600)])
def test_write_qupath_aligns_tiles_with_the_tissue(tmp_path, offset):
    image = pyramids.create_glass_image(896, 1344)
    image[224:672, 448:1120] = pyramids.create_synthetic_tissue(448, 672)
    image[530:590, 980:1040] = pyramids.HEMATOXYLIN_COLOR
    if offset:
        slide_path = pyramids.write_bounded_slide(tmp_path / "a.scn", image, offset)
    else:
        slide_path = pyramids.write_pyramid(tmp_path / "a.tif", image)
    scan = open_slide(create_slide_source(slide_path), Preprocessing())
    scores = [-scan.read_frame(index)[90:130, 90:130].mean() for index in range(len(scan.coords))]
    (path,) = write_qupath(create_exported_case(scan.coords, (scan.geometry,), scores), tmp_path)
    tiles = read_tiles(path)
    assert path == tmp_path / "a.geojson"
    tiled_region = shapely.union_all([polygon for polygon, _ in tiles])
    assert tiled_region.equals(shapely.box(448, 224, 1120, 672))
    top_polygon, _ = max(tiles, key=lambda tile: tile[1]["tumor score"])
    assert top_polygon.contains(shapely.Point(1010, 560))


def test_write_qupath_preserves_measurement_names_and_order_across_chunks(tmp_path):
    findings = ('"50%d" {é}', "b")
    coords = np.array(list(np.ndindex(70, 70))) * 10 + 5.0
    (path,) = write_qupath(create_exported_case(coords, (SLIDE,), findings=findings), tmp_path)
    tiles = read_tiles(path)
    assert len(tiles) == 4900
    polygon, measurements = tiles[-1]
    assert polygon.bounds == (690, 690, 700, 700)
    assert measurements[f"{findings[0]} score"] == 9798
    actual = {name: value for name, value in measurements.items() if name.startswith("b ")}
    assert actual == {"b score": 9799, "b evidence": -2, "b attention": 1, "b attention_sd": 0.25}


def test_write_qupath_writes_one_file_per_slide_inside_the_output_directory(tmp_path):
    geometries = (SLIDE, replace(SLIDE, step=[20, 20], offset=[100, 0]))
    coords = np.array([[5.0, 5], [110, 10], [15, 5]])
    case = create_exported_case(coords, geometries, source_indices=[0, 1, 0], case_id="../x")
    paths = write_qupath(case, tmp_path)
    assert [path.name for path in paths] == ["1.geojson", "2.geojson"]
    assert all(path.resolve().is_relative_to(tmp_path) for path in paths)
    assert len(read_tiles(paths[0])) == 2
    assert [polygon.bounds for polygon, _ in read_tiles(paths[1])] == [(0, 0, 20, 20)]


@pytest.mark.parametrize(
    ("geometry", "expected_message"),
    [
        (Geometry("features"), "only slides"),
        (replace(SLIDE, unit="microns"), "--slides or --mpp"),
        (replace(SLIDE, unit="tiles"), "level-0"),
    ],
)
def test_write_qupath_rejects_geometry_without_pixel_coordinates(
    tmp_path, geometry, expected_message
):
    case = create_exported_case(np.ones((1, 2)), (geometry,))
    with pytest.raises(CaseError, match=expected_message):
        write_qupath(case, tmp_path)
    assert not any(tmp_path.iterdir())
