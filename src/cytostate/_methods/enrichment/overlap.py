"""Over-representation analysis (ORA), and the criterion for naming a component after a gene set."""

import numpy as np
import pandas as pd
from scipy import sparse

from cytostate._numerics.blocks import Array
from cytostate._numerics.statistics import compute_overlap_pvalues

MIN_OVERLAP = 0.3
_MIN_SHARED_GENES = 10


def compute_overrepresentation(
    top_genes: sparse.csr_array, gene_sets: sparse.csr_array, set_sizes: Array, n_background: int, gene_names: Array
) -> pd.DataFrame:
    """Test each row of `top_genes` against each row of `gene_sets` by the hypergeometric test.

    Both are binary with a column per entry of `gene_names`. In the returned table, the gene set varies fastest.
    """
    overlap, n_top = (top_genes @ gene_sets.T).toarray(), np.diff(top_genes.indptr)[:, None]
    shared = np.full(overlap.shape, "", dtype=object)
    by_gene = gene_sets.tocsc()
    for row, genes in enumerate(np.split(top_genes.indices, top_genes.indptr[1:-1])):
        for gene in genes:
            shared[row, by_gene.indices[by_gene.indptr[gene] : by_gene.indptr[gene + 1]]] += f",{gene_names[gene]}"
    return pd.DataFrame(
        {
            "overlap": overlap.ravel(),
            "n_top": np.repeat(n_top, len(set_sizes)),
            "set_size": np.tile(set_sizes, len(n_top)),
            "fold_enrichment": (overlap * n_background / (np.maximum(n_top, 1) * set_sizes)).ravel(),
            "pvalue": compute_overlap_pvalues(overlap, n_top, set_sizes, n_background).ravel(),
            "genes": [text[1:] for text in shared.ravel()],
        }
    )


def is_strong_overlap(
    overlap: Array, n_top: Array, set_size: Array, n_listed: Array, n_background: int, min_overlap: float
) -> Array:
    """Return whether a gene set describes a component, rather than merely being enriched in it.

    The overlap coefficient, adjusted for chance so that large sets are not favoured, must reach
    `min_overlap`. `set_size` counts the set's genes in the background and `n_listed` all of them: a set of
    which few genes were measured still needs `_MIN_SHARED_GENES`, while a short marker list needs half of its genes.
    """
    if min_overlap == 0:
        return np.ones(len(overlap), dtype=bool)
    expected = n_top * set_size / n_background
    is_specific = overlap - expected >= min_overlap * (np.minimum(n_top, set_size) - expected)
    return is_specific & (overlap >= np.minimum(_MIN_SHARED_GENES, np.minimum(n_top, n_listed) / 2))
