"""Assignment of masks and their segments to findings, and merging of them per frame."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heedmap.annotations.annotations import count_frames_per_source
from heedmap.annotations.coco import is_json_file
from heedmap.annotations.mask_files import MaskFile, MaskFinder
from heedmap.annotations.plausibility import check_mask
from heedmap.annotations.sources import GeometriesByCase, SourceIndex
from heedmap.annotations.tables import match_findings, warn_unmatched_items
from heedmap.utils.errors import CaseError, HeedmapError
from heedmap.utils.imaging import compress_image
from heedmap.utils.progress import log
from heedmap.utils.text import quote_names

_DEFAULT_SEGMENT_NAME = re.compile(r"(?:segment(?:ation)?|label|roi|mask)?[\s_\d-]*", re.IGNORECASE)


class _SegmentSelection(NamedTuple):
    """The segments of a mask that show one finding, or None for all of them."""

    mask_file: MaskFile
    segment_names: Collection[str] | None


def read_masks(
    path: str | Path,
    geometries_by_case: GeometriesByCase,
    findings: Sequence[str],
    positive_findings: Mapping[str, Collection[str]],
) -> dict[str, dict[str, dict[int, bytes]]]:
    """Return the non-empty masks, PNG-encoded, by case id, finding and frame index.

    Args:
        path: A mask file, or a directory of them.
        positive_findings: By case id, its positive findings. A mask applies only to these.
    """
    root = Path(path)
    masks: dict[str, dict[str, dict[int, bytes]]] = {}
    try:
        mask_files = _find_matched_masks(root, geometries_by_case, findings)
        selections_by_key = _select_segments(root, mask_files, findings, positive_findings)
        for (case_id, finding), selections in selections_by_key.items():
            if encoded_masks := _merge_masks(selections, geometries_by_case):
                masks.setdefault(case_id, {})[finding] = encoded_masks
    except CaseError as error:
        raise HeedmapError(str(error)) from error
    if not masks:
        raise HeedmapError(
            f"{root}: every mask is empty, or belongs to a case that is not positive for its "
            "finding."
        )
    return masks


def _find_matched_masks(
    root: Path, geometries_by_case: GeometriesByCase, findings: Sequence[str]
) -> list[MaskFile]:
    mask_files = MaskFinder(root, SourceIndex(geometries_by_case), findings).find_masks()
    unmatched_names = [mask_file.name for mask_file in mask_files if not mask_file.source]
    if len(unmatched_names) == len(mask_files):
        case_ids = quote_names(case.id for case in geometries_by_case)
        raise HeedmapError(
            f"{root}: expected masks named after cases ({case_ids}), "
            f"got {quote_names(unmatched_names) or 'no mask files'}.\n"
            "Name each mask CASE.png or CASE.nii.gz, or CASE/SLICE.png for slices. A DICOM SEG may "
            "instead refer to the series that is read, which --series selects."
        )
    warn_unmatched_items(root, "mask", "no matching case", unmatched_names)
    return [mask_file for mask_file in mask_files if mask_file.source]


def _select_segments(
    root: Path,
    mask_files: Sequence[MaskFile],
    findings: Sequence[str],
    positive_findings: Mapping[str, Collection[str]],
) -> dict[tuple[str, str], list[_SegmentSelection]]:
    """Return the segments that show each positive finding, by case id and finding.

    If any segment of a file is named after a finding, only such segments are used. Otherwise the
    file counts as a plain mask, provided that its names do not suggest other structures.
    """
    names = {name for mask_file in mask_files for name in mask_file.segment_names}
    findings_by_name = match_findings(names, findings)
    generic_names = set(filter(_DEFAULT_SEGMENT_NAME.fullmatch, names))
    custom_names = names - generic_names
    if not findings_by_name and _is_unambiguous(custom_names, mask_files, positive_findings):
        log.info(f"{root}: the segment {quote_names(custom_names)} applies to each case's finding.")
        generic_names = names
    selections_by_key = defaultdict(list)
    excluded_names: set[str] = set()
    for mask_file in mask_files:
        assert mask_file.source
        case_id, file_names = mask_file.source.case.id, set(mask_file.segment_names)
        is_plain = file_names.isdisjoint(findings_by_name) and (
            bool(mask_file.directory_finding) or file_names <= generic_names
        )
        if not is_plain:
            excluded_names |= file_names - findings_by_name.keys()
        for finding in positive_findings.get(case_id, ()):
            if is_plain and mask_file.directory_finding in (None, finding):
                selections_by_key[case_id, finding].append(_SegmentSelection(mask_file, None))
            elif selected := {name for name in file_names if findings_by_name.get(name) == finding}:
                selections_by_key[case_id, finding].append(_SegmentSelection(mask_file, selected))
    if excluded_names and not findings_by_name:
        raise HeedmapError(
            f"{root}: expected segments or categories named after a finding of the model "
            f"({quote_names(findings, 8)}), got {quote_names(sorted(excluded_names), 8)}. Rename "
            "them, or move the files into a directory named after a finding to merge all segments."
        )
    warn_unmatched_items(
        root, "segment name", "no counterpart in the model", sorted(excluded_names)
    )
    return selections_by_key


def _is_unambiguous(
    segment_names: Collection[str],
    mask_files: Sequence[MaskFile],
    positive_findings: Mapping[str, Collection[str]],
) -> bool:
    """Return whether the files segment one structure, and no case has several findings.

    A COCO file is excluded: like a box table, it lists labels, which may be other findings.
    """
    return (
        len(segment_names) == 1
        and not any(is_json_file(mask_file.path) for mask_file in mask_files)
        and all(len(findings) <= 1 for findings in positive_findings.values())
    )


def _merge_masks(
    selections: Sequence[_SegmentSelection], geometries_by_case: GeometriesByCase
) -> dict[int, bytes]:
    """Return the union of the masks, PNG-encoded, by frame index. Empty frames are omitted."""
    masks: dict[int, NDArray] = {}
    for selection in selections:
        for frame_index, mask in _read_checked_frames(selection, geometries_by_case).items():
            if frame_index in masks and masks[frame_index].shape != mask.shape:
                raise CaseError(
                    selection.mask_file.path,
                    f"expected the shape {masks[frame_index].shape} of another mask of the same "
                    f"image, got {mask.shape}.",
                )
            masks[frame_index] = mask | masks.get(frame_index, False)
    return {
        frame_index: compress_image(np.ascontiguousarray(mask, np.uint8), ".png")
        for frame_index, mask in masks.items()
    }


def _read_checked_frames(
    selection: _SegmentSelection, geometries_by_case: GeometriesByCase
) -> dict[int, NDArray]:
    """Return the non-empty (rows, columns) masks, by frame index within the case."""
    mask_file, segment_names = selection
    assert mask_file.source
    case, source_index = mask_file.source
    if not (geometries := geometries_by_case[case]):
        return {}
    source = mask_file.source.source
    frames = list(mask_file.read_frames(segment_names, source, geometries[source_index]))
    first_index = sum(count_frames_per_source(geometries[:source_index]))
    masks = {first_index + index: mask for index, mask in frames if mask.any()}
    check_mask(mask_file.path, case.id, list(masks.values()), len(frames))
    return masks
