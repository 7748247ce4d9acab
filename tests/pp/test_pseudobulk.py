import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import cytostate as cs
from helpers import STORAGES, assert_same, convert_storage, round_trip, to_dense


@pytest.fixture
def cells():
    rng = np.random.default_rng(0)
    obs = pd.DataFrame({"donor": rng.integers(4, size=2500), "type": rng.choice(["T/NK", "B", None], 2500)})
    obs["treated"], obs["noise"] = obs["donor"] > 1, rng.random(2500)
    return ad.AnnData(rng.poisson(0.6, (2500, 40)).astype(np.float32), obs.rename(index=str))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("func", ["sum", "mean"])
def test_pseudobulk_matches_pandas(cells, storage, func):
    expected = cells.to_df().astype(float).groupby([cells.obs["donor"], cells.obs["type"]]).agg(func)
    result = cs.pp.pseudobulk(convert_storage(cells, storage), ["donor", "type"], func=func)
    np.testing.assert_allclose(result.X, expected, rtol=1e-12)
    assert list(zip(result.obs["donor"], result.obs["type"], strict=True)) == list(expected.index)
    assert list(result.obs.columns) == ["donor", "type", "n_cells", "treated"]
    assert result.obs["treated"].tolist() == [donor > 1 for donor in result.obs["donor"]]
    assert result.obs["n_cells"].sum() == cells.obs["type"].notna().sum()


def test_pseudobulk_with_many_groups_and_threads_is_exact():
    counts = np.random.default_rng(0).poisson(1, (900, 1000)).astype(np.float32)
    cells = ad.AnnData(counts, {"group": np.arange(900) % 300})
    cells.obs["group"] = cells.obs["group"].where(np.arange(900) < 600)
    result = cs.pp.pseudobulk(cells, "group", n_jobs=3)
    np.testing.assert_array_equal(result.X, counts[:300] + counts[300:600])


@pytest.mark.parametrize("storage", ["dense", "csr_matrix"])
def test_pseudobulk_pools_cells_by_library_size(cells, storage):
    result = cs.pp.pseudobulk(convert_storage(cells, storage), "type", pool_size=7, min_counts=20)
    assert sparse.issparse(result.X) == (storage != "dense")
    counts = cells.X[(cells.obs["type"] == "T/NK") & (cells.X.sum(axis=1) >= 20)]
    counts = counts[np.argsort(-counts.sum(axis=1), kind="stable")][: len(counts) // 7 * 7]
    np.testing.assert_array_equal(
        to_dense(result[result.obs["type"] == "T/NK"].X), counts.reshape(-1, 7, 40).sum(axis=1)
    )
    assert result.obs_names.is_unique


def test_pseudobulk_pools_match_reference_implementation(reference):
    expected = np.load(reference / "expected/xdec/pseudobulk.npz")
    cells = ad.AnnData(expected["counts"], {"type": expected["labels"]})
    for name, equal_depth in {"sums": False, "scaled": True}.items():
        result = cs.pp.pseudobulk(cells, "type", pool_size=5, min_counts=201, equal_depth=equal_depth)
        np.testing.assert_allclose(result.X, expected[name], rtol=1e-9)
        assert result.obs["type"].tolist() == expected["pool_label"].tolist()


@pytest.mark.parametrize("pool_size", [None, 3])
def test_pseudobulk_is_independent_of_storage_and_threads(cells, tmp_path, pool_size):
    cells = convert_storage(cells, "csr_matrix")
    cells.write_h5ad(tmp_path / "cells.h5ad")
    expected = cs.pp.pseudobulk(cells, "type", pool_size=pool_size, n_jobs=1)
    backed = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    assert_same(cs.pp.pseudobulk(backed, "type", pool_size=pool_size, n_jobs=2), expected)
    assert_same(round_trip(expected, tmp_path), expected)


def test_pseudobulk_with_masked_mudata_sums_counts_layer(pbmc):
    import mudata

    genes, mask = np.arange(pbmc.n_vars) % 2 == 0, np.arange(pbmc.n_obs) % 3 > 0
    expected = cs.pp.pseudobulk(pbmc[mask, genes], "cell_type")
    pbmc.X = pbmc.X.log1p()
    pbmc.layers["counts"] = pbmc.X.expm1().rint()
    result = cs.pp.pseudobulk(mudata.MuData({"rna": pbmc}), "cell_type", mask_obs=mask, mask_var=genes)
    assert_same(result.X, expected.X)


def test_pseudobulk_inverts_logs_of_known_base_and_raises_on_other_transforms(cells):
    expected = cs.pp.pseudobulk(cells, "type").X
    counts = cells.X * np.random.default_rng(1).lognormal(2, size=cells.shape).astype(np.float32)
    linear = cs.pp.pseudobulk(ad.AnnData(counts, cells.obs), "type", input_scale="linear").X
    result = cs.pp.pseudobulk(ad.AnnData(np.log2(1 + counts), cells.obs), "type", input_scale="log2")
    np.testing.assert_allclose(result.X, linear, rtol=1e-5)
    np.testing.assert_allclose(
        cs.pp.pseudobulk(ad.AnnData(np.log1p(cells.X), cells.obs), "type").X, expected, rtol=1e-5
    )
    with pytest.raises(ValueError, match="input_scale"):
        cs.pp.pseudobulk(ad.AnnData(np.arcsinh(counts), cells.obs), "type")


def test_pseudobulk_warns_on_groups_below_pool_size(pbmc):
    with pytest.warns(UserWarning, match="CD45RA"):
        cs.pp.pseudobulk(pbmc, "cell_type", pool_size=10)
    with pytest.raises(ValueError, match="Lower pool_size"):
        cs.pp.pseudobulk(pbmc, "cell_type", pool_size=1000)
