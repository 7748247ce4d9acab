import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse
from sklearn.metrics import average_precision_score

import cytostate as cs
from cohort_helpers import load_reference_simulation, score_recovery
from cytostate._numerics.matching import correlate_columns
from helpers import STORAGES, assert_same, convert_storage, round_trip

FAST_OPTIONS = {"n_shared": 2, "n_specific": 2, "n_runs": 6}


@pytest.fixture(scope="module")
def original():
    return cs.datasets.cohorts((600, 300, 200), 300, n_shared=2, module_size=30, rng=3)


@pytest.fixture
def cells(original):
    return original.copy()


@pytest.fixture(scope="module")
def fitted(original):
    return cs.tl.gmdf(original, "cohort", copy=True, **FAST_OPTIONS)


def assert_recovered(adata, min_specific=1.0):
    recovery = score_recovery(adata)
    assert recovery["shared_found"] == recovery["shared"], recovery
    assert recovery["specific_called_shared"] == 0, recovery
    assert recovery["specific_found"] >= min_specific * recovery["specific"], recovery
    assert np.isfinite(adata.obsm["X_gmdf"]).all()
    assert np.isfinite(adata.varm["gmdf_score"]).all()


def test_gmdf_recovers_simulated_programs_and_usages(fitted):
    assert_recovered(fitted)
    assert score_recovery(fitted)["surplus"] == 0
    entry, usages = fitted.uns["gmdf"], fitted.obsm["X_gmdf"]
    programs = entry["programs"]
    assert programs["component"].tolist() == entry["names"].tolist()
    assert np.flatnonzero(programs["baseline"]).tolist() == entry["baseline"].tolist() == [5]
    assert np.corrcoef(usages.T, fitted.obsm["true_usages"].T)[:6, 6:].max(axis=0).min() > 0.85
    for i, row in programs.dropna().iterrows():
        inside = (fitted.obs[row["context_key"]] == row["context_value"]).to_numpy()
        assert usages[inside, i].mean() > 5 * usages[~inside, i].mean()
        present = entry["presence"].query("component == @row.component and present")
        assert present["dataset"].tolist() == [row["context_value"]]


@pytest.mark.parametrize("unused", [0, 4])
def test_gmdf_recovers_nested_unequal_contexts(unused):
    adata = cs.datasets.cohorts((700, 150, 400, 100), 500, cancer_types=list("aabb"), rng=11)
    cs.tl.gmdf(adata, ["cancer_type", "cohort"], n_shared=3 + unused, n_specific=2, n_runs=12, sample_key="sample")
    assert_recovered(adata)


def test_gmdf_crossed_contexts_accept_per_context_settings():
    adata = cs.datasets.cohorts((250,) * 4, 400, n_shared=2, cancer_types=list("aabb"), n_specific=1, module_size=30)
    adata.obs["arm"] = np.where(adata.obs["cohort"].isin(["cohort_1", "cohort_3"]), "treated/high", "control")
    usage = np.random.default_rng(0).gamma(0.5, 4, adata.n_obs) * (adata.obs["arm"] != "control").to_numpy()
    genes = np.flatnonzero(~adata.varm["true_programs"].any(axis=1))[:30]
    counts = adata.X.toarray()
    counts[:, genes] += np.random.default_rng(1).poisson(usage[:, None], (adata.n_obs, 30))
    adata.X = counts
    settings = {"n_specific": {"cancer_type": 3, "arm": 2, "arm=control": 1}, "penalty": {"cancer_type": 1, "arm": 0.5}}
    cs.tl.gmdf(adata, ["cancer_type", "arm"], n_shared=3, n_runs=8, **settings)
    scopes = adata.uns["gmdf"]["programs"]["scope"]
    assert scopes[adata.varm["gmdf_score"][genes].mean(axis=0).argmax()] == "arm=treated/high"
    assert "partial" in set(scopes)  # a module of one cohort fits no context here
    assert adata.uns["gmdf"]["model"]["contexts"]["n_programs"].tolist() == [3, 3, 1, 2]
    assert_same(adata.uns["gmdf"], cs.tl.gmdf(adata, copy=True, **adata.uns["gmdf"]["params"]).uns["gmdf"])


@pytest.mark.parametrize(("name", "min_fraction"), [("sim_two_cohorts", 1), ("sim_nested", 7 / 8)])
def test_gmdf_recovers_reference_simulations(reference, name, min_fraction):
    adata, keys = load_reference_simulation(reference / f"expected/gmdf/{name}.npz")
    cs.tl.gmdf(adata, keys, n_shared=int((adata.uns["true_scopes"] == "shared").sum()))
    assert_recovered(adata, min_fraction)


def test_gmdf_kang_cell_types_shared_and_interferon_specific(reference):
    adata = ad.read_h5ad(reference / "data/kang_ifnb_4samples.h5ad")
    cs.tl.gmdf(adata, "condition", sample_key="sample")
    scores = cs.get.loadings(adata, "gmdf", scores=True).rename(lambda gene: gene.split("_")[0])
    scopes = adata.uns["gmdf"]["programs"].set_index("component")["scope"]
    by_type = cs.get.weights(adata, "gmdf").groupby(adata.obs["cell_type"], observed=True).mean()
    for gene, kind in {"CD79A": "B cells", "NKG7": "CD8 T cells", "FCGR3A": "FCGR3A+ Monocytes"}.items():
        assert scopes[program := scores.loc[gene].idxmax()] == "shared"
        assert by_type[program].idxmax() == kind
    for gene in ("ISG15", "IFIT1", "RSAD2", "CXCL10"):
        assert scopes[scores.loc[gene].idxmax()] == "condition=stim"


def test_gmdf_cd8_checkpoint_program_is_shared(reference, tmp_path):
    adata = ad.read_h5ad(reference / "data/gmdf_toy_cd8.h5ad")
    cs.tl.gmdf(adata, "patient")
    top = cs.get.top_genes(adata, "gmdf", 30)
    program = top.isin(["LAG3", "TIGIT", "CXCL13", "GZMB", "HAVCR2", "PDCD1"]).sum()
    assert program.max() >= 4
    assert adata.uns["gmdf"]["programs"]["scope"][program.argmax()] == "shared"
    assert_same(adata, round_trip(adata, tmp_path))


@pytest.mark.parametrize("storage", STORAGES)
def test_gmdf_is_invariant_to_storage_and_threads(original, fitted, storage):
    other = cs.tl.gmdf(convert_storage(original, storage), "cohort", copy=True, n_jobs=1, **FAST_OPTIONS)
    assert_same(other.uns, fitted.uns)
    assert_same(other.obsm, fitted.obsm)


def test_gmdf_backed_and_mudata_match_in_memory(cells, fitted, tmp_path):
    cells.write_h5ad(tmp_path / "cells.h5ad")
    backed = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    cs.tl.gmdf(backed, "cohort", **FAST_OPTIONS)
    backed.file.close()
    cells.layers["counts"] = cells.X.copy()
    sc.pp.normalize_total(cells)
    sc.pp.log1p(cells)
    both = mudata.MuData({"rna": cells, "other": ad.AnnData(np.ones((1, 1)))})
    cs.tl.gmdf(both, "cohort", mod="rna", **FAST_OPTIONS)
    assert both["rna"].uns["gmdf"]["input"] == ".layers['counts']"
    for other in (backed, both["rna"]):
        assert_same(other.obsm["X_gmdf"], fitted.obsm["X_gmdf"])


def test_gmdf_log_input_fits_and_projects_log_values(cells, original):
    sc.pp.normalize_total(cells, target_sum=1e3)
    sc.pp.log1p(cells, base=2)
    with pytest.raises(ValueError, match="log_input=True"):
        cs.tl.gmdf(original.copy(), "cohort", log_input=True)
    cs.tl.gmdf(cells, "cohort", log_input=True, **FAST_OPTIONS)
    assert_same(cs.tl.project(original, cells, "gmdf", copy=True).obsm["X_gmdf"], cells.obsm["X_gmdf"], atol=1e-3)
    assert_recovered(cells)
    assert_same(
        cs.tl.project(ad.AnnData(cells.X[:50], cells.obs[["cohort"]][:50], cells.var), cells, "gmdf", copy=True).obsm[
            "X_gmdf"
        ],
        cells.obsm["X_gmdf"][:50],
        atol=1e-4,
    )


@pytest.mark.parametrize("settings", [{"n_top_genes": 200}, {"gene_selection": "liger_union"}])
def test_gmdf_gene_selection_refits_loadings_on_all_genes(cells, settings):
    cs.tl.gmdf(cells, "cohort", **FAST_OPTIONS, **settings)
    selected = cells.uns["gmdf"]["model"]["selected"]
    assert len(selected) <= 220
    assert np.delete(cells.varm["gmdf"], selected, axis=0).any(axis=1).all()
    assert_recovered(cells)


def test_gmdf_masks_match_subset(cells):
    rows, columns = np.arange(cells.n_obs) % 5 > 0, np.arange(cells.n_vars) % 9 > 0
    subset = cs.tl.gmdf(cells[rows, columns], "cohort", copy=True, **FAST_OPTIONS)
    cs.tl.gmdf(cells, "cohort", mask_obs=rows, mask_var=columns, **FAST_OPTIONS)
    assert_same(cells.obsm["X_gmdf"][rows], subset.obsm["X_gmdf"])
    assert_same(cells.varm["gmdf"][columns], subset.varm["gmdf"])
    assert np.isnan(cells.obsm["X_gmdf"][~rows]).all()
    assert not cells.varm["gmdf"][~columns].any()


def test_gmdf_tolerates_degenerate_cells_genes_and_contexts(cells):
    counts, module_genes = cells.X.toarray(), cells.varm["true_programs"][:, 2] > 0
    counts[np.ix_(cells.obs["cohort"] != "cohort_1", module_genes)] = 0
    unused = np.flatnonzero(~cells.varm["true_programs"].any(axis=1))
    counts[:, unused[0]], counts[:, unused[1]], counts[7] = 0, 3, 0
    cells.X = sparse.csr_array(counts)
    cells.obs["cohort"] = cells.obs["cohort"].cat.add_categories(["unused", "few", "one"])
    cells.obs.loc[cells.obs_names[-5:], "cohort"] = ["few"] * 4 + ["one"]
    cs.tl.gmdf(cells, "cohort", **FAST_OPTIONS)
    assert_recovered(cells)
    assert not cells.obsm["X_gmdf"][7].any()
    presence = cells.uns["gmdf"]["presence"]
    assert not presence.isna().any().any()
    assert set(presence.query("not decided")["dataset"]) >= {"few", "one"}
    assert "unused" not in set(presence["dataset"])


def test_gmdf_finds_constitutive_context_program(cells):
    counts, genes = cells.X.toarray(), np.flatnonzero(~cells.varm["true_programs"].any(axis=1))[:40]
    on = (cells.obs["cohort"] == "cohort_2").to_numpy()
    counts[:, genes] = np.random.default_rng(0).poisson(on * counts.sum(axis=1) / 800, (40, len(on))).T
    cells.X = counts
    cs.tl.gmdf(cells, "cohort", **FAST_OPTIONS)
    program = cells.varm["gmdf_score"][genes].mean(axis=0).argmax()
    assert cells.uns["gmdf"]["programs"]["scope"][program] == "cohort=cohort_2"


def test_gmdf_noise_returns_only_baseline():
    adata = cs.datasets.cohorts((300, 200), 300, n_shared=0, n_specific=0)
    cs.tl.gmdf(adata, "cohort", n_shared=2, n_specific=2, n_runs=12)
    assert adata.uns["gmdf"]["names"].tolist() == ["Baseline"]


def test_project_gmdf_recovers_training_usages(fitted, original, tmp_path):
    model = round_trip(fitted, tmp_path)
    assert_same(model, fitted)
    shuffled = original[:, np.random.default_rng(0).permutation(original.n_vars)].copy()
    cs.tl.project(shuffled, model, "gmdf")
    np.testing.assert_allclose(shuffled.obsm["X_gmdf"], fitted.obsm["X_gmdf"], atol=1e-3)
    assert shuffled.obs["gmdf_error"].between(0.01, 0.9).all()
    few = cs.tl.project(original[595:605], model, "gmdf", copy=True)
    np.testing.assert_allclose(few.obsm["X_gmdf"], fitted.obsm["X_gmdf"][595:605], atol=1e-3)
    fewer_genes = cs.tl.project(original[:, :220], model, "gmdf", copy=True)
    assert np.corrcoef(fewer_genes.obsm["X_gmdf"].ravel(), fitted.obsm["X_gmdf"].ravel())[0, 1] > 0.97


@pytest.mark.parametrize("labels", [{"cohort": "new"}, {}])
def test_project_gmdf_new_cohort_recovers_all_usages(fitted, cells, labels):
    cells.obs = pd.DataFrame(labels, index=cells.obs_names)
    cs.tl.project(cells, fitted, "gmdf")
    assert correlate_columns(cells.obsm["X_gmdf"], fitted.obsm["X_gmdf"]).diagonal()[:2].min() > 0.97
    assert correlate_columns(cells.obsm["X_gmdf"], fitted.obsm["X_gmdf"]).diagonal()[2:5].min() > 0.9


def test_gmdf_gives_usage_to_expressing_cells_outside_the_scope(cells):
    module = cells.uns["true_scopes"].tolist().index("cohort=cohort_3")
    moved = np.argsort(cells.obsm["true_usages"][:, module])[-70]
    cells.obs.loc[cells.obs_names[moved], "cohort"] = "cohort_1"
    cs.tl.gmdf(cells, "cohort", **FAST_OPTIONS)
    usages = cells.obsm["X_gmdf"][:, cells.uns["gmdf"]["programs"]["scope"] == "cohort=cohort_3"][:, 0]
    assert usages[moved] > np.median(usages[cells.obs["cohort"] == "cohort_3"])


def test_gmdf_default_n_shared_recovers_more_programs_than_the_low_rank():
    adata = cs.datasets.cohorts((400, 400), 600, n_shared=14, n_specific=0, module_size=30, depth=1500)
    cs.tl.gmdf(adata, "cohort", n_specific=1, n_runs=10)
    assert_recovered(adata)
    assert score_recovery(adata)["surplus"] == 0


def test_gmdf_panc8_finds_rare_cell_types(reference):
    adata = ad.read_h5ad(reference / "validation/single_cell/panc8.h5ad")
    cs.tl.gmdf(adata, "tech")
    for name in ("delta", "gamma"):
        is_type = adata.obs["cell_type"] == name
        assert max(average_precision_score(is_type, usage) for usage in adata.obsm["X_gmdf"].T) > 0.8


def test_gmdf_many_small_datasets_report_only_true_shared_programs():
    adata = cs.datasets.cohorts((50,) * 40, 300, n_shared=3, n_specific=0, module_size=30)
    cs.tl.gmdf(adata, "cohort", n_specific=3, n_runs=10)
    assert adata.uns["gmdf"]["programs"].query("not baseline")["scope"].tolist() == ["shared"] * 3


def test_gmdf_paper_consensus_finds_all_reference_modules(reference):
    adata, keys = load_reference_simulation(reference / "expected/gmdf/sim_two_cohorts.npz")
    cs.tl.gmdf(adata, keys, consensus="paper", n_shared=4, n_specific=2)
    recovery = score_recovery(adata)
    assert (recovery["shared_found"], recovery["specific_found"]) == (3, 4)


def test_gmdf_paper_consensus_takes_scope_from_factors(cells):
    cs.tl.gmdf(cells, "cohort", consensus="paper", n_shared=3, n_specific=1, n_runs=8)
    entry, usages = cells.uns["gmdf"], cells.obsm["X_gmdf"].copy()
    assert_recovered(cells)
    assert not entry["programs"]["baseline"].any()
    assert set(entry["runs"]["n_factors"]) == {3}
    for i, value in entry["programs"]["context_value"].dropna().items():
        assert not usages[cells.obs["cohort"] != value, i].any()
    projected = cs.tl.project(ad.AnnData(cells.X, cells.obs[["cohort"]], cells.var), cells, "gmdf", copy=True)
    np.testing.assert_allclose(projected.obsm["X_gmdf"], usages, atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"context_keys": "cohrt"}, "Did you mean 'cohort'"),
        ({"context_keys": []}, "context_keys is empty"),
        ({"context_keys": "constant"}, "same value"),
        ({"context_keys": "number"}, "largest dataset"),
        ({"context_keys": "gappy"}, "missing for 1 obs"),
        ({"consensus": "median"}, "consensus must be"),
        ({"consensus": "paper", "n_runs": 2}, "n_runs must be"),
        ({"n_shared": 0}, "n_shared must be"),
        ({"n_shared": 400}, "Lower n_shared"),
        ({"n_specific": 900}, "the limit is 2,500"),
        ({"n_specific": {"sample": 1}}, "the contexts are"),
        ({"penalty": {"cohort=cohort_1": 1}}, "no entry for 'cohort=cohort_2'"),
        ({"penalty": -1}, "penalty must be"),
        ({"mask_var": np.arange(300) < 3}, "Only 3 genes"),
        ({"gene_selection": "liger_intersection", "liger_threshold": 5}, "Lower liger_threshold"),
        ({"layer": "negative"}, "negative values"),
    ],
)
def test_gmdf_invalid_input_raises_without_mutation(cells, arguments, message):
    cells.obs["constant"], cells.obs["number"] = "a", np.arange(cells.n_obs)
    cells.obs["gappy"] = cells.obs["cohort"].where(cells.obs["number"] > 0)
    cells.layers["negative"] = -cells.X
    before = cells.copy()
    with pytest.raises((ValueError, KeyError), match=message):
        cs.tl.gmdf(cells, **{"context_keys": "cohort"} | arguments)
    assert_same(cells, before)
