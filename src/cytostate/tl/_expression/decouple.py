"""Cell states from the LOWESS residual of one score on another."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._errors import InputError
from cytostate._methods.expression.lowess import assign_residual_states, fit_lowess
from cytostate._results.features import get_feature_parents, read_feature
from cytostate._results.serialization import serialize_params
from cytostate._results.store import EXCLUDED, Fields, Writer, expand_labels, expand_to_all_obs
from cytostate._validation import as_names

_MIN_CELLS = 10


@public_function
def decouple(
    data: Data,
    x: str = "activation",
    y: str = "chronic_activation",
    *,
    dataset_key: str | None = None,
    labels: Sequence[str] = ("naive/memory", "effector", "balanced", "dysfunctional"),
    quantile: float = 0.25,
    threshold: float = 0.25,
    span: float = 2 / 3,
    mod: str | None = None,
    mask_obs: Mask = None,
    key_added: str = "decouple",
    copy: bool = False,
) -> "Data | None":
    """Label cells by the residual of one score in a LOWESS regression on another score.

    A LOWESS curve of `y` on `x` is fitted in each dataset, as Tooley et al. (2024) did to tell dysfunctional
    from merely activated T cells. The default names are those of :func:`cytostate.datasets.t_cell_signatures`.

    Parameters
    ----------
    x, y
        Each a signature of :func:`overall_expression`, a component, a column of `.obs` or a gene. Cells that lack a
        value are left out.
    labels
        The names of the four states: low `x`; and `y` below, near and above the curve.
    quantile
        Cells below this quantile of `x` get the first label.
    threshold
        How far from the curve a cell must lie, in standard deviations of the residuals.
    span
        The fraction of the cells in each local fit.

    Returns
    -------
    `None`, or a changed copy if `copy`. These fields are written:

    `.obs["decouple"]`
        The state, or `"excluded"`.
    `.obs["decouple_residual"]`
        `y` minus the curve.
    `.obsm["decouple_scores"]`
        `x` and `y`, as they were read.
    `.uns["decouple"]`
        A `table` with each `dataset`'s `n_cells`, `x_cutoff` and `residual_sd`, and the `curve` (`dataset`, `x`, `y`).

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.pbmc()
    >>> cs.tl.overall_expression(adata, {"T": ["CD3D", "CD3E", "CD2"], "killing": ["NKG7", "GZMA", "CST7"]})
    >>> cs.tl.decouple(adata, "T", "killing", labels=["other", "less", "typical", "more"])
    >>> int((adata.obs["decouple"] == "other").sum())
    175
    """
    params = serialize_params(locals())
    container = Container(data, mod)
    residual_key, names = f"{key_added}_residual", [str(label) for label in as_names(labels)]
    output_fields = [f"obs/{key_added}", f"obs/{residual_key}", f"obsm/{key_added}_scores"]
    writer = Writer(
        container,
        key_added,
        "decouple",
        copy=copy,
        output_fields=output_fields,
        parents=get_feature_parents(container, x, y),
    )
    _check_arguments(names, quantile, threshold, span)
    scores = np.stack([read_feature(container, name) for name in (x, y)])
    mask = container.get_obs_mask(mask_obs) & ~np.isnan(scores).any(axis=0)
    scores = scores[:, mask]
    if not mask.any():
        raise InputError(f"{x!r} or {y!r} is missing in all selected cells. Check both names and mask_obs.")
    if (is_infinite := np.isinf(scores).any(axis=0)).any():
        first_name = container.adata.obs_names[mask][is_infinite][0]
        raise InputError(f"{x!r} or {y!r} is infinite, first in {first_name!r}. Replace the values, or use mask_obs.")
    datasets = container.get_groups(dataset_key, mask)

    residuals, states = np.empty(scores.shape[1]), np.empty(scores.shape[1], dtype=np.int64)
    summary, curves = [], []
    for dataset, cells in zip(datasets.labels, datasets.get_member_indices(), strict=True):
        x_values, y_values = scores[:, cells]
        if len(cells) < _MIN_CELLS or np.ptp(x_values) == 0:
            raise InputError(
                f"A curve needs {_MIN_CELLS} cells that vary in {x!r}, but the dataset {dataset!r} has "
                f"{len(cells)} cells with {len(np.unique(x_values))} distinct values. Exclude it with mask_obs."
            )
        curve, cutoff = fit_lowess(x_values, y_values, span), np.quantile(x_values, quantile)
        residuals[cells] = y_values - np.interp(x_values, *curve)
        states[cells] = assign_residual_states(x_values < cutoff, y_values, residuals[cells], threshold)
        summary.append((dataset, len(cells), cutoff, residuals[cells].std(ddof=1)))
        curves.append(curve)
    curve_columns = np.repeat(datasets.labels, [len(curve[0]) for curve in curves]), *np.hstack(curves)
    entry = {
        "table": pd.DataFrame(summary, columns=["dataset", "n_cells", "x_cutoff", "residual_sd"]),
        "curve": pd.DataFrame(dict(zip(("dataset", "x", "y"), curve_columns, strict=True))),
    }
    columns = {key_added: expand_labels(states, names, mask), residual_key: expand_to_all_obs(residuals, mask)}
    return writer.write(
        Fields(uns=entry, obs=columns, obsm={f"{key_added}_scores": expand_to_all_obs(scores.T, mask)}), params
    )


def _check_arguments(labels: list[str], quantile: float, threshold: float, span: float) -> None:
    if len(labels) != 4 or len({*labels, EXCLUDED}) != 5:
        raise InputError(f"labels must be four different names, none of them {EXCLUDED!r}; got {labels}.")
    if not 0 <= quantile < 1:
        raise InputError(f"quantile must be at least 0 and below 1; got {quantile!r}.")
    if not threshold >= 0:
        raise InputError(f"threshold must be at least 0; got {threshold!r}.")
    if not 0 < span <= 1:
        raise InputError(f"span must be above 0 and at most 1; got {span!r}.")
