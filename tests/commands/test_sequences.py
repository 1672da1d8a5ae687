"""Cases that consist of several series or views."""

from types import SimpleNamespace

import cv2
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from pydicom.uid import generate_uid
from scipy.ndimage import gaussian_filter

import heedmap
from tests.cohorts import FAST_ENCODER_OPTIONS, create_radiograph
from tests.io.builders import create_phantom, write_nifti_scan, write_series
from tests.report.browser import open_case, open_monitored_page

pytestmark = pytest.mark.slow

FAST_OPTIONS = {"layer": 1, "size": 56, "folds": 2, "epochs": 1}
SPOT_CENTERS = [(20, 20), (44, 20), (20, 44), (44, 44)]


def write_sequence_pair(directory, generator, has_lesion):
    """Write a T1 with a dark spot and a FLAIR with a bright one, and return the T1 spot's center.

    The spots coincide only if `has_lesion`. FLAIR has another orientation, thinner slices and a
    larger field of view.
    """
    t1_center, other_center = (SPOT_CENTERS[index] for index in generator.permutation(4)[:2])
    for name, center, intensity, margin, slice_factor, axes in [
        ("T1", t1_center, 100, 0, 1, "LPS"),
        ("FLAIR", t1_center if has_lesion else other_center, 900, 8, 2, "RAS"),
    ]:
        volume = 500 + 150 * gaussian_filter(generator.normal(size=(4, 64, 64)), 1)
        for plane in volume[1:3]:
            cv2.circle(plane, center, 7, intensity, -1)
        volume[:, :6, :6] = 1000
        volume = np.pad(volume, [(0, 0), (margin, margin), (margin, margin)])
        volume = volume.repeat(slice_factor, 0).astype(np.int16)
        origin = (-margin, -margin, -1.25 * (slice_factor - 1))
        path = directory / f"{directory.name}_{name}.nii.gz"
        write_nifti_scan(path, volume, axes=axes, origin=origin, spacing=(1, 1, 5 / slice_factor))
    return t1_center


@pytest.fixture(scope="module")
def fused_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("pairs")
    generator = np.random.default_rng(0)
    labels = pd.DataFrame({"id": [f"c{index}" for index in range(60)], "lesion": np.arange(60) % 2})
    centers = {
        case_id: write_sequence_pair(root / case_id, generator, has_lesion)
        for case_id, has_lesion in labels.to_numpy()
    }
    model = heedmap.train(root, labels=labels, folds=3, **FAST_ENCODER_OPTIONS)
    return SimpleNamespace(root=root, labels=labels, centers=centers, model=model)


def get_roles(case):
    return [geometry.role for geometry in case.where.geometry]


def test_fusion_detects_lesion_that_single_sequence_cannot(fused_run):
    results = heedmap.Results(fused_run.model.validation)
    assert results.metrics["mean"]["auroc"]["value"] > 0.9
    t1_volumes = {}
    for case_id in fused_run.centers:
        image = nib.load(fused_run.root / case_id / f"{case_id}_T1.nii.gz")
        t1_volumes[case_id] = heedmap.Volume(image.get_fdata().T)
    t1_model = heedmap.train(t1_volumes, labels=fused_run.labels, folds=3, **FAST_ENCODER_OPTIONS)
    assert heedmap.Results(t1_model.validation).metrics["mean"]["auroc"]["value"] < 0.7
    case = results["c1"]
    assert get_roles(case) == ["FLAIR", "T1"] == fused_run.model.intake.reading_spec.roles
    assert case.where.evidence.sum(0) + case.where.bias == pytest.approx(case.where.logit)


def test_heatmap_is_aligned_with_each_named_sequence(fused_run, tmp_path, browser):
    results = fused_run.model.predict([fused_run.root / "c1", fused_run.root / "c3"])
    for path in heedmap.export(results, to="nifti", out=tmp_path).files:
        assert path.name in ("lesion.T1.nii.gz", "lesion.FLAIR.nii.gz")
        image = nib.load(path)
        peak_voxel = np.unravel_index(image.get_fdata().argmax(), image.shape)
        x, y, _ = -nib.affines.apply_affine(image.affine, peak_voxel)
        assert (x, y) == pytest.approx(fused_run.centers[path.parent.name], abs=10)
    with open_monitored_page(browser) as (page, _):
        open_case(page, results, "c1")
        assert page.locator("#sources button").all_inner_texts() == ["FLAIR", "T1"]


def test_predict_abstains_on_missing_or_misaligned_sequence(fused_run, tmp_path, caplog):
    write_sequence_pair(tmp_path / "single", np.random.default_rng(1), True)
    write_sequence_pair(tmp_path / "offset", np.random.default_rng(1), True)
    (tmp_path / "single" / "single_FLAIR.nii.gz").unlink()
    write_nifti_scan(
        tmp_path / "offset" / "offset_T1.nii.gz", create_phantom() + 1000, origin=(500, 0, 0)
    )
    write_nifti_scan(tmp_path / "other" / "other_DWI.nii.gz", create_phantom() + 1000)
    results = fused_run.model.predict(tmp_path)
    assert "single: Missing input: FLAIR" in caplog.text
    assert "is not in the coordinate space of FLAIR" in caplog.text
    assert results["single"].call == results["offset"].call == ("uncertain",)
    assert results.failed == [
        ("other", 'expected a file named after one of the roles "FLAIR", "T1", got none.')
    ]


def test_case_mask_annotates_fused_volumes(fused_run, tmp_path):
    for case_id in ("c1", "c3", "c5", "c7"):
        mask = np.zeros((4, 64, 64), np.uint8)
        mask[1:3] = cv2.circle(mask[0].copy(), fused_run.centers[case_id], 12, 1, -1)
        write_nifti_scan(tmp_path / f"{case_id}.nii.gz", mask)
    model = heedmap.train(
        fused_run.root, labels=fused_run.labels, masks=tmp_path, folds=2, **FAST_ENCODER_OPTIONS
    )
    assert heedmap.Results(model.validation).metrics["mean"]["pointing"]["value"] >= 0.75


@pytest.mark.parametrize("has_shared_frame", [True, False])
def test_dicom_series_are_selected_by_name_and_fused_by_frame_of_reference(
    tmp_path, has_shared_frame
):
    for case_index in range(6):
        study_uid, frame_uid = generate_uid(), generate_uid()
        for series_index, description in enumerate(["AX T1 post", "AX T1", "DWI"]):
            tags = {
                "StudyInstanceUID": study_uid,
                "SeriesDescription": description,
                "Modality": "MR",
                "PatientID": study_uid,
                "FrameOfReferenceUID": frame_uid if has_shared_frame else generate_uid(),
            }
            volume = create_phantom(seed=3 * case_index + series_index)
            write_series(tmp_path / f"s{case_index}" / description, volume, **tags)
    labels = pd.DataFrame({"id": [f"s{index}" for index in range(6)], "lesion": np.arange(6) % 2})
    manifest = heedmap.inspect(tmp_path, labels=labels, series="T1, T1 post").manifest
    assert manifest["role"].tolist() == ["T1", "T1 post"] * 6
    model = heedmap.train(tmp_path, labels=labels, series="T1,T1 post", **FAST_OPTIONS)
    assert model.intake.reading_spec.is_fused == has_shared_frame
    expected = model.predict(tmp_path / "s1")["s1"]
    assert get_roles(expected) == ["T1", "T1 post"]
    manifest_model = heedmap.train(tmp_path, labels=manifest, **FAST_OPTIONS)
    actual = manifest_model.predict(tmp_path / "s1")["s1"]
    assert actual.probability == pytest.approx(expected.probability)


def test_views_keep_roles_and_share_one_patient_label(tmp_path, caplog):
    generator = np.random.default_rng(0)
    rows = []
    for patient_index in range(8):
        for view in ["CC", "MLO"] if patient_index > 0 else ["CC"]:
            path = tmp_path / f"{generator.integers(1e9):x}.png"
            cv2.imwrite(path, create_radiograph(generator))
            rows.append((f"p{patient_index}", path.name, view))
    patient_ids = [f"p{index}" for index in range(8)]
    labels = pd.DataFrame({"patient": patient_ids, "cancer": np.arange(8) % 2})
    table = pd.DataFrame(rows, columns=["patient", "filename", "view"])
    model = heedmap.train(tmp_path, labels=labels, patients=table, **FAST_OPTIONS)
    results = heedmap.Results(model.validation)
    assert get_roles(results["p1"]) == ["CC", "MLO"]
    assert results["p0"].where.geometry[0].notes == ["Missing input: MLO."]
    heedmap.inspect(tmp_path, labels=labels, patients=table.rename(columns={"filename": "image"}))
    assert "each file is a separate case with its patient's label" in caplog.text
    file_labels = table.assign(cancer=np.arange(15) // 3 % 2)[["filename", "cancer"]]
    assert heedmap.inspect(tmp_path, labels=file_labels, patients=table).manifest["case"].is_unique
