import anndata as ad
import dask.array
import numpy as np
import pytest
from scipy import sparse

from cytostate._data.container import Container
from cytostate._data.layers import build_layer
from cytostate._data.matrix import read_matrix
from cytostate._numerics.moments import scale_block
from helpers import to_dense

COUNTS = np.random.default_rng(0).poisson(0.5, (5000, 30)).astype(np.float32)


def make_dask_array(chunks, kind=np.asarray):
    return dask.array.from_array(COUNTS, chunks=chunks).map_blocks(kind, meta=kind(COUNTS[:0]))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "matrix",
    [COUNTS, sparse.csc_matrix(COUNTS), make_dask_array((700, 20)), make_dask_array((3000, -1), sparse.csr_matrix)],
    ids=["dense", "csc", "dask", "dask_csr"],
)
def test_build_layer_keeps_storage_and_shape_of_input(matrix, masked):
    cells, genes = np.arange(5000) % 7 >= masked, np.arange(30) % 4 >= masked
    matrix_input = read_matrix(Container(ad.AnnData(matrix)), "counts", mask_obs=cells, mask_var=genes)
    factors = np.arange(5000.0)
    layer = build_layer(matrix_input, matrix_input.rows.apply(scale_block, by_row=[factors[cells]]))
    assert isinstance(layer, dask.array.Array) == isinstance(matrix, dask.array.Array)
    layer = layer.compute() if isinstance(layer, dask.array.Array) else layer
    assert sparse.issparse(layer) == matrix_input.sparse
    expected = np.where(np.outer(cells, genes), COUNTS * factors[:, None], 0 if matrix_input.sparse else np.nan)
    np.testing.assert_array_equal(to_dense(layer), expected)
