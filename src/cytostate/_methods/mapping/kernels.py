"""The per-spot EM solver of the Poisson mixture."""

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_fastmath_kernel

from .platform import MIN_FRACTION

_MAX_ITERATIONS = 300


@jit_fastmath_kernel
def solve_spots(
    indptr: Array,
    indices: Array,
    counts: Array,
    rates: Array,
    background: Array,
    gene_weights: Array,
    prior: Array,
    prior_strength: float,
    tolerance: float,
    abundances: Array,
) -> None:
    """Update `abundances` (n_spots, n_states) in place for the CSR matrix of `counts`, by EM with Nesterov momentum.

    `rates`, `background` and `gene_weights` are those of a `PlatformModel`. Each spot gets `prior_strength`
    pseudocounts in the proportions of its row of `prior`. A spot has converged when an iteration changes its
    fractions by less than `tolerance` in total. All real arrays are float32.
    """
    n_states, max_entries = rates.shape[1], np.diff(indptr).max()
    # States x entries, so that the inner loops vectorise whatever the number of states.
    spot_rates = np.empty((n_states, max_entries), dtype=np.float32)
    weighted, offsets, ratios = np.empty((3, max_entries), dtype=np.float32)
    extrapolated, updated, pseudocounts = np.empty((3, n_states), dtype=np.float32)
    for spot in range(len(abundances)):
        start, n_entries, current = indptr[spot], indptr[spot + 1] - indptr[spot], abundances[spot]
        if n_entries == 0:
            continue
        size = counts[start : start + n_entries].sum()
        for entry in range(n_entries):
            gene = indices[start + entry]
            weighted[entry], offsets[entry] = counts[start + entry] * gene_weights[gene], size * background[gene]
            for state in range(n_states):
                spot_rates[state, entry] = rates[gene, state]
        scale = prior_strength / max(prior[spot].sum(), 1e-30)
        for state in range(n_states):
            extrapolated[state], pseudocounts[state] = current[state], scale * prior[spot, state]
        n_momentum_steps = 0
        for iteration in range(_MAX_ITERATIONS):
            for entry in range(n_entries):
                ratios[entry] = offsets[entry]
            for state in range(n_states):
                abundance = extrapolated[state]
                for entry in range(n_entries):
                    ratios[entry] += abundance * spot_rates[state, entry]
            for entry in range(n_entries):
                ratios[entry] = weighted[entry] / ratios[entry]
            for state in range(n_states):
                gradient = np.float32(0)
                for entry in range(n_entries):
                    gradient += ratios[entry] * spot_rates[state, entry]
                updated[state] = extrapolated[state] * gradient
            total = max(updated.sum(), np.float32(MIN_FRACTION))
            shrinkage, floor = total / (total + pseudocounts.sum()), np.float32(MIN_FRACTION) * total
            change = ascent = np.float32(0)
            for state in range(n_states):
                value = updated[state] = max((updated[state] + pseudocounts[state]) * shrinkage, floor)
                change += abs(value - current[state])
                ascent += (value - extrapolated[state]) * (value - current[state]) / value
            n_momentum_steps = n_momentum_steps + 1 if ascent >= 0 else 0
            momentum = np.float32(n_momentum_steps / (n_momentum_steps + 3))
            for state in range(n_states):
                relative_step = min(updated[state] / current[state], np.float32(2)) - np.float32(1)
                current[state], extrapolated[state] = updated[state], updated[state] * (1 + momentum * relative_step)
            if iteration > 1 and change < tolerance * total:
                break


@jit_fastmath_kernel
def compute_deviance(
    indptr: Array, indices: Array, counts: Array, rates: Array, background: Array, abundances: Array, sizes: Array
) -> Array:
    """Return the multinomial deviance (n_spots,) of the CSR matrix of `counts` under fitted `abundances`.

    `sizes` holds the library sizes at which `abundances` were fitted.
    """
    deviance, rate_totals, background_total = np.zeros(len(abundances)), rates.sum(axis=0), background.sum()
    for spot in range(len(abundances)):
        mean_total = sizes[spot] * background_total
        for state in range(rates.shape[1]):
            mean_total += abundances[spot, state] * rate_totals[state]
        count_total = counts[indptr[spot] : indptr[spot + 1]].sum()
        for entry in range(indptr[spot], indptr[spot + 1]):
            mean = sizes[spot] * background[indices[entry]]
            for state in range(rates.shape[1]):
                mean += abundances[spot, state] * rates[indices[entry], state]
            if counts[entry] > 0:
                deviance[spot] += 2 * counts[entry] * np.log(counts[entry] * mean_total / (count_total * mean))
    return deviance
