import sys

import anndata as ad
import numpy as np
import pytest
import scanpy as sc

import cytostate as cs
from cytostate._numerics.matching import correlate_columns
from helpers import round_trip


@pytest.fixture
def counts():
    adata = cs.datasets.curved_simplex(500, 3, counts=True, n_features=200)
    adata.obs["batch"] = np.where(np.arange(500) % 2, "a", "b")
    return adata


def shuffle_genes(adata):
    return adata[:, np.random.default_rng(0).permutation(adata.n_vars)].copy()


def project_affinities(query, model, **options):
    return cs.tl.project(query, model, "aanet", key_added="new", copy=True, **options).obsm["X_new"]


def log_normalize(adata, target=1e4):
    adata = adata.copy()
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata, target_sum=target)
    sc.pp.log1p(adata)
    return adata


def test_project_saved_model_reproduces_weights_without_torch(counts, tmp_path, monkeypatch):
    model = round_trip(cs.tl.aanet(counts, 3, batch_key="batch", copy=True), tmp_path)
    assert model.uns["aanet"]["network_weight"] > 0
    for name in ("torch", "cytostate._methods.archetypes.training"):
        monkeypatch.setitem(sys.modules, name, None)
    query = cs.tl.project(shuffle_genes(counts), model, "aanet", copy=True)
    alone = project_affinities(counts[7:8].copy(), model)
    monkeypatch.undo()
    np.testing.assert_allclose(query.obsm["X_aanet"], model.obsm["X_aanet"], atol=1e-4)
    np.testing.assert_allclose(alone, model.obsm["X_aanet"][7:8], atol=1e-4)
    assert (query.obs["aanet"] == model.obs["aanet"]).all()
    np.testing.assert_allclose(project_affinities(log_normalize(counts), model), model.obsm["X_aanet"], atol=1e-4)
    assert (
        correlate_columns(project_affinities(shuffle_genes(counts)[:, :130], model), model.obsm["X_aanet"])
        .diagonal()
        .min()
        > 0.99
    )


def test_project_unrelated_cells_have_larger_error_and_new_batch_warns(counts):
    model = cs.tl.aanet(counts, 3, batch_key="batch", model="linear", copy=True)
    unrelated = cs.datasets.curved_simplex(100, 3, counts=True, n_features=200, rng=1)
    with pytest.warns(UserWarning, match="no column 'batch'"):
        cs.tl.project(unrelated, model, "aanet")
    counts.obs["batch"] = "c"
    with pytest.warns(UserWarning, match="has not seen 'c'"):
        cs.tl.project(counts, model, "aanet")
    assert unrelated.obs["aanet_error"].quantile(0.05) > counts.obs["aanet_error"].quantile(0.95)
    assert np.abs(counts.obsm["X_aanet"] - model.obsm["X_aanet"]).mean() < 0.02


def test_project_smoothed_model_works_without_magic_result(counts, tmp_path):
    model = cs.pp.magic(counts, expression=False, copy=True)
    cs.tl.aanet(model, 3)
    del model.uns["magic"]
    model = round_trip(model, tmp_path, "zarr")
    weights = project_affinities(shuffle_genes(counts), model)
    assert correlate_columns(weights, model.obsm["X_aanet"]).diagonal().min() > 0.99
    np.testing.assert_allclose(project_affinities(counts[:20].copy(), model), weights[:20], atol=1e-3)


@pytest.mark.parametrize("scale", [False, True])
def test_project_scanpy_pca_repeats_preprocessing(counts, tmp_path, scale):
    model = log_normalize(counts)
    if scale:
        model.raw, model.X = model.copy(), model.X.toarray()
        sc.pp.scale(model, max_value=3)
    sc.pp.pca(model, 25, mask_var=np.arange(200) < 150)
    cs.tl.aanet(model, 3, model="linear")
    model = round_trip(model, tmp_path)
    for query in (model, counts, log_normalize(counts), log_normalize(counts, 500)):
        np.testing.assert_allclose(
            project_affinities(shuffle_genes(query[:60]), model), model.obsm["X_aanet"][:60], atol=2e-3
        )
    rescaled = log_normalize(counts[:60])
    rescaled.X = rescaled.X.toarray()
    sc.pp.scale(rescaled)
    with pytest.raises(ValueError, match="fitted on log values"):
        project_affinities(rescaled, model)
    without_counts = ad.AnnData(log_normalize(counts).X, var=counts.var)
    with pytest.warns(UserWarning, match="mean library size"):
        assert np.abs(project_affinities(without_counts, model) - model.obsm["X_aanet"]).mean() < 0.05


@pytest.mark.parametrize("max_value", [None, 3])
def test_project_repeats_uncentered_scaling(counts, max_value):
    model = log_normalize(counts)
    model.raw = None if max_value is None else model.copy()  # clipped values no longer show their normalisation
    sc.pp.scale(model, zero_center=False, max_value=max_value)
    sc.pp.pca(model, 25)
    cs.tl.aanet(model, 3, model="linear")
    for query in (model, log_normalize(counts)):
        np.testing.assert_allclose(project_affinities(query, model), model.obsm["X_aanet"], atol=2e-3)


def test_project_external_embedding_requires_use_rep():
    adata = cs.datasets.curved_simplex(300, 3)
    adata.obsm["X_custom"], adata.obsm["narrow"] = adata.X.copy(), adata.X[:, :2].copy()
    model = cs.tl.aanet(adata, 3, use_rep="X_custom", model="linear", copy=True)
    np.testing.assert_allclose(project_affinities(adata, model, use_rep="X_custom"), model.obsm["X_aanet"], atol=1e-6)
    with pytest.raises(ValueError, match="use_rep"):
        project_affinities(adata, model)
    with pytest.raises(ValueError, match="has 2 dimensions"):
        project_affinities(adata, model, use_rep="narrow")
    cs.tl.aanet(model, 3, use_rep="X", model="linear")
    np.testing.assert_allclose(project_affinities(shuffle_genes(adata), model), model.obsm["X_aanet"], atol=1e-5)
