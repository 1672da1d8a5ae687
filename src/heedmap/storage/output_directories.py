"""Transactional output directories: an output is replaced completely, and other files are kept.

A run writes into a hidden staging directory. One atomic rename then flags the new output as ready,
and only after that are the old files removed. If the run is killed during the move, the next
process that opens the directory completes it.
"""

import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from heedmap.storage.csv_files import write_failures
from heedmap.storage.migrations import refine_output_kind
from heedmap.storage.output_records import (
    RUN_KINDS,
    RUN_SUBDIRECTORIES,
    OutputRecord,
    back_up_edited_files,
    read_record,
    reject_untracked_files,
    write_record,
    write_updated_record,
)
from heedmap.utils.errors import AllCasesFailedError, HeedmapError
from heedmap.utils.files import PARTIAL_SUFFIX, RECORD_FILENAME, create_temporary_directory

_READY_DIRECTORY_NAME = ".heedmap-ready"
# Files that an output kind always has, to detect conflicts with user files before any slow work.
_REQUIRED_FILES_BY_KIND = {
    **dict.fromkeys(
        RUN_KINDS, (f"model/{RECORD_FILENAME}", "model/model.json", f"validation/{RECORD_FILENAME}")
    ),
    **dict.fromkeys(
        ("results", "evaluation"), ("results.json", "predictions.csv", "cases.csv", "index.html")
    ),
}


class _DirectoryLockedError(HeedmapError):
    """Another process holds the lock of an output directory."""


@dataclass(frozen=True)
class OutputDirectory:
    """An output directory that is being written.

    Attributes:
        staging_directory: The directory to write into.
        final_directory: Where the staged files are moved when the run succeeds.
        previous_record: The record of `final_directory` at the start of the run.
    """

    staging_directory: Path
    final_directory: Path
    previous_record: OutputRecord

    def check_inputs_preserved(self, input_paths: Iterable[object]) -> None:
        """Raise `HeedmapError` if the commit would remove any of `input_paths`."""
        if not self.previous_record.kind:
            return
        final_directory = self.final_directory.resolve()
        replaced_paths = {
            final_directory / relative_path
            for file in map(Path, self.previous_record.files)
            for relative_path in (file, *file.parents)
        }
        for path in input_paths:
            if isinstance(path, str | Path) and Path(path).resolve() in replaced_paths:
                raise HeedmapError(
                    f"{path}: --overwrite would remove this input of the command. "
                    "Choose another --out."
                )


@contextmanager
def open_output_directory(
    out: str | Path | None, kind: str, *, overwrite: bool, input_paths: Iterable[object] = ()
) -> Iterator[OutputDirectory]:
    """Yield an output whose staged files replace heedmap's files in `out` if the block succeeds.

    Enter it before any slow work, because this is where an unusable `out` is rejected.

    Args:
        out: The value of `--out`. None selects a temporary directory that lasts until Python exits.
        kind: Identifies the command. Only an output of the same kind is ever replaced.
        overwrite: Whether `out` may be non-empty.
        input_paths: The command's inputs, which must not be removed. Non-path values are ignored.

    Raises:
        HeedmapError: `out` is a file, is locked, or has content that may not be replaced.
    """
    directory = create_temporary_directory() / kind.split()[-1] if out is None else Path(out)
    if directory.is_file():
        raise HeedmapError(f"{directory}: expected a directory, got a file. Choose another --out.")
    recover_pending_commit(directory)
    with _open_staging_directory(directory) as staging_directory:
        output = OutputDirectory(staging_directory, directory, read_record(directory))
        previous_kind = refine_output_kind(directory, output.previous_record.kind)
        if previous_kind not in (None, kind):
            raise HeedmapError(
                f"{directory}: the directory contains another kind of output ({previous_kind}). "
                f"--overwrite replaces only the same kind ({kind}). Choose another --out."
            )
        if not (overwrite or _is_unused(output)):
            raise HeedmapError(
                f"{directory}: the directory is not empty. "
                "Choose another --out, or add --overwrite."
            )
        output.check_inputs_preserved(input_paths)
        reject_untracked_files(directory, _REQUIRED_FILES_BY_KIND.get(kind, ()))
        try:
            yield output
        except AllCasesFailedError as error:
            if _is_unused(output):  # A run without results never replaces an existing output.
                shutil.rmtree(staging_directory)
                write_failures(staging_directory, error.failures)
                _commit_output(output, kind)
            raise
        _commit_output(output, kind)


@contextmanager
def update_directory(directory: Path, *, subdirectory: str) -> Iterator[Path]:
    """Yield a staging directory whose files are merged into `directory` if the block succeeds.

    Args:
        directory: An existing output directory.
        subdirectory: Its recorded files are removed, unless the block writes them again.
    """
    parent = directory.resolve().parent
    recover_pending_commit(directory)
    with ExitStack() as stack:
        if directory.resolve().name in RUN_SUBDIRECTORIES and (parent / RECORD_FILENAME).exists():
            # Lock the run too, because a concurrent `train --overwrite` would replace `directory`.
            stack.enter_context(_open_staging_directory(parent))
        staging_directory = stack.enter_context(_open_staging_directory(directory))
        yield staging_directory
        record = read_record(directory)
        prefix = f"{subdirectory}/"
        staged_paths = filter(Path.is_file, staging_directory.rglob("*"))
        new_names = {path.relative_to(staging_directory).as_posix() for path in staged_paths}
        if record.kind:
            reject_untracked_files(
                directory, (name for name in new_names if name.startswith(prefix))
            )
        replaced_names = new_names | {name for name in record.files if name.startswith(prefix)}
        back_up_edited_files(directory, sorted(replaced_names))
        write_updated_record(staging_directory, directory, set(record.files) - replaced_names)
        _commit_staged_files(staging_directory, directory)


def recover_pending_commit(output_directory: Path) -> None:
    """Complete the commit of a run that was killed while it moved its files."""
    for directory in (output_directory, output_directory / "validation"):
        # Unlike os.path.exists, Path.exists can raise PermissionError.
        while os.path.exists(directory / _READY_DIRECTORY_NAME):  # noqa: PTH110
            try:
                with _open_staging_directory(directory):
                    _move_ready_files(directory)
            except _DirectoryLockedError:
                time.sleep(0.05)


@contextmanager
def _open_staging_directory(output_directory: Path) -> Iterator[Path]:
    """Lock `output_directory`, and yield an empty staging directory.

    It is inside `output_directory` if that exists, since it may be a mount point or have a
    read-only parent.
    """
    output_directory = output_directory.resolve()
    child = output_directory / f".heedmap{PARTIAL_SUFFIX}"
    sibling = output_directory.parent / f".{output_directory.name}{PARTIAL_SUFFIX}"
    lock_directory, alternative = (
        (child, sibling) if output_directory.exists() else (sibling, child)
    )
    lock_directory.mkdir(parents=True, exist_ok=True)
    lock = _acquire_lock(lock_directory, output_directory)
    try:
        with lock:
            # `output_directory` may have been created or removed since another run chose where to
            # put its lock.
            with suppress(OSError):
                if (alternative / "lock").exists():
                    with _acquire_lock(alternative, output_directory):
                        pass
            staging_directory = lock_directory / "new"
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir()
            yield staging_directory
    finally:
        shutil.rmtree(lock_directory, ignore_errors=True)


def _acquire_lock(lock_directory: Path, output_directory: Path) -> AbstractContextManager:
    try:
        return FileLock(lock_directory / "lock", blocking=False).acquire()
    except Timeout:
        raise _DirectoryLockedError(
            f"{output_directory}: another run is writing to this directory. Choose another --out."
        ) from None


def _is_unused(output: OutputDirectory) -> bool:
    """Return whether the final directory may be written without `--overwrite`."""
    if output.previous_record.files:
        return output.previous_record.kind is None
    return all(PARTIAL_SUFFIX in path.name for path in output.final_directory.glob("*"))


def _commit_output(output: OutputDirectory, kind: str) -> None:
    if read_record(output.final_directory) != output.previous_record:
        raise HeedmapError(
            f"{output.final_directory}: another output was written to this directory during the "
            "run. Choose another --out."
        )
    write_record(output.staging_directory, kind)
    reject_untracked_files(output.final_directory, read_record(output.staging_directory).files)
    back_up_edited_files(output.final_directory, output.previous_record.files)
    output.final_directory.resolve().mkdir(exist_ok=True)
    _commit_staged_files(output.staging_directory, output.final_directory)


def _commit_staged_files(staging_directory: Path, output_directory: Path) -> None:
    staging_directory.rename(output_directory / _READY_DIRECTORY_NAME)
    try:
        _move_ready_files(output_directory)
    finally:  # After a KeyboardInterrupt, the remaining files are still moved.
        _move_ready_files(output_directory)


def _move_ready_files(output_directory: Path) -> None:
    """Replace the old output with the ready one. It can be restarted after an interruption.

    For that, the old record is removed after the obsolete files, and the new record is moved last.
    """
    ready_directory = output_directory / _READY_DIRECTORY_NAME
    if (ready_directory / RECORD_FILENAME).exists():
        if old_names := read_record(output_directory).files:
            obsolete_names = set(old_names) - set(read_record(ready_directory).files)
            for name in obsolete_names:
                (output_directory / name).unlink(missing_ok=True)
            parents = {parent for name in obsolete_names for parent in Path(name).parents[:-1]}
            for parent in sorted(parents, reverse=True):
                with suppress(OSError):  # The directory is not empty.
                    (output_directory / parent).rmdir()
            (output_directory / RECORD_FILENAME).unlink()
        _merge_directories(ready_directory, output_directory)
    shutil.rmtree(ready_directory, ignore_errors=True)


def _merge_directories(source: Path, destination: Path) -> None:
    for path in sorted(source.iterdir(), key=lambda path: path.name == RECORD_FILENAME):
        if path.is_dir() and (destination / path.name).is_dir():
            _merge_directories(path, destination / path.name)
        else:
            shutil.move(path, destination / path.name)
