"""Pair counts by class and distance, for Ripley's K and L (Ripley 1977, J R Stat Soc B 39:172)."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from cytostate._messages import track_progress
from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_kernel
from cytostate._numerics.parallel import ThreadExecutor

from .marks import Marks, iter_permutations
from .spatial_index import BandIndex, build_band_index, find_ranges_near_box

_BANDS_PER_RADIUS = 5
_MAX_QUERIES, _MAX_PAIRS = 2048, 5 * 10**8  # per task


@dataclass(frozen=True)
class PairCounts:
    """Ordered pairs at a distance above 0 and below each radius."""

    counts: Array  # (1 + n_permutations, n_source, n_target, n_radii); the observed counts come first
    expected: Array  # (n_source, n_target, n_radii) expectation under label permutation
    per_pair: Array  # (n_source, n_target) contribution of one pair to K: area / number of pairs


def count_pairs(
    points: tuple[Array, Array],
    source: Marks,
    target: Marks,
    radii: Array,
    n_permutations: int,
    rng: np.random.Generator,
    executor: ThreadExecutor,
) -> PairCounts:
    """Count pairs between the source and target `points`, each (n_points, 2), at evenly spaced `radii`."""
    if len(points[0]) == 0 or len(points[1]) == 0:
        zeros = np.zeros((n_permutations + 1, source.n_columns, target.n_columns, len(radii)), dtype=np.int64)
        return PairCounts(zeros, zeros[0], np.full((source.n_columns, target.n_columns), np.nan))
    is_symmetric, height = target is source, radii[-1] / _BANDS_PER_RADIUS
    queries = build_band_index(points[0], height, group_duplicates=True)
    targets = queries if is_symmetric else build_band_index(points[1], height)
    source = source.select_cells(queries.order)
    target = source if is_symmetric else target.select_cells(targets.order)
    size = int(np.clip(_MAX_PAIRS // len(targets.x), 16, _MAX_QUERIES))
    tasks = [(start, min(start + size, len(queries.x))) for start in range(0, len(queries.x), size)]

    def count_range(source_marks: Marks, target_marks: Marks, start: int, stop: int) -> Array:
        # The first and last bin of each class take the pairs that are too close or too far.
        counts = np.zeros((source_marks.n_columns, target_marks.n_columns * (len(radii) + 2)), dtype=np.int64)
        codes = source_marks.values, target_marks.values
        _count_pairs_by_radius(queries, targets, *codes, start, stop, is_symmetric, radii[-1], len(radii), counts)
        return counts.reshape(source_marks.n_columns, target_marks.n_columns, -1)[..., 1:-1]

    permutations = iter_permutations(source, target, n_permutations, rng)
    tracked = track_progress(permutations, "Permutations", n_permutations + 1) if n_permutations else permutations
    counts = np.cumsum([sum(executor.run(partial(count_range, *marks), tasks)) for marks in tracked], axis=-1)
    if is_symmetric:
        counts = counts + counts.swapaxes(1, 2)
    n_pairs = np.outer(source.count_cells(), target.count_cells()).astype(np.float64)
    distinct = n_pairs - np.diag(source.count_cells()) if is_symmetric else n_pairs
    expected = (distinct / max(distinct.sum(), 1))[..., None] * counts[0].sum(axis=(0, 1))
    boxes = np.maximum(_compute_bounding_boxes(queries, source)[:, None], _compute_bounding_boxes(targets, target))
    areas = np.where(n_pairs > 0, (boxes[..., :2] + boxes[..., 2:]).prod(axis=-1), 0)
    return PairCounts(counts, expected, np.where(areas > 0, areas, np.nan) / np.maximum(n_pairs, 1))


def _compute_bounding_boxes(index: BandIndex, marks: Marks) -> Array:
    """Return the maxima of x, y, -x and -y in each class, with shape (n_classes, 4)."""
    extremes = np.full((4, marks.n_columns), -np.inf)
    for row, values in zip(extremes, (index.x, index.y, -index.x, -index.y), strict=True):
        np.maximum.at(row, marks.values, values)
    return extremes.T


@jit_kernel
def _count_pairs_by_radius(
    queries: BandIndex,
    targets: BandIndex,
    query_codes: Array,
    target_codes: Array,
    start: int,
    stop: int,
    is_symmetric: bool,
    radius: float,
    n_radii: int,
    counts: Array,
) -> None:
    """Add the queries `start:stop` to `counts` (n_source, n_target * (n_radii + 2)).

    If `is_symmetric`, queries and targets are identical and each unordered pair is counted once. Consecutive queries
    with equal coordinates share one search, since exports often give many cells a placeholder such as (0, 0).
    """
    ranges, bins = np.empty((len(targets.low), 2), dtype=np.int64), np.empty(1024, dtype=np.uint32)
    scale = n_radii / radius * (1 + 1e-14)  # a pair exactly at a radius is not within it
    run_counts, query = np.zeros_like(counts[0]), start
    while query < stop:
        x, y, run_stop = queries.x[query], queries.y[query], query + 1
        while run_stop < len(queries.x) and queries.x[run_stop] == x and queries.y[run_stop] == y:
            run_stop += 1
        class_counts = counts[query_codes[query]] if run_stop == query + 1 else run_counts
        n_ranges = find_ranges_near_box(targets, x, x, y, y, radius, y if is_symmetric else -np.inf, ranges)
        for range_index in range(n_ranges):
            first, last = max(ranges[range_index, 0], run_stop * is_symmetric), ranges[range_index, 1]
            while first < last:
                offset, size = np.uint64(first), np.uint64(min(last - first, len(bins)))
                for i in range(size):
                    squared_distance = (targets.x[offset + i] - x) ** 2 + (targets.y[offset + i] - y) ** 2
                    radius_bin = np.int32(min(np.sqrt(squared_distance) * scale, n_radii)) + (squared_distance > 0)
                    bins[i] = radius_bin + target_codes[offset + i] * (n_radii + 2)
                for i in range(size):
                    class_counts[bins[i]] += 1
                first += len(bins)
        if run_stop > query + 1:
            for code in query_codes[query : min(run_stop, stop)]:
                counts[code] += run_counts
            run_counts[:] = 0
        query = run_stop
