"""The automatic number of shared programs: a low-rank consensus, completed from a high-rank one.

A low rank misses rare cell types, and a high rank splits abundant ones. So the low-rank programs are kept, and the
high-rank consensus contributes only those that they do not describe.
"""

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array
from cytostate._numerics.constrained_lstsq import solve_constrained
from cytostate._numerics.matching import correlate_columns
from cytostate._numerics.moments import compute_column_moments
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.sparse_matmul import multiply_block, multiply_transposed_block
from cytostate._numerics.svd import compute_subspace_svd, orthonormalize_columns

from .consensus import MIN_SIMILARITY, Consensus
from .design import SHARED

MAX_RANK = 25
HIGH_RANK_TOLERANCE = 3e-5  # rare programs separate late, and change the objective little
_NOISE_MARGIN = 1.1  # sparse counts have heavier tails than the Marchenko-Pastur law assumes
_MIN_VARIANCE = 1e-8
_MIN_SUPPORT = 0.5
# Spare factors divide an abundant cell type differently in each run, whereas a real subtype recurs.
_MIN_NESTED_SUPPORT, _MIN_NESTED_USAGE = 0.9, 0.5
_MIN_RARE_CV = 3  # the coefficient of variation of a usage that is uniform in 10% of the cells, and 0 elsewhere
_MAX_DISTINCT_CORRELATION = 0.1


def estimate_residual_rank(rows: RowBlocks, datasets: Array, usages: Array, rng: np.random.Generator) -> int:
    """Count the eigenvalues of the residual gene correlation matrix above the Marchenko-Pastur edge.

    The residuals are those of `rows` (cells x genes) after regression on `datasets` (one index per cell) and `usages`
    (cells x programs). They are never formed. The count is at most half of `MAX_RANK`.
    """
    datasets = np.unique(datasets, return_inverse=True)[1]
    sizes = np.bincount(datasets)
    averaging = sparse.csr_array((1 / sizes[datasets], (datasets, np.arange(len(datasets)))))

    def center_datasets(values: Array) -> Array:
        return values - (averaging @ values)[datasets]

    usage_basis = orthonormalize_columns(center_datasets(np.column_stack([usages, np.zeros(len(usages))])))
    moments = compute_column_moments(rows, datasets, len(sizes))
    explained = rows.map_sum(multiply_transposed_block, by_row=[usage_basis]) ** 2
    variance = ((sizes - 1) @ moments.variance - explained.sum(axis=1)) / len(datasets)
    is_varying = variance > _MIN_VARIANCE
    inverse_std = np.where(is_varying, variance, np.inf)[:, None].astype(np.float32) ** -0.5

    def project_residuals(basis: Array) -> Array:
        scores = center_datasets(rows.map_concat(multiply_block, basis * inverse_std))
        return (scores - usage_basis @ (usage_basis.T @ scores)).astype(np.float32)

    def multiply_gram(basis: Array) -> Array:
        return rows.map_sum(multiply_transposed_block, by_row=[project_residuals(basis)]) * inverse_std

    *_, singular_values = compute_subspace_svd(project_residuals, multiply_gram, rows.shape[1], MAX_RANK // 2, rng)
    edge = (np.sqrt(len(datasets)) + np.sqrt(is_varying.sum())) ** 2
    return int(np.count_nonzero(singular_values**2 > _NOISE_MARGIN * edge))


def combine_ranks(low: Consensus, high: Consensus, rows: RowBlocks) -> Consensus:
    """Add the programs of `high` whose usage in `rows` (cells x genes) is unlike that of every program so far.

    A program of `low` is replaced by the similar programs of `high` if it is rare, or if it mixes two of them that
    different cells express. A program is nested, and needs more support, if its cells use a shared program of `low` at
    least half as much as that program's own cells do.
    """
    candidates = np.flatnonzero(~high.baseline & (high.support >= _MIN_SUPPORT))
    if len(candidates) == 0 or len(low.support) == 0:
        return low if len(low.support) else high
    candidates = len(low.support) + candidates[np.argsort(-high.support[candidates], kind="stable")]
    usages = np.hstack([rows.map_concat(solve_usages, consensus.programs) for consensus in (low, high)])
    correlation = correlate_columns(usages, usages)
    selected: list[int] = []
    for index in np.flatnonzero(~low.baseline):
        similar = candidates[correlation[index, candidates] >= MIN_SIMILARITY]
        is_mixture = correlation[np.ix_(similar, similar)].min(initial=1) < _MAX_DISTINCT_CORRELATION
        is_rare = usages[:, index].std() > _MIN_RARE_CV * usages[:, index].mean()
        if len(similar) == 0 or not (is_mixture or is_rare):
            selected.append(int(index))
    parents = [index for index in selected if low.origins[index] == SHARED]
    # Entry (i, j) is the mean usage of j, weighted by the usage of i.
    mean_usages = usages.T @ usages / np.maximum(usages.sum(axis=0), np.finfo(float).tiny)[:, None]
    for index in candidates:
        is_nested = np.any(mean_usages[index, parents] >= _MIN_NESTED_USAGE * mean_usages[parents, parents])
        is_supported = not is_nested or high.support[index - len(low.support)] >= _MIN_NESTED_SUPPORT
        if is_supported and correlation[index, selected].max(initial=0) < MIN_SIMILARITY:
            selected.append(int(index))
    return low.append_programs(high).select_programs(np.array([*selected, *np.flatnonzero(low.baseline)], dtype=int))


def solve_usages(block: sparse.csr_array, programs: Array) -> Array:
    """Return the non-negative usages (cells x programs) of `programs` (genes x programs)."""
    if programs.shape[1] == 0:
        return np.zeros((block.shape[0], 0))
    return solve_constrained(programs.T @ programs, multiply_block(block, programs), "nonnegative")
