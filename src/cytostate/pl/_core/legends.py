"""Legends and colorbars, positioned outside the right edge of their axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from .panels import LINE_HEIGHT, get_axes_size, get_font_scale
from .text import escape_and_wrap


def make_point_handle(color: Any, marker: str = "o", **style: Any) -> Line2D:
    """Create a legend handle for a scatter marker."""
    return Line2D([], [], **{"color": color, "marker": marker, "ls": "", "ms": 6, "mew": 0} | style)


def make_patch_handles(labels: Sequence[object], colors: Sequence[str]) -> list[tuple[object, Line2D]]:
    """Create legend entries for filled areas."""
    return [(label, make_point_handle(color, "s", ms=8)) for label, color in zip(labels, colors, strict=True)]


def add_legend(ax: Axes, entries: Sequence[tuple[object, Artist | tuple[Artist, ...]]], title: str = "") -> None:
    """Add a legend, with enough columns to limit it to about the height of `ax`."""
    if not entries:
        return
    n_rows = max(
        14, int(get_axes_size(ax)[1] / (0.85 * LINE_HEIGHT * get_font_scale())), int(np.sqrt(8 * len(entries)))
    )
    legend = ax.legend(
        [handle for _, handle in entries],
        [" "] * len(entries),  # set below, since matplotlib drops labels that start with an underscore
        title=escape_and_wrap(title, 30) or None,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=-(-len(entries) // n_rows),
        frameon=False,
        fontsize="small",
        title_fontsize="small",
        alignment="left",
        borderaxespad=0.6,
        borderpad=0,
        handlelength=1.4,
        handletextpad=0.4,
        labelspacing=0.35,
        columnspacing=1,
    )
    for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(escape_and_wrap(label, 40))


def add_colorbar(ax: Axes, mappable: ScalarMappable, label: str = "", values: Any = ()) -> None:
    """Add a colorbar at the lower right of `ax`, extended at each end that some of `values` exceed."""
    width, height = get_axes_size(ax) / get_font_scale()
    colorbar_ax = ax.inset_axes((1 + 0.07 / width, 0, 0.08 / width, min(1.0, max(0.9, min(1.3, height / 2)) / height)))
    colorbar_ax.xaxis.set_visible(False)
    low, high = mappable.get_clim()
    extend = ("neither", "min", "max", "both")[np.any(np.less(values, low)) + 2 * np.any(np.greater(values, high))]
    colorbar: Any = ax.figure.colorbar(mappable, cax=colorbar_ax, ticks=MaxNLocator(4), extend=extend)
    colorbar.outline.set_visible(False)
    colorbar_ax.tick_params(axis="y", labelsize="x-small", length=2, pad=1.5)
    colorbar_ax.set_ylabel(escape_and_wrap(label, 22), fontsize="small")
