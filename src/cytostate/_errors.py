"""Exceptions that the package raises for invalid input. Each one subclasses the matching built-in exception."""


class CytostateError(Exception):
    """Base class of the errors that cytostate raises deliberately."""


class InputError(CytostateError, ValueError):
    """An argument or the data have an invalid value."""


class InputTypeError(CytostateError, TypeError):
    """An argument or the data have an invalid type."""


class ValueScaleError(InputError):
    """The expression matrix is not on a scale that the call accepts."""


class MissingKeyError(CytostateError, KeyError):
    """A column, gene, layer or result does not exist."""

    # KeyError would print the message as a quoted key.
    __str__ = Exception.__str__


class DownloadError(CytostateError, OSError):
    """A resource is not cached and could not be downloaded."""


class InsufficientMemoryError(CytostateError, MemoryError):
    """The result would not fit in the available memory."""
