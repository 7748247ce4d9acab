"""Assembly of transformed row blocks into a layer with the storage type of the input matrix."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from cytostate._errors import InputError
from cytostate._numerics.blocks import Array, Block, as_block, stack_blocks, wrap_csr_arrays
from cytostate._numerics.row_blocks import RowBlocks, Step
from cytostate._validation import check_memory

from .backends import get_block_row_indices, is_dask, is_in_memory
from .matrix import Matrix

_MEMORY_HINT = (
    "Use fewer genes, or read the matrix as a Dask array (anndata.experimental.read_lazy), which keeps it lazy."
)


def build_layer(matrix: Matrix, rows: RowBlocks, *, dense: bool = False) -> Any:
    """Build a float32 layer from `rows`, which are ``matrix.rows`` with transforms applied.

    The layer is sparse if the matrix is, unless `dense`, and lazy if the matrix is a Dask array. Outside the masks, a
    dense layer holds NaN and a sparse layer 0.
    """
    if matrix.use_raw:
        raise InputError("A layer cannot be built from .raw, whose genes differ. Use adata.raw.to_adata().")
    obs_mask, var_mask, dense = matrix.obs_mask, matrix.var_mask, dense or not matrix.sparse
    # Each span covers a block and the masked-out rows up to the next block.
    edges = [0, *np.flatnonzero(obs_mask)[[part.start for part in rows.slices[1:]]].tolist(), len(obs_mask)]
    spans = [slice(a, b) for a, b in pairwise(edges)]
    expanders = [partial(_expand_block, obs_mask[span], var_mask, dense) for span in spans]
    if is_dask(matrix.stored) and rows.handles is matrix.rows.handles:
        return _build_lazy_layer(matrix, rows, spans, expanders, dense)
    if dense:
        check_memory(4 * len(obs_mask) * len(var_mask), "The dense layer", _MEMORY_HINT)
        layer = np.empty((len(obs_mask), len(var_mask)), dtype=np.float32)
        for span, expand_block, block in zip(spans, expanders, rows.map(as_block, "dense"), strict=True):
            layer[span] = expand_block(block)
        return layer
    if not is_in_memory(matrix.stored):
        check_memory(
            16 * matrix.rows.map_sum(_count_stored_values), "The sparse layer, while it is built,", _MEMORY_HINT
        )
    blocks = [expand_block(block) for expand_block, block in zip(expanders, rows.map(as_block, "csr"), strict=True)]
    return (sparse.csr_array if isinstance(matrix.stored, sparse.sparray) else sparse.csr_matrix)(stack_blocks(blocks))


def _count_stored_values(block: Block) -> int:
    return int(block.size)


def _expand_block(obs_mask: Array, var_mask: Array, dense: bool, block: Block) -> Any:
    """Scatter a block of masked rows and columns into a block of shape ``(len(obs_mask), len(var_mask))``."""
    if obs_mask.all() and var_mask.all():
        return block
    if dense:
        expanded = np.full((len(obs_mask), len(var_mask)), np.nan, dtype=np.float32)
        expanded[np.ix_(obs_mask, var_mask)] = block
        return expanded
    masked = sparse.csr_array(block)
    indptr = masked.indptr[np.concatenate([[0], np.cumsum(obs_mask)])]
    return wrap_csr_arrays(
        masked.data, np.flatnonzero(var_mask).astype(np.int32)[masked.indices], indptr, len(var_mask)
    )


def _build_lazy_layer(matrix: Matrix, rows: RowBlocks, spans: list[slice], expanders: list[Any], dense: bool) -> Any:
    import dask.array

    from .dask_arrays import make_delayed_blocks

    meta = np.empty((0, 0), dtype=np.float32) if dense else sparse.csr_matrix((0, 0), dtype=np.float32)
    chunks = []
    for i, source in enumerate(make_delayed_blocks(matrix.stored, get_block_row_indices(matrix.obs_mask, rows.slices))):
        block = dask.delayed(partial(_read_expanded_block, rows.get_block_reader(i), expanders[i], dense))(source)
        chunks.append(dask.array.from_delayed(block, (spans[i].stop - spans[i].start, len(matrix.var_mask)), meta=meta))
    return dask.array.concatenate(chunks)


def _read_expanded_block(read_block: Step, expand_block: Step, dense: bool, source: Any) -> Any:
    block = expand_block(as_block(read_block(source), "dense" if dense else "csr"))
    return block if dense else sparse.csr_matrix(block)
