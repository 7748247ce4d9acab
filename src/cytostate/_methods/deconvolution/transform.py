"""The per-gene transform of XDec-SM to [0, 1] (Equation 1), with optional quantile normalization."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from cytostate._numerics.blocks import Array

Quantile: TypeAlias = Literal["genes", "samples"] | None


@dataclass(frozen=True)
class UnitScale:
    """The fitted parameters of the transform. The field names are stored keys."""

    maxima: Array  # (n_genes,), after any quantile normalization
    quantile: Quantile = None
    levels: Array | None = None  # the common distribution, ascending
    ranked: Array | None = None  # (n_genes, n_samples) sorted training values, for gene-wise quantiles

    def subset_genes(self, genes: Array) -> "UnitScale":
        """Return the transform restricted to `genes`, a mask or indices."""
        ranked = None if self.ranked is None else self.ranked[genes]
        return UnitScale(self.maxima[genes], self.quantile, self.levels, ranked)

    def transform_samples(self, values: Array, columns: Array) -> Array:
        """Transform `columns` of new samples, which are this transform's genes. The others count for sample ranks."""
        if self.levels is None:
            return _apply_saturation(values[:, columns], self.maxima)
        if self.ranked is None:
            grid = np.linspace(0, len(self.levels) - 1, values.shape[1])
            levels = np.interp(grid, np.arange(len(self.levels)), self.levels)
            return _apply_saturation(levels[_rank_rows(values)[1][:, columns]], self.maxima)
        shifted = values[:, columns].T * (1 - 1e-9)  # so that rounding error cannot increase a training value's rank
        ranks = np.stack(
            [
                np.searchsorted(training_values, new_values)
                for training_values, new_values in zip(self.ranked, shifted, strict=True)
            ],
            axis=1,
        )
        return _apply_saturation(self.levels.take(ranks, mode="clip"), self.maxima)


def fit_unit_scale(values: Array, quantile: Quantile = None) -> tuple[UnitScale, Array]:
    """Return the fitted transform and the transformed `values` (n_samples, n_genes). An all-zero gene stays zero."""
    levels = ranked = None
    if quantile is not None:
        ordered, ranks = _rank_rows(np.ascontiguousarray(values.T) if quantile == "genes" else values)
        levels = ordered.mean(axis=0)
        values, ranked = (levels[ranks.T], ordered) if quantile == "genes" else (levels[ranks], None)
    maxima = values.max(axis=0)
    return UnitScale(maxima, quantile, levels, ranked), _apply_saturation(values, maxima)


def _apply_saturation(values: Array, maxima: Array) -> Array:
    result = np.multiply(values, -1 / np.where(maxima > 0, maxima, np.inf), order="C")
    np.maximum(result, -1, out=result)
    np.exp(result, out=result)
    result -= 1
    result /= np.exp(-1) - 1
    return result


def _rank_rows(values: Array) -> tuple[Array, Array]:
    """Return the sorted rows, and the int32 rank of each entry within its row. Ties get the minimum rank."""
    order = np.argsort(values, axis=1)
    order += np.arange(len(values))[:, None] * values.shape[1]
    ordered = values.take(order)
    min_ranks = np.zeros(values.shape, dtype=np.int32)
    np.multiply(ordered[:, 1:] != ordered[:, :-1], np.arange(1, values.shape[1], dtype=np.int32), out=min_ranks[:, 1:])
    ranks = np.empty(values.size, dtype=np.int32)
    ranks[order] = np.maximum.accumulate(min_ranks, axis=1)
    return ordered, ranks.reshape(values.shape)
