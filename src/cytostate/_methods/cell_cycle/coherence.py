"""Circle fit distance (CFD) and inter-octile variation (IOV), with bootstrap confidence intervals."""

import numpy as np

from cytostate._messages import track_progress
from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor

from .embedding import CycleEmbedding
from .factored import compute_signed_axes
from .ring import fit_ring

_N_SECTORS = 16  # two adjacent sectors form an octile, which gives two offset sets of octiles


def measure_coherence(angles: Array, distances: Array, codes: Array, n_sets: int) -> Array:
    """Return CFD and IOV, shape (2, n_sets), from arrays of shape (n_cells,). An empty set gives NaN."""
    sectors = ((angles + np.pi) * (_N_SECTORS / (2 * np.pi))).astype(np.int64) % _N_SECTORS
    counts = np.bincount(codes * _N_SECTORS + sectors, minlength=n_sets * _N_SECTORS).reshape(n_sets, _N_SECTORS)
    sizes = np.where(counts.any(axis=1), counts.sum(axis=1), np.nan)
    octiles = (counts + np.roll(counts, 1, axis=1)).reshape(n_sets, 8, 2)
    iov = octiles.std(axis=1, ddof=1).mean(axis=1) / (sizes / 8)
    return np.stack([np.bincount(codes, distances, n_sets) / sizes, iov])


def bootstrap_coherence(
    embedding: CycleEmbedding,
    codes: Array,
    n_sets: int,
    n_resamples: int,
    ellipse: bool,
    rng: np.random.Generator,
    threads: ThreadExecutor,
) -> Array:
    """Return `measure_coherence` of stratified bootstrap resamples, shape (n_resamples, 2, n_sets).

    Each resample refits the embedding and the ring on the low-rank kernel of `embedding`. Its negative eigenvalues
    are included, because the intervals are too narrow without them.
    """
    order = np.argsort(codes, kind="stable")
    codes, coordinates = codes[order], embedding.coordinates[order]
    sizes = np.bincount(codes)
    offsets, size = (np.cumsum(sizes) - sizes)[codes], sizes[codes]

    def measure_resample(resample_rng: np.random.Generator) -> Array:
        axes = coordinates.take(offsets + (resample_rng.random(len(codes)) * size).astype(np.int64), axis=0)
        axes -= axes.mean(axis=0)
        weights = compute_signed_axes((axes.T @ axes).astype(np.float64) / len(axes), np.sign(embedding.variances))[1]
        points = axes @ weights[:, :2].astype(np.float32)
        return measure_coherence(*fit_ring(points, ellipse=ellipse).project_points(points), codes, n_sets)

    return np.array(
        list(track_progress(threads.run(measure_resample, zip(rng.spawn(n_resamples))), "Bootstrap", n_resamples))
    )


def compute_basic_interval(estimates: Array, resampled: Array) -> Array:
    """Return basic (reverse percentile) 95% bounds that contain `estimates`; small samples bias both measures up."""
    high, low = 2 * estimates - np.quantile(resampled, [0.025, 0.975], axis=0)
    return np.stack([low.clip(0, estimates), np.maximum(high, estimates)])
