import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest
from scipy.stats import fisher_exact

import cytostate as cs
from fits import METHODS, get_fitted_data
from helpers import assert_same, round_trip


def make_top_gene_sets(data, key):
    top = cs.get.top_genes(data, key, 20)
    return {f"set/{i}": top[name].tolist() for i, name in enumerate(top)}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("suffix", ["h5ad", "zarr", "h5mu"])
def test_component_tools_round_trip_through_files(method, suffix, tmp_path):
    data = get_fitted_data(method, masked=True)
    data = round_trip(mudata.MuData({"rna": data}) if suffix == "h5mu" else data, tmp_path, suffix)
    cs.tl.assign(data, method)
    cs.tl.to_obs(data, method)
    cs.tl.enrich(data, method, make_top_gene_sets(data, method))
    cs.tl.annotate(data, method, sample_key="half")
    cs.tl.rename(data, method)
    cs.tl.rename(data, method, {1: "T/NK"})
    if suffix == "h5ad":
        cs.tl.stability(data, method, n_runs=1)
    cs.tl.project(data, data, method, key_added="again")
    assert_same(round_trip(data, tmp_path, suffix), data)

    adata, weights = data["rna"] if suffix == "h5mu" else data, cs.get.weights(data, method)
    assert list(weights.columns[:2]) == ["set/0", "T/NK"]
    assert list(adata.obs[method].cat.categories) == [*weights, "uncommitted", "excluded"]
    assert (adata.obs[method] == "excluded").equals(weights["T/NK"].isna())
    assert_same(adata.obs[f"{method}_T_NK"], weights["T/NK"])
    for tool in ("enrich", "annotate"):
        assert list(pd.unique(adata.uns[f"{method}_{tool}"]["table"]["component"])) == list(weights)


def test_assign_applies_threshold_and_skips_baseline():
    data = get_fitted_data("xdec")
    cs.tl.assign(data, "xdec", threshold=0.8)
    weights = cs.get.weights(data, "xdec")
    assert_same(data.obs["xdec"], weights.idxmax(axis=1).where(weights.max(axis=1) > 0.8, "uncommitted"))
    data.uns["xdec"]["baseline"] = np.array([0])
    cs.tl.assign(data, "xdec", threshold=0)
    assert weights.columns[0] not in set(data.obs["xdec"])


@pytest.mark.parametrize("names", [["a"] * 6, ["a"], {"Topic_1": "excluded"}, {"Topic_9": "x"}, None])
def test_rename_invalid_names_raise_without_mutation(names):
    data = get_fitted_data("titan")
    with pytest.raises((ValueError, KeyError)):
        cs.tl.rename(data, "titan", names)
    assert_same(data, get_fitted_data("titan"))


def test_rename_on_view_does_not_mutate_parent():
    data = get_fitted_data("aanet")
    view = data[:50]
    cs.tl.rename(view, "aanet", list("abcd"))
    assert "a" in view.uns["aanet"]["names"]
    assert_same(data, get_fitted_data("aanet"))


def add_derived_results(data, a, b, c):
    cs.tl.assign(data, "xdec", threshold=0)
    cs.tl.to_obs(data, "xdec")
    cs.tl.simplex_map(data, "xdec", [a, b, c])
    cs.tl.xdec_expression(data, "xdec")
    cs.tl.decouple(data, a, f"xdec:{b}")
    cs.tl.dremi(data, a, [f"xdec:{b}", "NKG7"])
    cs.tl.bin_cells(data, "xdec", [a, b])
    cs.tl.smooth_labels(data, "xdec_simplex_map", n_neighbors=5)
    cs.tl.markers(data, "xdec", sample_key="half")
    keys = [a, f"xdec_{b}", f"xdec_bin_cells={a}"]
    cs.tl.associate(data, keys, ["half", c], sample_key=None)
    cs.tl.survival(data, keys, time="time", event="dead")
    cs.tl.response(data, keys, "dead", cv=2)
    return data


@pytest.mark.filterwarnings("ignore:Could not compare")
def test_rename_commutes_with_derived_results():
    data = get_fitted_data("xdec")
    data.obs["time"], data.obs["dead"] = np.arange(data.n_obs) + 1, np.arange(data.n_obs) % 3 > 0
    old, new = data.uns["xdec"]["names"].tolist(), ["T/NK", "b", "c", "d"]
    first = add_derived_results(cs.tl.rename(data, "xdec", new, copy=True), *new[:3])
    later = cs.tl.rename(add_derived_results(data, *old[:3]), "xdec", new, copy=True)
    assert_same(*(data.obs.filter(regex="(?<!_run_id)$") for data in (later, first)))
    for key in first.uns:
        assert_same(*({**data.uns[key], "tie": None, "run_id": None} for data in (later, first)))
    cs.tl.rename(later, "xdec", {"T/NK": "NKG7"})  # also a gene
    assert cs.pl.decoupling(later).get_xlabel() == "xdec:NKG7"


def test_enrich_on_marker_table_uses_upregulated_genes():
    data = get_fitted_data("aanet")
    cs.tl.archetype_markers(data)
    table = data.uns["aanet_archetype_markers"]["table"].query("component == 'Archetype_1' and fdr < 0.05")
    sets = {"up": table["gene"][table["score"] > 0], "down": table["gene"][table["score"] < 0]}
    cs.tl.enrich(data, "aanet_archetype_markers", sets, n_genes=1000, key_added="enriched")
    actual = data.uns["enriched"]["table"].query("component == 'Archetype_1'")
    assert dict(zip(actual["gene_set"], actual["overlap"], strict=True)) == {"up": len(sets["up"]), "down": 0}


def test_enrich_on_small_program_ignores_zero_scores():
    data = get_fitted_data("titan")
    genes = data.var_names
    programs = pd.DataFrame({"a": genes.isin(genes[100:110]), "b": genes.isin(genes[200:210])}, genes, dtype=float)
    cs.tl.from_loadings(data, programs, key_added="p")
    cs.tl.enrich(data, "p", {"first": genes[:20]})
    assert data.uns["p_enrich"]["table"][["overlap", "n_top"]].to_numpy().tolist() == [[0, 10], [0, 10]]
    assert set(cs.get.top_genes(data, "p")["a"].dropna()) == set(genes[100:110])
    assert cs.tl.compare({"p": (data, "p")}, metric="overlap").similarity.to_numpy().tolist() == [[1, 0], [0, 1]]


def test_enrich_matches_fisher_exact_test():
    data = get_fitted_data("titan")
    genes, top = cs.get.loadings(data, "titan").index, cs.get.top_genes(data, "titan")
    members = [*top["Topic_1"][:7], *genes[::20]]
    long = pd.DataFrame({"source": "s", "target": [*members, *members[:3], "ABSENT"], "weight": 1})
    cs.tl.enrich(data, "titan", long)
    for row in data.uns["titan_enrich"]["table"].itertuples():
        counts = pd.crosstab(genes.isin(top[row.component]), genes.isin(members))
        assert row.pvalue == pytest.approx(fisher_exact(counts, alternative="greater").pvalue, rel=1e-9)
        assert set(filter(None, row.genes.split(","))) == set(members) & set(top[row.component])


@pytest.mark.parametrize(("overlap", "pvalue"), [(0, 1), (5, 0.32033968515177), (20, 1.4865138169465e-10)])
def test_enrich_with_n_background_matches_r(overlap, pvalue):
    data = get_fitted_data("titan")
    ranked = cs.get.top_genes(data, "titan", 60)["Topic_1"].tolist()
    targets = [*ranked[:overlap], *ranked[50:], *(f"other{i}" for i in range(1490 - overlap))]
    cs.tl.enrich(data, "titan", {"TF": targets}, n_background=20_000)
    assert data.uns["titan_enrich"]["table"]["pvalue"].iloc[0] == pytest.approx(pvalue, rel=1e-11)


def test_enrich_raises_on_unmatched_gene_names():
    with pytest.raises(ValueError, match=r"No gene set has 3 genes.*ENSG1.*gene_symbols"):
        cs.tl.enrich(get_fitted_data("titan"), "titan", {"s": ["ENSG1", "ENSG2", "ENSG3"]})


def test_annotate_flags_only_planted_artefacts():
    rng = np.random.default_rng(0)
    categories = {
        "mitochondrial": [f"mt-Nd{i}" for i in range(8)],
        "ribosomal": [f"RPL{i}" for i in range(3, 11)],
        "stress": ["FOS", "FOSB", "JUN", "JUNB", "EGR1", "HSPA1A", "DUSP1", "ATF3"],
        "cell_cycle": ["MKI67", "TOP2A", "CDK1", "CCNB1", "UBE2C", "BIRC5", "TYMS", "PCNA"],
        "one_sample": [f"a{i}" for i in range(8)],
        "depth": [f"b{i}" for i in range(8)],
        "": [f"RPS6KA{i}" for i in range(8)],
    }
    genes = [gene for members in categories.values() for gene in members] + [f"g{i}" for i in range(400)]
    programs = pd.DataFrame(
        {f"p{i}": pd.Index(genes).isin(members) for i, members in enumerate(categories.values())}, genes
    )
    usage, sample = rng.gamma(1, 3, (600, 7)), rng.integers(4, size=600)
    usage[:, 4] *= sample == 2
    data = ad.AnnData(rng.poisson(1 + usage @ programs.T.to_numpy()).astype("f4"), var=pd.DataFrame(index=genes))
    data.obs["sample"], data.obs["total_counts"] = sample, 1000 * np.exp(usage[:, 5] / 3)
    cs.tl.from_loadings(data, programs.astype(float), key_added="p")
    cs.tl.annotate(data, "p", sample_key="sample", n_genes=8)
    table = data.uns["p_annotate"]["table"]
    assert table["flags"].tolist() == list(categories)
    assert table["top_sample"][4] == "2"


@pytest.mark.parametrize("metric", ["cosine", "overlap", "correlation"])
def test_compare_matches_permuted_copy(metric):
    data = get_fitted_data("titan")
    loadings = cs.get.loadings(data, "titan")
    other = data[::-2].copy()
    cs.tl.from_loadings(other, loadings.iloc[::-1, ::-1], key_added="copy")
    actual = cs.tl.compare({"a": (data, "titan"), "b": (other, "copy")}, metric=metric)
    assert actual.matches["component"].equals(actual.matches["other_component"])
    assert actual.matches["mutual"].all()
    assert (actual.groups["n_results"] == 2).all()
    assert actual.matches["n_shared"][0] == (other.n_obs if metric == "correlation" else len(loadings))


def test_stability_separates_planted_components_from_noise():
    planted = cs.datasets.tumours(2, 300, patient_effect=0, n_genes=400)
    noise = ad.AnnData(np.random.default_rng(0).poisson(1, planted.shape).astype("f4"))
    for data in (planted, noise):
        cs.tl.titan(data, 5)
        cs.tl.stability(data, "titan", n_runs=3)
    assert planted.uns["titan_stability"]["table"]["weights_correlation"].median() > 0.9
    assert noise.uns["titan_stability"]["table"]["recovered"].mean() < 0.3
    assert set(noise.uns) == {"titan", "titan_stability"}


def test_stability_requires_unstored_reference_argument():
    bulk, cells = cs.datasets.bulk_mixtures()
    cs.tl.xdec(bulk, reference=cells, reference_key="cell_type")
    with pytest.raises(ValueError, match="'reference', which a result does not store"):
        cs.tl.stability(bulk, "xdec")
    cs.tl.stability(bulk, "xdec", n_runs=1, reference=cells)
    assert bulk.uns["xdec_stability"]["table"]["recovered"].all()


def test_rename_names_interferon_response_for_titan_and_gmdf(reference):
    data = ad.read_h5ad(reference / "data/kang_ifnb_2k.h5ad")
    cs.tl.titan(data, 10)
    cs.tl.gmdf(data, "condition")
    for key in ("titan", "gmdf"):
        cs.tl.enrich(data, key, reference / "data/hallmark.gmt")
        cs.tl.rename(data, key)
    matches = cs.tl.compare({key: (data, key) for key in ("titan", "gmdf")}).matches
    # The response of monocytes and that of lymphocytes may be two topics.
    interferon = matches[matches["component"].str.contains("INTERFERON")]
    assert set(interferon["label"]) == {"titan", "gmdf"}
    assert interferon["other_component"].str.contains("INTERFERON").all()
    assert interferon["mutual"].any()


def test_to_obs_columns_pass_spatialdata_validation_after_rename():
    models = pytest.importorskip("spatialdata.models")
    data = get_fitted_data("xdec")
    cs.tl.to_obs(data, "xdec")
    cs.tl.rename(data, "xdec", ["B cell", "CD4+ T", "CD4- T", "set (2)"])
    expected = ["xdec_B_cell", "xdec_CD4pos_T", "xdec_CD4-_T", "xdec_set_2"]
    assert list(data.uns["xdec_to_obs"]["columns"]) == expected
    assert_same(data.obs["xdec_B_cell"], cs.get.weights(data, "xdec")["B cell"])
    models.TableModel.parse(data)


def test_rename_updates_stored_to_obs_column_with_space(monkeypatch):
    data = cs.tl.rename(get_fitted_data("xdec"), "xdec", {0: "B cell"}, copy=True)
    with monkeypatch.context() as patch:  # as version 0.1.0 named the columns
        patch.setattr("cytostate.tl._components.labels.get_weight_column_key", "{}_{}".format)
        cs.tl.to_obs(data, "xdec")
    values = data.obs["xdec_B cell"].to_numpy()
    cs.tl.rename(data, "xdec", {"B cell": "plasma cell"})
    assert "xdec_B cell" not in data.obs
    np.testing.assert_array_equal(data.obs["xdec_plasma_cell"], values)
