"""The stage of `calibrate` that selects which of the model's folds may predict each case."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from heedmap.commands.stages.inference_inputs import check_bag_compatibility
from heedmap.commands.stages.training_overlap import find_training_overlap
from heedmap.commands.stages.validation import FoldTestSet
from heedmap.dataset.manifest import DEFAULT_FOLD_COUNT, Manifest
from heedmap.features.bag_store import BagStore
from heedmap.model.fold import Fold
from heedmap.model.inference import Predictor
from heedmap.model.trained_model import TrainedModel
from heedmap.training.splits import assign_folds
from heedmap.utils.errors import Failure, HeedmapError
from heedmap.utils.progress import show_progress
from heedmap.utils.text import format_count, quote_names

_ALL_FOLDS = -1


class CalibrationCohort(NamedTuple):
    """The cases to calibrate on.

    Attributes:
        fingerprints: Per case, a (sources, 64) array.
        fold_indices: (cases,), the index of the model's fold that may predict each case, or
            `_ALL_FOLDS` for a patient outside the training set.
        is_overlap_checked: Whether all the model's training cases were available for comparison.
    """

    manifest: Manifest
    fingerprints: list[NDArray]
    fold_indices: NDArray[np.intp]
    is_overlap_checked: bool

    def assign_partitions(self) -> NDArray[np.intp]:
        """Return each case's partition for cross-validated calibration, grouped by patient.

        All cases of a partition have the same fold index, so one ensemble predicts them.
        """
        manifest = self.manifest
        partitions = np.full(len(self.fold_indices), -1)
        for fold_index in np.unique(self.fold_indices):
            case_mask = self.fold_indices == fold_index
            strata = manifest.task.compute_strata(manifest.targets)[case_mask]
            patient_indices = manifest.patient_indices[case_mask]
            partition_count = max(1, round(DEFAULT_FOLD_COUNT * case_mask.mean()))
            offset = partitions.max() + 1
            partitions[case_mask] = offset + assign_folds(
                strata, patient_indices, partition_count, 0
            )
        return partitions

    def plan_test_sets(
        self, partition_index: int, rows: NDArray, folds: Sequence[Fold], stores: Sequence[BagStore]
    ) -> list[FoldTestSet]:
        """Split manifest `rows` into test sets, by the folds that may predict them."""
        test_sets = []
        for fold_index in np.unique(self.fold_indices[rows]).tolist():
            fold_rows = rows[self.fold_indices[rows] == fold_index]
            if fold_index == _ALL_FOLDS:
                test_sets.append(FoldTestSet(partition_index, folds, stores, fold_rows))
            else:
                fold, store = folds[fold_index], stores[fold_index % len(stores)]
                test_sets.append(FoldTestSet(partition_index, [fold], [store], fold_rows))
        return test_sets


def select_calibration_cohort(
    model: TrainedModel, manifest: Manifest, stores: Sequence[BagStore], device: torch.device
) -> CalibrationCohort:
    """Assign a training patient's cases to a fold that held the patient out, or exclude them."""
    predictor = Predictor(
        model.task,
        manifest.covariates,
        model.folds,
        stores,
        device,
        partial(check_bag_compatibility, model.intake),
        should_compute_heatmaps=False,
    )
    fingerprints_by_case = {}
    failures = []
    for outcome in show_progress(predictor(manifest.cases), "Checking", total=len(manifest.cases)):
        if isinstance(outcome, Failure):
            failures.append(outcome)
        else:
            fingerprints_by_case[outcome.case.id] = outcome.fingerprints
    manifest = manifest.exclude_failures(failures)
    overlap = find_training_overlap(model, fingerprints_by_case)
    patient_indices = manifest.patient_indices.tolist()
    folds_by_patient: dict[int, set[int]] = {}
    for case_id, patient in zip(manifest.ids, patient_indices, strict=True):
        if (folds := overlap.held_out_folds.get(case_id)) is not None:
            folds_by_patient[patient] = folds_by_patient.get(patient, folds) & folds
    usable_folds = [folds_by_patient.get(patient, {_ALL_FOLDS}) for patient in patient_indices]
    usable_rows = [row for row, folds in enumerate(usable_folds) if folds]
    if not usable_rows:
        raise HeedmapError(
            "every fold of the model was trained on these cases, so calibration would be biased.\n"
            "Use other cases, or the model that `train` wrote."
        )
    excluded_ids = [
        case_id for case_id, folds in zip(manifest.ids, usable_folds, strict=True) if not folds
    ]
    if excluded_ids:
        manifest = manifest.select_cases(usable_rows).add_notes(
            f"Excluded: {format_count(len(excluded_ids), 'case')} of patients that every fold was "
            f"trained on: {quote_names(excluded_ids)}."
        )
    fold_indices = np.array([min(usable_folds[row]) for row in usable_rows])
    if overlap_count := int(np.sum(fold_indices != _ALL_FOLDS)):
        manifest = manifest.add_notes(
            f"Predicted out of fold: {format_count(overlap_count, 'case')} of training patients."
        )
    fingerprints = [fingerprints_by_case[case_id] for case_id in manifest.ids]
    return CalibrationCohort(manifest, fingerprints, fold_indices, overlap.is_complete)
