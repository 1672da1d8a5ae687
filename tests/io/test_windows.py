from contextlib import suppress

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heedmap.io.discovery import find_cases
from heedmap.io.hounsfield import WINDOW_PRESETS
from heedmap.io.windows import choose_windows, describe_windows, parse_windows
from heedmap.utils.errors import HeedmapError
from tests.io.builders import (
    create_phantom,
    find_sample_dicom,
    write_image,
    write_nifti_scan,
    write_series,
)


def choose_path_windows(path, window=None):
    return choose_windows(find_cases([path])[0], window)


def test_parse_windows_and_describe_windows_handle_presets_and_pairs():
    actual = parse_windows("Brain, -600/1500,50.5/350")
    assert actual == ((40, 80), (-600, 1500), (50.5, 350))
    assert describe_windows(actual) == "brain (40/80 HU), lung (-600/1500 HU), 50.5/350 HU"


@pytest.mark.parametrize(
    "text", ["", "brian", "40,80", "40/0", "nan/9", "1/2/3", "bone," * 3 + "lung"]
)
def test_parse_windows_lists_the_presets_on_error(text):
    with pytest.raises(HeedmapError, match=r"--window.*subdural"):
        parse_windows(text)


@given(st.text("0123456789/,.-e infbra", max_size=12))
def test_parse_windows_returns_valid_windows_or_raises(text):
    with suppress(HeedmapError):
        assert all(np.isfinite(center) and width > 0 for center, width in parse_windows(text))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        (
            {"BodyPartExamined": "CHEST", "WindowCenter": 50, "WindowWidth": 350},
            WINDOW_PRESETS["lung"],
        ),
        ({"WindowCenter": [50, 600], "WindowWidth": [350, 2000]}, (50, 350)),
        ({"WindowCenter": 0, "WindowWidth": 0}, WINDOW_PRESETS["brain"]),
    ],
)
def test_choose_windows_prefers_body_part_then_header_then_anatomy(tmp_path, attributes, expected):
    write_series(tmp_path, create_phantom(), **attributes)
    assert choose_path_windows(tmp_path) == (expected,)
    assert choose_path_windows(tmp_path, "bone") == (WINDOW_PRESETS["bone"],)


def test_choose_windows_uses_the_majority_and_skips_unreadable_scans(tmp_path):
    for name, body_part in zip("bcd", ("CHEST", "HEAD", "HEAD"), strict=True):
        write_series(tmp_path / name, create_phantom(2), BodyPartExamined=body_part)
    (tmp_path / "a.nii").touch()
    assert choose_path_windows(tmp_path) == (WINDOW_PRESETS["brain"],)


def test_choose_windows_infers_the_body_region_from_nifti_voxels(tmp_path):
    head = create_phantom()
    chest = np.select([head > 100, head > 0], [40, -850], -1000).astype(np.int16)
    dataset = pydicom.dcmread(find_sample_dicom("explicit_VR-UN.dcm"))
    abdomen = pydicom.pixels.apply_modality_lut(dataset.pixel_array, dataset)[None]
    for name, volume in {"lung": chest, "abdomen": abdomen, "brain": head}.items():
        assert choose_path_windows(write_nifti_scan(tmp_path / f"{name}.nii", volume)) == (
            WINDOW_PRESETS[name],
        )


def test_choose_windows_agrees_for_a_real_ct_and_its_nifti_conversion(data_directory, tmp_path):
    paths = sorted((data_directory / "dicom-ct").iterdir())
    write_nifti_scan(
        tmp_path / "a.nii", np.stack([pydicom.dcmread(path).pixel_array for path in paths])
    )
    assert (
        choose_path_windows(tmp_path)
        == choose_path_windows(data_directory / "dicom-ct")
        == (WINDOW_PRESETS["brain"],)
    )


def test_choose_windows_returns_no_window_for_non_ct_cases(tmp_path):
    assert choose_path_windows(write_nifti_scan(tmp_path / "mr.nii", create_phantom() + 1000)) == ()
    assert choose_path_windows(write_image(tmp_path / "a.png")) == ()
    with pytest.raises(HeedmapError, match="--window needs CT"):
        choose_path_windows(tmp_path / "a.png", "brain")
