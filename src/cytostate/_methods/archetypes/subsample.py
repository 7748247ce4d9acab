"""The training subsample: bounded in size, without outliers, and standardised."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.neighbors import find_nearest_neighbors
from cytostate._numerics.parallel import ThreadExecutor

from .diffusion_extrema import N_NEIGHBORS, build_connected_graph, find_diffusion_extrema, find_outliers
from .network import Network

_MAX_LANDMARKS = 3000
_MAX_CELLS = 20_000
_MAX_HELD_OUT_CELLS = 1000
_ANCHOR_CELLS = 5
MAX_VARIANCE_RATIO = 2.5  # to the noise variance, of a principal component that counts as noise
_MIN_NOISE_VARIANCE = 1e-5  # a fraction of the total variance, above rounding error
_MIN_DIMS_FOR_NOISE = 10


@dataclass
class TrainingSubsample:
    """Cells in random order, centred and scaled to total variance 1. The first rows are the landmarks."""

    points: Array  # (n_points, n_dims), float32
    indices: Array  # of the points among all cells
    neighbors: Array  # (n_landmarks, n_neighbors), landmark indices
    center: Array
    scale: float

    @property
    def landmarks(self) -> Array:
        """The cells of the neighbour graph."""
        return self.points[: len(self.neighbors)]

    @property
    def held_out(self) -> Array:
        """The cells on which networks are scored."""
        return self.points[len(self.training) :]

    @property
    def training(self) -> Array:
        """The cells on which networks are trained."""
        return self.points[: -min(max(len(self.points) // 5, 1), _MAX_HELD_OUT_CELLS)]

    @cached_property
    def axes(self) -> Array:
        """The principal axes of the training cells, as columns."""
        return compute_principal_axes(self.training)

    @cached_property
    def variances(self) -> Array:
        """The eigenvalues of the covariance matrix of all points, in descending order."""
        return np.linalg.eigvalsh(np.atleast_2d(np.cov(self.points.T, bias=True)))[::-1].clip(0)

    @cached_property
    def noise_variance(self) -> float:
        """The median of the smallest quarter of `variances` if they have a noise floor, and else nearly 0."""
        floor = float(np.median(self.variances[-len(self.variances) // 4 :]))
        has_floor = len(self.variances) >= _MIN_DIMS_FOR_NOISE and self.variances[0] > MAX_VARIANCE_RATIO * floor
        return max(floor * has_floor, _MIN_NOISE_VARIANCE)

    @property
    def n_signal_axes(self) -> int:
        """The number of principal components whose variance exceeds that of noise."""
        return int(np.count_nonzero(self.variances > MAX_VARIANCE_RATIO * self.noise_variance))

    def compute_residual_variances(self, network: Network) -> Array:
        """Return the mean squared held-out residual of `network` along each principal axis."""
        return np.square(network.compute_residuals(self.held_out) @ self.axes).mean(axis=0, dtype=np.float64)

    def find_extrema(self, k: int) -> Array:
        """Return the landmark indices of `k` diffusion extrema."""
        return find_diffusion_extrema(self.landmarks, build_connected_graph(self.landmarks, self.neighbors), k)

    def compute_anchors(self, vertices: Array) -> Array:
        """Average the nearest landmarks of each of the (k, n_dims) `vertices`, since one extreme cell is noisy."""
        distances = np.square(self.landmarks - vertices[:, None]).sum(axis=2)
        count = int(np.clip(len(self.landmarks) // (4 * len(vertices)), 1, _ANCHOR_CELLS))
        return self.landmarks[np.argpartition(distances, count - 1, axis=1)[:, :count]].mean(axis=1)


def compute_principal_axes(points: Array) -> Array:
    """Return the principal axes as columns, in descending order of variance."""
    centered = points - points.mean(axis=0, dtype=np.float64)
    return np.linalg.eigh(centered.T @ centered)[1][:, ::-1]


def draw_training_subsample(
    points: Array, is_usable: Array, drop_outliers: bool, rng: np.random.Generator, threads: ThreadExecutor
) -> tuple[TrainingSubsample, Array]:
    """Return a subsample of the usable cells, and a mask of all cells that are unusable or outliers."""
    order = rng.choice(np.flatnonzero(is_usable), min(is_usable.sum(), _MAX_CELLS), replace=False)
    landmarks = order[:_MAX_LANDMARKS]
    neighbors, distances = _find_landmark_neighbors(points[landmarks], threads)
    outliers = ~is_usable
    if drop_outliers:
        dropped = find_outliers(neighbors, distances)
        outliers |= _extend_outliers(points, landmarks, dropped, threads)
        order = order[~outliers[order]]
        if dropped.any():
            neighbors = _find_landmark_neighbors(points[landmarks[~dropped]], threads)[0]
    selected = points[order].astype(np.float64)
    center, scale = selected.mean(axis=0), float(np.sqrt(selected.var(axis=0).sum()))
    return TrainingSubsample(
        ((selected - center) / scale).astype(np.float32), order, neighbors, center, scale
    ), outliers


def _find_landmark_neighbors(landmarks: Array, threads: ThreadExecutor) -> tuple[Array, Array]:
    return find_nearest_neighbors(landmarks, min(N_NEIGHBORS, len(landmarks) - 1), threads=threads)


def _extend_outliers(points: Array, landmarks: Array, dropped: Array, threads: ThreadExecutor) -> Array:
    """Flag all cells that lie outside the radius of the retained landmarks, or nearest to a dropped one."""
    offsets = points - points[landmarks[~dropped]].mean(axis=0)
    radii = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
    outliers = radii > 1.1 * radii[landmarks[~dropped]].max()
    if dropped.any() and len(points) > len(landmarks):
        outliers |= dropped[find_nearest_neighbors(points[landmarks], 1, queries=points, threads=threads)[0][:, 0]]
    outliers[landmarks] = dropped
    return outliers
