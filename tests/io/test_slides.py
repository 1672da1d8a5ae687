import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from heedmap.data.specs import Preprocessing
from heedmap.io.readers.slides.tiling import create_slide_source, is_slide, open_slide
from heedmap.utils import limits
from heedmap.utils.errors import CaseError, HeedmapError
from tests.io import pyramids
from tests.io.pyramids import create_glass_image, create_synthetic_tissue, write_pyramid

STEP = 224
TISSUE_CELLS = {(column, row) for column in (1, 2, 3) for row in (1, 2)}


@pytest.fixture(scope="module")
def slide_image():
    """A background of 6 × 4 tiles, with tissue on `TISSUE_CELLS`."""
    image = create_glass_image(4 * STEP, 6 * STEP)
    image[STEP : 3 * STEP, STEP : 4 * STEP] = create_synthetic_tissue(2 * STEP, 3 * STEP)
    return image


def open_slide_scan(path, mpp=None):
    return open_slide(create_slide_source(path, mpp), Preprocessing())


def get_grid_cells(scan):
    indices = (scan.coords - scan.geometry.offset) / scan.geometry.step - 0.5
    assert (indices == indices.round()).all()
    return set(map(tuple, indices.astype(int).tolist()))


def compute_mean_error(actual, expected):
    return np.abs(actual.astype(int) - expected).mean()


def test_open_slide_returns_the_regions_around_tile_centers(tmp_path, slide_image):
    scan = open_slide_scan(write_pyramid(tmp_path / "a.tif", slide_image, compression="zlib"))
    assert get_grid_cells(scan) == TISSUE_CELLS
    assert (scan.geometry.kind, scan.geometry.size) == ("slide", [6 * STEP, 4 * STEP])
    for index, (x, y) in enumerate(scan.coords.astype(int) - STEP // 2):
        np.testing.assert_array_equal(
            scan.read_frame(index), slide_image[y : y + STEP, x : x + STEP]
        )
    assert scan.tissue_mask.shape == scan.overview.shape[:2]
    assert set(np.unique(scan.tissue_mask)) == {0, 255}
    assert (scan.tissue_mask > 0).mean() == pytest.approx(6 / 24, abs=0.02)


@pytest.mark.parametrize("level_count", [1, 3])
def test_open_slide_returns_equal_tiles_at_20x_and_40x(tmp_path, slide_image, level_count):
    image_40x = cv2.resize(slide_image, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    scan_20x = open_slide_scan(write_pyramid(tmp_path / "20.tif", slide_image, 0.5))
    scan_40x = open_slide_scan(
        write_pyramid(tmp_path / "40.tif", image_40x, 0.25, level_count=level_count)
    )
    np.testing.assert_array_equal(scan_40x.coords, 2 * scan_20x.coords)
    assert max(scan_40x.overview.shape) == 2048
    expected = scan_20x.read_frame(0)
    assert compute_mean_error(scan_40x.read_frame(0), expected) < 3
    assert compute_mean_error(scan_40x.read_frame(1), expected) > 3


@pytest.mark.parametrize("mpp", [None, 25400 / 72, 0.001])
def test_open_slide_requires_mpp_for_a_missing_or_implausible_resolution(
    tmp_path, slide_image, mpp
):
    path = write_pyramid(tmp_path / "a.tif", slide_image, mpp)
    with pytest.raises(CaseError, match=r"a\.tif.*--mpp"):
        open_slide_scan(path)
    assert get_grid_cells(open_slide_scan(path, 0.5)) == TISSUE_CELLS


def test_open_slide_prefers_the_file_resolution_to_mpp(tmp_path, slide_image):
    geometry = open_slide_scan(write_pyramid(tmp_path / "a.tif", slide_image, 0.5), 0.25).geometry
    assert geometry.mpp == 0.5
    assert "--mpp" in geometry.notes[0]


@pytest.mark.parametrize("mpp", [0, -1, 20, float("nan")])
def test_create_slide_source_rejects_an_implausible_mpp(tmp_path, mpp):
    with pytest.raises(HeedmapError, match="--mpp"):
        create_slide_source(tmp_path / "a.svs", mpp)


def create_adipose_tissue():
    image = create_glass_image(2 * STEP, STEP)
    for x, y in np.ndindex(3, 4):
        cv2.circle(image, (x * 150 + 75 * (y % 2), y * 130), 75, pyramids.EOSIN_COLOR, 3)
    return image


def create_faint_tissue():
    return (243 - 0.12 * (243.0 - create_synthetic_tissue(2 * STEP, STEP))).astype(np.uint8)


def create_counterstained_tissue():
    return create_synthetic_tissue(
        2 * STEP, STEP, stroma_color=(220, 222, 235), nucleus_color=(120, 130, 185)
    )


def create_solid_dab_tissue():
    return create_glass_image(2 * STEP, STEP, (58, 40, 32))


def create_trichrome_tissue():
    return create_synthetic_tissue(
        2 * STEP, STEP, stroma_color=(70, 120, 200), nucleus_color=(150, 40, 70)
    )


@pytest.mark.parametrize(
    "create_tissue",
    [
        create_adipose_tissue,
        create_faint_tissue,
        create_counterstained_tissue,
        create_trichrome_tissue,
        create_solid_dab_tissue,
    ],
)
def test_find_tissue_keeps_atypical_tissue_next_to_dark_tissue(
    tmp_path, slide_image, create_tissue
):
    image = np.hstack([slide_image, create_glass_image(4 * STEP, STEP)])
    image[STEP : 3 * STEP, 6 * STEP :] = create_tissue()
    assert get_grid_cells(
        open_slide_scan(write_pyramid(tmp_path / "a.tif", image))
    ) == TISSUE_CELLS | {(6, 1), (6, 2)}


@pytest.mark.parametrize(
    "color", [(60, 160, 110), (150, 205, 185), (50, 90, 200), (35, 35, 45), (215, 40, 50)]
)
def test_find_tissue_excludes_ink_on_background_and_tissue(tmp_path, slide_image, color):
    stroke = np.zeros(slide_image.shape[:2], np.float32)
    stroke[:, 3 * STEP + 20 : 5 * STEP] = 1
    opacity = cv2.GaussianBlur(stroke, (0, 0), 6)[..., None]
    inked_image = (slide_image * (1 - opacity + opacity * np.divide(color, 245))).astype(np.uint8)
    actual = get_grid_cells(open_slide_scan(write_pyramid(tmp_path / "a.tif", inked_image)))
    is_translucent = min(color) > 100
    assert TISSUE_CELLS - {(3, 1), (3, 2)} <= actual <= TISSUE_CELLS
    assert is_translucent or not actual & {(3, 1), (3, 2)}


@pytest.mark.parametrize("background", [0, 255])
def test_find_tissue_excludes_padding_and_tinted_background(tmp_path, slide_image, background):
    image = np.full((8 * STEP, 8 * STEP, 3), background, np.uint8)
    image[: 4 * STEP, : 6 * STEP] = slide_image * (0.97, 0.92, 0.96)
    assert get_grid_cells(open_slide_scan(write_pyramid(tmp_path / "a.tif", image))) == TISSUE_CELLS


def test_open_slide_renders_transparent_regions_white(tmp_path, slide_image):
    rgba = cv2.cvtColor(slide_image, cv2.COLOR_RGB2RGBA)
    rgba[:, 3 * STEP + STEP // 2 :] = 0
    scan = open_slide_scan(write_pyramid(tmp_path / "a.tif", rgba, compression="zlib"))
    assert get_grid_cells(scan) == TISSUE_CELLS
    assert (scan.read_frame(2)[:, STEP // 2 :] == 255).all()


def test_find_tissue_keeps_every_tile_without_background(tmp_path):
    scan = open_slide_scan(
        write_pyramid(tmp_path / "a.tif", create_synthetic_tissue(3 * STEP, 3 * STEP))
    )
    assert len(scan.coords) == 9


@pytest.mark.parametrize(
    "color", [pyramids.GLASS_COLOR, (255, 255, 255), (0, 0, 0), (236, 225, 233)]
)
def test_open_slide_names_a_slide_without_tissue(tmp_path, color):
    with pytest.raises(CaseError, match=r"empty\.tif: no stained tissue"):
        open_slide_scan(write_pyramid(tmp_path / "empty.tif", create_glass_image(700, 700, color)))


def test_open_slide_keeps_bounds_and_level_0_coordinates(tmp_path, slide_image):
    scan = open_slide_scan(
        pyramids.write_bounded_slide(tmp_path / "a.scn", slide_image, (1000, 600))
    )
    assert scan.geometry.offset == [1000, 600]
    assert get_grid_cells(scan) == TISSUE_CELLS
    assert compute_mean_error(scan.read_frame(0), slide_image[STEP : 2 * STEP, STEP : 2 * STEP]) < 3


@pytest.mark.parametrize("level_count", [1, 3])
def test_corrupt_tile_affects_only_overlapping_frames_across_threads(
    tmp_path, slide_image, level_count
):
    path = write_pyramid(tmp_path / "a.tif", slide_image, level_count=level_count)
    pyramids.corrupt_tile(path, 1 * 6 + 3)  # Starts at (768, 256), and overlaps grid column 3.
    scan = open_slide_scan(path)
    assert get_grid_cells(scan) >= TISSUE_CELLS
    with ThreadPoolExecutor(4) as pool:
        is_unreadable = [
            frame is None for frame in pool.map(scan.read_frame, [*range(len(scan.coords))] * 5)
        ]
    overlaps_corrupt_tile = (np.abs(scan.coords - (896, 384)) < 128 + STEP / 2).all(axis=1)
    assert overlaps_corrupt_tile.any()
    assert is_unreadable == overlaps_corrupt_tile.tolist() * 5


def test_read_overview_falls_back_to_a_finer_level(tmp_path):
    path = pyramids.write_repeated_tile_slide(
        tmp_path / "a.tif", create_synthetic_tissue(256, 256), 32, level_count=2
    )
    pyramids.corrupt_tile(path, 9, level=1)
    scan = open_slide_scan(path)
    assert scan.overview[256:512, 256:512, 1].mean() == pytest.approx(
        scan.overview[:256, :256, 1].mean(), abs=3
    )


def test_open_slide_uses_bounded_memory_without_a_pyramid(tmp_path):
    peak_bytes = []
    for tiles_per_side in (16, 48):
        path = pyramids.write_repeated_tile_slide(
            tmp_path / "a.tif", create_synthetic_tissue(256, 256), tiles_per_side
        )
        tracemalloc.start()
        scan = open_slide_scan(path)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(scan.coords) == round(tiles_per_side * 256 / STEP) ** 2
    assert peak_bytes[1] < 1.5 * peak_bytes[0]


def test_open_slide_enforces_the_instance_limit(tmp_path):
    path = pyramids.write_repeated_tile_slide(
        tmp_path / "a.tif", create_synthetic_tissue(256, 256), 8
    )
    with pytest.raises(CaseError, match=f"at most {limits.MAX_INSTANCES:,}"):
        open_slide(create_slide_source(path), Preprocessing(tile_microns=1))


def test_is_slide_classifies_by_suffix_and_content(tmp_path, slide_image):
    Image.fromarray(slide_image).save(tmp_path / "plain.tif")
    tifffile.imwrite(tmp_path / "tiled.tif", slide_image, tile=(256, 256))
    write_pyramid(tmp_path / "pyramid.TIFF", slide_image, None)
    write_pyramid(tmp_path / "one level é.tif", slide_image, level_count=1)
    for name in ("broken.svs", "broken.tif", "a.png"):
        (tmp_path / name).write_bytes(b"II*\0")
    actual = {path.name for path in tmp_path.iterdir() if is_slide(path)}
    assert actual == {"pyramid.TIFF", "one level é.tif", "broken.svs"}
    with pytest.raises(CaseError, match=r"broken\.svs: OpenSlide cannot open"):
        open_slide_scan(tmp_path / "broken.svs")


def test_create_slide_source_lists_mirax_data_files(tmp_path):
    paths = [tmp_path / name for name in ("a.1.mrxs", "a.1/Data0000.dat", "a.1/Slidedat.ini")]
    paths[1].parent.mkdir()
    for path in paths:
        path.touch()
    assert create_slide_source(paths[0]).files == tuple(paths)


def test_open_slide_reads_a_corrupt_file_or_raises_case_error(tmp_path):
    path = write_pyramid(tmp_path / "a.tif", create_synthetic_tissue(300, 300), level_count=2)
    original_bytes = np.fromfile(path, np.uint8)
    rng = np.random.default_rng(0)
    failure_count = 0
    for trial in range(60):
        mutation = (
            original_bytes[: rng.integers(len(original_bytes))]
            if trial % 4 == 0
            else original_bytes.copy()
        )
        if trial % 4:
            mutation[rng.integers(0, 300, 2)] = rng.integers(0, 256, 2)
        mutation.tofile(path)
        is_slide(path)
        try:
            frame = open_slide_scan(path).read_frame(0)
        except CaseError as error:
            failure_count += "a.tif" in str(error)
        else:
            assert frame is None or frame.shape == (224, 224, 3)
    assert 10 < failure_count < 60


def test_open_slide_rejects_an_oversized_tile_before_allocation(tmp_path):
    path = write_pyramid(tmp_path / "a.tif", create_synthetic_tissue(200, 200), level_count=1)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["TileLength"].overwrite(2**23)
    with pytest.raises(CaseError, match="invalid image or tile dimensions"):
        open_slide_scan(path)


def test_open_slide_finds_the_tissue_of_a_real_slide(data_directory):
    scan = open_slide_scan(data_directory / "slides" / "cmu-1-small-region.svs")
    assert (scan.geometry.mpp, scan.geometry.step) == (0.499, [224, 224])
    is_dark = pyramids.read_real_tissue(data_directory)[..., 1] < 180
    dark_fractions = is_dark[: 13 * STEP, : 9 * STEP].reshape(13, STEP, 9, STEP).mean(axis=(1, 3)).T
    assert set(map(tuple, np.argwhere(dark_fractions > 0.2).tolist())) <= get_grid_cells(scan)
    assert min(dark_fractions[cell] for cell in get_grid_cells(scan)) > 0.01


def test_slide_and_feature_modules_import_no_heavy_library():
    script = (
        "import sys, heedmap.io.readers.slides.tiling, heedmap.io.readers.features.instances;"
        "print(*{'cv2', 'h5py', 'openslide', 'scipy', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
