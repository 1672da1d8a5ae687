"""The temporary directory that holds an upload and every file derived from it."""

import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX = "heedmap-uploads-"
_JOB_TIMEOUT_SECONDS = 30


class UploadWorkspace:
    """A private directory for one job at a time. Creating it deletes those of killed processes."""

    def __init__(self) -> None:
        for directory in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with suppress(Timeout, OSError), FileLock(directory / "lock", blocking=False):
                shutil.rmtree(directory)
        self._root = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._job_lock = threading.Lock()
        self.job_directory = self._root / "job"
        self._file_lock = FileLock(self._root / "lock", thread_local=False)
        self._file_lock.acquire()

    @contextmanager
    def create_job_directory(self) -> Iterator[None]:
        with self._job_lock:
            self.job_directory.mkdir()
            try:
                yield
            finally:
                shutil.rmtree(self.job_directory, ignore_errors=True)

    def close(self) -> None:
        """Delete the workspace. A file replaces the job directory, so that a running job fails."""
        while self._root.exists() and not self.job_directory.is_file():
            shutil.rmtree(self.job_directory, ignore_errors=True)
            with suppress(OSError):
                self.job_directory.open("x").close()
        if self._job_lock.acquire(timeout=_JOB_TIMEOUT_SECONDS):
            self._job_lock.release()
        self._file_lock.release()
        shutil.rmtree(self._root, ignore_errors=True)
