"""Pseudobulk aggregation of cells, by group or in small pools."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique
from scipy import sparse

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.matrix import InputScale, Matrix, get_lossless_dtype, read_matrix
from cytostate._errors import InputError
from cytostate._messages import format_items, warn_user
from cytostate._numerics.blocks import Array, Block
from cytostate._numerics.moments import compute_row_sums, scale_block
from cytostate._numerics.pooling import compute_group_sums, compute_sparse_group_sums, pool_by_library_size
from cytostate._results.provenance import Provenance
from cytostate._validation import as_names, check_choice, check_count, check_memory

_PRECHECK_ROW_COUNT = 1000


@public_function
def pseudobulk(
    data: Data,
    groupby: str | Sequence[str],
    *,
    func: Literal["sum", "mean"] = "sum",
    pool_size: int | None = None,
    min_counts: float = 0,
    equal_depth: bool = False,
    mod: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    input_scale: InputScale = "auto",
    mask_obs: Mask = None,
    mask_var: Mask = None,
    n_jobs: int | None = None,
) -> AnnData:
    """Build pseudobulk profiles by summing or averaging the cells of each group.

    Sums need values on a linear scale, and come from `.X` if it holds such values, else from `.layers["counts"]`,
    else by inverting logarithms of a known base. Means are taken of `.X` as it is. The matrix may be dense or sparse,
    and in memory, backed or a Dask array.

    Parameters
    ----------
    groupby
        One or several columns of `.obs`. Each combination that occurs is a group. Cells without a label are left out.
    func
        Whether to add or to average.
    pool_size
        Cut each group into pools of this many cells of similar library size, largest first, as XDec-SM does for
        its references (Murillo et al. 2023). The cells that do not fill a last pool are left out.
    min_counts
        Leave out cells whose total is below this.
    equal_depth
        Scale every row of the result to the largest total.

    Returns
    -------
    A new AnnData with a row per group or pool. `.X` is dense float64, except that pools of sparse cells stay sparse.
    `.obs` has the columns of `groupby`, `n_cells`, and every other column that is constant within each group, such as
    a sample's condition. `.var` is that of the input.

    Examples
    --------
    >>> import cytostate as cs
    >>> cs.pp.pseudobulk(cs.datasets.pbmc(), "cell_type").shape
    (10, 765)
    """
    check_choice("func", func, ["sum", "mean"])
    if not as_names(groupby) or "n_cells" in as_names(groupby):
        raise InputError("groupby must name one or more columns of .obs, other than 'n_cells', which the result uses.")
    if pool_size is not None:
        check_count("pool_size", pool_size)
    container = Container(data, mod)
    groups = container.get_groups(groupby, container.get_obs_mask(mask_obs), missing=True)
    matrix = read_matrix(
        container,
        "linear" if func == "sum" or equal_depth else "finite",
        layer=layer,
        use_raw=use_raw,
        input_scale=input_scale,
        mask_obs=mask_obs,
        mask_var=mask_var,
        dtype=get_lossless_dtype(container, layer, use_raw),
        n_jobs=n_jobs,
    )
    row_codes, row_groups = _assign_rows(matrix, groups.codes, pool_size, min_counts)
    if len(row_groups) == 0:
        raise InputError(f"No group of {groupby!r} has enough labelled cells. Lower pool_size or min_counts.")
    if dropped := [groups.labels[i] for i in np.setdiff1d(np.arange(len(groups)), row_groups)]:
        warn_user(f"Left out groups with too few cells for pool_size or min_counts: {format_items(dropped)}.")

    n_cells = np.bincount(row_codes[row_codes >= 0])
    values = _compute_sums(matrix, row_codes, len(row_groups), keep_sparse=pool_size is not None)
    if func == "mean":
        values = scale_block(values, 1 / n_cells)
    if equal_depth:
        totals = compute_row_sums(values)
        values = scale_block(values, totals.max() / np.where(totals > 0, totals, 1))
    id_columns = Provenance(container).list_id_columns()  # they describe runs on the cells, not on the sums
    constant_columns = _find_constant_columns(
        container, matrix.obs_mask, groups.codes, skip=[*groups.table.columns, "n_cells", *id_columns]
    )
    columns = {name: column.array[row_groups] for name, column in groups.table.items()} | {"n_cells": n_cells}
    columns |= {name: column[row_groups] for name, column in constant_columns.items()}
    obs = pd.DataFrame(columns, _make_row_names(groups.labels, row_groups, numbered=pool_size is not None))
    var = (container.adata.raw if use_raw else container.adata).var
    var = var if isinstance(var, pd.DataFrame) else var.to_memory()
    var = var.copy() if matrix.var_mask.all() else var[matrix.var_mask]
    return AnnData(values if isinstance(values, np.ndarray) else sparse.csr_matrix(values), obs, var)


def _assign_rows(matrix: Matrix, codes: Array, pool_size: int | None, min_counts: float) -> tuple[Array, Array]:
    """Return each cell's row index in the result (or -1), and each row's group code."""
    if pool_size is not None or min_counts > 0:
        totals = matrix.rows.map_concat(compute_row_sums)
        codes = np.where(totals >= min_counts, codes, -1) if min_counts > 0 else codes
    if pool_size is not None:
        return pool_by_library_size(codes, totals, pool_size)
    occupied = np.bincount(codes[codes >= 0], minlength=1) > 0
    return np.where(codes >= 0, np.cumsum(occupied)[codes] - 1, -1), np.flatnonzero(occupied)


def _compute_sums(matrix: Matrix, row_codes: Array, n_rows: int, *, keep_sparse: bool) -> Block:
    if keep_sparse and matrix.sparse:
        return compute_sparse_group_sums(matrix.rows, row_codes, n_rows)
    hint = "Use fewer groups, or fewer genes with mask_var."
    check_memory(8 * n_rows * len(matrix.genes), f"A result of {n_rows:,} x {len(matrix.genes):,}", hint)
    return compute_group_sums(matrix.rows, row_codes, n_rows, matrix.threads)


def _find_constant_columns(container: Container, mask: Array, codes: Array, skip: list[str]) -> dict[str, Any]:
    """Return the `.obs` columns that are constant within every group, with one value per group."""
    cells, codes = np.flatnonzero(mask)[codes >= 0], codes[codes >= 0]
    representatives = np.empty(codes.max() + 1, dtype=np.int64)
    representatives[codes] = cells

    def is_constant(column: pd.Series, part: slice) -> bool:
        return column.array.take(cells[part]).equals(column.array.take(representatives[codes[part]]))

    columns = {name: container.get_column(name) for name in container.list_column_names() if name not in skip}
    return {
        name: column.array.take(representatives)
        for name, column in columns.items()
        if is_constant(column, slice(_PRECHECK_ROW_COUNT)) and is_constant(column, slice(None))
    }


def _make_row_names(labels: list[str], row_groups: Array, *, numbered: bool) -> pd.Index:
    numbers = np.arange(len(row_groups)) - np.searchsorted(row_groups, row_groups) + 1
    names = [f"{labels[i]}, {number}" if numbered else labels[i] for i, number in zip(row_groups, numbers, strict=True)]
    return make_index_unique(pd.Index(names))
