"""Conversion of PET to SUV, and its scaling to gray levels."""

import json

import numpy as np
import pandas as pd
import pytest
from pydicom import uid

import heedmap
from heedmap.data.specs import Preprocessing
from heedmap.io.discovery import find_cases
from heedmap.io.pet_scales import choose_pet_scale
from heedmap.io.scans import open_scan
from heedmap.io.uptake import RELATIVE_SCALE, SUV_SCALE, apply_uptake_scale
from heedmap.utils.errors import CaseError
from tests.cohorts import FAST_ENCODER_OPTIONS
from tests.io.builders import create_sequence, stack_frames, write_nifti_scan, write_series

LESION_INDEX = (2, 16, 16)
BQML_PER_SUV = 350e6 / 2 / 70_000  # 350 MBq in 70 kg, after one half-life.
PHILIPS_CREATOR = "Philips PET Private Group"


def create_suv_volume(lesion_suv, background_suv=1):
    volume = np.zeros((6, 32, 32), np.float32)
    volume[:, 6:26, 6:26] = background_suv
    volume[LESION_INDEX] = lesion_suv
    return volume


def create_activity_attributes(injection=(), **attributes):
    defaults = {
        "RadiopharmaceuticalStartTime": "090000.00",
        "RadionuclideTotalDose": 350e6,
        "RadionuclideHalfLife": 6600,
    }
    return {
        "Units": "BQML",
        "RescaleSlope": BQML_PER_SUV / 100,
        "PatientWeight": 70,
        "CorrectedImage": ["DECY", "ATTN"],
        "DecayCorrection": "START",
        "SeriesTime": "105000",
        "RadiopharmaceuticalInformationSequence": create_sequence(**defaults | dict(injection)),
    } | attributes


def write_pet(directory, volume, **attributes):
    defaults = {
        "Modality": "PT",
        "SOPClassUID": uid.PositronEmissionTomographyImageStorage,
        "Units": "GML",
        "RescaleSlope": 0.01,
    }
    return write_series(directory, np.rint(100 * volume).astype("u2"), **defaults | attributes)


def read_pet(path, scale, **options):
    (case,), _ = find_cases([path], **options)
    return stack_frames(open_scan(case.sources[0], Preprocessing(pet_scale=scale)))


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        create_activity_attributes(),
        create_activity_attributes(syntax=uid.ImplicitVRLittleEndian),
        create_activity_attributes({"RadionuclideTotalDose": 350}),
        create_activity_attributes({"RadionuclideTotalDose": 175e6}, DecayCorrection="ADMIN"),
        create_activity_attributes({"RadiopharmaceuticalStartTime": "2300"}, SeriesTime="005000"),
        create_activity_attributes(
            SeriesTime="150000",
            get_slice_attributes=lambda index: {"AcquisitionTime": f"105{5 - index}00"},
        ),
        create_activity_attributes(
            SeriesTime="150000",
            private_elements=[("GEMS_PETD_01", 0x0009, 0x0D, "DT", "20200101105000.00")],
        ),
        create_activity_attributes(
            {"RadiopharmaceuticalStartDateTime": "19990101090000"}, SeriesDate="20200101"
        ),
        create_activity_attributes(
            {"RadiopharmaceuticalStartDateTime": "20200130105000", "RadionuclideHalfLife": 259200},
            SeriesDate="20200202",
        ),
        {
            "Units": "CNTS",
            "RescaleSlope": 1,
            "private_elements": [(PHILIPS_CREATOR, 0x7053, 0x00, "DS", 0.01)],
        },
        create_activity_attributes(
            Units="CNTS",
            RescaleSlope=1,
            private_elements=[(PHILIPS_CREATOR, 0x7053, 0x09, "DS", BQML_PER_SUV / 100)],
        ),
    ],
)
def test_open_scan_converts_pet_to_suv(tmp_path, attributes):
    write_pet(tmp_path, create_suv_volume(12), **attributes)
    assert choose_pet_scale(find_cases([tmp_path])[0]) == SUV_SCALE
    assert np.unique(read_pet(tmp_path, SUV_SCALE)).tolist() == [0, 51, 191]


@pytest.mark.parametrize(
    ("attributes", "expected_cause"),
    [
        ({"Units": "CNTS"}, "Units CNTS"),
        ({"Units": None}, "no Units"),
        ({"SUVType": "LBM"}, "SUVType"),
        (create_activity_attributes(PatientWeight=None), "PatientWeight"),
        (create_activity_attributes(PatientWeight=70_000), "implausible background"),
        (create_activity_attributes({"RadionuclideTotalDose": 0}), "RadionuclideTotalDose"),
        (create_activity_attributes(SeriesTime="070000"), "inconsistent"),
        (create_activity_attributes(CorrectedImage="DECY"), "attenuation"),
        (create_activity_attributes(DecayCorrection="NONE"), "decay"),
    ],
)
def test_open_scan_uses_the_background_or_fails_without_suv(tmp_path, attributes, expected_cause):
    write_pet(tmp_path, create_suv_volume(36, background_suv=3), **attributes)
    assert choose_pet_scale(find_cases([tmp_path])[0]) == RELATIVE_SCALE
    assert np.unique(read_pet(tmp_path, RELATIVE_SCALE)).tolist() == [0, 51, 191]
    with pytest.raises(CaseError, match=expected_cause):
        read_pet(tmp_path, SUV_SCALE)


@pytest.mark.parametrize("scale", [SUV_SCALE, RELATIVE_SCALE])
def test_open_scan_does_not_saturate_lesions(tmp_path, scale):
    gray_levels = []
    for lesion_suv in (3, 15, 30, 60, 120, 500):
        write_pet(tmp_path, create_suv_volume(lesion_suv))
        gray_levels.append(int(read_pet(tmp_path, scale)[LESION_INDEX]))
    assert gray_levels == [109, 201, 225, 239, 247, 253]


def test_apply_uptake_scale_is_monotonic_and_independent_of_units():
    values = np.sort(np.random.default_rng(0).normal(0, 30, 1000)).astype(np.float32)
    actual = apply_uptake_scale(values, 4).astype(int)
    assert (np.diff(actual) >= 0).all() and not actual[values < 0].any()
    assert np.abs(apply_uptake_scale(2500 * values, 10_000) - actual).max() <= 1


@pytest.mark.parametrize(("factor", "expected"), [(1, SUV_SCALE), (BQML_PER_SUV, RELATIVE_SCALE)])
def test_choose_pet_scale_infers_the_units_of_nifti(tmp_path, factor, expected):
    write_pet(tmp_path / "dicom", create_suv_volume(12))
    path = write_nifti_scan(tmp_path / "pet.nii", factor * create_suv_volume(12))
    assert choose_pet_scale(find_cases([path], modality="PET")[0]) == expected
    actual = read_pet(path, expected, modality="PET")
    assert (actual == read_pet(tmp_path / "dicom", SUV_SCALE)).all()


def test_find_cases_prefers_attenuation_corrected_pet(tmp_path):
    for series_number, corrections in enumerate((["DECY"], ["DECY", "ATTN"]), 1):
        attributes = {"SeriesNumber": series_number, "CorrectedImage": corrections}
        directory = tmp_path / str(series_number)
        write_pet(directory, create_suv_volume(3), StudyInstanceUID="1.2", **attributes)
    assert find_cases([tmp_path])[0][0].sources[0].path.name == "2"
    assert find_cases([tmp_path], series_rules=1)[0][0].sources[0].path.name == "1"


@pytest.mark.slow
def test_predict_uses_the_pet_scale_of_the_model(tmp_path):
    for index in range(10):
        write_pet(tmp_path / "old" / f"s{index}", create_suv_volume(3 + index, 1 + index / 10))
    labels = pd.DataFrame({"id": [f"s{index}" for index in range(10)], "x": [0, 1] * 5})
    model = heedmap.train(tmp_path / "old", labels=labels, epochs=1, **FAST_ENCODER_OPTIONS)
    write_pet(tmp_path / "new" / "suv", create_suv_volume(3))
    write_pet(tmp_path / "new" / "counts", create_suv_volume(3), Units="CNTS")
    (failure,) = heedmap.predict(model.folder, tmp_path / "new").failed
    assert failure.case == "counts" and "Units CNTS" in failure.reason

    model_path = next(model.folder.rglob("model.json"))
    content = json.loads(model_path.read_text())
    assert content["preprocessing"].pop("pet_scale") == {"unit": "SUV", "midpoint": 4}
    model_path.write_text(json.dumps(content))
    assert not heedmap.predict(model.folder, tmp_path / "new").failed
    assert read_pet(tmp_path / "new" / "suv", None)[LESION_INDEX] == 255
