"""pp.split_species, tl.score_colocalization and tl.rank_ligand_receptors, with their plots."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cytostate as cs
from cytostate._methods.spatial.colocalization import Correlogram, compute_pvalues, correlate_in_space
from drawn import assert_legible, get_heatmap_values, get_label_texts
from helpers import assert_same, round_trip, to_dense
from xenografts import make_grid, simulate_patches, simulate_xenograft

GENES = pd.Index([f"GENE{i}" for i in range(60)])
PLANTED = [(0, "GENE0", "Gene1"), (1, "GENE3", "Gene2")]
PAIRS = pd.DataFrame({"ligand": GENES[::2], "receptor": GENES[1::2]})


@pytest.fixture(scope="module")
def xenograft():
    rng = np.random.default_rng(0)
    profiles = {
        "human": pd.DataFrame(rng.gamma(8, size=(3, 60)), ["H0", "H1", "H2"], GENES),
        "mouse": pd.DataFrame(rng.gamma(8, size=(3, 60)), ["M0", "M1", "M2"], GENES.str.capitalize()),
    }
    return simulate_xenograft(profiles, PLANTED)


@pytest.fixture
def species(xenograft):
    return cs.pp.split_species(xenograft)


def make_spatial_adata(points, **columns):
    return ad.AnnData(obs=pd.DataFrame(columns).rename(index=str), obsm={"spatial": points})


def test_split_species_keeps_all_spots_and_strips_prefixes(xenograft, species):
    assert list(species.mod) == ["human", "mouse"]
    assert list(species["mouse"].var_names[:2]) == ["Gene0", "Gene1"]
    counts = to_dense(xenograft.X)
    np.testing.assert_array_equal(to_dense(species["mouse"].X), counts[:, 60:])
    np.testing.assert_allclose(species["mouse"].obs["human_fraction"], counts[:, :60].sum(1) / counts.sum(1), rtol=1e-6)
    assert "human_fraction" not in xenograft.obs


@pytest.mark.parametrize("genomes", [("GRCh38", "mm10"), ("GRCh38-2020-A", "GRCm39"), ("hg19", "mouse")])
def test_split_species_filters_cells_by_genome_column(genomes):
    counts = np.array([[99, 1, 7], [98, 2, 7], [0, 50, 7], [0, 0, 7], [300, 0, 7]])
    cells = ad.AnnData(counts, var=pd.DataFrame({"genome": [*genomes, ""]}, ["VIM", "Vim", "CD3_TotalSeqB"]))
    result = cs.pp.split_species(cells)
    assert {name: list(part.obs_names) for name, part in result.mod.items()} == {
        "human": ["0", "4"],
        "mouse": ["2"],
        "other": ["0", "2", "4"],
    }
    labels = cs.pp.split_species(cells, min_fraction=0)["human"].obs["species"]
    assert list(labels) == ["human", "mixed", "mouse", "mixed", "human"]


def test_split_species_splits_raw(xenograft):
    data = xenograft.copy()
    data.raw = data
    mouse = cs.pp.split_species(data[:, ::2])["mouse"]
    assert list(mouse.raw.var_names) == list(GENES.str.capitalize())
    np.testing.assert_array_equal(to_dense(mouse.raw.X), to_dense(xenograft.X)[:, 60:])


def test_split_species_raises_without_both_genomes_or_on_mixed_observations(xenograft):
    with pytest.raises(ValueError, match="genome"):
        cs.pp.split_species(xenograft[:, :60])
    with pytest.raises(ValueError, match="min_fraction=0"):
        cs.pp.split_species(ad.AnnData(xenograft.X, var=xenograft.var))


def test_correlogram_matches_brute_force_pair_sums():
    points, values = make_grid(7), np.random.default_rng(0).standard_normal((49, 2))
    correlogram = Correlogram(points)
    assert correlogram.n_pairs.sum() == 49 * 48
    expected = np.square(values.sum(axis=0)) - np.square(values).sum(axis=0)
    np.testing.assert_allclose(correlogram.sum_products(values).sum(axis=0), expected, atol=1e-8)


@pytest.mark.parametrize("n_samples", [1, 3])
@pytest.mark.parametrize("scale", [0.1, 2, 5])
def test_colocalization_controls_type_1_error_on_independent_patches(scale, n_samples):
    rng, correlogram, results = np.random.default_rng(0), Correlogram(make_grid(30)), []
    for _ in range(n_samples):
        fields = simulate_patches(30, 80, scale, rng)
        results.append(
            correlate_in_space(correlogram, fields[:, :40], np.hstack([fields[:, 40:60], fields[:, 60:] > 0]))
        )
    arrays = (np.array([getattr(result, name) for result in results]) for name in ("effect", "n_effective", "skewness"))
    pvalues = compute_pvalues(*arrays, "two-sided")
    assert 0.01 < np.mean(pvalues[np.isfinite(pvalues)] < 0.05) <= 0.07


def test_colocalization_of_one_sample_among_several_is_not_significant():
    effects = np.array([[0.8, 0.4], [0.0, 0.4], [0.02, 0.45], [-0.03, 0.38]])
    pvalues = compute_pvalues(effects, np.full(effects.shape, 500.0), np.zeros(effects.shape), "two-sided")
    assert pvalues[0] > 0.2
    assert pvalues[1] < 1e-4


@pytest.mark.parametrize("n_neighbors", [None, 6])
def test_score_colocalization_ranks_planted_pair_first(species, n_neighbors):
    cs.tl.score_colocalization(
        species, "human_state", "mouse_state", mod="human", other_mod="mouse", n_neighbors=n_neighbors
    )
    result = species["human"].uns["colocalization"]
    assert result["table"].loc[0, ["source", "target", "n_samples"]].tolist() == ["H0", "M0", 3]
    assert result["table"].loc[0, "fdr"] < 0.05
    assert result["n_neighbors"] == (n_neighbors or 0)


def test_score_colocalization_effect_is_pearson_correlation_after_alignment(species):
    species.mod["mouse"] = species["mouse"][:99:-1].copy()
    cs.tl.score_colocalization(species, "human_state", "mouse_state", mod="human", other_mod="mouse")
    obs = species["human"].obs[100:].query("sample == 'section_0'")
    expected = np.corrcoef(obs["human_state"] == "H0", obs["mouse_state"] == "M0")[0, 1]
    assert species["human"].uns["colocalization"]["samples"].loc[0, "effect"] == pytest.approx(expected)


def test_score_colocalization_uses_neighbors_for_disjoint_cells():
    field = simulate_patches(30, 1, 3, np.random.default_rng(0))[:, 0]
    is_tumour = np.arange(900) % 2 == 0
    columns = {"tumour": np.where(is_tumour, field, np.nan), "host": np.where(is_tumour, np.nan, -field)}
    data = make_spatial_adata(make_grid(30), **columns)
    cs.tl.score_colocalization(data, "tumour", "host")
    assert data.uns["colocalization"]["n_neighbors"] == 10
    assert data.uns["colocalization"]["table"].loc[0, "effect"] < -0.9
    with pytest.raises(ValueError, match="n_neighbors"):
        cs.tl.score_colocalization(data, "tumour", "host", n_neighbors=0)


def test_rank_ligand_receptors_finds_planted_pairs_in_both_directions(species):
    cs.tl.rank_ligand_receptors(species, "human_state", pairs=PAIRS, mod="human", other_mod="mouse")
    top = species["human"].uns["human_state_ligand_receptors"]["table"].groupby("component").first()
    assert top.loc["H0", ["ligand", "receptor", "direction"]].tolist() == ["GENE0", "Gene1", "human -> mouse"]
    assert top.loc["H1", ["ligand", "receptor", "direction"]].tolist() == ["Gene2", "GENE3", "mouse -> human"]
    assert top.loc[["H0", "H1"], "fdr"].max() < 0.05


def test_rank_ligand_receptors_complex_needs_every_subunit(species):
    counts = to_dense(species["mouse"].X)
    counts[:, 5] = 0
    species["mouse"].X = counts
    pairs = pd.DataFrame({"ligand": "GENE0", "receptor": ["GENE1_GENE7", "GENE1_GENE5", "GENE1_ABSENT"]})
    cs.tl.rank_ligand_receptors(species, "human_state", pairs=pairs, mod="human", other_mod="mouse")
    table = species["human"].uns["human_state_ligand_receptors"]["table"].query("direction == 'human -> mouse'")
    assert set(table["receptor"]) == {"Gene1_Gene7"}


def test_rank_ligand_receptors_ignores_library_size_gradient():
    rng = np.random.default_rng(0)
    field = simulate_patches(30, 1, 2, rng)
    data = ad.AnnData(rng.poisson(np.exp(0.6 * field), (900, 60)), obsm={"spatial": make_grid(30)})
    data.var_names, data.obs["field"] = GENES, field[:, 0]
    cs.tl.rank_ligand_receptors(data, "field", pairs=PAIRS)
    table = data.uns["field_ligand_receptors"]["table"]
    assert set(table["direction"]) == {"within"}
    assert table["fdr"].min() > 0.05


def test_rank_ligand_receptors_on_real_counts_with_consensus_and_orthologs(reference, public_resources):
    profiles = {}
    for name, path, column in [
        ("human", "data/tnbc_wu2021_cid4465.h5ad", "celltype_major"),
        ("mouse", "validation/single_cell/mouse_endocrinogenesis.h5ad", "cell_type"),
    ]:
        cells = ad.read_h5ad(reference / path)
        types = cells.obs[column].value_counts().index[:4]
        profiles[name] = cells.to_df().groupby(cells.obs[column].astype(str)).mean().loc[list(types)]
    # H2-DMa is the ortholog of HLA-DMA, which no comparison of letter case finds.
    planted = [(0, "CD14", "Itgb1"), (1, "CD4", "H2-DMa")]
    data = cs.pp.split_species(simulate_xenograft(profiles, planted, side=20))
    cs.tl.rank_ligand_receptors(data, "human_state", mod="human", other_mod="mouse")
    top = data["human"].uns["human_state_ligand_receptors"]["table"].groupby("component").first()
    assert top.loc[profiles["human"].index[0], ["ligand", "receptor"]].tolist() == ["CD14", "Itgb1"]
    assert top.loc[profiles["human"].index[1], ["ligand", "receptor"]].tolist() == ["H2-DMa", "CD4"]


@pytest.mark.parametrize("suffix", ["h5mu", "h5ad"])
def test_microenvironment_results_survive_round_trip_and_plot(species, suffix, tmp_path):
    options = {"mod": "human", "other_mod": "mouse"}
    cs.tl.score_colocalization(species, "human_state", "mouse_state", **options)
    cs.tl.rank_ligand_receptors(species, "human_state", pairs=PAIRS, **options)
    data = (
        round_trip(species, tmp_path, suffix)["human"] if suffix == "h5mu" else round_trip(species["human"], tmp_path)
    )
    assert_same(data, species["human"])
    ax = cs.pl.colocalization(data)
    assert get_heatmap_values(ax)[0, 0] == pytest.approx(data.uns["colocalization"]["table"].loc[0, "effect"])
    assert_legible(ax)
    figure = cs.pl.ligand_receptors(data, "human_state", ["H0", "H1"])
    assert get_label_texts(figure.axes[0].get_yticklabels())[0] == "GENE0 \N{RIGHTWARDS ARROW} Gene1"
    assert_legible(figure)


def test_by_sample_returns_colocalization_effects(species):
    cs.tl.score_colocalization(species, "human_state", "mouse_state", mod="human", other_mod="mouse")
    expected = species["human"].uns["colocalization"]["samples"].query("source == 'H0' and target == 'M0'")["effect"]
    table = cs.get.by_sample(species, "colocalization", "sample", mod="human")
    np.testing.assert_allclose(table["colocalization:H0~M0"], expected)
    species["human"].obs["patient"] = np.where(species["human"].obs["sample"] == "section_2", "b", "a")
    table = cs.get.by_sample(species, "colocalization:H0~M0", "patient", mod="human")
    np.testing.assert_allclose(table.iloc[:, 0], [expected.iloc[:2].mean(), expected.iloc[2]])
    with pytest.raises(ValueError, match="span several samples"):
        cs.get.by_sample(species, "colocalization", "human_state", mod="human")


def test_score_colocalization_links_pathologist_regions_to_expected_topics(reference):
    section = ad.read_h5ad(reference / "data" / "her2_breast_st_H1.h5ad")
    cs.tl.titan(section, 8)
    cs.tl.score_colocalization(section, "region", "titan")
    best = section.uns["colocalization"]["table"].groupby("source").first()
    top_genes = cs.get.top_genes(section, "titan", 50)
    markers = {
        "invasive cancer": "ERBB2",
        "immune infiltrate": "TRBC2",
        "adipose tissue": "FABP4",
        "breast glands": "AZGP1",
    }
    for region, marker in markers.items():
        assert marker in set(top_genes[best.loc[region, "target"]])
    # The invasive cancer is a single patch, which no test that keeps autocorrelation can tell from chance.
    assert best.loc[list(markers)[1:], "fdr"].max() < 0.05


def test_sparse_variables_control_type_1_error_in_far_tail():
    values = np.random.default_rng(0).random((900, 300)) < 0.02
    result = correlate_in_space(Correlogram(make_grid(30)), values[:, :150] * 1.0, values[:, 150:] * 1.0)
    pvalues = compute_pvalues(result.effect[None], result.n_effective[None], result.skewness[None], "greater")
    assert np.mean(pvalues < 0.001) < 0.002


def test_colocalization_follows_rename_and_refit_in_other_modality(species):
    for mod in species.mod:
        cs.tl.titan(species, 2, n_passes=2, mod=mod)
    cs.tl.score_colocalization(species, "titan", "titan", mod="human", other_mod="mouse")
    cs.tl.rename(species, "titan", {"Topic_1": "stroma"}, mod="mouse")
    cs.tl.rename(species, "titan", {"Topic_2": "hypoxic"}, mod="human")
    for name in ("table", "samples"):
        table = species["human"].uns["colocalization"][name]
        assert (set(table["source"]), set(table["target"])) == ({"Topic_1", "hypoxic"}, {"stroma", "Topic_2"})
    refitted = cs.tl.titan(species, 3, n_passes=2, mod="mouse", copy=True)
    assert "colocalization" in species["human"].uns
    with pytest.raises(KeyError, match=r"Run cs\.tl\.score_colocalization"):
        cs.pl.colocalization(refitted, mod="human")


def test_rank_ligand_receptors_keeps_underscore_in_gene_name(species):
    data = species["human"]
    data.var_names = data.var_names.str.replace("GENE", "gene_")
    cs.tl.rank_ligand_receptors(data, "human_state", pairs=pd.DataFrame({"ligand": ["gene_0"], "receptor": ["gene_1"]}))
    assert set(data.uns["human_state_ligand_receptors"]["table"]["ligand"]) == {"gene_0"}
