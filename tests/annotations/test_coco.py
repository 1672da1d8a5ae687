import json
from itertools import groupby

import numpy as np
import pytest
import shapely

from heedmap.annotations.coco_segmentation import decode_rle, rasterize_polygon
from heedmap.utils.errors import HeedmapError
from tests.annotations.builders import (
    HEIGHT,
    WIDTH,
    create_mask,
    decode_image,
    decode_volume,
    load_annotations,
    write_images,
)
from tests.io.builders import write_image

MASK = create_mask()
POLYGON = [[20, 10, 44, 10, 44, 30, 20, 30]]
COMPRESSED_COUNTS = (
    "Zn0d0l0000000000000000000000000000000000000000000000fm0"  # `MASK`, as pycocotools encodes it.
)


def encode_runs(mask):
    run_lengths = [len(list(run)) for _, run in groupby(mask.ravel("F"))]
    return [0, *run_lengths] if mask[0, 0] else run_lengths


SEGMENTATIONS = {
    "polygon": POLYGON,
    "two polygons": [[20, 10, 35, 10, 35, 30, 20, 30], [30, 10, 44, 10, 44, 30, 30, 30]],
    "RLE": {"size": [HEIGHT, WIDTH], "counts": encode_runs(MASK)},
    "compressed RLE": {"size": [HEIGHT, WIDTH], "counts": COMPRESSED_COUNTS},
}


def write_coco(directory, *annotations, categories=("Mass", "Effusion"), **image):
    content = {
        "images": [{"id": 7, "file_name": "x/a.jpg", "width": WIDTH, "height": HEIGHT} | image],
        "categories": [{"id": index, "name": name} for index, name in enumerate(categories, 1)],
        "annotations": [{"image_id": 7, "category_id": 1} | entry for entry in annotations],
    }
    (directory / "coco.json").write_text(json.dumps(content), encoding="utf-8-sig")
    return directory / "coco.json"


@pytest.fixture
def scans(tmp_path):
    return write_images(tmp_path / "scans")


@pytest.mark.parametrize("name", SEGMENTATIONS)
def test_coco_segmentation_gives_mask_and_box(tmp_path, scans, name):
    path = write_coco(tmp_path, {"segmentation": SEGMENTATIONS[name]})
    annotations = load_annotations(scans, masks=path, boxes=path)
    np.testing.assert_array_equal(decode_image(annotations), MASK)
    assert annotations.boxes["a"]["mass"].tolist() == [[20, 10, 44, 30, 0]]


def test_coco_categories_name_findings(tmp_path, scans, caplog):
    path = write_coco(
        tmp_path,
        {"segmentation": POLYGON},
        {"category_id": 2, "bbox": [0, 0, 8, 4], "segmentation": []},
        {"category_id": 3, "bbox": [50, 40, 8, 4]},
        categories=("Mass", "Effusion", "Pacemaker"),
    )
    annotations = load_annotations(scans, ("effusion", "mass"), masks=path, boxes=path)
    np.testing.assert_array_equal(decode_image(annotations), MASK)
    actual = decode_image(annotations, finding="effusion")
    np.testing.assert_array_equal(actual, create_mask(slice(4), slice(8)))
    assert annotations.boxes["a"]["effusion"].tolist() == [[0, 0, 8, 4, 0]]
    assert '"Pacemaker"' in caplog.text


def test_coco_boxes_are_scaled_from_declared_size(tmp_path, scans):
    path = write_coco(tmp_path, {"bbox": [40, 20, 48, 40]}, width=2 * WIDTH, height=2 * HEIGHT)
    assert load_annotations(scans, boxes=path).boxes["a"]["mass"].tolist() == [[20, 10, 44, 30, 0]]


def test_coco_masks_annotate_slices(tmp_path):
    write_images(tmp_path / "scans/a", ["1", "2", "3", "4", "5"])
    path = write_coco(tmp_path, {"segmentation": POLYGON}, file_name="a/4.png")
    actual = decode_volume(load_annotations(tmp_path / "scans", masks=path), (5, HEIGHT, WIDTH))
    assert actual.sum((1, 2)).tolist() == [0, 0, 0, MASK.sum(), 0]


@pytest.mark.parametrize(
    ("option", "annotation", "keywords", "message"),
    [
        ("boxes", {"bbox": [1, 2, 3]}, {}, "expected COCO JSON"),
        ("boxes", {"bbox": [0.1, 0.1, 0.5, 0.5]}, {}, "at least one pixel"),
        ("boxes", {"bbox": [30, 30, -9, -9]}, {}, "at least one pixel"),
        ("boxes", {"bbox": [1, 2, 3, 4], "image_id": 8}, {}, "declared image_id"),
        ("boxes", {"bbox": [1, 2, 3, 4]}, {"width": HEIGHT}, "aspect ratio"),
        ("boxes", {"bbox": [1, 2, 3, 4]}, {"file_name": "c.png"}, "whose file_name is a case"),
        ("boxes", {"bbox": [1, 2, 3, 4]}, {"categories": ["Hernia"]}, 'got "Hernia"'),
        ("boxes", {}, {}, "a bbox or a segmentation"),
        ("masks", {"segmentation": POLYGON}, {"categories": ["Hernia"]}, 'got "Hernia"'),
        ("masks", {"bbox": [1, 2, 3, 4]}, {}, "as --boxes"),
        ("masks", {"segmentation": [[1, 2, 3]]}, {}, "odd number"),
        ("masks", {"segmentation": [[0.1, 0.1, 0.5, 0.1, 0.5, 0.5]]}, {}, "at least one pixel"),
        ("masks", {"segmentation": [[90, 1, 99, 1, 99, 9]]}, {}, "within the 64 × 48"),
        ("masks", {"segmentation": {"size": [48, 64], "counts": [3, 4]}}, {}, "sum of 3072"),
        ("masks", {"segmentation": {"size": [64, 48], "counts": [3072]}}, {}, "RLE size"),
        ("masks", {"segmentation": {"size": [48, 64], "counts": [0, 3072]}}, {}, "covers 100%"),
    ],
)
def test_coco_reader_rejects_invalid_file(tmp_path, scans, option, annotation, keywords, message):
    path = write_coco(tmp_path, annotation, **keywords)
    with pytest.raises(HeedmapError, match=rf"coco\.json: .*{message}"):
        load_annotations(scans, **{option: path})


def test_read_masks_ignores_json_sidecar(tmp_path, scans):
    (tmp_path / "masks").mkdir()
    (tmp_path / "masks/dataset.json").write_text("{}")
    write_image(tmp_path / "masks/a.png", MASK)
    assert list(load_annotations(scans, masks=tmp_path / "masks").masks) == ["a"]


def test_decode_rle_reads_negative_deltas_from_pycocotools():
    expected = np.tri(9, 7, dtype=bool)
    np.testing.assert_array_equal(decode_rle("091O1O1O1O1O1O", 9, 7), expected)


@pytest.mark.parametrize("seed", range(10))
def test_decode_rle_inverts_run_length_encoding(seed):
    expected = np.random.default_rng(seed).random((7, 11)) < 0.4
    np.testing.assert_array_equal(decode_rle(encode_runs(expected), 7, 11), expected)


@pytest.mark.parametrize("seed", range(10))
def test_rasterize_polygon_matches_shapely(seed):
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    vertices = 20 + rng.uniform(3, 40, (12, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    y, x = np.indices((HEIGHT, WIDTH)) + 0.5
    expected = shapely.contains_xy(shapely.Polygon(vertices), x, y)
    np.testing.assert_array_equal(rasterize_polygon(vertices, HEIGHT, WIDTH), expected)
