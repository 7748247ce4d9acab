"""A summary figure of a component result."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._data.gene_names import get_display_names
from cytostate._domain.coordinates import list_sample_columns
from cytostate._numerics.blocks import Array
from cytostate._results.components import COMMITMENT_THRESHOLD, Components, read_components
from cytostate._results.keys import get_error_key
from cytostate._results.store import expand_to_all_obs
from cytostate._validation import check_count
from cytostate.tl._components.enrich import select_best_gene_sets
from cytostate.tl._components.registry import get_component_method

from ._core.colors import get_label_colors
from ._core.inputs import (
    Names,
    get_default_basis,
    list_derived_keys,
    read_basis,
    read_colorings,
    read_groups,
)
from ._core.marks import draw_stacked_bars
from ._core.palette import FOREGROUND_COLOR
from ._core.panels import LINE_HEIGHT, Panels, get_font_scale, show_figure
from ._core.text import escape_and_wrap, get_max_length, set_column_labels, set_panel_title
from ._diagnostics import selection
from ._genes import find_top_genes
from ._groups import heatmap
from ._maps import choose_spot_size, draw_map
from ._simplex import simplex

_PANEL_SIZE = 2.4  # inches
_CAPTION_WIDTH = 30  # characters
_CAPTION_STYLES: list[dict[str, Any]] = [
    {"color": "#555555"},
    {"color": "#b2182b", "weight": "bold"},
    {"style": "italic"},
]
_MAX_SAMPLE_LABELS = 30
_MAX_FDR = 0.05


@public_function
def overview(
    data: Data,
    key: str,
    groupby: Names = None,
    *,
    basis: str | None = None,
    n_genes: int = 8,
    mod: str | None = None,
    gene_symbols: str | None = None,
    show: bool = False,
) -> Figure:
    """Plot a one-page summary of a component result.

    Each component gets a map of its weights, the fraction of observations in which it dominates, its top genes and,
    if they are stored, its scope, its best gene set from :func:`~cytostate.tl.enrich` and its flags from
    :func:`~cytostate.tl.annotate`. Below are the weights by group, the simplex if the weights lie on one, and the curve
    that chose the number of components, if there is one.

    A bulk deconvolution shows each sample's composition and residual, and histograms in place of the maps.

    Parameters
    ----------
    groupby
        Columns of `.obs` for the heatmap. By default it shows every observation.
    basis
        The embedding in `.obsm`. By default the tissue if it is one section, else a UMAP, t-SNE or PCA, else the
        principal components of the weights.
    n_genes
        The number of top genes to name.
    gene_symbols
        The column of `.var` whose names are shown, in place of `.var_names`. By default, Ensembl ids are shown as
        symbols where `.var` has them.

    Returns
    -------
    The figure.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 4)
    >>> figure = cs.pl.overview(cells, "titan", "cell_type")
    """
    container = Container(data, mod)
    result, entry = read_components(container, key), container.adata.uns[key]
    method, k = get_component_method(entry["method"]), len(result.names)
    xy, basis_name = _read_map_coordinates(container, result, basis)
    is_bulk = method.is_deconvolution and basis is None and basis_name != "tissue"
    captions = _format_captions(container, key, result, check_count("n_genes", n_genes, maximum=50), gene_symbols)
    groups, _ = read_groups(container, groupby, result.mask)

    bottom_plots, bottom_height = _plan_bottom_row(result, entry, groupby, groups.labels, is_bulk)
    widths = [plot_width for _, plot_width in bottom_plots]
    width = max(sum(widths), _PANEL_SIZE * max(np.ceil(np.sqrt(1.5 * k)), min(k, 4), 3 * is_bulk))
    nrows = -(-k // round(width / _PANEL_SIZE))
    n_lines = max(sum(part.count("\n") + 1 for part in caption if part) for caption in captions)
    panel_height = (
        (1.5 if is_bulk else _PANEL_SIZE - 0.4) + 0.15 * n_lines + 0.17 * (get_max_length(result.names) // 20)
    )
    heights = [*[max(3.8, LINE_HEIGHT * k + 1.5)] * is_bulk, nrows * panel_height, *[bottom_height] * bool(widths)]

    figure = plt.figure(figsize=tuple(get_font_scale() * np.array([width, sum(heights) + 0.5])), layout="constrained")
    rows = list(figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0])
    colors = get_label_colors(container, key, result.names)
    if is_bulk:
        _draw_composition_and_fit(rows.pop(0), container, key, result, colors)
    panels = Panels(rows[0], k, ncols=-(-k // nrows))
    for i, (panel, coloring) in enumerate(zip(panels.axes, read_colorings(container, key), strict=True)):
        if is_bulk:
            panel.hist(result.weights[:, i].clip(0, 1), bins=25, range=(0, 1), color=colors[i])
            panel.xaxis.set_major_formatter(PercentFormatter(1))
            panel.yaxis.set_major_locator(MaxNLocator(3, integer=True))
            set_panel_title(panel, result.names[i])
        else:
            draw_map(panel, xy, coloring, choose_spot_size(panel, xy) if basis_name == "tissue" else None)
        _write_caption(panel, captions[i], offset=18 if is_bulk else 2)
    if is_bulk:
        panels.set_outer_labels(y="Samples")
    parts = rows[1].subfigures(1, len(widths), width_ratios=widths, squeeze=False)[0] if widths else []
    for part, (plot, _) in zip(parts, bottom_plots, strict=True):
        ax = plot(data, key, mod=mod, ax=part)
        if plot is selection:
            ax.set_box_aspect(0.8)
    heading = f"{method.display_name or key}: {k} {method.component_noun} in {len(result.weights):,} "
    heading += "samples" if is_bulk else f"observations, on the {basis_name}"
    figure.suptitle(escape_and_wrap(heading), fontweight="bold")
    return show_figure(figure, show)


def _draw_composition_and_fit(
    figure: SubFigure, container: Container, key: str, result: Components, colors: list[str]
) -> None:
    """Draw each sample's proportions as a stacked bar, sorted by dominant component, above its residual."""
    order = np.lexsort((-result.weights.max(axis=1), result.weights.argmax(axis=1)))
    samples = container.adata.obs_names[result.mask][order]
    has_error = container.has_column(get_error_key(key))
    panels = Panels(figure, 1 + has_error, ncols=1, heights=[2.5, 1][: 1 + has_error])
    draw_stacked_bars(panels.ax, pd.DataFrame(result.weights[order], samples, result.names), colors)
    panels.ax.set(xticks=[], ylabel="Proportion")
    bottom = panels.axes[-1]
    if has_error:
        errors = container.get_numeric_column(get_error_key(key))[result.mask][order]
        bottom.plot(errors, "o", color=FOREGROUND_COLOR, ms=3 if len(errors) < 200 else 1.5, mew=0, clip_on=False)
        bottom.set(xticks=[], xlim=panels.ax.get_xlim(), ylim=(0, None), ylabel="Residual")
    if len(samples) <= _MAX_SAMPLE_LABELS:
        set_column_labels(bottom, samples)
    else:
        bottom.set_xlabel("Samples")


def _plan_bottom_row(
    result: Components, entry: Mapping[str, Any], groupby: Names, groups: Sequence[str], is_bulk: bool
) -> tuple[list[tuple[Callable[..., Any], float]], float]:
    """Return the plot functions of the bottom row with their widths, and the row's height, in inches."""
    swap = groupby is not None and len(result.names) > max(len(groups), 10)
    rows, columns = (groups, result.names) if swap else (result.names, groups)
    means = partial(heatmap, groupby=groupby, swap_axes=swap, standardize=result.weights_kind == "usage")
    plots: list[tuple[Callable[..., Any], float]] = [
        (means, max(2.5, LINE_HEIGHT * len(columns)) + 0.075 * get_max_length(rows) + 1.2)
    ]
    height = max(2.4, 0.9 * LINE_HEIGHT * len(rows) + 0.6) + 0.06 * get_max_length(columns)
    if is_bulk and groupby is None:
        plots, height = [], 2.4
    if not is_bulk and result.weights_kind == "simplex" and len(result.names) >= 3:
        plots.append((simplex, max(3.2, 0.11 * len(result.names))))
        height = max(height, plots[-1][1])
    if "selection" in entry and not entry.get("projected"):
        plots.append((selection, 3.0))
    return plots, height


def _read_map_coordinates(container: Container, result: Components, basis: str | None) -> tuple[Array, str]:
    n_sections = len(container.get_groups(list_sample_columns(container), missing=True))
    if basis is None and "spatial" in container.adata.obsm and n_sections == 1:
        basis = "spatial"
    if basis == "spatial":
        return read_basis(container, basis)[0] * [1, -1], "tissue"
    if basis is not None or get_default_basis(container) is not None:
        xy, name = read_basis(container, basis)
        return xy, f"{name}A" if name.endswith("PC") else name
    centered = result.weights - result.weights.mean(axis=0)
    axes = np.linalg.eigh(centered.T @ centered)[1][:, ::-1]
    return expand_to_all_obs(centered @ axes[:, [0, min(1, len(axes) - 1)]], result.mask), "PCA of their weights"


def _format_captions(
    container: Container, key: str, result: Components, n_genes: int, gene_symbols: str | None
) -> list[tuple[str, str, str]]:
    """Return the summary lines, the flags and the top genes of each component."""
    uns = container.adata.uns
    genes = get_display_names(container.look_up_gene_identifiers(result.genes, gene_symbols))
    details = dict(zip(result.names, _format_prevalence(result, uns[key]["weights_kind"]), strict=True))
    if "programs" in uns[key]:
        for name, scope in zip(result.names, uns[key]["programs"]["scope"], strict=True):
            details[name] += f"\nScope: {scope}"
    for enrich_key in _find_derived_key(container, key, "enrich"):
        for row in select_best_gene_sets(uns[enrich_key], _MAX_FDR).itertuples():
            gene_set = (
                "this set" if row.gene_set in (row.component, row.component.rpartition(" (")[0]) else row.gene_set
            )
            details[row.component] += f"\n{row.overlap}/{row.n_top} top genes in {gene_set}"
    flags = dict.fromkeys(result.names, "")
    for annotate_key in _find_derived_key(container, key, "annotate"):
        for row in uns[annotate_key]["table"].query("flagged").itertuples():
            text = row.flags.replace("_", " ").replace("depth", "library size")
            flags[row.component] = "Flagged: " + text.replace("one sample", f"mostly {getattr(row, 'top_sample', '')}")
    return [
        (
            escape_and_wrap(details[name], _CAPTION_WIDTH - 2),
            escape_and_wrap(flags[name], _CAPTION_WIDTH - 4),
            escape_and_wrap(", ".join(genes[top]), _CAPTION_WIDTH),
        )
        for name, top in zip(result.names, find_top_genes(result, n_genes), strict=True)
    ]


def _find_derived_key(container: Container, key: str, method: str) -> list[str]:
    """Return at most one key of a result of `method` on `key`, preferring the default key."""
    return sorted(list_derived_keys(container, key, method), key=lambda name: name != f"{key}_{method}")[:1]


def _format_prevalence(result: Components, kind: str) -> list[str]:
    """Describe each component's mean weight, or the fraction of observations in which it is dominant."""
    means = result.weights.mean(axis=0, dtype=np.float64)
    if kind == "module":
        return [f"Mean module score {mean:.2f}" for mean in means]
    counts = np.bincount(result.assign_labels().codes[result.mask], minlength=len(means))[: len(means)]
    percentages = [f"{count / len(result.weights):.1%}" for count in counts]
    if kind == "simplex":
        pairs = zip(means, percentages, strict=True)
        return [f"Mean weight {mean:.2f}\nAbove {COMMITMENT_THRESHOLD} in {text}" for mean, text in pairs]
    return ["Baseline" if i in result.baseline else f"Dominant in {text}" for i, text in enumerate(percentages)]


def _write_caption(ax: Axes, caption: tuple[str, str, str], offset: float) -> None:
    """Write the non-empty parts of a caption below one another, starting `offset` points below the axes."""
    anchor: Any = "axes fraction"
    for text, style in zip(caption, _CAPTION_STYLES, strict=True):
        if text:
            anchor = ax.annotate(
                text, (0, 0), (0, -offset), anchor, "offset points", va="top", fontsize="small", **style
            )
            offset = 2
