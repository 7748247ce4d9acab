"""Plots of per-gene tests: the GSEA running sum and the volcano plot."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._data.gene_names import get_display_names
from cytostate._errors import InputError
from cytostate._methods.enrichment.gsea import compute_running_sum
from cytostate._numerics.blocks import Array
from cytostate._results.store import read_result
from cytostate._validation import check_count
from cytostate.tl._components.rankings import get_table_groups, is_upregulated

from ._core.colors import get_label_colors
from ._core.inputs import Selection, filter_rows, get_levels, read_derived
from ._core.marks import draw_reference_lines
from ._core.palette import GREY, LIGHT_GREY
from ._core.panels import AxesLike, Panels, PlotResult, get_axes_size, get_font_scale
from ._core.text import escape_and_wrap, format_pvalue, separate_coordinates, set_panel_title

_EFFECT_LABELS = {"log2_fold_change": "log2 fold change", "effect": "Effect", "rho": "Partial Spearman correlation"}
_LABEL_HEIGHT = 0.125  # inches


@public_function
def running_sum(
    data: Data,
    key: str,
    gene_set: str | None = None,
    *,
    components: Selection = None,
    ncols: int | None = None,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the GSEA running enrichment score along the gene ranking, in a panel per component.

    Ticks mark the genes of the set; those of the leading edge are coloured.

    Parameters
    ----------
    key
        The `key` passed to :func:`~cytostate.tl.enrich` with ``method="gsea"``, or the enrichment's own key.
    gene_set
        The name of the set. By default, the best set of each component.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.coexpression(cells, "NKG7")
    >>> cs.tl.enrich(cells, "coexpression", {"cytotoxic": ["GNLY", "GZMB", "GZMA", "PRF1", "CST7"]}, method="gsea")
    >>> ax = cs.pl.running_sum(cells, "coexpression", "cytotoxic")
    """
    container = Container(data, mod)
    entry = read_derived(container, key, "enrich")
    if "ranking" not in entry:
        raise InputError(f"The enrichment of {key!r} has no gene ranking. Run cs.tl.enrich with method='gsea'.")
    table = entry["table"]
    names, all_names = get_levels(table["component"], components), get_levels(table["component"])
    colors = dict(zip(all_names, get_label_colors(container, entry["params"]["key"], all_names), strict=True))
    if gene_set is not None:
        table = filter_rows(table, gene_set=get_levels(table["gene_set"], gene_set)[0])
    panels = Panels(ax, len(names), (2.6, 1.8), ncols=ncols)
    for panel, name in zip(panels.axes, names, strict=True):
        test = filter_rows(table, component=name).iloc[0]
        ranking = entry["ranking"][entry["ranking"]["component"] == name]
        hits = np.flatnonzero(ranking["gene"].isin(filter_rows(entry["members"], gene_set=test["gene_set"])["gene"]))
        scores = compute_running_sum(ranking["metric"].to_numpy(), hits)
        peak = scores.argmax() if test["es"] >= 0 else scores.argmin()
        panel.plot(np.append(0, scores), color=colors[name], linewidth=1.5)
        tick_colors = np.where(hits <= peak if test["es"] >= 0 else hits > peak, colors[name], GREY).tolist()
        panel.vlines(hits + 1, 0, 0.08, tick_colors, linewidth=0.5, transform=panel.get_xaxis_transform())
        panel.set_ylim(min(scores.min(), 0) - 0.15 * np.ptp(scores), max(scores.max(), 0) + 0.05 * np.ptp(scores))
        draw_reference_lines(panel, y=0)
        statistics = f"NES = {test['nes']:.2f}, {format_pvalue(test['fdr'], 'FDR')}"
        set_panel_title(panel, name, statistics if name == test["gene_set"] else f"{test['gene_set']}\n{statistics}")
    panels.set_outer_labels("Gene rank", "Enrichment score")
    return panels.finish_plot(show)


@public_function
def volcano(
    data: Data,
    key: str = "markers",
    *,
    groups: Selection = None,
    n_labels: int = 8,
    ncols: int | None = None,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Draw a volcano plot of differential expression, effect against significance, in a panel per group.

    The significantly up-regulated genes are coloured. The p-values of :func:`~cytostate.tl.markers` are one-sided;
    with two groups, each group's panel shows the markers of the other on its left.

    Parameters
    ----------
    key
        A result of :func:`~cytostate.tl.markers`, :func:`~cytostate.tl.archetype_markers` or
        :func:`~cytostate.tl.coexpression`.
    groups
        The groups or archetypes to draw. By default all.
    n_labels
        The number of most significant up-regulated genes to label.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tumours(4, 100)
    >>> cells.obs["active"] = cells.obsm["true_activity"]["all_1"] > 0.3
    >>> cs.tl.markers(cells, "active", sample_key="tumour")
    >>> ax = cs.pl.volcano(cells, "markers", groups="True")
    """
    container = Container(data, mod)
    entry = read_result(container, key, "markers", "archetype_markers", "coexpression", made_by="cs.tl.markers")
    check_count("n_labels", n_labels, minimum=0)
    table, labels = entry["table"], get_table_groups(entry["table"], key)
    # The fold change is NaN for scaled input.
    effect = next(name for name in (*_EFFECT_LABELS, "score") if name in table and table[name].notna().any())
    features = table["gene" if "gene" in table else "component"].astype(str)
    table = table.assign(feature=features, is_up=is_upregulated(table), is_down=False)
    all_names = get_levels(labels)
    color_key = entry["params"].get("groupby") or entry["params"].get("key")
    colors = dict(zip(all_names, get_label_colors(container, color_key, all_names), strict=True))
    names = get_levels(labels, groups)
    panels = Panels(ax, len(names), (2.6, 2.3), ncols=ncols)
    for panel, name in zip(panels.axes, names, strict=True):
        rows = table[labels == name]
        if "rival" in table and len(all_names) == 2:
            opposite = table[(labels != name) & (table[effect] > 0)]
            opposite = opposite.assign(**{effect: -opposite[effect]}, is_down=opposite["is_up"], is_up=False)
            rows = pd.concat([rows[rows[effect] >= 0], opposite])
        x, y = rows[effect].to_numpy(), -np.log10(np.maximum(rows["pvalue"].to_numpy(), 1e-300))
        is_up, is_down = rows["is_up"].to_numpy(), rows["is_down"].to_numpy()
        for mask, color in ((~is_up & ~is_down, LIGHT_GREY), (is_down, GREY), (is_up, colors[name])):
            panel.scatter(x[mask], y[mask], 7 if len(x) > 100 else 24, color, lw=0, rasterized=len(x) > 1000)
        draw_reference_lines(panel, x=0)
        order = np.lexsort((-x, -y))
        top = order[is_up[order]][:n_labels]
        texts = get_display_names(container.look_up_gene_identifiers(rows["feature"].to_numpy(dtype=object)[top]))
        _label_points(panel, x[top][::-1], y[top][::-1], texts[::-1], italic="gene" in table)
        set_panel_title(panel, name, f"{is_up.sum():,} significantly higher")
    panels.set_outer_labels(_EFFECT_LABELS.get(effect, "z-score"), "\N{MINUS SIGN}log10 P")
    return panels.finish_plot(show)


def _label_points(ax: Axes, x: Array, y: Array, texts: Array, *, italic: bool) -> None:
    """Label points, sorted by ascending `y`, in a column to the right of the axes, with leader lines."""
    if len(x) == 0:
        return
    low, high = ax.get_ylim()
    gap = _LABEL_HEIGHT * get_font_scale() / get_axes_size(ax)[1]
    for point, height, text in zip(
        np.c_[x, y], separate_coordinates((y - low) / (high - low), gap), texts, strict=True
    ):
        ax.annotate(
            escape_and_wrap(text),
            point,
            (1.03, height),
            textcoords="axes fraction",
            va="center",
            size="x-small",
            style="italic" if italic else "normal",
            arrowprops={"arrowstyle": "-", "color": GREY, "lw": 0.4, "relpos": (0, 0.5), "shrinkA": 0},
        )
