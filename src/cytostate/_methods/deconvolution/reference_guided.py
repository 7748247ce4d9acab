"""The default deconvolution with a reference: class fractions, then unknown content, then states."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import correlate_columns

from .classes import MARKERS_PER_CLASS, ClassProfiles, LogModel, fit_classes
from .expression import estimate_profiles
from .factorize import normalize_rows
from .intervals import compute_empirical_interval
from .model import Deconvolution, DeconvolutionOptions, compute_fold_change_scores, compute_relative_error
from .stability import select_n_components
from .states import StateModel, fit_states
from .unknown import Remainder, fit_remainder, learn_unknown_profile

_MIN_FOLD_CHANGE = 2  # of the markers beside unknown content, which is likely to express any less specific gene


@dataclass(frozen=True)
class GuidedReference:
    """A reference as the guided fit uses it."""

    profiles: ClassProfiles
    sizes: Array  # (n_classes,): the RNA of the shared genes in one unit of each class, in any common unit
    n_states: Array  # (n_classes,)
    observations: Mapping[int, Array]  # for each class with states: (n_observations, n_genes); rows sum to 1


@dataclass(frozen=True)
class GuidedModel:
    """All that is needed to deconvolve a new sample. The field names are stored keys."""

    regression: LogModel
    scales: Array  # factors from the regression's abundances to RNA
    remainder: Remainder | None
    sizes: Array  # (n_classes,), followed by that of the unknown class if there is one
    mean_sample: Array  # (n_genes,)
    normalized: bool

    def compute_fractions(self, abundances: Array) -> Array:
        """Return each class's fraction of the RNA of the shared genes, (n_samples, len(sizes))."""
        if self.remainder is not None:
            return self.remainder.append_unknown(abundances)
        return normalize_rows(abundances * self.scales)


def project_samples(
    model: GuidedModel, states: list[StateModel], values: Array, is_present: Array
) -> tuple[Array, Array]:
    """Return the proportions and errors of `values` (n_samples, is_present.sum()), which are on a linear scale."""
    expanded = np.zeros((len(values), len(is_present)))
    expanded[:, is_present] = normalize_rows(values) * model.mean_sample[is_present].sum()
    regression = model.regression.subset_genes(is_present)
    abundances = regression.solve_samples(expanded)
    fractions = model.compute_fractions(abundances)
    components, classes = _split_states(fractions, states, expanded, is_present)
    squares = _compute_squares(regression, expanded, abundances)
    return normalize_rows(components / model.sizes[classes]), compute_relative_error(*squares)


def deconvolve_guided(bulk: Array, reference: GuidedReference, options: DeconvolutionOptions) -> Deconvolution:
    """Deconvolve `bulk` (n_samples, n_genes), on a linear scale. Components beyond the reference are unknown."""
    values = normalize_rows(bulk.astype(np.float64))

    def fit_subset(rows: Array, k: int, rng: np.random.Generator) -> tuple[Array, Array]:
        fit = _fit_components(values[rows], reference, k, replace(options, rng=rng))
        proportions, _ = project_samples(fit.model, fit.states, values, np.ones(values.shape[1], dtype=bool))
        return np.sqrt(fit.loadings.T), proportions

    k, selection = options.candidates[0], None
    if len(options.candidates) > 1:
        weighted = values / np.sqrt(values.mean(axis=0) + values.mean())
        k, selection = select_n_components(fit_subset, weighted, options.candidates, options.rng, options.threads)
    return replace(_fit_components(values, reference, k, options), selection=selection)


def _fit_components(values: Array, reference: GuidedReference, k: int, options: DeconvolutionOptions) -> Deconvolution:
    means, mean = reference.profiles.means, values.mean(axis=0)
    n_classes, n_unknown = len(means), k - int(reference.n_states.sum())
    n_markers = MARKERS_PER_CLASS if options.n_top_genes is None else -(-options.n_top_genes // n_classes)
    min_fold_change = _MIN_FOLD_CHANGE if n_unknown else 0
    regression, mean_fit, std = fit_classes(
        values, reference.profiles, options.genes, options.extra_genes, n_markers, min_fold_change
    )
    scales, remainder, sizes = np.ones(n_classes), None, reference.sizes
    if n_unknown:
        sizes = np.append(sizes, sizes.mean())
        if learned := learn_unknown_profile(values, means, regression, std):
            regression, scales = learned
        else:
            remainder = fit_remainder(mean, means, mean_fit.abundances, std)
    model = GuidedModel(regression, scales, remainder, sizes, mean, options.normalize)
    abundances = regression.solve_samples(values)
    fractions = model.compute_fractions(abundances)

    profiles = _transfer_profiles(mean, means, fractions.mean(axis=0))
    states = [
        fit_states(values, fractions, profiles, i, n, reference.observations.get(i), options.n_starts, options.rng)
        for i, n in enumerate([*reference.n_states, n_unknown])
        if n > 1
    ]
    components, classes = _split_states(fractions, states, values)
    proportions = normalize_rows(components / sizes[classes])
    loadings = 1e6 * normalize_rows(estimate_profiles(components, components.T @ values, profiles[classes])).T
    genes, floor = regression.genes, regression.floor
    residual, total = _compute_squares(regression, values, abundances)
    is_learned = (classes == n_classes) | (np.bincount(classes)[classes] > 1)
    return Deconvolution(
        model=model,
        states=states,
        informative=genes,
        proportions=proportions,
        bounds=compute_empirical_interval(proportions, std, is_learned) if options.n_bootstrap else None,
        interval_kind="empirical",
        loadings=loadings,
        scores=compute_fold_change_scores(loadings),
        classes=np.where(classes < n_classes, classes, -1),
        correlations=correlate_columns(np.log(loadings[genes] / 1e6 + floor), np.log(means[:, genes].T + floor)),
        residual_squares=residual,
        total_squares=total,
        centred_squares=float(total.sum()),
        n_iterations=mean_fit.n_iterations,
        converged=mean_fit.converged,
        reference_correlation=_correlate_with_reference(mean, means, mean_fit.abundances),
    )


def _split_states(
    fractions: Array, states: list[StateModel], values: Array, is_present: Array | None = None
) -> tuple[Array, Array]:
    """Return the fractions (n_samples, k) of all components, and the class index (k,) of each."""
    parts = [fractions[:, [i]] for i in range(fractions.shape[1])]
    for state_model in states:
        index = state_model.class_index
        parts[index] = parts[index] * state_model.compute_weights(values, fractions, is_present)
    return np.hstack(parts), np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])


def _compute_squares(regression: LogModel, values: Array, abundances: Array) -> tuple[Array, Array]:
    """Return each sample's sum of squared log residuals, platform factors included, and that around its own mean."""
    logs = np.log(values[:, regression.genes] + regression.floor)
    return np.square(logs - regression.predict_logs(abundances)).sum(axis=1), logs.var(axis=1) * logs.shape[1]


def _correlate_with_reference(mean: Array, class_means: Array, abundances: Array) -> float:
    """Return the correlation of the logarithms of the mean sample and its fit, over all shared genes."""
    observed, expected = np.log(normalize_rows(np.stack([mean, abundances @ class_means])) + 0.1 / len(mean))
    return float(correlate_columns(observed[:, None], expected[:, None]).item())


def _transfer_profiles(mean: Array, class_means: Array, mean_fractions: Array) -> Array:
    """Return the class profiles on the cohort's platform, so that they add up to its `mean` in every gene.

    If `mean_fractions` ends with an unknown class, that class gets what the others leave of each gene.
    """
    pseudocount = 0.01 * mean.mean()
    profiles = class_means + pseudocount
    if len(mean_fractions) > len(profiles):
        excess = np.maximum(mean - mean_fractions[:-1] @ class_means, 0) + pseudocount
        profiles = np.vstack([profiles, excess / excess.sum()])
    return profiles * mean / (mean_fractions @ profiles)
