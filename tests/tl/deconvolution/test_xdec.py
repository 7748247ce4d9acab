import json

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import nnls

import cytostate as cs
from cytostate._numerics.matching import match_columns
from helpers import STORAGES, assert_same, convert_storage, round_trip, to_dense

VARIANTS = {
    "guided": {},
    "paper": {"flavor": "paper", "pairs": [("Type_1", "Type_2")], "anchors": True},
    "unknown": {"n_components": 5},
    "states": {"states": {"Type_1": 2}, "cell_sizes": {f"Type_{i}": i for i in range(1, 5)}},
    "reference_free": {"reference": None, "reference_key": None, "n_components": 4},
    "gene_quantiles": {"flavor": "paper", "quantile": "genes"},
    "sample_quantiles": {"flavor": "paper", "quantile": "samples", "normalize": False},
}


@pytest.fixture(scope="module")
def _mixtures():
    return cs.datasets.bulk_mixtures(n_samples=60, n_genes=600, rng=5)


@pytest.fixture
def bulk(_mixtures):
    return _mixtures[0].copy()


@pytest.fixture
def cells(_mixtures):
    return _mixtures[1].copy()


def run_xdec(bulk, cells, **options):
    defaults = {"reference": cells, "reference_key": "cell_type", "n_starts": 2, "n_bootstrap": 0}
    return cs.tl.xdec(bulk, copy=True, **defaults | options)


def compute_rmse(estimate, truth):
    return np.sqrt(np.mean((estimate - np.asarray(truth)) ** 2))


def solve_nnls(bulk, cells, key="cell_type"):
    profiles = cells.to_df()
    means = profiles.div(profiles.sum(axis=1), axis=0).groupby(cells.obs[key], observed=True).mean().to_numpy(float)
    abundances = np.array([nnls(means.T, sample)[0] for sample in to_dense(bulk.X).astype(float)])
    return abundances / abundances.sum(axis=1, keepdims=True)


def test_xdec_guided_names_and_recovers_classes(bulk, cells):
    result, truth = run_xdec(bulk, cells, n_bootstrap=100), bulk.obsm["true_proportions"]
    estimate = result.obsm["X_xdec"]
    assert result.uns["xdec"]["names"].tolist() == bulk.uns["true_types"].tolist()
    assert compute_rmse(estimate, truth) < min(0.01, compute_rmse(solve_nnls(bulk, cells), truth))
    np.testing.assert_allclose(estimate.sum(axis=1), 1, atol=1e-6)
    lower, upper = result.obsm["xdec_lower"], result.obsm["xdec_upper"]
    assert ((lower <= truth) & (truth <= upper)).all()
    assert result.uns["xdec"]["interval_kind"] == "empirical"
    means = cs.pp.pseudobulk(cells, "cell_type", equal_depth=True).to_df()
    for name, genes in cs.get.top_genes(result, "xdec", 10).items():
        assert (means[genes].idxmax() == name).all()


def test_xdec_platform_effect_raises_error_and_width_but_beats_nnls():
    bulk, cells = cs.datasets.bulk_mixtures(n_samples=60, rng=6)
    shifted = with_values(bulk, np.round(bulk.X * np.random.default_rng(0).lognormal(0, 0.7, bulk.n_vars)))
    clean, result = (run_xdec(data, cells, n_bootstrap=1) for data in (bulk, shifted))
    truth = bulk.obsm["true_proportions"]
    assert compute_rmse(result.obsm["X_xdec"], truth) < 0.5 * compute_rmse(solve_nnls(shifted, cells), truth)
    assert result.obs["xdec_error"].min() > 2 * clean.obs["xdec_error"].max()
    clean_width, width = (np.mean(data.obsm["xdec_upper"] - data.obsm["xdec_lower"]) for data in (clean, result))
    assert width > 1.2 * clean_width


def test_xdec_with_donor_effects_beats_nnls(bulk, cells):
    donors = np.random.default_rng(0).lognormal(0, 0.6, (3, bulk.n_vars))
    cohort, truth = (
        with_values(bulk, np.round(bulk.X * donors[np.arange(bulk.n_obs) % 3])),
        bulk.obsm["true_proportions"],
    )
    assert compute_rmse(run_xdec(cohort, cells).obsm["X_xdec"], truth) < 0.5 * compute_rmse(
        solve_nnls(cohort, cells), truth
    )


def test_xdec_additive_background_keeps_pure_samples_pure(cells):
    pure = cs.pp.pseudobulk(cells, "cell_type", equal_depth=True)
    arrays = with_values(pure, to_dense(pure.X) + 0.3 * np.median(to_dense(pure.X)))
    assert run_xdec(arrays, cells, input_scale="linear").obsm["X_xdec"].diagonal().min() > 0.95


def test_xdec_warns_on_mislabelled_reference_genes(bulk, cells):
    cells.var_names = np.roll(cells.var_names, 1)
    with pytest.warns(UserWarning, match="reference does not fit"):
        assert run_xdec(bulk, cells).obs["xdec_error"].min() > 0.9


def test_xdec_learns_missing_class_from_cohort(bulk, cells):
    result = run_xdec(bulk, cells[cells.obs["cell_type"] != "Type_4"], n_components=4)
    assert result.uns["xdec"]["names"].tolist() == ["Type_1", "Type_2", "Type_3", "Unknown_1"]
    assert compute_rmse(result.obsm["X_xdec"], bulk.obsm["true_proportions"]) < 0.04


def test_xdec_with_learned_profile_projects_class_absent_from_cohort():
    bulk, cells = cs.datasets.bulk_mixtures(n_samples=30, n_types=5)
    cohort, _ = cs.datasets.bulk_mixtures(cells[cells.obs["cell_type"] != "Type_1"], n_samples=30)
    result = run_xdec(cohort, cells[cells.obs["cell_type"] != "Type_5"], n_components=5)
    assert result.obsm["X_xdec"][:, 0].max() < 0.02
    cs.tl.project(bulk, result, "xdec")
    assert compute_rmse(bulk.obsm["X_xdec"], bulk.obsm["true_proportions"]) < 0.1


def test_xdec_estimates_unknown_content_of_one_sample(bulk, cells):
    index = bulk.obsm["true_proportions"][:, 3].argmax()
    result = run_xdec(bulk[index], cells[cells.obs["cell_type"] != "Type_4"], n_components=4)
    assert result.obsm["X_xdec"][0, 3] == pytest.approx(bulk.obsm["true_proportions"][index, 3], abs=0.2)


@pytest.mark.parametrize("n_samples", [1, 60])
def test_xdec_unknown_content_is_near_zero_for_complete_reference(bulk, cells, n_samples):
    assert run_xdec(bulk[:n_samples], cells, n_components=5).obsm["X_xdec"][:, 4].mean() < 0.05


def test_xdec_unknown_content_with_tpm_signature_counts_all_genes():
    rng = np.random.default_rng(0)
    profiles = np.tile(rng.lognormal(0, 1.5, 6000), (4, 1))
    profiles[:, :90] *= np.where(np.arange(90) // 30 == np.arange(4)[:, None], 1, 0.002)
    profiles *= 1e6 / profiles.sum(axis=1, keepdims=True)
    truth = rng.dirichlet([2, 2, 2, 6], 5)
    tumours = ad.AnnData(truth @ profiles)
    signature = pd.DataFrame(profiles[:3, :90], list("abc"), tumours.var_names[:90])
    with pytest.warns(UserWarning, match="taken to be in TPM"):
        cs.tl.xdec(tumours, 4, reference=signature)
    assert compute_rmse(tumours.obsm["X_xdec"], truth) < 0.03


def test_xdec_states_split_class_without_changing_totals(bulk, cells):
    cells.obs["cell_type"] = cells.obs["cell_type"].astype(str).replace({"Type_3": "Z/z", "Type_4": "Z/z"})
    result, truth = run_xdec(bulk, cells, states={"Z/z": 2}), bulk.obsm["true_proportions"]
    estimate = result.obsm["X_xdec"]
    assert result.uns["xdec"]["names"].tolist() == ["Type_1", "Type_2", "Z/z_1", "Z/z_2"]
    totals = np.column_stack([estimate[:, :2], estimate[:, 2:].sum(axis=1)])
    np.testing.assert_allclose(totals, run_xdec(bulk, cells).obsm["X_xdec"], atol=1e-6)
    assert compute_rmse(estimate[:, match_columns(truth, estimate)[0]], truth) < 0.04


def test_xdec_signature_table_matches_anndata_and_keeps_its_unit(bulk, cells):
    signature = cells.to_df().groupby(cells.obs["cell_type"], observed=True).mean() * 123.4
    options = {"reference_key": None}
    result = run_xdec(bulk, signature, **options)
    assert result.uns["xdec"]["names"].tolist() == bulk.uns["true_types"].tolist()
    normalized = run_xdec(bulk, signature, normalize=True, **options)
    assert compute_rmse(normalized.obsm["X_xdec"], bulk.obsm["true_cell_fractions"]) < 0.02
    expected = run_xdec(bulk, signature, normalize=True, cell_sizes=signature.sum(axis=1), **options)
    np.testing.assert_allclose(result.obsm["X_xdec"], expected.obsm["X_xdec"], atol=1e-5)
    assert_same(
        run_xdec(bulk, ad.AnnData(signature.rename(index=str)), **options).obsm["X_xdec"], result.obsm["X_xdec"]
    )


def test_xdec_cell_sizes_give_cell_fractions(cells):
    cells.X = to_dense(cells.X) * np.where(cells.obs["cell_type"] == "Type_1", 4, 1)[:, None]
    bulk, cells = cs.datasets.bulk_mixtures(cells, n_samples=20)
    sizes = cells.to_df().sum(axis=1).groupby(cells.obs["cell_type"], observed=True).mean()
    result, truth = run_xdec(bulk, cells, cell_sizes=sizes.to_dict()), bulk.obsm["true_cell_fractions"]
    assert compute_rmse(result.obsm["X_xdec"], truth) < 0.5 * compute_rmse(run_xdec(bulk, cells).obsm["X_xdec"], truth)
    np.testing.assert_allclose(run_xdec(bulk, cells, normalize=False).obsm["X_xdec"], result.obsm["X_xdec"], atol=1e-5)
    unnormalized = run_xdec(bulk, cells, cell_sizes=sizes, normalize=False)
    np.testing.assert_allclose(unnormalized.obsm["X_xdec"], result.obsm["X_xdec"], atol=1e-5)


def test_xdec_rounded_signature_warns_unless_its_scale_is_declared(bulk, cells):
    signature = (cells.to_df().groupby(cells.obs["cell_type"], observed=True).mean() * 1000).round()
    with pytest.warns(UserWarning, match="reference_scale='linear'"):
        run_xdec(bulk, signature, reference_key=None)
    result = run_xdec(bulk, signature, reference_key=None, reference_scale="linear")
    expected = run_xdec(bulk, signature * 1.234, reference_key=None)
    np.testing.assert_allclose(result.obsm["X_xdec"], expected.obsm["X_xdec"], atol=1e-5)


def test_xdec_leaves_out_signature_genes_with_missing_values(bulk, cells):
    signature = cells.to_df().groupby(cells.obs["cell_type"], observed=True).mean() * 123.4
    expected = run_xdec(bulk, signature.iloc[:, 1:], reference_key=None)
    signature.iloc[2, 0] = np.nan
    with pytest.warns(UserWarning, match="reference has NaN"):
        assert_same(run_xdec(bulk, signature, reference_key=None).obsm["X_xdec"], expected.obsm["X_xdec"])


def test_xdec_panel_of_bulk_genes_gives_fractions_of_all_rna(bulk, cells):
    means = cs.pp.pseudobulk(cells, "cell_type", equal_depth=True).to_df()
    panel = (means.iloc[0] / (means.sum() + 1)).rank(pct=True) > 0.6  # rich in markers of the first class
    assert compute_rmse(run_xdec(bulk[:, panel.to_numpy()], cells).obsm["X_xdec"], bulk.obsm["true_proportions"]) < 0.03


def test_xdec_leaves_out_genes_with_missing_values(bulk, cells):
    expected = run_xdec(bulk[:, 3:], cells)
    bulk.X[[0, 5, 9], [0, 1, 2]] = np.nan
    with pytest.warns(UserWarning, match="NaN in 3 of 600 genes"):
        result = run_xdec(bulk, cells)
    np.testing.assert_allclose(result.obsm["X_xdec"], expected.obsm["X_xdec"], atol=1e-6)
    with pytest.warns(UserWarning, match="NaN in 3 of 600 genes"):
        cs.tl.project(bulk, result, "xdec")
    raw_query = ad.AnnData(np.ones((bulk.n_obs, 1)), raw=bulk.copy())
    with pytest.warns(UserWarning, match="NaN in 3 of 600 genes"):
        cs.tl.project(raw_query, result, "xdec", use_raw=True)
    assert_same(raw_query.obsm["X_xdec"], bulk.obsm["X_xdec"])
    np.testing.assert_allclose(bulk.obsm["X_xdec"], expected.obsm["X_xdec"], atol=1e-6)


def test_xdec_paper_flavor_labels_components(bulk, cells):
    result = run_xdec(bulk, cells, **VARIANTS["paper"], n_markers=10, extra_genes=["GENE_1", "gene_2"])
    assert result.uns["xdec"]["names"].tolist() == bulk.uns["true_types"].tolist()
    assert compute_rmse(result.obsm["X_xdec"], bulk.obsm["true_proportions"]) < 0.08
    assert result.var["xdec_informative"].iloc[:2].all()
    assert result.var["xdec_informative"].sum() <= 102


def test_xdec_selects_number_of_unknown_components(bulk, cells):
    result = run_xdec(bulk, cells[cells.obs["cell_type"] != "Type_4"], n_components=[3, 4, 5], n_top_genes=200)
    assert result.uns["xdec"]["selection"].query("chosen")["k"].tolist() == [4]


def test_xdec_reference_free_selects_largest_stable_number(bulk):
    cs.tl.xdec(bulk, [2, 3, 4, 7], n_top_genes=300, n_bootstrap=0)
    assert bulk.uns["xdec"]["selection"].query("chosen")["k"].tolist() == [4]
    assert bulk.var["xdec_informative"].sum() == 300
    assert match_columns(bulk.obsm["true_proportions"], bulk.obsm["X_xdec"])[1].min() > 0.95


def test_xdec_error_flags_contaminated_sample(bulk, cells):
    bulk.X[7] = 0.7 * bulk.X[7] + 0.3 * np.random.default_rng(0).permutation(bulk.X[7])
    error = run_xdec(bulk, cells).obs["xdec_error"].to_numpy()
    assert error[7] > 2 * np.delete(error, 7).max()


def test_xdec_accepts_one_sample_and_one_profile_per_class(bulk, cells):
    result = run_xdec(bulk[:1], cs.pp.pseudobulk(cells, "cell_type"))
    assert compute_rmse(result.obsm["X_xdec"], bulk.obsm["true_proportions"][:1]) < 0.03


@pytest.mark.parametrize("variant", VARIANTS)
def test_xdec_saved_model_reproduces_training_proportions(bulk, cells, tmp_path, variant):
    result = run_xdec(bulk, cells, **VARIANTS[variant], n_bootstrap=5)
    saved = round_trip(result, tmp_path)
    assert_same(saved, result)
    shuffled = bulk[:, np.random.default_rng(0).permutation(bulk.n_vars)]
    for rows in (slice(None), slice(3, 4)):
        projected = cs.tl.project(shuffled[rows], saved, "xdec", copy=True)
        np.testing.assert_allclose(projected.obsm["X_xdec"], result.obsm["X_xdec"][rows], atol=1e-3)
        np.testing.assert_allclose(projected.obs["xdec_error"], result.obs["xdec_error"][rows], atol=1e-3)
    partial = cs.tl.project(shuffled[:, :500], saved, "xdec", copy=True)
    assert match_columns(partial.obsm["X_xdec"], result.obsm["X_xdec"])[1].min() > 0.98


@pytest.mark.parametrize("variant", ["guided", "paper", "reference_free"])
def test_xdec_is_invariant_to_storage_threads_and_unit(bulk, cells, variant):
    bulk.X = np.round(bulk.X / 10)
    options = VARIANTS[variant] | {"n_bootstrap": 5}
    expected = run_xdec(bulk, cells, **options, n_jobs=1)
    for storage in STORAGES:
        result = run_xdec(convert_storage(bulk, storage), convert_storage(cells, storage), **options, n_jobs=2)
        assert_same(result.obsm, expected.obsm, atol=1e-6)
    for unit in (1e-6, 1e6):
        scaled = ad.AnnData(bulk.X.astype(float) * unit, var=bulk.var)
        for normalize in (True, False):
            estimate, unscaled = (
                run_xdec(side, cells, **options | {"normalize": normalize, "input_scale": "linear"})
                for side in (scaled, bulk)
            )
            np.testing.assert_allclose(estimate.obsm["X_xdec"], unscaled.obsm["X_xdec"], atol=1e-4)


def test_xdec_honours_masks_symbols_and_layers_of_mudata(bulk, cells):
    import mudata

    samples, genes = np.arange(bulk.n_obs) >= 10, np.arange(bulk.n_vars) % 5 > 0
    expected = run_xdec(bulk[samples, genes], cells)
    cells = cells[:, ::-1].copy()
    for side in (bulk, cells):
        side.layers["counts"], side.X = side.X.copy(), np.log1p(to_dense(side.X))
    bulk.var["symbol"], bulk.var_names = bulk.var_names.str.upper(), [f"id{i}" for i in range(bulk.n_vars)]
    result = run_xdec(mudata.MuData({"rna": bulk}), cells, mask_obs=samples, mask_var=genes, gene_symbols="symbol")[
        "rna"
    ]
    np.testing.assert_allclose(result.obsm["X_xdec"][samples], expected.obsm["X_xdec"], atol=1e-6)
    np.testing.assert_allclose(result.varm["xdec"][genes], expected.varm["xdec"], rtol=1e-4, atol=1e-3)
    assert np.isnan(result.obsm["X_xdec"][~samples]).all()
    assert not result.varm["xdec"][~genes].any()


def with_values(data, values):
    return ad.AnnData(values, data.obs, data.var)


def make_collinear_reference(cells):
    pure = cs.pp.pseudobulk(cells, "cell_type")
    pure.X[1] = 2 * pure.X[0]
    return pure


REFERENCE_FREE = VARIANTS["reference_free"]
INVALID_INPUTS = {
    "input_scale": lambda b, c: (with_values(b, np.arcsinh(b.X / 5)), c, {}),
    "In the reference.*negative": lambda b, c: (b, with_values(c, -c.X), {}),
    "negative": lambda b, c: (with_values(b, b.X - 5), c, {}),
    "NaN in 600.*'sample_1'": lambda b, c: (with_values(b, np.vstack([b.X[:1] * np.nan, b.X[1:]])), c, {}),
    "lacks 'Type_3', 'Type_4'": lambda b, c: (b, c, {"cell_sizes": {"Type_1": 1, "Type_2": 2, "Type_3": 0}}),
    "3 states are not identifiable": lambda b, c: (
        with_values(b, np.tile(b.X[0], (60, 1))),
        c,
        {"states": {"Type_1": 3}},
    ),
    "'sample_1'.*zero in all": lambda b, c: (with_values(b, b.X * (np.arange(60) > 0)[:, None]), c, {}),
    "Only 0 of the 600.*'gene_1'.*'0'": lambda b, c: (ad.AnnData(b.X), c, {}),
    "transposed": lambda b, c: (b, c.T, {}),
    "'Type_1', 'Type_2' are not identifiable": lambda b, c: (b, make_collinear_reference(c), {}),
    "vary in 0 dimensions": lambda b, c: (with_values(b, np.tile(b.X[0], (60, 1))), c, REFERENCE_FREE),
    "Use n_components=3": lambda b, c: (with_values(b, np.tile(b.X[:3], (20, 1))), c, REFERENCE_FREE),
    "only 3 samples": lambda b, c: (b[:3].copy(), c, REFERENCE_FREE),
    "only 1 genes": lambda b, c: (b[:, :1].copy(), c, REFERENCE_FREE),
    "fewer than the 4 classes": lambda b, c: (b, c, {"n_components": 3}),
    "Did you mean": lambda b, c: (b, c, {"states": {"Type1": 2}}),
    "reference_key": lambda b, c: (b, c, {"reference_key": None}),
    "flavor='paper'": lambda b, c: (b, c, {"quantile": "genes"}),
    "Lower pool_size": lambda b, c: (b, c, {"flavor": "paper", "pool_size": 60}),
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_xdec_raises_on_invalid_input_without_writing(bulk, cells, message):
    bulk, cells, options = INVALID_INPUTS[message](bulk, cells)
    before = bulk.copy()
    with pytest.raises((ValueError, KeyError), match=message):
        cs.tl.xdec(bulk, **{"reference": cells, "reference_key": "cell_type"} | options)
    assert_same(bulk, before)


def test_xdec_paper_flavor_matches_edec_on_tcga(reference):
    tcga = ad.read_h5ad(reference / "data/xdec_tcga_brca_323.h5ad")
    expected = np.load(reference / "expected/xdec/tcga_stage1.npz")
    cs.tl.xdec(tcga, 9, flavor="paper", quantile="genes", n_starts=2, n_bootstrap=0)
    matches, _ = match_columns(expected["P"], tcga.obsm["X_xdec"])
    assert tcga.uns["xdec"]["rss"] == pytest.approx(expected["rss"], rel=1e-7)
    assert tcga.uns["xdec"]["n_agreeing_starts"] == 2
    np.testing.assert_allclose(tcga.obsm["X_xdec"][:, matches], expected["P"], atol=1e-3)
    np.testing.assert_allclose(tcga.varm["xdec"][:, matches].T, expected["M"], atol=1e-3)


def test_xdec_recovers_real_tissue_mixtures(reference):
    arrays = ad.read_h5ad(reference / "data/xdec_liver_brain_lung.h5ad")
    mixed, pure = arrays[arrays.obs["pure"] == "mixture"], arrays[arrays.obs["pure"] != "mixture"]
    truth = mixed.obs[["brain", "liver", "lung"]]
    guided = run_xdec(mixed, pure, reference_key="pure")
    assert compute_rmse(guided.obsm["X_xdec"], truth) <= min(0.07, compute_rmse(solve_nnls(mixed, pure, "pure"), truth))
    paper = run_xdec(mixed, pure, reference_key="pure", flavor="paper", n_markers=25, max_pvalue=1e-4)
    assert compute_rmse(paper.obsm["X_xdec"], truth) <= 0.065


@pytest.mark.parametrize(("name", "max_rmse"), [("segerstolpe_baron", 0.051), ("newman_pbmc_lm22", 0.124)])
def test_xdec_real_cohort_beats_dwls(reference, name, max_rmse):
    directory = reference / "validation/deconvolution"
    case = json.loads((directory / "cases.json").read_text())[name]
    samples, cells = (ad.read_h5ad(directory / case[side]) for side in ("bulk", "reference"))
    weights = cs.get.weights(run_xdec(samples, cells), "xdec")
    estimate = pd.DataFrame({group: weights[members].sum(axis=1) for group, members in case["groups"].items()})
    estimate, truth = (
        table.div(table.sum(axis=1), axis=0) for table in (estimate, samples.obsm["truth"][list(estimate)])
    )
    assert compute_rmse(estimate.to_numpy(), truth) < max_rmse


def test_xdec_recovers_real_rna_mixtures(reference):
    wells = ad.read_h5ad(reference / "data/rnamix_celseq2.h5ad")
    truth = wells.obs[["H1975_prop", "H2228_prop", "HCC827_prop"]]
    wells.obs["cell_type"] = pd.Categorical(truth.idxmax(axis=1))
    pure = (truth.max(axis=1) == 1).to_numpy()
    assert compute_rmse(run_xdec(wells[~pure], wells[pure]).obsm["X_xdec"], truth[~pure]) <= 0.07
