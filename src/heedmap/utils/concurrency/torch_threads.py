"""Thread pools in which each thread runs torch on one CPU."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from heedmap.utils.concurrency.threads import iter_ordered_results
from heedmap.utils.devices import compute_device_budget


@contextmanager
def open_torch_thread_pool(thread_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield an executor whose threads run torch single-threaded, to avoid oversubscription."""

    def initialize_thread() -> None:
        # On its first query, a thread inherits the count that any thread set last. Trigger that
        # now, so that it cannot override the setting below.
        torch.get_num_threads()
        torch.set_num_threads(1)

    previous_thread_count = torch.get_num_threads()
    executor = ThreadPoolExecutor(thread_count, initializer=initialize_thread)
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(previous_thread_count)


def prefetch_for_device[In, Out](
    function: Callable[[In], Out], items: Iterable[In], device: torch.device
) -> Iterator[Out]:
    """Yield `function(item)` in order, using the reader threads in the budget of `device`."""
    return map_in_threads(function, items, compute_device_budget(device).reader_thread_count)


def map_in_threads[In, Out](
    function: Callable[[In], Out], items: Iterable[In], thread_count: int
) -> Iterator[Out]:
    """Yield `function(item)` in order, computed in an `open_torch_thread_pool`.

    If `thread_count` is 0, `function` runs in the calling thread.
    """
    if not thread_count:
        yield from map(function, items)
        return
    with open_torch_thread_pool(thread_count) as executor:
        futures = (executor.submit(function, item) for item in items)
        yield from iter_ordered_results(futures, 2 * thread_count)
