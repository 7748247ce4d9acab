"""Cell states: a split of one class's fraction by how its expression varies between samples.

The class fractions are fixed first, so states cannot change them. The residuals of the class's genes are embedded by
principal components. Most of that variation is specific to one donor, so the axes are weighted by how much the class
also varies along them in the reference. The states are k-means centroids, and a sample's weights are its barycentric
coordinates.
"""

from dataclasses import dataclass, replace

import numpy as np

from cytostate._errors import InputError
from cytostate._numerics.blocks import Array

from .factorize import normalize_rows
from .markers import select_top_indices

_N_GENES = 2000
_N_AXES = 20
_FLOOR = 0.5  # relative to the mean gene
_MIN_FRACTION = 0.1  # added to the class's fraction before residuals are divided by it
_MIN_AXIS_WEIGHT = 0.01  # of an axis without variation in the reference, relative to the strongest
_ABSENT_QUANTILE = 0.05  # each state is taken to be absent from this fraction of the samples


@dataclass(frozen=True)
class StateModel:
    """The frozen map from a sample to the weights of one class's states. The field names are stored keys."""

    class_index: int
    genes: Array  # (n_fitted,) indices
    profiles: Array  # (n_classes, n_fitted), on the cohort's platform
    floor: float
    center: Array  # (n_fitted,)
    scale: Array  # (n_fitted,)
    coefficients: Array  # (n_fitted, n_states)
    intercepts: Array  # (n_states,)

    def compute_features(self, values: Array, fractions: Array) -> Array:
        """Return the standardized residuals (n_samples, n_fitted), bounded so that no single donor dominates a gene."""
        residuals = _compute_residuals(values[:, self.genes], fractions, self.profiles, self.class_index, self.floor)
        return np.tanh((residuals - self.center) / self.scale)

    def compute_weights(self, values: Array, fractions: Array, is_present: Array | None = None) -> Array:
        """Return the weights (n_samples, n_states), which sum to 1. Genes not in `is_present` are left out."""
        features = self.compute_features(values, fractions)
        if is_present is not None:
            features *= is_present[self.genes] / max(is_present[self.genes].mean(), 1e-12)
        return normalize_rows(np.maximum(features @ self.coefficients + self.intercepts, 1e-12))


def fit_states(
    values: Array,
    fractions: Array,
    profiles: Array,
    class_index: int,
    n_states: int,
    observations: Array | None,
    n_starts: int,
    rng: np.random.Generator,
) -> StateModel:
    """Learn the states of one class, in order of decreasing mean fraction.

    `values` is (n_samples, n_genes), `fractions` (n_samples, n_classes), `profiles` (n_classes, n_genes), and
    `observations` (n_observations, n_genes) holds the class's cells or profiles in the reference, if any. All rows sum
    to 1.
    """
    from sklearn.cluster import KMeans

    floor = _FLOOR / values.shape[1]
    sample_weights = fractions[:, class_index] + 1e-6
    contributions = fractions.mean(axis=0)[:, None] * profiles
    # A gene says little about the class unless most of its RNA comes from that class.
    gene_weights = ((contributions[class_index] + floor / 10) / (contributions.sum(axis=0) + floor / 10)) ** 2
    residuals = _compute_residuals(values, fractions, profiles, class_index, floor)
    std = residuals.std(axis=0)
    genes = select_top_indices(std * gene_weights * (std > 1e-6), _N_GENES)
    gene_weights, center, empty = gene_weights[genes], np.median(residuals[:, genes], axis=0), np.empty(0)
    model = StateModel(class_index, genes, profiles[:, genes], floor, center, std[genes], empty, empty)

    features = model.compute_features(values, fractions)
    centred = (features - features.mean(axis=0)) * gene_weights * sample_weights[:, None]
    axes = _find_principal_axes(centred, _N_AXES + n_states)
    if axes.shape[1] < n_states - 1:
        raise InputError(
            f"{n_states} states are not identifiable: the samples vary in {axes.shape[1]} dimensions. "
            "Reduce states or n_components, or pass samples that differ."
        )
    if observations is not None and len(observations) > 1:
        scores = (np.log(observations[:, genes] + floor) * gene_weights) @ axes
        variances, directions = np.linalg.eigh(np.atleast_2d(np.cov(scores.T)))
        axes = axes @ directions * np.sqrt((variances / max(variances[-1], 1e-300)) ** 2 + _MIN_AXIS_WEIGHT)
    axes = gene_weights[:, None] * axes @ _find_principal_axes(centred @ axes, n_states - 1)

    embedding = features @ axes
    kmeans = KMeans(n_states, n_init=n_starts, random_state=int(rng.integers(2**31)))
    centroids = kmeans.fit(embedding, sample_weight=sample_weights).cluster_centers_
    coefficients = axes @ np.linalg.pinv(np.column_stack([centroids, np.ones(n_states)]))[:-1]
    intercepts = -np.quantile(features @ coefficients, _ABSENT_QUANTILE, axis=0)
    model = replace(model, coefficients=coefficients, intercepts=intercepts)
    order = np.argsort(-sample_weights @ model.compute_weights(values, fractions), kind="stable")
    return replace(model, coefficients=coefficients[:, order], intercepts=intercepts[order])


def _compute_residuals(values: Array, fractions: Array, profiles: Array, class_index: int, floor: float) -> Array:
    """Return the log ratios (n_samples, n_genes) of `values` to their expected values, per unit of the class."""
    return np.log((values + floor) / (fractions @ profiles + floor)) / (fractions[:, [class_index]] + _MIN_FRACTION)


def _find_principal_axes(values: Array, n_axes: int) -> Array:
    """Return up to `n_axes` leading right singular vectors of `values` as columns, without those of zero variance."""
    _, spectrum, axes = np.linalg.svd(values, full_matrices=False)
    return axes[:n_axes][spectrum[:n_axes] > 1e-8 * spectrum[:1]].T
