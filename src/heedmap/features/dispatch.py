"""Distributes sources among worker processes, and their batches among the encoder replicas."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import batched
from typing import Any

from heedmap.data.specs import Preprocessing
from heedmap.features.encoder_replicas import EncoderReplicas
from heedmap.features.shared_buffer import SharedBuffer
from heedmap.features.worker import (
    DeferredSlide,
    EncodingJob,
    encode_block,
    encode_sources,
    write_partial_encodings,
)
from heedmap.layouts import LAYOUTS
from heedmap.utils.concurrency.threads import compute_chunk_size, prefetch_results
from heedmap.utils.concurrency.worker_pool import WorkerPool
from heedmap.utils.concurrency.worker_process import WorkerError
from heedmap.utils.errors import CaseError

_MIN_JOBS_FOR_PROCESSES = 16
"""Fewer sources than this are read in threads, unless they are slides."""


def encode_jobs(
    jobs: Sequence[EncodingJob],
    replicas: EncoderReplicas,
    preprocessing: Preprocessing,
    reader_count: int,
) -> Iterator[CaseError | None]:
    """Write each job's cache entries, and yield its error, or None on success."""
    layout = LAYOUTS[replicas.spec.kind]
    is_large_workload = len(jobs) >= _MIN_JOBS_FOR_PROCESSES or layout.max_preview_side is None
    chunk_size = compute_chunk_size(len(jobs), reader_count, max_size=layout.sources_per_task)
    with (
        replicas.open_thread_pool(),
        WorkerPool(reader_count, use_processes=is_large_workload and reader_count > 1) as workers,
    ):
        for outcomes in prefetch_results(
            _Dispatcher(workers, replicas, preprocessing).encode_chunk,
            batched(jobs, chunk_size),
            buffer_size=64 * reader_count,
            thread_count=reader_count + 1,
        ):
            yield from outcomes


class _Dispatcher:
    def __init__(
        self, workers: WorkerPool, replicas: EncoderReplicas, preprocessing: Preprocessing
    ) -> None:
        self._workers = workers
        self._replicas = replicas
        self._preprocessing = preprocessing
        self._thread_state = threading.local()

    def encode_chunk(self, jobs: Sequence[EncodingJob]) -> list[CaseError | None]:
        """Encode `jobs`. If the worker crashes, retry them individually to isolate the file."""
        try:
            outcomes = self._submit_task(encode_sources, self._preprocessing, jobs).result()
            return [
                self._encode_slide(job, outcome) if isinstance(outcome, DeferredSlide) else outcome
                for job, outcome in zip(jobs, outcomes, strict=True)
            ]
        except WorkerError:
            if len(jobs) > 1:
                return [outcome for job in jobs for outcome in self.encode_chunk([job])]
            reason = "the reader process crashed: the file is corrupt, or memory ran out."
            return [CaseError(jobs[0].source.path, reason)]

    def _encode_slide(self, job: EncodingJob, slide: DeferredSlide) -> CaseError | None:
        futures = [self._submit_task(encode_block, *block) for block in slide.blocks]
        try:
            encodings = [future.result() for future in futures]
        except CaseError as error:
            return error
        return write_partial_encodings(job, slide.scan, encodings)

    def _submit_task(self, function: Callable[..., Any], *args: Any) -> Future:
        return self._workers.submit_task(self._call_with_buffer, function, *args)

    def _call_with_buffer(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run `function` in a worker with this thread's buffer, and serve its encoding requests."""
        if not hasattr(self._thread_state, "buffer"):
            self._thread_state.buffer = SharedBuffer.from_spec(
                self._replicas.spec, self._replicas.frames_per_request
            )
        buffer = self._thread_state.buffer
        encode_frames = partial(self._replicas.encode_frames, buffer)
        return self._workers.call_function(
            function, buffer, *args, handle_request=lambda request: encode_frames(*request)
        )
