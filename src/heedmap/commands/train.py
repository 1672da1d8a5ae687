"""`heedmap train`: from cases and a label table to a model and its out-of-fold report."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from heedmap.annotations.loading import validate_annotation_options
from heedmap.commands.model_api import Model
from heedmap.commands.stages.checks import run_checks
from heedmap.commands.stages.cohort import Cohort, prepare_cohort
from heedmap.commands.stages.dataset_loading import Dataset, load_dataset
from heedmap.commands.stages.feature_extraction import extract_features
from heedmap.commands.stages.finalization import (
    evaluate_validation,
    render_report,
    report_run_outcome,
    save_model,
)
from heedmap.commands.stages.fitting import FitResult, fit_model
from heedmap.commands.stages.inputs import CasesLike
from heedmap.commands.stages.validation import (
    build_test_sets,
    build_validation_info,
    predict_out_of_fold,
    record_training_set,
)
from heedmap.dataset.summary import describe_manifest
from heedmap.features.bag_store import CaseLostError
from heedmap.layouts import LAYOUTS
from heedmap.options import (
    AnnotationOptions,
    DatasetOptions,
    EncoderOptions,
    PreprocessingOptions,
    SourceOptions,
    TableLike,
    TrainingOptions,
    flatten_options,
)
from heedmap.report.terminal import describe_metrics
from heedmap.results.store import StoredResults
from heedmap.storage.output_directories import OutputDirectory, open_output_directory
from heedmap.training.checkpoints import CheckpointManager
from heedmap.training.config import build_training_config
from heedmap.training.engine import TrainingEngine
from heedmap.training.finetune import AccelerateEngine
from heedmap.utils.devices import choose_device
from heedmap.utils.errors import HeedmapError
from heedmap.utils.progress import log
from heedmap.utils.text import quote_names


@flatten_options
def train(
    cases: CasesLike,
    *,
    labels: TableLike,
    out: str | Path | None = None,
    dataset_options: DatasetOptions,
    annotation_options: AnnotationOptions,
    training_options: TrainingOptions,
    encoder_options: EncoderOptions,
    preprocessing_options: PreprocessingOptions,
    source_options: SourceOptions,
    device: str | None = None,
    overwrite: bool = False,
) -> Model:
    """Train and cross-validate a multiple-instance model on case-level labels.

    The task is multi-label or multiclass classification, regression (`regress`), or survival
    analysis (`time` and `event`). Annotations (`boxes`, `slices`, `masks`, `outlines`) are optional
    and may cover any subset of the cases. Every table may be a DataFrame, and every comma-separated
    list may be a Python list.

    Args:
        cases: A directory, one or more files, or a dict from case ids to arrays: images of shape
            (rows, columns) or (rows, columns, 3), `Volume`s or `Features`.
        labels: Label table: a CSV, TSV or XLSX file, a DataFrame, or a manifest from `inspect`.
            For a single finding, also a Series or a dict from case ids to labels.
        out: Directory for `model/` and `validation/`. Default: a temporary directory that is
            deleted when Python exits; `Model.save` makes a permanent copy.
        dataset_options: See `DatasetOptions`.
        annotation_options: See `AnnotationOptions`.
        training_options: See `TrainingOptions`.
        encoder_options: See `EncoderOptions`.
        preprocessing_options: See `PreprocessingOptions`.
        source_options: See `SourceOptions`.
        device: "cpu", "cuda", "cuda:N" or "mps". Default: the fastest available.
        overwrite: Replace an earlier run in `out`. Default: False.

    Returns:
        The ensemble of all folds. Its `validation` directory holds the out-of-fold predictions,
        metrics and report, and `failed` lists the cases that could not be used.

    Raises:
        HeedmapError: If an input or option is invalid, there are too few patients, every case
            fails, or the report cannot be written. In the last case the model is still saved.

    Example:
        model = heedmap.train("scans", labels="labels.csv", out="run")
        print(heedmap.Results(model.validation).metrics["mean"]["auroc"])
    """
    config = build_training_config(training_options)
    checkpoints = CheckpointManager()
    engine_class = AccelerateEngine if training_options.finetune else TrainingEngine
    engine = engine_class(choose_device(device))
    encoding = dataset_options.encoding
    input_paths = [
        labels,
        dataset_options.patients,
        dataset_options.splits,
        encoder_options.encoder,
        *annotation_options.values_by_option.values(),
    ]
    output_context = open_output_directory(out, "run", overwrite=overwrite, input_paths=input_paths)
    with (
        output_context if engine.is_main_process else nullcontext() as output,
        torch.random.fork_rng(devices=[]),
    ):
        dataset = load_dataset(cases, labels, dataset_options, source_options, output)
        dataset = _check_dataset(dataset, training_options, annotation_options, encoding)
        encoder_device = str(engine.device) if training_options.finetune else device
        features = extract_features(
            dataset, encoder_options, preprocessing_options, training_options, encoder_device
        )
        run_directory = output.final_directory if output else Path()
        while True:
            try:
                cohort = prepare_cohort(
                    features, annotation_options, encoding, config.fold_count, engine.device
                )
                fit = fit_model(features, cohort, config, engine, checkpoints, run_directory)
                if output is None:  # In distributed training, only the main process writes.
                    return Model.from_trained(fit.model)
                results = _run_validation(output, cohort, fit, engine.device)
                results = run_checks(results, cohort, fit, training_options)
                break
            except CaseLostError as error:
                failure = error.failure
                log.warning(f"Restarting without {quote_names([failure.case])}: {failure.reason}")
                features = features._replace(manifest=features.manifest.exclude_failures([failure]))
        evaluation = evaluate_validation(results, cohort.annotations)
        model = save_model(fit.model, results, evaluation, output)
        metric_lines = describe_metrics(model.task, evaluation.metrics)
        log.info("\n".join(["Out-of-fold metrics (95% CI):", *metric_lines]))
        report_error = render_report(results, evaluation, output)
    checkpoints.delete_checkpoints()
    report_run_outcome(model, report_error)
    return Model.from_trained(model)


def _check_dataset(
    dataset: Dataset,
    training_options: TrainingOptions,
    annotation_options: AnnotationOptions,
    encoding: str | None,
) -> Dataset:
    """Drop rare findings, log a summary and validate the options, before any slow stage."""
    fold_count = build_training_config(training_options).fold_count
    manifest = dataset.manifest.drop_rare_findings(fold_count)
    kind = manifest.cases[0].kind
    if training_options.finetune and not LAYOUTS[kind].can_finetune:
        raise HeedmapError(f"--finetune: expected images or volumes, got {kind} cases.")
    log.info("\n".join(describe_manifest(manifest)))
    validate_annotation_options(annotation_options, manifest, encoding)
    return dataset._replace(manifest=manifest)


def _run_validation(
    output: OutputDirectory, cohort: Cohort, fit: FitResult, device: torch.device
) -> StoredResults:
    model, manifest = fit.model, cohort.manifest
    test_sets = build_test_sets(fit.fold_plans, model.folds, fit.stores)
    info = replace(build_validation_info(model, manifest, test_sets), history=model.history_rows)
    results = predict_out_of_fold(output, model, manifest, test_sets, info, device)
    finetuned_store = fit.stores[0] if model.finetuned_encoder_paths else None
    record_training_set(output, finetuned_store, manifest, fit.fold_plans, cohort.bag_statistics)
    return results
