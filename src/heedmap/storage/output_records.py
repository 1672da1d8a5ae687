"""The record in each output directory: its output kind, and the files that heedmap wrote."""

import os
import shutil
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import NamedTuple

from heedmap.storage.migrations import is_edited_without_digest, migrate_output_record
from heedmap.storage.schemas.output_record import OutputRecordFile
from heedmap.utils.errors import HeedmapError
from heedmap.utils.files import RECORD_FILENAME, compute_file_digest, write_atomically
from heedmap.utils.progress import log

RUN_SUBDIRECTORIES = ("model", "validation")
"""Each of these has a separate record, so that the model's record contains no case id."""

RUN_KINDS = ("run", "calibrated run")

# Edits are detected by digest, except in these files: they are large, and no user edits them.
_BULK_SUFFIXES = (".h5", ".js", ".safetensors", ".npy", ".dcm")


class OutputRecord(NamedTuple):
    """What heedmap wrote in a directory.

    Attributes:
        kind: The output kind, or None if heedmap wrote nothing, or only `failed.csv`.
        files: POSIX paths relative to the directory.
    """

    kind: str | None
    files: list[str]


def read_record(directory: Path) -> OutputRecord:
    """Return the record of `directory`, including the files of a run's subdirectories.

    Each record file is listed after the files that it records.
    """
    if not (directory / RECORD_FILENAME).exists():
        return OutputRecord(None, [])
    stored = _read_record_file(directory)
    files = [name for name in stored.files if _is_within(directory / name, directory)]
    for subdirectory in RUN_SUBDIRECTORIES if stored.kind in RUN_KINDS else ():
        nested_record = read_record(directory / subdirectory)
        if nested_record.kind in (subdirectory, None):
            files += [f"{subdirectory}/{name}" for name in nested_record.files]
    return OutputRecord(None if files == ["failed.csv"] else stored.kind, [*files, RECORD_FILENAME])


def write_record(directory: Path, kind: str) -> None:
    """Record all the files in a newly written `directory`."""
    subdirectories = [
        name for name in RUN_SUBDIRECTORIES if kind in RUN_KINDS and (directory / name).is_dir()
    ]
    for subdirectory in subdirectories:
        write_record(directory / subdirectory, subdirectory)
    excluded_names = (*subdirectories, RECORD_FILENAME)
    children = [child for child in directory.iterdir() if child.name not in excluded_names]
    paths = (path for child in children for path in (child, *child.rglob("*")))
    _write_record_file(directory, kind, _compute_digests(directory, paths))


def write_updated_record(
    staging_directory: Path, directory: Path, retained_names: Iterable[str]
) -> None:
    """Stage a record of the files in `staging_directory`, and `retained_names` in `directory`."""
    digests = _compute_digests(directory, (directory / name for name in retained_names))
    digests |= dict.fromkeys(find_edited_files(directory, digests), "edited")
    digests |= _compute_digests(staging_directory, staging_directory.rglob("*"))
    _write_record_file(staging_directory, read_record(directory).kind, digests)


def find_edited_files(directory: Path, names: Iterable[str]) -> list[str]:
    """Return those of `names` whose content changed after heedmap wrote them."""
    digests = _read_digests(directory)
    for subdirectory in RUN_SUBDIRECTORIES:
        nested_digests = _read_digests(directory / subdirectory)
        digests |= {f"{subdirectory}/{name}": digest for name, digest in nested_digests.items()}

    def is_edited(name: str) -> bool:
        path = directory / name
        if name in digests:
            return path.is_file() and compute_file_digest(path) != digests[name]
        first_component = name.partition("/")[0]
        is_nested = first_component in RUN_SUBDIRECTORIES
        record_directory = directory / first_component if is_nested else directory
        return is_edited_without_digest(path, record_directory)

    return [*filter(is_edited, names)]


def back_up_edited_files(directory: Path, names: Iterable[str]) -> None:
    """Copy each edited file among `names`, which are about to be replaced, to an unused name."""
    for name in find_edited_files(directory, names):
        path = directory / name
        suffix = ".nii.gz" if name.endswith(".nii.gz") else path.suffix
        stem = path.name.removesuffix(suffix)
        tags = ("edited" if index == 1 else f"edited-{index}" for index in count(1))
        candidates = (path.with_name(f"{stem}.{tag}{suffix}") for tag in tags)
        backup_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
        with write_atomically(backup_path) as temporary_path:
            shutil.copy2(path, temporary_path)
        log.warning(f"{path} was edited. The edited version is backed up as {backup_path.name}.")


def reject_untracked_files(directory: Path, names: Iterable[str]) -> None:
    """Raise `HeedmapError` if any of `names` exists in `directory` and is not in its record."""
    for name in sorted(set(names) - set(read_record(directory).files)):
        if os.path.lexists(directory / name):
            raise HeedmapError(
                f"{directory / name}: heedmap did not write this file, and will not overwrite it. "
                "Move it, or choose another --out."
            )


def _read_record_file(directory: Path) -> OutputRecordFile:
    try:
        return OutputRecordFile.read(directory / RECORD_FILENAME, migrate_output_record)
    except HeedmapError:
        raise HeedmapError(
            f"{directory / RECORD_FILENAME}: this record of heedmap's output files is corrupt. "
            "Remove the directory manually, or choose another --out."
        ) from None


def _read_digests(directory: Path) -> dict[str, str]:
    return _read_record_file(directory).digests if (directory / RECORD_FILENAME).exists() else {}


def _compute_digests(directory: Path, paths: Iterable[Path]) -> dict[str, str | None]:
    """Return each file's digest, or None for a bulk file, by its path relative to `directory`."""
    return {
        path.relative_to(directory).as_posix(): (
            None if path.name.endswith(_BULK_SUFFIXES) else compute_file_digest(path)
        )
        for path in paths
        if path.is_file() and path.name != RECORD_FILENAME
    }


def _write_record_file(
    directory: Path, kind: str | None, digests: Mapping[str, str | None]
) -> None:
    known_digests = {name: digest for name, digest in sorted(digests.items()) if digest}
    stored = OutputRecordFile(kind=kind, files=sorted(digests), digests=known_digests)
    stored.write(directory / RECORD_FILENAME, is_compact=True)


def _is_within(path: Path, directory: Path) -> bool:
    return path.parent.resolve().is_relative_to(directory.resolve())
