"""Covariates, the tabular inputs of a model: their types and each case's values."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from heedmap.data.case import Case
from heedmap.data.specs import Covariate
from heedmap.dataset.infer.bag_assembly import CaseEntry
from heedmap.dataset.manifest import Manifest
from heedmap.io.tables.cells import is_missing, is_number
from heedmap.io.tables.numbers import read_numbers
from heedmap.io.tables.sentinels import reject_sentinel_measurements
from heedmap.io.tables.table import Table
from heedmap.io.tables.text_labels import normalize_label_name
from heedmap.options import DatasetOptions, parse_names
from heedmap.utils.errors import HeedmapError
from heedmap.utils.limits import MIN_GROUP_SIZE
from heedmap.utils.progress import log
from heedmap.utils.text import format_count, quote_names

_MAX_LEVEL_COUNT = 100


def resolve_covariate_columns(table: Table, options: DatasetOptions) -> list[str]:
    names = parse_names(options.covariates) or ()
    return list(dict.fromkeys(table.require_column(name, "--covariates") for name in names))


def infer_covariates(
    table: Table, columns: Sequence[str], target_columns: Collection[str]
) -> list[Covariate]:
    """Return a numeric or categorical covariate for each of `columns`.

    A column is numeric if over 80% of its non-missing cells are numbers. A category with fewer than
    `MIN_GROUP_SIZE` rows is treated as missing.
    """
    covariates = []
    for name in columns:
        if name in target_columns:
            raise table.make_error(
                f"column {quote_names([name])} is the prediction target. "
                "Remove it from --covariates."
            )
        cells = [cell for cell in table.columns[name] if not is_missing(cell)]
        counts = Counter(map(normalize_label_name, cells))
        levels = sorted(key for key, count in counts.items() if count >= MIN_GROUP_SIZE)
        if 5 * sum(map(is_number, cells)) > 4 * len(cells):
            reject_sentinel_measurements(table, name, read_numbers(table, name))
            covariates.append(Covariate(name))
        elif 0 < len(levels) <= _MAX_LEVEL_COUNT:
            covariates.append(Covariate(name, levels))
        else:
            raise table.make_error(
                f"expected numbers, or 1 to {_MAX_LEVEL_COUNT} categories with at least "
                f"{MIN_GROUP_SIZE} rows each, in column {quote_names([name])}, got "
                f"{len(levels):,} such categories. Remove it from --covariates."
            )
    return covariates


def attach_covariates(
    table: Table, entries: Sequence[CaseEntry], covariates: Sequence[Covariate]
) -> list[Case]:
    """Return the entries' cases with their covariate values. The rows of one case must agree."""
    columns = [_read_covariate_values(table, covariate) for covariate in covariates]
    cases = []
    for entry in entries:
        values = []
        for covariate, column in zip(covariates, columns, strict=True):
            distinct_values = {column[row] for row in entry.rows} - {None}
            if len(distinct_values) > 1:
                raise table.make_error(
                    f"expected one value of the covariate {quote_names([covariate.name])} in the "
                    f"rows of {quote_names([entry.case.id])}, got {len(distinct_values)}."
                )
            values.append(next(iter(distinct_values), None))
        cases.append(replace(entry.case, covariates=tuple(values)) if values else entry.case)
    return cases


def drop_rare_levels(manifest: Manifest) -> Manifest:
    """Treat categories with fewer than `MIN_GROUP_SIZE` patients as missing.

    The model stores category names, and a rare one could identify a patient.
    """
    covariates, columns = [], []
    for index, covariate in enumerate(manifest.covariates):
        values = [case.covariates[index] for case in manifest.cases]
        if covariate.levels is not None:
            pairs = set(zip(values, manifest.patient_indices.tolist(), strict=True))
            patient_counts = Counter(value for value, _ in pairs)
            levels = [name for name in covariate.levels if patient_counts[name] >= MIN_GROUP_SIZE]
            if not levels:
                raise HeedmapError(
                    f"--covariates: expected a category with at least {MIN_GROUP_SIZE} patients in "
                    f"{quote_names([covariate.name])}, got none. Remove it from --covariates."
                )
            covariate = replace(covariate, levels=levels)
            values = [value if value in levels else None for value in values]
        covariates.append(covariate)
        columns.append(values)
    if covariates == list(manifest.covariates):
        return manifest
    rows = zip(manifest.cases, *columns, strict=True)
    cases = [replace(case, covariates=tuple(values)) for case, *values in rows]
    return replace(manifest, cases=cases, covariates=covariates)


def describe_covariates(covariates: Sequence[Covariate], cases: Sequence[Case]) -> list[str]:
    lines = []
    for index, covariate in enumerate(covariates):
        value_type = f"{len(covariate.levels)} categories" if covariate.levels else "numeric"
        missing_count = sum(case.covariates[index] is None for case in cases)
        lines.append(
            f"Covariate {quote_names([covariate.name])}: {value_type}, "
            f"missing in {format_count(missing_count, 'case')}."
        )
    return lines


def _read_covariate_values(table: Table, covariate: Covariate) -> list[float | str | None]:
    """Return each row's value, or None where it is missing or not among `covariate.levels`."""
    column = table.require_column(covariate.name, "a covariate of the model")
    if covariate.levels is None:
        values = read_numbers(table, column).tolist()
        return [None if np.isnan(value) else value for value in values]
    # A stored model may have a placeholder among its levels.
    keys = [
        key
        if (key := normalize_label_name(cell)) in covariate.levels or not is_missing(cell)
        else None
        for cell in table.columns[column]
    ]
    unknown_keys = [key for key in keys if key and key not in covariate.levels]
    if unknown_keys:
        unknown_names = quote_names(dict.fromkeys(unknown_keys))
        if len(unknown_keys) == sum(map(bool, keys)):
            raise table.make_error(
                f"expected the categories {quote_names(covariate.levels, 8)} in column "
                f"{quote_names([column])}, got {unknown_names}. Write them as in training."
            )
        log.warning(
            f"{table.path}: {format_count(len(unknown_keys), 'cell')} of column "
            f"{quote_names([column])} treated as missing, because the category is rare or new: "
            f"{unknown_names}."
        )
    return [key if key in covariate.levels else None for key in keys]
