"""Scale raw cell-cycle markers without a gate, independently of their gain and offset."""

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.row_blocks import RowBlocks

_PSEUDOCOUNT_FRACTION = 0.1  # of the range from the 1st to the 99.9th percentile


def fit_marker_scales(values: Array, *, is_log: bool = False) -> Array:
    """Return the floor, pseudocount, log centre and log range of each column of `values` (n_cells, n_markers).

    The 5th and 95th percentile of ``log(x - floor + pseudocount)`` map to -0.5 and 0.5. NaN values are ignored.
    If `is_log`, the pseudocount is so large that the transform is linear.
    """
    quantiles = np.zeros((4, values.shape[1]))
    for j, column in enumerate(values.T):
        if len(finite := column[np.isfinite(column)]):
            quantiles[:, j] = np.quantile(finite, [0.01, 0.05, 0.95, 0.999])
    floor, maximum = quantiles[[0, 3]]
    pseudocount = np.where(maximum > floor, (100 if is_log else _PSEUDOCOUNT_FRACTION) * (maximum - floor), 1)
    low, high = np.log(quantiles[1:3] - floor + pseudocount)
    return np.array([floor, pseudocount, (low + high) / 2, np.where(high > low, high - low, 1)], dtype=np.float32)


def scale_markers(rows: RowBlocks, batches: Array, scales: Array) -> RowBlocks:
    """Lazily apply `scales` (n_batches, 4, n_markers) to dense blocks; `batches` holds each cell's batch code."""
    return rows.apply(_scale_block, scales, by_row=[batches])


def _scale_block(block: Array, batches: Array, scales: Array) -> Array:
    floor, pseudocount, center, extent = scales[0] if len(scales) == 1 else scales[batches].swapaxes(0, 1)
    return (np.log(np.maximum(block - floor, 0) + pseudocount) - center) / extent
