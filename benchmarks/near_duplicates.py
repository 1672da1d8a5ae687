"""Time, memory and recall of the near-duplicate search, versus an exhaustive search.

    python benchmarks/near_duplicates.py [COUNT ...]

Fingerprints are Gaussian with a decaying spectrum. 1% have a near-duplicate at 0.35 of their
nearest-neighbor distance, as a recompressed JPEG would, and 6,000 are near-duplicates of one image.
"""

import resource
import sys
import time

import numpy as np
import torch
from common import print_row

from heedmap.model.fingerprints import DuplicateFinder
from heedmap.utils.connected_components import find_connected_components

CLUSTER_SIZE = 6000
SAMPLE_SIZE = 256


def find_nearest_distances(queries, points):
    """Return each query's nearest-neighbor distance in `points`, which includes the queries."""
    points = torch.from_numpy(points).double()
    distances = []
    batches = torch.from_numpy(queries).double().split(max(1, 2**21 // len(points)))
    for batch in batches:
        distances += torch.cdist(batch, points).topk(2, largest=False).values[:, 1].tolist()
    return np.array(distances)


def create_fingerprints(count):
    generator = np.random.default_rng(0)
    pair_count = count // 100
    points = generator.standard_normal((count, 64), np.float32)
    points /= np.arange(1, 65, dtype="f4") ** 0.5
    offsets = generator.standard_normal((pair_count, 64)) * points.std(0)
    lengths = 0.35 * find_nearest_distances(points[:pair_count], points)
    offsets *= (lengths / np.linalg.norm(offsets, axis=1))[:, None]
    points[pair_count : 2 * pair_count] = points[:pair_count] + offsets
    points[-CLUSTER_SIZE:] = points[-1] + generator.normal(0, 1e-3, (CLUSTER_SIZE, 64))
    return points, pair_count


def get_peak_gibibytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


if __name__ == "__main__":
    print_row(
        "fingerprints",
        "seconds",
        "exhaustive, extrapolated",
        "peak GiB",
        "recall",
        "false positives",
    )
    for count in map(int, sys.argv[1:] or (30_000, 300_000)):
        points, pair_count = create_fingerprints(count)
        start = time.perf_counter()
        finder = DuplicateFinder(points, is_image_input=True)
        components = find_connected_components(
            finder.link_duplicates(), len(finder.unique_fingerprints)
        )
        groups = components[finder.inverse_indices]
        seconds = time.perf_counter() - start
        start = time.perf_counter()
        find_nearest_distances(points[:SAMPLE_SIZE], points)
        exhaustive_seconds = (time.perf_counter() - start) * count / SAMPLE_SIZE
        assert len(set(groups[-CLUSTER_SIZE:])) == 1
        recall = float(np.mean(groups[:pair_count] == groups[pair_count : 2 * pair_count]))
        unrelated_groups = groups[2 * pair_count : -CLUSTER_SIZE]
        false_positive_count = len(unrelated_groups) - len(set(unrelated_groups))
        print_row(
            count,
            seconds,
            exhaustive_seconds,
            get_peak_gibibytes(),
            f"{recall:.4f}",
            false_positive_count,
        )
