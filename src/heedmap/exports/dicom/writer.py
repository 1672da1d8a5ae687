"""Selection of the DICOM series that each source and finding get."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from heedmap.data.bag import Scan
from heedmap.exports.case import ExportedCase, build_file_stem, extract_frame_heatmaps
from heedmap.exports.dicom.captures import build_overlay_capture, build_score_capture
from heedmap.exports.dicom.parametric_maps import build_resampled_map, build_slice_map
from heedmap.exports.dicom.series import SeriesFactory
from heedmap.exports.dicom.source_frames import SourceFrame, read_source_frames
from heedmap.io.library_settings import suppress_pydicom_warnings
from heedmap.io.readers.dicom.series import compute_orientation_indices
from heedmap.layouts import SliceLayout
from heedmap.utils.errors import CaseError
from heedmap.utils.files import build_safe_path, write_atomically
from heedmap.utils.imaging import create_temporary_memmap, to_rgb, upsample_heatmap


def write_dicom(case: ExportedCase, output_directory: Path) -> list[Path]:
    """Write each finding's `CASE/FINDING.map.dcm`, and color secondary captures in `CASE/FINDING/`.

    Frames without patient coordinates, such as those of a cine loop, get only captures. Captures
    are large, so they are written only for the top-ranked finding and for findings whose call is
    not negative.
    """
    for geometry in case.where.geometry:
        if geometry.kind in ("slide", "features"):
            raise CaseError(
                None,
                "--to dicom: expected an image or a volume, got a source of kind "
                f'"{geometry.kind}". Use --to qupath for slides.',
            )
    paths = []
    with suppress_pydicom_warnings:
        for stem, dataset in _iter_datasets(case):
            path = output_directory / build_safe_path(stem, ".dcm")
            with write_atomically(path) as temporary_path:
                dataset.save_as(temporary_path, enforce_file_format=True)
            paths.append(path)
    return paths


def _iter_datasets(case: ExportedCase) -> Iterator[tuple[str, Dataset]]:
    """Yield `(file_stem, dataset)` for each file of the case."""
    factory = SeriesFactory(case)
    for source_index, geometry in enumerate(case.where.geometry):
        source, scan = case.reopen_scan(source_index)
        frames = read_source_frames(source)
        images = _read_stored_images(scan)
        assert len(images) == len(frames)
        for finding_index in range(len(case.findings)):
            stem = build_file_stem(case, finding_index, source_index)
            scores = _render_stored_scores(case, finding_index, source_index)
            if frames[0].plane.position:
                slabs = _group_by_orientation(frames)
                for slab_number, indices in enumerate(slabs, 1):
                    series = factory.create_series("map", finding_index, frames[0])
                    dataset = build_slice_map(series, [frames[i] for i in indices], scores[indices])
                    yield f"{stem}.map.{slab_number}" if len(slabs) > 1 else f"{stem}.map", dataset
                if geometry.grid and geometry.grid.positions:
                    series = factory.create_series("resampled map", finding_index, frames[0])
                    dataset = build_resampled_map(series, frames, scores, geometry.grid)
                    yield f"{stem}.map.resampled", dataset
            elif len(frames) == 1:
                series = factory.create_series("map", finding_index, frames[0])
                yield f"{stem}.map", build_score_capture(series, frames[0], scores[0])
            if finding_index in case.reported_finding_indices:
                series = factory.create_series("overlay", finding_index, frames[0])
                for index, frame in enumerate(frames):
                    capture = build_overlay_capture(
                        series, index, frame, images[index], scores[index]
                    )
                    yield f"{stem}/{index:04}", capture


def _group_by_orientation(frames: list[SourceFrame]) -> list[NDArray[np.intp]]:
    """Return the frame indices of each slab, in ascending order along that slab's normal."""
    slab_indices = compute_orientation_indices([frame.plane for frame in frames])
    order = np.argsort([frame.location for frame in frames], kind="stable")
    return [order[slab_indices[order] == index] for index in range(slab_indices.max() + 1)]


def _render_stored_scores(case: ExportedCase, finding_index: int, source_index: int) -> NDArray:
    """Return (frames, rows, columns) in the files' orientation."""
    geometry = case.where.geometry[source_index]
    if geometry.slice_names:
        return SliceLayout().render_heatmap_volume(case.where, finding_index, source_index).T
    (heatmap,) = extract_frame_heatmaps(case.where, finding_index, source_index)
    return upsample_heatmap(heatmap, geometry.size[::-1])[None]


def _read_stored_images(scan: Scan) -> NDArray[np.uint8]:
    """Return (frames, rows, columns, 3) in the files' orientation, which a PACS displays."""
    frames = (to_rgb(np.asarray(scan.read_frame(index))) for index in range(len(scan.coords)))
    if not (grid := scan.geometry.grid):
        return np.stack(list(frames))
    stored_frames = create_temporary_memmap((*grid.shape[::-1], 3), np.uint8)
    for index, frame in enumerate(frames):
        for channel in range(3):
            grid.to_display_orientation(stored_frames[..., channel].T)[index] = frame[..., channel]
    return stored_frames
