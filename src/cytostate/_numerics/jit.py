"""Decorators that compile numba kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def jit_kernel(function: F) -> F:
    """Compile a serial kernel that releases the GIL, with exact IEEE arithmetic."""
    return _compile_kernel(function, fastmath=False)


def jit_fastmath_kernel(function: F) -> F:
    """Compile like `jit_kernel`, but allow reassociation so that sums vectorise. NaN and inf are preserved."""
    return _compile_kernel(function, fastmath={"reassoc", "contract", "arcp", "nsz"})


def _compile_kernel(function: F, *, fastmath: bool | set[str]) -> F:
    njit = partial(numba.njit, function, nogil=True, error_model="numpy", fastmath=fastmath)
    try:
        return cast(F, njit(cache=True))
    except RuntimeError:  # no writable cache directory: read-only installation and home
        return cast(F, njit())
