"""The contrasts of the TITAN paper: binning by two topics, and differences from a control group."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._results.components import read_components
from cytostate._results.keys import get_weights_key
from cytostate._results.serialization import serialize_params
from cytostate._results.store import UNCOMMITTED, Fields, Writer, expand_labels, expand_to_all_obs
from cytostate._validation import make_key_error


@public_function
def bin_cells(
    data: Data,
    key: str,
    components: Sequence[str | int],
    *,
    high: float = 0.8,
    low: float = 0.75,
    mod: str | None = None,
    mask_obs: Mask = None,
    key_added: str | None = None,
    copy: bool = False,
) -> "Data | None":
    """Label the cells that are high in one of two components and not in the other.

    The TITAN paper (Ors et al. 2022) contrasts its ESR1 and FOXM1 cells in this way. The labels suit
    `scanpy.tl.rank_genes_groups`, or a comparison of open chromatin in the same cells.

    Parameters
    ----------
    components
        Two components, by name or by index.
    high
        A bin's cells lie above this quantile of the bin's component.
    low
        They also lie below this quantile of the other one. It may not exceed `high`, so no cell is in both bins.
    mask_obs
        The cells to bin, such as the treated ones. The quantiles are theirs.
    key_added
        The name under which to store the result; by default `"<key>_bin_cells"`.

    Returns
    -------
    `None`, or the copy. It sets:

    `.obs["<key>_bin_cells"]`
        One of the two names, `"uncommitted"` for cells in neither bin, or `"excluded"`.
    `.uns["<key>_bin_cells"]["table"]`
        For each `component`, its scores at the `high` and `low` quantiles, and the `n_cells` in its bin.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 6)
    >>> cs.tl.bin_cells(cells, "titan", ["Topic_1", "Topic_2"])
    >>> cells.obs["titan_bin_cells"].cat.categories.tolist()
    ['Topic_1', 'Topic_2', 'uncommitted']
    """
    params = serialize_params(locals())
    container, key_added = Container(data, mod), f"{key}_bin_cells" if key_added is None else key_added
    result = read_components(container, key)
    writer = Writer(container, key_added, "bin_cells", copy=copy, parents=key)
    pair = [
        result.get_index(component) for component in ([components] if isinstance(components, str | int) else components)
    ]
    if len(pair) != 2 or pair[0] == pair[1]:
        raise InputError(f"components must name two different components; got {components!r}.")
    if not 0 < low <= high < 1:
        raise InputError(f"The quantiles must satisfy 0 < low <= high < 1; got low={low!r} and high={high!r}.")
    mask = _get_scored_cell_mask(container, result.mask, mask_obs, key)
    scores = result.weights[:, pair][mask[result.mask]].astype(np.float64)
    upper, lower = np.quantile(scores, [high, low], axis=0)
    inside = (scores > upper) & (scores < lower)[:, ::-1]
    names = [result.names[i] for i in pair]
    labels = expand_labels(np.select(list(inside.T), [0, 1], 2), [*names, UNCOMMITTED], mask)
    table = pd.DataFrame({"component": names, "high": upper, "low": lower, "n_cells": inside.sum(axis=0)})
    return writer.write(Fields(uns={"table": table}, obs={key_added: labels}), params)


@public_function
def delta_control(
    data: Data,
    key: str,
    groupby: str,
    *,
    control: str | float | bool,
    mod: str | None = None,
    mask_obs: Mask = None,
    key_added: str | None = None,
    copy: bool = False,
) -> "Data | None":
    """Express each cell's scores as the difference to their median in control cells, as over a time course.

    This is the "delta control" of the TITAN paper (Ors et al. 2022). Topic scores are used unchanged.
    The weights of other methods are first z-scored over the cells, which puts them on a comparable scale.

    Parameters
    ----------
    groupby
        The column of `.obs` that holds the time points or treatments.
    control
        Its value in the control cells.
    key_added
        The name under which to store the result; by default `"<key>_delta_control"`.

    Returns
    -------
    `None`, or the copy. It sets:

    `.obsm["X_<key>_delta_control"]`
        The differences, as cells x components. Plots take them under this result's key.
    `.uns["<key>_delta_control"]["table"]`
        For each `group` and `component`, `n_cells` and the differences' `mean`, `median` and quartiles (`q25`, `q75`).
        It has no p-values, since cells are not replicates; :func:`cytostate.tl.associate` tests across samples.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 6)
    >>> cs.tl.delta_control(cells, "titan", "cell_type", control="CD19+ B")
    >>> cells.uns["titan_delta_control"]["table"].shape
    (60, 7)
    >>> ax = cs.pl.heatmap(cells, "titan_delta_control", "cell_type")
    """
    params = serialize_params(locals())
    container, key_added = Container(data, mod), f"{key}_delta_control" if key_added is None else key_added
    result = read_components(container, key)
    writer = Writer(container, key_added, "delta_control", copy=copy, parents=key)
    mask = _get_scored_cell_mask(container, result.mask, mask_obs, key)
    groups = container.get_groups(groupby, mask)
    levels, members = groups.table[groupby], groups.get_member_indices()
    matches = [
        cells for level, cells in zip(levels, members, strict=True) if level == control or str(level) == str(control)
    ]
    if not matches:
        raise make_key_error(control, f".obs[{groupby!r}], among the selected cells", levels)
    delta = result.weights[mask[result.mask]]
    if result.weights_kind in ("simplex", "usage"):
        deviation = delta.std(axis=0, ddof=min(1, len(delta) - 1), dtype=np.float64)
        delta = delta / np.where(deviation > 0, deviation, 1)
    delta -= _compute_summary(delta[matches[0]])[:, 1].astype(delta.dtype)
    n_components = len(result.names)
    table = pd.DataFrame(
        np.concatenate([_compute_summary(delta[cells]) for cells in members]), columns=["mean", "median", "q25", "q75"]
    )
    table.insert(0, "group", levels.array.repeat(n_components))
    table.insert(1, "component", list(result.names) * len(groups))
    table.insert(2, "n_cells", groups.sizes.repeat(n_components))
    report = {"names": list(result.names), "table": table}
    return writer.write(Fields(uns=report, obsm={get_weights_key(key_added): expand_to_all_obs(delta, mask)}), params)


def _get_scored_cell_mask(container: Container, scored: Array, mask_obs: Mask, key: str) -> Array:
    mask = container.get_obs_mask(mask_obs) & scored
    if not mask.any():
        raise InputError(f"mask_obs selects only cells that {key!r} left out. Change mask_obs, or refit.")
    return mask


def _compute_summary(delta: Array) -> Array:
    """Return the mean, median and quartiles of each column, as (n_components, 4)."""
    quantiles = np.quantile(delta, [0.5, 0.25, 0.75], axis=0)
    return np.column_stack([delta.mean(axis=0, dtype=np.float64), quantiles.T])
