"""Lookup of the case that a table id refers to, tolerating differences in spelling."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from heedmap.data.case import Case
from heedmap.io.tables.cells import normalize_cell

# Only these extensions are stripped, since TCGA names and UIDs contain dots.
_EXTENSION = re.compile(
    r"\.(?:png|jpe?g|bmp|tiff?|ome(?:\.tiff?)?|webp|dcm|dicom|ima|nii|nii\.gz|nrrd|nhdr|mha|mhd|svs"
    r"|ndpi|mrxs|scn|vms|vmu|bif|svslide|czi|h5|hdf5|pt|pth|npy)$",
    re.IGNORECASE,
)
# Leading zeros, and the letter with which MIMIC prefixes patient and study numbers.
_PADDING = re.compile(r"(?<![^/])(?:0+(?=\d+(?:/|$))|[ps](?=\d{8}(?:/|$)))")
_BARCODE = re.compile(r"(?<![^/])(((((tcga-\w\w-\w{4})-\d\d)\w)-\w{2,3})-[a-z\d]+)")
"""A TCGA slide barcode. Its prefixes are the portion, vial, sample and patient barcodes."""


class MatchKind(IntEnum):
    """How an id was matched, from the most to the least reliable."""

    NAME = 0
    ALIAS = 1
    NORMALIZED_NAME = 2
    DIRECTORY = 3


class CaseMatch(NamedTuple):
    """The cases that an id refers to.

    Attributes:
        kind: How the id was matched.
        case_indices: One case, or all those in `directory`. Empty if the id is ambiguous.
        directory: The directory or TCGA barcode prefix that the id names, if any.
        candidate_names: If the id is ambiguous, up to three names that it matches.
    """

    kind: MatchKind
    case_indices: Sequence[int]
    directory: str | None = None
    candidate_names: Sequence[str] = ()


def normalize_id_path(name: str) -> str:
    """Return `name` in Unicode NFC, with forward slashes and without a known extension."""
    return _EXTENSION.sub("", _normalize_path(name))


def normalize_id(name: str) -> str:
    """Return a key that is equal for `049`, `49` and `49.0`, and for `Scan_A` and `scan_a`."""
    return _PADDING.sub("", normalize_cell(name))


def is_stack(case: Case) -> bool:
    return any(source.format == "stack" for source in case.sources)


def iter_path_suffixes(path: str) -> Iterator[str]:
    """Yield `b/c` and then `c` for `a/b/c`."""
    while path := path.partition("/")[2]:
        yield path


class CaseIndex:
    """Looks up ids in constant time. The fallback indices are built on first use."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self.cases = cases
        self._id_index = _PathIndex(
            (_normalize_path(case.id), index) for index, case in enumerate(cases)
        )
        self._has_stacks = any(map(is_stack, cases))

    def find_match(self, name: str) -> CaseMatch | None:
        """Return the most reliable match of the id `name`, or None."""
        full_path = _normalize_path(name)
        path = _EXTENSION.sub("", full_path)
        if self._has_stacks and self._is_stack_slice(full_path, path):
            return None
        id_index = self._id_index
        if indices := id_index.indices_by_path.get(full_path) or id_index.find_indices(path):
            return self._build_match(MatchKind.NAME, indices)
        if indices := self._indices_by_alias.get(path) or self._file_index.find_by_suffix(path):
            return self._build_match(MatchKind.ALIAS, indices)
        key = normalize_id(path)
        if indices := self._normalized_id_index.find_indices(key):
            return self._build_match(MatchKind.NORMALIZED_NAME, indices)
        if indices := self._indices_by_barcode.get(key, []):
            if len(indices) == 1 and _BARCODE.match(key):
                return CaseMatch(MatchKind.NORMALIZED_NAME, indices)
            return CaseMatch(MatchKind.DIRECTORY, indices, key.upper())
        directory_indices = self._directory_index.find_indices(key)[:3]
        directories = [self._directories[index] for index in directory_indices]
        if not directories:
            return None
        if len(directories) > 1:
            candidate_names = [directory for directory, _ in directories]
            return CaseMatch(MatchKind.DIRECTORY, (), candidate_names=candidate_names)
        directory, indices = directories[0]
        return CaseMatch(MatchKind.DIRECTORY, indices, directory)

    def _is_stack_slice(self, full_path: str, path: str) -> bool:
        """Return whether an id such as `7.jpg` or `049/7` is an image, not the stack named `7`.

        `path` is `full_path` without its extension.
        """
        directory = path.rpartition("/")[0]
        indices = self._id_index.find_indices(directory)[:1] if directory else []
        if full_path != path:
            indices += self._normalized_id_index.find_indices(normalize_id(path))[:1]
        return any(is_stack(self.cases[index]) for index in indices)

    def _build_match(self, kind: MatchKind, indices: list[int]) -> CaseMatch:
        if len(indices) == 1:
            return CaseMatch(kind, indices)
        return CaseMatch(kind, (), candidate_names=[self.cases[index].id for index in indices[:3]])

    @cached_property
    def _normalized_id_index(self) -> "_PathIndex":
        keys = (normalize_id(normalize_id_path(case.id)) for case in self.cases)
        return _PathIndex((key, index) for index, key in enumerate(keys))

    @cached_property
    def _indices_by_alias(self) -> dict[str, list[int]]:
        """Case indices by UID or file name. These aliases must match exactly."""
        indices_by_alias: dict[str, list[int]] = {}
        for index, case in enumerate(self.cases):
            aliases = {alias for source in case.sources for alias in source.aliases}
            aliases |= _get_member_ids(case)
            for directory, stem in _iter_additional_files(case):
                aliases.add(f"{directory}/{stem}")
                if not stem.isdigit():  # Slice 12 must not match patient 12.
                    aliases.add(stem)
            for alias in aliases:
                indices_by_alias.setdefault(alias, []).append(index)
        return indices_by_alias

    @cached_property
    def _indices_by_barcode(self) -> dict[str, list[int]]:
        """Case indices by TCGA slide barcode and by each of its prefixes."""
        indices_by_barcode: dict[str, list[int]] = {}
        for index, case in enumerate(self.cases):
            names = {case.id, *_get_member_ids(case)}
            matches = filter(None, (_BARCODE.search(name.lower()) for name in names))
            for barcode in {prefix for match in matches for prefix in match.groups()}:
                indices_by_barcode.setdefault(barcode, []).append(index)
        return indices_by_barcode

    @cached_property
    def _file_index(self) -> "_PathIndex":
        indexed_paths: list[tuple[str, int]] = []
        for index, case in enumerate(self.cases):
            paths = {f"{case.id}/{stem}" for _, stem in _iter_additional_files(case)}
            indexed_paths += ((path, index) for path in paths | _get_member_ids(case))
        return _PathIndex(indexed_paths)

    @cached_property
    def _directories(self) -> list[tuple[str, list[int]]]:
        """Each ancestor directory of a case id, with the indices of the cases below it."""
        indices_by_directory: dict[str, list[int]] = {}
        for index, case in enumerate(self.cases):
            directory = case.id
            while directory := directory.rpartition("/")[0]:
                indices_by_directory.setdefault(directory, []).append(index)
        return list(indices_by_directory.items())

    @cached_property
    def _directory_index(self) -> "_PathIndex":
        """Indices into `_directories`, by normalized name."""
        return _PathIndex(
            (normalize_id(name), index) for index, (name, _) in enumerate(self._directories)
        )


class _PathIndex:
    """Maps paths to indices. A query may omit leading directories or have additional ones."""

    def __init__(self, indexed_paths: Iterable[tuple[str, int]]) -> None:
        self.indices_by_path: dict[str, list[int]] = {}
        for path, index in indexed_paths:
            self.indices_by_path.setdefault(path, []).append(index)

    def find_indices(self, path: str) -> list[int]:
        """Match `path` exactly, else as a suffix of indexed paths, else by one of its suffixes."""
        return (
            self.indices_by_path.get(path)
            or self._indices_by_suffix.get(path)
            or self.find_by_suffix(path)
        )

    def find_by_suffix(self, path: str) -> list[int]:
        """Return the indices of the longest indexed path that is `path` or a suffix of it."""
        suffixes = (path, *iter_path_suffixes(path))
        return next(filter(None, map(self.indices_by_path.get, suffixes)), [])

    @cached_property
    def _indices_by_suffix(self) -> dict[str, list[int]]:
        indices_by_suffix: dict[str, list[int]] = {}
        for path, indices in self.indices_by_path.items():
            for suffix in iter_path_suffixes(path):
                indices_by_suffix.setdefault(suffix, []).extend(indices)
        return indices_by_suffix


def _normalize_path(name: str) -> str:
    name = unicodedata.normalize("NFC", name).replace("\\", "/")
    if "/" not in name:
        return name
    return "/".join(component for component in name.split("/") if component not in ("", "."))


def _get_member_ids(case: Case) -> set[str]:
    """Return the case ids that the sources of a bag had before they were merged."""
    return {
        _normalize_path(source.name) for source in case.sources if source.name not in ("", case.id)
    }


def _iter_additional_files(case: Case) -> Iterator[tuple[str, str]]:
    """Yield the directory name and stem of each file that `case.id` does not name, if no stack."""
    case_stem = case.id.rpartition("/")[2]
    for source in case.sources:
        if source.format == "stack":
            continue
        for file in source.files:
            stem = normalize_id_path(file.name)
            if stem != case_stem:
                yield file.parent.name, stem
