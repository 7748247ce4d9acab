"""Colocalization and ligand-receptor plots."""

import numpy as np

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._results.store import read_result
from cytostate._validation import check_count

from ._core.colors import color_by_value
from ._core.inputs import Selection, filter_rows, get_levels, read_derived
from ._core.legends import add_legend, make_point_handle
from ._core.marks import compute_heatmap_size, draw_heatmap, draw_reference_lines
from ._core.palette import FOREGROUND_COLOR, GREY, get_palette
from ._core.panels import LINE_HEIGHT, AxesLike, Panels, PlotResult
from ._core.text import set_axis_labels, set_panel_title, set_row_labels


@public_function
def colocalization(
    data: Data,
    key: str = "colocalization",
    *,
    max_fdr: float = 0.05,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the colocalization of each source with each target as a heat map, with a dot where it is significant.

    Parameters
    ----------
    key
        The `key_added` of :func:`~cytostate.tl.score_colocalization`.
    max_fdr
        The largest false discovery rate that gets a dot.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tissue(3000)
    >>> cs.tl.score_colocalization(cells, "true_state", "true_lineage")
    >>> ax = cs.pl.colocalization(cells)
    """
    entry = read_result(Container(data, mod), key, "score_colocalization", made_by="cs.tl.score_colocalization")
    rows, columns = (get_levels(entry["samples"][side]) for side in ("source", "target"))
    table = entry["table"].astype({"source": str, "target": str}).set_index(["source", "target"])
    effect, fdr = (table[name].unstack().reindex(index=rows, columns=columns).to_numpy() for name in ("effect", "fdr"))
    panels, limit = Panels(ax, 1, compute_heatmap_size(*effect.shape)), np.nanmax(np.abs(effect))
    draw_heatmap(panels.ax, color_by_value("Correlation", effect, "RdBu_r", -limit, limit), rows, columns)
    y, x = np.nonzero(fdr <= max_fdr)
    panels.ax.scatter(x, y, 16, "white", edgecolors=FOREGROUND_COLOR, linewidths=0.6)
    params = entry["params"]
    source, target = params["key"], params["other_key"]
    if params["other_mod"]:
        source, target = f"{mod or ''} {source}".strip(), f"{params['other_mod']} {target}"
    set_axis_labels(panels.ax, target, source)
    set_panel_title(panels.ax, "Colocalization", f"dots: FDR \N{LESS-THAN OR EQUAL TO} {max_fdr:g}")
    return panels.finish_plot(show)


@public_function
def ligand_receptors(
    data: Data,
    key: str,
    components: Selection = None,
    *,
    n_pairs: int = 8,
    max_fdr: float = 0.05,
    ncols: int | None = None,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the top ligand-receptor pairs of each component, coloured by the direction of signalling.

    Large points are means over the samples, and small grey points are single samples.

    Parameters
    ----------
    key
        The `key` passed to :func:`~cytostate.tl.rank_ligand_receptors`, or the result's own key.
    n_pairs
        The number of pairs in each panel.
    max_fdr
        Pairs with a larger false discovery rate get an open point.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs, pandas as pd
    >>> cells = cs.datasets.pbmc()
    >>> cells.obsm["spatial"] = cells.obsm["X_umap"]
    >>> pairs = pd.DataFrame({"ligand": ["LGALS1", "LTB"], "receptor": ["CD69", "CD37"]})
    >>> cs.tl.rank_ligand_receptors(cells, "cell_type", pairs=pairs)
    >>> ax = cs.pl.ligand_receptors(cells, "cell_type", "CD19+ B")
    """
    entry = read_derived(Container(data, mod), key, "rank_ligand_receptors")
    table, samples, n_pairs = entry["table"], entry["samples"], check_count("n_pairs", n_pairs)
    names, directions = get_levels(samples["component"], components), sorted(get_levels(table["direction"]))
    colors, pair_columns = dict(zip(directions, get_palette(len(directions)), strict=True)), ["ligand", "receptor"]
    panels = Panels(ax, len(names), (1.5, LINE_HEIGHT * n_pairs), ncols=ncols, sharex=True)
    has_replicates = samples["sample"].nunique() > 1
    for panel, name in zip(panels.axes, names, strict=True):
        top = filter_rows(table, component=name).head(n_pairs)
        top = top.assign(row=np.arange(len(top)))
        if has_replicates:
            replicates = top[["component", *pair_columns, "direction", "row"]].merge(samples)
            panel.scatter(replicates["effect"], replicates["row"], 6, GREY, linewidths=0)
        edges = [colors[direction] for direction in top["direction"]]
        faces = np.where(top["fdr"] <= max_fdr, edges, "white")
        panel.scatter(top["effect"], top["row"], 28, list(faces), edgecolors=edges, zorder=3)
        set_row_labels(
            panel, [" \N{RIGHTWARDS ARROW} ".join(pair) for pair in top[pair_columns].to_numpy()], italic=True
        )
        draw_reference_lines(panel, x=0)
        set_panel_title(panel, name)
    panels.set_outer_labels("Correlation")
    entries = [
        (direction.replace("->", "\N{RIGHTWARDS ARROW}"), make_point_handle(c)) for direction, c in colors.items()
    ]
    entries.append((f"FDR > {max_fdr:g}", make_point_handle(GREY, mfc="white", mew=1)))
    if has_replicates:
        entries.append(("One sample", make_point_handle(GREY, ms=3)))
    add_legend(panels.ax, entries)
    return panels.finish_plot(show)
