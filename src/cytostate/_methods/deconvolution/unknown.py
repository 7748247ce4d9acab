"""The fraction of a sample that belongs to no class of the reference.

There are two estimators. The *remainder* is the RNA that the classes leave unexplained, as in EPIC (Racle et al.
2017); it needs no cohort, and the unknown cells may differ between samples. It is too low if they express the markers
of a class. A *learned profile* corrects that, but it would also absorb platform effects, so it is used only if it
explains enough of the variation between samples.
"""

from dataclasses import dataclass, replace

import numpy as np

from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._numerics.constrained_lstsq import solve_constrained

from .classes import MARKERS_PER_CLASS, ClassProfiles, LogModel
from .factorize import normalize_rows
from .log_regression import fit_mean_sample
from .markers import select_top_indices

_REMAINDER_STD = 0.5  # the error of the log of the explained fraction, relative to the residual standard deviation
_MIN_RELATIVE_EXPRESSION = 0.25  # of the median gene in unknown cells, relative to the classes
_MIN_SAMPLES = 10
_MIN_EIGENVALUE_RATIO = 1.5  # the variance of a learned profile over that of the next principal component
_N_ITERATIONS = 6
_MIN_FRACTION = 0.02
_MIN_GENE_FACTOR = 0.02
_MAX_CLASS_SCALE = 2  # per iteration; the scale of a class that the cohort lacks is undetermined


@dataclass(frozen=True)
class Remainder:
    """The map from the abundances of the classes to the unknown fraction. The field names are stored keys."""

    scale: float
    noise_std: float

    def append_unknown(self, abundances: Array) -> Array:
        """Return fractions (n_samples, k + 1). A remainder within the noise is shrunk to 0."""
        deficit = -np.log(np.clip(self.scale * abundances.sum(axis=1, keepdims=True), 1e-12, 1))
        explained = np.exp(-(deficit**3) / (deficit**2 + self.noise_std**2))
        return np.hstack([normalize_rows(abundances) * explained, 1 - explained])


def fit_remainder(mean: Array, class_means: Array, abundances: Array, residual_std: float) -> Remainder:
    """Calibrate the remainder on the `mean` sample (n_genes,), whose class `abundances` are (k,).

    A few highly expressed genes can leave a remainder too. Unknown cells also raise the median gene above its
    expected value, so that excess bounds their fraction.
    """
    expected = abundances @ class_means
    is_expressed = expected >= np.median(expected[expected > 0])
    excess = max(float(np.median(mean[is_expressed] / expected[is_expressed])) - 1, 0)
    min_explained = 1 / (1 + excess / _MIN_RELATIVE_EXPRESSION)
    return Remainder(max(min_explained / abundances.sum(), 1), _REMAINDER_STD * residual_std)


def learn_unknown_profile(
    values: Array, class_means: Array, model: LogModel, residual_std: float
) -> tuple[LogModel, Array] | None:
    """Learn one more profile from the cohort `values` (n_samples, n_genes) by alternating least squares.

    Returns the extended model and the factors (k + 1,) that turn its abundances into fractions, or `None` if the
    profile explains too little: a fraction of the residual variance below the platform variance ``residual_std**2``,
    or no more than chance variation within the classes could.
    """
    if len(values) < _MIN_SAMPLES or residual_std >= 1:
        return None
    mean, markers, floor = values.mean(axis=0), model.genes, model.floor
    pseudocount = 0.2 * mean.mean()
    unknown_markers = select_top_indices(
        (mean + pseudocount) / (class_means.max(axis=0) + pseudocount), MARKERS_PER_CLASS
    )
    genes = np.union1d(markers, unknown_markers)
    observed, means, is_marker = values[:, genes], class_means[:, genes], np.isin(genes, markers)
    abundances = model.solve_samples(values)
    logs = np.log(observed + floor)
    expected = abundances @ means + floor / 100
    expected *= mean[genes] / expected.mean(axis=0)
    initial_variance = (logs - np.log(expected + floor)).var(axis=0, ddof=1).sum()

    totals = abundances.sum(axis=1)
    unknown = 1 - totals / max(totals.max(), 1) + _MIN_FRACTION
    ones = np.ones(len(genes))
    model = LogModel(genes, means, ones, ones, floor, 0.0, model.mean_abundances)
    for _ in range(_N_ITERATIONS):
        factors, profile = _regress_genes(observed, abundances @ means, unknown, floor)
        abundances = np.column_stack([abundances, unknown])
        model = replace(model, profiles=np.vstack([means * factors, profile])).update_weights(values, abundances)
        abundances = model.solve_samples(values, abundances, 2)
        model = replace(model, mean_abundances=abundances.mean(axis=0))
        # The gene factors could take over a class's scale, so its level comes from the reference again.
        class_part = model.mean_abundances[:-1] @ model.profiles[:-1, is_marker]
        levels = fit_mean_sample(class_part, means[:, is_marker], floor).abundances
        scales = np.append(levels, 1) / np.maximum(model.mean_abundances, 1e-12)
        scales[:-1] = scales[:-1].clip(1 / _MAX_CLASS_SCALE, _MAX_CLASS_SCALE)
        fitted, abundances = abundances, abundances * scales
        # The fractions of each sample sum to 1, which fixes the scale of the unknown profile.
        parts = np.column_stack([abundances[:, :-1].sum(axis=1), abundances[:, -1]])
        class_scale, unknown_scale = solve_constrained(parts.T @ parts, parts.sum(axis=0)[None], "nonnegative")[0]
        scales *= np.append(np.full(len(levels), class_scale), unknown_scale)
        abundances, unknown = abundances[:, :-1], parts[:, 1] * max(unknown_scale, 1e-3)

    residuals = logs - model.predict_logs(fitted)
    residuals = (residuals - residuals.mean(axis=0)) / np.sqrt(len(values) - 2)
    gain = initial_variance - np.square(residuals).sum()
    min_gain = max(residual_std**2 * initial_variance, _MIN_EIGENVALUE_RATIO * np.linalg.norm(residuals, 2) ** 2)
    return (model, scales) if gain > min_gain else None


def _regress_genes(observed: Array, expected: Array, unknown: Array, floor: float) -> tuple[Array, Array]:
    """Fit ``observed = factors * expected + unknown[:, None] * profile`` for each gene, with both terms >= 0."""
    weights = 1 / (observed + observed.mean(axis=0) + floor) ** 2
    ridge = 1e-3  # keeps the factor of a gene that no class expresses at 1
    expected_squares = (weights * expected**2).sum(axis=0) + ridge
    expected_products = (weights * expected * observed).sum(axis=0) + ridge
    cross_products = unknown @ (weights * expected)
    determinant = expected_squares * (unknown**2 @ weights) - cross_products**2
    numerator = expected_squares * (unknown @ (weights * observed)) - cross_products * expected_products
    profile = np.maximum(numerator, 0) / np.maximum(determinant, 1e-300)
    return np.maximum((expected_products - cross_products * profile) / expected_squares, _MIN_GENE_FACTOR), profile


def extend_signature(signature: ClassProfiles, fractions: Array, columns: Array, mean: Array) -> ClassProfiles:
    """Extend a signature over the genes `columns` to all genes of the `mean` sample (n_genes,).

    The signature's genes hold `fractions` (n_classes,) of each class's RNA. The rest is distributed as in `mean`.
    """
    if fractions.max() >= 1:
        raise InputError("Unknown content needs a signature in TPM, but a class sums to over 1e6. Omit n_components.")
    other_genes = mean.astype(np.float64)
    other_genes[columns] = 0
    means, errors = np.outer(1 - fractions, normalize_rows(other_genes[None])), np.zeros((len(fractions), len(mean)))
    means[:, columns] = signature.means * fractions[:, None]
    return ClassProfiles(signature.names, means, errors)
