"""Gates of the named models, from a histogram of log2(intensity + 1) (Gaglia et al. 2022)."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from cytostate._numerics.blocks import Array

from .mixture import Histogram, IntensityMixture, fit_mixture, make_free_bounds, refine_mixture

Model: TypeAlias = Literal["auto", "two", "three", "rare", "quantile", "background", "foreground", "peaks"]

MIN_SEPARATION = 0.5
_MIN_SCALE = 0.1
_TWO_SPLITS = [[0.2], [0.5], [0.8], [0.95]]
_THREE_SPLITS = [[0.03, 0.6], [0.33, 0.67], [0.6, 0.95]]
_BACKGROUND_SDS = 3


@dataclass(frozen=True)
class MixtureGate:
    """A gate in log2 units, with the negative and the positive Gaussian if the model has them."""

    model: str
    cutoff: float
    scale: float
    mixture: IntensityMixture | None = None


def fit_mixture_gate(histogram: Histogram, model: Model, fraction: float | None) -> MixtureGate | None:
    """Fit `model` with the assumed positive `fraction`. Return `None` if the two densities do not cross."""
    if model == "peaks":
        return _select_model_by_peaks(histogram)
    if model == "two":
        return _find_density_crossing("two", fit_mixture(histogram, _TWO_SPLITS))
    if model == "three":
        return _fit_three_gaussians(histogram, slice(1, 3))
    if model == "background":
        return _gate_above_median(histogram)
    if model == "foreground":
        return _gate_below_median(histogram)
    assert fraction is not None
    return _fit_rare_population(histogram, fraction) if model == "rare" else _gate_at_quantile(histogram, fraction)


def scale_manual_gate(histogram: Histogram, gate: float) -> float:
    """Return the difference of the mean log2 intensities above and below the raw `gate`; 1 if a side is empty."""
    above = histogram.centres > np.log2(max(gate, 0) + 1)
    if not (histogram.counts[above].any() and histogram.counts[~above].any()):
        return 1.0
    return max(histogram.compute_moments(above)[1] - histogram.compute_moments(~above)[1], _MIN_SCALE)


def _find_density_crossing(model: str, mixture: IntensityMixture) -> MixtureGate | None:
    """Return the gate at which the positive density first exceeds the negative density."""
    distance = mixture.means[1] - mixture.means[0]
    precisions = mixture.sds**-2.0
    # The log ratio of the densities is a x^2 + b x + c, with x measured from the negative mean.
    a, b = (precisions[0] - precisions[1]) / 2, distance * precisions[1]
    c = np.diff(np.log(mixture.weights / mixture.sds))[0] - distance * b / 2
    if b * b <= 4 * a * c:
        return None
    return MixtureGate(
        model, mixture.means[0] - 2 * c / (b + np.sqrt(b * b - 4 * a * c)), max(distance, _MIN_SCALE), mixture
    )


def _fit_three_gaussians(histogram: Histogram, components: slice) -> MixtureGate | None:
    mixture = fit_mixture(histogram, _THREE_SPLITS)
    return _find_density_crossing(
        "three",
        replace(
            mixture, weights=mixture.weights[components], means=mixture.means[components], sds=mixture.sds[components]
        ),
    )


def _fit_rare_population(histogram: Histogram, fraction: float) -> MixtureGate | None:
    """Fix the majority's Gaussian, and fit the minority's at least two standard deviations away."""
    side = 1 if fraction <= 0.5 else -1
    is_majority = side * (histogram.centres - histogram.compute_quantile(1 - fraction)) <= 0
    weight, mean, sd = histogram.compute_moments(is_majority)
    lower, upper = make_free_bounds(2)
    lower[1:, 0] = upper[1:, 0] = mean, sd
    (lower if side > 0 else upper)[1, 1] = mean + side * 2 * sd
    upper[2, 1] = 2 * sd
    rare_mean = histogram.compute_moments(~is_majority)[1] if weight < 1 else mean
    start = np.array([[weight, 1 - weight], [mean, rare_mean], [sd, sd]])
    return _find_density_crossing("rare", refine_mixture(histogram, start, lower, upper))


def _gate_at_quantile(histogram: Histogram, fraction: float) -> MixtureGate:
    return MixtureGate("quantile", float(histogram.compute_quantile(1 - fraction)), 1.0)


def _gate_above_median(histogram: Histogram) -> MixtureGate:
    """Gate three standard deviations above the median, estimated from the upper half of the cells."""
    median, upper = histogram.compute_quantile([0.5, 0.8413])
    # The minimum distance keeps a constant channel negative.
    return MixtureGate("background", median + max(_BACKGROUND_SDS * (upper - median), _MIN_SCALE), 1.0)


def _gate_below_median(histogram: Histogram) -> MixtureGate:
    """Gate three standard deviations below the median, which is normalized to 0.5."""
    lower, median = histogram.compute_quantile([0.1587, 0.5])
    distance = max(_BACKGROUND_SDS * (median - lower), _MIN_SCALE)
    return MixtureGate("foreground", max(median - distance, 0), 2 * distance)


def _select_model_by_peaks(histogram: Histogram) -> MixtureGate:
    """Select a model from the peaks of a kernel density estimate, as the authors do."""
    peaks, mode = _find_density_peaks(histogram)
    split = (peaks[0] + peaks[-1]) / 2 if len(peaks) > 1 else _find_tail_start(histogram, mode)
    fraction = float(np.clip(histogram.compute_moments(histogram.centres > split)[0], 1e-3, 1 - 1e-3))
    if len(peaks) <= 1 and min(fraction, 1 - fraction) < 0.02:
        gate = _fit_three_gaussians(histogram, slice(1, 3) if fraction < 0.5 else slice(0, 2))
    else:
        gate = fit_mixture_gate(histogram, "two", None)
        if (
            gate is None
            or gate.mixture is None
            or abs((fraction if len(peaks) > 1 else gate.mixture.weights[1]) - 0.5) > 0.2
        ):
            gate = _fit_rare_population(histogram, fraction)
    return gate or _gate_at_quantile(histogram, fraction)


def _find_density_peaks(histogram: Histogram) -> tuple[Array, float]:
    """Return the peaks above 0.05 of a kernel density with bandwidth 0.2, and its mode."""
    fraction, centres, _ = histogram.merge_bins(256)
    grid = np.linspace(centres[0] - 0.2, centres[-1] + 0.2, 512)
    density = np.exp(-0.5 * ((grid[:, None] - centres) / 0.2) ** 2) @ fraction / (0.2 * np.sqrt(2 * np.pi))
    inner = density[1:-1]
    return grid[1:-1][(inner > density[:-2]) & (inner >= density[2:]) & (inner >= 0.05)], grid[density.argmax()]


def _find_tail_start(histogram: Histogram, mode: float) -> float:
    """Return the value at which truncating the longer tail moves the mean to `mode`."""
    side = 1 if histogram.compute_moments()[1] >= mode else -1
    centres, counts = histogram.centres[::side], histogram.counts[::side]
    cumulative_deviation = np.cumsum(side * (centres - mode) * counts)
    return float(centres[max(int(np.count_nonzero(cumulative_deviation <= 0)) - 1, 0)])
