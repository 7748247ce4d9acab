"""Products of a block with a narrow dense matrix, and the aligned arrays that the SIMD kernels need."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from .blocks import Array, Block
from .jit import jit_kernel
from .simd import LANES, gather_tile, scatter_tile

_CACHE_LINE_BYTES = 64


def multiply_block(block: Block, right: Array) -> Array:
    """Return ``block @ right``, of shape (n_rows, k), in the dtype of `right` (n_columns, k)."""
    if isinstance(block, np.ndarray):
        return block.astype(right.dtype, copy=False) @ right
    out = zeros_aligned(block.shape[0], right.shape[1], right.dtype)
    add_product(block, as_aligned(right), out)
    return np.ascontiguousarray(out[:, : right.shape[1]])


def multiply_transposed_block(block: Block, left: Array) -> Array:
    """Return ``block.T @ left``, of shape (n_columns, k), in the dtype of `left` (n_rows, k)."""
    if isinstance(block, np.ndarray):
        return block.astype(left.dtype, copy=False).T @ left
    out = zeros_aligned(block.shape[1], left.shape[1], left.dtype)
    _multiply_tiles(*_get_csr_arrays(block, out.dtype), as_aligned(left), out, True)
    return np.ascontiguousarray(out[:, : left.shape[1]])


def add_product(block: sparse.csr_array, right: Array, out: Array) -> None:
    """Compute ``out += block @ right`` for equally wide arrays from `as_aligned` or `zeros_aligned`."""
    _multiply_tiles(*_get_csr_arrays(block, out.dtype), right, out, False)


def _get_csr_arrays(block: sparse.csr_array, dtype: DTypeLike) -> tuple[Array, Array, Array]:
    indptr = block.indptr.astype(np.int64)
    return block.data.astype(dtype, copy=False), block.indices.astype(np.int32, copy=False), indptr


@jit_kernel
def _multiply_tiles(data: Array, indices: Array, indptr: Array, source: Array, out: Array, scatter: bool) -> None:
    # One tile of 64 columns at a time, so that the active part of the dense matrix fits the cache.
    for column in range(0, out.shape[1], 64):
        remaining = out.shape[1] - column
        for row in range(len(indptr) - 1):
            entries = (data, indices, indptr[row], indptr[row + 1])
            if scatter:
                if remaining >= 64:
                    scatter_tile(entries, source, out, row, column, 64)
                elif remaining == 48:
                    scatter_tile(entries, source, out, row, column, 48)
                elif remaining == 32:
                    scatter_tile(entries, source, out, row, column, 32)
                else:
                    scatter_tile(entries, source, out, row, column, 16)
            elif remaining >= 64:
                gather_tile(entries, source, out, row, column, 64)
            elif remaining == 48:
                gather_tile(entries, source, out, row, column, 48)
            elif remaining == 32:
                gather_tile(entries, source, out, row, column, 32)
            else:
                gather_tile(entries, source, out, row, column, 16)


def empty_aligned(
    n_rows: int, n_cols: int, dtype: DTypeLike = np.float32, allocate: Any = np.empty, n_lanes: int = LANES
) -> Array:
    """Allocate an array that starts on a cache line, with `n_cols` padded to a multiple of `n_lanes`."""
    width, item_size = -(-n_cols // n_lanes) * n_lanes, np.dtype(dtype).itemsize
    memory = allocate(n_rows * width + _CACHE_LINE_BYTES // item_size, dtype=dtype)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES // item_size
    return memory[start : start + n_rows * width].reshape(n_rows, width)


def zeros_aligned(n_rows: int, n_cols: int, dtype: DTypeLike = np.float32, n_lanes: int = LANES) -> Array:
    """Allocate zeros with the layout of `empty_aligned`."""
    return empty_aligned(n_rows, n_cols, dtype, np.zeros, n_lanes)


def to_aligned(values: Array, dtype: DTypeLike = np.float32, n_lanes: int = LANES) -> Array:
    """Copy `values` to the layout of `empty_aligned`, with zeros in the padding."""
    padded = empty_aligned(values.shape[0], values.shape[1], dtype, n_lanes=n_lanes)
    padded[:, : values.shape[1]] = values
    padded[:, values.shape[1] :] = 0
    return padded


def as_aligned(matrix: Array) -> Array:
    """Return `matrix` if it has the layout of `empty_aligned`, else an aligned copy of the same dtype."""
    is_aligned = matrix.shape[1] % LANES == 0 and matrix.flags.carray and matrix.ctypes.data % _CACHE_LINE_BYTES == 0
    return matrix if is_aligned else to_aligned(matrix, matrix.dtype)
