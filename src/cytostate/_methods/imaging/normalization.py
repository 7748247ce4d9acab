"""Transform raw intensities so that 0 is the gate and 1 the distance from the negative to the positive population."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_kernel
from cytostate._numerics.row_blocks import RowBlocks

from .mixture import IntensityMixture

_CONFIDENCE_FACTOR = 1.5


@dataclass(frozen=True)
class Gate:
    """The gate of one marker in one sample, with the transform ``(t(raw) - t(gate)) / scale``.

    With a `background` b, ``t(x) = signed_log2((x - b) / (gate - b))``, which depends on neither gain nor offset.
    Without one, ``t(x) = signed_log2(x)`` as in Gaglia et al. 2022; both agree where the gate is twice the background.
    """

    model: str
    gate: float
    scale: float = 1.0
    background: float = np.nan
    mixture: IntensityMixture | None = None
    is_unimodal: bool = False  # taken as negative without evidence


def signed_log2(values: Array | float) -> Array:
    """Return log2(1 + x), extended to negative x as an odd function."""
    return np.copysign(np.log2(1 + np.abs(values)), values)


def estimate_scale(columns: Sequence[Array], gates: Array, backgrounds: Array) -> float:
    """Return the median of t over the positive cells of all samples; `columns` holds each sample's intensities."""
    ratios = np.concatenate(
        [
            (column[column > gate] - background) / (gate - background)
            for column, gate, background in zip(columns, gates, backgrounds, strict=True)
        ]
    )
    return float(signed_log2(np.median(ratios))) if len(ratios) else 1.0


def compute_confidence(values: Array, gate: float) -> float:
    """Return the positive count at a raised gate over that at a lowered one, for sorted `values`; 1 in a valley."""
    n_negative = np.searchsorted(values, gate, "right")
    if not 0 < n_negative < len(values):
        return 0.0
    median = values[n_negative // 2]
    shifted = median + (gate - median) * np.array([_CONFIDENCE_FACTOR, 1 / _CONFIDENCE_FACTOR])
    n_raised, n_lowered = len(values) - np.searchsorted(values, shifted, "right")
    return float(n_raised / n_lowered)


def normalize_intensities(rows: RowBlocks, samples: Array, gates: Sequence[Sequence[Gate]]) -> RowBlocks:
    """Return lazily normalized float32 blocks, from the gates by sample and marker."""
    parameters = [[(gate.gate, gate.background, gate.scale) for gate in sample] for sample in gates]
    thresholds, backgrounds, scales = np.moveaxis(np.array(parameters, dtype=np.float64), 2, 0).copy()
    units = np.nan_to_num(thresholds - backgrounds, nan=1)
    offsets = np.nan_to_num(backgrounds)
    cutoffs = signed_log2((thresholds - offsets) / units)
    return rows.apply(_normalize_block, thresholds, offsets, 1 / units, cutoffs, 1 / scales, by_row=[samples])


@jit_kernel
def count_calls(block: Array, samples: Array, gates: Array) -> Array:
    """Count the values that are not NaN, and those above `gates` (n_samples, n_markers); shape (2, *gates.shape)."""
    counts = np.zeros((2, gates.shape[0], gates.shape[1]), dtype=np.int64)
    for i in range(block.shape[0]):
        sample = samples[i]
        for j in range(block.shape[1]):
            counts[0, sample, j] += block[i, j] < np.inf
            counts[1, sample, j] += block[i, j] > gates[sample, j]
    return counts


def _normalize_block(
    block: Array, samples: Array, gates: Array, offsets: Array, factors: Array, cutoffs: Array, weights: Array
) -> Array:
    values = _compute_log_arguments(block, samples, offsets, factors)
    np.log2(values, out=values)  # NumPy's logarithm is vectorized, numba's is not
    _center_on_gates(block, values, samples, gates, offsets, cutoffs, weights)
    return values


@jit_kernel
def _compute_log_arguments(block: Array, samples: Array, offsets: Array, factors: Array) -> Array:
    values = np.empty(block.shape, dtype=np.float32)
    for i in range(block.shape[0]):
        sample = samples[i]
        for j in range(block.shape[1]):
            values[i, j] = 1 + abs(block[i, j] - offsets[sample, j]) * factors[sample, j]
    return values


@jit_kernel
def _center_on_gates(
    block: Array, values: Array, samples: Array, gates: Array, offsets: Array, cutoffs: Array, weights: Array
) -> None:
    for i in range(block.shape[0]):
        sample = samples[i]
        for j in range(block.shape[1]):
            log_value = np.copysign(values[i, j], block[i, j] - offsets[sample, j])
            magnitude = abs(log_value - cutoffs[sample, j]) * weights[sample, j]
            # The raw value determines the sign, so that rounding cannot move a cell across its gate.
            signed = (magnitude + 1e-30) * (2.0 * (block[i, j] > gates[sample, j]) - 1)
            values[i, j] = signed if magnitude < np.inf else np.nan
