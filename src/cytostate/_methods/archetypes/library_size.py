"""Estimation of the technical effect of library size on an embedding.

Cell states differ in RNA content, so a regression across all cells would remove them along with the technical effect.
Cells are instead compared with binomially thinned copies of themselves or, without counts, within clusters.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.spatial.distance import cdist

from cytostate._numerics.blocks import Array, Block
from cytostate._numerics.moments import compute_row_sums, get_stored_values, with_values
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks

from .log_pca import compute_target_sum, fit_log_pca

_MAX_CELLS = 2000
_THINNING_PROBABILITY = 0.7  # low enough to measure an effect, high enough for a quadratic in log size to hold
_N_PCS = 20
_N_CLUSTERS = 12
_CELLS_PER_TERM = 10
_N_ITERATIONS = 30


def estimate_library_size_effects(
    embedding: Array,
    totals: Array,
    compute_terms: Callable[[Array], Array],
    counts: RowBlocks | None,
    embed_counts: Callable[[RowBlocks, Array], Array] | None,
    rng: np.random.Generator,
    threads: ThreadExecutor,
) -> Array:
    """Return the (n_terms, n_dims) effects of library size at a fixed cell state, from a subsample of the cells.

    `embed_counts` maps counts and their row sums to the embedding, if `embedding` was computed in that way.
    """
    cells = np.sort(rng.permutation(np.flatnonzero(totals > 0))[:_MAX_CELLS])
    if counts is None:
        return estimate_within_cluster_effects(embedding[cells], compute_terms(totals[cells]), rng)
    if embed_counts is None:
        return estimate_transferred_effects(embedding[cells], counts.take(cells), compute_terms, rng, threads)
    return estimate_thinning_effects(counts.take(cells), embed_counts, compute_terms, rng, threads)[0]


def estimate_thinning_effects(
    counts: Block,
    embed_counts: Callable[[RowBlocks, Array], Array],
    compute_terms: Callable[[Array], Array],
    rng: np.random.Generator,
    threads: ThreadExecutor,
) -> tuple[Array, Array]:
    """Return the (n_terms, n_dims) effects of binomial thinning on the embedding, and the corrected embedding.

    `compute_terms` maps library sizes to (n_cells, n_terms) regressors.
    """
    integer, fraction = np.divmod(get_stored_values(counts), 1)
    values = rng.binomial(integer.astype(np.int64), _THINNING_PROBABILITY) + _THINNING_PROBABILITY * fraction
    blocks = counts, with_values(counts, values.astype(np.float32))
    before, after = (embed_counts(RowBlocks.from_matrix(block, threads), compute_row_sums(block)) for block in blocks)
    terms, thinned_terms = (compute_terms(compute_row_sums(block)) for block in blocks)
    effects = np.linalg.lstsq(terms - thinned_terms, before - after)[0]
    return effects, before - terms @ effects


def estimate_transferred_effects(
    embedding: Array,
    counts: Block,
    compute_terms: Callable[[Array], Array],
    rng: np.random.Generator,
    threads: ThreadExecutor,
) -> Array:
    """Return the (n_terms, n_dims) effects on any `embedding`, conditional on a corrected PCA of `counts`."""
    totals, rank = compute_row_sums(counts), _limit_term_count(_N_PCS, len(embedding))
    pca, columns = fit_log_pca(
        RowBlocks.from_matrix(counts, threads), totals, compute_target_sum(totals), rank, rng, threads
    )
    states = estimate_thinning_effects(counts, partial(pca.embed_counts, columns=columns), compute_terms, rng, threads)[
        1
    ]
    terms = compute_terms(totals)
    return np.linalg.lstsq(np.column_stack([terms, states, np.ones(len(terms))]), embedding)[0][: terms.shape[1]]


def estimate_within_cluster_effects(embedding: Array, terms: Array, rng: np.random.Generator) -> Array:
    """Return the (n_terms, n_dims) effects of `terms` within k-means clusters, which are fitted jointly."""
    effects = np.zeros((terms.shape[1], embedding.shape[1]))
    centers = rng.choice(embedding, _limit_term_count(_N_CLUSTERS, len(embedding)), replace=False)
    for _ in range(_N_ITERATIONS):
        labels = cdist(embedding - terms @ effects, centers).argmin(axis=1)
        design = np.hstack([terms, labels[:, None] == np.unique(labels)])
        effects, centers = np.split(np.linalg.lstsq(design, embedding)[0], [terms.shape[1]])
    return effects


def _limit_term_count(maximum: int, n_cells: int) -> int:
    return int(np.clip(n_cells // _CELLS_PER_TERM, 1, maximum))
