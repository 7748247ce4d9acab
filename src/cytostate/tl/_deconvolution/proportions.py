"""Proportions per sample, from a stored result or from elsewhere."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd

from cytostate._data.container import Container, align_by_name
from cytostate._errors import InputError, InputTypeError
from cytostate._messages import format_items
from cytostate._results.components import read_components
from cytostate._results.store import expand_to_all_obs
from cytostate._validation import as_names, make_key_error

Proportions: TypeAlias = pd.DataFrame | Sequence[str] | None

_ROUNDING = 1e-9
_MAX_SUM = 1.05  # tables are often rounded to two decimals


def read_proportions(container: Container, key: str, user_supplied: Proportions) -> pd.DataFrame:
    """Read proportions (n_obs, k) from `user_supplied`, a table or columns of `.obs`, or else from the result `key`.

    Observations that lack any proportion are NaN throughout.
    """
    names = container.adata.obs_names
    if user_supplied is None:
        result = read_components(container, key)
        if result.weights_kind != "simplex":
            raise InputError(f"The weights of {key!r} are not proportions. Pass the key of an xdec or aanet result.")
        return pd.DataFrame(expand_to_all_obs(result.weights, result.mask), names, list(result.names), dtype=np.float64)
    if isinstance(user_supplied, pd.DataFrame):
        table = _align_table(user_supplied, names)
    elif isinstance(user_supplied, np.ndarray) and user_supplied.ndim > 1:
        raise InputTypeError(
            "proportions needs names. Pass a DataFrame indexed by sample, or the names of columns of .obs."
        )
    else:
        table = pd.DataFrame(
            {name: container.get_numeric_column(name) for name in as_names(user_supplied)}, index=names
        )
    values = table.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)
    values[np.isnan(values).any(axis=1)] = np.nan
    if np.isnan(values).all():
        raise InputError("No sample has all of its proportions. Drop the columns that are empty.")
    if np.nanmin(values) < -_ROUNDING or np.nansum(values, axis=1).max() > _MAX_SUM:
        raise InputError(
            f"Proportions must be non-negative and sum to at most 1, but the minimum is {np.nanmin(values):.3g} and a "
            f"sample sums to {np.nansum(values, axis=1).max():.3g}. Divide percentages by 100, and drop other columns."
        )
    return pd.DataFrame(np.maximum(values, 0), names, table.columns.map(str))


def select_components(table: pd.DataFrame, names: str | Sequence[str]) -> pd.DataFrame:
    """Return the columns `names` of a table of proportions."""
    for name in as_names(names):
        if name not in table.columns:
            raise make_key_error(name, "the components", table.columns)
    return table[as_names(names)]


def combine_components(table: pd.DataFrame, combine: Mapping[str, Sequence[str]] | None) -> pd.DataFrame:
    """Sum each list of components under its name, and append the components that are not listed."""
    parts = {str(name): select_components(table, members) for name, members in (combine or {}).items()}
    used = pd.Index([member for part in parts.values() for member in part.columns], dtype=object)
    rest = table.drop(columns=used)
    if clashes := [*used[used.duplicated()], *(name for name in parts if name in rest.columns)]:
        raise InputError(
            f"{format_items(clashes)} would count twice. Put each component in one compartment of combine."
        )
    sums = {name: part.to_numpy().sum(axis=1) for name, part in parts.items()}
    return pd.DataFrame(sums | {name: rest[name].to_numpy() for name in rest.columns}, index=table.index)


def _align_table(table: pd.DataFrame, names: pd.Index) -> pd.DataFrame:
    table = table.set_axis(table.index.astype(str))
    if not names.isin(table.index).any():
        hint = "It seems transposed: pass its .T." if names.isin(table.columns).any() else "Index it by sample."
        raise InputError(
            f"No row of proportions ({format_items(table.index, 3)}) is named like a sample "
            f"({format_items(names, 3)}). {hint}"
        )
    if text := [name for name, dtype in table.dtypes.items() if not pd.api.types.is_numeric_dtype(dtype)]:
        raise InputTypeError(f"proportions must hold numbers only. Drop the columns {format_items(text)}.")
    if not table.columns.is_unique:
        raise InputError(f"proportions repeats the columns {format_items(table.columns[table.columns.duplicated()])}.")
    return align_by_name(table, names, "The table of proportions")
