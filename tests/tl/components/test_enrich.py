import gzip

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cytostate as cs
from fits import get_fitted_data
from helpers import assert_same, round_trip

CYTOTOXIC = {"cytotoxic": ["NKG7", "GNLY", "GZMB", "GZMA", "PRF1", "CST7"]}


def get_table(data, key="titan"):
    return data.uns[f"{key}_enrich"]["table"]


def convert_to_ensembl_ids(data, column="feature_name"):
    data.var[column], data.var_names = data.var_names, [f"ENSG{i:011d}" for i in range(data.n_vars)]
    return data


def test_enrich_accepts_table_with_column_per_set():
    data = get_fitted_data("titan")
    top = cs.get.top_genes(data, "titan", 12)
    top.iloc[8:, 0] = None
    expected = cs.tl.enrich(data, "titan", {name: top[name].dropna() for name in top}, copy=True)
    assert_same(get_table(cs.tl.enrich(data, "titan", top, copy=True)), get_table(expected))
    for invalid in (top.melt(var_name="term", value_name="gene"), cs.get.loadings(data, "titan")):
        with pytest.raises(ValueError, match="column of genes for each set"):
            cs.tl.enrich(data, "titan", invalid)


def test_tools_match_symbol_column_of_ensembl_data():
    symbols, ensembl = cs.datasets.pbmc(), convert_to_ensembl_ids(cs.datasets.pbmc())
    for data in (symbols, ensembl):
        cs.tl.from_loadings(data, {**CYTOTOXIC, "cycle": ["PCNA", "TYMS", "STMN1"]}, key_added="lists")
        cs.tl.titan(data, 4)
        cs.tl.enrich(data, "titan", CYTOTOXIC)
        cs.tl.annotate(data, "titan")
        cs.tl.overall_expression(data, CYTOTOXIC)
        cs.tl.coexpression(data, "NKG7")
    for key in ("titan_enrich", "titan_annotate"):
        assert_same(ensembl.uns[key]["table"], symbols.uns[key]["table"])
    assert_same(dict(ensembl.obsm), dict(symbols.obsm))
    assert cs.tl.compare({"a": (symbols, "titan"), "b": (ensembl, "titan")}).matches["similarity"].min() > 0.999
    for data, model in ((symbols, ensembl), (ensembl, symbols)):
        cs.tl.project(data, model, "titan", key_added="projected")
    assert_same(ensembl.obsm["X_projected"], symbols.obsm["X_projected"])
    assert_same(symbols.varm["projected"], symbols.varm["titan"])


def test_overall_expression_scores_all_paralogs_of_ortholog():
    data = cs.datasets.pbmc()
    data.var["human_ortholog"] = np.where(data.var_names.isin(["GZMA", "GZMB"]), "GRANZYME", None)
    cs.tl.overall_expression(data, {"ortholog": ["GRANZYME"], "paralogs": ["GZMA", "GZMB"]})
    assert_same(*data.obsm["X_overall_expression"].T)


def test_enrich_matches_float_entrez_ids():
    data = get_fitted_data("titan")
    data.var["entrez"] = np.where(np.arange(data.n_vars) > 10, np.arange(data.n_vars), np.nan)
    ids = data.var.loc[CYTOTOXIC["cytotoxic"], "entrez"].astype(int)
    cs.tl.enrich(data, "titan", {"cytotoxic": ids.astype(str)}, gene_symbols="entrez")
    best = get_table(data).sort_values("pvalue").iloc[0]
    assert set(best["genes"].split(",")) == set(ids.astype(str))


def test_annotate_without_recognized_symbols_warns_and_stores_nan():
    data = convert_to_ensembl_ids(cs.datasets.pbmc(), "unconventional")
    cs.tl.titan(data, 3)
    with pytest.warns(UserWarning, match=r"were not checked.*'ENSG.*annotate_genes"):
        cs.tl.annotate(data, "titan")
    assert data.uns["titan_annotate"]["table"][["mitochondrial", "ribosomal"]].isna().all(axis=None)


def test_from_loadings_accepts_gene_lists_as_dict_or_table():
    data = cs.datasets.pbmc()
    lists = {**CYTOTOXIC, "B": ["CD79A", "CD79B", "MS4A1", "ABSENT"]}
    table = pd.DataFrame({name: pd.Series(genes) for name, genes in lists.items()})
    weighted = {name: dict.fromkeys(genes, 1.0) for name, genes in lists.items()}
    expected = cs.get.weights(cs.tl.from_loadings(data, pd.DataFrame(weighted), copy=True), "from_loadings")
    for loadings in (lists, table, weighted):
        assert_same(cs.get.weights(cs.tl.from_loadings(data, loadings, copy=True), "from_loadings"), expected)
    assert expected["B"].groupby(data.obs["cell_type"], observed=True).mean().idxmax() == "CD19+ B"
    with pytest.warns(UserWarning, match="no gene in the data: 'other'"):
        cs.tl.from_loadings(data, {**lists, "other": ["ABSENT"]})
    assert_same(cs.get.weights(data, "from_loadings"), expected)
    with pytest.raises(ValueError, match="genes must be in the index"):
        cs.tl.from_loadings(data, pd.DataFrame(weighted).T)


@pytest.mark.parametrize(
    ("n_shared", "n_other", "n_unmeasured", "is_named"),
    [
        (20, 20, 100, True),
        (13, 50, 100, False),  # significant, but too few of the top genes
        (12, 15, 23, True),
        (5, 0, 35, False),  # a large set, of which few genes were measured
        (5, 1, 0, True),  # a short marker list
    ],
)
def test_rename_requires_strong_overlap(n_shared, n_other, n_unmeasured, is_named):
    data = get_fitted_data("titan")
    ranked = cs.get.loadings(data, "titan", scores=True)["Topic_1"].sort_values(ascending=False).index
    genes = [*ranked[:n_shared], *ranked[100::8][:n_other], *(f"absent{i}" for i in range(n_unmeasured))]
    cs.tl.enrich(data, "titan", {"set": genes})
    assert get_table(data)["fdr"].iloc[0] < 0.05
    cs.tl.rename(data, "titan")
    assert data.uns["titan"]["names"][0] == ("set" if is_named else "Topic_1")


def test_rename_ignores_set_that_covers_much_of_background():
    data = get_fitted_data("titan")
    ranked = cs.get.loadings(data, "titan", scores=True)["Topic_1"].sort_values(ascending=False).index
    cs.tl.enrich(data, "titan", {"large": [*ranked[:27], *ranked[50::3]]})
    cs.tl.rename(data, "titan", max_fdr=1)
    assert data.uns["titan"]["names"][0] == "Topic_1"


def test_enrich_gsea_finds_both_directions_and_round_trips(tmp_path):
    data = get_fitted_data("titan")
    ranked = cs.get.loadings(data, "titan", scores=True)["Topic_1"].sort_values(ascending=False).index
    sets = {"bottom": ranked[-40::2], "uniform": ranked[15::30], "top": ranked[:40:2]}
    serial = cs.tl.enrich(data, "titan", sets, method="gsea", n_jobs=1, copy=True)
    cs.tl.enrich(data, "titan", sets, method="gsea", n_jobs=2)
    assert_same(data, serial)
    cs.tl.rename(data, "titan")
    rows = get_table(data).query("component == 'top'").set_index("gene_set")
    assert (rows.index[0], rows.loc["top", "leading_edge"]) == ("top", ",".join(sets["top"]))
    assert rows.loc["top", "nes"] > 2 > -2 > rows.loc["bottom", "nes"]
    assert rows.loc[["top", "bottom"], "pvalue"].max() < 1e-8 < 0.5 < rows.loc["uniform", "pvalue"]
    assert_same(restored := round_trip(data, tmp_path), data)
    curve = cs.pl.running_sum(restored, "titan", "bottom", components="top").lines[0].get_ydata()
    assert curve.min() == pytest.approx(rows.loc["bottom", "es"])


def test_enrich_gsea_ranks_coexpression_by_correlation():
    data = cs.datasets.pbmc()
    cs.tl.coexpression(data, "CTSW")
    cs.tl.enrich(data, "coexpression", CYTOTOXIC, method="gsea")
    assert_same(data.uns["coexpression_enrich"]["ranking"]["metric"], data.uns["coexpression"]["table"]["rho"])
    assert get_table(data, "coexpression")["pvalue"].item() < 1e-4


def test_enrich_gsea_shuffles_tied_scores():
    data = cs.datasets.pbmc()
    genes = data.var_names
    cs.tl.from_loadings(data, pd.DataFrame({"a": genes.isin(genes[-10:])}, genes, dtype=float), key_added="sparse")
    cs.tl.enrich(data, "sparse", {"first": genes[:40]}, method="gsea")
    assert get_table(data, "sparse")["pvalue"].item() > 0.01


def test_enrich_tests_peak_topics_against_bed_files(tmp_path):
    atac = cs.datasets.multiome(300)["atac"].copy()
    cs.tl.titan(atac, 5)
    top = cs.get.top_genes(atac, "titan", 30)["Topic_2"].str.extract(r":(\d+)-(\d+)").astype(int).to_numpy()
    lines = ["track name=ESR1", *(f"1\t{end - 1}\t{end + 50}\tsite" for _, end in top)]
    (tmp_path / "ESR1.bed.gz").write_bytes(gzip.compress("\r\n".join(lines).encode()))
    adjacent = [f"chr1\t{start - 9}\t{start}\nchr1\t{end}\t{end + 9}" for start, end in top]
    (tmp_path / "other.narrowPeak").write_text("\n".join([*adjacent, "chr1\t0\t1e+05"]))
    cs.tl.enrich(atac, "titan", sorted(tmp_path.iterdir()))
    table = get_table(atac)
    best = table.sort_values("pvalue").iloc[0]
    assert best[["component", "gene_set", "overlap", "set_size"]].tolist() == ["Topic_2", "ESR1", 30, 30]
    starts = cs.get.loadings(atac, "titan").index.str.extract(r":(\d+)")[0].astype(int)
    assert set(table.query("gene_set == 'other'")["set_size"]) == {(starts < 100_000).sum()}
    for content, message in (("chr1\tstart\n", "not a BED file"), ("NC_000001.11\t1\t9\n", "chromosomes")):
        (tmp_path / "invalid.bed").write_text(content)
        with pytest.raises(ValueError, match=message):
            cs.tl.enrich(atac, "titan", {"x": tmp_path / "invalid.bed"})


def get_new_names(data, key, collection):
    renamed = cs.tl.rename(cs.tl.enrich(data, key, collection, copy=True), key, copy=True)
    return sorted(set(renamed.uns[key]["names"]) - set(data.uns[key]["names"]))


def test_rename_names_glioblastoma_meta_programs_after_3ca(reference, public_resources):
    data = ad.read_h5ad(reference / "validation/single_cell/neftel_gbm.h5ad")
    data = data[data.obs["cell_class"] == "malignant"].copy()
    data.X = 10 * (2**data.X - 1)
    cs.tl.meta_programs(data, "patient")
    names = get_new_names(data, "meta_programs", "3ca_cancer")
    assert len(names) >= 6
    assert {"MP6 Hypoxia", "MP25 Astrocytes", "MP26 NPC Glioma"} <= set(names)
    data.var["feature_name"] = np.random.default_rng(0).permutation(data.var_names)
    cs.tl.enrich(data, "meta_programs", "3ca_cancer", gene_symbols="feature_name")
    assert_same(cs.tl.rename(data, "meta_programs", copy=True), data)


def test_enrich_and_annotate_match_mouse_genes_through_orthologs(reference, public_resources):
    data = ad.read_h5ad(reference / "validation/single_cell/mouse_endocrinogenesis.h5ad")
    cs.tl.titan(data, 10)
    by_case = get_table(cs.tl.enrich(data, "titan", "hallmark", copy=True))
    cs.pp.annotate_genes(data)
    cs.tl.enrich(data, "titan", "hallmark")
    cs.tl.annotate(data, "titan")
    assert get_table(data)["set_size"].sum() > by_case["set_size"].sum()
    assert get_table(data)["genes"].str.contains("Ins1,|,Ins1").any()
    assert "cell_cycle" in set(data.uns["titan_annotate"]["table"]["flags"])


def test_enrich_and_annotate_keep_symbols_of_model_after_gene_subset(pbmc, tmp_path):
    gene_sets = CYTOTOXIC | {"first": list(pbmc.var_names[:20])}
    convert_to_ensembl_ids(pbmc, "SYMBOL")
    cs.tl.titan(pbmc, 6)
    pbmc.obs["total_counts"] = np.asarray(pbmc.X.sum(axis=1)).ravel()
    subset = round_trip(pbmc[:, :50].copy(), tmp_path)
    for adata in (pbmc, subset):
        cs.tl.enrich(adata, "titan", gene_sets)
        cs.tl.annotate(adata, "titan")
    for key in ("titan_enrich", "titan_annotate"):
        pd.testing.assert_frame_equal(subset.uns[key]["table"], pbmc.uns[key]["table"])


def test_enrich_of_table_after_gene_subset_needs_symbols_from_raw(pbmc):
    gene_sets = CYTOTOXIC | {"first": list(pbmc.var_names[:20])}
    convert_to_ensembl_ids(pbmc, "SYMBOL")
    cs.tl.coexpression(pbmc, "NKG7")
    with pytest.raises(ValueError, match=r"no longer in \.var"):
        cs.tl.enrich(pbmc[:, :50].copy(), "coexpression", gene_sets)
    pbmc.raw = pbmc
    expected, actual = (cs.tl.enrich(adata, "coexpression", gene_sets, copy=True) for adata in (pbmc, pbmc[:, :50]))
    pd.testing.assert_frame_equal(
        actual.uns["coexpression_enrich"]["table"], expected.uns["coexpression_enrich"]["table"]
    )
