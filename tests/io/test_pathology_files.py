"""Slides, features and tables in the layouts that pathology tools write."""

import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile

import heedmap
from heedmap.data.specs import Preprocessing
from heedmap.io.discovery import find_cases
from heedmap.io.readers.features.instances import read_features
from heedmap.io.scans import open_scan
from tests.io.builders import open_single_scan, stack_frames, write_image

CHANNEL_LAYOUTS = {
    "interleaved": (lambda image: image, {"photometric": "rgb"}, "YXS"),
    "planar": (
        lambda image: np.moveaxis(image, 2, 0),
        {"photometric": "rgb", "planarconfig": "separate"},
        "SYX",
    ),
    "channels": (lambda image: np.moveaxis(image, 2, 0), {"photometric": "minisblack"}, "CYX"),
}


def create_tissue_image():
    image = np.full((1100, 1400, 3), 242, np.uint8)
    texture = np.random.default_rng(0).integers(-25, 25, (56, 112, 1)).repeat(8, 0).repeat(8, 1)
    image[448:896, 224:1120] = np.array([190, 120, 180]) + texture
    return image


@pytest.mark.parametrize("layout", CHANNEL_LAYOUTS)
@pytest.mark.parametrize("rows_per_strip", [1, 48, 10_000])
def test_ome_level_in_strips_equals_level_in_tiles(tmp_path, layout, rows_per_strip):
    to_layout, options, axes = CHANNEL_LAYOUTS[layout]
    metadata = {"axes": axes, "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}
    reduced_image = create_tissue_image()[:896]
    tiles = {"tile": (256, 256)}
    scans = []
    for name, storage in {"tiles": tiles, "strips": {"rowsperstrip": rows_per_strip}}.items():
        (tmp_path / name).mkdir()
        with tifffile.TiffWriter(tmp_path / name / "a.ome.tif", ome=True) as tiff:
            base_image = to_layout(reduced_image.repeat(2, 0).repeat(2, 1))
            tiff.write(base_image, subifds=1, metadata=metadata, **tiles, **options)
            reduced_options = {"subfiletype": 1, "compression": "zlib", **storage, **options}
            tiff.write(to_layout(reduced_image), **reduced_options)
        scans.append(open_single_scan(tmp_path / name))
    expected, actual = scans
    assert len(actual.coords) == 8 and actual.geometry == expected.geometry
    np.testing.assert_array_equal(stack_frames(actual), stack_frames(expected))


@pytest.mark.parametrize("layout", CHANNEL_LAYOUTS)
def test_ome_slide_tiles_match_the_source_image(tmp_path, layout):
    to_layout, options, axes = CHANNEL_LAYOUTS[layout]
    options = options | {"tile": (256, 256), "compression": "zlib"}
    pixel_size = {
        "PhysicalSizeX": 500,
        "PhysicalSizeXUnit": "nm",
        "PhysicalSizeY": 500,
        "PhysicalSizeYUnit": "nm",
    }
    with tifffile.TiffWriter(tmp_path / "a.ome.tif", ome=True) as tiff:
        tiff.write(
            to_layout(create_tissue_image()),
            subifds=1,
            metadata={"axes": axes, **pixel_size},
            **options,
        )
        tiff.write(to_layout(create_tissue_image()[::4, ::4]), subfiletype=1, **options)
    assert find_cases([tmp_path])[0][0].id == "a"
    scan = open_single_scan(tmp_path)
    assert scan.geometry.mpp == 0.5 and len(scan.coords) == 8
    for (x, y), tile in zip(scan.coords.astype(int), stack_frames(scan), strict=True):
        assert (tile == create_tissue_image()[y - 112 : y + 112, x - 112 : x + 112]).all()


def test_slide_reader_suggests_a_remedy_for_fluorescence_and_unsupported_formats(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif", ome=True) as tiff:
        tiff.write(
            np.ones((5, 512, 512), np.uint16), subifds=1, tile=(256, 256), metadata={"axes": "CYX"}
        )
        tiff.write(np.ones((5, 256, 256), np.uint16), subfiletype=1, tile=(256, 256))
    with pytest.raises(heedmap.HeedmapError, match="Fluorescence"):
        open_single_scan(tmp_path)
    (tmp_path / "b.qptiff").write_bytes(b"II*")
    assert "OME-TIFF" in find_cases([tmp_path])[1][0].reason


def test_find_cases_detects_dicom_slides(data_directory, tmp_path):
    for name in ("slide-small", "slide-jpeg"):
        shutil.copy(data_directory / "formats" / f"{name}.dcm", tmp_path)
    cases, failures = find_cases([tmp_path], mpp=2)
    assert not failures and [(case.id, case.kind) for case in cases] == [
        ("slide-jpeg", "slide"),
        ("slide-small", "slide"),
    ]
    scan = open_scan(cases[0].sources[0], Preprocessing())
    assert len(scan.coords) > 10 and stack_frames(scan).std() > 10


def write_h5(path, coords, attributes=(), *, has_features=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["coords"] = coords
        file["coords"].attrs.update(attributes)
        if has_features:
            file["features"] = np.random.default_rng(0).random((len(coords), 4))


@pytest.mark.parametrize("patch_prefix", ["", "patching/"])
def test_clam_output_directory_yields_bags_with_overlapping_tile_centers(tmp_path, patch_prefix):
    corners = 256 * np.indices((3, 3)).reshape(2, -1).T
    for name in ("1", "2", "3", "failed"):
        tiling_attributes = {"patch_size": 256, "patch_level": 1, "downsample": [4.0, 4.0]}
        write_h5(
            tmp_path / f"{patch_prefix}patches/{name}.h5",
            corners,
            tiling_attributes,
            has_features=False,
        )
        for directory in ("masks", "stitches"):
            write_image(tmp_path / f"{patch_prefix}{directory}/{name}.jpg")
    for name in "123":
        write_h5(tmp_path / f"h5_files/{name}.h5", corners)
    cases, failures = find_cases([tmp_path])
    assert not failures and [case.id for case in cases] == [f"h5_files/{name}" for name in "123"]
    bag = read_features(cases[0].sources[0])
    assert (bag.coords == corners + 512).all() and bag.geometries[0].step == [256, 256]


def test_trident_output_directory_yields_only_feature_cases(tmp_path):
    for name in "ab":
        write_h5(tmp_path / f"20x_256px_0px_overlap/features_uni_v2/{name}.h5", [[0, 0]])
        write_h5(
            tmp_path / f"20x_256px_0px_overlap/patches/{name}_patches.h5",
            [[0, 0]],
            has_features=False,
        )
        for directory in ("thumbnails", "contours", "20x_256px_0px_overlap/visualization"):
            write_image(tmp_path / directory / f"{name}.jpg")
    assert [case.kind for case in find_cases([tmp_path])[0]] == ["features"] * 2


@pytest.mark.parametrize(("barcode_length", "expected_case_count"), [(12, 3), (15, 3), (23, 4)])
def test_inspect_matches_tcga_barcode_prefixes_to_slides(
    tmp_path, barcode_length, expected_case_count
):
    barcodes = [
        f"TCGA-AB-000{patient}-01Z-00-DX{section}"
        for patient, section in ((1, 1), (1, 2), (2, 1), (3, 1))
    ]
    for index, barcode in enumerate(barcodes):
        write_h5(tmp_path / "bags" / f"{barcode}.0f6{index}-4ca.h5", [[0, 0]])
    table = pd.DataFrame(
        {"id": [barcode[:barcode_length] for barcode in barcodes], "x": [1, 1, 0, 1]}
    )
    manifest = heedmap.inspect(tmp_path / "bags", labels=table.drop_duplicates()).manifest
    assert manifest["case"].nunique() == expected_case_count and manifest["patient"].nunique() == 3
    assert manifest["x"].tolist() == ["1", "1", "0", "1"]


@pytest.mark.parametrize("csv_options", [{}, {"sep": ";", "decimal": ",", "encoding": "utf-8-sig"}])
def test_inspect_derives_case_labels_from_box_rows(tmp_path, csv_options):
    rows = [("a", "No finding", 14, "R1", *[None] * 4), ("a", "No finding", 14, "R2", *[None] * 4)]
    rows += [
        ("b", "Nodule/Mass", 8, "R1", 1.5, 1, 5, 5),
        ("b", "No finding", 14, "R2", *[None] * 4),
    ]
    rows += [("c", "Nodule/Mass", 8, "R1", 1, 1, 5, 5), ("c", "ILD", 5, "R1", 2, 2, 6, 6)]
    columns = ["image_id", "class_name", "class_id", "rad_id", "x_min", "y_min", "x_max", "y_max"]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "train.csv", index=False, **csv_options)
    for name in "abc":
        write_image(tmp_path / "train" / f"{name}.png")
    manifest = heedmap.inspect(tmp_path / "train", labels=tmp_path / "train.csv").manifest
    assert manifest.iloc[:, 6:].to_dict("list") == {"ILD": [*"001"], "Nodule/Mass": [*"011"]}
