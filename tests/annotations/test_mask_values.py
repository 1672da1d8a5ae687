"""Masks as other programs save them: palettes, color maps, JPEG and floats."""

import io

import matplotlib
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from heedmap.io.mask_values import binarize_mask, decode_image_mask
from heedmap.utils.errors import CaseError, HeedmapError
from tests.annotations.builders import (
    HEIGHT,
    WIDTH,
    create_mask,
    decode_image,
    decode_volume,
    load_annotations,
    write_images,
)
from tests.io.builders import create_phantom, write_image, write_nifti_scan

MASK = create_mask()
LABELS = (MASK.astype(int) + create_mask(columns=slice(32, 44))).astype(np.uint8)


def create_palette_image(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    return image


def create_color_image(background, foreground):
    return Image.fromarray(np.where(MASK[..., None], foreground, background).astype(np.uint8))


def apply_color_map(name, values):
    return Image.fromarray(matplotlib.colormaps[name](values / values.max(), bytes=True))


def compress_as_jpeg(image):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG")
    return Image.open(buffer)


LOSSLESS_IMAGES = {
    "labels": Image.fromarray(LABELS),
    "labels beside 255": Image.fromarray(np.array([0, 1, 255], np.uint8)[LABELS]),
    "16-bit": Image.fromarray(MASK * np.uint16(1000)),
    "white palette": create_palette_image(LABELS, [255, 255, 255, 200, 0, 0, 0, 0, 0]),
    "black palette": create_palette_image(LABELS, [0] * 9),
    "reordered palette": create_palette_image(~MASK, [255, 255, 255, 0, 0, 0]),
    "red on black": create_color_image([0, 0, 0], [128, 0, 0]),
    "red on white": create_color_image([255, 255, 255], [200, 0, 0]),
    "black on transparent": create_color_image([0, 0, 0, 0], [0, 0, 0, 255]),
    "red on transparent": create_color_image([255, 255, 255, 0], [255, 0, 0, 90]),
    "converted from JPEG": compress_as_jpeg(Image.fromarray(MASK * np.uint8(255))),
    **{name: apply_color_map(name, LABELS) for name in ("viridis", "jet", "inferno", "Reds")},
}


@pytest.mark.parametrize("name", LOSSLESS_IMAGES)
def test_decode_image_mask_finds_foreground_of_png(tmp_path, name):
    LOSSLESS_IMAGES[name].save(tmp_path / "a.png")
    np.testing.assert_array_equal(decode_image_mask(tmp_path / "a.png"), MASK)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("name", ["white", "two levels", "viridis", "red on white", "red on black"])
def test_decode_image_mask_thresholds_jpeg_content(tmp_path, name, suffix):
    images = LOSSLESS_IMAGES | {
        "white": Image.fromarray(MASK),
        "two levels": Image.fromarray(np.array([0, 100, 255], np.uint8)[LABELS]),
        "viridis": apply_color_map("viridis", MASK),
    }
    images[name].convert("RGB").save(tmp_path / f"a{suffix}", "JPEG")
    assert (decode_image_mask(tmp_path / f"a{suffix}") != MASK).sum() <= 0.1 * MASK.sum()


def test_decode_image_mask_reads_empty_color_mapped_mask(tmp_path):
    Image.new("RGB", (WIDTH, HEIGHT), (68, 1, 84)).save(tmp_path / "a.png")
    assert not decode_image_mask(tmp_path / "a.png").any()


@pytest.mark.parametrize(
    ("filename", "pixels", "message"),
    [
        ("a.jpg", MASK.astype(np.uint8), "within the compression error"),
        ("a.png", np.indices(MASK.shape).sum(0).astype(np.uint8), "continuous intensities"),
        (
            "a.png",
            np.asarray(apply_color_map("viridis", create_mask(slice(None), slice(36)))),
            "black or uniform background",
        ),
    ],
)
def test_decode_image_mask_rejects_ambiguous_image(tmp_path, filename, pixels, message):
    with pytest.raises(CaseError, match=message):
        decode_image_mask(write_image(tmp_path / filename, pixels))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("scale", [1 / 255, 0.5, 1, 255])
@pytest.mark.parametrize("noise", [0, 1e-12, 1e-7])
def test_binarize_mask_ignores_rounding_error(tmp_path, seed, scale, noise):
    errors = np.random.default_rng(seed).normal(0, noise * scale, MASK.shape)
    np.testing.assert_array_equal(binarize_mask(tmp_path, LABELS * scale + errors), MASK)
    assert not binarize_mask(tmp_path, errors).any()


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("scale", [1, 255])
def test_binarize_mask_thresholds_interpolated_mask(tmp_path, order, scale):
    values = ndimage.shift(MASK * float(scale), (0.2, 0.2), order=order)
    np.testing.assert_array_equal(binarize_mask(tmp_path, values), MASK)


def test_binarize_mask_keeps_low_label_of_interpolated_label_map(tmp_path):
    values = ndimage.shift(np.array([0.0, 1, 20])[LABELS], (0.01, 0.01), order=1)
    np.testing.assert_array_equal(binarize_mask(tmp_path, values), MASK)


def test_binarize_mask_thresholds_probabilities(tmp_path):
    noise = np.random.default_rng(0).uniform(0, 0.1, MASK.shape)
    np.testing.assert_array_equal(binarize_mask(tmp_path, MASK * 0.8 + noise), MASK)
    assert not binarize_mask(tmp_path, noise / 100).any()


def test_read_masks_ignores_nan_and_rounding_error_in_nifti(tmp_path):
    write_nifti_scan(tmp_path / "scans/a.nii.gz", create_phantom())
    expected = np.zeros((6, 32, 40), bool)
    expected[2, 5:9, 20:30] = True
    values = np.where(expected, 1 - 1e-9, 1e-9)
    values[0] = np.nan
    mask_path = write_nifti_scan(tmp_path / "masks/a/segmentation.nii.gz", values)
    annotations = load_annotations(tmp_path / "scans", masks=mask_path.parents[1])
    np.testing.assert_array_equal(decode_volume(annotations, expected.shape), expected)


@pytest.mark.parametrize(
    "pixels",
    [~MASK, np.ones_like(MASK), LABELS + 1, ~create_mask(slice(4, 44), slice(8, 56))],
    ids=["inverted", "full", "background of 1", "large inverted"],
)
def test_read_masks_rejects_implausible_mask(tmp_path, pixels):
    write_image(tmp_path / "masks/a.png", MASK)
    write_image(tmp_path / "masks/b.png", pixels)
    with pytest.raises(HeedmapError, match=r"b\.png: expected a mask that localizes"):
        load_annotations(write_images(tmp_path / "scans"), masks=tmp_path / "masks")


@pytest.mark.parametrize(
    "expected",
    [
        create_mask(slice(2, 46), slice(2, 62)),
        create_mask(slice(None), slice(44)),
        create_mask(slice(1), slice(1)),
    ],
    ids=["large", "on three edges", "one pixel"],
)
def test_read_masks_accepts_large_and_small_findings(tmp_path, expected):
    mask_path = write_image(tmp_path / "a_mask.png", expected)
    actual = decode_image(load_annotations(write_images(tmp_path / "scans"), masks=mask_path))
    np.testing.assert_array_equal(actual, expected)
