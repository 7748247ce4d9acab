import numpy as np
import pytest

import cytostate as cs
from cytostate.datasets._curved_simplex import wrap_on_sphere
from helpers import assert_same


def test_curved_simplex_cells_lie_on_unit_sphere():
    adata = cs.datasets.curved_simplex(800, 4, n_features=9)
    np.testing.assert_allclose(np.linalg.norm(adata.X, axis=1), 1, rtol=1e-5)
    purest = adata.X[adata.obsm["true_weights"].argmax(axis=0)]
    assert np.linalg.norm(purest - adata.varm["true_loadings"].T, axis=1).max() < 0.2
    assert_same(adata, cs.datasets.curved_simplex(800, 4, n_features=9))


def test_curved_simplex_counts_correlate_with_archetypes():
    adata = cs.datasets.curved_simplex(800, 3, counts=True)
    pure = np.vstack([adata.X[column > 0.85].sum(axis=0).A for column in adata.obsm["true_weights"].T])
    assert np.corrcoef(pure, adata.varm["true_loadings"].T)[:3, 3:].diagonal().min() > 0.98


@pytest.mark.parametrize(("name", "radius"), [("tetra_r2", 2), ("tetra_r5", 5)])
def test_wrap_on_sphere_matches_published_simulation(reference, name, radius):
    expected = np.load(reference / f"expected/aanet/{name}.npz")
    np.testing.assert_allclose(wrap_on_sphere(expected["true_affinity"], radius), expected["X"], atol=1e-6)
