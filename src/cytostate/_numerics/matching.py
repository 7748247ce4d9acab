"""Similarity, one-to-one matching and clustering of components, which are the columns of genes x components arrays."""

import numpy as np

from .blocks import Array
from .statistics import build_membership_matrix


def normalize_columns(matrix: Array, *, center: bool = False) -> Array:
    """Scale columns to unit norm, in float64. A column that is zero after centring stays zero."""
    columns = np.array(np.transpose(matrix), dtype=np.float64, order="C")  # NumPy reduces long rows much faster
    tolerance = 1e-12 * np.sqrt(np.vecdot(columns, columns))
    if center:
        columns -= columns.mean(axis=1, keepdims=True)
    norms = np.sqrt(np.vecdot(columns, columns))
    columns /= np.where(norms > tolerance, norms, np.inf)[:, None]
    return columns.T


def correlate_columns(a: Array, b: Array, *, center: bool = True) -> Array:
    """Return the Pearson correlations (cosines if not `center`) of the columns of `a` and `b`; 0 if constant."""
    return np.clip(normalize_columns(a, center=center).T @ normalize_columns(b, center=center), -1, 1)


def match_columns(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the column of `b` that the Hungarian algorithm assigns to each column of `a`, and their correlation.

    If `b` has fewer columns, unassigned columns get -1 and 0.
    """
    from scipy.optimize import linear_sum_assignment

    correlation = correlate_columns(a, b)
    a_indices, b_indices = linear_sum_assignment(correlation, maximize=True)
    matches, values = np.full(a.shape[1], -1), np.zeros(a.shape[1])
    matches[a_indices], values[a_indices] = b_indices, correlation[a_indices, b_indices]
    return matches, values


def group_similar(similarity: Array, threshold: float) -> Array:
    """Cluster by average linkage down to a mean similarity of `threshold`. Labels count from 0 by first occurrence."""
    from scipy.cluster.hierarchy import fcluster, linkage

    if len(similarity) < 2:
        return np.zeros(len(similarity), dtype=np.int64)
    distances = np.maximum(1 - similarity[np.triu_indices(len(similarity), 1)], 0)
    labels = fcluster(linkage(distances, "average"), 1 - threshold, "distance")
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first.argsort().argsort()[inverse]


def find_recurring_groups(similarity: Array, sources: Array, threshold: float, min_sources: int) -> list[Array]:
    """Return the member indices of each cluster with at least `min_sources` distinct runs or samples.

    Clusters are sorted by decreasing number of sources.
    """
    labels = group_similar(similarity, threshold)
    groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    support = [len(np.unique(sources[members])) for members in groups]
    return [groups[i] for i in np.argsort(np.negative(support), kind="stable") if support[i] >= min_sources]


def compute_consensus(programs: Array, groups: list[Array]) -> Array:
    """Return the normalised mean of the unit-norm columns of each group, of shape (n_genes, n_groups)."""
    unit = normalize_columns(programs)
    means = np.zeros((len(unit), len(groups)))
    for column, members in enumerate(groups):
        means[:, column] = unit[:, members].mean(axis=1)
    return normalize_columns(means)


def find_top_rows(scores: Array, n: int) -> Array:
    """Return the row indices of the `n` largest scores per column, of shape (n, n_columns). The sort is stable."""
    n = min(n, len(scores))
    top = np.empty((n, scores.shape[1]), dtype=np.int64)
    for i, negated in enumerate(np.negative(scores.T, order="C")):
        candidates = np.flatnonzero(~(negated > np.partition(negated, n - 1)[n - 1]))
        top[:, i] = candidates[np.argsort(negated[candidates], kind="stable")[:n]]
    return top


def compute_top_overlap(a: Array, b: Array, n: int) -> Array:
    """Return the fraction of top-`n` rows that each column of `a` has in common with each column of `b`.

    Only positive scores count. The denominator is the length of the longer list.
    """
    a_members, b_members = (
        build_membership_matrix(
            [top[column[top] > 0] for top, column in zip(find_top_rows(scores, n).T, scores.T, strict=True)], len(a)
        )
        for scores in (a, b)
    )
    return (a_members @ b_members.T).toarray() / np.maximum.outer(
        np.diff(a_members.indptr), np.diff(b_members.indptr)
    ).clip(1)
