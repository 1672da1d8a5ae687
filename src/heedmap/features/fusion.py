"""Fuses a patient's co-registered volumes into one bag, by concatenating their patch features."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from heedmap.data.bag import Bag, FusedVolume
from heedmap.data.case import Source
from heedmap.data.specs import ReadingSpec
from heedmap.layouts import VoxelLayout
from heedmap.utils.errors import CaseError
from heedmap.utils.text import quote_names

_MIN_OVERLAP_FRACTION = 0.3


def fuse_bags(sources: Sequence[Source], bags: Sequence[Bag], reading_spec: ReadingSpec) -> Bag:
    """Return the first (reference) volume's patches, with one block of features per role.

    Where a role has no patch, its block is the reference's mean features, which are uninformative.
    """
    roles = reading_spec.roles
    reference_bag = bags[0]
    reference_role = sources[0].role
    if reference_role not in roles:
        raise CaseError(
            None, f"expected a file named after one of the roles {quote_names(roles, 8)}, got none."
        )
    patch_count, feature_dim = reference_bag.features.shape
    features = np.empty((patch_count, len(roles), feature_dim), reference_bag.features.dtype)
    sampled_features = reference_bag.features[:: max(1, patch_count // 256)]
    features[:] = sampled_features.mean(0, dtype=np.float32).astype(features.dtype)
    features[:, roles.index(reference_role)] = reference_bag.features
    fused_roles = {reference_role}
    fused_volumes = []
    for source, bag in zip(sources[1:], bags[1:], strict=True):
        geometry = bag.geometries[0]
        reference_rows = np.full(len(bag.source_index), -1)
        if source.role in fused_roles or source.role not in roles:
            geometry = geometry.add_notes("Excluded: this volume is not an input of the model.")
        elif not is_same_space((sources[0], source), (reference_bag, bag)):
            geometry = geometry.add_notes(
                f"Excluded: this volume is not in the coordinate space of {reference_role}."
            )
        else:
            rows = find_corresponding_rows(reference_bag, bag)
            reference_rows = find_corresponding_rows(bag, reference_bag)
            has_match = rows >= 0
            features[has_match, roles.index(source.role)] = bag.features[rows[has_match]]
            fused_roles.add(source.role)
        fused_volumes.append(FusedVolume(geometry, bag.coords, reference_rows))
    return replace(
        reference_bag,
        features=features.reshape(patch_count, -1),
        fused_volumes=tuple(fused_volumes),
        is_partial=bool(set(roles) - fused_roles - set(reading_spec.optional_roles)),
    )


def is_same_space(sources: Sequence[Source], bags: Sequence[Bag]) -> bool:
    """Return whether two volumes overlap and have no conflicting DICOM frames of reference."""
    if len({source.frame_of_reference_uid for source in sources} - {None}) > 1:
        return False
    overlap_fraction = max(
        float(np.mean(find_corresponding_rows(*pair) >= 0)) for pair in (bags, bags[::-1])
    )
    return overlap_fraction >= _MIN_OVERLAP_FRACTION


def find_corresponding_rows(bag: Bag, target_bag: Bag) -> NDArray[np.intp]:
    """For each patch of `bag`, return the row of `target_bag` that contains its center, or -1."""
    geometry, target_geometry = bag.geometries[0], target_bag.geometries[0]
    assert geometry.grid and target_geometry.grid
    affine = np.linalg.solve(
        target_geometry.grid.display_to_world_affine, geometry.grid.display_to_world_affine
    )
    coords = bag.coords @ affine[:3, :3].T + affine[:3, 3] + (0, 0, 0.5)
    target_rows = np.arange(len(target_bag.source_index))[:, None]
    row_grid = VoxelLayout().to_dense_grid(
        target_geometry, target_bag.coords, target_rows, np.array(-1)
    )
    cell_indices = (coords // target_geometry.step).astype(np.intp)[:, ::-1]
    is_inside = ((cell_indices >= 0) & (cell_indices < row_grid.shape[:3])).all(1)
    valid_indices = np.where(is_inside[:, None], cell_indices, 0)
    return np.where(is_inside, row_grid[*valid_indices.T, 0], -1)
