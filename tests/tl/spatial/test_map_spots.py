import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy.special import softmax

import cytostate as cs
from cytostate._numerics.matching import correlate_columns
from helpers import STORAGES, assert_same, convert_storage, round_trip, to_dense
from xenografts import make_grid, simulate_patches


@pytest.fixture(scope="module")
def pseudospot_split(_pbmc):
    cells = _pbmc[_pbmc.obs["cell_type"].isin(["CD14+ Monocyte", "CD19+ B", "CD56+ NK", "CD4+/CD25 T Reg"])].copy()
    return cs.datasets.pseudospots(cells[1::2], "cell_type", 120), cells[::2].copy(), cells[1::2].copy()


@pytest.fixture
def spots(pseudospot_split):
    return pseudospot_split[0].copy()


@pytest.fixture
def cells(pseudospot_split):
    return pseudospot_split[1].copy()


def compute_rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


def map_to_weights(spots, cells, key="cell_type", **options):
    return cs.tl.map_spots(spots, cells, key, copy=True, **options).obsm[f"X_{key}"]


@pytest.mark.parametrize(
    ("file", "part", "limit", "poisson", "standardize"),
    [
        ("pseudospots", "matched", 0.10, 0.081, 0.089),
        ("pseudospots", "shifted", 0.10, 0.095, 0.264),
        ("cellmix", "matched", 0.15, 0.145, 0.129),
        ("cellmix", "shifted", 0.22, 0.212, 0.313),
    ],
)
def test_map_spots_recovers_reference_mixtures(reference, file, part, limit, poisson, standardize):
    both = ad.read_h5ad(reference / "expected" / "smoothing" / f"mapping_{file}.h5ad")
    cells, spots = both[both.obs["set"] == "reference"].copy(), both[both.obs["set"] == part].copy()
    cells.obs["cell_type"] = cells.obsm["truth"].argmax(axis=1)
    error = compute_rmse(map_to_weights(spots, cells), spots.obsm["truth"])
    assert error <= limit
    assert error == pytest.approx(poisson, abs=0.01)
    assert compute_rmse(map_to_weights(spots, cells, method="standardize"), spots.obsm["truth"]) == pytest.approx(
        standardize, abs=0.01
    )


def test_map_spots_on_visium_returns_proportions(reference):
    spots, cells = (ad.read_h5ad(reference / "data" / f"lymph_node_{name}.h5ad") for name in ("visium", "reference"))
    cs.tl.map_spots(spots, cells, "cell_type")
    weights = cs.get.weights(spots, "cell_type")
    assert weights.shape == (1000, 11)
    np.testing.assert_allclose(weights.sum(axis=1), 1, atol=1e-5)


@pytest.mark.parametrize("method", ["poisson", "standardize", "adversarial"])
def test_map_spots_recovers_and_stores_fractions(spots, cells, method, tmp_path):
    cs.tl.map_spots(spots, cells, "cell_type", method=method, n_steps=30)
    weights, truth = cs.get.weights(spots, "cell_type"), spots.obsm["truth"]
    assert weights.columns.tolist() == spots.uns["types"].tolist()
    np.testing.assert_allclose(weights.sum(axis=1), 1, atol=1e-5)
    assert compute_rmse(weights.to_numpy(), truth) < 0.5 * compute_rmse(truth.mean(axis=0), truth)
    assert spots.uns["cell_type"]["projected"]
    assert (spots.obs["cell_type_error"] > 0).all()
    assert {"CD79A", "CD79B"} & set(cs.get.top_genes(spots, "cell_type", 5)["CD19+ B"])
    assert_same(round_trip(spots, tmp_path), spots)


def test_map_spots_is_robust_to_platform_factors_and_composition_shift():
    rng = np.random.default_rng(0)
    profiles = rng.dirichlet(np.full(200, 0.3), 3)
    truth = np.vstack([np.eye(3), rng.dirichlet([0.2, 0.2, 1], 200)])
    cells = ad.AnnData(np.round(1e7 * profiles), obs={"cell_type": ["T/NK", "a", "b"]})
    spots = ad.AnnData(rng.poisson(1e5 * truth @ profiles * rng.lognormal(0, 1, 200)))
    assert compute_rmse(map_to_weights(spots, cells), truth) < 0.02


def test_map_spots_error_detects_state_missing_from_reference(spots, cells):
    cs.tl.map_spots(spots, cells[cells.obs["cell_type"] != "CD56+ NK"], "cell_type")
    assert np.corrcoef(spots.obs["cell_type_error"], spots.obsm["truth"][:, 3])[0, 1] > 0.4


def test_align_adversarially_removes_offset_pointwise():
    import torch

    from cytostate._methods.mapping.adversarial import align_adversarially

    truth, cells = np.random.default_rng(0).normal(size=(2, 300, 4))
    state = torch.get_rng_state()
    aligned = align_adversarially(truth + np.array([1, 0, 0, 0]), cells, 200, np.random.default_rng(0))
    assert compute_rmse(aligned, truth) < 0.25  # 0.5 before
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("key", ["aanet", "titan"])
def test_map_spots_with_component_result_recovers_mean_weights(pseudospot_split, key):
    spots, training, held_out = (part.copy() for part in pseudospot_split)
    cs.tl.aanet(training, 3, model="linear") if key == "aanet" else cs.tl.titan(training, 3)
    cs.tl.project(held_out, training, key)
    truth = spots.obsm["cells"] @ held_out.obsm[f"X_{key}"] / np.asarray(spots.obsm["cells"].sum(axis=1))
    cs.tl.map_spots(spots, training, key)
    assert correlate_columns(spots.obsm[f"X_{key}"], truth).diagonal().min() > 0.75
    assert_same(cs.get.loadings(spots, key), cs.get.loadings(training, key))
    assert (key in spots.obs) == (key == "aanet")


@pytest.mark.parametrize("storage", STORAGES)
def test_map_spots_is_independent_of_storage_and_n_jobs(spots, cells, storage):
    actual = map_to_weights(convert_storage(spots, storage), convert_storage(cells, storage), n_jobs=2)
    np.testing.assert_array_equal(actual, map_to_weights(spots, cells, n_jobs=1))


def test_map_spots_matches_gene_symbols_and_reads_counts_layer(spots, cells):
    expected = map_to_weights(spots, cells)
    cells = cells[:, ::-1].copy()
    cells.layers["counts"], cells.X = cells.X, np.log1p(to_dense(cells.X))
    spots.var["symbol"], spots.var_names = spots.var_names.str.lower(), [f"id{i}" for i in range(spots.n_vars)]
    mdata = mudata.MuData({"rna": spots})
    cs.tl.map_spots(mdata, mudata.MuData({"rna": cells}), "cell_type", gene_symbols="symbol")
    np.testing.assert_allclose(spots.obsm["X_cell_type"], expected, atol=2e-3)
    assert spots.varm["cell_type"].all()


def test_map_spots_excludes_masked_empty_and_unlabelled_observations(spots, cells):
    expected = map_to_weights(spots[11:], cells[5:], n_top_genes=300)
    cells.obs.loc[cells.obs_names[:5], "cell_type"] = np.nan
    spots.X = to_dense(spots.X)
    spots.X[10] = 0
    with pytest.warns(UserWarning, match="1 spots have no count"):
        actual = map_to_weights(spots, cells, mask_obs=np.arange(120) >= 10, n_top_genes=300)
    assert np.isnan(actual[:11]).all()
    np.testing.assert_array_equal(actual[11:], expected)


def test_map_spots_with_single_spot_requires_poisson(spots, cells):
    pure = spots.obsm["truth"].max(axis=1).argmax()
    assert map_to_weights(spots[pure], cells).argmax() == spots.obsm["truth"][pure].argmax()
    with pytest.raises(ValueError, match="at least 10 spots"):
        map_to_weights(spots[pure], cells, method="standardize")


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"key": "celltype"}, KeyError, "Did you mean 'cell_type'"),
        ({"key": "same"}, ValueError, "in 1 states"),
        ({"key": "score"}, TypeError, "column of labels"),
        ({"method": "gan"}, ValueError, "method must be"),
        ({"n_top_genes": 2}, ValueError, "at least 4"),
        ({"reference_layer": "scaled"}, ValueError, "In the reference.*reference_layer="),
        ({"reference_gene_symbols": "id"}, ValueError, "Only 0 of"),
        ({"key_added": "types"}, ValueError, "already holds"),
    ],
)
def test_map_spots_invalid_input_raises_without_mutation(spots, cells, options, error, text):
    cells.obs = cells.obs.assign(same="one", score=np.linspace(0, 1, cells.n_obs))
    cells.layers["scaled"], cells.var["id"] = to_dense(cells.X) - 1, pd.RangeIndex(cells.n_vars)
    before = spots.copy()
    with pytest.raises(error, match=text):
        cs.tl.map_spots(spots, cells, **{"key": "cell_type", **options})
    assert_same(spots, before)


def simulate_shallow_bins(side, is_structured, seed=0):
    """Return bins of about 40 counts, a reference with three types, and the true fractions."""
    rng = np.random.default_rng(seed)
    profiles = rng.gamma(6, size=(3, 200))
    profiles /= profiles.sum(axis=1, keepdims=True)
    types = np.arange(300) % 3
    reference = AnnData(rng.poisson(2000 * profiles[types]), obs=pd.DataFrame({"type": types}).rename(index=str))
    truth = softmax(2 * simulate_patches(side, 3, 4, rng), axis=1)
    points = make_grid(side) if is_structured else rng.permutation(make_grid(side))
    return AnnData(rng.poisson(40 * truth @ profiles), obsm={"spatial": points}), reference, truth


def compute_mapping_error(bins, reference, truth, **options):
    fractions = cs.tl.map_spots(bins, reference, "type", copy=True, **options).obsm["X_type"]
    return np.sqrt(np.mean((fractions - truth) ** 2))


def test_map_spots_borrows_strength_from_neighboring_bins():
    inputs = simulate_shallow_bins(40, is_structured=True)
    assert compute_mapping_error(*inputs) < 0.7 * compute_mapping_error(*inputs, spatial_key=None)


def test_map_spots_loses_nothing_to_uninformative_coordinates():
    inputs = simulate_shallow_bins(40, is_structured=False)
    assert compute_mapping_error(*inputs) <= compute_mapping_error(*inputs, spatial_key=None)


def test_map_spots_background_term_reduces_error_under_nonspecific_signal(monkeypatch):
    reference, rng = simulate_shallow_bins(5, is_structured=True)[1], np.random.default_rng(1)
    truth = rng.dirichlet([0.3] * 3, 400)
    reference.X = reference.X * (np.arange(200) % 3 == np.arange(300)[:, None] % 3)
    profiles = np.array([reference.X[i::3].sum(axis=0) / reference.X[i::3].sum() for i in range(3)])
    spots = AnnData(rng.poisson(3000 * (0.7 * truth @ profiles + 0.3 / 200)))
    error = compute_mapping_error(spots, reference, truth)
    monkeypatch.setattr("cytostate._methods.mapping.platform._INITIAL_BACKGROUND", 0.0)
    assert error < 0.9 * compute_mapping_error(spots, reference, truth)
