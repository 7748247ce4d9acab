"""Linear models of one value per sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from cytostate._numerics.blocks import Array

from .design import NotTestableError, build_covariate_basis, check_estimable, encode_column

EFFECT_COLUMNS = [
    "level",
    "reference",
    "n_level",
    "effect",
    "ci_low",
    "ci_high",
    "correlation",
    "statistic",
    "df",
    "pvalue",
]
_TOLERANCE = 1e-8


def fit_linear_effects(values: pd.Series, column: pd.Series, covariates: Sequence[pd.Series]) -> list[dict[str, Any]]:
    """Estimate the slope of `values` on a numeric `column`, or each level's difference from the first level.

    All inputs have one complete row per sample. Returns one dict of `EFFECT_COLUMNS` per coefficient.
    """
    from statsmodels.regression.linear_model import OLS

    n_rows = len(values)
    if n_rows < 3:
        raise NotTestableError("at least 3 samples are required")
    tested, levels = encode_column(column)
    covariate_basis = build_covariate_basis(covariates, n_rows)
    check_estimable(tested, covariate_basis)
    # Standardise, so that a column in large units does not make the design numerically rank-deficient.
    std = tested.std(axis=0)
    design = np.column_stack([(tested - tested.mean(axis=0)) / std, np.ones(n_rows), covariate_basis])
    if n_rows <= design.shape[1]:
        raise NotTestableError("the model has no residual degrees of freedom")
    fit = OLS(values.to_numpy(dtype=np.float64), design, hasconst=True).fit()
    if fit.ssr <= 1e-24 * fit.uncentered_tss:
        raise NotTestableError("the feature has no residual variance")
    groups, pseudoinverse, df = pd.factorize(column)[0], fit.model.pinv_wexog, fit.df_resid
    residual_df = 1 - np.einsum("ij,ji->i", design, pseudoinverse)
    rows = []
    for i, weights in enumerate(pseudoinverse[: tested.shape[1]] / std[:, None]):
        effect, standard_error = fit.params[i] / std[i], fit.bse[i] / std[i]
        row = {"effect": effect, "correlation": effect / np.hypot(effect, standard_error * np.sqrt(df))}
        if levels:
            row |= {"level": levels[i + 1], "reference": levels[0], "n_level": tested[:, i].sum()}
        test = _compute_t_test(effect, standard_error, df)
        if levels or groups.max() == 1:
            test = _select_conservative_test(test, effect, weights, fit.resid, residual_df, groups)
        rows.append(row | test)
    return rows


def _select_conservative_test(
    student_test: dict[str, Any], effect: float, weights: Array, residuals: Array, residual_df: Array, groups: Array
) -> dict[str, Any]:
    """Return the more conservative of Student's and Welch's test; the latter uses HC2 errors (MacKinnon & White 1985).

    With unequal group sizes, Student's test is anti-conservative if the smaller group has the larger variance, and
    Welch's if the values are skewed. The arrays are (n_samples,): `effect` is ``weights @ values``, `residual_df` is
    one minus the leverage, and `groups` holds integer codes.
    """
    contributes = np.abs(weights) > _TOLERANCE * np.abs(weights).max()
    if (residual_df[contributes] < _TOLERANCE).any():
        return {"note": "a group has only one sample, so its variance is unknown"}
    group_variances = np.bincount(
        groups[contributes], (weights * residuals)[contributes] ** 2 / residual_df[contributes]
    )
    if group_variances.sum() == 0:
        return student_test
    group_dfs = np.bincount(groups[contributes], residual_df[contributes])
    fractions, group_dfs = group_variances[group_dfs > 0] / group_variances.sum(), group_dfs[group_dfs > 0]
    # The Welch-Satterthwaite df is too high when a group's variance is underestimated; squared fractions bound it.
    df = min(terms.sum() ** 2 / (terms**2 / group_dfs).sum() for terms in (fractions, fractions**2))
    return max(
        student_test,
        _compute_t_test(effect, np.sqrt(group_variances.sum()), df),
        key=lambda test: (test["pvalue"], test["ci_high"]),
    )


def _compute_t_test(effect: float, standard_error: float, df: float) -> dict[str, Any]:
    from scipy.special import stdtr, stdtrit

    statistic, margin = effect / standard_error, stdtrit(df, 0.975) * standard_error
    interval = {"ci_low": effect - margin, "ci_high": effect + margin}
    return interval | {"statistic": statistic, "df": float(df), "pvalue": 2 * stdtr(df, -abs(statistic))}
