"""Linear maps between genes and an embedding: PCA, and regression on an existing embedding."""

from dataclasses import dataclass

import numpy as np

from cytostate._numerics.blocks import Array, Block
from cytostate._numerics.moments import compute_column_moments
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.sparse_matmul import multiply_block, multiply_transposed_block
from cytostate._numerics.svd import compute_truncated_svd

_MAX_PCA_CELLS = 20_000
_MAX_PCA_ENTRIES = 2**28  # bounds the memory of a dense subsample


@dataclass(frozen=True)
class LinearBasis:
    """Expression is approximately ``embedding @ loadings.T + mean``. The field names are stored keys."""

    mean: Array
    loadings: Array  # (n_genes, n_dims)

    def embed_rows(self, rows: RowBlocks, columns: Array) -> Array:
        """Return the (n_cells, n_dims) float32 embedding. `columns` indexes the genes in `rows`; -1 if absent."""
        is_matched = columns >= 0
        projection = self.loadings[is_matched].astype(np.float64)
        if not is_matched.all():
            # Least squares on the matched genes; imputing the mean for the others would shrink cells to the centre.
            projection = projection @ np.linalg.pinv(projection.T @ projection, rcond=1e-3, hermitian=True)
        full_projection = np.zeros((rows.shape[1], projection.shape[1]), dtype=np.float32)
        full_projection[columns[is_matched]] = projection
        return rows.map_concat(_embed_block, full_projection, (self.mean[is_matched] @ projection).astype(np.float32))


def fit_pca(rows: RowBlocks, rank: int, rng: np.random.Generator, threads: ThreadExecutor) -> LinearBasis:
    """Fit `rank` principal axes on a subsample of the cells. With at most `rank` genes, return the identity."""
    n_cells, n_genes = rows.shape
    if n_genes <= rank:
        return LinearBasis(np.zeros(n_genes), np.eye(n_genes, dtype=np.float32))
    if len(cells := draw_pca_cells(np.arange(n_cells), n_genes, rng)) < n_cells:
        rows = RowBlocks.from_matrix(rows.take(cells), threads)
    pca = compute_truncated_svd(rows.persist(), rank, rng)
    return LinearBasis(pca.mean, pca.loadings)


def draw_pca_cells(cells: Array, n_genes: int, rng: np.random.Generator) -> Array:
    """Return a sorted subsample of the indices `cells` that is small enough to hold in memory."""
    size = min(_MAX_PCA_CELLS, max(_MAX_PCA_ENTRIES // n_genes, 2000))
    return cells if len(cells) <= size else np.sort(rng.choice(cells, size, replace=False))


def regress_genes(rows: RowBlocks, embedding: Array) -> tuple[LinearBasis, Array]:
    """Regress the non-constant genes on `embedding`. Return the basis and the mask of those genes."""
    moments, center = compute_column_moments(rows), embedding.mean(axis=0, dtype=np.float64)
    centered = (embedding - center).astype(np.float32)
    inverse = np.linalg.pinv((centered.T @ centered).astype(np.float64), rcond=1e-6, hermitian=True)
    varies = moments.variance > 1e-10 * moments.mean**2
    loadings = rows.map_sum(multiply_transposed_block, by_row=[centered])[varies] @ inverse
    return LinearBasis(moments.mean[varies] - loadings @ center, loadings.astype(np.float32)), varies


def _embed_block(block: Block, loadings: Array, offset: Array) -> Array:
    return multiply_block(block, loadings) - offset
