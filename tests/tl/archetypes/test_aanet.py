import multiprocessing
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import torch
from scipy import sparse

import cytostate as cs
from cytostate._numerics.matching import match_columns
from helpers import STORAGES, assert_same, convert_storage, round_trip


def compute_accuracy(adata, truth=None, vertices=None, scale=1):
    """Return the vertex error, the mean correlation and the mean absolute error."""
    truth = adata.obsm["true_weights"] if truth is None else truth
    weights = adata.obsm["X_aanet"][: len(truth)]
    order, r = match_columns(truth, weights)
    distances = 0 if vertices is None else np.linalg.norm(adata.uns["aanet"]["archetypes"][order] - vertices, axis=1)
    return np.mean(distances) / scale, r.mean(), np.abs(weights[:, order] - truth).mean()


def make_embedded_adata(points):
    return ad.AnnData(obs=pd.DataFrame(index=np.arange(len(points)).astype(str)), obsm={"X_custom": points})


@pytest.fixture
def counts():
    return cs.datasets.curved_simplex(600, 3, counts=True, radius=0.5, n_features=200)


@pytest.mark.parametrize(
    ("name", "vertex_error", "r", "mae", "weight", "k"),
    [
        ("tetra_r2_n2000", 0.2, 0.995, 0.035, 1, 4),
        ("tetra_r2", 0.17, 0.996, 0.032, 1, 4),
        ("tetra_r5", 0.25, 0.989, 0.05, 1, 4),
        ("tetra_r2_d50", 0.25, 0.991, 0.032, 1, 4),
        ("rnamix_pca", np.inf, 0.963, 0.06, 0, None),
        ("rnamix_pca_nodepth", np.inf, 0.967, 0.055, 0, 3),
    ],
)
@pytest.mark.filterwarnings("ignore:The cells form separate clusters")
def test_aanet_reference_files_meet_accuracy_bounds(reference, name, vertex_error, r, mae, weight, k):
    expected = np.load(reference / f"expected/aanet/{name}.npz")
    adata = make_embedded_adata(expected["X"])
    cs.tl.aanet(adata, 3 if k is None else None, use_rep="X_custom")
    assert len(adata.uns["aanet"]["names"]) == (k or 3)
    assert adata.uns["aanet"]["network_weight"] == weight
    actual = compute_accuracy(adata, expected["true_affinity"], expected["true_vertices"], expected["scale"])
    assert actual[0] <= vertex_error
    assert actual[1] >= r
    assert actual[2] <= mae


def test_aanet_rna_mixture_recovers_proportions(reference):
    adata = ad.read_h5ad(reference / "data/rnamix_celseq2.h5ad")
    with pytest.warns(UserWarning, match="thin branches.*n_archetypes=3"):
        cs.tl.aanet(adata)
    assert compute_accuracy(adata, adata.obs[["H2228_prop", "H1975_prop", "HCC827_prop"]].to_numpy())[1] > 0.967


def test_aanet_smoothed_tumour_recovers_lineages(reference, tmp_path):
    adata = ad.read_h5ad(reference / "data/tnbc_wu2021_cid4465.h5ad")
    cs.pp.magic(adata, expression=False)
    cs.tl.aanet(adata, 6)
    assert adata.uns["aanet"]["input"] == ".obsm['X_magic']"
    assert {"COL1A1", "IGKC", "CD74"} <= set(cs.get.top_genes(adata, "aanet", 5).to_numpy().ravel())
    assert_same(adata, round_trip(adata, tmp_path))


def test_aanet_nonlinear_simplex_network_beats_linear_fit(tmp_path):
    adata = cs.datasets.curved_simplex(1500, 3, radius=3, n_features=10, noise=0.03)
    truth = adata.obsm["true_weights"], adata.varm["true_loadings"].T
    linear = compute_accuracy(cs.tl.aanet(adata, 3, model="linear", copy=True), *truth)
    cs.tl.aanet(adata, range(2, 6))
    entry, (vertex_error, r, mae) = adata.uns["aanet"], compute_accuracy(adata, *truth)
    assert entry["selection"].query("chosen")["k"].item() == 3
    assert vertex_error < linear[0] / 3
    assert r > 0.99 > linear[1]
    assert mae < 0.055
    assert adata[entry["extrema"]].obsm["true_weights"].max(axis=0).min() > 0.8
    np.testing.assert_allclose(adata.varm["aanet"], entry["archetypes"].T, atol=1e-5)

    weights = adata.obsm["X_aanet"]
    assert weights.min() >= 0
    np.testing.assert_allclose(weights.sum(axis=1), 1, atol=1e-5)
    assert (np.diff(weights.mean(axis=0)) < 0).all()
    assert ((adata.obs["aanet"] == "uncommitted") == (weights.max(axis=1) <= 0.5)).all()
    for suffix in ("h5ad", "zarr"):
        assert_same(adata, round_trip(adata, tmp_path, suffix))
    np.testing.assert_array_equal(cs.tl.aanet(adata, 3, copy=True).obsm["X_aanet"], weights)


def test_aanet_nearly_closed_simplex_is_recovered():
    adata = cs.datasets.curved_simplex(2000, 3, radius=10)
    cs.tl.aanet(adata, 3)
    assert compute_accuracy(adata)[1] > 0.975


def test_aanet_clusters_use_linear_fit_by_default():
    rng = np.random.default_rng(0)
    truth = np.repeat(np.vstack([np.eye(3), 0.16 + 0.52 * np.eye(3), np.full(3, 1 / 3)]), 50, axis=0)
    adata = make_embedded_adata(truth @ np.eye(3, 10) + 0.02 * rng.standard_normal((350, 10)))
    with pytest.warns(UserWarning, match="thin branches.*n_archetypes=3"):
        cs.tl.aanet(adata, use_rep="X_custom")
    assert adata.uns["aanet"]["network_weight"] == 0
    assert compute_accuracy(adata, truth)[1] > 0.99
    cs.tl.aanet(adata, 3, use_rep="X_custom", model="network", device="cpu")
    assert adata.uns["aanet"]["network_weight"] == 1


def test_aanet_outliers_are_flagged_and_ignored():
    rng = np.random.default_rng(0)
    clean = cs.datasets.curved_simplex(4000, 4, n_features=8, noise=0.02)
    outliers = np.vstack([3 * rng.standard_normal((40, 8)), 2 + 0.02 * rng.standard_normal((30, 8))])
    adata = make_embedded_adata(np.vstack([clean.X, outliers]))
    truth = clean.obsm["true_weights"], clean.varm["true_loadings"].T
    cs.tl.aanet(adata, 4, use_rep="X_custom")
    assert adata.obs["aanet_outlier"][4000:].all()
    assert adata.obs["aanet_outlier"][:4000].mean() < 0.01
    assert compute_accuracy(adata, *truth)[0] < 0.15
    cs.tl.aanet(adata, 4, use_rep="X_custom", drop_outliers=False, model="linear")
    assert not adata.obs["aanet_outlier"].any()
    assert compute_accuracy(adata, *truth)[0] > 1


def test_aanet_counts_are_decoded_to_genes():
    counts = cs.datasets.curved_simplex(2000, 3, counts=True, radius=0.5, n_features=200)
    cs.tl.aanet(counts, 3)
    assert counts.uns["aanet"]["covariates"].tolist() == ["depth"]
    assert compute_accuracy(counts)[1] > 0.985
    target_sum = np.median(counts.X.sum(axis=1).A1)
    truth = np.log1p(counts.varm["true_loadings"] * target_sum / 1e4)
    assert match_columns(truth, counts.varm["aanet"])[1].min() > 0.98
    mean_cell = np.log1p(target_sum * counts.X.toarray() / counts.X.sum(axis=1).A).mean(axis=0)
    assert match_columns(truth - mean_cell[:, None], counts.varm["aanet_score"])[1].min() > 0.95


def test_aanet_removes_batches_and_covariates():
    rng = np.random.default_rng(0)
    adata = cs.datasets.curved_simplex(900, 3, radius=0.02, n_features=10, noise=0.02)
    adata.obs["lab"], adata.obs["dose"] = rng.integers(3, size=900), rng.random(900)
    adata.obs["kit"] = rng.choice(["a/b", "c"], 900)
    design = np.column_stack([np.eye(3)[adata.obs["lab"]], adata.obs["dose"], adata.obs["kit"] == "c"])
    adata.X += (0.02 * design @ rng.standard_normal((5, 10))).astype(np.float32)
    assert compute_accuracy(cs.tl.aanet(adata, 3, model="linear", copy=True))[1] < 0.7
    cs.tl.aanet(adata, 3, model="linear", covariates=["dose", "kit"], batch_key="lab")
    assert compute_accuracy(adata)[1] > 0.98


@pytest.mark.parametrize("available", ["counts", "counts and a PCA", "a PCA and totals"])
def test_aanet_library_size_correction_preserves_rna_rich_state(available):
    rng = np.random.default_rng(0)
    truth, profiles = rng.dirichlet(np.full(3, 0.2), 800), rng.lognormal(size=(3, 400)) ** 0.6 * rng.lognormal(size=400)
    library_sizes = 150 * 10 ** rng.random(800) * 8 ** truth[:, 0]
    adata = ad.AnnData(
        rng.poisson(library_sizes[:, None] * truth @ (profiles.T / profiles.sum(axis=1)).T).astype(np.float32)
    )
    adata.obs["total_counts"], adata.obs["log_depth"] = adata.X.sum(axis=1), np.log(library_sizes)
    if "counts" in available:
        adata.layers["counts"] = adata.X.copy()
    if "PCA" in available:
        sc.pp.normalize_total(adata, target_sum=1e4)
        sc.pp.log1p(adata)
        sc.pp.pca(adata, 25)
    default, uncorrected, regressed = (
        compute_accuracy(cs.tl.aanet(adata, 3, model="linear", covariates=covariates, copy=True), truth)[1]
        for covariates in ("depth", None, "log_depth")
    )
    assert default > max(0.97, uncorrected, regressed + 0.03)


def test_aanet_scaled_pbmc_has_one_archetype_per_lineage(pbmc):
    lineages = pbmc.obs["cell_type"].astype(str).str.extract("(CD14|CD19|CD56|Dendritic|CD34)")[0].fillna("T")
    pbmc.layers["counts"], pbmc.X = pbmc.X, pbmc.X.toarray()
    sc.pp.normalize_total(pbmc, target_sum=1e4)
    sc.pp.log1p(pbmc)
    sc.pp.scale(pbmc, max_value=10)
    sc.pp.pca(pbmc, 30)
    cs.tl.aanet(pbmc, 5)
    assert (pbmc.obs["aanet"] == "uncommitted").mean() < 0.05
    assert match_columns(pd.get_dummies(lineages).drop(columns="CD34"), pbmc.obsm["X_aanet"])[1].min() > 0.7


def test_aanet_empty_cells_are_excluded(counts):
    counts.X = sparse.csr_matrix(counts.X.multiply((np.arange(600) < 540)[:, None]))
    query = counts.copy()
    with pytest.warns(UserWarning, match="60 cells have no counts"):
        cs.tl.aanet(counts, 3, model="linear")
    with pytest.warns(UserWarning, match="60 cells have no counts"):
        cs.tl.project(query, counts, "aanet")
    for adata in (counts, query):
        assert ((adata.obs["aanet"] == "excluded") == (np.arange(600) >= 540)).all()
        assert (np.isnan(adata.obsm["X_aanet"]).any(axis=1) == (np.arange(600) >= 540)).all()
    assert counts.obs["aanet_outlier"][540:].all()
    assert compute_accuracy(counts, counts.obsm["true_weights"][:540])[1] > 0.98


def test_aanet_is_independent_of_storage_and_threads(counts, tmp_path):
    expected = cs.tl.aanet(counts, 3, n_jobs=1, copy=True).obsm["X_aanet"]
    counts.write_h5ad(tmp_path / "counts.h5ad")
    backed = ad.read_h5ad(tmp_path / "counts.h5ad", backed="r")
    for adata in [backed, *(convert_storage(counts, storage) for storage in STORAGES)]:
        cs.tl.aanet(adata, 3, n_jobs=2)
        np.testing.assert_array_equal(adata.obsm["X_aanet"], expected)
    backed.file.close()


def test_aanet_masks_on_mudata_equal_subset(counts, tmp_path):
    cells = np.arange(600) % 3 > 0
    expected = cs.tl.aanet(counts[cells].copy(), 3, model="linear", copy=True).obsm["X_aanet"]
    counts.layers["counts"] = counts.X.copy()
    sc.pp.normalize_total(counts)
    sc.pp.log1p(counts)
    sc.pp.pca(counts)
    data = mudata.MuData({"rna": counts, "other": cs.datasets.curved_simplex(50)})
    cs.tl.aanet(data, 3, mod="rna", mask_obs=cells, model="linear")
    rna = round_trip(data, tmp_path, "h5mu")["rna"]
    assert rna.uns["aanet"]["input"] == ".layers['counts']"
    np.testing.assert_array_equal(rna.obsm["X_aanet"][cells], expected)
    assert np.isnan(rna.obsm["X_aanet"][~cells]).all()
    assert (rna.obs["aanet"][~cells] == "excluded").all()
    cs.tl.aanet(counts, 3, mask_var=np.arange(200) < 120, model="linear")
    assert (counts.varm["aanet"].any(axis=1) == (np.arange(200) < 120)).all()


@pytest.mark.parametrize("scale", [False, True])
def test_aanet_decodes_scanpy_pca(counts, scale):
    sc.pp.normalize_total(counts, target_sum=1e4)
    sc.pp.log1p(counts)
    mean = counts.X.toarray().mean(axis=0)
    if scale:
        counts.X = counts.X.toarray()
        sc.pp.scale(counts)
    genes = np.arange(200) < 150
    sc.pp.pca(counts, 30, mask_var=genes)
    cs.tl.aanet(counts, 3, model="linear")
    deviations = counts.varm["PCs"] @ counts.uns["aanet"]["archetypes"].T
    expected = deviations * (counts.var[["std"]].to_numpy() if scale else 1) + mean[:, None]
    np.testing.assert_allclose(counts.varm["aanet"], expected * genes[:, None], atol=1e-3)


def test_aanet_decodes_external_embedding_by_regression(counts):
    from_counts = cs.tl.aanet(counts, 3, model="linear", covariates=None, copy=True)
    # Loadings that do not belong to the embedding, as after a batch correction in place.
    counts.obsm["X_pca"], counts.varm["PCs"] = from_counts.obsm["aanet_pca"], np.eye(200, 20)
    cs.tl.aanet(counts, 3, use_rep="X_pca", model="linear", covariates=None)
    np.testing.assert_allclose(counts.varm["aanet"], from_counts.varm["aanet"], atol=0.1)


def test_aanet_excludes_unsmoothed_cells_and_rejects_concatenated_runs(counts):
    other = counts.copy()
    cs.pp.magic(counts, expression=False, mask_obs=np.arange(600) < 400)
    cs.tl.aanet(counts, 3, model="linear")
    assert (counts.obs["aanet"] == "excluded").sum() == 200
    cs.pp.magic(other, expression=False)
    with pytest.raises(ValueError, match="separate runs"):
        cs.tl.aanet(ad.concat([counts[:400], other[400:]]), 3)


@pytest.mark.parametrize("model", ["auto", "network"])
@pytest.mark.parametrize(
    "points",
    [
        np.linspace(-1, 1, 40)[:, None],
        np.repeat(np.eye(4), 30, axis=0) - 0.5,
        np.random.default_rng(0).normal(size=(6, 5)),
    ],
    ids=["one feature", "copies", "six cells"],
)
@pytest.mark.filterwarnings("ignore:The cells form separate clusters")
def test_aanet_degenerate_input_gives_finite_weights(points, model):
    adata = ad.AnnData(points)
    cs.tl.aanet(adata, model=model)
    np.testing.assert_allclose(adata.obsm["X_aanet"].sum(axis=1), 1, atol=1e-5)
    assert np.isfinite(adata.varm["aanet"]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_archetypes": 1}, "at least 2"),
        ({"n_archetypes": 30}, "n_pcs"),
        ({"mask_obs": np.arange(600) < 3}, "each needs 3 cells"),
        ({"model": "deep"}, "model must be one of"),
        ({"use_rep": "X_scvi"}, "not in .obsm"),
        ({"use_rep": "true_weights", "mask_var": np.ones(200, dtype=bool)}, "cannot apply"),
        ({"covariates": "age"}, "not in .obs"),
        ({"covariates": "gap"}, "missing for 1 cells"),
        ({"batch_key": "barcode"}, "600 levels"),
        ({"device": "abacus"}, "cannot use device"),
        ({"layer": "broken"}, "NaN or inf"),
        ({"layer": "same"}, "All cells are the same"),
        ({"layer": "zero"}, "all zero"),
        ({"key_added": "gap"}, "already exists"),
    ],
)
def test_aanet_invalid_input_raises_without_mutation(counts, options, message):
    counts.obs["gap"], counts.obs["barcode"] = np.append(np.nan, np.ones(599)), counts.obs_names
    for name, value in {"broken": np.nan, "same": 1.0, "zero": 0.0}.items():
        counts.layers[name] = np.full(counts.shape, value)
    before = counts.copy()
    with pytest.raises((ValueError, KeyError), match=message):
        cs.tl.aanet(counts, **options)
    assert_same(counts, before)


def _fit_small_dataset(_=None):
    return cs.tl.aanet(cs.datasets.curved_simplex(300, 3), 3, copy=True).obsm["X_aanet"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_aanet_is_thread_safe_and_fork_safe():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(400, 400) @ torch.ones(400, 400)  # starts the pool that a forked child must not touch
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()  # noqa: NPY002
    expected = _fit_small_dataset()
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(_fit_small_dataset, range(2)))
    assert torch.get_num_threads() == 2
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_array_equal(np.random.get_state()[1], numpy_state)  # noqa: NPY002
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    child = context.Process(target=lambda: queue.put(_fit_small_dataset()), daemon=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of any fork beside threads
        child.start()
    results.append(queue.get(timeout=300))
    child.join()
    torch.set_num_threads(before)
    for result in results:
        np.testing.assert_array_equal(result, expected)
