"""Plots of ccD-CMD: the embedding, markers along pseudotime, and coherence."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.patches import Ellipse

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._domain.marker_matrix import read_markers, read_scaled_markers, resolve_marker_layer
from cytostate._domain.marker_names import find_markers
from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._results.keys import get_weights_key
from cytostate._results.store import read_result
from cytostate._validation import as_names, check_choice, check_count, make_key_error

from ._core.colors import color_by_value, get_label_colors
from ._core.inputs import Selection, filter_rows, get_levels, read_coloring, resolve_selection
from ._core.legends import add_legend, make_point_handle
from ._core.marks import compute_binned_means, draw_band
from ._core.palette import FOREGROUND_COLOR, get_palette
from ._core.panels import LINE_HEIGHT, AxesLike, Panels, PlotResult
from ._core.points import draw_points
from ._core.text import set_panel_title, set_row_labels

_CYCLIC_COLORMAP = LinearSegmentedColormap.from_list("cycle", ["#332288", "#56b4e9", "#e8dc6a", "#d55e00", "#332288"])
_REGION_COLORS = {"coherent": "#e2f1ec", "skewed": "#fcf0d9", "non-canonical": "#f0e4f0"}
_MAX_LEGEND_GROUPS = 10


@public_function
def cycle_ring(
    data: Data,
    key: str = "ccd_cmd",
    groups: Selection = None,
    *,
    color: str | None = None,
    size: float | None = None,
    ncols: int | None = None,
    mod: str | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the MDS embedding of :func:`~cytostate.tl.ccd_cmd` with its fitted ring, CFD and IOV, one panel per group.

    Parameters
    ----------
    groups
        The groups to draw. By default all that have cells on a ring.
    color
        The column of `.obs` or marker to colour by. By default, cell-cycle time.
    layer
        The layer from which a marker is read. By default the normalised one.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tissue(3000)
    >>> cs.pp.normalize_markers(cells)
    >>> cs.tl.ccd_cmd(cells, mask_obs=cells.obs["true_state"] == "proliferative")
    >>> ax = cs.pl.cycle_ring(cells)
    """
    container = Container(data, mod)
    entry, time, members = read_cycle_result(container, key, groups)
    xy = np.asarray(container.adata.obsm[get_weights_key(key)])
    coloring = color_by_value("Pseudotime", time, _CYCLIC_COLORMAP, 0, 1)
    if color is not None:
        coloring = read_coloring(
            container, color, layer=resolve_marker_layer(container, layer), gene_symbols=gene_symbols
        )
    panels = Panels(
        ax, len(members), (2.8, 2.8) if len(members) == 1 else (2.0, 2.0), ncols=ncols, sharex=True, sharey=True
    )
    axis_limit = 0.0
    for panel, (name, cells) in zip(panels.axes, members.items(), strict=True):
        row = filter_rows(entry["coherence"], group=name).iloc[0]
        draw_points(panel, xy[cells], coloring[cells], size)
        centre, radii = row[["center_x", "center_y"]].to_numpy(float), row[["radius", "radius_y"]].to_numpy(float)
        panel.add_patch(
            Ellipse(tuple(centre), *2 * radii, fill=False, edgecolor=FOREGROUND_COLOR, linewidth=1, zorder=2)
        )
        measures = "" if np.isnan(row["cfd"]) else f"CFD {row['cfd']:.0f}, IOV {row['iov']:.2f}\n"
        set_panel_title(panel, _format_group_title(entry, name), f"{measures}{row['coherence']}")
        axis_limit = max(
            axis_limit, np.abs(xy[cells]).max(), min((np.abs(centre) + radii).max(), 2 * np.abs(xy[cells]).max())
        )
    for panel in panels.axes:
        panel.set(
            xlim=(-1.05 * axis_limit, 1.05 * axis_limit), ylim=(-1.05 * axis_limit, 1.05 * axis_limit), aspect="equal"
        )
    panels.set_outer_labels("CMD 1", "CMD 2")
    coloring[np.concatenate(list(members.values()))].add_legend_or_colorbar(panels.ax)
    return panels.finish_plot(show)


@public_function
def cycle_markers(
    data: Data,
    key: str = "ccd_cmd",
    markers: str | Sequence[str] | None = None,
    *,
    groups: Selection = None,
    kind: Literal["heatmap", "lines"] = "heatmap",
    n_bins: int | None = None,
    ncols: int | None = None,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot markers along cell-cycle pseudotime, ordered by their peaks, one panel per group.

    Each marker is scaled to mean 0 and standard deviation 1 over the cells that are drawn, then averaged in bins.

    Parameters
    ----------
    markers
        By default, those that made the ring. Others test it, since they had no part in the order.
    groups
        The groups to draw. By default all that have cells on a ring.
    kind
        A heatmap, or lines with bands of two standard errors.
    n_bins
        The number of bins of time. By default from 8 to 50, for about 25 cells in each.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tissue(3000)
    >>> cs.pp.normalize_markers(cells)
    >>> cs.tl.ccd_cmd(cells, mask_obs=cells.obs["true_state"] == "proliferative")
    >>> ax = cs.pl.cycle_markers(cells)
    """
    check_choice("kind", kind, ("heatmap", "lines"))
    container = Container(data, mod)
    entry, time, members = read_cycle_result(container, key, groups)
    names, values = _read_z_scores(container, entry, markers, np.concatenate(list(members.values())))
    profiles = []
    for cells in members.values():
        n = (
            int(np.clip(len(cells) // 25, 8, 50))
            if n_bins is None
            else check_count("n_bins", n_bins, minimum=2, maximum=1000)
        )
        bins = np.minimum(time[cells] * n, n - 1).astype(np.intp)
        profiles.append(np.array([compute_binned_means(bins, column[cells], n) for column in values]))
    order = np.argsort(np.nan_to_num(profiles[0][:, 0], nan=-np.inf).argmax(axis=1), kind="stable")
    names, colors = names[order], get_palette(len(names))
    max_abs_mean = max(np.abs(np.nan_to_num(profile[:, 0])).max() for profile in profiles)
    scale = color_by_value("Mean (z)", np.array([-max_abs_mean, max_abs_mean]))
    size = (2.6, max(1.0, LINE_HEIGHT * len(names)) if kind == "heatmap" else 2.0)
    panels = Panels(ax, len(members), size, ncols=ncols, sharey=True)
    for panel, group, profile in zip(panels.axes, members, profiles, strict=True):
        means, errors = profile[order, 0], profile[order, 1]
        if kind == "heatmap":
            extent = (0, 1, len(names) - 0.5, -0.5)
            panel.imshow(means, scale.cmap, scale.norm, aspect="auto", interpolation="nearest", extent=extent)
            set_row_labels(panel, names)
        else:
            x = (np.arange(means.shape[1]) + 0.5) / means.shape[1]
            lines = [
                draw_band(panel, x, y, y - 2 * e, y + 2 * e, c) for y, e, c in zip(means, errors, colors, strict=True)
            ]
            panel.set_xlim(0, 1)
        oriented = filter_rows(entry["coherence"], group=group)["oriented"].all()
        set_panel_title(
            panel,
            _format_group_title(entry, group),
            "" if oriented else "arbitrary origin and direction",
        )
    panels.set_outer_labels("Cell-cycle pseudotime", scale.name if kind == "lines" else None)
    if kind == "heatmap":
        scale.add_legend_or_colorbar(panels.ax)
    else:
        add_legend(panels.ax, list(zip(names, lines, strict=True)))
    return panels.finish_plot(show)


@public_function
def coherence(
    data: Data,
    key: str = "ccd_cmd",
    *,
    windows: bool = False,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot each group's IOV against its CFD over the three class regions, with any bootstrap intervals.

    Parameters
    ----------
    windows
        Draw the windows across the tissue, in place of whole groups. Their colour is their group's, or else their
        sample's.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tissue(3000)
    >>> cs.pp.normalize_markers(cells)
    >>> cs.tl.ccd_cmd(cells, groupby="sample", mask_obs=cells.obs["true_state"] == "proliferative")
    >>> ax = cs.pl.coherence(cells)
    """
    container = Container(data, mod)
    entry = read_result(container, key, "ccd_cmd", made_by="cs.tl.ccd_cmd")
    if windows and "windows" not in entry:
        raise InputError(f"{key!r} has no windows. Run cs.tl.ccd_cmd with window_size.")
    table, params = entry["windows" if windows else "coherence"].dropna(subset="cfd"), entry["params"]
    if table.empty:
        raise InputError(
            "Every group or window has too few cells for CFD and IOV. Use larger ones, or lower min_cells."
        )
    column, by = "group", as_names(params["groupby"])
    if windows and not by:
        column, by = "sample", [params["sample_key"] or "sample"]
    names = get_levels(table[column])
    has_legend = 1 < len(names) <= _MAX_LEGEND_GROUPS
    colors = (
        get_label_colors(container, by[0] if len(by) == 1 else None, names)
        if has_legend
        else [FOREGROUND_COLOR] * len(names)
    )
    point_colors = [colors[names.index(str(name))] for name in table[column]]
    panels = Panels(ax, size=(2.8, 2.8))
    panel = panels.ax
    if "cfd_low" in table.columns:
        panel.hlines(table["iov"], table["cfd_low"], table["cfd_high"], point_colors, linewidth=0.8)
        panel.vlines(table["cfd"], table["iov_low"], table["iov_high"], point_colors, linewidth=0.8)
    panel.scatter(
        table["cfd"], table["iov"], 14 if windows else 36, point_colors, edgecolors="white", linewidths=0.4, zorder=3
    )
    cfd, iov = params["cfd_threshold"], params["iov_threshold"]
    right, top = np.maximum(np.multiply(1.1, panel.dataLim.max), [1.5 * cfd, 1.4 * iov])
    if params["form"] == "absolute":
        boxes = [([0, cfd], 0, iov), ([0, right], iov, top), ([cfd, right], 0, iov)]
        label_anchors = [
            (0.015, 0.015, "left", "bottom"),
            (0.015, 0.985, "left", "top"),
            (0.985, 0.015, "right", "bottom"),
        ]
        for (name, color), box, (x, y, ha, va) in zip(_REGION_COLORS.items(), boxes, label_anchors, strict=True):
            panel.fill_between(*box, facecolor=color, edgecolor="#bbbbbb", lw=0.5, zorder=0)
            # Label each region directly, because the pale colours are not colour-blind safe.
            panel.text(x, y, name, ha=ha, va=va, size="x-small", color="#555555", transform=panel.transAxes)
    panel.set(xlim=(0, right), ylim=(0, top), xlabel="Circle fit distance (CFD)", ylabel="Inter-octile variation (IOV)")
    if has_legend:
        add_legend(panel, list(zip(names, map(make_point_handle, colors), strict=True)), ", ".join(by))
    return panels.finish_plot(show)


def read_cycle_result(
    container: Container, key: str, selection: Selection
) -> tuple[Mapping[str, Any], Array, dict[str, Array]]:
    """Return the stored result, each cell's pseudotime, and the embedded cell indices of each selected group."""
    entry = read_result(container, key, "ccd_cmd", made_by="cs.tl.ccd_cmd")
    time = container.get_numeric_column(f"{key}_time")
    is_embedded = ~np.isnan(time)
    if not is_embedded.any():
        raise InputError(f"None of these cells was embedded by {key!r}. Pass the cells that it was run on.")
    groups = container.get_groups(entry["params"]["groupby"], is_embedded)
    if unknown := set(groups.labels) - set(get_levels(entry["coherence"]["group"])):
        raise make_key_error(
            min(unknown), f"the groups of {key!r}", entry["coherence"]["group"], "Run cs.tl.ccd_cmd again."
        )
    members = groups.get_member_indices()
    cells = {
        groups.labels[i]: np.flatnonzero(is_embedded)[members[i]]
        for i in resolve_selection(groups.labels, selection, "the groups")
    }
    return entry, time, cells


def _format_group_title(entry: Mapping[str, Any], name: str) -> str:
    """Return the panel title of the group `name`."""
    columns = as_names(entry["params"]["groupby"])
    if not columns:
        return ""
    return name if any(map(str.isalpha, name)) else f"{', '.join(columns)} {name}"  # a number needs its column name


def _read_z_scores(
    container: Container, entry: Mapping[str, Any], markers: str | Sequence[str] | None, cells: Array
) -> tuple[Array, Array]:
    """Return the marker names, and z-scores of shape (n_markers, n_obs) that are NaN outside `cells`."""
    available = container.get_gene_names(entry["params"]["gene_symbols"])
    indices = list(find_markers(entry["markers"] if markers is None else as_names(markers), available).values())
    mask = np.zeros(container.adata.n_obs, dtype=bool)
    mask[cells] = True
    read = read_markers if resolve_marker_layer(container, entry["params"]["layer"]) else read_scaled_markers
    masked_values = np.ma.masked_invalid(
        read(container, indices, layer=entry["params"]["layer"], mask_obs=mask).rows.collect()
    )
    values = np.full((len(indices), len(mask)), np.nan, dtype=np.float32)
    values[:, mask] = ((masked_values - masked_values.mean(axis=0)) / masked_values.std(axis=0)).filled(np.nan).T
    return available[indices], values
