"""Plots of one per-observation value against another."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._results.features import read_feature
from cytostate._validation import as_names, check_count

from ._core.colors import color_by_category
from ._core.inputs import Names, check_categories, read_coloring, read_groups
from ._core.legends import add_legend
from ._core.marks import compute_binned_means, draw_band
from ._core.palette import BLUE
from ._core.panels import AxesLike, Panels, PlotResult
from ._core.points import draw_points
from ._core.text import escape_and_wrap, set_axis_labels, set_panel_title

_MIN_BIN_SIZE = 10


@public_function
def scatter(
    data: Data,
    x: str,
    y: str,
    *,
    color: str | None = None,
    size: float | None = None,
    cmap: Any = None,
    vmin: float | None = None,
    vmax: float | None = None,
    mod: str | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    mask_obs: Mask = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot two components, `.obs` columns or genes against each other as a scatter plot.

    Parameters
    ----------
    x
        A component, numeric column or gene. Where two results have a component of one name, write
        ``"titan:Topic_1"``.
    y
        The same, for the vertical axis.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 4)
    >>> ax = cs.pl.scatter(cells, "Topic_1", "Topic_2", color="cell_type")
    """
    container = Container(data, mod)
    source: dict[str, Any] = {"layer": layer, "gene_symbols": gene_symbols}
    xy = np.column_stack([read_feature(container, name, **source) for name in (x, y)])
    mask = container.get_obs_mask(mask_obs) & np.isfinite(xy).all(axis=1)
    coloring = color_by_category("", np.zeros(len(xy)), [""], [BLUE])
    if color is not None:
        coloring = read_coloring(container, color, cmap=cmap, vmin=vmin, vmax=vmax, **source)
    panels = Panels(ax, size=(2.8, 2.8))
    draw_points(panels.ax, xy[mask], coloring[mask], size)
    set_axis_labels(panels.ax, x, y)
    if color is not None:
        coloring[mask].add_legend_or_colorbar(panels.ax)
    return panels.finish_plot(show)


@public_function
def trend(
    data: Data,
    x: str,
    genes: str | Sequence[str],
    *,
    groupby: Names = None,
    n_bins: int = 20,
    points: bool = False,
    ncols: int | None = None,
    mod: str | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    mask_obs: Mask = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot gene trends along a component: the mean in bins of its weight, with a band of two standard errors.

    The band treats observations as independent, so it is too narrow for smoothed values.

    Parameters
    ----------
    x
        A component or numeric column.
    genes
        Genes, components or numeric columns, for a panel each. Genes are read as they are stored.
    groupby
        Columns of `.obs`, for a curve per group.
    n_bins
        The number of bins of equal width. One with fewer than ten observations joins the next.
    points
        Draw the observations too.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 4)
    >>> figure = cs.pl.trend(cells, "Topic_1", ["NKG7", "CD79A"])
    """
    check_count("n_bins", n_bins, minimum=2, maximum=1000)
    container = Container(data, mod)
    source: dict[str, Any] = {"layer": layer, "gene_symbols": gene_symbols}
    x_values = read_feature(container, x, **source)
    mask = container.get_obs_mask(mask_obs) & np.isfinite(x_values)
    if not mask.any():
        raise InputError(f"{x!r} is missing in all selected observations. Change x or mask_obs.")
    x_values, names = x_values[mask], as_names(genes)
    columns = [read_feature(container, name, **source)[mask] for name in names]
    groups, colors = read_groups(container, groupby, mask)
    check_categories(groupby, len(groups))
    members = groups.get_member_indices()
    bins = [_assign_merged_bins(x_values[rows], n_bins) for rows in members]
    panels = Panels(ax, len(names), (2.0, 1.7), ncols=ncols)
    for panel, name, values in zip(panels.axes, names, columns, strict=True):
        if points:
            draw_points(panel, np.column_stack([x_values, values]))
        lines = []
        for rows, codes, color in zip(members, bins, colors, strict=True):
            mean, error = compute_binned_means(codes, values[rows], codes.max() + 1)
            x_means = compute_binned_means(codes, x_values[rows], codes.max() + 1)[0]
            lines.append(draw_band(panel, x_means, mean, mean - 2 * error, mean + 2 * error, color))
        set_panel_title(panel, name)
    panels.set_outer_labels(escape_and_wrap(x, 24), "Mean value")
    if groupby is not None:
        add_legend(panels.ax, list(zip(groups.labels, lines, strict=True)), ", ".join(as_names(groupby)))
    return panels.finish_plot(show)


def _assign_merged_bins(values: Array, n_bins: int) -> Array:
    """Return each value's bin index. Equal-width bins are merged until each has enough values."""
    bins = np.minimum((values - values.min()) / (np.ptp(values) or 1) * n_bins, n_bins - 1).astype(np.intp)
    min_count = min(_MIN_BIN_SIZE, max(1, len(values) // 3))
    merged_bins, current, n_in_bin = np.zeros(n_bins, dtype=np.intp), 0, 0
    for i, count in enumerate(np.bincount(bins, minlength=n_bins)):
        merged_bins[i], n_in_bin = current, n_in_bin + count
        if n_in_bin >= min_count:
            current, n_in_bin = current + 1, 0
    return np.minimum(merged_bins, current - 1)[bins]
