"""Nearest-neighbour search: exact up to `MAX_EXACT_POINTS`, and approximate above."""

from functools import partial
from typing import TypeAlias

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.neighbors import find_nearest_neighbors
from cytostate._numerics.parallel import ThreadExecutor

Neighbors: TypeAlias = tuple[Array, Array]  # indices and distances, nearest first

MAX_EXACT_POINTS = 50_000  # exact search is quadratic


def search_neighbors(points: Array, queries: Array, k: int, threads: ThreadExecutor) -> tuple[Neighbors, Neighbors]:
    """Return up to `k` neighbours among `points`: of each point (excluding itself), and of each query."""
    search = partial(find_nearest_neighbors, points, approximate=len(points) > MAX_EXACT_POINTS, threads=threads)
    internal = search(min(k, len(points) - 1)) if len(points) > 1 else _make_empty_neighbors(1, 0)
    return internal, search(min(k, len(points)), queries=queries) if len(queries) else _make_empty_neighbors(0, k)


def _make_empty_neighbors(n_queries: int, k: int) -> Neighbors:
    return np.zeros((n_queries, k), dtype=np.int64), np.zeros((n_queries, k))
