"""Inference of patients and sites. Cases that share any patient identifier are one patient."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from heedmap.dataset.infer.bag_assembly import CaseEntry, get_first_value
from heedmap.dataset.infer.lookup import normalize_id, normalize_id_path
from heedmap.io.tables import headers
from heedmap.io.tables.cells import is_missing
from heedmap.io.tables.table import Table
from heedmap.utils.connected_components import group_by_shared_names, merge_groupings
from heedmap.utils.text import format_count, quote_names

_TCGA_PATIENT_BARCODE = re.compile(r"(TCGA-\w\w-\w{4})", re.IGNORECASE)
_PATH_PATTERNS_BY_ORIGIN = {
    "patient directories": re.compile(
        r"(?<![^/])((?:patient|subject|sub)[-_ ]?\d+|p\d{8})(?![^\W_])", re.IGNORECASE
    ),
    "TCGA barcodes": _TCGA_PATIENT_BARCODE,
}
_PLACEHOLDER = re.compile(r"anon(ym(ous|i[sz]ed))?|none|removed|redacted", re.IGNORECASE)
_MIN_PATIENT_COUNT = 5


class PatientGrouping(NamedTuple):
    """The assignment of cases to patients.

    Attributes:
        patient_indices: (cases,) each case's patient, numbered from 0.
        patient_names: Each case's patient id from the table or the path, or else the index + 1.
        origin: A description of what identified the patients; None if nothing did.
        columns: The table columns that were accepted as identifiers.
        notes: Messages on rejected identifiers and on cases without a patient.
    """

    patient_indices: np.ndarray
    patient_names: list[str]
    origin: str | None
    columns: list[str]
    notes: list[str]


class _Identifier(NamedTuple):
    """A column, DICOM tag or path pattern that may identify patients.

    Attributes:
        origin: Its description, for messages.
        names_per_case: Each case's values: usually one, or none.
        is_patient_id: Whether it certainly denotes patients. A `study_id` may instead be a visit
            number or the name of a trial.
        is_private: Whether its values must not be written to any output.
        column: The table column, if it is one.
    """

    origin: str
    names_per_case: list[list[str]]
    is_patient_id: bool = True
    is_private: bool = False
    column: str | None = None

    @property
    def patient_indices(self) -> np.ndarray:
        return group_by_shared_names(
            [[normalize_id(name) for name in names] for names in self.names_per_case]
        )


def group_patients(
    table: Table, entries: list[CaseEntry], group_column: str | None
) -> PatientGrouping:
    """Group `entries` by all usable identifiers, including `group_column` (`--group`)."""
    group_column = table.require_column(group_column, "--group") if group_column else None
    candidates = list(_iter_identifiers(table, entries, group_column))
    groupings, notes = _filter_identifiers(candidates, group_column)
    accepted = [identifier for identifier, _ in groupings]
    patient_indices = np.arange(len(entries))
    contributors: list[_Identifier] = []
    for identifier, group_indices in groupings:
        previous_indices = patient_indices
        patient_indices = merge_groupings(patient_indices, group_indices)
        is_explicit = not contributors and identifier.column and identifier.is_patient_id
        if is_explicit or patient_indices.max() < previous_indices.max():
            contributors.append(identifier)
    contributors = contributors or accepted[:1]
    origin = " and ".join(identifier.origin for identifier in contributors) or None
    unidentified_count = sum(
        not any(identifier.names_per_case[index] for identifier in accepted)
        for index in range(len(entries))
    )
    if unidentified_count and origin:
        notes.append(
            f"{format_count(unidentified_count, 'case')} with no patient id in {origin}: "
            "each counts as a separate patient."
        )
    patient_names = [str(index + 1) for index in patient_indices]
    if len(contributors) == 1 and not contributors[0].is_private:
        names_per_case = contributors[0].names_per_case
        if all(names_per_case):
            first_cases = np.unique(patient_indices, return_index=True)[1]
            patient_names = [names_per_case[index][0] for index in first_cases[patient_indices]]
    columns = [identifier.column for identifier in accepted if identifier.column]
    return PatientGrouping(patient_indices, patient_names, origin, columns, notes)


def find_sites(table: Table, entries: list[CaseEntry], site_column: str | None = None) -> list[str]:
    """Return each case's site: a column's value, or a 1-based number per DICOM site, or ""."""
    candidates = (
        name
        for name, cells in table.columns.items()
        if headers.is_site(name) and not all(map(is_missing, cells))
    )
    column = table.require_column(site_column, "--site") if site_column else next(candidates, None)
    if column:
        return [get_first_value(table.columns[column], entry.rows) for entry in entries]
    if any(_TCGA_PATIENT_BARCODE.search(entry.member_cases[0].id) for entry in entries):
        return [""] * len(entries)  # `assign_tcga_institutions` sets them.
    site_keys = []
    for entry in entries:
        names = _filter_valid_names(source.site or "" for source in entry.case.sources)
        site_keys.append(normalize_id(names[0]) if names else "")
    unique_keys = dict.fromkeys(filter(None, site_keys))
    pseudonyms = {key: str(position) for position, key in enumerate(unique_keys, 1)}
    return [pseudonyms.get(key, "") for key in site_keys]


def _filter_identifiers(
    identifiers: list[_Identifier], group_column: str | None
) -> tuple[list[tuple[_Identifier, np.ndarray]], list[str]]:
    """Return the plausible identifiers with their groupings, and notes on the rejected ones."""
    groupings: dict[int, np.ndarray] = {}
    notes = []
    # Patient ids come first, so that the other identifiers can be checked against them.
    by_priority = sorted(enumerate(identifiers), key=lambda pair: not pair[1].is_patient_id)
    for index, identifier in by_priority:
        name_lists = [names for names in identifier.names_per_case if names]
        is_requested = group_column is not None and identifier.column == group_column
        if not (name_lists or is_requested):
            continue
        group_indices = identifier.patient_indices
        is_constant = len({name for names in name_lists for name in names}) == 1
        if is_constant and len(name_lists) > max(1, len(group_indices) / 2) and not is_requested:
            notes.append(f"Not grouped by {identifier.origin}: it is the same for every case.")
        elif (
            groupings
            and not identifier.is_patient_id
            and _is_degenerate_merge(merge_groupings(*groupings.values()), group_indices)
        ):
            notes.append(f"Not grouped by {identifier.origin}: too many patients share its values.")
        else:
            groupings[index] = group_indices
    return [(identifiers[index], groupings[index]) for index in sorted(groupings)], notes


def _is_degenerate_merge(patient_indices: np.ndarray, group_indices: np.ndarray) -> bool:
    """Return whether adding `group_indices` merges most patients and prevents cross-validation."""
    old_sizes = np.bincount(patient_indices)
    new_sizes = np.bincount(merge_groupings(patient_indices, group_indices))
    is_unusable = len(new_sizes) < _MIN_PATIENT_COUNT or bool(2 * new_sizes.max() > new_sizes.sum())
    return is_unusable and len(old_sizes) >= max(_MIN_PATIENT_COUNT, 2 * len(new_sizes))


def _iter_identifiers(
    table: Table, entries: list[CaseEntry], group_column: str | None
) -> Iterator[_Identifier]:
    """Yield the candidate identifiers, in the order in which they are merged and reported."""

    def iter_cells(entry: CaseEntry, columns: Iterable[str]) -> Iterator[str]:
        return (
            normalize_id_path(table.columns[name][row]) for name in columns for row in entry.rows
        )

    def iter_columns(columns: Iterable[str], *, is_patient_id: bool) -> Iterator[_Identifier]:
        for column in columns:
            names = [_filter_valid_names(iter_cells(entry, [column])) for entry in entries]
            origin = f"column {quote_names([column])}"
            yield _Identifier(origin, names, is_patient_id, headers.is_private(column), column)

    cases = [entry.case for entry in entries]
    other_columns = [name for name in table.columns if name != group_column]
    yield from iter_columns([group_column] if group_column else [], is_patient_id=True)
    yield from iter_columns(filter(headers.is_patient, other_columns), is_patient_id=True)
    yield from iter_columns(filter(headers.is_case, other_columns), is_patient_id=False)
    patient_ids = [
        _filter_valid_names(source.patient or "" for source in case.sources) for case in cases
    ]
    yield _Identifier("DICOM PatientID", patient_ids, is_private=True)
    id_columns = list(filter(headers.is_id, table.columns))
    paths_per_case = [
        [*(source.name or case.id for source in case.sources), *iter_cells(entry, id_columns)]
        for case, entry in zip(cases, entries, strict=True)
    ]
    for origin, pattern in _PATH_PATTERNS_BY_ORIGIN.items():
        names_per_case = [
            _filter_valid_names(match[1] for match in map(pattern.search, paths) if match)
            for paths in paths_per_case
        ]
        yield _Identifier(origin, names_per_case)
    yield from iter_columns(filter(headers.is_study, other_columns), is_patient_id=False)
    study_uids = [
        _filter_valid_names(source.study_uid or "" for source in case.sources) for case in cases
    ]
    yield _Identifier("DICOM studies", study_uids, is_patient_id=False, is_private=True)


def _filter_valid_names(names: Iterable[str]) -> list[str]:
    """Return the distinct `names` that are neither missing nor an anonymization placeholder."""
    valid_names = (name for name in names if not (is_missing(name) or _PLACEHOLDER.fullmatch(name)))
    return list(dict.fromkeys(valid_names))
