"""The fitted mixture model, and the options and result of a deconvolution."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from cytostate._numerics.blocks import Array
from cytostate._numerics.constrained_lstsq import Constraint, solve_constrained
from cytostate._numerics.parallel import ThreadExecutor

from .factorize import normalize_rows
from .transform import UnitScale


@dataclass(frozen=True)
class DeconvolutionOptions:
    """The options common to all flavors. Genes are column indices."""

    candidates: list[int]  # numbers of components, ascending
    genes: Array | None
    extra_genes: Array
    n_top_genes: int | None
    normalize: bool
    n_starts: int
    n_bootstrap: int
    rng: np.random.Generator
    threads: ThreadExecutor


@dataclass(frozen=True)
class Mixture:
    """A least-squares model that deconvolves new samples. The field names are stored keys."""

    informative: Array  # indices of the fitted genes among those of the result
    profiles: Array  # (k, n_informative), after the transform or the gene weights
    normalized: bool
    typical: Array | None = None  # the mean sample, if a new one must be scaled to the same library size
    unit_scale: UnitScale | None = None  # the paper's transform of the informative genes, or else
    gene_weights: Array | None = None  # their factors in a linear fit

    @property
    def constraint(self) -> Constraint:
        """The constraint on a sample's abundances: only the paper's fit requires a sum of 1."""
        return "nonnegative" if self.unit_scale is None else "simplex"

    def project_samples(self, values: Array, is_present: Array) -> tuple[Array, Array]:
        """Return the proportions and errors of `values` (n_samples, is_present.sum()), which are on a linear scale."""
        if self.typical is not None:
            values = scale_row_totals(values, self.typical[is_present].sum())
        is_available = is_present[self.informative]
        columns = (np.cumsum(is_present) - 1)[self.informative[is_available]]
        if self.unit_scale is not None:
            values = self.unit_scale.subset_genes(is_available).transform_samples(values, columns)
        else:
            values = values[:, columns] * np.asarray(self.gene_weights)[is_available]
        profiles = self.profiles[:, is_available]
        abundances = solve_constrained(profiles @ profiles.T, values @ profiles.T, self.constraint)
        squares = compute_residual_squares(values, abundances, profiles)
        return normalize_rows(abundances), compute_relative_error(*squares)


@dataclass(frozen=True, kw_only=True)
class Deconvolution:
    """The result of any flavor."""

    model: Any  # a `Mixture`, or the `GuidedModel` of a guided fit
    states: list[Any] = field(default_factory=list)  # the `StateModel`s of a guided fit
    informative: Array  # indices of the fitted genes
    proportions: Array  # (n_samples, k)
    bounds: Array | None  # (2, n_samples, k)
    interval_kind: str
    loadings: Array  # (n_genes, k)
    scores: Array  # (n_genes, k)
    classes: Array  # (k,): each component's class in the reference, or -1
    correlations: Array | None = None  # (k, n_classes)
    reference_correlation: float | None = None  # of the mean sample with its fit, over all shared genes
    residual_squares: Array  # (n_samples,)
    total_squares: Array  # (n_samples,)
    centred_squares: float  # the denominator of the explained variance
    n_iterations: int
    converged: bool
    n_agreeing: int = 1
    selection: pd.DataFrame | None = None


def scale_row_totals(values: Array, total: float = 1e6) -> Array:
    """Scale each row of `values` to sum to `total`."""
    return values * (total / values.sum(axis=1, keepdims=True, dtype=np.float64))


def compute_residual_squares(values: Array, abundances: Array, profiles: Array) -> tuple[Array, Array]:
    """Return the sums of squares (n_samples,) of the residuals and of `values`."""
    squares = np.einsum("ij,ij->i", values, values)
    change = np.einsum("ij,ij->i", abundances @ (profiles @ profiles.T) - 2 * (values @ profiles.T), abundances)
    return np.maximum(squares + change, 0), squares


def compute_relative_error(residual: Array, squares: Array) -> Array:
    """Return the norm of each residual over that of its sample; 1 for an all-zero sample."""
    return np.sqrt(np.divide(residual, squares, out=np.ones_like(squares), where=squares > 0))


def compute_mean_of_others(loadings: Array) -> Array:
    """Return, for each entry of `loadings` (n_genes, k), the mean of the other entries in its row."""
    return (loadings.sum(axis=1, keepdims=True) - loadings) / (loadings.shape[1] - 1)


def compute_fold_change_scores(loadings: Array) -> Array:
    """Return the log2 fold change (n_genes, k) of each linear loading over the other components, with a pseudocount."""
    pseudocount = loadings.mean()
    return np.log2((loadings + pseudocount) / (compute_mean_of_others(loadings) + pseudocount))
