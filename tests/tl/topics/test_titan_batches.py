import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import average_precision_score

import cytostate as cs
from cytostate._numerics.matching import correlate_columns, match_columns
from helpers import assert_same, round_trip


def simulate_batches(n_cells=600, n_genes=500, n_batches=3, private_fraction=0.0, library_size=400):
    """Return counts of four topics with log-normal batch effects, and a fifth topic in part of batch 0."""
    rng = np.random.default_rng(0)
    batches = np.arange(n_cells) % n_batches
    is_private = (batches == 0) & (rng.random(n_cells) < private_fraction)
    weights = np.column_stack([rng.dirichlet(np.full(4, 0.3), n_cells), 9.0 * is_private])
    weights /= weights.sum(axis=1, keepdims=True)
    profiles = rng.lognormal(0, 0.5, n_genes) * (1 + 8 * (rng.random((5, n_genes)) < 0.1))
    log_effects = rng.normal(0, 0.8, (n_batches, n_genes))
    rates = weights @ profiles * np.exp(log_effects[batches])
    counts = rng.poisson(library_size * rates / rates.sum(axis=1, keepdims=True))
    cells = ad.AnnData(sparse.csr_matrix(counts, dtype=np.float32))
    cells.obs["batch"], cells.obs["is_private"] = pd.Categorical([f"b/{batch}" for batch in batches]), is_private
    cells.obsm["true_weights"], cells.varm["log_effects"] = weights[:, :4], (log_effects - log_effects.mean(axis=0)).T
    return cells


def compute_recovery(cells):
    return match_columns(cells.obsm["true_weights"], cells.obsm["titan_theta"])[1].min()


@pytest.fixture
def cells():
    return simulate_batches()


def test_titan_batch_key_recovers_topics_and_stores_factors(cells, tmp_path):
    assert compute_recovery(cs.tl.titan(cells, 4, copy=True)) < 0.7
    cs.tl.titan(cells, 4, batch_key="batch", n_top_genes=450)
    assert compute_recovery(cells) > 0.95
    assert cells.uns["titan"]["batches"].tolist() == ["b/0", "b/1", "b/2"]
    log_factors, is_modelled = np.log(cells.varm["titan_batch_factors"]), cells.varm["titan"].any(axis=1)
    assert (log_factors[~is_modelled] == 0).all()
    centered = (log_factors - log_factors.mean(axis=1, keepdims=True))[is_modelled]
    assert correlate_columns(centered, cells.varm["log_effects"][is_modelled]).diagonal().min() > 0.9
    assert_same(round_trip(cells, tmp_path), cells)
    cs.tl.titan(cells, 4)
    assert "titan_batch_factors" not in cells.varm


@pytest.mark.parametrize("private_fraction", [0.15, 0.4, 0.7])
def test_titan_batch_key_preserves_cell_type_of_one_batch(private_fraction):
    cells = simulate_batches(private_fraction=private_fraction)
    cs.tl.titan(cells, 5, batch_key="batch")
    assert max(average_precision_score(cells.obs["is_private"], scores) for scores in cells.obsm["X_titan"].T) > 0.95


def test_titan_batch_key_selects_topic_count_without_batch_topics(cells):
    assert cs.tl.titan(cells, copy=True).obsm["X_titan"].shape[1] > 5
    assert cs.tl.titan(cells, batch_key="batch", copy=True).obsm["X_titan"].shape[1] == 4


def test_titan_batch_key_recovers_topics_of_peaks():
    peaks = simulate_batches(n_genes=3000, library_size=900)
    peaks.var_names = [f"chr1:{1000 * i}-{1000 * i + 500}" for i in range(peaks.n_vars)]
    cs.tl.titan(peaks, 4, batch_key="batch")
    assert peaks.uns["titan"]["model"]["tokenizer"]["transform"] == "binary"
    assert compute_recovery(peaks) > 0.9


def test_titan_batch_key_spatial_topics_are_common_to_sections(cells):
    cells.obsm["spatial"] = cells.obsm["true_weights"] @ np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    cs.tl.titan(cells, 4, batch_key="batch", spatial_key="spatial", sample_key="batch", n_regions=10)
    assert compute_recovery(cells) > 0.95
    assert cells.varm["titan_batch_factors"].shape == (500, 3)


def test_titan_batch_key_is_independent_of_threads_and_backend(tmp_path):
    dask_array = pytest.importorskip("dask.array")
    cells = simulate_batches(2100, 4200, library_size=150)
    cells.write_h5ad(tmp_path / "cells.h5ad")
    backed, lazy = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r"), cells.copy()
    lazy.X = dask_array.from_array(cells.X, chunks=(800, -1), asarray=False)
    cs.tl.titan(cells, 4, batch_key="batch", n_top_genes=2000, n_jobs=1)
    for data in (backed, lazy):
        cs.tl.titan(data, 4, batch_key="batch", n_top_genes=2000, n_jobs=2)
        assert_same(data.obsm["X_titan"], cells.obsm["X_titan"])
    backed.file.close()


def test_titan_batch_key_accepts_single_level_and_tiny_batches(cells):
    cells.obs["constant"] = "a"
    assert_same(
        cs.tl.titan(cells, 4, batch_key="constant", copy=True).obsm["X_titan"],
        cs.tl.titan(cells, 4, copy=True).obsm["X_titan"],
    )
    cells.obs["batch"] = ["single", "pair", "pair", *cells.obs["batch"][3:]]
    cs.tl.titan(cells, [3, 4], batch_key="batch", n_top_genes=450)
    assert compute_recovery(cells) > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [({"batch_key": "batch", "sampler": "gibbs"}, "no batch factors"), ({"batch_key": "barcode"}, "600 levels")],
)
def test_titan_invalid_batch_key_raises(cells, options, message):
    cells.obs["barcode"] = cells.obs_names
    with pytest.raises(ValueError, match=message):
        cs.tl.titan(cells, 4, **options)


def test_project_training_batches_reuses_stored_factors(cells, tmp_path):
    model = round_trip(cs.tl.titan(cells, 4, batch_key="batch", copy=True), tmp_path)
    projected = cs.tl.project(cells[:, ::-1], model, "titan", copy=True)
    assert correlate_columns(projected.obsm["X_titan"], model.obsm["X_titan"]).diagonal().min() > 0.99
    perplexity = np.exp(np.log(projected.obs["titan_error"]).mean())
    assert perplexity == pytest.approx(model.uns["titan"]["perplexity"], rel=0.02)
    assert_same(projected.varm["titan_batch_factors"][::-1], model.varm["titan_batch_factors"])
    single = cs.tl.project(cells[4:5, ::-1], model, "titan", copy=True)
    np.testing.assert_allclose(single.obsm["X_titan"], projected.obsm["X_titan"][4:5], atol=1e-5)


def test_project_new_batch_estimates_its_factors():
    cells = simulate_batches(800, n_batches=4)
    is_new = (cells.obs["batch"] == "b/3").to_numpy()
    model, query = cs.tl.titan(cells[~is_new], 4, batch_key="batch", copy=True), cells[is_new].copy()
    expected = cs.tl.project(query, model, "titan", copy=True)
    assert compute_recovery(expected) > 0.95
    assert np.corrcoef(np.log(expected.varm["titan_batch_factors"][:, 0]), cells.varm["log_effects"][:, 3])[0, 1] > 0.8
    query.obs["run"] = query.obs.pop("batch")
    assert_same(
        cs.tl.project(query, model, "titan", batch_key="run", copy=True).obsm["X_titan"], expected.obsm["X_titan"]
    )
    with pytest.warns(UserWarning, match="one new batch"):
        cs.tl.project(query, model, "titan")
    assert_same(query.obsm["X_titan"], expected.obsm["X_titan"])
    with pytest.raises(ValueError, match="batch_key needs"):
        cs.tl.project(query, cs.tl.titan(cells, 4, copy=True), "titan", batch_key="run")


def test_titan_normalized_input_is_independent_of_unit(cells):
    model = cs.tl.titan(cells, 4, batch_key="batch", copy=True)
    fits = []
    for target_sum in (1e4, 1e6):
        normalized = cells.copy()
        normalized.X = sparse.csr_matrix(cells.X.multiply(target_sum / cells.X.sum(axis=1)), dtype=np.float32)
        fits.append(cs.tl.titan(normalized, 4, batch_key="batch", copy=True))
        for query, reference in ((normalized, model), (cells, fits[-1])):
            projected = cs.tl.project(query, reference, "titan", copy=True)
            assert np.abs(projected.obsm["titan_theta"] - reference.obsm["titan_theta"]).mean() < 0.01
    np.testing.assert_allclose(fits[0].obsm["titan_theta"], fits[1].obsm["titan_theta"], atol=1e-3)
