"""Classification of MR sequences, and selection of one diffusion b-value for a cohort."""

import json

import numpy as np
import pandas as pd
import pytest
from pydicom import uid

import heedmap
from heedmap.data.specs import Preprocessing
from heedmap.features.bag_store import compute_source_key
from heedmap.io.discovery import find_cases
from heedmap.io.readers.dicom.planes import read_planes
from heedmap.io.scans import open_scan
from heedmap.results.sources import read_sources
from tests.cohorts import FAST_ENCODER_OPTIONS
from tests.io.builders import (
    AXIAL,
    MR_ATTRIBUTES,
    create_phantom,
    create_sequence,
    find_sample_dicom,
    stack_frames,
    write_dicom,
    write_series,
)

SLICE_COUNT = 3
B_VALUE_ENCODINGS = {
    "standard": lambda b: {"DiffusionBValue": b},
    "standard, absent at 0": lambda b: {"DiffusionBValue": b or None},
    "Siemens": lambda b: {"private_elements": [("SIEMENS MR HEADER", 0x19, 0x0C, "IS", b + 5)]},
    "Siemens name": lambda b: {"SequenceName": f"*ep_b{b}t"},
    "GE": lambda b: {
        "private_elements": [("GEMS_PARM_01", 0x43, 0x39, "IS", [10**9 + b, 8, 0, 0])]
    },
    "Philips": lambda b: {"private_elements": [("Philips Imaging DD 001", 0x2001, 3, "FL", b)]},
    "United Imaging": lambda b: {"private_elements": [("Image Private Header", 0x65, 9, "FD", b)]},
    "Canon": lambda b: {"ImageComments": f"b={b}(0.00,0.00,1.00)"},
}


def classify_file(tmp_path, description, **attributes):
    attributes = MR_ATTRIBUTES | {"SeriesDescription": description} | attributes
    return read_planes(write_series(tmp_path, create_phantom(1), **attributes)[0])[0].sequence


def create_timing(techniques, echo_ms, repetition_ms, inversion_ms=None, flip_degrees=90):
    return {
        "ScanningSequence": techniques.split(),
        "EchoTime": echo_ms,
        "RepetitionTime": repetition_ms,
        "InversionTime": inversion_ms,
        "FlipAngle": flip_degrees,
    }


@pytest.mark.parametrize(
    ("expected", "descriptions"),
    [
        ("T1", "AXIAL T1 PRE GD;T1 w/o contrast;T1 non-contrast;Ax T1 -C;T1 post-op;T1 pregad"),
        ("T1", "t1_tirm_tra;T1 FLAIR;sT1W_3D_TFE;AX T1 T2-T5;T1 posterior fossa;T1 - C-spine"),
        ("T1 with contrast", "AXIAL T1 POST GD;T1+C;t1_se_tra_KM;T1 C+;T1 w/ contrast;T1post"),
        ("T1 with contrast", "pre-op T1 Gd;T1 WO FS POST;t1ce;T1+Gad"),
        ("T2", "AX T2 C7-T1;AX T2 T1-T12;SAG T2 T12-L1;t2_tse_C7_T1;AX T2 T11;eT2W_TSE;T2-2"),
        ("FLAIR", "AX T2 FLAIR;t2_tirm_tra_dark-fluid;3DFLAIR"),
        ("ADC", "Apparent Diffusion Coefficient (mm2/s);ep2d_diff_ADC;dADC"),
        ("exponential ADC", "Exponential Apparent Diffusion Coefficient;eADC"),
        ("DWI", "AX DWI;ep2d_diff_TRACEW;DTI 32"),
        ("FA", "DTI_64_FA;Fractional Aniso."),
    ],
)
def test_read_planes_classifies_descriptions(tmp_path, expected, descriptions):
    actual = {text: classify_file(tmp_path, text) for text in descriptions.split(";")}
    assert actual == dict.fromkeys(actual, expected)


@pytest.mark.parametrize(
    ("description", "attributes", "expected"),
    [
        ("AX DWI", {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"]}, "ADC"),
        ("DWI with ADC", {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "TRACEW"]}, "DWI"),
        ("AX T1", {"ImageType": ["DERIVED", "PRIMARY", "M", "SUB"]}, "Subtraction"),
        ("AX T2", {"DiffusionBValue": 800}, "DWI"),
        ("ADC", {"DiffusionBValue": 800, **create_timing("EP", 90, 5000)}, "ADC"),
        ("level T1", create_timing("SE", 100, 4000), "T2"),
        ("level T2", create_timing("SE", 12, 500), "T1"),
        ("AX T2", create_timing("SE IR", 120, 9000, 2500), "FLAIR"),
        ("AX FLAIR", create_timing("SE IR", 10, 2000, 860), "T1"),
        ("AX FLAIR", create_timing("SE", 120, 9000), "FLAIR"),
        ("AX T2", create_timing("SE IR", 60, 4000, 160), "STIR"),
        ("T2 SPAIR", create_timing("SE", 80, 4000, 160), "T2"),
        ("PD+T2", create_timing("SE", 90, 3000), "T2"),
        ("PD+T2", create_timing("SE", 15, 3000), "PD"),
        ("brain", create_timing("GR IR", 3, 2300, 900, 9), "T1"),
        ("AX GRE", create_timing("GR", 20, 600, None, 20), "SWI"),
        ("t2_trufi", create_timing("GR", 2, 4, None, 60), "T2"),
        ("AX T1", {"ContrastBolusAgent": "Gadovist"}, "T1 with contrast"),
        ("AX T1 PRE", {"ContrastBolusAgent": "Gadovist"}, "T1"),
        ("AX T1", {"ContrastBolusAgent": "NONE"}, "T1"),
    ],
)
def test_read_planes_prefers_attributes_to_words(tmp_path, description, attributes, expected):
    assert classify_file(tmp_path, description, **attributes) == expected


@pytest.mark.parametrize(
    ("filename", "expected"),
    [("emri_small.dcm", "T1"), ("MR2_UNCR.dcm", "T1"), ("MR_small.dcm", "T2")],
)
def test_read_planes_classifies_real_files(filename, expected):
    assert read_planes(find_sample_dicom(filename))[0].sequence == expected


def create_diffusion_volume(b_value):
    return create_phantom(SLICE_COUNT, seed=b_value).clip(0, 70)


def write_diffusion_study(directory, b_values, encoding="standard", **attributes):
    """Write one series with random Instance Numbers. Return each b-value's files."""
    generator = np.random.default_rng(sum(directory.name.encode()))
    frame_count = SLICE_COUNT * len(b_values)
    instance_numbers = generator.permutation(frame_count).tolist()
    paths = write_series(
        directory,
        np.concatenate([*map(create_diffusion_volume, b_values)]),
        positions=[(0, 0, 5 * (index % SLICE_COUNT)) for index in range(frame_count)],
        get_slice_attributes=lambda index: {
            "InstanceNumber": instance_numbers[index],
            **(B_VALUE_ENCODINGS[encoding](b_values[index // SLICE_COUNT]) if encoding else {}),
        },
        **MR_ATTRIBUTES | {"SeriesDescription": "AX DWI"} | attributes,
    )
    return {
        b_value: tuple(paths[index * SLICE_COUNT :][:SLICE_COUNT])
        for index, b_value in enumerate(b_values)
    }


def write_enhanced_diffusion(path, b_values):
    groups = [
        create_sequence(
            PlanePositionSequence=create_sequence(ImagePositionPatient=[0, 0, 5 * slice_index]),
            PlaneOrientationSequence=create_sequence(ImageOrientationPatient=list(AXIAL)),
            PixelMeasuresSequence=create_sequence(PixelSpacing=[1, 1]),
            MRDiffusionSequence=create_sequence(DiffusionBValue=b_value),
        )[0]
        for slice_index in range(SLICE_COUNT)
        for b_value in b_values
    ]
    frames = np.stack([*map(create_diffusion_volume, b_values)], 1).reshape(len(groups), 32, 40)
    write_dicom(
        path,
        frames,
        Modality="MR",
        SOPClassUID=uid.EnhancedMRImageStorage,
        PerFrameFunctionalGroupsSequence=groups,
    )


def find_b_values(directory, **options):
    return {case.id: case.sources[0].b_value for case in find_cases([directory], **options)[0]}


def read_source_frames(source):
    return stack_frames(open_scan(source, Preprocessing()))


@pytest.mark.parametrize("syntax", [None, uid.ImplicitVRLittleEndian])
@pytest.mark.parametrize("encoding", B_VALUE_ENCODINGS)
def test_find_cases_selects_the_highest_common_b_value(tmp_path, encoding, syntax):
    expected = [
        write_diffusion_study(tmp_path / name, b_values, encoding, syntax=syntax)[1000]
        for name, b_values in {"a": (0, 500, 1000, 2000), "b": (1000, 0, 500)}.items()
    ]
    for series in (None, "dwi", "2"):
        cases, failures = find_cases([tmp_path], series=series)
        assert not failures and [case.sources[0].files for case in cases] == expected


def test_find_cases_fails_a_study_without_the_b_value(tmp_path):
    for name, b_value in {"a": 1000, "b": 1000, "c": 1000, "d": 800}.items():
        write_diffusion_study(tmp_path / name, (0, b_value))
    write_diffusion_study(tmp_path / "e", (0, 1000), encoding=None)
    write_diffusion_study(tmp_path / "f", (1000,), encoding=None)
    cases, failures = find_cases([tmp_path])
    assert [case.id for case in cases] == ["a", "b", "c", "f"]
    assert "b = 1000" in failures[0].reason and "only b = 0, 800" in failures[0].reason
    assert "2 volumes that record no b-value" in failures[1].reason
    assert find_b_values(tmp_path, series="*")["d"] == 800
    assert [*find_b_values(tmp_path, series="2:2")] == ["a", "b", "c", "d", "e"]


def test_find_cases_selects_among_series_of_one_b_value_each(tmp_path):
    for name, b_values in {"a": (0, 1000), "b": (1000, 0)}.items():
        study_uid = uid.generate_uid()
        for series_number, b_value in enumerate(b_values, 1):
            attributes = {"SeriesNumber": series_number, "SeriesDescription": f"DWI b={b_value}"}
            directory = tmp_path / name / str(series_number)
            write_diffusion_study(
                directory, (b_value,), None, StudyInstanceUID=study_uid, **attributes
            )
    assert find_b_values(tmp_path) == {"a": 1000, "b": 1000}
    for case in find_cases([tmp_path], series="b=0,b=1000")[0]:
        assert [source.b_value for source in case.sources] == [0, 1000]


def test_open_scan_reads_the_selected_frames_of_enhanced_mr(tmp_path):
    write_diffusion_study(tmp_path / "a", (0, 1000))
    write_enhanced_diffusion(tmp_path / "b" / "dwi.dcm", (0, 2000, 1000))
    source_keys = set()
    for b_value in (None, 0):
        classic, enhanced = (case.sources[0] for case in find_cases([tmp_path], b_value=b_value)[0])
        assert (read_source_frames(enhanced) == read_source_frames(classic)).all()
        source_keys.add(compute_source_key(enhanced))
    assert len(source_keys) == 2


@pytest.mark.slow
def test_predict_uses_the_b_value_and_series_rules_of_the_model(tmp_path):
    for index in range(10):
        write_diffusion_study(tmp_path / "old" / f"s{index}", (0, 1000 + index))
    labels = pd.DataFrame({"id": [f"s{index}" for index in range(10)], "x": [0, 1] * 5})
    model = heedmap.train(tmp_path / "old", labels=labels, epochs=1, **FAST_ENCODER_OPTIONS)
    write_enhanced_diffusion(tmp_path / "new" / "a" / "dwi.dcm", (0, 1000, 2000))
    heedmap.predict(model.folder, tmp_path / "new", out=tmp_path / "results")
    assert read_sources(tmp_path / "results")[0].sources[0].frame_indices == (1, 4, 7)

    model_path = next(model.folder.rglob("model.json"))
    content = json.loads(model_path.read_text())
    assert content["reading"].pop("b_value") == 1000
    del content["reading"]["series_rules"]
    model_path.write_text(json.dumps(content))
    heedmap.predict(model.folder, tmp_path / "new", out=tmp_path / "migrated")
    assert read_sources(tmp_path / "migrated")[0].sources[0].frame_indices == ()


def test_find_cases_keeps_the_classification_of_series_rules_1(tmp_path):
    write_series(tmp_path, create_phantom(), **MR_ATTRIBUTES, SeriesDescription="AX T2 C7-T1")
    assert find_cases([tmp_path], series_rules=1)[0][0].sources[0].sequence == "T1"
