"""Inference of the label columns when `--findings` is not specified."""

from collections.abc import Collection, Sequence

from heedmap.io.tables import headers
from heedmap.io.tables.binary_labels import make_invalid_label_error
from heedmap.io.tables.cells import (
    CellLabel,
    classify_cell,
    count_cell_labels,
    is_binary_column,
    is_missing,
    is_no_finding,
    is_number,
    normalize_cell,
)
from heedmap.io.tables.table import Table
from heedmap.io.tables.text_labels import normalize_label_name
from heedmap.utils import limits
from heedmap.utils.text import quote_names

_MAX_CODE_COUNT = 20  # Distinct integer class codes, in a column that is not named as the label.
_MAX_NONCONSECUTIVE_CODE_COUNT = 8


def infer_label_columns(table: Table, reserved_columns: Collection[str]) -> list[str]:
    """Return the binary label columns, or the one column of finding names or classes.

    The columns are sorted, so that the same labels give the same model in every table format.

    Args:
        reserved_columns: Columns that already serve as ids, patients or splits.
    """
    if table.finding_columns:
        return sorted(
            (name for name in table.finding_columns if not is_no_finding(name)),
            key=normalize_label_name,
        )
    candidates = {
        name: cells
        for name, cells in table.columns.items()
        if name not in reserved_columns and not _find_exclusion_reason(name, cells)
    }
    binary_columns = [name for name, cells in candidates.items() if is_binary_column(cells)]
    categorical_columns = [
        name
        for name, cells in candidates.items()
        if name not in binary_columns and _is_categorical_column(name, cells)
    ]
    explicit_columns = list(filter(headers.is_label, binary_columns + categorical_columns))
    if len(explicit_columns) != 1:
        explicit_columns = []
    for name in explicit_columns or candidates:
        if name not in binary_columns and is_malformed_binary_column(
            candidates[name], is_label_column=headers.is_diagnosis(name)
        ):
            raise make_invalid_label_error(table, name)
    diagnosis_columns = [
        name
        for name in categorical_columns
        if headers.is_diagnosis(name) or _has_finding_lists(candidates[name])
    ]
    if explicit_columns or (binary_columns and not diagnosis_columns):
        return explicit_columns or sorted(binary_columns, key=normalize_label_name)
    choices = diagnosis_columns + binary_columns or categorical_columns
    if len(choices) == 1:
        return choices
    if choices:
        raise table.make_error(
            f"the labels could be in any of the columns {quote_names(choices, max_count=8)}.\n"
            "Choose with --findings, or select another task with --regress, or --time and --event."
        )
    raise table.make_error(
        "expected a label column (0/1 for a finding, or names of findings or classes), "
        f"got the columns {quote_names(table.columns, max_count=8)}.\n"
        "Specify label columns with --findings, a regression target with --regress, "
        "or survival with --time and --event."
    )


def reject_non_classification_columns(
    table: Table, label_columns: Sequence[str], reserved_columns: Collection[str]
) -> None:
    """Raise HeedmapError if one of `label_columns` is a survival event or a regression target."""
    time_columns = [
        name
        for name, cells in table.columns.items()
        if name not in reserved_columns
        and headers.is_duration(name)
        and len(_collect_numeric_values(cells)) > 2
    ]
    for name in label_columns:
        quoted_name = quote_names([name])
        if time_columns and headers.is_event(name):
            quoted_time = quote_names(time_columns[:1])
            raise table.make_error(
                f"the columns {quoted_name} and {quoted_time} are time-to-event data: binary "
                "classification would ignore censoring.\n"
                f"Pass --time {quoted_time} --event {quoted_name}, choose other --findings, or "
                "remove the time column."
            )
        if _is_measurement(name, table.columns[name]):
            raise table.make_error(
                f"expected classes in column {quoted_name}, got continuous values. Pass --regress "
                f"{quoted_name}, or --time and --event if it is a time to an event.\n"
                'If the values are classes, replace them with names such as "grade 1".'
            )


def _collect_numeric_values(cells: Sequence[str]) -> set[str]:
    """Return the distinct non-missing values if all are numbers, and otherwise none."""
    values = {normalize_cell(cell) for cell in set(cells) if not is_missing(cell)}
    return values if all(map(is_number, values)) else set()


def _is_measurement(name: str, cells: Sequence[str]) -> bool:
    """Return whether numeric `cells` are not class codes, which are few or consecutive integers."""
    values = _collect_numeric_values(cells)
    if not all(value.lstrip("-").isdecimal() for value in values):
        return len(values) > _MAX_NONCONSECUTIVE_CODE_COUNT // 2
    codes = sorted(map(int, values))
    max_count = limits.MAX_FINDINGS if headers.is_label(name) else _MAX_CODE_COUNT
    is_consecutive = len(codes) <= max_count and codes[:1] <= [1] and codes[-1:] <= [len(codes) + 1]
    return len(codes) > _MAX_NONCONSECUTIVE_CODE_COUNT and not is_consecutive


def describe_ignored_columns(table: Table, used_columns: Collection[str | None]) -> list[str]:
    """Return one line per reason why columns outside `used_columns` are not labels.

    No cell value is quoted, since it could identify a patient.
    """
    columns_by_reason: dict[str, list[str]] = {}
    for name, cells in table.columns.items():
        if name in used_columns:
            continue
        reason = _find_exclusion_reason(name, cells)
        if not reason:
            problem = "not selected" if is_binary_column(cells) else "values are not 0/1"
            reason = f"{problem}; use --findings to choose the label columns"
        columns_by_reason.setdefault(reason, []).append(name)
    return [
        f"Ignored {'column' if len(names) == 1 else 'columns'} "
        f"{quote_names(names, max_count=20)}: {reason}."
        for reason, names in columns_by_reason.items()
    ]


def _find_exclusion_reason(name: str, cells: Sequence[str]) -> str | None:
    """Return why a column cannot be a label by default, or None if it can."""
    _, choice = headers.split_checkbox_name(name)
    if is_no_finding(choice or name) or (choice and is_missing(choice)):
        return "not a finding"
    if headers.is_split(name):
        return "a data split, used only if passed to --splits"
    if headers.is_id(name):
        return "an identifier, not a label"
    if headers.is_metadata(name):
        return "metadata, not a label"
    if headers.is_unnamed(name):
        return "no header"
    return "empty" if all(map(is_missing, set(cells))) else None


def _is_categorical_column(name: str, cells: Sequence[str]) -> bool:
    """Return whether a column may hold classes or findings, not measurements or free text."""
    values = {normalize_cell(cell) for cell in set(cells) if not is_missing(cell)}
    if all(map(is_number, values)):
        is_integer = all(value.lstrip("-").isdigit() for value in values)
        max_count = limits.MAX_FINDINGS if headers.is_label(name) else _MAX_CODE_COUNT
        has_repeats = 2 * len(values) <= len(cells)
        return (
            is_integer and len(values) <= max_count and (has_repeats or headers.is_diagnosis(name))
        )
    if headers.is_label(name) or _has_finding_lists(cells):
        return True
    is_free_text = sum(value.count(" ") for value in values) > 4 * len(values)
    max_class_count = max(len(cells) // 2, 5 if headers.is_diagnosis(name) else 0)
    return not is_free_text and len(values) <= max_class_count


def _has_finding_lists(cells: Sequence[str]) -> bool:
    return any(("|" in cell and not is_missing(cell)) or is_no_finding(cell) for cell in set(cells))


def is_malformed_binary_column(cells: Sequence[str], *, is_label_column: bool) -> bool:
    """Return whether a column is binary except for a few cells. Ignoring it would lose a finding.

    Args:
        is_label_column: Whether the column is known to be a label, so that a rare value may be a
            class rather than a typo.
    """
    counts = count_cell_labels(cells)
    valid_count = counts[CellLabel.NEGATIVE] + counts[CellLabel.POSITIVE]
    invalid_count = counts[CellLabel.OTHER]
    invalid_values = [
        normalize_cell(cell) for cell in set(cells) if classify_cell(cell) is CellLabel.OTHER
    ]
    if all(value.isdigit() for value in invalid_values):
        return not is_label_column and valid_count >= 19 * invalid_count
    is_text = not any(is_number(cell) for cell in set(cells))
    if is_text and not (counts[CellLabel.NEGATIVE] and counts[CellLabel.POSITIVE]):
        return False  # Classes such as "negative", "benign" and "malignant".
    return valid_count >= (9 if is_text and is_label_column else 3) * invalid_count
