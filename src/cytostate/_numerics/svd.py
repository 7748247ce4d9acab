"""Randomised SVD by subspace iteration (Halko et al. 2011), of row blocks or of any linear operator."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .blocks import Array, Block
from .moments import compute_column_moments
from .row_blocks import RowBlocks
from .sparse_matmul import multiply_block, multiply_transposed_block


@dataclass(frozen=True)
class Decomposition:
    """A truncated SVD: ``matrix - mean`` is approximately ``scores @ loadings.T``."""

    scores: Array  # rows x rank
    loadings: Array  # columns x rank, orthonormal
    singular_values: Array
    mean: Array


def orthonormalize_columns(vectors: Array, dtype: type | None = None) -> Array:
    """Return an orthonormal basis of the columns, computed from their Gram matrix. Dependent directions are dropped."""
    vectors64 = vectors.astype(np.float64, copy=False)
    values, rotation = np.linalg.eigh(vectors64.T @ vectors64)
    is_independent = values > 1e-13 * values[-1]
    basis = vectors64 @ np.ascontiguousarray((rotation[:, is_independent] / np.sqrt(values[is_independent]))[:, ::-1])
    return basis.astype(dtype or vectors.dtype, copy=False)


def round_up_rank(rank: int, n_extra: int = 10) -> int:
    """Return the largest rank that costs as much as `rank`, since the basis is padded to full SIMD vectors."""
    return rank + -(rank + n_extra) % 16


def find_leading_subspace(
    gram: Callable[[Array], Array], n_cols: int, rank: int, rng: np.random.Generator, n_rounds: int, n_extra: int = 10
) -> Array:
    """Return a float32 orthonormal basis (n_cols, width) that nearly spans the top `rank` right singular vectors.

    The operator A is given as ``gram(V) = A'A V``.
    """
    width = round_up_rank(rank, n_extra) + n_extra
    if width >= n_cols:
        return np.eye(n_cols, dtype=np.float32)
    basis = rng.standard_normal((n_cols, width), dtype=np.float32)
    for _ in range(n_rounds):
        basis = orthonormalize_columns(gram(basis), np.float32)
        if basis.shape[1] == 0:
            break
    return basis


def compute_principal_rotation(projected: Array, basis: Array, rank: int) -> tuple[Array, Array]:
    """Return the rotation that maps `basis` to loadings and ``projected = A basis`` to scores, and the singular values.

    If A has a lower rank than `rank`, there are fewer components. The largest entry of each loading is positive.
    """
    chunks = (projected[start : start + 2**16].astype(np.float64) for start in range(0, len(projected), 2**16))
    values, rotation = np.linalg.eigh(sum(chunk.T @ chunk for chunk in chunks))
    order = np.flatnonzero(values > 1e-11 * values.max(initial=0))[::-1][:rank]
    rotation = rotation[:, order].astype(np.float32)
    axes = rotation.T @ basis.T
    return rotation * np.sign(axes[np.arange(len(order)), np.abs(axes).argmax(axis=1)]), np.sqrt(values[order])


def compute_subspace_svd(
    project: Callable[[Array], Array],
    gram: Callable[[Array], Array],
    n_cols: int,
    rank: int,
    rng: np.random.Generator,
    *,
    n_rounds: int = 4,
    n_extra: int = 10,
) -> tuple[Array, Array, Array]:
    """Return scores, loadings and singular values of an operator A with ``project(V) = A V``, ``gram(V) = A'A V``.

    See `compute_principal_rotation` for the rank and sign conventions.
    """
    basis = find_leading_subspace(gram, n_cols, rank, rng, n_rounds, n_extra)
    projected = project(basis)
    rotation, singular_values = compute_principal_rotation(projected, basis, rank)
    return projected @ rotation, basis @ rotation, singular_values


def compute_truncated_svd(
    rows: RowBlocks, rank: int, rng: np.random.Generator, *, center: bool = True, n_rounds: int = 4
) -> Decomposition:
    """Compute the truncated SVD of row blocks. With `center` it is a PCA; centring is implicit and keeps sparsity."""
    n_cols = rows.shape[1]
    mean = compute_column_moments(rows).mean if center else np.zeros(n_cols)

    def apply_matrix(basis: Array) -> Array:
        return rows.map_concat(multiply_block, basis) - (mean @ basis).astype(np.float32)

    def apply_gram(basis: Array) -> Array:
        return rows.map_sum(_apply_centered_gram, basis, (mean @ basis).astype(np.float32))

    return Decomposition(*compute_subspace_svd(apply_matrix, apply_gram, n_cols, rank, rng, n_rounds=n_rounds), mean)


def _apply_centered_gram(block: Block, basis: Array, shift: Array) -> Array:
    # Centred scores sum to zero over all blocks, so the second product needs no centring.
    return multiply_transposed_block(block, multiply_block(block, basis) - shift)
