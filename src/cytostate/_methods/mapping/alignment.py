"""Spot deconvolution by projection into the PCA of the cells and simplex-constrained least squares."""

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.constrained_lstsq import solve_constrained
from cytostate._numerics.moments import compute_column_moments, normalize_total
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.sparse_matmul import multiply_block
from cytostate._numerics.svd import compute_truncated_svd

from .states import SpotMixtures, compute_state_means

_N_COMPONENTS = 50


def embed_standardized(spots: RowBlocks, cells: RowBlocks, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return PCA coordinates of spots and cells, after matching each gene's mean and variance to the cells'."""
    spots, cells = (counts.apply(normalize_total, 1e4, "sqrt").persist() for counts in (spots, cells))
    pca = compute_truncated_svd(cells, _N_COMPONENTS, rng)
    spot_moments, cell_moments = compute_column_moments(spots), compute_column_moments(cells)
    is_variable = spot_moments.variance > 1e-10 * spot_moments.mean**2
    gene_scales = np.sqrt(
        np.divide(cell_moments.variance, spot_moments.variance, out=np.zeros(len(is_variable)), where=is_variable)
    )
    projection = gene_scales[:, None] * pca.loadings
    return spots.map_concat(multiply_block, projection.astype(np.float32)) - spot_moments.mean @ projection, pca.scores


def unmix_spots(spots: Array, cells: Array, states: Array) -> SpotMixtures:
    """Return the convex combination of state centroids nearest to each row of `spots` (n_spots, n_dims)."""
    centers = compute_state_means(cells, states)
    fractions = solve_constrained(centers @ centers.T, spots @ centers.T, "simplex")
    radius = np.sqrt(cells.var(axis=0).sum())
    error = np.linalg.norm(spots - fractions @ centers, axis=1) / radius
    return SpotMixtures(fractions, error, "distance to the fitted mixture, in units of the cells' spread")
