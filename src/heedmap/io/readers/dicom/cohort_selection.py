"""Selection of the same MR sequence and diffusion b-value in every study of a cohort."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from heedmap.io.modalities import SERIES_WILDCARD
from heedmap.io.readers.base import DiscoveryContext
from heedmap.io.readers.dicom.sequences import DIFFUSION_SEQUENCE
from heedmap.io.readers.dicom.series import describe_series
from heedmap.io.readers.dicom.series_selection import (
    SeriesCandidate,
    filter_by_sequence,
    find_most_common_sequence,
    has_phase_suffix,
    select_primary_series,
    select_series,
)
from heedmap.utils.errors import CaseError


@dataclass(frozen=True)
class CohortSelector:
    """Selects the series of each study.

    Attributes:
        series: The `--series` selector.
        sequence: The required MR sequence, or None if any is allowed.
        b_value: The b-value at which a diffusion series is read, or None for its first phase.
    """

    series: str | None
    sequence: str | None
    b_value: int | None = None

    @classmethod
    def from_studies(
        cls, studies: Sequence[list[SeriesCandidate]], context: DiscoveryContext
    ) -> Self:
        """Use the sequence and the b-value of `context`, or else those that most `studies` have."""
        sequence = None
        if not context.series and context.sequence != SERIES_WILDCARD:
            sequence = context.sequence or find_most_common_sequence(studies)
        selector = cls(context.series, sequence)
        if context.series_rules == 1:
            return selector
        diffusion_studies = []
        for candidates in studies:
            if any(candidate.sequence == DIFFUSION_SEQUENCE for candidate in candidates):
                with suppress(CaseError):  # `select_study_series` raises it again.
                    series_by_role = selector.select_study_series(candidates, Path())
                    if role := selector._find_diffusion_role(series_by_role):
                        diffusion_studies.append(selector._list_diffusion_volumes(candidates, role))
        if not diffusion_studies:
            return selector
        if context.b_value is not None:
            return replace(selector, b_value=context.b_value)
        return replace(selector, b_value=_find_common_b_value(diffusion_studies))

    def select_study_series(
        self, candidates: list[SeriesCandidate], study_path: Path
    ) -> dict[str, SeriesCandidate]:
        """Return the candidates to read, by role. Raise `CaseError` if the study has no match."""
        if self.sequence:
            candidates = filter_by_sequence(candidates, self.sequence, study_path)
        series_by_role = select_series(candidates, self.series, study_path)
        if self.b_value is None or not (role := self._find_diffusion_role(series_by_role)):
            return series_by_role
        volumes = self._list_diffusion_volumes(candidates, role)
        b_value = self.b_value
        if not self.sequence and not self._has_series_names:  # Mixed inputs are allowed.
            if not (b_values := _collect_b_values(volumes)):
                return series_by_role
            b_value = b_value if b_value in b_values else max(b_values)
        matches = _filter_by_b_value(volumes, b_value, study_path)
        volume = select_primary_series(matches, None, study_path)
        if role == series_by_role[role].name and len(series_by_role) == 1:
            return {volume.series_name: volume}  # The phase number differs between studies.
        return series_by_role | {role: volume}

    @property
    def _has_series_names(self) -> bool:
        return bool(self.series) and self.series != SERIES_WILDCARD

    def _get_role_selector(self, role: str) -> str | None:
        """Return the part of `series` that selected `role`, or None if it names no series."""
        if not self.series or not self._has_series_names:
            return None
        return role if role in map(str.strip, self.series.split(",")) else self.series

    def _find_diffusion_role(self, series_by_role: dict[str, SeriesCandidate]) -> str | None:
        """Return the role of the diffusion series, unless `series` names a phase or several."""
        roles = [
            role for role, series in series_by_role.items() if series.sequence == DIFFUSION_SEQUENCE
        ]
        if len(roles) != 1 or has_phase_suffix(self._get_role_selector(roles[0]) or ""):
            return None
        return roles[0]

    def _list_diffusion_volumes(
        self, candidates: list[SeriesCandidate], role: str
    ) -> list[SeriesCandidate]:
        """Return the complete diffusion volumes that may fill `role`."""
        volumes = [volume for volume in candidates if volume.sequence == DIFFUSION_SEQUENCE]
        if selector := self._get_role_selector(role):
            exact_matches = [
                volume for volume in volumes if volume.series_name.casefold() == selector.casefold()
            ]
            volumes = exact_matches or [
                volume for volume in volumes if volume.matches_selector(selector)
            ]
        volumes = [volume for volume in volumes if not volume.is_mosaic] or volumes
        max_extent_mm = max(volume.extent_mm for volume in volumes)
        return [volume for volume in volumes if volume.extent_mm >= max_extent_mm / 2]


def _find_common_b_value(studies: Sequence[list[SeriesCandidate]]) -> int | None:
    """Return the highest of the b-values that the most studies have, or None if none has any.

    Nearly every study has b = 0, which is not diffusion-weighted. It is returned only if no other
    b-value is present in half of the studies.
    """
    b_value_sets = [values for study in studies if (values := _collect_b_values(study))]
    study_counts = Counter(b_value for values in b_value_sets for b_value in values)
    weighted_b_values = [
        b_value
        for b_value, count in study_counts.items()
        if b_value and 2 * count >= len(b_value_sets)
    ]
    return max(
        weighted_b_values or study_counts,
        key=lambda b_value: (study_counts[b_value], b_value),
        default=None,
    )


def _filter_by_b_value(
    candidates: list[SeriesCandidate], b_value: int, study_path: Path
) -> list[SeriesCandidate]:
    """Return the diffusion `candidates` of `b_value`. A sole volume that records none matches."""
    if matches := [candidate for candidate in candidates if candidate.b_value == b_value]:
        return matches
    b_values = sorted(_collect_b_values(candidates))
    if len(candidates) == 1 and not b_values:
        return candidates
    actual = (
        f"only b = {', '.join(map(str, b_values))}"
        if b_values
        else f"{len(candidates)} volumes that record no b-value"
    )
    raise CaseError(
        study_path,
        f"expected a diffusion volume of b = {b_value} s/mm², which is read for the other studies, "
        f"got {actual} in {describe_series(candidates[0].planes[0])}. Export that volume with its "
        "b-value, or select another one with --series SERIES:PHASE, such as 3:2.",
    )


def _collect_b_values(candidates: list[SeriesCandidate]) -> set[int]:
    return {candidate.b_value for candidate in candidates if candidate.b_value is not None}
