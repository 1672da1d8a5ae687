"""Writing of predictions with their evidence and previews, for `train` and `predict`."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

import torch

from heedmap.data.bag import Preview
from heedmap.data.prediction import Prediction
from heedmap.evaluation.scoring import summarize_metrics
from heedmap.model.inference import InferenceResult
from heedmap.model.top_instances import TopInstanceExtractor
from heedmap.model.trained_model import TrainedModel
from heedmap.report.case_files import write_case_files
from heedmap.report.slide_regions import add_slide_regions
from heedmap.results.prediction_table import OutOfFoldMetadata
from heedmap.results.store import ResultsInfo, ResultsWriter, StoredResults
from heedmap.storage.layout import METRICS_FILENAME
from heedmap.storage.migrations import migrate_metrics
from heedmap.storage.schemas.base import read_json
from heedmap.utils.concurrency.threads import count_cpus
from heedmap.utils.concurrency.worker_pool import WorkerPool
from heedmap.utils.errors import Failure
from heedmap.utils.progress import log
from heedmap.utils.text import format_count, quote_names, to_single_line

_MAX_LOGGED_NOTES = 3
_CASES_PER_WORKER = 200
_MAX_WORKER_COUNT = 8
_INSTANCES_PER_TASK = 10_000
_MAX_CASES_PER_TASK = 32


class PredictionRecorder:
    """Adds top instances to predictions, and submits their files to workers in batches."""

    def __init__(
        self,
        writer: ResultsWriter,
        top_instance_extractor: TopInstanceExtractor,
        workers: WorkerPool,
    ) -> None:
        self._writer = writer
        self._top_instance_extractor = top_instance_extractor
        self._workers = workers
        self._batch: list[tuple[Prediction, Sequence[Preview]]] = []
        self._pending_tasks: deque[Future] = deque()
        self._batch_instance_count = 0
        self._noted_case_count = 0

    def add_prediction(
        self, result: InferenceResult, metadata: OutOfFoldMetadata | None = None
    ) -> None:
        """Record a prediction and, if it is the case's first and has evidence, its files."""
        case, prediction = result.case, result.prediction
        is_first_prediction = self._writer.add_prediction(case, prediction, metadata)
        evidence = prediction.where
        if not is_first_prediction or not evidence:
            return
        previews = add_slide_regions(case, prediction, result.previews)
        self._batch.append((self._top_instance_extractor(case, prediction), previews))
        min_instance_count = _INSTANCES_PER_TASK // _MAX_CASES_PER_TASK
        self._batch_instance_count += max(len(evidence.coords), min_instance_count)
        if self._batch_instance_count >= _INSTANCES_PER_TASK:
            self._submit_batch(max_pending_count=2 * self._workers.worker_count)
        notes = dict.fromkeys(note for geometry in evidence.geometry for note in geometry.notes)
        if notes:
            self._noted_case_count += 1
            if self._noted_case_count <= _MAX_LOGGED_NOTES:
                log.info(f"{to_single_line(case.id)}: {' '.join(notes)}")

    def close(self, case_ids: Sequence[str], failures: list[Failure]) -> StoredResults:
        """Wait for the workers, and write the tables with their rows in the order of `case_ids`."""
        self._submit_batch(max_pending_count=0)
        results = self._writer.close(case_ids, failures)
        unlogged_count = self._noted_case_count - _MAX_LOGGED_NOTES
        if unlogged_count > 0:
            log.info(f"The report has notes for {format_count(unlogged_count, 'more case')}.")
        if ood_case_ids := results.info.unusual:
            log.warning(
                "Out of distribution, so every call is uncertain: "
                f"{format_count(len(ood_case_ids), 'case')}, such as {quote_names(ood_case_ids)}."
            )
        return results

    def _submit_batch(self, *, max_pending_count: int) -> None:
        """Submit the batch, and block until at most `max_pending_count` tasks are pending."""
        directory = self._writer.directory.absolute()
        future = self._workers.submit_task(
            self._workers.call_function, write_case_files, directory, self._batch
        )
        self._pending_tasks.append(future)
        self._batch = []
        self._batch_instance_count = 0
        while len(self._pending_tasks) > max_pending_count:
            self._pending_tasks.popleft().result()


@contextmanager
def open_recorder(
    writer: ResultsWriter, model: TrainedModel, device: torch.device, evidence_count: int
) -> Iterator[PredictionRecorder]:
    """Yield a recorder whose worker pool is sized for `evidence_count` cases with evidence."""
    extractor = TopInstanceExtractor(model, device, should_explain=not writer.info.validation)
    process_count = min(evidence_count // _CASES_PER_WORKER, count_cpus() // 2, _MAX_WORKER_COUNT)
    with WorkerPool(max(1, process_count), use_processes=process_count > 0) as workers:
        yield PredictionRecorder(writer, extractor, workers)


def build_results_info(model: TrainedModel, thresholds: list[list[float]]) -> ResultsInfo:
    """Build the content of `results.json`. `thresholds` is (folds, findings) or (1, findings)."""
    input_spec, card = model.intake, model.card
    if not card and (metrics_path := model.validation / METRICS_FILENAME).exists():
        card = {"figures": summarize_metrics(migrate_metrics(read_json(metrics_path)))}
    return ResultsInfo(
        input_spec.kind,
        model.get_identity(),
        model.task,
        thresholds,
        input_spec.labeling_spec,
        windows=[list(window) for window in input_spec.preprocessing.windows],
        card=card,
    )
