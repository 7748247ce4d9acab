"""Highly variable genes by Seurat's "vst" method (Stuart et al. 2019)."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .blocks import Array
from .jit import jit_kernel
from .row_blocks import RowBlocks

_SPAN = 0.3
_N_INTERVALS = 32


@dataclass(frozen=True)
class GeneStatistics:
    """Sums over the cells of each batch, as (n_batches, n_genes) float64."""

    batches: Array  # (n_cells,) codes
    total: Array
    squares: Array
    logs: Array  # of the counts plus 1


def compute_gene_statistics(counts: RowBlocks, batches: Array | None = None) -> GeneStatistics:
    """Compute the sums that gene selection and CLR need, in one pass over CSR blocks."""
    batches = np.zeros(counts.shape[0], dtype=np.int64) if batches is None else batches
    sums = np.zeros((batches.max() + 1, counts.shape[1], 3))
    for block_batches, block_sums in counts.map(_compute_block_sums, by_row=[batches]):
        sums[block_batches] += block_sums
    return GeneStatistics(batches, *np.moveaxis(sums, -1, 0))


def compute_standardized_variances(counts: RowBlocks, statistics: GeneStatistics) -> Array:
    """Return each gene's variance of clipped counts over the LOESS trend; 0 for a constant gene. Takes one pass.

    It is computed within each batch, and averaged with weights proportional to the number of cells.
    """
    n_cells = np.bincount(statistics.batches)[:, None]
    mean, degrees_of_freedom = statistics.total / np.maximum(n_cells, 1), np.maximum(n_cells - 1, 1)
    variance = (statistics.squares - statistics.total * mean) / degrees_of_freedom
    varies = variance > 1e-12 * mean**2
    expected = np.ones(mean.shape)
    for batch in np.flatnonzero(varies.any(axis=1)):
        entries = batch, varies[batch]
        expected[entries] = 10 ** _fit_loess(np.log10(mean[entries]), np.log10(variance[entries]))
    upper_bounds = mean + np.sqrt(expected * n_cells)
    total, squares = statistics.total.copy(), statistics.squares.copy()
    for indices, outliers in counts.map(_find_block_outliers, upper_bounds, by_row=[statistics.batches]):
        bounds = upper_bounds[indices]
        np.subtract.at(total, indices, outliers - bounds)
        np.subtract.at(squares, indices, outliers**2 - bounds**2)
    scores = varies * (n_cells * mean**2 + squares - 2 * total * mean) / (degrees_of_freedom * expected)
    return np.average(scores, axis=0, weights=n_cells[:, 0])


def select_top_genes(scores: Array, is_detected: Array, n_top_genes: int) -> Array:
    """Return the sorted indices of the `n_top_genes` detected genes with the highest scores."""
    detected = np.flatnonzero(is_detected)
    return np.sort(detected[np.argsort(-scores[detected], kind="stable")[:n_top_genes]])


def _fit_loess(x: Array, y: Array) -> Array:
    """Return the LOESS fit of degree 2 at `x`, by cubic Hermite interpolation between quantile knots."""
    levels, inverse, sizes = np.unique(x, return_inverse=True, return_counts=True)
    means = np.bincount(inverse, y) / sizes
    if len(levels) < 4:
        return means[inverse]
    knots = np.unique(np.quantile(x, np.linspace(0, 1, _N_INTERVALS + 1)))
    value, slope = np.transpose([_fit_local_quadratic(levels - knot, means, sizes) for knot in knots])
    left = np.minimum(np.searchsorted(knots, x, side="right"), len(knots) - 1) - 1
    step = np.diff(knots)[left]
    t = (x - knots[left]) / step
    interpolated = value[left] + (value[left + 1] - value[left]) * t * t * (3 - 2 * t)
    return interpolated + step * t * (1 - t) * (slope[left] * (1 - t) - slope[left + 1] * t)


def _fit_local_quadratic(offsets: Array, y: Array, sizes: Array) -> Array:
    order = np.argsort(np.abs(offsets), kind="stable")
    # Rare genes have few distinct means, and a quadratic needs three in its window.
    edge = max(int(np.searchsorted(sizes[order].cumsum(), int(_SPAN * sizes.sum()))), 3)
    window, radius = order[:edge], abs(offsets[order[edge]])
    scaled = offsets[window] / radius
    weights = np.sqrt(sizes[window] * (1 - np.abs(scaled) ** 3) ** 3)
    fit = np.linalg.lstsq(np.vander(scaled, 3, increasing=True) * weights[:, None], y[window] * weights)[0]
    return fit[:2] / [1, radius]


def _compute_block_sums(block: sparse.csr_array, batches: Array) -> tuple[Array, Array]:
    """Return the batches that occur in the block, and their sums. A block usually holds few of all batches."""
    block_batches, codes = np.unique(batches, return_inverse=True)
    sums = np.zeros((len(block_batches), block.shape[1], 3))
    logs = block.data + 1
    np.log(logs, out=logs)  # without AVX-512, NumPy's log1p is four times as slow
    _add_sums(block.data, logs, block.indices.view(np.uint32), block.indptr, codes, sums)
    return block_batches, sums


def _find_block_outliers(
    block: sparse.csr_array, batches: Array, upper_bounds: Array
) -> tuple[tuple[Array, Array], Array]:
    """Return the (batch, gene) indices and the float64 values of the counts that exceed their upper bound."""
    entries = _find_outlier_entries(block.data, block.indices.view(np.uint32), block.indptr, batches, upper_bounds)
    cells = np.searchsorted(block.indptr, entries, side="right") - 1
    return (batches[cells], block.indices[entries]), block.data[entries].astype(np.float64)


@jit_kernel
def _add_sums(counts: Array, logs: Array, genes: Array, indptr: Array, batches: Array, sums: Array) -> None:
    for cell in range(len(batches)):
        batch_sums = sums[batches[cell]]
        for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
            gene, count = genes[entry], np.float64(counts[entry])
            batch_sums[gene, 0] += count
            batch_sums[gene, 1] += count * count
            batch_sums[gene, 2] += logs[entry]


@jit_kernel
def _find_outlier_entries(counts: Array, genes: Array, indptr: Array, batches: Array, upper_bounds: Array) -> Array:
    entries, n_outliers = np.empty(len(counts), np.intp), 0
    for cell in range(len(batches)):
        bounds = upper_bounds[batches[cell]]
        for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
            if counts[entry] > bounds[genes[entry]]:
                entries[n_outliers] = entry
                n_outliers += 1
    return entries[:n_outliers]
