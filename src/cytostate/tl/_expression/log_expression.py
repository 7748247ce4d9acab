"""Log-normalised expression for signature scores, markers and co-expression."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from cytostate._data.container import Container, Mask
from cytostate._data.matrix import InputScale, Matrix, read_matrix
from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import (
    compute_row_sums,
    get_stored_values,
    invert_log_block,
    normalize_total,
)
from cytostate._numerics.row_blocks import RowBlocks, take_columns

_TARGET_SUM = 1e5  # a tenth of a million, as in log2(TPM/10 + 1)


@dataclass(frozen=True)
class LogExpression:
    """A matrix on a log scale. Library sizes are computed over all genes, before the selection of `columns`."""

    matrix: Matrix
    columns: Array | None  # indices of the selected genes; None selects all

    @property
    def genes(self) -> Array:
        """The names of the selected genes."""
        return self.matrix.genes if self.columns is None else self.matrix.genes[self.columns]

    @property
    def identifiers(self) -> pd.DataFrame:
        """The identifier table of the selected genes."""
        return self.matrix.identifiers if self.columns is None else self.matrix.identifiers.take(self.columns)

    @property
    def rows(self) -> RowBlocks:
        """The log values: log2(TPM/10 + 1) of linear input; other input unchanged."""
        return self._select_columns(self.matrix.rows.apply(_to_log) if self.matrix.is_linear else self.matrix.rows)

    @property
    def linear_rows(self) -> RowBlocks:
        """The values by whose mean genes are binned. Logs are inverted to base 2, so that no base has to be known."""
        if self.matrix.is_linear:
            return self._select_columns(self.matrix.rows.apply(normalize_total, _TARGET_SUM))
        return self._select_columns(self.matrix.rows.apply(invert_log_block, 2))

    def with_all_genes(self) -> "LogExpression":
        """Return the same matrix without the gene selection."""
        return replace(self, columns=None)

    def count_detected_genes(self) -> Array:
        """Return the number of detected genes per cell."""
        return self.matrix.summary.n_positive

    def compute_library_sizes(self) -> Array:
        """Return each cell's total count or, if the values are not counts, its number of detected genes."""
        return (
            self.matrix.rows.map_concat(compute_row_sums)
            if self.matrix.scale == "counts"
            else self.count_detected_genes()
        )

    def _select_columns(self, rows: RowBlocks) -> RowBlocks:
        return rows if self.columns is None else take_columns(rows, self.columns)


def read_log_expression(
    container: Container,
    *,
    layer: str | None,
    use_raw: bool,
    input_scale: InputScale,
    mask_obs: Mask,
    mask_var: Mask,
    gene_symbols: str | None,
    n_jobs: int | None,
    signed: bool = False,
) -> LogExpression:
    """Read counts, normalised or log values as CSR blocks. Negative values raise an error unless `signed`."""
    var_mask = container.get_var_mask(mask_var, use_raw=use_raw)
    matrix = read_matrix(
        container,
        "linear_or_signed" if signed else "linear_or_log",
        layer=layer,
        use_raw=use_raw,
        input_scale=input_scale,
        mask_obs=mask_obs,
        gene_symbols=gene_symbols,
        layout="csr",
        n_jobs=n_jobs,
    )
    return LogExpression(matrix, None if var_mask.all() else np.flatnonzero(var_mask))


def _to_log(block: sparse.csr_array) -> sparse.csr_array:
    scaled = normalize_total(block, _TARGET_SUM)
    values = get_stored_values(scaled)
    values += 1
    np.log2(values, out=values)
    return scaled
