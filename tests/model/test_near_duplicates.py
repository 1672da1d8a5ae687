import numpy as np
import pytest
from scipy.spatial.distance import cdist

from heedmap.model import neighbors
from heedmap.model.fingerprints import DuplicateFinder
from heedmap.utils.connected_components import find_connected_components


def create_fingerprints(seed, point_count):
    """Return points of which 20 have one near-duplicate, and one has two clusters of 150."""
    generator = np.random.default_rng(seed)
    points = generator.standard_normal((point_count, 64)) * np.geomspace(1, 0.1, 64) + 50
    points[:20] = points[20:40] + generator.normal(0, 0.05, (20, 64))
    centers = points[40] + generator.normal(0, 0.05, (2, 1, 64))
    points[-300:] = (centers + generator.normal(0, 1e-3, (2, 150, 64))).reshape(300, 64)
    return points.astype(np.float32)


def find_groups_exhaustively(finder):
    distances = cdist(finder.unique_fingerprints, finder.unique_fingerprints)
    radii = 0.45 * np.sort(distances, axis=1)[:, 3:4].clip(finder._spacing)
    return find_connected_components(np.argwhere(distances <= radii), len(distances))


@pytest.fixture(params=["exact", "trees"])
def search_method(request, monkeypatch):
    if request.param == "trees":
        monkeypatch.setattr(neighbors, "_MAX_EXACT_COUNT", 10)
        monkeypatch.setattr(neighbors, "_MAX_LEAF_SIZE", 128)


@pytest.mark.parametrize("seed", range(3))
def test_link_duplicates_matches_exhaustive_search(search_method, seed):
    finder = DuplicateFinder(create_fingerprints(seed, 2000), is_image_input=True)
    pairs = finder.link_duplicates()
    expected = find_groups_exhaustively(finder)
    assert sorted(np.bincount(expected))[-22:] == [1, *[2] * 20, 301]
    actual = find_connected_components(pairs, len(expected))
    np.testing.assert_array_equal(actual, expected)
    assert len(pairs) < 8 * len(expected)


def test_find_matches_returns_only_duplicates(search_method):
    points = create_fingerprints(0, 2000)
    finder = DuplicateFinder(points[20:1500], is_image_input=True)
    matches = finder.find_matches(np.concatenate([points[:20], points[1500:1700]]))
    assert matches.tolist() == [[row, finder.inverse_indices[row]] for row in range(20)]


def test_iterate_distances_scales_near_linearly():
    def count_distances(point_count):
        points = np.random.default_rng(0).standard_normal((point_count, 4))
        return sum(
            block.squared_distances.size for block in neighbors.iterate_distances(points, points)
        )

    assert count_distances(20_000) < 7 * count_distances(5000)
