"""Usages of fixed programs, and loadings on all genes given those usages."""

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array
from cytostate._numerics.constrained_lstsq import solve_constrained
from cytostate._numerics.moments import compute_row_sums, with_values
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.sparse_matmul import multiply_block, multiply_transposed_block

from .scaling import build_column_index_map, scale_cells


def fit_all_cells(
    rows: RowBlocks, datasets: Array, factors: Array, selected: Array, programs: Array, active_mask: Array
) -> tuple[Array, Array, Array]:
    """Return usages (cells x programs), loadings (genes x programs) and mean scaled expression, in one pass."""
    columns = build_column_index_map(selected, rows.shape[1])
    arguments = (
        factors,
        np.ascontiguousarray(factors[:, selected]),
        columns,
        programs,
        programs.T @ programs,
        active_mask,
    )
    usages = np.empty((rows.shape[0], programs.shape[1]), dtype=np.float32)
    cross, gram = np.zeros((rows.shape[1], programs.shape[1] + 1)), np.zeros((programs.shape[1],) * 2)
    for cells, part in zip(rows.slices, rows.map(_fit_block, *arguments, by_row=[datasets]), strict=True):
        usages[cells] = part[0]
        cross += part[1]
        gram += part[2]
    return usages, solve_constrained(gram, cross[:, :-1], "nonnegative"), cross[:, -1] / len(usages)


def project_block(
    block: sparse.csr_array,
    datasets: Array,
    library_weights: Array,
    factors: Array,
    columns: Array,
    programs: Array,
    active_mask: Array,
) -> tuple[Array, Array]:
    """Return the usages of new cells, and the unexplained fraction of each cell's squared norm."""
    scaled = scale_cells(block, datasets, factors, columns, block @ library_weights)
    gram, targets = programs.T @ programs, multiply_block(scaled, programs)
    usages = _solve_usages(gram, targets, datasets, active_mask)
    squares = compute_row_squares(scaled)
    explained = (usages * (2 * targets - usages @ gram)).sum(axis=1)
    return usages, np.clip(1 - explained / np.where(squares > 0, squares, np.inf), 0, 1)


def compute_row_squares(block: sparse.csr_array) -> Array:
    """Return the squared norm of each row."""
    return compute_row_sums(with_values(block, block.data**2))


def _fit_block(
    block: sparse.csr_array,
    datasets: Array,
    factors: Array,
    selected_factors: Array,
    columns: Array,
    programs: Array,
    gram: Array,
    active_mask: Array,
) -> tuple[Array, Array, Array]:
    totals = compute_row_sums(block)
    scaled = scale_cells(block, datasets, selected_factors, columns, totals)
    usages = _solve_usages(gram, multiply_block(scaled, programs), datasets, active_mask)
    if scaled.shape[1] < block.shape[1]:
        scaled = scale_cells(block, datasets, factors, np.arange(block.shape[1], dtype=np.int32), totals)
    return usages, multiply_transposed_block(scaled, np.column_stack([usages, np.ones(len(usages))])), usages.T @ usages


def _solve_usages(gram: Array, targets: Array, datasets: Array, active_mask: Array) -> Array:
    """Solve non-negative least squares for each cell, on the programs that are active in its dataset."""
    usages = np.zeros(targets.shape)
    for dataset in np.unique(datasets):
        active = np.flatnonzero(active_mask[dataset])
        if len(active):
            part = np.ix_(datasets == dataset, active)
            usages[part] = solve_constrained(gram[np.ix_(active, active)], targets[part], "nonnegative")
    return usages
