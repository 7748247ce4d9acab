"""Stage 1 of XDec-SM: constrained matrix factorization by alternating least squares with momentum.

The problem is that of EDec (Onuchic et al. 2016); the momentum restart follows O'Donoghue and Candès (2015).
"""

from dataclasses import dataclass

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.constrained_lstsq import run_active_set, solve_constrained
from cytostate._numerics.jit import jit_fastmath_kernel
from cytostate._numerics.matching import match_columns

TOLERANCE = 1e-10
_MAX_ITERATIONS = 2000
_MIN_CONVERGED_STEPS = 3
_N_SWEEPS = 3  # of coordinate descent on the profiles in each iteration
_MIN_AGREEMENT = 0.99  # Pearson correlation at which two components count as the same


@dataclass(frozen=True)
class MixtureFactors:
    """One local optimum of a factorization."""

    proportions: Array  # (n_samples, k)
    profiles: Array  # (k, n_genes)
    objective: float
    n_iterations: int
    converged: bool


def normalize_rows(values: Array) -> Array:
    """Divide each row of `values` by its sum; an all-zero row stays zero."""
    return values / np.maximum(values.sum(axis=1, keepdims=True), 1e-300)


def solve_proportions(values: Array, profiles: Array) -> Array:
    """Return the least-squares proportions (n_samples, k) on the simplex for fixed `profiles` (k, n_genes)."""
    return solve_constrained(profiles @ profiles.T, values @ profiles.T, "simplex")


def solve_profiles(values: Array, proportions: Array) -> Array:
    """Return the least-squares profiles (k, n_genes) in [0, 1] for fixed `proportions` (n_samples, k)."""
    return solve_constrained(proportions.T @ proportions, (proportions.T @ values).T, "box").T


def factorize_mixtures(
    values: Array, k: int, rng: np.random.Generator, tolerance: float = TOLERANCE, basis: Array | None = None
) -> MixtureFactors:
    """Minimize the residual sum of squares of `values`, float64 (n_samples, n_genes), from one random start.

    With `basis` (rank, n_genes), whose rows are orthonormal, the matrix to factorize is ``values @ basis``.
    """
    proportions = rng.dirichlet(np.full(k, 1 / k), len(values))
    targets = proportions.T @ values if basis is None else proportions.T @ values @ basis
    profiles = solve_constrained(proportions.T @ proportions, targets.T, "box").T
    return refine_factors(values, proportions, profiles, tolerance, basis)


def refine_factors(
    values: Array, proportions: Array, profiles: Array, tolerance: float, basis: Array | None
) -> MixtureFactors:
    """Iterate as `factorize_mixtures` does, from the feasible `proportions` and `profiles`."""
    values, profiles = np.ascontiguousarray(values), np.ascontiguousarray(profiles)
    basis = np.empty((0, 0)) if basis is None else basis
    total = float(np.vdot(values, values))
    min_decrease = tolerance * max(total - len(values) * float(np.square(values.mean(axis=0)).sum()), 1e-4 * total)
    previous, rss, n_momentum_steps, n_converged_steps, n_iterations = profiles, np.inf, 0, 0, 0
    while n_converged_steps < _MIN_CONVERGED_STEPS and n_iterations < _MAX_ITERATIONS:
        n_iterations += 1
        momentum = n_momentum_steps / (n_momentum_steps + 3)
        new_proportions, new_profiles, explained = _update_factors(
            values, basis, proportions, profiles, previous, momentum
        )
        new_rss = total - explained
        if new_rss > rss and n_momentum_steps:
            n_momentum_steps = 0
            continue
        n_converged_steps = n_converged_steps + 1 if rss - new_rss <= min_decrease else 0
        proportions, previous, profiles, rss = new_proportions, profiles, new_profiles, new_rss
        n_momentum_steps += 1
    return MixtureFactors(proportions, profiles, max(rss, 0.0), n_iterations, n_converged_steps == _MIN_CONVERGED_STEPS)


@jit_fastmath_kernel
def _update_factors(
    values: Array, basis: Array, proportions: Array, profiles: Array, previous: Array, momentum: float
) -> tuple[Array, Array, float]:
    """Return the next proportions and profiles, and the sum of squares that they explain.

    An empty `basis` is the identity.
    """
    proportions, profiles = proportions.copy(), profiles + momentum * (profiles - previous)
    targets = values @ (profiles @ basis.T if len(basis) else profiles).T
    run_active_set(profiles @ profiles.T, targets, proportions, np.inf, True)
    gram, targets = proportions.T @ proportions, proportions.T @ values
    if len(basis):
        targets = targets @ basis
    for _ in range(_N_SWEEPS):
        _sweep_profiles(gram, targets, profiles)
    return (
        proportions,
        profiles,
        2 * targets.ravel() @ profiles.ravel() - gram.ravel() @ (profiles @ profiles.T).ravel(),
    )


@jit_fastmath_kernel
def _sweep_profiles(gram: Array, targets: Array, profiles: Array) -> None:
    """Minimize over each row of `profiles` in turn, within [0, 1], in place. This vectorises over the genes."""
    for i in range(len(gram)):
        fitted, step = gram[i] @ profiles, 1 / gram[i, i] if gram[i, i] > 0 else 0.0
        for gene in range(len(fitted)):
            profiles[i, gene] = min(max(profiles[i, gene] + step * (targets[i, gene] - fitted[gene]), 0.0), 1.0)


def select_best_start(starts: list[MixtureFactors]) -> tuple[MixtureFactors, int]:
    """Return the start with the lowest objective, and the number of starts that have the same components."""
    best = min(starts, key=lambda start: start.objective)
    others = [match_columns(best.proportions, start.proportions)[1] for start in starts if start is not best]
    return best, 1 + sum(bool(correlations.min() >= _MIN_AGREEMENT) for correlations in others)
