"""The predictions of all cases, as arrays and as `predictions.csv`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heedmap.data.prediction import Prediction
from heedmap.storage.csv_files import open_csv_writer
from heedmap.storage.keys import PEAK_COLUMNS
from heedmap.tasks import Task

if TYPE_CHECKING:
    import pandas as pd

_COVARIATE_ESTIMATE_COLUMN = "covariates_alone"


class OutOfFoldMetadata(NamedTuple):
    """A validation case's (target_dim,) targets, the fold that tested it, and its patient."""

    targets: NDArray
    fold_index: int
    patient_index: int


class PredictionTable(NamedTuple):
    """One row per case, or per case and split if several splits tested it.

    Attributes:
        case_ids: (rows,).
        probability: (rows, findings). For regression and survival, it holds `Prediction.value`.
        low: (rows, findings): the lower bounds of the uncertainty intervals.
        high: (rows, findings): their upper bounds.
        covariate_estimate: (rows, findings): the estimates from the covariates alone, or NaN.
        call: (rows, findings), as in `Prediction.call`.
        peaks: (rows, findings, 5): the fields of `Peak`, with NaN where the file has none.
        labels: (rows, target_dim), with NaN where unknown.
        folds: (rows,): the index of the fold that tested the case, or 0 outside validation.
        patients: (rows,): the patient index, or 0 outside validation.
    """

    case_ids: NDArray
    probability: NDArray
    low: NDArray
    high: NDArray
    covariate_estimate: NDArray
    call: NDArray
    peaks: NDArray
    labels: NDArray
    folds: NDArray
    patients: NDArray

    @property
    def has_overlapping_splits(self) -> bool:
        """Whether some case was tested by several splits."""
        return len(set(self.case_ids)) < len(self.case_ids)

    @property
    def has_covariates(self) -> bool:
        return not np.isnan(self.covariate_estimate).all()

    @staticmethod
    def build_row(task: Task, prediction: Prediction, metadata: OutOfFoldMetadata | None) -> tuple:
        """Return one row for `from_rows`.

        Estimates are rounded to the precision of the CSV file, so that both give equal metrics.
        """
        covariate_estimate = prediction.covariate_estimate
        if covariate_estimate is None:
            covariate_estimate = prediction.low * np.nan
        estimates = (prediction.probability, prediction.low, prediction.high, covariate_estimate)
        rounded_estimates = map(_round_estimates, estimates)
        metadata = metadata or OutOfFoldMetadata(np.full(task.target_dim, np.nan), 0, 0)
        return (prediction.case, *rounded_estimates, prediction.call, prediction.peaks, *metadata)

    @classmethod
    def from_rows(cls, rows: Sequence[tuple]) -> "PredictionTable":
        dtypes = (object, float, float, float, float, object, float, float, int, int)
        return cls(*map(np.array, zip(*rows, strict=True), dtypes))

    @classmethod
    def from_dataframe(cls, dataframe: "pd.DataFrame", task: Task) -> "PredictionTable":
        """Convert the content of `predictions.csv`, which has one row per case and finding."""
        finding_count = len(task.findings)
        defaults = {name: 0 for name in ("fold", "group", "peak_source") if name not in dataframe}
        dataframe = dataframe.assign(**defaults)
        case_ids, folds, patients = (
            dataframe[name].to_numpy()[::finding_count] for name in ("case", "fold", "group")
        )

        def read_columns(*names: str) -> NDArray:
            values = dataframe.reindex(columns=names).to_numpy(float)
            return np.asarray(values.reshape(len(case_ids), -1))

        return cls(
            case_ids=case_ids,
            probability=read_columns(task.estimate_kind),
            low=read_columns("low"),
            high=read_columns("high"),
            covariate_estimate=read_columns(_COVARIATE_ESTIMATE_COLUMN),
            call=dataframe["call"].to_numpy().reshape(-1, finding_count),
            peaks=read_columns(*PEAK_COLUMNS).reshape(len(case_ids), finding_count, -1),
            labels=read_columns(*task.ground_truth_columns),
            folds=folds,
            patients=patients,
        )

    def write_csv(
        self, path: Path, task: Task, *, is_validation: bool, has_multiple_sources: bool
    ) -> None:
        """Write one row per case and finding.

        Args:
            path: The file to write.
            task: Names the findings, the estimate column and the ground truth columns.
            is_validation: Whether to include the ground truth, `fold` and `group` columns.
            has_multiple_sources: Whether to include the `peak_source` column.
        """
        peak_fields = slice(0 if has_multiple_sources else 1, None)
        has_covariates = self.has_covariates
        header = ["case", "finding", task.estimate_kind, "low", "high", "call"]
        if is_validation:
            header += [*task.ground_truth_columns, "fold", "group"]
        header += PEAK_COLUMNS[peak_fields]
        if has_covariates:
            header.append(_COVARIATE_ESTIMATE_COLUMN)
        table = self._replace(labels=self.labels.reshape(*self.call.shape, -1))
        with open_csv_writer(path, header) as write_row:
            for case_id, *arrays, fold_index, patient_index in zip(*table, strict=True):
                columns = (array.tolist() for array in arrays)
                finding_rows = zip(task.findings, *columns, strict=True)
                for finding, *estimates, covariate_estimate, call, peak, targets in finding_rows:
                    row = [case_id, finding, *estimates, call]
                    if is_validation:
                        row += [*map(_format_cell, targets), fold_index, patient_index]
                    row += map(_format_cell, peak[peak_fields])
                    if has_covariates:
                        row.append(covariate_estimate)
                    write_row(row)


def _round_estimates(values: NDArray) -> NDArray:
    return np.array([float(f"{value:.8g}") for value in values])


def _format_cell(value: float) -> float | str:
    if value != value:  # NaN
        return ""
    return int(value) if value.is_integer() else value
