"""Connected components of cases. Group ids count from 0, in order of first appearance."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray


def find_connected_components(edges: NDArray[np.integer], node_count: int) -> NDArray[np.intp]:
    """Return each node's group id, given undirected `edges` as (edges, 2) node indices."""
    from scipy.sparse import coo_array  # Importing SciPy is slow, and `predict` does not need it.
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(edges)), edges.T), shape=(node_count, node_count))
    return normalize_group_ids(connected_components(graph, directed=False)[1])


def group_by_shared_names(names_per_case: Sequence[Iterable[Hashable]]) -> NDArray[np.intp]:
    """Return each case's group id. Cases that share any name are in the same group."""
    first_index_by_name: dict[Hashable, int] = {}
    edges = [
        (case_index, first_index_by_name.setdefault(name, case_index))
        for case_index, names in enumerate(names_per_case)
        for name in names
    ]
    return find_connected_components(np.array(edges, np.intp).reshape(-1, 2), len(names_per_case))


def merge_groupings(*groupings: NDArray[np.integer]) -> NDArray[np.intp]:
    """Merge (cases,) arrays of group ids. Cases that share a group in any of them are joined."""
    case_indices = np.arange(len(groupings[0]))
    edges = []
    for group_ids in groupings:
        _, first_indices, inverse = np.unique(group_ids, return_index=True, return_inverse=True)
        edges.append(np.stack([case_indices, first_indices[inverse]], 1))
    return find_connected_components(np.concatenate(edges), len(case_indices))


def normalize_group_ids(group_ids: NDArray[np.integer]) -> NDArray[np.intp]:
    """Renumber `group_ids` from 0, in order of first appearance."""
    _, first_indices, inverse = np.unique(group_ids, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_indices))[inverse]
