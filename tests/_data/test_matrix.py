import anndata as ad
import dask.array
import numpy as np
import pytest
from scipy import sparse

from cytostate._data.container import Container
from cytostate._data.matrix import find_matrix, read_matrix
from cytostate._errors import InputError, ValueScaleError
from helpers import STORAGES, assert_same, convert_storage, to_dense
from transforms import Pipeline


def test_read_matrix_prefers_counts_then_linear_values_then_inverted_logs(pbmc):
    counts = to_dense(pbmc.X)
    pbmc.X = Pipeline("cpm", "log2").transform_counts(counts)
    assert read_matrix(Container(pbmc), "counts").scale == "normalized"
    pbmc.layers["counts"] = counts
    assert read_matrix(Container(pbmc), "linear").layer == "counts"
    assert read_matrix(Container(pbmc), "linear", input_scale="counts").layer == "counts"
    assert read_matrix(Container(pbmc), "linear", input_scale="log2").layer is None
    assert read_matrix(Container(pbmc), "linear_or_log").layer is None
    pbmc.X = Pipeline("cpm").transform_counts(counts)
    assert read_matrix(Container(pbmc), "counts").layer == "counts"
    assert read_matrix(Container(pbmc), "linear").layer is None


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix, dask.array.from_array])
def test_read_matrix_recovers_integer_counts_from_logs(pbmc, convert):
    matrix = read_matrix(Container(ad.AnnData(convert(np.log1p(to_dense(pbmc.X))))), "counts")
    assert matrix.scale == "counts"
    np.testing.assert_array_equal(to_dense(matrix.rows.collect()), to_dense(pbmc.X))


def test_read_matrix_never_overrules_input_scale(pbmc):
    logs = Pipeline("cpm", "log2").transform_counts(to_dense(pbmc.X))
    container = Container(ad.AnnData(logs))
    for input_scale, expected in [("counts", logs), ("linear", logs), ("log1p", np.expm1(logs))]:
        np.testing.assert_allclose(
            read_matrix(container, "linear", input_scale=input_scale).rows.collect(), expected, rtol=2e-5
        )


@pytest.mark.parametrize(
    ("value", "input_scale", "message"),
    [
        (np.nan, "auto", "NaN or inf"),
        (-np.inf, "counts", "NaN or inf"),
        (-1, "auto", "negative"),
        (-1, "linear", "input_scale='linear'"),
        (500, "log2", "not logarithms"),
    ],
)
def test_read_matrix_error_names_first_offending_cell_and_gene(value, input_scale, message):
    values = np.ones((10, 6), dtype=np.float32)
    values[[1, 7, 8], [4, 3, 2]] = value
    masks = {"mask_obs": np.arange(10) > 1, "mask_var": np.arange(6) > 0}
    with pytest.raises(InputError, match=f"{message}.*observation '7', gene '3'"):
        read_matrix(Container(ad.AnnData(sparse.csr_matrix(values))), "linear", input_scale=input_scale, **masks)


def test_read_matrix_of_reference_names_reference_arguments(pbmc):
    pbmc.X = np.arcsinh(to_dense(pbmc.X) / 5)
    with pytest.raises(ValueScaleError, match=r"reference_scale=.*reference_layer="):
        read_matrix(Container(pbmc), "linear", is_reference=True)
    with pytest.raises(InputError, match="input_scale must be one of"):
        read_matrix(Container(pbmc), "linear", input_scale="log")


def test_find_matrix_returns_none_only_for_unusable_scale(pbmc):
    pbmc.X = to_dense(pbmc.X) - 0.5
    assert find_matrix(Container(pbmc), "counts") is None
    pbmc.X[0, 0] = np.nan
    with pytest.raises(InputError, match="NaN"):
        find_matrix(Container(pbmc), "counts")


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("backed", [False, True])
def test_read_matrix_gives_same_blocks_for_every_storage(pbmc, storage, backed, tmp_path):
    cells, genes = np.arange(700) % 3 > 0, np.arange(765) % 2 > 0
    data = convert_storage(pbmc, storage)
    if backed:
        data.write_h5ad(tmp_path / "a.h5ad")
        data = ad.read_h5ad(tmp_path / "a.h5ad", backed="r")
    if backed and storage.startswith("csc"):
        with pytest.raises(ValueError, match="tocsr"):
            read_matrix(Container(data), "counts")
        return
    block = read_matrix(Container(data), "counts", mask_obs=cells, mask_var=genes, layout="csr").rows.collect()
    assert block.dtype == np.float32
    assert_same(block, pbmc.X[cells][:, genes])


def test_read_matrix_canonicalizes_sparse_input_in_a_copy():
    matrix = sparse.csr_matrix(([2.0, 0.0, 1.0, 3.0], [2, 1, 0, 0], [0, 4]), shape=(1, 3), dtype=np.float32)
    block = read_matrix(Container(ad.AnnData(matrix)), "counts").rows.collect()
    assert (block.indices.tolist(), block.data.tolist()) == ([0, 2], [4, 2])
    assert matrix.indices.tolist() == [2, 1, 0, 0]
