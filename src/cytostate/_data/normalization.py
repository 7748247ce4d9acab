"""The normalisation of a matrix that a model was fitted on unchanged, and the conversion of new data to it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from cytostate._errors import ValueScaleError
from cytostate._numerics.blocks import Array, Block, as_block
from cytostate._numerics.moments import (
    compute_column_moments,
    compute_row_sums,
    get_stored_values,
    invert_log_block,
    normalize_total,
    with_values,
)
from cytostate._numerics.row_blocks import RowBlocks

from .backends import open_rows
from .matrix import Matrix, to_linear

LIBRARY_SIZE_COLUMNS = ("total_counts", "n_counts", "nCount_RNA")  # of `.obs`, as scanpy and Seurat name them
_SAMPLED_ROWS = 100
_N_SIZE_FACTORS, _MAX_LIBRARY_SIZE = 12, 10**5
_MAX_LEVEL_RATIO = 4  # single cell types of four real data sets differ from their whole data set by up to 3.9


@dataclass(frozen=True)
class Normalization:
    """How a training matrix was normalised; `None` where unknown. The field names are stored keys."""

    scale: str
    log_base: float | None = None
    target_sum: float | None = None  # the library size after normalisation
    gene_means: Array | None = None  # (n_model_genes,), on the linear scale

    @classmethod
    def from_model(cls, model: Mapping[str, Any]) -> "Normalization":
        """Read the fields from a stored model. Version 0.1 stored only `scale`, and none for `gmdf` on log values."""
        return cls(model.get("scale", "log"), model.get("log_base"), model.get("target_sum"), model.get("gene_means"))


def describe_normalization(matrix: Matrix, columns: Array | slice = slice(None)) -> Normalization:
    """Describe a training matrix, whose `columns` are the genes of the model."""
    if matrix.scale not in ("normalized", "log"):
        return Normalization(matrix.scale)
    gene_means = _compute_linear_means(matrix.rows, matrix.scale, matrix.log_base)[columns]
    return Normalization(matrix.scale, matrix.log_base, infer_target_sum(matrix), gene_means)


def convert_to_normalization(matrix: Matrix, columns: Array, model: Normalization, input_scale: str) -> RowBlocks:
    """Convert `matrix` to the normalisation of a model, or raise `ValueScaleError`.

    `columns` holds the column of each model gene, or -1. Expression levels are compared unless `input_scale` is given.
    """
    rows = _convert_rows(matrix, model)
    if rows is None:
        raise ValueScaleError(
            f"The model was fitted on {model.scale} values, to which the {matrix.scale} values of {matrix.origin} "
            "cannot be converted. Normalise the new data like the training data, or correct input_scale or layer."
        )
    if model.gene_means is not None and input_scale == "auto":
        is_matched = columns >= 0
        level = _compute_linear_means(rows, model.scale, model.log_base)[columns[is_matched]].sum()
        ratio = level / max(model.gene_means[is_matched].sum(), 1e-300)
        if level > 0 and not 1 / _MAX_LEVEL_RATIO < ratio < _MAX_LEVEL_RATIO:
            raise ValueScaleError(
                f"The model's genes are {ratio:.2g} times as high in {matrix.origin} as in the training data, which "
                "suggests another target_sum or log base. Normalise the new data like the training data or, if they "
                "are, pass input_scale to skip this check."
            )
    return rows


def infer_target_sum(matrix: Matrix) -> float | None:
    """Return the library size to which all cells were normalised, if the values determine it."""
    if matrix.scale != "normalized" and matrix.log_base is None:
        return None
    obs_mask = matrix.obs_mask & (matrix.obs_mask.cumsum() <= _SAMPLED_ROWS)
    rows = open_rows(matrix.stored, obs_mask, np.ones_like(matrix.var_mask), "csr", np.float64, matrix.threads)
    sample = rows.collect() if matrix.log_base is None else invert_log_block(rows.collect(), matrix.log_base)
    totals = compute_row_sums(sample)
    totals = totals[totals > 0]
    if len(totals) > 2 and np.ptp(totals) < 0.02 * totals.mean():  # the tolerance allows for rounding
        return float(np.median(totals))
    return _infer_target_from_size_factors(sparse.csr_array(as_block(sample, "csr", np.float64)))


def _infer_target_from_size_factors(sample: sparse.csr_array) -> float | None:
    """Recover the target sum after genes were dropped, as the smallest that makes all library sizes integers.

    A count of 1 was normalised to ``target_sum / library_size``, which is the smallest value of its cell.
    """
    cells = [row for row in np.split(sample.data, sample.indptr[1:-1]) if len(row)]
    factors = np.array([row.min() for row in cells if np.isclose(row, 2 * row.min(), rtol=1e-5, atol=0).any()])
    size_factors = factors[np.unique(-np.log(factors).round(4), return_index=True)[1][:_N_SIZE_FACTORS]]
    if len(size_factors) < _N_SIZE_FACTORS:
        return None
    targets = np.arange(1, _MAX_LIBRARY_SIZE) * size_factors[0]
    for size_factor in size_factors[1:]:
        library_sizes = targets / size_factor
        targets = targets[np.abs(library_sizes - library_sizes.round()) < np.minimum(5e-6 * library_sizes, 0.05)]
    return float(targets[0]) if len(targets) else None


def _convert_rows(matrix: Matrix, model: Normalization) -> RowBlocks | None:
    """Return the rows on the model's scale, or `None` if they certainly cannot be brought to it."""
    has_integer_counts = matrix.scale == "counts" and not matrix.summary.n_fractional.any()
    if model.scale == "signed":
        return None if has_integer_counts else matrix.rows
    if matrix.scale == "signed":
        return None
    if model.scale == "unknown":
        return None if has_integer_counts or matrix.log_base else matrix.rows
    if model.scale == "log" and model.log_base is None:
        return None if matrix.is_linear else matrix.rows
    if not matrix.is_linear and matrix.log_base is None:
        return matrix.rows if matrix.scale == model.scale else None
    if model.scale == "counts":
        return to_linear(matrix).rows
    if matrix.scale == "counts":
        if model.target_sum is None:
            return None if has_integer_counts or model.log_base else matrix.rows
        return matrix.rows.apply(normalize_total, model.target_sum).apply(_rescale_block, None, 1.0, model.log_base)
    target_sum = infer_target_sum(matrix) if model.target_sum else None
    factor = model.target_sum / target_sum if model.target_sum and target_sum else 1.0
    if matrix.log_base == model.log_base and math.isclose(factor, 1, rel_tol=1e-3):
        return matrix.rows
    return matrix.rows.apply(_rescale_block, matrix.log_base, factor, model.log_base)


def _rescale_block(block: Block, from_base: float | None, factor: float, to_base: float | None) -> Block:
    values = get_stored_values(block if from_base is None else invert_log_block(block, from_base)) * factor
    return with_values(block, values if to_base is None else np.log1p(values) / math.log(to_base))


def _compute_linear_means(rows: RowBlocks, scale: str, log_base: float | None) -> Array:
    """Return the gene means before the log. An unknown base is taken to be 2, for the model and new data alike."""
    return compute_column_moments(rows.apply(invert_log_block, log_base or 2) if scale == "log" else rows).mean
