"""Prediction of a binary outcome, and its receiver operating characteristic (ROC)."""

import numpy as np
import pandas as pd

from cytostate._numerics.blocks import Array

_N_REPEATS = 10
_Z_95 = 1.959963984540054


def fit_coefficients(features: Array, target: Array) -> Array:
    """Fit ridge logistic regression to a boolean `target`, or least squares to a numeric one.

    `features` is (n_patients, n_features). Returns (1 + n_features,) coefficients, the intercept first.
    """
    from sklearn.linear_model import LogisticRegression

    mean, std = features.mean(axis=0), features.std(axis=0)
    std = np.where(std > 0, std, 1)
    standardized = (features - mean) / std
    if target.dtype == bool:
        model = LogisticRegression(solver="newton-cholesky").fit(standardized, target)
        intercept, slopes = model.intercept_[0], model.coef_[0] / std
    else:
        # Proportions sum to 1 only up to float32 rounding, which `rcond` keeps out of the fit.
        intercept = target.mean()
        slopes = np.linalg.lstsq(standardized, target - intercept, rcond=1e-6)[0] / std
    return np.append(intercept - mean @ slopes, slopes)


def predict_scores(coefficients: Array, features: Array) -> Array:
    """Return the (n_patients,) linear predictor."""
    return coefficients[0] + features @ coefficients[1:]


def predict_leave_one_out(features: Array, target: Array) -> Array:
    """Return each patient's score under a model fitted to all other patients."""
    training_masks = ~np.eye(len(target), dtype=bool)
    return np.array(
        [
            predict_scores(fit_coefficients(features[mask], target[mask]), features[i])
            for i, mask in enumerate(training_masks)
        ]
    )


def predict_cross_validated(
    features: Array, target: Array, classes: Array, n_folds: int, rng: np.random.Generator
) -> Array:
    """Return each held-out patient's quantile in a normal fit to the training scores, averaged over repeated splits.

    Pooling raw scores of different models biases a null AUC below 0.5. Ranking within the held-out fold inflates the
    AUC of a weak model, because the composition of a stratified fold depends on the patient's class.
    """
    from scipy.special import ndtr
    from sklearn.model_selection import RepeatedStratifiedKFold

    quantiles = np.zeros(len(target))
    splits = RepeatedStratifiedKFold(n_splits=n_folds, n_repeats=_N_REPEATS, random_state=int(rng.integers(2**32)))
    for train, test in splits.split(features, classes):
        scores = predict_scores(fit_coefficients(features[train], target[train]), features)
        quantiles[test] += ndtr((scores[test] - scores[train].mean()) / (scores[train].std() or 1))
    return quantiles / _N_REPEATS


def compute_roc(
    scores: Array, classes: Array, *, cross_validated: bool = False
) -> tuple[pd.DataFrame, dict[str, float]]:
    """Return the ROC curve, and the AUC with its 95% interval. Higher scores always predict the positive class."""
    from sklearn.metrics import auc, roc_curve

    false_rate, true_rate, _ = roc_curve(classes, scores)
    curve = pd.DataFrame({"false_positive_rate": false_rate, "true_positive_rate": true_rate})
    area = auc(false_rate, true_rate)
    # Under cross-validation each patient is also in the others' training sets, which up to doubles the variance.
    low, high = _compute_auc_interval(area, int(classes.sum()), int((~classes).sum()), 2 if cross_validated else 1)
    return curve, {"auc": area, "ci_low": low, "ci_high": high}


def _compute_auc_interval(area: float, n_positive: int, n_negative: int, inflation: float) -> tuple[float, float]:
    """Return the score interval of Newcombe (2006). Unlike a bootstrap interval, it has a width at AUC 0 and 1."""
    candidates = np.append(np.linspace(0, 1, 10_001), area)
    size_factor = 1 + ((n_positive + n_negative) / 2 - 1) * (
        (1 - candidates) / (2 - candidates) + candidates / (1 + candidates)
    )
    variance = inflation * candidates * (1 - candidates) * size_factor / (n_positive * n_negative)
    accepted = candidates[((candidates - area) ** 2 <= _Z_95**2 * variance) | (candidates == area)]
    return accepted.min(), accepted.max()
