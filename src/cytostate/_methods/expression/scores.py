"""Overall Expression (Jerby-Arnon et al. 2018): mean signature expression minus that of matched control genes."""

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_kernel
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.signatures import assign_expression_bins, compute_bin_control_weights


def score_signatures(rows: RowBlocks, datasets: Array, weights: sparse.csr_array, levels: Array, n_bins: int) -> Array:
    """Return float32 scores of shape (n_cells, n_signatures), centred within each dataset.

    `datasets` (n_cells,) holds dataset codes, `weights` is (n_genes, n_signatures), and `levels` (n_datasets, n_genes)
    holds the mean expression by which genes are binned.
    """
    bins = np.stack([assign_expression_bins(dataset_values, n_bins) for dataset_values in levels]).astype(np.uint32)
    controls = np.stack([compute_bin_control_weights(weights, dataset_values, n_bins) for dataset_values in bins])
    members = weights.data, weights.indices.astype(np.uint32), weights.indptr.astype(np.uint32)
    scores = np.empty((rows.shape[0], weights.shape[1]), dtype=np.float32)
    totals = np.zeros((len(levels), weights.shape[1]))
    parts = rows.map(_score_block, members, bins, controls, by_row=[datasets])
    for cells, (part, sums) in zip(rows.slices, parts, strict=True):
        scores[cells] = part
        totals += sums
    means = totals / np.bincount(datasets)[:, None]
    for cells in rows.slices:
        scores[cells] -= means[datasets[cells]]
    return scores


def _score_block(
    block: sparse.csr_array, datasets: Array, members: tuple[Array, Array, Array], bins: Array, controls: Array
) -> tuple[Array, Array]:
    """Return a block's scores and their per-dataset sums. Per-bin sums give the controls of all signatures at once."""
    n_datasets, n_bins, n_signatures = controls.shape
    scores, bin_sums = np.zeros((block.shape[0], n_signatures)), np.zeros((block.shape[0], n_bins))
    _accumulate_scores(
        block.data, block.indices.view(np.uint32), block.indptr, datasets, bins, *members, scores, bin_sums
    )
    sums = np.zeros((n_datasets, n_signatures))
    for dataset in np.unique(datasets):
        in_dataset = datasets == dataset
        scores[in_dataset] -= bin_sums[in_dataset] @ controls[dataset]
        sums[dataset] = scores[in_dataset].sum(axis=0)
    return scores, sums


@jit_kernel
def _accumulate_scores(
    data: Array,
    indices: Array,
    indptr: Array,
    datasets: Array,
    bins: Array,
    weights: Array,
    signatures: Array,
    first_signature: Array,
    scores: Array,
    bin_sums: Array,
) -> None:
    for row in range(len(datasets)):
        gene_bins = bins[datasets[row]]
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            gene, value = indices[entry], data[entry]
            bin_sums[row, gene_bins[gene]] += value
            for member in range(first_signature[gene], first_signature[gene + np.uint32(1)]):
                scores[row, signatures[member]] += weights[member] * value
