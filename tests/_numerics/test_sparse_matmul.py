import numpy as np
import pytest
from scipy import sparse

from cytostate._numerics.blocks import as_block
from cytostate._numerics.sparse_matmul import multiply_block, multiply_transposed_block


@pytest.mark.parametrize("width", [0, 1, 16, 17, 40, 64, 100, 130])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", ["csr", "dense"])
def test_multiply_block_equals_numpy(width, dtype, layout):
    rng = np.random.default_rng(width)
    matrix = rng.poisson(0.3, (37, 53))
    matrix[[0, 20, -1]] = 0
    block = as_block(sparse.csr_array(matrix), layout)
    right, left = rng.random((53, width)).astype(dtype), np.asfortranarray(rng.random((37, width)).astype(dtype))
    right.flags.writeable = False
    for actual, expected in [
        (multiply_block(block, right), matrix @ right),
        (multiply_transposed_block(block, left), matrix.T @ left),
    ]:
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual, expected, rtol=20 * np.finfo(dtype).eps)
