"""Diffusion of expression over the graph, without ever forming a power of the transition matrix."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
from scipy import sparse

from cytostate._messages import track_progress
from cytostate._numerics.blocks import Array, Block, compute_block_slices, take_rows
from cytostate._numerics.jit import jit_kernel
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.sparse_matmul import add_product, as_aligned, zeros_aligned

MAX_AUTO_STEPS = 20
GENES_FOR_AUTO = 500
_TOLERANCE = 1e-3
_TILE_WIDTH = 64  # genes that diffuse together; for a few thousand cells they stay in the cache


def diffuse_values(transition: sparse.csr_array, values: Array, n_steps: int, threads: ThreadExecutor) -> Array:
    """Return ``transition ** n_steps @ values`` for a dense float32 `values` (cells x few columns)."""
    blocks = [(take_rows(transition, rows), rows) for rows in compute_block_slices(*values.shape)]
    current = as_aligned(values)
    for _ in range(n_steps):
        following = zeros_aligned(*current.shape)
        _wait_for_tasks(threads.run(add_product, [(block, current, following[rows]) for block, rows in blocks]))
        current = following
    return current[:, : values.shape[1]]


def smooth_expression(
    rows: RowBlocks, mask: Array, transition: sparse.csr_array, n_steps: int, threads: ThreadExecutor
) -> Array:
    """Return ``transition ** n_steps @ rows`` as dense float32, with NaN in the rows outside `mask`."""
    out = np.zeros((len(mask), rows.shape[1]), dtype=np.float32)
    out[~mask] = np.nan
    indices = np.flatnonzero(mask)
    blocks = zip(rows.iter_blocks(), rows.slices, strict=True)
    while batch := [(block, indices[part], out) for block, part in islice(blocks, threads.n_jobs)]:
        _wait_for_tasks(threads.run(_write_block, batch))
    row_index = slice(None) if mask.all() else indices
    tasks = [
        (out[:, start : start + _TILE_WIDTH], row_index, transition, n_steps)
        for start in range(0, rows.shape[1], _TILE_WIDTH)
    ]
    _wait_for_tasks(track_progress(threads.run(_smooth_tile, tasks), "Smoothing", len(tasks)))
    return out


def iter_disparities(transition: sparse.csr_array, values: Array, threads: ThreadExecutor) -> Iterator[float]:
    """Yield the Procrustes disparity between the data before and after each diffusion step."""
    while True:
        before, values = values, diffuse_values(transition, values, 1, threads)
        means = before.mean(axis=0, dtype=np.float64), values.mean(axis=0, dtype=np.float64)
        tasks = [(before[rows], values[rows], *means) for rows in compute_block_slices(*values.shape)]
        cross, first, second = (
            sum(terms) for terms in zip(*threads.run(_compute_centered_products, tasks), strict=True)
        )
        yield 1 - np.linalg.norm(cross, "nuc") ** 2 / (first * second) if first * second > 0 else 0.0


def select_n_steps(transition: sparse.csr_array, values: Array, threads: ThreadExecutor) -> tuple[int, list[float]]:
    """Return the step after the first with a disparity below the tolerance, and the disparities up to it."""
    curve = []
    for disparity in iter_disparities(transition, values, threads):
        curve.append(disparity)
        if len(curve) == MAX_AUTO_STEPS or min(curve[:-1], default=1) < _TOLERANCE:
            break
    return len(curve), curve


def _wait_for_tasks(tasks: Iterable[None]) -> None:
    for _ in tasks:
        pass


def _write_block(block: Block, indices: Array, out: Array) -> None:
    if isinstance(block, np.ndarray):
        out[indices] = block
    else:
        _write_csr_entries(block.data, block.indices.view(np.uint32), block.indptr, indices, out)


def _smooth_tile(columns: Array, row_index: slice | Array, transition: sparse.csr_array, n_steps: int) -> None:
    current, following = (zeros_aligned(transition.shape[0], columns.shape[1]) for _ in range(2))
    current[:, : columns.shape[1]] = columns[row_index]
    for _ in range(n_steps):
        following[:] = 0
        add_product(transition, current, following)
        current, following = following, current
    columns[row_index] = current[:, : columns.shape[1]]


def _compute_centered_products(
    before: Array, after: Array, mean_before: Array, mean_after: Array
) -> tuple[Array, float, float]:
    before, after = before - mean_before, after - mean_after
    return before.T @ after, float(np.vdot(before, before)), float(np.vdot(after, after))


@jit_kernel
def _write_csr_entries(data: Array, indices: Array, indptr: Array, row_indices: Array, out: Array) -> None:
    for row in range(len(row_indices)):
        for entry in range(indptr[row], indptr[row + 1]):
            out[row_indices[row], indices[entry]] = data[entry]
