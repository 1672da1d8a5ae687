from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
import SimpleITK

from heedmap.io.discovery import find_cases
from heedmap.io.scans import get_modality
from heedmap.utils import limits
from heedmap.utils.errors import CaseError
from tests.io.builders import (
    CORONAL,
    SAGITTAL,
    create_phantom,
    open_single_scan,
    read_frames,
    write_nifti_scan,
    write_series,
)

PHANTOM = create_phantom()
ORIENTATIONS = [
    "".join(codes) for axes in permutations(("LR", "AP", "SI")) for codes in product(*axes)
]


@pytest.mark.parametrize(("modality", "volume"), [("CT", PHANTOM), ("MR", PHANTOM + 1000)])
def test_nifti_reader_matches_dicom_for_every_storage_orientation(tmp_path, modality, volume):
    write_series(tmp_path / "dicom", volume, Modality=modality)
    expected = read_frames(tmp_path / "dicom")
    assert expected.shape == PHANTOM.shape and expected.std() > 20
    for axes in ORIENTATIONS:
        path = write_nifti_scan(tmp_path / f"{axes}.nii.gz", volume, axes=axes)
        assert np.array_equal(read_frames(path), expected), axes


@pytest.mark.parametrize("thickness", [1, 5])
@pytest.mark.parametrize(
    "orientation", [CORONAL, SAGITTAL, (-1, 0, 0, 0, 1, 0), (0, 0.8, 0.6, 1, 0, 0)]
)
def test_dicom_reader_matches_itk_conversion_in_any_plane(tmp_path, orientation, thickness):
    options = {"orientation": orientation, "spacing": (1, 1, thickness), "Modality": "MR"}
    paths = write_series(tmp_path / "dicom", PHANTOM + 1000, **options)
    SimpleITK.WriteImage(SimpleITK.ReadImage(list(map(str, paths))), tmp_path / "converted.nii")
    actual = read_frames(tmp_path / "dicom")
    assert np.array_equal(actual, read_frames(tmp_path / "converted.nii"))
    is_resliced = thickness == 1 and orientation in (CORONAL, SAGITTAL)
    assert len(actual) == (32 if is_resliced else 6)


@pytest.mark.parametrize("orientation", [CORONAL, SAGITTAL])
def test_thick_slices_are_displayed_in_radiological_convention(tmp_path, orientation):
    write_series(tmp_path, PHANTOM[:1].repeat(3, 0), orientation=orientation)
    assert np.array_equal(read_frames(tmp_path, ((127.5, 255),))[0], PHANTOM[0].clip(0, 255))


def test_real_ct_with_gantry_tilt_matches_itk_conversion(data_directory, tmp_path):
    image = SimpleITK.ReadImage(sorted(map(str, (data_directory / "dicom-ct").iterdir())))
    SimpleITK.WriteImage(SimpleITK.DICOMOrient(image, "SAR"), tmp_path / "converted.nii")
    assert np.array_equal(read_frames(tmp_path), read_frames(data_directory / "dicom-ct"))


def test_nifti_reader_handles_scaling_big_endian_and_a_singleton_axis(tmp_path):
    reference_path = write_nifti_scan(tmp_path / "reference.nii", PHANTOM)
    raw_values = ((PHANTOM.T[..., None] + 1024) * 2).astype(">u2")
    image = nib.Nifti2Image(
        raw_values, nib.load(reference_path).affine, nib.Nifti2Header(endianness=">")
    )
    image.set_data_dtype(raw_values.dtype)
    image.header.set_slope_inter(0.5, -1024)
    nib.save(image, tmp_path / "SCALED.NII.GZ")
    assert np.array_equal(read_frames(tmp_path / "SCALED.NII.GZ"), read_frames(reference_path))


def test_nifti_reader_replaces_nan_with_air_in_ct(tmp_path):
    volume = PHANTOM.astype(np.float32)
    volume[:, 0] = np.nan
    actual = read_frames(write_nifti_scan(tmp_path / "a.nii", volume))
    expected = read_frames(write_nifti_scan(tmp_path / "b.nii", PHANTOM))
    assert np.array_equal(actual, expected)


def test_get_modality_infers_from_voxels_unless_specified(tmp_path):
    mr_with_undershoot = PHANTOM + 1000
    mr_with_undershoot[0, 0, 0] = -2000
    write_nifti_scan(tmp_path / "ct.nii", PHANTOM)
    write_nifti_scan(tmp_path / "mr.nii", mr_with_undershoot)

    def get_modalities(**options):
        return [get_modality(case.sources[0]) for case in find_cases([tmp_path], **options)[0]]

    assert get_modalities() == ["CT", "MR"]
    assert get_modalities(modality="mr") == ["MR", "MR"]
    ct_frames = read_frames(tmp_path / "ct.nii", modality="CT")
    mr_frames = read_frames(tmp_path / "ct.nii", modality="MR")
    assert not np.array_equal(ct_frames, mr_frames)
    with pytest.raises(CaseError, match="--modality CT"):
        open_single_scan(tmp_path / "mr.nii", ((40, 80),))


@pytest.mark.parametrize(
    ("voxels", "expected_message"),
    [
        (np.ones((4, 4, 4, 3), np.int16), "4-D file of 3 volumes"),
        (np.ones((4, 4, 4), np.complex64), "complex"),
        (np.ones((1, 1, 0), np.int16), "no pixels"),
        (np.ones((2, 2, limits.MAX_SLICES + 1), np.uint8), "at most 5,000 slices, got 5,001"),
    ],
)
def test_nifti_reader_rejects_an_invalid_volume(tmp_path, voxels, expected_message):
    nib.save(nib.Nifti1Image(voxels, np.eye(4)), tmp_path / "a.nii")
    with pytest.raises(CaseError, match=expected_message):
        open_single_scan(tmp_path)


def test_nifti_reader_notes_a_missing_orientation(tmp_path):
    nib.save(nib.Nifti1Image(PHANTOM.T, None), tmp_path / "a.nii")
    assert "no orientation" in open_single_scan(tmp_path).geometry.notes[0]


@pytest.mark.parametrize("slice_count", [5, 7])
def test_nifti_reader_rejects_a_wrong_slice_count(tmp_path, slice_count):
    content = bytearray(write_nifti_scan(tmp_path / "a.nii", PHANTOM).read_bytes())
    content[46] = slice_count
    (tmp_path / "a.nii").write_bytes(content)
    with pytest.raises(CaseError, match="voxels from the header, got 7,680"):
        open_single_scan(tmp_path)


def test_nifti_reader_rejects_a_wrong_gzip_checksum(tmp_path):
    path = write_nifti_scan(tmp_path / "a.nii.gz", create_phantom(40))
    content = path.read_bytes()
    path.write_bytes(content[:-8] + bytes(4) + content[-4:])
    with pytest.raises(CaseError, match="corrupt"):
        open_single_scan(path)
