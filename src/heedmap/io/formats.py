"""Assignment of a directory's files to registered readers."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import filterfalse
from pathlib import Path

from heedmap.io.file_tree import FileTree
from heedmap.io.readers.base import match_suffix
from heedmap.io.registry import READERS
from heedmap.utils.errors import CaseError, Failure

_READERS_BY_SUFFIX = {
    suffix: {name: reader for name, reader in READERS.items() if suffix in reader.suffixes}
    for registered_reader in READERS.values()
    for suffix in registered_reader.suffixes
}
_IGNORED_SUFFIXES = (
    *(".csv", ".tsv", ".xlsx", ".xls", ".txt", ".md", ".json", ".geojson", ".xml", ".yaml", ".yml"),
    *(".pdf", ".html", ".htm", ".log", ".raw", ".zraw", ".readme", ".license", ".licence"),
)


def get_known_extension(filename: str) -> str:
    """Return the lowercase extension if it is registered, else "". UIDs also contain dots."""
    return match_suffix(filename, _READERS_BY_SUFFIX)


def group_files_by_reader(
    directory: Path, filenames: Sequence[str], tree: FileTree
) -> tuple[dict[str, list[Path]], list[Failure]]:
    """Return the files by reader name, with "other" for unknown formats, and the failures."""
    files_by_reader = defaultdict(list)
    unknown_files = []
    failures = []
    for filename in filenames:
        path = directory / filename
        suffix = match_suffix(filename, _READERS_BY_SUFFIX)
        if not suffix and f".{filename.lower()}".endswith(_IGNORED_SUFFIXES):
            continue
        try:
            for reader_name, reader in _READERS_BY_SUFFIX.get(suffix, READERS).items():
                if reader.can_read(path):
                    files_by_reader[reader_name].append(path)
                    break
            else:
                if tree.explicit_files and path in tree.explicit_files:
                    raise CaseError(path, "unsupported file format. Convert it to PNG or NIfTI.")
                unknown_files.append(path)
        except OSError as error:
            read_error = CaseError(path, f"cannot read the file ({error.strerror}).")
            failures.append(read_error.to_failure(tree.make_id(path, strip_suffix=suffix)))
        except CaseError as error:
            failures.append(error.to_failure(tree.make_id(path, strip_suffix=suffix)))
    for reader_name, detected_files in files_by_reader.items():
        if not unknown_files:
            break
        if corrupt_files := READERS[reader_name].find_corrupt_files(detected_files, unknown_files):
            detected_files += corrupt_files
            unknown_files = list(filterfalse(set(corrupt_files).__contains__, unknown_files))
    return files_by_reader | ({"other": unknown_files} if unknown_files else {}), failures
