import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import cytostate as cs
from cytostate._numerics.matching import correlate_columns, match_columns
from helpers import STORAGES, assert_same, convert_storage, round_trip, to_dense


@pytest.fixture
def cells():
    return cs.datasets.planted_topics(300, 4, n_genes=400, depth=300)


def fit_titan(data, *args, **kwargs):
    return cs.tl.titan(data, *args, copy=True, **kwargs)


def compute_recovery(data):
    return match_columns(data.obsm["true_weights"], data.obsm["titan_theta"])[1].min()


def test_titan_stores_normalized_results_that_round_trip(cells, tmp_path):
    cs.tl.titan(cells, 4, n_top_genes=300)
    scores, theta, entry = cells.obsm["X_titan"], cells.obsm["titan_theta"], cells.uns["titan"]
    np.testing.assert_allclose(theta.sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(cells.varm["titan"].sum(axis=0), 1, atol=1e-5)
    np.testing.assert_allclose(scores, (theta - 0.25) / theta.std(axis=1, ddof=1, keepdims=True), atol=1e-4)
    assert np.count_nonzero(cells.varm["titan"][:, 0]) == len(entry["model"]["genes"]) == 300
    assert (entry["weights_kind"], entry["model"]["alpha"]) == ("zscore", 12.5)
    reloaded = round_trip(cells, tmp_path)
    assert_same(reloaded, cells)
    assert_same(fit_titan(reloaded, **reloaded.uns["titan"]["params"]), cells)


@pytest.mark.parametrize("seed", range(5))
def test_titan_recovers_twenty_planted_topics(seed):
    cells = fit_titan(cs.datasets.planted_topics(800, 20, n_genes=2000, rng=seed), 20, rng=seed)
    assert compute_recovery(cells) > 0.95
    for columns in (cells.varm["titan"], cells.obsm["titan_theta"]):
        assert np.triu(correlate_columns(columns, columns), 1).max() < 0.9


def test_titan_recovers_weak_topics_in_peaks():
    rng = np.random.default_rng(0)
    usage, rates = (
        rng.dirichlet(np.full(6, 0.15), 1000),
        rng.lognormal(0, 1, 12_000) * (1 + 2.5 * (rng.random((6, 12_000)) < 0.1)),
    )
    probabilities = 300 * usage @ (rates / rates.sum(axis=1, keepdims=True))
    peaks = ad.AnnData(sparse.csr_array(rng.random(probabilities.shape) < probabilities), obsm={"true_weights": usage})
    assert compute_recovery(fit_titan(peaks, 6, transform="binary")) > 0.8


@pytest.mark.parametrize("planted", [5, 10, 20, 40])
def test_titan_selects_planted_topic_count(planted):
    cells = fit_titan(cs.datasets.planted_topics(1000, planted, n_genes=1200, depth=400, rng=planted))
    curve = cells.uns["titan"]["selection"]
    assert curve["k"][curve["chosen"]].tolist() == [cells.obsm["X_titan"].shape[1]]
    assert abs(cells.obsm["X_titan"].shape[1] - planted) <= 0.2 * planted


def test_titan_explicit_candidates_match_direct_fit(cells, tmp_path):
    selected = fit_titan(cells, [2, 4, 5, 6, 7, 8, 9])
    curve = selected.uns["titan"]["selection"]
    assert curve["k"].tolist() == [2, 4, 5, 6, 7, 8, 9]
    assert curve["rpc"][1] == pytest.approx((curve["training_perplexity"][0] - curve["training_perplexity"][1]) / 2)
    assert_same(selected.obsm, fit_titan(cells, 4).obsm)
    assert_same(round_trip(selected, tmp_path), selected)


def test_titan_warns_on_pure_noise():
    noise = ad.AnnData(np.random.default_rng(0).poisson(0.3, (300, 400)))
    with pytest.warns(UserWarning, match="may be noise"):
        cs.tl.titan(noise)


@pytest.mark.parametrize(
    "options", [{"alpha": 50}, {"per": "cell"}, {"transform": None}, {"transform": "binary"}, {"sampler": "gibbs"}]
)
def test_titan_variants_recover_topics_and_project(cells, options, tmp_path):
    model = round_trip(fit_titan(cells, 4, **options), tmp_path)
    assert compute_recovery(model) > 0.9
    shuffled = cells[:, np.random.default_rng(0).permutation(cells.n_vars)]
    new = cs.tl.project(shuffled, model, "titan", copy=True)
    assert correlate_columns(new.obsm["X_titan"], model.obsm["X_titan"]).diagonal().min() >= 0.99
    assert np.exp(np.log(new.obs["titan_error"]).mean()) == pytest.approx(model.uns["titan"]["perplexity"], rel=0.02)
    alone = cs.tl.project(shuffled[5:8], model, "titan", copy=True)
    np.testing.assert_array_equal(alone.obsm["X_titan"], new.obsm["X_titan"][5:8])


def test_project_with_missing_genes_recovers_topics(cells):
    model = fit_titan(cells, 4)
    new = cs.tl.project(cells[:, ::3], model, "titan", min_overlap=0.3, copy=True)
    assert new.uns["titan"]["n_genes_matched"] == 134
    assert compute_recovery(new) > 0.9


def test_project_module_scores_match_scanpy():
    import scanpy as sc

    cells = cs.datasets.planted_topics(300, 4, n_genes=2000)
    model = fit_titan(cells, 4)
    from_counts = cs.tl.project(cells, model, "titan", method="module_score", copy=True)
    sc.pp.normalize_total(cells, target_sum=1e4)
    sc.pp.log1p(cells)
    cs.tl.project(cells, model, "titan", method="module_score")
    np.testing.assert_allclose(cells.obsm["X_titan"], from_counts.obsm["X_titan"], atol=1e-4)
    sc.tl.score_genes(cells, cs.get.top_genes(model, "titan")["Topic_2"].tolist())
    assert np.corrcoef(cells.obs["score"], cells.obsm["X_titan"][:, 1])[0, 1] > 0.98
    with pytest.raises(ValueError, match="no common baseline"):
        cs.tl.assign(cells, "titan")
    assert "titan_error" not in cells.obs
    with pytest.raises(TypeError, match=r"no argument 'metod'.*'method'"):
        cs.tl.project(cells, model, "titan", metod="module_score")


@pytest.mark.parametrize("storage", STORAGES)
def test_titan_is_independent_of_storage(cells, storage):
    assert_same(
        fit_titan(convert_storage(cells, storage), 4, n_top_genes=200).uns, fit_titan(cells, 4, n_top_genes=200).uns
    )


def test_titan_is_independent_of_threads_and_backend(tmp_path):
    dask_array = pytest.importorskip("dask.array")
    cells = cs.datasets.planted_topics(2100, 3, n_genes=4200, depth=100)
    cells.write_h5ad(tmp_path / "cells.h5ad")
    backed, lazy = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r"), cells.copy()
    lazy.X = dask_array.from_array(cells.X, chunks=(800, -1), asarray=False)
    serial = fit_titan(cells, 3, n_top_genes=500, n_jobs=1)
    for data in (cells, backed, lazy):
        cs.tl.titan(data, 3, n_top_genes=500, n_jobs=2)
        assert_same(data.obsm["X_titan"], serial.obsm["X_titan"])


def test_titan_masks_equal_subset(cells):
    rows, columns = np.arange(300) % 3 > 0, np.arange(400) % 5 > 0
    masked, subset = fit_titan(cells, 4, mask_obs=rows, mask_var=columns), fit_titan(cells[rows][:, columns], 4)
    assert np.isnan(masked.obsm["titan_theta"][~rows]).all()
    assert_same(masked.obsm["X_titan"][rows], subset.obsm["X_titan"])
    assert_same(masked.varm["titan"][columns], subset.varm["titan"])


def test_titan_reads_counts_layer_and_raw(cells):
    baseline = fit_titan(cells, 4)
    cells.raw = cells.copy()
    cells.layers["counts"], cells.X = cells.X, cells.X.log1p()
    assert_same(fit_titan(cells, 4).obsm, baseline.obsm)
    assert_same(fit_titan(cells[:, :50], 4, use_raw=True).varm["titan"], baseline.varm["titan"][:50])


@pytest.mark.parametrize("per", ["gene", "cell"])
def test_titan_clr_layer_is_not_transformed_twice(cells, per):
    baseline = fit_titan(cells, 4, per=per, n_top_genes=200)
    cs.pp.clr(cells, per=per)
    cells.X = cells.X.log1p()
    assert_same(fit_titan(cells, 4, layer="clr", n_top_genes=200).obsm["X_titan"], baseline.obsm["X_titan"])
    part = cells[:100, 100:]
    tokens = np.rint(10 * to_dense(part.layers["clr"])).sum()
    assert fit_titan(part, 4, layer="clr").uns["titan"]["n_tokens"] == tokens


def test_titan_empty_cells_get_uniform_proportions(cells):
    cells.X = to_dense(cells.X)
    cells.X[[0, 7]] = 0
    for call in (
        lambda: fit_titan(cells, 4),
        lambda: cs.tl.project(cells, fit_titan(cells[10:], 4), "titan", copy=True),
    ):
        with pytest.warns(UserWarning, match="2 of the 300 cells have no counts"):
            result = call()
        assert (result.obsm["X_titan"][[0, 7]] == 0).all()
        assert (result.obsm["titan_theta"][[0, 7]] == 0.25).all()
        assert compute_recovery(result[10:]) > 0.95


def test_titan_token_count_above_int32_does_not_overflow(cells):
    cells.X = cells.X * 2**17
    cs.tl.titan(cells, 4, transform=None)
    assert cells.uns["titan"]["n_tokens"] == cells.X.astype(np.int64).sum() > 2**33
    assert compute_recovery(cells) > 0.95


@pytest.mark.parametrize(
    "counts",
    [
        np.array([[1, 0, 2], [0, 3, 1], [4, 1, 0]]),
        np.ones((20, 8)),
        np.tile([1, 0, 5, 2], (30, 1)),
        np.random.default_rng(0).gamma(0.5, 30, (40, 60)),
        sparse.random_array((20, 130_000), density=0.01, random_state=0, format="csr").ceil(),
    ],
    ids=["3 cells", "constant", "identical cells", "fractional", "130,000 features"],
)
@pytest.mark.parametrize("gene_fraction", [0.75, 1])
def test_titan_degenerate_counts_give_finite_results(counts, gene_fraction):
    result = fit_titan(ad.AnnData(counts), 3, n_top_genes=int(np.ceil(gene_fraction * counts.shape[1])))
    for values in (*result.obsm.values(), *result.varm.values(), result.uns["titan"]["perplexity"]):
        assert np.isfinite(values).all()


def test_titan_invalid_input_raises_without_mutation(cells):
    cells.layers["asinh"], cells.layers["nan"], cells.layers["zero"] = (
        (cells.X / 5).arcsinh(),
        cells.X * np.nan,
        cells.X * 0,
    )
    cs.pp.clr(cells, flavor="stoeckius")
    before = cells.copy()
    for options, message in [
        ({"n_topics": 1}, "at least 2"),
        ({"n_topics": 301}, "only 300 cells"),
        ({"n_topics": 6, "n_top_genes": 5}, "only 5 genes"),
        ({"mask_var": np.arange(400) == 0}, "only 1 genes"),
        ({"layer": "zero"}, "only 0 genes"),
        ({"mask_obs": np.arange(300) < 5}, "needs 10 cells"),
        ({"layer": "asinh"}, "input_scale"),
        ({"layer": "nan"}, "NaN"),
        ({"layer": "clr"}, "signed"),
        ({"alpha": 0}, "prior count"),
        ({"transform": "log"}, "transform must be"),
        ({"sample_key": "sample"}, "needs spatial_key"),
        ({"spatial_key": "spatial"}, "not in .obsm"),
        ({"spatial_key": "spatial", "spatial_weight": 1}, "fraction of the tokens"),
    ]:
        with pytest.raises((ValueError, KeyError), match=message):
            cs.tl.titan(cells, **options)
    assert_same(cells, before)


@pytest.fixture
def section():
    """Return a grid with three stripes whose expression differences are too weak to classify single spots."""
    grid = np.indices((24, 24)).reshape(2, -1).T
    stripe = grid[:, 0] // 8
    rates = 0.3 + 0.25 * (np.arange(90) % 3 == stripe[:, None])
    return ad.AnnData(
        np.random.default_rng(0).poisson(rates), obsm={"spatial": grid, "true_weights": np.eye(3)[stripe]}
    )


def test_titan_spatial_improves_recovery_independently_of_unit(section, tmp_path):
    spatial, baseline = fit_titan(section, 3, spatial_key="spatial"), compute_recovery(fit_titan(section, 3))
    assert compute_recovery(spatial) > baseline + 0.05
    assert compute_recovery(fit_titan(section, 3, spatial_key="spatial", spatial_weight=0.1)) > baseline + 0.1
    assert_same(round_trip(spatial, tmp_path), spatial)
    section.obsm["spatial"] = section.obsm["spatial"] * 0.0137 + 5
    np.testing.assert_allclose(
        fit_titan(section, 3, spatial_key="spatial").obsm["titan_theta"], spatial.obsm["titan_theta"], atol=1e-3
    )


def test_titan_spatial_shuffled_expression_gives_no_regions(reference):
    from sklearn.metrics import adjusted_rand_score

    spots = ad.read_h5ad(reference / "data" / "her2_breast_st_H1.h5ad")
    spots.X = spots.X[np.random.default_rng(1).permutation(spots.n_obs)]
    largest = fit_titan(spots, 7, spatial_key="spatial").obsm["X_titan"].argmax(axis=1)
    assert adjusted_rand_score(spots.obs["region"], largest) < 0.1


def test_titan_spatial_regions_are_per_sample_and_not_genes(section):
    section.obs["slide"] = pd.Categorical(np.where(np.arange(576) % 24 < 12, "a", "b"))
    cs.tl.titan(section, 3, n_top_genes=60, spatial_key="spatial", n_regions=12, sample_key="slide")
    regions, loadings = (section.uns["titan"][name] for name in ("regions", "region_loadings"))
    assert len(regions) == len(loadings) == 24
    assert ((regions["y"] < 11.5) == (regions["sample"] == "a")).all()
    assert cs.get.top_genes(section, "titan", 100).isin(section.var_names).to_numpy().sum(axis=0)[0] == 60
    np.testing.assert_allclose(section.varm["titan"].sum(axis=0), 1, atol=1e-5)


def test_titan_spatial_selection_ignores_region_tokens(cells):
    cells.obsm["spatial"] = np.random.default_rng(0).random((300, 2))
    spatial, baseline = (fit_titan(cells, [3, 4, 5], spatial_key=key).uns["titan"] for key in ("spatial", None))
    assert_same(spatial["selection"], baseline["selection"])
