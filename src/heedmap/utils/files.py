"""Atomic writes, file digests, and safe file names from user-supplied text."""

import atexit
import hashlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import xxhash

PARTIAL_SUFFIX = ".partial"
RECORD_FILENAME = ".heedmap-files.json"
_UNSAFE_NAME_PATTERN = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$|^$')
_MAX_NAME_BYTES = 200
_BLOCK_COUNT = 256
_BLOCK_SIZE = 4096


class FileSignature(NamedTuple):
    """Metadata that detects a modified file. `ctime_ns` changes even if a copy preserves mtime."""

    path: str
    size: int
    mtime_ns: int
    ctime_ns: int


def get_file_signature(path: Path) -> FileSignature:
    stat = path.stat()
    return FileSignature(str(path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def get_file_size(path: str | Path) -> int:
    """Return the size in bytes, or 0 if `path` is inaccessible. Its reader reports that error."""
    try:
        return Path(path).stat().st_size
    except OSError:
        return 0


def create_temporary_directory(parent: Path | None = None) -> Path:
    """Return a new private directory, which is removed when Python exits."""
    directory = tempfile.mkdtemp(prefix="heedmap-", dir=parent)
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def compute_sampled_digest(paths: Iterable[Path]) -> str:
    """Return one digest of `paths`, from evenly spaced blocks that total at most 1 MiB per file."""
    digest = xxhash.xxh3_64()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(str(size).encode())
            if size <= _BLOCK_COUNT * _BLOCK_SIZE:
                digest.update(file.readall())
                continue
            for block_index in range(_BLOCK_COUNT):
                file.seek(block_index * (size - _BLOCK_SIZE) // (_BLOCK_COUNT - 1))
                digest.update(file.read(_BLOCK_SIZE))
    return digest.hexdigest()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary sibling of `path`, which is renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    extension = "".join(path.suffixes[-2:])[-12:]
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}{extension}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes | memoryview) -> None:
    """Write `content` atomically. Text is encoded as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(
            content.encode(errors="backslashreplace") if isinstance(content, str) else content
        )


def build_safe_path(case_id: str, suffix: str) -> PurePosixPath:
    """Return a relative path for `case_id` that cannot escape the directory it is joined to.

    A valid id is unchanged, including its directories. A component that a file system would reject
    or misinterpret is sanitized and suffixed with a digest, so that distinct ids do not collide.
    """
    return PurePosixPath("/".join(map(sanitize_component, case_id.split("/"))) + suffix)


def sanitize_component(name: str) -> str:
    """Return `name` as one valid path component. Distinct names give distinct components."""
    encoded_name = _UNSAFE_NAME_PATTERN.sub("_", name).encode()
    sanitized = encoded_name[:_MAX_NAME_BYTES].decode(errors="ignore")
    return name if sanitized == name else f"{sanitized}-{xxhash.xxh32_hexdigest(name.encode())}"
