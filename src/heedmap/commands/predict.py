"""`heedmap predict`: predictions, heatmaps and uncertainty intervals for new cases."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from heedmap.commands.stages.failures import log_failures
from heedmap.commands.stages.inference_inputs import (
    check_bag_compatibility,
    fill_stores,
    load_inference_cases,
)
from heedmap.commands.stages.inputs import CasesLike
from heedmap.commands.stages.recording import build_results_info, open_recorder
from heedmap.commands.stages.training_overlap import find_training_overlap
from heedmap.data.case_set import CaseSet
from heedmap.evaluation.audit import describe_chance_level_findings
from heedmap.features.bag_store import BagStore
from heedmap.model.inference import InferenceResult, Predictor
from heedmap.model.serialization import load_model
from heedmap.model.trained_model import TrainedModel
from heedmap.options import SourceOptions, TableLike, TableOptions, flatten_options
from heedmap.report.index import write_report
from heedmap.report.results_api import Results
from heedmap.results.store import ResultsWriter, StoredResults
from heedmap.storage.output_directories import open_output_directory
from heedmap.utils.devices import choose_device
from heedmap.utils.errors import Failure, HeedmapError
from heedmap.utils.progress import log, show_progress
from heedmap.utils.text import format_count

TOP_CASE_COUNT = 20


@flatten_options
def predict(
    model: str | Path | TrainedModel,
    cases: CasesLike,
    *,
    out: str | Path | None = None,
    evidence: str = "all",
    table: TableLike | None = None,
    id: str | None = None,
    encoding: str | None = None,
    encoder: Any = None,
    trust_remote_code: bool = False,
    source_options: SourceOptions,
    device: str | None = None,
    ray: str | None = None,
    overwrite: bool = False,
) -> Results:
    """Predict new cases, which are read and preprocessed like the model's training cases.

    Args:
        model: A `Model`, an output directory of `train`, or its `model` subdirectory.
        cases: A directory, one or more files, or a dict from case ids to arrays.
        out: Output directory. Default: a temporary directory that is deleted when Python exits.
        evidence: Cases whose heatmaps are stored: "all" (default), "top" for the 20 most probable
            per finding, or "none".
        table: File or DataFrame with the model's covariates. It can also group files into cases,
            by a path column and the `id` column, or as a manifest. Default: no table.
        id: Column of case ids in `table`. Default: detected.
        encoding: Text encoding of `table`, such as "cp1252". Default: UTF-8.
        encoder: If `model` is a path: the new directory of its local encoder, or the torch module
            that it was trained with. Default: the stored encoder.
        trust_remote_code: Allow the encoder to run the code in its repository. A saved model never
            stores this permission. Default: False.
        source_options: See `SourceOptions`.
        device: "cpu", "cuda", "cuda:N" or "mps". Default: the fastest available.
        ray: Address of a Ray cluster to extract features on, or "local". Default: no cluster.
        overwrite: Replace earlier results in `out`. Default: False.

    Returns:
        A mapping from case ids to predictions, with the table `predictions`, the path `report`, and
        a `(case, reason)` pair for each case that failed (`failed`).

    Raises:
        HeedmapError: If the model cannot be loaded, an input or option is invalid, or every case
            fails.

    Example:
        results = heedmap.predict("run", "new-scans", out="results")
        print(results.predictions)
    """
    if evidence not in ("all", "top", "none"):
        raise HeedmapError(f'--evidence: expected all, top or none, got "{evidence}".')
    if not isinstance(model, TrainedModel):
        model = load_model(model, encoder=encoder, trust_remote_code=trust_remote_code)
    torch_device = choose_device(device)
    stores = model.create_stores(device, ray)
    with open_output_directory(
        out, "results", overwrite=overwrite, input_paths=[table, model.folder]
    ) as output:
        table_options = TableOptions(id=id, encoding=encoding)
        case_set = load_inference_cases(
            cases, model.intake, source_options, table, table_options, output
        )
        case_set = fill_stores(case_set, stores)
        staged_results = _predict_cases(
            model, case_set, stores, torch_device, evidence, output.staging_directory
        )
        write_report(output.staging_directory, staged_results)
    results = Results(output.final_directory)
    _log_summary(staged_results, results)
    return results


def _predict_cases(
    model: TrainedModel,
    case_set: CaseSet,
    stores: Sequence[BagStore],
    device: torch.device,
    evidence_mode: str,
    output_directory: Path,
) -> StoredResults:
    """Write each case's prediction, and the evidence of the cases that `evidence_mode` selects."""
    predictor = Predictor(
        model.task,
        model.intake.covariates,
        model.folds,
        stores,
        device,
        partial(check_bag_compatibility, model.intake),
    )
    outcomes = show_progress(predictor(case_set.cases), "Predicting", total=len(case_set.cases))
    if evidence_mode == "none":
        outcomes = map(_drop_evidence, outcomes)
    elif evidence_mode == "top":
        outcomes = _restore_top_evidence(list(map(_drop_evidence, outcomes)), predictor)
    info = build_results_info(model, [list(model.thresholds.values())])
    writer = ResultsWriter(output_directory, info)
    failures = []
    fingerprints_by_case = {}
    evidence_count = len(case_set.cases) if evidence_mode == "all" else 0
    with open_recorder(writer, model, device, evidence_count) as recorder:
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                failures.append(outcome)
            else:
                fingerprints_by_case[outcome.case.id] = outcome.fingerprints
                recorder.add_prediction(outcome)
        case_set = case_set.exclude_failures(failures)
        overlap = find_training_overlap(model, fingerprints_by_case)
        writer.info = replace(
            writer.info, seen=list(overlap.held_out_folds), is_overlap_checked=overlap.is_complete
        )
        return recorder.close(case_set.ids, case_set.failures)


def _drop_evidence(outcome: InferenceResult | Failure) -> InferenceResult | Failure:
    if isinstance(outcome, Failure):
        return outcome
    return outcome._replace(prediction=replace(outcome.prediction, where=None), previews=[])


def _restore_top_evidence(
    outcomes: list[InferenceResult | Failure], predictor: Predictor
) -> Iterator[InferenceResult | Failure]:
    """Yield `outcomes`, with each finding's most probable cases predicted again with evidence."""
    results = [outcome for outcome in outcomes if isinstance(outcome, InferenceResult)]
    probabilities = np.array([result.prediction.probability for result in results])
    top_rows = np.unique(np.argsort(-probabilities, axis=0, kind="stable")[:TOP_CASE_COUNT])
    top_cases_by_id = {results[row].case.id: results[row].case for row in top_rows.tolist()}
    top_outcomes = predictor(list(top_cases_by_id.values()))
    for outcome in outcomes:
        if isinstance(outcome, InferenceResult) and outcome.case.id in top_cases_by_id:
            yield next(top_outcomes)
        else:
            yield outcome


def _log_summary(staged_results: StoredResults, results: Results) -> None:
    """Log counts from the in-memory `staged_results`, and paths from the committed `results`."""
    info = staged_results.info
    overlap_clause = f", of which the model was trained on {len(info.seen):,}" if info.seen else ""
    case_count = len(staged_results.evidence_files)
    log.info(f"Predicted {format_count(case_count, 'case')}{overlap_clause}.")
    if info.task.chance_level_findings:
        log.warning(
            describe_chance_level_findings(
                info.task.chance_level_findings, has_covariates=staged_results.table.has_covariates
            )
        )
    log_failures(staged_results.failed, results.folder)
    log.info(f"Report: {results.report}")
