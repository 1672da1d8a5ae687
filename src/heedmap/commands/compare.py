"""`heedmap compare`: paired metric differences between predictions of the same cases."""

import os
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from heedmap.evaluation.comparison import (
    PredictionSet,
    align_prediction_sets,
    compute_differences,
    read_prediction_set,
)
from heedmap.evaluation.patient_leakage import check_patient_leakage
from heedmap.options import TableLike, TableOptions, flatten_options
from heedmap.report.terminal import format_aligned_rows, get_metric_title
from heedmap.results.store import StoredResults
from heedmap.storage.csv_files import open_csv_writer
from heedmap.storage.output_directories import open_output_directory
from heedmap.tasks import MultiLabelTask, Task
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.utils.errors import HeedmapError
from heedmap.utils.progress import log
from heedmap.utils.text import format_aggregate_name, format_count

_COLUMNS = ("results", "finding", "metric", "value", "difference", "low", "high", "p")


@dataclass(frozen=True)
class ComparisonResult:
    """Return value of `compare`.

    Attributes:
        folder: Directory that contains `comparison.csv`.
        table: Content of that file.
    """

    folder: Path
    table: pd.DataFrame


@flatten_options
def compare(
    results: Sequence[Any],
    *,
    labels: TableLike,
    out: str | Path | None = None,
    table_options: TableOptions,
    overwrite: bool = False,
) -> ComparisonResult:
    """Score sets of predictions on their shared cases and findings, relative to the first set.

    Args:
        results: Two or more of: an output directory of `predict` or `train`, a `Results`, a
            `Model`, or a table (file or DataFrame) with the columns `case`, `finding` and
            `probability`. The first is the reference.
        labels: Label table: a CSV, TSV or XLSX file, a DataFrame, or a manifest.
        out: Directory for `comparison.csv`. Default: a temporary directory that is deleted when
            Python exits.
        table_options: See `TableOptions`.
        overwrite: Replace an earlier comparison in `out`. Default: False.

    Returns:
        The output directory (`folder`) and a DataFrame (`table`) with a row per `results`,
        `finding` and `metric`: its `value`, its `difference` from the reference, the paired 95% CI
        of that difference (`low`, `high`), and the p-value (`p`).

    Raises:
        HeedmapError: If there are fewer than two sets, their tasks differ, a table is invalid, or
            they share no finding or no case outside the models' training sets.

    Example:
        table = heedmap.compare(["run", "other-run", "external.csv"], labels="labels.csv").table
    """
    is_collection = isinstance(results, Sized) and not isinstance(results, str | StoredResults)
    input_count = len(results) if is_collection else 1
    if input_count < 2:
        raise HeedmapError(
            f"compare: expected two or more results directories or tables, got {input_count}."
        )
    opened_inputs = [_open_input(argument) for argument in results]
    stored_inputs = [opened for opened in opened_inputs if isinstance(opened, StoredResults)]
    skill_metrics = {stored.info.task.skill_metric for stored in stored_inputs}
    if len(skill_metrics) > 1:
        raise HeedmapError(
            "compare: expected results of one type of task, got tasks that are scored by "
            f"{' and '.join(sorted(skill_metrics))}."
        )
    task = stored_inputs[0].info.task if stored_inputs else MultiLabelTask(())
    cases = stored_inputs[0].load_cases() if stored_inputs else None
    known_findings = [finding for stored in stored_inputs for finding in stored.info.findings]
    input_paths = [labels, table_options.patients, *results]
    with open_output_directory(
        out, "comparison", overwrite=overwrite, input_paths=input_paths
    ) as output:
        prediction_sets = []
        for position, (argument, opened) in enumerate(zip(results, opened_inputs, strict=True), 1):
            prediction_set, cases = read_prediction_set(
                opened, cases, known_findings, task.estimate_kind, table_options.encoding
            )
            path_name = str(argument) if isinstance(argument, str | os.PathLike) else ""
            name = path_name or f"{prediction_set.name} ({position})"
            prediction_sets.append(prediction_set._replace(name=name))
        for stored in stored_inputs:
            check_patient_leakage(stored, labels, table_options, stored.info.task)
        task, aligned_predictions, notes = align_prediction_sets(
            prediction_sets, cases or [], task, labels, table_options
        )
        rows = compute_differences(task, prediction_sets, aligned_predictions)
        with open_csv_writer(output.staging_directory / "comparison.csv", _COLUMNS) as append_row:
            for row in rows:
                append_row(row)
    table = pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys(_COLUMNS[3:], float))
    summary_lines = _describe_comparison(task, table, prediction_sets[0], aligned_predictions[0])
    log.info("\n".join([*summary_lines, *notes]))
    log.info(f"Comparison: {output.final_directory / 'comparison.csv'}")
    return ComparisonResult(output.final_directory, table)


def _open_input(argument: Any) -> Any:
    """Return `StoredResults` for a directory, results or a model, and a table unchanged."""
    is_file = isinstance(argument, str | os.PathLike) and not Path(argument).is_dir()
    return argument if is_file or isinstance(argument, pd.DataFrame) else StoredResults(argument)


def _describe_comparison(
    task: Task, table: pd.DataFrame, reference: PredictionSet, predictions: LabeledPredictions
) -> list[str]:
    main_metric = task.summary_metrics[0]
    mean_name = format_aggregate_name("mean", task.findings)
    is_redundant_mean = (table["finding"] == mean_name) & (len(task.findings) == 1)
    summary = table[table["metric"].isin([main_metric, "accuracy"]) & ~is_redundant_mean].dropna()
    records = sorted(
        summary.itertuples(),
        key=lambda row: (row.metric != main_metric, row.finding == mean_name, row.finding),
    )
    rows = [["", "", get_metric_title(main_metric), f"difference from {reference.name}", "p"]]
    for record in records:
        row_name = record.finding if record.metric == main_metric else record.metric
        is_reference = rows[-1][0] != row_name
        difference = f"{record.difference:+.3f} ({record.low:+.3f} to {record.high:+.3f})"
        difference_cells = ("", "") if is_reference else (difference, f"{record.p:.2g}")
        rows.append([row_name, record.results, f"{record.value:.3f}", *difference_cells])
    heading = (
        f"Metrics on the shared {format_count(len(predictions.patients), 'case')} of "
        f"{format_count(len(set(predictions.patients)), 'patient')} (95% CI):"
    )
    return [heading, *format_aligned_rows(rows)]
