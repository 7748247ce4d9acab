"""Row and column sums of blocks, and library-size normalisation."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .blocks import Array, Block, wrap_csr_arrays
from .jit import jit_fastmath_kernel, jit_kernel
from .row_blocks import RowBlocks

TARGET_SUM = 1e4  # default library size after normalisation


@dataclass(frozen=True)
class Moments:
    """Column sums, each of shape (n_columns,) or, with groups, (n_groups, n_columns), in float64."""

    n_rows: Array
    total: Array
    squares: Array
    n_nonzero: Array

    @property
    def mean(self) -> Array:
        """The mean; 0 for an empty group."""
        return self.total / np.maximum(self.n_rows, 1)

    @property
    def variance(self) -> Array:
        """The sample variance (ddof=1)."""
        return np.maximum(self.squares - self.total * self.mean, 0) / np.maximum(self.n_rows - 1, 1)


def compute_column_moments(rows: RowBlocks, groups: Array | None = None, n_groups: int = 1) -> Moments:
    """Compute column sums in one pass, overall or per group. `groups` has shape (n_rows,); code -1 skips a row."""
    codes = np.zeros(rows.shape[0], dtype=np.int64) if groups is None else groups.astype(np.int64, copy=False)
    sums = np.moveaxis(rows.map_sum(_compute_block_moments, n_groups, by_row=[codes]), -1, 0).copy()
    if groups is None:
        return Moments(np.asarray(rows.shape[0]), *sums[:, 0])
    return Moments(np.bincount(codes[codes >= 0], minlength=n_groups)[:, None], *sums)


def compute_row_sums(block: Block) -> Array:
    """Return the row sums, of shape (n_rows,), in float64."""
    if isinstance(block, np.ndarray):
        return block.sum(axis=1, dtype=np.float64)
    return _sum_csr_rows(block.data, block.indptr)


def scale_block(block: Block, row_factors: Array | None = None, column_factors: Array | None = None) -> Block:
    """Return a copy of `block` with its rows, its columns or both multiplied by the factors."""
    values = get_stored_values(block)
    if row_factors is not None:
        factors = row_factors.astype(block.dtype)
        values = values * (factors[:, None] if isinstance(block, np.ndarray) else factors.repeat(np.diff(block.indptr)))
    if column_factors is not None:
        factors = column_factors.astype(block.dtype)
        values = values * (factors if isinstance(block, np.ndarray) else factors[block.indices])
    return with_values(block, values)


def with_values(block: Block, values: Array) -> Block:
    """Return a block with the sparsity structure of `block` and the stored values `values`."""
    if isinstance(block, np.ndarray):
        return values
    return wrap_csr_arrays(values, block.indices, block.indptr, block.shape[1])


def get_stored_values(block: Block) -> Array:
    """Return all entries of a dense block, or the non-zero entries of a sparse block."""
    return block if isinstance(block, np.ndarray) else block.data


def normalize_total(
    block: Block, target: float = TARGET_SUM, transform: Literal["sqrt", "log1p"] | None = None
) -> Block:
    """Scale each row to sum to `target`, then apply `transform`. All-zero rows are unchanged."""
    return _normalize_by_totals(block, compute_row_sums(block), target, transform)


def invert_log_values(values: Array, base: float) -> Array:
    """Return ``base ** values - 1``, in the dtype of `values`."""
    return np.expm1(values * math.log(base))


def invert_log_block(block: Block, base: float) -> Block:
    """Invert ``log(1 + x)`` to the base `base`. Integers are recovered exactly."""
    return with_values(block, round_near_integers(invert_log_values(get_stored_values(block), base)))


def round_near_integers(values: Array) -> Array:
    """Round the values that are within the error of float32 logarithms of an integer."""
    rounded = np.rint(values)
    return np.where(np.abs(values - rounded) < 1e-5 * rounded, rounded, values)


def sqrt_normalize_rows(rows: RowBlocks, totals: Array) -> RowBlocks:
    """Lazily compute the square root of counts per 10,000. `totals` may include genes that `rows` lacks."""
    return rows.apply(_normalize_by_totals, TARGET_SUM, "sqrt", by_row=[totals])


def _normalize_by_totals(block: Block, totals: Array, target: float, transform: str | None) -> Block:
    scaled = scale_block(block, target / np.where(totals > 0, totals, 1))
    if transform is not None:
        values = get_stored_values(scaled)
        (np.sqrt if transform == "sqrt" else np.log1p)(values, out=values)
    return scaled


def _compute_block_moments(block: Block, groups: Array, n_groups: int) -> Array:
    sums = np.zeros((n_groups, block.shape[1], 3))
    if isinstance(block, np.ndarray):
        _add_dense_moments(block, groups, sums)
    else:
        _add_csr_moments(block.data, block.indices.view(np.uint32), block.indptr, groups, sums)
    return sums


@jit_kernel
def _add_csr_moments(data: Array, indices: Array, indptr: Array, groups: Array, sums: Array) -> None:
    for row in range(len(groups)):
        if groups[row] >= 0:
            group_sums = sums[groups[row]]
            for entry in range(indptr[row], indptr[row + 1]):
                value, column = np.float64(data[entry]), indices[entry]
                group_sums[column, 0] += value
                group_sums[column, 1] += value * value
                group_sums[column, 2] += value != 0


@jit_kernel
def _add_dense_moments(block: Array, groups: Array, sums: Array) -> None:
    for row in range(len(groups)):
        if groups[row] >= 0:
            group_sums = sums[groups[row]]
            for column in range(block.shape[1]):
                value = np.float64(block[row, column])
                group_sums[column, 0] += value
                group_sums[column, 1] += value * value
                group_sums[column, 2] += value != 0


@jit_fastmath_kernel
def _sum_csr_rows(data: Array, indptr: Array) -> Array:
    totals = np.zeros(len(indptr) - 1)
    for row in range(len(totals)):
        total = 0.0
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            total += data[entry]
        totals[row] = total
    return totals
