"""Exact 2-D k-nearest-neighbour search in chunks, without an (n_cells, k) array in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_kernel
from cytostate._numerics.parallel import ThreadExecutor

from .spatial_index import BandIndex, build_band_index, estimate_cell_spacing, find_ranges_near_box

T = TypeVar("T")

MIN_CELLS_FOR_THREADING = 20_000  # smaller samples are processed by one thread each
_ENTRIES_PER_CHUNK, _MAX_CHUNK_SIZE = 2**19, 2**14
_BAND_HEIGHT = 3  # in cell spacings
# Rows of the float and integer work buffers, which describe the candidate pool.
_X, _Y, _SQUARE = range(3)
_TARGET, _CLOSE, _BUCKET, _INDEX_IN_BUCKET, _BUCKET_START, _SORTED = range(6)


@dataclass(frozen=True)
class NeighborChunk:
    """The neighbours of a range of queries, nearest first. Indices refer to the order of the band indices."""

    queries: slice
    neighbors: Array  # (n_queries, k), uint32
    distance_sums: Array  # (k,)
    nearest: Array  # (n_queries,) the distance to the nearest neighbour


@dataclass(frozen=True)
class KnnIndex:
    """Spatial indices of the query cells and of the target cells."""

    queries: BandIndex
    targets: BandIndex
    self_indices: Array  # each query's index among the targets, or -1; a cell is not its own neighbour
    height: float

    @classmethod
    def from_points(cls, points: Array, queries: Array, targets: Array) -> "KnnIndex":
        """Index the rows `queries` and `targets` of `points` (n_points, 2). Both are sorted and may overlap."""
        target_points = points.take(targets, axis=0)
        height = _BAND_HEIGHT * estimate_cell_spacing(target_points)
        target_index = build_band_index(target_points, height)
        if np.array_equal(queries, targets):
            query_index, self_indices = target_index, np.arange(len(targets))
        else:
            query_index = build_band_index(points.take(queries, axis=0), height)
            cells = targets[target_index.order]
            first = min(queries[0], targets[0])
            target_lookup = np.full(max(queries[-1], targets[-1]) + 1 - first, -1)
            target_lookup[cells - first] = np.arange(len(cells))
            self_indices = target_lookup[queries[query_index.order] - first]
        return cls(query_index, target_index, self_indices, height)

    @property
    def max_neighbors(self) -> int:
        """The largest k that every query supports."""
        return len(self.targets.x) - int(self.self_indices.max() >= 0)

    def map_chunks(self, function: Callable[[NeighborChunk], T], k: int, executor: ThreadExecutor) -> Iterator[T]:
        """Yield `function` applied to each chunk of queries with their `k` nearest targets."""
        n_queries, size = len(self.self_indices), min(_ENTRIES_PER_CHUNK // k + 1, _MAX_CHUNK_SIZE)
        n_chunks = 1 if n_queries < size // 4 else 2 * -(-n_queries // (2 * size))
        n_nearest = k + len(self.targets.x) - self.max_neighbors

        def search_chunk(i: int) -> T:
            rows = slice(i * n_queries // n_chunks, (i + 1) * n_queries // n_chunks)
            x, y = self.queries.x[rows], self.queries.y[rows]
            outputs = np.empty((len(x), k), dtype=np.uint32), np.zeros(k), np.empty(len(x))
            _search_neighbors(self.targets, x, y, self.self_indices[rows], self.height, n_nearest, *outputs)
            return function(NeighborChunk(rows, *outputs))

        return executor.run(search_chunk, zip(range(n_chunks)))


@jit_kernel
def _search_neighbors(
    targets: BandIndex,
    query_x: Array,
    query_y: Array,
    self_indices: Array,
    height: float,
    n_nearest: int,
    neighbors: Array,
    distance_sums: Array,
    nearest: Array,
) -> None:
    """Fill `neighbors`, `distance_sums` and `nearest`, whose shapes are those of `NeighborChunk`.

    Consecutive queries are adjacent, so they reuse one candidate pool, and each initializes its search radius from the
    previous query's.
    """
    ranges = np.empty((len(targets.low), 2), dtype=np.int64)
    float_buffer, int_buffer = np.empty((3, 8 * n_nearest + 256)), np.empty((6, 8 * n_nearest + 256), dtype=np.uint32)
    squared_distances, target_indices = np.empty(n_nearest + 1), np.empty(n_nearest + 1, dtype=np.uint32)
    left = right = bottom = top = pool_radius = last_x = last_y = np.inf
    radius, n_pool, radius_factor = 0.0, np.int64(0), 1 + 1 / np.sqrt(n_nearest)
    for query in range(len(query_x)):
        x, y = query_x[query], query_y[query]
        displacement = np.sqrt((x - last_x) ** 2 + (y - last_y) ** 2)
        if x != last_x or y != last_y:
            max_radius = (radius + displacement) * (1 + 1e-9)  # by the triangle inequality
            radius = min(radius * radius_factor, max_radius) if displacement < 2 * radius + 4 * height else 0.0
            while True:
                if not (left <= x <= right and bottom <= y <= top and radius <= pool_radius <= 2 * radius + height):
                    left, right, pool_radius = x, x + height, radius + height / 4
                    bottom, top = _get_batch_y_range(query_x, query_y, query, height)
                    n_ranges = find_ranges_near_box(targets, left, right, bottom, top, pool_radius, -np.inf, ranges)
                    n_pool = np.int64(0)
                    for range_index in range(n_ranges):
                        n_pool += ranges[range_index, 1] - ranges[range_index, 0]
                    if n_pool + 2 > float_buffer.shape[1]:
                        float_buffer, int_buffer = np.empty((3, 2 * n_pool)), np.empty((6, 2 * n_pool), dtype=np.uint32)
                    _fill_pool(targets, ranges, n_ranges, float_buffer, int_buffer)
                if _select_nearest(
                    x, y, radius * radius, n_pool, float_buffer, int_buffer, squared_distances, target_indices
                ):
                    break
                expanded_radius = 1.25 * radius + height / 8
                radius = min(expanded_radius, max_radius) if radius < max_radius else expanded_radius
            radius, last_x, last_y = np.sqrt(squared_distances[n_nearest - 1]), x, y
            for rank in range(n_nearest):
                squared_distances[rank] = np.sqrt(squared_distances[rank])
        # Drop the query itself, which may have any rank among points with identical coordinates.
        shift = np.uint64(self_indices[query] >= 0)
        for rank in range(np.uint64(len(distance_sums))):
            neighbors[query, rank] = target_indices[rank + shift]
            distance_sums[rank] += squared_distances[rank + shift]
        nearest[query] = squared_distances[shift]
        for rank in range(len(distance_sums) if shift else 0):
            if target_indices[rank] == self_indices[query]:
                break
            neighbors[query, rank] = target_indices[rank]


@jit_kernel
def _get_batch_y_range(x: Array, y: Array, first: int, height: float) -> tuple[float, float]:
    """Return the range of y among the consecutive queries within `height` of the query `first`."""
    bottom = top = y[first]
    for query in range(first, len(x)):
        if not (x[first] <= x[query] <= x[first] + height and abs(y[query] - y[first]) <= height):
            break
        bottom, top = min(bottom, y[query]), max(top, y[query])
    return bottom, top


@jit_kernel
def _fill_pool(targets: BandIndex, ranges: Array, n_ranges: int, float_buffer: Array, int_buffer: Array) -> None:
    offset = np.uint64(0)
    for range_index in range(n_ranges):
        start, size = np.uint64(ranges[range_index, 0]), np.uint64(ranges[range_index, 1] - ranges[range_index, 0])
        for i in range(size):
            float_buffer[_X, offset + i], float_buffer[_Y, offset + i] = targets.x[start + i], targets.y[start + i]
            int_buffer[_TARGET, offset + i] = start + i
        offset += size


@jit_kernel
def _select_nearest(
    x: float,
    y: float,
    limit: float,
    n_pool: np.int64,
    float_buffer: Array,
    int_buffer: Array,
    squared_distances: Array,
    target_indices: Array,
) -> bool:
    """Stably sort the nearest candidates into the outputs; return False if too few are within `limit` (squared).

    Squared distances in a plane are about uniform, so a bucket sort leaves few moves for the insertion sort.
    """
    one, n_nearest, size = np.uint64(1), np.uint64(len(target_indices) - 1), np.uint64(n_pool)
    for i in range(size):
        float_buffer[_SQUARE, i] = (float_buffer[_X, i] - x) ** 2 + (float_buffer[_Y, i] - y) ** 2
    n_close = np.uint64(0)
    for i in range(size):
        int_buffer[_CLOSE, n_close] = i
        n_close += np.uint64(float_buffer[_SQUARE, i] <= limit)
    if n_close < n_nearest:
        return False
    n_buckets = np.minimum(n_close + n_close, np.uint64(int_buffer.shape[1] - 2))
    scale = n_buckets / (limit + 1e-300)
    for bucket in range(n_buckets + one + one):
        int_buffer[_BUCKET_START, bucket] = 0
    for i in range(n_close):
        key = np.uint64(np.int64(float_buffer[_SQUARE, int_buffer[_CLOSE, i]] * scale))
        int_buffer[_BUCKET, i], int_buffer[_INDEX_IN_BUCKET, i] = key, int_buffer[_BUCKET_START, key]
        int_buffer[_BUCKET_START, key] += 1
    total = np.uint64(0)
    for bucket in range(n_buckets + one):
        int_buffer[_BUCKET_START, bucket], total = total, total + int_buffer[_BUCKET_START, bucket]
    for i in range(n_close):
        bucket_start = int_buffer[_BUCKET_START, int_buffer[_BUCKET, i]]
        int_buffer[_SORTED, bucket_start + int_buffer[_INDEX_IN_BUCKET, i]] = int_buffer[_CLOSE, i]
    for i in range(n_close):
        candidate = int_buffer[_SORTED, i]
        squared_distance, insert_index = float_buffer[_SQUARE, candidate], np.minimum(np.uint64(i), n_nearest)
        while insert_index and squared_distances[insert_index - one] > squared_distance:
            squared_distances[insert_index] = squared_distances[insert_index - one]
            target_indices[insert_index] = target_indices[insert_index - one]
            insert_index -= one
        squared_distances[insert_index], target_indices[insert_index] = squared_distance, int_buffer[_TARGET, candidate]
    return True
