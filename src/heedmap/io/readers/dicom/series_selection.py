"""Selection of the series and phase to read from each study."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from heedmap.data.specs import SERIES_RULES
from heedmap.io.modalities import SERIES_WILDCARD
from heedmap.io.readers.dicom.planes import Plane
from heedmap.io.readers.dicom.sequence_descriptions import parse_described_b_value
from heedmap.io.readers.dicom.sequences import DERIVED_MAP_SEQUENCES, DIFFUSION_SEQUENCE
from heedmap.io.readers.dicom.series import (
    compute_normal,
    compute_slice_locations,
    describe_series,
    group_planes,
    split_phases,
    split_series,
)
from heedmap.utils.errors import CaseError

_LOCALIZER_PATTERN = re.compile("locali[sz]er|scout|topogram|surview|survey", re.IGNORECASE)
_PHASE_SUFFIX_PATTERN = re.compile(r":([0-9]{1,4})$")


@dataclass(frozen=True)
class SeriesCandidate:
    """One phase of one series.

    Attributes:
        files: The files of `planes` in order, then those of the series' mismatched planes, which
            `open_dicom` validates and reports.
        phase_number: The one-based index of the phase within its series.
        frame_indices: As in `Source`.
    """

    planes: list[Plane]
    files: tuple[Path, ...]
    phase_number: int
    frame_indices: tuple[int, ...] = ()

    @property
    def b_value(self) -> int | None:
        return self.planes[0].b_value if self.sequence == DIFFUSION_SEQUENCE else None

    @property
    def extent_mm(self) -> float:
        return float(np.ptp(compute_slice_locations(self.planes)))

    @property
    def series_name(self) -> str:
        """A `--series` selector that matches every phase of this candidate's series."""
        plane = self.planes[0]
        if plane.series_description and not plane.series_description.isdigit():
            return plane.series_description
        return plane.series_number or plane.series_uid

    @property
    def name(self) -> str:
        """A `--series` selector that matches this candidate."""
        suffix = "" if self.phase_number == 1 else f":{self.phase_number}"
        return self.series_name + suffix

    @property
    def sequence(self) -> str:
        """The MR weighting, or else the case-folded description. Empty for other modalities."""
        plane = self.planes[0]
        fallback = plane.series_description.casefold() if plane.modality == "MR" else ""
        return plane.sequence or fallback

    @property
    def is_mosaic(self) -> bool:
        return "MOSAIC" in self.planes[0].image_type

    def matches_selector(self, selector: str) -> bool:
        """Match a Series Number, UID or description substring, with an optional ":PHASE" suffix."""
        name, phase_number, *_ = (*_PHASE_SUFFIX_PATTERN.split(selector), self.phase_number)
        plane = self.planes[0]
        is_in_description = (
            not name.isdigit() and name.casefold() in plane.series_description.casefold()
        )
        is_same_series = name in (plane.series_number, plane.series_uid) or is_in_description
        return is_same_series and int(phase_number) == self.phase_number


def list_series_candidates(
    study: list[Plane], series_rules: int = SERIES_RULES
) -> list[SeriesCandidate]:
    """List a study's volumes.

    The phases within one multi-frame file yield one candidate per sequence and b-value.
    """
    candidates_by_key: dict[tuple, SeriesCandidate] = {}
    for series in split_series([plane for plane in study if not plane.is_auxiliary]):
        phases, mismatched_planes = split_phases(series)
        if series_rules > 1 and any(plane.sequence == DIFFUSION_SEQUENCE for plane in series):
            phases = _split_by_b_value(phases)
        mixed_files = _find_mixed_files(phases)
        for phase_number, planes in enumerate(phases, 1):
            files = tuple(dict.fromkeys(plane.path for plane in planes + mismatched_planes))
            candidate = SeriesCandidate(planes, files, phase_number)
            key = (frozenset(files), planes[0].sequence, candidate.b_value)
            if key in candidates_by_key:
                continue
            if not mixed_files.isdisjoint(files):
                frame_indices = _compute_frame_indices(planes + mismatched_planes)
                candidate = replace(candidate, frame_indices=frame_indices)
            candidates_by_key[key] = candidate
    return list(candidates_by_key.values())


def _split_by_b_value(phases: list[list[Plane]]) -> list[list[Plane]]:
    """Return the phases of a diffusion series such that each has one sequence and b-value."""
    planes = [plane for phase in phases for plane in phase]
    if len(phases) == 1 and planes[0].position:
        if all(plane.b_value is None for plane in planes):
            b_value = parse_described_b_value(planes[0].series_description)
            return [[replace(plane, b_value=b_value) for plane in planes]]
        return phases
    if any(plane.b_value for plane in planes if plane.sequence == DIFFUSION_SEQUENCE):
        # Unweighted images may lack a b-value, and any other indication of diffusion.
        planes = [
            plane
            if plane.b_value or plane.sequence in DERIVED_MAP_SEQUENCES
            else replace(plane, sequence=DIFFUSION_SEQUENCE, b_value=0)
            for plane in planes
        ]
    groups = group_planes(planes, lambda plane: (plane.sequence, plane.b_value))
    if len(groups) == 1:
        return phases
    return sorted(
        (phase for group in groups.values() for phase in split_phases(group)[0]),
        key=lambda phase: (
            -len(phase),
            min((plane.instance_number, plane.frame_index) for plane in phase),
        ),
    )


def _find_mixed_files(phases: list[list[Plane]]) -> set[Path]:
    """Return the files that have frames in phases of different sequences or b-values."""
    contrasts = {
        (plane.path, phase[0].sequence, phase[0].b_value)
        for phase in phases
        for plane in phase
        if plane.frame_count > 1
    }
    return {path for path, count in Counter(path for path, *_ in contrasts).items() if count > 1}


def _compute_frame_indices(planes: list[Plane]) -> tuple[int, ...]:
    """Return indices into the concatenated frames of the files, in order of first occurrence."""
    frame_counts = {plane.path: plane.frame_count for plane in planes}
    offsets = dict(zip(frame_counts, accumulate(frame_counts.values(), initial=0), strict=False))
    return tuple(offsets[plane.path] + plane.frame_index for plane in planes)


def has_phase_suffix(selector: str) -> bool:
    return bool(_PHASE_SUFFIX_PATTERN.search(selector))


def select_series(
    candidates: list[SeriesCandidate], selector: str | None, study_path: Path
) -> dict[str, SeriesCandidate]:
    """Return the candidates to read, by role.

    Args:
        selector: One selector, or a comma-separated list of them. None or `SERIES_WILDCARD`
            selects the primary series.
        study_path: The path to name in errors.
    """

    def has_match(name: str) -> bool:
        return any(candidate.matches_selector(name) for candidate in candidates)

    selector = None if selector == SERIES_WILDCARD else selector
    names = [name.strip() for name in (selector or "").split(",")]
    matched_names = [name for name in names if name and has_match(name)]
    if len(names) == 1 or not matched_names or has_match(selector or ""):
        primary_series = select_primary_series(candidates, selector, study_path)
        return {primary_series.name: primary_series}
    series_by_role: dict[str, SeriesCandidate] = {}
    # Longest name first, so that "T1" does not select the series that "T1 post" matches.
    for name in sorted(matched_names, key=len, reverse=True):
        unassigned_matches = [
            candidate
            for candidate in candidates
            if candidate.matches_selector(name) and candidate not in series_by_role.values()
        ]
        if unassigned_matches:
            series_by_role[name] = select_primary_series(unassigned_matches, name, study_path)
    return {name: series_by_role[name] for name in matched_names if name in series_by_role}


def find_most_common_sequence(studies: Iterable[list[SeriesCandidate]]) -> str | None:
    """Return the MR sequence present in the most studies. Ties go to the most often primary."""
    study_counts, primary_counts = Counter[str](), Counter[str]()
    for candidates in studies:
        eligible = [
            candidate
            for candidate in candidates
            if candidate.sequence and not _is_localizer_or_mosaic(candidate)
        ]
        study_counts.update({candidate.sequence for candidate in eligible})
        if eligible:
            primary_counts.update([select_primary_series(eligible, None, Path()).sequence])
    return max(
        sorted(study_counts),
        key=lambda sequence: (study_counts[sequence], primary_counts[sequence]),
        default=None,
    )


def filter_by_sequence(
    candidates: list[SeriesCandidate], sequence: str, study_path: Path
) -> list[SeriesCandidate]:
    """Return the candidates of `sequence`. A sole series of unknown weighting matches any."""
    if not candidates or candidates[0].planes[0].modality != "MR":
        return candidates
    eligible = [candidate for candidate in candidates if not _is_localizer_or_mosaic(candidate)]
    if matches := [candidate for candidate in eligible if candidate.sequence == sequence]:
        return matches
    # A weighting contains uppercase letters, whereas a description fallback is case-folded.
    has_known_weightings = (
        any(candidate.planes[0].sequence for candidate in eligible)
        and sequence != sequence.casefold()
    )
    if len({candidate.sequence for candidate in eligible}) <= 1 and not has_known_weightings:
        return candidates
    raise CaseError(
        study_path,
        f'expected a series of the sequence "{sequence}", which is read for the other studies, got '
        f"only {_describe_candidates(eligible)}. Select another series with --series, or allow "
        f"mixed sequences with --series '{SERIES_WILDCARD}'.",
    )


def select_primary_series(
    candidates: list[SeriesCandidate], selector: str | None, study_path: Path
) -> SeriesCandidate:
    """Return the best-ranked candidate, among those that match `selector` unless it is None."""
    if not candidates:
        raise CaseError(
            study_path,
            "the study contains only localizers and screen captures. Export its slices too.",
        )
    matches = [
        candidate
        for candidate in candidates
        if selector is None or candidate.matches_selector(selector)
    ]
    if not matches:
        raise CaseError(
            study_path,
            f'expected a series that matches --series "{selector}", got only '
            f"{_describe_candidates(candidates)}.",
        )
    exact_matches = [
        match for match in matches if match.name.casefold() == f"{selector}".casefold()
    ]
    matches = exact_matches or matches
    max_extent_mm = max(match.extent_mm for match in matches)
    return min(matches, key=lambda match: _compute_sort_key(match, max_extent_mm))


def _describe_candidates(candidates: list[SeriesCandidate]) -> str:
    descriptions = (describe_series(candidate.planes[0]) for candidate in candidates)
    return ", ".join(dict.fromkeys(descriptions))


def _is_localizer_or_mosaic(candidate: SeriesCandidate) -> bool:
    description = candidate.planes[0].series_description
    return bool(_LOCALIZER_PATTERN.search(description)) or candidate.is_mosaic


def _compute_sort_key(candidate: SeriesCandidate, max_extent_mm: float) -> tuple[object, ...]:
    """Return penalties in descending priority. The primary series has the smallest key."""
    plane = candidate.planes[0]
    return (
        _is_localizer_or_mosaic(candidate),
        plane.modality == "PT",
        plane.is_uncorrected,
        candidate.extent_mm < max_extent_mm / 2,
        not plane.image_type.startswith("ORIGINAL"),
        not plane.orientation or np.abs(compute_normal(plane)).argmax() != 2,
        "bone" in plane.series_description.casefold(),
        -len(candidate.planes),
        plane.series_number.zfill(12),
        candidate.phase_number,
        plane.series_uid,
    )
