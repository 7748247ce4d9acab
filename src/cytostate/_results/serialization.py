"""Serialization of results to the types that h5ad, zarr and h5mu files can store."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
import pandas as pd
from scipy import sparse

from cytostate._errors import InputError, InputTypeError
from cytostate._messages import format_items

T = TypeVar("T")

# Arguments that do not affect the computed values.
_UNSTORED_ARGUMENTS = {"data", "mod", "key_added", "copy", "n_jobs"}
_STRING_DTYPE = pd.Index([""]).dtype


def serialize_value(value: Any) -> Any:
    """Convert dataclasses to dicts, sequences to arrays, and tables to dtypes that every file format stores."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return {_check_storable_name(key): serialize_value(item) for key, item in value.items()}
    if isinstance(value, pd.DataFrame):
        return _serialize_table(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple | range | pd.Index | pd.Series | np.ndarray):
        array = np.asarray(value)
        return array.astype(object) if array.dtype.kind in "UT" else array
    if sparse.issparse(value):
        return value.tocsr()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise InputTypeError(f"A {type(value).__name__} cannot be stored in .uns.")


def deserialize_dataclass(cls: type[T], stored: Mapping[str, Any]) -> T:
    """Rebuild a possibly nested dataclass from the output of `serialize_value`, in memory or read from a file.

    Field names are stored keys, so a missing field raises `InputError` even if it has a default. To add a field, supply
    its value for earlier files explicitly: ``deserialize_dataclass(cls, {"new_field": value, **stored})``.
    """
    hints = get_type_hints(cls)
    if missing := [name for name in hints if name not in stored]:
        raise InputError(
            f"The stored {cls.__name__} lacks the fields {format_items(missing)}, so the result in .uns is incomplete. "
            "Read the original file again, or refit."
        )
    return cls(**{name: _deserialize_field(hint, stored[name]) for name, hint in hints.items()})


def serialize_params(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert ``locals()`` at the start of a call to the stored ``params``.

    Objects and masks are recorded as their type name in angle brackets, and dicts as JSON.
    """
    return {name: _serialize_param(value) for name, value in arguments.items() if name not in _UNSTORED_ARGUMENTS}


def deserialize_param(value: Any) -> Any:
    """Decode an argument that `serialize_params` stored as JSON; return any other value unchanged."""
    return json.loads(value) if isinstance(value, str) and value.startswith("{") else value


def compute_hash(value: Any) -> str:
    """Return the first 12 hexadecimal digits of the SHA-256 hash of a serialized value."""
    digest = hashlib.sha256()

    def update_digest(item: Any) -> None:
        if isinstance(item, Mapping):
            for key in sorted(item):
                update_digest(key)
                update_digest(item[key])
        elif isinstance(item, pd.DataFrame):
            update_digest(pd.util.hash_pandas_object(item).to_numpy())
        elif sparse.issparse(item):
            update_digest({"data": item.data, "indices": item.indices, "indptr": item.indptr})
        elif isinstance(item, np.ndarray):
            digest.update(repr(item.tolist()).encode() if item.dtype.kind == "O" else item.tobytes())
        else:
            digest.update(repr(item).encode())

    update_digest(value)
    return digest.hexdigest()[:12]


def _check_storable_name(key: object) -> str:
    if not isinstance(key, str) or "/" in key:
        raise InputTypeError(f"{key!r} cannot be stored as a key or column name: it must be a string without '/'.")
    return key


def _serialize_table(table: pd.DataFrame) -> pd.DataFrame:
    table = table.copy()
    for name in map(_check_storable_name, table.columns):
        column = table[name]
        if _is_storable(column):
            continue
        column = column.infer_objects()
        if isinstance(column.dtype, pd.CategoricalDtype):
            column = column.cat.rename_categories(str)
        elif not pd.api.types.is_numeric_dtype(column):
            column = column.map(str, na_action="ignore")
            # anndata writes a string column that is empty or has missing values only as a categorical.
            if column.isna().any() or column.empty:
                column = pd.Categorical(column, categories=pd.Index(column.dropna().unique(), dtype=str))
        table[name] = column
    return table


def _is_storable(column: pd.Series) -> bool:
    """Return whether the values or categories are numeric, or strings of the default dtype."""
    values = column.dtype.categories if isinstance(column.dtype, pd.CategoricalDtype) else column
    return pd.api.types.is_numeric_dtype(values) or (
        values.dtype == _STRING_DTYPE and set(map(type, values.tolist())) == {str}
    )


def _deserialize_field(hint: Any, value: Any) -> Any:
    # The type arguments of an ndarray are its shape and dtype, not members of a union.
    for option in () if get_origin(hint) is np.ndarray else (hint, *get_args(hint)):
        if isinstance(option, type) and is_dataclass(option) and isinstance(value, Mapping):
            return deserialize_dataclass(option, value)
        if get_origin(option) in (list, tuple) and value is not None:
            return get_origin(option)(np.asarray(value).tolist())
    if isinstance(value, np.ndarray) and value.dtype.kind == "T":
        return value.astype(object)
    return value.item() if isinstance(value, np.generic) else value


def _serialize_param(value: Any) -> Any:
    if isinstance(value, Mapping):
        return json.dumps({str(key): item for key, item in value.items()}, default=_to_json_value)
    if isinstance(value, list | tuple | range | set | pd.Index | np.ndarray):
        array = np.asarray(sorted(value) if isinstance(value, set) else value, dtype=object)
        inferred_type = pd.api.types.infer_dtype(array.ravel(), skipna=False)
        if inferred_type in ("string", "integer", "floating", "mixed-integer-float", "empty"):
            return serialize_value(array.tolist())
    if isinstance(value, int) and value.bit_length() > 63:
        return str(value)
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        return serialize_value(value)
    return f"<{type(value).__name__}>"


def _to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
