"""Reading a results directory, and writing one incrementally."""

import os
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from heedmap.data.case import Case, SourceKind
from heedmap.data.history import HistoryRow
from heedmap.data.prediction import Evidence, Peak, Prediction
from heedmap.data.specs import LabelingSpec
from heedmap.io.formats import get_known_extension
from heedmap.results.evidence import get_evidence_path, read_evidence
from heedmap.results.prediction_table import OutOfFoldMetadata, PredictionTable
from heedmap.results.sources import (
    SOURCE_SEPARATOR,
    SOURCES_FILENAME,
    deserialize_cases,
    read_sources,
    write_sources,
)
from heedmap.storage.csv_files import read_csv_table, read_failures, write_failures
from heedmap.storage.layout import (
    METRICS_FILENAME,
    RESULTS_FILENAME,
    VERSION_FIELDS,
    find_model_directory,
    get_validation_directory,
    read_results_file,
)
from heedmap.storage.migrations import infer_sources
from heedmap.storage.schemas.base import read_json, write_json
from heedmap.storage.schemas.metrics import MetricsFile
from heedmap.storage.schemas.model import Card
from heedmap.storage.schemas.results import (
    ModelIdentity,
    ResultsFile,
    ResultsInfoSchema,
    SourcesFile,
)
from heedmap.tasks import Task, deserialize_task, serialize_task
from heedmap.utils.errors import Failure, HeedmapError, translate_corruption_errors


def get_check_table_path(name: str) -> str:
    return f"checks/{name}.csv"


@dataclass(frozen=True)
class ResultsInfo:
    """The content of `results.json`.

    Attributes:
        kind: The kind of the cases: "image", "volume", "slide" or "features".
        model: The model's `name`, `id` (a digest of its weights), `encoder` and `pooling`.
        task: The prediction task and its findings.
        thresholds: (folds, findings) decision thresholds in validation, else (1, findings).
        labelling: How training read its label table, and therefore how `evaluate` reads one.
        validation: Whether these are the out-of-fold predictions of a training run.
        folds: In validation, the name of each fold or fixed split.
        unusual: The ids of the out-of-distribution cases.
        seen: The ids of the cases that the model was trained on.
        is_overlap_checked: Whether all the model's training cases were available to compute `seen`.
        notes: Caveats for the report's reader, such as that no patient ids were found.
        windows: The model's CT windows, as (center, width) pairs in Hounsfield units.
        card: The model card, as in `Model`.
        checks: In validation, the (folds, findings) thresholds of each additional
            cross-validation, such as a baseline, by name.
        sites: After site-held-out cross-validation, each case's site index, by case id.
        audit: In validation, the shortcuts and near-duplicates that training detected.
        history: In validation, the model's training history.
    """

    kind: SourceKind
    model: ModelIdentity
    task: Task
    thresholds: list[list[float]]
    labelling: LabelingSpec = field(default_factory=LabelingSpec)
    validation: bool = False
    folds: list[str] = field(default_factory=list)
    unusual: list[str] = field(default_factory=list)
    seen: list[str] = field(default_factory=list)
    is_overlap_checked: bool = True
    notes: list[str] = field(default_factory=list)
    windows: list[list[float]] = field(default_factory=list)
    card: Card = field(default_factory=Card)
    checks: dict[str, list[list[float]]] = field(default_factory=dict)
    sites: dict[str, int] = field(default_factory=dict)
    audit: dict[str, list] = field(default_factory=dict)
    history: list[HistoryRow] = field(default_factory=list)

    @property
    def findings(self) -> list[str]:
        """The names of the findings, in the order of every `findings` axis."""
        return list(self.task.findings)

    @property
    def exclusive(self) -> bool:
        """Whether the findings are mutually exclusive classes."""
        return self.task.is_exclusive


def write_results_info(directory: Path, info: ResultsInfo) -> None:
    content = dict(ResultsInfoSchema.from_domain(info)) | VERSION_FIELDS | serialize_task(info.task)
    ResultsFile.from_domain(content).write(directory / RESULTS_FILENAME)


def write_metrics(directory: Path, metrics: dict[str, Any]) -> None:
    MetricsFile.model_validate(metrics)
    write_json(directory / METRICS_FILENAME, metrics)


class ValidatedModel(Protocol):
    """A `Model`, which is defined in a higher layer."""

    @property
    def validation(self) -> Path: ...


type ResultsLike = str | Path | StoredResults | ValidatedModel
"""A results directory or `Results`, or a run directory or `Model`, which selects its validation."""


class StoredResults:
    """A results directory. Tables and evidence are read on first access.

    Args:
        folder: A results directory or `Results`. A model or its directory selects its validation.

    Attributes:
        folder: The results directory.
        info: The content of `results.json`.

    Raises:
        HeedmapError: `results.json` is missing or corrupt, or has a newer format version.
    """

    folder: Path

    def __init__(self, folder: ResultsLike) -> None:
        if isinstance(folder, StoredResults):
            folder = folder.folder
        elif hasattr(folder, "validation"):
            folder = folder.validation
        elif not isinstance(folder, str | os.PathLike):
            raise HeedmapError(
                f"results: expected a directory, a Results or a Model, got {type(folder).__name__}."
            )
        model_directory = find_model_directory(folder)
        has_results_file = Path(folder, RESULTS_FILENAME).exists()
        if model_directory and not has_results_file:
            self.folder = get_validation_directory(model_directory)
        else:
            self.folder = Path(folder)
        stored = read_results_file(self.folder)
        with translate_corruption_errors(self.folder / RESULTS_FILENAME):
            fields = ResultsInfoSchema.from_domain(stored).to_domain()
            self.info = ResultsInfo(task=deserialize_task(stored), **fields)

    def copy_with_info(self, info: ResultsInfo) -> "StoredResults":
        """Return a shallow copy that shares the loaded predictions. No file is written.

        Args:
            info: The copy's `info`.
        """
        updated_results = copy(self)
        updated_results.info = info
        vars(updated_results).pop("checks", None)
        return updated_results

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """`predictions.csv`. Each case has consecutive rows, in the order of `info.findings`."""
        path = self.folder / "predictions.csv"
        with translate_corruption_errors(path):
            dataframe = read_csv_table(path)
            has_partial_case = len(dataframe) % len(self.info.findings)
            if has_partial_case or set(dataframe["case"]) != set(self.cases.index):
                raise ValueError("expected one row per finding for each case in cases.csv")
            return dataframe

    @cached_property
    def cases(self) -> pd.DataFrame:
        """`cases.csv`, indexed by case id: `source`, `evidence`, and for classes `predicted`."""
        path = self.folder / "cases.csv"
        with translate_corruption_errors(path):
            dataframe = read_csv_table(path).set_index("case")
            optional_columns = ["predicted"] if "predicted" in dataframe else []
            return dataframe[["source", "evidence", *optional_columns]]

    @cached_property
    def table(self) -> PredictionTable:
        """`predictions` as arrays, with one row per case and split."""
        return PredictionTable.from_dataframe(self.predictions, self.info.task)

    @cached_property
    def checks(self) -> dict[str, PredictionTable]:
        """Out-of-fold predictions of the baselines and site-held-out cross-validation, by name."""
        tables = {}
        for name in self.info.checks:
            path = self.folder / get_check_table_path(name)
            with translate_corruption_errors(path):
                tables[name] = PredictionTable.from_dataframe(read_csv_table(path), self.info.task)
        return tables

    @cached_property
    def evidence_files(self) -> dict[str, str]:
        """Each case's evidence path relative to `folder`, or "" if none was stored, by case id."""
        return dict(self.cases["evidence"])

    @property
    def predicted_classes(self) -> dict[str, str]:
        """Each case's most probable class, by case id. Empty unless the task is multiclass."""
        class_indices = self.table.probability.argmax(1)
        row_by_case = self._first_row_by_case if self.info.exclusive else {}
        classes = self.info.task.findings
        return {case_id: classes[class_indices[row]] for case_id, row in row_by_case.items()}

    @cached_property
    def failed(self) -> list[Failure]:
        """The (case, reason) rows of `failed.csv`. Empty if no case failed."""
        return read_failures(self.folder)

    @property
    def metrics(self) -> dict[str, Any] | None:
        """The content of `metrics.json`, or None if the results have not been evaluated."""
        path = self.folder / METRICS_FILENAME
        return read_json(path) if path.exists() else None

    def load_cases(self) -> list[Case]:
        """Return the cases with their sources, whose names and aliases a table may refer to."""
        if (self.folder / SOURCES_FILENAME).exists():
            return read_sources(self.folder)

        def read_slice_names(case_id: str) -> list[list[str]]:
            evidence = self.load_evidence(case_id)
            return [geometry.slice_names for geometry in evidence.geometry] if evidence else []

        paths_by_case = {
            case_id: cell.split(SOURCE_SEPARATOR) for case_id, cell in self.cases["source"].items()
        }
        content = infer_sources(
            paths_by_case, self.info.kind, read_slice_names, get_known_extension
        )
        return deserialize_cases(SourcesFile.model_validate(content).cases, self.folder)

    def load_evidence(self, case_id: str) -> Evidence | None:
        """Read one case's evidence file.

        Args:
            case_id: An id in `cases.index`.

        Returns:
            The evidence, or None if it was not stored.

        Raises:
            KeyError: `case_id` is not in these results.
            HeedmapError: The evidence file is missing or corrupt.
        """
        relative_path = self.evidence_files[case_id]
        return read_evidence(self.folder / relative_path) if relative_path else None

    def load_prediction(self, case_id: str) -> Prediction:
        """Read one case's prediction, including its evidence.

        Args:
            case_id: An id in `cases.index`.

        Returns:
            The prediction. If several splits tested the case, it is that of the first split.

        Raises:
            KeyError: `case_id` is not in these results.
            HeedmapError: A table or the evidence file is missing or corrupt.
        """
        table = self.table
        row = self._first_row_by_case[case_id]
        covariate_estimate = table.covariate_estimate[row]
        return Prediction(
            case=case_id,
            findings=self.info.task.findings,
            probability=table.probability[row],
            low=table.low[row],
            high=table.high[row],
            threshold=np.array(self.info.thresholds[table.folds[row]]),
            call=tuple(table.call[row]),
            unusual=case_id in self.info.unusual,
            where=self.load_evidence(case_id),
            covariate_estimate=None if np.isnan(covariate_estimate).all() else covariate_estimate,
            peaks=tuple(map(Peak._make, table.peaks[row].tolist())),
        )

    @cached_property
    def _first_row_by_case(self) -> dict[str, int]:
        return {case_id: row for row, case_id in reversed(list(enumerate(self.table.case_ids)))}


class ResultsWriter:
    """Collects predictions and writes their tables. The caller writes the per-case files.

    Args:
        directory: The directory to write.
        info: The content of `results.json`. Out-of-distribution cases are appended to it in place.
        base_directory: The final location of `directory`, if source paths are to be stored
            relative to it. If None, they are absolute.
    """

    def __init__(
        self, directory: Path, info: ResultsInfo, base_directory: Path | None = None
    ) -> None:
        self.directory = directory
        self.info = info
        self._base_directory = base_directory
        self._rows_by_case: dict[str, list[tuple]] = {}
        self._cases_by_id: dict[str, Case] = {}
        self._evidence_files: dict[str, str] = {}

    def add_prediction(
        self, case: Case, prediction: Prediction, metadata: OutOfFoldMetadata | None = None
    ) -> bool:
        """Add a row, and return whether it is the case's first: fixed splits may overlap."""
        row = PredictionTable.build_row(self.info.task, prediction, metadata)
        self._rows_by_case.setdefault(case.id, []).append(row)
        is_first = case.id not in self._cases_by_id
        if is_first:
            self._cases_by_id[case.id] = case
            self._evidence_files[case.id] = get_evidence_path(case.id) if prediction.where else ""
            if prediction.unusual:
                self.info.unusual.append(case.id)
        return is_first

    def build_table(self, case_ids: Sequence[str]) -> PredictionTable:
        """Return the rows added so far, in the order of `case_ids`."""
        return PredictionTable.from_rows(
            [row for case_id in case_ids for row in self._rows_by_case.get(case_id, ())]
        )

    def close(self, case_ids: Sequence[str], failures: list[Failure]) -> StoredResults:
        """Write the tables in the order of `case_ids`, and return them without rereading them."""
        cases = [self._cases_by_id[case_id] for case_id in case_ids if case_id in self._cases_by_id]
        table = self.build_table(case_ids)
        info = replace(self.info, unusual=sorted(self.info.unusual))
        table = table._replace(call=info.task.apply_chance_level_abstention(table.call))
        has_multi_source_case = any(len(case.sources) > 1 for case in cases)
        table.write_csv(
            self.directory / "predictions.csv",
            info.task,
            is_validation=info.validation,
            has_multiple_sources=has_multi_source_case or bool(table.peaks[..., 0].any()),
        )
        write_results_info(self.directory, info)
        results = StoredResults(self.directory)
        results.table = table
        results.evidence_files = self._evidence_files
        results.failed = failures
        write_sources(
            self.directory,
            cases,
            self._evidence_files,
            results.predicted_classes,
            base_directory=self._base_directory,
        )
        write_failures(self.directory, failures)
        return results
