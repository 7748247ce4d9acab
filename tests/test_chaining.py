"""Results as input to the real scanpy, squidpy and SpatialData."""

from unittest.mock import patch

import mudata
import numba
import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import cytostate as cs
from fits import fit_method, get_fitted_data, make_unfitted_data

# Ignore warnings from third-party libraries; those from cytostate remain errors.
pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning",
    "ignore::DeprecationWarning",
    "ignore::PendingDeprecationWarning",
    "ignore::UserWarning:(scanpy|squidpy|spatialdata|umap|anndata|numba|xarray_schema|dask)",
    "ignore::ImportWarning",
)
masked_or_not = pytest.mark.parametrize("masked", [False, True])


@pytest.fixture(scope="module")
def sq():
    """squidpy with its numba kernels as plain Python, since they compile for longer than these tests run."""
    with patch.object(numba.config, "DISABLE_JIT", True):
        return pytest.importorskip("squidpy")


def test_scanpy_neighbors_and_diffmap_accept_topics():
    data = get_fitted_data("titan")
    topics = cs.get.as_anndata(get_fitted_data("titan", masked=True), "titan")
    for cells, rep in [(data, "X_titan"), (topics, "X")]:
        sc.pp.neighbors(cells, use_rep=rep, transformer="sklearn", method="gauss")  # UMAP compiles for over a minute
        sc.tl.diffmap(cells)
        b_cells = (cells.obs["cell_type"] == "CD19+ B").to_numpy()
        graph = cells.obsp["connectivities"][b_cells]
        assert graph[:, b_cells].sum() > 0.7 * graph.sum()
        assert np.isfinite(cells.obsm["X_diffmap"]).all()


@masked_or_not
def test_scanpy_plots_and_ranks_by_weights_and_labels(masked):
    data = get_fitted_data("titan", masked)
    cs.tl.assign(data, "titan")
    cs.tl.to_obs(data, "titan")
    labels, weights = sc.pl.embedding(data, "umap", color=["titan", "titan_Topic_1"], show=False)
    assert ("excluded" in [text.get_text() for text in labels.get_legend().get_texts()]) == masked
    assert weights.collections[0].get_array().max() == np.nanmax(data.obsm["X_titan"][:, 0])

    topics = cs.get.as_anndata(data, "titan")
    dots = sc.pl.dotplot(topics, list(topics.var_names), "titan", return_fig=True).dot_color_df
    assert list(dots.idxmax(axis=1)) == list(dots.index)
    data.X = data.X.log1p()
    sc.tl.rank_genes_groups(data, "titan", groups=["Topic_1"])
    assert (
        len(
            set(data.uns["rank_genes_groups"]["names"]["Topic_1"][:20])
            & set(cs.get.top_genes(data, "titan")["Topic_1"])
        )
        > 10
    )


@masked_or_not
def test_squidpy_spatial_statistics_accept_archetypes(sq, masked):
    data = get_fitted_data("aanet", masked)
    sq.gr.spatial_neighbors_knn(data)
    weights = cs.get.as_anndata(data, "aanet")
    sq.gr.spatial_autocorr(weights, mode="moran")
    assert weights.uns["moranI"]["I"].min() > 0.5
    sq.gr.nhood_enrichment(data, "aanet", n_perms=20, seed=0, show_progress_bar=False)
    assert np.diag(data.uns["aanet_nhood_enrichment"]["zscore"])[:4].min() > 3
    sq.gr.co_occurrence(data, "aanet", interval=4)
    assert np.diag(data.uns["aanet_co_occurrence"]["occ"][..., 0])[:4].min() > 1
    for cells, color in [(data, "aanet"), (weights, "Archetype_1")]:
        ax = sq.pl.spatial_scatter(cells, color=color, shape=None, return_ax=True)
        assert sum(len(points.get_offsets()) for points in ax.collections) >= cells.n_obs


def test_squidpy_ligrec_accepts_archetype_labels(sq):
    data = make_unfitted_data("aanet")
    fit_method("aanet", data, mask_obs=data.obs["cell_type"] != "CD19+ B")
    top = cs.get.top_genes(data, "aanet", 1).iloc[0]
    pairs = pd.DataFrame({"source": top.to_numpy(), "target": "CD79A"})
    result = sq.gr.ligrec(
        data, "aanet", interactions=pairs, use_raw=False, n_perms=50, seed=0, copy=True, show_progress_bar=False
    )
    assert result["pvalues"].loc[(top["Archetype_1"].upper(), "CD79A"), ("Archetype_1", "excluded")] < 0.05


def test_result_survives_spatialdata_round_trip(sq, tmp_path):
    import spatialdata as sd

    data = make_unfitted_data("titan")[:, :300].copy()
    data.var_names = [f"g{i}" for i in range(300)]
    data.obs = pd.DataFrame({"region": pd.Categorical(["cells"] * 700), "id": np.arange(700)}, data.obs_names)
    shapes = sd.models.ShapesModel.parse(data.obsm["spatial"], geometry=0, radius=1.0)
    table = sd.models.TableModel.parse(data, region="cells", region_key="region", instance_key="id")
    tissue = sd.SpatialData(shapes={"cells": shapes}, tables={"table": table})
    fit_method("titan", tissue["table"], mask_obs=np.arange(700) > 9)
    cs.tl.assign(tissue["table"], "titan")
    tissue.write(tmp_path / "tissue.zarr")
    reloaded = sd.read_zarr(tmp_path / "tissue.zarr")["table"]
    assert cs.get.weights(reloaded, "titan").equals(cs.get.weights(tissue["table"], "titan"))


def test_as_anndata_joins_modalities_on_common_cells():
    rna, other = get_fitted_data("titan"), get_fitted_data("aanet", masked=True)[:99:-1].copy()
    other.var_names = "x" + other.var_names
    data = mudata.MuData({"rna": rna, "other": other})
    data.obs["donor"] = data.obs_names.str[0]
    joint = cs.get.as_anndata(data, {"rna": "titan", "other": "aanet"})
    assert joint.shape == (540, 10)
    assert list(joint.obs["donor"]) == list(joint.obs_names.str[0])
    expected = cs.get.weights(other, "aanet").loc[joint.obs_names, "Archetype_1"]
    np.testing.assert_array_equal(joint.to_df()["other:Archetype_1"], expected)
