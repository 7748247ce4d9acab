"""Logging, warnings, progress bars and message formatting."""

import inspect
import logging
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

logger = logging.getLogger("cytostate")
_is_suppressed = ContextVar("is_suppressed", default=False)
_FILTER_LOCK = threading.RLock()
_PACKAGE_DIRECTORY = str(Path(__file__).parent)


@dataclass(slots=True)
class Settings:
    """Package-wide settings, as ``cytostate.settings``."""

    progress: bool = True
    """Show a progress bar for work that takes more than two seconds."""


settings = Settings()


@contextmanager
def suppress_user_warnings() -> Iterator[None]:
    """Disable `warn_user` in the current thread. `warnings.catch_warnings` would affect the whole process."""
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)


@contextmanager
def ignore_library_warnings(message: str = "") -> Iterator[None]:
    """Ignore the warnings of a dependency that match `message`. Never use it in a worker thread.

    The filters are process-wide: without the lock, concurrent calls would restore each other's temporary filters.
    """
    with _FILTER_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message)
        yield


def warn_user(message: str) -> None:
    """Emit a `UserWarning` that is attributed to the first stack frame outside the package."""
    if _is_suppressed.get():
        return
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, UserWarning, stacklevel=level)


def track_progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Wrap an iterable in a progress bar that appears after two seconds."""
    if not settings.progress:
        return items
    if find_spec("ipywidgets") is None:  # in a notebook, tqdm.auto would warn
        from tqdm import tqdm
    else:
        from tqdm.auto import tqdm
    return tqdm(items, desc=description, total=total, delay=2, leave=False)


def format_items(items: Iterable[object], limit: int = 8) -> str:
    """Return the first `limit` items as a quoted, comma-separated string."""
    quoted = [repr(str(item)) for item in islice(items, limit + 1)]
    return ", ".join([*quoted[:limit], "..."] if len(quoted) > limit else quoted) or "none"
