"""The last stages of `train` and `calibrate`: evaluate, save the model, and render the report."""

from dataclasses import replace

from heedmap.annotations.annotations import Annotations
from heedmap.commands.stages.failures import log_failures
from heedmap.evaluation.evaluation import Evaluation, evaluate_results
from heedmap.evaluation.scoring import summarize_metrics
from heedmap.model.serialization import list_encoder_paths, write_model
from heedmap.model.trained_model import TrainedModel
from heedmap.report.index import INDEX_FILENAME, write_report
from heedmap.results.ground_truth import GroundTruth, write_ground_truth
from heedmap.results.store import StoredResults, write_metrics
from heedmap.storage.output_directories import OutputDirectory
from heedmap.utils.errors import HeedmapError
from heedmap.utils.progress import log


def evaluate_validation(results: StoredResults, annotations: Annotations) -> Evaluation:
    """Evaluate a run's validation `results`, and store the metrics and annotations in them."""
    ground_truth = replace(GroundTruth.from_training(results), annotations=annotations)
    evaluation = evaluate_results(results, ground_truth)
    if annotations:
        write_ground_truth(results.folder, ground_truth, results.info.findings)
    write_metrics(results.folder, evaluation.metrics)
    return evaluation


def save_model(
    model: TrainedModel, results: StoredResults, evaluation: Evaluation, output: OutputDirectory
) -> TrainedModel:
    """Write the model with a summary of its metrics.

    Returns:
        The model, with the encoder paths that are valid once `output` is committed.
    """
    card = results.info.card | {"figures": summarize_metrics(evaluation.metrics)}
    validated_model = replace(model, task=results.info.task, card=card)
    write_model(validated_model, output)
    encoder_paths = list_encoder_paths(
        output.final_directory / "model", len(model.finetuned_encoder_paths)
    )
    return replace(validated_model, finetuned_encoder_paths=encoder_paths)


def render_report(
    results: StoredResults, evaluation: Evaluation, output: OutputDirectory
) -> Exception | None:
    """Write the report. Return an error instead of raising it, so the model is still committed."""
    try:
        write_report(results.folder, results, evaluation)
    except Exception as error:
        if isinstance(error, OSError) and output.previous_record.kind:
            raise  # On a full disk, keep the previous output. Checkpoints preserve the training.
        return error
    return None


def report_run_outcome(model: TrainedModel, report_error: Exception | None) -> None:
    """Log the paths of a committed run, and raise `HeedmapError` if its report failed."""
    log_failures(model.failed, model.validation)
    log.info(f"Model: {model.folder / 'model'}")
    if report_error:
        raise HeedmapError(
            f"{model.validation}: the report could not be written ({report_error!r}).\n"
            "The model and its metrics are saved. For the report, run: "
            f"heedmap evaluate {model.folder} --labels TABLE"
        ) from report_error
    log.info(f"Report: {model.validation / INDEX_FILENAME}")
