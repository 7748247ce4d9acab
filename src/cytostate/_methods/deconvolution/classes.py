"""The fractions of the reference's classes, with fixed profiles and one platform factor per gene.

The mean sample of the cohort sets the level of each class. What remains of it is taken as the platform factors, and
each sample is then fitted with those removed. Samples and profiles sum to 1 over the shared genes.
"""

from dataclasses import dataclass, replace

import numpy as np

from cytostate._errors import InputError
from cytostate._messages import format_items
from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import normalize_columns

from .log_regression import MeanFit, compute_gene_weights, fit_mean_sample, solve_abundances
from .markers import select_top_indices
from .model import compute_mean_of_others

MARKERS_PER_CLASS = 100
_MIN_MARKERS = 20  # per class
_N_STANDARD_ERRORS = 1  # a marker's expression is lowered by this many before its fold change is taken
_MARKER_PSEUDOCOUNT = 0.02  # relative to the mean gene
_FLOOR = 0.35  # relative to the median marker
# Below this residual standard deviation, sampling noise outweighs platform effects. The floor and the pseudocount
# then rise with the precision, which moves the loss towards linear least squares on highly expressed genes.
_CROSS_PLATFORM_STD = 0.5
_MAX_FLOOR_FACTOR = 30
_N_WEIGHT_STEPS = 3
_N_STEPS = 10


@dataclass(frozen=True)
class ClassProfiles:
    """The classes of a reference, over the genes of the bulk."""

    names: list[str]
    means: Array  # (n_classes, n_genes); rows sum to 1
    errors: Array  # (n_classes, n_genes): their standard errors


@dataclass(frozen=True)
class LogModel:
    """The frozen regression of one sample on the profiles. The field names are stored keys."""

    genes: Array  # (n_fitted,) indices
    profiles: Array  # (k, n_fitted)
    platform_factors: Array  # (n_fitted,): the cohort's mean over its fitted value
    gene_weights: Array  # (n_fitted,)
    floor: float
    background: float
    mean_abundances: Array  # (k,)

    def transform_values(self, values: Array) -> Array:
        """Return the logarithms of the fitted genes of `values` (n_samples, n_genes), without the platform factors."""
        return np.log(np.maximum((values[:, self.genes] + self.floor) / self.platform_factors, self.floor))

    def predict_logs(self, abundances: Array) -> Array:
        """Return the expected logarithms (n_samples, n_fitted) of samples with `abundances` (n_samples, k)."""
        return np.log(abundances @ self.profiles + self.background + self.floor)

    def solve_samples(self, values: Array, initial: Array | None = None, n_steps: int = _N_STEPS) -> Array:
        """Return the abundances (n_samples, k) of `values` (n_samples, n_genes)."""
        initial = self.mean_abundances if initial is None else initial
        offset = self.background + self.floor
        return solve_abundances(
            self.transform_values(values), self.profiles, offset, self.gene_weights, initial, n_steps
        )

    def update_weights(self, values: Array, abundances: Array) -> "LogModel":
        """Return the model with each gene weighted by the inverse of its residual variance in the cohort."""
        residuals = self.transform_values(values) - self.predict_logs(abundances)
        return replace(self, gene_weights=compute_gene_weights(residuals))

    def subset_genes(self, is_present: Array) -> "LogModel":
        """Return the model without the genes that the mask `is_present` (n_genes,) lacks."""
        mask = is_present[self.genes]
        return replace(
            self,
            genes=self.genes[mask],
            profiles=self.profiles[:, mask],
            platform_factors=self.platform_factors[mask],
            gene_weights=self.gene_weights[mask],
        )


def fit_classes(
    values: Array,
    reference: ClassProfiles,
    genes: Array | None,
    extra_genes: Array,
    n_markers: int,
    min_fold_change: float,
) -> tuple[LogModel, MeanFit, float]:
    """Fit a cohort (n_samples, n_genes) on `genes`, or else on `n_markers` markers per class, plus `extra_genes`.

    Markers with less than `min_fold_change` are taken only if a class has too few others.
    Returns the model, the fit of the mean sample, and the residual standard deviation at the default floor, which
    measures how far the cohort is from the reference.
    """
    mean = values.mean(axis=0)

    def fit_mean(floor_factor: float) -> tuple[Array, float, MeanFit]:
        markers = _select_markers(reference, n_markers, min_fold_change, floor_factor) if genes is None else genes
        markers = np.union1d(markers, extra_genes)
        _check_identifiable(reference.means[:, markers], reference.names)
        if not (is_expressed := mean[markers] > 0).any():
            raise InputError("The samples express none of the informative genes. Check the reference and genes=.")
        floor = _FLOOR * floor_factor * float(np.median(mean[markers][is_expressed]))
        return markers, floor, fit_mean_sample(mean[markers], reference.means[:, markers], floor)

    markers, floor, fit = fit_mean(1)
    if (residual_std := fit.residual_std) < _CROSS_PLATFORM_STD:
        markers, floor, fit = fit_mean(min((_CROSS_PLATFORM_STD / residual_std) ** 2, _MAX_FLOOR_FACTOR))

    profiles = reference.means[:, markers]
    factors = (mean[markers] + floor) / (fit.abundances @ profiles + fit.background + floor)
    model = LogModel(markers, profiles, factors, np.ones(len(markers)), floor, fit.background, fit.abundances)
    abundances = fit.abundances
    for _ in range(2 if len(values) > 2 else 0):
        abundances = model.solve_samples(values, abundances, _N_WEIGHT_STEPS)
        model = model.update_weights(values, abundances)
    return model, fit, residual_std


def _select_markers(reference: ClassProfiles, n_markers: int, min_fold_change: float, floor_factor: float) -> Array:
    """Return the union of each class's genes with the largest fold change over the mean of the other classes."""
    means = reference.means
    pseudocount = _MARKER_PSEUDOCOUNT * floor_factor * means.mean()
    lower_bounds = np.maximum(means - _N_STANDARD_ERRORS * reference.errors, 0)
    fold_changes = (lower_bounds + pseudocount) / (compute_mean_of_others(means.T).T + pseudocount)
    markers = []
    for scores in fold_changes * means.any(axis=0):
        n_specific = max(int(np.sum(scores >= min_fold_change)), _MIN_MARKERS)
        markers.append(select_top_indices(scores, min(n_markers, n_specific)))
    return np.unique(np.concatenate(markers))


def _check_identifiable(profiles: Array, names: list[str]) -> None:
    """Raise `InputError` if the `profiles` are linearly dependent, since any split between them would fit."""
    unit = normalize_columns(profiles.T)
    spectrum, directions = np.linalg.eigh(unit.T @ unit)
    if spectrum[0] < 1e-10:
        collinear = [name for name, part in zip(names, directions[:, 0], strict=True) if abs(part) > 1e-3]
        raise InputError(
            f"The classes {format_items(collinear if profiles.size else names)} are not identifiable from {len(unit)} "
            "informative genes: their profiles are identical, empty or collinear. Merge them, or use other genes."
        )
