"""Plots of archetypes on an embedding, and DREVI conditional densities."""

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._numerics.blocks import Array
from cytostate._results.components import read_components
from cytostate._results.store import read_result
from cytostate._validation import check_count

from ._core.colors import color_by_category, get_label_colors
from ._core.inputs import Selection, get_levels, read_basis, read_coloring, read_derived, resolve_basis_key
from ._core.legends import add_colorbar, add_legend, make_point_handle
from ._core.palette import FOREGROUND_COLOR
from ._core.panels import AxesLike, Panels, PlotResult
from ._core.points import draw_points, format_map_axes
from ._core.text import set_axis_labels, set_panel_title
from ._maps import label_basis

_MAX_REPRESENTATIVE_CELLS = 15


@public_function
def archetypes(
    data: Data,
    key: str = "aanet",
    *,
    basis: str | None = None,
    color: str | None = None,
    size: float | None = None,
    mod: str | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the numbered archetypes on an embedding of the cells.

    In the input embedding of the fit, archetypes are drawn at their coordinates. In any other, such as a UMAP, each
    is drawn at the medoid of the 15 cells with the highest affinity to it.

    Parameters
    ----------
    color
        The column of `.obs`, component or gene to colour by. By default, the archetype to which a cell is committed.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.curved_simplex(300, 3)
    >>> cs.tl.aanet(cells, 3, model="linear")
    >>> ax = cs.pl.archetypes(cells)
    """
    container = Container(data, mod)
    result, entry = read_components(container, key, "aanet"), read_result(container, key)
    basis = resolve_basis_key(container, basis, fallback=f"{key}_pca")
    xy, name = read_basis(container, basis)
    if entry.get("input") == f".obsm[{basis!r}]" and "archetypes" in entry:
        coordinates = entry["archetypes"][:, :2]
    else:
        coordinates = np.array([_find_medoid(xy[result.mask], affinity) for affinity in result.weights.T])
    labels = result.assign_labels(entry.get("assign_threshold"))
    colors = get_label_colors(container, key, labels.categories)
    coloring = color_by_category("", labels.codes, labels.categories, colors)
    if color is not None:
        coloring = read_coloring(container, color, layer=layer, gene_symbols=gene_symbols)

    panels = Panels(ax, size=(3.2, 3.2))
    draw_points(panels.ax, xy, coloring, size)
    edge_colors = colors[: len(coordinates)] if color is None else FOREGROUND_COLOR
    panels.ax.scatter(
        coordinates[:, 0],
        coordinates[:, 1],
        150,
        "white",
        edgecolors=edge_colors,
        linewidths=1.5,
        zorder=3,
        clip_on=False,
    )
    for number, (x, y) in enumerate(coordinates, 1):
        panels.ax.text(x, y, str(number), ha="center", va="center_baseline", fontsize="small", weight="bold")
    format_map_axes(panels.ax)
    panels.ax.margins(0.05)
    label_basis(panels.ax, name)
    numbered = [f"{number}: {label}" for number, label in enumerate(result.names, 1)]
    if color is None:
        add_legend(
            panels.ax,
            list(zip([*numbered, *labels.categories[len(numbered) :]], map(make_point_handle, colors), strict=True)),
        )
    else:
        coloring.add_legend_or_colorbar(panels.ax)
    return panels.finish_plot(show)


@public_function
def drevi(
    data: Data,
    key: str = "dremi",
    y: Selection = None,
    *,
    n: int = 12,
    cmap: str = "magma",
    ncols: int | None = None,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the conditional density of `y` given `x` (DREVI) for the pairs that :func:`~cytostate.tl.dremi` measured.

    Each column of a panel is divided by its maximum, so that rare values of `x` remain visible. The title gives the
    mean of the null distribution and no p-value, which would be too small for smoothed values.

    Parameters
    ----------
    y
        Draw only the pairs with these `y`.
    n
        The maximum number of pairs to draw, in descending order of DREMI.
    cmap
        The colour map.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tissue(500)
    >>> cs.tl.dremi(cells, "Ki67", "PCNA")
    >>> ax = cs.pl.drevi(cells)
    """
    entry = read_derived(Container(data, mod), key, "dremi")
    table = entry["table"].reset_index(drop=True)
    table = table[table["y"].isin(get_levels(table["y"], y))].nlargest(check_count("n", n), "dremi")
    panels = Panels(ax, len(table), (1.8, 1.8), ncols=ncols)
    for panel, (i, pair) in zip(panels.axes, table.iterrows(), strict=True):
        density = entry["drevi"][i] / np.maximum(entry["drevi"][i].max(axis=0), 1e-30)
        panel.imshow(density, cmap, origin="lower", extent=tuple(entry["extent"][i]), aspect="auto", vmin=0, vmax=1)
        null = f" (null {pair['null_mean']:.2f})" if "null_mean" in pair else ""
        set_panel_title(panel, "", f"DREMI = {pair['dremi']:.2f}{null}")
        set_axis_labels(panel, pair["x"], pair["y"])
    add_colorbar(panels.ax, ScalarMappable(Normalize(0, 1), cmap), "Relative density")
    return panels.finish_plot(show)


def _find_medoid(xy: Array, affinity: Array) -> Array:
    """Return the medoid of the cells of highest affinity; their mean could lie between clusters."""
    affinity = np.where(np.isfinite(xy).all(axis=1), affinity, -1)
    n = int(np.clip(np.count_nonzero(affinity > affinity.max() - 0.2), 1, _MAX_REPRESENTATIVE_CELLS))
    nearest = xy[np.argpartition(-affinity, n - 1)[:n]]
    return nearest[np.linalg.norm(nearest[:, None] - nearest, axis=2).sum(axis=1).argmin()]
