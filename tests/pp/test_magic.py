import json
from itertools import islice
from types import SimpleNamespace

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import psutil
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

import cytostate as cs
from cytostate._data.container import Container
from cytostate._methods.smoothing import search
from cytostate._methods.smoothing.diffusion import iter_disparities
from cytostate._methods.smoothing.graph import (
    AffinityKernel,
    build_batch_graph,
    build_cell_graph,
    build_transition_matrix,
)
from cytostate._numerics import neighbors
from cytostate._numerics.matching import correlate_columns
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._results.projection import Query
from cytostate.pp._magic.model import embed_smoothed
from helpers import STORAGES, assert_same, convert_storage, round_trip, to_dense
from transforms import UNITS


@pytest.fixture
def cells(pbmc):
    return pbmc[:250, :300].copy()


def sqrt_normalize(counts):
    counts = to_dense(counts).astype(np.float64)
    return np.sqrt(1e4 * counts / counts.sum(axis=1, keepdims=True))


def compute_dense_transition(points, k=5, max_neighbors=15):
    distances = cdist(points, points)
    ranked = np.sort(distances)
    affinity = np.exp(-distances / ranked[:, [k]]) * (distances <= ranked[:, [max_neighbors]])
    affinity[affinity < 1e-4] = 0
    graph = affinity + affinity.T
    return graph / graph.sum(axis=1, keepdims=True)


def project_cells(adata, model):
    return embed_smoothed(Query(Container(adata), "new", np.ones(adata.n_obs, dtype=bool)), model)


@pytest.fixture(scope="module")
def magic_reference(reference):
    directory = reference / "expected" / "smoothing"
    inputs = np.load(directory / "magic_input.npz")
    adata = ad.AnnData(inputs["X"], obs={"batch": inputs["batch"]}, obsm={"pca": inputs["pca"]})
    return adata, np.load(directory / "magic_expected.npz"), json.loads((directory / "magic_cases.json").read_text())


@pytest.mark.parametrize("name", ["default", "decay40", "knn10_decay2", "mnn", "mnn_theta"])
def test_magic_graph_and_values_match_reference(magic_reference, name):
    adata, expected, cases = magic_reference
    case = cases["cases"][name]
    kernel = AffinityKernel(case["knn"], case.get("knn_max", adata.n_obs), case["decay"])
    mixing = {"beta": case.get("beta", 1), "theta": case.get("theta", 0.5)}
    common = kernel, ThreadExecutor(1)
    if batch_key := case.get("sample_idx"):
        graph = build_batch_graph(
            adata.obsm["pca"], Container(adata).get_groups(batch_key).get_member_indices(), *common, **mixing
        )
    else:
        graph = build_cell_graph(adata.obsm["pca"], *common)
    expected_graph = sparse.csr_array(
        tuple(expected[f"{name}_K_{part}"] for part in ("data", "indices", "indptr"))
    ).toarray()
    tolerance = 1e-4 if case["decay"] == 40 else 1e-5
    np.testing.assert_array_equal(graph.toarray() > 0, expected_graph > 0)
    np.testing.assert_allclose(graph.toarray(), expected_graph, rtol=0, atol=tolerance)
    result = cs.pp.magic(adata, use_rep="pca", batch_key=batch_key, copy=True, **vars(kernel), **mixing)
    np.testing.assert_allclose(result.layers["magic"], expected[f"{name}_t3"], rtol=0, atol=10 * tolerance)


@pytest.mark.parametrize(("t", "name"), [(1, "t1"), (10, "t10"), ("auto", "auto")])
def test_magic_steps_match_reference(magic_reference, t, name):
    adata, expected, cases = magic_reference
    result = cs.pp.magic(adata, t=t, use_rep="pca", copy=True)
    np.testing.assert_allclose(result.layers["magic"], expected[f"default_{name}"], rtol=0, atol=1e-4)
    assert result.uns["magic"]["t"] == (cases["auto"]["t"] if t == "auto" else t)


def test_iter_disparities_matches_reference(magic_reference):
    adata, _, cases = magic_reference
    transition = build_transition_matrix(
        build_cell_graph(adata.obsm["pca"], AffinityKernel(5, 15, 1), ThreadExecutor(1))
    )
    curve = list(islice(iter_disparities(transition, adata.X, ThreadExecutor(1)), 20))
    np.testing.assert_allclose(curve, cases["auto"]["disparity_step_1_to_20"], rtol=1e-3)


def test_magic_matches_dense_formulas(cells):
    cs.pp.magic(cells, use_rep="X_umap", n_pcs=20)
    expected = np.linalg.matrix_power(compute_dense_transition(cells.obsm["X_umap"]), 3) @ sqrt_normalize(cells.X)
    np.testing.assert_allclose(cells.layers["magic"], expected, atol=1e-4)
    centred, scores = expected - expected.mean(axis=0), cells.obsm["X_magic"]
    np.testing.assert_allclose(cells.uns["magic"]["model"]["mean"], expected.mean(axis=0), atol=1e-4)
    np.testing.assert_allclose(scores, centred @ cells.varm["magic"], atol=1e-3)
    np.testing.assert_allclose(np.linalg.norm(scores, axis=0), np.linalg.svd(centred)[1][:20], rtol=1e-2)


def test_magic_scores_match_pca_of_layer(pbmc):
    cs.pp.magic(pbmc)
    centred = pbmc.layers["magic"] - pbmc.layers["magic"].mean(axis=0)
    np.testing.assert_allclose(pbmc.obsm["X_magic"], centred @ pbmc.varm["magic"], atol=2e-3)
    lengths = np.linalg.norm(pbmc.obsm["X_magic"], axis=0)
    np.testing.assert_allclose(lengths[:20], np.linalg.svd(centred, compute_uv=False)[:20], rtol=1e-2)


def test_magic_predicts_held_out_molecules(pbmc):
    counts = to_dense(pbmc.X).astype(int)
    half = np.random.default_rng(0).binomial(counts, 0.5)
    adata, held_out = ad.AnnData(half), sqrt_normalize(counts - half)
    cs.pp.magic(adata)
    error = np.mean((adata.layers["magic"] - held_out) ** 2)
    assert error < 0.9 * np.mean((sqrt_normalize(half).mean(axis=0) - held_out) ** 2)
    assert error < 0.65 * np.mean((sqrt_normalize(half) - held_out) ** 2)


def test_magic_auto_stops_one_step_after_convergence(cells):
    from scipy.spatial import procrustes

    cs.pp.magic(cells, t="auto", use_rep="X_umap")
    curve, first = cells.uns["magic"]["selection"], sqrt_normalize(cells.X)
    assert curve["disparity"][0] == pytest.approx(
        procrustes(first, compute_dense_transition(cells.obsm["X_umap"]) @ first)[2], 1e-4
    )
    assert (
        curve["t"][curve["chosen"]].item() == cells.uns["magic"]["t"] == curve["t"][curve["disparity"] < 1e-3].min() + 1
    )


@pytest.mark.parametrize("storage", STORAGES)
def test_magic_is_invariant_to_storage_and_threads(cells, storage):
    expected, actual = (
        cs.pp.magic(cells, copy=True, n_jobs=1),
        cs.pp.magic(convert_storage(cells, storage), copy=True, n_jobs=2),
    )
    assert_same(expected, actual)


def test_magic_backed_and_dask_match_in_memory(tmp_path):
    import dask.array

    adata = cs.datasets.planted_topics(2100, 4, n_genes=200, depth=60)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    lazy = ad.AnnData(dask.array.from_array(to_dense(adata.X), chunks=(500, -1)), obs=adata.obs, var=adata.var)
    backed = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    for data, n_jobs in [(adata, 1), (lazy, 2), (backed, 2)]:
        cs.pp.magic(data, n_pcs=10, n_jobs=n_jobs)
        np.testing.assert_array_equal(data.layers["magic"], adata.layers["magic"])
        np.testing.assert_array_equal(data.obsm["X_magic"], adata.obsm["X_magic"])
    backed.file.close()


def test_magic_gene_subset_matches_full_layer(cells):
    whole = cs.pp.magic(cells, copy=True)
    genes = cells.var_names[[200, 3]]
    cs.pp.magic(cells, genes=genes.str.lower())
    assert "magic" not in cells.layers  # where the other genes would read as zeros
    pd.testing.assert_frame_equal(cells.obsm["magic"], whole.to_df("magic")[genes], check_column_type=False)
    cs.pp.magic(cells, expression=False)
    assert "magic" not in cells.obsm
    np.testing.assert_array_equal(cells.obsm["X_magic"], whole.obsm["X_magic"])


def test_magic_genes_match_symbol_column(cells):
    expected = cs.pp.magic(cells, genes=cells.var_names[7], copy=True).obsm["magic"]
    cells.var["gene_symbols"], cells.var_names = cells.var_names, [f"ENSG{i:011d}" for i in range(cells.n_vars)]
    cs.pp.magic(cells, genes=expected.columns)
    np.testing.assert_array_equal(cells.obsm["magic"], expected)


@pytest.mark.parametrize(("name", "text"), [("twice", "unique"), ("THRA1/BTR", "cannot store '/'")])
def test_magic_raises_on_invalid_gene_name(cells, name, text):
    cells.var["symbol"] = ["twice", "twice", "THRA1/BTR", *cells.var_names[3:]]
    with pytest.raises(ValueError, match=text):
        cs.pp.magic(cells, genes=name, gene_symbols="symbol")


def test_magic_masks_match_subset(cells):
    obs, var = np.arange(250) % 3 > 0, np.arange(300) >= 100
    part = cs.pp.magic(cells[obs], copy=True)
    cs.pp.magic(cells, mask_obs=obs)
    np.testing.assert_array_equal(cells.layers["magic"][obs], part.layers["magic"])
    assert np.isnan(cells.layers["magic"][~obs]).all()
    assert np.isnan(cells.obsm["X_magic"][~obs]).all()
    cs.pp.magic(cells, mask_var=var, n_pcs=200)
    values = sqrt_normalize(cells.X)  # the library size includes every gene
    expected = np.linalg.matrix_power(compute_dense_transition(values[:, var]), 3) @ values
    np.testing.assert_allclose(cells.layers["magic"], expected, atol=1e-4)
    cs.pp.magic(cells, mask_var=var, genes=cells.var_names[[150, 0]], n_pcs=200)
    np.testing.assert_allclose(cells.obsm["magic"], expected[:, [150, 0]], atol=1e-4)
    assert not cells.varm["magic"][~var].any()


@pytest.mark.parametrize("unit", ["cpm", "tpm", "fpkm"])
def test_magic_normalizes_linear_input_like_counts(cells, unit):
    cells.X = UNITS[unit](to_dense(cells.X)).astype(np.float32)
    expected = np.linalg.matrix_power(compute_dense_transition(cells.obsm["X_umap"]), 3) @ sqrt_normalize(cells.X)
    cs.pp.magic(cells, use_rep="X_umap")
    np.testing.assert_allclose(cells.layers["magic"], expected, atol=1e-3)
    model = cells.uns["magic"]["model"]
    np.testing.assert_allclose(
        project_cells(ad.AnnData(cells.X * 7, var=cells.var), model), project_cells(cells, model), atol=1e-2
    )


def test_magic_does_not_transform_log_input(cells):
    counts = cells.X
    cells.X = np.log1p(sqrt_normalize(counts) ** 2).astype(np.float32)
    cells.layers["counts"], cells.raw = counts, cells.copy()
    expected = np.linalg.matrix_power(compute_dense_transition(cells.obsm["X_umap"]), 3) @ cells.X
    np.testing.assert_allclose(cs.pp.magic(cells, use_rep="X_umap", copy=True).layers["magic"], expected, atol=1e-4)
    subset = cs.pp.magic(cells[:, [9, 2, 5]], use_rep="X_umap", use_raw=True, copy=True)
    np.testing.assert_allclose(subset.layers["magic"], expected[:, [9, 2, 5]], atol=1e-4)


def test_magic_uses_precomputed_graph(cells):
    ring = sparse.csr_matrix(4 * np.roll(np.eye(250), 1, axis=1))
    cells.obsp["ring_connectivities"], cells.uns["ring"] = ring, {"connectivities_key": "ring_connectivities"}
    values = sqrt_normalize(cells.X)
    expected = (np.roll(values, 1, axis=0) + values + np.roll(values, -1, axis=0)) / 3
    for key in ("ring", "ring_connectivities"):
        cs.pp.magic(cells, t=1, neighbors_key=key)
        np.testing.assert_allclose(cells.layers["magic"], expected, atol=1e-4)


def test_magic_batch_key_removes_batch_shift():
    values = np.random.default_rng(0).normal(size=(201, 20))
    values[::2, 0] += 20
    adata = ad.AnnData(values, obs={"batch": ["a/1", "b"] * 100 + ["alone"]})

    def measure_batch_gap(**options):
        first = cs.pp.magic(adata, copy=True, **options).layers["magic"][:, 0]
        return abs(first[:-1:2].mean() - first[1::2].mean())

    assert measure_batch_gap(batch_key="batch") < 5
    assert measure_batch_gap() > 19
    assert measure_batch_gap(batch_key="batch", beta=0) > 19


def test_magic_approximate_neighbors_match_exact(pbmc, monkeypatch):
    exact = cs.pp.magic(pbmc, copy=True).layers["magic"]
    monkeypatch.setattr(search, "MAX_EXACT_POINTS", 500)
    monkeypatch.setattr(neighbors, "_POINTS_PER_LIST", 2)  # so that a query probes a ninth of the lists
    cs.pp.magic(pbmc)
    assert 0 < np.linalg.norm(pbmc.layers["magic"] - exact) < 0.03 * np.linalg.norm(exact - exact.mean(axis=0))


@pytest.mark.parametrize("case", ["copies", "empty", "three_cells", "one_gene", "repeated_names", "unweighted"])
def test_magic_degenerate_input_stays_in_range(cells, case):
    values, options = (
        to_dense(cells.X),
        {"unweighted": {"decay": None}, "three_cells": {"n_neighbors": 2}}.get(case, {}),
    )
    values[: 40 * (case == "copies")] = values[0]
    if case == "empty":
        values[:3], values[:, :3] = 0, 0
    adata = ad.AnnData({"three_cells": values[:3], "one_gene": values[:, 5:6] - 0.5}.get(case, values))
    if case == "repeated_names":
        adata.var_names = ["twice", "twice", *adata.var_names[2:]]
    cs.pp.magic(adata, t="auto", **options)
    assert np.isfinite(adata.obsm["X_magic"]).all()
    assert min(adata.X.min(), 0) - 1e-5 <= adata.layers["magic"].min() < adata.layers["magic"].max() <= 100


def test_magic_mudata_is_reproducible_from_stored_params(cells, tmp_path):
    mdata = mudata.MuData({"rna": cells.copy(), "other": cells[:9, :5].copy().T})
    cs.pp.magic(mdata, mod="rna", t="auto", genes=list(cells.var_names[:2]))
    stored = round_trip(mdata, tmp_path, "h5mu")["rna"]
    assert_same(stored, mdata["rna"])
    cs.pp.magic(cells, **stored.uns["magic"]["params"])
    assert_same(cells.obsm["magic"], stored.obsm["magic"])


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"t": 0}, ValueError, "t must be"),
        ({"t": "best"}, ValueError, "'auto'"),
        ({"n_neighbors": 250}, ValueError, "only 250 cells"),
        ({"max_neighbors": 2}, ValueError, "at least 5"),
        ({"decay": -1}, ValueError, "decay must be"),
        ({"theta": 2}, ValueError, "between 0 and 1"),
        ({"genes": ["nothing"]}, KeyError, "not in the genes"),
        ({"genes": "HES4", "expression": False}, ValueError, "stores none"),
        ({"use_rep": "X_pca"}, KeyError, "obsm"),
        ({"batch_key": "donor"}, KeyError, "obs"),
        ({"neighbors_key": "neighbors"}, KeyError, "sc.pp.neighbors"),
        ({"neighbors_key": "distances"}, ValueError, "holds distances"),
        ({"neighbors_key": "distances", "batch_key": "cell_type"}, ValueError, "precomputed graph"),
        ({"layer": "holes"}, ValueError, "NaN"),
        ({"layer": "flat"}, ValueError, "All cells are the same"),
        ({"key_added": "flat"}, ValueError, "already exists"),
    ],
)
def test_magic_invalid_input_raises_without_mutation(cells, options, error, text):
    cells.obsp["distances"] = sparse.eye(250, format="csr")
    cells.layers.update(holes=np.full(cells.shape, np.nan), flat=np.ones(cells.shape))
    before = cells.copy()
    with pytest.raises(error, match=text):
        cs.pp.magic(cells, **options)
    assert_same(cells, before)


def test_magic_raises_on_insufficient_memory(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**9))
    adata = ad.AnnData(sparse.csr_matrix((30_000, 20_000), dtype=np.float32))
    with pytest.raises(MemoryError, match=r"needs 2.4 GB.*genes=.*expression=False"):
        cs.pp.magic(adata)


def test_embed_smoothed_projects_cells_independently(pbmc, tmp_path):
    cs.pp.magic(pbmc, expression=False)
    model, scores = round_trip(pbmc, tmp_path).uns["magic"]["model"], pbmc.obsm["X_magic"]
    shuffled = pbmc[:, np.random.default_rng(0).permutation(pbmc.n_vars)].copy()
    actual = project_cells(shuffled, model)
    assert correlate_columns(actual, scores).diagonal()[:10].min() > 0.97
    np.testing.assert_allclose(project_cells(shuffled[5:6], model), actual[5:6], atol=1e-4)
    assert correlate_columns(project_cells(shuffled[:, :600], model), scores).diagonal()[:5].min() > 0.97


def test_embed_smoothed_converts_counts_to_training_scale(pbmc):
    logged = ad.AnnData(np.log1p(sqrt_normalize(pbmc.X) ** 2), var=pd.DataFrame(index=pbmc.var_names))
    cs.pp.magic(logged, expression=False)
    model = logged.uns["magic"]["model"]
    np.testing.assert_allclose(project_cells(logged[:1], model), project_cells(logged, model)[:1], atol=1e-4)
    np.testing.assert_allclose(project_cells(pbmc, model), project_cells(logged, model), atol=1e-2)


def test_project_after_magic_recovers_training_affinities(pbmc):
    new = pbmc.copy()
    cs.pp.magic(pbmc, expression=False)
    cs.tl.aanet(pbmc, 4, model="linear")
    cs.tl.project(new, pbmc, "aanet")
    assert correlate_columns(new.obsm["X_aanet"], pbmc.obsm["X_aanet"]).diagonal().min() >= 0.95
