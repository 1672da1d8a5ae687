"""`heedmap calibrate`: refits probabilities and thresholds for a new site or operating point."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from heedmap.annotations.annotations import Annotations
from heedmap.commands.model_api import Model, load
from heedmap.commands.stages.calibration_cohort import CalibrationCohort, select_calibration_cohort
from heedmap.commands.stages.finalization import (
    evaluate_validation,
    render_report,
    report_run_outcome,
    save_model,
)
from heedmap.commands.stages.inference_inputs import fill_stores, load_inference_cases
from heedmap.commands.stages.inputs import CasesLike
from heedmap.commands.stages.training_overlap import read_fingerprints
from heedmap.commands.stages.validation import (
    FoldTestSet,
    build_validation_info,
    iter_out_of_fold_predictions,
    predict_out_of_fold,
    save_fingerprints,
)
from heedmap.dataset.loading import load_ground_truth
from heedmap.dataset.manifest import Manifest
from heedmap.evaluation.scoring import UNCHECKED_OVERLAP_NOTE
from heedmap.features.bag_store import BagStore
from heedmap.model.bag_summaries import summarize_bag
from heedmap.model.fold import Fold
from heedmap.model.inference import average_fold_attribute
from heedmap.options import SourceOptions, TableLike, TableOptions, flatten_options
from heedmap.report.terminal import describe_metrics
from heedmap.storage.output_directories import OutputDirectory, open_output_directory
from heedmap.training.description import describe_cohort
from heedmap.training.recalibration import OperatingPoint, Recalibration
from heedmap.utils.devices import choose_device
from heedmap.utils.errors import HeedmapError
from heedmap.utils.progress import log

_MIN_PATIENT_COUNT = 2
_MAX_OOD_SAMPLE_SIZE = 300


@flatten_options
def calibrate(
    model: str | Path | Model,
    cases: CasesLike,
    *,
    labels: TableLike,
    out: str | Path | None = None,
    sensitivity: float | None = None,
    specificity: float | None = None,
    table_options: TableOptions,
    encoder: Any = None,
    trust_remote_code: bool = False,
    source_options: SourceOptions,
    device: str | None = None,
    overwrite: bool = False,
) -> Model:
    """Refit a model's calibration on labeled cases, and return the result as a new model.

    Args:
        model: A `Model`, an output directory of `train`, or its `model` subdirectory. It is not
            modified.
        cases: A directory, one or more files, or a dict from case ids to arrays.
        labels: Label table: a CSV, TSV or XLSX file, a DataFrame, or a manifest.
        out: Directory for the new `model/` and `validation/`. Default: a temporary directory that
            is deleted when Python exits.
        sensitivity: Target sensitivity of each finding's calls, in (0, 1), such as 0.95. Excludes
            `specificity`. Default: no target.
        specificity: Target specificity of each finding's calls, in (0, 1). Excludes `sensitivity`.
            Default: no target.
        table_options: See `TableOptions`.
        encoder: If `model` is a path: the new directory of its local encoder, or the torch module
            that it was trained with. Default: the stored encoder.
        trust_remote_code: Allow the encoder to run the code in its repository. Default: False.
        source_options: See `SourceOptions`.
        device: "cpu", "cuda", "cuda:N" or "mps". Default: the fastest available.
        overwrite: Replace an earlier calibrated run in `out`. Default: False.

    Returns:
        The calibrated model. Its `validation` directory holds cross-validated predictions of
        `cases`: each case is calibrated on other patients.

    Raises:
        HeedmapError: If an input or option is invalid, there are too few patients, every fold was
            trained on all the patients, or an operating point is requested for a model without
            binary findings.

    Example:
        model = heedmap.calibrate("run", "new-site", labels="new.csv", sensitivity=0.95)
    """
    operating_point = OperatingPoint.from_options(sensitivity, specificity)
    model = load(model, encoder=encoder, trust_remote_code=trust_remote_code)
    if operating_point and model.task.report_view != "multilabel":
        raise HeedmapError(
            f"--{operating_point.metric}: expected a model with binary findings, got one without."
            "\nRemove the option, or train on a single class with --findings NAME."
        )
    torch_device = choose_device(device)
    stores = model.create_stores(device)
    input_paths = [labels, table_options.patients, model.folder]
    with open_output_directory(
        out, "calibrated run", overwrite=overwrite, input_paths=input_paths
    ) as output:
        manifest = _load_labeled_cases(model, cases, labels, source_options, table_options, output)
        manifest = fill_stores(manifest, stores)
        cohort = select_calibration_cohort(model, manifest, stores, torch_device)
        fit = _fit_calibration(
            model, cohort, operating_point, stores, torch_device, output.final_directory
        )
        info = replace(
            build_validation_info(fit.model, fit.manifest, fit.test_sets),
            is_overlap_checked=cohort.is_overlap_checked,
        )
        results = predict_out_of_fold(
            output, fit.model, fit.manifest, fit.test_sets, info, torch_device, is_training=False
        )
        save_fingerprints(output, read_fingerprints(model) + cohort.fingerprints)
        evaluation = evaluate_validation(results, Annotations())
        calibrated_model = save_model(fit.model, results, evaluation, output)
        metric_lines = describe_metrics(calibrated_model.task, evaluation.metrics)
        all_notes = (*fit.manifest.notes, *calibrated_model.card["notes"])
        notes = [note for note in all_notes if note not in metric_lines]
        heading = "Metrics with each case calibrated on other patients (95% CI):"
        log.info("\n".join([heading, *metric_lines, *notes]))
        report_error = render_report(results, evaluation, output)
    report_run_outcome(calibrated_model, report_error)
    return Model.from_trained(calibrated_model)


class _CalibrationFit(NamedTuple):
    """The calibrated model, and test sets whose folds are calibrated on the other partitions."""

    model: Model
    manifest: Manifest
    test_sets: list[FoldTestSet]


def _load_labeled_cases(
    model: Model,
    cases: CasesLike,
    labels: TableLike,
    source_options: SourceOptions,
    table_options: TableOptions,
    output: OutputDirectory,
) -> Manifest:
    input_spec = model.intake
    table = labels if input_spec.covariates or input_spec.reading_spec.grouping else None
    case_set = load_inference_cases(cases, input_spec, source_options, table, table_options, output)
    manifest = load_ground_truth(
        labels, case_set, table_options, model.task, input_spec.labeling_spec
    )
    return replace(manifest, task=model.task, covariates=input_spec.covariates)


def _fit_calibration(
    model: Model,
    cohort: CalibrationCohort,
    operating_point: OperatingPoint | None,
    stores: Sequence[BagStore],
    device: torch.device,
    output_directory: Path,
) -> _CalibrationFit:
    manifest, targets = _mask_rare_findings(cohort.manifest)
    all_rows = np.arange(len(targets))
    bias = average_fold_attribute(model.folds, "bias")
    logits = np.empty((len(targets), len(bias)))
    uncalibrated_test_sets = cohort.plan_test_sets(0, all_rows, model.folds, stores)
    for row, result, _ in iter_out_of_fold_predictions(
        manifest, uncalibrated_test_sets, device, should_compute_heatmaps=False
    ):
        logits[row] = result.logit
    folds = _expand_ood_thresholds(model.folds, manifest, stores)

    def calibrate_folds(rows: NDArray) -> list[Fold]:
        recalibration = Recalibration.from_logits(
            model.task, bias, logits[rows], targets[rows], operating_point
        )
        return [recalibration.apply_to_fold(fold) for fold in folds]

    calibrated_model = _record_calibration(
        replace(model, folds=calibrate_folds(all_rows), folder=output_directory),
        manifest,
        targets,
        operating_point,
        cohort.is_overlap_checked,
    )
    partitions = cohort.assign_partitions()
    test_sets = []
    for index, partition in enumerate(np.unique(partitions)):
        test_rows = all_rows[partitions == partition]
        calibrated_folds = calibrate_folds(partitions != partition)
        test_sets += cohort.plan_test_sets(index, test_rows, calibrated_folds, stores)
    manifest = replace(manifest, task=calibrated_model.task)
    return _CalibrationFit(calibrated_model, manifest, test_sets)


def _mask_rare_findings(manifest: Manifest) -> tuple[Manifest, NDArray]:
    """Return the manifest with a note per rare finding, and its targets with NaN for those."""
    task = manifest.task
    rare_findings = manifest.describe_rare_findings(_MIN_PATIENT_COUNT)
    if len(rare_findings) == len(task.findings) or (rare_findings and task.is_exclusive):
        raise HeedmapError(
            f"too few patients to calibrate on: {'; '.join(list(rare_findings.values())[:3])}.\n"
            f"Each {task.output_noun} needs at least {_MIN_PATIENT_COUNT} patients per outcome, "
            "and preferably 30."
        )
    is_rare_column = np.repeat(
        [name in rare_findings for name in task.findings], len(task.ground_truth_columns)
    )
    notes = (f"Not recalibrated: {description}." for description in rare_findings.values())
    return manifest.add_notes(*notes), np.where(is_rare_column, np.nan, manifest.targets)


def _expand_ood_thresholds(
    folds: Sequence[Fold], manifest: Manifest, stores: Sequence[BagStore]
) -> list[Fold]:
    """Return copies of `folds` for which the cases of `manifest` are in distribution."""
    sampled_cases = manifest.cases[:: len(manifest.cases) // _MAX_OOD_SAMPLE_SIZE + 1]
    expanded_folds = deepcopy(list(folds))
    store_summaries = [
        np.concatenate([summarize_bag(store.read_required_bag(case)) for case in sampled_cases])
        for store in stores
    ]
    for fold_index, fold in enumerate(expanded_folds):
        summaries = store_summaries[fold_index % len(store_summaries)]
        fold.ood_detector.expand_threshold(torch.from_numpy(summaries).flatten(1))
    return expanded_folds


def _record_calibration(
    model: Model,
    manifest: Manifest,
    targets: NDArray,
    operating_point: OperatingPoint | None,
    is_overlap_checked: bool,
) -> Model:
    """Return `model` with updated operating points, and a card that describes the calibration."""
    labels_by_finding = {
        finding: labels
        for finding, labels in zip(model.findings, targets.T, strict=False)
        if not np.isnan(labels).all()
    }
    operating_points = {
        finding: description
        for finding, description in model.task.operating_points.items()
        if finding not in labels_by_finding
    }
    notes = [] if is_overlap_checked else [UNCHECKED_OVERLAP_NOTE]
    threshold_clause = ""
    if operating_point:
        threshold_clause = f", and thresholds were set for {operating_point}"
        for finding, labels in labels_by_finding.items():
            operating_points[finding] = str(operating_point)
            case_mask = labels == operating_point.label
            patient_count = len(set(manifest.patient_indices[case_mask]))
            note = operating_point.describe_expected_performance(
                finding, case_mask.sum(), patient_count
            )
            if finding not in model.task.chance_level_findings:
                notes.append(note)
    methods = (
        f"{model.card.get('methods', '')} The model was then recalibrated on an additional cohort"
        f"{threshold_clause}. {describe_cohort(manifest)}"
    )
    task = replace(model.task, operating_points=operating_points)
    return replace(
        model, task=task, card={"methods": methods.strip(), "notes": notes, "calibrated": True}
    )
