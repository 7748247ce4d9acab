"""Reference-free deconvolution: a factorization on the simplex of variance-stabilized linear values."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from cytostate._errors import InputError
from cytostate._messages import track_progress
from cytostate._numerics.blocks import Array
from cytostate._numerics.constrained_lstsq import solve_constrained
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.svd import compute_truncated_svd

from .factorize import (
    TOLERANCE,
    MixtureFactors,
    factorize_mixtures,
    normalize_rows,
    refine_factors,
    select_best_start,
    solve_proportions,
)
from .intervals import compute_bootstrap_interval
from .markers import select_top_indices
from .model import (
    Deconvolution,
    DeconvolutionOptions,
    Mixture,
    compute_fold_change_scores,
    compute_residual_squares,
)
from .stability import SUBSET_STARTS, SUBSET_TOLERANCE, select_n_components

_N_TOP_GENES = 500
_FLOOR = 5  # relative to the mean gene; favours highly expressed genes, whose variation is least noisy
_GENES_PER_TASK = 256
_AXES_PER_COMPONENT = 3  # subsets are fitted on this many principal axes per component of the largest candidate
_TRIAL_TOLERANCE = 1e-5  # at which the starts of a subset are compared
_PROFILE_BOUND = 100  # the factorization bounds profiles by 1, which is put at this multiple of the largest value


class MultistartResult(NamedTuple):
    """The best of several factorizations."""

    best: MixtureFactors
    n_agreeing: int  # the starts that have the same components
    selection: pd.DataFrame | None  # the table of candidates for k


def deconvolve_reference_free(bulk: Array, options: DeconvolutionOptions) -> Deconvolution:
    """Deconvolve `bulk` (n_samples, n_genes), which is on a linear scale.

    Mixing is exact on that scale. Each gene is divided by the square root of its mean, as for Poisson noise.
    """
    factors = 1e6 / bulk.sum(axis=1, keepdims=True, dtype=np.float64) if options.normalize else np.ones((len(bulk), 1))

    def map_genes(function: Callable[[Array], Array]) -> Array:
        chunks = [bulk[:, start : start + _GENES_PER_TASK] for start in range(0, bulk.shape[1], _GENES_PER_TASK)]
        return np.concatenate(options.threads.map(lambda chunk: function(chunk * factors), chunks))

    mean = map_genes(lambda values: values.mean(axis=0))
    genes, floor = options.genes, _FLOOR * mean.mean()
    if genes is None:
        variances = map_genes(lambda values: np.log(values + floor).var(axis=0)) + 1e-300
        genes = select_top_indices(variances * (mean > 0), options.n_top_genes or _N_TOP_GENES)
    genes = select_expressed(np.union1d(genes, options.extra_genes), mean > 0, options.candidates[0])
    selected, gene_weights = bulk.take(genes, axis=1) * factors, 1 / np.sqrt(mean[genes])
    gene_weights /= _PROFILE_BOUND * (selected.max(axis=0) * gene_weights).max()
    weighted = selected * gene_weights

    search = factorize_cohort(weighted, options, SUBSET_TOLERANCE)
    profiles = search.best.profiles[np.argsort(-search.best.proportions.mean(axis=0), kind="stable")]
    abundances = solve_constrained(profiles @ profiles.T, weighted @ profiles.T, "nonnegative")
    gram = abundances.T @ abundances
    loadings = map_genes(lambda values: solve_constrained(gram, values.T @ abundances, "nonnegative"))
    mixture = Mixture(genes, profiles, options.normalize, gene_weights=gene_weights)
    return build_result(mixture, weighted, abundances, loadings, compute_fold_change_scores(loadings), search, options)


def select_expressed(genes: Array, is_expressed: Array, min_genes: int) -> Array:
    """Return those of the indices `genes` that are expressed; raise `InputError` for fewer than `min_genes`."""
    genes = genes[is_expressed[genes]]
    if len(genes) < min_genes:
        raise InputError(
            f"Only {len(genes)} informative genes are expressed in the data, too few for {min_genes} components. "
            "Name more with genes=, or with a reference raise max_pvalue."
        )
    return genes


def factorize_cohort(values: Array, options: DeconvolutionOptions, tolerance: float = TOLERANCE) -> MultistartResult:
    """Select the number of components, and factorize `values` (n_samples, n_genes) in [0, 1] from several starts."""
    candidates = _limit_to_rank(values, options.candidates)
    k, selection = candidates[0], None
    if len(candidates) > 1:
        basis = _find_principal_basis(values, _AXES_PER_COMPONENT * candidates[-1], options.threads)
        fit_subset = partial(_fit_subset, values, values @ basis.T, basis)
        k, selection = select_n_components(fit_subset, values, candidates, options.rng, options.threads)
    tasks = [(values, k, rng, tolerance) for rng in options.rng.spawn(options.n_starts)]
    starts = track_progress(options.threads.run(factorize_mixtures, tasks), "Deconvolving", len(tasks))
    return MultistartResult(*select_best_start(list(starts)), selection)


def build_result(
    mixture: Mixture,
    values: Array,
    abundances: Array,
    loadings: Array,
    scores: Array,
    search: MultistartResult,
    options: DeconvolutionOptions,
) -> Deconvolution:
    """Add residuals and intervals to a factorization of `values` (n_samples, n_informative)."""
    residual, total = compute_residual_squares(values, abundances, mixture.profiles)
    bounds = None
    if n_draws := options.n_bootstrap:
        problem = values, mixture.profiles, abundances, mixture.constraint
        bounds = compute_bootstrap_interval(*problem, n_draws, options.rng, options.threads)
    return Deconvolution(
        model=mixture,
        informative=mixture.informative,
        proportions=normalize_rows(abundances),
        bounds=bounds,
        interval_kind="conditional",
        loadings=loadings,
        scores=scores,
        classes=np.full(len(mixture.profiles), -1),
        residual_squares=residual,
        total_squares=total,
        centred_squares=float(values.var(axis=0).sum() * len(values)),
        n_iterations=search.best.n_iterations,
        converged=search.best.converged,
        n_agreeing=search.n_agreeing,
        selection=search.selection,
    )


def _limit_to_rank(values: Array, candidates: Sequence[int]) -> list[int]:
    """Return the `candidates` that the rank of `values` permits: k profiles span k - 1 dimensions."""
    projected = values @ np.random.default_rng(0).standard_normal((values.shape[1], candidates[-1] + 2))
    spectrum = np.linalg.svd(projected - projected.mean(axis=0), compute_uv=False)
    maximum = 1 + np.count_nonzero(spectrum > 1e-6 * np.linalg.norm(projected))
    if maximum < candidates[0]:
        hint = f"Use n_components={maximum} or less." if maximum > 1 else "Pass samples that differ, or a reference."
        raise InputError(
            f"{candidates[0]} components are not identifiable: the samples vary in {maximum - 1} dimensions. {hint}"
        )
    return [k for k in candidates if k <= maximum]


def _find_principal_basis(values: Array, rank: int, threads: ThreadExecutor) -> Array:
    """Return orthonormal rows that span the mean of `values` and up to `rank` principal axes."""
    mean = values.mean(axis=0)
    centred = RowBlocks.from_matrix(values - mean, threads)
    axes = compute_truncated_svd(centred, rank, np.random.default_rng(0), center=False).loadings
    return np.ascontiguousarray(np.linalg.qr(np.column_stack([mean, axes]))[0].T)


def _fit_subset(
    values: Array, scores: Array, basis: Array, rows: Array, k: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Fit the `rows` of ``scores @ basis``, a low-rank approximation of `values`. Only the best start converges."""
    starts = [factorize_mixtures(scores[rows], k, rng, _TRIAL_TOLERANCE, basis) for _ in range(SUBSET_STARTS)]
    best = min(starts, key=lambda start: start.objective)
    profiles = refine_factors(scores[rows], best.proportions, best.profiles, SUBSET_TOLERANCE, basis).profiles
    return profiles, solve_proportions(values, profiles)
