"""Estimation of the platform effect between reference cells and spots.

The count of gene g in spot s has the mean ``factor[g] * (abundances[s] @ profiles)[g] + size[s] * background[g]``,
where `size` is the library size. The background is signal that does not follow the composition, such as ambient RNA or
non-specific probe binding. Each gene is weighted by its inverse Pearson dispersion (quasi-likelihood; Wedderburn 1974,
Biometrika 61:439), so that genes which the reference explains badly count less.
"""

from dataclasses import dataclass

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor

# L1 penalty per background count. Without it, the background could absorb any signal common to all spots.
_BACKGROUND_PENALTY = 0.02
_INITIAL_BACKGROUND = 0.1
_MOMENTUM = 0.85
_MAX_ITERATIONS, _CHECK_INTERVAL, _TOLERANCE = 500, 10, 5e-4
_SPOTS_PER_TASK = 128
MIN_FRACTION = 1e-6  # a multiplicative update cannot leave zero


@dataclass(frozen=True)
class PlatformModel:
    """The expected counts of the states on the spots' platform. All arrays are float32."""

    rates: Array  # (n_genes, n_states), scaled so that ``gene_weights @ rates`` is 1 for each state
    exposure: Array  # (n_states,) weighted spot counts per reference count
    background: Array  # (n_genes,) per unit of library size
    gene_weights: Array  # (n_genes,)
    composition: Array  # (n_states,) mean fraction of the weighted counts


def fit_platform(counts: Array, profiles: Array, initial_fractions: Array, threads: ThreadExecutor) -> PlatformModel:
    """Fit gene factors, background and weights to dense `counts` (n_spots, n_genes) by EM with momentum.

    `profiles` has shape (n_states, n_genes), and all spots start at `initial_fractions` (n_states,).
    """
    counts, profiles = counts.astype(np.float32), profiles.astype(np.float32)
    sizes, gene_totals = counts.sum(axis=1, keepdims=True), counts.sum(axis=0)
    abundances = previous = (sizes * initial_fractions / (initial_fractions @ profiles).sum()).astype(np.float32)
    background, signal_totals = _INITIAL_BACKGROUND * gene_totals / sizes.sum(), gene_totals
    checkpoint = np.zeros_like(abundances)
    chunks = [slice(start, start + _SPOTS_PER_TASK) for start in range(0, len(counts), _SPOTS_PER_TASK)]
    for iteration in range(_MAX_ITERATIONS):
        rates = profiles * (signal_totals + 1) / (abundances.sum(axis=0) @ profiles + 1)
        extrapolated, previous = abundances * np.clip(abundances / previous, 0.5, 2) ** _MOMENTUM, abundances
        left, right = np.hstack([extrapolated, sizes]), np.vstack([rates, background])
        tasks = [(counts[rows], left[rows], right) for rows in chunks]
        if iteration % _CHECK_INTERVAL == 0:
            squares = sum(threads.run(_sum_squared_residuals, tasks))
            gene_weights = 1 / np.maximum(squares / (left.sum(axis=0) @ right), 1)
            fractions = abundances / abundances.sum(axis=1, keepdims=True)
            if np.sqrt(np.mean(np.square(fractions - checkpoint))) < _TOLERANCE:
                break
            checkpoint = fractions
        weighted_rates = rates * gene_weights
        gradients, ratio_sums = zip(
            *threads.run(_project_ratios, [(*task, weighted_rates) for task in tasks]), strict=True
        )
        abundances = extrapolated * np.concatenate(gradients) / weighted_rates.sum(axis=1)
        abundances = np.maximum(abundances, MIN_FRACTION * sizes)
        background_totals = background * sum(ratio_sums)
        background = background_totals / (sizes.sum() * (1 + _BACKGROUND_PENALTY))
        signal_totals = np.maximum(gene_totals - background_totals, 0)
    exposure = rates @ gene_weights
    composition = abundances.sum(axis=0) * exposure
    return PlatformModel(
        np.ascontiguousarray(rates.T / exposure), exposure, background, gene_weights, composition / composition.sum()
    )


def _sum_squared_residuals(counts: Array, left: Array, right: Array) -> Array:
    return np.square(counts - left @ right).sum(axis=0)


def _project_ratios(counts: Array, left: Array, right: Array, weighted_rates: Array) -> tuple[Array, Array]:
    """Return the products of ``counts / (left @ right)`` with the rates, and with the library sizes."""
    ratios = left @ right
    np.divide(counts, ratios, out=ratios)
    return ratios @ weighted_rates.T, left[:, -1] @ ratios
