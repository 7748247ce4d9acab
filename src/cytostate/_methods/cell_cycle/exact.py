"""Classical MDS of the absolute form by block Lanczos (Golub and Underwood 1977), in linear memory."""

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor

from .profiles import compute_absolute_kernel, multiply_centered_kernel

N_AXES = 12
_BLOCK_SIZE = 8
_MAX_DENSE_CELLS = 200
_MAX_ITERATIONS = 20
_TOLERANCE = np.array([1e-6, 1e-6, 1e-2])  # the third axis is only a diagnostic


def compute_exact_mds(profiles: Array, threads: ThreadExecutor) -> tuple[Array, Array]:
    """Return coordinates (n_cells, N_AXES) and eigenvalues per cell, from unit profiles (n_cells, n_markers)."""
    n_cells = len(profiles)
    if n_cells <= _MAX_DENSE_CELLS:
        values, vectors = compute_leading_eigenpairs(multiply_centered_kernel(profiles, np.eye(n_cells), threads))
    else:
        values, vectors = _run_block_lanczos(profiles, threads)
    return vectors * np.sqrt(np.abs(values)), values / n_cells


def compute_leading_eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """Return up to `N_AXES` eigenvalues and eigenvectors of a matrix that is symmetric up to rounding.

    The kernel is indefinite. The three algebraically largest come first, then the others by absolute value.
    """
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    order = np.append([-1, -2, -3], np.argsort(-np.abs(values[:-3])))[:N_AXES]
    return values[order], vectors[:, order]


def _run_block_lanczos(profiles: Array, threads: ThreadExecutor) -> tuple[Array, Array]:
    n_cells = len(profiles)
    # Initializing with kernel columns saves one iteration over random vectors.
    block = compute_absolute_kernel(profiles, profiles[:: n_cells // _BLOCK_SIZE][:_BLOCK_SIZE]).astype(np.float64)
    block -= block.mean(axis=0)
    basis = images = np.empty((n_cells, 0))
    for _ in range(_MAX_ITERATIONS):
        for _ in range(2):
            block = np.linalg.qr(block - basis @ (basis.T @ block))[0]
        basis = np.hstack([basis, block])
        block = multiply_centered_kernel(profiles, block, threads)
        images = np.hstack([images, block])
        values, rotation = compute_leading_eigenpairs(basis.T @ images)
        residuals = images @ rotation[:, :3] - basis @ (rotation[:, :3] * values[:3])
        if (np.linalg.norm(residuals, axis=0) <= _TOLERANCE * abs(values[0])).all():
            break
    return values, basis @ rotation
