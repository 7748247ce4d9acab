"""Share gates between the samples of a cohort: shrinkage of automatic gates, and transfer of manual ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor

from .panel_gating import Panel, gate_sample
from .thresholding import MIN_TAIL_SDS, Threshold

PRIOR_CELLS = 3000  # sample size at which a sample's gate and the pooled gate get equal weight
_MAX_POOLED_CELLS = 30_000
_MIN_GAIN = 2.0  # a smaller ratio between the background spreads of samples can result from their cell composition
_MIN_WIDTH_RATIO = 3
_MIN_MIXED_FRACTION = 0.25
_TRANSFER_EXPONENT = 1 / 3  # weight of the ratio of two samples' automatic gates when they are aligned


@dataclass(frozen=True)
class CohortThresholds:
    """Automatic thresholds by marker and sample; `None` for a marker with too few usable cells in the whole cohort."""

    by_marker: list[list[Threshold] | None]
    gains: Array  # (n_samples,)


def gate_cohort(samples: Sequence[Array], panel: Panel, threads: ThreadExecutor) -> CohortThresholds:
    """Threshold each sample (n_cells, n_markers), and shrink its thresholds to those of the pooled samples."""
    fits = threads.map(lambda values: gate_sample(values, panel), samples)
    if len(samples) == 1:
        return CohortThresholds([[fit] if fit else None for fit in fits[0]], np.ones(1))
    gains = _estimate_gains(fits)
    step = -(-sum(map(len, samples)) // _MAX_POOLED_CELLS) or 1
    pooled = np.concatenate([values[::step] / gain for values, gain in zip(samples, gains, strict=True)])
    by_marker = zip(zip(*fits, strict=True), gate_sample(pooled, panel), panel.is_abundant, strict=True)
    shrunk = [
        _shrink_thresholds(thresholds, fit, gains, is_abundant) if fit else None
        for thresholds, fit, is_abundant in by_marker
    ]
    return CohortThresholds(shrunk, gains)


def transfer_gates(gates: Array, thresholds: Sequence[Threshold], gains: Array) -> Array:
    """Fill the NaN entries of one marker's `gates` (n_samples,) from the others, aligned by offset and gain."""
    backgrounds = np.array([threshold.background for threshold in thresholds])
    distances = np.array([threshold.gate for threshold in thresholds]) - backgrounds
    units = gains * (distances.clip(min=np.finfo(np.float32).tiny) / gains) ** _TRANSFER_EXPONENT
    return np.where(np.isnan(gates), backgrounds + units * np.nanmedian((gates - backgrounds) / units), gates)


def _estimate_gains(thresholds: Sequence[Sequence[Threshold | None]]) -> Array:
    """Return each sample's gain relative to the cohort: the median over markers of the ratio of background SDs."""
    spreads = pd.DataFrame([[fit.background_sd if fit else np.nan for fit in sample] for sample in thresholds])
    logs = np.log(spreads.where(spreads > 0))
    ratios = logs - logs.quantile(0.5, interpolation="lower")
    # With fewer than three markers, a gain cannot be distinguished from a positive population.
    gains = ratios.median(axis=1).where(ratios.count(axis=1) >= 3).to_numpy()
    return np.exp(np.where(np.abs(gains) > np.log(_MIN_GAIN), gains, 0))


def _shrink_thresholds(
    thresholds: Sequence[Threshold | None], pooled: Threshold, gains: Array, is_abundant: bool
) -> list[Threshold]:
    """Shrink one marker's thresholds, one per sample, to the `pooled` one.

    The distance from a sample's baseline to its gate is shrunk geometrically, so differences in offset remain.
    """
    aligned = [fit and fit.apply_gain(1 / gain) for fit, gain in zip(thresholds, gains, strict=True)]
    mixed = [fit for fit in aligned if fit and fit.positive_fraction >= _MIN_MIXED_FRACTION]
    if is_abundant and mixed:  # the pooled mode itself may be a positive population
        dim = sorted(mixed, key=lambda fit: fit.gate)[len(mixed) // 4]
        pooled = dim if _is_mode_positive(pooled, dim) else pooled
    baselines = [fit.baseline for fit in aligned if fit and fit.background <= pooled.gate]
    distance = max(pooled.gate - np.median(baselines or [pooled.baseline]), 0)
    results = []
    for fit, gain in zip(aligned, gains, strict=True):
        if fit is None or _is_mode_positive(fit, pooled):
            fit = pooled if pooled.model == "unimodal" else replace(pooled, model="cohort")
        elif fit.model != "valley":
            weight = fit.n_cells / (fit.n_cells + PRIOR_CELLS)
            gate = fit.baseline + fit.distance**weight * distance ** (1 - weight)
            if fit.model != "unimodal":
                fit = replace(fit, gate=gate)
            elif pooled.model != "unimodal" and fit.gate > fit.background + MIN_TAIL_SDS * fit.background_sd:
                # A small sample cannot distinguish staining from skewed noise, so the cohort may gate a long tail.
                fit = replace(fit, gate=gate, model="knee")
            else:
                is_negative = pooled.model != "unimodal" and fit.background < pooled.gate
                fit = replace(fit, gate=max(gate, fit.gate), model="cohort" if is_negative else "unimodal")
        results.append(fit.apply_gain(gain))
    return results


def _is_mode_positive(fit: Threshold, reference: Threshold) -> bool:
    """Return whether the mode of `fit` is a positive population, and not a background with another offset or gain.

    A positive population lies above the reference gate, is wider than background, has a lower tail that approaches
    the reference background, and has no distinct population above it.
    """
    if reference.model == "unimodal" or fit.model in ("valley", "controls"):
        return False
    sd = fit.background_sd
    return (
        reference.gate < fit.background < reference.background + 5 * sd
        and (reference.model == "controls" or sd > _MIN_WIDTH_RATIO * reference.background_sd)
        and (fit.model == "unimodal" or fit.gate < fit.background + 10 * sd)
    )
