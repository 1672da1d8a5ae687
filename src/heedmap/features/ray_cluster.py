"""Populates the cache from a Ray cluster. Its workers run the same code as a local run."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

from heedmap.data.case import Source
from heedmap.features.worker import EncodingJob
from heedmap.utils.concurrency.threads import TASKS_PER_WORKER, compute_chunk_size
from heedmap.utils.errors import CaseError, HeedmapError, import_extra
from heedmap.utils.progress import log

type JobEncoder = Callable[[Sequence[EncodingJob]], Iterator[CaseError | None]]

_MAX_TASK_RETRIES = 3


class EncoderActor:
    """Holds one loaded encoder. If the actor crashes, Ray restarts it and retries its task."""

    def __init__(self, encode_jobs: JobEncoder) -> None:
        self._encode_jobs = encode_jobs

    def encode_jobs(self, jobs: Sequence[EncodingJob]) -> list[CaseError | None]:
        return list(self._encode_jobs(jobs))


def encode_on_ray(
    create_encoder: Callable[[str | None, int], JobEncoder],
    jobs: Sequence[EncodingJob],
    *,
    address: str,
    device: str | None,
    chunk_size: int,
) -> Iterator[CaseError | None]:
    """Yield each job's error or None, in order. Atomic cache writes make tasks idempotent.

    Args:
        create_encoder: given a device and a reader count, returns the picklable function that
            each worker runs.
        address: the head node's HOST:PORT, or "local".
        chunk_size: the number of jobs per task on a CPU worker. GPU workers get more.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray = import_extra("ray", extra="ray")
    is_connection_owner = not ray.is_initialized()
    if is_connection_owner:
        _connect_to_cluster(ray, address)
    actors = []
    try:
        worker_count, has_gpu, reader_count = _allocate_workers(ray, device, address)
        if has_gpu:  # Reader processes restart for each task, so long tasks amortize their startup.
            max_size = chunk_size * reader_count * TASKS_PER_WORKER
            chunk_size = compute_chunk_size(len(jobs), worker_count, max_size=max_size)
        absolute_jobs = (job._replace(source=_make_paths_absolute(job.source)) for job in jobs)
        tasks = list(batched(absolute_jobs, chunk_size))
        # Ray exposes only the assigned GPU to each worker.
        encode_jobs = create_encoder(None if has_gpu else "cpu", reader_count)
        resources = {"num_gpus": 1, "num_cpus": 0} if has_gpu else {"num_cpus": 1}
        make_remote = ray.remote(**resources, max_restarts=-1, max_task_retries=_MAX_TASK_RETRIES)
        actor_class = make_remote(EncoderActor)
        actors = [actor_class.remote(encode_jobs) for _ in range(min(worker_count, len(tasks)))]
        pool = ray.util.ActorPool(actors)
        for outcomes in pool.map(lambda actor, task: actor.encode_jobs.remote(task), tasks):
            yield from outcomes
    except ray.exceptions.RayError as error:
        raise HeedmapError(
            f"--ray {address}: a worker failed: {str(error).strip().splitlines()[-1]}\n"
            "Completed cases are cached. Rerun the same command to resume."
        ) from error
    finally:
        for actor in actors:
            ray.kill(actor)
        if is_connection_owner:
            ray.shutdown()


def _connect_to_cluster(ray: Any, address: str) -> None:
    local_options = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    try:
        ray.init(address, logging_level="ERROR", **(local_options if address == "local" else {}))
    except (ConnectionError, ValueError) as error:
        raise HeedmapError(
            f"--ray {address}: cannot connect to a cluster: {error}\n"
            "Specify the head node's HOST:PORT, or local."
        ) from error


def _allocate_workers(ray: Any, device: str | None, address: str) -> tuple[int, bool, int]:
    """Return the worker count, whether each has a GPU instead of a CPU, and its reader count."""
    node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpu_counts = [int(resources.get("GPU", 0)) for resources in node_resources]
    cpu_counts = [int(resources.get("CPU", 0)) for resources in node_resources]
    if any(gpu_counts) and device != "cpu":
        cpus_per_gpu = min(
            cpu_count // gpu_count
            for cpu_count, gpu_count in zip(cpu_counts, gpu_counts, strict=True)
            if gpu_count
        )
        return _count_free_resources(ray, "GPU"), True, max(1, cpus_per_gpu)
    is_gpu_requested = str(device).startswith("cuda")
    if is_gpu_requested or not any(cpu_counts):
        resource_name = "GPUs" if is_gpu_requested else "CPUs"
        raise HeedmapError(
            f"--ray {address}: the cluster has no {resource_name}. "
            "Wait until its worker nodes have joined, and rerun the command."
        )
    return _count_free_resources(ray, "CPU"), False, 1


def _count_free_resources(ray: Any, resource_name: str) -> int:
    """Return how many actors can start now, since a task sent to a pending one would stall.

    If none can, the result is 1, and that actor starts when another job releases its resource.
    """
    free_count = int(ray.available_resources().get(resource_name, 0))
    if not free_count:
        log.info(f"Waiting for a free {resource_name} in the Ray cluster.")
    return max(1, free_count)


def _make_paths_absolute(source: Source) -> Source:
    """Return `source` with paths that are valid in a worker's different working directory."""
    return replace(source, path=source.path.absolute(), files=(*map(Path.absolute, source.files),))
