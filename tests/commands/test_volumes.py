"""The demo, and prediction, embedding and export with its CT model."""

import cv2
import h5py
import numpy as np
import pytest
import SimpleITK as sitk

import heedmap
from heedmap.dataset.synthetic import compute_lesion_hits, write_cohort
from tests.cohorts import FAST_ENCODER_OPTIONS, read_directory_contents, run_cli
from tests.io.builders import PATIENT_IDENTIFIERS, create_phantom, write_nifti_scan, write_series

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("demo")
    process = run_cli("demo", cwd=working_directory)
    assert process.returncode == 0, process.stderr
    assert "synthetic" in process.stdout
    assert (working_directory / process.stdout.split()[-1]).name == "index.html"
    return working_directory / "heedmap-demo"


def test_demo_classifies_scans_and_localizes_lesions(demo_directory, tmp_path):
    results = heedmap.Results(demo_directory / "results")
    assert results.metrics["mean"]["auroc"]["value"] > 0.9
    assert results.metrics["mean"]["slice_auroc"]["value"] > 0.85
    scans = write_cohort(tmp_path, scan_count=len(results), seed=1)
    hits = [hit for scan in scans for hit in compute_lesion_hits(scan, results[scan.id])]
    assert np.mean(hits) > 0.8
    for scan in scans:
        finding_scores = results[scan.id].where.score.T
        for label, slice_scores in zip(scan.labels.values(), finding_scores, strict=True):
            assert (slice_scores.max() > 0) == label


def test_validation_heatmap_slice_scores_and_peak_are_consistent(demo_directory):
    results = heedmap.Results(demo_directory / "model")
    predictions = results.predictions.set_index(["case", "finding"])
    for case_id, case in results.items():
        evidence = case.where
        assert evidence.map.shape == (len(evidence.coords), 16, 16, 2) == evidence.region.shape
        np.testing.assert_array_equal(evidence.map.max((1, 2)), evidence.score)
        assert evidence.score.max(0) == pytest.approx(evidence.logit - evidence.bias, abs=1e-4)
        assert evidence.evidence.sum(0) + evidence.bias == pytest.approx(evidence.logit)
        assert evidence.attention.sum(0) == pytest.approx(1, abs=1e-3)
        z, y, x = np.unravel_index(evidence.map[..., 0].argmax(), evidence.map.shape[:3])
        row = predictions.loc[case_id, "bleed"]
        assert (row.peak_x, row.peak_y, row.peak_slice) == (8 * x + 4, 8 * y + 4, z)
        assert evidence.region[z, y, x, 0] and 0 < row.peak_confidence < 1
        assert np.hypot(row.peak_x - 64, row.peak_y - 64) < 72  # The peak is not in a corner.


def test_predict_maps_all_thin_slices_with_bounded_cache_size(
    demo_directory, tmp_path, cache_directory
):
    scans = write_cohort(tmp_path, scan_count=2, seed=5)
    (scan,) = [scan for scan in scans if scan.labels["bleed"]]
    paths = [tmp_path / scan.id / f"{index + 1}.dcm" for index in range(scan.slice_count)]
    thick_slices = sitk.GetArrayFromImage(sitk.ReadImage(paths))
    volume = heedmap.Volume(thick_slices.repeat(40, 0), spacing=(0.2, 1.8, 1.8))
    case = heedmap.predict(demo_directory / "model", {"thin": volume})["thin"]
    assert case.where.map.shape[0] == len(case.where.score) == 40 * scan.slice_count
    assert case.where.score[:, 0].argmax() == case.peaks[0].slice
    assert case.where.evidence.sum(0) + case.where.bias == pytest.approx(case.where.logit)
    (lesion,) = [lesion for lesion in scan.lesions if lesion.finding == "bleed"]
    assert lesion.contains_peak(case.peaks[0]._replace(slice=case.peaks[0].slice // 40))
    assert heedmap.cache().bytes < 30e6


def test_embed_writes_slice_rows_and_patches_for_training(demo_directory, tmp_path):
    scans, labels = demo_directory / "new" / "scans", demo_directory / "new" / "labels.csv"
    heedmap.embed(scans, out=tmp_path / "features", **FAST_ENCODER_OPTIONS)
    options = {"labels": labels, "folds": 2, "epochs": 2}
    scan_model = heedmap.train(scans, **options, **FAST_ENCODER_OPTIONS)
    feature_model = heedmap.train(tmp_path / "features", **options)
    case_id, expected = next(iter(heedmap.Results(scan_model.validation).items()))
    actual = heedmap.Results(feature_model.validation)[case_id]
    assert actual.where.map == pytest.approx(expected.where.map, abs=0.05)
    path = tmp_path / "features" / f"{case_id}.h5"
    with h5py.File(path, "a") as file:
        assert file["features"].shape == (len(expected.where.score), 768)
        del file["patches"]
    with pytest.raises(heedmap.HeedmapError, match="requires a volume's patch features"):
        feature_model.predict(path)


def test_predict_agrees_for_dicom_and_nifti_and_rejects_mr(demo_directory, tmp_path):
    cases = tmp_path / "cases"
    volume = create_phantom(row_count=64, column_count=64)
    write_series(cases / "dicom", volume)
    write_series(cases / "mr", volume, Modality="MR")
    for axes in ("RAS", "SLP"):
        write_nifti_scan(cases / f"{axes}.nii.gz", volume, axes=axes)
    results = heedmap.predict(demo_directory / "model", cases, out=tmp_path / "results")
    assert results.failed == [("mr", "expected modality CT to match the model, got MR.")]
    for axes in ("RAS", "SLP"):
        assert results[axes].where.logit == pytest.approx(results["dicom"].where.logit, abs=1e-3)
    output_bytes = b"".join(read_directory_contents(results.folder).values())
    assert not any(identifier.encode() in output_bytes for identifier in PATIENT_IDENTIFIERS)


def test_nifti_export_matches_heatmap(demo_directory, tmp_path):
    results_directory = demo_directory / "results"
    assert run_cli("export", results_directory, "--to", "nifti", "--out", tmp_path).returncode == 0
    case = next(iter(heedmap.Results(results_directory).values()))
    actual = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / case.case / "bleed.nii.gz"))
    expected = [cv2.resize(plane, (128, 128)) for plane in case.where.map[..., 0]]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    with pytest.raises(heedmap.HeedmapError, match="slide"):
        heedmap.export(results_directory, to="qupath", out=tmp_path / "qupath")
