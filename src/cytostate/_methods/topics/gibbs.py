"""Collapsed Gibbs sampling (Griffiths and Steyvers 2004), initialised from the deterministic fit.

A token's conditional distribution is the sum of two buckets. `base` excludes all tokens of its (cell, gene) entry, and
is computed once per entry. `excess` is the contribution of the entry's other tokens.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import cast

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_fastmath_kernel
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.simd import LANES, broadcast_scalar, count_lanes_below_or_equal, load_vector

from .lda import TopicModel
from .scores import compute_collapsed_log_likelihood
from .tokens import Tokens

BYTES_PER_TOKEN = 2
_TOKENS_PER_CALL = 2**20  # short kernel calls keep KeyboardInterrupt responsive


def sample_topics(
    tokens: RowBlocks, fit: TopicModel, sweeps: Iterable[int], burn_in: int, rng: np.random.Generator
) -> tuple[TopicModel, Array]:
    """Return the mean counts over the sweeps after `burn_in`, and the joint log-likelihood after each sweep.

    The chain is sequential, so it runs on one thread, with all tokens in this process.
    """
    blocks = cast(Iterable[Tokens], tokens.iter_blocks())
    chunks = [chunk for bucket in zip(tokens.slices, blocks, strict=True) for chunk in _split_into_chunks(*bucket)]
    cell_counts, gene_counts = fit.cell_counts.astype(np.float64), fit.gene_counts.astype(np.float64)
    priors = float(fit.alpha), float(fit.beta), float(fit.beta * len(gene_counts))
    seed = rng.integers(2**64, size=1, dtype=np.uint64)

    def run_sweep(cell_output: Array, gene_output: Array, is_first: bool) -> None:
        totals = gene_counts.sum(axis=0)
        for rows, genes, entries, topics in chunks:
            counts = cell_counts[rows], gene_counts[genes], cell_output[rows], gene_output[genes], totals
            _sample_chunk(*entries, topics, *counts, *priors, is_first, seed)

    # The initial assignments are drawn conditional on the fitted counts, and accumulated separately.
    initial_counts = np.zeros_like(cell_counts), np.zeros_like(gene_counts)
    run_sweep(*initial_counts, True)
    cell_counts, gene_counts = initial_counts
    cell_sums, gene_sums, trace = np.zeros_like(cell_counts), np.zeros_like(gene_counts), []
    for sweep in sweeps:
        run_sweep(cell_counts, gene_counts, False)
        trace.append(
            compute_collapsed_log_likelihood(gene_counts.T, fit.beta)
            + compute_collapsed_log_likelihood(cell_counts, fit.alpha)
        )
        if sweep >= burn_in:
            cell_sums += cell_counts
            gene_sums += gene_counts
    cell_means, gene_means = ((sums / (len(trace) - burn_in)).astype(np.float32) for sums in (cell_sums, gene_sums))
    return replace(fit, cell_counts=cell_means, gene_counts=gene_means), np.array(trace)


def _split_into_chunks(rows: slice, tokens: Tokens) -> Iterator[tuple[slice, slice, tuple[Array, Array, Array], Array]]:
    """Yield ranges of a tile's genes, each with its entries and a uint16 array for the topic of every token."""
    for starts, token_offsets in zip(
        tokens.starts, np.append(0, tokens.counts.cumsum(dtype=np.int64))[tokens.starts], strict=True
    ):
        edges = np.unique([0, *np.flatnonzero(np.diff(token_offsets // _TOKENS_PER_CALL)), len(token_offsets) - 1])
        for a, b in pairwise(edges):
            topics = np.zeros(token_offsets[b] - token_offsets[a], dtype=np.uint16)
            yield rows, slice(a, b), (tokens.counts, tokens.cells, starts[a : b + 1]), topics


@jit_fastmath_kernel
def _generate_uniforms(state: np.uint64) -> tuple[float, float]:
    """Return two uniform numbers in [0, 1) from the output function of SplitMix64."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return np.uint32(state) * 2.0**-32, np.uint32(state >> np.uint64(32)) * 2.0**-32


@jit_fastmath_kernel
def _sample_chunk(
    counts: Array,
    cells: Array,
    starts: Array,
    topics: Array,
    cell_counts: Array,
    gene_counts: Array,
    cell_output: Array,
    gene_output: Array,
    totals: Array,
    alpha: float,
    beta: float,
    beta_sum: float,
    is_first: bool,
    seed: Array,
) -> None:
    """Resample `topics` in place. The (n_cells, n_topics) and (n_genes, n_topics) counts are float64.

    With `is_first`, the counts are only read, and the assignments are added to `cell_output` and `gene_output`.
    Otherwise the outputs are the counts themselves.
    """
    n_topics, state, token = len(totals), seed[0], np.int64(0)
    base, excess = np.zeros(n_topics), np.zeros(n_topics)
    cumulative = np.full(n_topics + LANES, np.inf, dtype=np.float32)  # cumulative sum of `base`; the last is inf
    entry_counts = np.zeros(n_topics)  # the entry's tokens in each topic
    for gene in range(len(starts) - 1):
        for entry in range(np.uint64(starts[gene]), np.uint64(starts[gene + 1])):
            cell = cells[entry]
            token_range = range(np.uint64(token), np.uint64(token + np.int64(counts[entry])))
            token += np.int64(counts[entry])
            if not is_first:
                for i in token_range:
                    entry_counts[topics[i]] += 1
            base_sum = excess_sum = 0.0
            for k in range(n_topics):
                a, b, n = cell_counts[cell, k] + alpha, gene_counts[gene, k] + beta, totals[k] + beta_sum
                base[k] = (a - entry_counts[k]) * (b - entry_counts[k]) / (n - entry_counts[k])
                excess[k] = a * b / n - base[k]
                excess_sum += excess[k]
            for k in range(n_topics):
                base_sum += base[k]
                cumulative[k] = base_sum
            cumulative[n_topics - 1] = np.inf
            for i in token_range:
                old = topics[i]
                excess_without = 0.0
                if not is_first:
                    a, b = cell_counts[cell, old] + alpha - 1, gene_counts[gene, old] + beta - 1
                    excess_without = a * b / (totals[old] + beta_sum - 1) - base[old]
                    excess_sum += excess_without - excess[old]
                    excess[old] = excess_without
                    cell_counts[cell, old] -= 1
                    gene_counts[gene, old] -= 1
                    totals[old] -= 1
                state += np.uint64(0x9E3779B97F4A7C15)
                # A separate uniform for the search removes its data dependency on the previous token's excess.
                (bucket, quantile), new = _generate_uniforms(state), np.uint64(0)
                if bucket * (base_sum + excess_sum) < base_sum:
                    for lane in range(0, n_topics, LANES):
                        new += count_lanes_below_or_equal(
                            load_vector(cumulative, lane), broadcast_scalar(quantile * base_sum)
                        )
                else:
                    draw = quantile * excess_sum
                    for k in range(n_topics - 1):
                        draw -= excess[k]
                        new += np.uint64(draw >= 0)
                topics[i] = new
                cell_output[cell, new] += 1
                gene_output[gene, new] += 1
                if not is_first:
                    totals[new] += 1
                    a, b = cell_counts[cell, new] + alpha, gene_counts[gene, new] + beta
                    excess_with = a * b / (totals[new] + beta_sum) - base[new]
                    excess_sum += excess_with - excess[new]
                    excess[new] = excess_with
            for k in range(n_topics):
                entry_counts[k] = 0
    seed[0] = state
