"""Spatial LDA: append pseudo-counts for each cell's nearest k-means regions to its token counts."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import compute_row_sums
from cytostate._numerics.neighbors import find_nearest_neighbors

_REGIONS_PER_CELL = 5
_MAX_KMEANS_CELLS = 20_000
_KMEANS_ITERATIONS = 20


@dataclass(frozen=True)
class SpatialRegions:
    """Region centres, and each cell's weights on its nearest regions."""

    centers: Array
    samples: Array  # the sample of each region
    nearest: Array  # (n_cells, _REGIONS_PER_CELL), region indices
    weights: Array  # the same shape; rows sum to 1


def find_regions(coordinates: Array, samples: list[Array], n_regions: int, rng: np.random.Generator) -> SpatialRegions:
    """Fit up to `n_regions` k-means centres per sample. `samples` holds the cell indices of each.

    Weights decrease linearly to 0 at the distance of the first excluded centre, so they are independent of the unit.
    """
    nearest, weights = (
        np.zeros((len(coordinates), _REGIONS_PER_CELL), dtype=np.int32),
        np.zeros((len(coordinates), _REGIONS_PER_CELL)),
    )
    centers: list[Array] = []
    for cells in samples:
        points = coordinates[cells].astype(np.float64)
        sample_centers = _fit_kmeans(points, n_regions, rng)
        indices, distances = find_nearest_neighbors(
            sample_centers, min(_REGIONS_PER_CELL + 1, len(sample_centers)), queries=points
        )
        closeness = distances[:, -1:] - distances
        closeness[closeness[:, 0] == 0, 0] = 1
        width = min(_REGIONS_PER_CELL, len(sample_centers))
        nearest[cells, :width] = indices[:, :width] + sum(map(len, centers))
        weights[cells, :width] = closeness[:, :width] / closeness.sum(axis=1, keepdims=True)
        centers.append(sample_centers)
    return SpatialRegions(
        np.concatenate(centers), np.repeat(np.arange(len(centers)), list(map(len, centers))), nearest, weights
    )


def add_regions(
    tokens: sparse.csr_array, nearest: Array, weights: Array, n_regions: int, weight: float
) -> sparse.csr_array:
    """Append one column per region to a block, such that regions are the fraction `weight` of each cell's tokens."""
    counts = np.rint(weights * (compute_row_sums(tokens) * weight / (1 - weight))[:, None]).astype(np.float32)
    starts = np.arange(0, counts.size + 1, _REGIONS_PER_CELL, dtype=np.int32)
    region_tokens = sparse.csr_array((counts.ravel(), nearest.ravel(), starts), shape=(len(counts), n_regions))
    return sparse.hstack([tokens, region_tokens], format="csr")


def _fit_kmeans(points: Array, n_centers: int, rng: np.random.Generator) -> Array:
    from sklearn.cluster import kmeans_plusplus

    points = points[rng.permutation(len(points))[:_MAX_KMEANS_CELLS]]
    n_centers = min(n_centers, len(np.unique(points, axis=0)))
    origin, extent = points.min(axis=0), np.ptp(points, axis=0).max() or 1
    # Jitter breaks the ties of grid coordinates, which rounding would otherwise break depending on the unit.
    points = (points - origin) / extent + rng.normal(0, 1e-4, points.shape)
    centers = kmeans_plusplus(points, n_centers, random_state=int(rng.integers(2**31)))[0]
    # The result of scikit-learn's KMeans depends on its thread count, through the order of summation.
    for _ in range(_KMEANS_ITERATIONS):
        labels = find_nearest_neighbors(centers, 1, queries=points)[0][:, 0]
        sizes = np.bincount(labels, minlength=n_centers)
        sums = np.column_stack([np.bincount(labels, axis, n_centers) for axis in points.T])
        centers[sizes > 0] = sums[sizes > 0] / sizes[sizes > 0, None]
    return centers * extent + origin
