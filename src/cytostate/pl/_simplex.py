"""Ternary and polygon plots of weights that sum to 1."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Polygon

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import correlate_columns
from cytostate._results.store import read_result

from ._core.colors import color_by_category
from ._core.inputs import Selection, Weights, read_coloring, read_weights
from ._core.legends import add_colorbar, add_legend, make_point_handle
from ._core.palette import BLUE, FOREGROUND_COLOR, GREY, LIGHT_GREY
from ._core.panels import AxesLike, Panels, PlotResult
from ._core.points import choose_point_size, draw_points, format_map_axes
from ._core.text import escape_and_wrap, get_max_length

_MIN_TOTAL_WEIGHT = 0.05  # in the selected components; below it, the renormalized weights are noise
_MAX_HORIZONTAL_LABELS = 10  # with more vertices, the labels are radial


@public_function
def simplex(
    data: Data,
    key: str,
    components: Selection = None,
    *,
    color: str | None = None,
    density: bool = False,
    projected: "Data | None" = None,
    size: float | None = None,
    cmap: Any = None,
    vmin: float | None = None,
    vmax: float | None = None,
    mod: str | None = None,
    projected_mod: str | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    mask_obs: Mask = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot affinities or proportions in barycentric coordinates: a ternary plot for three components, else a polygon.

    In a triangle the coordinates determine the weights, and the grid marks steps of 0.2. In a polygon, different
    mixtures can have the same coordinates; correlated components get adjacent vertices, which makes that rarer.

    Parameters
    ----------
    key
        A result whose weights sum to 1, or that of :func:`~cytostate.tl.simplex_map`.
    components
        Three or more, in the order of the vertices. Their weights are rescaled to sum to 1, and observations with
        less than 5% in them are left out.
    density
        Count the observations in hexagons, in place of points.
    projected
        Observations that :func:`~cytostate.tl.project` mapped to the same model. They are drawn as diamonds over
        the training data, which turn grey, and `color` is then read from them.
    projected_mod
        The modality of `projected`.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> bulk, cells = cs.datasets.bulk_mixtures()
    >>> cs.tl.xdec(bulk, reference=cells, reference_key="cell_type")
    >>> ax = cs.pl.simplex(bulk, "xdec", ["Type_1", "Type_2", "Type_3"], color="Type_4")
    """
    if density and color is not None and projected is None:
        raise InputError("density=True colours by the number of observations. Leave out color, or density.")
    container = Container(data, mod)
    weights = _read_simplex_weights(container, key, components)
    order = _order_by_correlation(weights.values) if components is None else np.arange(len(weights.names))
    names = [weights.names[i] for i in order]
    angles = np.pi / 2 + 2 * np.pi * np.arange(len(names)) / len(names)
    vertices = np.column_stack([np.cos(angles), np.sin(angles)])
    xy, mask = _compute_barycentric_coordinates(weights.values[:, order], vertices)
    mask &= container.get_obs_mask(mask_obs)
    foreground, foreground_xy, foreground_mask = container, xy, mask
    if projected is not None:
        foreground = Container(projected, projected_mod)
        if _get_fit_id(foreground, key) != _get_fit_id(container, key):
            raise InputError(f"projected contains another fit under {key!r}. Run cs.tl.project(projected, data, key).")
        # Components may have been renamed in one object only; a simplex map's vertices are selected by name.
        entry = container.adata.uns[key]
        selection = [entry["names"].tolist().index(name) for name in names] if "fit_id" in entry else names
        foreground_xy, foreground_mask = _compute_barycentric_coordinates(
            read_weights(foreground, key, selection).values, vertices
        )
    coloring = color_by_category("", np.zeros(len(foreground_xy)), [""], [BLUE])
    if color is not None:
        coloring = read_coloring(
            foreground, color, layer=layer, gene_symbols=gene_symbols, cmap=cmap, vmin=vmin, vmax=vmax
        )

    side = (3.0 if len(names) == 3 else max(3.6, 0.1 * len(names))) + 0.025 * get_max_length(names)
    panels = Panels(ax, size=(side, side))
    _draw_frame(panels.ax, vertices, names)
    if density:
        _draw_density(panels.ax, xy[mask], "Greys" if projected is not None else cmap, has_colorbar=projected is None)
    elif projected is not None:
        draw_points(panels.ax, xy[mask], None, size)
    if projected is not None:
        area = 1.3 * choose_point_size(panels.ax, foreground_mask.sum()) if size is None else size
        style: dict[str, Any] = {"marker": "D", "edgecolors": "white", "linewidths": 0.4 if area > 10 else 0}
        draw_points(panels.ax, foreground_xy[foreground_mask], coloring[foreground_mask], area, **style)
    elif not density:
        draw_points(panels.ax, xy[mask], coloring[mask], size)
    if color is not None:
        coloring[foreground_mask].add_legend_or_colorbar(panels.ax)
    elif projected is not None:
        add_legend(panels.ax, [("Training", make_point_handle(GREY)), ("Projected", make_point_handle(BLUE, "D"))])
    _label_vertices(panels.ax, vertices, names)
    return panels.finish_plot(show)


def _read_simplex_weights(container: Container, key: str, components: Selection) -> Weights:
    weights = read_weights(container, key, components)
    if weights.kind != "simplex":
        raise InputError(f"The weights of {key!r} do not sum to 1, so they are not on a simplex. Use cs.pl.scatter.")
    if len(weights.names) < 3:
        raise InputError(f"A simplex needs 3 components, not {len(weights.names)}. Use cs.pl.distribution.")
    return weights


def _get_fit_id(container: Container, key: str) -> str | None:
    entry = read_result(container, key, made_by="cs.tl.project")
    return entry.get("fit_id", entry.get("source_fit_id"))


def _order_by_correlation(values: Array) -> Array:
    from scipy.cluster.hierarchy import leaves_list, linkage

    if values.shape[1] == 3:
        return np.arange(3)
    sample = values[~np.isnan(values[:, 0])]
    sample = sample[:: max(1, len(sample) // 20_000)]
    distances = 1 - correlate_columns(sample, sample)[np.triu_indices(values.shape[1], 1)]
    order = leaves_list(linkage(distances, "average", optimal_ordering=True))
    return np.roll(order, -order.argmin())


def _compute_barycentric_coordinates(values: Array, vertices: Array) -> tuple[Array, Array]:
    """Return the coordinates, (n_obs, 2), and the mask of observations with enough total weight."""
    total = values.sum(axis=1)
    return values @ vertices / np.maximum(total, _MIN_TOTAL_WEIGHT)[:, None], total >= _MIN_TOTAL_WEIGHT


def _draw_frame(ax: Axes, vertices: Array, names: Sequence[str]) -> None:
    ax.add_patch(Polygon(vertices, fill=False, edgecolor=FOREGROUND_COLOR, linewidth=0.8, zorder=0.6))
    if len(names) == 3:
        for rotation in range(3):
            apex, left, right = np.roll(vertices, -rotation, axis=0)
            outwards = (right - left) / np.linalg.norm(right - left)
            for weight in (0.2, 0.4, 0.6, 0.8):
                ends = weight * apex + (1 - weight) * np.array([left, right])
                ax.plot(*ends.T, color=LIGHT_GREY, linewidth=0.6, zorder=0.5)
                ax.plot(*np.transpose([ends[1], ends[1] + 0.04 * outwards]), color=FOREGROUND_COLOR, linewidth=0.6)
                x, y = ends[1] + 0.13 * outwards
                ax.text(x, y, f"{weight:g}", ha="center", va="center", fontsize="x-small", color="#666666")
    format_map_axes(ax)


def _label_vertices(ax: Axes, vertices: Array, names: Sequence[str]) -> None:
    """Label the vertices, and expand the axis limits to contain the labels."""
    texts = []
    for (x, y), name in zip(vertices, names, strict=True):
        if len(names) > _MAX_HORIZONTAL_LABELS:
            rotation = np.degrees(np.arctan2(y, x)) + 180 * (x < -1e-6)
            style = {
                "rotation": rotation,
                "rotation_mode": "anchor",
                "ha": "right" if x < -1e-6 else "left",
                "va": "center",
            }
            label = escape_and_wrap(name)
        else:
            side = abs(x) > 0.3 and len(names) > 3
            style = {"ha": ("left" if x > 0 else "right") if side else "center"}
            style |= {"va": "center" if side and abs(y) < 0.5 else "bottom" if y > 0 else "top"}
            label = escape_and_wrap(name, 16 if side else 22)
        shift = (5 * x, 5 * y) if len(names) > 3 else (0, 5 if y > 0 else -17)
        texts.append(ax.annotate(label, (x, y), shift, textcoords="offset points", fontsize="small", **style))
    for _ in range(4):  # text keeps its size while the polygon shrinks
        ax.apply_aspect()
        for text in texts:
            ax.update_datalim(ax.transData.inverted().transform(text.get_window_extent().get_points()))
        ax.margins(0.01)
        ax.autoscale_view()


def _draw_density(ax: Axes, xy: Array, cmap: Any, *, has_colorbar: bool) -> None:
    n_hexagons = int(np.clip(np.sqrt(len(xy)), 20, 70))
    shape = (n_hexagons, round(n_hexagons / np.sqrt(3)))
    hexagons = ax.hexbin(*xy.T, gridsize=shape, extent=(-1, 1, -1, 1), mincnt=1, cmap=cmap or "viridis", linewidths=0.1)
    hexagons.set_clim(0 if not has_colorbar else 1, max(2, np.quantile(np.asarray(hexagons.get_array()), 0.98)))
    if has_colorbar:
        add_colorbar(ax, hexagons, "Observations", hexagons.get_array())
