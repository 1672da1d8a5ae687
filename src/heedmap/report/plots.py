"""Cohort-level plots, rendered as vector files for publication."""

import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from heedmap.data.history import HistoryRow
from heedmap.evaluation.curves import Curves
from heedmap.report.estimate_panel import MATPLOTLIB_STYLE, MAX_PLOTTED_FINDINGS, elide_label
from heedmap.results.store import ResultsInfo


class _CurveSpec(NamedTuple):
    curve_key: str
    x_label: str
    y_label: str
    metric_name: str
    metric_title: str


# Text remains editable, and the output is deterministic.
_EXPORT_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "heedmap", "pdf.fonttype": 42}
_METADATA_BY_FORMAT = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_COLORS = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
_REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "#94a3b8", "ls": "--", "lw": 0.8}
_AXES_INCHES = 3.0
_MARGIN_INCHES = 0.6
_CURVE_SPECS = {
    "roc": _CurveSpec("roc", "1 − specificity", "Sensitivity", "auroc", "AUROC"),
    "precision_recall": _CurveSpec(
        "precision", "Recall", "Precision", "average_precision", "Average precision"
    ),
    "calibration": _CurveSpec(
        "calibration",
        "Predicted probability",
        "Fraction of positives",
        "calibration_error",
        "Calibration error",
    ),
}


def render_plot_files(
    info: ResultsInfo, metrics: Mapping[str, Any], curves: Curves, file_formats: Sequence[str]
) -> dict[str, bytes]:
    """Return the content of each plot that applies to the task, by filename.

    `file_formats` may contain "svg" and "pdf".
    """
    contents_by_filename = {}
    with rc_context(MATPLOTLIB_STYLE | _EXPORT_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # SVG text is rendered with the viewer's fonts.
        for plot_name, draw_plot in _iter_plots(info, metrics, curves):
            figure = _create_figure(draw_plot)
            if metrics.get("in_sample"):
                figure.axes[0].set_title("In-sample: training cases", pad=2)
            for file_format in file_formats:
                buffer = io.BytesIO()
                metadata = _METADATA_BY_FORMAT[file_format]
                figure.savefig(buffer, format=file_format, metadata=metadata)
                contents_by_filename[f"{plot_name}.{file_format}"] = buffer.getvalue()
    return contents_by_filename


def _iter_plots(
    info: ResultsInfo, metrics: Mapping[str, Any], curves: Curves
) -> Iterator[tuple[str, Callable[[Axes], None]]]:
    metrics_by_finding = metrics["findings"]
    first_finding = info.findings[0]
    curves_by_finding = {
        finding: finding_curves
        for finding, finding_curves in zip(info.findings, curves, strict=True)
        if finding_curves
    }
    if info.task.estimate_kind == "probability" and curves_by_finding:
        findings_by_prevalence = sorted(
            curves_by_finding, key=lambda finding: -metrics_by_finding[finding]["positives"]
        )
        plotted_curves = {
            finding: finding_curves
            for finding, finding_curves in curves_by_finding.items()
            if finding in findings_by_prevalence[:MAX_PLOTTED_FINDINGS]
        }
        arguments = plotted_curves, metrics_by_finding, info.task.chance_level_findings
        for plot_name in _CURVE_SPECS:
            yield plot_name, partial(_draw_curves, plot_name, *arguments)
    elif curves_by_finding:
        points = np.array(curves_by_finding[first_finding]["scatter"])
        yield "scatter", partial(_draw_scatter_plot, first_finding, points)
    if "confusion" in metrics:
        counts = np.array(metrics["confusion"])
        yield "confusion", partial(_draw_confusion_matrix, info.findings, counts)
    if "risk_groups" in (first_metrics := metrics_by_finding[first_finding]):
        yield "survival", partial(_draw_kaplan_meier, info.task.target_columns[0], first_metrics)
    if info.history:
        yield "loss", partial(_draw_loss_curves, info.history, info.folds)


def _create_figure(draw_plot: Callable[[Axes], None]) -> Figure:
    """Draw a plot. Margins are estimated from label lengths: measuring text doubles the time."""
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    draw_plot(axes)
    legend = axes.get_legend()
    legend_texts = [*legend.get_texts(), legend.get_title()] if legend else []
    legend_width = max((0.5 + 0.07 * len(text.get_text()) for text in legend_texts), default=0)
    class_labels = axes.get_yticklabels() if axes.images else []
    label_width = max((0.075 * len(label.get_text()) for label in class_labels), default=0.1)
    left_margin = _MARGIN_INCHES + label_width
    right_margin = 0.25 + legend_width
    width = left_margin + _AXES_INCHES + right_margin
    height = left_margin + _AXES_INCHES + 0.15
    figure.set_size_inches(width, height)
    axes.set_position(
        (left_margin / width, left_margin / height, _AXES_INCHES / width, _AXES_INCHES / height)
    )
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _add_legend(axes: Axes, lines: list, labels: list[str], title: str | None = None) -> None:
    anchor: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.02, 1), "alignment": "left"}
    axes.legend(lines, labels, title=title, frameon=False, fontsize=8, borderaxespad=0, **anchor)


def _draw_curves(
    plot_name: str,
    curves_by_finding: Mapping[str, Any],
    metrics_by_finding: Mapping[str, Any],
    chance_level_findings: Sequence[str],
    axes: Axes,
) -> None:
    spec = _CURVE_SPECS[plot_name]
    lines, labels = [], []
    for color, (finding, curves) in zip(_COLORS, curves_by_finding.items(), strict=False):
        x, y, *counts = np.transpose(curves[spec.curve_key])  # Only calibration bins have counts.
        lines += axes.plot(x, y, color=color, lw=0.7 if counts else 1.3)
        if counts:
            axes.scatter(x, y, 4 + 50 * np.sqrt(counts[0] / counts[0].max()), color=color, lw=0)
        metric = metrics_by_finding[finding][spec.metric_name]
        estimate = "{value:.2f} ({low:.2f}–{high:.2f})".format(**metric)
        suffix = ", chance level" if finding in chance_level_findings else ""
        labels.append(f"{elide_label(finding)} {estimate}{suffix}")
    if plot_name != "precision_recall":
        axes.plot([0, 1], [0, 1], **_REFERENCE_LINE_STYLE)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xlabel=spec.x_label, ylabel=spec.y_label)
    _add_legend(axes, lines, labels, f"{spec.metric_title} (95% CI)")


def _draw_scatter_plot(target_name: str, points: np.ndarray, axes: Axes) -> None:
    axes.plot(*points.T, ".", color=_COLORS[0], alpha=0.4, markersize=4, markeredgewidth=0)
    limits = [points.min(), points.max()]
    axes.plot(limits, limits, **_REFERENCE_LINE_STYLE)
    axes.set(xlabel=elide_label(target_name), ylabel="Predicted value")


def _draw_confusion_matrix(class_names: Sequence[str], counts: np.ndarray, axes: Axes) -> None:
    row_fractions = counts / counts.sum(1, keepdims=True).clip(1)
    axes.imshow(row_fractions, "Blues", vmin=0, vmax=1, interpolation="none")
    font_size = min(9, 100 / len(class_names))
    min_labeled_count = 1 if len(class_names) > MAX_PLOTTED_FINDINGS else 0
    for row, column in np.argwhere(counts >= min_labeled_count).tolist():
        color = "white" if row_fractions[row, column] > 0.55 else "black"
        text = f"{counts[row, column]:,}"
        axes.text(column, row, text, ha="center", va="center", color=color, size=font_size)
    labels = [*map(elide_label, class_names)]
    axes.set_xticks(range(len(labels)), labels, rotation=90, size=font_size)
    axes.set_yticks(range(len(labels)), labels, size=font_size)
    axes.set(xlabel="Predicted class", ylabel="True class")


def _draw_kaplan_meier(time_column: str, metrics: Mapping[str, Any], axes: Axes) -> None:
    lines, labels = [], []
    for color, (name, group) in zip(_COLORS[1::-1], metrics["risk_groups"].items(), strict=True):
        lines += axes.step([0, *group["time"]], [1, *group["survival"]], where="post", color=color)
        labels.append(f"{name} risk: {group['patients']:,} patients, {group['events']:,} events")
    axes.set(xlim=(0, None), ylim=(0, 1.02))
    axes.set(xlabel=elide_label(time_column), ylabel="Survival probability")
    p_value = metrics["log_rank_p"]
    _add_legend(axes, lines, labels, None if p_value is None else f"Log-rank p = {p_value:.2g}")


def _draw_loss_curves(history: Sequence[HistoryRow], fold_names: Sequence[str], axes: Axes) -> None:
    lines = []
    for fold_index, color in enumerate(_COLORS[: len(fold_names)]):
        points = [(row.step, row.loss) for row in history if row.fold == fold_index]
        lines += axes.plot(*np.transpose(points), ".-", color=color, lw=1)
    axes.set(xlabel="Step", ylabel="Training loss")
    _add_legend(axes, lines, [*map(elide_label, fold_names[: len(lines)])])
