"""Covariate regression on an embedding, followed by a PCA of the residuals."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array, compute_block_slices

from .subsample import compute_principal_axes

_MAX_PCA_CELLS = 20_000


@dataclass(frozen=True)
class CovariateProjection:
    """Affine map from an embedding and a design matrix to the space in which archetypes are fitted.

    The field names are stored keys.
    """

    origin: Array  # (n_embedding_dims,)
    axes: Array  # (n_embedding_dims, n_dims), orthonormal
    effects: Array  # (n_covariates, n_embedding_dims)
    typical: Array  # (n_covariates,), the column means of the design

    def transform_embedding(self, embedding: Array, design: sparse.csr_array) -> Array:
        """Return the (n_cells, n_dims) float32 coordinates of the cells at the mean covariate values."""
        points = np.empty((len(embedding), self.axes.shape[1]), dtype=np.float32)
        for rows, corrected in self._iter_corrected_blocks(embedding, design):
            points[rows] = corrected @ self.axes
        return points

    def compute_distances(self, embedding: Array, design: sparse.csr_array) -> Array:
        """Return each cell's residual norm in the embedding directions that `axes` omits."""
        blocks = (block for _, block in self._iter_corrected_blocks(embedding, design))
        return np.concatenate([np.linalg.norm(block - block @ self.axes @ self.axes.T, axis=1) for block in blocks])

    def inverse_transform(self, points: Array) -> Array:
        """Map (n_points, n_dims) coordinates back to the embedding."""
        return points @ self.axes.T + self.origin

    def _iter_corrected_blocks(self, embedding: Array, design: sparse.csr_array) -> Iterator[tuple[slice, Array]]:
        offset = self.origin - self.typical @ self.effects
        for rows in compute_block_slices(*embedding.shape):
            yield rows, embedding[rows] - offset - design[rows] @ self.effects


def fit_covariate_projection(
    embedding: Array, design: sparse.csr_array, fixed_effects: Array, n_dims: int, rng: np.random.Generator
) -> CovariateProjection:
    """Regress `embedding` on the (n_cells, n_covariates) `design`, and keep `n_dims` principal axes of the residuals.

    `fixed_effects` (n_fixed, n_embedding_dims) holds known coefficients of the first design columns.
    """
    n_cells, n_embedding_dims = embedding.shape
    origin, design_mean = embedding.mean(axis=0, dtype=np.float64), design.sum(axis=0) / n_cells
    gram = (design.T @ design).toarray() - n_cells * np.outer(design_mean, design_mean)
    sums = np.sum(
        [design[rows].T @ (embedding[rows] - origin) for rows in compute_block_slices(n_cells, n_embedding_dims)],
        axis=0,
    )
    fixed, free = slice(len(fixed_effects)), slice(len(fixed_effects), None)
    fitted = np.linalg.pinv(gram[free, free], rcond=1e-10, hermitian=True) @ (
        sums[free] - gram[free, fixed] @ fixed_effects
    )
    effects = np.vstack([fixed_effects, fitted])
    indices = np.sort(rng.choice(n_cells, min(n_cells, _MAX_PCA_CELLS), replace=False))
    axes = np.ascontiguousarray(compute_principal_axes(embedding[indices] - design[indices] @ effects)[:, :n_dims])
    return CovariateProjection(origin, axes, effects, design_mean)


def count_varying_dimensions(points: Array, magnitude: float) -> int:
    """Count the columns of `points` that vary by more than the float32 rounding error of values of `magnitude`."""
    return int(np.count_nonzero(points.std(axis=0, dtype=np.float64) > 1e-5 * magnitude))
