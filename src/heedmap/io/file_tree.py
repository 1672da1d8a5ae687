"""Recursive listing of the input paths, excluding hidden and system files."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from heedmap.storage.output_directories import recover_pending_commit
from heedmap.utils.errors import Failure, HeedmapError
from heedmap.utils.files import RECORD_FILENAME
from heedmap.utils.text import escape_surrogates

_IGNORED_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "lost+found"}


@dataclass
class FileTree:
    """The candidate files for discovery.

    Attributes:
        root: The base of relative IDs: the single input directory, or the inputs' common parent.
        filenames_by_directory: The names of the files in each directory.
        explicit_files: Files that were passed individually, and must not be skipped silently.
        failures: The directories that could not be listed.
    """

    root: Path
    filenames_by_directory: dict[Path, set[str]] = field(default_factory=dict)
    explicit_files: set[Path] = field(default_factory=set)
    failures: list[Failure] = field(default_factory=list)

    def make_id(self, path: Path, *, strip_suffix: str = "") -> str:
        """Return `path` relative to `root`, without `strip_suffix`. The root's ID is its name."""
        relative_path = str(path)[len(str(self.root)) :].lstrip(os.sep) or path.name
        relative_path = relative_path[: len(relative_path) - len(strip_suffix)]
        return escape_surrogates(relative_path.replace(os.sep, "/"))


def build_file_tree(paths: Sequence[Path]) -> FileTree:
    """List one directory, or several files and directories, following symlinks."""
    if not paths:
        raise HeedmapError("expected an input path, got none. Pass a directory or files.")
    for path in paths:
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists can raise PermissionError.)
            raise HeedmapError(f"{path}: no such file or directory. Check the path.")
    # Symlinks are not resolved, because a case ID derives from the link's name.
    input_paths = sorted({Path(os.path.normpath(Path(path).absolute())) for path in paths})
    if len(input_paths) == 1 and input_paths[0].is_dir():
        tree = FileTree(input_paths[0])
    else:
        tree = FileTree(Path(os.path.commonpath([path.parent for path in input_paths])))
    for path in input_paths:
        recover_pending_commit(path)
        listings = _walk_directory(path, tree) if path.is_dir() else [(path.parent, [path.name])]
        for directory, filenames in listings:
            tree.filenames_by_directory.setdefault(directory, set()).update(filenames)
    tree.explicit_files.update(path for path in input_paths if not path.is_dir())
    return tree


def _walk_directory(root: Path, tree: FileTree) -> Iterator[tuple[Path, list[str]]]:
    """Yield (directory, filenames), skipping symlink cycles and nested heedmap outputs."""
    pending: list[tuple[Path, tuple[str, ...]]] = [(root, ())]
    while pending:
        directory, ancestors = pending.pop()
        real_path = os.path.realpath(directory)
        if real_path in ancestors:
            continue
        try:
            with os.scandir(directory) as entries:
                is_directory = {entry.name: _is_directory(entry) for entry in entries}
        except OSError as error:
            reason = f"cannot list the directory ({error.strerror})."
            tree.failures.append(Failure(tree.make_id(directory), reason))
            continue
        if RECORD_FILENAME in is_directory and directory != root:
            continue
        names = [
            name for name in is_directory if name[0] != "." and name.lower() not in _IGNORED_NAMES
        ]
        filenames = [name for name in names if not is_directory[name]]
        mirax_directories = {name[:-5] for name in filenames if name.lower().endswith(".mrxs")}
        yield directory, filenames
        children = (name for name in names if is_directory[name] and name not in mirax_directories)
        pending.extend((directory / name, (*ancestors, real_path)) for name in children)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A self-referential symlink.
        return False
