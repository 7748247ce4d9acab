"""Count marker-based labels per sample."""

import numpy as np

from cytostate._data.container import Groups
from cytostate._errors import InputError
from cytostate._messages import format_items, logger
from cytostate._numerics.blocks import Array


def count_labels(codes: Array, n_labels: int, samples: Groups, markers: Array) -> Array:
    """Return cell counts, shape (n_samples, n_labels), without code -1 (a missing marker value)."""
    size = n_labels + 1
    counts = np.bincount(samples.codes * size + (codes + 1), minlength=len(samples) * size).reshape(-1, size)
    if not counts[:, 1:].any():
        raise InputError(
            f"No cell has a usable value for all of {format_items(markers, 30)}: they are NaN, zero or failed QC. "
            "Pass only the markers that were measured."
        )
    logger.info("Excluded %d cells with a missing marker value.", counts[:, 0].sum())
    return counts[:, 1:]
