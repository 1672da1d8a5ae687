"""Loading of a user's table for each command: as a manifest, or by inferring its structure."""

from dataclasses import replace

from heedmap.data.case_set import CaseSet
from heedmap.data.specs import InputSpec, LabelingSpec
from heedmap.dataset.infer.covariates import drop_rare_levels
from heedmap.dataset.infer.manifest_builder import (
    group_files,
    infer_manifest,
    match_covariates,
    match_task_labels,
)
from heedmap.dataset.manifest import Manifest
from heedmap.dataset.manifest_file import (
    CaseFinder,
    read_manifest,
    resolve_manifest_cases,
    to_manifest_table,
)
from heedmap.dataset.tcga import assign_tcga_institutions
from heedmap.io.tables.table import read_table
from heedmap.options import DatasetOptions, TableLike, TableOptions
from heedmap.tasks import Task
from heedmap.utils.errors import HeedmapError
from heedmap.utils.text import quote_names


def load_manifest(labels: TableLike, find_cases: CaseFinder, options: DatasetOptions) -> Manifest:
    """Return the training dataset that the table `labels` describes."""
    table = read_table(labels, options.encoding)
    if manifest_table := to_manifest_table(table):
        manifest = read_manifest(manifest_table, find_cases, options)
    else:
        manifest = infer_manifest(table, find_cases(None), options)
    return drop_rare_levels(assign_tcga_institutions(manifest))


def load_grouped_cases(
    table: TableLike, find_cases: CaseFinder, options: TableOptions, labeling_spec: LabelingSpec
) -> CaseSet:
    """Return the cases to predict, with their files grouped by `table`.

    The id column defaults to that of training, which `labeling_spec` records.
    """
    parsed_table = read_table(table, options.encoding)
    if manifest_table := to_manifest_table(parsed_table):
        case_set, entries, _ = resolve_manifest_cases(manifest_table, find_cases)
        return replace(case_set, cases=[entry.case for entry in entries])
    case_set = find_cases(None)
    id_column = options.id or (labeling_spec.id and parsed_table.find_column(labeling_spec.id))
    return replace(case_set, cases=group_files(parsed_table, case_set.cases, id_column))


def load_covariates(
    table: TableLike | None, case_set: CaseSet, options: TableOptions, input_spec: InputSpec
) -> CaseSet:
    """Return `case_set` with the values from `table` of the covariates that the model requires."""
    if table is None:
        names = quote_names((covariate.name for covariate in input_spec.covariates), 8)
        raise HeedmapError(
            f"the model requires the covariates {names}.\n"
            "Pass --table with those columns and a row for each case. Cells may be empty."
        )
    parsed_table = read_table(table, options.encoding)
    if manifest_table := to_manifest_table(parsed_table):
        parsed_table = manifest_table
        options = replace(options, id="case")
    training_id_column = input_spec.labeling_spec.id
    id_column = options.id or (training_id_column and parsed_table.find_column(training_id_column))
    options = replace(options, id=id_column)
    return match_covariates(parsed_table, case_set, options, input_spec.covariates)


def load_ground_truth(
    labels: TableLike,
    case_set: CaseSet,
    options: TableOptions,
    task: Task,
    labeling_spec: LabelingSpec,
) -> Manifest:
    """Return the predicted cases of `case_set` with their targets from the table `labels`.

    Options that are unset default to those of training, which `labeling_spec` records.
    """
    table = read_table(labels, options.encoding)
    if manifest_table := to_manifest_table(table):
        columns = {
            "path" if name == "source" else name: cells
            for name, cells in manifest_table.columns.items()
        }
        table = replace(manifest_table, columns=columns)
        labeling_spec = LabelingSpec(blank="unknown")
    options = replace(
        options,
        id=options.id or (labeling_spec.id and table.find_column(labeling_spec.id)),
        group=options.group or (labeling_spec.group and table.find_column(labeling_spec.group)),
        blank=options.blank or labeling_spec.blank,
        uncertain=options.uncertain or labeling_spec.uncertain,
    )
    return assign_tcga_institutions(match_task_labels(table, case_set, options, task))
