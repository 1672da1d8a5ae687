"""The loaders of OHIF (Cornerstone3D) and 3D Slicer (dcmqi, ITK) return the exported scores."""

import numpy as np
import pydicom
import pytest
import SimpleITK

from tests.exports.dicom_sources import create_frames, write_enhanced_dicom
from tests.exports.dicom_tools import (
    BACKGROUND_SCORE,
    PEAK_SCORE,
    export_impulse,
    list_validation_errors,
    load_with_cornerstone,
    load_with_dcmqi,
)
from tests.io.builders import (
    AXIAL,
    CORONAL,
    SAGITTAL,
    create_phantom,
    write_radiograph,
    write_series,
)

pytestmark = pytest.mark.slow

MAP_NAME = "Mass.map.dcm"
RESAMPLED_MAP_NAME = "Mass.map.resampled.dcm"
OBLIQUE = (0.866025, 0.5, 0, -0.469846, 0.813798, 0.34202)
TILTED = (1, 0, 0, 0, 0.9483237, -0.3173047)
UNEVEN_POSITIONS = [(-20, 5, height) for height in (0, 3, 6, 9, 16, 23)]
SERIES_OPTIONS = {
    "axial": {},
    "descending": {"positions": [(-20, 5, 40 - 3 * index) for index in range(6)]},
    "mirrored": {"orientation": (-1, 0, 0, 0, 1, 0)},
    "coronal": {"orientation": CORONAL},
    "sagittal": {"orientation": SAGITTAL},
    "oblique": {"orientation": OBLIQUE},
    "overlapping": {"SliceThickness": 8},
    "no thickness": {"SliceThickness": None},
    "tilted": {"orientation": TILTED, "positions": [(-20, 5, 4 * index) for index in range(6)]},
    "uneven": {"positions": UNEVEN_POSITIONS},
}


def compute_position(path, row, column):
    """Return a pixel's LPS position from the header of its file."""
    header = pydicom.dcmread(path, stop_before_pixels=True)
    column_step, row_step = np.reshape(header.ImageOrientationPatient, (2, 3))
    offset = row * header.PixelSpacing[0] * row_step + column * header.PixelSpacing[1] * column_step
    return np.array(header.ImagePositionPatient) + offset


def sort_along_normal(paths):
    orientation = pydicom.dcmread(paths[0]).ImageOrientationPatient
    normal = np.cross(orientation[:3], orientation[3:])
    return sorted(paths, key=lambda path: compute_position(path, 0, 0) @ normal)


def assert_impulse(actual, expected_position, tolerance_mm=0.01):
    assert (actual["minimum"], actual["maximum"]) == (BACKGROUND_SCORE, PEAK_SCORE)
    assert actual["position"] == pytest.approx(expected_position, abs=tolerance_mm)


def write_ct(directory, slice_count=6, **options):
    options = {"spacing": (0.8, 0.5, 3), "origin": (-20, 5, 30)} | options
    return write_series(
        directory, create_phantom(slice_count), FrameOfReferenceUID="1.2", **options
    )


@pytest.mark.parametrize("name", SERIES_OPTIONS)
def test_cornerstone_overlays_the_peak_on_its_source_pixel(name, tmp_path):
    paths = write_ct(tmp_path / "in", **SERIES_OPTIONS[name])
    files = export_impulse(tmp_path / "in", tmp_path, stored_voxel=(1, 7, 29))
    actual = load_with_cornerstone("map", [files[MAP_NAME], *paths], tmp_path)
    assert_impulse(actual, compute_position(sort_along_normal(paths)[1], 7, 29))


@pytest.mark.parametrize("name", SERIES_OPTIONS)
def test_dcmqi_locates_the_peak_in_patient_coordinates(name, tmp_path):
    paths = write_ct(tmp_path / "in", **SERIES_OPTIONS[name])
    files = export_impulse(tmp_path / "in", tmp_path, stored_voxel=(1, 7, 29))
    is_resampled = name in ("tilted", "uneven")
    assert (RESAMPLED_MAP_NAME in files) == is_resampled
    actual = load_with_dcmqi(files[RESAMPLED_MAP_NAME if is_resampled else MAP_NAME], tmp_path)
    expected = compute_position(sort_along_normal(paths)[1], 7, 29)
    assert_impulse(actual, expected, 0.75 if is_resampled else 0.01)
    assert list_validation_errors(*(files[name] for name in files if "Mass.map" in name)) == []


def test_viewers_load_the_map_of_one_slice(tmp_path):
    (path,) = write_ct(tmp_path / "in", slice_count=1)
    map_path = export_impulse(tmp_path / "in", tmp_path, stored_voxel=(0, 7, 29))[MAP_NAME]
    expected = compute_position(path, 7, 29)
    assert_impulse(load_with_dcmqi(map_path, tmp_path), expected)
    assert_impulse(load_with_cornerstone("map", [map_path, path], tmp_path), expected)


def test_dcmqi_locates_the_peak_among_slabs_at_two_angles(tmp_path):
    paths = write_ct(
        tmp_path / "in",
        positions=[(0, 0, height) for height in (0, 3, 6, 25, 28, 31)],
        get_slice_attributes=lambda index: {
            "ImageOrientationPatient": list(TILTED if index > 2 else AXIAL)
        },
    )
    files = export_impulse(tmp_path / "in", tmp_path, stored_voxel=(4, 7, 29))
    expected = compute_position(paths[4], 7, 29)
    assert_impulse(load_with_dcmqi(files[RESAMPLED_MAP_NAME], tmp_path), expected, 1)
    slab_map = files["Mass.map.2.dcm"]
    assert_impulse(load_with_cornerstone("map", [slab_map, *paths[3:]], tmp_path), expected)


@pytest.mark.parametrize(
    "heights_per_file", [[(15, 12, 9, 6, 3, 0)], [(9, 12, 15), (0, 3, 6)]], ids=["one file", "two"]
)
def test_viewers_load_the_map_of_enhanced_mr(heights_per_file, tmp_path):
    paths = [
        write_enhanced_dicom(tmp_path / f"in/{index}.dcm", heights)
        for index, heights in enumerate(heights_per_file)
    ]
    map_path = export_impulse(tmp_path / "in", tmp_path, stored_voxel=(1, 7, 29))[MAP_NAME]
    expected = (10 + 29 * 0.8, 20 + 7 * 0.5, 3)
    assert_impulse(load_with_dcmqi(map_path, tmp_path), expected)
    assert_impulse(load_with_cornerstone("map", [map_path, *paths], tmp_path), expected)
    assert list_validation_errors(map_path) == []


def test_viewers_locate_the_peak_in_a_real_tilted_and_uneven_ct(data_directory, tmp_path):
    paths = sort_along_normal(list((data_directory / "dicom-ct").iterdir()))
    files = export_impulse(data_directory / "dicom-ct", tmp_path, stored_voxel=(21, 200, 310))
    expected = compute_position(paths[21], 200, 310)
    assert_impulse(load_with_cornerstone("map", [files[MAP_NAME], *paths], tmp_path), expected)
    assert_impulse(load_with_dcmqi(files[RESAMPLED_MAP_NAME], tmp_path), expected, 1)
    names = (MAP_NAME, RESAMPLED_MAP_NAME, "Mass/0000.dcm")
    assert list_validation_errors(*(files[name] for name in names)) == []


@pytest.mark.parametrize("spacing_keyword", ["PixelSpacing", "ImagerPixelSpacing"])
def test_viewers_load_the_map_and_the_capture_of_a_radiograph(spacing_keyword, tmp_path):
    pixels = create_frames()[0, :, :32]
    path = write_radiograph(tmp_path / "in/a.dcm", pixels, **{spacing_keyword: [0.2, 0.3]})
    files = export_impulse(path, tmp_path, stored_voxel=(0, 7, 29))
    paths = [files[MAP_NAME], files["Mass/0000.dcm"]]
    score_map, capture = load_with_cornerstone("images", paths, tmp_path)
    assert (score_map["maximum"], score_map["pixel"]) == (PEAK_SCORE, [7, 29])
    assert (score_map["shape"], capture["shape"]) == ([32, 32, 1], [32, 32, 3])
    assert score_map["spacing"] == capture["spacing"] == [0.2, 0.3]
    image = SimpleITK.ReadImage(files[MAP_NAME])
    assert (image[29, 7, 0], image[0, 0, 0]) == (PEAK_SCORE, BACKGROUND_SCORE)
    assert image.GetSpacing()[:2] == (0.3, 0.2)
