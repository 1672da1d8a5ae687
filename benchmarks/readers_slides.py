"""Slide reading, feature reading and QuPath export, each versus direct use of a library.

Peak memory counts the allocations of Python and NumPy. `--tiny` runs a smoke test.
"""

import json
import sys
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import h5py
import numpy as np
import pydicom
import tifffile
from common import DATA_DIRECTORY, print_row, time_interleaved
from openslide import OpenSlide

from heedmap.data.prediction import Evidence
from heedmap.data.specs import Preprocessing
from heedmap.exports.case import ExportedCase
from heedmap.exports.qupath import write_qupath
from heedmap.io.readers.features.instances import read_features
from heedmap.io.readers.features.reader import find_feature_cases
from heedmap.io.readers.slides.tiling import create_slide_source, open_slide

sys.path.append(str(Path(__file__).parents[1]))
from tests.io.pyramids import create_synthetic_tissue, write_repeated_tile_slide

IS_TINY_RUN = "--tiny" in sys.argv
MAX_TILES_READ = 50 if IS_TINY_RUN else 2000


def measure_peak_mib(function):
    tracemalloc.start()
    function()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return round(peak_bytes / 2**20)


def compare_with_peer(workload, item_count, run_heedmap, peer_name, run_peer):
    heedmap_seconds, peer_seconds = time_interleaved(run_heedmap, run_peer, round_count=3)
    heedmap_cells = f"{item_count / heedmap_seconds:,.0f}", measure_peak_mib(run_heedmap)
    peer_cells = f"{item_count / peer_seconds:,.0f}", measure_peak_mib(run_peer)
    print_row(workload, *heedmap_cells, peer_name, *peer_cells)


def benchmark_slide(directory, tiles_per_side, level_count):
    tile = create_synthetic_tissue(256, 256)
    path = write_repeated_tile_slide(
        directory / "slide.tif", tile, tiles_per_side, level_count=level_count
    )
    find_tiles = partial(open_slide, create_slide_source(path), Preprocessing())
    scan = find_tiles()
    slide_name = f"{tiles_per_side * 256:,} px slide, {level_count} level(s)"

    def read_thumbnail():
        with OpenSlide(path) as slide:
            slide.get_thumbnail((2048, 2048))

    compare_with_peer(
        f"find tiles: {slide_name}",
        len(scan.coords),
        find_tiles,
        "`get_thumbnail` only",
        read_thumbnail,
    )
    if level_count == 1:
        return
    corners = (scan.coords[:MAX_TILES_READ] - 112).astype(int).tolist()

    def read_with_heedmap():
        with ThreadPoolExecutor(2) as pool:
            for _ in pool.map(scan.read_frame, range(len(corners))):
                pass

    def read_with_openslide():
        for corner in corners:
            np.asarray(slide.read_region(corner, 0, (224, 224)).convert("RGB"))

    workload = f"read tiles, 2 threads: {slide_name}"
    with OpenSlide(path) as slide:
        compare_with_peer(
            workload, len(corners), read_with_heedmap, "`read_region`", read_with_openslide
        )


def write_ome_slide(directory, jpeg_tile, tiles_per_side):
    """The low-resolution level repeats the same tile, which has the same decoding cost."""
    options = {"dtype": np.uint8, "tile": (256, 256), "compression": "jpeg", "photometric": "rgb"}
    base_options = {"subifds": 1, "metadata": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}}
    levels = ((tiles_per_side, base_options), (tiles_per_side // 16, {"subfiletype": 1}))
    path = directory / "a.ome.tif"
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as tiff:
        for tile_count, level_options in levels:
            shape = (256 * tile_count, 256 * tile_count, 3)
            tiff.write(iter([jpeg_tile] * tile_count**2), shape=shape, **options, **level_options)
    return path


def write_dicom_slide(directory, jpeg_tile, tiles_per_side):
    dataset = pydicom.dcmread(DATA_DIRECTORY / "formats" / "slide-jpeg.dcm")
    slide_directory = directory / f"dicom-{tiles_per_side}"
    slide_directory.mkdir()
    for downsample in (16, 1):
        tile_count = tiles_per_side // downsample
        dataset.NumberOfFrames = tile_count**2
        dataset.TotalPixelMatrixColumns = dataset.TotalPixelMatrixRows = 256 * tile_count
        pixel_measures = dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
        pixel_measures.PixelSpacing = [0.0005 * downsample] * 2
        dataset.SOPInstanceUID = pydicom.uid.generate_uid()
        dataset.PixelData = pydicom.encaps.encapsulate([jpeg_tile] * tile_count**2)
        dataset.save_as(slide_directory / f"{downsample}.dcm")
    return slide_directory / "1.dcm"


def benchmark_slide_format(directory, format_name, write_slide, tiles_per_side):
    jpeg_tile = cv2.imencode(".jpg", create_synthetic_tissue(256, 256)[..., ::-1])[1].tobytes()
    path = write_slide(directory, jpeg_tile, tiles_per_side)
    find_tiles = partial(open_slide, create_slide_source(path), Preprocessing())
    scan = find_tiles()
    tile_count = min(MAX_TILES_READ, len(scan.coords))
    open_seconds, read_seconds = time_interleaved(
        find_tiles,
        lambda: [scan.read_frame(index).shape for index in range(tile_count)],
        round_count=1,
    )
    print_row(
        format_name,
        f"{tiles_per_side * 256:,} px",
        f"opens in {open_seconds:.2f} s",
        round(tile_count / read_seconds),
    )


def benchmark_features(directory, instance_count):
    """Time the reading of a new feature file, and return its bag."""
    path = directory / "bag.h5"
    with h5py.File(path, "w") as file:
        file["features"] = np.ones((instance_count, 1024), np.float32)
        file["coords"] = np.column_stack(np.divmod(np.arange(instance_count), 300)) * 256
    read_bag = partial(read_features, find_feature_cases([path], directory)[0].sources[0])

    def read_with_h5py():
        with h5py.File(path) as file:
            return file["features"][:], file["coords"][:]

    workload = f"read features: {instance_count:,} × 1,024"
    compare_with_peer(workload, instance_count, read_bag, "h5py, no validation", read_with_h5py)
    return read_bag()


def benchmark_qupath(directory, bag):
    tile_count = len(bag.coords)
    scores = np.random.default_rng(0).random((tile_count, 1), np.float32)
    ones = np.ones(1)
    evidence = Evidence(bag.coords, bag.source_index, bag.geometries, *[scores] * 4, ones, ones)
    case = ExportedCase(
        "a", ("tumor",), *[ones] * 4, ("positive",), False, evidence, results=None, sources=()
    )
    corner_offsets = 128 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]])

    def write_with_json():
        rings = (bag.coords[:, None] + corner_offsets).astype(int).tolist()
        tiles = [
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [ring]},
                "properties": {"objectType": "tile", "measurements": dict.fromkeys("abcd", score)},
            }
            for ring, score in zip(rings, scores[:, 0].tolist(), strict=True)
        ]
        collection = {"type": "FeatureCollection", "features": tiles}
        (directory / "b.geojson").write_text(json.dumps(collection))

    workload = f"QuPath export: {tile_count:,} tiles"
    write_with_heedmap = partial(write_qupath, case, directory)
    compare_with_peer(workload, tile_count, write_with_heedmap, "`json.dumps`", write_with_json)


def main():
    print_row(
        "workload", "tiles or rows/s", "peak MiB", "peer", "peer tiles or rows/s", "peer peak MiB"
    )
    print_row(*["---"] * 6)
    pyramid_shapes = [(16, 2)] if IS_TINY_RUN else [(16, 2), (256, 4), (16, 1), (64, 1)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for tiles_per_side, level_count in pyramid_shapes:
            benchmark_slide(directory, tiles_per_side, level_count)
        for tiles_per_side in [16] if IS_TINY_RUN else [16, 160]:
            benchmark_slide_format(directory, "OME-TIFF", write_ome_slide, tiles_per_side)
            benchmark_slide_format(directory, "DICOM", write_dicom_slide, tiles_per_side)
        for instance_count in [1000] if IS_TINY_RUN else [1000, 100_000]:
            benchmark_qupath(directory, benchmark_features(directory, instance_count))


if __name__ == "__main__":
    main()
