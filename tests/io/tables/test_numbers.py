import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heedmap.io.tables.numbers import format_numbers, read_numbers
from heedmap.io.tables.ordinal_labels import infer_ordinal_ranks
from heedmap.io.tables.table import Table
from heedmap.utils.errors import HeedmapError


def read_cells(*cells):
    return read_numbers(Table("t.csv", {"x": cells}, range(2, len(cells) + 2)), "x")


@pytest.mark.parametrize(
    "cells",
    [
        ("1234.5", "-2", ""),
        ("1234,5", "−2", "NA"),
        ("1,234.50", "-2.00", "#N/A"),
        ("1.234,5", "-2,0", "[Not Available]"),
        ("1 234,5", "-2", "'--"),
        ("1\u202f234,5", "-2", "unknown"),
        ("1.2345E+03", "-2e0", "?"),
    ],
)
def test_read_numbers_parses_locale_formats_and_missing_values(cells):
    np.testing.assert_array_equal(read_cells(*cells), [1234.5, -2, np.nan])


@pytest.mark.parametrize(
    ("cells", "message"),
    [(("1,234", "2,345"), "decimals or thousands"), (("5", ">89"), "line 3"), (("inf",), "line 2")],
)
def test_read_numbers_rejects_invalid_or_ambiguous_cells(cells, message):
    with pytest.raises(HeedmapError, match=message):
        read_cells(*cells)


@given(st.lists(st.floats(-(2**40), 2**40, width=32), min_size=1))
def test_format_numbers_round_trips(values):
    assert read_cells(*format_numbers(np.array(values))).tolist() == values


@pytest.mark.parametrize(
    ("classes", "column", "expected"),
    [
        (["0", "10", "2"], "tumorGrade", [0, 2, 1]),
        (["3", "1", "2"], "BI-RADS", [2, 0, 1]),
        (["G3", "G1", "G2"], "label", [2, 0, 1]),
        (["pT3", "pT1", "pT2"], None, [2, 0, 1]),
        (["0", "2+", "1+"], "her2", [0, 2, 1]),
        (["ISUP3", "ISUP1", "ISUP2"], "label", [2, 0, 1]),
        (["Stage IV", "Stage I", "Stage II"], "label", [2, 0, 1]),
        (["IV", "I", "II"], "label", [2, 0, 1]),
        (["mild DR", "moderate DR", "no DR"], "label", [1, 2, 0]),
        (["high", "low", "medium"], None, [2, 0, 1]),
        (["LUAD", "LUSC", "normal"], "grade", None),
        (["HER2", "TP53", "IDH1"], "label", None),
        (["CMS1", "CMS2", "CMS3"], "label", None),
        (["Type I", "Type II", "Type III"], "histology", None),
        (["G1", "G2", "G3"], "cluster", None),
        (["0", "1", "2"], "label", None),
    ],
)
def test_infer_ordinal_ranks_orders_classes_by_name(classes, column, expected):
    ranks = infer_ordinal_ranks(classes, column)
    actual = None if ranks is None else ranks.tolist()
    assert actual == expected
