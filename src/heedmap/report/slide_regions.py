"""High-resolution slide regions for the report, centered on the top-scoring tiles."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np

from heedmap.data.bag import Preview
from heedmap.data.case import Case
from heedmap.data.prediction import Prediction
from heedmap.io.readers.features.instances import open_source_slide
from heedmap.utils.errors import CaseError
from heedmap.utils.imaging import compress_image

_MAX_BYTES_PER_CASE = 1_500_000
_MAX_REGIONS_PER_CASE = 8
_REGION_SIDE_TILES = 5
_MAX_REGION_SIDE_PIXELS = 1120
_MAX_CANDIDATES_PER_FINDING = 200


def add_slide_regions(
    case: Case, prediction: Prediction, previews: Sequence[Preview]
) -> list[Preview]:
    """Return `previews` with regions added for each readable slide, regardless of the calls."""
    evidence = prediction.where
    previews = list(previews)
    if not evidence or len(case.sources) != len(evidence.geometry):
        return previews
    slides = [
        open_source_slide(source, geometry)
        for source, geometry in zip(case.sources, evidence.geometry, strict=True)
    ]
    if not any(slides):
        return previews
    remaining_bytes = _MAX_BYTES_PER_CASE
    read_count = 0
    for instance in _iter_top_instances(prediction):
        source_index = int(evidence.part[instance])
        center = evidence.coords[instance]
        side = _REGION_SIDE_TILES * evidence.geometry[source_index].step[0]
        regions = previews[source_index].regions
        max_offset = (_REGION_SIDE_TILES - 1) / _REGION_SIDE_TILES * side / 2
        is_covered = any(np.abs(center - (x, y)).max() < max_offset for x, y, *_ in regions)
        if is_covered or not (slide := slides[source_index]):
            continue
        image = None
        with suppress(CaseError):  # The slide became unreadable after feature extraction.
            image = slide.read_tile(center, side, min(round(side), _MAX_REGION_SIDE_PIXELS))
        if image is not None:
            jpeg = compress_image(image, quality=70)
            remaining_bytes -= len(jpeg)
            if remaining_bytes < 0:
                break
            x, y = center.tolist()
            previews[source_index] = replace(
                previews[source_index], regions=(*regions, (x, y, side, jpeg))
            )
        read_count += 1
        if read_count == _MAX_REGIONS_PER_CASE:
            break
    return previews


def _iter_top_instances(prediction: Prediction) -> Iterator[int]:
    """Yield instance indices by descending score, round-robin over the reported findings."""
    assert prediction.where
    scores_by_finding = prediction.where.score[:, prediction.reported_finding_indices].T
    rankings = (
        np.argsort(-scores, kind="stable")[:_MAX_CANDIDATES_PER_FINDING].tolist()
        for scores in scores_by_finding
    )
    return chain(*zip(*rankings, strict=True))
