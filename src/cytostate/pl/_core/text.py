"""Escape, wrap and space the text labels of plots."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cytostate._numerics.blocks import Array

from .panels import get_axes_size, get_font_scale

_CHARACTER_WIDTH = 0.072  # inches, in the small font size
_TEXT_HEIGHT = 0.135


def escape_and_wrap(text: object, width: int | None = None) -> str:
    """Escape mathtext, and wrap at spaces and underscores to `width` characters."""
    lines = str(text).split("\n")
    if width is not None:
        lines = [part for line in lines for part in _wrap_line(line, width)]
    return "\n".join(lines).replace("$", r"\$")


def count_fitting_characters(length: float) -> int:
    """Return the number of characters of the default font size that fit in `length` inches."""
    return max(10, int(length / (1.2 * _CHARACTER_WIDTH * get_font_scale())))


def set_panel_title(ax: Axes, text: object, note: str = "") -> None:
    """Set a title, wrapped to the width of `ax`, above an optional subtitle `note`."""
    width, pad = count_fitting_characters(get_axes_size(ax)[0]), 4.0
    if note:
        note = escape_and_wrap(note, round(1.4 * width))
        alignment: dict[str, Any] = {"xycoords": "axes fraction", "textcoords": "offset points"}
        ax.annotate(note, (0.5, 1), (0, 2), ha="center", va="bottom", size="small", color="#555555", **alignment)
        pad += 11.5 * get_font_scale() * len(note.splitlines())
    # An explicit y disables the automatic positioning, which measures the title at every draw.
    ax.set_title(escape_and_wrap(text, width), fontsize="medium", pad=pad, y=1)


def set_axis_labels(ax: Axes, x: object = "", y: object = "") -> None:
    """Set both axis labels, wrapped to the lengths of the axes."""
    width, height = get_axes_size(ax)
    ax.set_xlabel(escape_and_wrap(x, max(24, count_fitting_characters(width))))
    ax.set_ylabel(escape_and_wrap(y, max(24, count_fitting_characters(height))))


def set_row_labels(ax: Axes, names: Collection[object], *, italic: bool = False) -> None:
    """Label the rows at y = 0, 1, ..., with the first at the top."""
    ax.tick_params(axis="y", left=False, length=0)
    ax.set_yticks(*_thin_tick_labels(names, get_axes_size(ax)[1]), style="italic" if italic else "normal")
    ax.set_ylim(len(names) - 0.5, -0.5)


def set_column_labels(ax: Axes, names: Collection[object]) -> None:
    """Label the columns at x = 0, 1, ..., rotating the labels if they would overlap."""
    column_width = get_axes_size(ax)[0] / len(names) / get_font_scale()
    length = get_max_length(names)
    angle = 0 if length * _CHARACTER_WIDTH + 0.06 < column_width else 45 if column_width > 0.24 and length < 25 else 90
    alignment: dict[str, Any] = (
        {"ha": "right", "va": "center" if angle == 90 else "top", "rotation_mode": "anchor"} if angle else {}
    )
    ax.tick_params(axis="x", bottom=False, length=0)
    ax.set_xticks(*_thin_tick_labels(names, get_axes_size(ax)[0]), rotation=angle, **alignment)
    ax.set_xlim(-0.5, len(names) - 0.5)


def get_max_length(names: Iterable[object]) -> int:
    """Return the length of the longest name."""
    return max((len(str(name)) for name in names), default=0)


def format_pvalue(value: float, name: str = "P") -> str:
    """Format a p-value with two significant digits."""
    return f"{name} < 1e-300" if value < 1e-300 else f"{name} = {value:.2g}"


def separate_coordinates(coordinates: Array, gap: float) -> Array:
    """Return the closest increasing coordinates in [0, 1] that are at least `gap` apart, by isotonic regression."""
    from scipy.optimize import isotonic_regression

    steps = min(gap, 1 / len(coordinates)) * np.arange(len(coordinates))
    return np.clip(isotonic_regression(coordinates - steps).x, 0, 1 - steps[-1]) + steps


def _thin_tick_labels(names: Collection[object], length: float) -> tuple[range, list[str]]:
    """Return ticks and labels for all names, or for every k-th if they do not fit in `length` inches."""
    step = int(np.ceil(_TEXT_HEIGHT * get_font_scale() * len(names) / length)) or 1
    return range(0, len(names), step), [escape_and_wrap(name) for name in list(names)[::step]]


def _wrap_line(line: str, width: int) -> list[str]:
    lines = [""]
    for word in re.findall(rf"[^ _]{{1,{width}}}[ _]*|[ _]+", line):
        if lines[-1] and len(lines[-1] + word.rstrip()) > width:
            lines.append("")
        lines[-1] += word
    return [part.rstrip() for part in lines]
