"""Linear archetypal analysis (Cutler and Breiman 1994): the least-squares simplex within the data's convex hull."""

from typing import TypeAlias

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.constrained_lstsq import solve_constrained

from .subsample import compute_principal_axes

_MAX_ITERATIONS = 200
_RANDOM_STARTS = 3
_TRIAL_TOLERANCE, _TOLERANCE = 1e-2, 1e-5
_ConvexCombination: TypeAlias = tuple[Array, Array]  # point indices and their coefficients


def compute_linear_affinities(points: Array, archetypes: Array, initial: Array | None = None) -> Array:
    """Return the (n_points, k) convex combinations of the (k, n_dims) `archetypes` that are nearest to `points`."""
    return solve_constrained(archetypes @ archetypes.T, points @ archetypes.T, "simplex", initial=initial)


def find_max_volume_simplex(points: Array, k: int) -> Array:
    """Return the indices of `k` points that span a large simplex: each is furthest from the plane of the others."""
    vertices = [int(np.square(points - points.mean(axis=0)).sum(axis=1).argmax())]
    while len(vertices) < k:
        vertices.append(_find_furthest_from_plane(points, vertices))
    for _ in range(2 * k):
        vertices = [*vertices[1:], _find_furthest_from_plane(points, vertices[1:])]
    return np.array(vertices)


def fit_linear_archetypes(points: Array, k: int, rng: np.random.Generator) -> Array:
    """Return (k, n_dims) float64 archetypes. Several initialisations guard against a vertex on a few outliers."""
    points = points.astype(np.float64)
    initializations = [find_max_volume_simplex(points @ compute_principal_axes(points)[:, : k - 1], k)]
    initializations += [rng.choice(len(points), k, replace=False) for _ in range(_RANDOM_STARTS)]
    trials = [
        _run_alternating_least_squares(points, [(vertices[[j]], np.ones(1)) for j in range(k)], _TRIAL_TOLERANCE)
        for vertices in initializations
    ]
    return _combine_points(
        points, _run_alternating_least_squares(points, min(trials, key=lambda trial: trial[1])[0], _TOLERANCE)[0]
    )


def _run_alternating_least_squares(
    points: Array, combinations: list[_ConvexCombination], tolerance: float
) -> tuple[list[_ConvexCombination], float]:
    """Update the affinities and each archetype in turn. Return the archetypes and the sum of squared errors."""
    archetypes, total = _combine_points(points, combinations), np.square(points).sum()
    affinities, previous = None, np.inf
    for _ in range(_MAX_ITERATIONS):
        affinities = compute_linear_affinities(points, archetypes, affinities)
        gram, sums = affinities.T @ affinities, affinities.T @ points
        error = total - np.vdot(archetypes, 2 * sums - gram @ archetypes)
        if previous - error <= tolerance * error + 1e-12 * total:
            break
        previous = error
        for j in np.flatnonzero(gram.diagonal() > 0):
            target = archetypes[j] + (sums[j] - gram[j] @ archetypes) / gram[j, j]
            indices, coefficients = combinations[j] = _run_frank_wolfe_step(points, *combinations[j], target)
            archetypes[j] = coefficients @ points[indices]
    return combinations, float(error)


def _combine_points(points: Array, combinations: list[_ConvexCombination]) -> Array:
    return np.array([coefficients @ points[indices] for indices, coefficients in combinations])


def _run_frank_wolfe_step(points: Array, indices: Array, coefficients: Array, target: Array) -> _ConvexCombination:
    """Move a convex combination of `points` towards `target` by one fully corrective Frank-Wolfe step."""
    best = (points @ (target - coefficients @ points[indices])).argmax()
    if best not in indices:
        indices, coefficients = np.append(indices, best), np.append(coefficients, 0)
    coefficients = compute_linear_affinities(target[None], points[indices], coefficients[None])[0]
    return indices[coefficients > 0], coefficients[coefficients > 0]


def _find_furthest_from_plane(points: Array, vertices: list[int]) -> int:
    offsets = points - points[vertices[0]]
    projections = offsets @ np.linalg.qr(offsets[vertices[1:]].T)[0]
    return int((np.einsum("ij,ij->i", offsets, offsets) - np.einsum("ij,ij->i", projections, projections)).argmax())
