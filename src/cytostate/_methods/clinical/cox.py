"""The Cox partial likelihood with Efron's (1977) correction for ties, as a statsmodels model.

statsmodels' PHReg gives the same fit, but loops over event times in Python and is at least ten times slower.
"""

import numpy as np
from statsmodels.base.model import LikelihoodModel

from cytostate._numerics.blocks import Array


class _Stratum:
    """The patients of one stratum, sorted by descending time so that risk-set sums are cumulative sums."""

    def __init__(self, time: Array, event: Array, design: Array) -> None:
        order = np.argsort(-time, kind="stable")
        self.design, self.event = design[order], event[order] > 0
        _, self.starts, self.time_index = np.unique(-time[order], return_index=True, return_inverse=True)
        self.event_time_index = indices = self.time_index[self.event]
        rank_among_tied = np.arange(len(indices)) - np.searchsorted(indices, indices)
        self.efron_fraction = rank_among_tied / np.bincount(indices)[indices]

    def compute_derivatives(self, params: Array) -> tuple[float, Array, Array]:
        """Return the log-likelihood, its (n_params,) gradient and its (n_params, n_params) Hessian."""
        predictor = self.design @ params
        predictor -= predictor.max()
        hazard = np.exp(predictor)
        terms = hazard[:, None] * np.column_stack([np.ones(len(hazard)), self.design])
        at_risk = np.add.reduceat(terms, self.starts).cumsum(axis=0)
        tied = np.add.reduceat(terms * self.event[:, None], self.starts)
        sums = at_risk[self.event_time_index] - self.efron_fraction[:, None] * tied[self.event_time_index]
        totals, means = sums[:, 0], sums[:, 1:] / sums[:, :1]
        increments, corrections = (
            np.bincount(self.event_time_index, weight / totals, len(self.starts)) for weight in (1, self.efron_fraction)
        )
        cumulative_hazard = increments[::-1].cumsum()[::-1]
        expected = hazard * (cumulative_hazard[self.time_index] - self.event * corrections[self.time_index])
        return (
            predictor[self.event].sum() - np.log(totals).sum(),
            (self.event - expected) @ self.design,
            means.T @ means - (self.design.T * expected) @ self.design,
        )


class CoxModel(LikelihoodModel):
    """A stratified proportional hazards model.

    `time`, `event` and `strata` are (n_patients,); `design` is (n_patients, n_params). statsmodels names the methods.
    """

    def __init__(self, time: Array, design: Array, event: Array, strata: Array | None) -> None:
        super().__init__(time, design, hasconst=False)
        codes = np.zeros(len(time)) if strata is None else strata
        masks = (codes == code for code in np.unique(codes[event > 0]))
        self._strata = [_Stratum(time[mask], event[mask], design[mask]) for mask in masks]

    def loglike(self, params: Array) -> float:
        """Return the log partial likelihood."""
        return sum(stratum.compute_derivatives(params)[0] for stratum in self._strata)

    def score(self, params: Array) -> Array:
        """Return the gradient of the log partial likelihood."""
        return np.sum([stratum.compute_derivatives(params)[1] for stratum in self._strata], axis=0)

    def hessian(self, params: Array) -> Array:
        """Return the Hessian of the log partial likelihood."""
        return np.sum([stratum.compute_derivatives(params)[2] for stratum in self._strata], axis=0)
