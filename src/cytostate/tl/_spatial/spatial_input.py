"""Input and output shared by the spatial tools: marks split by sample, and tidy result tables."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pandas as pd

from cytostate._data.container import Container, Mask
from cytostate._data.matrix import read_matrix
from cytostate._domain.coordinates import Coordinates, read_coordinates
from cytostate._domain.marker_matrix import get_marker_parents, resolve_marker_layer
from cytostate._errors import InputError, InputTypeError
from cytostate._methods.spatial.knn import MIN_CELLS_FOR_THREADING
from cytostate._methods.spatial.marks import Marks
from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import TARGET_SUM, compute_row_sums
from cytostate._numerics.parallel import ThreadExecutor, map_by_task_size
from cytostate._numerics.statistics import compute_fdr, compute_permutation_pvalue
from cytostate._results.features import get_feature_parents, list_score_keys, read_feature, read_scores
from cytostate._results.keys import make_column_keys
from cytostate._results.store import EXCLUDED, check_not_orphaned, find_field_writers
from cytostate._validation import check_memory

T = TypeVar("T")

MAX_NEIGHBORS = 10_000
_MAX_CLASSES = 250
_NULL_COLUMNS = ("null_low", "null_high", "pvalue")


@dataclass(frozen=True)
class MarkVariable:
    """The marks of all cells; only those in `mask` are valid."""

    marks: Marks
    names: list[str]
    mask: Array
    parents: list[str]  # keys of the results that it derives from

    def to_array(self) -> Array:
        """Return the values (n_valid_cells, n_columns) of the cells in `mask`, with classes one-hot encoded."""
        values = self.marks.values[self.mask]
        return np.eye(len(self.names), dtype=np.float32)[values] if self.marks.is_categorical else values


def read_mark_variable(container: Container, key: str, mask: Array, *, allow_numeric: bool = False) -> MarkVariable:
    """Read a column of labels or, if `allow_numeric`, a float column, the weights of a result, or a gene.

    Cells with a missing value or the label "excluded" are removed from the mask.
    """
    if allow_numeric and key in list_score_keys(container):
        return _make_numeric_variable(read_scores(container, key), key, mask, [key])
    if not container.has_column(key):
        check_not_orphaned(container, key)
        if allow_numeric and not str(key).startswith("obs:"):
            values, parents = _read_named_feature(container, key)
            return _make_numeric_variable(pd.DataFrame({key: values}), key, mask, parents)
    name = key if container.has_column(key) else str(key).removeprefix("obs:")
    column = container.get_column(name)
    parents = find_field_writers(container, f"obs/{name}")
    if pd.api.types.is_float_dtype(column) and (allow_numeric or (column.dropna() % 1 != 0).any()):
        if not allow_numeric:
            raise InputTypeError(
                f".obs[{name!r}] is continuous, but class labels are required. Discretize it: column > threshold."
            )
        return _make_numeric_variable(pd.DataFrame({name: container.get_numeric_column(name)}), key, mask, parents)
    labels = pd.Categorical(column)
    is_present = np.bincount(labels.codes[mask] + np.int64(1), minlength=len(labels.categories) + 1)[1:] > 0
    is_present &= labels.categories != EXCLUDED
    _check_class_count(key, int(is_present.sum()))
    codes = np.append(np.cumsum(is_present) - 1, 0).astype(np.uint8)[labels.codes]
    names = [str(label) for label in labels.categories[is_present]]
    return MarkVariable(Marks(codes, len(names)), names, mask & np.append(is_present, False)[labels.codes], parents)


def get_default_key(key: str, function: str) -> str:
    """Return the default `key_added` of the spatial tool `function` applied to `key`."""
    return make_column_keys([f"{str(key).removeprefix('obs:')}_{function}"])[0]


@dataclass(frozen=True)
class SampleMarks:
    """The source (centre) and target (neighbour) cells of one sample."""

    sources: Array  # row indices in `Coordinates.points`
    targets: Array
    source: Marks
    target: Marks  # `source` itself if the cells and marks are identical


@dataclass(frozen=True)
class SpatialInput:
    """Coordinates with a source and a target variable, which may be the same object."""

    coordinates: Coordinates
    cells: Array  # the observation index of each row of `coordinates.points`
    source: MarkVariable
    target: MarkVariable

    @classmethod
    def from_container(
        cls,
        container: Container,
        keys: tuple[str, str | None],
        masks: tuple[Mask, Mask],
        sample_key: str | None,
        spatial_key: str,
        *,
        allow_numeric: bool = False,
    ) -> "SpatialInput":
        """Read the (source, target) `keys` and `masks`; the target's default to the source's."""
        mask = container.get_obs_mask(masks[0])
        source = target = read_mark_variable(container, keys[0], mask, allow_numeric=allow_numeric)
        target_mask = mask if masks[1] is None else container.get_obs_mask(masks[1])
        if keys[1] not in (None, keys[0]) or not np.array_equal(mask, target_mask):
            target = read_mark_variable(container, keys[1] or keys[0], target_mask, allow_numeric=allow_numeric)
        union_mask = source.mask | target.mask
        return cls(
            read_coordinates(container, union_mask, sample_key, spatial_key), np.flatnonzero(union_mask), source, target
        )

    @property
    def parents(self) -> list[str]:
        """The keys of the results that either variable derives from."""
        return list(dict.fromkeys(self.source.parents + self.target.parents))

    def build_entry(self, **tables: pd.DataFrame) -> dict[str, object]:
        """Build the `.uns` entry, adding `fdr` to each table that has a `pvalue` column."""
        for table in tables.values():
            if "pvalue" in table.columns:
                table["fdr"] = compute_fdr(table["pvalue"].to_numpy())
        named_by = {name: key for name in ("source", "target") for key in getattr(self, name).parents}
        return tables | {"input": self.coordinates.origin, "named_by": named_by}

    def check_memory(self, argument: str, n_steps: int, n_permutations: int, executor: ThreadExecutor) -> None:
        """Raise if curves of `n_steps` points and their permutations exceed the available memory."""
        n_samples, n_rows = len(self.coordinates.samples), len(self.source.names) * len(self.target.names) * n_steps
        n_bytes = n_rows * (200 * n_samples + 40 * n_permutations * min(n_samples, executor.n_jobs))
        check_memory(n_bytes, "The table of curves", f"Lower {argument} or n_permutations, or merge classes.")

    def map_samples(
        self, function: Callable[[SampleMarks, int, ThreadExecutor], T], executor: ThreadExecutor
    ) -> list[T]:
        """Return ``function(sample, sample_index, executor)`` for each sample."""
        members = self.coordinates.samples.get_member_indices()

        def process_sample(i: int, sample_executor: ThreadExecutor) -> T:
            sources, source = self._select_marks(self.source, members[i])
            targets, target = (
                (sources, source) if self.target is self.source else self._select_marks(self.target, members[i])
            )
            return function(SampleMarks(sources, targets, source, target), i, sample_executor)

        return map_by_task_size(
            process_sample, [len(cells) > MIN_CELLS_FOR_THREADING for cells in members], executor, "Samples"
        )

    def build_table(self, samples: Sequence[Mapping[str, Array]]) -> pd.DataFrame:
        """Build a tidy table from per-sample columns that broadcast to (n_source, n_target, n_steps)."""
        shape = (len(self.source.names), len(self.target.names))
        shape = np.broadcast_shapes((*shape, 1), *(np.shape(values) for values in samples[0].values()))
        sample, source, target, _ = np.indices((len(samples), *shape), dtype=np.int32).reshape(4, -1)
        labels = {
            "sample": pd.Categorical.from_codes(sample, self.coordinates.samples.labels),
            "source": pd.Categorical.from_codes(source, self.source.names),
            "target": pd.Categorical.from_codes(target, self.target.names),
        }
        columns = {name: np.ravel([np.broadcast_to(sample[name], shape) for sample in samples]) for name in samples[0]}
        return pd.DataFrame(labels | columns)

    def _select_marks(self, variable: MarkVariable, members: Array) -> tuple[Array, Marks]:
        indices = members[variable.mask[self.cells[members]]]
        return indices, variable.marks.select_cells(self.cells[indices])


def build_size_columns(sample: SampleMarks) -> dict[str, Array]:
    """Return the `n_source` and `n_target` columns of a sample."""
    return {
        "n_source": sample.source.count_cells()[:, None, None],
        "n_target": sample.target.count_cells()[None, :, None],
    }


def summarize_permutations(permutations: Array, center: Array | float) -> dict[str, Array]:
    """Return the 95% null interval and two-sided p-value; `permutations[0]` is the observed statistic."""
    if len(permutations) == 1:
        return {}
    null = np.where(np.isnan(permutations[1:]), center, permutations[1:])
    pvalues = compute_permutation_pvalue(np.abs(permutations[0] - center) * (1 - 1e-9), np.abs(null - center))
    columns = np.where(np.isnan(permutations[0]), np.nan, [*np.quantile(null, [0.025, 0.975], axis=0), pvalues])
    return dict(zip(_NULL_COLUMNS, columns, strict=True))


def _read_named_feature(container: Container, name: str) -> tuple[Array, list[str]]:
    """Return one component, normalised marker or gene, and its parent results. Counts are log-normalised."""
    layer, parents = resolve_marker_layer(container, None), get_feature_parents(container, name)
    values = read_feature(container, name, layer=layer)
    if parents or layer is not None:
        return values, parents or get_marker_parents(container, None)
    matrix = read_matrix(container, "finite")
    if matrix.scale == "counts":  # so that spatial trends in library size do not confound expression
        values = np.log1p(TARGET_SUM * values / np.maximum(matrix.rows.map_concat(compute_row_sums), 1))
    return values, []


def _make_numeric_variable(values: pd.DataFrame, key: str, mask: Array, parents: list[str]) -> MarkVariable:
    array = values.to_numpy()
    mask = mask & np.isfinite(array).all(axis=1)
    _check_class_count(key, array.shape[1] if mask.any() else 0)
    return MarkVariable(Marks(array, array.shape[1]), list(values.columns), mask, parents)


def _check_class_count(key: str, n_classes: int) -> None:
    if n_classes == 0:
        raise InputError(f"{key!r} is missing or {EXCLUDED!r} for all selected cells. Check mask_obs.")
    if n_classes > _MAX_CLASSES:
        raise InputError(
            f"{key!r} has {n_classes:,} classes or components, and the limit is {_MAX_CLASSES}. Merge or bin them."
        )
