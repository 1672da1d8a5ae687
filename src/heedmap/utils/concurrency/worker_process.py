"""Function calls in subprocesses, for parallelism and for isolation from library crashes.

`multiprocessing` would re-import the user's script in the subprocess, so this module runs as a
program instead. It reads a pickled function and its arguments from stdin, and writes the result to
stdout. During a call, the function may send requests to its caller. The subprocess exits at the end
of its input, and after any exception, because a library that has parsed a corrupt file may have
corrupted its own memory.
"""

import atexit
import os
import pickle
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

RequestSender = Callable[[Any], Any]
"""A called function's first argument. It sends a request to the caller and returns the response."""

_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"
)
# libjpeg reports these errors only on stderr, and returns an image with synthesized pixels.
_JPEG_DATA_LOSS_PATTERN = re.compile(rb"premature end|bad Huffman", re.IGNORECASE)


class WorkerError(RuntimeError):
    """A worker process failed, hung or crashed."""


class WorkerProcess:
    """A subprocess that serves one call at a time. After an exception, it can only be closed."""

    def __init__(self) -> None:
        self._stderr_file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (Closed in `close`.)
        python_path = os.pathsep.join(map(str, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr_file,
            env=os.environ | _SINGLE_THREAD_ENVIRONMENT | {"PYTHONPATH": python_path},
        )

    def call_function(self, function: Callable, *args: Any) -> Generator[Any, Any, Any]:
        """Run `function(send_request, *args)` in the subprocess.

        The generator yields each request, receives its response through `send`, and returns the
        function's result.
        """
        assert self._process.stdin and self._process.stdout
        message = (function, args)
        while True:
            try:
                pickle.dump(message, self._process.stdin, pickle.HIGHEST_PROTOCOL)
                self._process.stdin.flush()
                message_type, payload = pickle.load(self._process.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                raise WorkerError("the decoder process hung or crashed") from None
            if message_type == "error":
                raise payload
            if message_type == "result":
                return payload
            message = yield payload

    def read_stderr(self) -> bytes:
        """Return the subprocess's output since the previous call of this method."""
        self._stderr_file.seek(0)
        output = self._stderr_file.read()
        self._stderr_file.seek(0)
        self._stderr_file.truncate()
        return output

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process, self._stderr_file:
            self.kill()


_idle_processes: list[WorkerProcess] = []


def read_in_subprocess(read_items: Callable[[str], Iterable[Any]], path: Path) -> Iterator[Any]:
    """Yield the items of `read_items(path)`, which runs in a subprocess.

    Raises:
        WorkerError: `read_items` raised an exception, hung or crashed, or libjpeg lost data.
    """
    try:
        process = _idle_processes.pop()
    except IndexError:
        process = WorkerProcess()
    try:
        yield from process.call_function(_send_items, read_items, str(path.absolute()))
        if _JPEG_DATA_LOSS_PATTERN.search(process.read_stderr()):
            raise WorkerError("the JPEG decoder reported missing or invalid data")
    except BaseException as error:
        process.close()
        if isinstance(error, Exception) and not isinstance(error, WorkerError | MemoryError):
            # The exception's message is omitted, because it may quote patient data from the file.
            raise WorkerError(f"the decoder raised {type(error).__name__}") from None
        raise
    _idle_processes.append(process)


def _send_items(
    send_request: RequestSender, read_items: Callable[[str], Iterable[Any]], path: str
) -> None:
    for item in read_items(path):
        send_request(item)


@atexit.register
def _close_idle_processes() -> None:
    while _idle_processes:
        _idle_processes.pop().close()


def _serve_calls() -> None:
    output_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Redirect stdout to stderr, so that library output cannot corrupt the pipe.

    def send_message(message_type: str, payload: Any) -> Any:
        pickle.dump((message_type, payload), output_pipe, pickle.HIGHEST_PROTOCOL)
        output_pipe.flush()
        return None if message_type == "error" else pickle.load(sys.stdin.buffer)

    send_request = partial(send_message, "request")
    function, args = pickle.load(sys.stdin.buffer)
    try:
        while True:
            function, args = send_message("result", function(send_request, *args))
    except Exception as error:
        error.add_note(f"In a worker process:\n{traceback.format_exc()}")
        send_message("error", error)


if __name__ == "__main__":
    _serve_calls()
elif hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_processes.clear)
