"""The graph of cells: an adaptive kernel on nearest neighbours, within and between batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array, as_block
from cytostate._numerics.moments import scale_block
from cytostate._numerics.parallel import ThreadExecutor

from .search import Neighbors, search_neighbors

_MIN_AFFINITY = 1e-4


@dataclass(frozen=True)
class AffinityKernel:
    """The alpha-decay kernel, with an adaptive bandwidth."""

    n_neighbors: int  # the neighbour whose distance is a cell's bandwidth
    max_neighbors: int
    decay: float | None

    def compute_affinities(self, indices: Array, distances: Array, n_points: int) -> sparse.csr_array:
        """Return queries x points affinities, from neighbour `indices` and `distances` (queries x k)."""
        n_queries, k = indices.shape
        if self.decay is None:
            weights = np.broadcast_to(np.arange(k) < self.n_neighbors, indices.shape).astype(np.float64)
        else:
            bandwidth = distances[:, [min(self.n_neighbors, k) - 1]]
            with np.errstate(all="ignore"):  # among duplicate cells the bandwidth is 0
                weights = np.where(distances > 0, np.exp(-((distances / bandwidth) ** self.decay)), 1.0)
        is_edge = weights >= _MIN_AFFINITY
        indptr = np.append(0, np.cumsum(is_edge.sum(axis=1)))
        return sparse.csr_array((weights[is_edge], indices[is_edge], indptr), shape=(n_queries, n_points))


def build_cell_graph(points: Array, kernel: AffinityKernel, threads: ThreadExecutor) -> sparse.csr_array:
    """Return symmetric affinities between `points`, with 1 on the diagonal."""
    internal, _ = search_neighbors(points, points[:0], kernel.max_neighbors, threads)
    return _symmetrize_affinities(internal, kernel)


def build_batch_graph(
    points: Array,
    batches: Sequence[Array],
    kernel: AffinityKernel,
    threads: ThreadExecutor,
    *,
    beta: float,
    theta: float,
) -> sparse.csr_array:
    """Return the MNN kernel: a cell's edges to each other batch sum to at most `beta` times its internal degree."""
    order = np.concatenate(batches)
    within, between = [], []
    for members, stop in zip(batches, np.cumsum([len(members) for members in batches]), strict=True):
        others = np.r_[: stop - len(members), stop : len(order)]
        internal, external = search_neighbors(points[members], points[order[others]], kernel.max_neighbors, threads)
        within.append(_symmetrize_affinities(internal, kernel))
        between.append((stop - len(members), others, kernel.compute_affinities(*external, len(members))))
    internal_degree = np.concatenate([block.sum(axis=1) for block in within])
    columns = []
    for block, (start, others, edges) in zip(within, between, strict=True):
        edges = sparse.diags_array(beta * np.minimum(1, internal_degree[others] / edges.sum(axis=1))) @ edges
        columns.append(sparse.vstack([edges[:start], block, edges[start:]], format="csr"))
    graph = sparse.hstack(columns, format="csr")
    graph = theta * graph.minimum(graph.T) + (1 - theta) * graph.maximum(graph.T)
    inverse_order = np.argsort(order)
    return graph[inverse_order][:, inverse_order]


def add_self_loops(graph: sparse.csr_array) -> sparse.csr_array:
    """Symmetrize a user-supplied graph, and give each cell without a self-loop one of its maximum edge weight."""
    graph = (graph + graph.T) / 2
    max_weight = graph.max(axis=1).toarray().ravel()
    return graph + sparse.diags_array(np.where(graph.diagonal() > 0, 0, np.where(max_weight > 0, max_weight, 1)))


def build_transition_matrix(graph: sparse.csr_array) -> sparse.csr_array:
    """Normalize each row of `graph` to sum to 1."""
    return as_block(scale_block(graph.tocsr(), 1 / graph.sum(axis=1)))


def _symmetrize_affinities(neighbors: Neighbors, kernel: AffinityKernel) -> sparse.csr_array:
    n_points = len(neighbors[0])
    loops = sparse.eye_array(n_points, format="csr")
    if n_points == 1:
        return loops
    directed = kernel.compute_affinities(*neighbors, n_points)
    return (directed + directed.T) / 2 + loops
