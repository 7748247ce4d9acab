"""SIMD kernels over packed tokens. Their padded, aligned arrays do not leave this module.

In every kernel, `counts`, `cells` and `starts` are the arrays of `Tokens.entries`. Rows by cell are padded with zeros
to whole vectors of ``len(lanes)`` lanes. Rows by gene, of `n_columns` values, are flat and not padded: the lanes of a
vector that reach into the next row only ever meet the padding of a cell.
"""

from typing import Any

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_fastmath_kernel
from cytostate._numerics.simd import load_lanes, multiply_add, multiply_vectors, store_lane_sums, store_vector
from cytostate._numerics.sparse_matmul import to_aligned, zeros_aligned

from .tokens import Tokens

Lanes = tuple[int, ...]
_MAX_LANES = 32


class GeneMatrix:
    """A (n_genes, n_columns) matrix in the kernels' layout, converted once for all blocks of a pass."""

    def __init__(self, values: Array) -> None:
        self.n_columns, self._lanes = values.shape[1], _choose_lanes(values.shape[1])
        self._flat, matrix = _allocate_by_gene(*values.shape)
        matrix[:] = values

    def multiply_tokens(self, tokens: Tokens) -> Array:
        """Return ``tokens @ self`` as (n_cells, n_columns) float32."""
        product = zeros_aligned(len(tokens.totals), self.n_columns, n_lanes=len(self._lanes))
        _accumulate_by_cell(*tokens.entries, self._lanes, self.n_columns, self._flat, product)
        return product[:, : self.n_columns]

    def compute_em_sums(self, tokens: Tokens, weights: Array) -> tuple[Array, Array]:
        """Return ``r @ self`` and ``r.T @ weights`` as float32, where ``r = tokens / (weights @ self.T)``.

        `weights` is (n_cells, n_columns) and positive.
        """
        padded = to_aligned(weights, n_lanes=len(self._lanes))
        cell_sums = zeros_aligned(len(weights), self.n_columns, n_lanes=len(self._lanes))
        flat, gene_sums = _allocate_by_gene(tokens.n_genes, self.n_columns)
        stride = padded.shape[1] if self.n_columns > len(self._lanes) else None
        _accumulate_em_sums(*tokens.entries, self._lanes, self.n_columns, stride, padded, self._flat, cell_sums, flat)
        return cell_sums[:, : self.n_columns], gene_sums


def multiply_transposed_tokens(tokens: Tokens, by_cell: Array) -> Array:
    """Return ``tokens.T @ by_cell`` as (n_genes, n_columns) float32."""
    n_columns, lanes = by_cell.shape[1], _choose_lanes(by_cell.shape[1])
    flat, product = _allocate_by_gene(tokens.n_genes, n_columns)
    _accumulate_by_gene(*tokens.entries, lanes, n_columns, to_aligned(by_cell, n_lanes=len(lanes)), flat)
    return product


def compute_gene_totals(tokens: Tokens) -> Array:
    """Return the number of tokens of each gene."""
    return multiply_transposed_tokens(tokens, np.ones((len(tokens.totals), 1)))[:, 0]


def _choose_lanes(n_columns: int) -> Lanes:
    """Return the widest vector among those that need the least padding. Several vectors of 8 lanes would be slower."""
    n_lanes = 8 if n_columns <= 8 else min((_MAX_LANES, 24, 16), key=lambda n: -n_columns % n)
    return (0,) * n_lanes


def _allocate_by_gene(n_genes: int, n_columns: int) -> tuple[Array, Array]:
    """Return flat zeros with room for the last vector, and their view as (n_genes, n_columns)."""
    flat = np.zeros(n_genes * n_columns + _MAX_LANES, dtype=np.float32)
    return flat, flat[:-_MAX_LANES].reshape(n_genes, n_columns)


@jit_fastmath_kernel
def extrapolate_counts(counts: Any, previous: Any, momentum: np.float32, prior: np.float32) -> Any:
    """Apply momentum to arrays or scalars, bounded below so that counts stay positive, and add the prior."""
    return np.maximum(counts + momentum * (counts - previous), counts * np.float32(0.25)) + prior


@jit_fastmath_kernel
def _accumulate_by_cell(
    counts: Array, cells: Array, starts: Array, lanes: Lanes, n_columns: int, by_gene: Array, out: Array
) -> None:
    width = out.shape[1]
    for tile, gene in np.ndindex(len(starts), starts.shape[1] - 1):
        for lane in range(0, width, len(lanes)):
            row = load_lanes(by_gene, gene * n_columns + lane, lanes)
            for entry in range(np.uint64(starts[tile, gene]), np.uint64(starts[tile, gene + 1])):
                offset = cells[entry] * width + lane
                store_vector(out, offset, multiply_add(counts[entry], row, load_lanes(out, offset, lanes)))


@jit_fastmath_kernel
def _accumulate_by_gene(
    counts: Array, cells: Array, starts: Array, lanes: Lanes, n_columns: int, by_cell: Array, out: Array
) -> None:
    width = by_cell.shape[1]
    for tile, gene in np.ndindex(len(starts), starts.shape[1] - 1):
        for lane in range(0, width, len(lanes)):
            total = load_lanes(out, gene * n_columns + lane, lanes)
            for entry in range(np.uint64(starts[tile, gene]), np.uint64(starts[tile, gene + 1])):
                total = multiply_add(counts[entry], load_lanes(by_cell, cells[entry] * width + lane, lanes), total)
            store_vector(out, gene * n_columns + lane, total)


@jit_fastmath_kernel
def _accumulate_em_sums(
    counts: Array,
    cells: Array,
    starts: Array,
    lanes: Lanes,
    n_columns: int,
    stride: int | None,
    weights: Array,
    phi: Array,
    cell_sums: Array,
    gene_sums: Array,
) -> None:
    # `stride` is None for rows of one vector, so that the loops over vectors are compiled away.
    width = len(lanes) if stride is None else stride
    expected = np.empty(len(weights) + 3, dtype=np.float32)
    for tile, gene in np.ndindex(len(starts), starts.shape[1] - 1):
        start, last, offset = starts[tile, gene], starts[tile, gene + 1] - 1, gene * n_columns
        # The dot products of four entries (a, b, c, d) at a time. The remainder repeats the last entry.
        head = load_lanes(phi, offset, lanes)
        for first in range(start, last + 1, 4):
            a, b = cells[np.uint64(first)] * width, cells[np.uint64(min(first + 1, last))] * width
            c, d = cells[np.uint64(min(first + 2, last))] * width, cells[np.uint64(min(first + 3, last))] * width
            dot_a = multiply_vectors(load_lanes(weights, a, lanes), head)
            dot_b = multiply_vectors(load_lanes(weights, b, lanes), head)
            dot_c = multiply_vectors(load_lanes(weights, c, lanes), head)
            dot_d = multiply_vectors(load_lanes(weights, d, lanes), head)
            for lane in range(len(lanes), width, len(lanes)):
                row = load_lanes(phi, offset + lane, lanes)
                dot_a = multiply_add(load_lanes(weights, a + lane, lanes), row, dot_a)
                dot_b = multiply_add(load_lanes(weights, b + lane, lanes), row, dot_b)
                dot_c = multiply_add(load_lanes(weights, c + lane, lanes), row, dot_c)
                dot_d = multiply_add(load_lanes(weights, d + lane, lanes), row, dot_d)
            store_lane_sums(expected, first - start, (dot_a, dot_b, dot_c, dot_d))
        # The updates are a separate loop, so that they do not wait for the sums of lanes.
        for lane in range(0, width, len(lanes)):
            row, total = load_lanes(phi, offset + lane, lanes), load_lanes(gene_sums, offset + lane, lanes)
            for index in range(np.uint64(last + 1 - start)):
                entry = np.uint64(start) + index
                ratio, cell = np.float32(counts[entry]) / expected[index], cells[entry] * width + lane
                total = multiply_add(ratio, load_lanes(weights, cell, lanes), total)
                store_vector(cell_sums, cell, multiply_add(ratio, row, load_lanes(cell_sums, cell, lanes)))
            store_vector(gene_sums, offset + lane, total)
