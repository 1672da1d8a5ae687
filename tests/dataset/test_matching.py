import pytest
from hypothesis import given
from hypothesis import strategies as st

from heedmap.data.case import Case
from heedmap.dataset.infer.manifest_builder import group_files
from heedmap.dataset.summary import describe_manifest
from heedmap.io.tables.table import read_table
from heedmap.utils.errors import HeedmapError
from tests.dataset.builders import (
    assert_labels,
    build_cohort_from_text,
    create_feature_case,
    create_image_case,
    create_series_case,
    create_stack_case,
    get_case_ids,
    join_messages,
    write_table_text,
)

MULTI_VIEW_CSV = "path,study,patient,mass\nb.png,s1,p,1\nc.png,s2,p,0\na.png,s1,p,1\nd.png,s3,q,0\n"


@pytest.mark.parametrize(
    ("row_id", "case_id"),
    [
        ("007", "007"),
        ("49", "049"),
        ("0049", "49"),
        ("49.0", "049"),
        ("chest.JPG", "chest"),
        ("head.nii.gz", "head"),
        ("Chest_A", "chest_a"),
        ("caf\u00e9", "cafe\u0301"),
        ("./sub/chest.png", "sub/chest"),
        (r"C:\data\sub\chest.png", "sub/chest"),
        ("chest.png", "images_001/images/chest"),
        ("TCGA-A6-2670-01Z.81f2.svs", "TCGA-A6-2670-01Z.81f2"),
        ("1.2.840.10", "1.2.840.10"),
        ("NA", "NA"),
    ],
)
def test_matching_accepts_equivalent_id_spellings(tmp_path, row_id, case_id):
    cohort = build_cohort_from_text(tmp_path, f"id,mass\n{row_id},1\nz,0", f"1.2.840.1 {case_id} z")
    assert get_case_ids(cohort) == [case_id, "z"]
    assert_labels(cohort, mass=[1, 0])


def test_matching_prefers_exact_id(tmp_path):
    assert_labels(build_cohort_from_text(tmp_path, "id,mass\n49,1\n049,0", "049 49"), mass=[0, 1])
    cohort = build_cohort_from_text(tmp_path, "id,mass\n49,1\n049,0", "049")
    assert cohort.rows_without_case == ["49"]


def test_matching_prefers_path_that_includes_input_directory(tmp_path):
    cohort = build_cohort_from_text(tmp_path, "path,mass\nother/a.png,0\nscans/a.png,1", "a")
    assert_labels(cohort, mass=[1])


def test_matching_ignores_same_file_name_in_other_directory(tmp_path):
    text = "path,mass\ntrain/p1/view1.jpg,1\ntrain/p2/view1.jpg,0"
    cohort = build_cohort_from_text(tmp_path, text, "p1/view1")
    assert cohort.rows_without_case == ["train/p2/view1.jpg"]


def test_matching_rejects_ambiguous_id(tmp_path):
    with pytest.raises(HeedmapError, match=r'line 3: .*"view1\.jpg" .*"p/view1" and "q/view1"'):
        build_cohort_from_text(tmp_path, "id,mass\nz,0\nview1.jpg,1", "p/view1 q/view1 z")


def test_matching_accepts_dicom_uids_but_not_slice_numbers(tmp_path):
    cases = [
        create_series_case("x", ["1", "2"], aliases=("1.2.3",)),
        create_series_case("7", ["1", "3"]),
    ]
    cohort = build_cohort_from_text(tmp_path, "id,mass\n1.2.3,1\n7,0\n2,0", cases)
    assert_labels(cohort, mass=[1, 0])
    assert cohort.rows_without_case == ["2"]


def test_matching_accepts_duplicate_id_only_with_equal_labels(tmp_path):
    assert_labels(build_cohort_from_text(tmp_path, "id,mass\na,1\nb,0\na.png,yes"), mass=[1, 0])
    with pytest.raises(HeedmapError, match=r'different labels .* "a" on lines 2, 4'):
        build_cohort_from_text(tmp_path, "id,mass\na,1\nb,0\na,0")


def test_matching_error_shows_examples_and_ignores_row_numbers(tmp_path):
    text = ",No,Patient,age,mass\n0,1,P-001,1,1\n1,2,P-002,2,0"
    with pytest.raises(HeedmapError, match=r'"Patient" .*\n.*"P-001", "P-002".*"001".*--id'):
        build_cohort_from_text(tmp_path, text, "001 002")


def test_matching_rejects_conflicting_id_columns(tmp_path):
    text = "id,scan,mass\n1,2,1\n2,1,0"
    with pytest.raises(HeedmapError, match="--id"):
        build_cohort_from_text(tmp_path, text, "1 2")
    assert_labels(build_cohort_from_text(tmp_path, text, "1 2", id="Scan"), mass=[0, 1])
    assert_labels(
        build_cohort_from_text(tmp_path, "id,file,mass\n1,2.png,1\n2,1.png,0", "1 2"), mass=[0, 1]
    )


def test_summary_lists_unmatched_rows_and_cases(tmp_path):
    cohort = build_cohort_from_text(tmp_path, "id,mass\na,1\nx,0\nb,0\ny,1\n,1", "a b c")
    assert (cohort.rows_without_case, cohort.cases_without_row) == (["x", "y"], ["c"])
    text = "\n".join(describe_manifest(cohort))
    assert '2 rows with no file: "x", "y"' in text
    assert '1 case with no row: "c"' in text
    assert "1 row with no id" in text


def test_matching_unstacks_directories_if_ids_are_images(tmp_path):
    cases = [create_stack_case("1", 2), create_stack_case("2", 2)]
    volume_cohort = build_cohort_from_text(tmp_path, "id,mass\n1,1\n2,0\n3,0\n4,1\n5,1", cases)
    assert not volume_cohort.reading_spec.is_unstacked
    text = "patient,file,mass\n1,1/1.jpg,1\n1,1/2.jpg,0\n2,2/1.jpg,0\n2,2/2.jpg,1"
    image_cohort = build_cohort_from_text(tmp_path, text, cases)
    assert image_cohort.reading_spec.is_unstacked
    assert get_case_ids(image_cohort) == ["1/1", "1/2", "2/1", "2/2"]
    assert image_cohort.patient_indices.tolist() == [0, 0, 1, 1]
    single_stack_cohort = build_cohort_from_text(
        tmp_path, "id,mass\n1,1\n2,0\n3,1", [create_stack_case("images")]
    )
    assert get_case_ids(single_stack_cohort) == ["images/1", "images/2", "images/3"]


def test_bag_assembly_merges_files_with_same_id(tmp_path):
    cohort = build_cohort_from_text(tmp_path, MULTI_VIEW_CSV)
    assert get_case_ids(cohort) == ["s1", "s2", "s3"]
    assert [source.path.name for source in cohort.cases[0].sources] == ["a.png", "b.png"]
    assert_labels(cohort, mass=[1, 0, 0])
    assert cohort.patient_indices.tolist() == [0, 0, 1]
    assert get_case_ids(build_cohort_from_text(tmp_path, MULTI_VIEW_CSV, id="path")) == list("abcd")
    with pytest.raises(HeedmapError, match="different labels"):
        build_cohort_from_text(tmp_path, MULTI_VIEW_CSV, id="patient")
    with pytest.raises(HeedmapError, match="one case only"):
        build_cohort_from_text(tmp_path, MULTI_VIEW_CSV + "a.png,s2,p,0")


def test_bag_assembly_merges_patient_slides_but_not_radiographs(tmp_path):
    text = "patient,path,mass\np,a,1\np,b,1\nq,c,0"
    slides = [create_feature_case(case_id) for case_id in "abc"]
    assert get_case_ids(build_cohort_from_text(tmp_path, text, slides)) == ["p", "q"]
    conflicting_text = text.replace("b,1", "b,0")
    assert get_case_ids(build_cohort_from_text(tmp_path, conflicting_text, slides)) == list("abc")
    assert get_case_ids(build_cohort_from_text(tmp_path, text)) == list("abc")
    assert get_case_ids(build_cohort_from_text(tmp_path, text, id="patient")) == ["p", "q"]


def test_bag_assembly_merges_directory_except_in_evaluation(tmp_path):
    text = "study,mass\ns1,1\ns2,0"
    cases = "p/s1/front p/s1/side p/s2/front"
    assert get_case_ids(build_cohort_from_text(tmp_path, text, cases)) == ["p/s1", "p/s2"]
    evaluation_cohort = build_cohort_from_text(
        tmp_path, text, cases, findings=["mass"], has_model_findings=True
    )
    assert get_case_ids(evaluation_cohort) == cases.split()
    assert_labels(evaluation_cohort, mass=[1, 1, 0])


def test_evaluation_matches_bags_by_id(tmp_path):
    cases = [Case(case_id, ()) for case_id in ("s3", "s1")]
    assert_labels(
        build_cohort_from_text(
            tmp_path, MULTI_VIEW_CSV, cases, findings=["mass"], has_model_findings=True
        ),
        mass=[0, 1],
    )


def test_group_files_needs_no_labels_and_retains_unlisted_files(tmp_path):
    table = write_table_text(tmp_path, "patient,path\np,a.png\np,b.png\nq,c.png")
    bags = group_files(read_table(table), [create_image_case(case_id) for case_id in "abcd"], None)
    assert [(bag.id, len(bag.sources)) for bag in bags] == [("p", 2), ("q", 1), ("d", 1)]


def test_join_tables_accepts_patient_and_slide_tables_in_either_order(tmp_path):
    patient_text = "PATIENT,msi\n01,1\n02,0\n03,1"
    slide_text = "patient,FILENAME\n1,a.h5\n2,c.h5\n1,b.h5\n4,d"
    for first, second in ((patient_text, slide_text), (slide_text, patient_text)):
        second_path = write_table_text(tmp_path, second, "other.csv")
        cohort = build_cohort_from_text(
            tmp_path,
            first,
            [create_feature_case(case_id) for case_id in "abcd"],
            patients=second_path,
        )
        assert [len(case.sources) for case in cohort.cases] == [2, 1]
        assert_labels(cohort, msi=[1, 0])
        assert cohort.cases_without_row == ["d"]
        assert "Unmatched: 1 row of the first, 1 of the second" in join_messages(cohort)


@given(order=st.permutations(range(4)))
def test_manifest_is_independent_of_row_order(tmp_path_factory, order):
    header, *rows = MULTI_VIEW_CSV.splitlines()
    directory = tmp_path_factory.getbasetemp()
    actual = build_cohort_from_text(directory, "\n".join([header, *(rows[row] for row in order)]))
    expected = build_cohort_from_text(directory, MULTI_VIEW_CSV)
    assert actual.cases == expected.cases
    assert (actual.targets == expected.targets).all()
    assert (actual.patient_indices == expected.patient_indices).all()
