"""Scatter plots of weights, labels and genes on an embedding or on spatial coordinates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.offsetbox import AnchoredOffsetbox, AuxTransformBox, TextArea, VPacker

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._domain.coordinates import UNKNOWN_UNIT, read_coordinates
from cytostate._numerics.blocks import Array

from ._core.colors import Coloring
from ._core.inputs import Selection, read_basis, read_colorings, resolve_selection
from ._core.palette import FOREGROUND_COLOR
from ._core.panels import AxesLike, Panels, PlotResult, get_axes_size
from ._core.points import draw_points, format_map_axes
from ._core.text import escape_and_wrap, set_panel_title


@public_function
def embedding(
    data: Data,
    key: str | Sequence[str],
    components: Selection = None,
    *,
    basis: str | None = None,
    size: float | None = None,
    cmap: Any = None,
    vmin: float | None = None,
    vmax: float | None = None,
    ncols: int | None = None,
    mod: str | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    mask_obs: Mask = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot an embedding, such as UMAP, coloured by component weights, `.obs` columns or genes.

    Points are drawn in a shuffled order, so the colour of a region is that of its typical cell. Cells excluded from
    a fit are grey.

    Parameters
    ----------
    key
        A component result, for a panel per component; or names of columns, components and genes, for a panel each.
        Write ``"obs:aanet"`` for the labels that share a result's name.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 4)
    >>> figure = cs.pl.embedding(cells, "titan")
    >>> ax = cs.pl.embedding(cells, "cell_type")
    """
    container = Container(data, mod)
    xy, name = read_basis(container, basis)
    options = {"layer": layer, "gene_symbols": gene_symbols, "cmap": cmap, "vmin": vmin, "vmax": vmax}
    colorings = read_colorings(container, key, components, **options)
    rows = slice(None) if mask_obs is None else container.get_obs_mask(mask_obs)
    panels = Panels(ax, len(colorings), _choose_panel_size(len(colorings)), ncols=ncols)
    for panel, coloring in zip(panels.axes, colorings, strict=True):
        draw_map(panel, xy[rows], coloring[rows], size)
    label_basis(panels.axes[(panels.nrows - 1) * panels.ncols], name)
    return panels.finish_plot(show)


@public_function
def spatial(
    data: Data,
    key: str | Sequence[str],
    components: Selection = None,
    *,
    samples: Selection = None,
    image: bool = True,
    size: float | None = None,
    cmap: Any = None,
    vmin: float | None = None,
    vmax: float | None = None,
    ncols: int | None = None,
    sample_key: str | None = None,
    spatial_key: str = "spatial",
    mod: str | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    mask_obs: Mask = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot spatial coordinates coloured by component weights, `.obs` columns or genes, with a panel per sample.

    The y axis points down, as in the image. Samples share a colour scale. The scale bar shows the unit, if known.

    Parameters
    ----------
    key
        A component result, for a panel per component; or names of columns (such as `"mpi"`), components and genes.
    image
        Draw the section's image beneath, if `.uns["spatial"]` holds one as scanpy and squidpy store it.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> figure = cs.pl.spatial(cs.datasets.tissue(1000), "true_lineage")
    """
    container = Container(data, mod)
    options = {"layer": layer, "gene_symbols": gene_symbols, "cmap": cmap, "vmin": vmin, "vmax": vmax}
    mask = container.get_obs_mask(mask_obs)
    colorings = [coloring[mask] for coloring in read_colorings(container, key, components, **options)]
    tissue = read_coordinates(container, mask, sample_key, spatial_key)
    labels, members = tissue.samples.labels, tissue.samples.get_member_indices()
    selected = resolve_selection(labels, samples, "the samples")
    pairs = [(coloring, sample) for coloring in colorings for sample in selected]
    if ncols is None and len(colorings) > 1 and len(selected) > 1:
        ncols = len(selected)
    panels = Panels(ax, len(pairs), _choose_panel_size(len(pairs)), ncols=ncols)
    for i, (panel, (coloring, sample)) in enumerate(zip(panels.axes, pairs, strict=True)):
        xy = tissue.points[members[sample]]
        draw_points(panel, xy, coloring[members[sample]], size or choose_spot_size(panel, xy))
        format_map_axes(panel)
        if image:
            _draw_image(panel, container, labels[sample] if len(labels) > 1 else None)
        panel.yaxis.set_inverted(True)
        set_panel_title(panel, coloring.name if len(labels) == 1 else labels[sample])
        if i % len(selected) == min(len(selected), panels.ncols) - 1:
            coloring.add_legend_or_colorbar(panel, coloring.unit if len(labels) == 1 else None)
        _draw_scale_bar(panel, np.ptp(xy, axis=0).max(), tissue.origin["unit"] or UNKNOWN_UNIT)
    return panels.finish_plot(show)


def draw_map(ax: Axes, xy: Array, coloring: Coloring, size: float | None = None) -> None:
    """Draw one panel of an embedding, with its title and its legend or colorbar."""
    draw_points(ax, xy, coloring, size)
    format_map_axes(ax)
    set_panel_title(ax, coloring.name)
    coloring.add_legend_or_colorbar(ax, coloring.unit)


def label_basis(ax: Axes, name: str) -> None:
    """Label the axes with the name of the embedding, at the lower left."""
    ax.set_xlabel(escape_and_wrap(f"{name} 1"), loc="left", fontsize="small", labelpad=1)
    ax.set_ylabel(escape_and_wrap(f"{name} 2"), loc="bottom", fontsize="small", labelpad=1)


def choose_spot_size(ax: Axes, xy: Array) -> float:
    """Return the marker area at which uniformly distributed points almost touch."""
    sides = np.ptp(xy, axis=0)
    fill = sides.min() / sides.max() if sides.max() > 0 else 1.0
    return float(np.clip(0.55 * fill * (72 * get_axes_size(ax).min()) ** 2 / len(xy), 0.3, 60))


def _choose_panel_size(n: int) -> tuple[float, float]:
    side = 3.2 if n == 1 else 2.1 if n <= 12 else 1.5
    return side, side


def _draw_image(ax: Axes, container: Container, sample: str | None) -> None:
    libraries = container.adata.uns.get("spatial", {})
    library = next(iter(libraries.values())) if sample is None and len(libraries) == 1 else libraries.get(sample)
    for resolution in ("hires", "lowres") if isinstance(library, dict) else ():
        pixels = library.get("images", {}).get(resolution)
        scale = library.get("scalefactors", {}).get(f"tissue_{resolution}_scalef")
        if pixels is not None and scale is not None:
            data_limits = ax.dataLim.frozen()
            artist = ax.imshow(pixels, extent=(0, pixels.shape[1] / scale, pixels.shape[0] / scale, 0), zorder=0)
            artist.sticky_edges.x.clear()
            artist.sticky_edges.y.clear()
            ax.dataLim.set(data_limits)
            ax.autoscale()
            return


def _draw_scale_bar(ax: Axes, extent: float, unit: str) -> None:
    if extent == 0:
        return
    power = 10 ** np.floor(np.log10(extent / 4))
    length = max(step * power for step in (1, 2, 5) if step * power <= extent / 4)
    bar = AuxTransformBox(ax.transData)
    bar.add_artist(Line2D([0, length], [0, 0], color=FOREGROUND_COLOR, linewidth=2, solid_capstyle="butt"))
    label = TextArea(f"{length:g} {unit}", textprops={"fontsize": "x-small"})
    box = VPacker(children=[bar, label], align="center", pad=0, sep=3)
    placement: dict[str, Any] = {"bbox_to_anchor": (0.97, 0), "bbox_transform": ax.transAxes}
    ax.add_artist(AnchoredOffsetbox("upper right", child=box, pad=0, borderpad=0.1, frameon=False, **placement))
