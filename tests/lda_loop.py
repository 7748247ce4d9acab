"""The EM sums of LDA as a scalar numba loop: the baseline and test oracle of the SIMD kernel."""

import numba
import numpy as np


@numba.njit(fastmath=True)
def compute_em_sums(counts, genes, indptr, weights, phi):
    """Return ``r @ phi`` and ``r.T @ weights`` for CSR tokens, where ``r = tokens / (weights @ phi.T)``."""
    cell_sums, gene_sums = np.zeros_like(weights), np.zeros_like(phi)
    for cell in range(len(weights)):
        for entry in range(indptr[cell], indptr[cell + 1]):
            gene, dot = genes[entry], np.float32(0)
            for k in range(phi.shape[1]):
                dot += weights[cell, k] * phi[gene, k]
            ratio = counts[entry] / dot
            for k in range(phi.shape[1]):
                cell_sums[cell, k] += ratio * phi[gene, k]
                gene_sums[gene, k] += ratio * weights[cell, k]
    return cell_sums, gene_sums
