"""Permutation test of whether points are distributed in a simplex."""

from dataclasses import dataclass

import numpy as np

from cytostate._messages import track_progress
from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor

from .linear import compute_linear_affinities, find_max_volume_simplex
from .subsample import compute_principal_axes

NULLS = ("shuffled", "rotated")
_MAX_CELLS = 2000


@dataclass(frozen=True)
class SimplexTestResult:
    """The test statistic, and its values under each of `NULLS`."""

    overhang: float
    null: Array  # (n_permutations, len(NULLS))


def run_simplex_test(
    points: Array, k: int, n_permutations: int, rng: np.random.Generator, threads: ThreadExecutor
) -> SimplexTestResult:
    """Compare the leading k - 1 principal components with null distributions of equal covariance."""
    points = points[rng.permutation(len(points))[:_MAX_CELLS]].astype(np.float64)
    whitened = _whiten_points(points @ compute_principal_axes(points)[:, : k - 1])
    draws = threads.run(_compute_null_overhangs, [(whitened, stream) for stream in rng.spawn(n_permutations)])
    return SimplexTestResult(
        _compute_overhang(whitened), np.array(list(track_progress(draws, "Permutations", n_permutations)))
    )


def _compute_null_overhangs(whitened: Array, rng: np.random.Generator) -> tuple[float, float]:
    directions = rng.standard_normal(whitened.shape)
    rotated = directions * (np.linalg.norm(whitened, axis=1) / np.linalg.norm(directions, axis=1))[:, None]
    return _compute_overhang(_whiten_points(rng.permuted(whitened, axis=0))), _compute_overhang(_whiten_points(rotated))


def _compute_overhang(whitened: Array) -> float:
    """Return the mean distance of the points to the largest simplex whose vertices are among them."""
    vertices = whitened[find_max_volume_simplex(whitened, whitened.shape[1] + 1)]
    return float(np.linalg.norm(whitened - compute_linear_affinities(whitened, vertices) @ vertices, axis=1).mean())


def _whiten_points(points: Array) -> Array:
    """Apply ZCA whitening: zero mean and identity covariance, with the smallest rotation."""
    centered = points - points.mean(axis=0)
    variances, axes = np.linalg.eigh(centered.T @ centered / len(points))
    return centered @ (axes / np.sqrt(np.maximum(variances, 1e-12 * variances[-1]))) @ axes.T
