"""Reading of the reference of `xdec`: single cells, pure profiles or a signature matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from cytostate._data.container import Container
from cytostate._data.gene_names import match_genes
from cytostate._data.matrix import Matrix, read_matrix
from cytostate._errors import InputError, InputTypeError
from cytostate._messages import format_items, warn_user
from cytostate._methods.deconvolution.classes import ClassProfiles
from cytostate._methods.deconvolution.factorize import normalize_rows
from cytostate._methods.deconvolution.reference_guided import GuidedReference
from cytostate._numerics.blocks import Array, as_dense
from cytostate._numerics.moments import compute_column_moments, compute_row_sums, normalize_total
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.pooling import compute_group_sums, pool_by_library_size
from cytostate._numerics.row_blocks import RowBlocks, take_columns
from cytostate._validation import check_count, check_memory, make_key_error

from .inputs import WORKING_COPIES, is_panel

MAX_COMPONENTS = 100
_POOL_SIZE = 5
_MIN_CELLS_TO_POOL = 20
_MAX_STATE_OBSERVATIONS = 500


@dataclass(frozen=True)
class BulkReference:
    """The labelled observations of a reference, over the genes that the bulk has too."""

    rows: RowBlocks
    codes: Array  # (n_obs,): each observation's class, or -1
    totals: Array  # (n_obs,): sums over the shared genes
    library_sizes: Array  # (n_obs,): sums over all genes
    names: list[str]
    bulk_columns: Array  # the shared genes' indices in the bulk, ascending
    origin: str
    is_panel: bool

    def get_class_index(self, name: str) -> int:
        """Return the index of the class `name`."""
        if str(name) not in self.names:
            raise make_key_error(name, "the classes of the reference", self.names)
        return self.names.index(str(name))

    def resolve_states(self, states: Mapping[str, int] | None) -> Array:
        """Return the number of components of each class."""
        counts = np.ones(len(self.names), dtype=np.int64)
        for name, count in (states or {}).items():
            counts[self.get_class_index(name)] = check_count(f"states[{name!r}]", count)
        return counts

    def resolve_pairs(self, pairs: Sequence[tuple[str, str]] | None) -> list[tuple[int, int]]:
        """Return the class indices of `pairs`."""
        pairs = [] if pairs is None else list(pairs)
        if any(isinstance(pair, str) or len(pair) != 2 for pair in pairs):
            raise InputError(f"pairs must be a list of pairs of classes, such as [('T', 'NK')]; got {pairs!r}.")
        return [(self.get_class_index(first), self.get_class_index(second)) for first, second in pairs]

    def resolve_cell_sizes(self, cell_sizes: Mapping[str, float] | pd.Series | None) -> Array:
        """Return the RNA per cell of each class, or ones. Entries of other classes are ignored."""
        if cell_sizes is None:
            return np.ones(len(self.names))
        if not isinstance(cell_sizes, Mapping | pd.Series):
            raise InputTypeError(f"cell_sizes must map each class to its RNA per cell; got {cell_sizes!r}.")
        sizes = pd.to_numeric(pd.Series(cell_sizes).rename(str).reindex(self.names), errors="coerce").astype(float)
        if len(invalid := sizes.index[~(np.isfinite(sizes) & (sizes > 0))]):
            raise InputError(f"cell_sizes needs a positive number for each class, but lacks {format_items(invalid)}.")
        return sizes.to_numpy()

    def average_by_class(self, values: Array) -> Array:
        """Return the class means (n_classes,) of `values` (n_obs,)."""
        is_labelled = self.codes >= 0
        return np.bincount(self.codes[is_labelled], values[is_labelled]) / np.bincount(self.codes[is_labelled])

    def summarize_classes(self, n_states: Array, unit_sizes: Array, rng: np.random.Generator) -> GuidedReference:
        """Compute the class profiles. `unit_sizes` (n_classes,) is the total RNA in one unit of each class."""
        means = normalize_rows(compute_group_sums(self.rows, self.codes, len(self.names), ThreadExecutor(1)))
        normalized = self.rows.apply(normalize_total, 1.0)
        moments = compute_column_moments(normalized, self.codes, len(self.names))
        observations = {}
        for index in np.flatnonzero(n_states > 1).tolist():
            members = rng.permutation(np.flatnonzero(self.codes == index))[:_MAX_STATE_OBSERVATIONS]
            observations[index] = as_dense(normalized.take(np.sort(members)))
        sizes = unit_sizes * self.average_by_class(self.totals) / self.average_by_class(self.library_sizes)
        profiles = ClassProfiles(self.names, means, np.sqrt(moments.variance / moments.n_rows))
        return GuidedReference(profiles, sizes, n_states, observations)

    def pool_observations(self, pool_size: int | None) -> tuple[Array, Array, int]:
        """Return pooled profiles for `flavor="paper"`, their class codes and the pool size."""
        sizes = np.bincount(self.codes[self.codes >= 0])
        if pool_size is None:
            pool_size = _POOL_SIZE if np.median(sizes) >= _MIN_CELLS_TO_POOL else 1
        if small := [name for name, size in zip(self.names, sizes, strict=True) if size < 2 * pool_size]:
            raise InputError(
                f"The paper's t-tests need {2 * pool_size} observations of each class at pool_size={pool_size}, but "
                f"{format_items(small)} have fewer. Lower pool_size, drop these classes, or use the default flavor."
            )
        pools, classes = pool_by_library_size(self.codes, self.totals, pool_size)
        description = f"A reference of {len(classes):,} pools"
        check_memory(8 * WORKING_COPIES * len(classes) * self.rows.shape[1], description, "Raise pool_size.")
        return compute_group_sums(self.rows, pools, len(classes), ThreadExecutor(1)), classes, pool_size


def read_reference(
    reference: AnnData | pd.DataFrame, key: str | None, data: Container, bulk: Matrix, **read_options: Any
) -> BulkReference:
    """Validate a reference and match its genes to those of the bulk."""
    adata = _convert_table(reference) if isinstance(reference, pd.DataFrame) else reference
    if not isinstance(adata, AnnData):
        raise InputTypeError(
            f"reference must be an AnnData or a DataFrame (of a MuData, pass mdata['rna']); got {type(adata).__name__}."
        )
    container = Container(adata)
    try:
        matrix = read_matrix(
            container, "linear", is_reference=True, dtype=np.float64, n_jobs=bulk.threads.n_jobs, **read_options
        )
    except InputError as error:
        raise type(error)(f"In the reference: {error}") from None
    matches = match_genes(
        matrix.identifiers,
        bulk.identifiers,
        source="the reference",
        min_fraction=0,
        min_genes=max(min(len(matrix.genes), len(bulk.genes)) // 4, 2),
        obs_names=[*adata.obs_names, *data.adata.obs_names],
    )
    codes, names = _read_classes(container, key)
    columns = np.argsort(matches)[np.count_nonzero(matches < 0) :]
    rows = take_columns(matrix.rows, columns)
    totals = rows.map_concat(compute_row_sums)
    codes = np.where(totals > 0, codes, -1)
    if empty := [names[i] for i in np.setdiff1d(np.arange(len(names)), codes)]:
        raise InputError(f"The classes {format_items(empty)} express none of the shared genes. Drop them.")
    library_sizes = matrix.rows.map_concat(compute_row_sums)
    return BulkReference(rows, codes, totals, library_sizes, names, matches[columns], matrix.origin, is_panel(matrix))


def _convert_table(table: pd.DataFrame) -> AnnData:
    if text := [name for name, dtype in table.dtypes.items() if not pd.api.types.is_numeric_dtype(dtype)]:
        raise InputTypeError(
            f"reference must hold numbers, with classes in the index and genes in the columns, but the columns "
            f"{format_items(text)} do not. Move the names to the index with .set_index()."
        )
    if table.index.has_duplicates:
        raise InputError(
            f"reference repeats the rows {format_items(table.index[table.index.duplicated()])}. It needs one row for "
            "each class and one column for each gene."
        )
    if 0 < (is_missing := table.isna().any().to_numpy()).mean() <= 0.5:
        warn_user(f"reference has NaN in these genes, which are left out: {format_items(table.columns[is_missing])}.")
        table = table.loc[:, ~is_missing]
    adata = AnnData(table.to_numpy(dtype=np.float64, na_value=np.nan))
    adata.obs_names, adata.var_names = table.index.astype(str).tolist(), table.columns.astype(str).tolist()
    return adata


def _read_classes(container: Container, key: str | None) -> tuple[Array, list[str]]:
    """Return the class code of each observation, and the class names. Without `key`, each row is a class."""
    if key is not None:
        groups = container.get_groups(key, missing=True)
        codes, names = groups.codes, groups.labels
    else:
        obs = container.get_obs_table()
        has_groups = any(1 < obs[name].nunique() < len(obs) for name in obs.select_dtypes(exclude="number"))
        if has_groups or len(obs) > MAX_COMPONENTS or obs.index.has_duplicates:
            raise InputError(
                f"The {len(obs):,} rows of the reference do not seem to be one class each. Name its column of classes "
                f"with reference_key ({format_items(obs.columns)}), or pass a DataFrame with a row for each class."
            )
        codes, names = np.arange(len(obs)), obs.index.tolist()
    if len(names) < 2:
        raise InputError(f"The reference needs at least 2 classes, but has {len(names)}.")
    return codes, names
