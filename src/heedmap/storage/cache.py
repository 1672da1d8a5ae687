"""The cache directory, in which each entry is named by a digest of all its inputs.

Entries are created by an atomic rename, so concurrent runs can share a cache without locks.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from heedmap.data.case import Source
from heedmap.utils.files import PARTIAL_SUFFIX, create_temporary_directory, write_file

# Increment this whenever the same file and options would produce different features.
_CACHE_VERSION = 4
LAST_EMBED_DIRECTORY = "last-embed"
_ENTRY_NAME_PATTERN = re.compile(
    rf"[0-9a-f]{{32}}\.(bag|preview|json|pt|txt)|\.[0-9a-f]{{32}}{re.escape(PARTIAL_SUFFIX)}.*"
)
_PRIVATE_MODE = 0o700
_get_temporary_cache = cache(create_temporary_directory)
_directory_override: ContextVar[Path | None] = ContextVar("cache", default=None)


def get_cache_directory() -> Path:
    configured_directory = os.environ.get("HEEDMAP_CACHE") or platformdirs.user_cache_dir("heedmap")
    return _directory_override.get() or Path(configured_directory).resolve()


def open_cache(sources: Iterable[Source] = (), *, is_shared: bool = False) -> Path:
    """Return the directory for entries that derive from `sources`, and create it if needed.

    A directory that heedmap creates is private to the user. The entries of in-memory sources go to
    a temporary directory.

    Args:
        sources: The sources that the entries derive from.
        is_shared: Whether other machines must access it, so that it has to be inside the cache.
    """
    is_in_memory = any(source.array for source in sources)
    if is_in_memory and not is_shared:
        return _get_temporary_cache(None)
    directory = get_cache_directory()
    directory.mkdir(_PRIVATE_MODE, parents=True, exist_ok=True)
    if directory == Path(platformdirs.user_cache_dir("heedmap")):
        with suppress(OSError):  # Version 0.2 created it with the default permissions.
            directory.chmod(_PRIVATE_MODE)
    return _get_temporary_cache(directory) if is_in_memory else directory


@contextmanager
def use_cache_directory(directory: Path) -> Iterator[None]:
    """Override the cache directory in the current thread for the duration of the block."""
    token = _directory_override.set(directory)
    try:
        yield
    finally:
        _directory_override.reset(token)


def get_entry_path(key: object, suffix: str, directory: Path | None = None) -> Path:
    """Return the entry's path for a JSON-serializable `key`, by default in the persistent cache."""
    return Path(format_entry_path(directory or open_cache(), compute_key_digest(key), suffix))


def compute_key_digest(key: object) -> str:
    serialized_key = json.dumps([_CACHE_VERSION, key], sort_keys=True, default=str)
    return xxhash.xxh3_128_hexdigest(serialized_key.encode())


def format_entry_path(directory: Path, key_digests: str, suffix: str) -> str:
    """Return an entry's path as a string, which is fast enough for a million sources.

    Args:
        directory: The cache directory.
        key_digests: One or more concatenated digests, such as those of `compute_key_digest`.
        suffix: The file extension, including its dot.
    """
    digest = xxhash.xxh3_128_hexdigest(key_digests.encode())
    return f"{directory}{os.sep}{digest[:2]}{os.sep}{digest}{suffix}"


def load_or_compute_json(key: object, compute_value: Callable[[], Any]) -> Any:
    """Return the small JSON value cached for `key`. If it is missing or corrupt, recompute it."""
    path = get_entry_path(key, ".json")
    with suppress(OSError, ValueError, TypeError):
        checksum, value = json.loads(path.read_bytes())
        if checksum == _compute_checksum(value):
            return value
    value = compute_value()
    write_file(path, json.dumps([_compute_checksum(value), value]))
    return value


def iter_cache_files() -> Iterator[Path]:
    """Yield the files that heedmap wrote in the cache directory, ignoring all others."""
    directory = get_cache_directory()
    yield from (path for path in directory.glob("??/*") if _ENTRY_NAME_PATTERN.fullmatch(path.name))
    yield from directory.glob(f"{LAST_EMBED_DIRECTORY}/failed.csv")


def _compute_checksum(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())
