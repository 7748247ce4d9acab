import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cytostate as cs
from fits import get_fitted_data
from helpers import assert_same


def test_clinical_tools_with_gene_symbols_match_var_names(cohort):
    ids = ad.AnnData(cohort.obs[["x"]].to_numpy(), cohort.obs.drop(columns="x"), pd.DataFrame({"name": ["x"]}, ["E1"]))
    assert_same(cs.get.by_sample(ids, "x", None, gene_symbols="name"), cs.get.by_sample(cohort, "x", None))
    for tool, options, symbols in [
        ("associate", {"columns": "arm", "sample_key": None}, {}),
        ("survival", {"time": "time", "event": "dead"}, {}),
        ("response", {"outcome": "responds"}, {}),
        ("response", {"outcome": "responds", "reference": cohort.copy()}, {}),
        ("response", {"outcome": "responds"}, {"reference": ids.copy(), "reference_gene_symbols": "name"}),
    ]:
        actual = getattr(cs.tl, tool)(ids, "x", **options, **symbols, gene_symbols="name", copy=True)
        baseline_options = {"reference": cohort.copy()} if symbols else {}
        expected = getattr(cs.tl, tool)(cohort, "x", **options, **baseline_options, copy=True)
        assert_same(actual.uns[tool]["table"], expected.uns[tool]["table"])


def test_by_sample_with_mixed_keys_matches_direct_means():
    data = get_fitted_data("aanet", masked=True)
    data.obs["size"] = np.arange(700.0)
    clinical = pd.DataFrame({"half": ["$b$", "T/NK", "other"], "age": [50, 60, 70]})
    table = cs.get.by_sample(data, ["aanet", "obs:aanet", "size", "NKG7", "half"], "half", clinical=clinical)
    subset = data[data.obs["half"] == "T/NK"]
    row, labels = table.loc["T/NK"], subset.obs["aanet"][subset.obs["aanet"] != "excluded"]
    assert row["aanet:Archetype_2"] == pytest.approx(np.nanmean(subset.obsm["X_aanet"][:, 1]), rel=1e-5)
    assert row["aanet=Archetype_2"] == pytest.approx((labels == "Archetype_2").mean())
    assert row["NKG7"] == pytest.approx(subset[:, "NKG7"].X.mean(), rel=1e-5)
    assert (row["size"], row["half"], row["age"], row["n_obs"]) == (subset.obs["size"].mean(), "T/NK", 60, subset.n_obs)


def test_by_sample_with_imaging_results_returns_fractions_and_coherence():
    data = cs.datasets.tissue()
    cs.pp.normalize_markers(data)
    cs.tl.mpi(data)
    cs.tl.ccd_cmd(data, groupby="sample")
    table = cs.get.by_sample(data, ["mpi=proliferative", "ccd_cmd"], "sample")
    np.testing.assert_allclose(table["ccd_cmd:cfd"], data.uns["ccd_cmd"]["coherence"]["cfd"], rtol=1e-6)
    assert table["mpi=proliferative"].between(0.01, 0.99).all()
    cs.tl.ccd_cmd(data)
    with pytest.raises(ValueError, match="span several samples"):
        cs.get.by_sample(data, "ccd_cmd", "sample")


def test_by_sample_with_partial_program_is_missing_where_inactive():
    data = cs.datasets.cohorts((200,) * 4, 400, n_shared=1, cancer_types=list("aabb"), n_samples=6)
    cs.tl.gmdf(data, "cancer_type", dataset_key="cohort", n_shared=2, n_specific=3, n_runs=8)
    programs, presence = data.uns["gmdf"]["programs"], data.uns["gmdf"]["presence"]
    name = programs["component"][programs["scope"] == "partial"].iloc[0]
    table = cs.get.by_sample(data, [name, "cohort"], "sample")
    present = presence["dataset"][(presence["component"] == name) & presence["present"]].str.split(", ").str[1]
    assert table[f"gmdf:{name}"].notna().equals(table["cohort"].isin(present))
    data.obs["odd"] = data.obs["sample"].astype("category").cat.codes % 2 == 1
    cs.tl.associate(data, "gmdf", ["cohort", "cancer_type", "odd"], sample_key="sample")
    assert set(data.uns["associate"]["table"].query("component == @name")["column"]) == {"odd"}
    cs.tl.response(data, "gmdf", "odd", sample_key="sample", cv=2)
    assert f"gmdf:{name}" not in set(data.uns["response"]["coefficients"]["feature"])
    cs.tl.stability(data, "gmdf", n_runs=1)
    assert data.uns["gmdf_stability"]["table"]["weights_correlation"].median() > 0.8
