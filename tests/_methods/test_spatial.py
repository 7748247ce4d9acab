import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import least_squares
from scipy.spatial.distance import cdist

from cytostate._methods.spatial.decay import evaluate_decay, fit_decay
from cytostate._methods.spatial.knn import KnnIndex
from cytostate._methods.spatial.marks import Marks
from cytostate._methods.spatial.pairs import count_pairs
from cytostate._numerics.parallel import ThreadExecutor
from helpers import few_examples

LAYOUTS = {
    "uniform": lambda p: 100 * p,
    "pixels": lambda p: np.round(12 * p),
    "identical": lambda p: 0 * p + 7,
    "duplicates": lambda p: np.where(p[:, :1] < 0.6, 50.0, 100 * p),
    "distant clusters": lambda p: 30 * p + 1e8 * np.round(5 * p[::-1]),
    "horizontal": lambda p: p * [100, 0],
    "vertical": lambda p: p * [0, -100],
    "skewed": lambda p: 100 * p**8,
}
for_each_layout = given(st.sampled_from(list(LAYOUTS)), st.integers(3, 400), st.booleans(), st.integers(0, 99))


def make_point_groups(layout, n, is_symmetric, seed):
    rng = np.random.default_rng(seed)
    queries, targets = (np.sort(rng.choice(n, rng.integers(2, n + 1), replace=False)) for _ in range(2))
    return LAYOUTS[layout](rng.random((n, 2))), queries, queries if is_symmetric else targets, rng


@few_examples
@for_each_layout
def test_knn_index_matches_brute_force(layout, n, is_symmetric, seed):
    points, queries, targets, rng = make_point_groups(layout, n, is_symmetric, seed)
    knn_index = KnnIndex.from_points(points, queries, targets)
    queries, targets = queries[knn_index.queries.order], targets[knn_index.targets.order]
    distances = np.where(queries[:, None] == targets, np.inf, cdist(points[queries], points[targets]))
    for k in {1, int(rng.integers(1, knn_index.max_neighbors + 1)), knn_index.max_neighbors}:
        chunks = list(knn_index.map_chunks(lambda chunk: chunk, k, ThreadExecutor(1)))
        neighbors, expected = np.vstack([chunk.neighbors for chunk in chunks]), np.sort(distances, axis=1)[:, :k]
        assert (np.diff(np.sort(neighbors, axis=1), axis=1) != 0).all()
        np.testing.assert_allclose(np.take_along_axis(distances, neighbors, axis=1), expected, rtol=1e-12)
        np.testing.assert_allclose(sum(chunk.distance_sums for chunk in chunks), expected.sum(axis=0), rtol=1e-12)


@few_examples
@for_each_layout
def test_count_pairs_matches_brute_force(layout, n, is_symmetric, seed):
    points, queries, targets, rng = make_point_groups(layout, n, is_symmetric, seed)
    labels, radii = Marks(rng.integers(0, 3, n).astype(np.uint8), 3), np.arange(1.0, 50)
    source = labels.select_cells(queries)
    target = source if is_symmetric else labels.select_cells(targets)
    counts = count_pairs((points[queries], points[targets]), source, target, radii, 0, rng, ThreadExecutor(1)).counts[0]
    distances = cdist(points[queries], points[targets])
    for a, b in np.ndindex(3, 3):
        class_distances = np.sort(distances[source.values == a][:, target.values == b], axis=None)
        np.testing.assert_array_equal(counts[a, b], np.searchsorted(class_distances[class_distances > 0], radii))


DISTANCES = 6 * np.sqrt(np.arange(1, 101))


@pytest.mark.parametrize("truth", [(0.4, 10, 0.2, 150), (0.1, 25, 0.5, 100), (-0.3, 8, -0.1, 300)])
def test_fit_decay_recovers_both_length_scales(truth):
    fit = fit_decay(DISTANCES, evaluate_decay(DISTANCES, np.array([truth], dtype=float)))[0]
    np.testing.assert_allclose(fit[:4], truth, rtol=0.03)


def test_fit_decay_residual_matches_scipy_least_squares():
    rng = np.random.default_rng(0)
    truths = rng.uniform([0.1, 5, 0.05, 60], [0.6, 30, 0.4, 300], (20, 4))
    curves = evaluate_decay(DISTANCES, truths) + 0.005 * rng.standard_normal((20, 100))
    for fit, truth, curve in zip(fit_decay(DISTANCES, curves), truths, curves, strict=True):
        best = least_squares(lambda p, c=curve: evaluate_decay(DISTANCES, p[None])[0] - c, truth, bounds=(0, 6000))
        assert fit[4] <= 2 * best.cost * 1.001
