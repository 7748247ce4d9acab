"""Row blocks from each storage backend: memory, a backed file or a Dask array."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from cytostate._errors import InputError
from cytostate._numerics.blocks import (
    Array,
    Layout,
    as_block,
    compute_block_slices,
    stack_blocks,
    take_rows,
    wrap_csr_arrays,
)
from cytostate._numerics.parallel import Executor, ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks

_ROWS_PER_READ = 1024


def is_in_memory(matrix: Any) -> bool:
    """Return whether `matrix` is a NumPy or SciPy matrix."""
    return isinstance(matrix, np.ndarray) or sparse.issparse(matrix)


def is_dask(matrix: Any) -> bool:
    """Return whether `matrix` is a Dask array, without importing Dask."""
    return "dask.array" in sys.modules and isinstance(matrix, sys.modules["dask.array"].Array)


def load_values(value: Any) -> Any:
    """Recursively load the arrays and tables that anndata's `read_lazy` leaves on disk."""
    if isinstance(value, Mapping) and not hasattr(value, "to_memory"):
        return {name: load_values(item) for name, item in value.items()}
    return value.compute() if is_dask(value) else value.to_memory() if hasattr(value, "to_memory") else value


def is_sparse(matrix: Any) -> bool:
    """Return whether `matrix` is sparse, in any backend."""
    return sparse.issparse(matrix._meta) if is_dask(matrix) else hasattr(matrix, "format")


def open_rows(
    matrix: Any, obs_mask: Array, var_mask: Array, layout: Layout, dtype: DTypeLike, threads: ThreadExecutor
) -> RowBlocks:
    """Open the masked part of a matrix as canonical row blocks. Block boundaries depend on the masked shape only."""
    if sparse.issparse(matrix):
        matrix = matrix.tocsr()
    elif getattr(matrix, "format", None) == "csc":
        raise InputError(
            "The matrix on disk is stored by columns (CSC), so it cannot be read in blocks of rows. "
            "Load it with .to_memory(), or save it again after .X = .X.tocsr()."
        )
    columns = None if var_mask.all() else np.flatnonzero(var_mask)
    shape = (int(obs_mask.sum()), int(var_mask.sum()))
    slices = compute_block_slices(*shape)
    block_rows = get_block_row_indices(obs_mask, slices)
    executor: Executor
    if is_dask(matrix):
        from .dask_arrays import open_blocks

        handles, executor = open_blocks(matrix, block_rows, threads)
    else:
        read_rows = (
            partial(take_rows, matrix) if is_in_memory(matrix) else partial(_read_windows, _make_slice_reader(matrix))
        )
        handles, executor = [partial(read_rows, part) for part in block_rows], threads
    rows = RowBlocks(shape, slices, handles, executor).apply(_load_block, columns).apply(as_block, layout, dtype)
    # Cache sparse blocks: they are costly to canonicalise and mostly share memory with the input.
    should_persist = is_in_memory(matrix) and (layout == "csr" or (layout == "any" and sparse.issparse(matrix)))
    return rows.persist() if should_persist else rows


def get_block_row_indices(obs_mask: Array, slices: Sequence[slice]) -> list[slice | Array]:
    """Return the rows of the full matrix that form each block: a slice if contiguous, else an index array."""
    indices = np.flatnonzero(obs_mask)
    block_rows = [indices[rows] for rows in slices]
    return [slice(int(p[0]), int(p[-1]) + 1) if p[-1] - p[0] + 1 == len(p) else p for p in block_rows]


def _make_slice_reader(matrix: Any) -> Callable[[slice], Any]:
    """Return a function that reads a slice of rows from disk. anndata's CSR slicing holds the GIL for too long."""
    if not is_sparse(matrix):
        return matrix.__getitem__
    data, indices, indptr = matrix.group["data"], matrix.group["indices"], matrix.group["indptr"][:]
    n_cols = matrix.shape[1]

    def read_slice(rows: slice) -> Any:
        entries = slice(int(indptr[rows.start]), int(indptr[rows.stop]))
        block_indices, block_indptr = indices[entries], indptr[rows.start : rows.stop + 1] - entries.start
        return wrap_csr_arrays(
            data[entries], block_indices.astype(np.int32, copy=False), block_indptr.astype(np.int32), n_cols
        )

    return read_slice


def _read_windows(read_slice: Callable[[slice], Any], rows: slice | Array) -> Any:
    """Read non-contiguous rows as a few slices, which is much faster than reading single rows."""
    if isinstance(rows, slice):
        return read_slice(rows)
    windows = np.split(rows, np.flatnonzero(np.diff(rows // _ROWS_PER_READ)) + 1)
    return stack_blocks([read_slice(slice(window[0], window[-1] + 1))[window - window[0]] for window in windows])


def _load_block(handle: Any, columns: Array | None) -> Any:
    block = handle() if callable(handle) else handle  # a worker already has its block
    return block if columns is None else block[:, columns]
