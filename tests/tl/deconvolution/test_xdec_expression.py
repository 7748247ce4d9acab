import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import nnls

import cytostate as cs
from helpers import STORAGES, assert_same, convert_storage, round_trip


@pytest.fixture
def cohort():
    rng = np.random.default_rng(0)
    weights = pd.DataFrame(rng.dirichlet(np.ones(3), 41), columns=["tumour", "T/NK", "B"]).rename(index=str)
    counts = rng.poisson(weights.to_numpy() @ (rng.lognormal(4, 1, (3, 30)) * (rng.random((3, 30)) < 0.7)))
    obs = pd.DataFrame({"arm": np.repeat(["x", "y"], [22, 19])}, index=weights.index)
    return ad.AnnData(counts.astype(np.float32), obs), weights


def pivot_table(data, value, group="all"):
    table = data.uns["xdec_expression"]["table"]
    return table.loc[table["group"] == group, value].to_numpy().reshape(-1, data.n_vars)


@pytest.mark.parametrize("storage", STORAGES)
def test_xdec_expression_matches_scipy_per_group(cohort, storage):
    bulk, weights = cohort
    result = cs.tl.xdec_expression(convert_storage(bulk, storage), proportions=weights[::-1], groupby="arm", copy=True)
    for arm in ("x", "y"):
        in_group = (bulk.obs["arm"] == arm).to_numpy()
        design, values = weights.to_numpy()[in_group], bulk.X[in_group].astype(float)
        means, norms = zip(*(nnls(design, gene) for gene in 1e6 * values.T / values.sum(axis=1)), strict=True)
        se = np.sqrt(np.outer(np.linalg.inv(design.T @ design).diagonal(), np.square(norms) / (in_group.sum() - 3)))
        np.testing.assert_allclose(pivot_table(result, "mean", arm), np.transpose(means), atol=1e-5)
        np.testing.assert_allclose(pivot_table(result, "se", arm), se, atol=1e-5)


def test_xdec_expression_matches_edec(reference):
    tcga = ad.read_h5ad(reference / "data/xdec_tcga_brca_323.h5ad")
    weights = pd.read_csv(reference / "data/xdec_tcga_published.csv.gz", index_col="sample").iloc[:, :9]
    expected, tolerance = np.load(reference / "expected/xdec/tcga_stage2.npz"), 1e-7 * tcga.X.max(axis=0)
    cs.tl.xdec_expression(tcga, proportions=weights, normalize=False)
    assert (abs(pivot_table(tcga, "mean") - expected["means"]) <= tolerance).all()
    assert (abs(pivot_table(tcga, "se") - expected["se"]) <= tolerance).all()
    combine = {
        "epithelial": ["basal", "her2", "luminal", "epi_normal", "epi_other"],
        "adipocyte": ["adipocyte"],
        "caf": ["caf"],
        "immune": ["t_cell", "macrophage"],
    }
    cs.tl.xdec_expression(tcga, proportions=weights, normalize=False, groupby="pam50", combine=combine)
    for group, means, se in zip(expected["groups"], expected["group_means"], expected["group_se"], strict=True):
        assert (abs(pivot_table(tcga, "mean", group) - means) <= tolerance).all()
        assert (abs(pivot_table(tcga, "se", group) - se) <= tolerance).all()


def test_xdec_expression_round_trips_and_is_removed_on_refit(tmp_path):
    bulk, cells = cs.datasets.bulk_mixtures(n_genes=300)
    cs.tl.xdec(bulk, reference=cells, reference_key="cell_type", n_bootstrap=0)
    cs.tl.xdec_expression(bulk, "xdec")
    truth = pd.DataFrame(bulk.obsm["true_proportions"], bulk.obs_names)
    ideal = cs.tl.xdec_expression(bulk, proportions=truth, copy=True)
    assert np.median(abs(pivot_table(bulk, "mean") / (pivot_table(ideal, "mean") + 1e-9) - 1)) < 0.02
    assert_same(round_trip(bulk, tmp_path), bulk)
    cs.tl.xdec(bulk, 2, n_bootstrap=0)
    assert "xdec_expression" not in bulk.uns


def test_xdec_expression_per_sample_attributes_changes_and_sums_to_bulk(tmp_path):
    bulk, cells = cs.datasets.bulk_mixtures(n_samples=40, n_genes=400)
    cs.tl.xdec(bulk, reference=cells, reference_key="cell_type", cell_sizes={f"Type_{i}": i for i in range(1, 5)})
    gene = bulk.var_names.get_loc(cs.get.top_genes(bulk, "xdec")["Type_1"].iloc[0])
    sample = bulk.obsm["true_proportions"][:, 0].argmax()
    bulk.X[sample, gene] *= 2
    cs.tl.xdec_expression(bulk, per_sample=True, combine={"T/NK": ["Type_3", "Type_4"]})
    layers = bulk.uns["xdec_expression"]["layers"].set_index("component")["layer"]
    rna = cs.get.weights(bulk, "xdec") * np.arange(1, 5)
    rna = rna.assign(**{"T/NK": rna["Type_3"] + rna["Type_4"]}).div(rna.sum(axis=1), axis=0)
    total = sum(rna[[name]].to_numpy() * bulk.layers[layer] for name, layer in layers.items())
    np.testing.assert_allclose(total, 1e6 * bulk.X / bulk.X.sum(axis=1, keepdims=True), rtol=1e-3)
    expression = bulk.layers[layers["Type_1"]][:, gene]
    pure = cs.pp.pseudobulk(cells, "cell_type").to_df().iloc[0]
    assert np.median(expression) == pytest.approx(1e6 * pure.iloc[gene] / pure.sum(), rel=0.15)
    assert expression[sample] / np.median(expression) == pytest.approx(2, rel=0.2)
    assert_same(round_trip(bulk, tmp_path), bulk)


def test_xdec_expression_per_sample_accepts_one_sample(tmp_path):
    bulk, cells = cs.datasets.bulk_mixtures(n_samples=2, n_genes=400)
    cs.tl.xdec(bulk, reference=cells, reference_key="cell_type", mask_obs=np.array([True, False]))
    cs.tl.xdec_expression(bulk, per_sample=True)
    expression, pure = bulk.layers["xdec_expression_Type_2"], cs.pp.pseudobulk(cells, "cell_type").to_df()
    assert pure.corrwith(pd.Series(expression[0], bulk.var_names), axis=1).argmax() == 1
    assert np.isnan(expression[1]).all()
    assert round_trip(bulk, tmp_path).uns["xdec_expression"]["table"].empty


def test_xdec_expression_warns_on_absent_component(cohort):
    bulk, weights = cohort
    weights.loc[bulk.obs["arm"] == "y", "B"] = 1e-17
    with pytest.warns(UserWarning, match="'B' are absent from group 'y'"):
        cs.tl.xdec_expression(bulk, proportions=weights, groupby="arm")
    assert bulk.uns["xdec_expression"]["groups"]["estimated"].tolist() == [True] * 5 + [False]
    assert pivot_table(bulk, "mean", "y").shape == (2, 30)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("3 samples in the data are too few", lambda s: {"proportions": s[:3]}),
        ("do not vary independently", lambda s: {"proportions": (s / 2).assign(twin=s["B"] / 2)}),
        ("percentages", lambda s: {"proportions": 100 * s}),
        ("transposed", lambda s: {"proportions": s.T}),
        ("count twice", lambda s: {"proportions": s, "combine": {"a": ["B"], "b": ["B", "tumour"]}}),
        ("not in the components", lambda s: {"proportions": s, "combine": {"a": ["C"]}}),
        ("not in the cytostate results", lambda s: {}),
    ],
)
def test_xdec_expression_raises_on_invalid_input_without_writing(cohort, message, change):
    bulk, weights = cohort
    before = bulk.copy()
    with pytest.raises((ValueError, KeyError), match=message):
        cs.tl.xdec_expression(bulk, **change(weights))
    assert_same(bulk, before)
