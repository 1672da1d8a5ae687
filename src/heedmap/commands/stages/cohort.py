"""The stage of `train` that selects the training cases, after validating their bags."""

from typing import Any, NamedTuple

import torch

from heedmap.annotations.annotations import Annotations
from heedmap.annotations.loading import read_annotations
from heedmap.commands.stages.feature_extraction import ExtractedFeatures
from heedmap.dataset.infer.covariates import drop_rare_levels
from heedmap.dataset.manifest import Manifest
from heedmap.options import AnnotationOptions
from heedmap.training.annotation_loss import (
    InstanceAnnotations,
    build_instance_annotations,
    describe_annotations,
)
from heedmap.training.bag_validation import BagStatistics, validate_bags
from heedmap.training.duplicates import group_duplicate_cases
from heedmap.utils.progress import log


class Cohort(NamedTuple):
    """The cases to train on.

    Attributes:
        bag_statistics: One entry per manifest row.
        duplicate_groups: Groups of near-duplicates, in the audit's format.
        annotations_by_row: The annotations mapped onto instances, by manifest row.
    """

    manifest: Manifest
    bag_statistics: list[BagStatistics]
    duplicate_groups: list[dict[str, Any]]
    annotations: Annotations
    annotations_by_row: dict[int, InstanceAnnotations]


def prepare_cohort(
    features: ExtractedFeatures,
    annotation_options: AnnotationOptions,
    encoding: str | None,
    fold_count: int,
    device: torch.device,
) -> Cohort:
    """Exclude invalid bags and rare labels, group near-duplicates, and read the annotations."""
    manifest, statistics_by_case = validate_bags(features.store, features.manifest, device)
    fingerprints = [statistics_by_case[case_id].fingerprints for case_id in manifest.ids]
    manifest, duplicate_groups = group_duplicate_cases(
        manifest, fingerprints, is_image_input=bool(features.input_spec.encoder)
    )
    manifest = drop_rare_levels(manifest.drop_rare_findings(fold_count))
    bag_statistics = [statistics_by_case[case_id] for case_id in manifest.ids]
    geometries = {case: statistics_by_case[case.id].geometry for case in manifest.cases}
    targets = dict(zip(manifest.ids, manifest.targets, strict=True))
    annotations = read_annotations(annotation_options, geometries, manifest.task, targets, encoding)
    annotations_by_row = build_instance_annotations(annotations, manifest, features.store)
    if annotations:
        manifest = manifest.add_notes(*describe_annotations(annotations_by_row, manifest.task))
    logged_note_count = len(features.manifest.notes)
    for note in manifest.notes[logged_note_count:]:
        log.info(note)
    return Cohort(manifest, bag_statistics, duplicate_groups, annotations, annotations_by_row)
