"""Export of overlays and 16-bit score maps as PNG files, at the size of the source."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from heedmap.exports.case import (
    ExportedCase,
    build_file_stem,
    extract_frame_heatmaps,
    quantize_scores,
    render_overlay,
)
from heedmap.layouts.raster import build_raster, compute_source_extent
from heedmap.report.color_scales import get_score_scale
from heedmap.results.previews import read_previews
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import CaseError
from heedmap.utils.files import build_safe_path, write_file
from heedmap.utils.imaging import compress_image, resize_image, upsample_heatmap

_BLANK_OVERVIEW_SIZE = 2048

ExportedFrame = tuple[str, ImageArray, list[NDArray]]
"""`(stem_suffix, image, heatmaps)`, with one heatmap of the image's size per finding."""


def write_png(case: ExportedCase, output_directory: Path) -> list[Path]:
    """Write `CASE/FINDING.overlay.png` and `.map.png`; for slices, `CASE/FINDING/N.overlay.png`."""
    paths = []
    for source_index, geometry in enumerate(case.where.geometry):
        if geometry.kind == "features":
            raise CaseError(
                None, "--to png: expected coordinates to draw a heatmap, got features without any."
            )
        iter_frames = _iter_slide_frames if geometry.kind == "slide" else _iter_scan_frames
        for stem_suffix, image, heatmaps in iter_frames(case, source_index):
            for finding_index, heatmap in enumerate(heatmaps):
                stem = build_file_stem(case, finding_index, source_index) + stem_suffix
                overlay = render_overlay(
                    image, heatmap, get_score_scale(case.findings[finding_index])
                )
                outputs = ((".overlay.png", overlay), (".map.png", quantize_scores(heatmap)))
                for extension, pixels in outputs:
                    path = output_directory / build_safe_path(stem, extension)
                    write_file(path, compress_image(pixels, ".png"))  # type: ignore[arg-type]
                    paths.append(path)
    return paths


def _iter_scan_frames(case: ExportedCase, source_index: int) -> Iterator[ExportedFrame]:
    geometry = case.where.geometry[source_index]
    try:
        read_frame: Callable[[int], ImageArray | None] = case.reopen_scan(source_index)[
            1
        ].read_frame
    except CaseError:  # Fall back to the report's preview, which shows the predicted scan.
        read_frame = _create_preview_reader(case, source_index)
    heatmaps_per_finding = [
        extract_frame_heatmaps(case.where, finding_index, source_index)
        for finding_index in range(len(case.findings))
    ]
    for frame_index, heatmaps in enumerate(zip(*heatmaps_per_finding, strict=True)):
        image = read_frame(frame_index)
        if image is None:
            raise CaseError(None, "neither the scan nor its preview is available. Predict again.")
        width, height = geometry.size
        stem_suffix = f"/{frame_index:04}" if geometry.slice_names else ""
        upsampled_heatmaps = [upsample_heatmap(heatmap, (height, width)) for heatmap in heatmaps]
        yield stem_suffix, resize_image(image, width, height), upsampled_heatmaps


def _iter_slide_frames(case: ExportedCase, source_index: int) -> Iterator[ExportedFrame]:
    """Yield one frame at the size of the slide's overview. Pixels outside all tiles score -inf."""
    evidence = case.where
    slide_size = np.array(compute_source_extent(evidence, source_index))
    is_in_source = evidence.part == source_index
    image = _create_preview_reader(case, source_index)(0)
    if image is None:
        height, width = np.ceil(slide_size[::-1] * _BLANK_OVERVIEW_SIZE / slide_size.max()).astype(
            int
        )
        image = np.full((height, width, 3), 255, np.uint8)
    raster = build_raster(evidence.coords[is_in_source], evidence.geometry[source_index].step)
    box_start, box_end = np.reshape(raster.box, (2, 2))

    def map_pixels_to_cells(axis: int, pixel_count: int, cell_count: int) -> NDArray:
        """Return each pixel's cell index. Both -1 and `cell_count` index the padding."""
        positions = (np.arange(pixel_count) + 0.5) / pixel_count * slide_size[axis]
        fractions = (positions - box_start[axis]) / (box_end[axis] - box_start[axis])
        return np.floor(fractions * cell_count).clip(-1, cell_count).astype(int)

    columns = map_pixels_to_cells(0, image.shape[1], raster.shape[1])
    rows = map_pixels_to_cells(1, image.shape[0], raster.shape[0])
    grids = (raster.rasterize_maximum(scores, -np.inf) for scores in evidence.score[is_in_source].T)
    padded_grids = (np.pad(grid, (0, 1), constant_values=-np.inf) for grid in grids)
    yield "", image, [grid[np.ix_(rows, columns)] for grid in padded_grids]


def _create_preview_reader(
    case: ExportedCase, source_index: int
) -> Callable[[int], ImageArray | None]:
    previews = read_previews(case.results.folder, case.case)
    frames = previews[source_index].frames if previews else ()

    def read_frame(index: int) -> ImageArray | None:
        return np.asarray(Image.open(io.BytesIO(frames[index]))) if index < len(frames) else None

    return read_frame
