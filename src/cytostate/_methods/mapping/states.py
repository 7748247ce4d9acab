"""Reference cell states: clustering, expression profiles and gene selection."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import xlogy

from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import normalize_total
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.svd import compute_truncated_svd

_PSEUDOCOUNT = 0.5
_MIN_CELLS = 5
_N_PCS = 16
_LIBRARY_SIZE_OFFSET = 0.3  # in mean library sizes; bounds the cell count inferred for a low-RNA state
_STATES_PER_COMPONENT, _MAX_STATES = 4, 40


@dataclass(frozen=True)
class SpotMixtures:
    """State fractions of shape (n_spots, n_states), and the reconstruction error of each spot."""

    fractions: Array
    error: Array
    error_kind: str
    diagnostics: dict[str, float] = field(default_factory=dict)


def compute_state_profiles(counts: Array) -> Array:
    """Normalize summed `counts` (n_states, n_genes) to proportions in each state, with a pseudocount."""
    return (counts + _PSEUDOCOUNT) / (counts + _PSEUDOCOUNT).sum(axis=1, keepdims=True)


def select_informative_genes(counts: Array, n_genes: int) -> Array:
    """Return the sorted indices of the genes of `counts` (n_states, n_genes) with the largest deviance."""
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    deviance = (xlogy(counts, counts) - xlogy(counts, expected)).sum(axis=0)
    return np.sort(np.argsort(-deviance, kind="stable")[:n_genes])


def compute_marker_scores(profiles: Array) -> Array:
    """Return each gene's term in the KL divergence of `profiles` (n_states, n_genes) from their mean."""
    return profiles * np.log2(profiles / profiles.mean(axis=0))


def compute_state_means(values: Array, states: Array) -> Array:
    """Average the rows of `values` (n_cells, n_columns) by state; the result is (n_states, n_columns)."""
    return np.column_stack([np.bincount(states, column) for column in values.T]) / np.bincount(states)[:, None]


def compute_spot_weights(fractions: Array, weights: Array, states: Array, state_totals: Array) -> Array:
    """Convert count `fractions` (n_spots, n_states) to mean component weights (n_spots, n_components)."""
    sizes = state_totals / np.bincount(states) + _LIBRARY_SIZE_OFFSET * state_totals.sum() / len(states)
    n_cells = fractions / sizes
    return n_cells / n_cells.sum(axis=1, keepdims=True) @ compute_state_means(weights, states)


def cluster_states(cells: RowBlocks, weights: Array, rng: np.random.Generator) -> Array:
    """Cluster cells by expression and by `weights` (n_cells, n_components), and return their state codes.

    There are several states per component, because spot weights are confined to the convex hull of the state means.
    """
    n_components = weights.shape[1]
    scores = compute_truncated_svd(cells.apply(normalize_total, 1e4, "sqrt"), _N_PCS, rng, n_rounds=2).scores
    parts = [part * weight / (np.sqrt(part.var(axis=0).sum()) or 1) for part, weight in [(scores, 1), (weights, 0.5)]]
    return _cluster_divisively(
        np.hstack(parts), max(n_components, min(_STATES_PER_COMPONENT * n_components, _MAX_STATES))
    )


def _cluster_divisively(points: Array, n_states: int) -> Array:
    """Split the cluster with the largest gain until there are `n_states` or none can be split (Boley 1998)."""
    states = np.zeros(len(points), dtype=np.int64)
    splits = [_find_best_split(points)]
    while len(splits) < n_states:
        best_state = int(np.argmax([gain for gain, _ in splits]))
        gain, is_upper = splits[best_state]
        if gain == 0:
            break
        states[np.flatnonzero(states == best_state)[is_upper]] = len(splits)
        splits.append(_find_best_split(points[states == len(splits)]))
        splits[best_state] = _find_best_split(points[states == best_state])
    return states


def _find_best_split(points: Array) -> tuple[float, Array]:
    """Return the sum of squares removed by the best split on the first principal axis, and the mask of one side."""
    n = len(points)
    if n < 2 * _MIN_CELLS:
        return 0.0, np.zeros(n, dtype=bool)
    centred = points - points.mean(axis=0, dtype=np.float64)
    projections = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1]
    sorted_projections, n_below = np.sort(projections), np.arange(1, n)
    gains = np.cumsum(sorted_projections)[:-1] ** 2 * n / (n_below * (n - n_below))
    gains[(np.minimum(n_below, n - n_below) < _MIN_CELLS) | (np.diff(sorted_projections) == 0)] = 0
    return float(gains.max()), projections > sorted_projections[gains.argmax()]
