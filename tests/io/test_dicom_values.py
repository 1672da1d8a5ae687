"""Decoding and transformation of DICOM pixel values."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydicom
import pytest
from pydicom import uid

from heedmap.io.hounsfield import WINDOW_PRESETS
from heedmap.utils.errors import CaseError
from tests.io.builders import (
    AXIAL,
    create_phantom,
    create_sequence,
    find_sample_dicom,
    open_single_scan,
    read_frames,
    stack_frames,
    write_dicom,
    write_radiograph,
    write_series,
)

# One gray level per Hounsfield unit, from 0 to 255.
UNIT_WINDOW = ((127.5, 255),)
PHANTOM = create_phantom()
EXPECTED_FRAMES = PHANTOM.clip(0, 255)
RADIOGRAPH = np.arange(4096, dtype=np.uint16).reshape(32, 128)


def test_rescale_is_applied_per_slice(tmp_path):
    slopes = np.array([1, 0.5, 0.25] * 2)
    intercepts = np.arange(6) * -100 - 1024
    pixels = ((PHANTOM - intercepts[:, None, None]) / slopes[:, None, None]).astype(np.uint16)
    slice_attributes = [
        {"RescaleSlope": slope, "RescaleIntercept": float(intercept)}
        for slope, intercept in zip(slopes, intercepts, strict=True)
    ]
    write_series(tmp_path, pixels, get_slice_attributes=slice_attributes.__getitem__)
    assert np.array_equal(read_frames(tmp_path, UNIT_WINDOW), EXPECTED_FRAMES)


def test_decode_frames_sign_extends_12_bit_pixels(tmp_path):
    write_series(tmp_path, PHANTOM & 0x0FFF, BitsStored=12, HighBit=11)
    assert np.array_equal(read_frames(tmp_path, UNIT_WINDOW), EXPECTED_FRAMES)


@pytest.mark.parametrize("range_limit", [None, 4000])
def test_pixel_padding_is_converted_to_air(tmp_path, range_limit):
    pixels = (PHANTOM + 1024).astype(np.uint16)
    pixels[:, :2] = 4050 if range_limit else 4095
    padding = {"PixelPaddingValue": 4095, "PixelPaddingRangeLimit": range_limit}
    write_series(tmp_path, pixels, RescaleIntercept=-1024, **padding)
    assert np.array_equal(read_frames(tmp_path, UNIT_WINDOW), EXPECTED_FRAMES)


def test_apply_windows_maps_fixed_ranges_to_channels(tmp_path):
    volume = PHANTOM.copy()
    volume[0] = np.minimum(volume[0], 40)
    volume[:, 16, 20] = 20
    write_series(tmp_path, volume)
    windows = tuple(WINDOW_PRESETS[name] for name in ("brain", "subdural", "bone"))
    assert read_frames(tmp_path, windows)[:, 16, 20].tolist() == [[64, 51, 75]] * 6
    assert read_frames(tmp_path, windows[:2])[0, 16, 20].tolist() == [64, 51, 51]


@pytest.mark.parametrize(
    "pixels",
    [PHANTOM + 1024, PHANTOM - 1024, PHANTOM + 400, (PHANTOM & 0x0FFF).astype(np.uint16)],
    ids=["intercept omitted", "intercept applied twice", "wrong intercept", "unsigned overflow"],
)
def test_air_calibration_rejects_a_wrong_intercept(tmp_path, pixels):
    write_series(tmp_path, pixels)
    with pytest.raises(CaseError, match=r"air .* intercept"):
        open_single_scan(tmp_path)


@pytest.mark.parametrize("filename", ["CT_small.dcm", "bad_sequence.dcm", "693_UNCR.dcm"])
def test_air_calibration_accepts_a_small_field_of_view_and_padding(filename):
    assert read_frames(find_sample_dicom(filename)).std() > 20


def test_air_calibration_notes_a_ct_without_air(tmp_path):
    write_series(tmp_path, np.maximum(PHANTOM, -80))
    assert "No air" in open_single_scan(tmp_path).geometry.notes[-1]


def test_mr_scaling_is_per_volume_and_invariant_to_outliers_and_gain(tmp_path):
    volume = (np.maximum(PHANTOM, 0) % 500 * np.arange(1, 7)[:, None, None]).astype(np.uint16)
    write_series(tmp_path / "a", volume, Modality="MR")
    volume_with_outlier = volume * 4
    volume_with_outlier.flat[volume.argmax()] = 60_000
    write_series(tmp_path / "b", volume_with_outlier, Modality="MR")
    expected = read_frames(tmp_path / "a")
    assert np.array_equal(read_frames(tmp_path / "b"), expected)
    assert expected[0].max() < 50 and expected[5].max() == 255
    with pytest.raises(CaseError, match="not a CT"):
        open_single_scan(tmp_path / "a", UNIT_WINDOW)


def test_open_dicom_sorts_slices_along_the_normal(tmp_path):
    order = [3, 0, 5, 1, 4, 2]
    positions = [(0, 0, [0, 4, 8, 9, 16, 23][index]) for index in order]
    orientation = (1, 0, 0, 0, 0.96, -0.28)
    write_series(tmp_path, PHANTOM[order], positions=positions, orientation=orientation)
    scan = open_single_scan(tmp_path, UNIT_WINDOW)
    assert np.array_equal(stack_frames(scan), EXPECTED_FRAMES)
    assert scan.geometry.slice_names == list("246153") and len(scan.geometry.notes) == 1


def test_open_dicom_sorts_by_instance_number_without_positions(tmp_path):
    def get_slice_attributes(index):
        return {"InstanceNumber": 6 - index, "ImagePositionPatient": None}

    write_series(tmp_path, PHANTOM[::-1], get_slice_attributes=get_slice_attributes)
    scan = open_single_scan(tmp_path, UNIT_WINDOW)
    assert np.array_equal(stack_frames(scan), EXPECTED_FRAMES)
    assert "no positions" in scan.geometry.notes[1]


@pytest.mark.parametrize("phase_count", [1, 2])
def test_enhanced_ct_uses_rescale_and_position_from_functional_groups(tmp_path, phase_count):
    order = [2, 0, 1, 5, 4, 3] * phase_count
    frames = [
        PHANTOM[slice_index] + 1024 + 7 * slice_index + frame_index // 6
        for frame_index, slice_index in enumerate(order)
    ]
    per_frame_groups = [
        create_sequence(
            PlanePositionSequence=create_sequence(ImagePositionPatient=[0, 0, 5 * slice_index]),
            PixelValueTransformationSequence=create_sequence(
                RescaleSlope=1, RescaleIntercept=-1024 - 7 * slice_index
            ),
        )[0]
        for slice_index in order
    ]
    orientation = create_sequence(ImageOrientationPatient=list(AXIAL))
    path = write_dicom(
        tmp_path / "scan.dcm",
        np.array(frames, np.uint16),
        Modality="CT",
        SOPClassUID=uid.EnhancedCTImageStorage,
        SharedFunctionalGroupsSequence=create_sequence(PlaneOrientationSequence=orientation),
        PerFrameFunctionalGroupsSequence=per_frame_groups,
    )
    scan = open_single_scan(path, UNIT_WINDOW)
    assert np.array_equal(stack_frames(scan), EXPECTED_FRAMES)
    assert ("2 phases" in scan.geometry.notes[-1]) == (phase_count == 2)


def test_enhanced_ct_sample_matches_pydicom():
    path = find_sample_dicom("eCT_Supplemental.dcm")
    dataset = pydicom.dcmread(path)
    groups = dataset.PerFrameFunctionalGroupsSequence
    order = np.argsort([group.PlanePositionSequence[0].ImagePositionPatient[2] for group in groups])
    expected = (dataset.pixel_array[order].astype(int) - 1024).clip(0, 255)
    actual = read_frames(path, UNIT_WINDOW)
    # The file's row direction points to the patient's right, so it is flipped for display.
    assert np.array_equal(actual, expected[..., ::-1])


@pytest.mark.parametrize(
    ("filename", "expected_count"), [("emri_small.dcm", 10), ("examples_ybr_color.dcm", 30)]
)
def test_open_dicom_reads_every_frame_of_a_multi_frame_file(filename, expected_count):
    assert len(read_frames(find_sample_dicom(filename))) == expected_count


@pytest.mark.parametrize(
    ("filename", "reference_filename"),
    [
        ("MR_small_jpeg_ls_lossless.dcm", "MR_small.dcm"),
        ("MR_small_bigendian.dcm", "MR_small.dcm"),
        ("MR_small_RLE.dcm", "MR_small.dcm"),
        ("emri_small_jpeg_ls_lossless.dcm", "emri_small.dcm"),
        ("emri_small_jpeg_2k_lossless.dcm", "emri_small.dcm"),
        ("693_J2KR.dcm", "693_UNCR.dcm"),
        ("SC_rgb_jpeg_gdcm.dcm", "SC_rgb.dcm"),
        ("SC_rgb_16bit.dcm", "SC_rgb.dcm"),
        ("OBXXXX1A_rle.dcm", "OBXXXX1A.dcm"),
    ],
)
def test_lossless_transfer_syntax_matches_the_uncompressed_file(filename, reference_filename):
    actual = read_frames(find_sample_dicom(filename))
    expected = read_frames(find_sample_dicom(reference_filename))
    assert np.array_equal(actual, expected)


def test_jpeg_lossless_decoding_is_thread_safe():
    path = find_sample_dicom("JPGLosslessP14SV1_1s_1f_8b.dcm")
    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(read_frames, [path] * 4))
    assert np.abs(np.array(actual, int) - pydicom.dcmread(path).pixel_array).max() <= 2


def test_decoder_crash_fails_only_one_case(tmp_path):
    valid_path = find_sample_dicom("MR_small_jpeg_ls_lossless.dcm")
    dataset = pydicom.dcmread(valid_path)
    dataset.Rows = 80
    dataset.save_as(tmp_path / "a.dcm")
    with pytest.raises(CaseError, match="JPEG-LS"):
        read_frames(tmp_path)
    assert read_frames(valid_path).shape == (1, 64, 64)


@pytest.mark.filterwarnings("ignore:2 frames")
@pytest.mark.parametrize("syntax", [None, uid.RLELossless])
@pytest.mark.parametrize("overrides", [{"NumberOfFrames": 1}, {"NumberOfFrames": 3}])
def test_decode_frames_rejects_a_wrong_number_of_frames(tmp_path, syntax, overrides):
    dataset = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", PHANTOM[:2], syntax=syntax))
    dataset.update(overrides)
    dataset.save_as(tmp_path / "a.dcm")
    with pytest.raises(CaseError, match="corrupt"):
        read_frames(tmp_path)


def test_decode_frames_rejects_a_truncated_jpeg_stream(tmp_path):
    dataset = pydicom.dcmread(find_sample_dicom("JPEG-LL.dcm"))
    stream = next(pydicom.encaps.generate_frames(dataset.PixelData, number_of_frames=1))
    dataset.PixelData = pydicom.encaps.encapsulate([stream[:50_000] + b"\xff\xd9"])
    dataset.save_as(tmp_path / "a.dcm")
    with pytest.raises(CaseError, match="corrupt"):
        read_frames(tmp_path)


@pytest.mark.parametrize("lut_shape", [None, "INVERSE"])
@pytest.mark.parametrize("window", [{}, {"WindowCenter": 2048, "WindowWidth": 4096}])
def test_monochrome1_is_inverted_exactly_once(tmp_path, lut_shape, window):
    polarity = {"PhotometricInterpretation": "MONOCHROME1", "PresentationLUTShape": lut_shape}
    path = write_radiograph(tmp_path / "a.dcm", 4095 - RADIOGRAPH, **polarity | window)
    assert np.abs(read_frames(path)[0] - RADIOGRAPH / 4095 * 255).max() <= 1


def test_monochrome1_sample_is_inverted():
    path = find_sample_dicom("RG3_UNCR.dcm")
    actual = read_frames(path)[0]
    stored_values = pydicom.dcmread(path).pixel_array
    assert np.corrcoef(actual[::9].ravel(), stored_values[::9].ravel())[0, 1] < -0.99


@pytest.mark.parametrize("voi_function", [None, "LINEAR_EXACT", "SIGMOID"])
def test_window_is_applied_after_the_rescale(tmp_path, voi_function):
    window = {"WindowCenter": [3000, 9], "WindowWidth": [2000, 9], "VOILUTFunction": voi_function}
    path = write_radiograph(
        tmp_path / "a.dcm", RADIOGRAPH, RescaleSlope=2, RescaleIntercept=-500, **window
    )
    offset = (RADIOGRAPH * 2.0 - 500 - 3000) / 2000
    is_sigmoid = voi_function == "SIGMOID"
    expected = 1 / (1 + np.exp(-4 * offset)) if is_sigmoid else (offset + 0.5).clip(0, 1)
    assert np.abs(read_frames(path)[0] - 255 * expected).max() < 0.7


@pytest.mark.parametrize(("declared_bits", "used_bits"), [(8, 8), (12, 12), (16, 12), (16, 16)])
def test_voi_lut_is_applied_after_the_rescale_and_overrides_the_window(
    tmp_path, declared_bits, used_bits
):
    lut = np.rint(np.linspace(0, 1, 2000) ** 2 * (2**used_bits - 1)).astype("<u2")
    sequence = create_sequence(LUTDescriptor=[2000, 1000, declared_bits], LUTData=lut.tobytes())
    attributes = {"RescaleSlope": 1, "RescaleIntercept": 500, "WindowCenter": 9, "WindowWidth": 9}
    path = write_radiograph(tmp_path / "a.dcm", RADIOGRAPH, VOILUTSequence=sequence, **attributes)
    expected = 255 * ((RADIOGRAPH + 500.0 - 1000) / 1999).clip(0, 1) ** 2
    assert np.abs(read_frames(path)[0] - expected).max() <= 1


def test_modality_lut_is_applied_before_the_window(tmp_path):
    lut = RADIOGRAPH.ravel()[::-1]
    sequence = create_sequence(LUTDescriptor=[4096, 0, 16], LUTData=lut.tobytes())
    window = {"WindowCenter": 1024, "WindowWidth": 2048}
    path = write_radiograph(tmp_path / "a.dcm", RADIOGRAPH, ModalityLUTSequence=sequence, **window)
    expected = ((4095 - RADIOGRAPH) / 2047).clip(0, 1) * 255
    assert np.abs(read_frames(path)[0] - expected).max() <= 1


def test_open_dicom_reads_a_real_ct_with_gantry_tilt(data_directory):
    scan = open_single_scan(data_directory / "dicom-ct", UNIT_WINDOW)
    stored_values = pydicom.dcmread(data_directory / "dicom-ct" / "15.dcm").pixel_array
    assert scan.geometry.slice_names == [f"{index:02}" for index in range(1, 29)]
    assert scan.geometry.notes == ["Read series 2: 28 slices."]
    assert np.array_equal(scan.read_frame(14), stored_values.clip(0, 255))
