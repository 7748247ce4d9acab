"""Combine automatic, transferred, manual, stored and mixture-model gates into one gate per sample and marker."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor

from .cohort import CohortThresholds, gate_cohort, transfer_gates
from .histograms import ChannelHistogram
from .mixture_gates import Model, fit_mixture_gate, scale_manual_gate
from .normalization import Gate, estimate_scale
from .panel_gating import MIN_CELLS, Panel
from .thresholding import Threshold, estimate_background, sort_intensities

_MIN_LOG_BASELINE = 7  # below this, the 1 in log2(intensity + 1) distorts the ratio of positive to negative cells


@dataclass(frozen=True)
class MarkerRequest:
    """What the user specified for one marker."""

    name: str
    model: Model
    positive_fraction: float | None
    gates: Sequence[Gate | None]  # by sample; the model is "manual" or "stored"

    @property
    def needs_threshold(self) -> bool:
        """Whether some sample needs an automatic threshold."""
        return self.model == "auto" and None in self.gates

    @property
    def needs_histogram(self) -> bool:
        """Whether some sample needs a mixture model or the scale of a manual gate."""
        return any(self.model != "auto" if gate is None else gate.model == "manual" for gate in self.gates)


def fit_gates(
    requests: Sequence[MarkerRequest],
    samples: Sequence[Array],
    histograms: Sequence[Sequence[ChannelHistogram]],
    panel: Panel,
    threads: ThreadExecutor,
) -> list[tuple[Gate, ...]]:
    """Return the gates by sample and marker.

    `samples` holds each sample's intensities (n_cells, n_markers), with NaN if unusable. `histograms` is indexed by
    marker and sample, and is read only for the markers that need it.
    """
    cohort = CohortThresholds([None] * len(requests), np.ones(len(samples)))
    if any(request.needs_threshold for request in requests):
        cohort = gate_cohort(samples, panel, threads)
    tasks = [
        (request, [sample[:, j] for sample in samples], cohort.by_marker[j], cohort.gains, histograms[j])
        for j, request in enumerate(requests)
    ]
    return list(zip(*threads.run(_resolve_gates, tasks), strict=True))


def _resolve_gates(
    request: MarkerRequest,
    columns: Sequence[Array],
    thresholds: Sequence[Threshold] | None,
    gains: Array,
    histograms: Sequence[ChannelHistogram],
) -> list[Gate]:
    """Return one marker's gate in each sample. `columns` holds its intensities by sample."""
    gates = list(request.gates)
    manual = np.array([gate.gate if gate and gate.model == "manual" else np.nan for gate in gates])
    if request.needs_threshold and thresholds is not None:
        if np.isnan(manual).all():
            automatic = _scale_gates(columns, [(fit.model, fit.gate, fit.background) for fit in thresholds])
        else:
            automatic = [Gate("transferred", gate) for gate in transfer_gates(manual, thresholds, gains)]
        gates = [gate or default for gate, default in zip(gates, automatic, strict=True)]
    unscaled = {i: gate for i, gate in enumerate(gates) if gate and gate.model in ("manual", "transferred")}
    scaled = _scale_manual_gates(
        [*unscaled.values()], [columns[i] for i in unscaled], [histograms[i] for i in unscaled]
    )
    for i, scaled_gate in zip(unscaled, scaled, strict=True):
        gates[i] = scaled_gate
    if request.model == "auto":
        return [gate or _make_empty_gate(request, sum(np.isfinite(c).sum() for c in columns)) for gate in gates]
    fits: dict[int, Gate] = {}  # samples share one histogram unless they are separate batches
    for gate, histogram in zip(gates, histograms, strict=True):
        if gate is None and id(histogram) not in fits:
            fits[id(histogram)] = _fit_named_model(request, histogram)
    return [gate or fits[id(histogram)] for gate, histogram in zip(gates, histograms, strict=True)]


def _scale_gates(columns: Sequence[Array], thresholds: Sequence[tuple[str, float, float]]) -> list[Gate]:
    """Give (model, gate, background) triples, one per sample, a common gain- and offset-invariant scale."""
    gates, backgrounds = np.array([threshold[1:] for threshold in thresholds]).T
    is_valid = backgrounds < gates
    backgrounds = np.where(
        is_valid, backgrounds, gates - (np.median((gates - backgrounds)[is_valid]) if is_valid.any() else 1)
    )
    scale = estimate_scale(columns, gates, backgrounds)
    return [
        Gate(model, gate, scale, background, is_unimodal=model == "unimodal")
        for (model, gate, _), background in zip(thresholds, backgrounds, strict=True)
    ]


def _scale_manual_gates(gates: list[Gate], columns: list[Array], histograms: list[ChannelHistogram]) -> list[Gate]:
    """Use the paper's scale, or the invariant one if the background is near 0, as after its subtraction."""
    values = np.concatenate([np.empty(0), *columns])
    if np.count_nonzero(values < _MIN_LOG_BASELINE) > 0.1 * np.count_nonzero(~np.isnan(values)):
        negatives = [sort_intensities(column[column <= gate.gate]) for gate, column in zip(gates, columns, strict=True)]
        backgrounds = [estimate_background(negative)[0] if len(negative) else np.nan for negative in negatives]
        return _scale_gates(columns, [(g.model, g.gate, b) for g, b in zip(gates, backgrounds, strict=True)])
    return [
        Gate(gate.model, gate.gate, scale_manual_gate(histogram.trim_tails(), gate.gate) if histogram.n_cells else 1.0)
        for gate, histogram in zip(gates, histograms, strict=True)
    ]


def _fit_named_model(request: MarkerRequest, histogram: ChannelHistogram) -> Gate:
    if histogram.n_cells == 0 or histogram.n_cells + histogram.n_zero < MIN_CELLS:
        return _make_empty_gate(request, histogram.n_cells)
    if (fit := fit_mixture_gate(histogram.trim_tails(), request.model, request.positive_fraction)) is None:
        raise InputError(
            f"model={request.model!r} finds no gate for {request.name!r}. Use model='auto' for it, or pass its gate."
        )
    return Gate(fit.model, np.exp2(fit.cutoff) - 1, fit.scale, mixture=fit.mixture)


def _make_empty_gate(request: MarkerRequest, n_cells: int) -> Gate:
    """Return the placeholder gate of a marker without usable values; raise if it has some, but too few to fit."""
    if n_cells:
        raise InputError(
            f"{request.name!r} has {n_cells} usable cells, but a fit needs {MIN_CELLS}. "
            "Pass its gate in gates=, or fit more cells together."
        )
    return Gate("empty", 1.0, background=0.0)
