from pathlib import Path

import numpy as np
import pytest

from heedmap.annotations import tables
from heedmap.data.case import Case, Source
from heedmap.utils.errors import HeedmapError
from tests.dataset.builders import NAN, write_table_text

BOX_HEADER = "image,finding,xmin,ymin,xmax,ymax\n"


def read_boxes(table, case_ids, findings):
    cases = [
        Case.from_source(case_id, Source("array", "image", Path(case_id), ()))
        for case_id in case_ids
    ]
    return tables.read_boxes(table, cases, findings)


def read_slice_labels(table, slice_names_by_id, findings):
    names_by_case = {Case(case_id, ()): names for case_id, names in slice_names_by_id.items()}
    return tables.read_slice_labels(table, names_by_case, findings)


@pytest.mark.parametrize(
    "text",
    [
        BOX_HEADER + "a.png,Infiltration,1.5,2,4,6",
        "image;label;x;y;width;height\na;infiltration;1,5;2;2,5;4",
        "Image Index,Finding Label,Bbox [x,y,w,h],,,\na.png,Infiltrate,1.5,2,2.5,4,,,",
        "image_id,class_name,class_id,x_min,y_min,x_max,y_max\n"
        "a,Infiltration,6,1.5,2,4,6\nb,No finding,14,,,,",
    ],
)
def test_read_boxes_converts_each_column_format_to_corners(tmp_path, text):
    boxes = read_boxes(write_table_text(tmp_path, text), ["x/a", "b"], ["Mass", "Infiltration"])
    assert list(boxes) == ["x/a"]
    assert list(boxes["x/a"]) == ["Infiltration"]
    assert boxes["x/a"]["Infiltration"].tolist() == [[1.5, 2, 4, 6, 0]]


def test_read_boxes_needs_no_finding_column_for_single_finding(tmp_path):
    table = write_table_text(
        tmp_path, "patientId,x,y,width,height,Target\na,1,1,2,2,1\na,5,5,1,1,1\nb,,,,,0"
    )
    assert read_boxes(table, ["a", "b"], ["Target"])["a"]["Target"].shape == (2, 5)


def test_read_boxes_reports_unmatched_ids_and_findings(tmp_path, caplog):
    table = write_table_text(
        tmp_path, BOX_HEADER + "a,Mass,1,1,2,2\na,Hernia,1,1,2,2\nmissing,Mass,1,1,2,2"
    )
    assert list(read_boxes(table, ["a"], ["mass"])["a"]) == ["mass"]
    assert '"Hernia"' in caplog.text
    assert '"missing"' in caplog.text
    with pytest.raises(HeedmapError, match="expected boxes for a finding of the model"):
        read_boxes(table, ["a"], ["Edema"])


@pytest.mark.parametrize("cells", ["5,1,2,2", "1,1,2,", "1,1,two,2", "1,1,inf,2"])
def test_read_boxes_reports_line_of_invalid_box(tmp_path, cells):
    with pytest.raises(HeedmapError, match="line 2: expected a box"):
        read_boxes(write_table_text(tmp_path, f"{BOX_HEADER}a,Mass,{cells}"), ["a"], ["Mass"])


def test_read_slice_labels_matches_file_numbers_and_names(tmp_path, caplog):
    text = "patient,slice,bleed\n49,10,1\n49,2,0\n49,3,1\n50,IM2.dcm,1\n51,1,0"
    slice_names = {"049": ["02", "04", "10"], "050": ["IM2", "IM1"], "052": ["1"]}
    actual = read_slice_labels(write_table_text(tmp_path, text), slice_names, ["Bleed", "fracture"])
    assert list(actual) == ["049", "050"]
    np.testing.assert_array_equal(actual["049"].T, [[0, NAN, 1], [NAN] * 3])
    np.testing.assert_array_equal(actual["050"][:, 0], [1, NAN])
    assert '"049/3"' in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "ID,Label\nID_b_any,1\nID_b_epidural,0\nID_a_any,0\nID_a_epidural,0",
        "image,any,epidural\nID_b.dcm,1,0\nID_a.dcm,0,0",
        "scan,slice,finding,value\ns,ID_b,any,1\ns,ID_b,epidural,0\ns,ID_a,any,0\ns,ID_a,epidural,0",
    ],
)
def test_read_slice_labels_accepts_long_tables_and_global_slice_ids(tmp_path, text):
    actual = read_slice_labels(
        write_table_text(tmp_path, text), {"s": ["ID_a", "ID_b"]}, ["epidural", "any"]
    )
    assert actual["s"].tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,slice,bleed\ns,1,0\ns,2,1", "counts slices from 1"),
        ("id,slice,bleed\ns,0,0\ns,0,1", "line 3: the labels conflict"),
        ("id,slice,bleed\ns,top,0", "expected slice names"),
        ("id,bleed\ns,1", "got ids of scans"),
    ],
)
def test_read_slice_labels_rejects_inconsistent_tables(tmp_path, text, message):
    with pytest.raises(HeedmapError, match=message):
        read_slice_labels(write_table_text(tmp_path, text), {"s": ["0", "1"]}, ["bleed"])
