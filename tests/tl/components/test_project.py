import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cytostate as cs
from fits import METHODS, fit_method, get_fitted_data, make_unfitted_data
from helpers import assert_same, round_trip


@pytest.mark.parametrize("method", METHODS)
def test_project_with_saved_model_reproduces_weights(method, tmp_path):
    model = round_trip(get_fitted_data(method), tmp_path)
    data = make_unfitted_data(method)[:, np.random.default_rng(0).permutation(model.n_vars)].copy()
    subset = data[5:25].copy()
    cs.tl.project(data, model[:3, :10], method)
    cs.tl.project(subset, model, method)
    weights = cs.get.weights(data, method)
    assert weights.corrwith(cs.get.weights(model, method)).min() >= 0.99
    assert_same(cs.get.weights(subset, method), weights[5:25], atol=1e-4)
    assert_same(cs.get.loadings(data, method), cs.get.loadings(model, method))
    assert data.uns[method]["fit_id"] == model.uns[method]["fit_id"]
    assert np.isfinite(data.obs[f"{method}_error"]).all()


@pytest.mark.parametrize("method", METHODS)
def test_project_matches_genes_by_case_and_symbol_column(method):
    model, unchanged, mouse, ensembl = (
        get_fitted_data(method),
        *(make_unfitted_data(method)[:30].copy() for _ in range(3)),
    )
    mouse.var_names = mouse.var_names.str.capitalize()
    ensembl.var["other_name"] = ensembl.var_names
    ensembl.var_names = [f"ENSG{i:011d}.2" for i in range(ensembl.n_vars)]
    with pytest.raises(ValueError, match=r"Only 0 of the .* 'ENSG0.*gene_symbols"):
        cs.tl.project(ensembl, model, method)
    for data, symbols in [(unchanged, None), (mouse, None), (ensembl, "other_name")]:
        cs.tl.project(data, model, method, gene_symbols=symbols)
        assert_same(data.obsm[f"X_{method}"], unchanged.obsm[f"X_{method}"])
        assert_same(data.varm[method], unchanged.varm[method])


def test_project_raises_instead_of_overwriting_fit():
    data = get_fitted_data("titan")
    with pytest.raises(ValueError, match=r"already holds a result of titan.*key_added"):
        cs.tl.project(data, data, "titan")
    assert_same(data, get_fitted_data("titan"))


def test_project_raises_on_transposed_data():
    with pytest.raises(ValueError, match="transposed"):
        cs.tl.project(ad.AnnData(make_unfitted_data("xdec").to_df().T), get_fitted_data("xdec"), "xdec")


@pytest.fixture(scope="module")
def program_mixture():
    rng = np.random.default_rng(0)
    programs = rng.gamma(0.5, 1, (200, 3)) * rng.lognormal(0, 1, (200, 1))
    programs /= programs.sum(axis=0)
    proportions = rng.dirichlet([0.5] * 3, 400)
    data = ad.AnnData(rng.poisson(5000 * proportions @ programs.T).astype(np.float32))
    data.var_names = [f"g{i}" for i in range(200)]
    return data, pd.DataFrame(programs, data.var_names, ["a", "b", "T/NK"]), proportions


@pytest.mark.parametrize("units", ["expression", "scaled", "signed"])
def test_from_loadings_recovers_usages(program_mixture, units, tmp_path):
    data, programs, proportions = program_mixture[0].copy(), *program_mixture[1:]
    if units == "scaled":
        programs = programs.div(data.X.std(axis=0) + 1e-9, axis=0)
    elif units == "signed":
        programs = programs.div(programs.sum(axis=1), axis=0) - 1 / 3
    cs.tl.from_loadings(data, programs[::-1], key_added="external")
    weights = cs.get.weights(data, "external")
    assert min(np.corrcoef(weights.iloc[:, i], proportions[:, i])[0, 1] for i in range(3)) > (
        0.95 if units == "signed" else 0.99
    )
    subset = program_mixture[0][:20, ::-1].copy()
    cs.tl.project(subset, round_trip(data, tmp_path), "external")
    assert_same(cs.get.weights(subset, "external"), weights[:20], rtol=1e-4, atol=1e-4)


def test_from_loadings_with_published_topics_detects_cycling_cells(reference):
    topics = pd.read_csv(reference / "data/titan_t47d_topic_gene_counts.csv.gz", index_col=0)
    data = ad.read_h5ad(reference / "data/tnbc_wu2021_cid4465.h5ad")
    cs.tl.from_loadings(data, topics, key_added="t47d")
    assert {"CENPF", "NUSAP1", "PTTG1"} <= set(cs.get.top_genes(data, "t47d")["Topic_11"])
    cycling = data.obs["celltype_minor"].str.contains("Cycling").to_numpy()
    usage = cs.get.weights(data, "t47d")["Topic_11"]
    assert usage[cycling].mean() > 3 * usage[~cycling].mean()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("ensembl_side", ["data", "reference"])
def test_project_matches_symbol_column_of_either_object(method, ensembl_side):
    def convert_to_ensembl_ids(data):
        data.var["feature_name"], data.var_names = data.var_names, [f"ENSG{i:011d}" for i in range(data.n_vars)]
        return data

    model, data = get_fitted_data(method), make_unfitted_data(method)[:30].copy()
    expected = cs.tl.project(data, model, method, copy=True)
    if ensembl_side == "data":
        convert_to_ensembl_ids(data)
    else:
        fit_method(method, model := convert_to_ensembl_ids(make_unfitted_data(method)))
    cs.tl.project(data, model, method)
    assert_same(data.obsm[f"X_{method}"], expected.obsm[f"X_{method}"])
    assert_same(data.varm[method], expected.varm[method])
