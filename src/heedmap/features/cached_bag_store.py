"""A bag store backed by the feature cache, which is populated per source on demand."""

import math
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, batched, chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from heedmap.data.bag import Bag, Preview
from heedmap.data.case import Case, Source
from heedmap.data.specs import EncoderSpec, Preprocessing
from heedmap.features import cache_entries
from heedmap.features.bag_store import BagStore
from heedmap.features.worker import EncodingJob
from heedmap.io.scans import open_scan
from heedmap.layouts import LAYOUTS
from heedmap.storage.cache import compute_key_digest, format_entry_path, open_cache
from heedmap.storage.schemas.inputs import EncoderSchema, PreprocessingSchema
from heedmap.utils.concurrency.threads import prefetch_results
from heedmap.utils.errors import CaseError, Failure, HeedmapError
from heedmap.utils.files import compute_file_digest, get_file_size
from heedmap.utils.progress import log, show_progress

if TYPE_CHECKING:
    from heedmap.features.encoder_replicas import EncoderReplicas

_SIZE_ESTIMATE_SAMPLE_COUNT = 3
_LOOKUP_BATCH_SIZE = 512
_PREVIEW_BYTES_PER_FRAME = 30_000
_REENCODING_LOCK = threading.Lock()

type _SourceState = EncodingJob | CaseError | None
"""The job that would encode a source, the error that prevents it, or None if it is cached."""


@dataclass
class CachedBagStore(BagStore):
    """Assembles bags from per-source cache entries, so regrouping cases needs no re-encoding.

    Attributes:
        finetuned_weights_path: a file of weights that replace the pretrained ones.
        ray_address: the address of the Ray cluster to encode on, or "local".
        reader_count: the number of reader processes. By default, about one per CPU.
        cache_directory: `prepare_bags` replaces it with a temporary one for in-memory sources.
    """

    spec: EncoderSpec
    preprocessing: Preprocessing
    device: str | None = None
    finetuned_weights_path: Path | None = None
    ray_address: str | None = None
    reader_count: int | None = None
    cache_directory: Path = field(default_factory=open_cache)

    @property
    def feature_bits(self) -> int:
        return self.spec.cache_bits

    def prepare_bags(self, cases: Sequence[Case], *, should_verify: bool = False) -> list[Failure]:
        sources = [source for case in cases for source in case.sources]
        if any(source.array for source in sources):
            self.cache_directory = open_cache(sources, is_shared=self.ray_address is not None)
        state_batches = prefetch_results(
            partial(self._get_source_states, should_verify=should_verify),
            batched(sources, _LOOKUP_BATCH_SIZE),
            buffer_size=4,
            thread_count=2,
        )
        states = list(chain.from_iterable(state_batches))
        case_offsets = list(accumulate((len(case.sources) for case in cases), initial=0))
        cached_count = sum(not any(states[start:end]) for start, end in pairwise(case_offsets))
        if cached_count:
            log.info(f"{cached_count:,} of {len(cases):,} cases are in the cache already.")
        jobs_by_index = {
            index: state for index, state in enumerate(states) if isinstance(state, EncodingJob)
        }
        if jobs := list(jobs_by_index.values()):
            self._check_disk_space([job.source for job in jobs])
            outcomes = show_progress(self._encode_jobs(jobs), "Encoding", total=len(jobs))
            for index, outcome in zip(jobs_by_index, outcomes, strict=True):
                states[index] = outcome
        failures = []
        for case, (start, end) in zip(cases, pairwise(case_offsets), strict=True):
            first_error = next(filter(None, states[start:end]), None)
            if isinstance(first_error, CaseError):
                failures.append(first_error.to_failure(case.id))
        return failures

    def encode_locally(self, jobs: Sequence[EncodingJob]) -> Iterator[CaseError | None]:
        """Write each job's cache entries, and yield its error, or None on success."""
        from heedmap.features.dispatch import encode_jobs

        reader_count = self.reader_count or self._replicas.reader_count
        return encode_jobs(jobs, self._replicas, self.preprocessing, reader_count)

    def read_rows(self, case: Case, rows: NDArray[np.intp]) -> NDArray:
        if len(case.sources) == 1 and not self.reading_spec.is_fused:
            bag_path = Path(self._create_job(case.sources[0]).bag_path)
            if arrays := cache_entries.read_arrays(bag_path):
                return cache_entries.decode_features(arrays, rows)
        return super().read_rows(case, rows)

    def read_previews(self, case: Case, bag: Bag) -> list[Preview]:
        paths = (Path(self._create_job(source).preview_path) for source in case.sources)
        return [cache_entries.read_preview(path) or Preview() for path in paths]

    def compute_case_digest(self, case: Case) -> str:
        roles = [source.role for source in case.sources] if self.reading_spec.is_fused else []
        return self._config_digests[0] + super().compute_case_digest(case) + ascii(roles)

    def _read_source_bag(self, source: Source) -> Bag:
        job = self._create_job(source)
        if bag := cache_entries.read_bag(Path(job.bag_path), self.spec.grid_size):
            return bag
        self._check_unchanged(source)  # The entry is corrupt, or was deleted during the run.
        with _REENCODING_LOCK:
            (error,) = self.encode_locally([job])
        if error:
            raise error
        if bag := cache_entries.read_bag(Path(job.bag_path), self.spec.grid_size):
            return bag
        raise HeedmapError(
            f"{self.cache_directory}: a newly written cache entry is unreadable. Check the disk."
        )

    def _estimate_feature_bytes(self, source: Source) -> int:
        # Decoding appends the frame's pooled features, if there are any, to each instance.
        expansion_factor = 2 if LAYOUTS[self.spec.kind].pooled_row_count else 1
        entry_bytes = get_file_size(self._create_job(source).bag_path)
        return entry_bytes * expansion_factor * 16 // self.spec.cache_bits

    def _encode_jobs(self, jobs: Sequence[EncodingJob]) -> Iterator[CaseError | None]:
        if self.ray_address is None:
            return self.encode_locally(jobs)
        from heedmap.features.ray_cluster import JobEncoder, encode_on_ray

        def create_encoder(device: str | None, reader_count: int) -> JobEncoder:
            store = replace(self, ray_address=None, device=device, reader_count=reader_count)
            return store.encode_locally

        return encode_on_ray(
            create_encoder,
            jobs,
            address=self.ray_address,
            device=self.device,
            chunk_size=LAYOUTS[self.spec.kind].sources_per_task,
        )

    @cached_property
    def _replicas(self) -> "EncoderReplicas":
        from heedmap.encoders.encoder import Encoder
        from heedmap.features.encoder_replicas import EncoderReplicas
        from heedmap.utils.devices import choose_devices

        encoder = Encoder.from_spec(self.spec, self.finetuned_weights_path)
        return EncoderReplicas(encoder, choose_devices(self.device))

    @cached_property
    def _config_digests(self) -> tuple[str, str]:
        """The digests of the settings that determine the features and the previews."""
        # The revision identifies an encoder regardless of its name or path.
        encoder_key = [
            EncoderSchema.serialize(replace(self.spec, name="")),
            self.finetuned_weights_path and compute_file_digest(self.finetuned_weights_path),
        ]
        bag_key = [encoder_key, PreprocessingSchema.build_cache_key(self.preprocessing)]
        preview_key = PreprocessingSchema.build_cache_key(
            replace(self.preprocessing, tile_pixels=0)
        )
        return compute_key_digest(bag_key), compute_key_digest(preview_key)

    def _create_job(self, source: Source) -> EncodingJob:
        source_key = self._get_source_key(source)
        bag_digest, preview_digest = self._config_digests
        return EncodingJob(
            source,
            format_entry_path(self.cache_directory, bag_digest + source_key, ".bag"),
            format_entry_path(self.cache_directory, preview_digest + source_key, ".preview"),
        )

    def _get_source_states(
        self, sources: Sequence[Source], *, should_verify: bool
    ) -> list[_SourceState]:
        is_cached: Callable[[str], bool] = _is_valid_entry if should_verify else os.path.exists
        states: list[_SourceState] = []
        for source in sources:
            try:
                job = self._create_job(source)
                is_complete = is_cached(job.bag_path) and is_cached(job.preview_path)
                states.append(None if is_complete else job)
            except CaseError as error:
                states.append(error)
        return states

    def _check_disk_space(self, sources: Sequence[Source]) -> None:
        """Check the cache size, extrapolated from a few evenly spaced `sources`."""
        layout = LAYOUTS[self.spec.kind]
        frame_counts = []
        for source in sources[:: math.ceil(len(sources) / _SIZE_ESTIMATE_SAMPLE_COUNT)]:
            with suppress(CaseError):
                coords = open_scan(source, self.preprocessing).coords
                frame_counts.append(len(layout.split_into_slabs(len(coords))))
        instance_bytes = self.spec.cache_bits // 8 * self.spec.feature_dim
        frame_bytes = instance_bytes * layout.count_instances_per_frame(self.spec.grid_size)
        frame_bytes += _PREVIEW_BYTES_PER_FRAME if layout.max_preview_side else 0
        required_bytes = len(sources) * frame_bytes * sum(frame_counts) / max(1, len(frame_counts))
        free_bytes = shutil.disk_usage(self.cache_directory).free
        if required_bytes > free_bytes:
            raise HeedmapError(
                f"{self.cache_directory}: the features need about {required_bytes / 1e9:,.1f} GB, "
                f"but only {free_bytes / 1e9:,.1f} GB are free.\n"
                "Set HEEDMAP_CACHE to a directory on a larger disk, or run: heedmap cache --clear"
            )


def _is_valid_entry(path: str) -> bool:
    return bool(cache_entries.read_arrays(Path(path)))
