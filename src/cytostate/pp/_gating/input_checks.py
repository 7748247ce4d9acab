"""Reject intensities and manual gates that are not on the raw scale."""

from collections.abc import Sequence

import numpy as np

from cytostate._data.matrix import Matrix
from cytostate._errors import InputError
from cytostate._methods.imaging.gating import MarkerRequest
from cytostate._methods.imaging.thresholding import estimate_background, get_quantile, sort_intensities
from cytostate._numerics.blocks import Array

from .manual_gates import MAX_LOG1P_INTENSITY

_MAX_CHECKED_CELLS = 5000


def check_uncentered(matrix: Matrix) -> None:
    """Raise `InputError` if most markers of `.X` have a mean near 0 over all cells, as after scaling."""
    if not matrix.summary.n_negative.any():
        return
    n_cells = matrix.rows.shape[0]
    values = np.ma.masked_invalid(matrix.rows.take(np.arange(0, n_cells, n_cells // _MAX_CHECKED_CELLS + 1)))
    if np.ma.median(np.abs(values.mean(axis=0)) / values.std(axis=0)) < 0.05:
        raise InputError(
            "This call needs raw intensities, but .X holds negative values centred on 0, as scaled data do. "
            "Pass the raw intensities with layer=, which is not checked."
        )


def check_untransformed(samples: Sequence[Array]) -> None:
    """Raise `InputError` if the `samples` (n_cells, n_markers) of `.X` look log-transformed."""
    step = sum(map(len, samples)) // _MAX_CHECKED_CELLS + 1
    values = np.concatenate([sample[::step] for sample in samples])
    columns = [column for column in map(sort_intensities, values.T) if len(column) > 1 and np.ptp(column)]
    if not columns:
        return
    maximum = max(column[-1] for column in columns)
    if maximum < MAX_LOG1P_INTENSITY and np.median([get_quantile(column, 0.05) for column in columns]) > 3:
        raise InputError(
            f"This call needs raw intensities, but .X looks log-transformed: its maximum is {maximum:.3g}. Pass the "
            "raw intensities with layer=, which is not checked. For scimap: adata.layers['raw'] = adata.raw.X."
        )


def check_raw_gates(requests: Sequence[MarkerRequest], samples: Sequence[Array]) -> None:
    """Raise `InputError` if most manual gates lie within the background, whereas their exponentials lie above it."""
    log_like_gates, n_gates = [], 0
    for j, request in enumerate(requests):
        for gate, sample in zip(request.gates, samples, strict=True):
            if gate is None or gate.model != "manual" or not 0 < gate.gate < MAX_LOG1P_INTENSITY:
                continue
            if len(values := sort_intensities(sample[:, j])):
                mode, sd = estimate_background(values)
                n_gates += 1
                is_below_cells = gate.gate < get_quantile(values, 0.05) < np.expm1(gate.gate)
                if is_below_cells or gate.gate < mode + 3 * sd < np.expm1(gate.gate) < values[-1]:
                    log_like_gates.append((request.name, gate.gate))
    if len(log_like_gates) > n_gates / 2:
        name, value = log_like_gates[0]
        raise InputError(
            f"The gate {value:g} of {name!r} lies within or below the background, so it looks like a logarithm. "
            "Pass gate_scale='log1p' for scimap's gates, 'log2', or 'raw' if it is an intensity."
        )
