"""Classical MDS in linear time for a kernel F S F', with features F (n_cells, n_features) and diagonal signs S.

The signed form factors exactly. The absolute form uses a Nyström-type approximation on landmark cells.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_fastmath_kernel
from cytostate._numerics.parallel import ThreadExecutor

from .exact import compute_leading_eigenpairs
from .profiles import compute_absolute_kernel, multiply_kernel

SUBSAMPLE_SIZE = 8192
N_LANDMARKS = 512
_N_FEATURES = 64
_CHUNK_SIZE = 1024
_CELLS_PER_TASK = 512  # of the subsample


class KernelFactorization(Protocol):
    """Factorization F S F' of a kernel, up to terms that double centring removes."""

    @property
    def signs(self) -> Array:
        """Diagonal of S, shape (n_features,)."""
        ...

    def compute_features(self, profiles: Array) -> Array:
        """Return F in float64, since its terms nearly cancel between similar cells."""
        ...

    def project_features(self, profiles: Array, weights: Array) -> Array:
        """Return ``F @ weights`` for `weights` of shape (n_features, n_axes)."""
        ...


@dataclass(frozen=True)
class QuadraticFactorization:
    """Exact factorization of the signed form: -(1 - r)^2 / 8 = constant + r / 4 - r^2 / 8."""

    n_markers: int

    @property
    def signs(self) -> Array:
        """Diagonal of S, shape (n_features,)."""
        return np.repeat([1.0, -1.0], [self.n_markers, self.n_markers * (self.n_markers + 1) // 2])

    def compute_features(self, profiles: Array) -> Array:
        """Return F in float64, since its terms nearly cancel between similar cells."""
        return _compute_quadratic_features(profiles.T.astype(np.float64, order="C")).T

    def project_features(self, profiles: Array, weights: Array) -> Array:
        """Return ``F @ weights`` for `weights` of shape (n_features, n_axes)."""
        return self.compute_features(profiles) @ weights


@dataclass(frozen=True)
class LandmarkFactorization:
    """Approximation of the absolute form by linear combinations of the kernel columns at landmark cells."""

    points: Array
    mixing: Array  # landmarks x features
    signs: Array

    def compute_features(self, profiles: Array) -> Array:
        """Return F in float64, since its terms nearly cancel between similar cells."""
        return multiply_kernel(profiles, self.points, self.mixing).astype(np.float64)

    def project_features(self, profiles: Array, weights: Array) -> Array:
        """Return ``F @ weights`` for `weights` of shape (n_features, n_axes)."""
        return multiply_kernel(profiles, self.points, (self.mixing @ weights).astype(np.float32))


@dataclass(frozen=True)
class EmbeddingMap:
    """Affine map from the kernel features of a cell to its coordinates."""

    factors: KernelFactorization
    weights: Array  # features x axes
    offset: Array
    variances: Array

    def transform_profiles(self, profiles: Array) -> Array:
        """Return the coordinates (n_cells, n_axes) of `profiles` (n_cells, n_markers)."""
        parts = [self.factors.project_features(chunk, self.weights) for chunk in _split_chunks(profiles)]
        return np.concatenate(parts) - self.offset


def fit_landmarks(sample: Array, initial: Array, threads: ThreadExecutor) -> LandmarkFactorization:
    """Project the exact kernel of `sample` (n_cells, n_markers) on its landmark columns, and truncate its rank.

    The landmarks are centroids that start at the rows of `initial`.
    """
    points = _refine_landmarks(sample, initial, threads)
    chunks = _split_chunks(sample, _CELLS_PER_TASK)
    columns = threads.map(lambda chunk: compute_absolute_kernel(chunk, points), chunks)
    mean = sum(threads.map(lambda part: part.sum(axis=0, dtype=np.float64), columns)) / len(sample)
    columns = threads.map(lambda part: part - mean, columns)
    eigenvalues, eigenvectors = np.linalg.eigh(sum(threads.map(lambda part: part.T @ part, columns)))
    is_significant = eigenvalues > 1e-7 * eigenvalues[-1]  # smaller eigenvalues are float32 rounding error
    whitening = eigenvectors[:, is_significant] / np.sqrt(eigenvalues[is_significant])
    # The basis is centred, so the kernel needs no centring.
    parts = threads.map(lambda part: part @ whitening, columns)
    basis = np.concatenate(parts, dtype=np.float32)
    terms = threads.run(
        lambda chunk, part: part.T @ multiply_kernel(chunk, sample, basis), zip(chunks, parts, strict=True)
    )
    values, vectors = np.linalg.eigh(sum(terms))
    selected = np.argsort(-np.abs(values))[:_N_FEATURES]
    mixing, signs = np.zeros((len(points), _N_FEATURES), dtype=np.float32), np.zeros(_N_FEATURES)
    mixing[:, : len(selected)] = whitening @ (vectors[:, selected] * np.sqrt(np.abs(values[selected])))
    signs[: len(selected)] = np.sign(values[selected])
    return LandmarkFactorization(points, mixing, signs)


def compute_feature_moments(profiles: Array, factors: KernelFactorization) -> Array:
    """Return F'F with the column sums of F as a last row, shape (n_features + 1, n_features)."""
    sums = np.zeros((len(factors.signs) + 1, len(factors.signs)))
    for features in map(factors.compute_features, _split_chunks(profiles)):
        sums[:-1] += features.T @ features
        sums[-1] += features.sum(axis=0)
    return sums


def compute_signed_axes(covariance: Array, signs: Array) -> tuple[Array, Array]:
    """Return the eigenvalues per cell of F S F', and the weights that map centred features to coordinates."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
    signed_root = signs[:, None] * root
    variances, vectors = compute_leading_eigenpairs(root.T @ signed_root)
    return variances, signed_root @ vectors / np.sqrt(np.where(np.abs(variances) > 1e-15, np.abs(variances), np.inf))


def fit_embedding_map(factors: KernelFactorization, moments: Array, n_cells: int, n_axes: int) -> EmbeddingMap:
    """Fit the leading axes from the sum of `compute_feature_moments` over all cells."""
    mean = moments[-1] / n_cells
    variances, weights = compute_signed_axes(moments[:-1] / n_cells - np.outer(mean, mean), factors.signs)
    return EmbeddingMap(factors, weights[:, :n_axes], mean @ weights[:, :n_axes], variances)


def _split_chunks(profiles: Array, size: int = _CHUNK_SIZE) -> list[Array]:
    return [profiles[start : start + size] for start in range(0, len(profiles), size)]


def _refine_landmarks(sample: Array, points: Array, threads: ThreadExecutor) -> Array:
    """Run three iterations of spherical k-means in which a profile and its negation are the same point."""

    def find_nearest(chunk: Array) -> Array:
        return np.abs(chunk @ points.T).argmax(axis=1)

    for _ in range(3):
        nearest = np.concatenate(threads.map(find_nearest, _split_chunks(sample, _CELLS_PER_TASK)))
        signs = np.sign((sample * points[nearest]).sum(axis=1, keepdims=True))
        points = 1e-3 * points  # keeps the landmark of an empty cluster unchanged
        np.add.at(points, nearest, signs * sample)
        points /= np.linalg.norm(points, axis=1, keepdims=True)
    return points


@jit_fastmath_kernel
def _compute_quadratic_features(markers: Array) -> Array:
    n_markers, n_cells = markers.shape
    features = np.empty((n_markers * (n_markers + 3) // 2, n_cells))
    row = n_markers
    for a in range(n_markers):
        for cell in range(n_cells):
            features[a, cell] = 0.5 * markers[a, cell]
        for b in range(a, n_markers):
            weight = 0.125**0.5 if a == b else 0.5
            for cell in range(n_cells):
                features[row, cell] = weight * markers[a, cell] * markers[b, cell]
            row += 1
    return features
