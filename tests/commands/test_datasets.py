"""A dataset is parsed once into an editable manifest, and later commands reuse its settings."""

import shutil
import subprocess
import sys

import cv2
import h5py
import numpy as np
import pandas as pd
import pytest

import heedmap
from tests.cohorts import (
    FAST_ENCODER_OPTIONS,
    read_directory_contents,
    run_cli,
    save_table,
    write_bags,
)
from tests.dataset import layouts
from tests.io.builders import PATIENT_IDENTIFIERS, create_phantom, write_nifti_scan, write_series

pytestmark = pytest.mark.slow

FAST_OPTIONS = {"layer": 1, "size": 56, "epochs": 1, "folds": 2}


def create_noisy_volume(seed, slice_count):
    volume = create_phantom(slice_count, 32, 32)
    return volume + np.random.default_rng(seed).integers(0, 40, volume.shape, volume.dtype)


@pytest.fixture(scope="module")
def mr_cohort(tmp_path_factory):
    """Eight MR studies of four patients, each with a T1 of 6 slices and a FLAIR of 4."""
    root = tmp_path_factory.mktemp("studies")
    for study_index in range(8):
        for series_number, (name, slice_count) in enumerate({"T1": 6, "FLAIR": 4}.items(), 1):
            write_series(
                root / "scans" / f"s{study_index}" / name,
                create_noisy_volume(2 * study_index + series_number, slice_count),
                Modality="MR",
                SeriesDescription=name,
                StudyInstanceUID=f"1.2.{study_index + 1}",
                SeriesNumber=series_number,
                PatientID=f"{PATIENT_IDENTIFIERS[0]}{study_index // 2}",
                InstitutionName=f"Saint {study_index // 4}",
            )
    study_uids = [f"1.2.{index + 1}" for index in range(8)]
    save_table(pd.DataFrame({"uid": study_uids, "tumor": [0, 1] * 4}), root / "labels.csv")
    return root


def test_inspect_pseudonymizes_dicom_ids_and_loads_no_encoder(mr_cohort, tmp_path):
    script = (
        "import sys, heedmap; heedmap.inspect(sys.argv[1], out=sys.argv[2]); print(*sys.modules)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, mr_cohort / "scans", tmp_path], text=True
    )
    assert not {"torch", "transformers"} & set(output.split())
    manifest = pd.read_csv(tmp_path / "manifest.csv")
    assert " ".join(manifest) == "case source role patient site split"
    assert manifest["patient"].tolist() == [1, 1, 2, 2, 3, 3, 4, 4]
    assert manifest["site"].tolist() == [1] * 4 + [2] * 4
    assert set(manifest["role"]) == {"T1"}
    assert cv2.imread(tmp_path / "sheet.png").std() > 10


def test_predict_and_evaluate_reuse_training_series_and_uid_column(mr_cohort):
    scans, labels = mr_cohort / "scans", mr_cohort / "labels.csv"
    model = heedmap.train(scans, labels=labels, series="flair", **FAST_OPTIONS)
    results = heedmap.load(model.folder / "model").predict(scans)
    assert {len(case.where.score) for case in results.values()} == {4}
    assert len(model.predict(scans, series="T1")["s0"].where.score) == 6
    slice_names = results["s1"].where.geometry[0].slice_names
    slice_labels = pd.DataFrame({"uid": "1.2.2", "slice": slice_names, "tumor": [0, 1, 0, 0]})
    metrics = heedmap.evaluate(results.folder, labels=labels, slices=slice_labels)
    assert (metrics["cases"], metrics["patients"]) == (8, 4)
    assert metrics["mean"]["slice_auroc"]["value"] is not None
    output_bytes = b"".join(read_directory_contents(results.folder).values())
    assert PATIENT_IDENTIFIERS[0].encode() not in output_bytes


def test_edited_manifest_overrides_series_and_patients(mr_cohort):
    manifest = heedmap.inspect(mr_cohort / "scans", labels=mr_cohort / "labels.csv").manifest
    edited_manifest = manifest.assign(role="FLAIR", patient=list("abcdefgh"))
    model = heedmap.train(mr_cohort / "scans", labels=edited_manifest, **FAST_OPTIONS)
    assert heedmap.Results(model.validation).metrics["patients"] == 8
    assert len(model.predict(mr_cohort / "scans")["s0"].where.score) == 4


@layouts.parametrize_public_layouts
def test_train_gives_same_model_from_manifest_as_from_table(tmp_path, layout, options):
    cases, table = layout(tmp_path)
    options = {name: tmp_path / value for name, value in options.items()}
    heedmap.inspect(cases, labels=table, out=tmp_path / "inspected", **options)
    manifest_path = tmp_path / "inspected" / "manifest.csv"
    has_features = layout in (layouts.write_clam_dataset, layouts.write_stamp_dataset)
    training_options = {"epochs": 1} if has_features else FAST_OPTIONS
    expected = heedmap.train(cases, labels=table, **options, **training_options)
    actual = heedmap.train(cases, labels=manifest_path, **training_options)
    assert actual.get_identity()["id"] == expected.get_identity()["id"]
    assert actual.intake.reading_spec == expected.intake.reading_spec
    metrics = heedmap.evaluate(actual.validation, labels=manifest_path)
    assert metrics["mean"] == heedmap.Results(expected.validation).metrics["mean"]


def test_manifest_escapes_formulas_and_round_trips_through_spreadsheet(tmp_path):
    bags = tmp_path / "bags"
    table = write_bags(tmp_path, 12).assign(fold=[0, 0, 1, 1] * 3)
    table = table.rename(columns={"label": "=site"})
    for index, case_id in enumerate(table["slide_id"]):
        (bags / f"{case_id}.h5").rename(bags / f"-{index}.h5")
    table["slide_id"] = [f"-{index}" for index in range(12)]
    heedmap.inspect(bags, labels=table, findings="=site", splits="fold", out=tmp_path / "inspected")
    text = (tmp_path / "inspected" / "manifest.csv").read_text()
    assert ",'=site" in text and "\n'-0,'-0.h5," in text
    (tmp_path / "excel.csv").write_text("\ufeff" + text.replace(",", ";").replace("case;", "Case;"))
    model = heedmap.train(bags, labels=tmp_path / "excel.csv", epochs=1)
    assert model.findings == ("=site",)
    folds_by_case = heedmap.Results(model.validation).predictions.groupby("case")["fold"].first()
    assert folds_by_case[table["slide_id"]].tolist() == table["fold"].tolist()


@pytest.mark.parametrize(
    ("edit_manifest", "message"),
    [
        (lambda manifest: manifest.assign(source="bag000.h5"), "listed twice"),
        (lambda manifest: manifest.assign(case="one"), "different labels"),
        (lambda manifest: manifest.assign(source="nonexistent"), "none of its sources"),
        (lambda manifest: manifest.drop(columns="label"), "no labels"),
        (lambda manifest: manifest.assign(split=["train"] * 11 + ["tset"]), "tset"),
    ],
)
def test_train_rejects_invalid_manifest(tmp_path, edit_manifest, message):
    table = write_bags(tmp_path, 12)
    manifest = heedmap.inspect(tmp_path / "bags", labels=table).manifest
    with pytest.raises(heedmap.HeedmapError, match=message):
        heedmap.train(tmp_path / "bags", labels=edit_manifest(manifest))


def write_two_view_studies(radiographs, root, format_path):
    """Copy the radiographs as 24 studies of two views, and return their table.

    `format_path(study_id, image_index)` returns an image's path relative to `root`.
    """
    table = pd.read_csv(radiographs / "labels.csv")
    table["study"] = [f"s{index // 2:02}" for index in range(48)]
    table["path"] = [format_path(study_id, index) for index, study_id in enumerate(table["study"])]
    for filename, path in zip(table["image"], table["path"], strict=True):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(radiographs / "images" / filename, root / path)
    return table[["study", "path", "spot"]]


@pytest.mark.parametrize("pattern", ["{0}/view{1}.png", "{0}/{1}/image.png", "{0}_view{1}.png"])
def test_predict_groups_files_as_in_training(radiographs, tmp_path, pattern):
    table = write_two_view_studies(
        radiographs, tmp_path, lambda study_id, index: pattern.format(study_id, index % 2)
    )
    results = heedmap.train(tmp_path, labels=table, **FAST_OPTIONS).predict(tmp_path)
    assert list(results) == table["study"].unique().tolist()
    assert {len(case.where.geometry) for case in results.values()} == {2}
    for columns in (["path", "spot"], ["study", "spot"], ["study", "path", "spot"]):
        assert heedmap.evaluate(results, labels=table[columns])["cases"] == 24


def test_table_only_grouping_reuses_cache_and_requires_table_in_predict(
    radiographs, tmp_path, caplog
):
    images = tmp_path / "images"
    table = write_two_view_studies(
        radiographs, images, lambda _, index: f"{index * 7919 % 1000}.png"
    )
    heedmap.embed(images, layer=1, size=56)
    model = heedmap.train(images, labels=table, **FAST_OPTIONS)
    assert "24 of 24 cases are in the cache" in caplog.text
    with pytest.raises(heedmap.HeedmapError, match="--table"):
        model.predict(images)
    assert len(model.predict(images, table=table)) == 24
    assert len(model.predict(images, table=table, id="path")) == 48


def test_predict_does_not_group_images_that_were_separate_in_training(radiographs):
    table = pd.read_csv(radiographs / "labels.csv").rename(columns={"image": "path"})
    model = heedmap.train(radiographs / "images", labels=table, **FAST_OPTIONS)
    assert len(model.predict(radiographs / "images", table=table)) == 48


def test_evaluate_reuses_blank_and_uncertain_options(tmp_path):
    table = write_bags(tmp_path, 20).astype({"label": object})
    table.loc[[0, 2], "label"] = None
    table.loc[[1], "label"] = -1
    model = heedmap.train(
        tmp_path / "bags", labels=table, blank="negative", uncertain="positive", epochs=1
    )
    for results in (model.validation, model.predict(tmp_path / "bags")):
        counts = heedmap.evaluate(results, labels=table)["findings"]["label"]
        assert (counts["positives"], counts["negatives"]) == (10, 10)
    counts = heedmap.evaluate(results, labels=table, blank="unknown")["findings"]["label"]
    assert counts["negatives"] == 8


def test_slice_labels_of_single_file_volume_are_zero_based(tmp_path):
    case_ids = [f"s{index}" for index in range(8)]
    for seed, case_id in enumerate(case_ids):
        write_nifti_scan(tmp_path / "scans" / f"{case_id}.nii", create_noisy_volume(seed, 5))
    labels = pd.Series([0, 1] * 4, case_ids, name="bleed")
    model = heedmap.train(tmp_path / "scans", labels=labels, **FAST_OPTIONS)
    results = heedmap.Results(model.validation)
    top_slice = results["s1"].where.score.argmax()
    slice_labels = pd.DataFrame({"id": "s1", "slice": range(5), "bleed": np.arange(5) == top_slice})
    metrics = heedmap.evaluate(results, labels=labels, slices=slice_labels)
    assert metrics["mean"]["slice_auroc"]["value"] == 1
    with pytest.raises(heedmap.HeedmapError, match="counts slices from 1"):
        heedmap.evaluate(results, labels=labels, slices=slice_labels.assign(slice=range(1, 6)))


@pytest.mark.parametrize(("original_count", "copy_count"), [(1, 4), (1, 20), (12, 5)])
def test_train_keeps_near_duplicates_in_one_fold(radiographs, original_count, copy_count):
    generator = np.random.default_rng(0)
    images, labels = {}, {}
    paths = sorted((radiographs / "images").iterdir())[: 12 if original_count > 1 else 40]
    for index, path in enumerate(paths):
        image = cv2.imread(path, cv2.IMREAD_GRAYSCALE)
        for copy_index in range(copy_count + 1 if index < original_count else 1):
            noise = generator.random(image.shape) < 0.02
            case_id = f"{index}-{copy_index}"
            images[case_id] = image + noise
            labels[case_id] = index // 2 % 2
    model = heedmap.train(images, labels=labels, epochs=1, **FAST_ENCODER_OPTIONS)
    predictions = heedmap.Results(model.validation).predictions
    original_ids = predictions["case"].str.partition("-")[0]
    assert predictions.groupby(original_ids)["fold"].nunique().max() == 1
    assert predictions["group"].nunique() == len(images) - original_count * copy_count


def test_evaluate_keeps_previous_annotations_unless_replaced(radiographs, radiograph_model):
    results = radiograph_model.predict(radiographs / "images")
    labels = radiographs / "labels.csv"
    expected_metrics = heedmap.evaluate(results, labels=labels, boxes=radiographs / "boxes.csv")
    expected_report = results.report.read_bytes()
    assert heedmap.evaluate(results.folder, labels=labels) == expected_metrics
    assert results.report.read_bytes() == expected_report
    corner_boxes = pd.read_csv(radiographs / "boxes.csv").assign(xmin=0, ymin=0, xmax=1, ymax=1)
    metrics = heedmap.evaluate(results, labels=labels, boxes=corner_boxes)
    assert metrics["mean"]["pointing"]["value"] == 0


def test_evaluate_keeps_metrics_of_findings_absent_from_table(tmp_path):
    table = write_bags(tmp_path, 20).rename(columns={"label": "a"}).assign(b=[0, 0, 1, 1] * 5)
    model = heedmap.train(tmp_path / "bags", labels=table, epochs=1)
    expected = heedmap.Results(model.validation).metrics
    actual = heedmap.evaluate(model.folder, labels=table.drop(columns="b"))
    assert actual["findings"] == expected["findings"]


def test_outputs_contain_no_absolute_path_of_failed_case(tmp_path):
    labels = save_table(write_bags(tmp_path, 20), tmp_path / "labels.csv")
    bags, run_directory = tmp_path / "bags", tmp_path / "run"
    (bags / "bag000.h5").write_bytes(b"corrupt")
    (bags / "bag001.h5").unlink()
    (bags / "bag001.h5").symlink_to(tmp_path / "missing.h5")
    with h5py.File(bags / "bag002.h5", "r+") as file:
        file["features"][0, 0] = np.nan
    assert run_cli("train", bags, "--labels", labels, "--out", run_directory).returncode == 1
    results = heedmap.predict(run_directory, bags, out=tmp_path / "results")
    expected_prefixes = [f"bag00{index}.h5:" for index in range(3)]
    assert [reason[:10] for _, reason in results.failed] == expected_prefixes
    for content in (*read_directory_contents(run_directory).values(), results.report.read_bytes()):
        assert bytes(tmp_path) not in content
