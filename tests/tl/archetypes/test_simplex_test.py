import anndata as ad
import numpy as np
import pytest

import cytostate as cs
from helpers import assert_same, round_trip


def run_simplex_test(adata, k, **options):
    cs.tl.aanet(adata, k, use_rep="X", model="linear")
    cs.tl.simplex_test(adata, n_permutations=39, **options)
    return adata.uns["aanet_simplex_test"]["table"].iloc[0]


@pytest.mark.parametrize("k", [3, 5])
def test_simplex_test_noisy_nonlinear_simplex_is_significant(k, tmp_path):
    adata = cs.datasets.curved_simplex(800, k, n_features=15, noise=0.15)
    row = run_simplex_test(adata, k, n_jobs=2)
    assert row["pvalue"] == 1 / 40
    assert row["ratio"] < 0.8
    assert_same(adata, round_trip(adata, tmp_path))
    assert row.equals(run_simplex_test(adata, k, n_jobs=1))


def test_simplex_test_gaussian_data_are_not_significant():
    clouds = np.random.default_rng(0).standard_normal((12, 300, 6)) * 0.7 ** np.arange(6)
    pvalues = [run_simplex_test(ad.AnnData(cloud), 4)["pvalue"] for cloud in clouds]
    assert np.count_nonzero(np.array(pvalues) <= 0.05) <= 1
    assert np.median(pvalues) > 0.3


def test_simplex_test_requires_three_archetypes_and_is_removed_on_refit():
    adata = cs.datasets.curved_simplex(200, 3)
    run_simplex_test(adata, 3)
    with pytest.raises(ValueError, match="at least 3 archetypes"):
        run_simplex_test(adata, 2)
    assert "aanet_simplex_test" not in adata.uns
