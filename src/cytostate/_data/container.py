"""Uniform access to the columns, masks and embeddings of an AnnData or of one modality of a MuData."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cytostate._errors import InputError, InputTypeError
from cytostate._messages import format_items
from cytostate._numerics.blocks import Array
from cytostate._validation import as_names, make_key_error

from .backends import load_values
from .gene_names import IDENTIFIER_COLUMNS, GeneIdentifiers, build_identifier_table, find_genes, format_gene_names

if TYPE_CHECKING:
    from mudata import MuData
    from spatialdata import SpatialData

Data: TypeAlias = "AnnData | MuData | SpatialData"
Mask: TypeAlias = "str | Array | pd.Series | Sequence[bool] | None"


def is_mudata(data: object) -> bool:
    """Return whether `data` is a MuData, without importing mudata."""
    return "mudata" in sys.modules and isinstance(data, sys.modules["mudata"].MuData)


def is_spatialdata(data: object) -> bool:
    """Return whether `data` is a SpatialData, without importing spatialdata."""
    return "spatialdata" in sys.modules and isinstance(data, sys.modules["spatialdata"].SpatialData)


@dataclass(frozen=True)
class Groups:
    """A partition of the selected observations into the groups that occur among them."""

    codes: Array  # each observation's group, or -1 where a label is missing
    table: pd.DataFrame  # a row per group, a column per grouping column

    def __len__(self) -> int:
        return len(self.table)

    @property
    def labels(self) -> list[str]:
        """The name of each group."""
        rows = zip(*(column for _, column in self.table.items()), strict=True)
        return [", ".join(map(str, row)) for row in rows] or ["all"]

    @property
    def sizes(self) -> Array:
        """The number of observations in each group."""
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self))

    def get_member_indices(self) -> list[Array]:
        """Return the sorted observation indices of each group."""
        order = np.argsort(self.codes, kind="stable")[np.count_nonzero(self.codes < 0) :]
        return np.split(order, np.cumsum(self.sizes)[:-1])


class Container:
    """The AnnData that a call operates on, with its parent MuData or SpatialData if there is one."""

    def __init__(self, data: Data, mod: str | None = None) -> None:
        self.data = data
        self.mod = _resolve_modality(data, mod)
        self.adata: AnnData = data if self.mod is None else get_modalities(data)[self.mod]
        if not isinstance(self.adata.obs, pd.DataFrame):  # from anndata's read_lazy
            result_keys = [
                key for key, entry in self.adata.uns.items() if isinstance(entry, Mapping) and "format" in entry
            ]
            self.adata.uns.update({key: load_values(self.adata.uns[key]) for key in result_keys})

    @property
    def parent_obs(self) -> Any:
        """The `.obs` of the parent MuData, or else the AnnData's own."""
        return (self.data if is_mudata(self.data) else self.adata).obs

    def copy_data(self) -> Data:
        """Return a copy of `data`. That of a SpatialData shares the images and other spatial elements."""
        if not is_spatialdata(self.data):
            return self.data.copy()
        elements = {kind: dict(getattr(self.data, kind)) for kind in ("images", "labels", "points", "shapes")}
        tables = {name: table.copy() for name, table in self.data.tables.items()}
        return type(self.data)(**elements, tables=tables, attrs=dict(self.data.attrs))

    def has_column(self, name: str) -> bool:
        """Return whether `get_column` finds `name`."""
        return name in self.adata.obs.columns or name in self.parent_obs.columns

    def get_column(self, name: str) -> pd.Series:
        """Return a column of the modality's `.obs` or, failing that, of the MuData's, aligned by observation name."""
        if name in self.adata.obs.columns:
            return _load_column(self.adata.obs, name)
        if name not in self.parent_obs.columns:
            raise make_key_error(name, ".obs", dict.fromkeys([*self.adata.obs.columns, *self.parent_obs.columns]))
        return align_by_name(
            _load_column(self.parent_obs, name), self.adata.obs_names, f"The column {name!r} of the MuData"
        )

    def list_column_names(self) -> list[str]:
        """Return the names that `get_column` finds, except the MuData's prefixed copies of modality columns."""
        modality_prefixes = tuple(f"{mod}:" for mod in self.data.mod) if is_mudata(self.data) else ()
        shared = [name for name in self.parent_obs.columns if not str(name).startswith(modality_prefixes)]
        return list(dict.fromkeys([*self.adata.obs.columns, *shared]))

    def get_obs_table(self) -> pd.DataFrame:
        """Return a new DataFrame with every column of `list_column_names`."""
        columns = {name: self.get_column(name).array for name in self.list_column_names()}
        return pd.DataFrame(columns, index=self.adata.obs_names, copy=True)

    def make_shallow_copy(self) -> AnnData:
        """Return an AnnData that shares the matrices, in which temporary results can be stored."""
        adata = self.adata
        shared = {attribute: dict(getattr(adata, attribute)) for attribute in ("layers", "obsm", "varm", "obsp", "uns")}
        shared["layers"].pop(None, None)
        raw = None if adata.raw is None else {"X": adata.raw.X, "var": adata.raw.var}
        # Names are assigned afterwards, because the constructor warns of duplicates.
        copy = AnnData(adata.X, shape=adata.shape if adata.X is None else None, raw=raw)
        copy.obs = self.get_obs_table()
        copy.var = adata.var.copy() if isinstance(adata.var, pd.DataFrame) else adata.var.to_memory()
        for attribute, entries in shared.items():
            getattr(copy, attribute).update(entries)
        return copy

    def get_numeric_column(self, name: str) -> Array:
        """Return a numeric or boolean column as float64, with NaN for missing values."""
        column = self.get_column(name)
        if not pd.api.types.is_numeric_dtype(column):
            raise InputTypeError(
                f".obs[{name!r}] must hold numbers, but is {column.dtype}. Convert it with pd.to_numeric."
            )
        return column.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)

    def get_groups(
        self, keys: str | Sequence[str] | None, mask: Array | None = None, *, missing: bool = False
    ) -> Groups:
        """Group the masked observations by the columns `keys`. Without keys there is one group.

        A missing label raises `InputError` or, with ``missing=True``, gets the code -1.
        """
        selected = slice(None) if mask is None else mask
        codes = np.zeros(self.adata.n_obs, dtype=np.int64)[selected]
        columns: dict[str, pd.Categorical] = {}
        for name in as_names(keys):
            labels = pd.Categorical(self.get_column(name))[selected]
            if not missing and (n_missing := np.count_nonzero(labels.codes < 0)):
                first_name = self.adata.obs_names[selected][labels.codes.argmin()]
                raise InputError(
                    f".obs[{name!r}] is missing for {n_missing:,} observations, the first being {first_name!r}. "
                    "Assign labels, or exclude them with mask_obs."
                )
            has_label = (codes >= 0) & (labels.codes >= 0)
            n_levels = max(len(labels.categories), 1)
            inverse, pairs = pd.factorize((codes * n_levels + labels.codes)[has_label], sort=True)
            codes = np.full(len(codes), -1, dtype=np.int64)
            codes[has_label] = inverse
            columns = {previous_name: values[pairs // n_levels] for previous_name, values in columns.items()}
            columns[name] = pd.Categorical.from_codes(pairs % n_levels, dtype=labels.dtype)
            if len(np.unique(columns[name].codes)) < len(labels.categories):
                columns[name] = columns[name].remove_unused_categories()
        return Groups(codes, pd.DataFrame(columns) if columns else pd.DataFrame(index=[0]))

    def get_obs_mask(self, mask: Mask) -> Array:
        """Convert `mask_obs` to a boolean array of shape (n_obs,)."""
        return _as_mask(self.get_column(mask) if isinstance(mask, str) else mask, self.adata.obs_names, "mask_obs")

    def get_var_column(self, name: str, *, use_raw: bool = False) -> pd.Series:
        """Return a column of `.var`. With `use_raw`, a column that `.raw.var` lacks is aligned from `.var` by name."""
        var = self.adata.raw.var if use_raw else self.adata.var
        if name in var.columns:
            return _load_column(var, name)
        if name not in self.adata.var.columns:
            raise make_key_error(name, ".var", self.adata.var.columns)
        return align_by_name(_load_column(self.adata.var, name), var.index, f".var[{name!r}]")

    def get_var_mask(self, mask: Mask, *, use_raw: bool = False) -> Array:
        """Convert `mask_var` to a boolean array of shape (n_vars,)."""
        values = self.get_var_column(mask, use_raw=use_raw) if isinstance(mask, str) else mask
        return _as_mask(values, (self.adata.raw if use_raw else self.adata).var_names, "mask_var")

    def get_gene_names(self, gene_symbols: str | None = None, *, use_raw: bool = False) -> Array:
        """Return `.var_names`, replaced by the column `gene_symbols` wherever that has a value."""
        names = (self.adata.raw if use_raw else self.adata).var_names.to_numpy(dtype=object)
        if gene_symbols is None:
            return names
        symbols = self.get_var_column(gene_symbols, use_raw=use_raw)
        return np.where(symbols.isna(), names, format_gene_names(symbols))

    def get_gene_identifiers(self, gene_symbols: str | None = None, *, use_raw: bool = False) -> pd.DataFrame:
        """Return the identifier table of all genes: `.var_names` and the standard columns, or only `gene_symbols`."""
        source = self.adata.raw if use_raw else self.adata
        can_align = source.var_names.is_unique and self.adata.var_names.is_unique
        present = {*source.var.columns, *(self.adata.var.columns if can_align else ())} if gene_symbols is None else ()
        columns = {name: self.get_var_column(name, use_raw=use_raw) for name in IDENTIFIER_COLUMNS if name in present}
        return build_identifier_table(self.get_gene_names(gene_symbols, use_raw=use_raw), columns)

    def find_genes(self, genes: GeneIdentifiers, gene_symbols: str | None = None, *, use_raw: bool = False) -> Array:
        """Return the index in `.var` of each of `genes`, or -1."""
        return find_genes(genes, self.get_gene_identifiers(gene_symbols, use_raw=use_raw))

    def look_up_gene_identifiers(self, genes: Array, gene_symbols: str | None = None) -> pd.DataFrame:
        """Return the identifier table of a stored result's `genes`, which need not all be in `.var`.

        Genes that were dropped since take their identifiers from `.raw` or from a stored result.
        """
        indices = self.find_genes(genes)
        table = self.get_gene_identifiers(gene_symbols).reindex(indices).reset_index(drop=True)
        names = genes if gene_symbols is None else np.where(indices >= 0, table["name"], genes)
        if gene_symbols is None and (is_dropped := indices < 0).any():
            sources = [] if self.adata.raw is None else [self.get_gene_identifiers(use_raw=True)]
            entries = (entry for entry in self.adata.uns.values() if isinstance(entry, Mapping))
            sources += [entry["gene_identifiers"] for entry in entries if "gene_identifiers" in entry]
            for source in sources:
                rows = source.astype(object).drop_duplicates("name").set_index("name").reindex(genes[is_dropped])
                rows = rows.set_axis(table.index[is_dropped]).reindex(table.index)
                for name, column in rows.items():
                    table[name] = table[name].where(table[name].notna(), column) if name in table else column
        return table.assign(name=pd.Series(names, dtype=object))

    def get_symbols(self, genes: Array, gene_symbols: str | None) -> Array:
        """Translate the names `genes` through the column `gene_symbols`. Unmatched names are unchanged."""
        return genes if gene_symbols is None else self.look_up_gene_identifiers(genes, gene_symbols)["name"].to_numpy()

    def get_embedding(self, name: str, mask: Array | None = None, *, hint: str = "") -> Array:
        """Return the masked rows of ``.obsm[name]`` as a finite, dense array, which may share memory with it."""
        if name not in self.adata.obsm:
            raise make_key_error(name, ".obsm", self.adata.obsm, hint)
        entry = self.adata.obsm[name]
        values = np.asarray(entry.toarray() if sparse.issparse(entry) else entry).reshape(self.adata.n_obs, -1)
        values = values if mask is None or mask.all() else values[mask]
        values = np.ascontiguousarray(values, dtype=np.float32 if values.dtype == np.float32 else np.float64)
        if not np.isfinite(values).all():
            names = self.adata.obs_names[slice(None) if mask is None else mask][~np.isfinite(values).all(axis=1)]
            raise InputError(
                f".obsm[{name!r}] has NaN or inf in {len(names):,} rows, the first being {names[0]!r}. "
                "Exclude them with mask_obs."
            )
        return values


def align_by_name(values: Any, names: pd.Index, description: str) -> Any:
    """Reindex a Series or DataFrame to `names`. `description` identifies it in the error message."""
    if values.index.equals(names):
        return values
    if not (values.index.is_unique and names.is_unique):
        duplicates = [*values.index[values.index.duplicated()], *names[names.duplicated()]]
        raise InputError(
            f"{description} cannot be aligned, because names are repeated, such as {duplicates[0]!r}. "
            "Call .obs_names_make_unique() or .var_names_make_unique() first."
        )
    return values.reindex(names)


def get_modalities(data: Data) -> Mapping[str, AnnData]:
    """Return the modalities of a MuData, or the tables of a SpatialData."""
    return data.mod if is_mudata(data) else data.tables


def _resolve_modality(data: Data, mod: str | None) -> str | None:
    if is_mudata(data) or is_spatialdata(data):
        names = list(get_modalities(data))
        if mod is None and len(names) != 1:
            count = "several" if names else "no"
            raise InputError(
                f"This {type(data).__name__} has {count} modalities. Pass one as mod: {format_items(names)}."
            )
        if mod is not None and mod not in names:
            raise make_key_error(mod, "the modalities", names)
        return names[0] if mod is None else mod
    if not isinstance(data, AnnData):
        raise InputTypeError(
            f"Expected an AnnData or a MuData (or SpatialData), got {type(data).__name__}. "
            "Wrap a table of observations x genes with anndata.AnnData(table)."
        )
    if mod is not None:
        raise InputError(f"mod={mod!r} needs a MuData, but this is an AnnData. Omit mod.")
    return None


def _load_column(table: Any, name: str) -> pd.Series:
    # anndata's read_lazy gives a table whose columns are still on disk.
    return table[name] if isinstance(table, pd.DataFrame) else table[[name]].to_memory()[name]


def _as_mask(values: Any, names: pd.Index, argument: str) -> Array:
    if values is None:
        mask = np.ones(len(names), dtype=bool)
    else:
        if isinstance(values, pd.Series) and values.index.isin(names).any():
            values = align_by_name(values, names, argument)
        values = pd.Series(values)
        values = values.astype(object) if isinstance(values.dtype, pd.CategoricalDtype) else values
        if pd.api.types.infer_dtype(values, skipna=True) != "boolean":
            raise InputTypeError(f"{argument} must be boolean, but is {values.dtype}. Compare it: column == 'value'.")
        if len(values) != len(names):
            raise InputError(f"{argument} has {len(values):,} entries, but needs one for each of {len(names):,}.")
        mask = values.to_numpy(dtype=bool, na_value=False, copy=True)
    if not mask.any():
        raise InputError(f"{argument} selects nothing." if len(names) else "The data have no observations or no genes.")
    return mask
