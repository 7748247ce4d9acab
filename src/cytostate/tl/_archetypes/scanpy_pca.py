"""Recovery of the preprocessing of a scanpy PCA, to decode it to genes and to embed new cells."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from anndata import AnnData

from cytostate._data.container import Container
from cytostate._data.matrix import Matrix, read_matrix
from cytostate._data.normalization import (
    Normalization,
    convert_to_normalization,
    describe_normalization,
    infer_target_sum,
)
from cytostate._errors import InputError
from cytostate._messages import logger
from cytostate._methods.archetypes.pca import LinearBasis
from cytostate._numerics.blocks import Array, Block, as_dense
from cytostate._numerics.moments import compute_column_moments
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._results.projection import Query

from .preprocessing import MatrixPreprocessing

_CHECKED_CELLS = 200
_USE_REP_HINT = "or pass their PCA coordinates as use_rep."


@dataclass(frozen=True)
class ScanpyPca:
    """The genes of a PCA, its basis, and its preprocessing."""

    genes: Array
    basis: LinearBasis
    preprocessing: MatrixPreprocessing
    gene_scaling: tuple[Array, Array] | None


def read_scanpy_pca(
    container: Container, name: str, embedding: Array, mask: Array, n_jobs: int | None
) -> ScanpyPca | None:
    """Return the PCA of `embedding`, or `None` unless the stored loadings and matrix reproduce it."""
    adata = container.adata
    loadings_key, entry_key = ("PCs", "pca") if name == "X_pca" else (name, name)
    entry = adata.uns.get(entry_key)
    layer = entry.get("params", {}).get("layer") if isinstance(entry, Mapping) else None
    if loadings_key not in adata.varm or (adata.X is None if layer is None else layer not in adata.layers):
        return None
    loadings = np.nan_to_num(np.asarray(adata.varm[loadings_key], dtype=np.float32))[:, : embedding.shape[1]]
    gene_mask = np.count_nonzero(loadings, axis=1) > 0
    if loadings.shape[1] < embedding.shape[1] or not gene_mask.any():
        return None
    matrix = read_matrix(container, "anything", layer=layer, mask_obs=mask, mask_var=gene_mask, n_jobs=n_jobs)
    # scanpy does not store the mean, and the cells may be a subset of those of the PCA.
    center = embedding.mean(axis=0, dtype=np.float64)
    basis = LinearBasis(compute_column_moments(matrix.rows).mean - loadings[gene_mask] @ center, loadings[gene_mask])
    # Randomised solvers leave a small error in all cells; cells from another PCA have a large one.
    residuals = np.linalg.norm(basis.embed_rows(matrix.rows, np.arange(gene_mask.sum())) - embedding, axis=1)
    norms = np.linalg.norm(embedding - center, axis=1)
    if not (residuals.mean() <= 0.05 * norms.mean() and (residuals <= 0.5 * np.maximum(norms, norms.mean())).all()):
        logger.info("%s and .varm[%r] do not reproduce .obsm[%r].", matrix.origin, loadings_key, name)
        return None
    scaling, normalization = None, describe_normalization(matrix)
    gene_scaling = _find_gene_scaling(container, matrix, np.arange(gene_mask.sum()))
    if gene_scaling is not None:
        extremes = np.array(list(matrix.rows.map(_compute_range)))
        scaling = {"mean": gene_scaling[0], "std": gene_scaling[1], "least": extremes.min(), "most": extremes.max()}
        normalization = _describe_unscaled_normalization(container, matrix, *gene_scaling)
    return ScanpyPca(matrix.genes, basis, MatrixPreprocessing(basis, normalization, scaling), gene_scaling)


def repeat_preprocessing(query: Query, matrix: Matrix, columns: Array, preprocessing: MatrixPreprocessing) -> RowBlocks:
    """Normalise, log-transform and scale new cells as the training matrix was."""
    scaling = preprocessing.scaling
    if scaling is not None:
        is_matched = columns >= 0
        query_scaling = _find_gene_scaling(query.container, matrix, columns[is_matched])
        if query_scaling is not None and np.allclose(
            query_scaling, [scaling[name][is_matched] for name in ("mean", "std")]
        ):
            return matrix.rows
        if scaling["least"] < 0 and np.abs(scaling["mean"]).max() < 1e-4:
            raise InputError(
                f"The model's PCA followed sc.pp.regress_out, which cannot be repeated. Refit, {_USE_REP_HINT}"
            )
    rows = convert_to_normalization(matrix, columns, preprocessing.normalization, query.input_scale)
    return rows if scaling is None else rows.apply(_scale_genes, columns, scaling)


def _describe_unscaled_normalization(container: Container, scaled: Matrix, mean: Array, std: Array) -> Normalization:
    """Describe the matrix before `sc.pp.scale`, from `.raw` or else by undoing the scaling in a sample of cells."""
    if container.adata.raw is not None:
        raw = read_matrix(container, "anything", use_raw=True, mask_obs=scaled.obs_mask, n_jobs=scaled.threads.n_jobs)
        if raw.log_base and (target_sum := infer_target_sum(raw)):
            return Normalization("log", raw.log_base, target_sum)
    cells = np.unique(np.linspace(0, scaled.rows.shape[0] - 1, _CHECKED_CELLS).astype(np.int64))
    values = as_dense(scaled.rows.take(cells)) * std + mean
    sample = AnnData(np.where(values > 1e-5, values, 0), uns={"log1p": container.adata.uns.get("log1p")})
    return describe_normalization(read_matrix(Container(sample), "anything", n_jobs=1))


def _find_gene_scaling(container: Container, matrix: Matrix, columns: Array) -> tuple[Array, Array] | None:
    """Return the offsets and divisors that `sc.pp.scale` applied to `columns`, or `None` if `matrix` is not scaled."""
    if matrix.use_raw or not {"mean", "std"} <= set(container.adata.var.columns):
        return None
    genes = np.flatnonzero(matrix.var_mask)[columns]
    mean, std = (container.get_var_column(name).to_numpy(dtype=np.float64)[genes] for name in ("mean", "std"))
    std = np.where(std > 0, std, 1)
    if matrix.scale == "signed":
        return mean, std
    if matrix.scale != "unknown":
        return None
    # With zero_center=False the gene means become mean / std, up to max_value. .var can also predate the matrix.
    actual = compute_column_moments(matrix.rows).mean[columns]
    is_scaled = np.abs(actual - (mean / std).clip(max=matrix.summary.maximum.max())).sum() < np.abs(actual - mean).sum()
    return (np.zeros_like(mean), std) if is_scaled else None


def _compute_range(block: Block) -> tuple[float, float]:
    return block.min(), block.max()


def _scale_genes(block: Block, columns: Array, scaling: Mapping[str, Any]) -> Block:
    is_matched = columns >= 0
    values = (as_dense(block[:, columns[is_matched]]) - scaling["mean"][is_matched]) / scaling["std"][is_matched]
    scaled = np.zeros(block.shape, dtype=np.float32)
    scaled[:, columns[is_matched]] = values.clip(scaling["least"], scaling["most"])
    return scaled
