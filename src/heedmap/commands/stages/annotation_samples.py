"""The stage of `inspect` that reads the annotations, and draws a few on their cases."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from math import ceil

import numpy as np

from heedmap.annotations.annotations import FindingAnnotations, count_frames_per_source
from heedmap.annotations.drawing import draw_annotations, select_annotated_frame
from heedmap.annotations.loading import read_annotations, validate_annotation_options
from heedmap.annotations.tables import ANY_FINDING
from heedmap.data.case import Case, Source
from heedmap.data.geometry import Geometry
from heedmap.data.specs import Preprocessing
from heedmap.dataset.manifest import Manifest
from heedmap.io.readers.features.instances import open_source_slide, read_features
from heedmap.io.scans import open_scan
from heedmap.io.volumes import select_evenly_spaced_indices
from heedmap.options import AnnotationOptions
from heedmap.report.contact_sheet import Thumbnail
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import AllCasesFailedError, CaseError, Failure, HeedmapError
from heedmap.utils.imaging import resize_image
from heedmap.utils.progress import log
from heedmap.utils.text import format_count

_SAMPLE_COUNT = 6
_THUMBNAIL_SIZE = 256


class _LazyGeometries(Mapping[Case, Sequence[Geometry]]):
    """Opens a case on its first lookup, so that unannotated cases are not decoded.

    Attributes:
        failures: The cases that could not be opened. Their geometries are ().
    """

    def __init__(self, cases: Sequence[Case], preprocessing: Preprocessing) -> None:
        self._cases = cases
        self._preprocessing = preprocessing
        self._geometries_by_id: dict[str, list[Geometry]] = {}
        self.failures: list[Failure] = []

    def __getitem__(self, case: Case) -> Sequence[Geometry]:
        if case.id not in self._geometries_by_id:
            try:
                geometries = list(chain.from_iterable(map(self._read_geometries, case.sources)))
            except CaseError as error:
                geometries = []
                self.failures.append(error.to_failure(case.id))
            self._geometries_by_id[case.id] = geometries
        return self._geometries_by_id[case.id]

    def __iter__(self) -> Iterator[Case]:
        return iter(self._cases)

    def __len__(self) -> int:
        return len(self._cases)

    def _read_geometries(self, source: Source) -> Sequence[Geometry]:
        if source.kind == "features":
            return read_features(source).geometries
        return [open_scan(source, self._preprocessing).geometry]


def sample_annotations(
    manifest: Manifest,
    options: AnnotationOptions,
    preprocessing: Preprocessing,
    encoding: str | None,
) -> tuple[list[Thumbnail], list[Failure]]:
    """Read and check all annotations as `train` does, and log their number per finding.

    Returns:
        Thumbnails of a few annotated cases, alternating between findings, and the cases that could
        not be read.
    """
    validate_annotation_options(options, manifest, encoding)
    task = manifest.task
    if options.slices is not None and not task.findings:
        raise HeedmapError("--slices: expected --labels, which names the findings, got none.")
    geometries = _LazyGeometries(manifest.cases, preprocessing)
    if not any(geometries.values()):
        raise AllCasesFailedError(geometries.failures)
    targets_by_id = dict(zip(manifest.ids, manifest.targets, strict=True))
    annotations = read_annotations(options, geometries, task, targets_by_id, encoding)
    presence_mask = (
        task.get_presence_mask(manifest.targets)
        if task.findings
        else np.ones((len(manifest.cases), 1), bool)
    )
    samples_by_finding = defaultdict(list)
    for column, finding in enumerate(task.findings or [ANY_FINDING]):
        for row in np.flatnonzero(presence_mask[:, column]):
            case = manifest.cases[row]
            if (entry := annotations.get_finding_annotations(case.id, finding)) and geometries[
                case
            ]:
                samples_by_finding[finding].append((case, finding, entry))
    _log_annotation_counts({name: len(samples) for name, samples in samples_by_finding.items()})
    count_per_finding = ceil(_SAMPLE_COUNT / len(samples_by_finding))
    selections = [
        [samples[index] for index in select_evenly_spaced_indices(len(samples), count_per_finding)]
        for samples in samples_by_finding.values()
    ]
    thumbnails, failures = [], geometries.failures
    for case, finding, entry in [*filter(None, chain(*zip_longest(*selections)))][:_SAMPLE_COUNT]:
        try:
            if thumbnail := _draw_case(case, finding, entry, geometries[case], preprocessing):
                thumbnails.append(thumbnail)
        except CaseError as error:
            failures.append(error.to_failure(case.id))
    return thumbnails, failures


def _log_annotation_counts(counts_by_finding: Mapping[str, int]) -> None:
    if not counts_by_finding:
        raise HeedmapError(
            "expected an annotation of a finding that its case is labeled with, got none. "
            "Check the annotations against the labels."
        )
    counts = (
        format_count(count, "case") + ("" if finding == ANY_FINDING else f" of {finding}")
        for finding, count in counts_by_finding.items()
    )
    log.info(f"Annotated: {', '.join(counts)}.")


def _draw_case(
    case: Case,
    finding: str,
    annotations: FindingAnnotations,
    geometries: Sequence[Geometry],
    preprocessing: Preprocessing,
) -> Thumbnail | None:
    """Return None for features, unless their slide is available."""
    source_index, index = select_annotated_frame(annotations, geometries)
    geometry = geometries[source_index]
    if len(geometries) != len(case.sources):
        return None
    image = _read_whole_frame(case.sources[source_index], geometry, index, preprocessing)
    if image is None:
        return None
    width, height = np.multiply(image.shape[1::-1], _THUMBNAIL_SIZE / max(image.shape[:2]))
    image = resize_image(image, max(1, round(width)), max(1, round(height)))
    frame_index = sum(count_frames_per_source(geometries[:source_index])) + index
    caption = f"Slice {index}, {finding}" if geometry.slice_names else finding
    return Thumbnail(case.id, caption, draw_annotations(image, annotations, geometry, frame_index))


def _read_whole_frame(
    source: Source, geometry: Geometry, index: int, preprocessing: Preprocessing
) -> ImageArray | None:
    if slide := open_source_slide(source, geometry):
        return slide.read_overview(_THUMBNAIL_SIZE)[0]
    if source.kind in ("features", "slide"):
        return None
    return open_scan(source, preprocessing).read_frame(index)
