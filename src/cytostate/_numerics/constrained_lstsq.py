"""Batched constrained least squares with a shared Gram matrix, by the active-set method (Lawson and Hanson 1974)."""

from typing import Literal

import numpy as np

from .blocks import Array
from .jit import jit_fastmath_kernel, jit_kernel

Constraint = Literal["nonnegative", "box", "simplex"]

_RIDGE = 1e-13
_CACHE_BYTES = 2**21


def solve_constrained(gram: Array, targets: Array, constraint: Constraint, *, initial: Array | None = None) -> Array:
    """Minimise ``x' gram x / 2 - b' x`` exactly for each row b of `targets`, giving float64 of shape (n_rows, k).

    To fit ``y ~ x @ A``, pass ``A @ A.T`` and ``y @ A.T``. The constraints are ``x >= 0`` ("nonnegative"), ``0 <= x <=
    1`` ("box"), or ``x >= 0`` with ``sum(x) = 1`` ("simplex"). A feasible `initial` solution is a warm start, and is
    not mutated.
    """
    simplex = constraint == "simplex"
    upper = 1.0 if constraint == "box" else np.inf
    gram, targets = (np.require(side, np.float64, ["C", "W"]) for side in (gram, targets))
    if initial is None:
        regularized, scale = _regularize_gram(gram, simplex)
        solution = _initialize_solution(regularized, targets / scale, upper, simplex)
    else:
        solution = np.array(initial, np.float64, order="C")
    run_active_set(gram, targets, solution, upper, simplex)
    return solution


@jit_kernel
def _regularize_gram(gram: Array, simplex: bool) -> tuple[Array, float]:
    """Return a positive definite equivalent of `gram`, and the scale by which it was divided."""
    k, trace = len(gram), 0.0
    for i in range(k):
        trace += gram[i, i]
    scale, regularized = trace / k if trace else 1.0, np.empty((k, k))
    for i in range(k):
        for j in range(k):
            # Adding 1 is constant on the simplex, and makes the Gram matrix of k centred vertices invertible.
            regularized[i, j] = gram[i, j] / scale + simplex
        regularized[i, i] += _RIDGE * (regularized[i, i] + (regularized[i, i] <= 0))
    return regularized, scale


def _initialize_solution(gram: Array, targets: Array, upper: float, simplex: bool) -> Array:
    """Return the unconstrained solution clipped to the feasible set, which predicts most of the active set."""
    inverse = np.linalg.pinv(gram, rcond=1e-10, hermitian=True)
    solution = targets @ inverse
    if not simplex:
        return solution.clip(0, upper, out=solution)
    ones, inverse_sums = np.ones(len(gram)), inverse.sum(axis=0)
    solution += np.outer(1 - solution @ ones, inverse_sums / inverse_sums.sum())
    np.maximum(solution, 0, out=solution)
    return solution / (solution @ ones)[:, None]


@jit_fastmath_kernel
def _invert_free_submatrix(gram: Array, free: Array, inverse: Array) -> None:
    """Write the inverse of the free submatrix of `gram` to `inverse`, by the sweep operator. Other entries are 0."""
    k = len(gram)
    for i in range(k):
        for j in range(k):
            inverse[i, j] = gram[i, j] * free[i] * free[j]
    for pivot in range(k):
        if free[pivot]:
            factor = 1 / max(inverse[pivot, pivot], _RIDGE * gram[pivot, pivot])
            inverse[pivot, pivot] = 1.0
            for j in range(k):
                inverse[pivot, j] *= factor
            for i in range(k):
                if free[i] and i != pivot:
                    multiple = inverse[i, pivot]
                    inverse[i, pivot] = 0.0
                    for j in range(k):
                        inverse[i, j] -= multiple * inverse[pivot, j]


@jit_fastmath_kernel
def run_active_set(gram: Array, targets: Array, solution: Array, upper: float, simplex: bool) -> None:
    """Solve as `solve_constrained` does, in place from the feasible `solution`. Other kernels can call this.

    Most rows use one of a few free sets, so `inverses` is a hash table keyed by `cached_free_sets`.
    The free set is unpredictable, so the main path is branchless.
    """
    k = len(gram)
    gram, scale = _regularize_gram(gram, simplex)
    n_cached = max(min(_CACHE_BYTES // (8 * k * k), 2 * len(targets) - 1, 1021), 1)
    inverses, cached_free_sets = np.empty((n_cached, k, k)), np.full((n_cached, k), 2, np.int8)
    free = np.empty(k, np.int8)
    target, descent, step, inverse_sums = np.empty(k), np.empty(k), np.empty(k), np.empty(k)
    for row in range(len(targets)):
        x = solution[row]
        tolerance = 0.0
        for i in range(k):
            free[i], target[i] = (x[i] > 0) & (x[i] < upper), targets[row, i] / scale
            tolerance = max(tolerance, 1e-11 * abs(target[i]))
        at_optimum = False
        for _ in range(20 * k + 20):
            multiplier, n_free = 0.0, 0
            for i in range(k):
                total = target[i]
                for j in range(k):
                    total -= gram[i, j] * x[j]
                descent[i] = total
                multiplier += total * free[i]
                n_free += free[i]
            # On the simplex only differences from the multiplier of the sum count.
            multiplier = multiplier / n_free if simplex else 0.0
            for i in range(k):
                descent[i] -= multiplier
            if at_optimum:
                entering, max_violation = -1, tolerance + 1e-11 * abs(multiplier)
                for i in range(k):
                    # Free variables count too: a nearly singular block leaves a residual, which one more step removes.
                    can_increase, can_decrease = free[i] | (x[i] <= 0), free[i] | (x[i] > 0)
                    kkt_violation = max(descent[i] * can_increase, -descent[i] * can_decrease)
                    if kkt_violation > max_violation:
                        entering, max_violation = i, kkt_violation
                if entering < 0:
                    break
                free[entering] = 1

            cache_index = 0
            for i in range(k):
                cache_index = (2 * cache_index + free[i]) & 0xFFFFFFFFFFFFFFF
            cache_index %= len(inverses)
            is_cached = True
            for i in range(k):
                is_cached &= cached_free_sets[cache_index, i] == free[i]
                cached_free_sets[cache_index, i] = free[i]
            if not is_cached:
                _invert_free_submatrix(gram, free, inverses[cache_index])

            step_sum, inverse_total = 0.0, 0.0
            for i in range(k):
                total, ones = 0.0, 0.0
                for j in range(k):
                    total += inverses[cache_index, i, j] * descent[j]
                    ones += inverses[cache_index, i, j]
                step[i], inverse_sums[i] = total, ones
                step_sum += total
                inverse_total += ones
            step_length, blocking = 1.0, -1
            shift = step_sum / inverse_total if simplex else 0.0
            for i in range(k):
                step[i] -= inverse_sums[i] * shift
                if (x[i] + step[i] < 0) | (x[i] + step[i] > upper):
                    max_step = (upper - x[i] if step[i] > 0 else -x[i]) / step[i]
                    if max_step < step_length:
                        step_length, blocking = max_step, i
            for i in range(k):
                x[i] = min(max(x[i] + step_length * step[i], 0.0), upper)
            at_optimum = blocking < 0
            if not at_optimum:
                x[blocking] = upper if step[blocking] > 0 else 0.0
                free[blocking] = 0
        if simplex:  # a nearly singular block lets the sum drift
            total = 0.0
            for i in range(k):
                total += x[i]
            for i in range(k):
                x[i] /= total
