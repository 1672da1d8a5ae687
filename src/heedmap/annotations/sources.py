"""Lookup of the source that an annotation's file name refers to."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from heedmap.annotations.tables import split_cases_by_source
from heedmap.data.case import Case, Source
from heedmap.data.geometry import Geometry
from heedmap.dataset.infer.lookup import CaseIndex, CaseMatch
from heedmap.utils.errors import HeedmapError
from heedmap.utils.text import quote_names

GeometriesByCase = Mapping[Case, Sequence[Geometry]]
"""The geometry of each source of each case, or () if it is unreadable. Lookups may be lazy."""

MASK_SUFFIX = re.compile(r"[_.-](?:mask|seg|segmentation|label)(?:[_-]?\d+)?$", re.IGNORECASE)


class CaseSource(NamedTuple):
    case: Case
    source_index: int

    @property
    def source(self) -> Source:
        return self.case.sources[self.source_index]


class SourceIndex:
    """Looks up the sources of cases by name.

    Attributes:
        has_slices: Whether the sources are volumes.
    """

    def __init__(self, geometries_by_case: GeometriesByCase) -> None:
        cases = list(geometries_by_case)
        self.sources = [
            CaseSource(case, index) for case in cases for index in range(len(case.sources))
        ]
        self.has_slices = bool(next(filter(None, geometries_by_case.values()))[0].slice_names)
        self._case_index = CaseIndex(split_cases_by_source(cases))

    def find_source(self, file: Path, names: Sequence[str]) -> CaseSource | None:
        """Return the source that the first unambiguous one of `names` matches, or None.

        Raises:
            HeedmapError: If the only matching names match several sources. It names `file`.
        """
        candidate_ids: Sequence[str] = ()
        for name in names:
            for spelling in filter(None, (name, MASK_SUFFIX.sub("", name))):
                match = self._case_index.find_match(spelling)
                if not match:
                    continue
                if len(match.case_indices) == 1:
                    return self.sources[match.case_indices[0]]
                if self.has_slices and (source := self._find_first_source(match)):
                    return source
                candidate_ids = match.candidate_names or [
                    self._case_index.cases[index].id for index in match.case_indices
                ]
        if candidate_ids:
            raise HeedmapError(
                f"{file}: expected a name that matches one case, got matches with "
                f"{quote_names(candidate_ids)}. Name the annotation after one of them."
            )
        return None

    def _find_first_source(self, match: CaseMatch) -> CaseSource | None:
        """Return the first source of the one matched case. A mask named after the case is on it."""
        case_ids = {self.sources[index].case.id for index in match.case_indices}
        case_ids = case_ids or set(match.candidate_names)
        return next((source for source in self.sources if {source.case.id} == case_ids), None)
