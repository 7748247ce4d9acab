"""The names and diagnostics that `xdec` stores with a fit."""

from itertools import count

import numpy as np
import pandas as pd

from cytostate._messages import logger, warn_user
from cytostate._methods.deconvolution.model import Deconvolution, compute_relative_error
from cytostate._methods.deconvolution.stability import MIN_STABILITY
from cytostate._numerics.blocks import Array
from cytostate._results.keys import get_error_key
from cytostate._results.store import Fields, expand_to_all_obs

_MIN_REFERENCE_CORRELATION = 0.3  # real pairs of cohort and reference reach 0.45 or more


def name_components(classes: Array, class_names: list[str]) -> list[str]:
    """Name each component after its class, with a number if the class has several components or is unknown."""
    single = [class_names[code] for code in classes if code >= 0 and np.count_nonzero(classes == code) == 1]
    names: list[str] = []
    for code in classes:
        stem = class_names[code] if code >= 0 else "Unknown" if class_names else "Profile"
        numbered = (f"{stem}_{number}" for number in count(1))
        is_single = code >= 0 and stem in single
        names.append(stem if is_single else next(name for name in numbered if name not in (*names, *single)))
    return names


def add_diagnostics(fields: Fields, key: str, fit: Deconvolution, mask: Array) -> None:
    """Add the errors, intervals and convergence records of `fit`, and warn if they show a problem."""
    error = compute_relative_error(fit.residual_squares, fit.total_squares)
    fields.obs[get_error_key(key)] = expand_to_all_obs(error, mask)
    rss, total = fit.residual_squares.sum(), fit.total_squares.sum()
    fields.uns |= {
        "rss": rss,
        "explained_variance": 1 - rss / fit.centred_squares if fit.centred_squares > 1e-9 * total else None,
        "explained_variance_uncentered": 1 - rss / total if total else None,
        "n_iterations": fit.n_iterations,
        "n_agreeing_starts": fit.n_agreeing,
    }
    if fit.bounds is not None:
        fields.obsm[f"{key}_lower"], fields.obsm[f"{key}_upper"] = (
            expand_to_all_obs(side, mask) for side in fit.bounds
        )
        fields.uns["interval_kind"] = fit.interval_kind
    if not fit.converged:
        warn_user(f"xdec did not converge in {fit.n_iterations} iterations. Reduce n_components, or merge classes.")
    if (correlation := fit.reference_correlation) is not None:
        fields.uns["reference_correlation"] = correlation
        if correlation < _MIN_REFERENCE_CORRELATION:
            warn_user(
                f"The reference does not fit the samples (r = {correlation:.2f} over the shared genes), so the "
                "proportions are unreliable. Check that both are of one tissue, and that their gene names are right."
            )
    if fit.selection is not None:
        logger.info("Selected %d components.", len(fit.classes))
        if fit.selection["stability"][fit.selection["chosen"]].item() < MIN_STABILITY:
            warn_user(f"The {len(fit.classes)} selected components vary between subsets. See the stored 'selection'.")
        fields.uns["selection"] = fit.selection


def build_label_table(fit: Deconvolution, names: list[str], class_names: list[str]) -> pd.DataFrame:
    """Build the table of the correlation of each component with each class of the reference."""
    return pd.DataFrame(
        {
            "component": np.repeat(names, len(class_names)),
            "class": np.tile(class_names, len(names)),
            "correlation": np.asarray(fit.correlations).ravel(),
            "assigned": (fit.classes[:, None] == np.arange(len(class_names))).ravel(),
        }
    )
