"""How inputs are read and encoded. Models store these schemas, and cache keys hash them."""

from typing import Any, Literal

from pydantic import Field

from heedmap.data.case import LayoutName, SourceKind
from heedmap.data.specs import (
    Covariate,
    EncoderSpec,
    InputSpec,
    LabelingSpec,
    PetScale,
    Preprocessing,
    ReadingSpec,
)
from heedmap.storage.schemas.base import Schema


class EncoderSchema(Schema):
    domain_type = EncoderSpec
    name: str
    revision: str
    kind: LayoutName
    layers: list[int]
    size: int
    grid_size: int = Field(alias="grid")
    feature_dim: int = Field(alias="width")
    arguments: dict[str, Any]
    cache_bits: int = Field(alias="bits")
    shift_count: int = Field(alias="shifts")
    embedding_method: str = Field(alias="embedding")
    probe_outputs: list[float] = Field(alias="probe")


class PetScaleSchema(Schema):
    domain_type = PetScale
    unit: Literal["SUV", "background"]
    midpoint: float = Field(gt=0)


class PreprocessingSchema(Schema):
    domain_type = Preprocessing
    windows: tuple[tuple[int | float, int | float], ...]
    clahe: bool
    tile_microns: int | float
    tile_pixels: int
    bit_depth_step: int = Field(alias="depth_step")
    pet_scale: PetScaleSchema | None

    @classmethod
    def build_cache_key(cls, preprocessing: Preprocessing) -> dict[str, Any]:
        """Omit unset settings, so that adding one leaves the keys of other inputs unchanged."""
        return cls.from_domain(preprocessing).model_dump(exclude_none=True)


class ReadingSchema(Schema):
    domain_type = ReadingSpec
    series: str | None
    modality: str | None
    is_unstacked: bool = Field(alias="unstacked")
    grouping: str | None
    max_source_count: int = Field(alias="most_sources")
    roles: list[str]
    is_fused: bool = Field(alias="fused")
    optional_roles: list[str] = Field(alias="often_missing")
    sequence: str | None
    b_value: int | None
    series_rules: Literal[1, 2]


class LabelingSchema(Schema):
    domain_type = LabelingSpec
    id: str | None
    group: str | None
    blank: str | None
    uncertain: str | None


class CovariateSchema(Schema):
    domain_type = Covariate
    name: str
    levels: list[str] | None


class InputSchema(Schema):
    domain_type = InputSpec
    kind: SourceKind
    modality: str | None
    encoder: EncoderSchema | None
    preprocessing: PreprocessingSchema
    reading_spec: ReadingSchema = Field(alias="reading")
    labeling_spec: LabelingSchema = Field(alias="labelling")
    feature_dim: int = Field(alias="width")
    precision: str | None
    extractor: str | None
    has_patch_features: bool = Field(alias="patches")
    covariates: list[CovariateSchema]
