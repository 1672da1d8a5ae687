"""Annotating cases in the report, and training on the exported tables."""

import numpy as np
import pandas as pd
import pytest

import heedmap
from heedmap.data.prediction import Peak
from tests.cohorts import FAST_ENCODER_OPTIONS
from tests.report import cohorts
from tests.report.browser import (
    download_file,
    locate_annotation_box,
    open_case,
    read_caption,
    wait_for_render,
)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        page.locator('#case[aria-busy="false"]').wait_for(state="attached")


def read_validation_labels(model):
    return heedmap.Results(model.folder / "validation").predictions.set_index("case")["label"]


def test_train_accepts_exported_boxes_and_corrected_label(
    page, radiograph_model, radiographs, tmp_path
):
    page.goto(heedmap.Results(radiograph_model.folder / "validation").report.as_uri())
    page.get_by_role("button", name="Annotate cases").click()
    wait_for_render(page)
    press_keys(page, *["a", "ArrowRight"] * 10)
    corrected_case_id = page.locator("#case-id").inner_text()
    press_keys(page, "n", "Escape")
    page.reload()
    assert "You have annotated 11 cases" in page.locator("#annotation-status").inner_text()
    labels_path = download_file(page, "labels.csv", tmp_path)
    boxes_path = download_file(page, "boxes.csv", tmp_path)

    expected_boxes = pd.read_csv(radiographs / "boxes.csv", index_col="image")
    for case_id, _, *actual in pd.read_csv(boxes_path).to_numpy():
        expected = expected_boxes.loc[f"{case_id}.png"].to_numpy()[1:]
        assert (actual[:2] < expected[2:]).all() and (actual[2:] > expected[:2]).all()  # Overlap.
    assert "secret" not in labels_path.read_text()
    retrained_model = heedmap.train(
        radiographs / "images",
        labels=labels_path,
        boxes=boxes_path,
        out=tmp_path / "retrained",
        **FAST_ENCODER_OPTIONS,
    )
    old_labels = read_validation_labels(radiograph_model)
    new_labels = read_validation_labels(retrained_model)[old_labels.index]
    assert old_labels.index[old_labels != new_labels].tolist() == [corrected_case_id]
    assert heedmap.Results(retrained_model.validation).metrics["patients"] == 24
    page.goto((tmp_path / "retrained" / "validation" / "index.html").as_uri())
    assert "10 cases" in page.locator("#cohort").inner_text()


def test_box_is_drawn_by_mouse_or_keyboard_and_persists(page, all_kinds_results, tmp_path):
    open_case(page, all_kinds_results, "image")
    canvas_box = page.locator("#main-pane canvas").bounding_box()
    scale = canvas_box["width"] / 1200
    center_y = canvas_box["y"] + canvas_box["height"] / 2
    press_keys(page, "b")
    page.mouse.move(canvas_box["x"] + 100 * scale, center_y - 100 * scale)
    page.mouse.down()
    page.mouse.move(canvas_box["x"] + 300 * scale, center_y + 50 * scale)
    page.mouse.up()
    page.reload()
    wait_for_render(page)
    assert locate_annotation_box(page, 1200) == pytest.approx((100, 100, 300, 250), abs=4)
    press_keys(page, "Delete")
    assert locate_annotation_box(page, 1200) is None
    press_keys(page, "b", "ArrowRight", "Shift+ArrowDown", "Enter", "Escape")
    actual = pd.read_csv(download_file(page, "boxes.csv", tmp_path)).to_numpy().tolist()
    expected = [["image", "Effusion", 600, 100, 800, 300], ["image", "Mass", 534, 116, 702, 302]]
    assert actual == expected


def test_slice_export_preserves_labels_and_escapes_case_id(page, tmp_path):
    evidence, previews = cohorts.create_volume_evidence()
    peaks = (Peak(0, 84, 8, 7, 0.8), Peak(0, 36, 40, 2, 0.4))
    case_id = '=1+1, "a"'
    prediction = cohorts.create_prediction(case_id, [0.9, 0.1], evidence, peaks=peaks)
    open_case(page, cohorts.write_results(tmp_path, [(prediction, previews)]), case_id)
    press_keys(page, "a", "ArrowDown")
    page.get_by_text("Slice 8").first.wait_for()
    press_keys(page, "s")
    assert read_caption(page).endswith("annotated")
    press_keys(page, "Escape")
    table = pd.read_csv(download_file(page, "slices.csv", tmp_path))
    assert set(table["id"]) == {f"'{case_id}"} and set(table["Effusion"]) == {"?"}
    assert np.flatnonzero(table["Mass"]).tolist() == [7, 8]
