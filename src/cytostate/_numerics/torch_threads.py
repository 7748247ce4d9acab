"""The limit on torch threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .parallel import limit_blas_threads

_lock = threading.Lock()


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Limit torch to one thread. More threads are slower on small networks, reorder sums and hang after a fork."""
    # The setting is process-wide, hence the lock. It also changes MKL's limit, which `limit_blas_threads` restores.
    with _lock, limit_blas_threads():
        previous_n_threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(previous_n_threads)
