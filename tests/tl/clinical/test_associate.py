import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cytostate as cs
from clinical_helpers import make_obs_data


def test_associate_paired_finds_panobinostat_response(reference):
    data = ad.read_h5ad(reference / "data/glioblastoma_5patients.h5ad")
    cs.tl.meta_programs(data, "patient_id")
    cs.tl.associate(data, "meta_programs", "condition", sample_key="sample_id", pair_key="patient_id")
    best = data.uns["associate"]["table"].sort_values("pvalue").iloc[0]
    assert {"MT1X", "MT2A"} <= set(cs.get.top_genes(data, "meta_programs", 5)[best["component"]])
    assert best["pvalue"] < 0.01
    assert best["effect"] > 0


def test_associate_matches_scipy_tests(cohort):
    obs = cohort.obs
    obs["pair"] = np.arange(120) // 2
    cs.tl.associate(cohort, "x", ["arm", "age"], sample_key=None)
    cs.tl.associate(cohort, "x", "arm", sample_key=None, pair_key="pair", key_added="paired")
    a, b = obs["x"][::2], obs["x"][1::2]
    table = cohort.uns["associate"]["table"]
    welch = stats.ttest_ind(a, b, equal_var=False)
    assert table["pvalue"][1] == pytest.approx(stats.pearsonr(obs.x, obs.age).pvalue)
    assert table["statistic"][0] == pytest.approx(welch.statistic)
    assert 59 < table["df"][0] < welch.df
    assert table["effect"][0] == pytest.approx(a.mean() - b.mean())
    assert cohort.uns["paired"]["table"]["pvalue"][0] == pytest.approx(stats.ttest_rel(a, b).pvalue)


def test_associate_with_covariate_removes_confounding(cohort):
    cohort.obs["y"] = cohort.obs["age"] + np.random.default_rng(1).normal(size=120)
    cohort.obs["z"] = cohort.obs["age"] + cohort.obs["x"]
    for covariates, significant in [(None, True), ("age", False)]:
        cs.tl.associate(cohort, "y", "z", sample_key=None, covariates=covariates)
        assert (cohort.uns["associate"]["table"]["pvalue"][0] < 0.01) == significant


def test_associate_with_sample_effects_controls_type_i_error():
    rng = np.random.default_rng(0)
    sample = np.repeat(np.arange(10), rng.integers(20, 200, 10))
    values = np.exp(rng.normal(size=(10, 600)))[sample] + rng.normal(size=(len(sample), 600))
    data = make_obs_data(pd.DataFrame(values).add_prefix("f"))
    data.obs = data.obs.copy().assign(sample=sample, arm=np.where(sample < 5, "a", "b"))
    cs.tl.associate(data, [f"f{i}" for i in range(600)], "arm", sample_key="sample")
    assert (data.uns["associate"]["table"]["pvalue"] < 0.05).mean() <= 0.05


@pytest.mark.parametrize("levels", [("a", "b"), (True, False)])
def test_associate_with_unequal_groups_uses_conservative_test(levels):
    small = np.arange(24) < 4
    values = np.random.default_rng(0).normal(size=(24, 40)) * np.where(small[:, None], np.geomspace(0.1, 10, 40), 1)
    table = pd.DataFrame(values).add_prefix("f")
    data = make_obs_data(table.assign(arm=np.where(small, *levels)))
    cs.tl.associate(data, list(table), "arm", sample_key=None)
    pvalues = [stats.ttest_ind(values[small], values[~small], equal_var=same).pvalue for same in (True, False)]
    actual = data.uns["associate"]["table"]
    assert (actual["pvalue"] >= np.max(pvalues, axis=0) * (1 - 1e-9)).all()
    welch = stats.ttest_ind(values[small], values[~small], equal_var=False)
    # The smaller group's degrees of freedom are a conservative bound.
    upper_bound = np.maximum(pvalues[0], 2 * stats.t.sf(abs(welch.statistic), 3))
    assert (actual["pvalue"] <= upper_bound * (1 + 1e-9)).all()
    np.testing.assert_allclose(actual["pvalue"][:5], pvalues[0][:5])


def test_associate_with_three_samples_per_group_controls_type_i_error():
    """The rate is integrated over the groups' fractions of the variance: given these, the statistic is a scaled t."""
    fractions = stats.beta.ppf((np.arange(100) + 0.5) / 100, 1, 1)
    sds = np.sqrt(2 * np.array([16 * fractions, 1 - fractions]))
    table = pd.DataFrame(np.vstack([np.outer([-1, 0, 1], sd) for sd in sds])).add_prefix("f")
    data = make_obs_data(table.assign(arm=list("aaabbb")))
    cs.tl.associate(data, list(table), "arm", sample_key=None)
    margins = data.uns["associate"]["table"].eval("ci_high - effect")
    assert 0.04 < np.mean(2 * stats.t.sf(margins / np.sqrt(17 / 3), 4)) <= 0.05


def test_associate_with_singleton_group_reports_effect_without_pvalue(cohort):
    cohort.obs["stage"] = np.where(np.arange(120) == 7, "z", cohort.obs["arm"])
    cs.tl.associate(cohort, "x", "stage", sample_key=None)
    table = cohort.uns["associate"]["table"]
    assert table["pvalue"].isna().tolist() == [False, True]
    assert table["effect"].notna().all()
    assert "only one sample" in table["note"][1]


def test_associate_raises_on_pseudoreplication(cohort):
    cohort.obs["patient"] = np.arange(120) % 10
    with pytest.raises(ValueError, match=r"120 rows come from 10.*sample_key='patient'"):
        cs.tl.associate(cohort, "x", "arm", sample_key=None)
    cs.tl.associate(cohort, "x", "arm", sample_key="patient")
    assert cohort.uns["associate"]["table"]["n_samples"][0] == 10


def test_associate_with_context_program_tests_only_its_context(reference):
    data = ad.read_h5ad(reference / "data/kang_ifnb_4samples.h5ad")
    cs.tl.gmdf(data, "condition")
    data.obs["well"] = data.obs["sample"].astype(str) + (np.arange(data.n_obs) % 2).astype(str)
    cs.tl.associate(data, "gmdf", ["condition", "donor"], sample_key="well")
    programs, table = data.uns["gmdf"]["programs"], data.uns["associate"]["table"]
    specific = table[table["component"].isin(programs["component"][programs["scope"].str.contains("=")])]
    assert set(specific["column"]) == {"donor"}
    assert set(specific["n_samples"]) == {4}


def test_associate_reproduces_published_correlations(tcga, published_results):
    # Three of these coordinates are ratios of round-off, which tl.simplex_map would leave out.
    vertices = tcga.obs[["basal", "her2", "luminal"]]
    tcga.obs[list(vertices)] = vertices.div(vertices.sum(axis=1), axis=0)
    cs.tl.associate(tcga, list(vertices), ["caf", "macrophage"], sample_key=None, mask_obs=tcga.obs["pam50"].notna())
    table = tcga.uns["associate"]["table"].set_index(["column", "feature"])
    for pair, expected in published_results["pearson_vs_simplex_coordinate"].items():
        row = table.loc[tuple(pair.split("~"))]
        assert row["n_samples"] == published_results["n_with_pam50"]
        assert (row["correlation"], row["pvalue"]) == pytest.approx((expected["r"], expected["p"]), rel=1e-6, abs=0)
