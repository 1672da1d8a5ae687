"""Tables as the GDC, TCGA, cBioPortal, REDCap and CDISC export them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heedmap.data.specs import Covariate
from heedmap.dataset.infer.bag_assembly import CaseEntry
from heedmap.dataset.infer.covariates import attach_covariates
from heedmap.dataset.manifest_file import write_manifest
from heedmap.io.tables.cells import is_missing
from heedmap.io.tables.table import read_table
from heedmap.options import DatasetOptions
from heedmap.utils.errors import HeedmapError
from tests.dataset.builders import (
    NAN,
    assert_labels,
    build_cohort,
    build_cohort_from_text,
    create_image_case,
    format_table_text,
    join_messages,
    write_table_text,
)

CASE_IDS = [f"c{index:02}" for index in range(40)]
CASES = [create_image_case(case_id, name=case_id) for case_id in CASE_IDS]
EVENTS = (np.arange(40) % 4 == 0).astype(int)
DAYS = 50 + 37 * np.arange(40)
PLACEHOLDERS = [
    "'--",
    "Not Reported",
    "not_reported",
    "[Not Available]",
    "[Not Available]|[Not Applicable]",
    "[Discrepancy]",
    "[Unknown]",
    "Unknown/Not Reported",
    "not allowed to collect",
    "NOT DONE",
    "UNK",
    "Not asked (NASK)",
    ".U",
]


def load_columns(directory, columns, **options):
    path = directory / "clinical.tsv"
    pd.DataFrame({"id": CASE_IDS} | columns).to_csv(path, sep="\t", index=False)
    return build_cohort(path, CASES, DatasetOptions(**options))


@pytest.mark.parametrize("placeholder", PLACEHOLDERS)
def test_placeholder_is_missing_in_every_column(tmp_path, placeholder):
    def repeat_values(*values):
        return [*values, placeholder, placeholder] * 10

    columns = {
        "subtype": repeat_values("LUAD", "LUSC"),
        "er": repeat_values("Positive", "Negative"),
        "age": repeat_values(50, 60),
        "sex": repeat_values("F", "M"),
        "site": repeat_values("A", "B"),
        "patient": np.where(np.arange(40) % 4 < 2, CASE_IDS, placeholder),
        "days": repeat_values(10, 20),
        "status": repeat_values("Dead", "Alive"),
    }
    cohort = load_columns(tmp_path, columns, findings="subtype", covariates="age,sex")
    assert_labels(cohort, LUAD=[1, 0, NAN, NAN] * 10, LUSC=[0, 1, NAN, NAN] * 10)
    assert "20 placeholders read as unknown" in join_messages(cohort)
    assert [case.covariates for case in cohort.cases[1:3]] == [(60, "m"), (None, None)]
    assert cohort.sites[:3] == ["A", "B", ""]
    assert len(set(cohort.patient_indices)) == 40
    cohort = load_columns(tmp_path, columns, findings="er", blank="negative", uncertain="positive")
    assert_labels(cohort, er=[1, 0, NAN, NAN] * 10)
    cohort = load_columns(tmp_path, columns, time="days", event="status")
    np.testing.assert_array_equal(cohort.targets[:3], [[10, 1], [20, 0], [NAN, NAN]])


@pytest.mark.parametrize(
    "cell",
    ["Not amplified", "not detected", "NOS", "NAT", "MSK", "Unknown primary", "[tumor]", "-1"],
)
def test_is_missing_accepts_real_values(cell):
    assert not is_missing(cell)


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.sampled_from(PLACEHOLDERS), min_size=1, max_size=40), st.sampled_from("|/;"))
def test_is_missing_requires_every_item_to_be_a_placeholder(items, separator):
    assert is_missing(separator.join(items).swapcase())
    assert not is_missing(separator.join([*items, "LUAD"]))


def test_placeholder_does_not_merge_files_or_join_rows(tmp_path):
    text = format_table_text(path="a.png,b.png,c.png,d.png", study="s,s,UNK,UNK", mass="1,1,0,0")
    assert len(build_cohort_from_text(tmp_path, text.replace("id,", "note,")).cases) == 3
    patients = write_table_text(tmp_path, "patient,mass\np1,1\np2,0\nUNK,1", "patients.csv")
    text = format_table_text(patient="p1,p2,UNK,UNK")
    assert_labels(build_cohort_from_text(tmp_path, text, patients=patients), mass=[1, 0])


def test_sparse_clinical_column_is_not_read_as_report_labels(tmp_path):
    cohort = load_columns(tmp_path, {"er": ["Yes", "No", "Unknown", "", "", "", "", ""] * 5})
    assert_labels(cohort, er=[1, 0, *[NAN] * 6] * 5)


def test_stored_covariate_keeps_placeholder_level(tmp_path):
    table = read_table(write_table_text(tmp_path, "id,smoker\nc00,Not asked"))
    entries = [CaseEntry(CASES[0], CASES[:1], [0])]
    (case,) = attach_covariates(table, entries, [Covariate("smoker", ["no", "not asked"])])
    assert case.covariates == ("not asked",)


@pytest.mark.parametrize(
    ("classes", "expected"),
    [("G1,G2,G3,GX", ("G1", "G2", "G3")), ("CA,NY,TN,TX", ("CA", "NY", "TN", "TX"))],
)
def test_unassessed_stage_is_not_a_class(tmp_path, classes, expected):
    cohort = build_cohort_from_text(tmp_path, format_table_text(label=classes))
    assert cohort.task.findings == expected


@pytest.mark.parametrize(
    ("values", "options"),
    [
        ([*range(40, 79), 999], {"regress": "x"}),
        ([*DAYS[1:], -99], {"findings": "died", "covariates": "x"}),
        ([*DAYS[1:], 9999], {"time": "x", "event": "died"}),
        ([*[0, 1, 2] * 13, 99], {"findings": "x"}),
    ],
)
def test_numeric_missing_value_code_is_rejected(tmp_path, values, options):
    with pytest.raises(HeedmapError, match=r"line 41: .* code for a missing value"):
        load_columns(tmp_path, {"x": values, "died": EVENTS}, **options)


@pytest.mark.parametrize("expected", [[*DAYS[1:], 999], [*range(40, 79), 99], [*-DAYS[1:], -99]])
def test_plausible_number_is_not_a_missing_value_code(tmp_path, expected):
    assert load_columns(tmp_path, {"x": expected}, regress="x").targets[:, 0].tolist() == expected


@pytest.mark.parametrize(
    "column",
    ["CNSR", "OS_CNSR", "PFSCNSR", "os.cens", "is_alive", "event_free", "status (1=alive, 0=dead)"],
)
def test_censoring_indicator_is_rejected(tmp_path, column):
    with pytest.raises(HeedmapError, match="1 could mean an event or censoring") as error:
        load_columns(tmp_path, {"AVAL": DAYS, column: 1 - EVENTS}, time="AVAL", event=column)
    assert column in str(error.value)


def test_censoring_indicator_is_not_inferred_as_finding(tmp_path):
    with pytest.raises(HeedmapError, match="time-to-event"):
        load_columns(tmp_path, {"AVAL": DAYS, "CNSR": 1 - EVENTS})


@pytest.mark.parametrize(
    ("column", "event", "censored"),
    [
        ("OS_STATUS", "1:DECEASED", "0:LIVING"),
        ("DSS_STATUS", "1:DEAD WITH TUMOR", "0:ALIVE OR DEAD TUMOR FREE"),
        ("Disease Free Status", "Recurred/Progressed", "DiseaseFree"),
        ("Disease Free Status", "1", "0"),
        ("status (0=alive, 1=dead)", "1", "0"),
        ("status", "0:Dead", "1:Alive"),
        ("CNSR", "Event", "Censored"),
    ],
)
def test_event_indicator_is_read_and_round_trips(tmp_path, column, event, censored):
    options = {"time": "days", "event": column}
    columns = {"days": DAYS, column: np.where(EVENTS, event, censored)}
    cohort = load_columns(tmp_path, columns, **options)
    write_manifest(tmp_path / "manifest.csv", cohort)
    reloaded = build_cohort(tmp_path / "manifest.csv", CASES, DatasetOptions(**options))
    for actual in (cohort, reloaded):
        np.testing.assert_array_equal(actual.targets.T, [DAYS, EVENTS])


@pytest.mark.parametrize("empty_cell", ["'--", "", "[Not Applicable]", "0"])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_partial_time_column_is_rejected(tmp_path, empty_cell, is_reversed):
    columns = {
        "days_to_birth": -DAYS,
        "vital_status": np.where(EVENTS, "Dead", "Alive"),
        "days_to_death": np.where(EVENTS, DAYS.astype(str), empty_cell),
        "days_to_last_follow_up": np.where(EVENTS, empty_cell, DAYS.astype(str)),
    }
    time_column, expected = list(columns)[2:][:: -1 if is_reversed else 1]
    with pytest.raises(HeedmapError, match=f'"{time_column}" .* may be in "{expected}"[.]'):
        load_columns(tmp_path, columns, time=time_column, event="vital_status")


@pytest.mark.parametrize("seed", range(10))
def test_randomly_missing_times_are_unknown(tmp_path, seed):
    expected = np.where(np.random.default_rng(seed).random(40) < 0.3, NAN, DAYS)
    cohort = load_columns(tmp_path, {"days": expected, "died": EVENTS}, time="days", event="died")
    np.testing.assert_array_equal(cohort.targets[:, 0], expected)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"died": np.where(EVENTS, "1", "")}, "Enter 0 for each censored patient"),
        ({"died": EVENTS, "PARAMCD": ["OS", "PFS"] * 20}, "expected one endpoint"),
    ],
)
def test_incomplete_or_mixed_outcomes_are_rejected(tmp_path, columns, message):
    with pytest.raises(HeedmapError, match=message):
        load_columns(tmp_path, {"days": DAYS} | columns, time="days", event="died")


@pytest.mark.parametrize(
    "header",
    [
        "patient_id,er\npatient_id,er_status\nCDE_ID:2003301,CDE_ID:",
        "patient_id,er\nbarcode,er_status\nCDE_ID:2003301,CDE_ID:",
        "patient_id,er\nCDE_ID:2003301,CDE_ID:",
        "patient_id,er\npatient_id,er_status",
        "Clinical data\npatient_id,er\npatient_id,er_status\nCDE_ID:2003301,CDE_ID:",
        "patient_id,\npatient_id,er",
        "#Patient ID,ER status\n#Patient ID,By IHC\n#STRING,STRING\n#1,1\npatient_id,er",
        "#Identifier,ER\n#patient_id,er\npatient_id,er",
    ],
)
def test_read_table_skips_extra_header_rows(tmp_path, header):
    table = read_table(write_table_text(tmp_path, f"{header}\na,Positive\nb,Negative\nc,Negative"))
    assert list(table.columns) == ["patient_id", "er"]
    assert table.columns["patient_id"] == ["a", "b", "c"]
    assert table.line_numbers[0] == header.count("\n") + 2


def test_read_table_keeps_header_that_starts_with_hash(tmp_path):
    table = read_table(write_table_text(tmp_path, "#,id,group\n1,a,case\n2,b,control"))
    assert list(table.columns) == ["#", "id", "group"]


def test_read_table_skips_biotab_rows_of_dataframe():
    frame = pd.DataFrame({"id": ["barcode", "CDE_ID:1", "a"], "er": ["ihc", "CDE_ID:", "Positive"]})
    assert read_table(frame).columns == {"id": ["a"], "er": ["Positive"]}


@pytest.mark.parametrize(("checked", "unchecked"), [("Checked", "Unchecked"), ("Mass", "")])
def test_redcap_checkboxes_are_findings(tmp_path, checked, unchecked):
    text = f"""
        ID,Race (choice=Asian),CT (choice=No finding),Complete?,CT (choice=Mass),Cyst,Complete?
        a,Checked,Unchecked,Complete,{checked},No,Complete
        b,Unchecked,Checked,Complete,{unchecked},Yes,Unverified
        """
    expected = {"CT (choice=Mass)": [1, 0], "Cyst": [0, 1]}
    assert_labels(build_cohort_from_text(tmp_path, text), **expected)


@pytest.mark.parametrize(("column", "is_ordinal"), [("subtype", False), ("tumor_grade", True)])
def test_column_name_determines_whether_numbered_classes_are_ordinal(tmp_path, column, is_ordinal):
    cohort = load_columns(tmp_path, {column: ["C1", "C2", "C3", "C4"] * 10})
    assert (cohort.task.ordinal_ranks is not None) == is_ordinal
    assert ('in the order "C1", "C2"' in join_messages(cohort)) == is_ordinal
