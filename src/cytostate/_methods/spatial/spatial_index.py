"""A sparse spatial index of 2-D points: horizontal bands, each sorted by x."""

from typing import Any, NamedTuple

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_kernel

_SAMPLE_SIZE, _N_PROBES, _NEIGHBOR_RANK = 1024, 64, 4
_EXPECTED_NEIGHBORS = 2.535  # Poisson mean within the lower quartile of the fourth-neighbour distance


class BandIndex(NamedTuple):
    """Points sorted by band and then by x, and the non-empty bands."""

    order: Array  # (n_points,) the input row of each point
    x: Array
    y: Array
    starts: Array  # (n_bands + 1,) offsets of the bands
    low: Array  # (n_bands,) the minimum y of each band
    high: Array


def build_band_index(points: Array, height: float, *, group_duplicates: bool = False) -> BandIndex:
    """Index `points` (n_points, 2) in bands of the given `height`; `group_duplicates` makes equal points adjacent."""
    x, y = np.ascontiguousarray(points.T)
    band = ((y - y.min()) / height).clip(max=2.0**62)
    band = band.astype(np.min_scalar_type(int(band.max())))  # NumPy sorts short integers in linear time
    order = np.argsort(x + 1j * y if group_duplicates else x)
    band = band.take(order)
    band_order = np.argsort(band, kind="stable")
    order, band = order.take(band_order), band.take(band_order)
    x, y = x.take(order), y.take(order)
    starts = np.append(0, np.flatnonzero(band[1:] != band[:-1]) + 1)
    return BandIndex(
        order, x, y, np.append(starts, len(x)), np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)
    )


def estimate_cell_spacing(points: Array) -> float:
    """Estimate 1 / sqrt(local density) of `points` (n_points, 2), ignoring empty regions."""
    sample = np.unique(_subsample_evenly(points, _SAMPLE_SIZE) @ [1, 1j])
    if len(sample) < 2:
        return 1.0
    rank = min(_NEIGHBOR_RANK, len(sample) - 1)
    differences = _subsample_evenly(sample, _N_PROBES)[:, None] - sample
    squared_distances = np.sort(np.partition(differences.real**2 + differences.imag**2, rank, axis=1)[:, rank])
    # Use the lower quartile, because bands that are too thin cost less than bands that are too thick.
    return (
        float(
            np.sqrt(
                np.pi * squared_distances[len(squared_distances) // 4] / _EXPECTED_NEIGHBORS * len(sample) / len(points)
            )
        )
        or 1.0
    )


def _subsample_evenly(values: Array, n: int) -> Array:
    """Return `n` entries at golden-ratio steps, which avoids aliasing with periodic input."""
    return values if len(values) <= n else values[(np.arange(n) * 0.6180339887498949 % 1 * len(values)).astype(int)]


@jit_kernel
def search_sorted(values: Array, start: Any, stop: int, bound: float) -> int:
    """Return the first index in the sorted `values[start:stop]` whose value is at least `bound`, else `stop`."""
    size = stop - start
    while size > 1:
        half = size >> 1
        start += half * (values[np.uint64(start + half - 1)] < bound)
        size -= half
    return start + (size == 1 and values[np.uint64(start)] < bound)


@jit_kernel
def find_ranges_near_box(
    index: BandIndex, left: float, right: float, bottom: float, top: float, radius: float, min_y: float, ranges: Array
) -> int:
    """Write index ranges that cover all points within `radius` of a box, and return their count.

    `ranges` has shape (n_bands, 2). Bands entirely below `min_y` are skipped.
    """
    radius += 1e-9 * radius + 1e-15 * (abs(left) + abs(bottom)) + 1e-150  # rounding margin
    n_bands, n_ranges = len(index.low), 0
    for band in range(search_sorted(index.high, np.int64(0), n_bands, max(bottom - radius, min_y)), n_bands):
        gap = max(index.low[band] - top, bottom - index.high[band], 0.0)
        if index.low[band] - top > radius:
            break
        chord = np.sqrt(max(radius * radius - gap * gap, 0.0))
        start, stop = index.starts[band], index.starts[band + 1]
        ranges[n_ranges, 0] = search_sorted(index.x, start, stop, left - chord)
        ranges[n_ranges, 1] = search_sorted(index.x, start, stop, right + chord)
        n_ranges += 1
    return n_ranges
