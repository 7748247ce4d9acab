"""Correlation of spatially autocorrelated variables, tested within samples and combined across them.

Within a sample, the null variance of a correlation comes from the two correlograms (the modified t-test of Clifford,
Richardson and Hémon 1989, Biometrics 45:123). Across samples, the correlations are the replicates of a random-effects
test. Rare labels and sparse scores skew the null distribution, which the test corrects for by its third moment.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import fft, sparse, stats

from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import normalize_columns

from .spatial_index import estimate_cell_spacing

MIN_OBSERVATIONS = 20
_MAX_GRID_SIDE = 512
_N_DISTANCE_CLASSES = 24


@dataclass(frozen=True)
class Correlations:
    """Pearson correlations (n_source, n_target), with NaN for a constant variable, and their effective sample sizes."""

    effect: Array
    n_effective: Array
    skewness: Array  # of the correlation under permutation


class Correlogram:
    """Distance classes of the pairs of `points` (n_points, 2), evaluated on a grid by FFT."""

    def __init__(self, points: Array) -> None:
        extent = np.ptp(points, axis=0)
        step = max(estimate_cell_spacing(points), extent.max() / _MAX_GRID_SIDE)
        pixels = np.rint((points - points.min(axis=0)) / step).astype(np.int64)
        self._shape = tuple(pixels.max(axis=0) + 1)
        self._padded_shape = tuple(fft.next_fast_len(2 * side - 1, real=True) for side in self._shape)
        flat_pixels, n_points = np.ravel_multi_index(tuple(pixels.T), self._shape), len(points)
        self._binning = sparse.csc_array(
            (np.ones(n_points, np.float32), flat_pixels, np.arange(n_points + 1)), (np.prod(self._shape), n_points)
        )
        distances = np.hypot(*np.ix_(*(fft.fftfreq(side, 1 / side) for side in self._padded_shape))).ravel()
        edges = np.geomspace(0.5, distances.max() + 1, _N_DISTANCE_CLASSES)
        self._classes = np.searchsorted(edges, distances)
        self.n_pairs = np.rint(self.sum_products(np.ones((n_points, 1)))[:, 0])

    def sum_products(self, values: Array) -> Array:
        """Sum ``values[i] * values[j]`` over the pairs i != j of each class; the result is (n_classes, n_columns)."""
        sums = np.empty((_N_DISTANCE_CLASSES, values.shape[1]))
        for column, image in enumerate((self._binning @ values).T):
            power = np.square(np.abs(fft.rfft2(image.reshape(self._shape), self._padded_shape)))
            sums[:, column] = np.bincount(self._classes, fft.irfft2(power, self._padded_shape).ravel(), len(sums))
        sums[0] -= np.square(values).sum(axis=0)
        return sums


def correlate_in_space(
    correlogram: Correlogram, source: Array, target: Array, covariates: Array | None = None
) -> Correlations:
    """Correlate the columns of `source` (n_points, n_source) and `target` (n_points, n_target).

    With `covariates` (n_points, n_covariates), the correlations are partial.
    """
    n_points = len(source)
    source, target = (_standardize_residuals(values, covariates) for values in (source, target))
    inverse_pairs = np.divide(1, correlogram.n_pairs, out=np.zeros(_N_DISTANCE_CLASSES), where=correlogram.n_pairs > 0)
    variance = 1 / n_points + (correlogram.sum_products(source).T * inverse_pairs) @ correlogram.sum_products(target)
    effect = np.where(np.outer(source.any(axis=0), target.any(axis=0)), np.clip(source.T @ target, -1, 1), np.nan)
    third_moments = (np.einsum("ij,ij,ij->j", values, values, values) for values in (source, target))
    return Correlations(effect, 1 / np.maximum(variance, 1 / n_points), np.sqrt(n_points) * np.outer(*third_moments))


def compute_pvalues(
    effects: Array, n_effective: Array, skewness: Array, alternative: Literal["two-sided", "greater"]
) -> Array:
    """Test the mean correlation over the first axis (the samples), ignoring NaN. The result lacks that axis.

    The variance of a sample's Fisher z is the larger of its spatial null variance and the variance between samples.
    The degrees of freedom (Satterthwaite 1946) fall to n_samples - 1 as the samples disagree. A statistic in the
    long tail of the null distribution is shrunk by the transformation of Wilson and Hilferty (1931).
    """
    is_valid = np.isfinite(effects)
    n_samples = is_valid.sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        z = np.where(is_valid, np.arctanh(np.clip(effects, -1 + 1e-7, 1 - 1e-7)), 0)
        mean = z.sum(axis=0) / n_samples
        null_variances = np.where(is_valid, 1 / np.maximum(n_effective - 3, 0.1), 0)
        within = null_variances.sum(axis=0) / n_samples
        between = (is_valid * np.square(z - mean)).sum(axis=0) / np.maximum(n_samples - 1, 1)
        variance = np.maximum(within, between)
        dof = np.minimum(np.maximum(n_samples - 1, 1) * np.square(variance / (variance - within)), 1e6)
        statistic = np.abs(mean) / np.sqrt(variance / n_samples)
        mean_skewness = np.nansum(skewness * null_variances**1.5, axis=0) / (n_samples * within) ** 1.5
        tail = np.maximum(np.sign(mean) * mean_skewness, 1e-6)
        statistic = np.sign(mean) * np.minimum(statistic, 6 / tail * (np.cbrt(1 + tail * statistic / 2) - 1) + tail / 6)
    return 2 * stats.t.sf(np.abs(statistic), dof) if alternative == "two-sided" else stats.t.sf(statistic, dof)


def _standardize_residuals(values: Array, covariates: Array | None) -> Array:
    """Return the columns with mean 0 and length 1, after regression on `covariates`; a constant one becomes zero."""
    values = normalize_columns(values, center=True)
    if covariates is None:
        return values
    basis = normalize_columns(covariates, center=True)
    return normalize_columns(values - basis @ (np.linalg.pinv(basis.T @ basis) @ (basis.T @ values)), center=True)
