"""Patient grouping, fixed splits, and the exclusion of rare findings."""

import pytest

from heedmap.dataset.summary import describe_manifest
from heedmap.utils.errors import HeedmapError
from tests.dataset.builders import (
    build_cohort_from_text,
    create_image_case,
    format_table_text,
    get_case_ids,
    join_messages,
    write_table_text,
)

MASS_COLUMN = {"mass": "1,0,1,0"}
EIGHT_CASE_IDS = "a b c d e f g h"


def format_splits(cohort):
    """Return (train, val, test) for each split, each as its concatenated case ids."""

    def join_ids(indices):
        return "".join(cohort.cases[index].id for index in indices)

    return [tuple(map(join_ids, (split.train, split.val, split.test))) for split in cohort.splits]


@pytest.mark.parametrize("name", ["Patient ID", "patient", "subject_id", "PATIENTID", "case_id"])
def test_patient_grouping_detects_patient_column(tmp_path, name):
    text = format_table_text(**{name: "907,12,0907,5"}, **MASS_COLUMN)
    cohort = build_cohort_from_text(tmp_path, text)
    assert cohort.patient_indices.tolist() == [0, 1, 0, 2]
    assert cohort.patient_id_origin == f'column "{name}"'


@pytest.mark.parametrize(
    ("expected_origin", "cases"),
    [
        (
            "DICOM PatientID",
            [create_image_case(name, patient=patient) for name, patient in ["aX", "bY", "cX"]],
        ),
        (
            "patient directories",
            [create_image_case(f"patient0000{name[0]}/{name}") for name in ["1a", "2b", "1c"]],
        ),
        (
            "TCGA barcodes",
            [
                create_image_case(f"TCGA-A6-267{patient}-01Z-DX{slide}")
                for patient, slide in ["11", "21", "12"]
            ],
        ),
    ],
)
def test_patient_grouping_falls_back_on_headers_and_paths(tmp_path, expected_origin, cases):
    text = "\n".join(["case_id,mass", *(f"{case.id},1" for case in cases)])
    cohort = build_cohort_from_text(tmp_path, text, cases)
    assert cohort.patient_indices.tolist() == [0, 1, 0]
    assert cohort.patient_id_origin == expected_origin


def test_patient_grouping_merges_all_identifiers_with_group_column(tmp_path):
    names = ["a", "b", "c", "d", "patient_07_node_1", "patient_07_node_2", "g", "h", "i"]
    cases = [create_image_case(name, patient={"b": "X", "c": "X"}.get(name)) for name in names]
    cases[-2:] = [create_image_case(name, study_uid="1.2.3") for name in "hi"]
    rows = zip(names, "ff.......", "12334567.", strict=True)
    text = "\n".join(["image,family,case_id,mass", *(f"{','.join(row)},1" for row in rows)])
    cohort = build_cohort_from_text(tmp_path, text, cases, group="family")
    assert cohort.patient_indices.tolist() == [0, 0, 0, 0, 1, 1, 2, 3, 3]
    assert cohort.patient_names == list("111122344")


def test_patient_grouping_ignores_visit_numbers_and_placeholders(tmp_path):
    text = format_table_text(
        patient="p,p,q,r,s,t,u,v", study_id="1,2,1,1,1,1,1,1", mass="1,0,1,0,1,0,1,0"
    )
    cases = [
        create_image_case(name, patient="Anonymous" if name < "e" else name) for name in "abcdefgh"
    ]
    cohort = build_cohort_from_text(tmp_path, text, cases)
    assert cohort.patient_indices.tolist() == [0, 0, 1, 2, 3, 4, 5, 6]
    assert 'Not grouped by column "study_id"' in join_messages(cohort)


def test_group_option_accepts_any_column_and_separates_blank_cells(tmp_path):
    text = format_table_text(family="f,,f,", **MASS_COLUMN)
    cohort = build_cohort_from_text(tmp_path, text, group="family")
    assert cohort.patient_indices.tolist() == [0, 1, 0, 2]
    assert "2 cases with no patient" in join_messages(cohort)
    with pytest.raises(HeedmapError, match='"kin" \\(--group'):
        build_cohort_from_text(tmp_path, format_table_text(**MASS_COLUMN), group="kin")


def test_summary_warns_if_patient_ids_are_placeholders(tmp_path):
    cases = [create_image_case(case_id, patient="ANON") for case_id in "abcd"]
    cohort = build_cohort_from_text(tmp_path, format_table_text(**MASS_COLUMN), cases)
    assert (cohort.patient_indices.tolist(), cohort.patient_id_origin) == ([0, 1, 2, 3], None)
    assert "No patients were found" in describe_manifest(cohort)[1]


def test_messages_omit_identifying_values(tmp_path):
    columns = dict.fromkeys(("Patient Name", "PatientID", "birth_date"), "Zed1,Zed2,Zed1,Zed2")
    text = format_table_text(**columns, accession="Zed5,Zed6,Zed7,Zed8", **MASS_COLUMN)
    cohort = build_cohort_from_text(tmp_path, text)
    assert "Zed" not in "\n".join(describe_manifest(cohort))
    partial_cohort = build_cohort_from_text(tmp_path, "accession,mass\na,1\nZed,0")
    assert partial_cohort.rows_without_case == ["line 3"]
    with pytest.raises(HeedmapError) as error:
        build_cohort_from_text(tmp_path, "accession,mass\nZed1,1\nZed2,0")
    assert "Zed" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("split", "train,Validation,TEST,train", [("ad", "b", "c")]),
        ("split", "train,valid,valid,train", [("ad", "", "bc")]),
        ("split", "train,,test,train", [("ad", "", "c")]),
        ("is_test", "0,1,0,0", [("acd", "", "b")]),
        ("fold", "0,1,0,-1", [("bd", "", "ac"), ("acd", "", "b")]),
    ],
)
def test_splits_option_reads_column(tmp_path, name, cells, expected):
    text = format_table_text(**{name: cells}, **MASS_COLUMN)
    assert format_splits(build_cohort_from_text(tmp_path, text, splits=name)) == expected
    assert build_cohort_from_text(tmp_path, text).splits == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("b.png\nd.png\nmissing.png", ("ac", "", "bd")),
        ("b", ("acd", "", "b")),
        (",train,val,test\n0,a,b,c\n1,d,,", ("ad", "b", "c")),
        (
            ",train,val,test\na,True,False,False\nb,False,True,False\nc,False,False,True",
            tuple("abc"),
        ),
        ("image,split\nd,test\na,train\nb,train\nc,val", ("ab", "c", "d")),
    ],
)
def test_splits_option_reads_file(tmp_path, text, expected):
    path = write_table_text(tmp_path, text, "splits.txt")
    cohort = build_cohort_from_text(tmp_path, format_table_text(**MASS_COLUMN), splits=path)
    assert format_splits(cohort) == [expected]


def test_splits_directory_reports_overlap_and_excludes_test_patients_from_training(tmp_path):
    write_table_text(tmp_path, "train,val,test\na,,c\nb,,d", "splits_2.csv")
    write_table_text(tmp_path, "train,val,test\na,,b\nc,,d", "splits_10.csv")
    write_table_text(tmp_path, ",train,val,test\nmass,1,1,1", "splits_2_descriptor.csv")
    text = format_table_text(patient="p,p,q,r", **MASS_COLUMN)
    cohort = build_cohort_from_text(tmp_path, text, splits=str(tmp_path))
    assert format_splits(cohort) == [("ab", "", "cd"), ("c", "", "bd")]
    assert '1 case of patients who are also in the test set: "a"' in join_messages(cohort)
    assert "overlap in 1 case" in join_messages(cohort)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("s.csv", "train,test\na,a\nb,c", "in two of train, val and test"),
        ("s.txt", "x\ny", "none of its test ids"),
        ("s.txt", "a\nb\nc\nd", "no usable case in its train set"),
        ("train_val_list.txt", "a\nb", "suggests training cases"),
        ("s.csv", "id,split\na,train\nb,test\nc,tset", '"tset"'),
        ("s.csv", "id,color\na,red\nb,blue", "--splits: expected a list of test ids"),
    ],
)
def test_splits_option_rejects_invalid_files(tmp_path, name, text, message):
    path = write_table_text(tmp_path, text, name)
    with pytest.raises(HeedmapError, match=message):
        build_cohort_from_text(tmp_path, format_table_text(**MASS_COLUMN), splits=path)


def test_select_cases_reindexes_targets_patients_and_splits(tmp_path):
    text = format_table_text(patient="p,q,r,p", split="train,test,val,train", **MASS_COLUMN)
    subset = build_cohort_from_text(tmp_path, text, splits="split").select_cases([3, 1, 0])
    assert get_case_ids(subset) == list("dba")
    assert subset.targets[:, 0].tolist() == [0, 0, 1]
    assert subset.patient_indices.tolist() == [0, 1, 0]
    assert format_splits(subset) == [("da", "", "b")]


def test_drop_rare_findings_excludes_and_reports_finding(tmp_path):
    text = format_table_text(
        patient="p,p,p,q,r,s,t,u", hernia="1,1,1,0,0,0,0,0", mass="1,1,1,1,1,0,0,0"
    )
    cohort = build_cohort_from_text(tmp_path, text, EIGHT_CASE_IDS)
    actual = cohort.drop_rare_findings(3)
    assert (actual.task.findings, actual.targets.shape) == (("mass",), (8, 1))
    assert '"hernia" has 1 positive and 5 negative patients' in join_messages(actual)
    with pytest.raises(HeedmapError, match="lower --folds"):
        cohort.drop_rare_findings(4)


def test_drop_rare_findings_excludes_cases_of_rare_class(tmp_path):
    text = format_table_text(label="p,q,r,p,q,p,q,")
    actual = build_cohort_from_text(tmp_path, text, EIGHT_CASE_IDS).drop_rare_findings(3)
    assert (actual.task.findings, get_case_ids(actual)) == (("p", "q"), list("abdefgh"))
    assert actual.targets[:-1].sum(axis=1).tolist() == [1] * 6


def test_drop_rare_findings_counts_only_training_cases_of_fixed_splits(tmp_path):
    split = ",".join(["train"] * 4 + ["test"] * 4)
    text = format_table_text(split=split, mass="1,1,0,0,0,0,0,1", hernia="1,0,0,0,1,1,1,0")
    cohort = build_cohort_from_text(tmp_path, text, EIGHT_CASE_IDS, splits="split")
    assert cohort.drop_rare_findings(5).task.findings == ("mass",)


def test_summary_lists_columns_and_counts(tmp_path):
    text = format_table_text(patient="p,p,q,r", mass="1,0,0,", age="5,6,7,8")
    lines = describe_manifest(build_cohort_from_text(tmp_path, text))
    assert lines[0] == '4 cases, identified by column "id".'
    assert lines[1] == '3 patients, from column "patient".'
    assert lines[3].split() == ["mass", "1", "2", "1"]
    assert lines[-2] == 'Ignored column "age": metadata, not a label.'


def test_splits_option_reports_patient_in_train_and_val(tmp_path):
    text = format_table_text(patient="p,q,p,r", split="train,test,val,train", **MASS_COLUMN)
    cohort = build_cohort_from_text(tmp_path, text, splits="split")
    assert "1 patient in both train and val" in join_messages(cohort)
