"""Detection of a model's training cases among new cases, by their fingerprints."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heedmap.model.fingerprints import FINGERPRINTS_FILENAME, DuplicateFinder
from heedmap.model.trained_model import TrainedModel
from heedmap.results.store import StoredResults
from heedmap.results.training_set import read_training_set
from heedmap.utils.errors import translate_corruption_errors


class TrainingOverlap(NamedTuple):
    """The overlap of new cases with those that a model was trained or calibrated on.

    Attributes:
        held_out_folds: By id of an overlapping case, the folds that were not trained on it. The
            set may be empty.
        is_complete: Whether all of the model's cases were available for comparison.
    """

    held_out_folds: dict[str, set[int]]
    is_complete: bool


def read_fingerprints(model: TrainedModel) -> list[NDArray]:
    """Return a list of one (sources, 64) array for the model's training and calibration cases.

    The list is empty if the model has no validation directory.
    """
    path = model.validation / FINGERPRINTS_FILENAME
    with translate_corruption_errors(path):
        return [np.load(path)] if path.exists() else []


def find_training_overlap(
    model: TrainedModel, fingerprints_by_case: Mapping[str, NDArray]
) -> TrainingOverlap:
    """Match cases to the model's by their (sources, 64) fingerprints, regardless of their ids."""
    fingerprint_arrays = read_fingerprints(model)
    if not fingerprint_arrays:
        return TrainingOverlap({}, False)
    training_fingerprints = fingerprint_arrays[0]
    validation = StoredResults(model.validation)
    finder = DuplicateFinder(training_fingerprints, is_image_input=bool(model.intake.encoder))
    matches = finder.find_matches(np.concatenate(list(fingerprints_by_case.values())))
    overlap = TrainingOverlap({}, validation.info.is_overlap_checked)
    if not len(matches):
        return overlap
    training_set = read_training_set(validation, len(training_fingerprints))
    folds_and_counts = zip(
        training_set.held_out_folds.values(), training_set.fingerprint_counts, strict=False
    )
    row_folds = (folds for folds, row_count in folds_and_counts for _ in range(row_count))
    folds_by_unique_row: dict[int, set[int]] = {}
    for unique_row, folds in zip(finder.inverse_indices.tolist(), row_folds, strict=False):
        folds_by_unique_row.setdefault(unique_row, set(folds)).intersection_update(folds)
    query_case_ids = [case_id for case_id, rows in fingerprints_by_case.items() for _ in rows]
    for query_row, unique_row in matches.tolist():
        case_id = query_case_ids[query_row]
        matched_folds = folds_by_unique_row.get(unique_row, set())
        case_folds = overlap.held_out_folds.setdefault(case_id, set(matched_folds))
        case_folds.intersection_update(matched_folds)
    return overlap
