"""Stratified subsampling, so that large datasets and large samples do not dominate a run."""

import numpy as np

from cytostate._numerics.blocks import Array

_SUBSAMPLE_FRACTION = 0.8
_CELLS_PER_RUN = 50_000
_MIN_CELLS_PER_DATASET, _MAX_CELLS_PER_DATASET = 200, 1500
# All runs draw from one pool that is held in memory, so that memory does not grow with the number of cells.
POOL_RUNS = 4


def get_default_cells_per_dataset(n_datasets: int) -> int:
    """Return the maximum number of cells that a run draws from each dataset."""
    return int(np.clip(_CELLS_PER_RUN // n_datasets, _MIN_CELLS_PER_DATASET, _MAX_CELLS_PER_DATASET))


class Strata:
    """The cells of each sample within each dataset."""

    def __init__(self, datasets: Array, samples: Array) -> None:
        n_samples = samples.max() + 1
        labels, self._stratum, self._sizes = np.unique(
            datasets * n_samples + samples, return_inverse=True, return_counts=True
        )
        self._of_dataset = np.split(np.arange(len(labels)), np.flatnonzero(np.diff(labels // n_samples)) + 1)

    def draw_cells(self, limit: int, rng: np.random.Generator, fraction: float = _SUBSAMPLE_FRACTION) -> Array:
        """Return sorted cell indices: at most `fraction` of each sample and `limit` per dataset, even over samples."""
        quotas = (fraction * self._sizes + rng.random(len(self._sizes))).astype(np.int64)  # rounded at random
        for strata in self._of_dataset:
            quotas[strata] = _split_evenly(quotas[strata], limit)
        order = np.argsort(self._stratum + rng.random(len(self._stratum)))
        stops = np.cumsum(self._sizes) - self._sizes + quotas
        return np.sort(order[np.arange(len(order)) < np.repeat(stops, self._sizes)])


def _split_evenly(available: Array, total: int) -> Array:
    """Split `total` into equal quotas, reallocating what exceeds a sample's `available` cells."""
    parts = available.copy()
    for taken, sample in enumerate(np.argsort(available, kind="stable")):
        parts[sample] = min(available[sample], total // (len(parts) - taken))
        total -= parts[sample]
    return parts
