"""Variants of an input as users store it. Each function may modify its AnnData argument, and returns the variant."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from helpers import to_dense

LABELS = ["sample", "group", "type"]


def map_counts(transform_values):
    def make_variant(data):
        data.X = transform_values(to_dense(data.X))
        return data

    return make_variant


def map_labels(transform_values):
    def make_variant(data):
        for name in LABELS:
            data.obs[name] = transform_values(data.obs[name])
        return data

    return make_variant


def set_two_entries(first, second):
    def transform_values(x):
        x[5, 1], x[5, 9] = first, second
        return x

    return map_counts(transform_values)


def to_non_canonical_csr(x):
    """Return a CSR matrix with explicit zeros and descending column indices."""
    n_rows, n_columns = x.shape
    indices, indptr = np.tile(np.arange(n_columns)[::-1], n_rows), n_columns * np.arange(n_rows + 1)
    return sparse.csr_matrix((x[:, ::-1].ravel(), indices.astype(np.int32), indptr.astype(np.int32)), x.shape)


def make_read_only(data):
    for mapping in (data.obsm, data.varm, data.layers, {"X": data.X}):
        for matrix in mapping.values():
            for array in (matrix.data, matrix.indices, matrix.indptr) if sparse.issparse(matrix) else (matrix,):
                array.flags.writeable = False
    return data


def make_view(data):
    return data[np.r_[: data.n_obs, 0]].copy()[: data.n_obs]


def with_raw(data):
    data.raw = ad.AnnData(np.ones((data.n_obs, 2), dtype=np.float32), obs=data.obs[[]])
    return data


def wrap_in_mudata(data):
    """Store `data` as the second modality, beside one with other cells, and move the labels to the MuData's `.obs`."""
    import mudata

    names = pd.Index([*data.obs_names[:4:-1], "unshared_cell"])
    first = ad.AnnData(np.ones((len(names), 1)), obs=pd.DataFrame(index=names), var=pd.DataFrame(index=["protein"]))
    shared = data.obs[LABELS]
    data.obs = data.obs.drop(columns=LABELS)
    container = mudata.MuData({"first": first, "target": data})
    container.obs[LABELS] = shared.reindex(container.obs_names)
    return container


def duplicate_obs_name(data):
    data.obs_names = [data.obs_names[0], *data.obs_names[:-1]]
    return data


def duplicate_var_name(data):
    """Give the same name to two genes that no call refers to."""
    names = data.var_names.tolist()
    names[-1] = names[-2]
    data.var_names = names
    return data


def capitalize_genes(data):
    data.var_names = data.var_names.str.capitalize()
    return data


def use_ensembl_ids(data):
    data.var["symbol"] = data.var_names
    data.var_names = [f"ENSG{i:011}.{i % 9 + 1}" for i in range(data.n_vars)]
    return data


def add_empty_cells_and_constant_genes(data):
    data.X[:, 1], data.X[:, 9], data.X[:3] = 0, 4, 0
    return data


def make_half_identical(data):
    for matrix in (data.X, data.obsm["spatial"]):
        matrix[: data.n_obs // 2] = matrix[0]
    return data


def make_all_identical(data):
    for matrix in (data.X, data.obsm["spatial"]):
        matrix[:] = matrix[0]
    return data


def add_130k_features(data):
    n_extra = 130_000 - data.n_vars
    entries = np.random.default_rng(0).integers([data.n_obs, n_extra], size=(20 * data.n_obs, 2))
    extra = sparse.csr_array((np.ones(len(entries)), tuple(entries.T)), shape=(data.n_obs, n_extra))
    names = [*data.var_names, *(f"chr2:{i}00-{i}50" for i in range(1, n_extra + 1))]
    matrix = sparse.hstack([sparse.csr_array(data.X), extra], format="csr", dtype=np.float32)
    return ad.AnnData(matrix, obs=data.obs, var=pd.DataFrame(index=names), obsm=dict(data.obsm))


def concatenate_parts(parts, uns_merge):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ad.concat(parts, merge="first", uns_merge=uns_merge)


# The same data in another container or storage: results are equal.
STORAGE_VARIANTS = {
    "int64": map_counts(lambda x: x.astype(np.int64)),
    "uint16 csr_array": map_counts(lambda x: sparse.csr_array(x.astype(np.uint16))),
    "float64 csc_matrix": map_counts(lambda x: sparse.csc_matrix(x.astype(np.float64))),
    "non-canonical csr_matrix": map_counts(to_non_canonical_csr),
    "read-only": make_read_only,
    "view": make_view,
    "raw": with_raw,
    "MuData": wrap_in_mudata,
    "text labels": map_labels(lambda column: column.astype(str)),
    "unused categories": map_labels(lambda column: column.cat.set_categories(["_", *column.cat.categories, "z"])),
}
# The same data under other names: the numbers in the results are equal.
NAME_VARIANTS = {
    "integer labels": map_labels(lambda column: column.cat.codes.astype(np.int64)),
    "integer categories": map_labels(lambda column: column.cat.rename_categories(range(len(column.cat.categories)))),
    "labels with a slash": map_labels(lambda column: column.cat.rename_categories(lambda label: f"{label} T/NK")),
    "repeated cell names": duplicate_obs_name,
    "mouse case": capitalize_genes,
}
# The expected outcome of each call on these is in data/degenerate_outcomes.txt.
DEGENERATE_INPUTS = {
    "no_label": map_labels(lambda column: column.where(np.arange(len(column)) % 11 > 0)),
    "one_label": map_labels(lambda column: pd.Categorical(["a"] * len(column))),
    "dup_gene": duplicate_var_name,
    "NaN": set_two_entries(np.nan, np.inf),
    "empty": add_empty_cells_and_constant_genes,
    "half_same": make_half_identical,
    "all_same": make_all_identical,
    "zero": map_counts(np.zeros_like),
    "3_cells": lambda data: data[:: data.n_obs // 3].copy(),
    "1_cell": lambda data: data[:1].copy(),
    "0_cells": lambda data: data[:0].copy(),
    "1_gene": lambda data: data[:, :1].copy(),
}
SCALE_VARIANTS = {
    "fractional": map_counts(lambda x: x * np.random.default_rng(0).uniform(0.9, 1, x.shape).astype(np.float32)),
    "log": map_counts(lambda x: np.log1p(1e4 * x / x.sum(axis=1, keepdims=True))),
    "scaled": map_counts(lambda x: (x - x.mean(axis=0)) / x.std(axis=0)),
}
FEATURE_VARIANTS = {"Ensembl": use_ensembl_ids, "130,000 features": add_130k_features}
