import h5py
import numpy as np
import pytest

from heedmap.data.bag import Bag
from heedmap.data.geometry import Geometry
from heedmap.exports.feature_files import write_features
from heedmap.io.readers.features.instances import read_extractor_name, read_features
from heedmap.io.readers.features.reader import find_feature_cases
from heedmap.io.volumes import build_default_grid

TILE_CORNERS = np.array([[0, 0], [443, 0], [443, 886], [1329, 443]])
SLIDE = Geometry("slide", [2000, 1500], [443, 443], [7, 9], 0.2527, notes=["1 tile was corrupt"])
INDEX_COORDS = np.arange(4.0)[:, None]
LAYOUTS = {
    "slide": (TILE_CORNERS + 221.5, [0, 0, 0, 0], [SLIDE]),
    "slides": (TILE_CORNERS + 221.5, [0, 0, 1, 1], [SLIDE, Geometry("slide", [9, 9], [224, 224])]),
    "image": (TILE_CORNERS / 7, [0, 0, 0, 0], [Geometry("image", [448, 300], [28, 18.75])]),
    "volume": (
        INDEX_COORDS,
        [0] * 4,
        [Geometry("volume", [5, 5], [1], slice_names=[*"abcd"], grid=build_default_grid(5, 5, 4))],
    ),
    "features": (INDEX_COORDS, [0, 0, 0, 0], [Geometry("features")]),
}


def create_bag(layout, dtype=np.float16):
    coords, source_indices, geometries = LAYOUTS[layout]
    features = np.random.default_rng(0).normal(size=(4, 6)).astype(dtype)
    return Bag(features, coords, np.int32(source_indices), tuple(geometries))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_write_features_round_trips_exactly(tmp_path, layout, dtype):
    expected = create_bag(layout, dtype)
    path = tmp_path / "a.h5"
    write_features(expected, path, encoder_signature="owkin/phikon-v2")
    (source,) = find_feature_cases([path], tmp_path)[0].sources
    actual = read_features(source)
    for name in ("features", "coords", "source_index"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), strict=True)
    assert actual.geometries == expected.geometries
    assert read_extractor_name(source) == "owkin/phikon-v2"
    assert list(tmp_path.iterdir()) == [path]


def test_write_features_uses_the_slide_schema_of_clam_and_torchmil(tmp_path):
    write_features(create_bag("slide"), tmp_path / "a.h5", encoder_signature="e")
    with h5py.File(tmp_path / "a.h5") as file:
        expected = create_bag("slide").features.astype(np.float32)
        np.testing.assert_array_equal(file["features"][:], expected, strict=True)
        np.testing.assert_array_equal(file["coords"][:], TILE_CORNERS, strict=True)
        assert (file["coords"].attrs["patch_size"], file["coords"].attrs["patch_level"]) == (443, 0)
