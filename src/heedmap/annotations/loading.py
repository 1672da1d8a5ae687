"""Loading and validation of the annotations that `train` and `evaluate` accept."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heedmap.annotations.annotations import Annotations
from heedmap.annotations.coco import is_json_file, read_coco_boxes, read_coco_file
from heedmap.annotations.masks import read_masks
from heedmap.annotations.plausibility import check_boxes, has_exact_size
from heedmap.annotations.polygons import add_box_polygons, read_polygons
from heedmap.annotations.sources import GeometriesByCase
from heedmap.annotations.tables import (
    ANY_FINDING,
    BoxesByCase,
    has_fractional_corners,
    read_boxes,
    read_slice_labels,
)
from heedmap.data.case import Case, LayoutName
from heedmap.data.geometry import Geometry, generate_slice_names
from heedmap.dataset.manifest import Manifest
from heedmap.io.tables.table import get_table_name, read_table
from heedmap.layouts import LAYOUTS
from heedmap.options import AnnotationOptions, TableLike
from heedmap.tasks import Task
from heedmap.utils.errors import HeedmapError


def validate_annotation_options(
    options: AnnotationOptions, manifest: Manifest, encoding: str | None
) -> None:
    """Run the checks that need no pixel data, so that they fail before feature extraction."""
    layout_name = manifest.cases[0].kind
    if layout_name != "features":
        _reject_unsupported_options(options, layout_name)
    for table in (options.boxes, options.slices):
        if table is not None and not is_json_file(table):
            read_table(table, encoding)
    for path in (options.boxes, options.masks):
        if is_json_file(path):
            read_coco_file(Path(path))


def _reject_unsupported_options(options: AnnotationOptions, layout_name: LayoutName) -> None:
    layout = LAYOUTS[layout_name]
    for option in options.values_by_option.keys() - set(layout.annotation_option_names):
        supported_names = dict.fromkeys(
            candidate.display_name
            for candidate in LAYOUTS.values()
            if option in candidate.annotation_option_names
        )
        raise HeedmapError(
            f"--{option}: expected {' or '.join(supported_names)} cases, "
            f"got {layout.display_name} cases."
        )


def read_annotations(
    options: AnnotationOptions,
    geometries_by_case: GeometriesByCase,
    task: Task,
    targets_by_id: Mapping[str, NDArray],
    encoding: str | None,
) -> Annotations:
    """Read the annotations that `options` specifies for the cases in `geometries_by_case`.

    Args:
        task: Provides the findings. If it has none, all annotations belong to `ANY_FINDING`.
        targets_by_id: Each case's row of targets. A mask applies only to its positive findings.
        encoding: The text encoding of the box and slice tables; None for UTF-8.
    """
    findings = task.findings or (ANY_FINDING,)
    cases = list(geometries_by_case)
    layout_name = next(filter(None, geometries_by_case.values()))[0].kind
    _reject_unsupported_options(options, layout_name)
    annotations = Annotations()
    if options.boxes is not None:
        boxes = _read_pixel_boxes(options.boxes, geometries_by_case, findings, encoding)
        annotations = replace(annotations, boxes=boxes)
    if options.slices is not None:
        slice_names = {
            case: _list_slice_names(case, geometries)
            for case, geometries in geometries_by_case.items()
            if geometries
        }
        labels_by_id = read_slice_labels(options.slices, slice_names, findings, encoding=encoding)
        slice_labels = {
            case_id: dict(zip(findings, labels.T, strict=True))
            for case_id, labels in labels_by_id.items()
        }
        annotations = replace(annotations, slices=slice_labels)
    if options.masks is not None:
        positive_findings = {
            case_id: np.array(findings)[task.get_presence_mask(targets)].tolist()
            if task.findings
            else findings
            for case_id, targets in targets_by_id.items()
        }
        masks = read_masks(options.masks, geometries_by_case, findings, positive_findings)
        annotations = replace(annotations, masks=masks)
    if options.outlines is not None:
        polygons = read_polygons(
            options.outlines, [case.id for case in cases], findings, geometries_by_case
        )
        annotations = replace(annotations, polygons=polygons)
    if layout_name == "slide" and annotations.boxes:
        geometries_by_id = {
            case.id: geometries_by_case[case] for case in cases if case.id in annotations.boxes
        }
        polygons = add_box_polygons(annotations.polygons, annotations.boxes, geometries_by_id)
        annotations = replace(annotations, polygons=polygons)
    return annotations


def _read_pixel_boxes(
    table: TableLike,
    geometries_by_case: GeometriesByCase,
    findings: Sequence[str],
    encoding: str | None,
) -> BoxesByCase:
    """Return the plausible boxes of a table or a COCO file, in pixels of the input files."""
    if is_json_file(table):
        boxes_by_case = read_coco_boxes(Path(table), geometries_by_case, findings)
        has_fractions = False
    else:
        boxes_by_case = read_boxes(table, list(geometries_by_case), findings, encoding=encoding)
        has_fractions = has_fractional_corners(boxes_by_case)
    located_boxes = []
    for case in geometries_by_case:
        if case.id in boxes_by_case and not geometries_by_case[case]:
            del boxes_by_case[case.id]
        for box in chain.from_iterable(boxes_by_case.get(case.id, {}).values()):
            geometry = geometries_by_case[case][int(box[4])]
            if has_fractions and has_exact_size(case, geometry):
                box[:4] *= geometry.size * 2
            located_boxes.append((box[:4].tolist(), case, geometry))
    check_boxes(get_table_name(table), located_boxes)
    return boxes_by_case


def _list_slice_names(case: Case, geometries: Sequence[Geometry]) -> list[str]:
    names = [name for geometry in geometries for name in geometry.slice_names]
    # The slices of a single-file volume are named by index, regardless of `slice_names`.
    is_single_file = case.kind == "volume" and case.sources[0].files == (case.sources[0].path,)
    return generate_slice_names(len(names)) if is_single_file and len(case.sources) == 1 else names
