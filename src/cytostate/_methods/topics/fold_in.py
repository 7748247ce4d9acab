"""The kernel that infers the topic counts of single cells under fixed topics."""

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_fastmath_kernel
from cytostate._numerics.simd import (
    LANES,
    broadcast_scalar,
    load_lanes,
    load_vector,
    multiply_add,
    multiply_vectors,
    store_lane_sums,
    store_vector,
)
from cytostate._numerics.sparse_matmul import zeros_aligned

from .kernels import Lanes, extrapolate_counts
from .tokens import Tokens, unpack_tokens

_LANES = (0,) * 32


def fold_in_cells(tokens: Tokens, normalizers: Array, phi: Array, alpha: np.float32, momenta: Array) -> Array:
    """Return the (n_cells, n_topics) counts after one EM iteration per entry of `momenta`, with `phi` fixed.

    The topic weights are divided by `normalizers`, (n_cells, n_topics). All iterations of a cell run consecutively on
    a copy of its genes' rows of `phi`, which stays in the cache.
    """
    rows = unpack_tokens(tokens)
    counts = np.zeros(normalizers.shape, dtype=np.float32)
    # Three spare rows, since topics are summed four at a time.
    buffer, ratios = (zeros_aligned(n, tokens.n_genes, n_lanes=len(_LANES)).ravel() for n in (phi.shape[1] + 3, 1))
    entries = rows.data.astype(np.float32), rows.indices.view(np.uint32), rows.indptr
    _fold_in_rows(*entries, _LANES, normalizers, phi, alpha, momenta, buffer, ratios, counts)
    return counts


@jit_fastmath_kernel
def _fold_in_rows(
    values: Array,
    genes: Array,
    indptr: Array,
    lanes: Lanes,
    normalizers: Array,
    phi: Array,
    alpha: np.float32,
    momenta: Array,
    buffer: Array,
    ratios: Array,
    out: Array,
) -> None:
    n_topics, n_lanes = phi.shape[1], len(lanes)
    weights, previous = np.empty(n_topics, np.float32), np.empty(n_topics, np.float32)
    topic_sums = np.empty(n_topics + 3, np.float32)
    for cell in range(len(out)):
        observed, counts = values[indptr[cell] : indptr[cell + 1]], out[cell]
        if len(observed) == 0:
            continue
        # The buffer holds the cell's part of phi.T, (n_topics, width). All padding is 0.
        width = -(-len(observed) // n_lanes) * n_lanes
        buffer[: (n_topics + 3) * width] = 0
        for entry, gene in enumerate(genes[indptr[cell] : indptr[cell + 1]]):
            for k in range(n_topics):
                buffer[np.uint64(k * width + entry)] = phi[gene, k]
        previous[:] = 0
        for momentum in momenta:
            for k in range(n_topics):
                weights[k] = extrapolate_counts(counts[k], previous[k], momentum, alpha) / normalizers[cell, k]
            for lane in range(0, width, n_lanes):
                total = multiply_vectors(weights[0], load_lanes(buffer, lane, lanes))
                for k in range(1, n_topics):
                    total = multiply_add(weights[np.uint64(k)], load_lanes(buffer, k * width + lane, lanes), total)
                store_vector(ratios, lane, total)
            for entry in range(len(observed)):
                ratios[entry] = observed[entry] / ratios[entry]
            for k in range(0, n_topics, 4):
                store_lane_sums(topic_sums, k, _multiply_four_rows(buffer, k * width, width, ratios))
            for k in range(n_topics):
                previous[k], counts[k] = counts[k], weights[k] * topic_sums[k]


@jit_fastmath_kernel
def _multiply_four_rows(buffer: Array, offset: int, width: int, ratios: Array) -> tuple[object, ...]:
    """Return four vectors whose lanes sum to the dot products of `ratios` with consecutive rows of `buffer`."""
    a = b = c = d = broadcast_scalar(0)
    for lane in range(0, width, LANES):
        factors, start = load_vector(ratios, lane), offset + lane
        a = multiply_add(factors, load_vector(buffer, start), a)
        b = multiply_add(factors, load_vector(buffer, start + width), b)
        c = multiply_add(factors, load_vector(buffer, start + 2 * width), c)
        d = multiply_add(factors, load_vector(buffer, start + 3 * width), d)
    return a, b, c, d
