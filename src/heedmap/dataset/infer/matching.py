"""Selection of a table's id column, and matching of its ids to cases."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from heedmap.data.case import Case
from heedmap.dataset.infer.lookup import (
    CaseIndex,
    CaseMatch,
    MatchKind,
    is_stack,
    iter_path_suffixes,
    normalize_id_path,
)
from heedmap.io.tables import headers
from heedmap.io.tables.cells import is_number
from heedmap.io.tables.table import Table
from heedmap.utils.errors import HeedmapError
from heedmap.utils.text import quote_names


@dataclass(frozen=True)
class ColumnMatching:
    """The matches between the ids of one column and cases.

    Attributes:
        column: The id column.
        cases: The sequence that the matches index.
        matches_by_id: The unambiguous matches.
        candidates_by_ambiguous_id: The names that each ambiguous id matches.
        is_unstacked: Whether `cases` are the individual images of the input's image stacks.
    """

    column: str
    cases: Sequence[Case]
    matches_by_id: dict[str, CaseMatch]
    candidates_by_ambiguous_id: dict[str, Sequence[str]]
    is_unstacked: bool = False

    def select_matched_rows(self, table: Table) -> Table:
        """Return the rows that match a case, so that rows of totals or units affect nothing."""
        row_ids = table.columns[self.column]
        rows = [row for row, row_id in enumerate(row_ids) if row_id in self.matches_by_id]
        if len(rows) == len(table):
            return table
        return replace(table.select_rows(rows), unfiltered_table=table)

    def list_unmatched_ids(self, table: Table) -> list[str]:
        """List the ids that match no case, as line numbers if the ids are identifying data."""
        lines_by_id = dict(zip(table.columns[self.column], table.line_numbers, strict=True))
        row_ids = [row_id for row_id in lines_by_id if row_id and row_id not in self.matches_by_id]
        if headers.is_private(self.column):
            return [f"line {lines_by_id[row_id]}" for row_id in row_ids]
        return row_ids

    def list_unmatched_cases(self) -> list[Case]:
        matched_indices = {
            index for match in self.matches_by_id.values() for index in match.case_indices
        }
        return [case for index, case in enumerate(self.cases) if index not in matched_indices]


def match_table(
    table: Table, cases: Sequence[Case], id_column: str | None = None, *, can_unstack: bool = False
) -> ColumnMatching:
    """Return the matching of the column with the most ids that match `cases`.

    Args:
        id_column: The value of `--id`. A column of file names may still be matched instead.
        can_unstack: Whether ids may refer to the individual images of an image stack.
    """
    columns = _list_candidate_columns(table, id_column)
    matchings = _match_columns(table, columns, cases)
    max_match_count = max((len(matching.matches_by_id) for matching in matchings), default=0)
    if any(map(headers.is_file, columns)):
        has_few_matches = max_match_count < len(table)
    else:
        has_few_matches = 2 * max_match_count <= len(table)
    if can_unstack and has_few_matches and any(map(is_stack, cases)):
        image_cases = [image_case for case in cases for image_case in case.split_stack()]
        image_matchings = _match_columns(table, columns, image_cases, is_unstacked=True)
        better_matchings = [
            matching
            for matching in image_matchings
            if len(matching.matches_by_id) > max_match_count
            and not (max_match_count and matching.candidates_by_ambiguous_id)
        ]
        matchings = better_matchings or matchings or image_matchings
    if not matchings:
        raise _make_no_match_error(table, columns, cases)
    best = _select_best_matching(table, matchings, columns[0] if id_column else None)
    reject_ambiguous_ids(table, best)
    header = normalize_id_path(best.column)
    if not headers.is_id(header) and any(_has_path_suffix(case.id, header) for case in best.cases):
        raise table.make_error(
            "expected column names in the first row, got a case id. Add a header row."
        )
    return best


def match_ids(
    table: Table, column: str, case_index: CaseIndex, *, is_unstacked: bool = False
) -> ColumnMatching:
    """Look up each distinct id of `column`. Of several ids for one case, keep the closest ones."""
    matches_by_id = {}
    candidates_by_ambiguous_id = {}
    for row_id in filter(None, dict.fromkeys(table.columns[column])):
        match = case_index.find_match(row_id)
        if match and match.case_indices:
            matches_by_id[row_id] = match
        if match and match.candidate_names:
            candidates_by_ambiguous_id[row_id] = match.candidate_names
    ids_by_case_index: dict[int, list[str]] = {}
    for row_id, match in matches_by_id.items():
        for index in match.case_indices:
            ids_by_case_index.setdefault(index, []).append(row_id)
    rejected_ids: set[str] = set()
    for index, row_ids in ids_by_case_index.items():
        if len(row_ids) > 1:
            case = case_index.cases[index]
            ranks = {row_id: _rank_match(row_id, matches_by_id[row_id], case) for row_id in row_ids}
            best_rank = min(ranks.values())
            rejected_ids.update(row_id for row_id in row_ids if ranks[row_id] != best_rank)
    for row_id in rejected_ids:
        del matches_by_id[row_id]
    return ColumnMatching(
        column, case_index.cases, matches_by_id, candidates_by_ambiguous_id, is_unstacked
    )


def _match_columns(
    table: Table, columns: list[str], cases: Sequence[Case], *, is_unstacked: bool = False
) -> list[ColumnMatching]:
    case_index = CaseIndex(cases)
    matchings = (
        match_ids(table, column, case_index, is_unstacked=is_unstacked) for column in columns
    )
    return [
        matching
        for matching in matchings
        if matching.matches_by_id or matching.candidates_by_ambiguous_id
    ]


def _has_path_suffix(path: str, suffix: str) -> bool:
    return f"/{path}".endswith(f"/{suffix}")


def _rank_match(row_id: str, match: CaseMatch, case: Case) -> tuple[int, bool, int]:
    """Return a sort key, lowest first: in the directory `train`, `train/1` precedes `test/1`."""
    if match.kind is MatchKind.ALIAS:
        return match.kind, False, 0
    path = normalize_id_path(row_id)
    case_path = normalize_id_path(str(case.sources[0].path.absolute()) if case.sources else case.id)
    suffixes = (path, *iter_path_suffixes(path))
    common_suffix = next((suffix for suffix in suffixes if _has_path_suffix(case_path, suffix)), "")
    is_partial = common_suffix != path
    return match.kind, is_partial, -len(common_suffix) if is_partial else 0


def _list_candidate_columns(table: Table, id_column: str | None) -> list[str]:
    """List possible id columns, excluding ages and row numbers, which match numbered files too."""
    if id_column:
        column = table.require_column(id_column, "--id")
        file_columns = [] if headers.is_file(column) else filter(headers.is_file, table.columns)
        return [column, *file_columns]
    id_columns = [name for name in table.columns if headers.is_id(name)]
    other_columns = [
        name
        for name, cells in table.columns.items()
        if name not in id_columns
        and not (headers.is_metadata(name) or headers.is_diagnosis(name))
        and 2 * len(set(cells)) > len(cells)
        and not (id_columns and _is_numeric(cells))
    ]
    return id_columns + other_columns or list(table.columns)[:1]


def _score_matching(matching: ColumnMatching) -> tuple[int, bool, bool, bool]:
    has_exact_match = not all(match.directory for match in matching.matches_by_id.values())
    return (
        len(matching.matches_by_id),
        headers.is_file(matching.column),
        has_exact_match,
        not headers.is_patient(matching.column),
    )


def _select_best_matching(
    table: Table, matchings: list[ColumnMatching], id_column: str | None
) -> ColumnMatching:
    best = max(matchings, key=_score_matching)
    candidates = [
        matching
        for matching in matchings
        if matching is best
        or (
            2 * len(matching.matches_by_id) > len(best.matches_by_id)
            and _has_conflicting_rows(table, best, matching)
        )
    ]
    if len(candidates) == 1:
        return best
    # Prefer the user's column, and then text ids: numeric ids can match by coincidence.
    preferred = [matching for matching in candidates if matching.column == id_column] or [
        matching for matching in candidates if not _is_numeric(table.columns[matching.column])
    ]
    if len(preferred) == 1:
        return preferred[0]
    raise table.make_error(
        f"the columns {quote_names(matching.column for matching in candidates)} each match cases, "
        "but assign rows to different ones. Specify the id column with --id."
    )


def _has_conflicting_rows(table: Table, first: ColumnMatching, second: ColumnMatching) -> bool:
    """Return whether the two matchings assign some row to different cases."""
    id_pairs = set(zip(table.columns[first.column], table.columns[second.column], strict=True))
    second_ids_by_case: dict[int, set[str]] = {}
    for second_id, match in second.matches_by_id.items():
        for index in match.case_indices:
            second_ids_by_case.setdefault(index, set()).add(second_id)
    return any(
        second_id not in second_ids_by_case.get(first.matches_by_id[first_id].case_indices[0], ())
        for first_id, second_id in id_pairs
        if first_id in first.matches_by_id and second_id in second.matches_by_id
    )


def _is_numeric(cells: Sequence[str]) -> bool:
    sample = [cell for cell in cells[:200] if cell]
    return 2 * sum(map(is_number, sample)) > len(sample)


def reject_ambiguous_ids(table: Table, matching: ColumnMatching) -> None:
    for row_id, candidates in matching.candidates_by_ambiguous_id.items():
        line = table.line_numbers[table.columns[matching.column].index(row_id)]
        raise table.make_error(
            f"line {line}: the id {quote_names([row_id])} is ambiguous: it matches "
            f"{quote_names(candidates[:1])} and {quote_names(candidates[1:2])}.\n"
            f'Include more of its path in column "{matching.column}", or specify another column '
            "with --id."
        )


def _make_no_match_error(table: Table, columns: list[str], cases: Sequence[Case]) -> HeedmapError:
    # Quote the id column that is least likely to identify a patient.
    column = min(columns, key=lambda name: (headers.is_private(name), headers.is_patient(name)))
    row_ids = [row_id for row_id in dict.fromkeys(table.columns[column]) if row_id]
    if not row_ids:
        return table.make_error(
            f"column {quote_names([column])} is empty. It must hold each row's case id."
        )
    case_examples = quote_names((case.id for case in cases), max_count=2)
    if headers.is_private(column):
        examples = f"The cases are {case_examples}"
    else:
        examples = (
            f"The table has {quote_names(row_ids, max_count=2)}; the cases are {case_examples}"
        )
    return table.make_error(
        f"none of the {len(row_ids):,} ids in column {quote_names([column])} matches a case.\n"
        f"{examples}. Specify the id column with --id."
    )
