"""Matrix-free PCA of the smoothed data, and out-of-sample projection onto it."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array, Block, as_block
from cytostate._numerics.neighbors import find_nearest_neighbors
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.sparse_matmul import multiply_block, multiply_transposed_block
from cytostate._numerics.svd import compute_principal_rotation, find_leading_subspace, orthonormalize_columns

from .diffusion import diffuse_values
from .graph import AffinityKernel, build_transition_matrix

MAX_LANDMARKS = 50_000  # bounds the size of the stored model, and the cost of projection
_ROUNDS = 3


@dataclass(frozen=True)
class SmoothedEmbedding:
    """The smoothed data are about ``scores @ loadings.T + mean``. Landmarks are training cells."""

    mean: Array
    loadings: Array  # genes x components, orthonormal
    variance: Array
    landmarks: Array  # landmarks x components: unsmoothed scores, for the neighbour search
    smoothed_landmarks: Array  # smoothed scores, without the step that a new cell takes itself


def compute_embedding(
    rows: RowBlocks,
    transition: sparse.csr_array,
    n_steps: int,
    rank: int,
    initial_scores: Array | None,
    rng: np.random.Generator,
    threads: ThreadExecutor,
    *,
    is_kernel_graph: bool,
) -> tuple[Array, SmoothedEmbedding]:
    """Return the PCA scores (cells x rank) of ``transition ** n_steps @ rows``, and their model.

    This is randomized subspace iteration (Halko et al. 2011). With `initial_scores`, the PCA scores of the unsmoothed
    data, one iteration suffices. `is_kernel_graph` states that the graph was built on those scores, so that a new cell
    can take the last diffusion step itself.
    """
    n_cells, n_genes = rows.shape
    backward = as_block(transition.T)

    def smooth_and_center(values: Array) -> Array:
        values = diffuse_values(transition, values, n_steps, threads)
        values -= values.mean(axis=0, dtype=np.float64).astype(np.float32)
        return values

    def rotate_rows(values: Array) -> Array:
        return RowBlocks.from_matrix(values, threads).map_concat(multiply_block, rotation)

    def multiply_transposed(values: Array) -> Array:
        return rows.map_sum(
            multiply_transposed_block, by_row=[diffuse_values(backward, values, n_steps, threads)]
        ).astype(np.float32)

    def apply_gram(basis: Array) -> Array:
        return multiply_transposed(smooth_and_center(rows.map_concat(multiply_block, basis)))

    if initial_scores is None:
        basis = find_leading_subspace(apply_gram, n_genes, rank, rng, _ROUNDS)
    else:
        axes = multiply_transposed(smooth_and_center(initial_scores))
        norms = np.linalg.norm(axes.astype(np.float64), axis=0)  # they decay as the variances do
        basis = orthonormalize_columns(axes / np.where(norms > 0, norms, 1), np.float32)
    mean = multiply_transposed(np.full((n_cells, 1), 1 / n_cells, dtype=np.float32))[:, 0]
    unsmoothed = rows.map_concat(_project_block, basis, mean @ basis)
    last_step = int(is_kernel_graph and n_steps > 1)
    partly_smoothed = diffuse_values(transition, unsmoothed, n_steps - last_step, threads)
    smoothed = diffuse_values(transition, partly_smoothed, last_step, threads)
    rotation, singular_values = compute_principal_rotation(smoothed, basis, min(rank, n_cells - 1))
    landmarks = np.sort(rng.permutation(n_cells)[:MAX_LANDMARKS])
    variance = singular_values**2 / (n_cells - 1)
    model = SmoothedEmbedding(
        mean, basis @ rotation, variance, rotate_rows(unsmoothed[landmarks]), rotate_rows(partly_smoothed[landmarks])
    )
    return rotate_rows(smoothed), model


def project_cells(
    rows: RowBlocks, columns: Array, model: SmoothedEmbedding, kernel: AffinityKernel, threads: ThreadExecutor
) -> Array:
    """Return the scores of new cells, as affinity-weighted means of their nearest landmarks.

    `columns` has the column in `rows` of each of the model's genes, or -1.
    """
    is_matched = columns >= 0
    loadings = model.loadings[is_matched].astype(np.float64)
    # Least squares on the matched genes; mean imputation of the others would shrink all scores.
    pseudoinverse = loadings @ np.linalg.pinv(loadings.T @ loadings, rcond=1e-3, hermitian=True)
    projection = np.zeros((rows.shape[1], pseudoinverse.shape[1]), dtype=np.float32)
    projection[columns[is_matched]] = pseudoinverse
    points = rows.map_concat(_multiply_as_csr, projection) - (model.mean[is_matched] @ pseudoinverse).astype(np.float32)
    # The nearest landmark substitutes for the cell's self-loop.
    kernel = replace(kernel, n_neighbors=kernel.n_neighbors + 1)
    k = min(kernel.max_neighbors + 1, len(model.landmarks))
    neighbors = find_nearest_neighbors(model.landmarks, k, queries=points, threads=threads)
    return multiply_block(
        build_transition_matrix(kernel.compute_affinities(*neighbors, len(model.landmarks))), model.smoothed_landmarks
    )


def _project_block(block: Block, basis: Array, offset: Array) -> Array:
    return multiply_block(block, basis) - offset


def _multiply_as_csr(block: Block, right: Array) -> Array:
    # CSR makes each row's rounding independent of the other rows, which BLAS does not.
    return multiply_block(as_block(block, "csr"), right)
