"""Grouping of near-duplicate images, so that they do not leak across a split."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heedmap.dataset.infer.bag_assembly import merge_row_groups
from heedmap.dataset.manifest import Manifest
from heedmap.model.fingerprints import DuplicateFinder
from heedmap.utils.connected_components import find_connected_components, merge_groupings


def group_duplicate_cases(
    manifest: Manifest, fingerprints_by_case: Sequence[NDArray], *, is_image_input: bool
) -> tuple[Manifest, list[dict[str, Any]]]:
    """Merge the patients who share a near-duplicate image.

    With fixed splits, the cases of a merged test patient are also removed from training.

    Args:
        fingerprints_by_case: Each case's (sources, 64) fingerprints.

    Returns:
        The updated manifest, and the groups of duplicates, with those of conflicting labels first.
    """
    finder = DuplicateFinder(np.concatenate(fingerprints_by_case), is_image_input=is_image_input)
    case_count = len(fingerprints_by_case)
    case_indices = np.repeat(np.arange(case_count), [len(rows) for rows in fingerprints_by_case])
    edges = [
        np.stack([case_indices, case_count + finder.inverse_indices], 1),
        case_count + finder.link_duplicates(),
    ]
    node_count = case_count + len(finder.unique_fingerprints)
    group_labels = find_connected_components(np.concatenate(edges), node_count)[:case_count]
    rows_by_group: dict[int, list[int]] = {}
    for row in np.flatnonzero(np.bincount(group_labels)[group_labels] > 1).tolist():
        rows_by_group.setdefault(group_labels[row], []).append(row)
    if not rows_by_group:
        return manifest, []
    conflicts = merge_row_groups(list(rows_by_group.values()), manifest.targets)[1].tolist()
    duplicate_groups = [
        {
            "cases": [manifest.cases[row].id for row in rows],
            "labels": [manifest.task.format_targets(manifest.targets[row]) for row in rows],
            "conflict": has_conflict,
        }
        for rows, has_conflict in zip(rows_by_group.values(), conflicts, strict=True)
    ]
    patient_indices = merge_groupings(manifest.patient_indices, group_labels)
    manifest = replace(manifest, patient_indices=patient_indices).remove_split_overlap()
    return manifest, sorted(duplicate_groups, key=lambda group: not group["conflict"])
