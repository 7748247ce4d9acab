"""Least-squares fit of the bi-exponential decay a1 exp(-r / l1) + a2 exp(-r / l2), with a1, a2 >= 0."""

import numpy as np

from cytostate._numerics.blocks import Array

DECAY_COLUMNS = ("a1", "l1", "a2", "l2", "residual")
_MIN_POINTS = 8
_COARSE_GRID_SIZE, _LOCAL_GRID = 40, np.linspace(-1, 1, 11)
_MAX_ITERATIONS, _TOLERANCE = 40, 2e-3
_CURVES_PER_BATCH = 256


def fit_decay(distances: Array, curves: Array) -> Array:
    """Return the `DECAY_COLUMNS` of `curves` (n_curves, n_distances); NaN for missing values or too few points.

    A curve that starts below zero gets negative amplitudes. An unused term has amplitude 0 and length NaN. Lengths are
    bounded by about a quarter of the first distance and 100 times the last.
    """
    fits = np.full((len(curves), len(DECAY_COLUMNS)), np.nan)
    if len(np.unique(distances)) >= _MIN_POINTS:
        complete_rows = np.flatnonzero(np.isfinite(curves).all(axis=1))
        for start in range(0, len(complete_rows), _CURVES_PER_BATCH):
            batch = complete_rows[start : start + _CURVES_PER_BATCH]
            fits[batch] = _fit_batch(distances, curves[batch])
    return fits


def evaluate_decay(distances: Array, fits: Array) -> Array:
    """Evaluate `fits` (n_curves, >= 4) at `distances`; the result has shape (n_curves, n_distances)."""
    amplitudes, lengths = fits[:, [0, 2], None], np.nan_to_num(fits[:, [1, 3], None], nan=1)
    return (amplitudes * np.exp(-distances / lengths)).sum(axis=1)


def _fit_batch(distances: Array, curves: Array) -> Array:
    """Fit by variable projection: a coarse grid search over both log lengths, then a shrinking local grid."""
    signs = np.where(curves[:, :5].sum(axis=1, keepdims=True) < 0, -1, 1)
    curves = signs * curves
    bounds = np.log([max(distances[0], distances[-1] / 100) / 4, 100 * distances[-1]])
    coarse = np.broadcast_to(np.linspace(bounds[0], bounds[1], _COARSE_GRID_SIZE), (1, 2, _COARSE_GRID_SIZE))
    amplitudes, grid_indices = _find_best_lengths(distances, curves, coarse)
    log_lengths, half_widths = (
        coarse[0, 0][grid_indices],
        np.full((len(curves), 2), 1.5 * np.ptp(bounds) / _COARSE_GRID_SIZE),
    )
    for _ in range(_MAX_ITERATIONS):
        active = np.flatnonzero(half_widths.max(axis=1) > _TOLERANCE)
        if len(active) == 0:
            break
        grids = (log_lengths[active, :, None] + half_widths[active, :, None] * _LOCAL_GRID).clip(*bounds)
        amplitudes[active], grid_indices = _find_best_lengths(distances, curves[active], grids)
        log_lengths[active] = best_lengths = np.take_along_axis(grids, grid_indices[..., None], axis=2)[..., 0]
        at_edge = (np.abs(_LOCAL_GRID[grid_indices]) == 1) & (amplitudes[active] > 0) & ~np.isin(best_lengths, bounds)
        half_widths[active] *= np.where(at_edge, 2, np.where(at_edge.any(axis=1, keepdims=True), 1, 0.3))
    lengths = np.where(amplitudes > 0, np.exp(log_lengths), np.nan)
    order = np.argsort(lengths, axis=1)
    amplitudes, lengths = (np.take_along_axis(values, order, axis=1) for values in (amplitudes, lengths))
    fits = np.stack([amplitudes, lengths], axis=2).reshape(-1, 4)
    residuals = np.square(curves - evaluate_decay(distances, fits)).sum(axis=1)
    fits[:, [0, 2]] *= signs
    return np.column_stack([fits, residuals])


def _find_best_lengths(distances: Array, curves: Array, grids: Array) -> tuple[Array, Array]:
    """Return the best amplitudes and their indices in `grids` (n_curves or 1, 2, grid_size), both (n_curves, 2)."""
    terms = np.exp(-distances * np.exp(-grids)[..., None])
    norms = np.sqrt(np.einsum("...k,...k->...", terms, terms))
    overlap = terms[:, 0] @ terms[:, 1].mT / (norms[:, 0, :, None] * norms[:, 1, None, :])
    projections = (terms @ curves[:, None, :, None])[..., 0] / norms
    p, q = projections[:, 0, :, None], projections[:, 1, None, :]
    determinant = np.where(overlap**2 < 1 - 1e-9, 1 - overlap**2, np.inf)
    a, b = (p - overlap * q) / determinant, (q - overlap * p) / determinant
    are_positive = (a > 0) & (b > 0)
    a, b = np.where(are_positive, a, (p >= q) * p.clip(0)), np.where(are_positive, b, (q > p) * q.clip(0))
    i, j = np.divmod((a * p + b * q).reshape(len(curves), -1).argmax(axis=1), grids.shape[2])
    rows, norms = np.arange(len(curves)), np.broadcast_to(norms, projections.shape)
    amplitudes = np.column_stack([a[rows, i, j] / norms[rows, 0, i], b[rows, i, j] / norms[rows, 1, j]])
    return amplitudes, np.column_stack([i, j])
