"""GMDF's scaling: each cell divided by its library size, each gene by its root mean square in the dataset."""

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array, wrap_csr_arrays
from cytostate._numerics.jit import jit_kernel
from cytostate._numerics.moments import Moments, compute_column_moments, compute_row_sums, normalize_total
from cytostate._numerics.row_blocks import RowBlocks

# Unclipped, a gene detected in one of a million cells scales to 1,000 and forms a program of its own.
_MAX_SCALED_VALUE = 10.0
# Lower bound relative to the pooled scale, so that a gene that is barely expressed in a dataset is not inflated.
_MIN_RELATIVE_SCALE = 0.5


def compute_fraction_moments(rows: RowBlocks, datasets: Array) -> Moments:
    """Compute per-dataset moments of each gene's fraction of the library size."""
    return compute_column_moments(rows.apply(normalize_total, 1.0), datasets, int(datasets.max()) + 1)


def pool_moments(moments: Moments) -> Moments:
    """Sum the moments of all datasets."""
    parts = moments.n_rows, moments.total, moments.squares, moments.n_nonzero
    return Moments(*(part.sum(axis=0, keepdims=True) for part in parts))


def compute_root_mean_squares(moments: Moments) -> Array:
    """Return datasets x genes: the paper's scale of each gene."""
    return np.sqrt(moments.squares / np.maximum(moments.n_rows - 1, 1))


def compute_gene_factors(moments: Moments) -> Array:
    """Return datasets x genes: the reciprocal of each gene's scale, or 0 for a gene that is never detected."""
    scales = np.maximum(
        compute_root_mean_squares(moments), _MIN_RELATIVE_SCALE * compute_root_mean_squares(pool_moments(moments))
    )
    return 1 / np.where(scales > 0, scales, np.inf)


def scale_cells(
    block: sparse.csr_array, datasets: Array, factors: Array, columns: Array, totals: Array | None = None
) -> sparse.csr_array:
    """Scale a block. `factors` is datasets x output genes; `columns` maps each gene to its output index, or -1.

    Cells of dataset -1 are dropped. `totals` are the library sizes, by default the row sums.
    """
    totals = compute_row_sums(block) if totals is None else totals
    data, indices = np.empty(block.nnz + 1, dtype=block.dtype), np.empty(block.nnz + 1, dtype=np.int32)
    indptr = np.zeros(np.count_nonzero(datasets >= 0) + 1, dtype=np.int32)
    source = block.data, block.indices.view(np.uint32), block.indptr
    _scale_entries(*source, datasets, totals, factors, columns, data, indices, indptr)
    if indptr[-1] < block.nnz:
        data, indices = data[: indptr[-1]].copy(), indices[: indptr[-1]].copy()
    return wrap_csr_arrays(data[: indptr[-1]], indices[: indptr[-1]], indptr, factors.shape[1])


def build_column_index_map(genes: Array, n_columns: int) -> Array:
    """Invert `genes` (the input column of each output gene, or -1) into the `columns` of `scale_cells`."""
    index_map = np.full(n_columns, -1, dtype=np.int32)
    index_map[genes[genes >= 0]] = np.flatnonzero(genes >= 0)
    return index_map


@jit_kernel
def _scale_entries(
    data: Array,
    indices: Array,
    indptr: Array,
    datasets: Array,
    totals: Array,
    factors: Array,
    columns: Array,
    new_data: Array,
    new_indices: Array,
    new_indptr: Array,
) -> None:
    n_rows, n_stored = 0, np.uint64(0)
    for row in range(len(datasets)):
        if datasets[row] < 0:
            continue
        gene_factors, per_count = factors[datasets[row]], 1 / totals[row]
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            # Write unconditionally and advance conditionally, to avoid an unpredictable branch.
            column = columns[indices[entry]]
            new_data[n_stored] = min(data[entry] * per_count * gene_factors[column], _MAX_SCALED_VALUE)
            new_indices[n_stored] = column
            n_stored += np.uint64(column >= 0)
        n_rows += 1
        new_indptr[n_rows] = n_stored
