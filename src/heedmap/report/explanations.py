"""Renders a plain classifier's explanations with the same template as the report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heedmap.attribution.explanation import Explanation
from heedmap.layouts.raster import build_raster
from heedmap.report.color_scales import RELEVANCE_SCALE
from heedmap.report.pages import CohortView, render_page
from heedmap.report.serialization import pack_array, pack_bytes, pack_raster
from heedmap.results.previews import format_case_script
from heedmap.utils.errors import Failure
from heedmap.utils.imaging import compress_image, resize_to_fit

_MAX_PREVIEW_SIZE = 1024
_LOGITS_NOTE = (
    "The values are logits, because the model does not specify whether its classes are mutually "
    "exclusive. For probabilities, add --activation softmax or --activation sigmoid."
)
_CROP_NOTE = "The model's preprocessing crops the image: the dimmed area is not part of its input."


def render_explanation_page(
    explanations: Mapping[str, Explanation], failures: Sequence[Failure], *, model_name: str
) -> str:
    """Return a self-contained page. `explanations` is keyed by case ID, and targets may differ."""
    first_explanation = next(iter(explanations.values()))
    all_targets = sorted(
        {target for explanation in explanations.values() for target in explanation.target_indices}
    )
    scores = [
        explanation.logits if explanation.probabilities is None else explanation.probabilities
        for explanation in explanations.values()
    ]
    cohort = CohortView(
        findings=[first_explanation.labels[target] for target in all_targets],
        case_ids=list(explanations),
        script_paths=[""] * len(explanations),
        estimates=np.array(scores)[:, all_targets],
        is_exclusive=True,
        estimate_title="Logit" if first_explanation.probabilities is None else "Probability",
        finding_indices_by_row=[
            [*map(all_targets.index, explanation.target_indices)]
            for explanation in explanations.values()
        ],
    )
    case_scripts = [
        format_case_script(case_id, [_serialize_source(explanation, all_targets)])
        for case_id, explanation in explanations.items()
    ]
    title = f"{model_name}: {first_explanation.method}"
    return render_page(
        cohort, [RELEVANCE_SCALE], title=title, failures=failures, case_scripts=case_scripts
    )


def _serialize_source(explanation: Explanation, all_targets: list[int]) -> dict[str, Any]:
    left, top, right, bottom = explanation.crop_box
    height, width = explanation.image.shape[:2]
    row_count, column_count = explanation.heatmaps.shape[1:]
    step = [(right - left) / column_count, (bottom - top) / row_count]
    grid_coords = np.indices((row_count, column_count)).reshape(2, -1)[::-1].T
    patch_centers = (grid_coords + 0.5) * step + np.array([left, top])
    heatmaps = np.zeros((len(all_targets), row_count, column_count), np.float32)
    heatmaps[[*map(all_targets.index, explanation.target_indices)]] = explanation.heatmaps
    notes = [_LOGITS_NOTE] if explanation.probabilities is None else []
    if (right - left) * (bottom - top) < 0.99 * width * height:
        notes.append(_CROP_NOTE)
    return {
        "kind": "image",
        "count": len(patch_centers),
        "notes": notes,
        "frames": [pack_bytes(compress_image(_render_preview(explanation)))],
        "maps": [pack_array(RELEVANCE_SCALE.to_codes(heatmaps))],
        "raster": pack_raster(build_raster(patch_centers, step)),
        "size": [width, height],
    }


def _render_preview(explanation: Explanation) -> np.ndarray:
    """Return the downscaled image, dimmed outside the crop box."""
    image = resize_to_fit(explanation.image, _MAX_PREVIEW_SIZE)
    scale = image.shape[1] / explanation.image.shape[1]
    left, top, right, bottom = (round(edge * scale) for edge in explanation.crop_box)
    preview = image // 3
    preview[top:bottom, left:right] = image[top:bottom, left:right]
    return preview
