"""Least-squares weights of observations on fixed loadings, with standardised genes."""

from dataclasses import dataclass, replace

import numpy as np

from cytostate._numerics.blocks import Array, Block
from cytostate._numerics.constrained_lstsq import solve_constrained
from cytostate._numerics.matching import normalize_columns
from cytostate._numerics.moments import (
    compute_column_moments,
    compute_row_sums,
    get_stored_values,
    normalize_total,
    with_values,
)
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.sparse_matmul import multiply_block

_UNIT_SELECTION_ROW_COUNT = 2000


@dataclass(frozen=True)
class LinearModel:
    """Standardised expression ~ ``weights @ basis.T``. The field names are stored keys.

    A signed model uses centred log1p counts per 10,000. An unsigned one uses counts per 10,000 and weights >= 0.
    """

    signed: bool
    basis: Array  # (n_genes, n_components), columns of unit norm
    mean: Array  # (n_genes,)
    inverse_sd: Array  # (n_genes,); 0 for a constant gene


def fit_linear_model(counts: RowBlocks, columns: Array, loadings: Array, *, signed: bool) -> LinearModel:
    """Estimate the gene means and standard deviations of `counts`, and standardise `loadings`.

    `columns` is (n_genes,) int, each gene's column in `counts` or -1; `loadings` is (n_genes, n_components).
    """
    moments = compute_column_moments(counts.apply(_normalize_block, signed))
    sd = np.where(columns >= 0, np.sqrt(moments.variance[columns]), 0)
    inverse_sd = 1 / np.where(sd > 1e-6 * moments.mean[columns], sd, np.inf)
    model = LinearModel(
        signed, normalize_columns(loadings * (inverse_sd > 0)[:, None]), signed * moments.mean[columns], inverse_sd
    )
    if signed:
        return model
    # Published loadings are in units of expression or of standard deviations: select the unit with the smaller error.
    candidates = model, replace(model, basis=normalize_columns(loadings * inverse_sd[:, None]))
    row_indices = np.unique(np.linspace(0, counts.shape[0] - 1, _UNIT_SELECTION_ROW_COUNT).astype(np.int64))
    subsample = RowBlocks.from_matrix(counts.take(row_indices), layout="csr")
    return min(candidates, key=lambda candidate: apply_linear_model(candidate, subsample, columns)[1].mean())


def apply_linear_model(model: LinearModel, counts: RowBlocks, columns: Array) -> tuple[Array, Array]:
    """Return (n_obs, n_components) float32 weights and the (n_obs,) unexplained fraction of the sum of squares."""
    is_matched = columns >= 0
    basis, mean, inverse_sd = model.basis[is_matched], model.mean[is_matched], model.inverse_sd[is_matched]
    # One product with the sparse block gives the targets and the cross term of the centred norm.
    multipliers = np.zeros((counts.shape[1], basis.shape[1] + 1))
    multipliers[columns[is_matched]] = np.column_stack([basis, mean * inverse_sd]) * inverse_sd[:, None]
    precision = np.zeros((counts.shape[1], 1))
    precision[columns[is_matched], 0] = inverse_sd**2
    offset = mean @ multipliers[columns[is_matched]]
    return counts.map_concat(_solve_block, model.signed, basis.T @ basis, multipliers, precision, offset)


def _solve_block(
    block: Block, signed: bool, gram: Array, multipliers: Array, precision: Array, offset: Array
) -> tuple[Array, Array]:
    values = _normalize_block(block, signed)
    products = multiply_block(values, multipliers)
    targets = products[:, :-1] - offset[:-1]
    squares = multiply_block(with_values(values, get_stored_values(values) ** 2), precision)[:, 0]
    squared_norms = squares - 2 * products[:, -1] + offset[-1]
    weights = targets @ np.linalg.pinv(gram, rcond=1e-8) if signed else solve_constrained(gram, targets, "nonnegative")
    weights[compute_row_sums(block) == 0] = 0
    explained = (weights * targets).sum(axis=1) / np.where(squared_norms > 0, squared_norms, np.inf)
    return weights.astype(np.float32), np.clip(1 - explained, 0, 1)


def _normalize_block(block: Block, signed: bool) -> Block:
    return normalize_total(block, transform="log1p" if signed else None)
