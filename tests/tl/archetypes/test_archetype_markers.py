import numpy as np
import pytest
import scanpy as sc

import cytostate as cs
from helpers import assert_same, convert_storage, round_trip

KEY = "aanet_archetype_markers"


@pytest.fixture
def fitted():
    adata = cs.datasets.curved_simplex(600, 3, counts=True, radius=0.5, n_features=150)
    adata.obs["sample"] = np.arange(600) % 2
    cs.tl.aanet(adata, 3, model="linear")
    return adata


def test_archetype_markers_match_scanpy_on_most_committed_cells(fitted, tmp_path):
    cs.tl.archetype_markers(fitted, sample_key="sample", n_cells=15)
    assert_same(fitted, round_trip(fitted, tmp_path))
    table, cells = fitted.uns[KEY]["table"], fitted.uns[KEY]["cells"]
    selected = fitted[cells["cell"].to_numpy()].copy()
    assert (selected.obs.groupby(["sample", "aanet"], observed=True).size() == 15).all()
    weights = cs.get.weights(fitted[(fitted.obs["sample"] == 0) & ~fitted.obs["aanet_outlier"]], "aanet")
    assert set(weights["Archetype_2"].nlargest(15).index) < set(cells.query("component == 'Archetype_2'")["cell"])
    assert set(weights.max(axis=1).nsmallest(15).index) < set(cells.query("component == 'uncommitted'")["cell"])

    sc.pp.normalize_total(selected, target_sum=1e4)
    sc.pp.log1p(selected)
    sc.tl.rank_genes_groups(selected, "aanet", method="wilcoxon", tie_correct=True, pts=True)
    expected = sc.get.rank_genes_groups_df(selected, None).rename(columns={"group": "component", "names": "gene"})
    both = table.merge(expected, on=["component", "gene"])
    assert len(both) == 3 * 150
    actual = both[["score", "log2_fold_change", "fraction", "fraction_rest", "pvalue", "fdr"]]
    reference_values = both[["scores", "logfoldchanges", "pct_nz_group", "pct_nz_reference", "pvals", "pvals_adj"]]
    np.testing.assert_allclose(actual, reference_values, atol=5e-3)


def test_archetype_markers_respect_storage_mask_var_and_gene_symbols(fitted):
    table = cs.tl.archetype_markers(fitted, copy=True).uns[KEY]["table"]
    assert_same(table, cs.tl.archetype_markers(convert_storage(fitted, "dense_int64"), copy=True).uns[KEY]["table"])
    fitted.var["symbol"] = fitted.var_names.str.upper()
    cs.tl.archetype_markers(fitted, mask_var=np.arange(150) == 4, gene_symbols="symbol")
    masked = fitted.uns[KEY]["table"]
    assert masked["gene"].tolist() == ["GENE_4"] * 3
    np.testing.assert_allclose(masked["score"], table.query("gene == 'gene_4'")["score"])


def test_archetype_markers_skip_archetypes_without_committed_cells(fitted):
    rest = fitted[fitted.obs["aanet"] != "Archetype_3"].copy()
    with pytest.warns(UserWarning, match="Not tested.*Archetype_3"):
        cs.tl.archetype_markers(rest)
    assert set(rest.uns[KEY]["table"]["component"]) == {"Archetype_1", "Archetype_2"}
    with pytest.raises(ValueError, match="No archetype has"):
        cs.tl.archetype_markers(fitted[fitted.obs["aanet"] == "uncommitted"].copy())
