"""Ligand-receptor scores per observation, and their correlation with component weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor

from .colocalization import Correlations, Correlogram, correlate_in_space

_MIN_POSITIVE = 10  # observations with a score above 0
_ENTRIES_PER_CHUNK, _MIN_CHUNK_SIZE = 2**22, 16


@dataclass(frozen=True)
class PartnerExpression:
    """One side of each pair. At the source observations, its expression is ``averaging @ values``."""

    averaging: sparse.csr_array  # (n_source, n_obs)
    values: sparse.csr_array  # (n_obs, n_proteins) log expression
    columns: Array  # (n_pairs,) the protein of each pair
    log_library_sizes: Array  # (n_obs,)


def compute_complex_expression(expression: sparse.csr_array, subunits: Sequence[Array]) -> sparse.csr_array:
    """Return the minimum of `expression` (n_obs, n_genes) over each protein's `subunits`, as (n_obs, n_proteins)."""
    values = expression[:, [genes[0] for genes in subunits]]
    for rank in range(1, max(map(len, subunits))):
        values = values.minimum(expression[:, [genes[min(rank, len(genes) - 1)] for genes in subunits]])
    return sparse.csr_array(values)


def correlate_pair_scores(
    points: Array,
    rows: Array,
    weights: Array,
    partners: tuple[PartnerExpression, PartnerExpression],
    min_fraction: float,
    executor: ThreadExecutor,
) -> Correlations:
    """Correlate `weights` (n_obs, n_components) with each pair's score among the observations `rows` of one sample.

    The score is the geometric mean of the two partners. Both library sizes are covariates, since they decide how
    often any gene is detected. A pair that is positive in less than `min_fraction` of the observations gets NaN.
    """
    correlogram, weights = Correlogram(points[rows]), weights[rows]
    covariates = np.column_stack([partner.averaging[rows] @ partner.log_library_sizes for partner in partners])
    first, second = executor.map(lambda partner: (partner.averaging[rows] @ partner.values).tocsc(), partners)
    n_pairs, chunk_size = len(partners[0].columns), max(_ENTRIES_PER_CHUNK // len(rows), _MIN_CHUNK_SIZE)

    def split_pairs(pairs: Array) -> list[Array]:
        return [pairs[start : start + chunk_size] for start in range(0, len(pairs), chunk_size)]

    def multiply_partners(chunk: Array) -> sparse.csc_array:
        return sparse.csc_array(first[:, partners[0].columns[chunk]].multiply(second[:, partners[1].columns[chunk]]))

    def correlate_chunk(chunk: Array) -> Correlations:
        return correlate_in_space(correlogram, weights, multiply_partners(chunk).sqrt().toarray(), covariates)

    # The products are computed twice, since those of all pairs together can exceed the memory.
    n_positive = executor.map(lambda chunk: np.diff(multiply_partners(chunk).indptr), split_pairs(np.arange(n_pairs)))
    chunks = split_pairs(np.flatnonzero(np.concatenate(n_positive) >= max(_MIN_POSITIVE, min_fraction * len(rows))))
    effect, n_effective, skewness = np.full((3, weights.shape[1], n_pairs), np.nan)
    for chunk, result in zip(chunks, executor.map(correlate_chunk, chunks), strict=True):
        effect[:, chunk], n_effective[:, chunk], skewness[:, chunk] = result.effect, result.n_effective, result.skewness
    return Correlations(effect, n_effective, skewness)
