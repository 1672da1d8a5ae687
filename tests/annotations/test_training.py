"""Use of annotations in training and in evaluation."""

import cv2
import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import heedmap
from tests.cohorts import (
    FAST_ENCODER_OPTIONS,
    IMAGE_HEIGHT,
    IMAGE_WIDTH,
    create_radiograph,
    run_cli,
    write_bags,
)
from tests.io.builders import create_phantom, write_nifti_scan, write_series

pytestmark = pytest.mark.slow

FAST_VOLUME_OPTIONS = {"layer": 1, "size": 56, "folds": 2, "epochs": 2}


@pytest.fixture(scope="module")
def shortcut_dataset():
    """Images, labels and boxes. Each positive has a dark spot and a more salient corner tag."""
    rng = np.random.default_rng(0)
    images, boxes = {}, []
    for index in range(40):
        image = images[f"f{index}"] = create_radiograph(rng)
        if index % 2:
            x, y = rng.integers([50, 50], [IMAGE_WIDTH - 15, IMAGE_HEIGHT - 15]).tolist()
            cv2.circle(image, (x, y), 6, int(image[y, x]) - 25, -1)
            image[2:14, 2:38:4] = 255
            boxes.append((f"f{index}", x - 16, y - 14, x + 16, y + 14))
    labels = pd.DataFrame({"id": list(images), "spot": np.arange(40) % 2})
    return images, labels, pd.DataFrame(boxes, columns=["id", "xmin", "ymin", "xmax", "ymax"])


@pytest.fixture(scope="module")
def baseline_model(shortcut_dataset):
    """A model trained without annotations."""
    images, labels, _ = shortcut_dataset
    return heedmap.train(images, labels=labels, **FAST_ENCODER_OPTIONS)


def test_boxes_move_heatmap_from_shortcut_to_finding(shortcut_dataset, baseline_model, tmp_path):
    images, labels, boxes = shortcut_dataset
    box_model = heedmap.train(images, labels=labels, boxes=boxes[:8], **FAST_ENCODER_OPTIONS)
    assert "annotations of 8 cases (spot 8)" in (box_model.validation / "index.html").read_text()
    assert "pointing" in heedmap.Results(box_model.validation).metrics["mean"]
    before, after = (
        heedmap.evaluate(model.validation, labels=labels, boxes=boxes[8:])["mean"]["pointing"]
        for model in (baseline_model, box_model)
    )
    assert before["value"] < 0.2 and after["value"] > 0.8 > after["blind"] == before["blind"]
    box_model.save(tmp_path / "saved")
    actual = heedmap.load(tmp_path / "saved").predict(images).predictions
    expected = box_model.predict(images).predictions
    pd.testing.assert_frame_equal(actual, expected)


def test_fold_ignores_annotations_of_its_test_patients(shortcut_dataset, baseline_model):
    images, labels, boxes = shortcut_dataset
    before = heedmap.Results(baseline_model.validation).predictions
    test_boxes = boxes[boxes["id"].isin(before.query("fold == 2")["case"])]
    model = heedmap.train(images, labels=labels, boxes=test_boxes, **FAST_ENCODER_OPTIONS)
    after = heedmap.Results(model.validation).predictions
    pd.testing.assert_frame_equal(after.query("fold == 2"), before.query("fold == 2"))
    assert not after.query("fold == 1").equals(before.query("fold == 1"))


def test_boxes_calibrate_peak_confidence_to_hit_rate(radiographs):
    true_boxes = pd.read_csv(radiographs / "boxes.csv")
    corners = np.random.default_rng(0).integers(0, 100, (len(true_boxes), 2))
    random_columns = zip(true_boxes.columns[2:], [*corners.T, *corners.T + 15], strict=True)
    random_boxes = true_boxes.assign(**dict(random_columns))
    mean_confidences = []
    for boxes in (true_boxes, random_boxes):
        model = heedmap.train(
            radiographs / "images",
            labels=radiographs / "labels.csv",
            boxes=boxes,
            **FAST_ENCODER_OPTIONS,
        )
        results = heedmap.Results(model.validation)
        actual = results.predictions.query("label == 1")["peak_confidence"].mean()
        expected = results.metrics["mean"]["pointing"]["value"]
        assert actual == pytest.approx(expected, abs=0.2)
        mean_confidences.append(actual)
    assert mean_confidences[0] - mean_confidences[1] > 0.5


def test_mask_metrics_match_reference_pointing_and_dice(radiographs, radiograph_model, tmp_path):
    results = heedmap.Results(radiograph_model.validation)
    radiograph_model.save(tmp_path / "run")
    (tmp_path / "masks" / "Spot").mkdir(parents=True)
    hits, dice_scores = [], []
    for name, _, left, top, *_ in pd.read_csv(radiographs / "boxes.csv").to_numpy():
        mask = np.zeros((IMAGE_HEIGHT, IMAGE_WIDTH), np.uint8)
        cv2.circle(mask, (left + 22, top + 18), 10, 1, -1)
        cv2.imwrite(tmp_path / "masks" / "Spot" / name.replace(".", "_mask."), mask)
        case = results[name[:-4]]
        hits.append(mask[int(case.peaks[0].y), int(case.peaks[0].x)])
        score_map = case.where.score.reshape(8, 8)
        threshold = (np.median(score_map) + score_map.max()) / 2
        predicted_mask = cv2.resize(score_map, (IMAGE_WIDTH, IMAGE_HEIGHT)) >= threshold
        dice_scores.append(2 * (predicted_mask * mask).sum() / (predicted_mask.sum() + mask.sum()))
    cv2.imwrite(tmp_path / "masks" / "xray-0-000.png", mask)  # This case is negative.
    command = ["evaluate", tmp_path / "run", "--labels", radiographs / "labels.csv"]
    for mask_arguments in (["--masks", tmp_path / "masks"], []):
        assert ", prior baseline 0." in run_cli(*command, *mask_arguments).stdout
        metrics = heedmap.Results(tmp_path / "run").metrics["findings"]["spot"]
        assert metrics["pointing"]["value"] == pytest.approx(np.mean(hits))
        assert metrics["dice"]["value"] == pytest.approx(np.mean(dice_scores))
        assert 2 * metrics["dice"]["blind"] < metrics["dice"]["value"]


def test_prior_baseline_is_perfect_for_identical_boxes(shortcut_dataset, baseline_model):
    _, labels, boxes = shortcut_dataset
    identical_boxes = boxes.assign(xmin=100, ymin=80, xmax=130, ymax=110)
    metrics = heedmap.evaluate(baseline_model.validation, labels=labels, boxes=identical_boxes)
    pointing = metrics["mean"]["pointing"]
    assert (pointing["value"], pointing["blind"]) == (0, 1)


def test_boxes_refer_to_one_image_of_multi_image_case(tmp_path):
    rng = np.random.default_rng(0)
    boxes = []
    for index in range(24):
        directory = tmp_path / "images" / f"p{index}"
        directory.mkdir(parents=True)
        normal_view, spot_view = ("front", "side") if index % 4 < 2 else ("side", "front")
        spot_center = (50, 70) if index % 2 else None
        cv2.imwrite(directory / f"{normal_view}.png", create_radiograph(rng))
        cv2.imwrite(directory / f"{spot_view}.png", create_radiograph(rng, spot_center))
        if spot_center:
            boxes.append((f"p{index}/{spot_view}.png", 25, 45, 75, 95))
    labels = pd.DataFrame({"id": [f"p{index}" for index in range(24)], "spot": np.arange(24) % 2})
    box_table = pd.DataFrame(boxes, columns=["image", "xmin", "ymin", "xmax", "ymax"])
    model = heedmap.train(
        tmp_path / "images", labels=labels, boxes=box_table, folds=2, **FAST_ENCODER_OPTIONS
    )
    results = heedmap.Results(model.validation)
    assert results.metrics["mean"]["pointing"]["value"] == 1
    peak_sources = results.predictions.set_index("case")["peak_source"]
    assert (peak_sources["p1"], peak_sources["p3"]) == (1, 0)
    for invalid_columns, message in [
        ({"image": "p1"}, "expected the id of one image"),
        ({"xmin": 160, "xmax": 400}, "expected a box within"),
    ]:
        with pytest.raises(heedmap.HeedmapError, match=message):
            heedmap.evaluate(results, labels=labels, boxes=box_table.assign(**invalid_columns))


@pytest.fixture(scope="module")
def volume_run(tmp_path_factory):
    """The validation directory, labels and input directory of a model of eight volumes."""
    root = tmp_path_factory.mktemp("scans")
    for index in range(8):
        volume = create_phantom(seed=index)
        if index == 1:
            write_series(root / "s1", volume)
        else:
            write_nifti_scan(root / f"s{index}.nii.gz", volume)
    labels = pd.DataFrame({"id": [f"s{index}" for index in range(8)], "bleed": np.arange(8) % 2})
    return heedmap.train(root, labels=labels, **FAST_VOLUME_OPTIONS).validation, labels, root


@pytest.mark.parametrize("case_id", ["s1", "s3"])
@pytest.mark.parametrize("mask_format", ["LPS", "RAS", "IAL", "slices"])
@pytest.mark.parametrize("is_on_peak", [True, False])
def test_volume_mask_aligns_with_scan_in_each_format(
    volume_run, tmp_path, case_id, mask_format, is_on_peak
):
    results, labels, _ = volume_run
    prediction = heedmap.Results(results)[case_id]
    peak = prediction.peaks[0]
    mask = np.zeros((6, 32, 40), np.int16)
    slice_index = int(peak.slice) if is_on_peak else 5 - int(peak.slice)
    mask[slice_index, int(peak.y), int(peak.x)] = 1
    if mask_format == "slices":
        name = prediction.where.geometry[0].slice_names[slice_index]
        (tmp_path / case_id).mkdir()
        cv2.imwrite(tmp_path / case_id / f"{name}.png", mask[slice_index].astype(np.uint8))
    else:
        write_nifti_scan(tmp_path / f"{case_id}.nii.gz", mask, axes=mask_format)
    metrics = heedmap.evaluate(results, labels=labels, masks=tmp_path)["findings"]["bleed"]
    assert metrics["pointing"]["value"] == is_on_peak == (metrics["slice_auroc"]["value"] == 1)


def test_train_uses_masks_and_slice_labels_of_volumes(volume_run, tmp_path):
    _, labels, root = volume_run
    mask = np.zeros((6, 32, 40), np.int16)
    mask[4, 8:16, 20:30] = 1
    for case_id in ("s1", "s3"):
        write_nifti_scan(tmp_path / f"{case_id}.nii.gz", mask)
    slices = pd.DataFrame({"id": ["s5", "s7"], "slice": 4, "bleed": 1})
    options = FAST_VOLUME_OPTIONS | {"folds": 4, "epochs": 30}
    model = heedmap.train(root, labels=labels, masks=tmp_path, slices=slices, **options)
    results = heedmap.Results(model.validation)
    assert "annotations of 4 cases" in " ".join(results.info.notes)
    assert results.predictions["peak_slice"].mode()[0] == 4


def test_evaluate_rejects_invalid_masks(volume_run, tmp_path):
    results, labels, _ = volume_run

    def assert_rejected(name, message, write_mask):
        path = tmp_path / message / name
        path.parent.mkdir(parents=True)
        write_mask(path)
        with pytest.raises(heedmap.HeedmapError, match=message):
            heedmap.evaluate(results, labels=labels, masks=tmp_path / message)

    def make_image_writer(shape, value=1):
        return lambda path: cv2.imwrite(path, np.full(shape, value, np.uint8))

    misaligned_mask = nib.Nifti1Image(np.ones((40, 32, 6), np.uint8), np.eye(4))
    assert_rejected("s3.nii.gz", "not aligned with its scan", misaligned_mask.to_filename)
    assert_rejected("s3/1.png", "Save it at the scan's size", make_image_writer((40, 32)))
    assert_rejected("s3/6.png", "expected the name of a slice", make_image_writer((32, 40)))
    assert_rejected("other/1.png", "expected masks named after cases", make_image_writer((32, 40)))
    assert_rejected("s3/1.png", "every mask is empty", make_image_writer((32, 40), 0))
    assert_rejected("s3.nii.gz", "s3.nii.gz", lambda path: path.write_bytes(b"corrupt"))


def test_train_rejects_unusable_annotations(shortcut_dataset, tmp_path):
    images, labels, boxes = shortcut_dataset
    for options, message in [
        ({"slices": boxes}, "--slices: expected volume cases"),
        ({"masks": tmp_path / "none"}, "no such file or directory"),
        ({"boxes": boxes[:1].assign(id="f0")}, "no annotation is usable for training"),
    ]:
        with pytest.raises(heedmap.HeedmapError, match=message):
            heedmap.train(images, labels=labels, **options, **FAST_ENCODER_OPTIONS)


def test_train_uses_polygons_to_localize_tiles(tmp_path):
    labels = write_bags(tmp_path, 30, effect_size=3)
    (tmp_path / "outlines").mkdir()
    ring = [[0, 768], [256, 768], [256, 1536], [0, 1536], [0, 768]]
    for name in labels.query("label == 1")["slide_id"][:6]:
        content = f'{{"type": "Polygon", "coordinates": [{ring}]}}'
        (tmp_path / "outlines" / f"{name}.geojson").write_text(content)
    model = heedmap.train(tmp_path / "bags", labels=labels, outlines=tmp_path / "outlines")
    results = heedmap.Results(model.validation)
    assert "annotations of 6 cases" in " ".join(results.info.notes)
    assert results.metrics["mean"]["tile_auroc"]["blind"] == 0.5
    assert results.predictions.query("label == 1")["peak_y"].between(768, 1536).mean() > 0.9
