"""Selection of the cells that represent each archetype, and the Wilcoxon rank-sum test between those groups."""

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array


def select_marker_groups(affinities: Array, samples: list[Array], n_cells: int, threshold: float) -> Array:
    """Return each cell's group, or -1 if it is not selected.

    Per sample, group j < k holds the `n_cells` cells most committed to archetype j, and group k the least committed.
    """
    k, max_affinity = affinities.shape[1], affinities.max(axis=1)
    labels = np.where(max_affinity > threshold, affinities.argmax(axis=1), k)
    order = np.where(labels < k, -max_affinity, max_affinity)
    groups = np.full(len(labels), -1)
    for members in samples:
        for label in range(k + 1):
            candidates = members[labels[members] == label]
            groups[candidates[np.argsort(order[candidates], kind="stable")[:n_cells]]] = label
    return groups


def compute_rank_sum_scores(values: sparse.csc_array, membership: Array) -> Array:
    """Return (n_genes, n_groups) tie-corrected Wilcoxon rank-sum z-scores of each group against the other cells.

    `membership` is a (n_cells, n_groups) indicator. Only stored values are sorted; a gene's zeros have one rank.
    """
    n_cells, n_genes = values.shape
    n_stored = np.diff(values.indptr)
    genes = np.repeat(np.arange(n_genes), n_stored)
    # Complex numbers sort by gene, then by value.
    keys = genes + 1j * values.data
    _, inverse, tie_counts = np.unique(keys, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(tie_counts) - (tie_counts - 1) / 2)[inverse] - values.indptr[genes]
    n_zeros = n_cells - n_stored
    ranks += n_zeros[genes] * (values.data > 0)
    zero_rank = np.bincount(genes, values.data < 0, n_genes) + (n_zeros + 1) / 2

    shifted_ranks = sparse.csc_array((ranks - zero_rank[genes], values.indices, values.indptr), shape=values.shape)
    sizes, totals = membership.sum(axis=0), shifted_ranks.sum(axis=0)
    sum_of_squares = np.bincount(genes, shifted_ranks.data**2, n_genes) - totals**2 / n_cells
    variance = np.outer(sum_of_squares, sizes * (n_cells - sizes) / (n_cells * (n_cells - 1)))
    deviation = shifted_ranks.T @ membership - np.outer(totals, sizes / n_cells)
    return deviation / np.sqrt(np.where(variance > 1e-9, variance, np.inf))
