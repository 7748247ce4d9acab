"""Unit profiles, whose dot product r is the Pearson correlation of two cells, and their MDS kernel."""

from typing import Literal, TypeAlias

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_fastmath_kernel
from cytostate._numerics.neighbors import find_nearest_neighbors
from cytostate._numerics.parallel import ThreadExecutor

# The distance between two cells is (1 - |r|) / 2 in the published, absolute form, and (1 - r) / 2 in the signed one.
Form: TypeAlias = Literal["absolute", "signed"]

_TILE_COLUMNS, _TILE_ROWS = 512, 256  # one kernel tile fits in the CPU cache
_OUTLIER_NEIGHBORS = 10


@jit_fastmath_kernel
def compute_unit_profiles(block: Array) -> Array:
    """Centre each row and scale it to unit norm, as float32. A constant or non-finite row gives NaN."""
    n_cells, n_markers = block.shape
    profiles = np.empty((n_cells, n_markers), dtype=np.float32)
    for cell in range(n_cells):
        mean = squares = 0.0
        for marker in range(n_markers):
            mean += block[cell, marker]
        mean /= n_markers
        for marker in range(n_markers):
            squares += (block[cell, marker] - mean) ** 2
        scale = 1 / np.sqrt(squares) if 1e-13 * mean * mean < squares < np.inf else np.nan
        for marker in range(n_markers):
            profiles[cell, marker] = (block[cell, marker] - mean) * scale
    return profiles


def compute_absolute_kernel(profiles: Array, others: Array) -> Array:
    """Return -(1 - abs(r))^2 / 8 between two sets of unit profiles, shape (len(profiles), len(others))."""
    values = profiles @ others.T
    _correlation_to_kernel(values.reshape(-1))
    return values


def multiply_kernel(profiles: Array, others: Array, vectors: Array) -> Array:
    """Compute ``compute_absolute_kernel(profiles, others) @ vectors`` in tiles."""
    product = np.zeros((len(profiles), vectors.shape[1]), dtype=np.float32)
    for start in range(0, len(profiles), _TILE_ROWS):
        rows = slice(start, start + _TILE_ROWS)
        for column_start in range(0, len(others), _TILE_COLUMNS):
            columns = slice(column_start, column_start + _TILE_COLUMNS)
            product[rows] += compute_absolute_kernel(profiles[rows], others[columns]) @ vectors[columns]
    return product


def multiply_centered_kernel(profiles: Array, vectors: Array, threads: ThreadExecutor) -> Array:
    """Multiply the double-centred kernel by `vectors` (n_cells, k) without materializing the kernel."""
    centred = np.ascontiguousarray(vectors - vectors.mean(axis=0), dtype=np.float32)
    tasks = [
        (profiles[start : start + _TILE_COLUMNS], profiles, centred) for start in range(0, len(profiles), _TILE_COLUMNS)
    ]
    product = np.concatenate(list(threads.run(multiply_kernel, tasks)), dtype=np.float64)
    return product - product.mean(axis=0)


def find_outliers(profiles: Array, threads: ThreadExecutor) -> Array:
    """Return the cells with the largest kNN distance, removed while the Gaussian likelihood of the rest improves."""
    n_cells = len(profiles)
    points = profiles.astype(np.float64)
    distances = find_nearest_neighbors(
        np.vstack([points, -points]), _OUTLIER_NEIGHBORS + 1, queries=points, threads=threads
    )[1]
    scores = (distances[:, 1:] ** 2 / 4).mean(axis=1)
    order = np.argsort(scores, kind="stable")
    sorted_scores = scores[order] - scores.mean()
    n_retained = np.arange(n_cells, n_cells // 2, -1)
    variance = (
        np.cumsum(sorted_scores**2)[n_retained - 1] - np.cumsum(sorted_scores)[n_retained - 1] ** 2 / n_retained
    ) / (n_retained - 1)
    cost = n_retained * np.log(2 * np.pi * np.maximum(variance, 1e-30)) / 2 + (n_retained - 1) / 2
    return order[n_retained[np.argmax(np.append(np.diff(cost) >= 0, True))] :]


@jit_fastmath_kernel
def _correlation_to_kernel(values: Array) -> None:
    for i in range(len(values)):
        distance = np.float32(1) - abs(values[i])
        values[i] = np.float32(-0.125) * distance * distance
