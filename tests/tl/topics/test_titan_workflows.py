import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest

import cytostate as cs
from cytostate._numerics.matching import correlate_columns
from helpers import assert_same, round_trip


@pytest.fixture
def multiome():
    """Genes and peaks of the same four topics. Peak i lies at gene i, and ATAC has fewer cells, in another order."""
    rna, rng = cs.datasets.planted_topics(400, 4, n_genes=800), np.random.default_rng(0)
    atac = ad.AnnData(
        rng.poisson(150 * rna.obsm["true_weights"] @ rna.varm["true_loadings"].T),
        obs=rna.obs[[]],
        var=pd.DataFrame(index=[f"chr1:{5000 * i}-{5000 * i + 500}" for i in range(800)]),
    )
    data = mudata.MuData({"rna": rna[20:].copy(), "atac": atac[rng.permutation(350)].copy()})
    cs.tl.titan(data, 4, mod="rna")
    cs.tl.titan(data, 4, mod="atac", transform="binary")
    return data


def test_titan_peaks_default_to_binary_transform(multiome):
    def get_transform(data, **options):
        return cs.tl.titan(data, 4, n_passes=1, copy=True, **options).uns["titan"]["model"]["tokenizer"]["transform"]

    assert_same(cs.tl.titan(multiome["atac"], 4, copy=True).obsm, multiome["atac"].obsm)
    assert get_transform(multiome["atac"], transform="clr") == "clr"
    assert get_transform(cs.pp.clr(multiome["atac"], copy=True), layer="clr") == "clr"
    both = ad.AnnData(
        pd.concat([multiome[mod].to_df() for mod in ("rna", "atac")], axis=1, join="inner").astype("float32")
    )
    assert get_transform(both, mask_var=np.arange(1600) >= 800) == "binary"
    assert get_transform(both, mask_var=np.arange(1600) < 800) == "clr"


def test_top_peaks_returns_bed_columns(multiome):
    bed = cs.get.top_peaks(multiome, "titan", 20, mod="atac")
    assert bed.columns.tolist() == ["chrom", "start", "end", "name", "score"]
    second = bed[bed["name"] == "Topic_2"]
    peak_names = [f"{peak.chrom}:{peak.start}-{peak.end}" for peak in second.itertuples()]
    assert peak_names == cs.get.top_genes(multiome, "titan", 20, mod="atac")["Topic_2"].tolist()
    assert second["score"].iloc[0] == 1000
    assert second["score"].is_monotonic_decreasing
    with pytest.raises(ValueError, match="not named as peaks"):
        cs.get.top_peaks(multiome, "titan", mod="rna")


def test_enrich_peak_topics_match_correlated_gene_topics(multiome):
    starts = 5000 * np.arange(800) + 700
    genes = pd.DataFrame(
        {"chrom": "1", "start": starts, "end": starts + 3000, "strand": "+"}, multiome["rna"].var_names
    )
    cs.tl.nearest_genes(multiome, genes, mod="atac")
    cs.tl.enrich(
        multiome,
        "titan",
        cs.get.top_genes(multiome, "titan", mod="rna").to_dict("list"),
        mod="atac",
        gene_symbols="nearest_genes",
    )
    best = multiome["atac"].uns["titan_enrich"]["table"].drop_duplicates("component")
    assert (best["fdr"] < 1e-10).all()
    comparison = cs.tl.compare({mod: (multiome, "titan", mod) for mod in ("rna", "atac")}, metric="correlation")
    correlations = comparison.similarity.loc["atac", "rna"]
    assert correlations.max(axis=1).min() > 0.85
    assert correlations.idxmax(axis=1)[best["component"]].tolist() == best["gene_set"].tolist()


def test_as_anndata_joins_modalities_on_common_cells(multiome, tmp_path):
    both = cs.get.as_anndata(multiome, {"rna": "titan", "atac": "titan"})
    assert both.shape == (330, 8)
    assert correlate_columns(both.X[:, :4], both.X[:, 4:]).max(axis=1).min() > 0.85
    assert_same(round_trip(multiome, tmp_path, "h5mu"), multiome)


def test_titan_kang_recovers_interferon_response(reference):
    cells = ad.read_h5ad(reference / "data" / "kang_ifnb_2k.h5ad")
    cs.tl.titan(cells)
    cs.tl.delta_control(cells, "titan", "condition", control="ctrl")
    change = cells.uns["titan_delta_control"]["table"].sort_values("median").iloc[-1]
    assert change["group"] == "stim"
    assert change["median"] > 1
    assert {"ISG15", "IFI6", "IFIT1", "IFIT3", "MX1"} <= set(cs.get.top_genes(cells, "titan", 10)[change["component"]])


def test_titan_a549_recovers_dexamethasone_response(reference):
    data = mudata.read_h5mu(reference / "data" / "a549_dex_rna_atac.h5mu")
    cs.tl.titan(data, mod="rna")
    cs.tl.delta_control(data, "titan", "hours", control=0, mod="rna")
    course = data["rna"].uns["titan_delta_control"]["table"].pivot(index="group", columns="component", values="median")
    topic = course.loc[3].idxmax()
    assert course.loc[1, topic] > 0.2
    assert course.loc[3, topic] > course.loc[1, topic] + 1
    assert "FKBP5" in cs.get.top_genes(data, "titan", 20, mod="rna")[topic].tolist()


def test_titan_pbmc_recovers_lineages(reference):
    cells = ad.read_h5ad(reference / "data" / "pbmc3k.h5ad")
    cs.tl.titan(cells, 10)
    top = cs.get.top_genes(cells, "titan", 10)
    for markers in ({"CD79A", "MS4A1"}, {"S100A8", "LYZ"}, {"NKG7", "GNLY"}, {"IL7R", "CD3D"}, {"FCGR3A", "LST1"}):
        assert any(markers <= set(top[name]) for name in top)
