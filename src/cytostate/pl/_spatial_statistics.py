"""Spatial correlation and Ripley's L, as curves over distance."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._domain.coordinates import UNKNOWN_UNIT

from ._core.colors import get_label_colors
from ._core.inputs import Selection, filter_rows, get_levels, read_derived
from ._core.legends import add_legend, make_point_handle
from ._core.marks import draw_reference_lines
from ._core.palette import GREY
from ._core.panels import AxesLike, Panels, PlotResult
from ._core.text import set_panel_title


@public_function
def spatial_correlation(
    data: Data,
    key: str,
    source: Selection = None,
    *,
    target: Selection = None,
    samples: Selection = None,
    ncols: int | None = None,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the spatial correlation against the neighbour distance, with the fitted decay, in a panel per sample.

    Points are observed and lines are fitted; a line is dashed unless `well_fitted`. If there were permutations,
    their 95% band is shaded.

    Parameters
    ----------
    key
        The `key` passed to :func:`~cytostate.tl.spatial_correlation`, or the result's own key.
    source
        The classes or components to draw. By default all.
    target
        The neighbours' classes or components. By default each source itself, or all if they are of another kind.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tissue(3000, n_samples=1)
    >>> cs.tl.spatial_correlation(cells, "true_lineage")
    >>> ax = cs.pl.spatial_correlation(cells, "true_lineage")
    """
    container = Container(data, mod)
    entry = read_derived(container, key, "spatial_correlation")

    def draw_curve(panel: Axes, rows: pd.DataFrame, color: str) -> Artist:
        pair = {name: str(rows[name].iloc[0]) for name in ("sample", "source", "target")}
        is_well_fitted = filter_rows(entry["summary"], **pair)["well_fitted"].all()
        panel.plot(rows["distance"], rows["correlation"], "o", color=color, ms=2.5, mew=0, alpha=0.7)
        panel.plot(rows["distance"], rows["fitted"], "-" if is_well_fitted else "--", color=color, linewidth=1.3)
        if "null_low" in rows.columns:
            panel.fill_between(rows["distance"], rows["null_low"], rows["null_high"], color=color, alpha=0.12, lw=0)
        return make_point_handle(color)

    panels = _draw_pairs(container, entry, (source, target, samples), draw_curve, ax, ncols)
    panels.set_outer_labels(append_unit("Distance", entry), "Correlation")
    return panels.finish_plot(show)


@public_function
def ripley(
    data: Data,
    key: str,
    source: Selection = None,
    *,
    target: Selection = None,
    samples: Selection = None,
    ncols: int | None = None,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot Ripley's corrected L function minus the radius, in a panel per sample.

    Above 0 there are more pairs than random labels would give. If there were permutations, their 95% band is shaded.

    Parameters
    ----------
    key
        The `key` passed to :func:`~cytostate.tl.ripley`, or the result's own key.
    source
        The classes to draw. By default all.
    target
        The neighbours' classes. By default each source itself, or all if they are of another kind.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tissue(3000, n_samples=1)
    >>> cs.tl.ripley(cells, "true_lineage")
    >>> ax = cs.pl.ripley(cells, "true_lineage", "epithelial", target=["epithelial", "immune"])
    """
    container = Container(data, mod)
    entry = read_derived(container, key, "ripley")

    def draw_curve(panel: Axes, rows: pd.DataFrame, color: str) -> Artist:
        radius = rows["radius"]
        if "null_low" in rows.columns:
            panel.fill_between(
                radius, rows["null_low"] - radius, rows["null_high"] - radius, color=color, alpha=0.15, lw=0
            )
        return panel.plot(radius, rows["L_corrected"] - radius, color=color, linewidth=1.5)[0]

    panels = _draw_pairs(container, entry, (source, target, samples), draw_curve, ax, ncols)
    panels.set_outer_labels(append_unit("Radius r", entry), append_unit("L(r) \N{MINUS SIGN} r", entry))
    return panels.finish_plot(show)


def _draw_pairs(
    container: Container,
    entry: Mapping[str, Any],
    selections: tuple[Selection, Selection, Selection],
    draw_curve: Callable[[Axes, pd.DataFrame, str], Artist],
    ax: AxesLike,
    ncols: int | None,
) -> Panels:
    """Create a panel per sample and call `draw_curve` for each selected pair of source and target."""
    table, params = entry["table"], entry["params"]
    sources, targets, samples = map(get_levels, (table["source"], table["target"], table["sample"]), selections)
    names: Sequence[object]
    if selections[1] is None and set(sources) <= set(targets):
        pairs, names, column = [(name, name) for name in sources], sources, params["key"]
    else:
        pairs = [(source, target) for source in sources for target in targets]
        names, column = (targets, params["neighbor_key"] or params["key"]) if len(sources) == 1 else (pairs, None)
    colors = get_label_colors(container, column, names)
    panels = Panels(ax, len(samples), (2.6, 2.1) if len(samples) == 1 else (2.0, 1.7), ncols=ncols, sharey=True)
    entries = {}
    for panel, sample in zip(panels.axes, samples, strict=True):
        curves = dict(
            list(filter_rows(table, sample=sample).astype({"source": str, "target": str}).groupby(["source", "target"]))
        )
        for (source, target), color in zip(pairs, colors, strict=True):
            if (source, target) in curves:
                label = source if source == target and selections[1] is None else f"{source} to {target}"
                entries[label] = draw_curve(panel, curves[source, target], color)
        draw_reference_lines(panel, y=0)
        panel.set_xlim(left=0)
        set_panel_title(panel, sample if len(get_levels(entry["summary"]["sample"])) > 1 else "")
    band = [("Shuffled labels, 95%", make_point_handle(GREY, "s", ms=8, alpha=0.4))] * ("null_low" in table.columns)
    add_legend(panels.ax, [*entries.items(), *band])
    return panels


def append_unit(label: str, entry: Mapping[str, Any]) -> str:
    return f"{label} ({entry['input'].get('unit') or UNKNOWN_UNIT})"
