from dataclasses import replace

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK

from heedmap.data.prediction import Evidence, TopInstance
from heedmap.exports.case import ExportedCase
from heedmap.exports.nifti_maps import write_nifti
from heedmap.results.evidence import read_evidence, write_evidence
from heedmap.utils.errors import CaseError
from tests.io.builders import (
    AXIAL,
    SAGITTAL,
    create_phantom,
    open_single_scan,
    stack_frames,
    write_image,
    write_nifti_scan,
    write_series,
)

WIDE_WINDOWS = ((0, 6000),)
TILTED = (1, 0, 0, 0, 0.9483237, -0.3173047)


def create_exported_case(geometries, scores, top_instances=(), findings=("bleed",), case_id="p/1"):
    slice_counts = [len(geometry.slice_names) for geometry in geometries]
    coords = np.concatenate([np.arange(count, dtype=float) for count in slice_counts])[:, None]
    source_indices = np.repeat(np.arange(len(slice_counts), dtype=np.int32), slice_counts)
    zeros = np.zeros(len(findings))
    evidence = Evidence(
        coords, source_indices, tuple(geometries), *[scores] * 4, zeros, zeros, top_instances
    )
    calls = ("positive",) * len(findings)
    return ExportedCase(
        case_id, findings, *[zeros] * 4, calls, False, evidence, results=None, sources=()
    )


def export_impulse(scan, voxel, output_directory):
    """Export a heatmap that is 1 at `voxel`, a (slice, row, column) in display orientation."""
    heatmaps = np.zeros((len(scan.coords), *scan.geometry.size[::-1], 1), np.float32)
    heatmaps[voxel] = 1
    case = create_exported_case([scan.geometry], heatmaps.max((1, 2)))
    evidence_path = output_directory / "stored.h5"
    write_evidence(evidence_path, replace(case.where, map=heatmaps), case.findings)
    (path,) = write_nifti(replace(case, where=read_evidence(evidence_path)), output_directory)
    return path


def find_brightest_voxel(scan):
    frames = stack_frames(scan)
    return tuple(map(int, np.unravel_index(frames.argmax(), frames.shape)))


def compute_patient_position(dicom_path, row, column):
    header = pydicom.dcmread(dicom_path)
    row_direction, column_direction = np.reshape(header.ImageOrientationPatient, (2, 3))
    row_spacing, column_spacing = map(float, header.PixelSpacing)
    origin = np.array(header.ImagePositionPatient, float)
    return origin + row_direction * column * column_spacing + column_direction * row * row_spacing


def assert_impulse_position(path, expected_position, tolerance_mm):
    image = SimpleITK.ReadImage(path)
    nonzero_indices = np.argwhere(SimpleITK.GetArrayViewFromImage(image))[:, ::-1].tolist()
    actual_positions = np.array(
        [image.TransformIndexToPhysicalPoint(index) for index in nonzero_indices]
    )
    assert image[image.TransformPhysicalPointToIndex(expected_position.tolist())] > 0
    assert np.linalg.norm(actual_positions - expected_position, axis=1).max() < tolerance_mm


@pytest.mark.parametrize(
    ("orientation", "z_positions", "thickness", "tolerance_mm"),
    [
        (AXIAL, None, 5, 1e-3),
        ((-1, 0, 0, 0, 1, 0), None, 5, 1e-3),
        (SAGITTAL, None, 5, 1e-3),
        (SAGITTAL, None, 1, 1e-3),
        (TILTED, None, 5, 1e-3),
        (TILTED, [0, 5, 10, 15, 20, 25], 5, 0.5),
        (TILTED, [0, 4, 8, 9, 16, 23], 5, 3.6),
        (AXIAL, [23, 16, 9, 8, 4, 0], 5, 2.1),
    ],
)
def test_write_nifti_preserves_patient_positions_of_a_dicom_series(
    tmp_path, orientation, z_positions, thickness, tolerance_mm
):
    volume = create_phantom()
    volume[4, 9, 27] = 2500
    files = write_series(
        tmp_path / "scan",
        volume,
        orientation=orientation,
        spacing=(0.7, 0.9, thickness),
        origin=(-11, 23, 7),
        positions=z_positions and [(-11, 23, z) for z in z_positions],
    )
    scan = open_single_scan(tmp_path / "scan", WIDE_WINDOWS)
    path = export_impulse(scan, find_brightest_voxel(scan), tmp_path)
    assert_impulse_position(path, compute_patient_position(files[4], 9, 27), tolerance_mm)
    assert z_positions or nib.load(path).shape == (40, 32, 6)


@pytest.mark.parametrize("slice_index", [13, 27])
def test_write_nifti_preserves_patient_positions_of_a_real_tilted_ct(
    data_directory, tmp_path, slice_index
):
    series_directory = data_directory / "dicom-ct"
    path = export_impulse(open_single_scan(series_directory), (slice_index, 150, 330), tmp_path)
    expected = compute_patient_position(series_directory / f"{slice_index + 1}.dcm", 150, 330)
    assert_impulse_position(path, expected, 3.6)


@pytest.mark.parametrize("axes", ["LPS", "RAS", "IAL", "PIR"])
def test_write_nifti_preserves_the_grid_of_a_nifti_source(tmp_path, axes):
    volume = create_phantom()
    volume[4, 9, 27] = 2500
    source_path = write_nifti_scan(tmp_path / "a.nii", volume, axes=axes, origin=(-11, 23, 7))
    scan = open_single_scan(source_path, WIDE_WINDOWS)
    path = export_impulse(scan, find_brightest_voxel(scan), tmp_path)
    actual, expected = nib.load(path), nib.load(source_path)
    assert np.array_equal(actual.affine, expected.affine)
    assert np.array_equal(actual.get_fdata() > 0, expected.get_fdata() == 2500)
    assert_impulse_position(path, np.array([-11 + 27.0, 23 + 9, 7 + 20]), 1e-3)


def test_write_nifti_exports_slice_scores_for_every_finding_and_source(tmp_path):
    for index in range(3):
        write_image(tmp_path / "scans" / "p" / f"{index}.png", np.zeros((8, 12), np.uint8))
    geometry = open_single_scan(tmp_path / "scans").geometry
    scores = np.arange(12.0).reshape(6, 2) - 4
    top_instances = (
        TopInstance(1, 4, np.array([[0, 1.0], [0, 0]])),
        TopInstance(0, 0, np.eye(2)),
        TopInstance(0, 5),
    )
    case = create_exported_case([geometry] * 2, scores, top_instances, ("a", "../b"), "../p")
    paths = write_nifti(case, tmp_path / "out")
    assert len(set(paths)) == 4
    assert all(path.resolve().is_relative_to(tmp_path / "out") for path in paths)
    actual = np.array([SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)) for path in paths])
    assert np.allclose(actual.max((2, 3)).reshape(2, 6).T, scores)
    assert (actual[3, 1, 0, -1], actual[3, 1, -1, 0]) == (5, -3)
    assert np.ptp(actual[0, 0]) == 0


def test_write_nifti_rejects_a_2d_image(tmp_path):
    geometry = open_single_scan(write_image(tmp_path / "a.png")).geometry
    case = create_exported_case([geometry], np.zeros((0, 1)))
    with pytest.raises(CaseError, match=r'expected a volume .* of kind "image"'):
        write_nifti(case, tmp_path)


def test_write_nifti_keeps_the_source_index_after_a_source_without_a_grid(tmp_path):
    image = open_single_scan(write_image(tmp_path / "a.png")).geometry
    volume = open_single_scan(write_nifti_scan(tmp_path / "b.nii", create_phantom(3))).geometry
    case = create_exported_case([image, volume], np.float32([[1], [2], [3]]))
    (path,) = write_nifti(case, tmp_path / "out")
    assert path.name == "bleed.2.nii.gz"
    assert sorted(nib.load(path).get_fdata().max((0, 1))) == [1, 2, 3]
