"""Run a public function and check the invariants that hold for every call, whether it returns or raises."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

import calls
from cytostate._errors import CytostateError
from cytostate._results.keys import CHECKSUMS_KEY, RUN_ID_KEY
from cytostate._results.store import list_result_keys
from helpers import to_dense

_ATTRIBUTES = ("obs", "var", "obsm", "varm", "obsp", "layers", "uns")
# Arguments and provenance are not results, and a hash changes with the last bit of a value.
_METADATA_PATHS = ("params", "input", "fields", "fit_id", "run_id", "/tie")


@dataclass(frozen=True)
class Outcome:
    values: dict | None  # what the call returned or wrote, as arrays by their paths; None if it raised
    message: str  # of the error, or of the warnings

    @property
    def numeric_values(self):
        """The computed numbers, without the fields that only record gene names."""
        return {
            path: array
            for path, array in self.values.items()
            if array.dtype.kind in "biuf" and {"var_checksums", "gene_identifiers"}.isdisjoint(path.split("/"))
        }

    @property
    def nonfinite_paths(self):
        """The paths that hold NaN or inf. Model parameters are excluded; projection tests cover them."""
        return {
            path
            for path, array in self.numeric_values.items()
            if "/model/" not in path and not np.isfinite(array).all()
        }


def flatten_values(value, path=""):
    """Return every array, column and scalar within `value`, keyed by path."""
    if isinstance(value, AnnData):
        value = {attribute: getattr(value, attribute) for attribute in ("X", *_ATTRIBUTES)}
    elif isinstance(value, pd.DataFrame):
        value = {"index": value.index.to_numpy(), **{f"[{name}]": column for name, column in value.items()}}
    elif is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: leaf for name in value for key, leaf in flatten_values(value[name], f"{path}/{name}").items()}
    if sparse.issparse(value) and value.shape[1] > 1000:
        return {path: value.data}
    return {path: np.asarray(value, dtype=object) if getattr(value, "dtype", None) == "category" else to_dense(value)}


def find_differences(a, b, rtol=0.0):
    """Return the paths at which two flattened values differ."""

    def are_equal(x, y):
        if x.shape != y.shape:
            return False
        if x.dtype.kind in "biuf" and y.dtype.kind in "biuf":
            size = np.abs(y[np.isfinite(y)].astype(float)).max(initial=1e-3) if rtol else 0
            return (
                np.allclose(x, y, rtol, rtol * size, equal_nan=True) if rtol else np.array_equal(x, y, equal_nan=True)
            )
        return x.tolist() == y.tolist() or list(map(str, x.ravel())) == list(map(str, y.ravel()))

    return sorted(path for path in {*a, *b} if path not in a or path not in b or not are_equal(a[path], b[path]))


def call_and_capture(call, data, **options):
    """Call in place. Errors and warnings must be the package's, and only the result's fields may change."""
    if not isinstance(data, AnnData):
        options["mod"] = "target"
    adata = data.mod["target"] if "mod" in options else data
    before, entries = {path: leaf.copy() for path, leaf in flatten_values(adata).items()}, dict(adata.uns)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            returned = call(data, **options)
        except CytostateError as error:
            assert not find_differences(flatten_values(adata), before), str(error)  # noqa: PT017
            return Outcome(None, str(error))
    for warning in caught:
        is_package_warning = warning.category is UserWarning and warning.filename == calls.__file__
        assert is_package_warning or "names are not unique" in str(warning.message), (
            f"{warning.filename}:{warning.lineno} {warning.message}"
        )
    after = flatten_values(adata)
    changed = find_differences(after, before)
    keys = [key for key in list_result_keys(adata) if any(path.startswith(f"/uns/{key}/") for path in changed)]
    written = {f"uns/{key}": adata.uns[key] for key in keys}
    for attribute, name in (path.split("/", 1) for key in keys for path in adata.uns[key]["fields"]):
        written[f"{attribute}/{name}"] = getattr(adata, attribute)[name]
    owned = [f"uns/{key}" for key in entries if key not in adata.uns]
    owned += [f"obs/{RUN_ID_KEY}", f"obsm/{CHECKSUMS_KEY}"]
    owned += [*written, *(path for key in list_result_keys(AnnData(uns=entries)) for path in entries[key]["fields"])]
    assert not [path for path in changed if not _remove_brackets(path).startswith(tuple(f"/{name}" for name in owned))]
    values = flatten_values(written if returned is None else returned)
    values = {path: leaf for path, leaf in values.items() if not any(name in path for name in _METADATA_PATHS)}
    return Outcome(values, " ".join(str(warning.message) for warning in caught if warning.filename == calls.__file__))


def _remove_brackets(path):
    return path.replace("[", "").replace("]", "")
