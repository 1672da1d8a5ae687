import numpy as np
import pytest

from heedmap.options import DatasetOptions
from heedmap.utils import limits
from heedmap.utils.errors import HeedmapError
from tests.dataset.builders import (
    NAN,
    assert_labels,
    build_cohort_from_text,
    create_series_case,
    format_table_text,
    get_case_ids,
    join_messages,
)

MULTILABEL_CSV = format_table_text(label="Effusion|Mass,No Finding,mass,Nodule")
MULTICLASS_CSV = format_table_text(subtype="normal,LUAD,LUSC,Normal")
EIGHT_CASE_IDS = "a b c d e f g h"


@pytest.mark.parametrize(
    "cells", ["1,0,0,1", "yes,No,NO,Y", "True,FALSE,false,TRUE", "1.0,0.0,0.00,1e+00", "x,,,X"]
)
def test_binary_labels_accept_each_spelling(tmp_path, cells):
    cohort = build_cohort_from_text(tmp_path, format_table_text(mass=cells))
    assert_labels(cohort, mass=[1, 0, 0, 1])
    assert not cohort.task.is_exclusive


@pytest.mark.parametrize(
    "cell", ["Effusion|Mass", "Mass; Effusion", '"Effusion, Mass"', "\"['Effusion', 'Mass']\""]
)
def test_text_labels_give_one_finding_per_listed_name(tmp_path, cell):
    cohort = build_cohort_from_text(tmp_path, MULTILABEL_CSV.replace("Effusion|Mass", cell))
    assert_labels(cohort, Effusion=[1, 0, 0, 0], Mass=[1, 0, 1, 0], Nodule=[0, 0, 0, 1])
    assert not cohort.task.is_exclusive


def test_text_labels_are_multilabel_if_no_finding_occurs(tmp_path):
    cohort = build_cohort_from_text(
        tmp_path, format_table_text(label="Effusion,No Finding,Mass,Mass")
    )
    assert_labels(cohort, Effusion=[1, 0, 0, 0], Mass=[0, 0, 1, 1])
    assert not cohort.task.is_exclusive


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (MULTICLASS_CSV, {"LUAD": [0, 1, 0, 0], "LUSC": [0, 0, 1, 0], "Normal": [1, 0, 0, 1]}),
        (
            format_table_text(tissue="tumor,normal,,tumor"),
            {"normal": [0, 1, NAN, 0], "tumor": [1, 0, NAN, 1]},
        ),
        (
            format_table_text(label="2,10,-1,0.0"),
            {"0": [0, 0, NAN, 1], "2": [1, 0, NAN, 0], "10": [0, 1, NAN, 0]},
        ),
        (
            format_table_text(isup_grade="0,1,2,0"),
            {"0": [1, 0, 0, 1], "1": [0, 1, 0, 0], "2": [0, 0, 1, 0]},
        ),
        (
            'id,label\na,"Carcinoma, NOS"\nb,Carcinoma\nc,Carcinoma\nd,Carcinoma',
            {"Carcinoma": [0, 1, 1, 1], "Carcinoma, NOS": [1, 0, 0, 0]},
        ),
    ],
)
def test_class_labels_are_one_hot(tmp_path, text, expected):
    cohort = build_cohort_from_text(tmp_path, text)
    assert_labels(cohort, **expected)
    assert cohort.task.is_exclusive


def test_class_labels_merge_equivalent_spellings(tmp_path):
    cohort = build_cohort_from_text(
        tmp_path, format_table_text(label="Crohn's,crohn’s.,Œde\u0300me,œdème\0")
    )
    assert_labels(cohort, **{"Crohn's": [1, 1, 0, 0], "Œdème": [0, 0, 1, 1]})


def test_blank_policy_depends_on_unmatched_rows_too(tmp_path):
    assert_labels(
        build_cohort_from_text(tmp_path, format_table_text(mass="1,,0,0"), "a b"), mass=[1, NAN]
    )


def test_binary_labels_default_to_unknown_for_blank_and_uncertain(tmp_path):
    text = format_table_text(mass="1,0,,-1", edema="0,1,n/a,0")
    assert_labels(
        build_cohort_from_text(tmp_path, text), mass=[1, 0, NAN, NAN], edema=[0, 1, NAN, 0]
    )
    explicit_cohort = build_cohort_from_text(tmp_path, text, blank="negative", uncertain="positive")
    assert_labels(explicit_cohort, mass=[1, 0, 0, 1], edema=[0, 1, 0, 0])
    with pytest.raises(HeedmapError, match="--blank: expected negative"):
        DatasetOptions(blank="zero")


def test_text_labels_default_to_unknown_for_blank(tmp_path):
    text = format_table_text(label="A|B,,A,B")
    assert_labels(build_cohort_from_text(tmp_path, text), A=[1, NAN, 1, 0], B=[1, NAN, 0, 1])
    assert_labels(
        build_cohort_from_text(tmp_path, text, blank="negative"), A=[1, 0, 1, 0], B=[1, 0, 0, 1]
    )


@pytest.mark.parametrize("extra_columns", [{}, {"No Finding": ",,,1.0"}])
def test_blank_policy_is_negative_for_report_labeler_table(tmp_path, extra_columns):
    text = format_table_text(**extra_columns, Edema="1.0,,-1.0,", Mass=",0.0,,", Fracture=",1.0,,")
    cohort = build_cohort_from_text(tmp_path, text)
    assert_labels(cohort, Edema=[1, 0, NAN, 0], Mass=[0, 0, 0, 0], Fracture=[0, 1, 0, 0])
    assert "not mentioned" in join_messages(cohort)
    assert_labels(build_cohort_from_text(tmp_path, text, findings=["mass"]), Mass=[0, 0, 0, 0])
    assert np.isnan(build_cohort_from_text(tmp_path, text, blank="unknown").targets).sum() == 9


def test_blank_policy_is_required_for_ambiguous_sparse_table(tmp_path):
    with pytest.raises(HeedmapError, match="--blank negative or --blank unknown"):
        build_cohort_from_text(
            tmp_path, format_table_text(mass="1,1,,,,,0,", edema=",,1,1,,,,"), EIGHT_CASE_IDS
        )
    partly_labeled_cohort = build_cohort_from_text(
        tmp_path, format_table_text(mass="1,0,,,,,0,", edema=",,1,0,,,,"), EIGHT_CASE_IDS
    )
    assert np.isnan(partly_labeled_cohort.targets).sum() == 11


def test_long_table_gives_same_labels_as_wide_table(tmp_path):
    text = "id,finding,value,sex\na,mass,1,F\na,edema,0,F\nb,Mass,0,M\nb,edema,1,M\nc,mass,1,F\n"
    assert_labels(build_cohort_from_text(tmp_path, text), edema=[0, 1, NAN], Mass=[1, 0, 1])
    renamed_text = text.replace("finding,value", "what,seen")
    assert_labels(build_cohort_from_text(tmp_path, renamed_text), edema=[0, 1, NAN], Mass=[1, 0, 1])
    with pytest.raises(HeedmapError, match='line 7: "mass" is "0" here and "1"'):
        build_cohort_from_text(tmp_path, text + "a,mass,0,F")


def test_slice_labels_reduce_to_series_maximum(tmp_path):
    cases = [
        create_series_case("s1", ["ID_a1", "ID_a2"]),
        create_series_case("s2", ["x", "y"], aliases=("ID_b1", "ID_b2")),
    ]
    labels_by_slice = {"a1": (0, 0), "a2": (1, 0), "b1": (0, 0), "b2": (0, "")}
    rows = [
        f"ID_{name}_{finding},{value}"
        for name, values in labels_by_slice.items()
        for finding, value in zip(["any", "epidural"], values, strict=True)
    ]
    cohort = build_cohort_from_text(tmp_path, "\n".join(["ID,Label", *rows, rows[0]]), cases)
    assert_labels(cohort, any=[1, 0], epidural=[0, NAN])
    assert "maximum" in join_messages(cohort)
    with pytest.raises(HeedmapError, match="different labels"):
        build_cohort_from_text(tmp_path, "ID,any\nID_a1,0\nID_a1,1\nID_a2,1", cases)


def test_long_table_detection_ignores_case_id_suffixes(tmp_path):
    names = ["1_left", "1_right", "2_left", "2_right"]
    text = "\n".join(["image,label", *(f"{name},{index % 2}" for index, name in enumerate(names))])
    cohort = build_cohort_from_text(tmp_path, text, " ".join(names))
    assert get_case_ids(cohort) == names
    assert_labels(cohort, label=[0, 1, 0, 1])


@pytest.mark.parametrize(
    "name",
    [
        *("sex", "Patient Gender", "MALE", "is_frontal", "ViewPosition", "site", "site_B", "AP/PA"),
        *("split", "is_test", "fold", "age", "age_group", "Follow-up #", "scanner_id"),
        "Unnamed: 0",
    ],
)
def test_label_inference_ignores_binary_metadata_columns(tmp_path, name):
    text = format_table_text(**{name: "0,1,0,1"}, mass="1,1,0,0")
    cohort = build_cohort_from_text(tmp_path, text)
    assert cohort.task.findings == ("mass",)
    assert f'Ignored column "{name}"' in join_messages(cohort)
    assert build_cohort_from_text(tmp_path, text, findings=[name]).task.findings == (name,)


def test_label_inference_accepts_findings_that_resemble_metadata(tmp_path):
    names = ["Lateral meniscus tear", "Support Devices", "fluid", "pain", "Age-related atrophy"]
    cohort = build_cohort_from_text(tmp_path, format_table_text(**dict.fromkeys(names, "0,1,0,1")))
    assert set(cohort.task.findings) == set(names)


def test_label_inference_prefers_label_column_and_rejects_ties(tmp_path):
    cohort = build_cohort_from_text(tmp_path, format_table_text(ffpe="0,1,0,1", label="1,1,0,0"))
    assert cohort.task.findings == ("label",)
    assert 'Ignored column "ffpe"' in join_messages(cohort)
    for text in (
        format_table_text(ffpe="0,1,0,1", dx="p,q,p,q"),
        format_table_text(kras="m,w,m,w", braf="m,m,w,w"),
    ):
        with pytest.raises(HeedmapError, match="Choose with --findings"):
            build_cohort_from_text(tmp_path, text)
    with pytest.raises(HeedmapError, match="expected a label column"):
        build_cohort_from_text(tmp_path, format_table_text(sex="M,F,M,F", score="0.1,0.5,0.7,0.2"))


@pytest.mark.parametrize("name", ["mass", "label"])
@pytest.mark.parametrize("cell", ["1?", "#REF!", "0.5"])
@pytest.mark.parametrize("is_explicit", [False, True])
def test_binary_labels_reject_malformed_cell(tmp_path, name, cell, is_explicit):
    text = format_table_text(**{name: f"1,0,{cell},1"}, edema="0,1,0,1")
    with pytest.raises(
        HeedmapError, match=f'line 4: expected a label .* column "{name}", got ".*"'
    ):
        build_cohort_from_text(tmp_path, text, findings=[name] if is_explicit else None)


def test_findings_option_selects_columns_or_label_names(tmp_path):
    wide_text = format_table_text(mass="1,0,0,1", edema="0,1,0,1", nodule="0,0,1,1")
    cohort = build_cohort_from_text(tmp_path, wide_text, findings=["Nodule", "mass"])
    assert cohort.task.findings == ("nodule", "mass")
    assert_labels(
        build_cohort_from_text(tmp_path, MULTILABEL_CSV, findings=["mass"]), Mass=[1, 0, 1, 0]
    )
    assert build_cohort_from_text(tmp_path, MULTICLASS_CSV, findings=["subtype"]).task.is_exclusive
    subset_cohort = build_cohort_from_text(tmp_path, MULTICLASS_CSV, findings=["LUSC", "LUAD"])
    assert_labels(subset_cohort, LUSC=[0, 0, 1, 0], LUAD=[0, 1, 0, 0])
    assert not subset_cohort.task.is_exclusive
    for text in (wide_text, MULTILABEL_CSV):
        with pytest.raises(HeedmapError, match='named "Hernia" \\(--findings'):
            build_cohort_from_text(tmp_path, text, findings=["mass", "Hernia"])


def test_task_labels_allow_findings_absent_from_table(tmp_path):
    options = {"findings": ["Hernia", "MASS"], "has_model_findings": True}
    cohort = build_cohort_from_text(tmp_path, format_table_text(mass="1,0,0,1"), **options)
    assert cohort.task.findings == ("Hernia", "MASS")
    assert_labels(cohort, Hernia=[NAN] * 4, MASS=[1, 0, 0, 1])
    assert_labels(
        build_cohort_from_text(tmp_path, MULTILABEL_CSV, **options),
        Hernia=[0] * 4,
        MASS=[1, 0, 1, 0],
    )
    coded_text = format_table_text(sex="0,1,2,1", label="0,1,1,0")
    class_cohort = build_cohort_from_text(
        tmp_path, coded_text, findings=["0", "1", "2"], has_model_findings=True
    )
    assert_labels(class_cohort, **{"0": [1, 0, 0, 1], "1": [0, 1, 1, 0], "2": [0] * 4})
    with pytest.raises(HeedmapError, match="which the model predicts"):
        build_cohort_from_text(tmp_path, MULTICLASS_CSV, **options)


def test_finding_order_is_independent_of_table_format(tmp_path):
    wide_text = format_table_text(Mass="1,0", edema="1,1")
    long_text = "id,finding,value\na,Mass,1\na,edema,1\nb,Mass,0\nb,edema,1"
    for text in (wide_text, long_text, format_table_text(label="Mass|edema,edema")):
        assert build_cohort_from_text(tmp_path, text).task.findings == ("edema", "Mass")
    cohort = build_cohort_from_text(tmp_path, format_table_text(label="10,2,1"))
    assert cohort.task.findings == ("1", "2", "10")


def test_label_inference_rejects_too_many_findings(tmp_path):
    text = format_table_text(
        **{f"sign {index}": "0,1,0,1" for index in range(limits.MAX_FINDINGS + 1)}
    )
    with pytest.raises(HeedmapError, match="expected at most 100 findings"):
        build_cohort_from_text(tmp_path, text)
    assert build_cohort_from_text(tmp_path, text, findings=["sign 7"]).task.findings == ("sign 7",)
