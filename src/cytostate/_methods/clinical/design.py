"""Design matrices from columns. No formula is parsed, so column and level names can be arbitrary text."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import normalize_columns


class NotTestableError(InputError):
    """The effect cannot be estimated from these samples; the message gives the reason."""


def find_complete_rows(*columns: pd.Series) -> Array:
    """Return the (n_rows,) mask of rows in which no column is missing or infinite."""
    is_valid = [column.notna() if is_categorical(column) else np.isfinite(column) for column in columns]
    return np.logical_and.reduce([mask.to_numpy(dtype=bool) for mask in is_valid])


def is_categorical(column: pd.Series) -> bool:
    """Return whether a column has a categorical dtype."""
    return isinstance(column.dtype, pd.CategoricalDtype)


def encode_column(column: pd.Series) -> tuple[Array, list[str]]:
    """Return float64 design columns and the observed levels.

    A numeric column gives (n_rows, 1) and no levels; a categorical gives (n_rows, n_levels - 1) in treatment coding.
    """
    if not is_categorical(column):
        return column.to_numpy(dtype=np.float64)[:, None], []
    labels = column.cat.remove_unused_categories().cat
    return np.eye(len(labels.categories))[labels.codes.to_numpy()][:, 1:], [str(level) for level in labels.categories]


def build_covariate_basis(columns: Sequence[pd.Series], n_rows: int) -> Array:
    """Return an (n_rows, rank) orthogonal basis of the centred covariates, with unit variance per column."""
    from scipy.linalg import orth

    values = np.column_stack([np.zeros((n_rows, 1)), *(encode_column(column)[0] for column in columns)])
    return orth(normalize_columns(values, center=True), rcond=1e-9) * np.sqrt(n_rows)


def check_estimable(tested: Array, covariate_basis: Array) -> None:
    """Raise `NotTestableError` if the `tested` columns are constant or collinear with `covariate_basis`."""
    normalized = normalize_columns(tested, center=True)
    if tested.shape[1] == 0 or not normalized.any(axis=0).all():
        raise NotTestableError("the tested variable is constant in these samples")
    residuals = normalized - covariate_basis @ (covariate_basis.T @ normalized) / len(normalized)
    if np.linalg.svd(residuals, compute_uv=False).min() < 1e-7:
        raise NotTestableError("the tested variable is collinear with the covariates, pairs or strata")
