"""The training, validation and test splits of each fold and ensemble member."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from heedmap.dataset.manifest import DEFAULT_FOLD_COUNT, Manifest, Split
from heedmap.dataset.subgroups import encode_sites
from heedmap.utils.errors import HeedmapError

MIN_SITE_COUNT = 3
_MIN_TRAIN_PATIENT_COUNT = 8
_LARGE_TRAIN_SET_SIZE = 500
"""With more training cases than this, half of them suffice for early stopping and calibration."""


@dataclass(frozen=True)
class FoldPlan:
    """The splits of one fold. Its test cases are in neither mask.

    Attributes:
        train_mask: (cases, members), whether a member trains on a case.
        member_validation_mask: (cases, members), whether a member uses a case for early stopping
            and calibration.
        test_indices: The cases on which the fold is evaluated.
    """

    name: str
    train_mask: NDArray[np.bool_]
    member_validation_mask: NDArray[np.bool_]
    test_indices: NDArray[np.intp]

    @property
    def development_mask(self) -> NDArray[np.bool_]:
        """(cases,), whether the fold uses a case for training or validation."""
        return np.asarray((self.train_mask | self.member_validation_mask).any(1))

    @property
    def validation_mask(self) -> NDArray[np.bool_]:
        """(cases,), whether any member uses a case for validation."""
        return np.asarray(self.member_validation_mask.any(1))


def get_development_indices(plans: Sequence[FoldPlan]) -> NDArray[np.intp]:
    """Return the cases that any fold uses for training or validation."""
    return np.flatnonzero(np.any([plan.development_mask for plan in plans], axis=0))


def assign_folds(
    strata: NDArray, patient_indices: NDArray, fold_count: int, seed: int
) -> NDArray[np.intp]:
    """Return each case's fold index, grouped by patient and balanced over the strata.

    Patients with the rarest strata are assigned first, each to the fold that has the smallest
    fraction of their strata.

    Args:
        strata: Booleans, (cases, strata).
        patient_indices: (cases,), the groups that must not be split.
    """
    unique_patients, patient_positions = np.unique(patient_indices, return_inverse=True)
    memberships = np.column_stack([strata, np.ones(len(strata))])
    stratum_fractions = np.zeros((len(unique_patients), memberships.shape[1]))
    np.add.at(stratum_fractions, patient_positions, memberships / memberships.sum(0).clip(1))
    generator = np.random.default_rng(seed)
    order = np.lexsort((generator.random(len(unique_patients)), -stratum_fractions.max(1)))
    fold_totals = np.zeros((fold_count, memberships.shape[1]))
    patient_folds = np.empty(len(unique_patients), np.intp)
    for index in order:
        patient_folds[index] = np.argmin(fold_totals @ stratum_fractions[index])
        fold_totals[patient_folds[index]] += stratum_fractions[index]
    return patient_folds[patient_positions]


def build_fold_plans(
    manifest: Manifest,
    *,
    fold_count: int,
    member_count: int,
    seed: int,
    has_shared_encoder: bool = False,
) -> list[FoldPlan]:
    """Plan a cross-validation grouped by patient, or use the manifest's fixed splits.

    Each member validates on a different subset of the fold's training patients, so that they all
    contribute both to calibration and to the ensemble.

    Args:
        fold_count: The number of folds. 1 holds out a fifth of the patients for testing.
        has_shared_encoder: Whether the members train one encoder, and so must share one validation
            split.
    """
    all_indices = np.arange(len(manifest.cases))
    compute_strata = manifest.task.compute_strata
    splits = [(split.name, split.train, split.val, split.test) for split in manifest.splits]
    if not splits:
        partition_count = fold_count if fold_count > 1 else DEFAULT_FOLD_COUNT
        patient_count = len(np.unique(manifest.patient_indices))
        if patient_count < partition_count:
            raise HeedmapError(
                f"--folds: expected at least {partition_count} patients for {partition_count} "
                f"folds, got {patient_count}. Lower --folds."
            )
        fold_indices = assign_folds(
            compute_strata(manifest.targets), manifest.patient_indices, partition_count, seed
        )
        splits = [
            (
                f"fold {index}",
                all_indices[fold_indices != index],
                all_indices[:0],
                all_indices[fold_indices == index],
            )
            for index in range(fold_count)
        ]
    plans = []
    for name, train_indices, validation_indices, test_indices in splits:
        validation_mask = np.zeros((len(all_indices), member_count), bool)
        validation_mask[validation_indices] = True
        if not len(validation_indices):
            is_large = (
                manifest.task.count_informative_cases(manifest.targets[train_indices])
                > _LARGE_TRAIN_SET_SIZE
            )
            partition_count = 8 if has_shared_encoder else member_count * (2 if is_large else 1)
            validation_fold_indices = assign_folds(
                compute_strata(manifest.targets[train_indices]),
                manifest.patient_indices[train_indices],
                partition_count,
                seed,
            )
            member_folds = 0 if has_shared_encoder else np.arange(member_count)
            validation_mask[train_indices] = validation_fold_indices[:, None] == member_folds
        train_mask = np.isin(all_indices, train_indices)[:, None] & ~validation_mask
        plans.append(FoldPlan(name, train_mask, validation_mask, test_indices))
    return plans


def build_site_held_out_splits(
    manifest: Manifest, case_indices: NDArray[np.intp], seed: int
) -> list[Split]:
    """Return site-held-out folds of `case_indices`, or [] if there are too few sites or patients.

    Cases of unknown site are in no fold. A fold never trains on one of its test patients, even on
    their cases from another site.
    """
    sites = encode_sites(manifest)
    known_site_indices = case_indices[sites[case_indices] >= 0]
    fold_count = min(DEFAULT_FOLD_COUNT, len(np.unique(sites[known_site_indices])))
    if fold_count < MIN_SITE_COUNT or 2 * len(known_site_indices) < len(case_indices):
        return []
    fold_indices = assign_folds(
        manifest.task.compute_strata(manifest.targets[known_site_indices]),
        sites[known_site_indices],
        fold_count,
        seed,
    )
    splits = []
    patients = manifest.patient_indices
    for fold_index in np.unique(fold_indices):
        test_indices = known_site_indices[fold_indices == fold_index]
        train_indices = known_site_indices[
            ~np.isin(patients[known_site_indices], patients[test_indices])
        ]
        if len(np.unique(patients[train_indices])) < _MIN_TRAIN_PATIENT_COUNT:
            return []
        splits.append(
            Split(f"sites {fold_index}", train_indices, known_site_indices[:0], test_indices)
        )
    return splits
