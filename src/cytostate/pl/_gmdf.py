"""Plots of program presence, of the members of meta-programs, and of the decoupling of two scores."""

import numpy as np
import pandas as pd
from matplotlib.patches import Rectangle

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._errors import InputError
from cytostate._numerics.statistics import build_membership_matrix
from cytostate._results.store import EXCLUDED, read_result

from ._core.colors import color_by_category, color_by_value, get_label_colors
from ._core.inputs import Selection, filter_rows, get_levels, resolve_derived_key
from ._core.legends import add_legend
from ._core.marks import compute_heatmap_size, draw_heatmap, draw_reference_lines
from ._core.palette import BLUE, FOREGROUND_COLOR, GREY, RED
from ._core.panels import AxesLike, Panels, PlotResult
from ._core.points import draw_points
from ._core.text import escape_and_wrap, set_panel_title

_MAX_MEMBERS = 2000  # more than the heat map has pixels


@public_function
def presence(
    data: Data, key: str = "gmdf", *, mod: str | None = None, ax: AxesLike = None, show: bool = False
) -> PlotResult:
    """Plot a heat map of the presence of each program in each dataset.

    For :func:`~cytostate.tl.gmdf` the colour is the mean correlation of the program's top genes in the dataset. For
    :func:`~cytostate.tl.meta_programs` it is the similarity of the sample's best component.

    Parameters
    ----------
    key
        A result of either tool.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.cohorts((200, 200), n_shared=2)
    >>> cs.tl.gmdf(cells, "cohort", n_shared=2, n_specific=2, n_runs=8)
    >>> ax = cs.pl.presence(cells)
    """
    entry = read_result(Container(data, mod), key, "gmdf", "meta_programs", made_by="cs.tl.gmdf")
    if "presence" in entry:
        table, across, measure, label = entry["presence"], "dataset", "correlation", "Correlation of top genes"
        scopes = [f" ({scope})" for scope in entry["programs"]["scope"]]
    elif "support" in entry:
        table = entry["support"].assign(present=lambda rows: rows.get("present", rows["n_members"] > 0), decided=True)
        across, measure, label, scopes = "sample", "similarity", "Similarity", [""] * len(entry["names"])
    else:
        raise InputError(f"{key!r} was projected, and presence is tested in the fit. Pass the object that was fitted.")
    names, columns = entry["names"].tolist(), get_levels(table[across])
    y, x = pd.Index(names).get_indexer(table["component"]), pd.Index(columns).get_indexer(table[across].astype(str))
    values = np.full((len(names), len(columns)), np.nan)
    values[y, x] = table[measure]

    width, height = compute_heatmap_size(*values.shape)
    panels = Panels(ax, size=(width, max(height, 1.5)))
    rows = [name + scope for name, scope in zip(names, scopes, strict=True)]
    draw_heatmap(panels.ax, color_by_value(label, values, "Blues", vmin=0), rows, columns)
    decided = table["decided"].to_numpy(dtype=bool)
    present = table["present"].to_numpy(dtype=bool) & decided
    entries = [
        ("Present", panels.ax.scatter(x[present], y[present], 26, "white", edgecolors=FOREGROUND_COLOR, linewidths=0.7))
    ]
    if not decided.all():
        entries.append(
            (
                "Undecided",
                panels.ax.scatter(x[~decided], y[~decided], 14, FOREGROUND_COLOR, marker="x", linewidths=0.7),
            )
        )
    add_legend(panels.ax, entries)
    panels.set_outer_labels(across.capitalize())
    return panels.finish_plot(show)


@public_function
def member_programs(
    data: Data, key: str = "meta_programs", *, mod: str | None = None, ax: AxesLike = None, show: bool = False
) -> PlotResult:
    """Plot a heat map of the Jaccard similarity between the per-tumour programs that make up the meta-programs.

    Each meta-program is an outlined block, with one row and column for its best member in each tumour. The colour is
    the Jaccard index of two members' top genes. Above 2,000 members, an evenly spaced subset is drawn.

    Parameters
    ----------
    key
        A result of :func:`~cytostate.tl.meta_programs`.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tumours(4)
    >>> cs.tl.meta_programs(cells, "tumour")
    >>> ax = cs.pl.member_programs(cells)
    """
    entry = read_result(Container(data, mod), key, "meta_programs", made_by="cs.tl.meta_programs")
    if len(entry.get("members", ())) < 2:
        raise InputError(
            f"{key!r} has fewer than 2 stored member programs; a projected result has none. "
            "Pass the object that was fitted, or run cs.tl.meta_programs again."
        )
    subset = slice(None, None, -(-len(entry["members"]) // _MAX_MEMBERS))
    genes = np.asarray(entry["member_genes"], dtype=object)[subset]
    codes, unique_genes = pd.factorize(genes.ravel())
    membership = build_membership_matrix(list(codes.reshape(genes.shape)), len(unique_genes))
    overlap = (membership @ membership.T).toarray()
    jaccard = overlap / (overlap.diagonal()[:, None] + overlap.diagonal() - overlap)
    vmax = np.quantile(jaccard[np.triu_indices(len(jaccard), 1)], 0.99) or 1

    panels = Panels(ax, size=(4.0, 4.0))
    draw_heatmap(panels.ax, color_by_value("Jaccard index", jaccard, "magma_r", 0, vmax), None, None)
    block_codes, names = pd.factorize(entry["members"]["component"].to_numpy(dtype=object)[subset])
    sizes = np.bincount(block_codes)
    starts = sizes.cumsum() - sizes - 0.5
    for start, size in zip(starts, sizes, strict=True):
        panels.ax.add_patch(Rectangle((start, start), size, size, fill=False, color=FOREGROUND_COLOR, linewidth=0.7))
    panels.ax.set_yticks(starts + sizes / 2, [escape_and_wrap(name, 30) for name in names])
    panels.ax.tick_params(axis="y", length=0)
    panels.set_outer_labels("Member programs")
    return panels.finish_plot(show)


@public_function
def decoupling(
    data: Data,
    key: str = "decouple",
    datasets: Selection = None,
    *,
    size: float | None = None,
    ncols: int | None = None,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the two scores of :func:`~cytostate.tl.decouple` as a scatter plot, with the LOWESS curve and the states.

    Parameters
    ----------
    datasets
        The datasets to draw, in a panel each. By default all.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.overall_expression(cells, {"T": ["CD3D", "CD3E", "CD2"], "killing": ["NKG7", "GZMA", "CST7"]})
    >>> cs.tl.decouple(cells, "T", "killing", labels=["other", "less", "typical", "more"])
    >>> ax = cs.pl.decoupling(cells)
    """
    container = Container(data, mod)
    column = resolve_derived_key(container, key, "decouple")
    entry = read_result(container, column)
    params = entry["params"]
    states = pd.Categorical(container.get_column(column))
    mask = states != EXCLUDED
    xy = container.get_embedding(f"{column}_scores", mask)
    defaults = dict(zip(params["labels"], [GREY, BLUE, "#d8c9a3", RED], strict=True))
    colors = get_label_colors(container, column, states.categories, defaults)
    coloring = color_by_category("", states.codes[mask], states.categories, colors)
    groups = container.get_groups(params["dataset_key"], mask)
    members = dict(zip(groups.labels, groups.get_member_indices(), strict=True))
    names = [name for name in get_levels(entry["table"]["dataset"], datasets) if name in members]
    panels = Panels(ax, len(names), (2.8, 2.8) if len(names) == 1 else (2.1, 2.1), ncols=ncols)
    for panel, name in zip(panels.axes, names, strict=True):
        draw_points(panel, xy[members[name]], coloring[members[name]], size)
        curve = filter_rows(entry["curve"], dataset=name)
        panel.plot(curve["x"], curve["y"], color=FOREGROUND_COLOR, linewidth=1.5)
        draw_reference_lines(panel, x=filter_rows(entry["table"], dataset=name)["x_cutoff"].item())
        set_panel_title(panel, "" if params["dataset_key"] is None else name)
    panels.set_outer_labels(escape_and_wrap(params["x"], 24), escape_and_wrap(params["y"], 24))
    coloring.add_legend_or_colorbar(panels.ax)
    return panels.finish_plot(show)
