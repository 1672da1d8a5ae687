"""`heedmap cache`: measures or clears the feature cache."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from heedmap.storage.cache import get_cache_directory, iter_cache_files
from heedmap.utils.progress import log


class CacheSize(NamedTuple):
    """Return value of `cache`.

    Attributes:
        folder: Cache directory.
        files: Number of cached files.
        bytes: Their total size in bytes.
    """

    folder: Path
    files: int
    bytes: int


def cache(*, clear: bool = False) -> CacheSize:
    """Measure the feature cache, and optionally clear it.

    The environment variable `HEEDMAP_CACHE` overrides the cache directory.

    Args:
        clear: Delete every file that heedmap has cached. Other files stay. Default: False.

    Returns:
        The cache directory (`folder`), its file count (`files`) and its size (`bytes`). With
        `clear`, these describe the deleted files.

    Raises:
        OSError: If a cached file cannot be accessed or deleted.

    Example:
        gigabytes = heedmap.cache().bytes / 1e9
    """
    file_count = byte_count = 0
    for path in iter_cache_files():
        with suppress(FileNotFoundError):  # A concurrent run may have renamed the file.
            byte_count += path.stat().st_size
            file_count += 1
            if clear:
                path.unlink()
    verb = "removed" if clear else "contains"
    log.info(f"{get_cache_directory()}: {verb} {file_count:,} files, {byte_count / 1e6:,.1f} MB.")
    return CacheSize(get_cache_directory(), file_count, byte_count)
