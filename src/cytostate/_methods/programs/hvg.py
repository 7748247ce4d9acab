"""Selection of highly variable genes for GMDF."""

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import Moments, compute_row_sums
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.signatures import assign_expression_bins

from .scaling import pool_moments

_N_BINS = 20
_GENES_PER_BIN = 100
_MIN_EFFECTIVE_CELLS, _MIN_EFFECTIVE_FRACTION = 5, 0.005
_MAX_EXCESS = 6.0
_MAD_TO_SD = 1.4826
_LIGER_ALPHA = 0.99


def select_hvg_by_dispersion(moments: Moments, n_genes: int | None, threads: ThreadExecutor) -> Array:
    """Return the sorted indices of the genes with the highest normalized dispersion, within or between datasets."""
    pooled = pool_moments(moments)
    detected = np.flatnonzero(pooled.n_nonzero[0])
    if n_genes is None or len(detected) <= n_genes:
        return detected
    scores = np.zeros(moments.total.shape[1])
    for part in (moments, pooled):
        # Kish's effective number of expressing cells.
        effective_cells = part.total**2 / np.where(part.squares > 0, part.squares, np.inf)
        is_testable = (effective_cells >= np.maximum(_MIN_EFFECTIVE_CELLS, _MIN_EFFECTIVE_FRACTION * part.n_rows)) & (
            part.variance > 0
        )
        for excess in threads.run(_compute_excess_dispersion, zip(part.mean, part.variance, is_testable, strict=True)):
            # Squaring lets one dataset select a gene; clipping keeps one outlier cell from doing so.
            scores += np.clip(excess, 0, _MAX_EXCESS) ** 2
    ranking = np.lexsort((-pooled.total[0, detected], -scores[detected]))
    return np.sort(detected[ranking[:n_genes]])


def select_hvg_by_liger(rows: RowBlocks, datasets: Array, moments: Moments, threshold: float, *, in_all: bool) -> Array:
    """Return the sorted indices of genes that pass LIGER's Poisson test (Welch et al. 2019) in any or all datasets.

    A gene must also be detected in every dataset.
    """
    from scipy.special import ndtri

    totals = rows.map_concat(compute_row_sums)
    noise = np.bincount(datasets, 1 / np.where(totals > 0, totals, np.inf))[:, None] / moments.n_rows
    detected = moments.n_nonzero > 0
    z = -ndtri(_LIGER_ALPHA / (2 * np.maximum(detected.sum(axis=1, keepdims=True), 1)))
    upper = moments.mean + z * np.sqrt(moments.mean * noise / moments.n_rows)
    variable = moments.variance > noise * np.maximum(upper, moments.mean * 10**threshold)
    return np.flatnonzero((variable.all(axis=0) if in_all else variable.any(axis=0)) & detected.all(axis=0))


def _compute_excess_dispersion(mean: Array, variance: Array, is_testable: Array) -> Array:
    """Return robust z-scores of log dispersion within bins of mean expression; 0 where not `is_testable`."""
    excess = np.zeros(len(mean))
    genes = np.flatnonzero(is_testable)
    if len(genes) == 0:
        return excess
    dispersion = np.log(variance[genes] / mean[genes])
    bins = assign_expression_bins(mean[genes], int(np.clip(len(genes) // _GENES_PER_BIN, 1, _N_BINS)))
    for label in np.unique(bins):
        members = np.flatnonzero(bins == label)
        centred = dispersion[members] - np.median(dispersion[members])
        excess[genes[members]] = centred / (_MAD_TO_SD * np.median(np.abs(centred)) or np.inf)
    return excess
