"""Builders for cases without files on disk, and for cohorts from inline tables."""

from pathlib import Path
from textwrap import dedent

import numpy as np

from heedmap.data.case import Case, Source
from heedmap.data.case_set import CaseSet
from heedmap.data.specs import LabelingSpec
from heedmap.dataset.loading import load_ground_truth, load_manifest
from heedmap.options import DatasetOptions
from heedmap.tasks import MultiLabelTask

NAN = np.nan


def create_image_case(case_id, **fields):
    path = Path("/scans") / f"{case_id}.png"
    return Case(case_id, (Source("picture", "image", path, (path,), **fields),))


def create_feature_case(case_id):
    path = Path("/features") / f"{case_id}.h5"
    return Case(case_id, (Source("features", "features", path, (path,)),))


def create_stack_case(case_id, slice_count=3):
    directory = Path("/scans") / case_id
    files = tuple(directory / f"{position}.jpg" for position in range(1, slice_count + 1))
    return Case(case_id, (Source("stack", "volume", directory, files),))


def create_series_case(case_id, stems, **fields):
    files = tuple(Path("/scans") / f"{stem}.dcm" for stem in stems)
    return Case(case_id, (Source("dicom", "volume", Path("/scans"), files, **fields),))


def write_table_text(directory, text, name="labels.csv"):
    path = directory / name
    path.write_bytes(dedent(text).lstrip("\n").encode())
    return path


def build_cohort(table, cases, options, *, has_model_findings=False):
    """Load a manifest. With `has_model_findings`, `options.findings` act as a trained model's."""
    if has_model_findings:
        task = MultiLabelTask(tuple(options.findings or ()))
        return load_ground_truth(table, CaseSet(cases), options, task, LabelingSpec())
    return load_manifest(table, lambda series: CaseSet(cases), options)


def build_cohort_from_text(
    directory, text, cases="a b c d", *, has_model_findings=False, **options
):
    """`cases` is a list of cases, or a string of space-separated ids of image cases."""
    if isinstance(cases, str):
        cases = [create_image_case(case_id) for case_id in cases.split()]
    return build_cohort(
        write_table_text(directory, text),
        cases,
        DatasetOptions(**options),
        has_model_findings=has_model_findings,
    )


def format_table_text(**columns):
    """Return CSV text for the cases a, b, c, ..., from one comma-separated string per column."""
    rows = zip(*(text.split(",") for text in columns.values()), strict=True)
    lines = [",".join([chr(ord("a") + index), *row]) for index, row in enumerate(rows)]
    return "\n".join([",".join(["id", *columns]), *lines])


def get_case_ids(cohort):
    return [case.id for case in cohort.cases]


def join_messages(cohort):
    return "\n".join(cohort.interpretation_notes + cohort.notes)


def assert_labels(cohort, **expected):
    assert sorted(cohort.task.findings) == sorted(expected)
    assert cohort.targets.dtype == np.float32
    np.testing.assert_array_equal(
        cohort.targets.T, [expected[name] for name in cohort.task.findings]
    )
