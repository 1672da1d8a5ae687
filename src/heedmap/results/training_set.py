"""The training cases of a run, and the folds that held out each of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from heedmap.data.case import Case
from heedmap.results.sources import deserialize_cases, serialize_cases
from heedmap.results.store import StoredResults
from heedmap.storage.migrations import infer_training_set
from heedmap.storage.schemas.results import TrainingSetFile

_TRAINING_SET_FILENAME = "training.json"


class TrainingSet(NamedTuple):
    """The content of `training.json`, in a validation directory.

    Attributes:
        held_out_folds: For each case that any fold used, in the order of the fingerprints, the
            folds that used no case of its patient.
        fingerprint_counts: The number of fingerprints of each of those cases. Empty if unknown.
        untested_cases: The cases that no fold tested, and that are therefore not in the results.
        has_declared_patients: Whether a manifest declared the patients, overriding other evidence.
    """

    held_out_folds: Mapping[str, list[int]]
    fingerprint_counts: list[int]
    untested_cases: list[Case]
    has_declared_patients: bool


def write_training_set(directory: Path, training_set: TrainingSet, *, base_directory: Path) -> None:
    """Write `training.json`, with source paths relative to `base_directory`."""
    untested_cases = serialize_cases(training_set.untested_cases, base_directory)
    stored = TrainingSetFile.from_domain(
        training_set._asdict() | {"untested_cases": untested_cases}
    )
    stored.write(directory / _TRAINING_SET_FILENAME, is_compact=True)


def read_training_set(results: StoredResults, fingerprint_count: int = 0) -> TrainingSet:
    """Read `training.json`, or infer it from the predictions and `fingerprint_count` if absent."""
    if (path := results.folder / _TRAINING_SET_FILENAME).exists():
        stored = TrainingSetFile.read(path)
    else:
        table = results.table
        # The folds of a calibration run are not those with which the model was trained.
        fold_names = () if results.info.card.get("calibrated") else results.info.folds
        source_counts = [len(case.sources) for case in results.load_cases()]
        case_folds = zip(table.case_ids, table.folds.tolist(), strict=True)
        stored = TrainingSetFile.model_validate(
            infer_training_set(
                case_folds, fold_names, source_counts, fingerprint_count, results.info.notes
            )
        )
    untested_cases = deserialize_cases(stored.untested_cases, results.folder)
    return TrainingSet(**stored.to_domain() | {"untested_cases": untested_cases})
