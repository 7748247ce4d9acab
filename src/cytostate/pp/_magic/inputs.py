"""Inputs of `pp.magic`: the expression matrix, the genes to return, and a user-supplied graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from cytostate._data.backends import is_in_memory
from cytostate._data.container import Container, Mask
from cytostate._data.gene_names import find_genes
from cytostate._data.matrix import Matrix, read_matrix
from cytostate._errors import InputError, InputTypeError
from cytostate._numerics.blocks import Array, Block, as_block
from cytostate._numerics.moments import compute_row_sums, sqrt_normalize_rows
from cytostate._numerics.row_blocks import RowBlocks, take_columns
from cytostate._validation import make_key_error

_MIN_DENSE_FRACTION = 0.4  # the fraction of non-zeros above which dense products are faster


@dataclass(frozen=True)
class MagicInput:
    """Normalized expression of the selected cells."""

    matrix: Matrix
    modelled: RowBlocks  # the genes of `mask_var`
    var_mask: Array
    returned: RowBlocks  # the genes whose smoothed values are requested


def read_expression(container: Container, mask_var: Mask, columns: Array, **source: Any) -> MagicInput:
    """Read the matrix that `source` specifies for `read_matrix`, normalizing linear values over all genes.

    `columns` has the indices of the genes to return.
    """
    modelled = container.get_var_mask(mask_var, use_raw=source["use_raw"])
    returned = np.isin(np.arange(len(modelled)), columns)
    matrix = read_matrix(container, "finite", mask_var=modelled | returned, **source)
    rows = matrix.rows
    # The layout follows from the values alone, so that dense and sparse storage give the same result.
    is_dense = rows.map_sum(_count_nonzero) > _MIN_DENSE_FRACTION * rows.shape[0] * rows.shape[1]
    if is_dense == matrix.sparse:
        rows = rows.apply(as_block, "dense" if is_dense else "csr")
    if matrix.is_linear:
        whole = matrix if matrix.var_mask.all() else read_matrix(container, "finite", **source)
        totals = whole.rows.map_concat(compute_row_sums)
        rows = sqrt_normalize_rows(rows, totals)
    model_rows = take_columns(rows, modelled[matrix.var_mask])
    if is_in_memory(matrix.stored):
        model_rows = model_rows.persist()
    whole_rows, source_mask = (model_rows, modelled) if modelled[columns].all() else (rows, matrix.var_mask)
    return MagicInput(matrix, model_rows, modelled, take_columns(whole_rows, (source_mask.cumsum() - 1)[columns]))


def read_graph(container: Container, neighbors_key: str, mask: Array) -> sparse.csr_array:
    """Return the connectivities that `neighbors_key` names, directly or through `.uns`, among the masked cells."""
    adata = container.adata
    entry = adata.uns.get(neighbors_key)
    name = entry.get("connectivities_key", neighbors_key) if isinstance(entry, Mapping) else neighbors_key
    if name not in adata.obsp:
        raise make_key_error(name, ".obsp", adata.obsp, "Run sc.pp.neighbors and pass neighbors_key='neighbors'.")
    graph = sparse.csr_array(adata.obsp[name], dtype=np.float64)[mask][:, mask]
    if name.endswith("distances") or not (np.isfinite(graph.data) & (graph.data >= 0)).all():
        raise InputError(
            f".obsp[{name!r}] holds distances, or values that are negative or not finite. "
            "Pass a graph whose weights grow with similarity, such as the connectivities of sc.pp.neighbors."
        )
    return graph


def get_gene_indices(names: list[str], available: Array, identifiers: pd.DataFrame) -> Array:
    """Return the unique indices of `names`, in order. `available` and `identifiers` describe the same genes."""
    if not names:
        raise InputError("genes is empty. Name some genes, or pass expression=False.")
    if not all(isinstance(name, str) for name in names):
        raise InputTypeError("genes must be names. For a boolean mask, pass adata.var_names[mask].")
    indices, repeated = find_genes(names, identifiers), set(available[pd.Index(available).duplicated()])
    for name, index in zip(names, indices, strict=True):
        if name in repeated:
            raise InputError(f"Several genes are named {name!r}. Make the names unique first.")
        if index < 0:
            raise make_key_error(name, "the genes", available, "gene_symbols= names a column of .var to look in.")
        if "/" in available[index]:
            raise InputError(f"{name!r} cannot name a column: files cannot store '/'. Rename it, or leave genes out.")
    return pd.unique(indices)


def _count_nonzero(block: Block) -> int:
    return int(np.count_nonzero(block)) if isinstance(block, np.ndarray) else block.nnz
