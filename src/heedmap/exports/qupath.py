"""Export of a slide's evidence as GeoJSON tiles for QuPath."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heedmap.data.prediction import Evidence
from heedmap.exports.case import ExportedCase
from heedmap.layouts import TileLayout
from heedmap.utils.files import build_safe_path, write_atomically

_MEASUREMENTS = ("score", "evidence", "attention", "attention_sd")
_TILES_PER_CHUNK = 4096


def write_qupath(case: ExportedCase, output_directory: Path) -> list[Path]:
    """Write `CASE.geojson`, or for several slides `CASE/1.geojson` and so on, in source order.

    Each tile has the measurements `score`, `evidence`, `attention` and `attention_sd` for each
    finding. All but the score are multiplied by the case's tile count, so that their scale is
    comparable between cases.
    """
    evidence = case.where
    template = _build_tile_template(case.findings)
    paths = []
    for source_index in range(len(evidence.geometry)):
        stem = case.case if len(evidence.geometry) == 1 else f"{case.case}/{source_index + 1}"
        path = output_directory / build_safe_path(stem, ".geojson")
        with (
            write_atomically(path) as temporary_path,
            temporary_path.open("w", encoding="utf-8") as file,
        ):
            file.write('{"type":"FeatureCollection","features":[')
            for chunk_index, chunk in enumerate(_iter_tile_values(evidence, source_index)):
                file.write(",\n" if chunk_index else "\n")
                file.write(",\n".join(template % tuple(row) for row in chunk.tolist()))
            file.write("\n]}\n")
        paths.append(path)
    return paths


def _build_tile_template(findings: tuple[str, ...]) -> str:
    """Return a printf-style template of one tile's JSON, which avoids a dict per tile."""
    keys = (json.dumps(f"{finding} {name}") for name in _MEASUREMENTS for finding in findings)
    measurements = ",".join(key.replace("%", "%%") + ":%.5g" for key in keys)
    ring = ",".join(["[%d,%d]"] * 5)
    return (
        f'{{"type":"Feature","geometry":{{"type":"Polygon","coordinates":[[{ring}]]}},'
        f'"properties":{{"objectType":"tile","measurements":{{{measurements}}}}}}}'
    )


def _iter_tile_values(evidence: Evidence, source_index: int) -> Iterator[NDArray[np.float64]]:
    """Yield chunks with one row of template values per tile: a closed ring, then measurements."""
    geometry = evidence.geometry[source_index]
    tile_indices = np.flatnonzero(evidence.part == source_index)
    case_tile_count = len(evidence.part)
    centers = TileLayout().to_bounds_coords(geometry, evidence.coords)
    half_step = np.array(geometry.step) / 2
    corner_offsets = half_step * [[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]]
    for start in range(0, len(tile_indices), _TILES_PER_CHUNK):
        rows = tile_indices[start : start + _TILES_PER_CHUNK]
        rings = np.round(centers[rows, None] + corner_offsets).reshape(len(rows), -1)
        scaled_values = (
            getattr(evidence, name)[rows] * case_tile_count for name in _MEASUREMENTS[1:]
        )
        yield np.hstack([rings, evidence.score[rows], *scaled_values])
