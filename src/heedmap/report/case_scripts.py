"""Serializes a case's previews and heatmaps for the report. Heatmaps are quantized to uint8.

The dictionary keys in this module are a stored format.
"""

from collections.abc import Sequence
from math import isnan
from pathlib import Path
from typing import Any

import numpy as np

from heedmap.data.bag import Preview
from heedmap.data.geometry import generate_slice_names
from heedmap.data.prediction import Evidence, Prediction, TopInstance
from heedmap.layouts import LAYOUTS, SliceLayout
from heedmap.layouts.raster import (
    build_raster,
    compute_source_extent,
    format_source_name,
    select_top_instances,
)
from heedmap.report.color_scales import LAYER_SCALES, SCORE_SCALE, get_layer_values
from heedmap.report.overlays import should_draw_peak, trace_region_contours
from heedmap.report.serialization import pack_array, pack_bytes, pack_raster, pack_relevance_map
from heedmap.results.previews import format_case_script, get_script_path
from heedmap.utils.files import write_file


def write_case_script(
    results_directory: Path, prediction: Prediction, previews: Sequence[Preview]
) -> None:
    """Write the script of a case that has evidence. `previews` has one item per source, or none."""
    evidence = prediction.where
    if evidence is None:
        return
    sources = [
        _serialize_source(prediction, evidence, source_index, preview)
        for source_index, preview in enumerate(previews or [Preview()] * len(evidence.geometry))
    ]
    path = results_directory / get_script_path(prediction.case)
    write_file(path, format_case_script(prediction.case, sources))


def _serialize_source(
    prediction: Prediction, evidence: Evidence, source_index: int, preview: Preview
) -> dict[str, Any]:
    """Serialize one source. "maps" holds color codes of shape (findings, instances) per layer."""
    geometry = evidence.geometry[source_index]
    layout = LAYOUTS[geometry.kind]
    rows = np.flatnonzero(evidence.part == source_index)
    source: dict[str, Any] = {
        "kind": geometry.kind,
        "role": format_source_name(evidence, source_index),
        "terms": [[covariate, terms.tolist()] for covariate, terms in evidence.terms.items()],
        "count": len(rows),
        "notes": geometry.notes,
        "frames": [pack_bytes(frame) for frame in preview.frames],
        "mask": pack_bytes(preview.tissue_mask),
        "regions": [(x, y, side, pack_bytes(jpeg)) for x, y, side, jpeg in preview.regions],
        "unit": geometry.unit,
        "maps": [
            pack_array(scale.to_codes(get_layer_values(evidence, scale)[rows]).T)
            for scale in LAYER_SCALES
        ],
    }
    if layout.is_planar:
        source |= {
            "raster": pack_raster(build_raster(evidence.coords[rows], geometry.step)),
            "size": compute_source_extent(evidence, source_index),
            "step": geometry.step,
            "mpp": geometry.mpp,
        }
    finding_indices = range(len(evidence.logit))
    source["peaks"] = [
        _serialize_peak(prediction, evidence, source_index, finding_index)
        for finding_index in finding_indices
    ]
    if slice_names := geometry.slice_names:
        slice_heatmaps = np.broadcast_arrays(
            *(
                heatmap
                for finding_index in finding_indices
                for heatmap in SliceLayout().get_slice_heatmaps(evidence, finding_index)
            )
        )
        heatmaps = np.reshape(slice_heatmaps, (len(finding_indices), -1, *slice_heatmaps[0].shape))
        source["planes"] = {
            "shape": heatmaps.shape[2:],
            "codes": pack_array(SCORE_SCALE.to_codes(heatmaps[:, rows])),
        }
        source["slices"] = evidence.coords[rows, 0].astype(int).tolist()
        # File names may identify patients and reports are shared, so only numeric names are stored.
        has_file_names = slice_names != generate_slice_names(len(slice_names))
        is_numeric = all(map(str.isdecimal, slice_names))
        source["names"] = slice_names if has_file_names and is_numeric else []
    if layout.top_instance_label or not layout.is_planar:
        source["top"] = [
            [
                _serialize_top_instance(evidence, rows, top_instance)
                for top_instance in select_top_instances(evidence, source_index, finding_index)
            ]
            for finding_index in finding_indices
        ]
    return source


def _serialize_peak(
    prediction: Prediction, evidence: Evidence, source_index: int, finding_index: int
) -> dict[str, Any] | None:
    """Serialize a finding's peak and its overlay, or return None if it is not in this source."""
    peak = prediction.peaks[finding_index]
    if peak.source != source_index or isnan(peak.confidence):
        return None
    fields = {name: value for name, value in peak._asdict().items() if not isnan(value)}
    if not should_draw_peak(prediction, finding_index, source_index):
        return fields
    extent = compute_source_extent(evidence, source_index)
    return fields | {
        "at": [peak.x / extent[0], peak.y / extent[1]],
        "region": trace_region_contours(evidence, source_index, finding_index, extent),
    }


def _serialize_top_instance(
    evidence: Evidence, source_rows: np.ndarray, top_instance: TopInstance
) -> dict[str, Any]:
    return {
        "index": int(np.searchsorted(source_rows, top_instance.instance)),
        "centre": evidence.coords[top_instance.instance].tolist(),
        "picture": pack_bytes(top_instance.picture),
        "map": pack_relevance_map(None if evidence.geometry[0].slice_names else top_instance.map),
    }
