"""Gate all markers of one sample, using their joint distribution for markers that most cells express."""

from dataclasses import dataclass

import numpy as np

from cytostate._numerics.blocks import Array

from .thresholding import Threshold, find_valleys, fit_threshold, get_quantile, sort_intensities

MIN_CELLS = 20
_MIN_NEGATIVE_FRACTION = 0.01
_MINOR_FRACTION = 0.125  # a population below this fraction of the cells may be an artefact
_MIN_SUBSET_FRACTION = 0.1
_SUBSET_SENSITIVITY = 0.95


@dataclass(frozen=True)
class Panel:
    """Prior knowledge of the markers, as boolean arrays."""

    is_stain: Array  # (n_markers,): false for DNA and blank channels
    is_abundant: Array  # (n_markers,): typically labels a large compartment
    implies: Array  # (n_markers, n_markers): a cell that expresses the row's marker also expresses the column's


def gate_sample(values: Array, panel: Panel) -> list[Threshold | None]:
    """Threshold each column of `values` (n_cells, n_markers), in which unusable values are NaN.

    A marker with fewer than `MIN_CELLS` usable values gets `None`.
    """
    columns = [sort_intensities(column) for column in values.T]
    thresholds: dict[int, Threshold] = {}
    gates = np.full(len(columns), np.inf)
    for j, column in enumerate(columns):
        if len(column) >= MIN_CELLS:
            threshold = fit_threshold(column, is_abundant=panel.is_abundant[j])
            thresholds[j] = threshold = _gate_below_mode(values, columns, j, threshold) or threshold
            gates[j] = threshold.gate if panel.is_stain[j] and threshold.model != "unimodal" else np.inf
    is_positive = values > gates
    for j, threshold in thresholds.items():
        may_be_positive = threshold.model == "unimodal" or (threshold.model == "knee" and panel.is_abundant[j])
        if may_be_positive and panel.is_stain[j]:
            is_usable = ~np.isnan(values[:, j])
            column, calls = values[is_usable, j], is_positive[is_usable]
            gate = _gate_by_positive_controls(column, calls[:, panel.implies[:, j]].sum(axis=1) > 0, threshold)
            gate = _gate_by_negative_controls(column, calls, threshold) if gate is None else gate
            if gate is not None and gate >= columns[j][0]:
                thresholds[j] = Threshold.from_gate("controls", columns[j], gate)
    return [thresholds.get(j) for j in range(len(columns))]


def _gate_below_mode(values: Array, columns: list[Array], marker: int, threshold: Threshold) -> Threshold | None:
    """Gate at a valley below the mode, unless the cells below it are damaged and therefore dim in other markers too."""
    if threshold.model == "valley":  # of three populations, the dimmest is taken as damaged
        return None
    column = columns[marker]
    valleys = find_valleys(column)
    for valley in valleys[valleys < threshold.background][::-1]:
        fraction = np.searchsorted(column, valley) / len(column)
        limits = np.array([get_quantile(other, fraction) if len(other) else np.nan for other in columns])
        is_dim = np.delete((values[values[:, marker] < valley] < limits).mean(axis=0) > 0.5, marker)
        if fraction >= _MINOR_FRACTION:
            is_negative = int(is_dim.sum()) <= len(columns) / 2
        else:
            is_negative = fraction >= _MIN_NEGATIVE_FRACTION and threshold.model == "unimodal" and not is_dim.any()
        if is_negative:
            return Threshold.from_gate("valley", column, valley)
    return None


def _gate_by_positive_controls(column: Array, is_control: Array, threshold: Threshold) -> float | None:
    """Gate a unimodal marker below the cells that must express it, such as T cells for CD45, if these are frequent."""
    if threshold.model != "unimodal" or is_control.sum() < max(MIN_CELLS, _MIN_SUBSET_FRACTION * len(column)):
        return None
    return float(np.quantile(column[is_control], 1 - _SUBSET_SENSITIVITY))


def _gate_by_negative_controls(column: Array, is_positive: Array, threshold: Threshold) -> float | None:
    """Find cells that are positive for another marker and much dimmer than the mode, and separate them from the rest.

    Background does not decrease where another antibody binds, so the mode is then a positive population. The gate
    maximizes Youden's index between the two groups.
    """
    counts = is_positive.sum(axis=0)
    is_dim = column < min(np.quantile(column, _MINOR_FRACTION), threshold.background - threshold.background_sd)
    is_candidate = counts >= max(MIN_CELLS, _MIN_NEGATIVE_FRACTION * len(column))
    dim_fractions = is_positive[is_dim].sum(axis=0) / np.where(is_candidate, counts, np.inf)
    if dim_fractions.max() <= 0.5:
        return None
    order = np.argsort(column)
    is_control = is_positive[order, dim_fractions.argmax()]
    youden = np.cumsum(is_control) / is_control.sum() - np.cumsum(~is_control) / np.count_nonzero(~is_control)
    return float(column[order[youden.argmax()]])
