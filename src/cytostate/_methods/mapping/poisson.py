"""Spot deconvolution with a Poisson mixture of state profiles.

The platform effect is fitted on a subsample of the spots. Each spot is then solved independently. With a neighbour
graph, each spot is solved again under a Dirichlet prior at the composition of its neighbours. The strength of the
prior best predicts held-out counts, so high-count spots and unstructured tissue get little smoothing.
"""

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array, as_block, as_dense
from cytostate._numerics.moments import compute_row_sums
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks

from .kernels import compute_deviance, solve_spots
from .platform import PlatformModel, fit_platform
from .states import SpotMixtures

_N_SAMPLED_SPOTS = 500
_MIN_POOLED_COUNTS, _MAX_POOLING_STEPS = 1000, 3
_PRIOR_STRENGTHS = (0, 2, 5, 10, 20, 50, 100, 200, 500)  # in counts
_N_SMOOTHING_ROUNDS = 2
_HELD_OUT_FRACTION = 0.25
_TOLERANCE, _FIRST_ROUND_TOLERANCE = 2e-3, 2e-2


def fit_poisson(
    spots: RowBlocks,
    profiles: Array,
    initial_fractions: Array,
    graph: sparse.csr_array | None,
    rng: np.random.Generator,
    threads: ThreadExecutor,
) -> SpotMixtures:
    """Return each state's fraction of the counts of each spot. No spot may be empty.

    `profiles` has shape (n_states, n_genes) and `initial_fractions` (n_states,). `graph` (n_spots, n_spots) holds
    each spot's spatial neighbours, without the spot itself.
    """
    n_spots, n_states = spots.shape[0], len(profiles)
    sampled = np.linspace(0, n_spots - 1, min(n_spots, _N_SAMPLED_SPOTS)).astype(np.int64)
    sampled_counts = as_block(spots.take(sampled), "csr")
    pooled_counts = _pool_low_count_spots(spots, sampled, sampled_counts, graph)
    model = fit_platform(pooled_counts, profiles, initial_fractions, threads)
    # Halfway to equal fractions, since multiplicative updates cannot raise a fraction from 0.
    initial = ((model.composition + 1 / n_states) / 2).astype(np.float32)
    abundances = spots.map_concat(
        _solve_without_prior, initial, model, _TOLERANCE if graph is None else _FIRST_ROUND_TOLERANCE
    )
    strength = 0.0
    if graph is not None:
        for round_index in range(_N_SMOOTHING_ROUNDS):
            previous_strength = strength
            strength = _select_prior_strength(sampled_counts, graph[sampled] @ abundances, initial, model, rng)
            if round_index > 0 and strength == previous_strength == 0:
                break  # the previous round solved the same problem
            prior = graph @ abundances
            abundances = spots.map_concat(_solve_block, model, strength, _TOLERANCE, by_row=[abundances, prior])
    deviance = spots.map_concat(_compute_block_deviance, model, by_row=[abundances])
    abundances /= model.exposure
    abundances /= abundances.sum(axis=1, keepdims=True)
    diagnostics = {"background_fraction": float(model.background.sum()), "prior_strength": strength}
    return SpotMixtures(abundances, deviance / spots.shape[1], "Poisson deviance per gene", diagnostics)


def _pool_low_count_spots(
    spots: RowBlocks, sampled: Array, counts: sparse.csr_array, graph: sparse.csr_array | None
) -> Array:
    """Return the dense counts of the sampled spots, summed with their neighbours until the library size suffices.

    A fit of one composition per low-count spot would absorb the platform effect.
    """
    pools = sparse.csr_array(
        (np.ones(len(sampled)), sampled, np.arange(len(sampled) + 1)), (len(sampled), spots.shape[0])
    )
    for _ in range(_MAX_POOLING_STEPS):
        if graph is None or np.median(compute_row_sums(counts)) >= _MIN_POOLED_COUNTS:
            break
        pools = (pools + pools @ graph).sign()
        members = np.unique(pools.indices)
        counts = pools[:, members] @ spots.take(members)
    return as_dense(counts)


def _select_prior_strength(
    counts: sparse.csr_array, prior: Array, initial: Array, model: PlatformModel, rng: np.random.Generator
) -> float:
    """Return the candidate strength under which a fit to part of `counts` best predicts the rest."""
    training, held_out = counts.copy(), counts.copy()
    held_out.data = rng.binomial(counts.data.astype(np.int64), _HELD_OUT_FRACTION).astype(np.float32)
    training.data -= held_out.data
    sizes = compute_row_sums(training).astype(np.float32)
    abundances, deviances = _initialize_abundances(training, initial, model), []
    # Strongest first, so that each warm start has all states present.
    for strength in _PRIOR_STRENGTHS[::-1]:
        abundances = _solve_block(training, abundances, prior, model, strength, _TOLERANCE)
        arrays = held_out.indptr, held_out.indices, held_out.data * model.gene_weights[held_out.indices]
        weighted_model = model.rates * model.gene_weights[:, None], model.background * model.gene_weights
        deviances.append(compute_deviance(*arrays, *weighted_model, abundances, sizes).sum())
    return float(_PRIOR_STRENGTHS[::-1][np.argmin(deviances)])


def _initialize_abundances(block: sparse.csr_array, initial: Array, model: PlatformModel) -> Array:
    return np.outer(np.maximum(block @ model.gene_weights, 1e-3), initial).astype(np.float32)


def _solve_without_prior(block: sparse.csr_array, initial: Array, model: PlatformModel, tolerance: float) -> Array:
    abundances = _initialize_abundances(block, initial, model)
    return _solve_block(block, abundances, abundances, model, 0, tolerance)


def _solve_block(
    block: sparse.csr_array, initial: Array, prior: Array, model: PlatformModel, strength: float, tolerance: float
) -> Array:
    abundances = initial.copy()
    arrays = block.indptr, block.indices, block.data, model.rates, model.background, model.gene_weights
    solve_spots(*arrays, prior, float(strength), tolerance, abundances)
    return abundances


def _compute_block_deviance(block: sparse.csr_array, abundances: Array, model: PlatformModel) -> Array:
    sizes = compute_row_sums(block).astype(np.float32)
    return compute_deviance(block.indptr, block.indices, block.data, model.rates, model.background, abundances, sizes)
