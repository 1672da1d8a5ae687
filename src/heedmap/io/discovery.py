"""Discovery of cases and their IDs from input paths, without decoding pixels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from heedmap.data.case import Case
from heedmap.data.specs import SERIES_RULES
from heedmap.io.file_tree import FileTree, build_file_tree
from heedmap.io.formats import group_files_by_reader
from heedmap.io.modalities import normalize_modality
from heedmap.io.readers.base import DiscoveryContext, FileGroups
from heedmap.io.registry import READERS
from heedmap.utils import limits
from heedmap.utils.errors import Failure, HeedmapError
from heedmap.utils.progress import log
from heedmap.utils.text import escape_surrogates


def find_cases(
    paths: Sequence[Path],
    *,
    is_root_volume_allowed: bool = False,
    series: str | None = None,
    sequence: str | None = None,
    b_value: int | None = None,
    series_rules: int = SERIES_RULES,
    modality: str | None = None,
    mpp: float | None = None,
    slides: str | Path | None = None,
) -> tuple[list[Case], list[Failure]]:
    """Find the cases under `paths`.

    Args:
        paths: One directory, or several files and directories.
        is_root_volume_allowed: Whether numbered images in the root directory form one volume.
        series: Selector of the DICOM series to read instead of each study's primary series.
        sequence: The MR sequence to read if `series` is None. Defaults to the sequence that is
            present in the most studies.
        b_value: The b-value at which to read diffusion series. Defaults to the highest common one.
        series_rules: The version of the series selection rules, as in `ReadingSpec`.
        modality: The modality of files that do not specify one.
        mpp: Microns per pixel of slides that do not specify a resolution.
        slides: The directory of the slides from which feature files were extracted.

    Returns:
        The cases, sorted by unique ID and possibly of mixed kinds, and the sorted failures.
    """
    tree = build_file_tree(paths)
    modality = normalize_modality(modality)
    cases: list[Case] = []
    failures = list(tree.failures)
    files_by_reader: dict[str, FileGroups] = defaultdict(list)
    for directory, filenames in sorted(tree.filenames_by_directory.items()):
        groups, directory_failures = group_files_by_reader(directory, sorted(filenames), tree)
        failures += directory_failures
        for reader_name, group in groups.items():
            files_by_reader[reader_name].append(group)
    context = DiscoveryContext(
        tree,
        files_by_reader,
        is_root_volume_allowed,
        series,
        sequence,
        modality,
        mpp,
        slides,
        b_value,
        series_rules,
    )
    for reader_name, reader in READERS.items():
        if not files_by_reader[reader_name]:
            continue
        for result in reader.find_cases(files_by_reader[reader_name], context):
            if isinstance(result, Case):
                cases.append(result)
            else:
                failures.append(result)
            if len(cases) > limits.MAX_CASES:
                raise HeedmapError(
                    f"{tree.root}: expected at most {limits.MAX_CASES:,} cases in one run, got "
                    "more. Split the directory."
                )
    if not cases and not failures:
        formats = ", ".join(filter(None, (reader.description for reader in READERS.values())))
        raise HeedmapError(
            f"{', '.join(map(str, paths[:3]))}: no case was found. Supported formats: {formats}."
        )
    if unknown_files := list(chain.from_iterable(files_by_reader["other"])):
        suffixes = ", ".join(sorted({path.suffix or "no extension" for path in unknown_files})[:5])
        log.info(f"Files skipped for an unsupported format: {len(unknown_files):,} ({suffixes}).")
    return _deduplicate_ids(cases, tree), sorted(failures)


def _deduplicate_ids(cases: list[Case], tree: FileTree) -> list[Case]:
    """Resolve ID collisions by keeping the file extension, then by appending a counter."""
    id_counts = Counter(case.id for case in cases)
    cases_by_id = {case.id: case for case in cases if id_counts[case.id] == 1}
    for case in cases:
        if id_counts[case.id] > 1:
            path = case.sources[0].path
            case_id = base_id = case.id if path.is_dir() else escape_surrogates(tree.make_id(path))
            counter = 1
            while case_id in cases_by_id:
                counter += 1
                case_id = f"{base_id} ({counter})"
            sources = tuple(replace(source, name=case_id) for source in case.sources)
            cases_by_id[case_id] = Case(case_id, sources)
    return [cases_by_id[case_id] for case_id in sorted(cases_by_id)]
