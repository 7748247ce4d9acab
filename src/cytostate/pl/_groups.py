"""Plots of component weights by group: heatmap, distribution and composition."""

from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import sparse

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Groups, Mask
from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._results.components import read_components
from cytostate._results.features import list_score_keys
from cytostate._results.store import EXCLUDED
from cytostate._validation import as_names, check_choice

from ._core.colors import color_by_value, get_label_colors
from ._core.inputs import Names, Selection, Weights, check_categories, read_groups, read_weights
from ._core.marks import MAX_TICK_LABELS, compute_bar_plot_size, compute_heatmap_size, draw_heatmap, draw_stacked_bars
from ._core.palette import FOREGROUND_COLOR
from ._core.panels import LINE_HEIGHT, AxesLike, Panels, PlotResult, get_axes_size
from ._core.text import (
    escape_and_wrap,
    separate_coordinates,
    set_axis_labels,
    set_column_labels,
    set_panel_title,
    set_row_labels,
)

_MAX_HEATMAP_COLUMNS = 600  # with more observations, consecutive ones are averaged
_N_DENSITY_BINS = 200
_MIN_DENSITY_OBS = 10  # smaller groups are plotted as points


@public_function
def heatmap(
    data: Data,
    key: str,
    groupby: Names = None,
    *,
    components: Selection = None,
    average: bool = True,
    standardize: bool = False,
    swap_axes: bool = False,
    cmap: str | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
    mod: str | None = None,
    mask_obs: Mask = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot a heatmap of component weights by group, or by individual cell or sample.

    Parameters
    ----------
    groupby
        Columns of `.obs`. Without any, every observation is drawn, sorted by its largest component.
    average
        Draw each group's mean. Otherwise draw its observations, averaged in bins if there are more than 600.
    standardize
        Scale each component to mean 0 and standard deviation 1 over the observations.
    swap_axes
        Put the groups' means in rows, and the components in columns.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 4)
    >>> ax = cs.pl.heatmap(cells, "titan", "cell_type")
    """
    if swap_axes and (groupby is None or not average):
        raise InputError("swap_axes applies to the means of groups. Pass groupby, and leave average=True.")
    container = Container(data, mod)
    weights, values, groups, _ = _read_grouped_weights(container, key, components, groupby, mask_obs)
    label, scale = weights.label, (cmap, vmin, vmax)
    if standardize:
        std = values.std(axis=0)
        label, values = f"{label} (z)", (values - values.mean(axis=0)) / np.where(std > 0, std, 1)
    if groupby is not None and average:
        means = _compute_group_means(groups.codes, values, len(groups))
        step = 1 if swap_axes else -1
        coloring = color_by_value(f"Mean {label.lower()}", means if swap_axes else means.T, *scale)
        panels = Panels(ax, size=compute_heatmap_size(*coloring.values.shape))
        draw_heatmap(panels.ax, coloring, *[groups.labels, weights.names][::step])
        set_axis_labels(panels.ax, *["", ", ".join(as_names(groupby))][::step])
        return panels.finish_plot(show)

    order = _sort_by_dominant_component(values, groups.codes)
    columns = _average_consecutive_rows(values[order])
    has_labels = groupby is None and len(order) <= 40
    size = (
        compute_heatmap_size(*columns.T.shape)
        if has_labels
        else (max(4.5, 1.5 * LINE_HEIGHT * len(groups)), compute_heatmap_size(len(columns.T), 1)[1])
    )
    panels = Panels(ax, size=size)
    names = container.adata.obs_names[_get_plot_mask(container, weights, mask_obs)][order] if has_labels else None
    draw_heatmap(panels.ax, color_by_value(label, columns.T, *scale), weights.names, names)
    if groupby is not None:
        _label_groups(panels.ax, groups, len(columns))
    if not has_labels:
        set_axis_labels(panels.ax, f"{len(order):,} observations")
    return panels.finish_plot(show)


@public_function
def distribution(
    data: Data,
    key: str,
    groupby: str | list[str],
    *,
    components: Selection = None,
    kind: Literal["ridge", "violin"] = "ridge",
    ncols: int | None = None,
    mod: str | None = None,
    mask_obs: Mask = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the distribution and median of each component's weights per group, as a ridge or violin plot.

    Each density is scaled to the same height. A group of fewer than ten observations is drawn as points.

    Parameters
    ----------
    groupby
        Columns of `.obs`.
    kind
        `"ridge"` has a row per group. `"violin"` has a column, and marks the quartiles too.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 4)
    >>> figure = cs.pl.distribution(cells, "titan", "cell_type")
    """
    check_choice("kind", kind, ("ridge", "violin"))
    weights, values, groups, colors = _read_grouped_weights(Container(data, mod), key, components, groupby, mask_obs)
    length, members = max(1.3, 0.26 * len(groups)), groups.get_member_indices()
    ridge = kind == "ridge"
    size = (1.6, length) if ridge else (length, 1.6)
    panels = Panels(ax, len(weights.names), size, ncols=ncols, sharex=not ridge, sharey=ridge)
    for panel, name, column in zip(panels.axes, weights.names, values.T, strict=True):
        for group_index, (rows, color) in enumerate(zip(members, colors, strict=True)):
            _draw_density(panel, column[rows], group_index, color, np.ptp(column), ridge=ridge)
        set_panel_title(panel, name)
        if ridge:
            set_row_labels(panel, groups.labels)
            panel.set_ylim(len(groups) - 0.6, -0.9)
            panel.spines["left"].set_visible(False)
        else:
            set_column_labels(panel, groups.labels)
    panels.set_outer_labels(**{"x" if ridge else "y": weights.label})
    return panels.finish_plot(show)


@public_function
def composition(
    data: Data,
    key: str,
    groupby: Names = None,
    *,
    mod: str | None = None,
    mask_obs: Mask = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the composition of each group or sample as stacked bars.

    Affinities and proportions are averaged. Scores and usages do not add up to 1, so the bars then give the fraction of
    observations in which each component is the largest, as :func:`~cytostate.tl.assign` finds it.

    Parameters
    ----------
    key
        A component result, or a column of labels. Write ``"obs:aanet"`` for the labels that share a result's name.
    groupby
        Columns of `.obs`. Without any, proportions get a bar per observation, and all else one bar.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> ax = cs.pl.composition(cs.datasets.tissue(1000), "true_lineage", "sample")
    """
    container, column = Container(data, mod), key.removeprefix("obs:")
    x_label = ", ".join(as_names(groupby))
    weights = read_weights(container, key) if key in list_score_keys(container) else None
    if weights is not None and weights.kind == "module":
        raise InputError(
            f"{key!r} contains module scores, which have no common baseline, so the maximum identifies no topic. "
            "Use cs.pl.heatmap, or project with method='fold_in'."
        )
    if weights is not None and weights.kind == "simplex":
        mask = _get_plot_mask(container, weights, mask_obs)
        label, fractions = weights.label, _compute_weight_fractions(container, weights, mask, groupby)
        label, x_label = (
            (label, f"{mask.sum():,} observations") if groupby is None else (f"Mean {label.lower()}", x_label)
        )
    else:
        labels = container.get_column(column) if weights is None else _assign_labels(container, key)
        label, fractions = (
            "Fraction of observations",
            _compute_label_fractions(container, column, pd.Categorical(labels), groupby, mask_obs),
        )
    panels = Panels(ax, size=compute_bar_plot_size(len(fractions)))
    draw_stacked_bars(
        panels.ax,
        fractions,
        get_label_colors(container, column, fractions.columns, _get_component_colors(container, key)),
    )
    set_axis_labels(panels.ax, x_label, label)
    return panels.finish_plot(show)


def _assign_labels(container: Container, key: str) -> pd.Categorical:
    return read_components(container, key).assign_labels(container.adata.uns[key].get("assign_threshold"))


def _get_component_colors(container: Container, key: str) -> dict[str, str]:
    """Return the colors of all components, so that they are stable if some are never dominant."""
    names = container.adata.uns[key]["names"] if key in list_score_keys(container) else ()
    return dict(zip(names, get_label_colors(container, key, names), strict=True))


def _compute_weight_fractions(container: Container, weights: Weights, mask: Array, groupby: Names) -> pd.DataFrame:
    values, (groups, _) = weights.values[mask], read_groups(container, groupby, mask)
    if groupby is not None:
        return pd.DataFrame(_compute_group_means(groups.codes, values, len(groups)), groups.labels, weights.names)
    if len(values) <= MAX_TICK_LABELS:
        return pd.DataFrame(values, container.adata.obs_names[mask], weights.names)
    return pd.DataFrame(
        _average_consecutive_rows(values[_sort_by_dominant_component(values, groups.codes)]), columns=weights.names
    )


def _average_consecutive_rows(values: Array) -> Array:
    n = min(len(values), _MAX_HEATMAP_COLUMNS)
    return _compute_group_means(np.arange(len(values)) * n // len(values), values, n)


def _get_plot_mask(container: Container, weights: Weights, mask_obs: Mask) -> Array:
    mask = container.get_obs_mask(mask_obs) & ~np.isnan(weights.values[:, 0])
    if not mask.any():
        raise InputError("No observation in mask_obs has weights: all were excluded from the fit. Change mask_obs.")
    return mask


def _read_grouped_weights(
    container: Container, key: str, components: Selection, groupby: Names, mask_obs: Mask
) -> tuple[Weights, Array, Groups, list[str]]:
    """Return the weights, their selected rows, and the groups and group colors of these rows."""
    weights = read_weights(container, key, components)
    mask = _get_plot_mask(container, weights, mask_obs)
    groups, colors = read_groups(container, groupby, mask)
    check_categories(groupby, len(groups))
    return weights, weights.values if mask.all() else weights.values[mask], groups, colors


def _compute_label_fractions(
    container: Container, name: str, labels: pd.Categorical, groupby: Names, mask_obs: Mask
) -> pd.DataFrame:
    mask = container.get_obs_mask(mask_obs) & (labels.codes >= 0) & (labels != EXCLUDED)
    groups, _ = read_groups(container, groupby, mask)
    check_categories(name, n := len(labels.categories))
    pairs = (groups.codes * n + labels.codes[mask])[groups.codes >= 0]
    counts = np.bincount(pairs, minlength=len(groups) * n).reshape(-1, n)
    fractions = pd.DataFrame(counts / counts.sum(axis=1, keepdims=True), groups.labels, labels.categories)
    return fractions.loc[:, counts.any(axis=0)]


def _compute_group_means(codes: Array, values: Array, n: int) -> Array:
    """Return the mean row of each group, (n, n_columns). Rows with code -1 are ignored."""
    rows = codes % (n + 1)
    members = sparse.csc_array((np.ones(len(rows)), rows, np.arange(len(rows) + 1)), (n + 1, len(rows)))
    return (members @ values)[:n] / np.bincount(rows, minlength=n)[:n, None]


def _sort_by_dominant_component(values: Array, codes: Array) -> Array:
    """Return the indices of labelled rows, sorted by group, dominant component and decreasing weight."""
    order = np.lexsort((-values.max(axis=1), values.argmax(axis=1), codes))
    return order[codes[order] >= 0]


def _label_groups(ax: Axes, groups: Groups, n_columns: int) -> None:
    """Separate the groups with lines and label them. Overlapping labels are shifted and get leader lines."""
    ends = np.cumsum(groups.sizes) / groups.sizes.sum()
    centers = ends - groups.sizes / groups.sizes.sum() / 2
    ax.vlines(ends[:-1] * n_columns - 0.5, *ax.get_ylim(), color="white", linewidth=1)
    label_xs = separate_coordinates(centers, 0.8 * LINE_HEIGHT / get_axes_size(ax)[0])
    ax.set_xticks(label_xs * n_columns - 0.5, [escape_and_wrap(label) for label in groups.labels], rotation=90)
    ax.tick_params(axis="x", length=0, pad=10)
    leader_y = -0.11 / get_axes_size(ax)[1]
    for center, label_x in zip(centers, label_xs, strict=True):
        ax.plot(
            [center, label_x],
            [0, leader_y],
            color=FOREGROUND_COLOR,
            linewidth=0.5,
            transform=ax.transAxes,
            clip_on=False,
        )


def _draw_density(ax: Axes, values: Array, group_index: int, color: str, span: float, *, ridge: bool) -> None:
    from scipy.ndimage import gaussian_filter1d

    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    base = group_index + 0.3 if ridge else group_index
    if len(values) < _MIN_DENSITY_OBS or np.ptp(values) == 0:
        points = np.unique(values)
        ax.plot(*(points, np.full(len(points), group_index))[:: 1 if ridge else -1], "o", color=color, ms=3, mew=0)
        return
    counts, edges = np.histogram(values.astype(np.float64), _N_DENSITY_BINS)
    bandwidth = max(0.9 * min(values.std(), (high - low) / 1.34) * len(values) ** -0.2, span / 80)
    density = gaussian_filter1d(counts.astype(np.float64), min(bandwidth / (edges[1] - edges[0]), _N_DENSITY_BINS))
    grid, density = np.linspace(edges[0], edges[-1], _N_DENSITY_BINS), density / density.max()
    if ridge:
        ax.fill_between(
            grid, base, base - 1.05 * density, facecolor=color, edgecolor=FOREGROUND_COLOR, linewidth=0.4, alpha=0.9
        )
        ax.plot(
            [median] * 2, [base, base - 1.05 * np.interp(median, grid, density)], color=FOREGROUND_COLOR, linewidth=0.8
        )
    else:
        ax.fill_betweenx(grid, base - 0.43 * density, base + 0.43 * density, facecolor=color, linewidth=0)
        ax.plot([base] * 2, [low, high], color=FOREGROUND_COLOR, linewidth=1.2)
        ax.plot(base, median, "o", color="white", mec=FOREGROUND_COLOR, ms=3, mew=0.6)
