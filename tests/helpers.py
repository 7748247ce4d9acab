"""Storage conversions and deep comparison, shared by many tests."""

from collections.abc import Mapping

import anndata as ad
import numpy as np
import pandas as pd
from hypothesis import settings
from scipy import sparse

few_examples = settings(max_examples=40, deadline=None, derandomize=True, database=None)

STORAGES = {
    "dense": np.asarray,
    "dense_int64": lambda x: x.astype(np.int64),
    "csr_matrix": sparse.csr_matrix,
    "csr_array_uint16": lambda x: sparse.csr_array(x.astype(np.uint16)),
    "csc_array_float64": lambda x: sparse.csc_array(x.astype(np.float64)),
}


def to_dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def convert_storage(adata, storage):
    """Return a copy whose `.X` has the type `STORAGES[storage]`."""
    adata = adata.copy()
    adata.X = STORAGES[storage](to_dense(adata.X))
    return adata


def round_trip(data, directory, suffix="h5ad"):
    """Write `data` to an h5ad, zarr or h5mu file and read it back."""
    path = directory / f"round_trip.{suffix}"
    if suffix == "h5mu":
        import mudata

        data.copy().write_h5mu(path)
        return mudata.read_h5mu(path)
    getattr(data.copy(), f"write_{suffix}")(path)
    return getattr(ad, f"read_{suffix}")(path)


def assert_same(a, b, path_prefix="", rtol=0.0, atol=0.0):
    """Assert deep equality of two objects or stored values, ignoring string dtypes and sparse formats."""
    if type(a).__name__ == "MuData":
        assert_same(dict(a.mod), dict(b.mod), path_prefix, rtol, atol)
    elif isinstance(a, ad.AnnData):
        for attribute in ("X", "obs", "var", "obsm", "varm", "obsp", "layers", "uns"):
            assert_same(getattr(a, attribute), getattr(b, attribute), f"{path_prefix}.{attribute}", rtol, atol)
    elif isinstance(a, Mapping):
        assert set(a) == set(b), f"{path_prefix}: {set(a) ^ set(b)}"
        for key in a:
            assert_same(a[key], b[key], f"{path_prefix}[{key!r}]", rtol, atol)
    elif isinstance(a, pd.DataFrame):
        assert list(a.columns) == list(b.columns), path_prefix
        assert list(a.index) == list(b.index), path_prefix
        for name in a.columns:
            assert_same(a[name], b[name], f"{path_prefix}[{name!r}]", rtol, atol)
    elif a is None or b is None:
        assert a is b, path_prefix
    else:
        a, b = to_dense(a), to_dense(b)
        assert a.shape == b.shape, path_prefix
        if a.dtype.kind in "biuf" and b.dtype.kind in "biuf":
            np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, err_msg=path_prefix)
        else:
            as_text = [[None if pd.isna(v) else str(v) for v in side.ravel().tolist()] for side in (a, b)]
            assert as_text[0] == as_text[1], path_prefix
