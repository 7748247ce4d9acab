"""Gene-set scores relative to expression-matched control genes, as the exact mean over all control draws."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from .blocks import Array


def assign_expression_bins(levels: Array, n_bins: int) -> Array:
    """Return the quantile bin of each gene's expression level. Equal levels get one bin, so bins can be empty."""
    return np.searchsorted(np.quantile(levels, np.arange(1, n_bins) / n_bins), levels, side="right")


def build_set_mean_weights(gene_sets: Sequence[Array], n_genes: int) -> sparse.csr_array:
    """Build (n_genes, n_sets) weights that average each set of distinct gene indices. An empty set gets zeros."""
    sizes = np.array([len(genes) for genes in gene_sets])
    sets = np.repeat(np.arange(len(sizes)), sizes)
    genes = np.concatenate(gene_sets).astype(np.int64)
    return sparse.csr_array((1 / sizes[sets], (genes, sets)), shape=(n_genes, len(sizes)))


def compute_bin_control_weights(weights: sparse.csr_array, bins: Array, n_bins: int) -> Array:
    """Return (n_bins, n_sets) control weights: each set's total weight in a bin, divided by the bin's size."""
    sizes = np.bincount(bins, minlength=n_bins)
    averaging = sparse.csr_array((1 / sizes[bins], (bins, np.arange(len(bins)))), shape=(n_bins, len(bins)))
    return (averaging @ weights).toarray()


def build_control_weights(gene_sets: Sequence[Array], levels: Array, n_bins: int) -> Array:
    """Build (n_genes, n_sets) weights `w` such that ``X @ w`` is each set's mean minus its expected control mean.

    A control has as many genes from each bin of `levels` as the set, and may include genes of the set.
    """
    weights, bins = build_set_mean_weights(gene_sets, len(levels)), assign_expression_bins(levels, n_bins)
    return weights.toarray() - compute_bin_control_weights(weights, bins, n_bins)[bins]
