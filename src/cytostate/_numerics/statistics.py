"""P-values and multiple-testing correction."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from .blocks import Array


def compute_fdr(pvalues: Array) -> Array:
    """Return Benjamini-Hochberg adjusted p-values. NaN entries stay NaN and do not count as tests."""
    from scipy.stats import false_discovery_control

    pvalues = np.asarray(pvalues, dtype=np.float64)
    adjusted = np.full(pvalues.shape, np.nan)
    is_tested = ~np.isnan(pvalues)
    adjusted[is_tested] = false_discovery_control(np.clip(pvalues[is_tested], 0, 1))
    return adjusted


def compute_permutation_pvalue(observed: Array | float, null: Array) -> Array:
    """Return the upper-tail permutation p-value (Phipson and Smyth 2010). `null` has the draws on its first axis."""
    return (1 + (null >= observed).sum(axis=0)) / (1 + len(null))


def compute_one_sided_pvalues(t: Array, df: Array | float) -> Array:
    """Return the t-test p-values for a positive and for a negative effect, with shape ``(2, *t.shape)``."""
    from scipy.special import stdtr

    tail = np.maximum(stdtr(df, -np.abs(t)), np.finfo(np.float64).tiny)
    return np.where([t > 0, t < 0], tail, 1 - tail)


def build_membership_matrix(members: Sequence[Array], n_genes: int) -> sparse.csr_array:
    """Build a binary int64 matrix of shape (n_sets, n_genes) from gene indices. Index -1 is ignored."""
    genes = np.concatenate([np.zeros(0, dtype=np.int64), *members])
    sets = np.repeat(np.arange(len(members)), [len(gene_indices) for gene_indices in members])
    is_valid = genes >= 0
    matrix = sparse.csr_array(
        (np.ones(is_valid.sum(), np.int64), (sets[is_valid], genes[is_valid])), (len(members), n_genes)
    )
    matrix.data[:] = 1
    return matrix


def compute_overlap_pvalues(overlap: Array, list_size: Array, set_size: Array, n_background: int) -> Array:
    """Return the upper-tail hypergeometric p-value of `overlap`. The three arrays broadcast."""
    from scipy.stats import hypergeom

    # Evaluate each distinct case once: the survival function is slow, and most cases repeat.
    cases = np.broadcast_arrays(overlap, list_size, set_size)
    shape = tuple(int(part.max(initial=0)) + 1 for part in cases)
    distinct, inverse = np.unique(np.ravel_multi_index(cases, shape), return_inverse=True)
    n_shared, list_sizes, set_sizes = np.unravel_index(distinct, shape)
    return hypergeom.sf(n_shared - 1, n_background, set_sizes, list_sizes)[inverse].reshape(cases[0].shape)
