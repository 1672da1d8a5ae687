"""A source's geometry, as stored in evidence files, feature files and cache entries."""

from typing import Any

from pydantic import Field

from heedmap.data.case import LayoutName
from heedmap.data.geometry import CoordinateUnit, Geometry, VoxelGrid
from heedmap.storage.migrations import migrate_geometry
from heedmap.storage.schemas.base import Schema


class VoxelGridSchema(Schema):
    """Keys whose value is None are omitted from the file."""

    domain_type = VoxelGrid
    shape: list[int]
    affine: list[list[float]]
    axes: list[int]
    flips: list[bool]
    positions: list[list[float]] | None = None
    header: dict[str, Any] | None = None
    directions: list[list[list[float]]] | None = None


class GeometrySchema(Schema):
    """In the file, `grid` is never null: without a grid it is empty, or has a non-pixel `unit`."""

    domain_type = Geometry
    kind: LayoutName
    size: list[int | float]
    step: list[int | float]
    offset: list[int | float]
    mpp: float | None
    slice_names: list[str] = Field(alias="slices")
    grid: VoxelGridSchema | None
    notes: list[str]
    unit: CoordinateUnit
    shift_count: int = Field(alias="shifts")
    role: str


def serialize_geometry(geometry: Geometry) -> dict[str, Any]:
    content = GeometrySchema.serialize(geometry)
    unit = content.pop("unit")
    grid = content["grid"] or {"unit": None if unit == "pixels" else unit}
    return content | {"grid": {key: value for key, value in grid.items() if value is not None}}


def deserialize_geometry(content: dict[str, Any]) -> Geometry:
    grid = dict(content["grid"])
    unit = grid.pop("unit", "pixels")
    content = migrate_geometry(content) | {"unit": unit, "grid": grid or None}
    return GeometrySchema.model_validate(content).to_domain()
