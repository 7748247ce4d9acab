"""Histograms of log2(intensity + 1) over all cells, on which the mixture models are fitted."""

from dataclasses import dataclass

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_kernel
from cytostate._numerics.row_blocks import RowBlocks

from .mixture import Histogram

N_BINS = 2048
_TRIMMED_FRACTION = 0.001
_MAX_ROUNDED_VALUE = 1024  # larger integers are closer together than the bins


@dataclass(frozen=True)
class ChannelHistogram:
    """Histogram of the positive intensities of one marker in one batch, and the number of other usable values."""

    edges: Array
    counts: Array
    n_zero: int

    @property
    def n_cells(self) -> int:
        """Number of cells with a positive intensity."""
        return round(self.counts.sum())

    def trim_tails(self) -> Histogram:
        """Return the histogram without the zeros and the extreme values."""
        below = self.n_zero + np.concatenate([[0], np.cumsum(self.counts)])
        tail = min(np.ceil(_TRIMMED_FRACTION * below[-1]), self.n_cells // 4)
        counts = np.diff(below.clip(tail, below[-1] - tail))
        first, last = np.flatnonzero(counts)[[0, -1]]
        return Histogram((self.edges[1:] + self.edges[:-1])[first : last + 1] / 2, counts[first : last + 1])


def compute_histograms(rows: RowBlocks, batches: Array, n_batches: int) -> list[list[ChannelHistogram]]:
    """Return the histograms by batch and marker, from dense blocks in which unusable values are NaN."""
    ranges = np.array(list(rows.map(_find_ranges)))
    minimum, maximum, is_fractional = ranges[:, 0].min(axis=0), ranges[:, 1].max(axis=0), ranges[:, 2].max(axis=0)
    margin = np.where(is_fractional, 0, 0.5)
    low = np.log2(np.minimum(minimum, maximum) + 1 - margin)
    width = np.maximum(np.log2(maximum + 1 + margin) - low, 1e-3) / N_BINS
    counts = np.zeros((n_batches, rows.shape[1], N_BINS + 1))
    for block_batches, block_counts in rows.map(_count_block, low, 1 / width, by_row=[batches]):
        counts[block_batches] += block_counts
    edges = low[:, None] + width[:, None] * np.arange(N_BINS + 1)
    return [
        [
            ChannelHistogram(
                edges[j], bins[1:] if is_fractional[j] else _dequantize_counts(edges[j], bins[1:]), int(bins[0])
            )
            for j, bins in enumerate(batch)
        ]
        for batch in counts
    ]


def _dequantize_counts(edges: Array, counts: Array) -> Array:
    """Distribute each integer over its rounding interval, so that no Gaussian collapses onto it."""
    from scipy.interpolate import PchipInterpolator

    below = np.concatenate([[0], np.cumsum(counts)])
    halves = np.log2(np.arange(_MAX_ROUNDED_VALUE) + 1.5)
    knots = np.concatenate([edges[:1], halves[(halves > edges[0]) & (halves < edges[-1])], edges[edges > halves[-1]]])
    knots = np.unique(np.append(knots, edges[-1]))
    return np.diff(PchipInterpolator(knots, np.interp(knots, edges, below))(edges)).clip(min=0)


def _count_block(block: Array, batches: Array, low: Array, bins_per_unit: Array) -> tuple[Array, Array]:
    """Return the batches that occur in `block`, and their counts (n_batches, n_markers, 1 + N_BINS), zeros first."""
    occurs = np.bincount(batches) > 0
    counts = np.zeros((occurs.sum(), block.shape[1], N_BINS + 1), dtype=np.int32)
    logs = np.log2(np.add(block.clip(min=0), 1, dtype=np.float32))
    _accumulate_counts(block, logs, (np.cumsum(occurs) - 1)[batches], low, bins_per_unit, counts)
    return np.flatnonzero(occurs), counts


@jit_kernel
def _find_ranges(block: Array) -> Array:
    """Return shape (3, n_markers): the minimum positive value, the maximum, and 1 if any value is fractional."""
    ranges = np.zeros((3, block.shape[1]))
    for j in range(block.shape[1]):
        ranges[0, j] = np.inf
    for i in range(block.shape[0]):
        for j in range(block.shape[1]):
            value = block[i, j]
            if value > 0:
                if value < ranges[0, j]:
                    ranges[0, j] = value
                if value > ranges[1, j]:
                    ranges[1, j] = value
                if ranges[2, j] == 0 and value != np.floor(value):
                    ranges[2, j] = 1
    return ranges


@jit_kernel
def _accumulate_counts(block: Array, logs: Array, batches: Array, low: Array, bins_per_unit: Array, out: Array) -> None:
    for i in range(block.shape[0]):
        for j in range(block.shape[1]):
            if block[i, j] < np.inf:
                index = min(max(int((logs[i, j] - low[j]) * bins_per_unit[j]), 0), N_BINS - 1)
                out[batches[i], j, index + 1 if block[i, j] > 0 else 0] += 1
