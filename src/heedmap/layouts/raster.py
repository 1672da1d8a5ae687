"""Rasterization and selection of instances, shared by the HTML report and static figures."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from heedmap.data.prediction import Evidence, FloatArray, TopInstance

_MAX_RASTER_SIDE = 4096
_CELLS_PER_STEP = 8
_TOP_INSTANCE_COUNT = 3


@dataclass(frozen=True)
class Raster:
    """An image's patches or a slide's tiles, as squares of cells in a low-resolution raster.

    Attributes:
        box: The raster's xmin, ymin, xmax, ymax, in source pixels.
        shape: The raster's (rows, columns).
        cells: (instances, 2): the column and row of each instance's top-left cell.
        span: The side of an instance, in cells.
    """

    box: list[float]
    shape: tuple[int, int]
    cells: NDArray[np.uint16]
    span: int

    def rasterize_codes(self, codes: NDArray) -> NDArray[np.int16]:
        """Return the (rows, columns) maximum of (instances,) `codes`, with -1 in empty cells."""
        return self.rasterize_maximum(codes.astype(np.int16), -1)

    def rasterize_maximum(self, values: NDArray, fill_value: float) -> NDArray:
        """Return the (rows, columns) maximum of `fill_value` and the (instances,) `values`."""
        grid = np.full(self.shape, fill_value, values.dtype)
        columns, rows = self.cells.T
        for row_offset, column_offset in np.ndindex(self.span, self.span):
            np.maximum.at(grid, (rows + row_offset, columns + column_offset), values)
        return grid


def build_raster(centers: FloatArray, step: list[float]) -> Raster:
    """Return a raster with one cell per instance if they lie on a grid, or else a finer one.

    Args:
        centers: (instances, 2): x, y in source pixels.
        step: An instance's width and height, in source pixels.
    """
    min_center = centers.min(axis=0)
    grid_coords = (centers - min_center) / step
    is_grid = np.abs(grid_coords - np.rint(grid_coords)).max() < 0.5 / _CELLS_PER_STEP
    max_cells_per_step = _MAX_RASTER_SIDE / (grid_coords.max() + 1)
    cells_per_step = min(1 if is_grid else _CELLS_PER_STEP, max_cells_per_step)
    span = max(1, int(cells_per_step))
    cells_per_step = min(cells_per_step, span)
    cells = np.rint(grid_coords * cells_per_step).astype(np.uint16)
    column_count, row_count = (cells.max(axis=0) + span).tolist()
    cell_size = np.divide(step, cells_per_step)
    origin = min_center - cell_size * span / 2
    box = np.concatenate([origin, origin + cell_size * (column_count, row_count)])
    return Raster(box.tolist(), (row_count, column_count), cells, span)


def compute_source_extent(evidence: Evidence, source_index: int) -> list[float]:
    """Return a source's width and height, or if they are unknown, the extent of its instances."""
    geometry = evidence.geometry[source_index]
    if geometry.size:
        return [float(side) for side in geometry.size]
    max_center = evidence.coords[evidence.part == source_index].max(axis=0)
    return (max_center + np.divide(geometry.step, 2)).tolist()


def format_source_name(evidence: Evidence, source_index: int) -> str:
    """Return a source's role, with its 1-based index if the role is empty or not unique."""
    roles = [geometry.role for geometry in evidence.geometry]
    role = roles[source_index]
    is_unique = role and roles.count(role) == 1
    return role if is_unique else f"{role or 'File'} {source_index + 1}"


def select_top_instances(
    evidence: Evidence, source_index: int, finding_index: int
) -> list[TopInstance]:
    """Return a source's top instances by descending score: the stored ones, if there are any."""
    stored_instances = [
        top_instance
        for top_instance in evidence.closeups
        if top_instance.finding == finding_index
        and evidence.part[top_instance.instance] == source_index
    ]
    if stored_instances:
        return stored_instances
    rows = np.flatnonzero(evidence.part == source_index)
    order = np.argsort(-evidence.score[rows, finding_index], kind="stable")
    return [TopInstance(finding_index, int(row)) for row in rows[order[:_TOP_INSTANCE_COUNT]]]
