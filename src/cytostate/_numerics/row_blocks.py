"""A matrix as a sequence of row blocks in memory, on disk or on a cluster.

The methods take a function ``function(block, *by_row, *args)``. `by_row` holds arrays with one entry per row, which are
sliced to the block; `args` are passed unchanged. The function must not mutate its inputs, so that it can be retried,
and must be defined at module level, so that it can be pickled.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from .blocks import Array, Block, Layout, as_block, compute_block_slices, stack_blocks, take_csr_columns, take_rows
from .parallel import Executor, ThreadExecutor

Step = Callable[..., Any]
# One handle per block, for values that stay on the block's worker between passes.
State = list[Any]


@dataclass(frozen=True)
class RowBlocks:
    """Row blocks with a chain of lazy transforms, applied whenever a block is read."""

    shape: tuple[int, int]
    slices: Sequence[slice]
    handles: Sequence[Any]
    executor: Executor
    transforms: Sequence[tuple[Step, tuple[Any, ...], Sequence[Array]]] = ()

    @classmethod
    def from_matrix(
        cls,
        matrix: Any,
        threads: ThreadExecutor | None = None,
        *,
        layout: Layout = "any",
        dtype: DTypeLike = np.float32,
    ) -> "RowBlocks":
        """Split a dense or sparse in-memory matrix into canonical blocks."""
        matrix = matrix.tocsr() if sparse.issparse(matrix) else matrix
        slices = compute_block_slices(*matrix.shape)
        parts = [take_rows(matrix, rows) for rows in slices]
        return cls(matrix.shape, slices, parts, threads or ThreadExecutor(1)).apply(as_block, layout, dtype).persist()

    def apply(self, function: Step, *args: Any, by_row: Sequence[Array] = (), n_cols: int | None = None) -> "RowBlocks":
        """Append a lazy transform. It may return any object that represents the same rows."""
        shape = self.shape if n_cols is None else (self.shape[0], n_cols)
        return replace(self, shape=shape, transforms=(*self.transforms, (function, args, by_row)))

    def persist(self) -> "RowBlocks":
        """Apply the pending transforms once and cache the blocks, for methods that make many passes."""
        handles = [block_state for block_state, _ in self.executor.run(_call_on_block, self._build_tasks(_as_state))]
        return replace(self, handles=handles, transforms=())

    def map(self, function: Step, *args: Any, by_row: Sequence[Array] = ()) -> Iterator[Any]:
        """Yield the result of `function` for each block, in order."""
        tasks = self._build_tasks(partial(_call_without_state, function), args, by_row)
        return (result for _, result in self.executor.run(_call_on_block, tasks))

    def map_sum(self, function: Step, *args: Any, by_row: Sequence[Array] = ()) -> Any:
        """Sum the results (numbers, arrays or tuples of them) in 64-bit precision, independently of the executor."""
        tasks = self._build_tasks(partial(_call_without_state, function), args, by_row)
        return self.executor.run_sum(_call_on_block, tasks)[1]

    def map_concat(self, function: Step, *args: Any, by_row: Sequence[Array] = ()) -> Any:
        """Concatenate the results (arrays, CSR arrays or tuples of them) along the rows."""
        parts = list(self.map(function, *args, by_row=by_row))
        if isinstance(parts[0], tuple):
            return tuple(stack_blocks(part) for part in zip(*parts, strict=True))
        return stack_blocks(parts)

    def map_with_state(
        self, function: Step, state: State | None, *args: Any, by_row: Sequence[Array] = ()
    ) -> tuple[State, Any]:
        """Run ``function(block, state, *by_row, *args) -> (new_state, sums)`` once. The initial state is `None`."""
        tasks = self._build_tasks(function, args, by_row, state or [None] * len(self.slices))
        return self.executor.run_sum(_call_on_block, tasks)

    def wrap_state(self, state: State, n_cols: int) -> "RowBlocks":
        """Wrap a per-block state as `RowBlocks`, to collect it or to map over it."""
        return RowBlocks((self.shape[0], n_cols), self.slices, state, self.executor)

    def iter_blocks(self) -> Iterator[Any]:
        """Yield the transformed blocks in order, in this process."""
        return self.map(_return_block)

    def collect(self) -> Block:
        """Return the full matrix in memory."""
        return self.map_concat(_return_block)

    def take(self, rows: Array) -> Block:
        """Return the rows at the distinct indices `rows`, in ascending order, in memory."""
        row_mask = np.zeros(self.shape[0], dtype=bool)
        row_mask[rows] = True
        return self.map_concat(take_rows, by_row=[row_mask])

    def get_block_reader(self, i: int) -> Step:
        """Return the pending transforms of block `i`, composed into one function of the raw block."""
        rows = self.slices[i]
        return partial(
            _apply_transforms,
            [(function, (*(a[rows] for a in by_row), *args)) for function, args, by_row in self.transforms],
        )

    def _build_tasks(
        self, function: Step, args: tuple[Any, ...] = (), by_row: Sequence[Array] = (), state: State | None = None
    ) -> list[tuple[Any, ...]]:
        tasks = []
        for i, rows in enumerate(self.slices):
            state_args = () if state is None else (state[i],)
            tasks.append(
                (self.get_block_reader(i), function, self.handles[i], *state_args, *(a[rows] for a in by_row), *args)
            )
        return tasks


def _apply_transforms(chain: Sequence[tuple[Step, tuple[Any, ...]]], block: Any) -> Any:
    for transform, args in chain:
        block = transform(block, *args)
    return block


def _call_on_block(read_block: Step, function: Step, handle: Any, *args: Any) -> tuple[Any, Any]:
    return function(read_block(handle), *args)


def _call_without_state(function: Step, *args: Any) -> tuple[None, Any]:
    return None, function(*args)


def _as_state(block: Any) -> tuple[Any, None]:
    return block, None


def _return_block(block: Any) -> Any:
    return block


def take_columns(rows: RowBlocks, columns: Array) -> RowBlocks:
    """Lazily select columns by an index array, in its order, or by a boolean mask."""
    columns = np.flatnonzero(columns) if columns.dtype == bool else columns
    if np.array_equal(columns, np.arange(rows.shape[1])):
        return rows
    return rows.apply(_take_block_columns, columns, n_cols=len(columns))


def _take_block_columns(block: Block, columns: Array) -> Block:
    if isinstance(block, np.ndarray):
        return block.take(columns, axis=1)
    return as_block(take_csr_columns(block, columns), dtype=block.dtype)
