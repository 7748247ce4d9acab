"""The input of `tl.aanet`: an embedding of the cells, and its linear map to the genes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cytostate._data.container import Container, Mask
from cytostate._data.matrix import Matrix, read_matrix, to_linear
from cytostate._data.normalization import describe_normalization
from cytostate._errors import InputError, ValueScaleError
from cytostate._messages import warn_user
from cytostate._methods.archetypes.log_pca import N_TOP_GENES, compute_target_sum, fit_log_pca, log_normalize_rows
from cytostate._methods.archetypes.pca import LinearBasis, fit_pca, regress_genes
from cytostate._numerics.blocks import Array, Block
from cytostate._numerics.moments import TARGET_SUM, compute_row_sums, get_stored_values
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._results.keys import get_fit_id_key
from cytostate._results.store import is_result

from .covariates import LibrarySizes, compute_library_sizes, find_linear_matrix
from .preprocessing import (
    ExternalEmbedding,
    LogCountPreprocessing,
    MagicPreprocessing,
    MatrixPreprocessing,
    Preprocessing,
)
from .scanpy_pca import read_scanpy_pca


@dataclass(frozen=True)
class InputEmbedding:
    """An embedding of the cells in `mask`."""

    embedding: Array
    mask: Array
    origin: str
    genes: Array
    basis: LinearBasis  # decodes the embedding to `genes`
    preprocessing: Preprocessing
    gene_scaling: tuple[Array, Array] | None = None  # the mean and sd of each gene, if decoded values are z-scores
    library_sizes: LibrarySizes | None = None  # if the embedding was computed from counts
    embed_counts: Callable[[RowBlocks, Array], Array] | None = None  # then, from counts and library sizes
    has_counts: Array | None = None  # (n_cells,) bool, if the embedding was computed from linear values


def read_input_embedding(
    container: Container,
    use_rep: str | None,
    mask: Array,
    mask_var: Mask,
    rank: int,
    rng: np.random.Generator,
    *,
    prefer_stored: bool,
    **read_options: Any,
) -> InputEmbedding:
    """Read the embedding `use_rep`, or compute `rank` principal components of the matrix in `read_options`.

    With `prefer_stored` and no `use_rep`, `X_magic` and then a reproducible `X_pca` take precedence over the matrix.
    """
    if use_rep not in (None, "X"):
        if read_options["layer"] is not None or read_options["use_raw"] or mask_var is not None:
            raise InputError(
                "use_rep is a precomputed embedding, so layer, use_raw and mask_var cannot apply. Omit them."
            )
        return _read_embedding(container, str(use_rep), mask, read_options["n_jobs"])
    if (
        use_rep is None
        and prefer_stored
        and (stored := _find_stored_embedding(container, mask, read_options["n_jobs"]))
    ):
        return stored
    counts = None if use_rep == "X" else find_linear_matrix(container, mask, **read_options)
    if counts is not None and mask_var is None:
        return _embed_counts(counts, counts, rank, rng)
    read_options |= {} if counts is None else {"layer": counts.layer}
    matrix = read_matrix(container, "finite", mask_obs=mask, mask_var=mask_var, layout="csr", **read_options)
    if counts is not None:
        return _embed_counts(counts, to_linear(matrix), rank, rng)
    if use_rep is None and matrix.scale == "log" and len(matrix.genes) > N_TOP_GENES:
        raise ValueScaleError(
            f"{matrix.origin} holds log-like values of an unknown base, so highly variable genes cannot be selected. "
            "Pass input_scale='log1p' or 'log2', or use_rep='X' for a PCA of all genes unchanged."
        )
    basis = fit_pca(matrix.rows, rank, rng, matrix.threads)
    embedding = basis.embed_rows(matrix.rows, np.arange(len(matrix.genes)))
    preprocessing = MatrixPreprocessing(basis, describe_normalization(matrix))
    return InputEmbedding(embedding, mask, matrix.origin, matrix.genes, basis, preprocessing)


def _embed_counts(counts: Matrix, masked: Matrix, rank: int, rng: np.random.Generator) -> InputEmbedding:
    """Compute the default embedding from the genes of `masked`, with library sizes from all genes of `counts`."""
    library_sizes, has_counts = compute_library_sizes(counts), masked.summary.maximum > 0
    if not has_counts.any():
        raise InputError(f"{masked.origin} is all zero. Select another input with layer=, mask_var= or use_rep=.")
    totals, is_counts = library_sizes.totals * has_counts, counts.scale == "counts"
    target_sum = compute_target_sum(totals) if is_counts else TARGET_SUM
    pca, columns = fit_log_pca(masked.rows, totals, target_sum, rank, rng, masked.threads)
    embedding = pca.embed_counts(masked.rows, totals, columns)
    basis, varies = regress_genes(log_normalize_rows(masked.rows, totals, target_sum), embedding)
    return InputEmbedding(
        embedding,
        masked.obs_mask,
        masked.origin,
        masked.genes[varies],
        basis,
        LogCountPreprocessing(pca, masked.genes[columns], library_sizes.genes, library_sizes.gene_fractions),
        library_sizes=library_sizes if is_counts else None,
        embed_counts=partial(pca.embed_counts, columns=np.flatnonzero(masked.var_mask)[columns]) if is_counts else None,
        has_counts=has_counts,
    )


def _find_stored_embedding(container: Container, mask: Array, n_jobs: int | None) -> InputEmbedding | None:
    adata = container.adata
    # scanpy's preset ScanpyV2Preview writes "pca".
    name = next((name for name in ("X_magic", "X_pca", "pca") if name in adata.obsm), None)
    if name is None:
        return None
    if name == "X_magic" or adata.n_vars == 0 or (adata.X is None and "counts" not in adata.layers):
        return _read_embedding(container, name, mask, n_jobs)
    if (stored := _find_pca_embedding(container, name, mask, n_jobs)) is None:
        warn_user(
            f"The matrix and the loadings do not reproduce .obsm[{name!r}], as after anndata.concat or an integration, "
            f"so a new PCA is computed. Pass use_rep={name!r} to use the stored one, or delete it."
        )
    return stored


def _find_pca_embedding(container: Container, name: str, mask: Array, n_jobs: int | None) -> InputEmbedding | None:
    embedding = container.get_embedding(name, mask, hint="Pass use_rep='X' for the matrix itself.")
    if (pca := read_scanpy_pca(container, name, embedding, mask, n_jobs)) is None:
        return None
    return InputEmbedding(
        embedding, mask, f".obsm[{name!r}]", pca.genes, pca.basis, pca.preprocessing, pca.gene_scaling
    )


def _read_embedding(container: Container, name: str, mask: Array, n_jobs: int | None) -> InputEmbedding:
    """Read an entry of `.obsm`: from `pp.magic`, from `sc.pp.pca`, or external."""
    origin = f".obsm[{name!r}]"
    if (smoothing := _find_smoothing_model(container, name)) is not None:
        mask = mask & ~np.isnan(np.asarray(container.adata.obsm[name][:, 0]))
        if not mask.any():
            raise InputError(f"None of the selected cells was smoothed in {origin}. Run cs.pp.magic on them.")
        genes = np.asarray(smoothing["genes"]).astype(object)
        basis, embedding = LinearBasis(smoothing["mean"], smoothing["loadings"]), container.get_embedding(name, mask)
        return InputEmbedding(embedding, mask, origin, genes, basis, MagicPreprocessing(smoothing))
    if (pca := _find_pca_embedding(container, name, mask, n_jobs)) is not None:
        return pca
    embedding = container.get_embedding(name, mask)
    genes, basis = _decode_by_regression(container, embedding, mask, n_jobs)
    return InputEmbedding(embedding, mask, origin, genes, basis, ExternalEmbedding(name))


def _find_smoothing_model(container: Container, name: str) -> Mapping[str, Any] | None:
    adata, key = container.adata, name.removeprefix("X_")
    entry, id_column = adata.uns.get(key), get_fit_id_key(key)
    is_smoothed = is_result(entry) and entry["method"] == "magic" and name in adata.obsm
    if id_column in adata.obs.columns:
        fit_ids = set(container.get_column(id_column).astype(object).fillna(""))
        if len(fit_ids) > 1 or (is_smoothed and fit_ids != {entry["fit_id"]}):
            raise InputError(
                f".obsm[{name!r}] is stale: its rows come from separate runs, as after anndata.concat. "
                "Recompute it on the concatenated cells, or pass another use_rep."
            )
    return entry["model"] if is_smoothed else None


def _decode_by_regression(
    container: Container, embedding: Array, mask: Array, n_jobs: int | None
) -> tuple[Array, LinearBasis]:
    if container.adata.n_vars == 0 or container.adata.X is None:
        return np.empty(0, dtype=object), LinearBasis(np.empty(0), np.empty((0, embedding.shape[1])))
    matrix = read_matrix(container, "anything", mask_obs=mask, layout="csr", n_jobs=n_jobs)
    rows = matrix.rows
    if matrix.scale == "counts":
        totals = rows.map_concat(compute_row_sums)
        rows = log_normalize_rows(rows, totals, compute_target_sum(totals))
    basis, varies = regress_genes(rows if matrix.finite else rows.apply(_replace_inf_with_nan), embedding)
    return matrix.genes[varies], basis


def _replace_inf_with_nan(block: Block) -> Block:
    block = block.copy()
    get_stored_values(block)[np.isinf(get_stored_values(block))] = np.nan
    return block
