"""Graphical marks shared by several plots: heatmaps, stacked bars, confidence bands and intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D

from cytostate._numerics.blocks import Array

from .colors import Coloring
from .legends import add_legend, make_patch_handles
from .palette import FOREGROUND_COLOR, GREY
from .panels import LINE_HEIGHT
from .text import set_column_labels, set_row_labels

MAX_TICK_LABELS = 150  # with more rows or bars, tick labels are omitted
_MAX_VECTOR_CELLS = 600  # larger heatmaps are rasterized


def compute_heatmap_size(n_rows: int, n_columns: int) -> tuple[float, float]:
    """Return the width and height, in inches, of a heatmap with tick labels."""
    side = float(np.clip(2.6 / max(n_rows, n_columns), 0.85 * LINE_HEIGHT, 0.4))
    return side * n_columns, side * n_rows


def draw_heatmap(ax: Axes, coloring: Coloring, rows: Sequence[object] | None, columns: Sequence[object] | None) -> None:
    """Draw a heatmap and its colorbar."""
    y, x = (np.arange(n + 1) - 0.5 for n in coloring.values.shape)
    ax.pcolormesh(
        x,
        y,
        coloring.values,
        cmap=coloring.cmap,
        norm=coloring.norm,
        rasterized=coloring.values.size > _MAX_VECTOR_CELLS,
    )
    ax.spines[:].set_visible(False)
    if rows is None:
        ax.set(yticks=[], ylim=(y[-1], y[0]))
    else:
        set_row_labels(ax, rows)
    if columns is None:
        ax.set_xticks([])
    else:
        set_column_labels(ax, columns)
    coloring.add_legend_or_colorbar(ax)


def compute_bar_plot_size(n: int) -> tuple[float, float]:
    """Return the width and height, in inches, of `n` vertical bars."""
    return (max(0.35 * min(n, 8), LINE_HEIGHT * n, 1.0) if n <= MAX_TICK_LABELS else 7.0), 2.4


def draw_stacked_bars(ax: Axes, fractions: pd.DataFrame, colors: Sequence[str]) -> None:
    """Draw one bar per row, with the columns stacked from the top, in legend order."""
    values = fractions.fillna(0).to_numpy(dtype=np.float64)
    bottoms = values[:, ::-1].cumsum(axis=1)[:, ::-1] - values
    has_labels = len(fractions) <= MAX_TICK_LABELS
    x = np.arange(len(fractions))[:, None] + np.array([-1, -1, 1, 1]) * (0.42 if has_labels else 0.5)
    for height, bottom, color in zip(values.T, bottoms.T, colors, strict=True):
        y = bottom[:, None] + height[:, None] * [0, 1, 1, 0]
        ax.add_collection(
            PolyCollection(
                list(np.stack([x, y], axis=-1)), color=color, lw=0, antialiased=False, rasterized=not has_labels
            )
        )
    if has_labels:
        set_column_labels(ax, fractions.index)
    else:
        ax.set(xticks=[], xlim=(-0.5, len(fractions) - 0.5))
    ax.set_ylim(0, 1)
    add_legend(ax, make_patch_handles(fractions.columns, colors))


def draw_band(ax: Axes, x: Any, y: Any, low: Any, high: Any, color: str, *, step: bool = False) -> Line2D:
    """Draw a line and its confidence band."""
    ax.fill_between(x, low, high, color=color, alpha=0.18, linewidth=0, step="post" if step else None)
    marker = "o" if len(x) == 1 else ""  # a line with one point is otherwise invisible
    return ax.plot(x, y, color=color, lw=1.5, marker=marker, ms=3, drawstyle="steps-post" if step else "default")[0]


def draw_intervals(ax: Axes, y: Array, estimate: Any, low: Any, high: Any, filled: Any) -> None:
    """Draw one point estimate per row, as a filled or open marker, with its interval."""
    ax.hlines(y, low, high, color=FOREGROUND_COLOR, linewidth=1)
    ax.scatter(
        estimate,
        y,
        22,
        np.where(filled, FOREGROUND_COLOR, "white"),
        edgecolors=FOREGROUND_COLOR,
        linewidths=1,
        zorder=3,
    )


def draw_reference_lines(ax: Axes, *, x: float | None = None, y: float | None = None) -> None:
    """Draw dashed reference lines behind the data."""
    style: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "linestyle": "--", "zorder": 0.5}
    if x is not None:
        ax.axvline(x, **style)
    if y is not None:
        ax.axhline(y, **style)


def compute_binned_means(bins: Array, values: Array, n_bins: int) -> tuple[Array, Array]:
    """Return the mean of the finite values in each bin and its standard error, both (n_bins,); NaN if undefined."""
    is_valid = np.isfinite(values) & (bins >= 0)
    bins, values = bins[is_valid], values[is_valid]
    counts = np.bincount(bins, minlength=n_bins)
    means = np.bincount(bins, values, n_bins) / np.where(counts > 0, counts, np.nan)
    squares = np.bincount(bins, (values - means[bins]) ** 2, n_bins)
    return means, np.sqrt(squares / np.where(counts > 1, counts * (counts - 1.0), np.nan))
