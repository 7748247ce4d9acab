"""Fit Gaussian mixtures to a histogram by accelerated EM, at a cost independent of the number of cells."""

from dataclasses import dataclass

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_fastmath_kernel

_VARIANCE_FLOOR = 1e-4
_MAX_ITERATIONS = 300
_COARSE_BINS, _FINE_BINS = 48, 256


@dataclass(frozen=True)
class Histogram:
    """Cell counts in equal-width bins of log2(intensity + 1); both arrays have shape (n_bins,)."""

    centres: Array
    counts: Array

    def compute_quantile(self, fractions: float | list[float]) -> Array:
        """Return the bin centres below which `fractions` of the cells lie."""
        total = np.cumsum(self.counts)
        return self.centres[np.searchsorted(total, np.multiply(fractions, total[-1])).clip(max=len(total) - 1)]

    def compute_moments(self, bin_mask: Array | slice = slice(None)) -> tuple[float, float, float]:
        """Return the fraction, mean and standard deviation of the cells in `bin_mask`; the fraction is 0 if empty."""
        counts, centres = self.counts[bin_mask], self.centres[bin_mask]
        total = counts.sum() or 1
        mean = counts @ centres / total
        return counts.sum() / self.counts.sum(), mean, np.sqrt(counts @ (centres - mean) ** 2 / total + _VARIANCE_FLOOR)

    def merge_bins(self, n_bins: int) -> Array:
        """Merge into at most `n_bins` non-empty bins, as rows of fraction, mean and variance."""
        starts = np.arange(0, len(self.counts), -(-len(self.counts) // n_bins))
        sums = np.add.reduceat(self.counts * self.centres ** np.arange(3)[:, None], starts, axis=1)
        count, total, squares = sums[:, sums[0] > 0]
        return np.array([count / count.sum(), total / count, np.maximum(squares / count - (total / count) ** 2, 0)])


@dataclass(frozen=True)
class IntensityMixture:
    """Gaussian components sorted by mean, and the mean log-likelihood per cell."""

    weights: Array
    means: Array
    sds: Array
    log_likelihood: float

    def compute_densities(self, x: Array) -> Array:
        """Return the weighted component densities, shape (len(x), n_components)."""
        distance = (x[:, None] - self.means) / self.sds
        return self.weights / (self.sds * np.sqrt(2 * np.pi)) * np.exp(-0.5 * distance**2)


def fit_mixture(histogram: Histogram, splits: list[list[float]]) -> IntensityMixture:
    """Fit the maximum-likelihood mixture, with one initialization per list of quantiles in `splits`."""
    coarse_bins = histogram.merge_bins(_COARSE_BINS)
    bounds = make_free_bounds(len(splits[0]) + 1)
    starts = [_initialize_parameters(histogram, split) for split in splits]
    scores = [_run_squarem(coarse_bins, start, *bounds, 1e-6) for start in starts]
    return refine_mixture(histogram, starts[int(np.argmax(scores))], *bounds)


def make_free_bounds(n_components: int) -> tuple[Array, Array]:
    """Return inactive lower and upper bounds, shape (3, n_components): weights, means, standard deviations."""
    lower, upper = np.repeat([[[1e-9], [-1e3], [_VARIANCE_FLOOR**0.5]], [[1], [1e3], [1e3]]], n_components, axis=2)
    return lower, upper


def refine_mixture(histogram: Histogram, start: Array, lower: Array, upper: Array) -> IntensityMixture:
    """Run bounded EM to convergence from `start`, shape (3, n_components)."""
    fitted = np.clip(start, lower, upper)
    log_likelihood = _run_squarem(histogram.merge_bins(_FINE_BINS), fitted, lower, upper, 1e-10)
    weights, means, sds = fitted[:, np.argsort(fitted[1])]
    return IntensityMixture(weights, means, sds, log_likelihood)


def _initialize_parameters(histogram: Histogram, split: list[float]) -> Array:
    part = np.searchsorted(histogram.compute_quantile(split), histogram.centres)
    start = np.array([histogram.compute_moments(part == i) for i in range(len(split) + 1)]).T
    return np.ascontiguousarray(np.maximum(start, 1e-9))


@jit_fastmath_kernel
def _run_squarem(bins: Array, theta: Array, lower: Array, upper: Array, tolerance: float) -> float:
    """Update `theta` in place by SQUAREM (Varadhan and Roland 2008), and return its mean log-likelihood."""
    first, second, extrapolated = np.empty(theta.shape), np.empty(theta.shape), np.empty(theta.shape)
    previous, max_step = -np.inf, 4.0
    for _ in range(_MAX_ITERATIONS):
        _run_em_step(bins, theta, lower, upper, first)
        log_likelihood = _run_em_step(bins, first, lower, upper, second)
        if abs(log_likelihood - previous) < tolerance:
            break
        previous = log_likelihood
        velocity = curvature = 1e-300
        for i in range(3):
            for j in range(theta.shape[1]):
                velocity += (first[i, j] - theta[i, j]) ** 2
                curvature += (second[i, j] - 2 * first[i, j] + theta[i, j]) ** 2
        step = min(max(np.sqrt(velocity / curvature), 1.0), max_step)
        for i in range(3):
            for j in range(theta.shape[1]):
                value = (1 - step) ** 2 * theta[i, j] + 2 * step * (1 - step) * first[i, j] + step**2 * second[i, j]
                extrapolated[i, j] = min(max(value, lower[i, j]), upper[i, j])
        if _run_em_step(bins, extrapolated, lower, upper, theta) >= log_likelihood - 1e-7:
            max_step *= 2 if step == max_step else 1
        else:
            max_step = max(max_step / 4, 2.0)
            _run_em_step(bins, second, lower, upper, theta)
    return previous


@jit_fastmath_kernel
def _run_em_step(bins: Array, theta: Array, lower: Array, upper: Array, out: Array) -> float:
    """Write the update of `theta` to `out`, and return the mean log-likelihood of `theta`."""
    k = theta.shape[1]
    sums, density = np.zeros((3, k)), np.empty(k)
    total_weight = log_likelihood = 0.0
    for j in range(k):
        total_weight += theta[0, j]
    for b in range(bins.shape[1]):
        fraction, x, bin_variance = bins[0, b], bins[1, b], bins[2, b]
        total = 0.0
        for j in range(k):
            exponent = min(0.5 * ((x - theta[1, j]) ** 2 + bin_variance) / theta[2, j] ** 2, 600.0)
            density[j] = theta[0, j] / theta[2, j] * np.exp(-exponent)
            total += density[j]
        log_likelihood += fraction * np.log(total)
        for j in range(k):
            responsibility, offset = fraction * density[j] / total, x - theta[1, j]
            sums[0, j] += responsibility
            sums[1, j] += responsibility * offset
            sums[2, j] += responsibility * (offset * offset + bin_variance)
    for j in range(k):
        weight = sums[0, j] + 1e-300
        shift = sums[1, j] / weight
        out[0, j], out[1, j] = weight, theta[1, j] + shift
        out[2, j] = np.sqrt(max(sums[2, j] / weight - shift * shift, 0.0) + _VARIANCE_FLOOR)
        for i in range(3):
            out[i, j] = min(max(out[i, j], lower[i, j]), upper[i, j])
    return log_likelihood - np.log(total_weight * np.sqrt(2 * np.pi))
