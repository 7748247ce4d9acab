"""Row blocks of a Dask array, computed in this process or persisted on the workers of a cluster."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

import dask
import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array, stack_blocks, take_rows
from cytostate._numerics.pairwise_sum import PairwiseSum, PartialSums, merge_partial_sums
from cytostate._numerics.parallel import Executor, ThreadExecutor, limit_blas_threads

_MAX_BLOCKS_PER_GROUP = 32
_MIN_GROUPS_PER_THREAD = 4  # for load balancing
_SUMS_PER_MERGE = 8


def open_blocks(
    matrix: Any, block_rows: Sequence[slice | Array], threads: ThreadExecutor
) -> tuple[list[Any], Executor]:
    """Return a handle for each block of rows in `block_rows`, and the executor that accepts these handles."""
    if (client := _get_active_client()) is not None:
        executor = DaskExecutor(client)
        return executor.persist_blocks(make_delayed_blocks(matrix, block_rows)), executor
    # Neighbouring blocks often share a chunk, which should be read once.
    chunk = _cache_with_locks(partial(_compute_chunk, matrix), max_size=threads.n_jobs + 2)
    return [
        partial(_read_block, chunk, rows_by_chunk) for rows_by_chunk in _map_blocks_to_chunks(matrix, block_rows)
    ], threads


def make_delayed_blocks(matrix: Any, block_rows: Sequence[slice | Array]) -> list[Any]:
    """Return a `dask.delayed` object for each block of rows in `block_rows`."""
    grid = matrix.to_delayed()
    return [
        dask.delayed(partial(_assemble_block, list(rows_by_chunk.values())))([list(grid[i]) for i in rows_by_chunk])
        for rows_by_chunk in _map_blocks_to_chunks(matrix, block_rows)
    ]


@dataclass(frozen=True)
class _RemoteItem:
    """A handle to item `index` of the first sequence that the task of `future` returns."""

    future: Any
    index: int


class DaskExecutor:
    """An `Executor` on `dask.distributed`. Every value comes from a task, so Dask can recompute it after a failure.

    Blocks are stored and processed in groups, with one Dask task per group, to reduce the load on the scheduler.
    """

    def __init__(self, client: Any) -> None:
        self._client = client

    def persist_blocks(self, blocks: Sequence[Any]) -> list[_RemoteItem]:
        """Compute `dask.delayed` blocks on the workers, and return a handle for each."""
        n_threads = max(sum(self._client.nthreads().values()), 1)
        size = int(np.clip(len(blocks) // (_MIN_GROUPS_PER_THREAD * n_threads), 1, _MAX_BLOCKS_PER_GROUP))
        groups = [blocks[start : start + size] for start in range(0, len(blocks), size)]
        futures = self._client.compute([dask.delayed(tuple)([group]) for group in groups])
        return [_RemoteItem(futures[i // size], i % size) for i in range(len(blocks))]

    def run(self, step: Callable[..., tuple[Any, Any]], tasks: Iterable[tuple[Any, ...]]) -> Iterator[tuple[Any, Any]]:
        """See `Executor.run`."""
        handles, results = self._submit_groups(step, list(tasks), sum_results=False)
        while results:
            yield from ((handles.popleft(), value) for value in results.popleft().result())

    def run_sum(self, step: Callable[..., tuple[Any, Any]], tasks: Iterable[tuple[Any, ...]]) -> tuple[list[Any], Any]:
        """See `Executor.run_sum`. Only the total reaches this process."""
        handles, sums = self._submit_groups(step, list(tasks), sum_results=True)
        while len(sums) > _SUMS_PER_MERGE:
            batches = [list(islice(sums, i, i + _SUMS_PER_MERGE)) for i in range(0, len(sums), _SUMS_PER_MERGE)]
            sums = deque(self._client.submit(_merge_sums, *batch, pure=False) for batch in batches)
        return list(handles), self._client.submit(_compute_total, *sums, pure=False).result()

    def _submit_groups(
        self, step: Callable[..., tuple[Any, Any]], tasks: list[tuple[Any, ...]], *, sum_results: bool
    ) -> tuple[deque[_RemoteItem], deque[Any]]:
        """Return a state handle per task, and a future of the results per group.

        Consecutive tasks whose first handles are in one group form a new group.
        """
        submit = partial(self._client.submit, pure=False)
        # Parameters are the same for every block: send them once. Inside a partial, Dask does not search them.
        common_args = {
            i: a for i, a in enumerate(tasks[0]) if not isinstance(a, _RemoteItem) and all(t[i] is a for t in tasks)
        }
        shared = submit(partial(dict, common_args))
        handles, outputs = deque[_RemoteItem](), []
        for _, group in groupby(tasks, lambda task: next(a.future.key for a in task if isinstance(a, _RemoteItem))):
            calls, futures = [], dict[str, Any]()
            for task in group:
                remote = {i: a for i, a in enumerate(task) if isinstance(a, _RemoteItem)}
                local_args = {i: a for i, a in enumerate(task) if i not in remote and i not in common_args}
                calls.append((local_args, {i: (a.future.key, a.index) for i, a in remote.items()}))
                futures |= {a.future.key: a.future for a in remote.values()}
            run_group = partial(_run_group, step, calls, list(futures), len(handles) if sum_results else None)
            outputs.append(submit(run_group, shared, *futures.values()))
            handles.extend(_RemoteItem(outputs[-1], i) for i in range(len(calls)))
        return handles, deque(self._client.map(itemgetter(1), outputs, pure=False))


def _run_group(
    step: Callable[..., Any],
    calls: list[tuple[Any, Any]],
    keys: list[str],
    first_term_index: int | None,
    common_args: Any,
    *groups: Any,
) -> tuple[list[Any], Any]:
    """Return the worker states of `calls`, and their results or, given `first_term_index`, their partial sums.

    `groups` holds the values of the Dask `keys`.
    """
    items = {key: group[0] for key, group in zip(keys, groups, strict=True)}
    states, results, total = [], [], PairwiseSum()
    with limit_blas_threads():
        for offset, (local_args, remote) in enumerate(calls):
            arguments = common_args | local_args | {i: items[key][index] for i, (key, index) in remote.items()}
            state, result = step(*(arguments[i] for i in range(len(arguments))))
            states.append(state)
            if first_term_index is None:
                results.append(result)
            else:
                total.add_term(result, first_term_index + offset)
    return states, results if first_term_index is None else total.partial_sums


def _merge_sums(*parts: PartialSums) -> PartialSums:
    return merge_partial_sums(parts).partial_sums


def _compute_total(*parts: PartialSums) -> Any:
    return merge_partial_sums(parts).compute_total()


def _get_active_client() -> Any:
    if "distributed" not in sys.modules:
        return None
    try:
        return sys.modules["distributed"].default_client()
    except ValueError:
        return None


def _map_blocks_to_chunks(matrix: Any, block_rows: Sequence[slice | Array]) -> list[dict[int, slice | Array]]:
    """Return, for each block, a mapping from the index of a row chunk to the rows taken from that chunk."""
    edges = np.cumsum([0, *matrix.chunks[0]])
    result = []
    for part in block_rows:
        rows = np.arange(part.start, part.stop) if isinstance(part, slice) else part
        chunk_indices = np.searchsorted(edges, rows, side="right") - 1
        local = {int(i): rows[chunk_indices == i] - edges[i] for i in np.unique(chunk_indices)}
        result.append({i: slice(r[0], r[-1] + 1) if isinstance(part, slice) else r for i, r in local.items()})
    return result


def _assemble_block(rows: Sequence[slice | Array], chunk_rows: Sequence[Sequence[Any]]) -> Any:
    blocks = []
    for local_rows, chunks in zip(rows, chunk_rows, strict=True):
        is_sparse = sparse.issparse(chunks[0])
        taken = [take_rows(chunk.tocsr() if is_sparse else chunk, local_rows) for chunk in chunks]
        blocks.append(taken[0] if len(taken) == 1 else (sparse.hstack if is_sparse else np.hstack)(taken))
    return stack_blocks(blocks)


def _compute_chunk(matrix: Any, i: int) -> list[Any]:
    return [matrix.blocks[i].compute(scheduler="synchronous")]


def _read_block(chunk: Callable[[int], Any], rows_by_chunk: dict[int, slice | Array]) -> Any:
    return _assemble_block(list(rows_by_chunk.values()), [chunk(i) for i in rows_by_chunk])


def _cache_with_locks(compute: Callable[[int], Any], max_size: int) -> Callable[[int], Any]:
    """Wrap `compute` in an LRU cache in which concurrent requests for one key compute it once."""
    cached, locks = lru_cache(max_size)(compute), dict[int, Any]()

    def get_cached(i: int) -> Any:
        with locks.setdefault(i, threading.Lock()):
            return cached(i)

    return get_cached
