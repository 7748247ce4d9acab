import numpy as np
import pytest
from scipy.spatial import KDTree

import cytostate as cs
from helpers import assert_same


def test_tissue_is_deterministic_for_fixed_seed():
    assert_same(cs.datasets.tissue(300), cs.datasets.tissue(300))
    assert not np.array_equal(cs.datasets.tissue(300).X, cs.datasets.tissue(300, rng=1).X)


def test_tissue_cycling_cells_cluster_and_match_true_peaks():
    adata = cs.datasets.tissue(4000, n_samples=1)
    tumour = adata[adata.obs["true_lineage"] == "epithelial"]
    cycling = (tumour.obs["true_state"] == "proliferative").to_numpy()
    nearest = KDTree(tumour.obsm["spatial"]).query(tumour.obsm["spatial"], k=2)[1][:, 1]
    assert np.corrcoef(cycling, cycling[nearest])[0, 1] > 0.3
    panel = tumour[cycling, tumour.var["true_peak"].notna()]
    level = np.log2(panel.X)
    peaks = np.exp(2j * np.pi * panel.obs["true_phase"].to_numpy()) @ (level - level.mean(axis=0))
    np.testing.assert_allclose(np.angle(peaks) / (2 * np.pi) % 1, panel.var["true_peak"], atol=0.02)


def test_tissue_cycles_match_ccd_cmd_classes():
    cycles = ["non-canonical", "coherent", "skewed"]
    adata = cs.datasets.tissue(6000, cycles=cycles)
    cs.pp.normalize_markers(adata)
    cs.tl.ccd_cmd(adata, groupby="sample", mask_obs=adata.obs["true_state"] == "proliferative")
    assert adata.uns["ccd_cmd"]["coherence"]["coherence"].tolist() == cycles
    with pytest.raises(ValueError, match="for each of 3 samples"):
        cs.datasets.tissue(300, cycles=["skewed"])
