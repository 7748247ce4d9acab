"""Inference with the trained autoencoder, in NumPy, so that projection does not import torch."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import helmert

from cytostate._numerics.blocks import Array


@dataclass(frozen=True)
class Perceptron:
    """Multilayer perceptron with two hidden ReLU layers. The field names are stored keys.

    The last unit of the input and of each hidden layer is the constant 1, which provides the bias.
    """

    first: Array
    second: Array
    third: Array

    def __call__(self, values: Array) -> Array:
        """Apply the layers to rows that include the bias column."""
        hidden = np.maximum(values.astype(np.float32, copy=False) @ self.first, 0)
        return np.maximum(hidden @ self.second, 0) @ self.third


@dataclass(frozen=True)
class Network:
    """Encoder from points to barycentric coordinates, and its decoder. The field names are stored keys."""

    encoder: Perceptron
    decoder: Perceptron

    def compute_coordinates(self, points: Array) -> Array:
        """Return (n_points, k) barycentric coordinates, which are negative outside the simplex."""
        return self.encoder(append_bias_column(points))

    def compute_affinities(self, points: Array) -> Array:
        """Return the Euclidean projection of the coordinates onto the probability simplex (Duchi et al. 2008)."""
        coordinates = self.compute_coordinates(points).astype(np.float64)
        sums = np.cumsum(-np.sort(-coordinates, axis=1), axis=1)
        shift = ((sums - 1) / np.arange(1, sums.shape[1] + 1)).max(axis=1, keepdims=True)
        return np.maximum(coordinates - shift, 0)

    def compute_residuals(self, points: Array) -> Array:
        """Return the reconstructions minus the points."""
        return self.decoder(self.compute_coordinates(points)) - points

    def compute_error(self, points: Array) -> float:
        """Return the mean squared reconstruction error."""
        return float(np.square(self.compute_residuals(points)).sum(axis=1).mean())

    def reorder_archetypes(self, order: Array) -> "Network":
        """Return the same network with its archetypes permuted by `order`."""
        encoder, decoder = self.encoder, self.decoder
        return Network(
            Perceptron(encoder.first, encoder.second, np.ascontiguousarray(encoder.third[:, order])),
            Perceptron(decoder.first[order], decoder.second, decoder.third),
        )


def append_bias_column(points: Array) -> Array:
    """Return `points` as float32, with a last column of ones."""
    return np.concatenate([points, np.ones((len(points), 1))], axis=1, dtype=np.float32)


def build_barycentric_map(k: int) -> Array:
    """Build the (k, k) map from k - 1 latent units and a bias to barycentric coordinates in a regular simplex."""
    return np.vstack([helmert(k) / np.sqrt(k), np.full(k, 1 / k)]).astype(np.float32)
