"""Per-row counts of invalid, negative and fractional values, from one pass."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from .blocks import Array, Block, as_block
from .jit import jit_fastmath_kernel
from .row_blocks import RowBlocks

_MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS, _SAMPLED_VALUES = 8, 200, 2**16


class RowSummary(NamedTuple):
    """Float64 arrays of shape (n_rows,). `maximum` is rounded up and clipped to [0, 1e9], so that it vectorises."""

    n_nonfinite: Array
    n_negative: Array
    n_positive: Array
    n_fractional: Array
    maximum: Array


def summarize_rows(rows: RowBlocks) -> RowSummary:
    """Summarise the values of each row."""
    return RowSummary(*rows.map_concat(_summarize_block).T)


def sample_rows(rows: RowBlocks, summary: RowSummary, mask: Array) -> sparse.csr_array:
    """Return evenly spaced rows of those in `mask`, which must not be empty, as float64 CSR."""
    indices = np.flatnonzero(mask)
    n_rows = np.clip(_SAMPLED_VALUES // summary.n_positive[mask].mean(), _MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS)
    selected = indices[np.unique(np.linspace(0, len(indices) - 1, int(n_rows)).astype(np.int64))]
    return sparse.csr_array(as_block(rows.take(selected), "csr", np.float64))


def _summarize_block(block: Block) -> Array:
    if isinstance(block, np.ndarray):
        return _summarize_segments(block.reshape(-1), np.arange(len(block) + 1) * block.shape[1])
    return _summarize_segments(block.data, block.indptr.astype(np.int64))


@jit_fastmath_kernel
def _summarize_segments(values: Array, indptr: Array) -> Array:
    summary = np.empty((len(indptr) - 1, 5))
    for row in range(len(summary)):
        segment = values[indptr[row] : indptr[row + 1]]
        n_nonfinite = n_negative = n_positive = n_fractional = 0
        maximum = np.int32(0)
        for index in range(len(segment)):
            value = segment[index]
            n_nonfinite += not abs(value) < np.inf
            n_negative += value < 0
            n_positive += value > 0
            n_fractional += value != np.floor(value)
            ceiling = np.int32(np.ceil(value if abs(value) < 1e9 else 1e9))
            maximum = ceiling if ceiling > maximum else maximum
        summary[row] = n_nonfinite, n_negative, n_positive, n_fractional, np.int64(maximum)
    return summary
