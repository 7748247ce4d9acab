"""Mask the intensities that failed quality control or belong to lost cells, and subsample the cells for fitting."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_kernel
from cytostate._numerics.row_blocks import RowBlocks

_MIN_SUBSAMPLE_CELLS, _MAX_SUBSAMPLE_CELLS = 2000, 20_000  # per sample
_MAX_SUBSAMPLE_VALUES = 2**25
_MIN_ZERO_GAP = 0.1  # 2nd percentile of the non-zero values over their median
_MAX_LOST_FRACTION = 0.25


@dataclass(frozen=True)
class ValueFilter:
    """Marks the value of cell i and marker j as unusable if ``rounds[j] >= n_passed[i]``, or if the cell is lost."""

    samples: Array  # (n_cells,) sample codes
    n_passed: Array  # (n_cells,) staining rounds that passed QC
    rounds: Array  # (n_markers,) round indices
    indicators: Array  # (n_samples, n_markers), from `find_loss_indicators`

    def mask_rows(self, rows: RowBlocks) -> RowBlocks:
        """Lazily set the unusable and infinite values to NaN."""
        return rows.apply(_mask_block, self.rounds, self.indicators, by_row=[self.samples, self.n_passed])

    def mask_subsample(self, values: Array, indices: Array) -> list[Array]:
        """Mask `values`, which are the rows `indices`, and split them by sample."""
        masked = _mask_block(values, self.samples[indices], self.n_passed[indices], self.rounds, self.indicators)
        return split_by_sample(masked, self.samples[indices], len(self.indicators))

    def flag_values(self, rows: RowBlocks) -> sparse.csr_array:
        """Return a boolean matrix of the finite values that are unusable."""
        return rows.map_concat(_flag_block, self.rounds, self.indicators, by_row=[self.samples, self.n_passed])

    def count_lost(self, flags: sparse.csr_matrix) -> Array:
        """Count the values in `flags` that passed QC, shape (n_samples, n_markers)."""
        cell, marker = flags.nonzero()
        counts = np.zeros(self.indicators.shape, dtype=np.int64)
        np.add.at(counts, (self.samples[cell], marker), self.rounds[marker] < self.n_passed[cell])
        return counts


def compute_subsample_limit(n_samples: int, n_markers: int) -> int:
    """Return the number of cells per sample on which to estimate distributions, within a memory budget."""
    return int(np.clip(_MAX_SUBSAMPLE_VALUES // (n_samples * n_markers), _MIN_SUBSAMPLE_CELLS, _MAX_SUBSAMPLE_CELLS))


def subsample_cells(samples: Array, is_eligible: Array, limit: int) -> Array:
    """Return the sorted indices of the eligible cells, thinned with a fixed seed to about `limit` per sample."""
    indices = np.flatnonzero(is_eligible)
    codes = samples[indices]
    sizes = np.bincount(codes, minlength=1)
    if sizes.max() <= limit:
        return indices
    return indices[np.random.default_rng(0).random(len(indices)) * sizes[codes] < limit]


def split_by_sample(values: Array, samples: Array, n_samples: int) -> list[Array]:
    """Split the rows of `values` by their sample codes."""
    return np.split(values[np.argsort(samples, kind="stable")], np.bincount(samples, minlength=n_samples).cumsum()[:-1])


def find_loss_indicators(values: Array, samples: Array, n_samples: int, dna_channels: Array) -> Array:
    """Return, by sample and marker, the channel that is also zero if a zero marks a lost cell; -1 if none does.

    `values` has shape (n_cells, n_markers). `dna_channels` (n_markers,) is the DNA channel of each marker's round, or
    -1. A zero marks a lost cell if a gap separates the zeros from the channel's other values, which background
    subtraction does not leave, and if zeros are rare or the DNA channel is zero too.
    """
    indicators = np.full((n_samples, values.shape[1]), -1)
    is_zero = values == 0
    has_gap = np.ones(values.shape[1], dtype=bool)
    for j in np.flatnonzero(is_zero.any(axis=0)).tolist():
        if len(nonzero := values[np.isfinite(values[:, j]) & ~is_zero[:, j], j]):
            low, median = np.quantile(nonzero, [0.02, 0.5])
            has_gap[j] = low > _MIN_ZERO_GAP * abs(median)
    sizes = np.bincount(samples, minlength=n_samples)
    is_subtracted = np.mean(~has_gap | (is_zero.sum(axis=0) > _MAX_LOST_FRACTION * len(values))) > _MAX_LOST_FRACTION
    for j, dna in enumerate(dna_channels):
        indicators[:, j] = dna if dna >= 0 and has_gap[dna] else -1
        if has_gap[j]:
            n_zero = np.bincount(samples[is_zero[:, j]], minlength=n_samples)
            is_unmeasured = (n_zero == sizes) & (sizes > 0)
            indicators[is_unmeasured | ((n_zero <= _MAX_LOST_FRACTION * sizes) & ~is_subtracted), j] = j
    return indicators


@jit_kernel
def _mask_block(block: Array, samples: Array, n_passed: Array, rounds: Array, indicators: Array) -> Array:
    masked = np.empty_like(block)
    for i in range(block.shape[0]):
        for j in range(block.shape[1]):
            value = block[i, j]
            is_lost = value == 0 and indicators[samples[i], j] >= 0 and block[i, indicators[samples[i], j]] == 0
            masked[i, j] = np.nan if is_lost or rounds[j] >= n_passed[i] or abs(value) == np.inf else value
    return masked


def _flag_block(block: Array, *arguments: Array) -> sparse.csr_array:
    flags = np.isnan(_mask_block(block, *arguments))
    return sparse.csr_array(flags & np.isfinite(block)) if flags.any() else sparse.csr_array(flags.shape, dtype=bool)
