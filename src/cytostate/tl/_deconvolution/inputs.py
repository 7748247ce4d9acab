"""Reading of the bulk samples of a deconvolution."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cytostate._data.container import Container, Mask
from cytostate._data.gene_names import match_genes
from cytostate._data.matrix import Matrix, read_matrix
from cytostate._errors import InputError
from cytostate._messages import format_items, warn_user
from cytostate._numerics.blocks import Array, Block, as_dense
from cytostate._numerics.row_blocks import take_columns
from cytostate._validation import as_names, check_memory

WORKING_COPIES = 5
MIN_TRANSCRIPTOME_GENES = 5000


def is_panel(matrix: Matrix) -> bool:
    """Return whether `matrix` holds normalized values of selected genes, whose row sums are not library sizes."""
    return matrix.scale != "counts" and len(matrix.var_mask) < MIN_TRANSCRIPTOME_GENES


def mask_missing_genes(
    container: Container, layer: str | None, use_raw: bool, mask_obs: Mask, mask_var: Mask, n_jobs: int | None
) -> Array:
    """Return `mask_var` as a boolean array, without the genes that are NaN in any selected sample."""
    if layer is None and not use_raw and container.adata.X is None and "counts" in container.adata.layers:
        layer = "counts"
    options = {"layer": layer, "use_raw": use_raw, "mask_obs": mask_obs, "mask_var": mask_var, "n_jobs": n_jobs}
    matrix = read_matrix(container, "anything", input_scale=None, **options)  # type: ignore[arg-type]
    if matrix.finite or not (is_missing := matrix.rows.map_sum(_count_missing) > 0).any():
        return matrix.var_mask
    summary = f"{matrix.origin} has NaN in {is_missing.sum():,} of {len(is_missing):,} genes"
    if is_missing.mean() > 0.5:
        worst = container.adata.obs_names[matrix.obs_mask][matrix.summary.n_nonfinite.argmax()]
        raise InputError(f"{summary}, most often in {worst!r}. Exclude such samples with mask_obs, or impute values.")
    warn_user(f"{summary}, which are left out: {format_items(matrix.genes[is_missing])}.")
    mask = matrix.var_mask.copy()
    mask[mask] = ~is_missing
    return mask


def read_samples(container: Container, matrix: Matrix, columns: Array) -> Array:
    """Read `columns` of the samples as a dense array; raise `InputError` if a sample is zero in all of them."""
    shape = f"{matrix.rows.shape[0]:,} samples x {len(columns):,} genes"
    hint = "xdec is for bulk samples: sum cells with cs.pp.pseudobulk, or use mask_obs or mask_var."
    check_memory(8 * WORKING_COPIES * matrix.rows.shape[0] * len(columns), f"Deconvolving {shape}", hint)
    values = take_columns(matrix.rows, columns).map_concat(as_dense)
    check_samples_expressed(container, matrix, values.any(axis=1))
    return values


def check_samples_expressed(container: Container, matrix: Matrix, is_expressed: Array) -> None:
    """Raise `InputError` for samples that are zero in all genes, since they have no proportions."""
    if not is_expressed.all():
        names = container.adata.obs_names[matrix.obs_mask][~is_expressed]
        raise InputError(f"{format_items(names)} are zero in all the genes used. Leave them out with mask_obs.")


def find_gene_indices(argument: str, genes: str | Sequence[str] | None, available: pd.DataFrame) -> Array:
    """Return the sorted indices of `genes`, of which at least half must be in `available`."""
    if genes is None:
        return np.empty(0, dtype=np.int64)
    indices = match_genes(
        np.array(list(dict.fromkeys(as_names(genes))), dtype=object), available, source=f"{argument}="
    )
    return np.sort(indices[indices >= 0])


def _count_missing(block: Block) -> Array:
    return np.isnan(as_dense(block)).sum(axis=0)
