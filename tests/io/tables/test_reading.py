import csv
import io
from itertools import chain, cycle

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heedmap.dataset.summary import describe_manifest
from heedmap.io.tables.table import read_table
from heedmap.options import DatasetOptions
from heedmap.utils.errors import HeedmapError
from tests.annotations.test_tables import read_boxes, read_slice_labels
from tests.dataset.builders import (
    NAN,
    assert_labels,
    build_cohort,
    build_cohort_from_text,
    create_image_case,
    create_stack_case,
    join_messages,
    write_table_text,
)

CLEAN_CSV = "id,mass,edema\na,1,0\nb,0,1\nc,0,\nd,1,1\n"
EXPECTED_LABELS = {"mass": [1, 0, 0, 1], "edema": [0, 1, NAN, 1]}
CASES = [create_image_case(case_id) for case_id in "abcd"]
CSV_VARIANTS = {
    "bom": "\ufeff" + CLEAN_CSV,
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "decimal commas": CLEAN_CSV.replace(",", ";").replace("1", "1,0"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "padding": CLEAN_CSV.replace(",", " ,\xa0 "),
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,\n  \n"),
    "title": "Labels, final version\n\n" + CLEAN_CSV,
    "title and semicolons": "Labels, final;;\n" + CLEAN_CSV.replace(",", ";"),
    "export metadata": "Exported,2024-01-01,by me\nRows,4,\n" + CLEAN_CSV,
    "group names": "Patient,Findings,\n" + CLEAN_CSV,
    "separator hint": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "units": CLEAN_CSV.replace("edema\n", "edema\ntext,0/1,0/1\n"),
    "total": CLEAN_CSV + "Total,2,2\n",
    "repeated header": CLEAN_CSV + CLEAN_CSV,
    "short row": CLEAN_CSV.replace("c,0,", "c,0"),
    "trailing separator": CLEAN_CSV.replace("\n", ",\n"),
    "saved index": ",id,mass,edema\n0,a,1,0\n1,b,0,1\n2,c,0,\n3,d,1,1\n",
    "ids as the index": CLEAN_CSV.removeprefix("id"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_read_table_gives_same_labels_for_each_csv_variant(tmp_path, variant):
    assert_labels(build_cohort_from_text(tmp_path, CSV_VARIANTS[variant]), **EXPECTED_LABELS)


def test_read_table_does_not_use_id_like_value_as_header(tmp_path):
    cohort = build_cohort_from_text(
        tmp_path, "radiograph,arm\na,case\nb,control\nc,control\nd,case"
    )
    assert_labels(cohort, case=[1, 0, 0, 1], control=[0, 1, 1, 0])


def test_read_table_selects_data_sheet_and_parses_typed_cells(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me", "first"])
    sheet = workbook.create_sheet("Data")
    for row in [["Labels"], [], [None, "id", "mass"], [None, 49.0, True], [None, 50, 0]]:
        sheet.append(row)
    workbook.save(tmp_path / "labels.XLSX")
    cohort = build_cohort(
        tmp_path / "labels.XLSX",
        [create_stack_case("049"), create_stack_case("050")],
        DatasetOptions(),
    )
    assert_labels(cohort, mass=[1, 0])
    assert 'sheet "Data"' in join_messages(cohort)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_read_table_requires_explicit_non_utf8_encoding(tmp_path, encoding):
    path = tmp_path / "labels.csv"
    path.write_text(CLEAN_CSV.replace("edema", "œdème"), encoding)
    with pytest.raises(HeedmapError, match="--encoding"):
        build_cohort(path, CASES, DatasetOptions())
    assert build_cohort(path, CASES, DatasetOptions(encoding=encoding)).task.findings[1] == "œdème"
    with pytest.raises(HeedmapError, match=r'expected a text encoding .* got "nonsense"'):
        read_table(path, "nonsense")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "", "empty"),
        ("t.csv", "id,mass\n", "no rows"),
        ("t.csv", 'id,mass\na,1\nb,"0\nc,1\n', "line 3 is not valid CSV"),
        ("t.csv", "id,label\na,x\nb,x,y\nc,y\n", "line 3: expected at most 2 cells.* got 3"),
        ("t.csv", "id,mass,mass\na,1,0\n", 'unique column names, got "mass" twice'),
        ("t.csv", "a.png,1\nb.png,0\nc.png,1\n", "Add a header"),
        ("t.xlsx", CLEAN_CSV, "workbook"),
        ("t.xls", CLEAN_CSV, "Save it as CSV or XLSX"),
    ],
)
def test_read_table_reports_cause_of_invalid_file(tmp_path, name, text, message):
    with pytest.raises(HeedmapError, match=f"{name}: .*{message}"):
        build_cohort(write_table_text(tmp_path, text, name), CASES, DatasetOptions())


def test_read_table_rejects_missing_file(tmp_path):
    with pytest.raises(HeedmapError, match="no such file"):
        read_table(tmp_path / "labels.csv")


@given(
    cells=st.lists(st.text('ab é,;\t|"\n=', max_size=8).map(str.strip), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t"),
)
def test_read_table_round_trips_csv_writer_output(tmp_path_factory, cells, delimiter):
    text = io.StringIO()
    rows = [["id", "text"], *([f"n{index}", cell] for index, cell in enumerate(cells))]
    csv.writer(text, delimiter=delimiter).writerows(rows)
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode())
    assert read_table(path).columns["text"] == cells


HEADER_POOL = "id path patient label finding value mass sex split test slice x y w h _ No_Finding"
CELL_POOL = (
    'a b c a.png s/e s 1 0 -1 2 1.0 _ NA x|y No_Finding train test a_x a_y 1e+99 [] " ² mass'
)
TABLE_STRATEGY = st.integers(1, 6).flatmap(
    lambda size: st.tuples(
        st.lists(
            st.sampled_from(HEADER_POOL.split()),
            min_size=size,
            max_size=size,
            unique=True,
        ),
        st.lists(st.lists(st.sampled_from(CELL_POOL.split()), min_size=size, max_size=size)),
    )
)
OPTIONS_STRATEGY = st.builds(
    DatasetOptions,
    id=st.sampled_from([None, None, "id", "patient"]),
    findings=st.sampled_from([None, None, ["mass"], ["x", "y"]]),
    splits=st.sampled_from([None, None, "split", "test"]),
    blank=st.sampled_from([None, "negative"]),
)


def call_or_reject(function, *args, **kwargs):
    """Return the result of `function`, or None for a HeedmapError of at most 2 lines."""
    try:
        return function(*args, **kwargs)
    except HeedmapError as error:
        assert len(str(error).splitlines()) <= 2
        return None


def read_checked_cohort(path, options, has_model_findings=False):
    """Return a cohort whose invariants hold, or None if the table is rejected."""
    cases = [*CASES, create_image_case("s/e"), create_image_case("s/f"), create_stack_case("1")]
    cohort = call_or_reject(
        build_cohort, path, cases, options, has_model_findings=has_model_findings
    )
    if cohort:
        assert cohort.targets.shape == (len(cohort.cases), len(cohort.task.findings))
        assert set(np.nan_to_num(cohort.targets).flat) <= {0, 1}
        assert len({case.id for case in cohort.cases}) == len(cohort.patient_indices)
        assert describe_manifest(call_or_reject(cohort.drop_rare_findings, 2) or cohort)
    return cohort


@settings(max_examples=400)
@given(table=TABLE_STRATEGY, options=OPTIONS_STRATEGY, has_model_findings=st.booleans())
def test_load_manifest_rejects_or_validly_reads_random_table(
    tmp_path_factory, table, options, has_model_findings
):
    directory = tmp_path_factory.getbasetemp()
    rows = [["" if cell == "_" else cell for cell in row] for row in [table[0], *table[1]]]
    path = write_table_text(directory, "\n".join(map(",".join, rows)))
    read_checked_cohort(path, options, has_model_findings and bool(options.findings))
    clean_path = write_table_text(directory, CLEAN_CSV, "clean.csv")
    read_checked_cohort(clean_path, DatasetOptions(splits=path))
    read_checked_cohort(clean_path, DatasetOptions(patients=path))
    call_or_reject(read_boxes, path, ["a", "s/e"], ["mass"])
    call_or_reject(read_slice_labels, path, {"a": ["1", "2"], "b": ["0", "c"]}, ["mass"])

    # With explicit id and label columns, the same cells must not cause errors or change labels.
    header = [f"note {index}" for index in range(len(rows[0]))]
    text = io.StringIO()
    csv.writer(text).writerows(
        [*line.split(","), *cells]
        for line, cells in zip(CLEAN_CSV.splitlines(), chain([header], cycle(rows)), strict=False)
    )
    repaired_path = write_table_text(directory, text.getvalue(), "repaired.csv")
    explicit_options = DatasetOptions(id="id", findings=list(EXPECTED_LABELS))
    assert_labels(build_cohort(repaired_path, CASES, explicit_options), **EXPECTED_LABELS)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_load_manifest_rejects_corrupt_file_or_preserves_intact_labels(tmp_path, suffix):
    path = tmp_path / f"corrupted{suffix}"
    content = CLEAN_CSV.encode()
    if suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for line in CLEAN_CSV.splitlines():
            workbook.active.append(line.split(","))
        workbook.save(path)
        content = path.read_bytes()
    generator = np.random.default_rng(0)
    verified_count = rejected_count = 0
    for _ in range(200):
        start = generator.integers(len(content))
        removed_size = generator.choice([0, 1, 5, 10_000])
        inserted_size = generator.choice([removed_size % 10_000, generator.integers(6)])
        inserted = generator.integers(generator.choice([128, 256]), size=inserted_size, dtype="u1")
        path.write_bytes(content[:start] + inserted.tobytes() + content[start + removed_size :])
        cohort = read_checked_cohort(path, DatasetOptions())
        rejected_count += cohort is None
        # A workbook has checksums. In a CSV file, the rows before the corruption are intact.
        intact_row_count = 4 if suffix == ".xlsx" else content[:start].count(b"\n") - 1
        if cohort and intact_row_count > 0 and "mass" in cohort.task.findings:
            actual = cohort.targets[:intact_row_count, cohort.task.findings.index("mass")]
            assert actual.tolist() == EXPECTED_LABELS["mass"][:intact_row_count]
            verified_count += 1
    assert verified_count >= 5 and rejected_count >= 5
