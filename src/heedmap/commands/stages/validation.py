"""Writing of a run's validation directory: each case predicted by the fold that held it out."""

import io
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from heedmap.commands.stages.recording import build_results_info, open_recorder
from heedmap.dataset.manifest import Manifest
from heedmap.dataset.manifest_file import MANIFEST_ORIGIN, pseudonymize_manifest, write_manifest
from heedmap.dataset.summary import NO_PATIENTS_WARNING
from heedmap.evaluation.scoring import find_chance_level_findings
from heedmap.features.bag_store import BagStore, CaseLostError
from heedmap.model.fingerprints import FINGERPRINTS_FILENAME
from heedmap.model.fold import Fold
from heedmap.model.inference import InferenceResult, Predictor, average_fold_attribute
from heedmap.model.trained_model import TrainedModel
from heedmap.report.annotation_editor import MANIFEST_FILENAME
from heedmap.results.prediction_table import OutOfFoldMetadata, PredictionTable
from heedmap.results.store import ResultsInfo, ResultsWriter, StoredResults
from heedmap.results.training_set import TrainingSet, write_training_set
from heedmap.storage.output_directories import OutputDirectory
from heedmap.training.bag_validation import BagStatistics
from heedmap.training.splits import FoldPlan, get_development_indices
from heedmap.utils.errors import Failure
from heedmap.utils.files import write_file
from heedmap.utils.progress import show_progress

_VALIDATION_DIRECTORY = "validation"


class FoldTestSet(NamedTuple):
    """Manifest `rows` that belong to one fold's test set, and the ensemble that predicts them."""

    fold_index: int
    ensemble: Sequence[Fold]
    stores: Sequence[BagStore]
    rows: NDArray[np.intp]


class CheckPredictions(NamedTuple):
    """The out-of-fold predictions of a check's models, and their (folds, findings) thresholds."""

    table: PredictionTable
    thresholds: list[list[float]]


def build_test_sets(
    plans: Sequence[FoldPlan], folds: Sequence[Fold], stores: Sequence[BagStore]
) -> list[FoldTestSet]:
    """Return one test set per fold. `stores` has one store for all folds, or one per fold."""
    return [
        FoldTestSet(fold_index, [fold], [stores[fold_index % len(stores)]], plan.test_indices)
        for fold_index, (plan, fold) in enumerate(zip(plans, folds, strict=True))
    ]


def iter_out_of_fold_predictions(
    manifest: Manifest,
    test_sets: Sequence[FoldTestSet],
    device: torch.device,
    *,
    should_compute_heatmaps: bool,
) -> Iterator[tuple[int, InferenceResult, OutOfFoldMetadata]]:
    """Yield each test case's manifest row, its prediction, and its targets, fold and patient.

    Raises:
        CaseLostError: If a case can no longer be predicted.
    """

    def iter_outcomes() -> Iterator[tuple[int, int, InferenceResult | Failure]]:
        for fold_index, ensemble, stores, rows in test_sets:
            predictor = Predictor(
                manifest.task,
                manifest.covariates,
                ensemble,
                stores,
                device,
                should_compute_heatmaps=should_compute_heatmaps,
            )
            cases = [manifest.cases[row] for row in rows]
            yield from zip(repeat(fold_index), rows, predictor(cases))

    case_count = sum(len(test_set.rows) for test_set in test_sets)
    for fold_index, row, outcome in show_progress(iter_outcomes(), "Validating", total=case_count):
        if isinstance(outcome, Failure):
            raise CaseLostError(outcome)
        patient_index = manifest.patient_indices[row]
        yield row, outcome, OutOfFoldMetadata(manifest.targets[row], fold_index, patient_index)


def compute_check_predictions(
    manifest: Manifest, test_sets: Sequence[FoldTestSet], device: torch.device
) -> CheckPredictions:
    """Predict `test_sets` without heatmaps, and return the predictions in manifest order."""
    predictions = iter_out_of_fold_predictions(
        manifest, test_sets, device, should_compute_heatmaps=False
    )
    rows = [
        PredictionTable.build_row(manifest.task, result.prediction, metadata)
        for _, result, metadata in sorted(predictions, key=itemgetter(0))
    ]
    return CheckPredictions(PredictionTable.from_rows(rows), _compute_fold_thresholds(test_sets))


def build_validation_info(
    model: TrainedModel, manifest: Manifest, test_sets: Sequence[FoldTestSet]
) -> ResultsInfo:
    thresholds = _compute_fold_thresholds(test_sets)
    split_names = [split.name for split in manifest.splits]
    patient_notes = [] if manifest.patient_id_origin else [NO_PATIENTS_WARNING]
    return replace(
        build_results_info(model, thresholds),
        validation=True,
        folds=split_names or [f"fold {fold_index}" for fold_index in range(len(thresholds))],
        notes=patient_notes + manifest.notes,
    )


def predict_out_of_fold(
    output: OutputDirectory,
    model: TrainedModel,
    manifest: Manifest,
    test_sets: Sequence[FoldTestSet],
    info: ResultsInfo,
    device: torch.device,
    *,
    is_training: bool = True,
) -> StoredResults:
    """Write each test case's prediction and evidence into the validation directory of `output`.

    Args:
        is_training: Whether `manifest` is the training set. If so, it is stored, and its
            predictions determine which findings are not better than chance.
    """
    staging_directory = output.staging_directory / _VALIDATION_DIRECTORY
    final_directory = output.final_directory.resolve() / _VALIDATION_DIRECTORY
    shutil.rmtree(staging_directory, ignore_errors=True)  # It exists if training has restarted.
    writer = ResultsWriter(staging_directory, info, final_directory)
    case_count = sum(len(test_set.rows) for test_set in test_sets)
    with open_recorder(writer, model, device, case_count) as recorder:
        for _, result, metadata in iter_out_of_fold_predictions(
            manifest, test_sets, device, should_compute_heatmaps=True
        ):
            recorder.add_prediction(result, metadata)
        if is_training:
            findings = find_chance_level_findings(
                info.task, writer.build_table(manifest.ids), info.thresholds
            )
            writer.info = replace(info, task=replace(info.task, chance_level_findings=findings))
        results = recorder.close(manifest.ids, manifest.failures)
    if is_training:
        write_manifest(results.folder / MANIFEST_FILENAME, pseudonymize_manifest(manifest))
    return results


def _compute_fold_thresholds(test_sets: Sequence[FoldTestSet]) -> list[list[float]]:
    thresholds_by_fold = {
        test_set.fold_index: average_fold_attribute(test_set.ensemble, "threshold").tolist()
        for test_set in test_sets
    }
    return [thresholds_by_fold[fold_index] for fold_index in sorted(thresholds_by_fold)]


def record_training_set(
    output: OutputDirectory,
    finetuned_store: BagStore | None,
    manifest: Manifest,
    plans: Sequence[FoldPlan],
    bag_statistics: Sequence[BagStatistics],
) -> None:
    """Store the fingerprints of the training cases, and the folds that held each one out.

    Args:
        finetuned_store: If the encoder was fine-tuned, the store that the fingerprints are
            recomputed from, so that they match those that `predict` computes.
    """
    training_rows = get_development_indices(plans)
    fingerprints = []
    for row in training_rows:
        if finetuned_store:
            bag = finetuned_store.read_required_bag(manifest.cases[row])
            fingerprints.append(BagStatistics.from_bag(bag).fingerprints)
        else:
            fingerprints.append(bag_statistics[row].fingerprints)
    save_fingerprints(output, fingerprints)
    patient_indices = manifest.patient_indices
    is_training_patient = np.zeros((patient_indices.max() + 1, len(plans)), bool)
    for fold_index, plan in enumerate(plans):
        is_training_patient[patient_indices[plan.development_mask], fold_index] = True
    held_out_folds = {
        manifest.cases[row].id: np.flatnonzero(~is_training_patient[patient_indices[row]]).tolist()
        for row in training_rows.tolist()
    }
    test_rows = np.concatenate([plan.test_indices for plan in plans])
    untested_rows = np.setdiff1d(training_rows, test_rows)
    training_set = TrainingSet(
        held_out_folds=held_out_folds,
        fingerprint_counts=[len(case_fingerprints) for case_fingerprints in fingerprints],
        untested_cases=[manifest.cases[row] for row in untested_rows.tolist()],
        has_declared_patients=manifest.patient_id_origin == MANIFEST_ORIGIN,
    )
    write_training_set(
        output.staging_directory / _VALIDATION_DIRECTORY,
        training_set,
        base_directory=output.final_directory.resolve() / _VALIDATION_DIRECTORY,
    )


def save_fingerprints(output: OutputDirectory, fingerprints: Sequence[NDArray]) -> None:
    """Concatenate (sources, 64) arrays, and write them into the validation directory."""
    buffer = io.BytesIO()
    np.save(buffer, np.concatenate(fingerprints))
    path = output.staging_directory / _VALIDATION_DIRECTORY / FINGERPRINTS_FILENAME
    write_file(path, buffer.getvalue())
