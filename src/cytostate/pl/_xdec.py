"""XDec's plots: expression by cell type, and the flow between two classifications."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.gene_names import find_genes
from cytostate._numerics.blocks import Array
from cytostate._validation import as_names, make_key_error

from ._core.colors import get_label_colors
from ._core.inputs import Selection, check_categories, get_levels, read_derived, read_groups
from ._core.legends import add_legend, make_patch_handles
from ._core.palette import FOREGROUND_COLOR
from ._core.panels import LINE_HEIGHT, AxesLike, Panels, PlotResult, get_axes_size, get_font_scale
from ._core.text import escape_and_wrap, separate_coordinates, set_column_labels, set_panel_title

_BAR_WIDTH = 0.05  # a class's bar, as a fraction of the width


@public_function
def xdec_expression(
    data: Data,
    key: str,
    genes: str | Sequence[str],
    *,
    components: Selection = None,
    ncols: int | None = None,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot cell-type-specific expression from :func:`~cytostate.tl.xdec_expression` as bars with one standard error.

    Groups of samples are drawn side by side. A cross marks a cell type that could not be estimated in a group.

    Parameters
    ----------
    key
        The deconvolution, or the expression result's own key.
    genes
        The genes, for a panel each.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> bulk, cells = cs.datasets.bulk_mixtures()
    >>> cs.tl.xdec(bulk, reference=cells, reference_key="cell_type")
    >>> cs.tl.xdec_expression(bulk, "xdec")
    >>> figure = cs.pl.xdec_expression(bulk, "xdec", bulk.var_names[:2])
    """
    container = Container(data, mod)
    entry = read_derived(container, key, "xdec_expression")
    table, groupby = entry["table"], as_names(entry["params"]["groupby"])
    estimated_genes = pd.Index(table["gene"].unique()).astype(str)
    indices = find_genes(requested := as_names(genes), estimated_genes)
    if (indices < 0).any():
        raise make_key_error(requested[indices.argmin()], "the genes that were estimated", estimated_genes)
    names, groups = get_levels(entry["groups"]["component"], components), get_levels(entry["groups"]["group"])
    if groupby:
        colors: list = get_label_colors(container, groupby[0] if len(groupby) == 1 else None, groups)
    else:
        colors = [get_label_colors(container, entry["params"]["key"], names)]
    width = 0.8 / len(groups)
    panels = Panels(ax, len(indices), (max(1.4, len(names) * max(0.28, 0.1 * len(groups))), 1.7), ncols=ncols)
    for panel, gene in zip(panels.axes, estimated_genes[indices], strict=True):
        rows = table[table["gene"] == gene].astype({"group": str, "component": str})
        for i, (group, color) in enumerate(zip(groups, colors, strict=True)):
            group_rows = rows[rows["group"] == group].set_index("component").reindex(names)
            x, absent = np.arange(len(names)) - 0.4 + (i + 0.5) * width, group_rows["mean"].isna().to_numpy()
            panel.bar(
                x,
                group_rows["mean"],
                width,
                yerr=group_rows["se"],
                color=color,
                error_kw={"ecolor": FOREGROUND_COLOR, "elinewidth": 0.8},
            )
            panel.plot(
                x[absent],
                np.zeros(absent.sum()),
                "x",
                color=FOREGROUND_COLOR,
                ms=3,
                mew=0.7,
                clip_on=False,
                in_layout=False,
            )
        panel.set_ylim(bottom=0)
        set_column_labels(panel, names)
        set_panel_title(panel, gene)
    panels.set_outer_labels(y="Expression")
    if groupby:
        add_legend(panels.ax, make_patch_handles(groups, colors), ", ".join(groupby))
    return panels.finish_plot(show)


@public_function
def flow(
    data: Data,
    left: str,
    right: str,
    *,
    mod: str | None = None,
    mask_obs: Mask = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Draw an alluvial (Sankey) diagram between two classifications of the observations.

    Observations without a label on either side are left out. The right side is ordered so that few ribbons cross.

    Parameters
    ----------
    left
        A column of `.obs`, which also gives the ribbons their colours.
    right
        Another column, such as the one that :func:`~cytostate.tl.assign` writes.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> ax = cs.pl.flow(cs.datasets.tissue(1000), "true_lineage", "true_state")
    """
    container = Container(data, mod)
    mask = container.get_obs_mask(mask_obs)
    for name in (left, right):
        mask &= container.get_column(name).notna().to_numpy()
    (sources, colors), (targets, _) = (read_groups(container, name, mask) for name in (left, right))
    check_categories(left, len(sources))
    check_categories(right, len(targets))
    pairs = sources.codes * len(targets) + targets.codes
    counts = np.bincount(pairs, minlength=len(sources) * len(targets)).reshape(len(sources), -1)
    order = np.argsort(np.arange(len(sources)) @ counts / counts.sum(axis=0), kind="stable")
    counts = counts[:, order]

    panels = Panels(ax, size=(2.4, max(3.0, 1.1 * LINE_HEIGHT * max(counts.shape))))
    starts, heights = _draw_classes(panels.ax, 0, sources.labels, counts.sum(axis=1), colors)
    ends, _ = _draw_classes(panels.ax, 1, [targets.labels[i] for i in order], counts.sum(axis=0), "#555555")
    widths = counts * heights.sum() / counts.sum()
    starts, ends = starts[:, None] + widths.cumsum(axis=1) - widths, ends + widths.cumsum(axis=0) - widths
    x = np.linspace(0, 1, 40)
    for i, j in np.argwhere(counts):
        edge = starts[i, j] + (ends[i, j] - starts[i, j]) * x**2 * (3 - 2 * x)
        panels.ax.fill_between(x, edge, edge + widths[i, j], color=colors[i], alpha=0.55, linewidth=0)
    panels.ax.set_xticks(
        [-_BAR_WIDTH / 2, 1 + _BAR_WIDTH / 2],
        [escape_and_wrap(left, 20), escape_and_wrap(right, 20)],
        fontsize="medium",
    )
    panels.ax.set(xlim=(-_BAR_WIDTH, 1 + _BAR_WIDTH), ylim=(1, 0), yticks=[])
    panels.ax.tick_params(length=0, pad=8, labeltop=True, labelbottom=False)
    panels.ax.spines[:].set_visible(False)
    return panels.finish_plot(show)


def _draw_classes(
    ax: Axes, side: int, names: Sequence[str], sizes: Array, colors: str | list[str]
) -> tuple[Array, Array]:
    """Draw the bars and labels of one side, and return the tops and heights of the bars."""
    heights, gap = 0.85 * sizes / sizes.sum(), 0.15 / max(len(sizes) - 1, 1)
    tops = np.cumsum(heights + gap) - heights - gap
    ax.bar(side, heights, _BAR_WIDTH if side else -_BAR_WIDTH, tops, align="edge", color=colors)
    middles, edge, sign = tops + heights / 2, side + (2 * side - 1) * _BAR_WIDTH, 2 * side - 1
    label_coordinates = separate_coordinates(middles, 0.8 * LINE_HEIGHT * get_font_scale() / get_axes_size(ax)[1])
    for name, size, middle, label_y in zip(names, sizes, middles, label_coordinates, strict=True):
        ax.plot([edge, edge + sign * 0.06], [middle, label_y], color=FOREGROUND_COLOR, linewidth=0.4, clip_on=False)
        ax.text(
            edge + sign * 0.08,
            label_y,
            escape_and_wrap(f"{name} ({size:,})"),
            ha="left" if side else "right",
            va="center",
            size="small",
        )
    return tops, heights
