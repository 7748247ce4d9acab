"""Stage 0 of XDec-SM: marker gene selection by Welch's t-tests, and the labelling of fitted profiles."""

from collections.abc import Sequence

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import correlate_columns


def run_welch_test(first: Array, second: Array) -> tuple[Array, Array]:
    """Return the two-sided p-value (NaN if undefined) and the difference of means for each column of two groups."""
    from scipy.stats import ttest_ind_from_stats

    difference = first.mean(axis=0) - second.mean(axis=0)
    if min(len(first), len(second)) < 2:
        return np.full(len(difference), np.nan), difference
    # ttest_ind itself would warn about every constant gene.
    first_std, second_std = first.std(axis=0, ddof=1), second.std(axis=0, ddof=1)
    test = ttest_ind_from_stats(difference, first_std, len(first), 0, second_std, len(second), equal_var=False)
    return np.where(first_std + second_std > 0, test.pvalue, np.nan), difference


def select_welch_markers(
    profiles: Array, classes: Array, pairs: Sequence[tuple[int, int]], n_markers: int, max_pvalue: float
) -> Array:
    """Return the sorted indices of the significant genes with the `n_markers` largest differences in each direction.

    Each class of `profiles` (n_profiles, n_genes) is tested against the rest, and each of `pairs` against each other.
    """
    comparisons = [(classes == code, classes != code) for code in np.unique(classes)]
    comparisons += [(classes == first, classes == second) for first, second in pairs]
    selected = []
    for first, second in comparisons:
        pvalues, difference = run_welch_test(profiles[first], profiles[second])
        significant = np.flatnonzero(pvalues < max_pvalue)
        ranked = significant[np.argsort(difference[significant], kind="stable")]
        selected += [ranked[:n_markers], ranked[-n_markers:]]
    return np.unique(np.concatenate(selected))


def select_top_indices(scores: Array, n: int) -> Array:
    """Return the sorted indices of the `n` largest positive `scores`."""
    top = np.argsort(-scores, kind="stable")[:n]
    return np.sort(top[scores[top] > 0])


def correlate_with_classes(profiles: Array, references: Array, classes: Array) -> Array:
    """Return the mean Spearman correlation (n_profiles, n_classes) of each profile with the references of a class."""
    from scipy.stats import rankdata

    correlations = correlate_columns(rankdata(profiles, axis=1).T, rankdata(references, axis=1).T)
    return np.stack([correlations[:, classes == code].mean(axis=1) for code in np.unique(classes)], axis=1)
