"""Data prepared under scanpy's preset ScanpyV2Preview, which has other `.obsm` keys and no `.raw`."""

import sys

import numpy as np
import pytest
import scanpy as sc

import cytostate as cs
from helpers import assert_same


@pytest.fixture
def v2_preset():
    if sys.version_info < (3, 13):
        pytest.skip("scanpy 1.13 requires Python 3.13")
    with sc.settings.preset.override(sc.Preset.ScanpyV2Preview):
        yield


def test_pbmc_does_not_depend_on_preset(pbmc, v2_preset):
    assert_same(cs.datasets.pbmc(), pbmc)


@pytest.mark.parametrize(("key", "expected_label"), [("umap", "UMAP"), ("tsne", "t-SNE"), ("pca", "PC")])
def test_embedding_finds_key_without_prefix(pbmc, key, expected_label):
    pbmc.obsm[key] = pbmc.obsm.pop("X_umap")
    ax = cs.pl.embedding(pbmc, "CD79A")
    assert ax.get_xlabel().startswith(expected_label)
    np.testing.assert_allclose(np.sort(ax.collections[0].get_offsets(), axis=0), np.sort(pbmc.obsm[key], axis=0))


@pytest.mark.parametrize("scale", [False, True])
def test_aanet_reads_and_repeats_preset_pca(v2_preset, scale):
    counts = cs.datasets.curved_simplex(300, 3, counts=True, radius=0.5, n_features=200)
    adata = counts.copy()
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    if scale:
        sc.pp.scale(adata, zero_center=False)
    sc.pp.pca(adata, n_comps=20)
    cs.tl.aanet(adata, 3, model="linear")
    assert adata.uns["aanet"]["input"] == ".obsm['pca']"
    cs.tl.project(counts, adata, "aanet")
    np.testing.assert_allclose(counts.obsm["X_aanet"], adata.obsm["X_aanet"], atol=0.01)
