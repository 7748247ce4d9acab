"""Detection of the scale of an expression matrix. A log base is only ever inferred from exact evidence."""

import math
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import compute_column_moments, compute_row_sums, invert_log_values, with_values
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.row_summary import RowSummary, sample_rows

# "counts" and "normalized" are both linear. Only the row sums of counts are library sizes.
Scale: TypeAlias = Literal["counts", "normalized", "log", "signed", "mixed", "unknown"]

MAX_LOG_VALUE = 30  # log2 of a billion reads
_SAMPLED_GENES = 30
_MIN_INTEGERS = 20  # fewer values can all be integers by chance


class ValueScale(NamedTuple):
    """The scale of a matrix. `log_base` is set if it is known to hold ``log(1 + x)`` to that base."""

    kind: Scale
    log_base: float | None = None


_COUNTS, _LINEAR = ValueScale("counts"), ValueScale("normalized")
_LOG, _UNKNOWN = ValueScale("log"), ValueScale("unknown")
# Square roots can exceed `MAX_LOG_VALUE`; they are tested so that they do not pass as linear.
_ROOT_INVERSES: dict[ValueScale, Any] = {_LINEAR: np.positive, _UNKNOWN: np.square}
_INVERSES = _ROOT_INVERSES | {ValueScale("log", b): partial(invert_log_values, base=b) for b in (math.e, 2.0, 10.0)}


def detect_scale(rows: RowBlocks, summary: RowSummary, recorded: ValueScale | None) -> ValueScale:
    """Detect the scale of non-negative values that are not all integers. `recorded` is what scanpy's metadata imply."""
    may_be_log = find_possible_log_rows(summary)
    is_linear = (summary.maximum > MAX_LOG_VALUE) | (
        (summary.n_fractional == 0) & (summary.n_positive >= _MIN_INTEGERS)
    )
    if not is_linear.any():
        return _detect_small_scale(rows, sample_rows(rows, summary, may_be_log), recorded)
    if may_be_log.any():
        sample = sample_rows(rows, summary, may_be_log)
        exact = _find_exact_scale(sample, _INVERSES)
        is_distinct = (summary.n_fractional == 0) | (summary.maximum > 10 * MAX_LOG_VALUE)
        if exact.kind == "log" if exact else is_distinct[is_linear].all() and _resembles_logs(sample):
            return ValueScale("mixed")
    sample = sample_rows(rows, summary, summary.maximum > 0)
    exact = _find_exact_scale(sample, _ROOT_INVERSES)
    if exact == _UNKNOWN or (exact is None and (recorded == _UNKNOWN or _has_unit_variance(rows))):
        return _UNKNOWN
    return classify_linear(sample)


def find_possible_log_rows(summary: RowSummary) -> Array:
    """Return a mask of the rows whose values are fractional and small enough to be logarithms."""
    return (summary.n_fractional > 0) & (summary.maximum <= MAX_LOG_VALUE)


def classify_linear(sample: sparse.csr_array) -> ValueScale:
    """Tell counts, which RSEM or ambient correction can make fractional, from normalised values.

    The total of counts grows at least in proportion to the number of detected genes. After normalisation it does not.
    """
    covariance = np.cov(np.log([np.diff(sample.indptr), compute_row_sums(sample)]), bias=True)
    is_proportional = covariance[0, 1] > 1e-9 + np.sqrt(covariance[0, 0] * covariance.diagonal().max()) / 2
    if np.mean(sample.data % 1 == 0) > 0.25 or (
        is_proportional and not _find_exact_scale(sample, {_LINEAR: np.positive})
    ):
        return _COUNTS
    return _LINEAR


def _detect_small_scale(rows: RowBlocks, sample: sparse.csr_array, recorded: ValueScale | None) -> ValueScale:
    """Detect the scale of values up to `MAX_LOG_VALUE`, which can be logs or linear."""
    exact = _find_exact_scale(sample, _INVERSES)
    if exact == _LINEAR:  # logs from arrays can have equal sums too
        is_symmetric = _compute_skewness(sample.data) < 1
        return _LOG if is_symmetric else _UNKNOWN if _resembles_logs(sample) else classify_linear(sample)
    if exact is not None:
        return exact
    if recorded == _UNKNOWN or _has_unit_variance(rows) or _is_arcsinh_or_clr(sample):
        return _UNKNOWN
    return recorded or (_LOG if _resembles_logs(sample) else _COUNTS if _resembles_counts(sample) else _UNKNOWN)


def _find_exact_scale(sample: sparse.csr_array, inverses: dict[ValueScale, Any]) -> ValueScale | None:
    """Return the only scale whose inverse gives integers, counts times a size factor per row, or equal row sums.

    Each value stands for the interval that its rounding allows, so the number of decimals cannot change the answer.
    """
    probe = sample.data[:: len(sample.data) // 2000 + 1]
    error = next((10.0**-d / 2 for d in range(1, 7) if np.allclose(probe, probe.round(d), rtol=2e-7, atol=0)), 0)
    distinct = [np.unique(row)[:3] for row in np.split(sample.data, sample.indptr[1:-1])]
    smallest = np.reshape([row[[0, 1, -1]] for row in distinct if len(row) > 1 and row[0] > 10 * error], (-1, 3))
    integers, multiples, equal_sums = set(), set(), set()
    for scale, invert in inverses.items():
        lower, upper = map(invert, _get_bounds(sample.data, error))
        if np.all(lower <= np.floor(upper)) and np.count_nonzero(upper - lower < 0.1) >= _MIN_INTEGERS:
            integers.add(scale)
        lower, upper = (compute_row_sums(with_values(sample, bound)) for bound in (lower, upper))
        if len(lower) > 2 and lower.max() <= upper.min() * (1 + 1e-4):
            equal_sums.add(scale)
        # The three smallest values of a cell stand for a count of 1 and two other small counts.
        counts = (invert(smallest) / invert(smallest[:, :1])).round().clip([1, 2, 2], [1, 10, 20])
        lower, upper = (invert(values) / counts for values in _get_bounds(smallest, error))
        is_testable = len(smallest) >= min(_MIN_INTEGERS, len(distinct) / 2)
        if is_testable and np.mean(lower.max(axis=1) <= upper.min(axis=1)) >= 0.9:
            multiples.add(scale)
    evidence = integers, equal_sums & multiples, multiples, equal_sums
    return next((scales.pop() for scales in evidence if len(scales) == 1), None)


def _get_bounds(values: Array, error: float) -> tuple[Array, Array]:
    return values * (1 - 1e-6) - error, values * (1 + 1e-6) + error  # 1e-6 covers float32 arithmetic


def _is_arcsinh_or_clr(sample: sparse.csr_array) -> bool:
    """Return whether `sinh` recovers counts or equal sums, or `expm1` recovers counts times a factor per gene."""
    n_detected = np.bincount(sample.indices)
    genes = np.argsort(np.abs(n_detected - sample.shape[0] / 2), kind="stable")[:_SAMPLED_GENES]
    by_gene = sparse.csr_array(sample[:, genes[n_detected[genes] > 0]].T)
    is_arcsinh = _find_exact_scale(sample, {_UNKNOWN: np.sinh, _LINEAR: np.positive}) == _UNKNOWN
    return is_arcsinh or _find_exact_scale(by_gene, {_UNKNOWN: np.expm1, _LINEAR: np.positive}) == _UNKNOWN


def _has_unit_variance(rows: RowBlocks) -> bool:
    """Return whether genes were divided by their standard deviation. Clipping leaves only some at variance 1."""
    variance = compute_column_moments(rows).variance
    n_unit = max(np.count_nonzero(np.abs(variance * ddof - 1) < 1e-3) for ddof in (1, 1 - 1 / rows.shape[0]))
    return bool(n_unit >= max(5, np.count_nonzero(variance) / 20))


def _resembles_logs(sample: sparse.csr_array) -> bool:
    """Return whether the values lack the long tail of linear expression, or exponentiate to plausible library sizes."""
    skewness = _compute_skewness(sample.data)
    log_sizes = np.log(compute_row_sums(with_values(sample, invert_log_values(sample.data, 2))))
    return bool(skewness < 1 or (skewness < 5 and log_sizes.std() < 0.75))


def _resembles_counts(sample: sparse.csr_array) -> bool:
    """Return whether most values are at most 2, and the top genes have Poisson noise, which a log would compress."""
    gene_sums = sample.sum(axis=0)
    genes = np.argsort(-gene_sums)[: np.count_nonzero(gene_sums) // 20 + 1]
    expected = np.outer(compute_row_sums(sample), gene_sums[genes]) / gene_sums.sum()
    dispersion = ((sample[:, genes].toarray() - expected) ** 2).sum(axis=0) / gene_sums[genes]
    return bool(np.median(sample.data) <= 2 and np.median(dispersion) > 0.75)


def _compute_skewness(values: Array) -> float:
    return float(np.mean((values - values.mean()) ** 3) / max(values.var() ** 1.5, 1e-300))
