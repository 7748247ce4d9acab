"""Non-negative regression of expression on class profiles with a loss on log ratios, by Gauss-Newton steps.

Mixing is linear, but errors between platforms and donors are multiplicative, so the model is
``log(y + floor) = log(x @ profiles + background + floor) + error``. Each step is a weighted non-negative least-squares
problem. All arrays are float64.
"""

from dataclasses import dataclass

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.constrained_lstsq import run_active_set, solve_constrained
from cytostate._numerics.jit import jit_fastmath_kernel

_DEGREES_OF_FREEDOM = 4  # of the Student-t loss
_PRIOR_WEIGHT = 5  # of the log barrier, a prior that spreads the abundance over nearly collinear classes
_GENES_PER_PRIOR_WEIGHT = 4  # for each class; with fewer genes, the barrier would outweigh the bounded loss
_BACKGROUND_QUANTILE = 0.01  # an additive background cannot exceed the lowest values
_VARIANCE_PRIOR_SAMPLES = 10  # a gene's residual variance is shrunk to the median as by this many samples
_MIN_SCALE = 1e-4
_MAD_TO_STD = 1.4826
_MAX_ITERATIONS = 200
_TOLERANCE = 1e-3
_STEP_LENGTH = 0.8
_CHUNK_ENTRIES = 2**22  # per kernel call, which cannot be interrupted


@dataclass(frozen=True)
class MeanFit:
    """The regression of one expression vector, the mean of a cohort."""

    abundances: Array  # (n_classes,)
    background: float
    residual_std: float  # robust standard deviation of the log ratios
    n_iterations: int
    converged: bool


def fit_mean_sample(mean: Array, profiles: Array, floor: float) -> MeanFit:
    """Regress `mean` (n_genes,) on `profiles` (n_classes, n_genes) and a constant, with a Student-t loss.

    The loss is minimized by iteratively reweighted least squares (Lange et al. 1989), with the median absolute
    deviation of the residuals as its scale.
    """
    k = len(profiles)
    prior_weight = min(_PRIOR_WEIGHT, len(mean) / (_GENES_PER_PRIOR_WEIGHT * k))
    design = np.vstack([profiles, np.full(len(mean), profiles.mean())])
    max_background = np.quantile(mean, _BACKGROUND_QUANTILE) / profiles.mean()
    coefficients = np.append(np.full(k, mean.sum() / profiles.sum()), 0)
    change, std, n_iterations = np.inf, np.inf, 0
    while change > _TOLERANCE and n_iterations < _MAX_ITERATIONS:
        n_iterations += 1
        expected = coefficients @ design + floor
        residuals, jacobian = np.log((mean + floor) / expected), design / expected
        std = max(_MAD_TO_STD * float(np.median(np.abs(residuals - np.median(residuals)))), _MIN_SCALE)
        weighted = jacobian * (_DEGREES_OF_FREEDOM + 1) / (_DEGREES_OF_FREEDOM * std**2 + residuals**2)
        inverse = np.append(1 / coefficients[:k], 0)
        gram = weighted @ jacobian.T + np.diag(prior_weight * inverse**2)
        target = weighted @ (residuals + coefficients @ jacobian) + 2 * prior_weight * inverse
        solution = _solve_nonnegative(gram, target)
        if solution[k] > max_background:
            solution[:k] = _solve_nonnegative(gram[:k, :k], target[:k] - gram[:k, k] * max_background)
            solution[k] = max_background
        change = np.abs(solution - coefficients).sum() / coefficients.sum()
        coefficients = (coefficients + solution) / 2
    return MeanFit(coefficients[:k], coefficients[k] * profiles.mean(), std, n_iterations, change <= _TOLERANCE)


def solve_abundances(
    log_values: Array, profiles: Array, offset: float, gene_weights: Array, initial: Array, n_steps: int
) -> Array:
    """Minimize the weighted squares of ``log_values - log(x @ profiles + offset)`` over ``x >= 0`` for each sample.

    `log_values` is (n_samples, n_genes), `profiles` (k, n_genes) and `initial` (k,) or (n_samples, k). The number of
    steps is fixed, so that the result for a sample does not depend on the others. Returns (n_samples, k).
    """
    abundances = np.broadcast_to(initial, (len(log_values), len(profiles))).copy()
    log_values, profiles = np.ascontiguousarray(log_values), np.ascontiguousarray(profiles)
    chunk_size = max(_CHUNK_ENTRIES // profiles.size, 1)
    for start in range(0, len(log_values), chunk_size):
        rows = slice(start, start + chunk_size)
        _run_gauss_newton(log_values[rows], profiles, float(offset), np.sqrt(gene_weights), n_steps, abundances[rows])
    return abundances


def compute_gene_weights(residuals: Array) -> Array:
    """Return the inverse of each gene's moderated variance (Smyth 2004) in `residuals` (n_samples, n_genes)."""
    variances = residuals.var(axis=0) + _MIN_SCALE**2
    median = np.median(variances)
    n_samples = len(residuals)
    return median * (n_samples + _VARIANCE_PRIOR_SAMPLES) / (n_samples * variances + _VARIANCE_PRIOR_SAMPLES * median)


def _solve_nonnegative(gram: Array, target: Array) -> Array:
    return solve_constrained(gram, target[None], "nonnegative", initial=np.zeros((1, len(target))))[0]


@jit_fastmath_kernel
def _run_gauss_newton(
    log_values: Array, profiles: Array, offset: float, root_weights: Array, n_steps: int, abundances: Array
) -> None:
    """Take `n_steps` damped steps for each row of `abundances`, in place."""
    k, n_genes = profiles.shape
    jacobian, factors, response = np.empty((k, n_genes)), np.empty(n_genes), np.empty((1, n_genes))
    for sample in range(len(abundances)):
        for _ in range(n_steps):
            signal = abundances[sample] @ profiles
            for gene in range(n_genes):
                expected = signal[gene] + offset
                factors[gene] = root_weights[gene] / expected
                residual = log_values[sample, gene] - np.log(expected)
                response[0, gene] = root_weights[gene] * residual + factors[gene] * signal[gene]
            for i in range(k):
                for gene in range(n_genes):
                    jacobian[i, gene] = factors[gene] * profiles[i, gene]
            solution = abundances[sample : sample + 1].copy()
            run_active_set(jacobian @ jacobian.T, response @ jacobian.T, solution, np.inf, False)
            for i in range(k):
                abundances[sample, i] += _STEP_LENGTH * (solution[0, i] - abundances[sample, i])
