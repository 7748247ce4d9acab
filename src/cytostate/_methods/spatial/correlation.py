"""The correlation between a cell's marks and those of its k-th nearest neighbour."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

import numpy as np

from cytostate._messages import track_progress
from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_kernel
from cytostate._numerics.parallel import ThreadExecutor

from .knn import KnnIndex, NeighborChunk
from .marks import Marks, iter_permutations

_BYTES_PER_BATCH, _MAX_BATCH_SIZE = 2**26, 32  # one kNN search serves a batch of permutations


def compute_neighbor_correlation(
    knn_index: KnnIndex,
    source: Marks,
    target: Marks,
    k: int,
    n_permutations: int,
    rng: np.random.Generator,
    executor: ThreadExecutor,
) -> tuple[Array, Array]:
    """Return the mean neighbour distance, shape (k,), and Pearson's r between marks at each neighbour rank.

    r has shape (1 + n_permutations, n_source, n_target, k), with the observed marks first. It is NaN where either
    variable is constant. See Gaglia et al. 2022, Nat Cell Biol 24:316.
    """
    is_symmetric, is_categorical = target is source, source.is_categorical and target.is_categorical

    def reorder_marks(marks: Marks, order: Array) -> Marks:
        return marks.select_cells(order) if is_categorical else marks.select_cells(order).center_columns()

    source = reorder_marks(source, knn_index.queries.order)
    target = source if is_symmetric else reorder_marks(target, knn_index.targets.order)
    permutations = iter_permutations(source, target, n_permutations, rng)
    bytes_per_permutation = source.values.nbytes + target.values.nbytes + 64 * source.n_columns * target.n_columns * k
    batch_size = int(np.clip(_BYTES_PER_BATCH // bytes_per_permutation, 1, _MAX_BATCH_SIZE))
    correlations = []
    starts = range(0, n_permutations + 1, batch_size)
    for _ in track_progress(starts, "Permutations") if n_permutations else starts:
        batch = list(islice(permutations, batch_size))
        distances, sums = compute_rank_sums(knn_index, batch, k, executor)
        correlations += [
            _compute_pearson(permutation_sums, marks) for permutation_sums, (marks, _) in zip(sums, batch, strict=True)
        ]
    return distances, np.array(correlations)


def compute_rank_sums(
    knn_index: KnnIndex, permutations: Sequence[tuple[Marks, Marks]], k: int, executor: ThreadExecutor
) -> tuple[Array, Array]:
    """Return the mean neighbour distance, shape (k,), and the sufficient statistics of the correlation.

    Categorical marks give pair counts of shape (len(permutations), n_source, k, n_target). Numeric marks give
    cross-products, with two more rows on axis 1 for the sums and sums of squares of the targets.
    """
    chunks = knn_index.map_chunks(partial(_compute_chunk_sums, permutations), k, executor)
    distances, sums = next(chunks)
    for chunk_distances, chunk_sums in chunks:
        distances += chunk_distances
        sums += chunk_sums
    return distances / len(knn_index.self_indices), sums


def _compute_chunk_sums(permutations: Sequence[tuple[Marks, Marks]], chunk: NeighborChunk) -> tuple[Array, Array]:
    (source, target), k = permutations[0], len(chunk.distance_sums)
    sums: Array
    if source.is_categorical:
        sums = np.zeros((len(permutations), source.n_columns, k, target.n_columns), dtype=np.int64)
    else:
        sums = np.zeros((len(permutations), source.n_columns + 2, k, target.n_columns))
    accumulate = _count_pairs if source.is_categorical else _add_products
    for permutation_sums, (source, target) in zip(sums, permutations, strict=True):
        accumulate(source.values[chunk.queries], target.values, chunk.neighbors, permutation_sums)
    return chunk.distance_sums, sums


def _add_products(source: Array, target: Array, neighbors: Array, sums: Array) -> None:
    weights = np.vstack([source.T, np.ones(len(source))])
    step = max(2**17 // (len(source) * target.shape[1]), 1)
    for start in range(0, neighbors.shape[1], step):
        ranks = slice(start, start + step)
        values = target.take(neighbors[:, ranks], axis=0).reshape(len(source), -1)
        sums[:-1, ranks] = (weights @ values).reshape(len(weights), -1, target.shape[1])
        sums[-1, ranks] = (weights[-1] @ np.square(values, out=values)).reshape(-1, target.shape[1])


def _compute_pearson(sums: Array, source: Marks) -> Array:
    n_cells = len(source.values)
    if source.is_categorical:
        products = sums / n_cells
        y_mean = y_square = sums.sum(axis=0) / n_cells
        x_mean = x_square = sums[:, :1].sum(axis=2, keepdims=True) / n_cells
    else:
        products, (y_mean, y_square) = sums[:-2] / n_cells, sums[-2:] / n_cells
        x_mean, x_square = np.zeros(1), np.square(source.values).mean(axis=0)[:, None, None]
    y_variance = y_square - y_mean**2
    variances = (x_square - x_mean**2) * np.where(y_variance > 1e-12 * y_square, y_variance, 0)
    return ((products - x_mean * y_mean) / np.sqrt(np.where(variances > 0, variances, np.nan))).transpose(0, 2, 1)


@jit_kernel
def _count_pairs(source: Array, target: Array, neighbors: Array, counts: Array) -> None:
    for query in range(len(source)):
        class_counts = counts[source[query]]
        for rank in range(neighbors.shape[1]):
            class_counts[rank, target[neighbors[query, rank]]] += 1
