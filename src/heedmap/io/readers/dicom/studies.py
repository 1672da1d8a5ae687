"""Grouping of DICOM files into cases: one per CT or MR study, radiograph or slide."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from heedmap.data.case import Case, Source, SourceKind
from heedmap.io.decoder_errors import check_image_size
from heedmap.io.file_tree import FileTree
from heedmap.io.modalities import CROSS_SECTIONAL_MODALITIES
from heedmap.io.readers.base import DiscoveryContext, match_suffix
from heedmap.io.readers.dicom import SUFFIXES
from heedmap.io.readers.dicom.cohort_selection import CohortSelector
from heedmap.io.readers.dicom.planes import CorruptHeaderError, Plane, read_planes
from heedmap.io.readers.dicom.series import group_planes
from heedmap.io.readers.dicom.series_selection import SeriesCandidate, list_series_candidates
from heedmap.io.readers.slides.tiling import validate_mpp
from heedmap.utils.errors import CaseError, Failure
from heedmap.utils.files import get_file_size
from heedmap.utils.progress import log, show_progress
from heedmap.utils.text import escape_surrogates


def find_dicom_cases(files: Sequence[Path], context: DiscoveryContext) -> list[Case | Failure]:
    """Group `files` by their UIDs, regardless of their directories."""
    tree = context.tree
    planes, header_failures = _read_headers(files, tree, context.series_rules)
    slide_planes = [plane for plane in planes if plane.modality == "SM"]
    cases = _create_slide_cases(slide_planes, tree, context.mpp)
    planes = [plane for plane in planes if plane.modality != "SM"]
    studies = [copy for study in _group_by_study(planes) for copy in _split_study_copies(study)]
    study_counts = Counter(
        directory for study in studies for directory in _find_ancestor_directories(study, tree.root)
    )
    image_planes = [plane for study in studies for plane in _select_standalone_images(study)]
    image_cases, failures = _create_image_cases(image_planes, tree, context.modality)
    slices_per_study = [
        slices
        for study in studies
        if (slices := [plane for plane in study if plane.modality in CROSS_SECTIONAL_MODALITIES])
    ]
    candidates_per_study = [
        list_series_candidates(slices, context.series_rules) for slices in slices_per_study
    ]
    selector = CohortSelector.from_studies(candidates_per_study, context)
    for slices, candidates in zip(slices_per_study, candidates_per_study, strict=True):
        # The directories that contain this study and no other.
        exclusive_directories = {
            directory
            for directory in _find_ancestor_directories(slices, tree.root)
            if study_counts[directory] == 1
        }
        study_id, study_path = _get_study_id_and_path(slices, exclusive_directories, tree)
        try:
            series_by_role = selector.select_study_series(candidates, study_path)
            for series in series_by_role.values():
                _validate_series(series, study_path, exclusive_directories, header_failures)
        except CaseError as error:
            failures.append(error.to_failure(study_id))
        else:
            case_id = escape_surrogates(study_id)
            sources = []
            for role, series in series_by_role.items():
                source = _create_series_source(series, exclusive_directories, tree)
                sources.append(replace(source, name=case_id, role=role))
            cases.append(Case(case_id, tuple(sources)))
    ambiguous_count = sum(len(candidates) > 1 for candidates in candidates_per_study)
    if context.series is None and ambiguous_count:
        series_label = f"{selector.sequence} series" if selector.sequence else "series"
        log.info(
            f"Studies with several series or phases: {ambiguous_count:,}. The primary "
            f"{series_label} of each is read; use --series to select another, or several."
        )
    if selector.b_value is not None:
        log.info(f"Diffusion series are read at b = {selector.b_value} s/mm².")
    return [*cases, *image_cases, *failures, *chain.from_iterable(header_failures.values())]


def _create_image_cases(
    planes: list[Plane], tree: FileTree, modality: str | None
) -> tuple[list[Case], list[Failure]]:
    """Accept FOR PROCESSING images only if there are no others, and as a separate modality."""
    raw_planes = [plane for plane in planes if plane.is_for_processing]
    if len(raw_planes) < len(planes):
        reason = "the study has only FOR PROCESSING images. Export the FOR PRESENTATION images."
        failures = [
            CaseError(plane.path, reason).to_failure(_make_file_id(plane.path, tree))
            for plane in raw_planes
        ]
        presentation_planes = (plane for plane in planes if not plane.is_for_processing)
        return [_create_file_case(plane, tree, modality) for plane in presentation_planes], failures
    if raw_planes:
        log.warning("Reading raw FOR PROCESSING images: no FOR PRESENTATION images were found.")
    relabeled_planes = (
        replace(plane, modality=f"{plane.modality or modality} for processing")
        for plane in raw_planes
    )
    return [_create_file_case(plane, tree, modality) for plane in relabeled_planes], []


def _create_slide_cases(planes: list[Plane], tree: FileTree, mpp: float | None) -> list[Case]:
    """Create one case per series. It has one file per level, and OpenSlide opens all from any."""
    slides = group_planes(planes, lambda plane: (plane.path.parent, plane.series_uid or plane.path))
    slide_counts = Counter(directory for directory, _ in slides)
    cases = []
    for (directory, _), instances in slides.items():
        if levels := [plane for plane in instances if "VOLUME" in plane.image_type]:
            base_level = max(levels, key=lambda plane: get_file_size(plane.path))
            should_use_directory_id = (
                slide_counts[directory] == 1
                and len(instances) > 1
                and base_level.path not in tree.explicit_files
            )
            files = tuple(plane.path for plane in instances)
            instance_uids = [plane.instance_uid for plane in instances]
            source = _create_source(base_level, "slide", base_level.path, files, instance_uids)
            source = replace(source, format="slide", modality=None, mpp=validate_mpp(mpp))
            if should_use_directory_id:
                case_id = tree.make_id(directory)
            else:
                case_id = _make_file_id(base_level.path, tree)
            cases.append(Case.from_source(case_id, source))
    return cases


def _read_headers(
    files: Sequence[Path], tree: FileTree, series_rules: int
) -> tuple[list[Plane], dict[str | Path, list[Failure]]]:
    """Return the planes, and the failures by Series Instance UID if known, else by directory."""
    planes = []
    errors_by_path = {}
    for path in show_progress(files, "Reading DICOM headers", total=len(files), unit="file"):
        try:
            file_planes = read_planes(path, series_rules)
        except CorruptHeaderError as error:
            errors_by_path[path] = error
            continue
        planes += file_planes
        if not file_planes and path in tree.explicit_files:
            log.info(f"{path}: skipped, because the DICOM file contains no image.")
    series_uids = {plane.series_uid for plane in planes} - {""}
    header_failures = defaultdict(list)
    for path, header_error in errors_by_path.items():
        is_known_series = header_error.series_uid in series_uids
        key: str | Path = header_error.series_uid if is_known_series else path.parent
        header_failures[key].append(header_error.to_failure(_make_file_id(path, tree)))
    return planes, header_failures


def _validate_series(
    series: SeriesCandidate,
    study_path: Path,
    exclusive_directories: set[Path],
    header_failures: dict[str | Path, list[Failure]],
) -> None:
    """Raise `CaseError` if `series` is oversized, is a mosaic or may have a corrupt slice.

    The failures that are attributed to `series` are removed from `header_failures`.
    """
    check_image_size(study_path, width=1, height=1, slice_count=len(series.planes))
    if series.is_mosaic:
        raise CaseError(
            study_path,
            "Siemens mosaics, which tile their slices in one image, are not supported. "
            "Convert the series to NIfTI with dcm2niix, and keep one of its volumes.",
        )
    directories = sorted(exclusive_directories.intersection(path.parent for path in series.files))
    keys: list[str | Path] = [series.planes[0].series_uid, *directories]
    if failures := [failure for key in keys for failure in header_failures.pop(key, ())]:
        suffix = f" Other unreadable files: {len(failures) - 1}." if len(failures) > 1 else ""
        raise CaseError(None, failures[0].reason + suffix)


def _group_by_study(planes: list[Plane]) -> Iterable[list[Plane]]:
    """Group by Study Instance UID and Patient ID, because some anonymizers reuse a single UID.

    A plane with a unique or empty study UID joins the study of its series in the same directory.
    """
    plane_counts = Counter((plane.study_uid, plane.patient_id) for plane in planes)
    study_keys_by_series = {
        (plane.path.parent, plane.series_uid): (plane.study_uid, plane.patient_id)
        for plane in planes
        if plane.study_uid and plane_counts[plane.study_uid, plane.patient_id] > 1
    }

    def get_study_key(plane: Plane) -> tuple[str | Path, str]:
        study_key = (plane.study_uid or plane.path.parent, plane.patient_id)
        if plane_counts[plane.study_uid, plane.patient_id] == 1 or not plane.study_uid:
            return study_keys_by_series.get((plane.path.parent, plane.series_uid), study_key)
        return study_key

    return group_planes(planes, get_study_key).values()


def _split_study_copies(study: list[Plane]) -> list[list[Plane]]:
    """Separate complete copies in sibling directories, because a label table lists each copy."""
    depth = len(_find_common_directory(study).parts)
    subtrees = group_planes(study, lambda plane: plane.path.parts[:-1][depth : depth + 1])
    uid_sets = {frozenset(plane.instance_uid for plane in planes) for planes in subtrees.values()}
    has_copies = len(uid_sets) == 1 and () not in subtrees and bool(study[0].instance_uid)
    return list(subtrees.values()) if has_copies else [study]


def _find_common_directory(planes: Sequence[Plane]) -> Path:
    return Path(os.path.commonpath(list({plane.path.parent for plane in planes})))


def _find_ancestor_directories(planes: Sequence[Plane], root: Path) -> set[Path]:
    """Return every directory at or below `root` that contains any of `planes`, at any depth."""
    parents = {plane.path.parent for plane in planes}
    ancestors = (directory for parent in parents for directory in (parent, *parent.parents))
    return {directory for directory in ancestors if directory.is_relative_to(root)}


def _select_standalone_images(study: list[Plane]) -> list[Plane]:
    """Return the first frame of each instance that is not cross-sectional.

    If the study has FOR PRESENTATION images, its FOR PROCESSING images (duplicates) and secondary
    captures (scanned forms and screenshots) are excluded.
    """
    images = [plane for plane in study if plane.modality] or study
    presentation_images = [
        plane for plane in images if not (plane.is_for_processing or plane.is_screen_capture)
    ]
    return [
        plane
        for plane in presentation_images or images
        if plane.frame_index == 0 and plane.modality not in CROSS_SECTIONAL_MODALITIES
    ]


def _make_file_id(path: Path, tree: FileTree) -> str:
    return tree.make_id(path, strip_suffix=match_suffix(path.name, SUFFIXES))


def _get_study_id_and_path(
    slices: list[Plane], exclusive_directories: set[Path], tree: FileTree
) -> tuple[str, Path]:
    directory = _find_common_directory(slices)
    first_path = slices[0].path
    is_exclusive = directory in exclusive_directories
    is_single_file = all(plane.path == first_path for plane in slices)
    if is_single_file and (not is_exclusive or first_path in tree.explicit_files):
        return _make_file_id(first_path, tree), first_path
    study_uid = Counter(plane.study_uid for plane in slices).most_common(1)[0][0]
    return tree.make_id(directory) if is_exclusive or not study_uid else study_uid, directory


def _create_file_case(plane: Plane, tree: FileTree, modality: str | None) -> Case:
    kind: SourceKind = "image" if plane.frame_count == 1 else "volume"
    source = _create_source(plane, kind, plane.path, (plane.path,), [plane.instance_uid])
    source = replace(source, modality=plane.modality or modality, role=plane.view_position)
    return Case.from_source(_make_file_id(plane.path, tree), source)


def _create_series_source(
    series: SeriesCandidate, exclusive_directories: set[Path], tree: FileTree
) -> Source:
    path = series.files[0] if len(series.files) == 1 else _find_common_directory(series.planes)
    ancestors = _find_ancestor_directories(series.planes, tree.root) - {tree.root}
    directory_ids = map(tree.make_id, sorted(exclusive_directories & ancestors))
    aliases = [*(plane.instance_uid for plane in series.planes), *directory_ids]
    source = _create_source(series.planes[0], "volume", path, series.files, aliases)
    return replace(
        source,
        sequence=series.sequence or None,
        b_value=series.b_value,
        frame_indices=series.frame_indices,
    )


def _create_source(
    plane: Plane, kind: SourceKind, path: Path, files: tuple[Path, ...], aliases: list[str]
) -> Source:
    return Source(
        "dicom",
        kind,
        path,
        files,
        plane.modality,
        patient=plane.patient_id or None,
        site=plane.site or None,
        scanner=plane.scanner or None,
        study_uid=plane.study_uid or None,
        frame_of_reference_uid=plane.frame_of_reference_uid or None,
        aliases=tuple(dict.fromkeys(filter(None, (plane.study_uid, plane.series_uid, *aliases)))),
    )
