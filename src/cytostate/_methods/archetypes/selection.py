"""Selection of the number of archetypes: the smallest that leaves only noise."""

from dataclasses import dataclass

import numpy as np

from cytostate._numerics.blocks import Array

from .diffusion_extrema import compute_continuity
from .subsample import MAX_VARIANCE_RATIO, TrainingSubsample

MIN_CONTINUITY = 0.06  # below it, cells form clusters or thin branches
_MAX_UNEXPLAINED_FRACTION = 0.3  # of the variance above noise in the components that count as curvature
_MIN_ARCHETYPE_VARIANCE = 0.007  # the fraction of the total variance that justifies an archetype in noise-free data
_N_STEPS = 300
_POLYNOMIAL_DEGREE = 3
_MAX_NONLINEAR_K = 12  # the polynomial has k**3 / 6 terms
_MAX_REGRESSION_CELLS = 3000


@dataclass(frozen=True)
class ArchetypeCountSelection:
    """The candidates `k`, the residuals of the model that represents each, and the selected value."""

    k: Array
    variance_ratio: Array  # the largest residual variance along a principal axis, over the noise variance
    error: Array  # the total residual variance, as a fraction of the variance
    selected: int
    is_clustered: bool

    @property
    def is_at_limit(self) -> bool:
        """Whether even the largest candidate leaves more than noise."""
        return bool(self.variance_ratio[-1] > MAX_VARIANCE_RATIO)


def select_archetype_count(
    sample: TrainingSubsample, candidates: list[int], rng: np.random.Generator, device: str | None
) -> ArchetypeCountSelection:
    """Select the smallest candidate whose residual variance is within `MAX_VARIANCE_RATIO` of noise on every axis.

    A linear simplex of k archetypes spans k - 1 principal components, which gives an upper bound without any random
    fit. In a continuum, a smaller k is accepted if a smooth surface explains the other components as curvature.
    """
    counts, scores = np.array(candidates), sample.points @ sample.axes
    variances = np.append(sample.variances, 0)
    noise = max(sample.noise_variance, _MIN_ARCHETYPE_VARIANCE / MAX_VARIANCE_RATIO)
    ratios, errors = variances[counts - 1] / noise, variances[::-1].cumsum()[::-1][counts - 1]
    index = min(int(np.count_nonzero(ratios > MAX_VARIANCE_RATIO)), len(counts) - 1)
    n_signal, n_axes = int(np.count_nonzero(variances > MAX_VARIANCE_RATIO * noise)), counts[index] - 1
    is_clustered = n_axes > 1 and compute_continuity(scores[:, :n_axes], counts[index]) < MIN_CONTINUITY
    held_out_variances = np.square(sample.held_out @ sample.axes).mean(axis=0)
    # A surface would thread through separate clusters, so these keep the linear bound.
    for candidate in reversed(np.flatnonzero(counts <= (0 if is_clustered else min(n_signal, _MAX_NONLINEAR_K)))):
        k = counts[candidate]
        residuals = _compute_surface_residuals(sample, k, rng, device)
        if residuals.max() > MAX_VARIANCE_RATIO * noise:
            break
        unexplained = residuals[:n_signal].sum() - (n_signal - k + 1) * noise
        if unexplained <= _MAX_UNEXPLAINED_FRACTION * (held_out_variances[k - 1 : n_signal] - noise).sum():
            index = int(candidate)
            ratios[index:] = np.minimum(ratios[index:], residuals.max() / noise)
            errors[index:] = np.minimum(errors[index:], residuals.sum())
    return ArchetypeCountSelection(counts, ratios, errors, int(counts[index]), bool(is_clustered))


def _compute_surface_residuals(
    sample: TrainingSubsample, k: int, rng: np.random.Generator, device: str | None
) -> Array:
    """Return the held-out residual variance, per principal axis, of a polynomial in a network's latent coordinates.

    The network's own decoder can fold to fill an additional dimension, which a low-degree polynomial cannot.
    """
    from sklearn.preprocessing import PolynomialFeatures

    from .training import Trainer

    anchors = sample.compute_anchors(sample.landmarks[sample.find_extrema(k)])
    trainer = Trainer(sample.training, anchors, rng, n_steps=_N_STEPS, reweight_residuals=False, device=device)
    network, training = trainer.train_until(), sample.training[:_MAX_REGRESSION_CELLS]
    training_terms, held_out_terms = (
        PolynomialFeatures(_POLYNOMIAL_DEGREE).fit_transform(network.compute_coordinates(points)[:, 1:].astype(float))
        for points in (training, sample.held_out)
    )
    residuals = held_out_terms @ np.linalg.lstsq(training_terms, training)[0] - sample.held_out
    return np.square(residuals @ sample.axes).mean(axis=0)
