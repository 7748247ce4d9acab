"""Block boundaries, and conversion to the canonical dense and CSR block formats."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

from .jit import jit_kernel

Array: TypeAlias = NDArray[Any]
# A C-contiguous array, or CSR with sorted int32 indices and neither duplicates nor stored zeros.
Block: TypeAlias = Array | sparse.csr_array
Layout: TypeAlias = Literal["any", "csr", "dense"]

_ENTRIES_PER_BLOCK = 2**22
_MIN_ROWS, _MAX_ROWS = 1024, 2**16
# A matrix with few columns is split further, for up to this many threads, while its blocks keep enough rows.
_PARALLEL_BLOCKS, _MIN_PARALLEL_ROWS = 64, 4096


def compute_block_slices(n_rows: int, n_cols: int) -> list[slice]:
    """Split rows into near-equal blocks by shape alone, so that sums do not depend on backend or thread count."""
    max_rows = min(max(-(-n_rows // _PARALLEL_BLOCKS), _MIN_PARALLEL_ROWS), _MAX_ROWS)
    rows_per_block = int(np.clip(_ENTRIES_PER_BLOCK // max(n_cols, 1), _MIN_ROWS, max_rows))
    n_blocks = 1 if n_rows <= _MIN_ROWS else 2 * -(-n_rows // (2 * rows_per_block))
    return [slice(a, b) for a, b in pairwise(i * n_rows // n_blocks for i in range(n_blocks + 1))]


def wrap_csr_arrays(data: Array, indices: Array, indptr: Array, n_cols: int) -> sparse.csr_array:
    """Wrap CSR arrays without copying. SciPy's constructor copies slices of larger arrays."""
    block = sparse.csr_array((len(indptr) - 1, n_cols), dtype=data.dtype)
    block.data, block.indices, block.indptr = data, indices, indptr
    return block


def as_block(matrix: Any, layout: Layout = "any", dtype: DTypeLike = np.float32) -> Block:
    """Convert an in-memory matrix to a canonical block. It may share memory with `matrix`, which is not mutated."""
    if not sparse.issparse(matrix):
        dense = np.ascontiguousarray(matrix, dtype=dtype)
        return sparse.csr_array(dense) if layout == "csr" else dense
    matrix = matrix.tocsr()
    index_type = np.int32 if matrix.nnz < 2**31 else np.int64
    block = wrap_csr_arrays(
        matrix.data.astype(dtype, copy=False),
        matrix.indices.astype(index_type, copy=False),
        matrix.indptr.astype(index_type, copy=False),
        matrix.shape[1],
    )
    if layout == "dense":
        return block.toarray()
    if not (block.has_canonical_format and block.data.all()):
        block = block.copy()
        block.sum_duplicates()
        block.eliminate_zeros()
    return block


def as_dense(block: Block) -> Array:
    """Return a block as a dense array."""
    return block if isinstance(block, np.ndarray) else block.toarray()


def take_rows(matrix: Any, rows: slice | Array) -> Any:
    """Select rows of a matrix in memory or on disk. A slice of an in-memory CSR matrix shares its data."""
    if isinstance(rows, slice) and sparse.issparse(matrix):
        indptr = matrix.indptr[rows.start : rows.stop + 1]
        entries = slice(indptr[0], indptr[-1])
        return wrap_csr_arrays(matrix.data[entries], matrix.indices[entries], indptr - indptr[0], matrix.shape[1])
    return matrix[rows]


def take_csr_columns(block: sparse.csr_array, columns: Array) -> sparse.csr_array:
    """Return ``block[:, columns]``. If the columns are distinct, this is about four times as fast as SciPy."""
    new_columns = np.full(block.shape[1], -1, dtype=block.indices.dtype)
    new_columns[columns] = np.arange(len(columns))
    if np.count_nonzero(new_columns >= 0) < len(columns):
        return block[:, columns]
    entries, indptr = _find_selected_entries(block.indices, block.indptr, new_columns >= 0)
    return wrap_csr_arrays(
        block.data.take(entries), new_columns.take(block.indices.take(entries)), indptr, len(columns)
    )


@jit_kernel
def _find_selected_entries(indices: Array, indptr: Array, column_mask: Array) -> tuple[Array, Array]:
    entries, new_indptr, count = np.empty(len(indices) + 1, np.intp), np.zeros_like(indptr), np.uint64(0)
    for row in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            entries[count] = entry  # overwritten unless selected, since a branch would often be mispredicted
            count += np.uint64(column_mask[np.uint64(indices[entry])])
        new_indptr[row + 1] = count
    return entries[:count], new_indptr


def stack_blocks(blocks: Sequence[Block]) -> Block:
    """Concatenate blocks or per-row results along the rows."""
    return sparse.vstack(blocks, format="csr") if sparse.issparse(blocks[0]) else np.concatenate(blocks)
