"""Diagnostic plots: model selection, stability and comparison of fits."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._errors import InputError, InputTypeError
from cytostate._results.store import read_result
from cytostate.tl._components.registry import get_component_method

from ._core.colors import color_by_value
from ._core.inputs import Selection, get_levels, read_derived, resolve_selection
from ._core.legends import add_legend, make_point_handle
from ._core.marks import MAX_TICK_LABELS, compute_heatmap_size, draw_heatmap, draw_reference_lines
from ._core.palette import FOREGROUND_COLOR, RED, get_palette
from ._core.panels import LINE_HEIGHT, AxesLike, Panels, PlotResult
from ._core.text import set_axis_labels, set_row_labels

if TYPE_CHECKING:
    from cytostate.tl._components.compare import Comparison

_MEASURE_LABELS = {
    "variance_ratio": "Residual / noise variance",
    "held_out_perplexity": "Held-out perplexity",
    "rpc": "Rate of perplexity change",
}
_METRIC_LABELS = {"cosine": "Cosine", "overlap": "Shared top genes", "correlation": "Correlation"}


@public_function
def selection(
    data: Data, key: str, measures: Selection = 0, *, mod: str | None = None, ax: AxesLike = None, show: bool = False
) -> PlotResult:
    """Plot the model selection curve for the number of components, and mark the selected number.

    Parameters
    ----------
    measures
        Columns of ``.uns[key]["selection"]``, by name or index, for a panel each; `None` for all. The default is
        the selection criterion.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, [3, 5, 7, 9])
    >>> ax = cs.pl.selection(cells, "titan")
    """
    entry = read_result(Container(data, mod), key)
    if "selection" not in entry:
        raise InputError(
            f"{key!r} has no curve: its number of components was fixed. Refit with None or several candidates."
        )
    table = entry["selection"]
    count_column = "k" if "k" in table.columns else table.columns[0]
    names = [name for name in table.select_dtypes("number").columns if name not in (count_column, "threshold")]
    names = [names[i] for i in resolve_selection(names, measures, "the measures")]
    selected = table[table["chosen"]]
    panels = Panels(ax, len(names), (2.4, 1.9))
    for panel, name in zip(panels.axes, names, strict=True):
        panel.plot(table[count_column], table[name], "o-", color=FOREGROUND_COLOR, ms=3.5, linewidth=1)
        panel.plot(selected[count_column], selected[name], "o", color=RED, ms=8)
        if "threshold" in table.columns and name == "variance_ratio":
            draw_reference_lines(panel, y=table["threshold"].iloc[0])
            panel.set_yscale("log")
            panel.yaxis.set_major_formatter("{x:g}")
        for k in selected[count_column]:
            draw_reference_lines(panel, x=k)
            placement: dict[str, Any] = {
                "xycoords": ("data", "axes fraction"),
                "textcoords": "offset points",
                "ha": "center",
            }
            panel.annotate(f"chosen: {k}", (k, 1), (0, 3), color=RED, fontsize="small", **placement)
        panel.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        measure = _MEASURE_LABELS.get(name, name.replace("_", " ").capitalize())
        noun = "diffusion steps" if entry["method"] == "magic" else get_component_method(entry["method"]).component_noun
        set_axis_labels(panel, f"Number of {noun}", measure)
    return panels.finish_plot(show)


@public_function
def stability(data: Data, key: str, *, mod: str | None = None, ax: AxesLike = None, show: bool = False) -> PlotResult:
    """Plot each component's correlation with its match in each run of :func:`~cytostate.tl.stability`.

    Parameters
    ----------
    key
        The component result, or the key of the stability result.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 4)
    >>> cs.tl.stability(cells, "titan", n_runs=3)
    >>> ax = cs.pl.stability(cells, "titan")
    """
    entry = read_derived(Container(data, mod), key, "stability")
    runs, names = entry["runs"], get_levels(entry["table"]["component"])
    y = runs["component"].astype(str).map(names.index).to_numpy()
    panels = Panels(ax, size=(2.4, max(0.9, 1.3 * LINE_HEIGHT * len(names))))
    entries = []
    for measure, shift, color in zip(("weights", "genes"), (-0.17, 0.17), get_palette(2), strict=True):
        panels.ax.plot(runs[f"{measure}_correlation"], y + shift, "o", color=color, ms=4, mew=0, alpha=0.7)
        entries.append((measure.capitalize(), make_point_handle(color)))
    draw_reference_lines(panels.ax, x=entry["params"]["min_correlation"])
    panels.ax.set_xlim(min(0, panels.ax.get_xlim()[0]), 1.03)
    set_row_labels(panels.ax, names)
    set_axis_labels(panels.ax, "Correlation with a refit")
    add_legend(panels.ax, entries)
    return panels.finish_plot(show)


@public_function
def comparison(
    result: "Comparison",
    rows: Selection = None,
    columns: Selection = None,
    *,
    cmap: str | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the similarity matrix of :func:`~cytostate.tl.compare` as a heatmap.

    Two results are plotted against each other, with matches along the diagonal and a dot on mutual best matches.
    More results are plotted all against all, ordered by group, so that recurrent components form blocks.

    Parameters
    ----------
    result
        The return value of :func:`~cytostate.tl.compare`.
    rows
        The labels of the results in the rows.
    columns
        Those in the columns. If only one side is named, the other has the remaining results.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 4)
    >>> cs.tl.titan(cells, 6, key_added="finer")
    >>> ax = cs.pl.comparison(cs.tl.compare({"four": (cells, "titan"), "six": (cells, "finer")}))
    """
    if not hasattr(result, "similarity"):
        raise InputTypeError(f"result must be the return value of cs.tl.compare; got {type(result).__name__}.")
    index, labels = result.similarity.index, get_levels(result.groups["label"])
    if rows is None and columns is None and len(labels) == 2:
        rows = 0
    sides = [
        index.get_level_values(0).astype(str).isin(get_levels(result.groups["label"], side)) for side in (rows, columns)
    ]
    for side, side_selection in enumerate((rows, columns)):
        if side_selection is None and not sides[1 - side].all():
            sides[side] = ~sides[1 - side]
    row_indices, column_indices = map(np.flatnonzero, sides)
    similarity = result.similarity.to_numpy()
    if np.array_equal(row_indices, column_indices):
        groups = result.groups.set_index(["label", "component"])["group"].reindex(index).to_numpy()
        row_indices = column_indices = row_indices[np.argsort(groups[row_indices], kind="stable")]
    else:
        column_indices = column_indices[
            np.argsort(np.nan_to_num(similarity[np.ix_(row_indices, column_indices)]).argmax(axis=0), kind="stable")
        ]
    values = similarity[np.ix_(row_indices, column_indices)]
    has_labels = max(values.shape) <= MAX_TICK_LABELS
    panels = Panels(ax, size=compute_heatmap_size(*values.shape) if has_labels else (6.0, 6.0))
    (y_label, y_names), (x_label, x_names) = (
        _format_axis_labels(index[row_indices]),
        _format_axis_labels(index[column_indices]),
    )
    coloring = color_by_value(_METRIC_LABELS[result.metric], values, cmap, vmin, vmax)
    draw_heatmap(panels.ax, coloring, y_names if has_labels else None, x_names if has_labels else None)
    if y_label and x_label and y_label != x_label:
        mutual_matches = result.matches[result.matches["mutual"]]
        y = index[row_indices].get_indexer(pd.MultiIndex.from_frame(mutual_matches[["label", "component"]]))
        x = index[column_indices].get_indexer(
            pd.MultiIndex.from_frame(mutual_matches[["other_label", "other_component"]])
        )
        is_visible = (x >= 0) & (y >= 0)
        add_legend(
            panels.ax,
            [
                (
                    "Mutual best",
                    panels.ax.scatter(x[is_visible], y[is_visible], 16, "white", edgecolors=FOREGROUND_COLOR, lw=0.6),
                )
            ],
        )
    set_axis_labels(panels.ax, x_label, y_label)
    return panels.finish_plot(show)


def _format_axis_labels(index: pd.MultiIndex) -> tuple[str, list[str]]:
    """Return the axis label and tick labels. A single result is named in the axis label only."""
    if index.get_level_values(0).nunique() == 1:
        return str(index[0][0]), [component for _, component in index]
    return "", [f"{label}: {component}" for label, component in index]
