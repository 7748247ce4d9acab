"""Writing, replacing and reading stored results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from cytostate._data.container import Container, Data, get_modalities
from cytostate._errors import InputError
from cytostate._messages import format_items, logger, warn_user
from cytostate._numerics.blocks import Array
from cytostate._validation import as_names, make_key_error

from .checksums import compute_checksums, compute_var_checksums
from .keys import get_fit_id_key
from .provenance import (
    Provenance,
    RunRecord,
    compute_run_id,
    has_checksums,
    has_field,
    hash_obsm_columns,
    hash_var_names,
    make_id_column,
)
from .provenance import is_result as is_result
from .serialization import compute_hash, serialize_value

FORMAT = 2
EXCLUDED = "excluded"
UNCOMMITTED = "uncommitted"
_ATTRIBUTES = ("obs", "var", "obsm", "varm", "obsp", "layers")


@dataclass
class Fields:
    """The output of a call. `uns` is stored in ``.uns[key]``; the other attributes cover all observations or genes."""

    uns: dict[str, Any] = field(default_factory=dict)
    obs: dict[str, Any] = field(default_factory=dict)
    var: dict[str, Any] = field(default_factory=dict)
    obsm: dict[str, Any] = field(default_factory=dict)
    varm: dict[str, Any] = field(default_factory=dict)
    obsp: dict[str, Any] = field(default_factory=dict)
    layers: dict[str, Any] = field(default_factory=dict)

    def list_paths(self) -> list[str]:
        """Return the path, ``"<attribute>/<name>"``, of each field outside `.uns`."""
        return [f"{attribute}/{name}" for attribute in _ATTRIBUTES for name in getattr(self, attribute)]

    def set_fit_id(self, key: str, n_obs: int, model: Any) -> None:
        """Store a hash of `model` in `.uns` and `.obs`. Runs with equal hashes must have comparable values."""
        self.uns["fit_id"] = compute_hash(serialize_value(model))
        self.obs[get_fit_id_key(key)] = make_id_column(self.uns["fit_id"], n_obs)

    def compute_checksums(self, n_obs: int) -> dict[str, Array]:
        """Return the row checksums of the fields whose edits are tracked, by path."""
        values = {f"obs/{name}": pd.Series(column) for name, column in self.obs.items()}
        values |= {f"obsm/{name}": matrix for name, matrix in self.obsm.items()}
        values |= {f"layers/{name}": matrix for name, matrix in self.layers.items()}
        return {path: compute_checksums(value, n_obs) for path, value in values.items() if has_checksums(path)}

    def compute_var_checksums(self, var_names: pd.Index) -> dict[str, Array]:
        """Return the checksums of the labels in `var`, by column. Edits of floating-point columns are not tracked."""
        columns = {name: pd.Series(values).set_axis(var_names) for name, values in self.var.items()}
        return {name: compute_var_checksums(column) for name, column in columns.items() if column.dtype.kind != "f"}


class Writer:
    """The writer of one result. Construct it before the computation, so that name conflicts raise early.

    `output_fields` are paths, ``"<attribute>/<name>"``, to check at construction. `parents` are the keys of the results
    that this one is derived from; it is removed when one of them is replaced. `function` is the public function, if it
    differs from `method`, as for a projection.
    """

    def __init__(
        self,
        container: Container,
        key: str,
        method: str,
        *,
        copy: bool = False,
        output_fields: Sequence[str] = (),
        parents: str | Sequence[str] = (),
        function: str | None = None,
    ) -> None:
        if not isinstance(key, str) or not key or "/" in key:
            raise InputError(f"key_added must be a name without '/', which files cannot store; got {key!r}.")
        if container.adata.n_obs == 0:
            raise InputError("The data have no observations. Check the filter that made this subset.")
        if container.adata.isbacked and (copy or container.adata.is_view):
            raise InputError(
                "A backed object can be neither copied nor changed through a view. Pass the whole object, "
                "with mask_obs for a subset and without copy=True, or load it with .to_memory()."
            )
        self.container, self.key, self.method = container, key, method
        self._copy, self._parents, self._function = copy, as_names(parents), function or method
        provenance = Provenance(container)
        if {key, *provenance.list_descendants(key)} & set(self._parents):
            raise InputError(f"This call reads the result {key!r}, which it would replace. Pass another key_added.")
        self._check_conflicts(provenance, output_fields)

    def write(self, fields: Fields, params: Mapping[str, Any]) -> "Data | None":
        """Store the result in place of the previous one and its descendants. Returns the copy, if one was requested."""
        header = {"method": self.method, "function": self._function, "format": FORMAT, "params": params}
        entry = serialize_value(fields.uns | header | {"parents": self._parents, "n_obs": self.container.adata.n_obs})
        entry |= serialize_value({"run_id": compute_run_id(entry), "fields": fields.list_paths()})
        if var_checksums := fields.compute_var_checksums(self.container.adata.var_names):
            entry["var_checksums"] = var_checksums
        provenance = Provenance(self.container)
        replaced_keys = provenance.list_descendants(self.key)
        if derived_keys := [key for key in replaced_keys if key != self.key]:
            logger.info("Replacing %r removes the results derived from it: %s.", self.key, format_items(derived_keys))
        return self._commit(provenance, fields, entry, replaced_keys)

    def amend(self, fields: Fields) -> "Data | None":
        """Add fields to the result that is stored under this key."""
        previous = self.container.adata.uns[self.key]
        paths = list(dict.fromkeys([*previous.get("fields", ()), *fields.list_paths()]))
        entry = {"run_id": compute_run_id(previous), **previous, **serialize_value({**fields.uns, "fields": paths})}
        return self._commit(Provenance(self.container), fields, entry, [])

    def _commit(
        self, provenance: Provenance, fields: Fields, entry: Mapping[str, Any], replaced_keys: list[str]
    ) -> "Data | None":
        """Do all that can fail, then modify the object."""
        adata, paths = self.container.adata, fields.list_paths()
        self._check_conflicts(provenance, paths)
        checksums = fields.compute_checksums(adata.n_obs)
        obsolete_paths = provenance.list_paths(*replaced_keys)
        obsolete_paths += [path for path in paths if path not in obsolete_paths and has_field(adata, path)]
        backups = _plan_backups(self.container, provenance, obsolete_paths, checksums)
        hashes = hash_var_names(adata) if fields.layers else "", hash_obsm_columns(fields.obsm)
        # A record lists all fields, also where `amend` extends a result that has no record yet.
        record = RunRecord(self.method, entry["run_id"], list(entry.get("parents", ())), list(entry["fields"]), *hashes)
        provenance.remove_records(replaced_keys)
        provenance.add_record(self.key, record, checksums)

        target = get_write_target(self.container, self._copy)
        for path in obsolete_paths:
            attribute, name = path.split("/", 1)
            value = getattr(target.adata, attribute).pop(name)
            if path in backups:
                getattr(target.adata, attribute)[backups[path]] = value
        for key in replaced_keys:
            if is_result(target.adata.uns.get(key)):
                del target.adata.uns[key]
        for attribute in _ATTRIBUTES:
            for name, value in getattr(fields, attribute).items():
                getattr(target.adata, attribute)[name] = value
        target.adata.uns[self.key] = entry
        provenance.save(target.adata)
        for other, key in find_cross_modality_results(target, replaced_keys):
            _remove_tables(get_write_target(other, copy=False), key)
        return target.data if self._copy else None

    def _check_conflicts(self, provenance: Provenance, paths: Sequence[str]) -> None:
        """Raise `InputError` if the key or one of `paths` is in use, other than by a result that this call replaces."""
        adata, previous = self.container.adata, self.container.adata.uns.get(self.key)
        if previous is not None and not is_result(previous):
            raise InputError(f".uns[{self.key!r}] already holds something else. Pass another key_added.")
        methods = {record.method for record in provenance.records.get(self.key, ())}
        if previous is not None:
            other_writers = {previous["function"]} - {self._function}
        else:
            other_writers = methods - {self.method, ""} if provenance.list_paths(self.key) else set()
        if other_writers:
            raise InputError(f"{self.key!r} already holds a result of {min(other_writers)}. Pass another key_added.")
        replaceable = set(provenance.list_paths(*provenance.list_descendants(self.key)))
        if methods == {""}:  # only the id column of the previous run is left, so its other fields are unknown
            replaceable |= set(paths) - set(provenance.list_paths(*provenance.records))
        for path in paths:
            attribute, name = path.split("/", 1)
            if "/" in name:
                raise InputError(f"{name!r} cannot name an entry of .{attribute}: files cannot store '/'. Rename it.")
            if path not in replaceable and has_field(adata, path):
                raise InputError(
                    f".{attribute}[{name!r}] already exists, and is not from an earlier {self._function} under this "
                    "key. Pass another key_added, or delete it first."
                )


def find_cross_modality_results(container: Container, keys: Sequence[str]) -> list[tuple[Container, str]]:
    """Return the modality and the key of each result that another modality derived from one of `keys`."""
    if container.mod is None:
        return []
    return [
        (Container(container.data, mod), key)
        for mod, adata in get_modalities(container.data).items()
        for key in list_result_keys(adata)
        if adata.uns[key].get("other_mod") == container.mod and set(adata.uns[key]["other_parents"]) & set(keys)
    ]


def _remove_tables(container: Container, key: str) -> None:
    """Remove the `.uns` entries of a result and its descendants. Fields keep their records, for a later run."""
    provenance = Provenance(container)
    keys = provenance.list_descendants(key)
    logger.info("Removing %s from %r, since its input was replaced.", format_items(keys), container.mod)
    provenance.remove_records([name for name in keys if not provenance.list_paths(name)])
    provenance.save(container.adata)
    for name in keys:
        container.adata.uns.pop(name, None)


def _plan_backups(
    container: Container, provenance: Provenance, paths: Sequence[str], new_checksums: Mapping[str, Array]
) -> dict[str, str]:
    """Return a new name for each of the obsolete fields `paths` that may hold the user's work, and report it."""
    adata, backups = container.adata, {}
    for path in paths:
        attribute, name = path.split("/", 1)
        state = provenance.check_field(path)
        if state == "unverified" and attribute == "obs" and has_checksums(path):
            # Without checksums, labels are backed up unless the call writes the same ones; numbers are replaced.
            column = container.get_column(name)
            is_rewritten = np.array_equal(compute_checksums(column, adata.n_obs), new_checksums.get(path, ()))
            needs_backup = not (is_rewritten or pd.api.types.is_float_dtype(column))
        else:
            needs_backup = state == "edited"
        if needs_backup:
            candidates = (f"{name}_backup" if number == 1 else f"{name}_backup_{number}" for number in count(1))
            backups[path] = next(candidate for candidate in candidates if candidate not in getattr(adata, attribute))
            action = f"This call replaces or invalidates it, so it is renamed to {backups[path]!r}."
            if state == "edited":
                warn_user(f".{attribute}[{name!r}] was edited after cytostate wrote it. {action}")
            else:
                logger.info(".%s[%r] has no checksums to show that it is unedited. %s", attribute, name, action)
    return backups


def replace_obs_columns(container: Container, columns: Mapping[str, pd.Series]) -> None:
    """Replace columns that results wrote by ``{old name: new column}``, renamed to the new column's name.

    The change does not count as an edit by the user. `container` must come from `get_write_target`.
    """
    adata, provenance = container.adata, Provenance(container)
    new_paths = {f"obs/{name}": f"obs/{column.name}" for name, column in columns.items()}
    checksums = {
        f"obs/{column.name}": compute_checksums(column, adata.n_obs)
        for name, column in columns.items()
        if provenance.check_field(f"obs/{name}") == "unchanged"
    }
    provenance.rename_paths(new_paths, checksums)
    for name, column in columns.items():
        adata.obs[name] = column.array
    adata.obs = adata.obs.rename(columns={name: column.name for name, column in columns.items()})
    provenance.save(adata)


def get_write_target(container: Container, copy: bool) -> Container:
    """Return the object to write to: a copy, or the object itself, materialised if it is a view."""
    target = Container(container.copy_data(), container.mod) if copy else container
    if target.adata.is_view:
        target.adata.uns = dict(target.adata.uns)  # anndata copies a view when an attribute is set
    for attribute in ("obs", "var"):
        if not isinstance(table := getattr(target.adata, attribute), pd.DataFrame):
            setattr(target.adata, attribute, table.to_memory())  # columns cannot be removed from a lazy table
    return target


def list_result_keys(adata: AnnData, *methods: str) -> list[str]:
    """Return the keys of the results in `.uns`, optionally only those of `methods`."""
    return [key for key, entry in adata.uns.items() if is_result(entry) and (not methods or entry["method"] in methods)]


def get_descendant_keys(adata: AnnData, key: str) -> list[str]:
    """Return `key` and the keys of all results derived from it, as far as they are in `.uns`."""
    return [key for key in Provenance(Container(adata)).list_descendants(key) if is_result(adata.uns.get(key))]


def find_field_writers(container: Container, path: str) -> list[str]:
    """Return the key of the result that wrote `path`, as `Writer`'s `parents`; see `Provenance.find_writers`."""
    return Provenance(container).find_writers(path)


def check_not_orphaned(container: Container, key: str) -> None:
    """Raise `MissingKeyError`, naming the cause, if `key` is a fit whose `.uns` entry was dropped by concatenation."""
    if key not in container.adata.uns and get_fit_id_key(key) in container.adata.obs.columns:
        read_result(container, key)


def read_result(container: Container, key: str, *methods: str, made_by: str = "") -> Mapping[str, Any]:
    """Return ``.uns[key]``, checked to be a current result of one of `methods`. `made_by` is suggested if absent."""
    entry, provenance = container.adata.uns.get(key), Provenance(container)
    if not is_result(entry):
        hint = f"Run {made_by} first." if made_by else "Run the tool first, or pass the key_added that it was given."
        if get_fit_id_key(str(key)) in container.adata.obs.columns:
            hint = "anndata.concat drops .uns: pass uns_merge='same' to join parts of one fit, or else fit again."
        elif records := provenance.records.get(str(key)):
            hint = f"anndata.concat drops .uns: run {records[0].method or 'the tool'} again on the joined object."
        raise make_key_error(key, "the cytostate results in .uns", list_result_keys(container.adata, *methods), hint)
    if entry["format"] > FORMAT:
        raise InputError(f"{key!r} is stored in format {entry['format']}, from a newer cytostate. Please upgrade.")
    if methods and entry["method"] not in methods:
        raise InputError(
            f"{key!r} is a result of {entry['method']}, but this call needs one of {format_items(methods)}."
        )
    if not provenance.is_current(key, entry):
        raise InputError(
            f"The result {key!r} is stale: the run that stored .uns[{key!r}] did not include all of these "
            "observations, as after concatenating objects or dropping an id column from .obs. "
            f"Fit again: run {entry['function']} on this object."
        )
    return entry


def expand_to_all_obs(values: Array, mask: Array, fill: float = np.nan) -> Array:
    """Expand values for the rows in `mask` to float32 values for all rows."""
    if mask.all():
        return np.ascontiguousarray(values, dtype=np.float32)
    full = np.full((len(mask), *values.shape[1:]), fill, dtype=np.float32)
    full[mask] = values
    return full


def expand_labels(codes: Array, categories: Sequence[str], mask: Array, *, ordered: bool = False) -> pd.Categorical:
    """Expand codes for the rows in `mask` to labels for all rows. Other rows, and code -1, are "excluded"."""
    full = np.full(len(mask), len(categories), dtype=np.int32)
    full[mask] = np.where(codes < 0, len(categories), codes)
    extra = [EXCLUDED] if (full == len(categories)).any() else []
    return pd.Categorical.from_codes(full, [*categories, *extra], ordered=ordered)
