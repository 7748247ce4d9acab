"""XDec-SM as published: informative genes, the transform to [0, 1], a reference-free factorization and labelling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cytostate._numerics.blocks import Array

from .factorize import solve_profiles
from .markers import correlate_with_classes, select_top_indices, select_welch_markers
from .model import Deconvolution, DeconvolutionOptions, Mixture, compute_mean_of_others, scale_row_totals
from .reference_free import build_result, factorize_cohort, select_expressed
from .transform import Quantile, fit_unit_scale

_MIN_MEAN = 0.01
_N_TOP_GENES = 1000


@dataclass(frozen=True)
class PaperReference:
    """Pure profiles or pools of cells, over the genes of the bulk, and how Stage 0 and Stage 1 use them."""

    values: Array
    classes: Array
    pairs: Sequence[tuple[int, int]]
    n_markers: int
    max_pvalue: float
    anchors: bool


def deconvolve_published(
    bulk: Array, reference: PaperReference | None, quantile: Quantile, options: DeconvolutionOptions
) -> Deconvolution:
    """Deconvolve `bulk` (n_samples, n_genes), which is on a linear scale."""
    n_samples = len(bulk)
    stacked = bulk
    if reference and reference.anchors:
        stacked = np.vstack([bulk, reference.values * (bulk.mean(dtype=np.float64) / reference.values.mean())])
    stacked = scale_row_totals(stacked) if options.normalize else stacked.astype(np.float64, copy=False)
    unit_scale, values = fit_unit_scale(stacked, quantile)
    references = None
    if reference:
        references = fit_unit_scale(scale_row_totals(reference.values) if options.normalize else reference.values)[1]
    informative = _select_informative_genes(values[:n_samples], reference, references, options)
    fitted = values if len(informative) == values.shape[1] else values.take(informative, axis=1)

    search = factorize_cohort(fitted, options)
    best = search.best

    classes, correlations = np.full(len(best.profiles), -1), None
    if reference and references is not None:
        correlations = correlate_with_classes(best.profiles, references[:, informative], reference.classes)
        classes = correlations.argmax(axis=1)
    order = np.lexsort((-best.proportions[:n_samples].mean(axis=0), classes))
    loadings = solve_profiles(values, best.proportions[:, order]).T
    scores = loadings - compute_mean_of_others(loadings)
    mean_sample = stacked.mean(axis=0) if options.normalize else None
    unit_scale = unit_scale.subset_genes(informative)
    mixture = Mixture(informative, best.profiles[order], options.normalize, mean_sample, unit_scale)
    abundances = best.proportions[:n_samples, order]
    result = build_result(mixture, fitted[:n_samples], abundances, loadings, scores, search, options)
    return replace(result, classes=classes[order], correlations=None if correlations is None else correlations[order])


def _select_informative_genes(
    values: Array, reference: PaperReference | None, references: Array | None, options: DeconvolutionOptions
) -> Array:
    expressed, n_genes = values.mean(axis=0) >= _MIN_MEAN, options.n_top_genes or _N_TOP_GENES
    if options.genes is not None:
        selected = options.genes
    elif reference and references is not None:
        selected = select_welch_markers(
            references, reference.classes, reference.pairs, reference.n_markers, reference.max_pvalue
        )
    elif len(expressed) <= n_genes:
        selected = np.arange(len(expressed))
    else:
        selected = select_top_indices(_compute_principal_variance(values, options.candidates[-1]) * expressed, n_genes)
    return select_expressed(np.union1d(selected, options.extra_genes), expressed, options.candidates[0])


def _compute_principal_variance(values: Array, n_directions: int) -> Array:
    """Return each gene's variance on the leading principal axes. Total variance would favour rare, noisy genes."""
    centred = np.subtract(values, values.mean(axis=0), dtype=np.float32)
    basis = np.random.default_rng(0).standard_normal((len(values), n_directions), dtype=np.float32)
    for _ in range(3):
        basis = np.linalg.qr(centred @ (basis.T @ centred).T)[0]
    return np.square(basis.T @ centred).sum(axis=0)
