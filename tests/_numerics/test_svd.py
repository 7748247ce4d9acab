import numpy as np
import pytest

from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.svd import compute_truncated_svd


@pytest.mark.parametrize("layout", ["csr", "dense"])
@pytest.mark.parametrize(("center", "offset"), [(False, 0), (True, 0), (True, 100)])
def test_truncated_svd_equals_lapack(layout, center, offset):
    rng = np.random.default_rng(0)
    matrix = rng.poisson(rng.gamma(0.5, size=(2100, 5)) @ rng.gamma(0.5, size=(5, 120))) + offset
    actual = compute_truncated_svd(RowBlocks.from_matrix(matrix, layout=layout), 5, rng, center=center)
    shifted = matrix - center * matrix.mean(axis=0)
    np.testing.assert_allclose(actual.singular_values, np.linalg.svd(shifted, compute_uv=False)[:5], rtol=1e-4)
    np.testing.assert_allclose(actual.scores, shifted @ actual.loadings, atol=2e-3)
    np.testing.assert_allclose(actual.loadings.T @ actual.loadings, np.eye(5), atol=1e-5)
