"""Robust LOWESS (Cleveland 1979) with the defaults of R's `lowess`, and cell states from its residuals."""

import numpy as np

from cytostate._numerics.blocks import Array

_KNOT_SPACING = 0.01  # as a fraction of the range of x; the curve is linear between knots


def fit_lowess(x: Array, y: Array, span: float) -> tuple[Array, Array]:
    """Return the sorted knots of the curve and the fitted values there. `x` and `y` have shape (n_cells,)."""
    from statsmodels.nonparametric.smoothers_lowess import lowess

    spacing = _KNOT_SPACING * np.ptp(x)
    with np.errstate(invalid="ignore", divide="ignore"):
        sorted_x, fitted = lowess(y, x, span, delta=spacing).T
    knots = [sorted_x[0]]
    while knots[-1] < sorted_x[-1]:
        after_ties, after_spacing = np.searchsorted(sorted_x, [knots[-1], knots[-1] + spacing], side="right")
        knots.append(sorted_x[max(after_ties, after_spacing - 1)])
    first, stop = (np.searchsorted(sorted_x, knots, side=side) for side in ("left", "right"))
    fitted = fitted[first]
    # Where tied values of x fill a whole window, statsmodels returns the y of a single cell.
    for index in np.flatnonzero(stop - first >= int(span * len(x))):
        fitted[index] = y[x == knots[index]].mean()
    return np.array(knots), fitted


def assign_residual_states(is_low: Array, y: Array, residuals: Array, threshold: float) -> Array:
    """Return 0 where `is_low`, else 1, 2 or 3 for a residual below, within or above `threshold` standard deviations."""
    margin = max(threshold * residuals.std(ddof=1), 1e-9 * np.abs(y).max())  # an exact fit leaves rounding errors
    return np.select([is_low, residuals < -margin, residuals > margin], [0, 1, 3], 2)
