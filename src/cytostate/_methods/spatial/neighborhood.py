"""Per-cell statistics of the spatial neighbourhood."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_kernel
from cytostate._numerics.parallel import ThreadExecutor, map_by_task_size

from .knn import MIN_CELLS_FOR_THREADING, KnnIndex, NeighborChunk
from .marks import Marks


def compute_neighborhood_fractions(
    points: Array, cells: Array, labels: Marks, k: int, executor: ThreadExecutor
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield cell indices, label fractions and majority labels for each chunk of `cells`.

    `points` has shape (n_points, 2). The fractions, of shape (chunk_size, n_classes), are taken over each cell and its
    `k` nearest neighbours.
    """
    if len(cells) == 1:
        return iter([(cells, np.eye(labels.n_columns)[labels.values], labels.values)])
    knn_index = KnnIndex.from_points(points, cells, cells)
    cells, codes, k = cells[knn_index.queries.order], labels.values[knn_index.queries.order], min(k, len(cells) - 1)

    def count_chunk_votes(chunk: NeighborChunk) -> tuple[Array, Array, Array]:
        query_codes = codes[chunk.queries]
        votes = np.zeros((len(query_codes), labels.n_columns), dtype=np.int32)
        majority_codes = _count_votes(query_codes, codes, chunk.neighbors, votes)
        return cells[chunk.queries], votes / np.float32(k + 1), majority_codes

    return knn_index.map_chunks(count_chunk_votes, k, executor)


def compute_nearest_distances(
    points: Array, samples: Sequence[Array], is_target: Array, executor: ThreadExecutor
) -> Array:
    """Return the distance of each of `points` (n_points, 2) to the nearest other target in its sample, or NaN."""
    distances = np.full(len(points), np.nan)

    def measure_sample(sample: int, sample_executor: ThreadExecutor) -> None:
        cells = samples[sample]
        targets = cells[is_target[cells]]
        if len(targets) == 1:
            others = cells[cells != targets[0]]
            distances[others] = np.linalg.norm(points[others] - points[targets], axis=1)
        elif len(targets):
            knn_index = KnnIndex.from_points(points, cells, targets)
            chunk_distances = list(knn_index.map_chunks(lambda chunk: chunk.nearest, 1, sample_executor))
            distances[cells[knn_index.queries.order]] = np.concatenate(chunk_distances)

    map_by_task_size(measure_sample, [len(cells) > MIN_CELLS_FOR_THREADING for cells in samples], executor, "Samples")
    return distances


@jit_kernel
def _count_votes(query_codes: Array, codes: Array, neighbors: Array, votes: Array) -> Array:
    """Count labels into `votes` (n_queries, n_classes) and return the majority codes; a tie favours the query."""
    majority_codes = np.empty(len(query_codes), dtype=np.uint8)
    for cell in range(len(query_codes)):
        majority_codes[cell] = query_codes[cell]
        votes[cell, query_codes[cell]] = 1
        for rank in range(neighbors.shape[1]):
            votes[cell, codes[neighbors[cell, rank]]] += 1
        for label in range(votes.shape[1]):
            if votes[cell, label] > votes[cell, majority_codes[cell]]:
                majority_codes[cell] = label
    return majority_codes


def build_neighbor_graph(
    points: Array, samples: Sequence[Array], is_query: Array, is_target: Array, k: int, executor: ThreadExecutor
) -> sparse.csr_array:
    """Return the float32 matrix (n_points, n_points) that averages over each query's `k` nearest other targets.

    Neighbours come from the query's own sample. The row of a point without neighbours is empty.
    """
    neighbors, n_neighbors = np.full((len(points), k), -1, dtype=np.int32), np.zeros(len(points), dtype=np.int64)

    def search_sample(sample: int, sample_executor: ThreadExecutor) -> None:
        queries, targets = (samples[sample][mask[samples[sample]]] for mask in (is_query, is_target))
        if len(queries) == 0 or len(targets) < 2:
            return
        knn_index = KnnIndex.from_points(points, queries, targets)
        n_neighbors[queries] = sample_k = min(k, knn_index.max_neighbors)
        queries, targets = queries[knn_index.queries.order], targets[knn_index.targets.order]
        for chunk in knn_index.map_chunks(lambda chunk: chunk, sample_k, sample_executor):
            neighbors[queries[chunk.queries], :sample_k] = targets[chunk.neighbors]

    map_by_task_size(search_sample, [len(cells) > MIN_CELLS_FOR_THREADING for cells in samples], executor, "Samples")
    weights = np.repeat(1 / np.maximum(n_neighbors, 1).astype(np.float32), n_neighbors)
    return sparse.csr_array(
        (weights, neighbors[neighbors >= 0], np.append(0, np.cumsum(n_neighbors))), (len(points),) * 2
    )
