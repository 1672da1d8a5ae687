"""Detection of directories whose numbered images are the slices of one volume."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median

from heedmap.io.readers.images import read_page_sizes
from heedmap.utils.errors import CaseError

_DIGITS_PATTERN = re.compile(r"[0-9]+")
_VIEW_PATTERN = re.compile(r"view[ _-]?[0-9](?![0-9])|frontal|lateral", re.IGNORECASE)
_MIN_SLICE_COUNT = 3
_MAX_MEDIAN_INCREMENT = 10
_SAMPLE_FILE_COUNT = 8


def compute_name_pattern(name: str) -> str:
    """Return `name` in lowercase, with each run of digits replaced by "#"."""
    return _DIGITS_PATTERN.sub("#", name.lower())


def _sort_numerically(paths: Sequence[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (_parse_stem_integers(path), path.name))


def find_numbered_slices(image_paths: Sequence[Path]) -> list[Path]:
    """Return the images of one directory that form a volume, in slice order, or an empty list.

    Slices are the majority of `image_paths`, have the same size, and have names that differ only
    in their last integer, which increases in small increments.
    """
    if len(image_paths) < _MIN_SLICE_COUNT:
        return []
    paths_by_pattern = defaultdict(list)
    for path in image_paths:
        paths_by_pattern[compute_name_pattern(path.stem)].append(path)
    slices = _sort_numerically(max(paths_by_pattern.values(), key=len))
    is_majority = len(slices) >= _MIN_SLICE_COUNT and 2 * len(slices) > len(image_paths)
    has_view_names = all(_VIEW_PATTERN.search(path.stem) for path in slices)
    if is_majority and not has_view_names and _is_sequential(slices) and _has_uniform_size(slices):
        return slices
    return []


def _parse_stem_integers(path: Path) -> list[int]:
    return [int(digits) for digits in _DIGITS_PATTERN.findall(path.stem)]


def _is_sequential(paths: Sequence[Path]) -> bool:
    sort_keys = [_parse_stem_integers(path) for path in paths]
    if not all(key and key[:-1] == sort_keys[0][:-1] for key in sort_keys):
        return False
    increments = [current[-1] - previous[-1] for previous, current in pairwise(sort_keys)]
    return min(increments) > 0 and median(increments) <= _MAX_MEDIAN_INCREMENT


def _has_uniform_size(paths: Sequence[Path]) -> bool:
    """Check a sample, tolerating outliers: a mismatched or corrupt slice fails when it is read."""
    size_counts: Counter[tuple[int, int]] = Counter()
    for path in paths[:: max(1, len(paths) // _SAMPLE_FILE_COUNT)]:
        with suppress(CaseError):
            sizes_by_page = read_page_sizes(path)
            if len(sizes_by_page) > 1:
                return False
            size_counts.update(sizes_by_page.values())
    return max(size_counts.values(), default=0) >= 0.75 * size_counts.total()
