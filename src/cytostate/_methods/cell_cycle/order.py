"""Pseudotime along the ring: ranks, direction, origin and explained variance."""

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import Moments

N_BINS = 16


def compute_angular_ranks(angles: Array) -> Array:
    """Return the fraction of cells with a smaller angle, which is pseudotime in an asynchronous population."""
    order = np.argsort(angles)
    sorted_angles = angles[order]
    n_preceding = np.arange(len(angles), dtype=np.int32)
    n_preceding[1:][sorted_angles[1:] == sorted_angles[:-1]] = 0
    ranks = np.empty(len(angles))
    ranks[order] = np.maximum.accumulate(n_preceding) / len(angles)
    return ranks


def compute_explained_variance(bins: Moments) -> float:
    """Return the adjusted R² of the profiles on their angular bins."""
    n_cells, n_bins = bins.n_rows.sum(), np.count_nonzero(bins.n_rows)
    total = bins.squares.sum() - (bins.total.sum(axis=0) ** 2).sum() / n_cells
    within = bins.squares.sum() - (bins.total * bins.mean).sum()
    return float(np.clip(1 - within / max(n_cells - n_bins, 1) / (total / (n_cells - 1)), 0, 1))


def orient_time(bins: Moments, peaks: Array) -> tuple[int, float, float]:
    """Return the direction and origin that best align the first Fourier phase of each marker with `peaks`.

    `bins` holds the marker moments in `N_BINS` equal time bins; `peaks` (n_markers,) is NaN where unknown. The third
    value, in [0, 1], is the contrast between the two directions; it is 0 if `peaks` cannot distinguish them.
    """
    n_cells = bins.n_rows.sum()
    mean = bins.total.sum(axis=0) / n_cells
    std = np.sqrt(np.maximum(bins.squares.sum(axis=0) / n_cells - mean**2, 0))
    is_informative = np.isfinite(peaks) & (std > 1e-6 * np.abs(mean))
    phases = np.exp(2j * np.pi * (np.arange(N_BINS) + 0.5) / N_BINS)
    observed = (phases @ (bins.total - bins.n_rows * mean))[is_informative] / std[is_informative]
    expected = np.exp(2j * np.pi * peaks[is_informative])
    forward, backward = (observed / expected).sum(), (observed.conj() / expected).sum()
    direction, best = (1, forward) if abs(forward) >= abs(backward) else (-1, backward)
    contrast = abs(abs(forward) - abs(backward)) / max(abs(forward) + abs(backward), 1e-30)
    return direction, float(np.angle(best) / (2 * np.pi)), float(contrast) if contrast > 1e-6 else 0.0
