"""Automatic thresholding of one marker in one sample, equivariant to the gain and offset of the intensities.

The threshold minimizes a cost that combines the triangle method (Zack et al. 1977) with the isodata criterion
(Ridler and Calvard 1978). `benchmarks/accuracy/imaging.py` cross-validates the weights of the cost.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit, logit

from cytostate._numerics.blocks import Array

# Weights of the distance from the mode, the density, and the isodata criterion.
COST_WEIGHTS = (9.0, 18.0, 12.0)
_ABUNDANT_DISTANCE_FACTOR = 2
_CANDIDATE_LOGITS = np.linspace(-2.5, 7.5, 101)  # logit of the fraction of cells below each candidate
_N_BINS = 128
_BASELINE_QUANTILE = 0.1
_TAIL_FRACTION = 0.001
MIN_TAIL_SDS = 10  # a marker whose tail is shorter, in background standard deviations, is unimodal
_MAX_SKEWED_TAIL_SDS = 25  # only noise with a near-exponential tail exceeds this
_MIN_NOISE_EXTENT, _MAX_NOISE_EXTENT = 4, 15  # in median excesses over the mode; exponential noise has 10
_MAX_LOG_SCALE_INCREASE = 0.15  # of the inverse hazard rate along the tail of skewed noise
_MIN_TAIL_Z = 3  # of that increase, which is the maximum over many pairs of intervals
_MAX_VALLEY_HEIGHT = 0.7  # relative to the lower of the two adjacent peaks
_LOG_OFFSET = 0.03  # of the range of the values
_MIN_VALLEY_Z = 2.5
_MIN_MODE_CELLS = 200  # fewer cells give a noisy mode
_MIN_PEAK_CELLS = 10  # on each side of a valley
_MAX_VALLEY_LOGIT_DISTANCE = 1.0  # from the knee; a more distant valley separates outliers


@dataclass(frozen=True)
class Threshold:
    """The gate of one marker in one sample, with statistics of the sample, in raw intensity units."""

    model: Literal["valley", "knee", "unimodal", "controls", "cohort"]
    gate: float
    background: float  # mode of the negative population
    background_sd: float
    baseline: float  # a low quantile, which estimates the offset regardless of the cell composition
    positive_fraction: float
    n_cells: int

    @classmethod
    def from_gate(cls, model: Any, values: Array, gate: float, background: tuple[float, float] | None = None) -> Self:
        """Describe sorted `values` split at `gate`. The default `background` is estimated from the negative cells."""
        n_negative = int(np.searchsorted(values, gate, "right"))
        mode, sd = background or estimate_background(values[:n_negative])
        baseline = min(float(get_quantile(values, _BASELINE_QUANTILE)), mode)
        return cls(model, float(gate), mode, sd, baseline, 1 - n_negative / len(values), len(values))

    @property
    def distance(self) -> float:
        """Distance from the baseline to the gate."""
        return max(self.gate - self.baseline, 0.0)

    def apply_gain(self, gain: float) -> Self:
        """Return the threshold of the intensities multiplied by `gain`."""
        names = ("gate", "background", "background_sd", "baseline")
        return replace(self, **{name: gain * getattr(self, name) for name in names})


def fit_threshold(values: Array, *, is_abundant: bool = False) -> Threshold:
    """Threshold sorted, finite `values` (n_cells,), taking their mode as the negative population.

    `is_abundant` lowers the gate, for a marker that typically labels a large compartment of the tissue.
    """
    background, sd = estimate_background(values)
    maximum = float(get_quantile(values, 1 - _TAIL_FRACTION))
    valleys = find_valleys(values)
    valleys = valleys[valleys > background]
    if not len(valleys) and _is_noise_tail(values, background, sd, is_abundant):
        return Threshold.from_gate(
            "unimodal", values, max(maximum, background + MIN_TAIL_SDS / 2 * sd), (background, sd)
        )
    candidates = get_quantile(values, expit(_CANDIDATE_LOGITS))
    weights = np.multiply(COST_WEIGHTS, [_ABUNDANT_DISTANCE_FACTOR if is_abundant else 1, 1, 1])
    cost = np.where(candidates > background, weights @ _compute_cost_terms(values, candidates, background), 1e9)
    # The soft minimum varies less between samples than the minimum, since the cost is flat around it.
    gate_logit = np.average(_CANDIDATE_LOGITS, weights=np.exp(cost.min() - cost))
    distances = np.abs(logit(np.searchsorted(values, valleys) / len(values)) - gate_logit)
    if len(valleys) and distances.min() < _MAX_VALLEY_LOGIT_DISTANCE:
        return Threshold.from_gate("valley", values, valleys[distances.argmin()], (background, sd))
    return Threshold.from_gate(
        "knee", values, float(np.interp(gate_logit, _CANDIDATE_LOGITS, candidates)), (background, sd)
    )


def get_quantile(values: Array, fraction: Array | float) -> Array:
    """Return the order statistics of sorted `values` at `fraction`."""
    return values[np.rint(np.multiply(fraction, len(values) - 1)).astype(np.intp)]


def estimate_background(values: Array) -> tuple[float, float]:
    """Return the mode of sorted `values`, and their standard deviation from the median deviation below the mode.

    The mode is the median of the shortest interval that holds a fifth of the cells, or up to a third in a small sample.
    """
    count = max(len(values) // 5, min(len(values) // 3, _MIN_MODE_CELLS))
    widths = values[count:] - values[: len(values) - count]
    # The tolerance makes the choice between equally short intervals independent of rounding.
    mode = values[np.argmax(widths <= 1.001 * widths.min()) + count // 2]
    return mode, (mode - values[np.searchsorted(values, mode, "right") // 2]) / 0.6745


def sort_intensities(column: Array) -> Array:
    """Return the values of `column` that are not NaN, sorted, as float64.

    Equal values of coarsely quantized data are distributed over their rounding interval. Otherwise each integer
    would be a separate mode.
    """
    values = np.sort(column)
    values = values[: np.searchsorted(values, np.inf)].astype(np.float64)
    starts = np.flatnonzero(np.diff(values, prepend=-np.inf))
    counts = np.diff(starts, append=len(values))
    if not 1 < len(starts) < (len(values) - counts.max(initial=0)) / 2:  # values clipped at 0 are not quantized
        return values
    ranks = (np.arange(len(values)) + 0.5 - starts.repeat(counts)) / counts.repeat(counts)
    return values + np.diff(values[starts]).min() * (ranks - 0.5) * 0.999


def find_valleys(values: Array) -> Array:
    """Return the significant local minima of the density of sorted `values` on a log-like axis, in ascending order."""
    minimum, maximum = get_quantile(values, np.array([_TAIL_FRACTION, 1 - _TAIL_FRACTION]))
    edges = minimum + (maximum - minimum) * (np.geomspace(_LOG_OFFSET, 1 + _LOG_OFFSET, 101) - _LOG_OFFSET)
    n_below = np.searchsorted(values, edges)
    sigma = np.clip(30 * len(values) ** -0.3, 3, 8)  # in bins; wider in small samples, to keep statistical power
    counts = gaussian_filter1d(np.diff(n_below).astype(np.float64), sigma)
    peaks = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    # The square root of a smoothed Poisson count has the variance 1 / (8 sqrt(pi) sigma).
    z_scores = (np.sqrt(peaks) - np.sqrt(counts)) * np.sqrt(4 * np.sqrt(np.pi) * sigma)
    # Next to a spike of clipped values, the narrow first bins alone create a shallow valley.
    max_height = _MAX_VALLEY_HEIGHT / (4 if values[0] == get_quantile(values, _BASELINE_QUANTILE) else 1)
    is_valley = (counts < max_height * peaks) & (z_scores > _MIN_VALLEY_Z)
    is_valley &= np.minimum(n_below, len(values) - n_below)[:-1] >= _MIN_PEAK_CELLS
    valleys = []
    for start, stop in np.flatnonzero(np.diff(is_valley)).reshape(-1, 2) + 1:
        # The geometric centre of the valley floor, which is stable where the floor is wide and empty.
        heights = counts[start:stop] - counts[start:stop].min()
        first, last = start + np.flatnonzero(heights <= 0.1 * heights.max())[[0, -1]]
        valleys.append(minimum + np.sqrt((edges[first] - minimum) * (edges[last + 1] - minimum)))
    return np.array(valleys)


def _is_noise_tail(values: Array, background: float, sd: float, is_abundant: bool) -> bool:
    """Return whether the values above the mode are compatible with background noise alone.

    Their tail must be short, or not significantly heavier than exponential. `sd` alone cannot decide, since it
    is estimated below the mode and therefore underestimates the spread of skewed or clipped noise.
    """
    excess = values[np.searchsorted(values, background, "right") :][::-1] - background
    extent = float(get_quantile(values, 1 - _TAIL_FRACTION)) - background
    if extent <= MIN_TAIL_SDS * sd:
        return True
    # Clipping at the mode sets half of the noise to 0, so many more non-zero values indicate staining.
    if not sd and (is_abundant or len(excess) >= 1.5 * (len(values) - len(excess))):
        return False
    relative_extent = extent / excess[len(excess) // 2]
    is_shoulder = relative_extent < _MIN_NOISE_EXTENT and extent > _MAX_SKEWED_TAIL_SDS * sd > 0
    if is_shoulder or relative_extent > _MAX_NOISE_EXTENT:
        return False
    # The inverse hazard rate does not increase along a log-concave tail.
    min_rank = max(_TAIL_FRACTION * len(values), 1)
    ranks = np.unique(np.geomspace(min_rank, len(excess), int(2 * np.log2(len(excess) / min_rank)) + 1).round())[::-1]
    scales = np.diff(excess[ranks.astype(np.intp) - 1]) / -np.diff(np.log(ranks))
    log_scales = np.log(scales.clip(min=1e-6 * extent))
    variances = -1 / np.diff(ranks)
    lower_bounds = log_scales - log_scales[:, None] - _MIN_TAIL_Z * np.sqrt(variances + variances[:, None])
    return np.triu(lower_bounds, 1)[variances < 1 / _MIN_PEAK_CELLS].max(initial=0) < _MAX_LOG_SCALE_INCREASE


def _compute_cost_terms(values: Array, candidates: Array, background: float) -> Array:
    """Return the three terms of the cost, shape (3, n_candidates), on an axis from the mode (0) to the tail (1)."""
    extent = max(float(get_quantile(values, 1 - _TAIL_FRACTION)) - background, 1e-30)
    distances = ((candidates - background) / extent).clip(0, 1.5)
    edges = np.arange(-8, _N_BINS + 9) / _N_BINS
    counts = np.diff(np.searchsorted(values, background + extent * edges)).astype(np.float64)
    counts = gaussian_filter1d(counts, 2, mode="constant")
    densities = np.interp(distances, edges[:-1] + 0.5 / _N_BINS, counts / counts[8:12].max()).clip(max=1)
    sums = np.cumsum(((values - background) / extent).clip(-1, 1))
    n_below = np.searchsorted(values, candidates, "right")
    mean_below = sums[n_below - 1] / n_below
    mean_above = (sums[-1] - sums[n_below - 1]) / np.maximum(len(values) - n_below, 1)
    isodata = (distances.clip(max=1) - mean_below) / np.maximum(mean_above - mean_below, 1e-9)
    return np.array([distances, densities**0.25, isodata.clip(0, 1) ** 2])
