"""The JSON files of a results directory, except for `metrics.json`."""

from typing import TypedDict

from pydantic import ConfigDict, Field, with_config

from heedmap.data.case import SourceKind
from heedmap.storage.schemas.base import FORBID_EXTRA_KEYS, Schema
from heedmap.storage.schemas.inputs import LabelingSchema
from heedmap.storage.schemas.metrics import Audit
from heedmap.storage.schemas.model import Card, HistoryRowSchema, VersionedFile


@with_config(FORBID_EXTRA_KEYS)
class ModelIdentity(TypedDict, total=False):
    name: str
    id: str
    encoder: str | None
    pooling: str


class ResultsInfoSchema(Schema):
    kind: SourceKind
    model: ModelIdentity
    thresholds: list[list[float]]
    labelling: LabelingSchema
    validation: bool
    folds: list[str]
    unusual: list[str]
    seen: list[str]
    is_overlap_checked: bool
    notes: list[str]
    windows: list[list[float]]
    card: Card
    checks: dict[str, list[list[float]]]
    sites: dict[str, int]
    audit: Audit
    history: list[HistoryRowSchema]


class ResultsFile(ResultsInfoSchema, VersionedFile):
    """`results.json`."""


class SourceSchema(Schema):
    """`files` are relative to `path`. `patient` and `site` are pseudonyms, never DICOM values."""

    format: str
    kind: SourceKind
    modality: str | None
    name: str
    role: str
    study_uid: str | None = Field(alias="study")
    path: str
    files: list[str]
    patient: str | None
    site: str | None
    aliases: tuple[str, ...]
    digest: str | None
    frame_indices: tuple[int, ...] = ()


class SourcesFile(Schema):
    """`sources.json`, whose keys are case ids."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, list[SourceSchema]]

    @property
    def cases(self) -> dict[str, list[SourceSchema]]:
        return self.__pydantic_extra__


class TrainingSetFile(Schema):
    """`training.json`."""

    held_out_folds: dict[str, list[int]]
    fingerprint_counts: list[int]
    untested_cases: dict[str, list[SourceSchema]]
    has_declared_patients: bool


class GroundTruthFile(Schema):
    """`truth.json`. Each field is keyed by case id, and the nested mappings by finding.

    Attributes:
        targets: (target_dim,) values, with null where unknown.
        boxes: Rows of xmin, ymin, xmax, ymax and frame index.
        slices: (frames, findings) labels, with null where unknown.
        masks: Pairs of a frame index and its Base64-encoded PNG.
        outlines: Pairs of a source index, or null if only the case was named, and WKT polygons.
    """

    targets: dict[str, list[float | None]]
    boxes: dict[str, dict[str, list[list[float]]]]
    slices: dict[str, list[list[float | None]]]
    masks: dict[str, dict[str, list[tuple[int, str]]]]
    outlines: dict[str, dict[str, list[tuple[int | None, list[str]]]]]
