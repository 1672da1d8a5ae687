"""The ground truth of predicted cases. It is stored with the results, for later `evaluate` runs."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from heedmap.annotations.annotations import Annotations
from heedmap.results.prediction_table import PredictionTable
from heedmap.results.store import StoredResults
from heedmap.storage.migrations import infer_ground_truth, migrate_ground_truth
from heedmap.storage.schemas.results import GroundTruthFile
from heedmap.utils.errors import translate_corruption_errors

GROUND_TRUTH_FILENAME = "truth.json"


@dataclass(frozen=True)
class GroundTruth:
    """The labels, patients and annotations of a set of cases.

    Attributes:
        targets: Each case's (target_dim,) targets, with NaN where unknown, by case id.
        patients: Each case's patient index, by case id.
        annotations: The locations of the findings.
    """

    targets: Mapping[str, NDArray] = field(default_factory=dict)
    patients: Mapping[str, int] = field(default_factory=dict)
    annotations: Annotations = field(default_factory=Annotations)

    @classmethod
    def from_training(cls, results: StoredResults) -> "GroundTruth":
        """Return the training labels of validation results, or an empty instance for others."""
        return cls.from_table(results.table) if results.info.validation else cls()

    @classmethod
    def from_table(cls, table: PredictionTable) -> "GroundTruth":
        targets = dict(zip(table.case_ids, table.labels, strict=True))
        patients = dict(zip(table.case_ids, table.patients, strict=True))
        return cls(targets, patients)


def write_ground_truth(directory: Path, ground_truth: GroundTruth, findings: Sequence[str]) -> None:
    annotations = ground_truth.annotations
    slice_labels = {
        case_id: _to_list(np.transpose([labels_by_finding[finding] for finding in findings]))
        for case_id, labels_by_finding in annotations.slices.items()
    }
    stored = GroundTruthFile(
        targets={case_id: _to_list(targets) for case_id, targets in ground_truth.targets.items()},
        boxes=_map_annotations(annotations.boxes, _to_list),
        slices=slice_labels,
        masks=_map_annotations(annotations.masks, _serialize_masks),
        outlines=_map_annotations(annotations.polygons, _serialize_polygons),
    )
    stored.write(directory / GROUND_TRUTH_FILENAME, is_compact=True)


def read_ground_truth(results: StoredResults) -> GroundTruth:
    """Return the most recently supplied targets and annotations, or else those of training."""
    training_truth = GroundTruth.from_training(results)
    findings = results.info.findings
    path = results.folder / GROUND_TRUTH_FILENAME
    if path.exists():
        stored = GroundTruthFile.read(path, migrate_ground_truth)
    else:
        stored = GroundTruthFile.model_validate(infer_ground_truth(results.folder, findings))
    with translate_corruption_errors(path):
        annotations = Annotations(
            _map_annotations(stored.boxes, np.array),
            {
                case_id: dict(zip(findings, np.array(labels, float).T, strict=True))
                for case_id, labels in stored.slices.items()
            },
            _map_annotations(stored.masks, _deserialize_masks),
            _map_annotations(stored.outlines, _deserialize_polygons),
        )
    targets = {case_id: np.array(values, float) for case_id, values in stored.targets.items()}
    return GroundTruth(targets or training_truth.targets, training_truth.patients, annotations)


def _map_annotations(
    annotations_by_case: Mapping[str, Mapping[str, Any]], convert: Callable
) -> dict[str, dict[str, Any]]:
    return {
        case_id: {finding: convert(value) for finding, value in values_by_finding.items()}
        for case_id, values_by_finding in annotations_by_case.items()
    }


def _serialize_masks(png_by_frame: Mapping[int, bytes]) -> list[tuple[int, str]]:
    return [(frame_index, b64encode(png).decode()) for frame_index, png in png_by_frame.items()]


def _deserialize_masks(pairs: list[tuple[int, str]]) -> dict[int, bytes]:
    return {frame_index: b64decode(encoded_png) for frame_index, encoded_png in pairs}


def _serialize_polygons(polygons_by_source: Mapping[int | None, list]) -> list[tuple]:
    return [
        (source_index, list(shapely.to_wkt(polygons)))
        for source_index, polygons in polygons_by_source.items()
    ]


def _deserialize_polygons(pairs: list[tuple[int | None, list[str]]]) -> dict[int | None, list]:
    return {source_index: list(shapely.from_wkt(wkt)) for source_index, wkt in pairs}


def _to_list(array: NDArray) -> list:
    """Convert `array` to nested lists, with None for NaN."""
    return np.where(np.isnan(array), None, array).tolist()  # type: ignore[call-overload]
