"""The `Manifest` type: each case's sources, patient, site, targets and split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from heedmap.data.case_set import CaseSet
from heedmap.data.specs import Covariate, LabelingSpec, ReadingSpec
from heedmap.tasks import Task
from heedmap.utils.connected_components import normalize_group_ids
from heedmap.utils.errors import HeedmapError
from heedmap.utils.text import format_count, quote_names

DEFAULT_FOLD_COUNT = 5


@dataclass(frozen=True, eq=False)
class Split:
    """Sorted case indices of the three subsets of a split. Only `val` may be empty."""

    name: str
    train: np.ndarray
    val: np.ndarray
    test: np.ndarray

    def __post_init__(self) -> None:
        for subset in ("train", "test"):
            if not len(getattr(self, subset)):
                raise HeedmapError(
                    f"--splits: {quote_names([self.name])} has no usable case in its {subset} set."
                )

    def remap_indices(self, new_indices: np.ndarray) -> "Split":
        """Replace each case index `i` by `new_indices[i]`, dropping the case if that is -1."""
        subsets = (new_indices[indices] for indices in (self.train, self.val, self.test))
        return Split(self.name, *(np.sort(indices[indices >= 0]) for indices in subsets))


@dataclass(frozen=True, eq=False, kw_only=True)
class Manifest(CaseSet):
    """The cases that have a table row, fully resolved: later stages infer nothing about them.

    Attributes:
        task: The prediction task and its findings.
        targets: One row per case, in the format of `task`. Times and values are float64.
        patient_indices: (cases,) each case's patient, numbered from 0.
        patient_names: (cases,) patient names that may be displayed.
        sites: (cases,) site names that may be displayed; empty where unknown.
        patient_id_origin: A description of what identified the patients; None if nothing did.
        id_column: The column that holds the case ids.
        metadata_columns: The table's other columns, with one cell per case.
        covariates: The covariates whose values the cases hold.
        splits: The fixed splits, if any.
        reading_spec: How the files were read, which the model stores.
        labeling_spec: How the table was read, which the model stores.
        rows_without_case: The ids of the rows that match no case.
        cases_without_row: The ids of the cases that match no row.
        rare_case_ids: The cases that were excluded with a rare class.
        overlapping_case_ids: The cases that were removed from the train or val set of a fixed
            split because their patient is in its test set.
        notes: Limitations of the dataset, for the terminal and the report.
        interpretation_notes: How the columns were interpreted, for the terminal only.
    """

    task: Task
    targets: np.ndarray
    patient_indices: np.ndarray
    patient_names: Sequence[str]
    sites: Sequence[str]
    patient_id_origin: str | None = None
    id_column: str = ""
    metadata_columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    covariates: Sequence[Covariate] = ()
    splits: list[Split] = field(default_factory=list)
    reading_spec: ReadingSpec = field(default_factory=ReadingSpec)
    labeling_spec: LabelingSpec = field(default_factory=LabelingSpec)
    rows_without_case: list[str] = field(default_factory=list)
    cases_without_row: list[str] = field(default_factory=list)
    rare_case_ids: list[str] = field(default_factory=list)
    overlapping_case_ids: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    interpretation_notes: list[str] = field(default_factory=list)

    def select_cases(self, indices: Sequence[int] | np.ndarray) -> Self:
        selected = np.asarray(indices, np.intp)
        new_indices = np.full(len(self.cases), -1)
        new_indices[selected] = np.arange(len(selected))
        return replace(
            super().select_cases(selected.tolist()),
            targets=self.targets[selected],
            patient_indices=normalize_group_ids(self.patient_indices[selected]),
            patient_names=[self.patient_names[index] for index in selected],
            sites=[self.sites[index] for index in selected],
            metadata_columns={
                name: [cells[index] for index in selected]
                for name, cells in self.metadata_columns.items()
            },
            splits=[split.remap_indices(new_indices) for split in self.splits],
        )

    def add_notes(self, *notes: str) -> Self:
        return replace(self, notes=[*self.notes, *notes])

    def remove_split_overlap(self) -> Self:
        """Drop from each fixed split's train and val sets the cases of its test patients."""
        splits = []
        dropped_indices: set[int] = set()
        for split in self.splits:
            has_test_patient = np.isin(self.patient_indices, self.patient_indices[split.test])
            if has_test_patient[split.train].all():
                raise HeedmapError(
                    f"--splits: every training patient of {quote_names([split.name])} is also in "
                    "its test set. Split by patient."
                )
            for indices in (split.train, split.val):
                dropped_indices.update(indices[has_test_patient[indices]].tolist())
            train, val = (
                indices[~has_test_patient[indices]] for indices in (split.train, split.val)
            )
            splits.append(replace(split, train=train, val=val))
        if not dropped_indices:
            return self
        dropped_ids = [self.cases[index].id for index in sorted(dropped_indices)]
        manifest = replace(
            self,
            splits=splits,
            overlapping_case_ids=[*dict.fromkeys(self.overlapping_case_ids + dropped_ids)],
        )
        return manifest.select_cases(collect_split_indices(splits)).add_notes(
            f"Excluded from training: {format_count(len(dropped_ids), 'case')} of patients who are "
            f"also in the test set: {quote_names(dropped_ids)}."
        )

    def drop_rare_findings(self, fold_count: int) -> Self:
        """Exclude the findings and classes that have too few patients to train on.

        Each needs `fold_count` patients, or with fixed splits two in every training set. The cases
        of an excluded class are excluded too. Raise HeedmapError if nothing remains to train on.
        """
        fold_count = fold_count if fold_count > 1 else DEFAULT_FOLD_COUNT
        min_patient_count = 2 if self.splits else fold_count
        scope = "in each training set" if self.splits else f"for {fold_count} folds"
        requirement = f"at least {min_patient_count} {scope}"
        descriptions = self.describe_rare_findings(min_patient_count)
        remainder = self.task.drop_findings(descriptions, self.targets)
        if not remainder:
            origin = self.patient_id_origin
            origin_hint = f" Patients were identified from {origin}." if origin else ""
            is_classification = self.task.estimate_kind == "probability"
            label_hint = ", positive and negative" if is_classification else ""
            folds_hint = ", or lower --folds" if min_patient_count > 2 else ""
            examples = "; ".join(list(descriptions.values())[:3])
            raise HeedmapError(
                f"too few patients to train on: {examples}.{origin_hint}\n"
                f"Each {self.task.output_noun} needs {requirement}{label_hint}. Check the labels, "
                f"--blank and --uncertain{folds_hint}."
            )
        task, targets, is_retained = remainder
        prefix = "Excluded" if is_retained.all() else "Excluded with its cases"
        excluded_ids = [self.cases[index].id for index in np.flatnonzero(~is_retained)]
        manifest = replace(
            self, task=task, targets=targets, rare_case_ids=self.rare_case_ids + excluded_ids
        )
        notes = [f"{prefix}: {text}, and needs {requirement}." for text in descriptions.values()]
        return manifest.select_cases(np.flatnonzero(is_retained)).add_notes(*notes)

    def describe_rare_findings(self, min_patient_count: int) -> dict[str, str]:
        """Return, by finding, the patient counts of those below `min_patient_count`, as text."""
        return self.task.describe_rare_findings(
            self.targets, self._count_min_patients, min_patient_count
        )

    def _count_min_patients(self, flags: np.ndarray) -> np.ndarray:
        """Count the patients per column of `flags` (cases, columns): the minimum over splits."""
        training_sets = [split.train for split in self.splits] or [np.arange(len(self.cases))]
        counts = []
        for indices in training_sets:
            patient_indices = self.patient_indices[indices]
            counts.append([len(np.unique(patient_indices[mask])) for mask in flags[indices].T])
        return np.min(counts, axis=0)


def collect_split_indices(splits: Sequence[Split]) -> np.ndarray:
    """Return the sorted indices of the cases that are in any subset of any of `splits`."""
    subsets = [indices for split in splits for indices in (split.train, split.val, split.test)]
    return np.unique(np.concatenate(subsets))
