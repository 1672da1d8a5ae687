"""CPU counting, and order-preserving prefetching in thread pools."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

from heedmap.utils.concurrency.cpu_quota import read_cpu_quota

TASKS_PER_WORKER = 4


@cache
def count_cpus() -> int:
    """Return the number of usable CPUs, limited by the affinity mask and the cgroup quota."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, (cpu_count, read_cpu_quota())), default=1)


def compute_chunk_size(item_count: int, worker_count: int, *, max_size: int) -> int:
    """Return the items per task, from 1 to `max_size`, that give each worker several tasks."""
    return max(1, min(max_size, item_count // (worker_count * TASKS_PER_WORKER)))


def iter_ordered_results[Out](futures: Iterable[Future[Out]], buffer_size: int) -> Iterator[Out]:
    """Yield the results of the lazy iterable `futures` in order, buffering `buffer_size` more."""
    pending: deque[Future[Out]] = deque()
    for future in futures:
        pending.append(future)
        del future  # This reference would keep the result in memory after it is yielded.
        if len(pending) > buffer_size:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def prefetch_results[In, Out](
    function: Callable[[In], Out], items: Iterable[In], *, buffer_size: int, thread_count: int
) -> Iterator[Out]:
    """Yield `function(item)` in order, with at most `buffer_size` prefetched results in memory."""
    executor = ThreadPoolExecutor(thread_count)
    try:
        futures = (executor.submit(function, item) for item in items)
        yield from iter_ordered_results(futures, buffer_size)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
