"""The default embedding of counts: PCA of log-normalised, Pareto-scaled highly variable genes."""

from dataclasses import dataclass

import numpy as np

from cytostate._numerics.blocks import Array, Block
from cytostate._numerics.hvg import compute_gene_statistics, compute_standardized_variances, select_top_genes
from cytostate._numerics.moments import TARGET_SUM, compute_column_moments, get_stored_values, scale_block
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks, take_columns

from .pca import LinearBasis, draw_pca_cells, fit_pca

N_TOP_GENES = 2000


@dataclass(frozen=True)
class LogPca:
    """PCA of ``gene_weights * log1p(target_sum * counts / library size)``. The field names are stored keys."""

    basis: LinearBasis
    gene_weights: Array  # (n_selected_genes,)
    target_sum: float

    def embed_counts(self, counts: RowBlocks, totals: Array, columns: Array) -> Array:
        """Return the (n_cells, n_dims) embedding. `columns` indexes the selected genes in `counts`; -1 if absent."""
        is_matched = columns >= 0
        logs = log_normalize_rows(take_columns(counts, columns[is_matched]), totals, self.target_sum)
        scaled = logs.apply(scale_block, None, self.gene_weights[is_matched])
        return self.basis.embed_rows(scaled, np.where(is_matched, is_matched.cumsum() - 1, -1))


def fit_log_pca(
    counts: RowBlocks, totals: Array, target_sum: float, rank: int, rng: np.random.Generator, threads: ThreadExecutor
) -> tuple[LogPca, Array]:
    """Fit on a subsample of the cells with positive `totals`. Also return the indices of the selected genes."""
    cells = draw_pca_cells(np.flatnonzero(totals > 0), counts.shape[1], rng)
    if len(cells) < counts.shape[0]:
        counts, totals = RowBlocks.from_matrix(counts.take(cells), threads), totals[cells]
    statistics = compute_gene_statistics(counts)
    columns = np.flatnonzero(statistics.total[0])
    if len(columns) > N_TOP_GENES:
        scores = compute_standardized_variances(counts, statistics)
        columns = select_top_genes(scores, statistics.total[0] > 0, N_TOP_GENES)
    logs = log_normalize_rows(take_columns(counts, columns), totals, target_sum).persist()
    # Dividing by the square root of the standard deviation, and not centring or clipping, keeps the matrix sparse.
    gene_weights = (np.maximum(compute_column_moments(logs).variance, 1e-6) ** -0.25).astype(np.float32)
    basis = fit_pca(logs.apply(scale_block, None, gene_weights), rank, rng, threads)
    return LogPca(basis, gene_weights, target_sum), columns


def compute_target_sum(library_sizes: Array) -> float:
    """Return the median library size, at which log1p adds one count, but at most `TARGET_SUM` for read counts."""
    return float(min(np.median(library_sizes[library_sizes > 0]), TARGET_SUM)) if library_sizes.any() else TARGET_SUM


def log_normalize_rows(rows: RowBlocks, totals: Array, target_sum: float) -> RowBlocks:
    """Lazily compute ``log1p(target_sum * rows / totals)``. `totals` may include genes that `rows` lacks."""
    return rows.apply(_log_normalize_block, by_row=[target_sum / np.where(totals > 0, totals, 1)])


def _log_normalize_block(block: Block, factors: Array) -> Block:
    scaled = scale_block(block, factors)
    np.log1p(get_stored_values(scaled), out=get_stored_values(scaled))
    return scaled
