"""Statistics of the landmarks' k-nearest-neighbour graph: outliers, diffusion extrema and continuity."""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csgraph

from cytostate._numerics.blocks import Array
from cytostate._numerics.neighbors import find_nearest_neighbors

N_NEIGHBORS = 15
_MIN_CORE_FRACTION = 0.02
_MAX_OUTLIER_FRACTION = 0.05
_MAX_CONTINUITY_CELLS = 500
_FIEDLER_WEIGHT = 6  # an elongated continuum also has a small Fiedler value
_MAX_ITERATIONS = 500


def build_knn_graph(neighbors: Array) -> sparse.csr_array:
    """Build the directed adjacency matrix from (n_points, n_neighbors) neighbour indices."""
    n, k = neighbors.shape
    return sparse.csr_array((np.ones(n * k), neighbors.flatten(), np.arange(n + 1) * k), shape=(n, n))


def find_outliers(neighbors: Array, distances: Array) -> Array:
    """Return a mask of the points that are unreachable from every large strongly connected component.

    The mask is all False if it would select more than `_MAX_OUTLIER_FRACTION` of the points.
    """
    graph = build_knn_graph(neighbors)
    labels = csgraph.connected_components(graph, connection="strong")[1]
    sizes = np.bincount(labels)
    is_reachable = np.zeros(len(labels), dtype=bool)
    for core in np.flatnonzero(sizes >= _MIN_CORE_FRACTION * len(labels)):
        is_reachable[csgraph.breadth_first_order(graph, np.argmax(labels == core), return_predecessors=False)] = True
    mean_distances = distances.mean(axis=1)
    is_boundary = is_reachable[neighbors].all(axis=1) & (mean_distances < 1.5 * np.median(mean_distances))
    outliers = ~(is_reachable | is_boundary)
    return outliers if outliers.mean() <= _MAX_OUTLIER_FRACTION else np.zeros_like(outliers)


def build_connected_graph(points: Array, neighbors: Array) -> sparse.csr_array:
    """Build the symmetric neighbour graph, and connect its components by their shortest edges."""
    graph = build_knn_graph(neighbors)
    labels = csgraph.connected_components(graph, directed=False)[1]
    is_connected = labels == 0
    while not is_connected.all():
        inside, outside = np.flatnonzero(is_connected), np.flatnonzero(~is_connected)
        nearest, distances = (
            result[:, 0] for result in find_nearest_neighbors(points[inside], 1, queries=points[outside])
        )
        in_component = labels == labels[outside[distances.argmin()]]
        links = np.argsort(np.where(in_component[outside], distances, np.inf))[: min(N_NEIGHBORS, in_component.sum())]
        graph = graph + sparse.csr_array((np.ones(len(links)), (outside[links], inside[nearest[links]])), graph.shape)
        is_connected |= in_component
    return (graph + graph.T) / 2


def find_diffusion_extrema(points: Array, graph: sparse.csr_array, k: int, tolerance: float = 0.05) -> Array:
    """Return the indices of `k` diffusion extrema (Venkat et al. 2025). The result is nested in `k`.

    The first maximises the absolute Fiedler vector. Each later one maximises the lowest eigenvector of the Laplacian
    with Dirichlet boundary conditions at the previous extrema.
    """
    laplacian = sparse.csr_array(sparse.diags_array(graph.sum(axis=1)) - graph)
    centred = points - points.mean(axis=0, dtype=np.float64)
    first_axis = np.linalg.eigh(centred.T @ centred)[1][:, -1]
    extrema = [int(np.abs(_compute_lowest_eigenvector(laplacian, centred @ first_axis, [], tolerance)).argmax())]
    eigenvector = np.ones(len(points))
    while len(extrema) < k:
        eigenvector = _compute_lowest_eigenvector(laplacian, eigenvector, extrema, tolerance)
        extrema.append(int(np.abs(eigenvector).argmax()))
    return np.array(extrema)


def compute_continuity(points: Array, k: int) -> float:
    """Return a ratio of graph Laplacian eigenvalues for (n_points, k - 1) `points`.

    It is near 0 if the graph is nearly disconnected or has more than `k` clusters, and above 0.1 in a filled simplex.
    """
    points = points[:_MAX_CONTINUITY_CELLS]
    graph = build_knn_graph(find_nearest_neighbors(points, min(10, len(points) - 1))[0]).toarray()
    spectrum = linalg.eigvalsh(csgraph.laplacian(graph + graph.T, normed=True))
    last = len(spectrum) - 1
    min_eigenvalue = min(spectrum[min(k, last)], _FIEDLER_WEIGHT * spectrum[1])
    return float(max(min_eigenvalue, 0) / max(spectrum[min(5 * k - 1, last)], 1e-9))


def _compute_lowest_eigenvector(
    laplacian: sparse.csr_array, initial: Array, zero_indices: list[int], tolerance: float
) -> Array:
    """Run single-vector LOBPCG (Knyazev 2001), constrained to 0 at `zero_indices` or, if there are none, to mean 0."""

    def apply_constraint(vector: Array) -> Array:
        vector[zero_indices] = 0
        return vector if zero_indices else vector - vector.mean()

    inverse_degree = 1 / laplacian.diagonal()
    # Rows: the eigenvector, the preconditioned residual and the last step; `products` is `laplacian @ basis`.
    basis, products = np.zeros((2, 3, len(initial)))
    basis[0] = apply_constraint(initial.copy())
    basis[0] /= np.linalg.norm(basis[0])
    products[0] = apply_constraint(laplacian @ basis[0])
    for _ in range(_MAX_ITERATIONS):
        value = basis[0] @ products[0]
        residual = products[0] - value * basis[0]
        residual_norm = np.linalg.norm(residual)
        if residual_norm <= tolerance * value:
            break
        basis[1] = apply_constraint(residual * inverse_degree / residual_norm)
        products[1] = apply_constraint(laplacian @ basis[1])
        eigenvalues, axes = np.linalg.eigh(basis @ basis.T)
        whitening = axes[:, eigenvalues > 1e-13] / np.sqrt(eigenvalues[eigenvalues > 1e-13])
        coefficients = whitening @ np.linalg.eigh(whitening.T @ (basis @ products.T) @ whitening)[1][:, 0]
        update = np.array([coefficients, np.append(0, coefficients[1:]) / (np.linalg.norm(coefficients[1:]) + 1e-300)])
        basis[::2], products[::2] = update @ basis, update @ products
    return basis[0]
