from unittest.mock import patch

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from cytostate._numerics import neighbors
from cytostate._numerics.neighbors import find_nearest_neighbors
from cytostate._numerics.parallel import ThreadExecutor


def make_points(name):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(700, 2 if name == "plane" else 20))
    if name == "far_apart":  # float32 products cannot rank neighbours here
        points[:350] += 1e4
    if name == "copies":
        points[:60] = points[0]
    return points * {"tiny": 1e-30, "huge": 1e30}.get(name, 1)


@pytest.mark.parametrize("name", ["plane", "normal", "far_apart", "copies", "tiny", "huge"])
@pytest.mark.parametrize("approximate", [False, True])  # with so few points, every list is probed
def test_find_nearest_neighbors_is_exact(name, approximate):
    points = make_points(name)
    indices, distances = find_nearest_neighbors(points, 9, approximate=approximate, threads=ThreadExecutor(2))
    expected = cdist(points, points)
    np.fill_diagonal(expected, np.inf)
    np.testing.assert_allclose(distances, np.sort(expected)[:, :9], rtol=1e-9)
    np.testing.assert_allclose(np.take_along_axis(expected, indices, 1), distances, rtol=1e-9)
    assert all(len(set(row)) == 9 for row in indices)
    np.testing.assert_array_equal(indices, find_nearest_neighbors(points, 9, approximate=approximate)[0])


@pytest.mark.parametrize("name", ["plane", "normal"])
@pytest.mark.parametrize("k", [1, 30])
def test_find_nearest_neighbors_with_queries_allows_k_up_to_n_points(name, k):
    points, queries = np.split(make_points(name).astype(np.float32), [30])
    indices, _ = find_nearest_neighbors(points, k, queries=queries)
    np.testing.assert_array_equal(indices, np.argsort(cdist(queries, points))[:, :k])


@pytest.mark.parametrize("k", [5, 300])  # 300 is more than the default number of lists hold
def test_find_nearest_neighbors_approximate_returns_distinct_near_points(k, monkeypatch):
    monkeypatch.setattr(neighbors, "_POINTS_PER_LIST", 4)
    points, queries = np.split(make_points("normal"), [600])
    indices, distances = find_nearest_neighbors(points, k, queries=queries, approximate=True)
    expected = cdist(queries, points)
    np.testing.assert_allclose(np.take_along_axis(expected, indices, 1), distances, rtol=1e-9)
    assert all(len(set(row)) == k for row in indices)
    assert np.mean(distances <= np.sort(expected)[:, [k - 1]] * (1 + 1e-9)) > 0.9


def test_find_nearest_neighbors_builds_float64_terms_once_for_duplicates():
    points = np.random.default_rng(0).normal(size=(100, 10)).repeat(8, axis=0)
    search = neighbors._BruteForceSearch
    with patch.object(search, "_build_score_terms", autospec=True, side_effect=search._build_score_terms) as build:
        find_nearest_neighbors(points, 9, threads=ThreadExecutor(2))
    assert [call.args[1] for call in build.call_args_list] == [np.float32, np.float64]


def test_find_nearest_neighbors_raises_on_too_few_points():
    with pytest.raises(ValueError, match="3 neighbours among 3"):
        find_nearest_neighbors(np.eye(3), 3)


def test_find_nearest_neighbors_approximate_is_exact_in_rare_cluster(monkeypatch):
    monkeypatch.setattr(neighbors, "_N_PROBES", 2)
    points = np.random.default_rng(0).normal(size=(8000, 20))
    points[:, 0] = np.where(np.arange(8000) < 8, 30, 0)  # too few points for a centroid
    monkeypatch.setattr(neighbors, "_fit_centroids", lambda points, n_lists, _: points[-n_lists:])
    indices, _ = find_nearest_neighbors(points, 7, approximate=True)
    assert indices[:8].max() < 8
