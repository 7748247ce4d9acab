"""Per-group sums of rows, and pooling of cells with similar library size."""

import numpy as np
from scipy import sparse

from .blocks import Array, Block
from .jit import jit_kernel
from .parallel import ThreadExecutor
from .row_blocks import RowBlocks

_MIN_PARALLEL_ENTRIES = 2**18  # below this, threading overhead dominates


def compute_group_sums(rows: RowBlocks, groups: Array, n_groups: int, threads: ThreadExecutor) -> Array:
    """Sum rows by group, giving float64 of shape (n_groups, n_columns). Rows with code -1 are skipped."""
    sums = np.zeros((n_groups, rows.shape[1]))
    for part, part_groups in rows.map(_reduce_block, by_row=[groups.astype(np.int64, copy=False)]):
        # Threads get disjoint groups, which avoids write conflicts and fixes the order of summation.
        n_tasks = threads.n_jobs if part.size > _MIN_PARALLEL_ENTRIES else 1
        task_groups = (np.where(part_groups % n_tasks == task, part_groups, -1) for task in range(n_tasks))
        list(threads.run(_add_rows, ((part, codes, sums) for codes in task_groups)))
    return sums


def compute_sparse_group_sums(rows: RowBlocks, groups: Array, n_groups: int) -> sparse.csr_array:
    """Sum sparse rows by group into a CSR array, for many small groups whose dense sums would exceed the input."""
    parts, part_groups = rows.map_concat(_select_grouped_rows, by_row=[groups])
    sums = _build_indicator(part_groups, n_groups, parts.dtype) @ parts
    sums.sort_indices()
    return sums


def pool_by_library_size(groups: Array, totals: Array, pool_size: int) -> tuple[Array, Array]:
    """Return each row's pool index (or -1) and each pool's group. Full pools are formed by decreasing library size."""
    order = np.lexsort((-totals, groups))[np.count_nonzero(groups < 0) :]
    sizes = np.bincount(groups[order])
    n_pools = sizes // pool_size
    sorted_groups = groups[order]
    pool_in_group = (np.arange(len(order)) - (np.cumsum(sizes) - sizes)[sorted_groups]) // pool_size
    pools = np.full(len(groups), -1)
    pools[order] = np.where(
        pool_in_group < n_pools[sorted_groups], (np.cumsum(n_pools) - n_pools)[sorted_groups] + pool_in_group, -1
    )
    return pools, np.repeat(np.arange(len(sizes)), n_pools)


def _reduce_block(block: Block, groups: Array) -> tuple[Block, Array]:
    """Return the block's per-group sums and group codes, or the block itself if that is smaller."""
    present, local = np.unique(groups, return_inverse=True)
    if 2 * len(present) * block.shape[1] > block.size:
        return block, groups
    sums = np.zeros((len(present), block.shape[1]))
    _add_rows(block, local, sums)
    return sums, present


def _select_grouped_rows(block: Block, groups: Array) -> tuple[Block, Array]:
    return block[groups >= 0], groups[groups >= 0]


def _build_indicator(groups: Array, n_groups: int, dtype: np.dtype) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(groups), dtype), (groups, np.arange(len(groups)))), (n_groups, len(groups)))


def _add_rows(block: Block, groups: Array, sums: Array) -> None:
    if isinstance(block, np.ndarray):
        _add_dense_rows(block, groups, sums)
    else:
        _add_csr_rows(block.data, block.indices.view(np.uint32), block.indptr, groups, sums)


@jit_kernel
def _add_csr_rows(data: Array, indices: Array, indptr: Array, groups: Array, sums: Array) -> None:
    for row in range(len(groups)):
        if groups[row] >= 0:
            group_sums = sums[groups[row]]
            values, columns = data[indptr[row] : indptr[row + 1]], indices[indptr[row] : indptr[row + 1]]
            for entry in range(len(values)):
                group_sums[columns[entry]] += values[entry]


@jit_kernel
def _add_dense_rows(block: Array, groups: Array, sums: Array) -> None:
    for row in range(len(groups)):
        if groups[row] >= 0:
            group_sums, values = sums[groups[row]], block[row]
            for column in range(len(values)):
                group_sums[column] += values[column]
