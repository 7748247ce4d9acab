"""The map of cancer cell states: barycentric coordinates of samples, and their nearest model systems."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._errors import InputError
from cytostate._messages import format_items, logger
from cytostate._numerics.blocks import Array
from cytostate._numerics.neighbors import find_nearest_neighbors
from cytostate._results.keys import get_weights_key
from cytostate._results.serialization import serialize_params
from cytostate._results.store import EXCLUDED, Fields, Writer, expand_labels, expand_to_all_obs, read_result
from cytostate._validation import as_names, check_count

from .proportions import Proportions, read_proportions, select_components

_ROUNDING = 1e-9


@public_function
def simplex_map(
    data: Data,
    key: str,
    corners: Sequence[str],
    *,
    compartment: Sequence[str] | None = None,
    min_compartment: float = 0.7,
    min_corners: float = 0.1,
    proportions: Proportions = None,
    mod: str | None = None,
    mask_obs: Mask = None,
    key_added: str | None = None,
    copy: bool = False,
) -> "Data | None":
    """Compute barycentric coordinates of samples on a simplex of cell states (XDec-SM; Murillo et al. 2023).

    A sample's coordinates are its proportions of the corners, divided by their sum. To put cell lines or PDX models
    on the map of a cohort, give them proportions with :func:`project` and call this again with the same corners.

    Parameters
    ----------
    key
        The result that holds the proportions. With `proportions` it only names the new result.
    corners
        The names of two or more components.
    compartment
        All components of the corners' kind, such as every epithelial one; the corners always count among them. A
        sample is mapped only if these sum to more than `min_compartment`. By default that filter is off.
    min_compartment
        The paper's value is 0.7.
    min_corners
        A sample is mapped only if its corners sum to more than this, since ratios of small proportions are noise.
    proportions
        Proportions from elsewhere: a DataFrame of samples x cell types, matched by sample name, or the names of
        columns of `.obs`.
    key_added
        The name under which to store the result. By default, `"<key>_simplex_map"`.

    Returns
    -------
    `None`, or the changed copy. With `key="xdec"` it writes:

    - `.obsm["X_xdec_simplex_map"]`: the coordinates, samples x corners; NaN for samples that are not mapped.
    - `.obs["xdec_simplex_map"]`: the nearest corner, or `"excluded"`.
    - `.obs["xdec_simplex_map_dominant"]`, with `compartment`: its largest component, which need not be a corner.
    - `.uns["xdec_simplex_map"]`: the corners' `names`, and `n_mapped`.

    Examples
    --------
    >>> import cytostate as cs
    >>> bulk, cells = cs.datasets.bulk_mixtures()
    >>> cs.tl.xdec(bulk, reference=cells, reference_key="cell_type")
    >>> cs.tl.simplex_map(bulk, "xdec", ["Type_1", "Type_2", "Type_3"])
    >>> bulk.obsm["X_xdec_simplex_map"].shape
    (100, 3)
    """
    params = serialize_params(locals())
    corners = as_names(corners)
    if len(set(corners)) < max(len(corners), 2) or EXCLUDED in corners:
        raise InputError(f"corners must name two or more different components; got {format_items(corners)}.")
    for name, value in {"min_compartment": min_compartment, "min_corners": min_corners}.items():
        if not 0 <= value < 1:
            raise InputError(f"{name} is a proportion, from 0 to below 1; got {value!r}.")
    container = Container(data, mod)
    key_added = f"{key}_simplex_map" if key_added is None else key_added
    writer = Writer(container, key_added, "simplex_map", copy=copy, parents=key if proportions is None else ())
    weights = read_proportions(container, key, proportions)
    compartment_names = list(dict.fromkeys([*corners, *as_names(compartment)]))
    values = select_components(weights, compartment_names).to_numpy()
    corner_values = values[:, : len(corners)]
    mapped = container.get_obs_mask(mask_obs) & (
        values.sum(axis=1) > (_ROUNDING if compartment is None else min_compartment)
    )
    fields = Fields()
    if compartment is not None:
        fields.obs[f"{key_added}_dominant"] = expand_labels(values[mapped].argmax(axis=1), compartment_names, mapped)
    mapped &= corner_values.sum(axis=1) > max(min_corners, _ROUNDING)
    if not mapped.any():
        raise InputError("No sample passes the filters of the map. Lower min_corners or min_compartment.")
    logger.info("%d of %d samples are on the map.", mapped.sum(), len(mapped))

    coordinates = corner_values[mapped] / corner_values[mapped].sum(axis=1, keepdims=True)
    fields.obsm[get_weights_key(key_added)] = expand_to_all_obs(coordinates, mapped)
    fields.obs[key_added] = expand_labels(coordinates.argmax(axis=1), corners, mapped)
    fit_id = container.adata.uns[key]["fit_id"] if proportions is None else None
    fields.uns = {"names": corners, "n_mapped": int(mapped.sum()), "source_fit_id": fit_id}
    return writer.write(fields, params)


@public_function
def closest_models(
    data: Data,
    models: Data,
    key: str = "xdec_simplex_map",
    *,
    n: int = 5,
    mod: str | None = None,
    models_mod: str | None = None,
) -> pd.DataFrame:
    """List the cell lines or PDX models that lie nearest to each tumour on a simplex map.

    Parameters
    ----------
    data
        The tumours, after :func:`simplex_map`.
    models
        The model systems, after :func:`project` and :func:`simplex_map` with the same corners.
    key
        The name of the map in both objects.
    n
        The number of models for each tumour; all, if fewer are on the map.
    models_mod
        The modality of `models`, if that is a MuData.

    Returns
    -------
    A row for each mapped `sample` and `rank` (from 1), with the `model` and its `distance` on the map, whose edges
    have length 1. It belongs to two objects, so it is stored in neither.

    Examples
    --------
    >>> import cytostate as cs
    >>> bulk, cells = cs.datasets.bulk_mixtures()
    >>> tumours, lines = bulk[:80].copy(), bulk[80:].copy()
    >>> cs.tl.xdec(tumours, reference=cells, reference_key="cell_type")
    >>> cs.tl.project(lines, tumours, "xdec")
    >>> for samples in (tumours, lines):
    ...     cs.tl.simplex_map(samples, "xdec", ["Type_1", "Type_2", "Type_3"])
    >>> cs.tl.closest_models(tumours, lines).columns.tolist()
    ['sample', 'rank', 'model', 'distance']
    """
    check_count("n", n)
    (samples, sample_fit), (systems, system_fit) = _read_map(data, mod, key), _read_map(models, models_mod, key)
    if set(samples.columns) != set(systems.columns):
        raise InputError(
            f"The maps have different corners: {format_items(samples.columns)} and {format_items(systems.columns)}."
        )
    if None not in (sample_fit, system_fit) and sample_fit != system_fit:
        raise InputError("The maps come from different fits. Project the models with cs.tl.project(models, data, key).")
    n = min(n, len(systems))
    indices, distances = find_nearest_neighbors(systems[samples.columns].to_numpy(), n, queries=samples.to_numpy())
    return pd.DataFrame(
        {
            "sample": samples.index.repeat(n),
            "rank": np.tile(np.arange(1, n + 1), len(samples)),
            "model": systems.index[indices.ravel()],
            "distance": distances.ravel() / np.sqrt(2),
        }
    )


def _read_map(data: Data, mod: str | None, key: str) -> tuple[pd.DataFrame, str | None]:
    """Return the coordinates of the mapped samples, and the fit id of their proportions."""
    container = Container(data, mod)
    entry = read_result(container, key, "simplex_map", made_by="cs.tl.simplex_map on both objects")
    if get_weights_key(key) not in container.adata.obsm:
        raise InputError(f".obsm[{get_weights_key(key)!r}] is missing. Run cs.tl.simplex_map again.")
    coordinates: Array = np.asarray(container.adata.obsm[get_weights_key(key)], dtype=np.float64)
    table = pd.DataFrame(coordinates, container.adata.obs_names, entry["names"].tolist()).dropna()
    if table.empty:
        raise InputError(f"None of these samples is on the map {key!r}. Lower its min_corners or min_compartment.")
    return table, entry["source_fit_id"]
