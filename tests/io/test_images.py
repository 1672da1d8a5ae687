from contextlib import suppress

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from heedmap.data.specs import Preprocessing
from heedmap.io.discovery import find_cases
from heedmap.io.scans import open_scan
from heedmap.utils import limits
from heedmap.utils.errors import CaseError
from heedmap.utils.imaging import apply_clahe, to_rgb
from tests.io.builders import open_single_scan, read_frames, stack_frames, write_image

GRAY = np.random.default_rng(0).integers(0, 256, (12, 20), np.uint8)
COLOR = np.random.default_rng(1).integers(0, 256, (12, 20, 3), np.uint8)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("factor", [1, 4, 16, 4095 / 255, 32, 64, 128, 256, 257])
def test_high_bit_depth_grayscale_matches_8_bit(tmp_path, suffix, factor):
    values = np.rint(GRAY * float(factor)).astype(np.uint16)
    assert np.array_equal(read_frames(write_image(tmp_path / f"a{suffix}", values))[0], GRAY)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_12_bit_color_matches_8_bit(tmp_path, suffix):
    cv2.imwrite(str(tmp_path / f"a{suffix}"), COLOR[..., ::-1].astype(np.uint16) * 16)
    assert np.array_equal(read_frames(tmp_path)[0], COLOR)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (GRAY.astype(np.float32) / 255, {}),
        (GRAY.astype(np.uint16) * 257, {"byteorder": ">"}),
        (255 - GRAY, {"photometric": "miniswhite"}),
        ((255 - GRAY).astype(np.uint16) * 257, {"photometric": "miniswhite"}),
        ((255 - GRAY).astype(np.uint16) * 16, {"photometric": "miniswhite"}),
    ],
)
def test_read_image_normalizes_tiff_variants(tmp_path, values, options):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert np.array_equal(read_frames(tmp_path)[0], GRAY)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_read_image_matches_pillow_for_every_mode(tmp_path, mode):
    image = Image.fromarray(COLOR).convert(mode)
    image.save(tmp_path / ("a.tif" if mode == "CMYK" else "a.png"))
    assert np.array_equal(to_rgb(read_frames(tmp_path)[0]), image.convert("RGB"))


def test_read_image_renders_transparent_pixels_black(tmp_path):
    alpha = np.where(GRAY > 127, 255, 0).astype(np.uint8)
    write_image(tmp_path / "a.png", np.dstack([COLOR, alpha]))
    assert np.array_equal(read_frames(tmp_path)[0], COLOR * (alpha > 0)[..., None])


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_read_image_applies_exif_orientation_once(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    write_image(tmp_path / f"a{suffix}", GRAY, exif=exif, quality=100 if suffix == ".jpg" else None)
    scan = open_single_scan(tmp_path)
    assert np.abs(scan.read_frame(0).astype(int) - np.rot90(GRAY, -1)).max() <= 2
    assert (scan.geometry.size, scan.geometry.step) == ([12, 20], [])
    assert scan.coords.tolist() == [[6, 10]]


def test_stack_reader_uses_one_scaling_for_all_slices(tmp_path):
    expected = [GRAY // 8, GRAY, GRAY // 20]
    for index, frame in zip((1, 2, 10), expected, strict=True):
        write_image(tmp_path / "p" / f"{index}.png", frame.astype(np.uint16) * 16)
    scan = open_single_scan(tmp_path)
    assert np.array_equal(stack_frames(scan), expected)
    assert (scan.geometry.slice_names, scan.geometry.step) == (["1", "2", "10"], [1])
    assert scan.coords.tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("replacement", [b"", None], ids=["empty", "different size"])
def test_stack_reader_names_the_invalid_slice(tmp_path, replacement):
    paths = [write_image(tmp_path / "p" / f"{index}.png", GRAY) for index in range(6)]
    if replacement is None:
        write_image(paths[3])
    else:
        paths[3].write_bytes(replacement)
    with pytest.raises(CaseError, match=r"3\.png"):
        read_frames(tmp_path)


def test_read_pages_returns_slices_and_skips_thumbnails(tmp_path):
    with tifffile.TiffWriter(tmp_path / "volume.tif") as tiff:
        for page in (GRAY, GRAY // 2, GRAY // 3):
            tiff.write(page)
    with tifffile.TiffWriter(tmp_path / "radiograph.tif") as tiff:
        tiff.write(GRAY[::2, ::2], subfiletype=1)
        tiff.write(GRAY)
    assert np.array_equal(read_frames(tmp_path / "volume.tif"), [GRAY, GRAY // 2, GRAY // 3])
    assert open_single_scan(tmp_path / "radiograph.tif").geometry.kind == "image"
    assert np.array_equal(read_frames(tmp_path / "radiograph.tif"), [GRAY])


@pytest.mark.parametrize(("name", "second_frame"), [("a.png", GRAY // 2), ("a.tif", GRAY[:5])])
def test_image_reader_rejects_frames_that_are_not_a_volume(tmp_path, name, second_frame):
    write_image(tmp_path / name, GRAY, save_all=True, append_images=[Image.fromarray(second_frame)])
    with pytest.raises(CaseError, match=r"2 frames|on every page"):
        read_frames(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options", [{}, {"imagej": True}, {"metadata": None, "compression": "zlib"}]
)
def test_read_pages_never_returns_a_partial_volume(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([GRAY] * 5), **options)
    content = (tmp_path / "a.tif").read_bytes()
    for byte_count in range(0, len(content) - 60, 13):
        (tmp_path / "a.tif").write_bytes(content[:byte_count])
        with suppress(CaseError):
            assert np.array_equal(read_frames(tmp_path), [GRAY] * 5)


def test_image_reader_rejects_an_imagej_stack_with_unindexed_pages(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([GRAY] * 5), imagej=True, truncate=True)
    with pytest.raises(CaseError, match="only the first page"):
        open_single_scan(tmp_path)


def test_open_scan_applies_clahe_if_enabled(tmp_path):
    (case,), _ = find_cases([write_image(tmp_path / "a.png", GRAY // 4)])
    actual = open_scan(case.sources[0], Preprocessing(clahe=True)).read_frame(0)
    assert np.array_equal(actual, apply_clahe(GRAY // 4)) and actual.max() > 64


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("size", "expected_message"),
    [(14_000, "truncated"), (14_200, "200 megapixels"), (30_000, "200 megapixels")],
)
def test_image_reader_enforces_the_pixel_limit_from_the_header(tmp_path, size, expected_message):
    path = write_image(tmp_path / "a.bmp", GRAY > 127)
    content = path.read_bytes()
    path.write_bytes(content[:18] + size.to_bytes(4, "little") * 2 + content[26:])
    with pytest.raises(CaseError, match=expected_message):
        open_single_scan(path)


def test_stack_reader_enforces_the_slice_limit(tmp_path, monkeypatch):
    for index in range(4):
        write_image(tmp_path / "p" / f"{index}.png")
    monkeypatch.setattr(limits, "MAX_SLICES", 3)
    with pytest.raises(CaseError, match="at most 3 slices, got 4"):
        open_single_scan(tmp_path)
