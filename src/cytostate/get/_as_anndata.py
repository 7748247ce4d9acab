"""Conversion of a component result to an AnnData."""

from collections.abc import Mapping
from copy import deepcopy

import numpy as np
import pandas as pd
from anndata import AnnData

from cytostate._api import public_function
from cytostate._data.container import Container, Data, align_by_name
from cytostate._errors import InputError
from cytostate._results.features import read_scores

# The entries of .uns that scanpy and squidpy read.
_COPIED_UNS_KEYS = ("spatial", "neighbors", "spatial_neighbors", "spatialdata_attrs")


@public_function
def as_anndata(data: Data, key: str | Mapping[str, str], *, mod: str | None = None) -> AnnData:
    """Return the weights of a result as an AnnData whose variables are the components.

    Any scanpy or squidpy call then works on them. Observations that the fit left out are dropped.

    Parameters
    ----------
    key
        The name of a result. For a MuData also ``{modality: key, ...}``, which puts the components of several
        modalities side by side, as ``"<modality>:<component>"``, for the cells that they share.

    Returns
    -------
    Observations x components, with `.obs`, `.obsm`, `.obsp`, colours and tissue images. With several modalities,
    these come from the first.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 6)
    >>> cs.get.as_anndata(cells, "titan").shape
    (700, 6)
    """
    if isinstance(key, str):
        container = Container(data, mod)
        weights = read_scores(container, key)
    elif not key:
        raise InputError("key is empty. Pass the name of a result, or {modality: key, ...} for a MuData.")
    else:
        container = Container(data, next(iter(key)))
        tables = (
            read_scores(Container(data, name), result_key).add_prefix(f"{name}:") for name, result_key in key.items()
        )
        weights = pd.concat([align_by_name(table, container.adata.obs_names, "The cells") for table in tables], axis=1)
    row_indices = np.flatnonzero(weights.notna().all(axis=1))
    if len(row_indices) == 0:
        raise InputError("No observation has weights in all of these results. Do the modalities share cell names?")
    source = container.adata
    result = AnnData(
        weights.to_numpy(dtype=np.float32),
        obs=container.get_obs_table(),
        var=pd.DataFrame(index=weights.columns),
        obsm=dict(source.obsm),
        obsp=dict(source.obsp),
        uns={
            name: deepcopy(value)
            for name, value in source.uns.items()
            if name in _COPIED_UNS_KEYS or name.endswith("_colors")
        },
    )
    return result[
        slice(None) if len(row_indices) == len(result) else row_indices
    ].copy()  # a view drops unused categories
