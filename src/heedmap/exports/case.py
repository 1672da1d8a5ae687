"""The interface of export writers, and the heatmap operations that they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from heedmap.data.bag import Scan
from heedmap.data.case import Source
from heedmap.data.geometry import Geometry
from heedmap.data.prediction import Evidence, Prediction
from heedmap.data.specs import Preprocessing
from heedmap.io.discovery import find_cases
from heedmap.io.modalities import SERIES_WILDCARD
from heedmap.io.scans import open_scan
from heedmap.layouts import SliceLayout
from heedmap.layouts.raster import format_source_name
from heedmap.report.color_scales import OVERLAY_OPACITY, ColorScale
from heedmap.results.store import StoredResults
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import CaseError
from heedmap.utils.files import sanitize_component
from heedmap.utils.imaging import to_rgb

QUANTIZATION_STEP = 1 / 1024
QUANTIZATION_ZERO_POINT = 2**15
"""For a 16-bit value, `score = (value - QUANTIZATION_ZERO_POINT) * QUANTIZATION_STEP`."""


@dataclass(frozen=True)
class ExportedCase(Prediction):
    """The input of a `CaseWriter`: a `Prediction` with its evidence and provenance.

    Attributes:
        where: The per-instance evidence, which is never None here.
        results: The results directory that stores the prediction.
        sources: The case's sources, as recorded at prediction time.
    """

    where: Evidence
    results: StoredResults = field(kw_only=True)
    sources: Sequence[Source] = field(kw_only=True)

    def reopen_scan(self, source_index: int) -> tuple[Source, Scan]:
        """Reopen an image or a volume, using only the model's first CT window.

        Args:
            source_index: An index into `where.geometry`.

        Returns:
            The source and its opened scan.

        Raises:
            CaseError: If the scan is missing, or its geometry has changed since the prediction.
        """
        source = self.sources[min(source_index, len(self.sources) - 1)]
        stored_geometry = self.where.geometry[source_index]
        if source.format == "array" or not source.path.exists():
            raise CaseError(source.path, "the scan was not found. Restore it, or predict again.")
        if not source.name:  # Migrated results have a path but no discovered source.
            cases = find_cases(
                [source.path],
                is_root_volume_allowed=bool(stored_geometry.slice_names),
                sequence=SERIES_WILDCARD,
                series_rules=1,
            )[0]
            source = next((candidate for case in cases for candidate in case.sources), source)
        windows = tuple((center, width) for center, width in self.results.info.windows[:1])
        scan = open_scan(source, Preprocessing(windows))
        if not _is_same_geometry(scan.geometry, stored_geometry):
            raise CaseError(
                source.path,
                "the scan's geometry has changed since prediction. Run predict again.",
            )
        return source, scan


type CaseWriter = Callable[[ExportedCase, Path], list[Path]]
"""A function that exports one case. Register it in `EXPORT_FORMATS`.

Args:
    case: The case to export.
    output_directory: The directory that must contain every written file. Case ids and finding
        names are user input, so derive paths from them with `build_safe_path`.

Returns:
    The path of each written file, starting with `output_directory`.

Raises:
    CaseError: If this case cannot be exported. It is listed in `failed.csv`, its files are
        discarded, and the export continues with the next case.
"""


def _is_same_geometry(actual: Geometry, expected: Geometry) -> bool:
    if (actual.size, actual.slice_names) != (expected.size, expected.slice_names):
        return False
    if not (actual.grid and expected.grid):
        return True
    return np.allclose(actual.grid.affine, expected.grid.affine, atol=0.01)


def build_file_stem(case: ExportedCase, finding_index: int, source_index: int) -> str:
    """Return `CASE/FINDING`, plus the source's role or, among several, its 1-based index."""
    evidence, name = case.where, case.findings[finding_index]
    if evidence.geometry[source_index].role:
        name += f".{format_source_name(evidence, source_index)}"
    elif len(evidence.geometry) > 1:
        name += f".{source_index + 1}"
    return f"{case.case}/{sanitize_component(name)}"


def extract_frame_heatmaps(
    evidence: Evidence, finding_index: int, source_index: int
) -> list[NDArray]:
    """Return a (rows, columns) grid of scores for an image, or one for each slice of a volume."""
    rows = np.flatnonzero(evidence.part == source_index)
    if evidence.geometry[source_index].slice_names:
        heatmaps = SliceLayout().get_slice_heatmaps(evidence, finding_index)
        return [heatmaps[row] for row in rows.tolist()]
    return [evidence.score[rows, finding_index].reshape(round(len(rows) ** 0.5), -1)]


def quantize_scores(scores: NDArray) -> NDArray[np.uint16]:
    values = np.rint(scores / QUANTIZATION_STEP + QUANTIZATION_ZERO_POINT)
    return values.clip(0, 2**16 - 1).astype(np.uint16)


def render_overlay(image: ImageArray, scores: NDArray, scale: ColorScale) -> ImageArray:
    """Blend `scores` of shape (height, width) onto `image`, and return (height, width, 3) RGB."""
    rgba = scale.colors[scale.to_codes(scores)]
    alpha = rgba[..., 3].astype(np.float32) * (OVERLAY_OPACITY / 255)
    rgb = np.ascontiguousarray(rgba[..., :3])
    return np.asarray(cv2.blendLinear(to_rgb(image), rgb, 1 - alpha, alpha))
