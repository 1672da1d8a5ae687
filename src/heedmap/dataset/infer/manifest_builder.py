"""Construction of a manifest from an arbitrary label table and the discovered cases."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from heedmap.data.case import Case
from heedmap.data.case_set import CaseSet
from heedmap.data.specs import Covariate, LabelingSpec, ReadingSpec
from heedmap.dataset.infer.bag_assembly import (
    CaseEntry,
    build_entries,
    extract_metadata_columns,
    find_bag_column,
    has_consistent_labels,
    merge_labels,
)
from heedmap.dataset.infer.columns import describe_ignored_columns
from heedmap.dataset.infer.covariates import (
    attach_covariates,
    infer_covariates,
    resolve_covariate_columns,
)
from heedmap.dataset.infer.fixed_splits import apply_fixed_splits
from heedmap.dataset.infer.labels import ParsedLabels, read_labels, read_task_labels
from heedmap.dataset.infer.matching import ColumnMatching, match_table
from heedmap.dataset.infer.patients import find_sites, group_patients
from heedmap.dataset.infer.reshaping import aggregate_box_rows, join_tables, pivot_long_table
from heedmap.dataset.manifest import Manifest
from heedmap.io.tables import headers
from heedmap.io.tables.table import Table, read_table
from heedmap.options import DatasetOptions, TableOptions
from heedmap.tasks import MultiLabelTask, Task
from heedmap.utils.errors import Failure
from heedmap.utils.text import format_count, quote_names


def infer_manifest(table: Table, case_set: CaseSet, options: DatasetOptions) -> Manifest:
    """Match `table` to `case_set`, and infer the task, targets, patients and splits."""
    full_table, matching, matched_table, reserved_columns = _reshape_and_match(
        table, case_set, options, can_unstack=True
    )
    if isinstance(options.splits, str):
        reserved_columns.add(matched_table.find_column(options.splits) or "")
    if options.site:
        reserved_columns.add(matched_table.require_column(options.site, "--site"))
    covariate_columns = resolve_covariate_columns(matched_table, options)
    reserved_columns.update(covariate_columns)
    labels = read_labels(matched_table, reserved_columns, options)
    has_patient_labels = options.patients is not None and not _has_file_labels(
        table, matching, labels
    )
    entries, bag_column = _build_bags(
        matched_table, matching, labels, options, has_patient_labels=has_patient_labels
    )
    covariates = infer_covariates(matched_table, covariate_columns, labels.columns)
    cases = attach_covariates(matched_table, entries, covariates)
    entries = [entry._replace(case=case) for entry, case in zip(entries, cases, strict=True)]
    manifest, used_columns = _assemble_manifest(
        case_set, full_table, matching, matched_table, entries, labels, options
    )
    # `predict` would merge each patient's files into a bag, unless the file column is the id.
    can_merge_files = find_bag_column(matched_table, matching, None, can_group_by_patient=True)
    stored_id_column = bag_column or options.id or (matching.column if can_merge_files else None)
    manifest = replace(
        manifest,
        id_column=bag_column or matching.column,
        covariates=covariates,
        sites=find_sites(matched_table, entries, options.site),
        reading_spec=ReadingSpec(is_unstacked=matching.is_unstacked),
        labeling_spec=LabelingSpec(
            stored_id_column, options.group, options.blank, options.uncertain
        ),
        notes=[*_describe_entries(entries, matching, bag_column), *manifest.notes],
        interpretation_notes=[
            f"Labels: {labels.task.describe_target_columns()}.",
            *describe_ignored_columns(
                matched_table, {*reserved_columns, *used_columns, bag_column}
            ),
        ],
    )
    if has_patient_labels and not bag_column and manifest.patient_indices.max() + 1 < len(entries):
        manifest = manifest.add_notes(
            "The labels are per patient, and each file is a separate case with its patient's "
            'label. To merge a patient\'s files into one case, name the file column "path" and '
            "omit --id."
        )
    return apply_fixed_splits(manifest, matched_table, entries, [options.splits], options.encoding)


def match_task_labels(
    table: Table, case_set: CaseSet, options: TableOptions, task: Task
) -> Manifest:
    """Read the targets of `task` for cases that were already predicted, without regrouping them."""
    full_table, matching, matched_table, reserved_columns = _reshape_and_match(
        table, case_set, options, can_unstack=False
    )
    labels = read_task_labels(matched_table, reserved_columns, options, task)
    entries = build_entries(matched_table, matching, should_keep_separate=True)
    manifest, _ = _assemble_manifest(
        case_set, full_table, matching, matched_table, entries, labels, options
    )
    return manifest


def match_covariates(
    table: Table, case_set: CaseSet, options: TableOptions, covariates: Sequence[Covariate]
) -> CaseSet:
    """Attach covariate values to the cases to predict. A case without a row becomes a failure."""
    _, matching, matched_table, _ = _reshape_and_match(table, case_set, options, can_unstack=False)
    entries = build_entries(matched_table, matching, should_keep_separate=True)
    cases_by_id = {case.id: case for case in attach_covariates(matched_table, entries, covariates)}
    reason = f"it has no row in {table.path.name}, and the model requires covariates."
    case_set = case_set.exclude_failures(
        Failure(case_id, reason) for case_id in case_set.ids if case_id not in cases_by_id
    )
    return replace(case_set, cases=[cases_by_id[case_id] for case_id in case_set.ids])


def build_unlabeled_manifest(case_set: CaseSet) -> Manifest:
    """Return a manifest without targets, with patients and sites from file names and headers."""
    empty_table = Table(case_set.sources[0].path, {}, range(len(case_set.cases)))
    entries = [CaseEntry(case, [case], [row]) for row, case in enumerate(case_set.cases)]
    grouping = group_patients(empty_table, entries, None)
    return Manifest(
        case_set.cases,
        case_set.failures,
        task=MultiLabelTask(()),
        targets=np.empty((len(entries), 0), np.float32),
        patient_indices=grouping.patient_indices,
        patient_names=grouping.patient_names,
        sites=find_sites(empty_table, entries),
        patient_id_origin=grouping.origin,
        notes=grouping.notes,
    )


def group_files(table: Table, cases: list[Case], id_column: str | None) -> list[Case]:
    """Merge the files that `table` lists under one id, or by their directory, into one case.

    Cases without a row follow, unchanged.
    """
    matching = match_table(table, cases, id_column, can_unstack=True)
    matched_table = matching.select_matched_rows(table)
    bag_column = find_bag_column(matched_table, matching, id_column, can_group_by_patient=True)
    bags = [entry.case for entry in build_entries(matched_table, matching, bag_column)]
    unmatched_cases = matching.list_unmatched_cases()
    if duplicate_ids := sorted({case.id for case in bags} & {case.id for case in unmatched_cases}):
        raise table.make_error(
            f"{quote_names(duplicate_ids)} is both a case id and the name of a file without a row. "
            "Add a row for that file."
        )
    return bags + unmatched_cases


def _reshape_and_match(
    table: Table, case_set: CaseSet, options: TableOptions, *, can_unstack: bool
) -> tuple[Table, ColumnMatching, Table, set[str]]:
    """Return the reshaped table, its matching, its matched rows, and its id and group columns."""
    full_table = aggregate_box_rows(table)
    if not full_table.finding_columns:
        full_table = pivot_long_table(table, case_set.ids, options.id)
    if options.patients is not None:
        patient_table = read_table(options.patients, options.encoding)
        patient_table = pivot_long_table(patient_table, case_set.ids, options.id)
        full_table = join_tables(full_table, patient_table)
    matching = match_table(full_table, case_set.cases, options.id, can_unstack=can_unstack)
    matched_table = matching.select_matched_rows(full_table)
    option_columns = (
        matched_table.find_column(name) or "" for name in (options.id, options.group) if name
    )
    return full_table, matching, matched_table, {matching.column, *option_columns}


def _assemble_manifest(
    case_set: CaseSet,
    full_table: Table,
    matching: ColumnMatching,
    matched_table: Table,
    entries: list[CaseEntry],
    labels: ParsedLabels,
    options: TableOptions,
) -> tuple[Manifest, list[str]]:
    """Return the manifest, and the columns from which its targets and patients were read."""
    grouping = group_patients(matched_table, entries, options.group)
    notes = list(full_table.notes)
    if empty_id_count := full_table.columns[matching.column].count(""):
        notes.append(f"Excluded: {format_count(empty_id_count, 'row')} with no id.")
    manifest = Manifest(
        [entry.case for entry in entries],
        case_set.failures,
        task=labels.task,
        targets=merge_labels(matched_table, matching, entries, labels),
        patient_indices=grouping.patient_indices,
        patient_names=grouping.patient_names,
        sites=find_sites(matched_table, entries),
        patient_id_origin=grouping.origin,
        metadata_columns=extract_metadata_columns(matched_table, entries, labels.columns),
        rows_without_case=matching.list_unmatched_ids(full_table),
        cases_without_row=[case.id for case in matching.list_unmatched_cases()],
        notes=[*notes, *labels.notes, *grouping.notes],
    )
    return manifest, labels.columns + grouping.columns


def _build_bags(
    table: Table,
    matching: ColumnMatching,
    labels: ParsedLabels,
    options: TableOptions,
    *,
    has_patient_labels: bool,
) -> tuple[list[CaseEntry], str | None]:
    """Return the entries, and the column that grouped files into bags, if any."""
    # A patient's slides share one diagnosis. A patient's radiographs are separate examinations,
    # unless the label is per patient: then it may apply to only one of them.
    has_slides = all(case.kind in ("slide", "features") for case in matching.cases if case.sources)
    can_group_slides = has_slides and (
        options.patients is not None or headers.is_path(matching.column)
    )
    bag_column = find_bag_column(
        table, matching, options.id, can_group_by_patient=can_group_slides or has_patient_labels
    )
    entries = build_entries(table, matching, bag_column)
    is_inferred_patient_column = bag_column and headers.is_patient(bag_column) and not options.id
    if is_inferred_patient_column and not has_consistent_labels(entries, labels):
        return build_entries(table, matching), None
    return entries, bag_column


def _has_file_labels(first_table: Table, matching: ColumnMatching, labels: ParsedLabels) -> bool:
    """Return whether the labels and the file names come from the same one of two joined tables."""
    has_labels = any(name in first_table.columns for name in labels.columns)
    return (matching.column in first_table.columns) == has_labels


def _describe_entries(
    entries: list[CaseEntry], matching: ColumnMatching, bag_column: str | None
) -> list[str]:
    notes = []
    if matching.is_unstacked:
        notes.append(
            "The ids refer to individual images, so directories of numbered images are not read "
            "as volumes."
        )
    file_count = sum(len(entry.member_cases) for entry in entries)
    if file_count > len(entries):
        criterion = "directory"
        if bag_column:
            criterion = f'column "{bag_column}" (--id "{matching.column}" keeps them separate)'
        notes.append(f"{file_count:,} files form {len(entries):,} cases, grouped by {criterion}.")
    elif len(matching.matches_by_id) > len(entries):
        notes.append(
            "Several rows refer to slices or files of one case: the case's label is their maximum."
        )
    return notes
