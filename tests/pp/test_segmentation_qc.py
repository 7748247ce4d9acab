import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import cytostate as cs
from helpers import assert_same, round_trip


@pytest.fixture
def adata():
    dna = np.float32([[900, 900, 900], [900, 10, 900], [900, 900, 0], [900, 900, 900], [900, 900, 900]])
    obs = pd.DataFrame(
        {"Nucleus: Area µm^2": [50, 50, 50, 5, 50], "Cell: Area µm^2": 90, "Solidity": [0.9, 0.9, 0.9, 0.9, 0.5]},
        index=list("abcde"),
    )
    return AnnData(dna.repeat(2, axis=1), obs, pd.DataFrame(index=["DNA1", "CD3", "DNA_2", "KI67", "Hoechst3", "p21"]))


def test_segmentation_qc_failure_propagates_to_later_rounds(adata, tmp_path):
    cs.pp.segmentation_qc(adata, min_solidity=0.7, area=(20, 500), min_dna=512, rounds={"p21": 1})
    assert adata.obs["segmentation_qc_rounds"].tolist() == [3, 1, 2, 0, 0]
    assert adata.obs["segmentation_qc"].tolist() == [True, False, False, False, False]
    assert adata.var["segmentation_qc_round"].tolist() == [1, 1, 2, 2, 3, 1]
    assert adata.uns["segmentation_qc"]["table"]["n_left"].tolist() == [4, 3, 3, 2, 1]
    reloaded = round_trip(adata, tmp_path)
    cs.pp.segmentation_qc(reloaded, **reloaded.uns["segmentation_qc"]["params"])
    assert_same(reloaded, adata)


def test_segmentation_qc_applies_min_dna_ratio(adata):
    adata.layers["cytoplasm"] = np.full(adata.shape, 100.0)
    adata.layers["cytoplasm"][0, 4] = 2000
    cs.pp.segmentation_qc(adata, min_dna_ratio=0.5, cytoplasm_layer="cytoplasm")
    assert adata.obs["segmentation_qc_rounds"].tolist() == [2, 1, 2, 3, 3]


def test_segmentation_qc_failures_are_excluded_from_gates_and_labels():
    adata = cs.datasets.tissue(2000)
    small = (adata.obs["Area"] < 50).to_numpy()
    adata.X[small] *= 30
    passing = cs.pp.normalize_markers(adata[~small], copy=True)
    cs.pp.segmentation_qc(adata, area=(50, np.inf))
    cs.pp.normalize_markers(adata)
    cs.tl.mpi(adata)
    assert_same(adata.uns["markers_normalized"]["table"], passing.uns["markers_normalized"]["table"])
    np.testing.assert_array_equal(adata.obs["mpi"] == "excluded", small)
    cs.pp.segmentation_qc(adata)
    assert "mpi" not in adata.obs
    assert "markers_normalized" not in adata.layers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"area": (500, 20)}, "minimum, maximum"),
        ({"min_dna": 1e6}, "No cell passes"),
        ({"min_dna_ratio": 0.5}, "cytoplasm_layer"),
        ({"rounds": {"CD3": 4}}, "from 1 to 3"),
        ({"dna": "DAPI"}, "Candidates"),
    ],
)
def test_segmentation_qc_invalid_bounds_raise_without_mutation(adata, options, message):
    before = adata.copy()
    with pytest.raises((ValueError, KeyError), match=message):
        cs.pp.segmentation_qc(adata, **options)
    assert_same(adata, before)


def test_segmentation_qc_finds_columns_that_read_cells_renamed(adata):
    adata.obs.columns = ["Nucleus_Area_µm_2", "Cell_Area_µm_2", "Nucleus_Cell_area_ratio"]
    adata.obs["Cell_Area_µm_2"] = [5, 90, 90, 90, 90]
    cs.pp.segmentation_qc(adata, area=(20, 500), ranges={"Cell: Area µm^2": (10, 100)})
    assert (adata.obs["segmentation_qc_rounds"] > 0).tolist() == [False, True, True, False, True]
