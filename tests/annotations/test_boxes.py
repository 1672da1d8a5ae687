"""Units and plausibility of boxes."""

import numpy as np
import pandas as pd
import pytest

from heedmap.utils.errors import HeedmapError
from tests.annotations.builders import load_annotations, write_images

CORNERS = "xmin ymin xmax ymax"


def load_boxes(tmp_path, rows, header=CORNERS, shape=(48, 64)):
    table = pd.DataFrame(rows, columns=header.split()).assign(image="a")
    return load_annotations(write_images(tmp_path, shape=shape), boxes=table).boxes["a"]["mass"]


@pytest.mark.parametrize(
    ("header", "row"),
    [(CORNERS, [0.25, 0.5, 0.75, 1]), ("left top width height", [0.25, 0.5, 0.5, 0.5])],
)
def test_read_annotations_scales_fractional_boxes(tmp_path, header, row):
    assert load_boxes(tmp_path, [row], header).tolist() == [[16, 24, 48, 48, 0]]


@pytest.mark.parametrize("row", [[0, 0, 1, 1], [-5, -5, 20, 20], [50, 40, 70, 52], [0, 0, 64, 48]])
def test_read_annotations_keeps_plausible_pixel_boxes(tmp_path, row):
    assert load_boxes(tmp_path, [row]).tolist() == [[*row, 0]]


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("x y w h", [[0.5, 0.5, 0.2, 0.2]], "may be the center"),
        (CORNERS, [[5, 5, 5, 5]], "at least one pixel"),
        (CORNERS, [[5, 5, 30, 5]], "at least one pixel"),
        (CORNERS, [[5, 5, 30, 30], [0.1, 0.1, 0.6, 0.6]], "at least one pixel"),
        (CORNERS, [[70, 5, 90, 30]], "within the 64 × 48 pixels"),
        (CORNERS, [[60, 5, 200, 30]], "within the 64 × 48 pixels"),
        (CORNERS, [[-20, 5, 0, 30]], "within the 64 × 48 pixels"),
    ],
)
def test_read_annotations_rejects_implausible_boxes(tmp_path, header, rows, message):
    with pytest.raises(HeedmapError, match=message):
        load_boxes(tmp_path, rows, header)


def test_read_annotations_rejects_boxes_in_percent(tmp_path):
    rows = np.add([10, 20, 50, 60], 5 * np.arange(6)[:, None])
    assert len(load_boxes(tmp_path, rows, shape=(128, 128))) == 6
    assert len(load_boxes(tmp_path, 2 * rows, shape=(512, 512))) == 6
    with pytest.raises(HeedmapError, match="suggests percentages"):
        load_boxes(tmp_path, rows, shape=(512, 512))
