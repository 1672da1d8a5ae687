"""A pool of worker processes that requires neither a `__main__` guard nor `fork`."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from heedmap.utils.concurrency.worker_process import RequestSender, WorkerProcess


class WorkerPool:
    """A pool of threads, each of which delegates its calls to a dedicated process and blocks.

    Args:
        worker_count: The number of threads, and of processes.
        use_processes: If False, calls run in the threads, which is faster for small jobs.
    """

    def __init__(self, worker_count: int, *, use_processes: bool) -> None:
        self.worker_count = worker_count
        self._has_processes = use_processes
        self._executor = ThreadPoolExecutor(worker_count)
        self._thread_local = threading.local()
        process_count = worker_count if use_processes else 0
        self._unassigned_processes = [WorkerProcess() for _ in range(process_count)]
        self._processes = list(self._unassigned_processes)
        self._is_closed = False

    def submit_task(self, task: Callable[..., Any], *args: Any) -> Future:
        """Run `task(*args)` on a worker thread, where it may use `call_function`."""
        return self._executor.submit(task, *args)

    def call_function(
        self,
        function: Callable[..., Any],
        *args: Any,
        handle_request: RequestSender = lambda request: None,
    ) -> Any:
        """Return `function(send_request, *args)`, computed in the current thread's process.

        Args:
            function: A picklable function. Any exception that it raises is raised here.
            *args: Its picklable arguments.
            handle_request: Runs in the current thread, and returns the response to each request.

        Raises:
            WorkerError: The process hung or crashed.
        """
        if not self._has_processes:
            return function(handle_request, *args)
        if self._is_closed:
            raise RuntimeError("the worker pool is closed")
        if not getattr(self._thread_local, "process", None):
            self._thread_local.process = self._unassigned_processes.pop()
        requests = self._thread_local.process.call_function(function, *args)
        response = None
        try:
            while True:
                response = handle_request(requests.send(response))
        except StopIteration as stop:
            return stop.value
        except BaseException:
            self._thread_local.process.kill()
            self._thread_local.process = WorkerProcess()
            self._processes.append(self._thread_local.process)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        for process in self._processes:
            process.kill()
        self._executor.shutdown(cancel_futures=True)
        for process in self._processes:
            process.close()
