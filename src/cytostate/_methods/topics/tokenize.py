"""Gene selection and conversion of counts to tokens."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array
from cytostate._numerics.clr import Margin, apply_means, compute_geometric_means, compute_log_ratios
from cytostate._numerics.hvg import compute_gene_statistics, compute_standardized_variances, select_top_genes
from cytostate._numerics.moments import get_stored_values, with_values
from cytostate._numerics.row_blocks import RowBlocks, take_columns

Transform: TypeAlias = Literal["clr", "binary"] | None

NORMALIZED_LIBRARY_SIZE = 1e5  # CLR depends on the unit, so TPM, CPM and FPKM are converted to a common one
_TOKENS_PER_UNIT = 10


@dataclass(frozen=True)
class Tokenizer:
    """The fitted preprocessing of a topic model. The field names are stored keys."""

    transform: Transform
    per: Margin
    gene_means: Array  # the geometric mean of each of the model's genes, for CLR per gene
    library_size: float | None = None  # the mean in training, to which CLR scales values that are not counts
    is_normalized: bool = False  # whether the training values were scaled in that way


def select_genes(
    counts: RowBlocks, transform: Transform, n_top_genes: int | None, batches: Array | None = None
) -> tuple[Array, Array]:
    """Return the sorted indices of the genes to model, and their geometric means. Undetected genes are excluded."""
    if transform == "binary":
        counts = counts.apply(_binarize_block)
    statistics = compute_gene_statistics(counts, None if transform == "binary" else batches)
    totals = statistics.total.sum(axis=0)
    selected = np.flatnonzero(totals)
    if n_top_genes is not None and n_top_genes < len(selected):
        scores = totals if transform == "binary" else compute_standardized_variances(counts, statistics)
        selected = select_top_genes(scores, totals > 0, n_top_genes)
    return selected, np.exp(statistics.logs.sum(axis=0)[selected] / counts.shape[0])


def tokenize_counts(
    counts: RowBlocks, columns: Array, tokenizer: Tokenizer, cell_means: Array | None = None
) -> RowBlocks:
    """Return the tokens of `columns` as lazy CSR blocks. `cell_means` for CLR per cell defaults to all genes."""
    selected = take_columns(counts, columns)
    if tokenizer.transform != "clr":
        return selected.apply(_binarize_block if tokenizer.transform == "binary" else _round_block)
    if tokenizer.per == "gene":
        return apply_means(selected, _compute_clr_tokens, tokenizer.gene_means, "gene")
    return apply_means(
        selected,
        _compute_clr_tokens,
        compute_geometric_means(counts, "cell") if cell_means is None else cell_means,
        "cell",
    )


def _compute_clr_tokens(block: sparse.csr_array, means: Array, per: Margin) -> sparse.csr_array:
    ratios = get_stored_values(compute_log_ratios(block, means, per))
    ratios *= _TOKENS_PER_UNIT
    return with_values(block, np.rint(ratios, out=ratios))


def _round_block(block: sparse.csr_array) -> sparse.csr_array:
    return with_values(block, np.rint(block.data))


def _binarize_block(block: sparse.csr_array) -> sparse.csr_array:
    return with_values(block, np.ones_like(block.data))
