"""The matplotlib figure of one case: its estimates, and one row of heatmap panels per source."""

from collections.abc import Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from heedmap.data.bag import Preview
from heedmap.data.prediction import Evidence, Prediction
from heedmap.layouts import LAYOUTS, SliceLayout
from heedmap.layouts.raster import compute_source_extent, format_source_name, select_top_instances
from heedmap.report import panels
from heedmap.report.color_scales import RELEVANCE_SCALE, get_score_scale
from heedmap.report.estimate_panel import MATPLOTLIB_STYLE, MAX_PLOTTED_FINDINGS, draw_estimates
from heedmap.report.overlays import should_draw_peak, trace_region_contours
from heedmap.tasks import Task

_MAX_SOURCES = 4
_MAX_TOP_INSTANCES = 3


def draw_case_figure(
    task: Task, prediction: Prediction, previews: Sequence[Preview], finding_index: int
) -> Figure:
    """Draw a case's estimates, and one finding's heatmap if the evidence was stored.

    `previews` has one item per source, or is empty.
    """
    evidence = prediction.where
    finding = prediction.findings[finding_index]
    is_chance_level = finding in task.chance_level_findings
    title = f"{prediction.case}: {finding}"
    if prediction.unusual:
        title += " (out-of-distribution)"
    if is_chance_level:
        title += " (not better than chance in validation)"
    with rc_context(MATPLOTLIB_STYLE):  # type: ignore[arg-type]
        figure = Figure(layout="constrained")
        figure.suptitle(title, fontsize=11, fontweight="bold")
        if evidence is None:
            plotted_count = min(len(prediction.findings), MAX_PLOTTED_FINDINGS)
            figure.set_size_inches(5, 1.2 + 0.25 * plotted_count)
            draw_estimates(figure.subplots(), task, prediction, finding_index)
            return figure
        source_indices = _select_top_sources(evidence, finding_index)
        layouts = [LAYOUTS[geometry.kind] for geometry in evidence.geometry]
        has_only_images = all(
            layout.is_planar and not layout.top_instance_label for layout in layouts
        )
        column_widths = (3.8, 5.0 if has_only_images else 7.0)
        figure.set_size_inches(sum(column_widths), 0.3 + 4.2 * len(source_indices))
        left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=column_widths).flat
        draw_estimates(left.subplots(), task, prediction, finding_index)
        subfigures = right.subfigures(len(source_indices), squeeze=False).flat
        for source_index, subfigure in zip(source_indices, subfigures, strict=True):
            _draw_source(
                subfigure,
                prediction,
                source_index,
                finding_index,
                previews[source_index] if previews else Preview(),
                is_chance_level=is_chance_level,
            )
    return figure


def _select_top_sources(evidence: Evidence, finding_index: int) -> list[int]:
    """Return the indices of the sources with the highest maximum score, in ascending order."""
    max_scores = [
        evidence.score[evidence.part == source_index, finding_index].max()
        for source_index in range(len(evidence.geometry))
    ]
    return sorted(np.argsort(max_scores)[-_MAX_SOURCES:].tolist())


def _draw_source(
    subfigure: SubFigure,
    prediction: Prediction,
    source_index: int,
    finding_index: int,
    preview: Preview,
    *,
    is_chance_level: bool,
) -> None:
    evidence = prediction.where
    assert evidence
    peak = prediction.peaks[finding_index]
    geometry = evidence.geometry[source_index]
    layout = LAYOUTS[geometry.kind]
    scale = get_score_scale(prediction.findings[finding_index])
    has_peak = not is_chance_level and should_draw_peak(prediction, finding_index, source_index)

    titles = []
    if len(evidence.geometry) > 1 or geometry.role:
        titles.append(format_source_name(evidence, source_index))
    if has_peak:
        titles.append(f"+: peak (confidence {peak.confidence:.2f}); dashed: probable region")
    if titles:
        subfigure.suptitle(". ".join(titles), fontsize=9)

    top_instances = (
        select_top_instances(evidence, source_index, finding_index)[:_MAX_TOP_INSTANCES]
        if layout.top_instance_label
        else []
    )
    if layout.is_planar:
        ranked_tiles = [(rank, tile) for rank, tile in enumerate(top_instances, 1) if tile.picture]
        main_axes, thumbnail_axes = _create_axes(subfigure, len(ranked_tiles), is_horizontal=True)
        for axes, (rank, tile) in zip(thumbnail_axes, ranked_tiles, strict=True):
            panels.draw_top_instance(
                axes, tile.picture or b"", tile.map, RELEVANCE_SCALE, f"Tile {rank}"
            )
        if any(tile.map is not None for _, tile in ranked_tiles):
            panels.draw_colorbar(thumbnail_axes, RELEVANCE_SCALE, "Relevance", shrink=0.5)
        panels.draw_planar_heatmap(
            main_axes, evidence, source_index, finding_index, preview, top_instances, scale
        )
        axes_by_frame = {0: main_axes}
    else:
        instances_by_slice = {
            int(evidence.coords[top_instance.instance, 0]): top_instance.instance
            for top_instance in top_instances
            if preview.frames
        }
        main_axes, thumbnail_axes = _create_axes(
            subfigure, len(instances_by_slice), is_horizontal=False
        )
        axes_by_frame = dict(zip(instances_by_slice, thumbnail_axes, strict=True))
        heatmaps = SliceLayout().get_slice_heatmaps(evidence, finding_index)
        for slice_index, axes in axes_by_frame.items():
            heatmap = heatmaps[instances_by_slice[slice_index]]
            panels.draw_top_instance(
                axes, preview.frames[slice_index], heatmap, scale, f"Slice {slice_index}"
            )
        panels.draw_score_profile(main_axes, evidence, source_index, finding_index, scale)
    if axes_by_frame:
        panels.draw_colorbar([*axes_by_frame.values()], scale, "Score (0 = baseline)", shrink=0.7)

    if has_peak:
        width, height = extent = compute_source_extent(evidence, source_index)
        contours_by_frame = trace_region_contours(evidence, source_index, finding_index, extent)
        for frame_index, axes in axes_by_frame.items():
            is_peak_frame = layout.is_planar or frame_index == peak.slice
            position = (peak.x / width, peak.y / height) if is_peak_frame else None
            panels.draw_peak_marker(axes, position, contours_by_frame.get(frame_index, ()))


def _create_axes(
    subfigure: SubFigure, thumbnail_count: int, *, is_horizontal: bool
) -> tuple[Axes, list[Axes]]:
    """Return the main axes and the thumbnail axes: to its right if `is_horizontal`, else above."""
    if not thumbnail_count:
        return subfigure.subplots(), []
    if is_horizontal:
        main, thumbnails = subfigure.subfigures(1, 2, squeeze=False, width_ratios=(3, 1.2)).flat
        return main.subplots(), list(thumbnails.subplots(thumbnail_count, 1, squeeze=False).flat)
    thumbnails, main = subfigure.subfigures(2, 1, squeeze=False, height_ratios=(4, 3)).flat
    return main.subplots(), list(thumbnails.subplots(1, thumbnail_count, squeeze=False).flat)
