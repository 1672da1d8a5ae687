"""`model.json`, including the sections that `results.json` repeats."""

from typing import Any, TypedDict

from pydantic import ConfigDict, Field, with_config

from heedmap.data.history import HistoryRow
from heedmap.storage.schemas.base import FORBID_EXTRA_KEYS, Schema
from heedmap.storage.schemas.inputs import InputSchema


@with_config(FORBID_EXTRA_KEYS)
class Card(TypedDict, total=False):
    """The model card, which is shared with a model. `figures` is a subset of `metrics.json`."""

    methods: str
    notes: list[str]
    calibrated: bool
    figures: dict[str, Any]


class TaskSchema(Schema):
    """Any extra keys are the task's `setting_keys`."""

    model_config = ConfigDict(extra="allow")
    name: str
    label_column: str | None = Field(alias="column")
    chance_level_findings: list[str] = Field(alias="at_chance")
    operating_points: dict[str, str]


class VersionedFile(Schema):
    """The leading keys of both `model.json` and `results.json`."""

    format_version: int
    heedmap_version: str
    task: TaskSchema
    findings: list[str]
    exclusive: bool


class TrainingConfigSchema(Schema):
    pooling: str
    covariance: str
    member_count: int = Field(alias="members")
    hidden_dim: int = Field(alias="hidden")
    blur_steps: tuple[int, ...] = Field(alias="blur")
    inverse_temperature: float = Field(alias="sharpness")
    dropout: float
    fused_volume_count: int = Field(alias="local")
    unblurred_fraction: float = Field(alias="sharp")
    any_finding_weights: tuple[float, ...] = Field(alias="any_shares")
    smoothing_weight: float = Field(alias="smoothing")
    annotation_loss_weight: float = Field(alias="mark_weight")
    max_epochs: int | None = Field(alias="epochs")
    batch_size: int | None = Field(alias="batch")
    learning_rate: float | None = Field(alias="rate")
    learning_rate_scale: float = Field(alias="pace")
    encoder_learning_rate: float = Field(alias="encoder_rate")
    weight_decay: float = Field(alias="decay")
    max_patches_per_step: int | None = Field(alias="most_patches")
    class_balance_exponent: float = Field(alias="balance")
    fold_count: int = Field(alias="folds")
    seed: int


class HeatmapConfigSchema(Schema):
    is_anchored: bool = Field(alias="anchored")
    unblurred_fraction: list[float] = Field(alias="sharp")
    slice_prior: list[list[float]] = Field(alias="heights")
    confidence_gain: list[float] = Field(alias="gain")
    confidence_offset: list[float] = Field(alias="offset")
    output_scale: list[float] = Field(alias="unit")


class CovariateModelSchema(Schema):
    center: list[float] = Field(alias="centre")
    scale: list[float]
    weights: list[list[float]]
    covariate_only_weights: list[list[float]] = Field(alias="alone")


class FoldSchema(Schema):
    heatmap_config: HeatmapConfigSchema = Field(alias="maps")
    interval_half_width: float = Field(alias="margin")
    covariate_model: CovariateModelSchema | None = Field(alias="covariates")


class HistoryRowSchema(Schema):
    domain_type = HistoryRow
    fold: int
    step: int
    loss: float
    inner_score: float


class ModelFile(InputSchema, VersionedFile):
    thresholds: dict[str, float]
    config: TrainingConfigSchema = Field(alias="recipe")
    pooling_probe: list[float]
    fold_settings: list[FoldSchema]
    fold_count: int = Field(alias="folds")
    is_finetuned: bool = Field(alias="finetuned")
    seed: int
    id: str
    card: Card
    history: list[HistoryRowSchema]
