"""Infer the lineage of cells that the rules leave open, by linear discriminant analysis on the whole panel."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.row_blocks import RowBlocks

from .calls import Rule

MIN_TRAINING_CELLS = 20
# Log prior odds of a listed class against "other", if the classes cover the tissue and if they do not.
LOG_ODDS_EXHAUSTIVE, LOG_ODDS_PARTIAL = 7.0, 2.0
_MAX_TRAINING_CELLS = 50_000
_SHRINKAGE = 0.05
_VALUE_RANGE = (-1.0, 1.5)  # limits the leverage of outliers


@dataclass(frozen=True)
class LineageDiscriminant:
    """Linear scores of the classes `codes`: which class a cell is, and whether it is of that class or of none."""

    codes: Array  # (n_classes,)
    means: Array  # (n_markers,), substituted for missing values
    class_weights: Array  # (n_markers + 1, n_classes), the intercept last
    presence_weights: Array  # the same shape: the log odds of each class against "other"


def infer_lineage(rows: RowBlocks, codes: Array, scores: Array, rules: Sequence[Rule], *, is_exhaustive: bool) -> Array:
    """Return `codes` with the cells reassigned that match the rules of no class or of several.

    `rows` holds all normalized markers; `codes` and `scores` are the result of `call_lineage`. The cells that match
    exactly one class train the discriminant, which needs two classes of `MIN_TRAINING_CELLS` cells.
    """
    n_classes = scores.shape[1]
    n_matches = sum(score > 0 for score in scores.T)
    training = np.flatnonzero(n_matches == 1)
    if len(training) > _MAX_TRAINING_CELLS:
        training = np.sort(np.random.default_rng(0).choice(training, _MAX_TRAINING_CELLS, replace=False))
    is_trained = np.bincount(codes[training], minlength=n_classes) >= MIN_TRAINING_CELLS
    # A cell that matches a class which is too rare to train keeps its label.
    is_open = (n_matches != 1) & (codes >= 0) & ~(scores[:, ~is_trained] > 0).any(axis=1)
    if is_trained.sum() < 2 or not is_open.any():
        return codes
    training = training[is_trained[codes[training]]]
    log_odds = LOG_ODDS_EXHAUSTIVE if is_exhaustive and is_trained.all() else LOG_ODDS_PARTIAL
    model = _fit_discriminant(np.asarray(rows.take(training)), codes[training], rules, log_odds)
    return rows.map_concat(_assign_block, model, by_row=[codes, scores, is_open])


def _fit_discriminant(values: Array, labels: Array, rules: Sequence[Rule], log_odds: float) -> LineageDiscriminant:
    """Fit Gaussian classes with a shared covariance to `values` (n_cells, n_markers).

    "other" has no training cells. It is modelled on the markers of the rules, as cells that are as dim in each marker
    as the classes that do not use it.
    """
    values = np.ma.masked_invalid(values.clip(*_VALUE_RANGE).astype(np.float64))
    means = values.mean(axis=0).filled(0)
    values = values.filled(means)
    codes, indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    centroids = np.array([values[labels == code].mean(axis=0) for code in codes])
    residuals = values - centroids[indices]
    covariance = residuals.T @ residuals / len(values)

    def compute_weights(points: Array, columns: Sequence[int]) -> Array:
        block = covariance[np.ix_(columns, columns)]
        ridge = _SHRINKAGE * max(np.diag(block).mean(), 1e-6) * np.eye(len(columns))
        weights = np.zeros((len(means) + 1, len(points)))
        weights[columns] = np.linalg.solve((1 - _SHRINKAGE) * block + ridge, points[:, columns].T)
        weights[-1] = -0.5 * (points * weights[:-1].T).sum(axis=1)
        return weights

    class_weights = compute_weights(centroids, list(range(len(means))))
    class_weights[-1] += np.log(counts)
    rule_columns = sorted({j for rule in rules for j in rule.positive})
    other = np.zeros(len(means))
    for j in rule_columns:
        is_negative = ~np.isin(labels, [rule.code for rule in rules if j in rule.positive])
        other[j] = min(values[is_negative, j].mean(), 0) if is_negative.any() else -0.5
    weights = compute_weights(np.vstack([centroids, other]), rule_columns)
    weights[-1, -1] -= log_odds
    return LineageDiscriminant(codes, means, class_weights, weights[:, :-1] - weights[:, -1:])


def _assign_block(block: Array, codes: Array, scores: Array, is_open: Array, model: LineageDiscriminant) -> Array:
    values = block[is_open].clip(*_VALUE_RANGE)
    values = np.column_stack([np.where(np.isnan(values), model.means, values), np.ones(len(values))])
    best = (values @ model.class_weights).argmax(axis=1)
    is_present = (values @ model.presence_weights)[np.arange(len(best)), best] > 0
    assigned = codes.copy()
    assigned[is_open] = np.where(is_present | (scores[is_open] > 0).any(axis=1), model.codes[best], codes[is_open])
    return assigned
