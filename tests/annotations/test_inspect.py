"""Annotations on the contact sheet of `inspect`."""

import importlib

import numpy as np
import pandas as pd
import pytest

import heedmap
from tests.annotations.builders import create_mask, write_images
from tests.cohorts import write_bags
from tests.io import pyramids
from tests.io.builders import create_phantom, write_image, write_nifti_scan

BOXES = pd.DataFrame({"image": ["c1"], "xmin": 20, "ymin": 10, "xmax": 44, "ymax": 30})
LABELS = pd.DataFrame({"id": [f"c{index}" for index in range(40)], "mass": np.arange(40) % 2})


@pytest.fixture
def thumbnails(monkeypatch):
    """The thumbnails that `inspect` passes to the contact sheet."""
    recorded_thumbnails = []
    monkeypatch.setattr(
        importlib.import_module("heedmap.commands.inspect"),
        "write_contact_sheet",
        lambda _, images: recorded_thumbnails.extend(images),
    )
    return recorded_thumbnails


def find_contour_bounds(thumbnail):
    """Return xmin, ymin, xmax, ymax of the annotation color, as fractions of the image."""
    rows, columns = np.nonzero((thumbnail.image == (74, 222, 128)).all(2))
    height, width = thumbnail.image.shape[:2]
    return np.divide([columns.min(), rows.min(), columns.max(), rows.max()], [width, height] * 2)


@pytest.mark.parametrize("labels", [LABELS, None], ids=["labeled", "unlabeled"])
@pytest.mark.parametrize("option", ["boxes", "masks"])
def test_inspect_draws_annotated_image(tmp_path, thumbnails, caplog, option, labels):
    scans = write_images(tmp_path / "scans", LABELS["id"])
    values = {"boxes": BOXES, "masks": write_image(tmp_path / "c1.png", create_mask()[::2, ::2])}
    heedmap.inspect(scans, labels=labels, **{option: values[option]})
    assert "Annotated: 1 case" in caplog.text
    assert thumbnails[0].case_id == "c1"
    expected = [20 / 64, 10 / 48, 44 / 64, 30 / 48]
    assert find_contour_bounds(thumbnails[0]) == pytest.approx(expected, abs=0.03)


def test_inspect_draws_annotated_slices(tmp_path, thumbnails):
    for case_id in LABELS["id"][:4]:
        write_nifti_scan(tmp_path / f"scans/{case_id}.nii.gz", create_phantom())
    mask = np.zeros((6, 32, 40), np.uint8)
    mask[1, 9, 9] = mask[4, 8:16, 20:30] = 1
    heedmap.inspect(
        tmp_path / "scans",
        labels=LABELS[:4],
        masks=write_nifti_scan(tmp_path / "c1.nii.gz", mask),
        slices=pd.DataFrame({"id": "c3", "slice": [1, 2], "mass": [0, 1]}),
    )
    actual = [thumbnail[:2] for thumbnail in thumbnails[:2]]
    assert actual == [("c1", "Slice 4, mass"), ("c3", "Slice 2, mass")]
    assert find_contour_bounds(thumbnails[0]) == pytest.approx([0.5, 0.25, 0.75, 0.5], abs=0.03)
    assert find_contour_bounds(thumbnails[1]) == pytest.approx([0, 0, 1, 1], abs=0.01)


@pytest.mark.slow
def test_inspect_draws_outlines_on_slide(tmp_path, thumbnails):
    pyramids.write_slide_cohort(tmp_path, pyramids.create_synthetic_tissue(), 2, seed=1)
    heedmap.inspect(tmp_path / "slides", outlines=tmp_path / "outlines")
    assert thumbnails[0].case_id == "slide-001"
    left, top, right, bottom = find_contour_bounds(thumbnails[0])
    assert left < right and top < bottom


def test_inspect_checks_annotations_of_features(tmp_path, caplog):
    labels = write_bags(tmp_path, 6)
    boxes = BOXES.assign(image=labels.query("label == 1")["slide_id"].iloc[0])
    heedmap.inspect(tmp_path / "bags", labels=labels, boxes=boxes)
    assert "Annotated: 1 case of label." in caplog.text
    with pytest.raises(heedmap.HeedmapError, match="expected a box within"):
        heedmap.inspect(tmp_path / "bags", labels=labels, boxes=boxes.assign(xmax=10**6))


def test_inspect_lists_unreadable_annotated_case_as_failed(tmp_path):
    scans = write_images(tmp_path / "scans", LABELS["id"])
    (scans / "c1.png").write_bytes((scans / "c1.png").read_bytes()[:60])
    boxes = pd.concat([BOXES, BOXES.assign(image="c3")])
    result = heedmap.inspect(scans, labels=LABELS, boxes=boxes)
    assert [failure.case for failure in result.failed] == ["c1"]
    assert (result.folder / "sheet.png").exists()


def test_inspect_rejects_unusable_annotations(tmp_path):
    scans = write_images(tmp_path / "scans", LABELS["id"])
    for options, message in [
        ({"boxes": BOXES.assign(xmax=20)}, "at least one pixel"),
        ({"boxes": BOXES.assign(image="c0")}, "that its case is labeled with"),
        ({"outlines": tmp_path}, "--outlines: expected slide cases"),
    ]:
        with pytest.raises(heedmap.HeedmapError, match=message):
            heedmap.inspect(scans, labels=LABELS, **options)
