"""Initialisation of LDA from varimax-rotated singular vectors of the token matrix (Rohe and Zeng 2023)."""

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.row_blocks import RowBlocks, State
from cytostate._numerics.svd import compute_subspace_svd, round_up_rank

from .batches import correct_underdetection, count_batch_tokens
from .kernels import GeneMatrix, compute_gene_totals, multiply_transposed_tokens
from .tokens import Tokens, get_cell_totals

_SVD_ITERATIONS = 10  # the singular values of weak topics, as in ATAC data, are close to those of noise
_MAX_VARIMAX_CELLS = 20_000
_VARIMAX_ITERATIONS = 30
_UNIFORM_FRACTION = 0.02  # of each cell's tokens, since multiplicative updates cannot leave 0


class TopicInitializer:
    """Initial values for fits of one token matrix. Fits with a similar number of topics reuse its SVD."""

    def __init__(self, tokens: RowBlocks, batches: Array | None = None) -> None:
        if batches is not None:
            tokens = correct_underdetection(tokens, batches, count_batch_tokens(tokens, batches, batches.max() + 1))
        self._tokens = tokens
        self._cell_scale = _compute_scale_factors(tokens.map_concat(get_cell_totals))
        self._gene_scale = _compute_scale_factors(tokens.map_sum(compute_gene_totals))
        self._svd_by_rank: dict[int, tuple[Array, Array, Array]] = {}

    def initialize_topics(self, n_topics: int, rng: np.random.Generator) -> tuple[State, Array]:
        """Return the initial cell counts, as the state of `run_em_iteration`, and (n_genes, n_topics) gene counts."""
        rank = round_up_rank(n_topics)
        if rank not in self._svd_by_rank:
            self._svd_by_rank = {rank: self._compute_svd(rank, rng)}
        scores, loadings, singular_values = (part[..., :n_topics] for part in self._svd_by_rank[rank])
        whitening = np.diag(1 / singular_values).astype(np.float32)
        rotation = whitening @ _fit_varimax(scores @ whitening)
        # If the rank is below n_topics, the remaining topics start from the uniform fraction and the noise.
        coefficients = np.zeros((len(loadings), n_topics), dtype=np.float32)
        coefficients[:, : len(whitening)] = (loadings * self._gene_scale) @ rotation
        state, gene_counts = self._tokens.map_with_state(
            _initialize_block, None, GeneMatrix(coefficients), by_row=[self._cell_scale]
        )
        # Without noise, surplus topics converge to near duplicates.
        noise = rng.standard_exponential(gene_counts.shape, dtype=np.float32)
        return state, gene_counts.astype(np.float32) * noise

    def _compute_svd(self, rank: int, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Return the scores of a subsample of the cells, the loadings and the singular values."""
        tokens, cell_scale, gene_scale = self._tokens, self._cell_scale, self._gene_scale
        n_cells, n_genes = tokens.shape
        is_sampled = np.zeros(n_cells, dtype=bool)
        is_sampled[rng.choice(n_cells, min(n_cells, _MAX_VARIMAX_CELLS), replace=False)] = True

        def project_cells(basis: Array) -> Array:
            return tokens.map_concat(_project_block, GeneMatrix(basis * gene_scale), by_row=[cell_scale, is_sampled])

        def multiply_gram(basis: Array) -> Array:
            product = tokens.map_sum(_multiply_block_gram, GeneMatrix(basis * gene_scale), by_row=[cell_scale])
            product = product.astype(np.float32) * gene_scale
            # A spectral shift that centres the trailing eigenvalues on 0 about doubles the rate of convergence.
            quotients = np.einsum("ij,ij->j", basis, product) / np.einsum("ij,ij->j", basis, basis)
            return product - quotients.min() / 2 * basis

        return compute_subspace_svd(project_cells, multiply_gram, n_genes, rank, rng, n_rounds=_SVD_ITERATIONS)


def _compute_scale_factors(totals: Array) -> Array:
    """Return the regularised inverse square roots of row or column sums, as a float32 column."""
    return (1 / np.sqrt(totals + totals.mean() / 2)).astype(np.float32)[:, None]


def _fit_varimax(scores: Array) -> Array:
    """Return the varimax rotation of orthonormal columns, scaled to positive skew and a positive part of mean 1."""
    rotation = np.eye(scores.shape[1], dtype=np.float32)
    rotated = scores
    for _ in range(_VARIMAX_ITERATIONS):
        left, _, right = np.linalg.svd(scores.T @ (rotated * (rotated * rotated - np.float32(1 / len(scores)))))
        rotation = left @ right
        rotated = scores @ rotation
    signs = np.where((rotated * rotated * rotated).sum(axis=0) < 0, np.float32(-1), np.float32(1))
    return rotation * signs / np.maximum(rotated * signs, 0).mean(axis=0)


def _project_block(tokens: Tokens, cell_scale: Array, is_sampled: Array, basis: GeneMatrix) -> Array:
    return (basis.multiply_tokens(tokens) * cell_scale)[is_sampled]


def _multiply_block_gram(tokens: Tokens, cell_scale: Array, basis: GeneMatrix) -> Array:
    return multiply_transposed_tokens(tokens, basis.multiply_tokens(tokens) * cell_scale**2)


def _initialize_block(
    tokens: Tokens, _: None, cell_scale: Array, coefficients: GeneMatrix
) -> tuple[tuple[Array, Array], Array]:
    theta = np.maximum(coefficients.multiply_tokens(tokens) * cell_scale, 0) + np.float32(1e-12)
    theta = (theta / theta.sum(axis=1, keepdims=True) + _UNIFORM_FRACTION / theta.shape[1]) / (1 + _UNIFORM_FRACTION)
    counts = theta * tokens.totals.astype(np.float32)[:, None]
    return (counts, counts), multiply_transposed_tokens(tokens, theta)
