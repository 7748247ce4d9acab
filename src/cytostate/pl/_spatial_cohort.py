"""Cohort plots of tissue images: spatial correlation, decay lengths and cell-cycle density by region."""

import numpy as np
import pandas as pd
from matplotlib.ticker import LogLocator, NullLocator

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._errors import InputError
from cytostate._validation import check_count

from ._ccd_cmd import read_cycle_result
from ._core.colors import color_by_value
from ._core.inputs import Selection, get_levels, read_derived, read_groups
from ._core.legends import add_legend, make_point_handle
from ._core.marks import MAX_TICK_LABELS, compute_heatmap_size, draw_band, draw_heatmap, draw_reference_lines
from ._core.palette import BLUE, FOREGROUND_COLOR, GREY, ORANGE
from ._core.panels import AxesLike, Panels, PlotResult
from ._core.text import set_axis_labels, set_panel_title, set_row_labels
from ._spatial_statistics import append_unit


@public_function
def correlation_heatmap(
    data: Data,
    key: str,
    source: Selection = None,
    *,
    target: Selection = None,
    samples: Selection = None,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the spatial correlation of each pair of classes in each sample, at the fifth neighbour, as a heat map.

    Self-correlations come first, as in Fig. 2b of Gaglia, Kabraji et al. (2022).

    Parameters
    ----------
    key
        The `key` passed to :func:`~cytostate.tl.spatial_correlation`, or the result's own key.
    source
        The classes or components to draw. By default all.
    target
        The neighbours' classes or components. By default all.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tissue(3000)
    >>> cs.tl.spatial_correlation(cells, "true_lineage")
    >>> ax = cs.pl.correlation_heatmap(cells, "true_lineage")
    """
    entry = read_derived(Container(data, mod), key, "spatial_correlation")
    summary = _select_pairs(entry["summary"], source, target)
    names = get_levels(entry["summary"]["sample"], samples)
    values = summary.pivot(index="pair", columns="sample", values="correlation").rename(columns=str)
    values = values.reindex(index=summary["pair"].unique(), columns=names)
    width, height = compute_heatmap_size(*values.shape)
    has_labels, limit = len(names) <= MAX_TICK_LABELS, summary["correlation"].abs().max()
    panels = Panels(ax, 1, (width if has_labels else 7.0, height))
    coloring = color_by_value("Correlation", values.to_numpy(), "RdBu_r", -limit, limit)
    draw_heatmap(panels.ax, coloring, list(values.index), names if has_labels else None)
    set_axis_labels(panels.ax, "Sample")
    return panels.finish_plot(show)


@public_function
def decay_lengths(
    data: Data,
    key: str,
    source: Selection = None,
    *,
    target: Selection = None,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the short and the long decay length of the spatial correlation, with a point per sample and the median.

    Only fits that are `well_fitted` are drawn, as in Fig. 2d of Gaglia, Kabraji et al. (2022). A length outside the
    measured distances gets an open point.

    Parameters
    ----------
    key
        The `key` passed to :func:`~cytostate.tl.spatial_correlation`, or the result's own key.
    source
        The classes or components to draw. By default all.
    target
        The neighbours' classes or components. By default all.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tissue(10_000)
    >>> cs.tl.spatial_correlation(cells, "true_lineage")
    >>> ax = cs.pl.decay_lengths(cells, "true_lineage")
    """
    entry = read_derived(Container(data, mod), key, "spatial_correlation")
    summary = _select_pairs(entry["summary"], source, target)
    summary = summary[summary["well_fitted"]]
    if summary.empty:
        raise InputError(f"No decay of {key!r} is well fitted. Inspect the curves with cs.pl.spatial_correlation.")
    rows, pairs = pd.factorize(summary["pair"])
    panels = Panels(ax, 1, (3.0, 0.45 * len(pairs)))
    jitter = np.random.default_rng(0).uniform(-0.1, 0.1, len(rows))
    for length, flag, color, offset in [("l1", "l1_unresolved", BLUE, -0.18), ("l2", "l2_extrapolated", ORANGE, 0.18)]:
        faces = list(np.where(summary[flag], "white", color))
        panels.ax.scatter(summary[length], rows + offset + jitter, 12, faces, edgecolors=color, linewidths=0.7)
        medians = summary[length].groupby(rows).median()
        panels.ax.plot(medians, medians.index + offset, "|", color=FOREGROUND_COLOR, ms=11, mew=1.3)
    panels.ax.set_xscale("log")
    lengths = summary[["l1", "l2"]].stack()
    panels.ax.set_xlim(lengths.min() / 2, lengths.max() * 2)
    panels.ax.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_locator=NullLocator())
    panels.ax.xaxis.set_major_formatter("{x:g}")
    set_row_labels(panels.ax, list(pairs))
    set_axis_labels(panels.ax, append_unit("Decay length", entry))
    entries = [("Short (l1)", make_point_handle(BLUE)), ("Long (l2)", make_point_handle(ORANGE))]
    if summary[["l1_unresolved", "l2_extrapolated"]].any(axis=None):
        entries.append(("Extrapolated", make_point_handle(GREY, mfc="white", mew=1)))
    add_legend(panels.ax, [*entries, ("Median", make_point_handle(FOREGROUND_COLOR, "|", ms=9, mew=1.3))])
    return panels.finish_plot(show)


@public_function
def cycle_density(
    data: Data,
    groupby: str,
    key: str = "ccd_cmd",
    *,
    groups: Selection = None,
    n_bins: int = 20,
    ncols: int | None = None,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the density of cells along cell-cycle pseudotime, with a curve per region and a panel per ring.

    Regions are comparable only on a joint ring, so run :func:`~cytostate.tl.ccd_cmd` without splitting by them, as in
    Fig. 4g of Gaglia, Kabraji et al. (2022). A density of 1 is uniform. Bands are two standard errors, from the cell
    counts alone.

    Parameters
    ----------
    groupby
        The column of `.obs` with the regions, such as the `"roi"` of :func:`~cytostate.tl.assign_regions`.
    groups
        The groups of `ccd_cmd` to draw. By default all that have cells on a ring.
    n_bins
        The number of bins of pseudotime.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tissue(3000)
    >>> cs.pp.normalize_markers(cells)
    >>> cs.tl.ccd_cmd(cells, mask_obs=cells.obs["true_state"] == "proliferative")
    >>> ax = cs.pl.cycle_density(cells, "sample")
    """
    container, n_bins = Container(data, mod), check_count("n_bins", n_bins, minimum=2, maximum=1000)
    _, time, members = read_cycle_result(container, key, groups)
    is_embedded = ~np.isnan(time)
    regions, colors = read_groups(container, groupby, is_embedded)
    codes = np.full(len(time), -1)
    codes[is_embedded] = regions.codes
    panels, lines = Panels(ax, len(members), (2.8, 1.9), ncols=ncols, sharey=True), {}
    for panel, (group, cells) in zip(panels.axes, members.items(), strict=True):
        for code, (region, color) in enumerate(zip(regions.labels, colors, strict=True)):
            counts, edges = np.histogram(time[cells[codes[cells] == code]], n_bins, (0, 1))
            if counts.any():
                y, error = counts / counts.mean(), 2 * np.sqrt(counts) / counts.mean()
                lines[region] = draw_band(panel, (edges[:-1] + edges[1:]) / 2, y, y - error, y + error, color)
        draw_reference_lines(panel, y=1)
        panel.set_xlim(0, 1)
        set_panel_title(panel, group if len(members) > 1 else "")
    panels.ax.set_ylim(bottom=0)
    panels.set_outer_labels("Cell-cycle pseudotime", "Cell density")
    add_legend(panels.ax, list(lines.items()), groupby)
    return panels.finish_plot(show)


def _select_pairs(summary: pd.DataFrame, source: Selection, target: Selection) -> pd.DataFrame:
    """Return the selected rows, self-correlations first, with the label of each `pair`."""
    summary = summary.astype({"source": str, "target": str})
    for side, selection in [("source", source), ("target", target)]:
        summary = summary[summary[side].isin(get_levels(summary[side], selection))]
    is_cross = summary["source"] != summary["target"]
    summary = summary.assign(pair=summary["source"].mask(is_cross, summary["source"] + " to " + summary["target"]))
    return summary.iloc[np.argsort(is_cross.to_numpy(), kind="stable")]
