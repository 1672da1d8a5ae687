"""External prediction tables, with the columns `case`, `finding` and `probability` or `value`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from heedmap.annotations.tables import match_findings, normalize_finding_name
from heedmap.data.case import Case
from heedmap.dataset.infer.matching import match_table
from heedmap.dataset.subgroups import encode_categories
from heedmap.io.tables.numbers import read_numbers
from heedmap.io.tables.table import Table, read_table
from heedmap.options import TableLike
from heedmap.utils.text import quote_names


class ExternalPredictions(NamedTuple):
    """The predictions of another tool.

    Attributes:
        estimates: (cases, findings), with NaN where the table has no value.
        folds: (cases,), the category index of each case's value in the column "fold". None if the
            table has no such column.
    """

    cases: list[Case]
    findings: list[str]
    estimates: np.ndarray
    folds: np.ndarray | None


def read_external_predictions(
    path: TableLike,
    cases: Sequence[Case] | None,
    findings: Sequence[str],
    estimate_kind: str,
    encoding: str | None,
) -> ExternalPredictions:
    """Read a table that has one row per case and finding.

    Args:
        cases: The cases to match the table's ids to, allowing for differences in spelling. If None,
            each distinct id becomes a case.
        findings: The preferred spellings of the finding names.
        estimate_kind: The name of the column with the estimates: "probability" or "value".
        encoding: The file's text encoding, or None to detect it.

    Raises:
        HeedmapError: If a column is missing, a probability is outside [0, 1], or two rows conflict.
    """
    table = read_table(path, encoding)
    case_column = table.require_column("case", "to compare")
    finding_column = table.require_column("finding", "to compare")
    values = read_numbers(table, table.require_column(estimate_kind, "to compare"))
    is_out_of_range = (values < 0) | (values > 1)
    if estimate_kind == "probability" and is_out_of_range.any():
        row = int(is_out_of_range.argmax())
        raise table.make_error(
            f"line {table.line_numbers[row]}: expected a probability from 0 to 1, got "
            f"{values[row]:g}. Convert logits or percentages to probabilities."
        )
    case_ids, names = table.columns[case_column], table.columns[finding_column]
    matched_cases = list(
        cases or (Case(case_id, ()) for case_id in dict.fromkeys(case_ids) if case_id)
    )
    id_table = Table(table.path, {case_column: case_ids}, table.line_numbers)
    matches_by_id = match_table(id_table, matched_cases, case_column).matches_by_id
    first_spellings = {normalize_finding_name(name): name for name in reversed(names)}
    spellings = {name: first_spellings[normalize_finding_name(name)] for name in set(names) if name}
    spellings |= match_findings(spellings, findings)
    columns_by_finding = {name: index for index, name in enumerate(sorted(set(spellings.values())))}
    estimates = np.full((len(matched_cases), len(columns_by_finding)), np.nan)
    case_rows = np.zeros(len(matched_cases), int)
    for row, (case_id, name, value) in enumerate(zip(case_ids, names, values, strict=True)):
        is_matched = case_id in matches_by_id and len(matches_by_id[case_id].case_indices) == 1
        if not is_matched or not name or np.isnan(value):
            continue
        case_index = matches_by_id[case_id].case_indices[0]
        column = columns_by_finding[spellings[name]]
        previous_value = estimates[case_index, column]
        if abs(previous_value - value) > 0:
            raise table.make_error(
                f"line {table.line_numbers[row]}: expected one {estimate_kind} for case "
                f"{quote_names([case_id])} and finding {quote_names([name])}, got "
                f"{previous_value} and {value}. Keep one row for each case and finding."
            )
        estimates[case_index, column] = value
        case_rows[case_index] = row
    fold_column = table.find_column("fold")
    folds = encode_categories(table.columns[fold_column])[case_rows] if fold_column else None
    return ExternalPredictions(matched_cases, list(columns_by_finding), estimates, folds)
