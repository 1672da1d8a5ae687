"""The usable and the failed cases of a run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from heedmap.data.case import Case, Source
from heedmap.utils.errors import AllCasesFailedError, Failure


@dataclass(frozen=True, eq=False)
class CaseSet:
    cases: list[Case]
    failures: list[Failure] = field(default_factory=list)

    @property
    def ids(self) -> list[str]:
        return [case.id for case in self.cases]

    @property
    def sources(self) -> list[Source]:
        return [source for case in self.cases for source in case.sources]

    def select_cases(self, indices: Sequence[int]) -> Self:
        """Return a copy with only the cases at `indices`, in that order."""
        return replace(self, cases=[self.cases[index] for index in indices])

    def exclude_failures(self, failures: Iterable[Failure]) -> Self:
        """Return a copy in which the failed cases are moved from `cases` to `failures`.

        Raises:
            AllCasesFailedError: No case remains.
        """
        new_failures = list(failures)
        all_failures = [*self.failures, *new_failures]
        failed_ids = {failure.case for failure in new_failures}
        indices = [index for index, case in enumerate(self.cases) if case.id not in failed_ids]
        if not indices:
            raise AllCasesFailedError(all_failures)
        return replace(self.select_cases(indices), failures=all_failures)
