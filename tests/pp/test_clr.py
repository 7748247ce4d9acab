import anndata as ad
import numpy as np
import pytest
from scipy import sparse

import cytostate as cs
from helpers import STORAGES, assert_same, convert_storage, round_trip, to_dense


@pytest.fixture
def counts():
    return cs.datasets.planted_topics(60, 3, n_genes=50, depth=80)


def compute_expected_clr(x, per, flavor):
    x, axis = to_dense(x).astype(np.float64), int(per == "cell")
    logs = np.log(x) if flavor == "standard" else np.log1p(x)
    center = logs.mean(axis=axis, keepdims=True)
    return np.log1p(x / np.exp(center)) if flavor == "seurat" else logs - center


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("per", ["gene", "cell"])
@pytest.mark.parametrize("flavor", ["seurat", "stoeckius", "standard"])
def test_clr_matches_formula(counts, storage, per, flavor):
    counts.X = to_dense(counts.X) + (flavor == "standard")
    cells = convert_storage(counts, storage)
    cs.pp.clr(cells, per=per, flavor=flavor)
    np.testing.assert_allclose(to_dense(cells.layers["clr"]), compute_expected_clr(counts.X, per, flavor), atol=2e-6)
    assert sparse.issparse(cells.layers["clr"]) == (flavor == "seurat" and sparse.issparse(cells.X))
    np.testing.assert_array_equal(to_dense(cells.X), counts.X)


@pytest.mark.parametrize("per", ["gene", "cell"])
def test_clr_matches_seurat(reference, per):
    stored = np.load(reference / "expected" / "titan" / "clr_seurat.npz")
    cells = cs.pp.clr(ad.AnnData(stored["counts"]), per=per, copy=True)
    np.testing.assert_allclose(cells.layers["clr"], stored[f"clr_per_{per}"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("per", ["gene", "cell"])
@pytest.mark.parametrize("storage", ["dense", "csr_matrix"])
def test_clr_is_independent_of_backend_and_threads(tmp_path, per, storage):
    dask_array = pytest.importorskip("dask.array")
    cells = convert_storage(cs.datasets.planted_topics(1100, 3, n_genes=30, depth=20), storage)
    cells.write_h5ad(tmp_path / "counts.h5ad")
    backed, lazy = ad.read_h5ad(tmp_path / "counts.h5ad", backed="r"), cells.copy()
    lazy.X = dask_array.from_array(cells.X, chunks=(400, -1), asarray=False)
    for data, n_jobs in ((cells, 2), (backed, 1), (lazy, 2)):
        cs.pp.clr(data, per=per, n_jobs=n_jobs)
    np.testing.assert_allclose(to_dense(cells.layers["clr"]), compute_expected_clr(cells.X, per, "seurat"), atol=2e-6)
    assert_same(cells.layers["clr"], backed.layers["clr"])
    assert_same(cells.layers["clr"], lazy.layers["clr"].compute())


def test_clr_reads_counts_layer_and_round_trips(counts, tmp_path):
    expected = cs.pp.clr(counts, copy=True)
    counts.layers["counts"], counts.X = counts.X, counts.X.log1p()
    cs.pp.clr(counts)
    assert counts.uns["clr"]["input"] == ".layers['counts']"
    assert_same(counts.layers["clr"], expected.layers["clr"])
    assert_same(round_trip(counts, tmp_path), counts)


def test_clr_with_invalid_input_leaves_data_unchanged(counts):
    counts.layers["mine"], counts.layers["arcsinh"] = counts.X.copy(), (counts.X / 5).arcsinh()
    before = counts.copy()
    for options, message in [
        ({"flavor": "standard"}, "has zeros"),
        ({"per": 1}, "per must be one of"),
        ({"layer": "arcsinh"}, "input_scale"),
        ({"key_added": "mine"}, "already exists"),
    ]:
        with pytest.raises(ValueError, match=message):
            cs.pp.clr(counts, **options)
    assert_same(counts, before)
