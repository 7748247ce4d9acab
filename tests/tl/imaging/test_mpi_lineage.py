import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, concat

import cytostate as cs
from helpers import assert_same, round_trip

MPI_MARKERS = ["p27", "Ki67: Nucleus: Mean", "PCNA", "p21 (Waf1/Cip1)", "MCM2"]


def make_normalized(rows, markers):
    return AnnData(np.float32(rows), var=pd.DataFrame(index=markers))


@pytest.fixture(scope="module")
def _tissue():
    return cs.pp.normalize_markers(cs.datasets.tissue(3000), copy=True)


@pytest.fixture
def tissue(_tissue):
    return _tissue.copy()


def test_mpi_matches_formula():
    rows = [
        [0.6, 1, 1, -1, 1],  # arrest wins
        [0.5, 0.4, -0.3, 0.5, -9],  # the lowest marker is dropped, and the threshold is not yet arrest
        [-1, 0.4, -0.5, -1, -0.5],  # Ki-67 alone is outweighed
        [-1, np.nan, 1, -1, 1],
    ]
    adata = make_normalized(rows, MPI_MARKERS)
    cs.tl.mpi(adata)
    assert adata.obs["mpi"].tolist() == ["arrested", "proliferative", "non-proliferative", "excluded"]
    assert adata.obs["mpi"].cat.ordered
    assert (adata.obs["mpi"].cat.codes[:3] - 1).tolist() == [-1, 1, 0]
    np.testing.assert_allclose(adata.obsm["X_mpi"], [[2, 0.6], [0.1, 0.5], [-0.1, -1], [np.nan] * 2], atol=1e-5)
    assert adata.uns["mpi"]["table"].iloc[0, :5].tolist() == pytest.approx([3, 1 / 3, 1 / 3, 1 / 3, 1])


def test_mpi_partial_panel_uses_mean_score():
    adata = make_normalized([[0.5, -0.3], [0.2, -0.4]], ["KI67", "PCNA"])
    with pytest.warns(UserWarning, match="no cell can be arrested"):
        cs.tl.mpi(adata)
    np.testing.assert_allclose(adata.obsm["X_mpi"][:, 0], [0.1, -0.1], atol=1e-6)
    cs.tl.mpi(adata, proliferation="PCNA", arrest=[], proliferation_threshold=-0.35)
    assert adata.obs["mpi"].tolist() == ["proliferative", "non-proliferative"]
    assert adata.uns["mpi"]["table"]["ki67_positive"].isna().all()


def test_mpi_pipeline_recovers_simulated_states(tissue, tmp_path):
    cs.tl.lineage(tissue)
    cs.tl.mpi(tissue, arrest_threshold=0.25)
    obs = tissue.obs
    assert (obs["lineage"].astype(str) == obs["true_lineage"].astype(str)).mean() > 0.99
    np.testing.assert_array_equal(obs["mpi"] != "excluded", obs["lineage"] == "epithelial")
    tumour = obs[obs["mpi"] != "excluded"]
    assert (tumour["mpi"].astype(str) == tumour["true_state"].astype(str)).mean() > 0.99
    table = tissue.uns["mpi"]["table"]
    truth = (tumour["true_state"] == "proliferative").groupby(tumour["sample"], observed=True).mean()
    np.testing.assert_allclose(table["proliferative"], truth, atol=0.01)
    assert (table["ki67_positive"] < table["proliferative"]).all()
    assert_same(round_trip(tissue, tmp_path), tissue)
    cs.tl.lineage(tissue, margin=0.2)
    assert "mpi" not in tissue.uns


def test_mpi_mask_overrides_lineage_in_mudata(tissue, tmp_path):
    import mudata

    mdata = mudata.MuData({"cycif": tissue})
    mdata.obs["selected"] = np.arange(3000) < 1500
    cs.tl.lineage(mdata)
    cs.tl.mpi(mdata, mask_obs="selected")
    np.testing.assert_array_equal(mdata["cycif"].obs["mpi"] != "excluded", mdata.obs["selected"])
    assert_same(round_trip(mdata, tmp_path, "h5mu"), mdata)


def test_mpi_excludes_lost_cells():
    adata = cs.datasets.tissue(1500)
    adata.X[:100, adata.var_names == "PCNA"] = 0
    cs.pp.normalize_markers(adata)
    subset = adata[50:, ::-1]
    cs.tl.mpi(subset)
    np.testing.assert_array_equal(subset.obs["mpi"] == "excluded", np.arange(1450) < 50)


def test_mpi_after_concat_respects_qc_and_lineage(tissue):
    other = cs.datasets.tissue(1000, rng=1)
    other.X[:100] = 0
    cs.pp.normalize_markers(other)
    joined = concat([cs.tl.lineage(subset, copy=True) for subset in (other, tissue)], index_unique="-")
    cs.tl.mpi(joined)
    np.testing.assert_array_equal(joined.obs["mpi"] != "excluded", joined.obs["lineage"] == "epithelial")
    cs.tl.mpi(joined, mask_obs=np.ones(4000, dtype=bool))
    np.testing.assert_array_equal(joined.obs["mpi"] == "excluded", np.arange(4000) < 100)
    checked = concat([cs.pp.segmentation_qc(cs.datasets.tissue(1000), min_solidity=0.9, copy=True)])
    cs.pp.normalize_markers(checked)
    n_cells = checked.uns["markers_normalized"]["table"].groupby("marker")["n_cells"].sum()
    assert set(n_cells) == {checked.obs["segmentation_qc"].sum()}


def test_lineage_default_rules_match_paper():
    cases = {
        "epithelial": [0.2, -1, 2, -1],  # aSMA does not count beside an epithelial marker
        "immune": [-1, 0.2, -1, 2],
        "stromal": [-1, 0.5, 1, -1],
        "other": [-1, 0, -1, -1],
        "unclassifiable": [1, 0.91, -1, -1],
        "excluded": [1, -1, np.nan, -1],
    }
    adata = make_normalized([*cases.values(), [1, 0.89, -1, -1]], ["ECAD", "CD3", "SMA", "Vimentin"])
    cs.tl.lineage(adata)
    assert adata.obs["lineage"].tolist() == [*cases, "epithelial"]
    assert adata.uns["lineage"]["table"]["n_cells"].tolist() == [2, 1, 1, 1, 1]


def test_lineage_equal_scores_are_unclassifiable(tmp_path):
    adata = make_normalized([[1, 1, 0.2, -1], [2, -1, 0.3, 0.5], [2, -1, 1, -1]], ["SOX10", "CD3", "CD20", "CD45"])
    cs.tl.lineage(adata, {"Tumor": "SOX10 & ~CD45", "T/NK": ["CD3"], "B": "CD20 & CD45"})
    assert adata.obs["lineage"].tolist() == ["unclassifiable", "B", "Tumor"]
    np.testing.assert_allclose(adata.obsm["X_lineage"][1], [0, 0, 0.3])
    reloaded = round_trip(adata, tmp_path)
    cs.tl.lineage(reloaded, **reloaded.uns["lineage"]["params"])
    assert_same(reloaded, adata)


@pytest.mark.parametrize(
    ("tool", "options", "message"),
    [
        ("mpi", {"proliferation": ["Ki67", "TOP2A"]}, "TOP2A.*Candidates"),
        ("mpi", {"arrest": "PCNA"}, "both"),
        ("mpi", {"key_added": "Area"}, "key_added"),
        ("lineage", {"rules": {"T": "~CD45"}}, "positive marker"),
        ("lineage", {"rules": {"T": "CD3 & CD68-"}}, "~CD68"),
        ("lineage", {"rules": {"T": "CD3 | CD68"}}, "separate rules"),
        ("lineage", {"rules": {"other": "CD3"}}, "reserved for"),
    ],
)
def test_invalid_arguments_raise_without_mutation(tissue, tool, options, message):
    before = tissue.copy()
    with pytest.raises((ValueError, KeyError), match=message):
        getattr(cs.tl, tool)(tissue, **options)
    assert_same(tissue, before)


def test_mpi_raises_on_raw_input_or_missing_tumour_class(tissue):
    with pytest.raises(ValueError, match="normalize_markers"):
        cs.tl.mpi(cs.datasets.tissue(100))
    cs.tl.lineage(tissue, {"nests": "Keratin"})
    with pytest.raises(ValueError, match="mask_obs"):
        cs.tl.mpi(tissue)


def test_mpi_interval_widens_with_gate_sd_and_proximity_to_the_gate():
    values = np.random.default_rng(0).uniform(-1, 1, (4000, 1))
    adata = make_normalized(np.vstack([values, 3 * np.sign(values)]), ["Ki67"])
    adata.obs["sample"] = np.repeat(["graded", "separated"], 4000)
    for gate_sd in (0, 0.1, 0.2):
        cs.tl.mpi(adata, proliferation="Ki67", arrest=[], gate_sd=gate_sd)
        table = adata.uns["mpi"]["table"]
        widths = table["proliferative_high"] - table["proliferative_low"]
        np.testing.assert_allclose(widths, [1.96 * gate_sd, 0], rtol=0.15)
        assert table["proliferative"].between(table["proliferative_low"], table["proliferative_high"]).all()


def test_mpi_finds_arrested_cells_after_background_subtraction(tissue):
    subtracted = cs.datasets.tissue(3000)
    subtracted.X = (subtracted.X - np.median(tissue[tissue.obs["true_lineage"] == "stromal"].X, axis=0)).clip(0)
    subtracted = subtracted[:, ["Ki67", "PCNA", "MCM2", "p21", "p27"]].copy()
    for gates in (None, {"p21": 1000, "p27": 1000}):
        cs.pp.normalize_markers(subtracted, gates=gates)
        cs.tl.mpi(subtracted)
        assert "excluded" not in set(subtracted.obs["mpi"])
        assert (subtracted.obs["mpi"] == "arrested")[subtracted.obs["true_state"] == "arrested"].mean() > 0.7


@pytest.mark.parametrize(("tool", "column"), [("mpi", "mpi"), ("lineage", "lineage"), ("ccd_cmd", "ccd_cmd_time")])
@pytest.mark.filterwarnings("ignore:The published distance folds")
def test_qc_after_normalization_excludes_failed_cells(tissue, tool, column):
    cs.pp.segmentation_qc(tissue, min_solidity=0.93)
    getattr(cs.tl, tool)(tissue)
    np.testing.assert_array_equal(tissue.obs[column].isin(["excluded", np.nan]), ~tissue.obs["segmentation_qc"])


def test_lineage_specific_rule_overrides_general_rule():
    adata = make_normalized([[2, 1, 0.1], [2, 1, -1], [2, -1, -1], [2, -1, 1]], ["CD45", "CD3E", "CD8A"])
    cs.tl.lineage(adata, {"immune": "CD45", "T": "CD3E", "CD8 T": "CD3E & CD8A"})
    assert adata.obs["lineage"].tolist() == ["CD8 T", "T", "immune", "immune"]


def test_lineage_infers_dim_cells_and_keeps_negative_cells_other():
    rng, kinds = np.random.default_rng(0), np.repeat(range(4), 500)
    values = np.where(kinds[:, None] == [0, 1, 2, 0], 0.4, -0.5) + rng.normal(0, 0.15, (2000, 4))
    values[:50, 0] = -0.05
    adata = make_normalized(values, ["ECAD", "CD45", "SMA", "CK19"])
    cs.tl.lineage(adata, infer=False)
    assert set(adata.obs["lineage"][:50]) == {"other"}
    cs.tl.lineage(adata)
    assert set(adata.obs["lineage"][:50]) == {"epithelial"}
    assert adata.obs["lineage_inferred"][:50].all()
    assert (adata.obs["lineage"][kinds == 3] == "other").mean() > 0.9
