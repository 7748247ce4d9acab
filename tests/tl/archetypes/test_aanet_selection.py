import anndata as ad
import numpy as np
import pytest

import cytostate as cs


def make_noisy_adata(points, noise, rng):
    embedded = points @ np.linalg.qr(rng.standard_normal((20, points.shape[1])))[0].T
    return ad.AnnData((embedded + noise * rng.standard_normal(embedded.shape)).astype(np.float32))


def count_archetypes(adata, candidates=None, **options):
    cs.tl.aanet(adata, candidates, use_rep="X", model="linear", **options)
    return adata.obsm["X_aanet"].shape[1]


def test_aanet_selection_does_not_count_curvature_as_archetype():
    adata = cs.datasets.curved_simplex(1000, 4, n_features=20, noise=0.1)
    assert [count_archetypes(adata, rng=seed) for seed in range(3)] == [4, 4, 4]
    table = adata.uns["aanet"]["selection"]
    assert table["k"][table["variance_ratio"] <= table["threshold"]].min() == 4
    lines = cs.pl.selection(adata, "aanet").lines
    assert any(list(line.get_ydata()) == [2.5, 2.5] for line in lines)


def test_aanet_selection_gives_each_branch_an_archetype():
    rng = np.random.default_rng(0)
    branches = np.eye(6)[rng.integers(6, size=900)] * rng.uniform(0.1, 1, (900, 1))
    with pytest.warns(UserWarning, match="thin branches"):
        assert count_archetypes(make_noisy_adata(branches, 0.02, rng)) == 7  # the tips and the root


def test_aanet_selection_warns_at_largest_candidate():
    rng = np.random.default_rng(0)
    adata = make_noisy_adata(rng.dirichlet(np.ones(6), 600), 0.02, rng)
    with pytest.warns(UserWarning, match="largest candidate, n_archetypes=4"):
        assert count_archetypes(adata, [2, 3, 4]) == 4


def test_aanet_linear_simplex_gives_network_no_weight():
    rng = np.random.default_rng(0)
    adata = make_noisy_adata(rng.dirichlet(np.ones(4), 600), 0.05, rng)
    cs.tl.aanet(adata, 4, use_rep="X")
    assert adata.uns["aanet"]["network_weight"] == 0
