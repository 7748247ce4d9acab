"""Search for the k nearest neighbours in an embedding: exact, or approximate with an inverted-file index."""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from cytostate._errors import InputError

from .blocks import Array
from .jit import jit_fastmath_kernel
from .parallel import ThreadExecutor

_MAX_TREE_DIMENSIONS = 6  # up to here a k-d tree prunes well; beyond, matrix products are faster
_QUERIES_PER_TREE_TASK = 2**15
_MIN_TASKS, _MIN_QUERIES_PER_TASK, _MAX_QUERIES_PER_TASK = 96, 256, 1024
_TILE_COLUMNS = 512
_CHUNK_SIZE = 32
_N_EXTRA_CANDIDATES = 3  # candidates beyond k, which absorb the rounding of the products
_POINTS_PER_LIST = 256
_N_PROBES = 32  # lists that a query searches
_OUTLIER_FRACTION, _MAX_OUTLIERS = 0.02, 4096
_KMEANS_POINTS_PER_LIST, _KMEANS_ITERATIONS = 32, 3


def find_nearest_neighbors(
    points: Array,
    k: int,
    *,
    queries: Array | None = None,
    approximate: bool = False,
    threads: ThreadExecutor | None = None,
) -> tuple[Array, Array]:
    """Return the indices and Euclidean distances, each (n_queries, k), of the nearest points, nearest first.

    `points` has shape (n_points, n_dims). Without `queries`, each point is a query and is excluded from its neighbours.
    With `approximate`, a query is compared only with its nearest k-means clusters, unless a k-d tree applies.
    """
    n_requested = k + (queries is None)
    if not 0 < k <= n_requested <= len(points):
        raise InputError(f"Cannot find {k} neighbours among {len(points)} points.")
    threads = threads or ThreadExecutor(1)
    query_points = points if queries is None else queries
    order = np.arange(len(query_points))
    search: Callable[[Array], tuple[Array, Array]]
    if points.shape[1] <= _MAX_TREE_DIMENSIONS:
        from scipy.spatial import KDTree

        search, size = partial(_search_tree, KDTree(points), n_requested), _QUERIES_PER_TREE_TASK
    elif approximate:
        index = _InvertedFileSearch(points, n_requested, threads)
        search, size = index, _MAX_QUERIES_PER_TASK
        # Queries of one list probe mostly the same lists, which makes the products large.
        order = index.order if queries is None else np.argsort(_assign_lists(index.centroids, queries, threads))
    else:
        search = _BruteForceSearch(points, n_requested)
        size = int(np.clip(len(order) // _MIN_TASKS, _MIN_QUERIES_PER_TASK, _MAX_QUERIES_PER_TASK))
    indices, distances = np.empty((len(order), n_requested), dtype=np.int64), np.empty((len(order), n_requested))

    def search_rows(rows: Array) -> None:
        indices[rows], distances[rows] = search(query_points[rows])

    threads.map(search_rows, [order[start : start + size] for start in range(0, len(order), size)])
    return _drop_self_neighbors(indices, distances) if queries is None else (indices, distances)


def _drop_self_neighbors(indices: Array, distances: Array) -> tuple[Array, Array]:
    """Remove each point from its neighbour list or, if duplicates displaced it, remove the last neighbour."""
    is_self = indices == np.arange(len(indices))[:, None]
    is_self[:, -1] |= ~is_self.any(axis=1)
    return indices[~is_self].reshape(len(is_self), -1), distances[~is_self].reshape(len(is_self), -1)


def _search_tree(tree: Any, k: int, queries: Array) -> tuple[Array, Array]:
    distances, indices = tree.query(queries, k)
    return indices.reshape(-1, k), distances.reshape(-1, k)


class _BruteForceSearch:
    """Brute-force search that ranks points by ``|p|^2 - 2 q.p`` in float32 and re-ranks the best in float64."""

    def __init__(self, points: Array, k: int) -> None:
        self.k = k
        self.center = points.mean(axis=0, dtype=np.float64)
        self.points = points - self.center
        # A power of two, so that squares stay within float32 and distances are unchanged.
        self.scale = 2.0 ** np.frexp(max(self.points.max(), -self.points.min()))[1]
        self.points /= self.scale
        self.terms = self._build_score_terms(np.float32)
        self._float64_terms: Array | None = None
        self._lock = threading.Lock()

    def __call__(self, queries: Array) -> tuple[Array, Array]:
        queries = np.ascontiguousarray((queries - self.center) / self.scale)
        indices, squared_distances, excluded_bound = self._find_candidates(queries, self.terms)
        query_norms = np.einsum("ij,ij->i", queries, queries)
        kth_distance = squared_distances[:, self.k - 1]
        rounding = 1e-6 * (query_norms + kth_distance)
        is_uncertain = (excluded_bound + query_norms - rounding < kth_distance) & (kth_distance > 0)
        if is_uncertain.any():
            indices[is_uncertain], squared_distances[is_uncertain], _ = self._find_candidates(
                queries[is_uncertain], self._get_float64_terms()
            )
        return indices[:, : self.k], np.sqrt(squared_distances[:, : self.k]) * self.scale

    def _get_float64_terms(self) -> Array:
        """Build the terms on first use, once for all threads. With duplicate points, every task needs them."""
        with self._lock:
            if self._float64_terms is None:
                self._float64_terms = self._build_score_terms(np.float64)
            return self._float64_terms

    def _build_score_terms(self, dtype: type) -> Array:
        terms = np.empty((len(self.points), self.points.shape[1] + 1), dtype=dtype)
        terms[:, :-1], terms[:, -1] = self.points, np.einsum("ij,ij->i", self.points, self.points)
        return terms

    def _find_candidates(self, queries: Array, terms: Array) -> tuple[Array, Array, Array]:
        """Return sorted candidate indices, their exact squared distances, and a lower bound on all other scores."""
        factors = np.column_stack([-2 * queries, np.ones(len(queries))]).astype(terms.dtype, order="C")
        scores = np.full((len(queries), min(self.k + _N_EXTRA_CANDIDATES, len(terms))), np.inf, dtype=terms.dtype)
        indices = np.zeros(scores.shape, dtype=np.int64)
        self._scan_points(factors, terms, scores, indices)
        squared_distances = np.empty(scores.shape)
        _compute_squared_distances(queries, self.points, indices, squared_distances)
        order = np.lexsort((indices, squared_distances))
        return np.take_along_axis(indices, order, 1), np.take_along_axis(squared_distances, order, 1), scores[:, -1]

    def _scan_points(self, factors: Array, terms: Array, scores: Array, indices: Array) -> None:
        _scan_lists(factors, np.ones((1, len(factors)), dtype=bool), terms, np.array([0, len(terms)]), scores, indices)


class _InvertedFileSearch(_BruteForceSearch):
    """Search of the k-means clusters ("lists") whose centroids are nearest to a query (Jégou et al. 2011).

    The points farthest from any centroid form a last list, which every query searches. A rare cell type may have no
    centroid, and noise would then scatter its cells over the lists.
    """

    def __init__(self, points: Array, k: int, threads: ThreadExecutor) -> None:
        centroids = _fit_centroids(points, -(-len(points) // _POINTS_PER_LIST), threads)
        lists, distances = (a[:, 0] for a in find_nearest_neighbors(centroids, 1, queries=points, threads=threads))
        n_outliers = min(math.ceil(_OUTLIER_FRACTION * len(points)), _MAX_OUTLIERS)
        lists[np.argsort(distances, kind="stable")[-n_outliers:]] = len(centroids)
        occupied, sizes = np.unique(lists, return_counts=True)
        self.centroids, self.order = centroids[occupied[:-1]], np.argsort(lists, kind="stable")
        self.bounds = np.append(0, sizes.cumsum())
        super().__init__(points[self.order], k)
        # Even the smallest lists must hold enough candidates.
        min_probes = int(np.searchsorted(np.sort(sizes).cumsum(), k + _N_EXTRA_CANDIDATES)) + 1
        n_probes = min(max(_N_PROBES, min_probes), len(self.centroids))
        self.probe_search = _BruteForceSearch((self.centroids - self.center) / self.scale, n_probes)

    def __call__(self, queries: Array) -> tuple[Array, Array]:
        indices, distances = super().__call__(queries)
        return self.order[indices], distances

    def _scan_points(self, factors: Array, terms: Array, scores: Array, indices: Array) -> None:
        probes = self.probe_search(factors[:, :-1] / -2)[0]
        # The nearest list comes first, so that few points of the others enter the sorted candidates.
        for selected in (probes[:, :1], np.insert(probes[:, 1:], 0, len(self.centroids), axis=1)):
            is_probed = np.zeros((len(self.centroids) + 1, len(factors)), dtype=bool)
            is_probed[selected.T, np.arange(len(factors))] = True
            _scan_lists(factors, is_probed, terms, self.bounds, scores, indices)


def _fit_centroids(points: Array, n_lists: int, threads: ThreadExecutor) -> Array:
    """Run a few iterations of k-means on a subsample."""
    sample = points[np.random.default_rng(0).permutation(len(points))[: _KMEANS_POINTS_PER_LIST * n_lists]]
    centroids = sample[:n_lists]
    for _ in range(_KMEANS_ITERATIONS):
        lists = _assign_lists(centroids, sample, threads)
        members = sparse.csr_array((np.ones(len(lists)), (lists, np.arange(len(lists)))), (n_lists, len(lists)))
        # The previous centroid counts as a member, so that an empty cluster keeps it.
        centroids = (members @ sample + centroids) / (members.sum(axis=1)[:, None] + 1)
    return centroids


def _assign_lists(centroids: Array, points: Array, threads: ThreadExecutor) -> Array:
    return find_nearest_neighbors(centroids, 1, queries=points, threads=threads)[0][:, 0]


@jit_fastmath_kernel
def _scan_lists(factors: Array, is_probed: Array, terms: Array, bounds: Array, scores: Array, indices: Array) -> None:
    """Merge the `terms` of each list, between its `bounds`, for the queries in its row of `is_probed`."""
    rows, selected = np.empty(len(factors), dtype=np.int64), np.empty_like(factors)
    for i in range(len(is_probed)):
        n_rows = 0
        for row in range(len(factors)):
            if is_probed[i, row]:
                rows[n_rows] = row
                for column in range(factors.shape[1]):
                    selected[n_rows, column] = factors[row, column]
                n_rows += 1
        if n_rows:
            for start in range(bounds[i], bounds[i + 1], _TILE_COLUMNS):
                tile = selected[:n_rows] @ terms[start : min(start + _TILE_COLUMNS, bounds[i + 1])].T
                _merge_smallest(tile, rows[:n_rows], start, scores, indices)


@jit_fastmath_kernel
def _merge_smallest(tile: Array, rows: Array, offset: int, scores: Array, indices: Array) -> None:
    """Merge a tile of scores into the sorted lists of `rows`. One SIMD comparison skips most chunks."""
    last, width = scores.shape[1] - 1, tile.shape[1]
    for i, row in enumerate(rows):
        threshold = scores[row, last]
        for start in range(0, width, _CHUNK_SIZE):
            if start + _CHUNK_SIZE <= width:
                has_smaller = False
                for step in range(_CHUNK_SIZE):
                    has_smaller |= tile[i, np.uint64(start + step)] < threshold
                if not has_smaller:
                    continue
            for column in range(start, min(start + _CHUNK_SIZE, width)):
                value = tile[i, column]
                if value < threshold:
                    rank = last
                    while rank > 0 and scores[row, rank - 1] > value:
                        scores[row, rank], indices[row, rank] = scores[row, rank - 1], indices[row, rank - 1]
                        rank -= 1
                    scores[row, rank], indices[row, rank] = value, offset + column
                    threshold = scores[row, last]


@jit_fastmath_kernel
def _compute_squared_distances(queries: Array, points: Array, indices: Array, out: Array) -> None:
    for row in range(len(indices)):
        for rank in range(indices.shape[1]):
            other, total = indices[row, rank], 0.0
            for column in range(points.shape[1]):
                total += (queries[row, column] - points[other, column]) ** 2
            out[row, rank] = total
