"""The thread executor, and the limit on BLAS threads."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, Protocol, TypeVar

import numpy as np
from threadpoolctl import OpenBLASController, ThreadpoolController

from cytostate._errors import InputError
from cytostate._messages import track_progress
from cytostate._resources import count_available_cpus

from .pairwise_sum import PairwiseSum

T = TypeVar("T")


class Executor(Protocol):
    """An executor of independent tasks, in this process or on a cluster."""

    def run(self, step: Callable[..., tuple[Any, T]], tasks: Iterable[tuple[Any, ...]]) -> Iterator[tuple[Any, T]]:
        """Yield ``step(*task)`` for each task, in order.

        A step returns ``(worker_state, result)``. The state stays on the worker, and the caller gets a handle that
        later tasks accept as an argument. The result is returned to the caller.
        """
        ...

    def run_sum(self, step: Callable[..., tuple[Any, Any]], tasks: Iterable[tuple[Any, ...]]) -> tuple[list[Any], Any]:
        """Return the state handles as `run` does, and the `PairwiseSum` of the results, which the workers compute."""
        ...


class ThreadExecutor:
    """An `Executor` on a thread pool. It is created per public call, so that a forked process inherits no pool."""

    def __init__(self, n_jobs: int | None = None) -> None:
        n_jobs = -1 if n_jobs is None else n_jobs
        if not isinstance(n_jobs, int | np.integer) or n_jobs == 0:
            raise InputError(f"n_jobs must be a non-zero integer, or None for all cores; got {n_jobs!r}.")
        self.n_jobs = int(n_jobs if n_jobs > 0 else max(count_available_cpus() + 1 + n_jobs, 1))
        self._pool = ThreadPoolExecutor(
            self.n_jobs, thread_name_prefix="cytostate", initializer=_limit_thread_local_blas
        )

    def run(self, step: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """Yield ``step(*task)`` for each task, in order, with bounded look-ahead. Nested calls can deadlock."""
        tasks = list(tasks)
        if self.n_jobs == 1 or len(tasks) == 1:
            yield from (step(*task) for task in tasks)
            return
        pending: deque[Future[T]] = deque()
        try:
            for task in tasks:
                pending.append(self._pool.submit(step, *task))
                if len(pending) > 2 * self.n_jobs:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def run_sum(self, step: Callable[..., tuple[Any, Any]], tasks: Iterable[tuple[Any, ...]]) -> tuple[list[Any], Any]:
        """See `Executor.run_sum`."""
        total = PairwiseSum()

        def run_and_add(index: int, task: tuple[Any, ...]) -> Any:
            state, result = step(*task)
            total.add_term(result, index)
            return state

        return list(self.run(run_and_add, enumerate(tasks))), total.compute_total()

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Return ``[function(item) for item in items]``, computed on the pool."""
        return list(self.run(function, ((item,) for item in items)))


@cache
def _get_blas_controller(*, per_thread: bool) -> ThreadpoolController:
    """Return the BLAS libraries whose thread limit is thread-local (`per_thread`), or else process-wide."""
    import scipy.linalg  # noqa: F401  loads SciPy's BLAS, so that threadpoolctl finds it

    libraries = ThreadpoolController().select(user_api="blas")
    paths = [
        info["filepath"]
        for info in libraries.info()
        if (info["internal_api"] == "mkl" or info.get("threading_layer") == "openmp") == per_thread
    ]
    return libraries.select(filepath=paths)


def _limit_thread_local_blas() -> None:
    _get_blas_controller(per_thread=True).limit(limits=1)


_blas_lock = threading.Lock()
_blas_limit = ExitStack()
_n_active_limits = 0


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, which avoids oversubscription and makes sums independent of the core count."""
    global _n_active_limits
    with _blas_lock:
        if _n_active_limits == 0:
            _blas_limit.callback(_get_blas_controller(per_thread=False).limit(limits=1).restore_original_limits)
            OpenBLASController.clear_controlling_thread()  # allows another thread to restore the limit
        _n_active_limits += 1
    try:
        with _get_blas_controller(per_thread=True).limit(limits=1):
            yield
    finally:
        # With concurrent calls, the last one to exit restores the process-wide limit.
        with _blas_lock:
            _n_active_limits -= 1
            if _n_active_limits == 0:
                _blas_limit.close()
                OpenBLASController.clear_controlling_thread()


def map_by_task_size(
    function: Callable[[int, ThreadExecutor], T], is_large: Sequence[bool], threads: ThreadExecutor, description: str
) -> list[T]:
    """Return ``function(i, threads)`` for each task. Small tasks run concurrently; a large task gets all threads."""
    small_indices = [i for i, large in enumerate(is_large) if not large] if len(is_large) > 1 else []
    serial = ThreadExecutor(1)
    results = threads.run(function, [(i, serial) for i in small_indices])
    small_results = (
        dict(zip(small_indices, track_progress(results, description, len(small_indices)), strict=True))
        if small_indices
        else {}
    )
    return [
        small_results[i] if i in small_results else function(i, threads)
        for i in track_progress(range(len(is_large)), description)
    ]
