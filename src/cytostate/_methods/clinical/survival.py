"""Kaplan-Meier curves, the log-rank test and Cox regression, through statsmodels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cytostate._numerics.blocks import Array

from .design import NotTestableError, build_covariate_basis, check_estimable, encode_column, is_categorical

COX_COLUMNS = ["level", "reference", "hazard_ratio", "ci_low", "ci_high", "pvalue"]
_Z_95 = 1.959963984540054
_MAX_STANDARD_ERROR = 30  # of a log hazard ratio; a larger one indicates a monotone likelihood
_MAX_MISSINGNESS_DIFFERENCE = 0.2
_MIN_GROUP_SIZE = 5  # the tests are asymptotic: for a group of one, the type I error is about 1/7


@dataclass(frozen=True)
class FollowUp:
    """The follow-up of the patients in one analysis, as (n_patients,) arrays."""

    time: Array
    event: Array
    strata: Array | None

    def select_rows(self, rows: Array) -> "FollowUp":
        """Return the follow-up of the selected patients."""
        return FollowUp(self.time[rows], self.event[rows], None if self.strata is None else self.strata[rows])


def is_missingness_informative(counts: Array) -> bool:
    """Return whether follow-up times are missing mainly for one event class.

    `counts` is (2, 2) int: censored and event, by time present and missing. The result is true if just one class has
    no time at all, or if the missing fractions differ by `_MAX_MISSINGNESS_DIFFERENCE` with Fisher's p < 0.01.
    """
    if not counts.any(axis=1).all():
        return False
    fractions = counts[:, 1] / counts.sum(axis=1)
    if np.ptp(fractions) < _MAX_MISSINGNESS_DIFFERENCE:
        return False
    from scipy.stats import fisher_exact

    return bool(fractions.max() == 1 or fisher_exact(counts).pvalue < 0.01)


def split_groups(values: pd.Series, quantile: float) -> pd.Series:
    """Return a categorical unchanged; split numbers into "high" (above `quantile`) and "low"."""
    if is_categorical(values):
        return values.cat.remove_unused_categories()
    cutoff = values.quantile(quantile)
    is_high = values > cutoff if cutoff < values.max() else values >= cutoff
    return pd.Series(pd.Categorical.from_codes(is_high.astype(int), ["low", "high"])).cat.remove_unused_categories()


def estimate_kaplan_meier(follow_up: FollowUp, groups: pd.Series) -> pd.DataFrame:
    """Estimate each group's survival at time 0 and at every follow-up time, with a log-log 95% band."""
    from statsmodels.duration.survfunc import SurvfuncRight

    curves = []
    for code, group in enumerate(groups.cat.categories):
        mask = groups.cat.codes.to_numpy() == code
        time, event = follow_up.time[mask], follow_up.event[mask]
        times, time_index = np.unique(np.append(time, 0), return_inverse=True)
        exits, events = (np.bincount(time_index[:-1], weights, len(times)) for weights in (None, event))
        survival, error = np.ones(len(times)), np.zeros(len(times))
        with np.errstate(all="ignore"):
            if event.any():
                fit = SurvfuncRight(time, event)
                step = np.searchsorted(fit.surv_times, times, side="right")
                survival, error = np.append(1, fit.surv_prob)[step], np.append(0, fit.surv_prob_se)[step]
            width = np.exp(_Z_95 * np.nan_to_num(error / np.abs(survival * np.log(survival))))
        columns = {"time": times, "survival": survival, "ci_low": survival**width, "ci_high": survival ** (1 / width)}
        counts = {"at_risk": exits[::-1].cumsum()[::-1], "events": events, "censored": exits - events}
        curves.append(
            pd.DataFrame(
                {"group": str(group), **columns, **{name: count.astype(int) for name, count in counts.items()}}
            )
        )
    return pd.concat(curves, ignore_index=True)


def compute_logrank_test(follow_up: FollowUp, groups: pd.Series) -> tuple[float, float]:
    """Return the chi-squared statistic and p-value among groups of at least `_MIN_GROUP_SIZE`, or NaN if undefined."""
    from statsmodels.duration.survfunc import survdiff

    mask = _is_in_large_group(groups)
    follow_up, codes = follow_up.select_rows(mask), groups.cat.codes.to_numpy()[mask]
    if len(np.unique(codes)) < 2 or not follow_up.event.any():
        return np.nan, np.nan
    try:
        return survdiff(follow_up.time, follow_up.event, codes, strata=follow_up.strata)
    except np.linalg.LinAlgError:
        return np.nan, np.nan


def estimate_hazard_ratios(
    follow_up: FollowUp, values: pd.Series, covariates: Sequence[pd.Series]
) -> list[dict[str, Any]]:
    """Estimate Cox hazard ratios per standard deviation of a number, or of each level against the first level."""
    size_note = f"the hazard ratio would be based on fewer than {_MIN_GROUP_SIZE} patients"
    if not is_categorical(values):
        if values.nunique() > 1 and len(values) - values.value_counts().max() < _MIN_GROUP_SIZE:
            raise NotTestableError(size_note)
        return _fit_cox(follow_up, values, covariates)
    mask = _is_in_large_group(values)
    small_group_rows = [{"level": str(level), "note": size_note} for level in values[~mask].unique()]
    if small_group_rows and values[mask].nunique() < 2:
        raise NotTestableError(size_note)
    return (
        _fit_cox(follow_up.select_rows(mask), values[mask], [column[mask] for column in covariates]) + small_group_rows
    )


def _is_in_large_group(labels: pd.Series) -> Array:
    codes = labels.cat.codes.to_numpy()
    return np.bincount(codes)[codes] >= _MIN_GROUP_SIZE


def _fit_cox(follow_up: FollowUp, values: pd.Series, covariates: Sequence[pd.Series]) -> list[dict[str, Any]]:
    from .cox import CoxModel

    if not follow_up.event.any():
        raise NotTestableError("there is no event")
    tested, levels = encode_column(values)
    strata = [] if follow_up.strata is None else [pd.Series(follow_up.strata, dtype="category")]
    check_estimable(tested, build_covariate_basis([*covariates, *strata], len(tested)))
    if not levels:
        tested = (tested - tested.mean()) / tested.std(ddof=1)
    # A covariate that is constant within strata has no coefficient.
    centered = [
        _remove_stratum_offsets(pd.Series(part), follow_up.strata)
        for column in covariates
        for part in encode_column(column)[0].T
    ]
    design = np.column_stack([tested, build_covariate_basis(centered, len(tested))])
    with np.errstate(all="ignore"):  # divergence is detected by the standard error
        try:
            fit = CoxModel(follow_up.time, design, follow_up.event, follow_up.strata).fit(
                disp=False, warn_convergence=False
            )
            effects, errors = fit.params, np.sqrt(np.diag(fit.cov_params()))
        except np.linalg.LinAlgError:
            effects = errors = np.full(design.shape[1], np.nan)
    return [
        {"level": levels[i + 1] if levels else None, "reference": levels[0] if levels else None}
        | _summarize_hazard_ratio(effects[i], errors[i])
        for i in range(tested.shape[1])
    ]


def _summarize_hazard_ratio(effect: float, error: float) -> dict[str, Any]:
    from scipy.special import ndtr

    if not 0 < error < _MAX_STANDARD_ERROR:
        return {"note": "the hazard ratio has no finite estimate, as when a group has no event"}
    ratio, low, high = np.exp(effect + np.array([0, -_Z_95, _Z_95]) * error)
    return {"hazard_ratio": ratio, "ci_low": low, "ci_high": high, "pvalue": 2 * ndtr(-abs(effect) / error)}


def _remove_stratum_offsets(values: pd.Series, strata: Array | None) -> pd.Series:
    return values if strata is None else values - values.groupby(strata).transform("first")
