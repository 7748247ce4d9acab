"""Cell scores, gene scores and likelihoods of a topic model."""

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_fastmath_kernel
from cytostate._numerics.row_blocks import RowBlocks

from .batches import gather_factors
from .tokens import Tokens, get_cell_totals

_EPSILON = 1e-5  # the pseudo-probability of the published gene scores


def compute_cell_scores(cell_counts: Array) -> Array:
    """Z-score each row of (n_cells, n_topics) counts; a row that is constant up to rounding gives 0."""
    mean = cell_counts.mean(axis=1, keepdims=True)
    scores = cell_counts - mean
    deviation = np.sqrt(np.einsum("ij,ij->i", scores, scores) / (scores.shape[1] - 1))[:, None]
    scores /= np.where(deviation > 1e-5 * mean, deviation, np.inf)
    return scores


def compute_gene_scores(gene_counts: Array) -> Array:
    """Return the (n_genes, n_topics) term scores (Blei and Lafferty 2009): ``phi * log(phi / geometric mean)``."""
    fractions = gene_counts / (gene_counts.sum(axis=0, dtype=np.float64) + _EPSILON)
    logs = np.log(fractions + _EPSILON)
    return fractions * (logs - logs.mean(axis=1, keepdims=True))


def compute_cell_log_likelihoods(
    tokens: RowBlocks, theta: Array, phi: Array, batches: Array | None = None, factors: Array | None = None
) -> Array:
    """Return the log-likelihood of each cell's tokens under `theta` (n_cells, n_topics), `phi` and batch factors."""
    if batches is None or factors is None:
        return tokens.map_concat(_compute_block_log_likelihoods, phi, by_row=[theta])
    log_likelihoods = compute_cell_log_likelihoods(tokens, theta / (factors @ phi)[batches], phi)
    return log_likelihoods + tokens.map_concat(_sum_log_factors, np.log(factors), by_row=[batches])


def compute_perplexity(
    tokens: RowBlocks, theta: Array, phi: Array, batches: Array | None = None, factors: Array | None = None
) -> float:
    """Return the inverse geometric mean probability of a token."""
    log_likelihood = compute_cell_log_likelihoods(tokens, theta, phi, batches, factors).sum()
    return float(np.exp(-log_likelihood / tokens.map_concat(get_cell_totals).sum()))


def compute_collapsed_log_likelihood(counts: Array, prior: float) -> float:
    """Return the Dirichlet-multinomial log-probability of a token sequence with the counts of each row."""
    from scipy.special import gammaln

    counts, total_prior = counts.astype(np.float64), prior * counts.shape[1]
    cells = gammaln(counts + prior).sum() - counts.size * gammaln(prior)
    return float(cells - (gammaln(counts.sum(axis=1) + total_prior) - gammaln(total_prior)).sum())


def _compute_block_log_likelihoods(tokens: Tokens, theta: Array, phi: Array) -> Array:
    probabilities = np.empty(len(tokens.cells), dtype=np.result_type(theta, phi))
    _compute_probabilities(tokens.cells, tokens.starts, theta, phi, probabilities)
    return _sum_by_cell(tokens.counts, tokens.cells, np.log(probabilities, out=probabilities), len(theta))


def _sum_log_factors(tokens: Tokens, batches: Array, log_factors: Array) -> Array:
    return _sum_by_cell(tokens.counts, tokens.cells, gather_factors(tokens, batches, log_factors), len(batches))


@jit_fastmath_kernel
def _compute_probabilities(cells: Array, starts: Array, theta: Array, phi: Array, out: Array) -> None:
    for tile, gene in np.ndindex(len(starts), starts.shape[1] - 1):
        for entry in range(np.uint64(starts[tile, gene]), np.uint64(starts[tile, gene + 1])):
            cell, probability = cells[entry], np.float32(1e-16)
            for k in range(theta.shape[1]):
                probability += theta[cell, k] * phi[gene, k]
            out[entry] = probability


@jit_fastmath_kernel
def _sum_by_cell(counts: Array, cells: Array, values: Array, n_cells: int) -> Array:
    sums = np.zeros(n_cells)
    for entry in range(len(cells)):
        sums[cells[entry]] += counts[entry] * values[entry]
    return sums
