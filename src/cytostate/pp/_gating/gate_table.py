"""Build the table and the histograms that `normalize_markers` stores."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cytostate._methods.imaging.mixture_gates import MIN_SEPARATION
from cytostate._methods.imaging.normalization import Gate, compute_confidence, signed_log2
from cytostate._methods.imaging.panel_gating import MIN_CELLS
from cytostate._methods.imaging.thresholding import get_quantile, sort_intensities
from cytostate._numerics.blocks import Array

UNIMODAL_WARNING = "one population, taken as negative"
COHORT_POSITIVE_WARNING = "one population, taken as positive like the cells of other samples"
_N_BINS = 100
_MIXTURE_COLUMNS = ["weight_neg", "weight_pos", "mean_neg", "mean_pos", "sd_neg", "sd_pos", "log_likelihood"]


def summarize_gates(
    markers: Array,
    labels: list[str],
    batch_key: str | None,
    gates: Sequence[Sequence[Gate]],
    samples: Sequence[Array],
    counts: Array,
) -> tuple[pd.DataFrame, dict[str, Array]]:
    """Return a table with one row per sample and marker, and histogram arrays with the same rows.

    `samples` holds the subsampled intensities (n_cells, n_markers) of each sample. `counts` has shape
    (3, n_samples, n_markers): the usable, positive and lost cells.
    """
    rows, histograms = [], []
    for i, j in np.ndindex(counts.shape[1:]):
        gate, values = gates[i][j], sort_intensities(samples[i][:, j])
        n_cells, n_positive, n_lost = counts[:, i, j]
        mixture = gate.mixture
        parameters = (
            [*mixture.weights, *mixture.means, *mixture.sds, mixture.log_likelihood] if mixture else [np.nan] * 7
        )
        rows.append(
            ({"batch": labels[i]} if batch_key is not None or len(labels) > 1 else {})
            | {
                "marker": markers[j],
                "model": gate.model,
                "gate": float(gate.gate),
                "cutoff": float(signed_log2(gate.gate)),
                "scale": float(gate.scale),
                "positive_share": (positive_fraction := n_positive / max(n_cells, 1)),
                "n_cells": n_cells,
                "n_lost": n_lost,
                **dict(zip(_MIXTURE_COLUMNS, parameters, strict=True)),
                "warning": _get_warning(gate, positive_fraction, n_cells),
                "background": gate.background,
                "confidence": 0.0 if gate.is_unimodal else compute_confidence(values, gate.gate),
            }
        )
        histograms.append(_build_histogram(values, gate, n_cells))
    names = ("edges", "counts", "negative", "positive")
    table = pd.DataFrame(rows) if batch_key is None else pd.DataFrame(rows).assign(batch_key=batch_key)
    return table, dict(zip(names, map(np.array, zip(*histograms, strict=True)), strict=True))


def _build_histogram(values: Array, gate: Gate, n_cells: int) -> tuple[Array, ...]:
    """Return the log2 bin edges, the counts of sorted `values` scaled to `n_cells`, and both Gaussians' counts."""
    low, high = signed_log2(get_quantile(values, np.array([0.001, 0.999]))) if len(values) else (0, 1)
    margin = 0.01 * (high - low) or 0.05
    edges = np.linspace(low - margin, high + margin, _N_BINS + 1)
    counts = (
        np.diff(np.searchsorted(values, np.sign(edges) * (np.exp2(np.abs(edges)) - 1))) * n_cells / max(len(values), 1)
    )
    expected = np.full((2, _N_BINS), np.nan)
    if gate.mixture is not None:
        expected = n_cells * (edges[1] - edges[0]) * gate.mixture.compute_densities((edges[1:] + edges[:-1]) / 2).T
    return edges, counts.astype(np.float32), *expected.astype(np.float32)


def _get_warning(gate: Gate, positive_fraction: float, n_cells: int) -> str:
    if not n_cells:
        return "no signal"
    if gate.is_unimodal:
        return UNIMODAL_WARNING
    if gate.model == "cohort" and positive_fraction > 0.5 and n_cells >= MIN_CELLS:
        return COHORT_POSITIVE_WARNING
    if gate.mixture is None:
        return ""
    if gate.scale < MIN_SEPARATION:
        return "weak separation"
    return "few negative cells: they may be damaged ones" if gate.mixture.weights[0] < 0.05 else ""
