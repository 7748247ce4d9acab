import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import cytostate as cs
from helpers import assert_same, round_trip


@pytest.fixture
def adata():
    x, noise, other = np.random.default_rng(0).normal(size=(3, 500))
    values = pd.DataFrame({"x": x, "square": x**2 + 0.2 * noise, "other": other}, index=np.arange(500).astype(str))
    return ad.AnnData(values, obs=pd.DataFrame({"column": 3 * x + 7, "label": "a"}, index=values.index))


def get_dremi_table(adata, x, y, **options):
    return cs.tl.dremi(adata, x, y, copy=True, **{"n_permutations": 0, **options}).uns["dremi"]["table"]


def test_dremi_matches_scprep(reference):
    directory = reference / "expected" / "smoothing"
    from_columns, images = np.load(directory / "magic_input.npz"), np.load(directory / "drevi.npz")
    layers = {"X": from_columns["X"], "default_t3": np.load(directory / "magic_expected.npz")["default_t3"]}
    adata = ad.AnnData(from_columns["X"], var=pd.DataFrame(index=from_columns["genes"]), layers=layers)
    for row in pd.read_csv(directory / "dremi.csv").itertuples():
        mesh = {"n_neighbors": row.k, "n_bins": row.n_bins, "n_mesh": row.n_mesh}
        cs.tl.dremi(adata, row.x, row.y, layer=row.source, n_permutations=0, **mesh)
        assert adata.uns["dremi"]["table"]["dremi"][0] == pytest.approx(row.dremi, abs=1e-8)
        np.testing.assert_allclose(adata.uns["dremi"]["drevi"][0], images[f"row{row.Index}"], rtol=0, atol=1e-8)


def test_dremi_detects_nonlinear_dependence(adata, tmp_path):
    cs.tl.dremi(adata, "x", ["square", "other"], n_permutations=39)
    result = adata.uns["dremi"]
    curve, independent = result["table"].itertuples()
    assert curve.pvalue == 1 / 40
    assert curve.dremi > curve.null_mean + 5 * curve.null_sd
    assert independent.fdr > 0.05
    np.testing.assert_allclose(result["drevi"].sum(axis=1), 1)
    x0, x1, y0, y1 = result["extent"][0]
    centres = (np.arange(20) + 0.5) / 20
    ridge = y0 + (y1 - y0) * centres[result["drevi"][0].argmax(axis=0)]
    np.testing.assert_allclose(ridge[6:-6], (x0 + (x1 - x0) * centres[6:-6]) ** 2, atol=0.6)
    assert_same(round_trip(adata, tmp_path), adata)
    assert_same(get_dremi_table(adata, **{**result["params"], "n_jobs": 1}), result["table"])


def test_dremi_null_is_calibrated_on_skewed_values():
    adata = ad.AnnData(np.random.default_rng(1).lognormal(size=(200, 41)))
    actual = get_dremi_table(adata, "0", adata.var_names[1:], n_permutations=19, n_bins=8, n_mesh=1)
    assert 0.35 < actual["pvalue"].mean() < 0.7
    assert actual["dremi"].mean() > 0.1


def test_dremi_is_independent_of_feature_location_and_storage(adata):
    expected = get_dremi_table(adata, "x", "square")["dremi"][0]
    adata.X = sparse.csc_array(adata.X)
    mdata = mudata.MuData({"rna": adata})
    cs.tl.dremi(mdata, ["x", "column"], "square", n_permutations=0)
    np.testing.assert_allclose(adata.uns["dremi"]["table"]["dremi"], expected)


def test_dremi_on_components_is_removed_by_refit(pbmc):
    cs.tl.titan(pbmc, 3)
    pbmc.obs["copy"] = pbmc.obsm["X_titan"][:, 0]
    cs.tl.dremi(pbmc, ["Topic_1", "copy"], "Topic_2", n_permutations=0)
    assert pbmc.uns["dremi"]["table"]["dremi"].nunique() == 1
    cs.tl.titan(pbmc, 4)
    assert "dremi" not in pbmc.uns


def test_dremi_excludes_missing_and_masked_values(adata):
    expected = get_dremi_table(adata[100:], "x", "square")
    adata.X = adata.X.copy()
    adata.X[:50, 1] = np.nan
    assert_same(get_dremi_table(adata, "x", "square", mask_obs=(np.arange(500) // 50) != 1), expected)


def test_dremi_handles_constant_and_tied_values(adata):
    adata.obs = adata.obs.assign(flat=1, levels=np.arange(500) % 9)  # levels lie exactly on mesh points
    with pytest.warns(UserWarning, match="Constant.*'flat'"):
        actual = get_dremi_table(adata, "levels", ["flat", "levels"], n_permutations=5, n_bins=4, n_mesh=1)
    assert actual.loc[0, ["dremi", "pvalue"]].tolist() == [0, 1]
    assert actual["dremi"][1] == pytest.approx(2, abs=1e-6)


def test_dremi_raises_on_unsmoothed_gene(pbmc):
    expected = get_dremi_table(cs.pp.magic(pbmc, copy=True), "CD79A", "CD79B", layer="magic")
    cs.pp.magic(pbmc, genes=["CD79A", "CD79B"])
    assert_same(get_dremi_table(pbmc, "CD79A", "CD79B", layer="magic"), expected)
    with pytest.raises(ValueError, match="'MS4A1' was not smoothed"):
        get_dremi_table(pbmc, "CD79A", "MS4A1", layer="magic")


@pytest.mark.parametrize(
    ("y", "options", "error", "text"),
    [
        ("squar", {}, KeyError, "Did you mean 'square'"),
        ("label", {}, TypeError, "must hold numbers"),
        ("endless", {}, ValueError, "infinite"),
        ([], {}, ValueError, "at least one"),
        ("square", {"n_neighbors": 500}, ValueError, "only 500 observations"),
        ("square", {"n_bins": 1}, ValueError, "at least 2"),
        ("square", {"n_mesh": 1000}, ValueError, "too large"),
    ],
)
def test_dremi_with_invalid_input_leaves_data_unchanged(adata, y, options, error, text):
    adata.obs["endless"] = np.inf
    before = adata.copy()
    with pytest.raises(error, match=text):
        cs.tl.dremi(adata, "x", y, **options)
    assert_same(adata, before)
