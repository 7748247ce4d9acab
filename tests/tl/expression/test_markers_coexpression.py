import anndata as ad
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import cytostate as cs
from cohort_helpers import simulate_sample_effects
from cytostate._methods.expression.markers import compute_sufficient_statistics, sum_groups
from cytostate._methods.expression.mixed_model import fit_reml
from cytostate._numerics.row_blocks import RowBlocks
from helpers import STORAGES, assert_same, convert_storage, round_trip


def get_marker_table(adata, **options):
    options = {"sample_key": "sample", "depth_key": "depth"} | options
    return cs.tl.markers(adata, "group", copy=True, **options).uns["markers"]["table"]


def get_pvalues(adata, group="True", **options):
    table = get_marker_table(adata, **options)
    return table[table["group"] == group].set_index("gene")["pvalue"][adata.var_names].to_numpy()


def fit_mixed_model(values, group, sample, log_size):
    rows = RowBlocks.from_matrix(np.asarray(values), layout="csr", dtype=np.float64)
    low, high = sum_groups(
        rows, np.array(group, dtype=int), pd.factorize(sample)[0], np.array(log_size - log_size.mean())
    )
    return fit_reml(compute_sufficient_statistics(high, low))


@pytest.mark.parametrize("name", ["state", "treatment"])
def test_fit_reml_matches_lmertest(reference, name):
    cells = pd.read_csv(reference / f"expected/gmdf/lmm_{name}_input.csv.gz")
    expected = pd.read_csv(reference / f"expected/gmdf/lmm_{name}_lmertest.csv")
    profile = fit_mixed_model(cells[expected["gene"]], cells["x"], cells["sample"], cells["log_counts"])
    test = profile.compute_satterthwaite_test()
    assert (np.abs(test.estimate - expected["estimate"]) < 1e-4 * expected["se"]).all()
    np.testing.assert_allclose(test.error, expected["se"], rtol=1e-4)
    assert ((np.sqrt(profile.gamma) < 1e-4) == expected["singular"]).all()
    has_converged = ~expected["gene"].isin(
        ["DNAJB11", "RABIF"] if name == "treatment" else []
    )  # lme4 stops short on these
    np.testing.assert_allclose(test.df[has_converged], expected["df"][has_converged], rtol=1e-3)
    ours = 2 * stats.t.sf(np.abs(test.estimate / test.error), test.df)
    np.testing.assert_allclose(np.log10(ours)[has_converged], np.log10(expected["p"])[has_converged], atol=2e-3)


def test_markers_pvalues_match_lmertest(reference):
    cells = pd.read_csv(reference / "expected/gmdf/lmm_state_input.csv.gz", index_col="cell")
    expected = pd.read_csv(reference / "expected/gmdf/lmm_state_lmertest.csv").query("singular == 0")
    detected = (cells[expected["gene"]] > 0).groupby(cells["x"]).sum().min().to_numpy()
    expected = expected[detected >= 3]  # a gene seen in fewer cells of a group is not tested
    obs = pd.DataFrame({"group": cells["x"] == 1, "sample": cells["sample"], "depth": np.exp(cells["log_counts"])})
    adata = ad.AnnData(cells[expected["gene"]], obs=obs)
    ours = 2 * np.minimum(get_pvalues(adata), get_pvalues(adata, "False"))
    np.testing.assert_allclose(np.log10(ours), np.log10(expected["p"]), atol=2e-3)


def test_fit_reml_matches_statsmodels():
    adata = simulate_sample_effects([20, 50, 35, 10, 60, 25], 3, between=False, sample_sd=1)
    obs = adata.obs
    profile = fit_mixed_model(adata.X, obs["group"], obs["sample"], np.log(obs["depth"]))
    design = np.column_stack([np.ones(len(obs)), obs["group"], np.log(obs["depth"])])
    for gene in range(3):
        fit = sm.MixedLM(adata.X[:, gene].astype(float), design, obs["sample"].to_numpy()).fit()
        np.testing.assert_allclose(profile.beta[1, gene], fit.fe_params[1], atol=1e-4)
        np.testing.assert_allclose(profile.gamma[gene], fit.cov_re[0, 0] / fit.scale, rtol=1e-2)


@pytest.mark.parametrize("between", [False, True])
@pytest.mark.parametrize("sample_sd", [0.1, 0.5])
def test_markers_controls_type_1_error(between, sample_sd):
    null = get_pvalues(simulate_sample_effects([20, 80, 40, 30, 60, 50], 5000, between=between, sample_sd=sample_sd))
    for level in (0.05, 0.005):
        assert stats.binomtest(int((null < level).sum()), len(null), level, "greater").pvalue > 0.01


def test_markers_with_unbalanced_samples_controls_type_1_error():
    null = get_pvalues(simulate_sample_effects([4, 40, 6, 80, 3, 24], 30_000, between=True, sample_sd=0))
    assert stats.binomtest(int((null < 0.05).sum()), len(null), 0.05, "greater").pvalue > 0.01


def test_markers_with_equal_samples_equals_t_test_on_means():
    adata = simulate_sample_effects([30] * 6, 200, between=True, sample_sd=0.1, effect=0.3)
    adata.obs["depth"] = 1000
    means, high = adata.X.reshape(6, 30, -1).mean(axis=1, dtype=float), adata.obs["group"].to_numpy()[::30]
    expected = stats.ttest_ind(means[high], means[~high], alternative="greater").pvalue
    np.testing.assert_allclose(get_pvalues(adata), expected, rtol=1e-5)


def test_markers_with_one_sample_equals_ols():
    adata = simulate_sample_effects([80], 5, between=False, sample_sd=0)
    design = np.column_stack([np.ones(80), adata.obs["group"], np.log(adata.obs["depth"])])
    expected = [stats.t.sf(sm.OLS(y, design).fit().tvalues[1], 77) for y in adata.X.T.astype(float)]
    np.testing.assert_allclose(get_pvalues(adata), expected, rtol=1e-6)


def test_markers_requires_significance_against_all_groups_and_datasets():
    adata = simulate_sample_effects([90] * 6, 20, between=False, sample_sd=0.3)
    adata.obs["group"] = group = np.array(["a", "b/c", "d"])[np.arange(adata.n_obs) % 3]
    adata.obs["dataset"] = first = (adata.obs["sample"] < 3).to_numpy()
    adata.X[:, :4] += 1.5 * np.column_stack(
        [group == "a", group != "d", (group == "a") & first, (group == "a") * np.where(first, 1, -1)]
    )
    table = get_marker_table(adata, dataset_key="dataset")
    assert table.query("marker")[["group", "gene"]].to_numpy().tolist() == [["a", "0"]]
    assert table.query("group == 'a' and gene == '1'")["rival"].item() == "b/c"
    assert set(get_marker_table(adata, dataset_key="dataset", groups=["a", "d"]).query("marker")["gene"]) == {"0", "1"}
    assert not get_marker_table(adata, dataset_key="dataset", max_pvalue=1e-200)["marker"].any()
    pair = {"group": "a", "groups": ["a", "d"]}
    alone = [get_pvalues(adata, mask_obs=mask, **pair) for mask in (first, ~first)]
    combined = stats.combine_pvalues(alone).pvalue
    np.testing.assert_allclose(get_pvalues(adata, dataset_key="dataset", **pair), combined, rtol=1e-6)


@pytest.fixture
def grouped_pbmc(pbmc):
    pbmc.obs = pbmc.obs.assign(group=pbmc.obs["cell_type"], sample=np.arange(700) % 4, depth=pbmc.X.sum(axis=1).A1)
    return pbmc


def test_markers_is_independent_of_storage(grouped_pbmc, tmp_path):
    cs.tl.markers(grouped_pbmc, "group", sample_key="sample")
    table = grouped_pbmc.uns["markers"]["table"]
    assert {"CD79A", "MS4A1"} <= set(table.query("marker and group == 'CD19+ B'")["gene"])
    assert_same(round_trip(grouped_pbmc, tmp_path), grouped_pbmc)
    assert_same(get_marker_table(convert_storage(grouped_pbmc, "dense_int64"), n_jobs=1), table)
    some = grouped_pbmc.var_names.isin(["CD79A", "NKG7"])
    assert_same(
        np.sort(get_marker_table(grouped_pbmc, mask_var=some)["pvalue"]),
        np.sort(table.query("gene in ['CD79A', 'NKG7']")["pvalue"]),
        rtol=1e-5,
    )


def test_markers_handles_degenerate_genes_and_groups():
    adata = simulate_sample_effects([30] * 4, 40, between=False, sample_sd=0.3)
    high = adata.obs["group"].to_numpy()
    adata.X[:, :5] = np.column_stack(
        [0 * high, 0 * high + 2, high, adata.obs["sample"], np.arange(120) == high.argmax()]
    )
    labels = np.where(high, "True", "False").astype(object)
    labels[-4:] = [None, "excluded", "rare", "rare"]
    adata.obs["group"] = pd.Categorical(labels, ["unused", "True", "False", "excluded", "rare"])
    with pytest.warns(UserWarning, match="Could not compare 'True and rare'"):
        table = get_marker_table(adata)
    assert not table.isna().any().any()
    assert table.query("marker")[["group", "gene"]].to_numpy().tolist() == [["True", "2"]]
    assert (table.query("gene in ['0', '1', '4']")["pvalue"] == 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_key": "group"}, "No two groups"),
        ({"dataset_key": "group"}, "No two groups"),
        ({"groups": ["True", "Maybe"]}, "'Maybe' is not in"),
        ({"groupby": "depth"}, "2 to 200 groups"),
        ({"depth_key": "sample"}, "must be positive"),
        ({"max_pvalue": 0}, "max_pvalue must"),
    ],
)
def test_markers_raises_on_invalid_input(options, message):
    adata = simulate_sample_effects([60] * 4, 20, between=False, sample_sd=0.3)
    before = adata.copy()
    with pytest.raises((ValueError, KeyError), match=message):
        cs.tl.markers(adata, **{"groupby": "group", "sample_key": "sample"} | options)
    assert_same(adata, before)


def test_coexpression_matches_r(reference):
    adata = ad.read_h5ad(reference / "data/gmdf_toy_cd8.h5ad")
    expected = pd.read_csv(reference / "expected/gmdf/toy_partial_spearman_cxcr6.csv", index_col="gene")
    cs.tl.coexpression(adata, "CXCR6", mask_var=adata.var_names.isin(expected.index))
    table = adata.uns["coexpression"]["table"].set_index("gene").loc[expected.index]
    np.testing.assert_allclose(table["rho"], expected["rho"], atol=1e-4)
    np.testing.assert_allclose(np.log10(table["pvalue"]), np.log10(expected["p"]), atol=0.01)


def test_coexpression_equals_correlation_of_rank_residuals(grouped_pbmc, tmp_path):
    grouped_pbmc.X = np.log1p(grouped_pbmc.X.toarray())
    grouped_pbmc.X[:, 0] = 0
    cs.tl.coexpression(grouped_pbmc, "NKG7", dataset_key="sample")
    assert_same(round_trip(grouped_pbmc, tmp_path), grouped_pbmc)
    target, entry = grouped_pbmc.var_names.get_loc("NKG7"), grouped_pbmc.uns["coexpression"]
    for dataset, dataset_table in entry["by_dataset"].groupby("dataset", observed=True):
        values = grouped_pbmc.X[(grouped_pbmc.obs["sample"] == int(dataset)).to_numpy()]
        design, ranks = sm.add_constant(stats.rankdata((values > 0).sum(axis=1))), stats.rankdata(values, axis=0)
        residuals = ranks - design @ np.linalg.lstsq(design, ranks)[0]
        norms = np.linalg.norm(residuals, axis=0)
        rho = residuals[:, target] @ residuals / np.where(norms > 1e-6, norms, np.inf) / norms[target]
        np.testing.assert_allclose(dataset_table["rho"], np.delete(rho, target), atol=1e-9)
    assert not entry["table"].isna().any().any()
    assert {"CST7", "CCL5"} <= set(entry["table"].query("coexpressed")["gene"])


def test_coexpression_with_opposite_signs_is_not_significant():
    adata = simulate_sample_effects([200, 200, 3], 60, between=False, sample_sd=0)
    shift = adata.X[:, 0] - adata.X[:, 0].mean()
    adata.X[:, 1:4] += 0.5 * np.column_stack([shift, shift * np.where(adata.obs["sample"], 1, -1), -shift])
    with pytest.warns(UserWarning, match="Skipped the datasets '2'"):
        cs.tl.coexpression(adata, "0", dataset_key="sample")
    table = adata.uns["coexpression"]["table"]
    assert table.query("coexpressed")["gene"].tolist() == ["1"]
    assert table["gene"].iloc[-1] == "3"


def test_coexpression_is_independent_of_storage_and_validates_input(pbmc):
    expected = cs.tl.coexpression(pbmc, "Cd79a", copy=True).uns
    for storage in STORAGES:
        assert_same(cs.tl.coexpression(convert_storage(pbmc, storage), "Cd79a", copy=True, n_jobs=1).uns, expected)
    with pytest.raises(KeyError, match="Did you mean"):
        cs.tl.coexpression(pbmc, "CD79")
    with pytest.raises(ValueError, match="must vary"):
        cs.tl.coexpression(pbmc, "CD79A", mask_obs=pbmc[:, "CD79A"].X.toarray()[:, 0] == 0)
    assert "coexpression" not in pbmc.uns
