"""Per-observation checksums, which show whether a stored field was edited, also after subsetting or concatenation."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from cytostate._numerics.blocks import Array

NO_CHECKSUM = 0


def compute_checksums(field: Any, n_obs: int) -> Array:
    """Return an (n_obs,) uint16 checksum of each row of a column or matrix, or `NO_CHECKSUM` if it is not in memory.

    The checksum does not depend on the dtype, category order or sparse format, which files and concatenation change.
    """
    if isinstance(field, pd.Series):
        hashes = _hash_column(field)
    elif isinstance(field, pd.DataFrame) and not field.empty:
        hashes = _hash_rows(np.column_stack([_hash_column(column) for _, column in field.items()]).view(np.float32))
    elif sparse.issparse(field) or (isinstance(field, np.ndarray) and field.dtype.kind in "biuf"):
        hashes = _hash_rows(field)
    else:
        return np.full(n_obs, NO_CHECKSUM, dtype=np.uint16)
    return np.maximum((hashes >> 16).astype(np.uint16), 1)  # the high bits depend on all bits of the input


def compute_var_checksums(column: pd.Series) -> Array:
    """Return an (n_vars,) uint64 checksum of a `.var` column: 48 bits for each gene's name, 16 for its value."""
    names = pd.util.hash_array(column.index.to_numpy(dtype=object), categorize=False)
    return names << np.uint64(16) | compute_checksums(column, len(column))


def is_var_column_edited(column: pd.Series, expected: Array) -> bool:
    """Return whether a gene of `compute_var_checksums` has another value now. Renamed genes are not compared."""
    actual = compute_var_checksums(column)
    return bool(np.isin(actual[~np.isin(actual, expected)] >> np.uint64(16), expected >> np.uint64(16)).any())


def _hash_column(column: pd.Series) -> Array:
    """Return an (n_obs,) uint32 hash of each value. A missing value has that of an empty string, as in CSV files."""
    if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
        values = column.to_numpy(dtype=np.float32, na_value=np.nan)
        return np.where(np.isnan(values), _hash_labels([""]), _hash_rows(values[:, None]))
    codes, labels = (column.cat.codes, column.cat.categories) if column.dtype == "category" else pd.factorize(column)
    return _hash_labels([*map(str, labels), ""]).take(codes)


def _hash_labels(labels: list[str]) -> Array:
    return pd.util.hash_array(np.array(labels, dtype=object), categorize=False).astype(np.uint32)


def _hash_rows(matrix: Any) -> Array:
    """Hash each row as the dot product, modulo 2**32, of its float32 bit patterns with fixed odd multipliers."""
    matrix = matrix if matrix.ndim == 2 else matrix.reshape(len(matrix), -1)
    multipliers = pd.util.hash_array(np.arange(1, matrix.shape[1] + 1)).astype(np.uint32) | np.uint32(1)
    if not sparse.issparse(matrix):
        return np.einsum("ij,j->i", np.asarray(matrix, dtype=np.float32).view(np.uint32), multipliers)
    matrix = matrix.tocsr()
    bits = np.asarray(matrix.data, dtype=np.float32).view(np.uint32)
    return sparse.csr_array((bits, matrix.indices, matrix.indptr), shape=matrix.shape) @ multipliers
