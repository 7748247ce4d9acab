import anndata as ad
import numpy as np

import cytostate as cs
from helpers import assert_same


def test_bulk_mixtures_has_exact_truth_and_disjoint_reference():
    # Each cell has a gene of its own, so the bulk shows which cells went into it.
    types = np.repeat(["a", "b", "c"], 10)
    cells = ad.AnnData(np.diag(np.arange(1, 31)), {"cell_type": types})
    bulk, reference = cs.datasets.bulk_mixtures(cells, n_samples=8, n_cells=50)
    rna = np.stack([bulk.X[:, types == name].sum(axis=1) for name in bulk.uns["true_types"]], axis=1)
    np.testing.assert_allclose(bulk.obsm["true_proportions"], rna / rna.sum(axis=1, keepdims=True), rtol=1e-6)
    cell_counts = (bulk.X / np.arange(1, 31)).reshape(8, 3, 10).sum(axis=2)
    np.testing.assert_allclose(bulk.obsm["true_cell_fractions"], cell_counts / 50)
    assert reference.n_obs == 15
    assert not (reference.X @ bulk.X.T).any()


def test_bulk_mixtures_is_deterministic_for_fixed_seed():
    first, again, other = (cs.datasets.bulk_mixtures(n_samples=3, n_genes=50, rng=rng)[0] for rng in (0, 0, 1))
    assert_same(first, again)
    assert not np.array_equal(first.X, other.X)
