"""Partial Spearman correlation of every gene with a target gene, per dataset.

Subtracting the tied rank of the zeros from a gene's ranks leaves correlations unchanged and keeps the ranks sparse.
"""

from itertools import pairwise

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_kernel
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.statistics import compute_one_sided_pvalues

MIN_CELLS = 5
_ENTRIES_PER_TASK = 2**19
_SHIFT, _LOW_BITS = np.uint64(32), np.uint64(2**32 - 1)


def compute_rank_directions(target: Array, covariate: Array, members: list[Array]) -> Array:
    """Return (n_cells, 2): the centred ranks of `covariate`, and the residual of the ranks of `target` on them.

    Each column has unit norm within a dataset, or is 0 if its values are constant or the dataset has too few cells.
    """
    from scipy.stats import rankdata

    directions = np.zeros((len(target), 2))
    for cells in members:
        if len(cells) >= MIN_CELLS:
            target_ranks, covariate_ranks = (
                rankdata(values[cells]) - (len(cells) + 1) / 2 for values in (target, covariate)
            )
            covariate_ranks = _normalize_vector(covariate_ranks)
            directions[cells] = np.column_stack(
                [covariate_ranks, _normalize_vector(target_ranks - (target_ranks @ covariate_ranks) * covariate_ranks)]
            )
    return directions


def compute_partial_correlations(
    rows: RowBlocks, datasets: Array, n_detected: Array, directions: Array, threads: ThreadExecutor
) -> Array:
    """Return correlations of shape (n_datasets, n_genes); 0 for a constant gene.

    `rows` are non-negative float32 CSR blocks, and `n_detected` (n_datasets, n_genes) counts their non-zero values.
    """
    bounds = np.append(0, np.cumsum(n_detected)).astype(np.int64)
    # A sort key packs the bits of a value above its cell index, so that an integer sort ranks a gene.
    keys, cursors = np.empty(bounds[-1], dtype=np.uint64), bounds[:-1].reshape(n_detected.shape).copy()
    for cells, block in zip(rows.slices, rows.iter_blocks(), strict=True):
        parts = block.data.view(np.uint32), block.indices.view(np.uint32), block.indptr
        _scatter_keys_by_gene(*parts, datasets[cells], cells.start, cursors, keys)
    n_cells = np.repeat(np.bincount(datasets), rows.shape[1])
    task_bounds = np.unique([0, *np.searchsorted(bounds, np.arange(0, len(keys), _ENTRIES_PER_TASK)), len(n_cells)])
    tasks = [(keys, bounds[a : b + 1], n_cells[a:b], directions) for a, b in pairwise(task_bounds)]
    return np.concatenate(list(threads.run(_sort_and_correlate, tasks))).reshape(n_detected.shape)


def compute_correlation_pvalues(rho: Array, df: Array) -> tuple[Array, Array]:
    """Return two-sided p-values per dataset (n_datasets, n_genes), and combined by Fisher's method (n_genes,).

    `df` has shape (n_datasets,). One-sided p-values are combined, so that opposite effects do not add up.
    """
    from scipy.stats import combine_pvalues

    tails = compute_one_sided_pvalues(rho * np.sqrt(df[:, None] / (1 - rho**2)), df[:, None])
    combined = combine_pvalues(tails, axis=1).pvalue
    return np.minimum(2 * tails.min(axis=0), 1), np.minimum(2 * combined.min(axis=0), 1)


def _normalize_vector(values: Array) -> Array:
    norm = np.linalg.norm(values)
    return values / norm if norm > 1e-8 * len(values) else np.zeros(len(values))


def _sort_and_correlate(keys: Array, bounds: Array, n_cells: Array, directions: Array) -> Array:
    for start, stop in pairwise(bounds.tolist()):
        if stop - start > 1:
            keys[start:stop].sort()
    correlations = np.zeros(len(n_cells))
    _correlate_sorted_keys(keys, bounds, n_cells, directions, correlations)
    return correlations


@jit_kernel
def _scatter_keys_by_gene(
    bits: Array, indices: Array, indptr: Array, datasets: Array, first_cell: int, cursors: Array, keys: Array
) -> None:
    for row in range(len(datasets)):
        gene_cursors, cell = cursors[datasets[row]], np.uint64(first_cell + row)
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            if bits[entry]:
                keys[gene_cursors[indices[entry]]] = np.uint64(bits[entry]) << _SHIFT | cell
                gene_cursors[indices[entry]] += 1


@jit_kernel
def _correlate_sorted_keys(keys: Array, bounds: Array, n_cells: Array, directions: Array, correlations: Array) -> None:
    for gene in range(len(n_cells)):
        start, stop = bounds[gene], bounds[gene + 1]
        n_zeros = n_cells[gene] - (stop - start)
        total = squares = with_covariate = with_target = 0.0
        first = start
        while first < stop:
            last, covariate, target = first, 0.0, 0.0
            while last < stop and keys[last] >> _SHIFT == keys[first] >> _SHIFT:
                cell = keys[last] & _LOW_BITS
                covariate += directions[cell, 0]
                target += directions[cell, 1]
                last += 1
            rank = (n_zeros + first + last) / 2 - start  # the mean rank of these ties, minus that of the zeros
            total += rank * (last - first)
            squares += rank * rank * (last - first)
            with_covariate += rank * covariate
            with_target += rank * target
            first = last
        residual = squares - total * total / n_cells[gene] - with_covariate * with_covariate
        if residual > 1e-10 * squares:
            correlations[gene] = with_target / np.sqrt(residual)
