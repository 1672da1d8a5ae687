"""Base64 serialization of arrays and encoded images, for the report's scripts."""

import base64
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from heedmap.layouts.raster import Raster
from heedmap.report.color_scales import RELEVANCE_SCALE, ColorScale


def pack_bytes(content: bytes | None) -> str | None:
    return None if content is None else base64.b64encode(content).decode()


def pack_array(array: ArrayLike, dtype: str = "u1") -> str:
    """Return the array in row-major order as Base64 of little-endian `dtype`."""
    return base64.b64encode(np.asarray(array, f"<{dtype}").tobytes()).decode()


def pack_raster(raster: Raster) -> dict[str, Any]:
    return vars(raster) | {"cells": pack_array(raster.cells, "u2")}


def pack_relevance_map(values: np.ndarray | None) -> dict[str, Any] | None:
    """Quantize and pack a heatmap of shape (rows, columns), with values in [0, 1]."""
    if values is None:
        return None
    return {"shape": values.shape, "codes": pack_array(RELEVANCE_SCALE.to_codes(values))}


def pack_color_scale(scale: ColorScale) -> dict[str, Any]:
    return {
        "title": scale.title,
        "endLabels": scale.end_labels,
        "description": scale.description,
        "ticks": list(zip(scale.to_codes(scale.ticks).tolist(), scale.tick_labels, strict=True)),
        "zeroCode": int(scale.to_codes(0)),
        "values": pack_array(scale.values, "f4"),
        "colors": pack_array(scale.colors),
    }
