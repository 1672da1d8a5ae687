"""Direct TIFF tile decoding, with OpenSlide as the reference."""

from collections import Counter

import numpy as np
import pytest
from openslide import OpenSlide

import heedmap
from heedmap.features import dispatch
from heedmap.io.readers.slides import tiff_tiles
from heedmap.io.readers.slides.tiff_tiles import TiffTileDecoder
from tests.cohorts import FAST_ENCODER_OPTIONS
from tests.io.pyramids import (
    corrupt_tile,
    create_synthetic_tissue,
    write_pyramid,
    write_repeated_tile_slide,
)


def assert_matches_openslide(path):
    rng = np.random.default_rng(0)
    with OpenSlide(path) as slide:
        decoder = TiffTileDecoder.from_level_sizes(path, slide.level_dimensions)
        for location in rng.integers(0, np.subtract(slide.dimensions, 300), (12, 2)).tolist():
            expected = np.asarray(slide.read_region(location, 0, (300, 224)))[..., :3]
            np.testing.assert_array_equal(decoder.read_region(0, location, (300, 224)), expected)


@pytest.mark.parametrize("compression", ["jpeg", "zlib", "lzw", None])
def test_read_region_matches_openslide(tmp_path, compression):
    tissue = create_synthetic_tissue(900, 1100)
    assert_matches_openslide(write_pyramid(tmp_path / "a.tif", tissue, compression=compression))


def test_read_region_matches_openslide_on_a_real_aperio_slide(data_directory):
    assert_matches_openslide(data_directory / "slides" / "cmu-1-small-region.svs")


def test_read_region_returns_none_for_a_corrupt_tile(tmp_path):
    path = write_pyramid(tmp_path / "a.tif", create_synthetic_tissue(512, 512), level_count=1)
    corrupt_tile(path, 1)
    decoder = TiffTileDecoder.from_level_sizes(path, [(512, 512)])
    assert decoder.read_region(0, (100, 0), (224, 224)) is None
    assert decoder.read_region(0, (0, 0), (224, 224)).shape == (224, 224, 3)


def test_embed_decodes_each_tile_once_except_at_block_borders(
    tmp_path, cache_directory, monkeypatch
):
    path = write_repeated_tile_slide(
        tmp_path / "a.tif", create_synthetic_tissue(256, 256), 32, level_count=2
    )
    decode_counts = Counter()
    original_decode_tile = tiff_tiles._decode_tile
    original_pool = dispatch.WorkerPool

    def decode_and_count(tiff, lock, page, index):
        decode_counts[index] += page.imagewidth == 32 * 256
        return original_decode_tile(tiff, lock, page, index)

    monkeypatch.setattr(tiff_tiles, "_decode_tile", decode_and_count)
    monkeypatch.setattr(
        dispatch,
        "WorkerPool",
        lambda worker_count, **_: original_pool(worker_count, use_processes=False),
    )
    heedmap.embed(path, **FAST_ENCODER_OPTIONS | {"layer": 1})
    assert 32**2 <= decode_counts.total() < 1.15 * 32**2
