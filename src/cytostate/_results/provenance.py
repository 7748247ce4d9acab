"""Provenance: which runs each observation was part of, and which fields those runs wrote.

`anndata.concat` drops `.uns`, and subsetting does not update it, so provenance is stored per observation:

- ``.obs[RUN_ID_KEY]`` holds a manifest, a JSON object of one `RunRecord` per result key. It is categorical, so the
  observations with the same history share one string.
- ``.obsm[CHECKSUMS_KEY]`` holds a checksum of the observation's row in each field, in the order of its manifest.
"""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from cytostate._data.container import Container
from cytostate._errors import InputError
from cytostate._numerics.blocks import Array

from .checksums import NO_CHECKSUM, compute_checksums, is_var_column_edited
from .keys import CHECKSUMS_KEY, RUN_ID_KEY, get_fit_id_key, get_weights_key, is_id_key
from .serialization import compute_hash

FieldState: TypeAlias = Literal["unchanged", "edited", "unverified"]

_HASHED_ROW_COUNT = 64  # per table or array: sufficient to distinguish two runs
# Padding gives objects with different histories one width, which concatenation needs to keep all checksums.
_WIDTH_STEP = 32
_ID_VALUE = re.compile(r"(?:\w+/)?[0-9a-f]{12}(?P<parents>(?:/.+)?)")  # a fit id, or "<function>/<hash>/<parent>/..."


class RunRecord(NamedTuple):
    """One call that stored a result. The order of the fields is part of the stored format."""

    method: str  # empty if the record was reconstructed from an id column, in which case `paths` may be incomplete
    run_id: str
    parents: list[str]
    paths: list[str]  # the fields that the call wrote, as "<attribute>/<name>"
    var_hash: str = ""  # of `.var_names`, if the call wrote a layer: its checksums hold only for those genes
    obsm_hash: str = ""  # of the columns of its `.obsm` entries, if any


Manifest: TypeAlias = dict[str, RunRecord]


class Provenance:
    """The provenance of one AnnData, read at construction. Changes take effect with `save`."""

    def __init__(self, container: Container) -> None:
        self._container, self._adata = container, container.adata
        has_column = RUN_ID_KEY in self._adata.obs.columns
        column = pd.Categorical(
            container.get_column(RUN_ID_KEY) if has_column else make_id_column("", len(self._adata))
        )
        self._codes: Array = np.zeros(len(column), dtype=np.int8)  # each observation's index in `_manifests`
        occurring = column.codes[:1]
        if (column.codes != occurring).any():
            self._codes, occurring = pd.factorize(column.codes)
        self._manifests = [_parse_manifest(column.categories[code] if code >= 0 else "") for code in occurring]
        self._stored_paths = [_list_checked_paths(manifest) for manifest in self._manifests]
        self._new_checksums: dict[str, Array] = {}

    @cached_property
    def records(self) -> dict[str, list[RunRecord]]:
        """The records of each result key. After concatenation there can be several."""
        records: dict[str, list[RunRecord]] = {}
        for manifest in self._manifests:
            for key, record in manifest.items():
                records.setdefault(key, []).append(record)
        # Results have no manifest if version 0.1 stored them, or if its column was dropped.
        claimed_paths = {path for paths in self._stored_paths for path in paths}
        records = {key: [record] for key, record in self._read_uns_records(claimed_paths)} | records
        for name in filter(is_id_key, self._adata.obs.columns.tolist()):
            key = name.rsplit("_", 2)[0]
            if key not in records and name != RUN_ID_KEY and (partial_records := self._read_id_column(key, name)):
                records[key] = partial_records
        return records

    def list_descendants(self, key: str) -> list[str]:
        """Return `key`, if it has a record, and the keys of all results derived from it."""
        keys = [key]
        for parent in keys:
            keys += [
                child
                for child, records in self.records.items()
                if child not in keys and any(parent in record.parents for record in records)
            ]
        return [key for key in keys if key in self.records]

    def list_paths(self, *keys: str) -> list[str]:
        """Return the paths of the fields that these results wrote and that still exist."""
        paths = dict.fromkeys(path for key in keys for record in self.records.get(key, ()) for path in record.paths)
        return [path for path in paths if has_field(self._adata, path)]

    def find_writers(self, path: str) -> list[str]:
        """Return the keys of the results that wrote the field `path`, also if their `.uns` entries were dropped.

        Raises `InputError` if the field derives from a model that was fitted separately in concatenated objects,
        unless the user has edited it since.
        """
        keys = [key for key, records in self.records.items() if any(path in record.paths for record in records)]
        if not keys or not has_field(self._adata, path):
            return []
        for key in self.records:
            fit_id_key = get_fit_id_key(key)
            is_mixed = fit_id_key in self._adata.obs.columns and self._container.get_column(fit_id_key).nunique() > 1
            if is_mixed and set(keys) & set(self.list_descendants(key)) and self.check_field(path) != "edited":
                attribute, name = path.split("/", 1)
                raise InputError(
                    f".{attribute}[{name!r}] is stale: it mixes separate fits of {key!r}. Fit again on the "
                    "concatenated object or, if the values are comparable, copy them to a new name and pass that."
                )
        return keys

    def list_id_columns(self) -> list[str]:
        """Return the names of the `.obs` columns that hold provenance."""
        paths = self.list_paths(*self.records)
        return [
            RUN_ID_KEY,
            *(path.removeprefix("obs/") for path in paths if path.startswith("obs/") and is_id_key(path)),
        ]

    def is_current(self, key: str, entry: Mapping[str, Any]) -> bool:
        """Return whether the run that stored `entry` in ``.uns[key]`` covers every observation."""
        run_ids = {manifest[key].run_id if key in manifest else None for manifest in self._manifests}
        if "fit_id" in entry:  # a model also covers the observations that were projected onto it
            return len(run_ids - {None}) <= 1 and self._has_id(get_fit_id_key(key), entry["fit_id"])
        # anndata.concat(uns_merge="same") drops the items in which the parts differ.
        if self._adata.n_obs > entry.get("n_obs", 0):
            return False
        return self._has_id(*entry["tie"]) if "tie" in entry else run_ids == {entry.get("run_id", "")}

    def check_field(self, path: str) -> FieldState:
        """Compare an existing field with the checksums from the time when it was written."""
        if path.startswith("var/"):
            return self._check_var_column(path.removeprefix("var/"))
        if not any(path in paths for paths in self._stored_paths):
            return "unverified"
        writers = [record for manifest in self._manifests for record in manifest.values() if path in record.paths]
        if path.startswith("obsm/") and len({record.obsm_hash for record in writers}) > 1:
            return "unverified"  # concatenation padded or truncated the columns
        field, states = self._get_field(path), set()
        actual = compute_checksums(field, self._adata.n_obs)
        var_hashes = {"", hash_var_names(self._adata)} if path.startswith("layers/") else None
        for rows, manifest, paths in zip(self._row_indices, self._manifests, self._stored_paths, strict=True):
            if path not in paths:
                # An outer join fills a column with missing values for the observations of the other objects.
                if isinstance(field, pd.Series) and field.iloc[rows].notna().any():
                    states.add("edited")
                continue
            expected = self._read_checksums(rows, paths.index(path))
            record = next(record for record in manifest.values() if path in record.paths)
            if NO_CHECKSUM in expected or NO_CHECKSUM in actual or (var_hashes and record.var_hash not in var_hashes):
                states.add("unverified")
            else:
                states.add("unchanged" if np.array_equal(actual[rows], expected) else "edited")
        return "edited" if "edited" in states else "unverified" if "unverified" in states else "unchanged"

    def remove_records(self, keys: Collection[str]) -> None:
        """Remove the records of these results."""
        self._manifests = [{key: manifest[key] for key in manifest if key not in keys} for manifest in self._manifests]

    def add_record(self, key: str, record: RunRecord, checksums: Mapping[str, Array]) -> None:
        """Add a record for all observations, or add its paths to the existing record of `key`."""
        for manifest in self._manifests:
            for other_key, other in manifest.items():  # a path belongs to the last run that wrote it
                manifest[other_key] = other._replace(paths=[path for path in other.paths if path not in record.paths])
            previous = manifest.get(key)
            manifest[key] = record if previous is None else previous._replace(paths=previous.paths + record.paths)
        self._new_checksums |= checksums

    def rename_paths(self, new_paths: Mapping[str, str], checksums: Mapping[str, Array]) -> None:
        """Record that fields were renamed. `checksums`, by new path, replace the stored ones."""
        for manifest, paths in zip(self._manifests, self._stored_paths, strict=True):
            paths[:] = [new_paths.get(path, path) for path in paths]
            for key, record in manifest.items():
                manifest[key] = record._replace(paths=[new_paths.get(path, path) for path in record.paths])
        self._new_checksums |= checksums

    def save(self, target: AnnData) -> None:
        """Write the provenance to `target`, which has the same observations."""
        layouts = [_list_checked_paths(manifest) for manifest in self._manifests]
        if self._new_checksums or layouts != self._stored_paths:
            width = math.ceil(max(map(len, layouts)) / _WIDTH_STEP) * _WIDTH_STEP
            checksums = np.zeros((target.n_obs, width), dtype=np.uint16, order="F")
            for rows, paths, stored_paths in zip(self._row_indices, layouts, self._stored_paths, strict=True):
                for index, path in enumerate(paths):
                    if path in self._new_checksums:
                        checksums[rows, index] = self._new_checksums[path][rows]
                    elif path in stored_paths:
                        checksums[rows, index] = self._read_checksums(rows, stored_paths.index(path))
            if checksums.size:
                target.obsm[CHECKSUMS_KEY] = checksums
            elif CHECKSUMS_KEY in target.obsm:
                del target.obsm[CHECKSUMS_KEY]
        texts = [json.dumps(manifest, sort_keys=True, separators=(",", ":")) for manifest in self._manifests]
        codes, categories = pd.factorize(pd.Index(texts))
        if RUN_ID_KEY in target.obs.columns:
            del target.obs[RUN_ID_KEY]  # keeps it the last column
        target.obs[RUN_ID_KEY] = pd.Categorical.from_codes(codes, categories)[self._codes]

    @cached_property
    def _row_indices(self) -> list[Any]:
        """The rows of each manifest."""
        if len(self._manifests) == 1:
            return [slice(None)]
        return np.split(np.argsort(self._codes, kind="stable"), np.cumsum(np.bincount(self._codes))[:-1])

    @cached_property
    def _stored_checksums(self) -> Array:
        return np.asarray(self._adata.obsm.get(CHECKSUMS_KEY, np.zeros((self._adata.n_obs, 0))))

    def _read_checksums(self, rows: Any, index: int) -> Array:
        # An inner join truncates the array to its narrowest part, and an outer join pads it with NaN.
        if index >= self._stored_checksums.shape[1]:
            return np.array([NO_CHECKSUM], dtype=np.uint16)
        return np.nan_to_num(self._stored_checksums[rows, index], nan=NO_CHECKSUM).astype(np.uint16, copy=False)

    def _check_var_column(self, name: str) -> FieldState:
        for key in self.records:
            entry = self._adata.uns.get(key)
            if is_result(entry) and (expected := entry.get("var_checksums", {}).get(name)) is not None:
                column = self._container.get_var_column(name).set_axis(self._adata.var_names)
                return "edited" if is_var_column_edited(column, np.asarray(expected)) else "unchanged"
        return "unverified"

    def _get_field(self, path: str) -> Any:
        attribute, name = path.split("/", 1)
        return self._container.get_column(name) if attribute == "obs" else getattr(self._adata, attribute)[name]

    def _has_id(self, column: str, value: str) -> bool:
        return column in self._adata.obs.columns and bool(
            np.all(pd.Categorical(self._get_field(f"obs/{column}")) == value)
        )

    def _read_uns_records(self, claimed_paths: set[str]) -> Iterator[tuple[str, RunRecord]]:
        """Yield a record for each result in `.uns`, except for entries that the user copied to another key."""
        for key, entry in self._adata.uns.items():
            if is_result(entry):
                paths = list(entry.get("fields", ()))
                if "run_id" not in entry or (paths and claimed_paths.isdisjoint(paths)):
                    yield key, RunRecord(entry["method"], "", list(entry.get("parents", ())), paths)

    def _read_id_column(self, key: str, name: str) -> list[RunRecord]:
        """Return the partial records in the id column `name`, or none if its values are not cytostate's ids."""
        matches = [_ID_VALUE.fullmatch(str(value)) for value in self._container.get_column(name).dropna().unique()]
        paths = [f"obs/{name}", f"obsm/{get_weights_key(key)}"]
        if key in self._adata.obs.columns and not pd.api.types.is_float_dtype(self._container.get_column(key)):
            paths.append(f"obs/{key}")
        records = [RunRecord("", "", match["parents"].split("/")[1:], paths) for match in matches if match]
        return records if all(matches) else []


def is_result(entry: object) -> bool:
    """Return whether a `.uns` entry is a cytostate result."""
    return isinstance(entry, Mapping) and {"method", "function", "format"} <= entry.keys()


def has_field(adata: AnnData, path: str) -> bool:
    """Return whether the field ``"<attribute>/<name>"`` exists."""
    attribute, name = path.split("/", 1)
    return name in getattr(adata, attribute)


def has_checksums(path: str) -> bool:
    """Return whether edits of a field are tracked: it has one row per observation, and is not an id column."""
    return path.startswith(("obsm/", "layers/")) or (path.startswith("obs/") and not is_id_key(path))


def compute_run_id(entry: Mapping[str, Any]) -> str:
    """Hash the computed values in a serialized `.uns` entry. All projections of one kind onto a model share an id."""
    if "fit_id" in entry:
        return compute_hash({name: entry.get(name) for name in ("fit_id", "weights_kind")})
    return compute_hash(_subsample_for_hash({name: entry[name] for name in entry.keys() - {"params", "input"}}))


def hash_var_names(adata: AnnData) -> str:
    """Hash the names and the order of the variables."""
    return compute_hash("\0".join(map(str, adata.var_names)))


def hash_obsm_columns(obsm: Mapping[str, Any]) -> str:
    """Hash the column names of the tables in `obsm`, and the widths of its arrays."""
    columns = [list(value.columns) if isinstance(value, pd.DataFrame) else value.shape[1:] for value in obsm.values()]
    return compute_hash(str(columns)) if obsm else ""


def make_id_column(value: str, n_obs: int) -> pd.Categorical:
    """Return a categorical that repeats `value` for `n_obs` observations."""
    return pd.Categorical.from_codes(np.zeros(n_obs, dtype=np.int8), [value])


def _parse_manifest(text: object) -> Manifest:
    # Any other value is a missing value that was converted to text or filled.
    is_manifest = isinstance(text, str) and text.startswith("{")
    return {key: RunRecord(*items) for key, items in json.loads(str(text)).items()} if is_manifest else {}


def _list_checked_paths(manifest: Manifest) -> list[str]:
    return [path for key in sorted(manifest) for path in manifest[key].paths if has_checksums(path)]


def _subsample_for_hash(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _subsample_for_hash(item) for name, item in value.items()}
    if isinstance(value, pd.DataFrame):
        return {name: _subsample_for_hash(column.array) for name, column in value.items()}
    if isinstance(value, np.ndarray | pd.api.extensions.ExtensionArray) and value.ndim:
        return np.asarray(value[:: len(value) // _HASHED_ROW_COUNT + 1])
    return value
