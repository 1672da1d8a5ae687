"""Attention supervision from annotations: instance coverage, sampling and the loss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from heedmap.annotations.annotations import Annotations, FindingAnnotations, count_frames_per_source
from heedmap.annotations.polygons import compute_tile_mask
from heedmap.data.bag import Bag
from heedmap.dataset.manifest import Manifest
from heedmap.features.bag_store import BagStore
from heedmap.layouts import LAYOUTS, compute_cell_indices
from heedmap.nn.bag_layout import pad_bags
from heedmap.nn.posterior import mask_logits
from heedmap.tasks import Task
from heedmap.training.batch_loader import Batch, BatchLoader
from heedmap.training.splits import FoldPlan
from heedmap.utils.errors import HeedmapError
from heedmap.utils.text import format_count

_HELD_OUT_MEMBER_COUNT = 2
_INSTANCES_PER_STEP = 3200
_CASES_PER_STEP_RANGE = (2, 8)


class InstanceAnnotations(NamedTuple):
    """One case's annotations, per instance.

    Attributes:
        coverage: (instances, findings), the annotated fraction of each instance.
        frame_indices: (instances,), the zero-based index of each instance's image, slab or slide.
        has_area: (findings,), whether the annotations are regions, not only slice labels.
    """

    coverage: NDArray[np.float32]
    frame_indices: NDArray[np.intp]
    has_area: NDArray[np.bool_]


class AnnotationTargets(NamedTuple):
    """Batched `InstanceAnnotations`. `frame_membership` is one-hot, (bags, instances, frames)."""

    coverage: Tensor
    frame_membership: Tensor
    has_area: Tensor


@dataclass(frozen=True)
class FoldAnnotationSplit:
    """The annotated cases among one fold's development cases.

    Attributes:
        held_out_members: For each case, the members that never train on its annotations, and so can
            be evaluated on them.
        train_mask: (cases, members), whether a member trains on a case's annotations.
    """

    case_indices: NDArray[np.intp]
    held_out_members: list[slice]
    train_mask: NDArray[np.bool_]

    @classmethod
    def from_plan(
        cls, annotations_by_case: dict[int, InstanceAnnotations], plan: FoldPlan
    ) -> "FoldAnnotationSplit":
        development_mask = plan.development_mask
        case_indices = np.array(
            [
                case_index
                for case_index in sorted(annotations_by_case)
                if development_mask[case_index]
            ],
            np.intp,
        )
        train_mask = plan.train_mask[case_indices]
        group_count = max(1, plan.train_mask.shape[1] // _HELD_OUT_MEMBER_COUNT)
        held_out_members = []
        for position, case_index in enumerate(case_indices):
            validating_members = np.flatnonzero(plan.member_validation_mask[case_index])
            group_index = (
                validating_members[0] // _HELD_OUT_MEMBER_COUNT
                if len(validating_members) == 1
                else position % group_count
            )
            held_out_members.append(
                slice(
                    group_index * _HELD_OUT_MEMBER_COUNT, (group_index + 1) * _HELD_OUT_MEMBER_COUNT
                )
            )
            train_mask[position, held_out_members[-1]] &= group_count == 1
        return cls(case_indices, held_out_members, train_mask)


class AnnotationSampler:
    """Samples a few annotated cases per step for each fold, independently of the other folds."""

    def __init__(
        self,
        annotations_by_case: dict[int, InstanceAnnotations],
        plans: Sequence[FoldPlan],
        loader: BatchLoader,
        *,
        output_count: int,
    ) -> None:
        self._annotations_by_case = annotations_by_case
        self._loader = loader
        self._output_count = output_count
        self._fold_splits = [
            FoldAnnotationSplit.from_plan(annotations_by_case, plan) for plan in plans
        ]
        # Merging neighboring instances would blur the annotated boundaries.
        self._should_subsample = loader.subsampling == "pick"
        mean_instance_count = loader.instance_counts.mean() / (
            loader.subsampling_factor if self._should_subsample else 1
        )
        self._cases_per_step = int(
            np.clip(_INSTANCES_PER_STEP // mean_instance_count, *_CASES_PER_STEP_RANGE)
        )

    def sample_batches(
        self, fold_index: int, seed: int
    ) -> Iterator[tuple[Batch, AnnotationTargets, Tensor]]:
        """Yield batches with their annotation targets and (bags, members) loss weights."""
        split = self._fold_splits[fold_index]
        device = self._loader.device
        trainable_positions = np.flatnonzero(split.train_mask.any(1))
        shuffled_positions = np.random.default_rng(seed).permutation(trainable_positions)
        sampled_indices = split.case_indices[shuffled_positions[: self._cases_per_step]]
        subsampling_seed = seed if self._should_subsample else None
        for case_indices in self._loader.split_into_batches(
            sampled_indices, is_training=self._should_subsample
        ):
            annotations = [self._annotations_by_case[index] for index in case_indices.tolist()]
            columns = pad_bags(
                [
                    self._build_target_columns(index, subsampling_seed)
                    for index in case_indices.tolist()
                ]
            )
            frame_count = max(entry.frame_indices.max() for entry in annotations) + 1
            membership = columns[..., -1:] == torch.arange(int(frame_count), device=device)
            train_mask = split.train_mask[np.searchsorted(split.case_indices, case_indices)]
            weights = torch.from_numpy(train_mask / len(sampled_indices)).float().to(device)
            batch = self._loader.load_batch(case_indices, subsampling_seed)._replace(
                has_annotations=True
            )
            area_flags = np.array(
                [self._append_any_finding(entry.has_area) for entry in annotations]
            )
            has_area = torch.from_numpy(area_flags).to(columns)
            targets = AnnotationTargets(columns[..., :-1], membership.to(columns), has_area)
            yield batch, targets, weights

    def _build_target_columns(self, case_index: int, seed: int | None) -> Tensor:
        """Return (instances, outputs + 1): the coverage per output, then the frame index."""
        coverage, frame_indices, _ = self._annotations_by_case[case_index]
        values = torch.from_numpy(
            np.column_stack([self._append_any_finding(coverage), frame_indices]).astype(np.float32)
        )
        return self._loader.subsample_values(case_index, seed, values.to(self._loader.device))

    def _append_any_finding(self, values: NDArray) -> NDArray:
        return np.append(values, values.max(-1, keepdims=True), axis=-1)[..., : self._output_count]


def build_instance_annotations(
    annotations: Annotations, manifest: Manifest, store: BagStore
) -> dict[int, InstanceAnnotations]:
    """Return annotations by case index, for cases with an annotation of a positive finding."""
    annotations_by_case = {}
    is_present = manifest.task.get_presence_mask(manifest.targets)
    for case_index, case in enumerate(manifest.cases):
        if case.id not in annotations or not is_present[case_index].any():
            continue
        bag = store.read_required_bag(case)
        by_finding = [
            annotations.get_finding_annotations(case.id, finding)
            for finding in manifest.task.findings
        ]
        frame_indices = _compute_frame_indices(bag)
        columns = [_compute_instance_coverage(entry, bag, frame_indices) for entry in by_finding]
        coverage = np.column_stack(columns) * is_present[case_index]
        has_area = np.array([entry.has_area or bool(entry.polygons) for entry in by_finding])
        if coverage.any():
            annotations_by_case[case_index] = InstanceAnnotations(
                coverage.astype(np.float32), frame_indices, has_area
            )
    return annotations_by_case


def describe_annotations(
    annotations_by_case: dict[int, InstanceAnnotations], task: Task
) -> list[str]:
    """Return a note on the number of annotations used, for the terminal and the report.

    Raises:
        HeedmapError: If `annotations_by_case` is empty.
    """
    if not annotations_by_case:
        raise HeedmapError(
            "no annotation is usable for training: each is empty, or is of a finding that its "
            "case is not labeled with. Check the annotations against the labels."
        )
    counts = np.sum(
        [annotations.coverage.any(0) for annotations in annotations_by_case.values()], axis=0
    )
    finding_counts = ", ".join(
        f"{name} {count:,}" for name, count in zip(task.findings, counts, strict=True) if count
    )
    return [
        f"Trained with the annotations of {format_count(len(annotations_by_case), 'case')} "
        f"({finding_counts}). Each fold used only the annotations of its training patients."
    ]


def _compute_frame_indices(bag: Bag) -> NDArray[np.intp]:
    """Return each instance's frame index within the case. A slab uses its middle slice."""
    source_offsets = np.cumsum([0, *count_frames_per_source(bag.geometries)])[bag.source_index]
    return source_offsets + (
        bag.coords[:, -1].astype(np.intp) if bag.geometries[0].slice_names else 0
    )


def _compute_instance_coverage(
    annotations: FindingAnnotations, bag: Bag, frame_indices: NDArray[np.intp]
) -> NDArray:
    if annotations.polygons:
        return compute_tile_mask(annotations.polygons, bag.coords, bag.source_index, bag.geometries)
    first_geometry = bag.geometries[0]
    layout = LAYOUTS[first_geometry.kind]
    frame_counts = count_frames_per_source(bag.geometries)
    grid_size = round(first_geometry.size[0] / first_geometry.step[0]) if layout.is_gridded else 1
    geometries = [*bag.geometries, *(volume.geometry for volume in bag.fused_volumes)]
    coverage = annotations.compute_coverage(geometries, grid_size)
    instance_coverage = np.zeros(len(frame_indices), np.float32)
    for source_index, frame_coverage in enumerate(np.split(coverage, np.cumsum(frame_counts))[:-1]):
        rows = bag.source_index == source_index
        if layout.is_gridded:
            slab_coverage = np.array(
                [
                    frame_coverage[slab].mean(0)
                    for slab in layout.split_into_slabs(len(frame_coverage))
                ]
            )
            x, y, *z = compute_cell_indices(bag.geometries[source_index], bag.coords[rows]).T
            instance_coverage[rows] = slab_coverage[z[0] if z else 0, y, x]
        else:
            instance_coverage[rows] = coverage[frame_indices[rows], 0, 0]
    return instance_coverage


def compute_annotation_loss(
    mean: Tensor, mask: Tensor | None, targets: AnnotationTargets
) -> Tensor:
    """Return the (bags, members, findings) loss, which is 0 for a finding without annotations.

    The pointing loss is −log of the attention inside the annotation, averaged over the annotated
    frames. If an annotation is a region, half of the loss is instead the cross-entropy between that
    region and the attention, which supervises the extent.

    Args:
        mean: The mean attention logits, (bags, instances, members, findings).
        mask: (bags, instances), false for padding.
    """
    coverage, frame_membership, has_area = targets
    coverage = coverage / coverage.amax(1, keepdim=True).clamp(min=1e-9)
    log_attention = mask_logits(mean, mask).log_softmax(1).clamp(min=-1e4)
    annotated_attention = torch.einsum(
        "bimk,bif->bfmk", log_attention.exp() * coverage[:, :, None], frame_membership
    )
    frame_area = frame_membership.mT @ coverage
    total_area = coverage.sum(1, keepdim=True).clamp(min=1e-9)
    pointing_loss = -(
        (frame_area / total_area)[:, :, None] * (annotated_attention + 1e-12).log()
    ).sum(1)
    extent_loss = -((coverage / total_area)[:, :, None] * log_attention).sum(1)
    return pointing_loss.lerp(extent_loss, has_area[:, None] / 2)
