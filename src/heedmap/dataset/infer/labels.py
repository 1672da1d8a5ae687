"""Inference of the task from a table, and parsing of each row's targets."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from heedmap.dataset.infer.columns import (
    infer_label_columns,
    is_malformed_binary_column,
    reject_non_classification_columns,
)
from heedmap.io.tables import headers
from heedmap.io.tables.cells import CellLabel, count_cell_labels, is_binary_column
from heedmap.io.tables.sentinels import reject_sentinel_classes
from heedmap.io.tables.table import Table
from heedmap.io.tables.text_labels import TextLabelColumn, normalize_label_name
from heedmap.options import DatasetOptions, TableOptions, parse_names
from heedmap.tasks import TASK_TYPES_BY_NAME, MultiClassTask, MultiLabelTask, Task
from heedmap.utils import limits
from heedmap.utils.text import quote_names


class ParsedLabels(NamedTuple):
    """`values` has the task's targets for each table row, which were read from `columns`."""

    task: Task
    values: np.ndarray
    columns: list[str]
    notes: list[str]


def read_labels(
    table: Table, reserved_columns: Collection[str], options: DatasetOptions
) -> ParsedLabels:
    """Read the targets that `options` specifies, or else infer the task and its findings.

    Args:
        reserved_columns: Columns that already serve as ids, patients or splits.
    """
    for task_type in TASK_TYPES_BY_NAME.values():
        if requested_task := task_type.from_options(table, options):
            return _parse_labels(requested_task, table, options, [])
    requested_names = list(dict.fromkeys(parse_names(options.findings) or ()))
    column_matches = (
        [table.find_column(name) for name in requested_names]
        if requested_names
        else infer_label_columns(table, reserved_columns)
    )
    if all(column_matches):
        columns = list(dict.fromkeys(filter(None, column_matches)))
        reject_non_classification_columns(table, columns, reserved_columns)
        is_single_column = len(columns) == 1 and not table.finding_columns
        if is_single_column and _is_text_label_column(table.columns[columns[0]]):
            task = _build_text_label_task(table, columns[0], None)
        else:
            task = MultiLabelTask(tuple(columns))
    else:
        column, names_by_key = _find_text_label_column(
            table, requested_names, reserved_columns, should_require_all=True
        )
        findings = [names_by_key[normalize_label_name(name)] for name in requested_names]
        task = _build_text_label_task(table, column, findings)
    if not task.findings:
        raise table.make_error(
            "no row that matches a case has a finding. Check the id column and --findings."
        )
    if len(task.findings) > limits.MAX_FINDINGS:
        raise table.make_error(
            f"expected at most {limits.MAX_FINDINGS} findings or classes, got "
            f"{len(task.findings):,}. Select a subset with --findings."
        )
    return _parse_labels(task, table, options, [])


def read_task_labels(
    table: Table, reserved_columns: Collection[str], options: TableOptions, task: Task
) -> ParsedLabels:
    """Read the targets of `task`, in its order and spelling. Some findings may be absent.

    Args:
        reserved_columns: Columns that already serve as ids, patients or splits.
    """
    if task.estimate_kind == "value":
        return _parse_labels(task, table, options, [])
    column_matches = table.find_columns(task.findings)
    if any(column_matches):
        label_column = None
        pairs = zip(task.findings, column_matches, strict=True)
        missing_names = [name for name, column in pairs if not column]
        note = (
            f"No column for {quote_names(missing_names, max_count=20)}: "
            "treated as unknown for every case."
        )
    else:
        label_column, names_by_key = _find_text_label_column(
            table,
            task.findings,
            reserved_columns,
            should_require_all=False,
            preferred_column=task.label_column,
        )
        missing_names = [
            name for name in task.findings if normalize_label_name(name) not in names_by_key
        ]
        note = (
            f"No row mentions {quote_names(missing_names, max_count=20)}: "
            "treated as negative for every case."
        )
    notes = [note] if missing_names else []
    return _parse_labels(replace(task, label_column=label_column), table, options, notes)


def _parse_labels(
    task: Task, table: Table, options: TableOptions, extra_notes: list[str]
) -> ParsedLabels:
    values, notes = task.parse_targets(table, options)
    columns = list(filter(None, map(table.find_column, task.target_columns)))
    return ParsedLabels(task, values, columns, notes + extra_notes)


def _is_text_label_column(cells: Sequence[str]) -> bool:
    has_text = count_cell_labels(cells)[CellLabel.OTHER] > 0
    return has_text and not is_malformed_binary_column(cells, is_label_column=True)


def _build_text_label_task(table: Table, column: str, requested_names: list[str] | None) -> Task:
    """Return a multiclass task if the names are exclusive and exhaustive, else a multilabel one."""
    text_labels = TextLabelColumn(table.columns[column])
    findings = tuple(dict.fromkeys(requested_names or text_labels.names_by_key.values()))
    if not (requested_names or text_labels.is_multilabel):
        reject_sentinel_classes(table, column, findings)
    is_multiclass = (
        not text_labels.is_multilabel
        and not text_labels.has_other_names(findings)
        and len(findings) > 1
    )
    return (MultiClassTask if is_multiclass else MultiLabelTask)(findings, column)


def _find_text_label_column(
    table: Table,
    findings: Sequence[str],
    reserved_columns: Collection[str],
    *,
    should_require_all: bool,
    preferred_column: str | None = None,
) -> tuple[str, dict[str, str]]:
    """Return the column whose values best match `findings`, and its names by normalized key."""
    finding_keys = set(map(normalize_label_name, findings))
    names_by_column = {
        column: TextLabelColumn(cells).names_by_key
        for column, cells in table.columns.items()
        if column not in reserved_columns and not headers.is_id(column)
    }
    scores_by_column = {
        column: (
            column == preferred_column,
            not headers.is_metadata(column),
            headers.is_diagnosis(column),
            len(finding_keys & set(names_by_key)),
            not is_binary_column(table.columns[column]),
        )
        for column, names_by_key in names_by_column.items()
        if finding_keys & set(names_by_key)
    }
    best_score = max(scores_by_column.values(), default=None)
    best_columns = [column for column, score in scores_by_column.items() if score == best_score]
    if len(best_columns) > 1:
        raise table.make_error(
            f"{quote_names(findings)} could be read from any of the columns "
            f'{quote_names(best_columns)}. Rename the correct one to "label".'
        )
    best_names = names_by_column[best_columns[0]] if best_columns else {}
    absent_names = [name for name in findings if normalize_label_name(name) not in best_names]
    if not best_columns or (absent_names and should_require_all):
        missing_names = [name for name in absent_names if not table.find_column(name)]
        origin = "--findings" if should_require_all else "which the model predicts"
        available_names = best_names.values() if best_columns else table.columns
        raise table.make_error(
            f"expected a column or a label named {quote_names(missing_names or absent_names)} "
            f"({origin}), got {quote_names(available_names, max_count=20)}."
        )
    return best_columns[0], best_names
