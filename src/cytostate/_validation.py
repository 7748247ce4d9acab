"""Validation of arguments and resource limits."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

import numpy as np

from cytostate._errors import InputError, InsufficientMemoryError, MissingKeyError
from cytostate._messages import format_items
from cytostate._resources import get_available_memory

MAX_COMPONENTS = 500


def make_key_error(name: object, location: str, available: Iterable[object], hint: str = "") -> KeyError:
    """Return the error for a `name` that is missing from `location`, with the closest available names."""
    names = list(dict.fromkeys(str(item) for item in available if item is not None))
    close_matches = get_close_matches(str(name), names, n=3)
    suggestion = (
        f"Did you mean {format_items(close_matches)}?" if close_matches else f"Available: {format_items(names, 12)}."
    )
    return MissingKeyError(f"{name!r} is not in {location}. {suggestion} {hint}".strip())


def check_choice(argument: str, value: object, choices: Sequence[object]) -> None:
    """Raise `InputError` if `value` is not one of `choices`."""
    if value not in choices:
        raise InputError(f"{argument} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_count(argument: str, value: object, *, minimum: int = 1, maximum: int | None = None, reason: str = "") -> int:
    """Return `value` as an integer in ``[minimum, maximum]``. `reason` explains `maximum` in the error message."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or int(value) < minimum:
        raise InputError(f"{argument} must be a whole number of at least {minimum}; got {value!r}.")
    if maximum is not None and int(value) > maximum:
        hint = f"Use {argument}={maximum} or less." if maximum >= minimum else "Pass more data."
        raise InputError(f"{argument}={value} is too large: {reason or f'the limit is {maximum}'}. {hint}")
    return int(value)


def check_positive(argument: str, value: object) -> float:
    """Return `value` as a finite float above 0."""
    if isinstance(value, bool) or not isinstance(value, int | float | np.number) or not 0 < float(value) < np.inf:
        raise InputError(f"{argument} must be a number above 0; got {value!r}.")
    return float(value)


def resolve_component_counts(
    argument: str,
    value: int | Iterable[int] | None,
    default: Iterable[int],
    *,
    minimum: int = 2,
    maximum: int,
    reason: str,
) -> list[int]:
    """Return the sorted candidate numbers of components: `value`, or the `default` candidates up to `maximum`."""
    if maximum > MAX_COMPONENTS:
        maximum, reason = MAX_COMPONENTS, f"the limit is {MAX_COMPONENTS} components"
    if value is None:
        value = [count for count in default if count <= maximum] or [minimum]
    values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    counts = sorted({check_count(argument, count, minimum=minimum, maximum=maximum, reason=reason) for count in values})
    if not counts:
        raise InputError(f"{argument} is empty. Pass a number, several candidates, or None to choose from the data.")
    return counts


def check_memory(n_bytes: float, description: str, hint: str) -> None:
    """Raise `InsufficientMemoryError` if `n_bytes` exceeds the available memory."""
    available_bytes = get_available_memory()
    if n_bytes > available_bytes:
        raise InsufficientMemoryError(
            f"{description} needs {n_bytes / 1e9:,.1f} GB, but only {available_bytes / 1e9:,.1f} GB are free. {hint}"
        )


def as_names(value: str | Iterable[str] | None) -> list[str]:
    """Convert `None`, one name or several names to a list."""
    return [] if value is None else [value] if isinstance(value, str) else list(value)
