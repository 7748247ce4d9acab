"""kNN-DREMI and DREVI (van Dijk et al. 2018): mutual information with the density of x rescaled to uniform."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree
from scipy.special import xlogy

from cytostate._numerics.blocks import Array

_MIN_SQUARED_DISTANCE = 1e-12  # bounds the density where k observations coincide with a mesh point


@dataclass(frozen=True)
class Mesh:
    """A grid of `n_bins` bins per axis, with `n_mesh` points per bin for k-nearest-neighbour density estimation."""

    k: int
    n_bins: int
    n_mesh: int

    def get_coordinates(self, values: Array) -> Array:
        """Return the ``n_bins * n_mesh`` mesh coordinates that cover the range of `values`."""
        offsets = np.arange(1, self.n_mesh + 1) / (self.n_mesh + 1)
        return values.min() + np.ptp(values) * (np.arange(self.n_bins)[:, None] + offsets).ravel() / self.n_bins


def compute_drevi(x: Array, y: Array, mesh: Mesh) -> Array:
    """Estimate the density of `y` given `x`, of shape (y bins, x bins). Both are non-constant, of shape (n_obs,)."""
    x, y = (x - x.mean()) / x.std(), (y - y.mean()) / y.std()
    tree = KDTree(np.column_stack([x, y]), leafsize=24, balanced_tree=False)
    squared_distances = (
        tree.query(np.stack(np.meshgrid(mesh.get_coordinates(x), mesh.get_coordinates(y)), axis=-1), [mesh.k])[0] ** 2
    )
    density = 1 / np.maximum(squared_distances, _MIN_SQUARED_DISTANCE)
    joint = density.reshape(mesh.n_bins, mesh.n_mesh, mesh.n_bins, mesh.n_mesh).sum(axis=(1, 3))
    return joint / joint.sum(axis=0)


def compute_dremi(conditional: Array) -> float:
    """Return DREMI in bits: the entropy of the mean column of DREVI minus the mean entropy of its columns."""
    mean = conditional.mean(axis=1)
    return float((xlogy(conditional, conditional).sum(axis=0).mean() - xlogy(mean, mean).sum()) / np.log(2))


def compute_permuted_dremi(x: Array, y: Array, mesh: Mesh, rng: np.random.Generator) -> float:
    """Return DREMI after permuting `y`, which is one draw from the null distribution."""
    return compute_dremi(compute_drevi(x, rng.permutation(y), mesh))
