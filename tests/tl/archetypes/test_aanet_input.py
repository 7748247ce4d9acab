import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from scipy import sparse

import cytostate as cs
from cytostate._numerics.matching import match_columns


@pytest.fixture
def counts():
    return cs.datasets.curved_simplex(600, 3, counts=True, radius=0.5, n_features=200)


def run_scanpy_pca(adata, **options):
    adata = adata.copy()
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.pca(adata, 20, **options)
    return adata


def test_aanet_ignores_variation_of_abundant_housekeeping_genes():
    rng = np.random.default_rng(0)
    truth, means = rng.dirichlet(np.full(3, 0.5), 500), rng.lognormal(-1.5, 1, 3000)
    rates = truth @ (means * (1 + 12 * (rng.random((3, 3000)) < 0.03)))
    rates[:, :60] = 30 * rng.lognormal(0, 0.4, (500, 1))
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(rates), dtype=np.float32))
    cs.tl.aanet(adata, 3, model="linear")
    assert match_columns(truth, adata.obsm["X_aanet"])[1].min() > 0.9
    assert len(adata.uns["aanet"]["model"]["recipe"]["genes"]) == 2000
    assert adata.varm["aanet"].any(axis=1).sum() == (adata.X.sum(axis=0) > 0).sum()


@pytest.mark.parametrize(("boundary", "merge"), [(300, None), (300, "first"), (570, "first")])
def test_aanet_concatenated_pca_is_recomputed(counts, boundary, merge):
    joined = ad.concat([run_scanpy_pca(counts[:boundary]), run_scanpy_pca(counts[boundary:])], merge=merge)
    with pytest.warns(UserWarning, match="do not reproduce"):
        cs.tl.aanet(joined, 3, model="linear")
    assert joined.uns["aanet"]["input"] == ".layers['counts']"
    assert match_columns(joined.obsm["true_weights"], joined.obsm["X_aanet"])[1].min() > 0.97


@pytest.mark.parametrize("options", [{}, {"svd_solver": "randomized"}, {"zero_center": False}])
def test_aanet_reproducible_pca_is_used_after_subsetting(counts, options):
    counts.X = counts.X.toarray()
    subset = run_scanpy_pca(counts, **options)[100:].copy()
    cs.tl.aanet(subset, 3, model="linear")
    assert subset.uns["aanet"]["input"] == ".obsm['X_pca']"


def test_aanet_log_of_unknown_base_with_many_genes_requires_input_scale():
    rng = np.random.default_rng(0)
    tpm = rng.dirichlet(np.ones(3), 100) @ rng.lognormal(2, 1, (3, 2100)) * rng.lognormal(0, 0.5, (100, 2100))
    logs = ad.AnnData(np.log2(tpm + 1).astype(np.float32))
    with pytest.raises(ValueError, match="input_scale"):
        cs.tl.aanet(logs, 3, model="linear")
    cs.tl.aanet(logs, 3, model="linear", input_scale="log2")
    expected = cs.tl.aanet(ad.AnnData(tpm), 3, model="linear", input_scale="linear", copy=True)
    np.testing.assert_allclose(logs.obsm["X_aanet"], expected.obsm["X_aanet"], atol=1e-3)


def test_aanet_cells_without_counts_in_mask_var_are_excluded(counts):
    counts.X = counts.X.toarray()
    counts.X[:20, :100] = 0
    with pytest.warns(UserWarning, match="20 cells have no counts"):
        cs.tl.aanet(counts, 3, model="linear", mask_var=np.arange(200) < 100)
    assert ((counts.obs["aanet"] == "excluded") == (np.arange(600) < 20)).all()


@pytest.mark.parametrize("column", ["total_counts", "n_counts", "nCount_RNA"])
def test_aanet_reads_library_size_column(counts, column):
    bare = ad.AnnData(obs=counts.obs[[]], obsm={"X_pca": run_scanpy_pca(counts).obsm["X_pca"]})
    bare.obs[column] = counts.X.sum(axis=1).A1
    cs.tl.aanet(bare, 3, model="linear")
    assert bare.uns["aanet"]["covariates"].tolist() == ["depth"]


def test_aanet_nan_in_counts_raises_instead_of_skipping_library_size(counts):
    counts.obsm["X_custom"] = run_scanpy_pca(counts).obsm["X_pca"]
    counts.X.data[0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        cs.tl.aanet(counts, 3, model="linear", use_rep="X_custom")


def test_map_spots_recovers_mean_affinities_of_pooled_cells(counts):
    cs.tl.aanet(counts, 3, model="linear")
    pools = np.argsort(counts.obsm["true_weights"][:, 0]).reshape(60, 10)
    spots = ad.AnnData(counts.X.toarray()[pools].sum(axis=1), var=counts.var)
    cs.tl.map_spots(spots, counts, "aanet")
    assert match_columns(counts.obsm["X_aanet"][pools].mean(axis=1), spots.obsm["X_aanet"])[1].min() > 0.9
