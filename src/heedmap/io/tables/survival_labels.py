"""Parsing of survival times and event indicators, and checks that they describe all patients."""

import re

import numpy as np
from numpy.typing import NDArray

from heedmap.io.tables import headers
from heedmap.io.tables.cells import CellLabel, classify_cell, is_missing, is_number, normalize_cell
from heedmap.io.tables.numbers import format_number, read_numbers
from heedmap.io.tables.sentinels import reject_sentinel_measurements
from heedmap.io.tables.table import Table
from heedmap.utils.text import quote_names

_EVENT_WORDS = re.compile(
    r"dead|deceased|died|death|event|recurr(?:ed|ence)|relapsed?|progress(?:ed|ion)"
    r"|recurred/progressed|dead with tumor"
)
_CENSORED_WORDS = re.compile(
    r"alive|living|censored|no event|(?:disease|progression)[ -]?free|alive or dead tumor free"
)
_CODED_STATUS = re.compile(r"(\d) ?: ?(.*)")  # cBioPortal's "1:DECEASED".
_INDICATORS_BY_LABEL = {CellLabel.NEGATIVE: 0.0, CellLabel.POSITIVE: 1.0}
_TIME_NAMES_BY_INDICATOR = {0: re.compile("follow|contact|alive"), 1: re.compile("death|event")}
_MIN_ROW_COUNT = 5
_MAX_MISSING_FRACTION_DIFFERENCE = 0.2
_MAX_Z_SCORE = 3


def read_survival_labels(table: Table, time_column: str, event_column: str) -> NDArray:
    """Return (rows, 2): the time, and 1 for an event or 0 for censoring. Either may be NaN."""
    _reject_multiple_endpoints(table)
    times = _read_times(table, time_column)
    events = _read_events(table, event_column)
    unknown_count = np.count_nonzero(np.isnan(events) & ~np.isnan(times))
    if unknown_count >= _MIN_ROW_COUNT and set(events[~np.isnan(events)].tolist()) == {1}:
        raise table.make_error(
            f"expected events and censored rows in column {quote_names([event_column])}, got only "
            f"events, and no value in {unknown_count:,} rows that have a time.\n"
            "Enter 0 for each censored patient, or delete the rows whose outcome is unknown."
        )
    for indicator in (0, 1):
        _reject_informative_missingness(table, time_column, times, events, indicator)
    return np.column_stack([times, events])


def _reject_multiple_endpoints(table: Table) -> None:
    """Raise HeedmapError if a CDISC table has rows for several endpoints, such as OS and PFS."""
    column = table.find_column("PARAMCD")
    if column and len(endpoints := sorted(set(table.columns[column]) - {""})) > 1:
        raise table.make_error(
            f"expected one endpoint in column {quote_names([column])}, got "
            f"{quote_names(endpoints)}. Keep only the rows of one endpoint."
        )


def _read_times(table: Table, column: str) -> NDArray[np.float64]:
    times = read_numbers(table, column)
    if negative_rows := np.flatnonzero(times < 0).tolist():
        row = negative_rows[0]
        raise table.make_error(
            f"line {table.line_numbers[row]}: expected a time of at least 0 in column "
            f"{quote_names([column])}, got {format_number(times[row])}. "
            "Correct it, or leave the cell empty if the time is unknown."
        )
    reject_sentinel_measurements(table, column, times)
    return times


def _read_events(table: Table, column: str) -> NDArray[np.float64]:
    cells = table.columns[column]
    indicators_by_cell = {}
    for cell in dict.fromkeys(cells):
        match = _CODED_STATUS.fullmatch(text := normalize_cell(cell))
        code, words = match.groups() if match else (text, text)
        if is_missing(words or code):
            indicators_by_cell[cell] = np.nan
        elif _EVENT_WORDS.fullmatch(words):
            indicators_by_cell[cell] = 1.0
        elif _CENSORED_WORDS.fullmatch(words):
            indicators_by_cell[cell] = 0.0
        elif headers.is_censoring(column):
            raise table.make_error(
                f"expected an event indicator (--event), got the column {quote_names([column])}, "
                "whose name is ambiguous: 1 could mean an event or censoring, as in CDISC.\n"
                'Add a column "event" with 1 for an observed event and 0 for a censored time, and '
                "pass it to --event."
            )
        elif (label := classify_cell(code)) in _INDICATORS_BY_LABEL:
            indicators_by_cell[cell] = _INDICATORS_BY_LABEL[label]
        else:
            raise table.make_error(
                f"line {table.line_numbers[cells.index(cell)]}: expected an event indicator in "
                f"column {quote_names([column])}, got {quote_names([cell])}.\n"
                "Use 1 for an observed event, 0 for a censored time, or an empty cell if unknown."
            )
    return np.array([indicators_by_cell[cell] for cell in cells])


def _reject_informative_missingness(
    table: Table, column: str, times: NDArray, events: NDArray, indicator: int
) -> None:
    """Raise HeedmapError if rows whose event is `indicator` lack a time more often than the rest.

    Excluding them would bias every estimate.
    """
    is_in_group = events == indicator
    has_no_time = np.isnan(times)
    if is_in_group.sum() >= _MIN_ROW_COUNT and not times[is_in_group].any():
        has_no_time |= is_in_group  # The empty cells were filled with zeros.
    if not _is_more_frequent(has_no_time[is_in_group], has_no_time[events == 1 - indicator]):
        return
    is_excluded = has_no_time & is_in_group
    candidates = _find_time_columns(table, is_excluded, indicator)
    origin = f" Their times may be in {quote_names(candidates)}." if candidates else ""
    raise table.make_error(
        f"expected times for both events and censored rows in column {quote_names([column])} "
        f"(--time), got none for {is_excluded.sum():,} of the {is_in_group.sum():,} "
        f"{'events' if indicator else 'censored rows'}.{origin}\n"
        "Add a column with the time to the event, or to the last follow-up if censored, and pass "
        "it to --time. Delete the rows that have neither."
    )


def _is_more_frequent(flags: NDArray, reference_flags: NDArray) -> bool:
    """Return whether `flags` are true substantially and significantly more often."""
    if flags.sum() < 2 or not len(reference_flags):
        return False
    difference = flags.mean() - reference_flags.mean()
    if flags.all() and difference > 0.5:
        return True
    pooled_variance = np.concatenate([flags, reference_flags]).var()
    standard_error = np.sqrt(pooled_variance * (1 / len(flags) + 1 / len(reference_flags)))
    min_difference = max(_MAX_MISSING_FRACTION_DIFFERENCE, _MAX_Z_SCORE * standard_error)
    return bool(flags.sum() >= _MIN_ROW_COUNT and difference > min_difference)


def _find_time_columns(table: Table, is_excluded: NDArray, indicator: int) -> list[str]:
    """Return the columns that most probably hold the times of the rows in `is_excluded` (rows,)."""
    scores_by_column = {}
    for name, cells in table.columns.items():
        has_time = np.array([is_number(cell) and normalize_cell(cell) != "0" for cell in cells])
        if has_time[is_excluded].mean() > 0.5:
            scores_by_column[name] = (
                bool(_TIME_NAMES_BY_INDICATOR[indicator].search(name.casefold())),
                bool(has_time[~is_excluded].mean() < 0.5),
                headers.is_duration(name),
            )
    best_score = max(scores_by_column.values(), default=())
    return [name for name, score in scores_by_column.items() if score == best_score and any(score)]
