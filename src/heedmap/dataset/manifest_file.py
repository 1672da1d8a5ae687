"""Writing and reading of a manifest CSV file, which has one row per source and a fixed schema."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import zip_longest
from pathlib import Path

import numpy as np

from heedmap.data.case import Case, Source
from heedmap.data.case_set import CaseSet
from heedmap.data.specs import LabelingSpec, ReadingSpec
from heedmap.dataset.infer.bag_assembly import (
    CaseEntry,
    extract_metadata_columns,
    get_first_value,
    merge_cases,
    merge_row_groups,
    reject_label_conflicts,
)
from heedmap.dataset.infer.covariates import (
    attach_covariates,
    infer_covariates,
    resolve_covariate_columns,
)
from heedmap.dataset.infer.fixed_splits import apply_fixed_splits
from heedmap.dataset.infer.labels import read_labels
from heedmap.dataset.infer.lookup import normalize_id
from heedmap.dataset.manifest import Manifest
from heedmap.dataset.subgroups import encode_sites
from heedmap.io.tables.cells import is_missing
from heedmap.io.tables.numbers import format_numbers
from heedmap.io.tables.table import Table
from heedmap.options import DatasetOptions
from heedmap.storage.csv_files import open_csv_writer, unescape_cell
from heedmap.utils.connected_components import group_by_shared_names
from heedmap.utils.errors import Failure
from heedmap.utils.text import escape_surrogates, quote_names

MANIFEST_COLUMNS = ("case", "source", "role", "patient", "site", "split")
MANIFEST_ORIGIN = "the manifest"

CaseFinder = Callable[[str | None], CaseSet]
"""Discovers the cases. The argument selects the series of each DICOM study; None is the default."""


def write_manifest(path: Path, manifest: Manifest) -> None:
    value_columns = manifest.task.format_target_cells(manifest.targets)
    for index, covariate in enumerate(manifest.covariates):
        if covariate.name in MANIFEST_COLUMNS:
            continue
        values = [case.covariates[index] for case in manifest.cases]
        if covariate.levels is not None:
            value_columns[covariate.name] = [str(value or "") for value in values]
        else:
            value_columns[covariate.name] = format_numbers(np.array(values, float))
    value_names = [f"{name} label" if name in MANIFEST_COLUMNS else name for name in value_columns]
    split_cells = _format_split_cells(manifest)
    columns = [manifest.patient_names, manifest.sites, split_cells, *value_columns.values()]
    with open_csv_writer(path, [*MANIFEST_COLUMNS, *value_names]) as write_row:
        for case, *cells in zip(manifest.cases, *columns, strict=True):
            for source in case.sources:
                write_row([case.id, _format_source_cell(source), source.role, *cells])


def pseudonymize_manifest(manifest: Manifest) -> Manifest:
    """Replace patient and site names by 1-based numbers, so that a report may include them."""
    sites = [str(index + 1) if index >= 0 else "" for index in encode_sites(manifest).tolist()]
    patient_names = [str(index + 1) for index in manifest.patient_indices]
    return replace(manifest, patient_names=patient_names, sites=sites)


def to_manifest_table(table: Table) -> Table | None:
    """Return `table` with canonical column names and unescaped cells, or None if not a manifest."""
    canonical_names = {table.find_column(name): name for name in MANIFEST_COLUMNS}
    if None in canonical_names:
        return None
    columns: dict[str, Sequence[str]] = {
        canonical_names.get(name, unescape_cell(name)): [*map(unescape_cell, cells)]
        for name, cells in table.columns.items()
    }
    return replace(table, columns=columns)


def read_manifest(table: Table, find_cases: CaseFinder, options: DatasetOptions) -> Manifest:
    """Build the manifest that `table`, a result of `to_manifest_table`, describes."""
    if options.id or options.patients is not None:
        raise table.make_error(
            "a manifest already defines its cases and patients. Remove --id and --patients."
        )
    case_set, entries, reading_spec = resolve_manifest_cases(table, find_cases)
    matched_rows = sorted(row for entry in entries for row in entry.rows)
    new_indices = {row: index for index, row in enumerate(matched_rows)}
    entries = [entry._replace(rows=[new_indices[row] for row in entry.rows]) for entry in entries]
    missing_sources = [
        name for row, name in enumerate(table.columns["source"]) if row not in new_indices
    ]
    table = table.select_rows(matched_rows)
    group_columns = ["patient"]
    if options.group:
        group_columns.append(table.require_column(options.group, "--group"))
    covariate_columns = resolve_covariate_columns(table, options)
    site_column = table.require_column(options.site or "site", "--site")
    reserved_columns = (*MANIFEST_COLUMNS, *group_columns, *covariate_columns, site_column)
    label_columns = [name for name in table.columns if name not in reserved_columns]
    if not label_columns:
        raise table.make_error(
            "the manifest has no labels. Add a 0/1 column per finding, or a column of classes."
        )
    findings = None if options.regress or options.time else options.findings or label_columns
    label_options = replace(options, findings=findings, blank=options.blank or "unknown")
    labels = read_labels(table, [*MANIFEST_COLUMNS, *covariate_columns], label_options)
    covariates = infer_covariates(table, covariate_columns, labels.columns)
    targets, has_conflict = merge_row_groups([entry.rows for entry in entries], labels.values)
    reject_label_conflicts(table, entries, has_conflict)

    def list_cells(entry: CaseEntry, column: str) -> list[str]:
        cells = (table.columns[column][row] for row in entry.rows)
        return [cell for cell in cells if not is_missing(cell)]

    patient_keys = [
        [(name, normalize_id(cell)) for name in group_columns for cell in list_cells(entry, name)]
        for entry in entries
    ]
    has_patient_ids = any(patient_keys)
    source_names = {source.name for entry in entries for source in entry.case.sources}
    manifest = Manifest(
        attach_covariates(table, entries, covariates),
        case_set.failures,
        covariates=covariates,
        task=labels.task,
        targets=targets,
        patient_indices=group_by_shared_names(patient_keys),
        patient_names=[get_first_value(table.columns["patient"], entry.rows) for entry in entries],
        sites=[get_first_value(table.columns[site_column], entry.rows) for entry in entries],
        metadata_columns=extract_metadata_columns(
            table, entries, [*labels.columns, "source", "role"]
        ),
        patient_id_origin=MANIFEST_ORIGIN if has_patient_ids else None,
        id_column="case",
        reading_spec=reading_spec,
        labeling_spec=LabelingSpec(None, options.group, options.blank, options.uncertain),
        rows_without_case=missing_sources,
        cases_without_row=[case.id for case in case_set.cases if case.id not in source_names],
        notes=labels.notes,
        interpretation_notes=[f"Labels: {labels.task.describe_target_columns()}."],
    )
    split_columns = _parse_split_cells(table.columns["split"])
    table = replace(table, columns=table.columns | split_columns)
    split_specs = list(split_columns) if options.splits is None else [options.splits]
    return apply_fixed_splits(manifest, table, entries, split_specs, options.encoding)


def resolve_manifest_cases(
    table: Table, find_cases: CaseFinder
) -> tuple[CaseSet, list[CaseEntry], ReadingSpec]:
    """Return all discovered cases, an entry per manifest case that has files, and their spec."""
    get_source_index = cache(lambda series: _SourceIndex(find_cases(series)))
    roles_by_name: dict[str, list[str]] = {}
    for name, role in zip(table.columns["source"], table.columns["role"], strict=True):
        roles_by_name.setdefault(name, []).extend(filter(None, [role]))
    source_rows_by_case: dict[str, dict[Source, int]] = {}
    rows_by_source: dict[Source, int] = {}
    series_counts: Counter[str | None] = Counter()
    failures = []
    rows = zip(table.columns["case"], table.columns["source"], table.columns["role"], strict=True)
    for row, (case_id, name, role) in enumerate(rows):
        source = get_source_index(None).find_source(name)
        if not source:
            continue
        is_other_series = role and source.kind == "volume" and source.role not in ("", role)
        if is_other_series:
            # Request all the series that the manifest lists for this DICOM study.
            series = ",".join(dict.fromkeys(roles_by_name[name]))
            source = get_source_index(series).find_source(name, role if series != role else "")
            if not source:
                failures.append(Failure(case_id, f"its study has no series {quote_names([role])}."))
                continue
        if not case_id or rows_by_source.setdefault(source, row) != row:
            problem = "is listed twice" if case_id else "has no case id"
            raise table.make_error(
                f"line {table.line_numbers[row]}: the source {quote_names([name])} {problem}. "
                "Correct that row."
            )
        series_counts[role if is_other_series else None] += 1
        source_rows_by_case.setdefault(case_id, {})[replace(source, role=role or source.role)] = row
    case_set = get_source_index(None).case_set
    failed_ids = {failure.case for failure in failures}
    entries = []
    for case_id, source_rows in sorted(source_rows_by_case.items()):
        member_cases = [Case(source.name, (source,)) for source in source_rows]
        merged_case = merge_cases(table, case_id, member_cases)
        if case_id not in failed_ids:
            entries.append(CaseEntry(merged_case, member_cases, list(source_rows.values())))
    if not entries:
        raise table.make_error(
            "none of its sources matches an input file.\n"
            f"The manifest lists {quote_names(table.columns['source'], 2)}; the files are "
            f"{quote_names(map(_format_source_cell, case_set.sources), 2)}."
        )
    has_undiscovered_sources = not set(rows_by_source) <= set(case_set.sources)
    is_unstacked = has_undiscovered_sources and entries[0].case.kind == "image"
    cases = list(case_set.cases)
    if is_unstacked:
        cases = [image_case for case in cases for image_case in case.split_stack()]
    reading_spec = ReadingSpec(series_counts.most_common(1)[0][0], is_unstacked=is_unstacked)
    return CaseSet(cases, case_set.failures + failures), entries, reading_spec


class _SourceIndex:
    """Looks up a source by its manifest cell, even if a spreadsheet converted `049` to `49`."""

    def __init__(self, case_set: CaseSet) -> None:
        self.case_set = case_set
        unstacked_cases = [member for case in case_set.cases for member in case.split_stack()]
        self._sources_by_cell = {
            _format_source_cell(source): source
            for case in (*unstacked_cases, *case_set.cases)
            for source in case.sources
        }
        self._sources_by_name_and_role = {
            (source.name, source.role): source for source in case_set.sources
        }
        key_counts = Counter(map(normalize_id, self._sources_by_cell))
        self._sources_by_key = {
            normalize_id(cell): source
            for cell, source in self._sources_by_cell.items()
            if key_counts[normalize_id(cell)] == 1
        }

    def find_source(self, cell: str, role: str = "") -> Source | None:
        source = self._sources_by_cell.get(cell) or self._sources_by_key.get(normalize_id(cell))
        if source and role:
            return self._sources_by_name_and_role.get((source.name, role))
        return source


def _format_source_cell(source: Source) -> str:
    """Return the path relative to the input directory, or the UID of a DICOM study without one."""
    directory, separator, stem = source.name.rpartition("/")
    file_name = escape_surrogates(source.path.name)
    return f"{directory}{separator}{file_name}" if file_name.startswith(f"{stem}.") else source.name


def _format_split_cells(manifest: Manifest) -> list[object]:
    """Return each case's fold index if the splits are folds, else its subsets joined by `|`."""
    subsets = np.full((len(manifest.cases), len(manifest.splits)), "", "U5")
    for split_index, split in enumerate(manifest.splits):
        for subset in ("train", "val", "test"):
            subsets[getattr(split, subset), split_index] = subset
    is_test = subsets == "test"
    if (
        subsets.shape[1] > 1
        and (is_test | (subsets == "train")).all()
        and is_test.sum(1).max() == 1
    ):
        return list(np.where(is_test.any(1), is_test.argmax(1), -1).tolist())
    return ["|".join(row) for row in subsets]


def _parse_split_cells(cells: Sequence[str]) -> dict[str, Sequence[str]]:
    """Expand cells of `|`-separated subsets into one column per split; none if all are empty."""
    subsets_per_row = [cell.split("|") for cell in cells]
    split_count = max(map(len, subsets_per_row)) if any(cells) else 0
    names = ["split"] if split_count == 1 else [f"split {index}" for index in range(split_count)]
    return dict(zip(names, zip_longest(*subsets_per_row, fillvalue=""), strict=False))
