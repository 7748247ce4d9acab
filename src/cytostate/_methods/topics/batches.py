"""Multiplicative gene x batch factors in LDA.

In batch b, topic k emits gene g with probability ``phi[g, k] * factors[b, g] / normalizers[b, k]``, where
``normalizers = factors @ phi``. The factors cancel in the responsibilities, so the EM kernel only needs each cell's
topic weights divided by the normalisers of its batch. Throughout, `batches` holds an int64 code per cell.
"""

import numpy as np
import pandas as pd

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_fastmath_kernel
from cytostate._numerics.row_blocks import RowBlocks

from .tokens import Tokens

_PRIOR_TOKENS = 10  # added to the observed and the expected tokens, which shrinks the factors of rare genes to 1
_MIN_INITIAL_FACTOR = 0.3  # dividing by less would amplify ambient counts of another batch's markers
_MIN_RETAINED_FRACTION = 0.1  # of a topic's proportion, since multiplicative updates cannot leave 0


def count_batch_tokens(tokens: RowBlocks, batches: Array, n_batches: int) -> Array:
    """Return the (n_batches, n_genes) float32 token counts."""
    sums = np.zeros((n_batches, tokens.shape[1]))
    for block_batches, block_sums in tokens.map(_count_block_tokens, by_row=[batches]):
        sums[block_batches] += block_sums
    return sums.astype(np.float32)


def sum_by_batch(values: Array, batches: Array, n_batches: int) -> Array:
    """Sum the rows of (n_cells, n_topics) `values` by batch."""
    n_topics = values.shape[1]
    indices = (batches[:, None] * n_topics + np.arange(n_topics)).ravel()
    return np.bincount(indices, values.ravel(), n_batches * n_topics).reshape(n_batches, n_topics)


def update_factors(observed: Array, topic_counts: Array, phi: Array, factors: Array) -> Array:
    """Return the M-step of the factors, given (n_batches, n_genes) `observed` and (n_batches, n_topics) counts."""
    expected = (topic_counts.astype(np.float32) / (factors @ phi)) @ phi.T
    return (observed + _PRIOR_TOKENS) / (expected + _PRIOR_TOKENS)


def correct_underdetection(tokens: RowBlocks, batches: Array, observed: Array) -> RowBlocks:
    """Scale up the genes that a batch detects less than average, for the initialisation.

    Genes above average are not scaled down: they include the markers of any cell type that only this batch has.
    """
    mean_profile = (observed.sum(axis=0) / observed.sum())[:, None]
    factors = update_factors(observed, observed.sum(axis=1, keepdims=True), mean_profile, np.ones_like(observed))
    return tokens.apply(_scale_tokens, 1 / factors.clip(_MIN_INITIAL_FACTOR, 1), by_row=[batches]).persist()


def remove_batchwide_topics(cell_counts: Array, batches: Array) -> Array:
    """Subtract from each batch's topic proportions the excess of their median over that of the median batch.

    A topic that most cells of one batch use has the same likelihood as a change of that batch's factors. This assigns
    it to the factors, and does not affect a cell type that is a minority of its batch.
    """
    totals = cell_counts.sum(axis=1, keepdims=True)
    theta = cell_counts / np.maximum(totals, 1)
    medians = pd.DataFrame(theta).groupby(batches).median()
    excess = (medians - medians.median()).clip(lower=0).loc[batches].to_numpy()
    theta = np.maximum(theta - excess, _MIN_RETAINED_FRACTION * theta)
    return theta * (totals / np.maximum(theta.sum(axis=1, keepdims=True), 1e-12))


def gather_factors(tokens: Tokens, batches: Array, factors: Array) -> Array:
    """Return ``factors[batch, gene]`` for each non-zero entry of a block."""
    values = np.empty(len(tokens.cells), dtype=np.float32)
    _gather_by_entry(tokens.cells, tokens.starts, batches, factors, values)
    return values


def _scale_tokens(tokens: Tokens, batches: Array, factors: Array) -> Tokens:
    counts = tokens.counts * gather_factors(tokens, batches, factors)
    return tokens._replace(counts=counts, totals=np.bincount(tokens.cells, counts, len(batches)))


def _count_block_tokens(tokens: Tokens, batches: Array) -> tuple[Array, Array]:
    block_batches, codes = np.unique(batches, return_inverse=True)
    sums = np.zeros((len(block_batches), tokens.n_genes))
    _add_batch_tokens(*tokens.entries, codes, sums)
    return block_batches, sums


@jit_fastmath_kernel
def _gather_by_entry(cells: Array, starts: Array, batches: Array, factors: Array, out: Array) -> None:
    for tile, gene in np.ndindex(len(starts), starts.shape[1] - 1):
        for entry in range(np.uint64(starts[tile, gene]), np.uint64(starts[tile, gene + 1])):
            out[entry] = factors[batches[cells[entry]], gene]


@jit_fastmath_kernel
def _add_batch_tokens(counts: Array, cells: Array, starts: Array, batches: Array, sums: Array) -> None:
    for tile, gene in np.ndindex(len(starts), starts.shape[1] - 1):
        for entry in range(np.uint64(starts[tile, gene]), np.uint64(starts[tile, gene + 1])):
            sums[batches[cells[entry]], gene] += counts[entry]
