"""Intervals for proportions: calibrated on real cohorts for the guided fit, and a bootstrap for the others."""

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.constrained_lstsq import Constraint, solve_constrained
from cytostate._numerics.parallel import ThreadExecutor

from .factorize import normalize_rows

# Half-widths on the arcsine square-root scale, set for a coverage of 90% (docs/accuracy.md).
_HALF_WIDTH = 0.08
_HALF_WIDTH_PER_STD = 0.14
_LEARNED_HALF_WIDTH = 0.1
_N_STANDARD_ERRORS = 1.96
_ROWS_PER_TASK = 512


def compute_empirical_interval(proportions: Array, residual_std: float, is_learned: Array) -> Array:
    """Return the bounds (2, n_samples, k) within which measured proportions lay in cohorts with this `residual_std`.

    `is_learned` (k,) marks states and unknown components, whose errors are larger.
    """
    half_widths = _HALF_WIDTH + _HALF_WIDTH_PER_STD * residual_std + _LEARNED_HALF_WIDTH * is_learned
    angles = np.arcsin(np.sqrt(np.minimum(proportions, 1)))
    return np.sin(np.clip([angles - half_widths, angles + half_widths], 0, np.pi / 2)) ** 2


def compute_bootstrap_interval(
    values: Array,
    profiles: Array,
    abundances: Array,
    constraint: Constraint,
    n_draws: int,
    rng: np.random.Generator,
    threads: ThreadExecutor,
) -> Array:
    """Return the bounds (2, n_samples, k) at 1.96 standard errors over resampled genes, with `profiles` fixed.

    `values` is (n_samples, n_genes), `profiles` (k, n_genes), and `abundances` (n_samples, k) is their solution.
    """
    n_genes = profiles.shape[1]
    gene_counts = [np.bincount(rng.integers(n_genes, size=n_genes), minlength=n_genes) for _ in range(n_draws)]

    def compute_bounds(start: int) -> Array:
        rows = slice(start, start + _ROWS_PER_TASK)
        estimate = normalize_rows(abundances[rows])
        squares = np.zeros_like(estimate)
        for counts in gene_counts:
            resampled = profiles * counts
            products = values[rows] @ resampled.T
            solution = solve_constrained(resampled @ profiles.T, products, constraint, initial=abundances[rows])
            squares += (normalize_rows(solution) - estimate) ** 2
        margin = _N_STANDARD_ERRORS * np.sqrt(squares / n_draws)
        return np.clip([estimate - margin, estimate + margin], 0, 1)

    return np.concatenate(threads.map(compute_bounds, range(0, len(values), _ROWS_PER_TASK)), axis=1)
