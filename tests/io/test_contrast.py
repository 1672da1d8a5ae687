"""Intensity scaling preserves contrast, and blank images are reported as failures."""

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset

import heedmap
from heedmap.data.specs import Preprocessing
from heedmap.io.discovery import find_cases
from heedmap.io.intensity import IntensityScaling
from heedmap.io.scans import get_modality, open_scan
from heedmap.utils.errors import CaseError
from tests.cohorts import FAST_ENCODER_OPTIONS
from tests.io.builders import (
    create_phantom,
    read_frames,
    write_image,
    write_nifti_scan,
    write_radiograph,
)

GRADIENT = np.tile(np.arange(256, dtype=np.uint8), (96, 1))


def scale_intensity(values, bit_depth_step=1):
    return IntensityScaling.from_frames([values], bit_depth_step)(values).astype(int)


@given(st.integers(9, 16), st.integers(0, 12))
def test_intensity_scaling_matches_8_bit_despite_hot_pixels(bit_depth, hot_pixel_count):
    values = GRADIENT.astype(np.uint16) << (bit_depth - 8)
    values[0, :hot_pixel_count] = 65535
    assert (scale_intensity(values) == GRADIENT)[1:].all()


@given(st.floats(-6, 6), st.floats(-2, 2))
def test_intensity_scaling_preserves_contrast_of_any_float_range(exponent, offset):
    noise = np.random.default_rng(0).random(GRADIENT.shape)
    values = ((GRADIENT + noise) / 256 + offset) * 10**exponent
    actual = scale_intensity(values.astype(np.float32))
    assert np.ptp(actual) >= 190 and np.corrcoef(actual.ravel(), GRADIENT.ravel())[0, 1] > 0.999


def test_intensity_scaling_preserves_a_dim_image_as_floats_and_with_a_legacy_step():
    expected = GRADIENT // 3 + 20
    assert (scale_intensity((expected / 255).astype(np.float32)) == expected).all()
    assert (scale_intensity(expected.astype(np.uint16) << 4, bit_depth_step=2) == expected).all()


def create_voi_lut_attributes(lut):
    item = Dataset()
    item.LUTDescriptor = [len(lut), 0, 16]
    item.add_new("LUTData", "US", lut.tolist())
    return {"VOILUTSequence": [item]}


@pytest.mark.parametrize(
    "attributes",
    [
        {"RescaleSlope": 0.00024426, "RescaleIntercept": 0, "WindowCenter": 0.5, "WindowWidth": 1},
        {"RescaleSlope": 0.00048852, "RescaleIntercept": 0, "WindowCenter": 1, "WindowWidth": 2},
        {"RescaleSlope": 0.0001, "RescaleIntercept": 0},
        {"WindowCenter": 2000, "WindowWidth": 1},
        {"WindowCenter": 30000, "WindowWidth": 4000},
        {"WindowCenter": 40, "WindowWidth": 80},
        {"WindowCenter": 32768, "WindowWidth": 65536},
        create_voi_lut_attributes(np.arange(4096) * 2),
        create_voi_lut_attributes(np.arange(4096) * 8),
    ],
)
def test_display_transforms_preserve_radiograph_contrast(tmp_path, attributes):
    path = write_radiograph(tmp_path / "a.dcm", GRADIENT.astype(np.uint16) << 4, **attributes)
    assert np.abs(read_frames(path)[0].astype(int) - GRADIENT).max() <= 2


@pytest.mark.parametrize(
    "normalize",
    [
        lambda values: values / values.max(),
        lambda values: values / values.std(),
        lambda values: values * 255 / values.max(),
    ],
)
def test_open_scan_does_not_window_a_normalized_ct(tmp_path, normalize):
    path = write_nifti_scan(tmp_path / "a.nii", normalize(create_phantom().clip(-160, 240) + 160.0))
    assert np.ptp(read_frames(path, modality="CT")) == 255
    (case,), _ = find_cases([path], modality="CT")
    with pytest.raises(CaseError, match="expected Hounsfield units, got normalized"):
        open_scan(case.sources[0], Preprocessing(((40, 80),)))


@pytest.mark.parametrize("background", [None, -4096, 0])
def test_get_modality_classifies_a_phase_image_as_mr(tmp_path, background):
    phase = np.random.default_rng(0).integers(-4096, 4096, (12, 32, 32), np.int16)
    phase[:6] = phase[:6] if background is None else background
    nib.save(nib.Nifti1Image(phase.T, np.eye(4)), tmp_path / "a.nii")
    assert get_modality(find_cases([tmp_path])[0][0].sources[0]) == "MR"


def test_embed_reports_blank_inputs_as_failures(tmp_path, caplog):
    write_image(tmp_path / "images" / "good.png", GRADIENT)
    write_image(tmp_path / "images" / "dark.png", GRADIENT // 64)
    result = heedmap.embed(tmp_path / "images", **FAST_ENCODER_OPTIONS)
    assert result.cases == ["good"] and "nearly blank" in dict(result.failed)["dark"]
    write_nifti_scan(tmp_path / "scans" / "a.nii", create_phantom())
    with pytest.raises(heedmap.HeedmapError, match="check that --window suits it"):
        heedmap.embed(tmp_path / "scans", window="3000/100", **FAST_ENCODER_OPTIONS)
    heedmap.inspect(tmp_path / "scans")
    assert "CT, inferred from the intensities" in caplog.text
