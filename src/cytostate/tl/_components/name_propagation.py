"""Propagation of new component names to every stored result that refers to them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from cytostate._data.container import Container
from cytostate._errors import InputError
from cytostate._results.features import list_score_keys
from cytostate._results.keys import get_weight_column_key, make_column_keys
from cytostate._results.serialization import serialize_value
from cytostate._results.store import (
    EXCLUDED,
    UNCOMMITTED,
    find_cross_modality_results,
    get_descendant_keys,
    get_write_target,
    replace_obs_columns,
)

# Arguments that name components or labels, and those, like the columns of the same name, that name any feature.
_COMPONENT_PARAMS = ("components", "corners", "compartment", "groups", "label")
_FEATURE_PARAMS = ("x", "y", "keys", "columns", "covariates")
_FEATURE_COLUMNS = ("x", "y", "column")
_MARKER_COLUMNS = ("group", "rival", "other")


@dataclass(frozen=True)
class _Renaming:
    """Mappings from old to new names, for each syntax in which a component can be referenced."""

    keys_with_component_names: list[str]  # results whose names or labels are the component names
    label_columns: list[str]  # the `.obs` columns whose categories are the component names
    names: Mapping[str, str]
    qualified: Mapping[str, str]  # "<key>:<name>", "<column>=<name>" and the columns of `tl.to_obs`
    features: Mapping[str, str]  # those, and bare names as `locate_feature` will find them


def rename_components(container: Container, key: str, names: Mapping[str, str], copy: bool) -> Container:
    """Rename the components of `key` and of its descendants. `names` maps every old name to its new one."""
    adata, descendant_keys = container.adata, get_descendant_keys(container.adata, key)
    labels = {descendant: _find_label_columns(adata, adata.uns[descendant], names) for descendant in descendant_keys}
    keys_with_component_names = [
        descendant for descendant in descendant_keys if labels[descendant] or _has_names(adata.uns[descendant], names)
    ]
    weight_columns = {
        get_weight_column_key(result_key, old): get_weight_column_key(result_key, new_name)
        for result_key in keys_with_component_names
        for old, new_name in names.items()
    }
    # Stored results may have column names with spaces or punctuation.
    for column in (column for descendant in descendant_keys for column in adata.uns[descendant].get("columns", ())):
        if (valid_name := make_column_keys([str(column)])[0]) in weight_columns:
            weight_columns[column] = weight_columns[valid_name]
    label_columns = [name for column_names in labels.values() for name in column_names]
    prefixes = [*(f"{name}:" for name in keys_with_component_names), *(f"{name}=" for name in label_columns)]
    qualified = {
        prefix + old: prefix + new_name for prefix in prefixes for old, new_name in names.items()
    } | weight_columns
    ambiguous = _list_other_features(container, descendant_keys)
    bare = {
        old: f"{key}:{new_name}" if new_name in ambiguous else new_name
        for old, new_name in names.items()
        if old not in ambiguous
    }
    renaming = _Renaming(keys_with_component_names, label_columns, names, qualified, qualified | bare)

    entries = {descendant: _rename_entry(adata.uns[descendant], renaming) for descendant in descendant_keys}
    columns: dict[str, str] = {}
    for entry in entries.values():
        if entry["function"] == "to_obs" and set(entry["columns"]) <= set(weight_columns):
            columns |= {old: weight_columns[old] for old in entry["columns"] if old in adata.obs.columns}
            written = [weight_columns[old] for old in entry["columns"]]
            fields = [
                weight_columns.get(name, name) for name in (path.removeprefix("obs/") for path in entry["fields"])
            ]
            entry |= serialize_value({"columns": written, "fields": [f"obs/{name}" for name in fields]})
    existing_columns = set(adata.obs.columns) - set(columns)
    if conflicts := [
        new_name
        for new_name in columns.values()
        if new_name in existing_columns or list(columns.values()).count(new_name) > 1
    ]:
        raise InputError(f"The column .obs[{conflicts[0]!r}] would be overwritten. Choose another name.")

    target = get_write_target(container, copy)
    new_columns = {old: target.adata.obs[old].rename(new_name) for old, new_name in columns.items()}
    for name in label_columns:
        new_columns[name] = target.adata.obs[name].cat.rename_categories(lambda label: names.get(label, label))
    replace_obs_columns(target, new_columns)
    target.adata.uns.update(entries)
    for other, result_key in find_cross_modality_results(target, keys_with_component_names):
        uns = get_write_target(other, copy=False).adata.uns
        tables = {name: table for name, table in uns[result_key].items() if isinstance(table, pd.DataFrame)}
        for name, table in tables.items():
            renamed = [names.get(label, label) for label in table["target"]]
            uns[result_key] = {**uns[result_key], name: serialize_value(table.assign(target=renamed))}
    return target


def _has_names(entry: Mapping[str, Any], names: Mapping[str, str]) -> bool:
    return "names" in entry and set(entry["names"]) <= set(names)


def _find_label_columns(adata: AnnData, entry: Mapping[str, Any], names: Mapping[str, str]) -> list[str]:
    """Return the `.obs` columns of a result whose categories are component names."""
    written = [path.removeprefix("obs/") for path in entry.get("fields", ()) if path.startswith("obs/")]
    return [
        name
        for name in written
        if name in adata.obs.columns
        and isinstance(adata.obs[name].dtype, pd.CategoricalDtype)
        and set(adata.obs[name].cat.categories) <= {*names, UNCOMMITTED, EXCLUDED}
    ]


def _list_other_features(container: Container, descendant_keys: list[str]) -> set[str]:
    adata = container.adata
    scores = (
        name
        for other in list_score_keys(container)
        if other not in descendant_keys
        for name in adata.uns[other]["names"]
    )
    return {*adata.var_names, *adata.obs.columns, *container.parent_obs.columns, *scores}


def _rename_entry(stored: Mapping[str, Any], renaming: _Renaming) -> dict[str, Any]:
    """Return a renamed copy of a `.uns` entry; a view shares nested dicts and tables with its parent."""
    # "named_by" maps the columns and lists of a result to the result whose components they name.
    name_fields = {
        name for name, owner in stored.get("named_by", {}).items() if owner in renaming.keys_with_component_names
    }
    if stored["function"] == "markers" and stored["params"]["groupby"] in renaming.label_columns:
        name_fields |= set(_MARKER_COLUMNS)
    if _has_names(stored, renaming.names):
        name_fields.add("names")
    entry = {
        name: _rename_table(value, renaming, name_fields) if isinstance(value, pd.DataFrame) else value
        for name, value in stored.items()
    }
    entry |= {name: _rename_value(entry[name], renaming.names) for name in name_fields & entry.keys()}
    mappings = dict.fromkeys(_COMPONENT_PARAMS, renaming.names) | dict.fromkeys(_FEATURE_PARAMS, renaming.features)
    entry["params"] = {name: _rename_value(value, mappings.get(name, {})) for name, value in entry["params"].items()}
    return entry


def _rename_value(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        return names.get(value, value)
    if names and isinstance(value, np.ndarray) and value.size:
        return serialize_value([names.get(item, item) for item in value.tolist()])
    return value


def _rename_table(stored: pd.DataFrame, renaming: _Renaming, name_fields: set[str]) -> pd.DataFrame:
    table = stored.copy()
    for name in table.columns:
        if pd.api.types.is_numeric_dtype(table[name]):
            continue
        column = table[name].astype(object)
        if name in name_fields or str(name).startswith("component"):
            renamed = column.map(renaming.names)
        else:
            renamed = column.map(renaming.features if name in _FEATURE_COLUMNS else renaming.qualified)
        if "key" in table.columns and name == "component":
            renamed = renamed.where(table["key"].isin(renaming.keys_with_component_names))
        if renamed.notna().any():
            table[name] = renamed.where(renamed.notna(), column)
    return serialize_value(table)
