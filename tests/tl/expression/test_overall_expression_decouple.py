import anndata as ad
import numpy as np
import pandas as pd
import pytest
from statsmodels.nonparametric.smoothers_lowess import lowess

import cytostate as cs
from helpers import STORAGES, assert_same, convert_storage, round_trip

T_CELL, B_CELL = ["CD3D", "CD3E", "CD2"], ["CD79A", "CD79B", "MS4A1"]
SIGNATURES = {"T/NK": T_CELL, "B": B_CELL, "T over B": {"up": T_CELL, "down": B_CELL}}


def compute_scores(adata, signatures=SIGNATURES, **options):
    return cs.tl.overall_expression(adata, signatures, copy=True, **options).obsm["X_overall_expression"]


def test_overall_expression_equals_centered_mean_minus_bin_mean(pbmc):
    counts = pbmc.X.toarray().astype(float)
    linear = 1e5 * counts / counts.sum(axis=1, keepdims=True)
    log = pd.DataFrame(np.log2(1 + linear), columns=pbmc.var_names)
    log -= log.mean()
    controls = log.T.groupby(pd.qcut(linear.mean(axis=0), 50, labels=False)).transform("mean").T
    t, b = ((log - controls)[genes].mean(axis=1) for genes in (T_CELL, B_CELL))
    np.testing.assert_allclose(compute_scores(pbmc), np.column_stack([t, b, t - b]), atol=1e-4)
    pbmc.X = np.log2(1 + linear)
    np.testing.assert_allclose(compute_scores(pbmc)[:, 0], t, atol=1e-4)


def test_overall_expression_bulk_bins_on_signed_logs():
    values = np.random.default_rng(0).normal(np.linspace(-3, 9, 100), 0.01, (12, 100))
    values[:6, 95] += 0.1
    adata = ad.AnnData(values)
    expected = values[:, 95] - values[:, 90:].mean(axis=1)
    np.testing.assert_allclose(
        compute_scores(adata, {"s": ["95"]}, bulk=True)[:, 0], expected - expected.mean(), atol=1e-5
    )
    with pytest.raises(ValueError, match="negative"):
        compute_scores(adata, {"s": ["95"]})


def test_overall_expression_scores_datasets_independently(pbmc):
    pbmc.obs["half"] = half = np.arange(pbmc.n_obs) % 2 == 0
    np.testing.assert_allclose(compute_scores(pbmc, dataset_key="half")[half], compute_scores(pbmc[half]), atol=1e-5)
    masked = compute_scores(pbmc, mask_obs="half")
    assert_same(masked[half], compute_scores(pbmc[half]))
    assert np.isnan(masked[~half]).all()


def test_overall_expression_is_independent_of_storage(pbmc, tmp_path):
    expected = compute_scores(pbmc)
    for storage in STORAGES:
        assert_same(compute_scores(convert_storage(pbmc, storage), n_jobs=1), expected)
    pbmc.write_h5ad(tmp_path / "cells.h5ad")
    backed = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    cs.tl.overall_expression(backed, SIGNATURES)
    backed.file.close()
    assert_same(backed.obsm["X_overall_expression"], expected)


def test_overall_expression_accepts_all_signature_formats(pbmc, tmp_path):
    cs.tl.overall_expression(pbmc, SIGNATURES)
    stored = round_trip(pbmc, tmp_path)
    assert_same(stored, pbmc)
    expected = pbmc.obsm["X_overall_expression"]
    assert_same(compute_scores(stored, **stored.uns["overall_expression"]["params"]), expected)
    assert_same(compute_scores(pbmc, pd.DataFrame({"t": T_CELL, "b": B_CELL})), expected[:, :2], rtol=1e-6)
    long = pd.DataFrame({"source": "s", "target": T_CELL + B_CELL, "weight": [1, 1, 1, -1, -1, -1]})
    assert_same(compute_scores(pbmc, long), expected[:, 2:], rtol=1e-6)
    assert_same(compute_scores(pbmc, {"mouse": ["Cd3d", "Cd3e", "Cd2", "CD2"]}), expected[:, :1], rtol=1e-6)
    pbmc.var["symbol"], pbmc.var_names = pbmc.var_names, [f"id{i}" for i in range(pbmc.n_vars)]
    assert_same(compute_scores(pbmc, gene_symbols="symbol"), expected)


def test_overall_expression_reports_missing_genes(pbmc):
    with pytest.warns(UserWarning, match="no gene in the data: 'none'"):
        cs.tl.overall_expression(pbmc, {"none": ["nothing"], "B": B_CELL})
    assert pbmc.uns["overall_expression"]["names"].tolist() == ["B"]
    with pytest.warns(UserWarning, match="Fewer than half"):
        compute_scores(pbmc, {"B": {"up": B_CELL, "down": ["nothing"]}})
    with pytest.raises(ValueError, match="gene_symbols"):
        compute_scores(pbmc, {"none": ["ENSG00000105369"]})
    with pytest.raises(TypeError, match="give a name"):
        compute_scores(pbmc, B_CELL)


def test_overall_expression_and_decouple_match_published_results(reference):
    adata = ad.read_h5ad(reference / "data/gmdf_toy_cd8.h5ad")
    expected = pd.read_csv(reference / "expected/gmdf/toy_oe_states.csv.gz", index_col="cell").loc[adata.obs_names]
    signatures = cs.datasets.t_cell_signatures()
    signatures["chronic_activation"]["up"] += ["CXCR6", "ENTPD1", "SIRPG"]
    cs.tl.overall_expression(adata, signatures | signatures["activation"])
    for ours, name in zip(
        adata.obsm["X_overall_expression"].T, ["activation", "oe_chronic", "oe_cytotoxic", "oe_naive"], strict=True
    ):
        assert np.corrcoef(ours, expected[name])[0, 1] > 0.999
        assert np.abs(ours - expected[name]).max() < 0.15
    states = expected["state"].replace({"naive_memory": "naive/memory"})
    cs.tl.decouple(adata)
    assert (adata.obs["decouple"].astype(str) == states).mean() >= 0.96
    adata.obs[["x", "y"]] = expected[["activation", "oe_chronic"]]
    cs.tl.decouple(adata, "x", "y")
    curve = adata.uns["decouple"]["curve"]
    np.testing.assert_allclose(np.interp(adata.obs["x"], curve["x"], curve["y"]), expected["lowess_fit"], atol=1e-6)
    assert (adata.obs["decouple"].astype(str) == states).all()


@pytest.fixture
def nonlinear_scores():
    rng = np.random.default_rng(0)
    x = rng.normal(size=900).round(2)
    obs = pd.DataFrame({"x": x, "y": np.sin(x) + rng.standard_t(3, 900) / 4, "part": np.arange(900) % 2})
    return ad.AnnData(obs=obs.rename(index=str))


@pytest.mark.parametrize("span", [0.2, 2 / 3, 1])
def test_decouple_residuals_match_lowess_per_dataset(nonlinear_scores, span, tmp_path):
    cs.tl.decouple(nonlinear_scores, "x", "y", dataset_key="part", span=span, labels=list("abcd"))
    assert_same(round_trip(nonlinear_scores, tmp_path), nonlinear_scores)
    for _, dataset_obs in nonlinear_scores.obs.groupby("part"):
        residual = dataset_obs["y"] - lowess(
            dataset_obs["y"], dataset_obs["x"], span, delta=np.ptp(dataset_obs["x"]) / 100, return_sorted=False
        )
        np.testing.assert_allclose(dataset_obs["decouple_residual"], residual, atol=1e-5)
        rules = [
            dataset_obs["x"] < dataset_obs["x"].quantile(0.25),
            residual < -residual.std() / 4,
            residual > residual.std() / 4,
        ]
        assert dataset_obs["decouple"].tolist() == np.select(rules, list("abd"), "c").tolist()


def test_decouple_handles_missing_tied_and_collinear_scores(nonlinear_scores):
    nonlinear_scores.obs["y"] = 2 * nonlinear_scores.obs["x"].where(np.arange(900) > 0)
    cs.tl.decouple(nonlinear_scores, "x", "y")
    assert set(nonlinear_scores.obs["decouple"][1:]) == {"naive/memory", "balanced"}
    assert nonlinear_scores.obs["decouple"].iloc[0] == "excluded"
    nonlinear_scores.obs["tied"] = np.maximum(nonlinear_scores.obs["x"], 1)
    cs.tl.decouple(nonlinear_scores, "tied", "x")
    assert np.isfinite(nonlinear_scores.obs["decouple_residual"]).all()
    assert abs(nonlinear_scores.obs.query("tied == 1")["decouple_residual"].mean()) < 0.1


def test_decouple_result_is_removed_by_new_scores(pbmc):
    cs.tl.overall_expression(pbmc, SIGNATURES)
    cs.tl.decouple(pbmc, "T/NK", "B")
    cs.tl.overall_expression(pbmc, {"B": B_CELL})
    assert "decouple" not in pbmc.obs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": "z"}, "'z' is not in"),
        ({"dataset_key": "x"}, "needs 10 cells"),
        ({"labels": ["a", "a", "b", "c"]}, "four different"),
        ({"span": 0}, "span must"),
    ],
)
def test_decouple_raises_on_invalid_input(nonlinear_scores, options, message):
    before = nonlinear_scores.copy()
    with pytest.raises((ValueError, KeyError), match=message):
        cs.tl.decouple(nonlinear_scores, **{"x": "x", "y": "y"} | options)
    assert_same(nonlinear_scores, before)
