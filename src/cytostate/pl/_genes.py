"""Plots of the top genes and enriched gene sets of components."""

import numpy as np

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import find_top_rows
from cytostate._results.components import Components, read_components, require_genes
from cytostate._validation import check_count

from ._core.colors import color_by_value, get_label_colors
from ._core.inputs import Selection, get_levels, read_derived, resolve_selection
from ._core.legends import add_legend, make_point_handle
from ._core.palette import GREY
from ._core.panels import LINE_HEIGHT, AxesLike, Panels, PlotResult
from ._core.text import set_column_labels, set_panel_title, set_row_labels


@public_function
def top_genes(
    data: Data,
    key: str,
    n: int = 10,
    *,
    components: Selection = None,
    ncols: int | None = None,
    mod: str | None = None,
    gene_symbols: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the top genes of each component as bars of their ranking scores.

    Parameters
    ----------
    n
        The number of genes for each component.
    gene_symbols
        The column of `.var` whose names are shown, in place of `.var_names`.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 4)
    >>> figure = cs.pl.top_genes(cells, "titan")
    """
    container = Container(data, mod)
    result = require_genes(read_components(container, key), key)
    selected = resolve_selection(result.names, components, "the components")
    top_indices = find_top_genes(result, check_count("n", n, maximum=200))
    genes, colors = container.get_symbols(result.genes, gene_symbols), get_label_colors(container, key, result.names)
    n_rows = max(1, *map(len, top_indices))
    panels = Panels(ax, len(selected), (1.25, max(0.5, 0.8 * LINE_HEIGHT * n_rows)), ncols=ncols)
    for panel, i in zip(panels.axes, selected, strict=True):
        panel.barh(range(len(top_indices[i])), result.scores[top_indices[i], i], 0.75, color=colors[i])
        set_row_labels(panel, [*genes[top_indices[i]], *[""] * (n_rows - len(top_indices[i]))], italic=True)
        panel.locator_params(axis="x", nbins=2)
        set_panel_title(panel, result.names[i])
    panels.set_outer_labels(x="Gene score")
    return panels.finish_plot(show)


def find_top_genes(result: Components, n: int) -> list[Array]:
    """Return the indices of each component's top `n` genes, without those whose score is 0."""
    return [
        top[scores[top] != 0] for top, scores in zip(find_top_rows(result.scores, n).T, result.scores.T, strict=True)
    ]


@public_function
def enrichment(
    data: Data,
    key: str,
    n: int = 3,
    *,
    components: Selection = None,
    max_fdr: float = 0.05,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the gene set enrichment of :func:`~cytostate.tl.enrich` as a dot plot.

    A dot's area is the number of shared genes (for GSEA, of the leading edge), and its colour the significance.

    Parameters
    ----------
    key
        The component result, or the key of the enrichment result.
    n
        The number of top gene sets per component.
    max_fdr
        Draw only pairs with at most this false discovery rate.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 6)
    >>> cs.tl.enrich(cells, "titan", {"cytotoxic": ["NKG7", "GNLY", "GZMB", "GZMA", "PRF1", "CST7"]})
    >>> ax = cs.pl.enrichment(cells, "titan")
    """
    table = read_derived(Container(data, mod), key, "enrich")["table"].astype({"component": str, "gene_set": str})
    names = get_levels(table["component"], components)
    if "leading_edge" in table:
        table = table[table["es"] > 0].assign(overlap=lambda rows: rows["leading_edge"].str.count(",") + 1)
    table = table[table["component"].isin(names) & (table["overlap"] > 0)]
    hits = table[table["fdr"] <= max_fdr]
    if hits.empty:
        raise InputError(
            f"No gene set has an FDR of at most {max_fdr}; the minimum is {table['fdr'].min():.2g}. Raise max_fdr."
        )
    hits = hits.assign(x=hits["component"].map(names.index)).sort_values(["x", "pvalue"], kind="stable")
    sets = get_levels(hits.groupby("x").head(check_count("n", n))["gene_set"])
    hits = hits[hits["gene_set"].isin(sets)]

    panels = Panels(ax, size=(max(1.0, 0.26 * len(names)), max(2.2, 1.05 * LINE_HEIGHT * len(sets))))
    significance = color_by_value(
        "\N{MINUS SIGN}log10 FDR", -np.log10(np.maximum(hits["fdr"].to_numpy(), 1e-300)), vmin=0
    )
    max_overlap = int(hits["overlap"].max())
    area = 130 / max_overlap
    rows = hits["gene_set"].map(sets.index)
    panels.ax.scatter(
        hits["x"],
        rows,
        area * hits["overlap"],
        significance.values,
        cmap=significance.cmap,
        norm=significance.norm,
        lw=0,
    )
    set_row_labels(panels.ax, sets)
    set_column_labels(panels.ax, names)
    panels.ax.grid(True, color="#eeeeee", linewidth=0.6)
    panels.ax.set_axisbelow(True)
    counts = sorted({max(1, max_overlap // 4), max(1, max_overlap // 2), max_overlap})
    add_legend(panels.ax, [(count, make_point_handle(GREY, ms=np.sqrt(area * count))) for count in counts], "Genes")
    significance.add_legend_or_colorbar(panels.ax)
    return panels.finish_plot(show)
