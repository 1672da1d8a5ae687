"""Combines the template, the stylesheet, the scripts and the data into one HTML file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from numpy.typing import ArrayLike

from heedmap import __version__
from heedmap.evaluation.metrics import METRICS
from heedmap.report.color_scales import (
    NORMAL_CLASS_SCALE,
    OVERLAY_OPACITY,
    RELEVANCE_SCALE,
    ColorScale,
)
from heedmap.report.serialization import pack_array, pack_color_scale
from heedmap.report.terminal import BASELINE_TITLES

# In load order: the top-level statements of a script may use only the scripts before it.
_SCRIPT_NAMES = (
    "dom",
    "cohort",
    "url_state",
    "annotation_store",
    "plots",
    "metrics",
    "table",
    "audit",
    "heatmaps",
    "viewport",
    "profile",
    "tiles",
    "views",
    "annotation_editor",
    "case_summary",
    "case",
    "main",
)
_DTYPES_BY_FIELD = {
    "estimates": "f4",
    "low": "f4",
    "high": "f4",
    "calls": "u1",
    "labels": "u1",
    "folds": "u2",
}


@dataclass(frozen=True)
class CohortView:
    """The page's data: one row per case, or per case and split if test sets overlap.

    The scripts read these fields by name from `data`. A plain classifier has no task, intervals,
    calls, labels or metrics.

    Attributes:
        script_paths: Each row's case script, or "" if it has none.
        estimates, low, high: Point estimates and interval bounds, (rows, findings).
        estimate_title: What `estimates` holds: "Probability", "Logit", or the name of a value.
        task: `Task.report_view`, or None for a plain classifier.
        is_normal_class: Per finding, whether it is the no-finding class.
        target_texts: For regression and survival, each row's formatted targets.
        calls, labels: (rows, findings), indices into `CALLS` and `LABELS` in `cohort.js`.
        folds: (rows,), indices into `thresholds`, and into `splits` if there are several.
        thresholds: (folds, findings).
        ood_case_ids: The out-of-distribution cases.
        training_case_ids: The cases that are in the model's training set.
        finding_indices_by_row: Each row's findings, if rows have only a subset of `findings`.
        editor_data: The result of `build_editor_data`, or None to disable annotation.
        validation_metrics: The model's validation metrics, if these cases are not its validation.
        mask_contours: (case ID, finding index, frame index, contour) for the annotated masks.
        is_chance_level: Per finding, whether it was not better than chance in validation.
        audit, audit_lines: The result of each check, as in `metrics.json` and as text.
        splits: Metrics and curves, for the entire cohort or per split.
    """

    findings: Sequence[str]
    case_ids: Sequence[str]
    script_paths: Sequence[str]
    estimates: ArrayLike
    is_exclusive: bool
    estimate_title: str = "Probability"
    task: str | None = None
    is_normal_class: Sequence[bool] = ()
    target_texts: Sequence[str] = ()
    low: ArrayLike = ()
    high: ArrayLike = ()
    calls: ArrayLike = ()
    labels: ArrayLike = ()
    folds: ArrayLike = ()
    thresholds: Sequence[Sequence[float]] = ()
    ood_case_ids: Sequence[str] = ()
    training_case_ids: Sequence[str] = ()
    kind: str = "image"
    is_validation: bool = False
    finding_indices_by_row: Sequence[Sequence[int]] = ()
    editor_data: dict[str, Any] | None = None
    validation_metrics: dict[str, Any] | None = None
    mask_contours: Sequence[tuple[str, int, int, list[list[float]]]] = ()
    is_chance_level: Sequence[bool] = ()
    audit: Mapping[str, list] = field(default_factory=dict)
    audit_lines: Mapping[str, list[str]] = field(default_factory=dict)
    splits: Sequence[dict[str, Any]] = ()


def render_page(
    cohort: CohortView,
    layer_scales: Sequence[ColorScale],
    *,
    title: str,
    summary_items: Sequence[str] = (),
    notes: Sequence[str] = (),
    failures: Sequence[tuple[str, str]] = (),
    methods_text: str = "",
    case_scripts: Sequence[str] | None = None,
) -> str:
    """Return the HTML of a report.

    Args:
        layer_scales: The color scale of each heatmap layer, in the order of a source's "maps".
        summary_items: Short phrases to list under the title.
        failures: (case ID, reason) for each case without a prediction.
        case_scripts: Scripts to embed, which makes the page self-contained. If None, the page
            loads them on demand from `cohort.script_paths`.
    """
    packed_arrays = {
        name: pack_array(getattr(cohort, name), dtype) for name, dtype in _DTYPES_BY_FIELD.items()
    }
    settings = {
        "layer_scales": list(map(pack_color_scale, layer_scales)),
        "relevance_scale": pack_color_scale(RELEVANCE_SCALE),
        "normal_class_scale": pack_color_scale(NORMAL_CLASS_SCALE),
        "is_standalone": case_scripts is not None,
        "baseline_titles": BASELINE_TITLES,
        "metric_specs": [
            (spec.name, spec.title, spec.description, spec.is_shown_by_default)
            for spec in METRICS.values()
        ],
    }
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.from_string(read_asset("index.html")).render(
        data=vars(cohort) | packed_arrays | settings,
        title=title,
        summary_items=summary_items,
        notes=notes,
        failures=failures,
        methods_text=methods_text,
        case_scripts=list(case_scripts or ()),
        opacity=OVERLAY_OPACITY,
        version=__version__,
        style=read_asset("style.css"),
        scripts=[read_asset(f"{name}.js") for name in _SCRIPT_NAMES],
    )


def read_asset(filename: str) -> str:
    return (files("heedmap.report") / "page" / filename).read_text(encoding="utf-8")
