"""Compact storage of token counts."""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array, wrap_csr_arrays
from cytostate._numerics.row_blocks import RowBlocks, Step

_MAX_MERGED_CELLS = 8192
_MIN_BLOCKS = 8


class Tokens(NamedTuple):
    """The token counts of up to 2**16 cells, at three bytes per non-zero entry: CSC tiles of consecutive cells.

    In this order the large (n_genes, n_topics) arrays are read sequentially, and only one tile's rows of the
    (n_cells, n_topics) arrays, which fit in the cache, are accessed randomly.
    """

    counts: Array  # uint8, or float32 if some entry is larger than 255
    cells: Array  # uint16
    starts: Array  # (n_tiles, n_genes + 1), the CSC index pointers
    totals: Array  # (n_cells,)

    @property
    def n_genes(self) -> int:
        """The number of columns."""
        return self.starts.shape[1] - 1

    @property
    def entries(self) -> tuple[Array, Array, Array]:
        """The arrays that the kernels take."""
        return self.counts, self.cells, self.starts


def pack_tokens(block: sparse.csr_array) -> Tokens:
    """Convert a sparse block of integer values to `Tokens`."""
    by_gene = block.tocsc(copy=True)
    by_gene.eliminate_zeros()
    counts = by_gene.data.astype(np.uint8 if by_gene.data.max(initial=0) < 256 else np.float32)
    totals = by_gene @ np.ones(block.shape[1])
    return Tokens(counts, by_gene.indices.astype(np.uint16), by_gene.indptr.astype(np.int64)[None], totals)


def pack_rows(rows: RowBlocks) -> RowBlocks:
    """Read sparse blocks of integer values once, and persist them as `Tokens`.

    Many small blocks are merged as the tiles of one, since each block returns a (n_genes, n_topics) array per pass.
    """
    n_blocks, longest = len(rows.slices), max(part.stop - part.start for part in rows.slices)
    size = max(min(_MAX_MERGED_CELLS // longest, n_blocks // _MIN_BLOCKS), 1)
    n_groups = min(2 * -(-n_blocks // (2 * size)), n_blocks)
    groups = [range(a, b) for a, b in pairwise(i * n_blocks // n_groups for i in range(n_groups + 1))]
    tasks = [([rows.get_block_reader(i) for i in group], *(rows.handles[i] for i in group)) for group in groups]
    slices = [slice(rows.slices[group[0]].start, rows.slices[group[-1]].stop) for group in groups]
    return RowBlocks(
        rows.shape, slices, [selected for selected, _ in rows.executor.run(_pack_tiles, tasks)], rows.executor
    )


def _pack_tiles(readers: list[Step], *handles: Any) -> tuple[Tokens, None]:
    tiles = [pack_tokens(read(handle)) for read, handle in zip(readers, handles, strict=True)]
    n_cells = n_entries = 0
    for tile in tiles:
        tile.cells[:] += n_cells
        tile.starts[:] += n_entries
        n_cells, n_entries = n_cells + len(tile.totals), n_entries + len(tile.counts)
    return Tokens(*map(np.concatenate, zip(*tiles, strict=True))), None


def unpack_tokens(tokens: Tokens, cell_mask: Array | None = None) -> sparse.csr_array:
    """Return all cells, or those in `cell_mask`, as a sparse matrix."""
    n_cells, starts = len(tokens.totals), np.append(tokens.starts[:, :-1], len(tokens.counts))
    # The tiles side by side are one CSC matrix, whose column index modulo n_genes is the gene.
    tiled = sparse.csc_array((tokens.counts, tokens.cells, starts.astype(np.int32)), shape=(n_cells, len(starts) - 1))
    rows = tiled.tocsr() if cell_mask is None else tiled[cell_mask].tocsr()
    return wrap_csr_arrays(rows.data, rows.indices % tokens.n_genes, rows.indptr, tokens.n_genes)


def take_cells(tokens: RowBlocks, cell_mask: Array) -> RowBlocks:
    """Persist the `Tokens` of the cells in `cell_mask`, which must select from every block."""
    bounds = np.append(0, np.cumsum(cell_mask)).tolist()
    slices = [slice(bounds[rows.start], bounds[rows.stop]) for rows in tokens.slices]
    selected = tokens.apply(unpack_tokens, by_row=[cell_mask]).persist()
    return pack_rows(replace(selected, shape=(bounds[-1], tokens.shape[1]), slices=slices))


def get_cell_totals(tokens: Tokens) -> Array:
    """Return the number of tokens of each cell."""
    return tokens.totals


def count_entries(tokens: Tokens) -> int:
    """Count the non-zero entries."""
    return len(tokens.counts)
