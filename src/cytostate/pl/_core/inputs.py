"""Read the inputs of plots: weights, colorings, embeddings and derived results."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from cytostate._data.container import Container, Groups
from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._results.features import list_score_keys, locate_feature, read_feature, read_scores
from cytostate._results.keys import make_column_keys
from cytostate._results.store import list_result_keys, read_result
from cytostate._validation import as_names, make_key_error
from cytostate.tl._components.registry import get_component_method

from .colors import (
    MAX_CATEGORIES,
    Coloring,
    color_by_category,
    color_by_value,
    compress_skewed_values,
    get_label_colors,
)

Names: TypeAlias = str | Sequence[str] | None
Selection: TypeAlias = str | int | Sequence[str | int] | None

# The keys without "X_" are those of scanpy's preset ScanpyV2Preview.
_BASES = ("X_umap", "umap", "X_tsne", "tsne", "X_phate", "X_draw_graph_fa", "graph_fa", "X_magic", "X_pca", "pca")
_BASIS_NAMES = {"umap": "UMAP", "tsne": "t-SNE", "phate": "PHATE", "pca": "PC", "magic": "MAGIC PC"}
_WEIGHT_NAMES = {"zscore": "Score", "usage": "Usage", "simplex": "Proportion", "module": "Module score"}


@dataclass(frozen=True)
class Weights:
    """The selected components of a result."""

    values: Array  # observations x components, NaN for excluded observations
    names: list[str]
    label: str  # the axis label, such as "Affinity"
    kind: str


def read_weights(container: Container, key: str, components: Selection = None) -> Weights:
    """Read the weights of components, or the scores of signatures."""
    table, entry = read_scores(container, key), container.adata.uns[key]
    indices = resolve_selection(list(table.columns), components, "the components")
    kind = entry.get("weights_kind", "simplex" if entry["method"] == "simplex_map" else "zscore")
    label = get_component_method(entry["method"]).weight_label or _WEIGHT_NAMES[kind]
    values = table.to_numpy() if components is None else table.to_numpy()[:, indices]
    return Weights(values, list(table.columns[indices]), label, kind)


def resolve_selection(names: Sequence[str], selection: Selection, location: str) -> list[int]:
    """Return the indices in `names` of a selection by name or index; all indices for `None`."""
    if selection is None:
        return list(range(len(names)))
    indices = []
    for item in selection if isinstance(selection, Iterable) and not isinstance(selection, str) else [selection]:
        if str(item) in names:
            indices.append(names.index(str(item)))
        elif isinstance(item, int | np.integer) and 0 <= item < len(names):
            indices.append(int(item))
        else:
            raise make_key_error(item, location, names)
    if not indices:
        raise InputError(f"The selection from {location} is empty. Pass None to select all.")
    return indices


def get_levels(column: pd.Series, selection: Selection = None) -> list[str]:
    """Return the selected unique values of `column` as strings, in order of appearance."""
    names = [str(name) for name in column.dropna().unique()]
    return [names[i] for i in resolve_selection(names, selection, f"the result's column {column.name!r}")]


def filter_rows(table: pd.DataFrame, **values: str) -> pd.DataFrame:
    """Return the rows of `table` whose columns equal `values`, compared as strings."""
    return table[np.logical_and.reduce([table[name].astype(str) == value for name, value in values.items()])]


def read_coloring(
    container: Container, name: str, *, layer: str | None = None, gene_symbols: str | None = None, **scale: Any
) -> Coloring:
    """Read the coloring for an `.obs` column, a component or a gene."""
    location, unqualified_name = locate_feature(container, name, gene_symbols=gene_symbols)
    if location == "obs":
        column = container.get_column(unqualified_name)
        if pd.api.types.is_bool_dtype(column) or not pd.api.types.is_numeric_dtype(column):
            labels = pd.Categorical(column)
            check_categories(unqualified_name, len(labels.categories))
            return color_by_category(
                unqualified_name,
                labels.codes,
                labels.categories,
                get_label_colors(container, unqualified_name, labels.categories),
            )
    values = read_feature(container, name, layer=layer, gene_symbols=gene_symbols)
    coloring = color_by_value(unqualified_name, values, **scale)
    has_limits = scale.get("vmin") is not None or scale.get("vmax") is not None
    return compress_skewed_values(coloring) if location == "var" and not has_limits else coloring


def read_colorings(container: Container, key: Names, components: Selection = None, **options: Any) -> list[Coloring]:
    """Read one coloring per component of the result `key`, or per column, component or gene in `key`."""
    scale = {name: options.get(name) for name in ("cmap", "vmin", "vmax")}
    if isinstance(key, str) and key in list_score_keys(container):
        weights = read_weights(container, key, components)
        return [
            replace(color_by_value(name, weights.values[:, i], **scale), unit=weights.label)
            for i, name in enumerate(weights.names)
        ]
    if components is not None:
        raise make_key_error(key, "the results that have components", list_score_keys(container))
    return [read_coloring(container, name, **options) for name in as_names(key)]


def read_groups(container: Container, groupby: Names, mask: Array) -> tuple[Groups, list[str]]:
    """Return the groups of the labelled observations in `mask`, and their colors."""
    groups = container.get_groups(groupby, mask, missing=True)
    if not len(groups):
        raise InputError(f"No selected observation has a label in groupby={groupby!r}.")
    columns = as_names(groupby)
    return groups, get_label_colors(container, columns[0] if len(columns) == 1 else None, groups.labels)


def check_categories(name: object, n: int) -> None:
    """Raise if `n` exceeds `MAX_CATEGORIES`."""
    if n > MAX_CATEGORIES:
        raise InputError(
            f"{name!r} has {n:,} categories, and at most {MAX_CATEGORIES} can be plotted. Pass a column with fewer."
        )


def get_default_basis(container: Container) -> str | None:
    """Return the first key of `_BASES` that is in `.obsm`."""
    return next((name for name in _BASES if name in container.adata.obsm), None)


def resolve_basis_key(container: Container, basis: str | None, fallback: str = "X_umap") -> str:
    """Return the `.obsm` key for `basis`, which may omit the prefix `X_`."""
    obsm = container.adata.obsm
    basis = basis or get_default_basis(container) or fallback
    name = f"X_{basis}" if f"X_{basis}" in obsm and basis not in obsm else basis
    if name not in obsm:
        raise make_key_error(name, ".obsm", obsm, "Run sc.tl.umap first, or name an embedding with basis=.")
    return name


def read_basis(container: Container, basis: str | None) -> tuple[Array, str]:
    """Return the first two dimensions of an embedding, which may contain NaN, and its display name."""
    name = resolve_basis_key(container, basis)
    values = np.asarray(container.adata.obsm[name])
    if values.ndim != 2 or values.shape[1] < 2:
        raise InputError(f".obsm[{name!r}] must have at least 2 columns. Select another embedding with basis=.")
    unqualified_name = name.removeprefix("X_")
    return values[:, :2].astype(np.float64), _BASIS_NAMES.get(
        unqualified_name, "PC" if unqualified_name.endswith("_pca") else unqualified_name
    )


def list_derived_keys(container: Container, key: str, method: str) -> list[str]:
    """Return the keys of the results of `method` that were computed from `key`."""
    return [k for k in list_result_keys(container.adata, method) if key in list(container.adata.uns[k]["parents"])]


def read_derived(container: Container, key: str, method: str) -> Mapping[str, Any]:
    """Read a result of ``tl.<method>``, by its key or by the key of its parent."""
    return read_result(container, resolve_derived_key(container, key, method), method)


def resolve_derived_key(container: Container, key: str, method: str) -> str:
    """Return the key of the result that `read_derived` reads."""
    stored_keys = list_result_keys(container.adata, method)
    default_key = f"{key.removeprefix('obs:')}_{method.removeprefix('rank_')}"
    candidates = dict.fromkeys([key, *make_column_keys([default_key]), default_key])
    matches = [k for k in candidates if k in stored_keys] or list_derived_keys(container, key, method)
    if not matches:
        raise make_key_error(
            key, f"the results of tl.{method} or their sources", stored_keys, f"Run cs.tl.{method} first."
        )
    if len(matches) > 1 and matches[0] != key:
        raise InputError(f"Several results of tl.{method} come from {key!r}. Pass one of their keys: {matches}.")
    return matches[0]
