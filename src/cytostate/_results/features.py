"""Lookup of per-observation values by name: an `.obs` column, a component, a signature score or a gene.

A prefix resolves an ambiguous name: ``"obs:age"``, ``"var:CD4"`` or ``"<key>:Topic_1"``.
"""

import numpy as np
import pandas as pd

from cytostate._data.backends import open_rows
from cytostate._data.container import Container
from cytostate._data.matrix import get_stored_matrix
from cytostate._errors import InputError
from cytostate._messages import format_items
from cytostate._numerics.blocks import Array, as_dense
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._validation import make_key_error

from .components import is_components, read_components
from .keys import get_weights_key
from .provenance import Provenance
from .store import (
    check_not_orphaned,
    expand_to_all_obs,
    find_field_writers,
    get_descendant_keys,
    list_result_keys,
    read_result,
)


def list_score_keys(container: Container) -> list[str]:
    """Return the keys of the results with named scores per observation: components and signatures."""
    adata = container.adata
    return [key for key in list_result_keys(adata) if "names" in adata.uns[key] and get_weights_key(key) in adata.obsm]


def read_scores(container: Container, key: str) -> pd.DataFrame:
    """Return a result's scores as observations x names, with NaN for excluded observations."""
    entry = read_result(container, key)
    if is_components(entry) or key not in list_score_keys(container):
        result = read_components(container, key)
        values = expand_to_all_obs(result.weights, result.mask)
    else:
        values = np.asarray(container.adata.obsm[get_weights_key(key)])
    return pd.DataFrame(values, index=container.adata.obs_names, columns=entry["names"].tolist())


def locate_feature(
    container: Container, name: str, *, use_raw: bool = False, gene_symbols: str | None = None
) -> tuple[str, str]:
    """Return the location of a feature ("obs", "var" or a result key) and its unqualified name."""
    genes = container.get_gene_names(gene_symbols, use_raw=use_raw)
    names_by_location = {key: container.adata.uns[key]["names"].tolist() for key in list_score_keys(container)}
    names_by_location |= {"obs": [*container.adata.obs.columns, *container.parent_obs.columns], "var": genes.tolist()}
    matches = [location for location, names in names_by_location.items() if name in names]
    # If a derived result repeats a component name, the unqualified name refers to the parent result.
    derived = {
        key
        for location in matches
        if location not in ("obs", "var")
        for key in get_descendant_keys(container.adata, location)[1:]
    }
    matches = [location for location in matches if location not in derived]
    if len(matches) == 1:
        return matches[0], name
    if matches:
        raise InputError(
            f"{name!r} is ambiguous. Write {' or '.join(repr(f'{location}:{name}') for location in matches)}."
        )
    for location, names in names_by_location.items():
        if (unqualified := str(name).removeprefix(f"{location}:")) in names:
            return location, unqualified
    if (index := container.find_genes([name], gene_symbols, use_raw=use_raw)[0]) >= 0:
        return "var", genes[index]
    check_not_orphaned(container, str(name).partition(":")[0])
    all_names = [item for names in names_by_location.values() for item in names]
    orphaned_keys = [key for key in Provenance(container).records if key not in container.adata.uns]
    hint = f"anndata.concat dropped the results {format_items(orphaned_keys)} from .uns." if orphaned_keys else ""
    raise make_key_error(name, "the columns of .obs, the components or the genes", all_names, hint)


def read_feature(
    container: Container, name: str, *, layer: str | None = None, use_raw: bool = False, gene_symbols: str | None = None
) -> Array:
    """Return a feature as an (n_obs,) float64 array, with NaN for missing values. Genes are not normalised."""
    location, name = locate_feature(container, name, use_raw=use_raw, gene_symbols=gene_symbols)
    if location == "obs":
        return container.get_numeric_column(name)
    if location != "var":
        return read_scores(container, location)[name].to_numpy(dtype=np.float64, copy=True)
    gene_mask = container.get_gene_names(gene_symbols, use_raw=use_raw) == name
    if gene_mask.sum() > 1:
        raise InputError(f"{gene_mask.sum()} genes are named {name!r}. Call .var_names_make_unique() first.")
    all_obs_mask = container.get_obs_mask(None)
    rows = open_rows(
        get_stored_matrix(container, layer, use_raw), all_obs_mask, gene_mask, "dense", np.float64, ThreadExecutor()
    )
    return as_dense(rows.collect())[:, 0].copy()


def get_feature_parents(
    container: Container, *names: str, use_raw: bool = False, gene_symbols: str | None = None
) -> list[str]:
    """Return the keys of the results that wrote these features, for `Writer`'s `parents`."""
    parents = []
    for name in names:
        location, unqualified = locate_feature(container, name, use_raw=use_raw, gene_symbols=gene_symbols)
        if location != "var":
            parents += find_field_writers(container, f"obs/{unqualified}") if location == "obs" else [location]
    return list(dict.fromkeys(parents))
