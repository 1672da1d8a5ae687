import io
import tracemalloc
from fractions import Fraction

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from heedmap.data.case import Case
from heedmap.features.bag_store import BagStore
from heedmap.io.readers.features.coordinates import infer_step
from heedmap.io.readers.features.instances import (
    open_source_slide,
    read_extractor_name,
    read_features,
)
from heedmap.io.readers.features.reader import SUFFIXES, find_feature_cases
from heedmap.utils import limits
from heedmap.utils.errors import CaseError, HeedmapError
from tests.io.pyramids import create_synthetic_tissue, write_bounded_slide, write_pyramid

GRID = np.array(list(np.ndindex(3, 2)))
CORNERS = GRID * 256 + (40, 70)
FEATURES = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32)
STAMP_ATTRIBUTES = {
    "unit": "um",
    "tile_size_um": 128.0,
    "tile_size_px": 224,
    "extractor": "ctranspath",
}


def write_feature_file(path, content=None, *, attributes=(), coords_attributes=(), **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, content)
    elif path.suffix == ".pt":
        torch.save(content, path)
    else:
        with h5py.File(path, "w") as file:
            file.update(datasets)
            file.attrs.update(attributes)
            if coords_attributes:
                file["coords"].attrs.update(coords_attributes)
    return path


def find_sources(root, slides_directory=None, mpp=None):
    files = [path for path in root.rglob("*") if path.suffix in SUFFIXES]
    return {
        case.id: case.sources[0] for case in find_feature_cases(files, root, slides_directory, mpp)
    }


def read_bag(path, slides_directory=None, mpp=None):
    cases = find_feature_cases([path], path.parent, slides_directory, mpp)
    return read_features(cases[0].sources[0])


def assert_tile_bag(bag):
    np.testing.assert_array_equal(bag.features, FEATURES.astype(bag.features.dtype))
    np.testing.assert_allclose(bag.coords, CORNERS + 128)
    (geometry,) = bag.geometries
    assert (geometry.kind, geometry.step, geometry.unit) == ("slide", [256, 256], "pixels")


@pytest.mark.parametrize(
    ("root", "expected_id"),
    [(".", "h5_files/TCGA.01"), ("h5_files", "TCGA.01"), ("pt_files", "TCGA.01")],
)
def test_find_feature_cases_reads_the_clam_layout(tmp_path, root, expected_id):
    write_feature_file(tmp_path / "h5_files/TCGA.01.h5", features=FEATURES, coords=CORNERS)
    write_feature_file(tmp_path / "pt_files/TCGA.01.pt", torch.from_numpy(FEATURES))
    sources_by_id = find_sources(tmp_path / root)
    assert list(sources_by_id) == [expected_id]
    assert_tile_bag(read_features(sources_by_id[expected_id]))
    assert read_extractor_name(sources_by_id[expected_id]) is None


@pytest.mark.parametrize("suffix", [".h5", ".pt"])
def test_find_feature_cases_reads_the_trident_layout(tmp_path, suffix):
    job_directory = tmp_path / "20x_128px_0px_overlap"
    tiling_attributes = {"patch_size_level0": 256, "overlap": 0}
    write_feature_file(
        job_directory / "patches/a_patches.h5", coords=CORNERS, coords_attributes=tiling_attributes
    )
    path = job_directory / f"features_uni/a{suffix}"
    write_feature_file(
        path, FEATURES, features=FEATURES, coords=CORNERS, coords_attributes=tiling_attributes
    )
    (source,) = find_sources(tmp_path).values()
    assert source.path == path
    assert_tile_bag(read_features(source))


def test_read_features_uses_trident_overlap_and_encoder_name(tmp_path):
    tiling_attributes = {"patch_size_level0": 512, "patch_size": 256, "overlap": 128}
    path = write_feature_file(
        tmp_path / "a.h5", features=FEATURES, coords=CORNERS, coords_attributes=tiling_attributes
    )
    with h5py.File(path, "r+") as file:
        file["features"].attrs["encoder"] = np.bytes_("uni_v2")
    bag = read_bag(path)
    np.testing.assert_array_equal(bag.coords, CORNERS + 256)
    assert bag.geometries[0].step == [256, 256]
    assert read_extractor_name(find_sources(tmp_path)["a"]) == "uni_v2"


def test_read_features_keeps_stamp_microns_until_mpp_is_known(tmp_path):
    float16_features = FEATURES.astype(np.float16)
    path = write_feature_file(
        tmp_path / "f/a.h5",
        feats=float16_features,
        coords=CORNERS * 0.5,
        attributes=STAMP_ATTRIBUTES,
    )
    bag = read_bag(path)
    assert bag.features.dtype == np.float16
    np.testing.assert_array_equal(bag.coords, CORNERS * 0.5 + 64)
    assert (bag.geometries[0].mpp, bag.geometries[0].unit) == (1, "microns")
    assert read_extractor_name(find_sources(tmp_path)["f/a"]) == "ctranspath"
    assert_tile_bag(read_bag(path, mpp=0.5))
    write_pyramid(tmp_path / "slides/a.tif", create_synthetic_tissue(700, 900))
    assert_tile_bag(read_bag(path, tmp_path / "slides"))


@pytest.mark.parametrize("bag_directory", ["features", "features/features_resnet50"])
@pytest.mark.parametrize("is_from_root", [True, False])
def test_find_feature_cases_reads_the_torchmil_layout(tmp_path, bag_directory, is_from_root):
    write_feature_file(tmp_path / bag_directory / "a.npy", FEATURES)
    write_feature_file(tmp_path / "coords/a.npy", CORNERS)
    for sidecar_directory in ("labels", "inst_labels", "patch_labels"):
        write_feature_file(tmp_path / sidecar_directory / "a.npy", np.ones(1))
    sources_by_id = find_sources(tmp_path if is_from_root else tmp_path / bag_directory)
    assert list(sources_by_id) == [f"{bag_directory}/a" if is_from_root else "a"]
    (source,) = sources_by_id.values()
    assert source.files[1] == tmp_path / "coords/a.npy"
    assert_tile_bag(read_features(source))


def test_find_feature_cases_keeps_bags_with_equal_stems_in_a_patches_directory(tmp_path):
    write_feature_file(tmp_path / "patches/a.npy", FEATURES)
    write_feature_file(tmp_path / "patches/a.pt", torch.from_numpy(FEATURES))
    assert list(find_sources(tmp_path)) == ["patches/a.npy", "patches/a.pt"]


@pytest.mark.parametrize(
    ("name", "coords"), [("features", GRID), ("features", GRID / 4), ("feats", GRID * 224)]
)
def test_read_features_builds_a_grid_from_non_pixel_coordinates(tmp_path, name, coords):
    bag = read_bag(write_feature_file(tmp_path / "a.h5", **{name: FEATURES}, coords=coords))
    np.testing.assert_array_equal(bag.coords, GRID + 0.5)
    assert (bag.geometries[0].size, bag.geometries[0].unit) == ([3, 2], "tiles")


def test_read_features_infers_the_step_of_1d_coordinates(tmp_path):
    bag = read_bag(
        write_feature_file(tmp_path / "a.h5", features=FEATURES, coords=np.arange(6) * 5)
    )
    assert (bag.coords.shape, bag.geometries[0].kind) == ((6, 1), "features")
    assert bag.geometries[0].step == [5]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.pt", torch.from_numpy(FEATURES).requires_grad_()),
        ("a.pt", torch.from_numpy(FEATURES).bfloat16()),
        ("a.pt", {"features": torch.from_numpy(FEATURES), "coords": torch.zeros(6, 2)}),
        ("a.npy", FEATURES.astype(">f8")),
        ("a.npy", np.asfortranarray(FEATURES)),
        ("a.npy", FEATURES[None]),
    ],
)
def test_read_features_uses_row_indices_without_coordinates(tmp_path, name, content):
    bag = read_bag(write_feature_file(tmp_path / name, content))
    assert bag.features.dtype == np.float32
    assert bag.features.flags.c_contiguous
    np.testing.assert_allclose(bag.features, FEATURES, rtol=0.01)
    assert bag.coords.tolist() == [[row] for row in range(6)]
    assert (bag.geometries[0].kind, bag.geometries[0].step) == ("features", [])


@pytest.mark.parametrize(
    ("features", "coords", "kind"),
    [(FEATURES[:1], CORNERS[:1], "slide"), (FEATURES[0], CORNERS, "features")],
)
def test_read_features_reads_a_single_instance(tmp_path, features, coords, kind):
    bag = read_bag(write_feature_file(tmp_path / "a.h5", features=features, coords=coords))
    assert (bag.features.shape, len(bag.coords), bag.geometries[0].kind) == ((1, 8), 1, kind)


def inject_value(array, value):
    array = array.astype(float)
    array[4, 1] = value
    return array


@pytest.mark.parametrize(
    ("datasets", "expected_message"),
    [
        ({"features": inject_value(FEATURES, np.nan)}, "NaN .* row 4"),
        ({"feats": inject_value(FEATURES, np.inf).astype(np.float16)}, "infinity"),
        ({"features": inject_value(FEATURES, 1e300)}, "infinity"),
        ({"features": FEATURES[:0]}, "empty"),
        ({"features": FEATURES[:, :0]}, "empty"),
        ({"features": np.zeros((2, 3, 4))}, "shape"),
        ({"features": 1.0}, "shape"),
        ({"features": np.array([[b"1"]])}, "numeric"),
        ({"coords": CORNERS}, "got coords"),
        ({"features": FEATURES, "coords": CORNERS[:5]}, r"6 feature rows, got shape \(5, 2\)"),
        ({"features": FEATURES, "coords": inject_value(CORNERS, np.nan)}, "coordinates are NaN"),
    ],
)
def test_read_features_names_the_invalid_file(tmp_path, datasets, expected_message):
    with pytest.raises(CaseError, match=rf"bad\.h5: .*{expected_message}"):
        read_bag(write_feature_file(tmp_path / "bad.h5", **datasets))


def test_read_features_enforces_the_instance_limit_before_reading(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("features", (limits.MAX_INSTANCES + 1, 10**7), np.float32, chunks=True)
    write_feature_file(tmp_path / "b.npy", np.zeros((limits.MAX_INSTANCES + 1, 1), np.float16))
    for source in find_sources(tmp_path).values():
        with pytest.raises(CaseError, match="at most 500,000"):
            read_features(source)


def test_read_features_rejects_pickled_objects(tmp_path):
    with pytest.raises(CaseError, match="Python objects"):
        read_bag(
            write_feature_file(
                tmp_path / "a.pt", {"features": torch.ones(2, 2), "other": Fraction(1, 2)}
            )
        )
    with pytest.raises(CaseError, match="Python objects"):
        read_bag(write_feature_file(tmp_path / "a.npy", np.array([[Fraction(1, 2)]])))


@pytest.mark.parametrize("suffix", [".h5", ".npy"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_read_features_allocates_one_copy_of_the_bag(tmp_path, suffix, dtype):
    features = np.ones((30_000, 1024), dtype)
    path = write_feature_file(tmp_path / f"a{suffix}", features, features=features)
    tracemalloc.start()
    bag = read_bag(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    path.unlink()
    assert bag.features.dtype == dtype
    assert peak_bytes < 1.3 * features.nbytes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".h5", ".npy", ".pt"])
def test_read_features_reads_a_corrupt_file_or_raises_case_error(tmp_path, suffix):
    content = torch.from_numpy(FEATURES) if suffix == ".pt" else FEATURES
    path = write_feature_file(tmp_path / f"a{suffix}", content, features=FEATURES, coords=CORNERS)
    original_bytes = np.fromfile(path, np.uint8)
    rng = np.random.default_rng(0)
    failure_count = 0
    for trial in range(100):
        mutation = (
            original_bytes[: rng.integers(len(original_bytes))]
            if trial % 4 == 0
            else original_bytes.copy()
        )
        if trial % 4:
            mutation[rng.integers(0, len(original_bytes), 4)] = rng.integers(0, 256, 4)
        mutation.tofile(path)
        try:
            bag = read_bag(path)
        except CaseError as error:
            failure_count += str(path) in str(error) and "\n" not in str(error)
        else:
            assert np.isfinite(bag.features).all()
            assert len(bag.coords) == len(bag.features)
    assert 20 < failure_count < 100


@given(st.integers(2, 1024), st.integers(0, 1000), st.floats(0.15, 1))
def test_infer_step_tolerates_offset_grids_gaps_and_duplicates(step, seed, density):
    rng = np.random.default_rng(seed)
    grid = np.array(list(np.ndindex(20, 20))) * step
    grids = [
        grid + np.array([index * 19 * step, 0]) + rng.integers(0, step, 2) for index in range(3)
    ]
    coords = np.concatenate(grids)
    coords = coords[rng.random(len(coords)) < density]
    assert infer_step(np.concatenate([coords, coords[:50]]).astype(float)) == step


def test_matched_slide_provides_overview_bounds_and_tiles(tmp_path):
    tissue = create_synthetic_tissue(700, 900)
    write_bounded_slide(tmp_path / "slides/site/a.scn", tissue, (1000, 600))
    for name in "ab":
        write_feature_file(
            tmp_path / f"f/{name}.h5", features=FEATURES, coords=CORNERS + np.array([1000, 600])
        )
    sources_by_id = find_sources(tmp_path / "f", tmp_path / "slides")
    bag = read_features(sources_by_id["a"])
    assert (bag.geometries[0].size, bag.geometries[0].offset) == ([2900, 1900], [1000, 600])
    (preview,) = BagStore().read_previews(Case("a", (sources_by_id["a"],)), bag)
    assert Image.open(io.BytesIO(preview.frames[0])).size == (2048, 1342)
    tile = open_source_slide(sources_by_id["a"], bag.geometries[0]).read_tile(
        bag.coords[0], 256, 256
    )
    assert np.abs(tile.astype(int) - tissue[70:326, 40:296]).mean() < 3
    assert (
        open_source_slide(sources_by_id["b"], read_features(sources_by_id["b"]).geometries[0])
        is None
    )


@pytest.mark.parametrize("expected_message", ["outside", "cannot open"])
def test_read_features_notes_a_mismatched_or_corrupt_slide(tmp_path, expected_message):
    slide = write_pyramid(tmp_path / "slides/a.svs", create_synthetic_tissue(300, 300))
    if expected_message == "cannot open":
        slide.write_bytes(b"")
    write_feature_file(tmp_path / "f/a.h5", features=FEATURES, coords=CORNERS)
    source = find_sources(tmp_path / "f", slide.parent)["a"]
    bag = read_features(source)
    assert_tile_bag(bag)
    assert BagStore().read_previews(Case("a", (source,)), bag)[0].frames == ()
    assert expected_message in bag.geometries[0].notes[0]
    assert str(tmp_path) not in bag.geometries[0].notes[0]
    assert open_source_slide(source, bag.geometries[0]) is None


def test_match_slides_rejects_missing_and_ambiguous_matches(tmp_path):
    write_feature_file(tmp_path / "f/north/a.npy", FEATURES)
    slides_directory = tmp_path / "slides"
    with pytest.raises(HeedmapError, match="expected slides named like"):
        find_sources(tmp_path / "f", slides_directory)
    for site in ("north", "south"):
        (slides_directory / site).mkdir(parents=True)
        (slides_directory / site / "a.svs").touch()
    assert (
        find_sources(tmp_path / "f", slides_directory)["north/a"].slide_path
        == slides_directory / "north/a.svs"
    )
    with pytest.raises(HeedmapError, match="expected one slide"):
        find_sources(tmp_path / "f/north", slides_directory)
