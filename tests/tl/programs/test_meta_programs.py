import anndata as ad
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import cytostate as cs
from cytostate._methods.recurrence import get_default_min_samples
from cytostate._methods.topics import lda
from cytostate.tl._programs import per_sample
from helpers import assert_same, round_trip


@pytest.mark.parametrize("seed", [11, 12])
def test_meta_programs_finds_each_recurrent_program_once(seed, tmp_path):
    data = cs.datasets.tumours(rng=seed)
    cs.tl.meta_programs(data, "tumour")
    top = cs.get.top_genes(data, "meta_programs", 30)
    planted = [set(data.var["program"][top[name]]) for name in top]
    assert sorted(map(list, planted)) == [["all_1"], ["all_2"], ["all_3"], ["half_1"], ["half_2"]]
    assert data.uns["meta_programs"]["table"]["n_samples"].tolist() == [12, 12, 12, 6, 6]
    assert_same(round_trip(data, tmp_path), data)
    bulk = cs.pp.pseudobulk(data, ["tumour", "group"])
    cs.tl.project(bulk, data, "meta_programs")
    cs.tl.associate(bulk, "meta_programs", "group", sample_key=None)
    best = bulk.uns["associate"]["table"].sort_values("pvalue").iloc[0]
    assert best["component"] == top.columns[planted.index({"half_1"})]


def test_meta_programs_is_reproducible_from_stored_params():
    data = cs.datasets.tumours(3)
    cs.tl.meta_programs(data, "tumour", n_components=6, n_top_genes=500)
    assert_same(cs.tl.meta_programs(data, **data.uns["meta_programs"]["params"], copy=True), data)
    cs.tl.stability(data, "meta_programs", n_runs=1)
    assert data.uns["meta_programs_stability"]["table"]["weights_correlation"].max() > 0.9
    cs.tl.rename(data, "meta_programs", {"MP_1": "T/NK"})
    assert data.uns["meta_programs"]["support"]["component"][0] == "T/NK"


@pytest.mark.parametrize("max_concurrent_rows", [100, 1000])
def test_meta_programs_is_invariant_to_threads_and_scheduling(monkeypatch, max_concurrent_rows):
    data = cs.datasets.tumours(3, 120)
    data = data[np.random.default_rng(0).permutation(data.n_obs)[:-50]].copy()
    expected = cs.tl.meta_programs(data, "tumour", n_components=6, n_jobs=1, copy=True)
    monkeypatch.setattr(per_sample, "_MAX_CONCURRENT_ROWS", max_concurrent_rows)
    cs.tl.meta_programs(data, "tumour", n_components=6, n_jobs=2)
    assert_same(data.obsm, expected.obsm)


def test_fit_topic_scores_matches_titan():
    data, options = cs.datasets.tumours(2, 50), {"n_top_genes": 300, "n_passes": 5, "input_scale": "counts"}
    streams = np.random.default_rng(0).spawn(3)[2:]  # the stream of titan's final fit
    (scores,) = per_sample.fit_topic_scores(data, [4], streams, n_jobs=1, **options)
    cs.tl.titan(data, 4, rng=0, **options)
    np.testing.assert_allclose(scores, data.obsm["X_titan"], atol=1e-5)


def test_meta_programs_fits_tumours_above_sampling_threshold(monkeypatch):
    data = cs.datasets.tumours(3, 120)
    expected = cs.tl.meta_programs(data, "tumour", n_components=6, copy=True)
    monkeypatch.setattr(lda, "_MIN_CELLS_TO_SAMPLE", 100)
    monkeypatch.setattr(lda, "_MIN_SAMPLE_SIZE", 40)
    cs.tl.meta_programs(data, "tumour", n_components=6)
    assert_same(data.obsm, expected.obsm)


def simulate_related_programs(n_samples, n_cells, seed=0):
    """Simulate two programs of 50 genes whose activities correlate at about 0.55, as G1/S and G2/M do."""
    rng, n_obs = np.random.default_rng(seed), n_samples * n_cells
    activity = (rng.random((n_obs, 1)) < 0.3) * rng.random((n_obs, 2))
    rates = np.tile(rng.lognormal(0.5, 0.5, 1000), (n_obs, 1))
    rates[:, :100] *= 1 + 8 * np.repeat(activity, 50, axis=1)
    return ad.AnnData(rng.poisson(rates).astype("f4"), obs={"sample": (np.arange(n_obs) % n_samples).astype(str)})


def test_meta_programs_keeps_correlated_programs_apart():
    data = simulate_related_programs(4, 150)
    cs.tl.meta_programs(data, "sample")
    modules = cs.get.top_genes(data, "meta_programs", 40).astype(int) // 50
    assert sorted(modules.mode().iloc[0]) == [0, 1]
    assert (modules == modules.mode().iloc[0]).sum().min() >= 36


def test_meta_programs_uses_small_tumours():
    data = cs.datasets.tumours(8, 30)
    cs.tl.meta_programs(data, "tumour")
    top = cs.get.top_genes(data, "meta_programs", 30)
    modules = [set(data.var["program"][top[name]]) for name in top.columns[:3]]
    assert sorted(map(list, modules)) == [["all_1"], ["all_2"], ["all_3"]]
    assert data.uns["meta_programs"]["table"]["n_samples"][:3].tolist() == [8, 8, 8]


def test_meta_programs_raises_on_permuted_data():
    data = cs.datasets.tumours(10, 60)
    data.X = np.random.default_rng(0).permuted(data.X.toarray(), axis=0)
    with pytest.raises(ValueError, match="No program recurs in 2 of these 10"):
        cs.tl.meta_programs(data, "tumour")


def test_get_default_min_samples_scales_with_sample_count():
    assert [get_default_min_samples(count) for count in (2, 40, 41, 300)] == [2, 2, 3, 15]


@pytest.mark.parametrize(("n_cells", "min_modules"), [(None, 8), (35, 6)])
def test_meta_programs_recovers_glioblastoma_modules(reference, n_cells, min_modules):
    data = ad.read_h5ad(reference / "validation/single_cell/neftel_gbm.h5ad")
    mask = data.obs["cell_class"] == "malignant"
    if n_cells:
        mask &= data.obs_names.isin(
            data.obs[mask].groupby("patient", observed=True).sample(n_cells, random_state=0).index
        )
    cs.tl.meta_programs(data, "patient", mask_obs=mask.to_numpy(), input_scale="log2")
    top = cs.get.top_genes(data, "meta_programs", 50)
    overlap = np.array([top.isin(list(genes)).sum() for genes in data.uns["signatures"].values()])
    assert (overlap[linear_sum_assignment(overlap, maximize=True)] >= 10).sum() >= min_modules


def test_member_programs_draws_jaccard_index_of_stored_members(tmp_path):
    data = cs.datasets.tumours(4)
    cs.tl.meta_programs(data, "tumour")
    cs.tl.rename(data, "meta_programs", {"MP_1": "$T/NK$"})
    entry = data.uns["meta_programs"]
    assert entry["members"].groupby("component", sort=False).size().tolist() == [4, 4, 4, 2, 2]
    ax = cs.pl.member_programs(round_trip(data, tmp_path))
    gene_sets = [set(genes) for genes in entry["member_genes"]]
    expected = np.array([[len(a & b) / len(a | b) for b in gene_sets] for a in gene_sets])
    np.testing.assert_allclose(ax.collections[0].get_array(), expected, rtol=1e-6)
    assert expected[:4, :4].min() > 2 * expected[:4, 4:].mean()
    assert [patch.get_width() for patch in ax.patches] == [4, 4, 4, 2, 2]
    assert "T/NK" in ax.get_yticklabels()[0].get_text()
    with pytest.raises(ValueError, match="projected result"):
        cs.pl.member_programs(cs.tl.project(cs.datasets.tumours(2), data, "meta_programs", copy=True))


def test_meta_programs_with_mask_var_projects_training_cells_to_fitted_weights(tmp_path):
    data = cs.datasets.tumours(3)
    cs.tl.meta_programs(data, "tumour", n_components=6, mask_var=np.arange(data.n_vars) % 4 > 0)
    query = ad.AnnData(data.X, var=data.var[[]])[:, ::-1].copy()
    cs.tl.project(query, round_trip(data, tmp_path), "meta_programs")
    np.testing.assert_allclose(query.obsm["X_meta_programs"], data.obsm["X_meta_programs"], atol=1e-4)
